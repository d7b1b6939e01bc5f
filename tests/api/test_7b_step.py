"""A user's own jitted step at the 7B's shape, on four devices, with shapes in place of weights."""

import jax
import numpy as np
import optax
import pytest

from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics.workloads import Workload
from mvot_jax.model import sharding
from mvot_jax.sequences.rows import TreeShape


def step(model, batch):
  def loss(params):
    policy = model.with_params(params)
    log_probs = policy.log_probs(batch, temperature=0.7)
    drift = log_probs - jax.lax.stop_gradient(policy.without_lora().log_probs(batch))
    return ((drift**2 - log_probs) * batch.weights).sum()

  return model.with_params(optax.tree.add_scale(model.params, -0.1, jax.grad(loss)(model.params)))


@pytest.mark.slow
def test_it_compiles_sharded_with_no_weights_as_constants():
  recipe = recipes.for_chameleon("anole-7b").with_flags(train_head=False)
  mesh = sharding.make_mesh("fsdp=2,tensor=2")
  workload = Workload(row=TreeShape(trunk=1200, branches=2, stem=1040, words=16, frame=1040))
  network = workload.abstract_network(recipe)
  network = jax.eval_shape(lambda x: x.for_training(remat=True), network).on_mesh(mesh)
  model = workload.model_without_tokenizers(network)
  traced = jax.jit(step).trace(model, workload.abstract_batch(2, mesh))
  lowered, weights = traced.lower(), sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(model))
  constants = sum(np.asarray(x).nbytes for x in traced.jaxpr.consts)
  use = lowered.compile().memory_analysis()
  sizes = weights, use.argument_size_in_bytes, constants
  print("MiB of weights, of arguments on a device, and of constants:", [x >> 20 for x in sizes])
  assert weights > 13e9 and use.argument_size_in_bytes < 0.26 * weights
  assert constants < 2**23 and len(lowered.as_text()) < 2**24  # Attention masks, and no more.
  assert jax.tree.structure(traced.out_info) == jax.tree.structure(model)


@pytest.mark.slow
def test_new_weights_cause_no_new_compilation(hub_model, lakes):
  model = hub_model.with_task("frozenlake").with_lora(2).with_remat().with_mesh("fsdp=2,tensor=2")
  batch, compiled = model.pack([model.episode(problem) for problem in lakes[:2]]), []

  def note(event, *_, **__):
    compiled.extend([event] * event.endswith("backend_compile_duration"))

  jitted = jax.jit(step, out_shardings=jax.tree.map(lambda x: x.sharding, model))
  first = jitted(model, batch)
  first.solve(lakes[0])
  first.log_probs(batch)
  jax.monitoring.register_event_duration_secs_listener(note)
  try:
    second = jitted(first, batch)
    second.solve(lakes[0])
    changed = second.log_probs(batch), first.log_probs(batch)
    before = len(compiled)
    jax.jit(lambda x: x + 1)(np.ones(7))
  finally:
    jax.monitoring.unregister_event_duration_listener(note)
  assert before == 0 < len(compiled)
  assert not np.array_equal(*changed)
