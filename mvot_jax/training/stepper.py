"""One optimizer step, as functions compiled for a mesh."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from mvot_jax.data.rows import Batch
from mvot_jax.model import kernels, lora, sharding
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import Transformer, stack_layers
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.checkpoints import TrainState
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.loss import batch_loss
from mvot_jax.training.optimizer import make_optimizer

Figures = Mapping[str, jax.Array]
# With 32 programs in flight, XLA's CPU devices can wait for each other until it aborts the process.
_MOST_BATCHES_AHEAD = 4


def prepare(transformer: Transformer, adapter: LoraConfig | None, config: TrainConfig) -> None:
  """Readies a transformer for training, in place. It must have its adapter already."""
  if adapter and adapter.trains_head:
    head = transformer.lm_head  # Small updates would vanish in bfloat16, so keep it in float32.
    head.dtype = head.kernel.dtype
    head.kernel.set_value(head.kernel[...].astype(jnp.float32))
  if config.remat:
    stack_layers(transformer)


class Stepper:
  """Works on shapes as well as on arrays, so that `mvot plan` compiles the very same step."""

  def __init__(
    self,
    transformer: Transformer,
    adapter: LoraConfig | None,
    vocabulary: Vocabulary,
    distances: Any,
    config: TrainConfig,
    mesh: Mesh,
  ):
    self._graph = nnx.graphdef(transformer)
    params, frozen = nnx.state(transformer, lora.trained_weights(adapter), ...)
    self.params = sharding.place(params, mesh)
    self.constants = sharding.place((frozen, distances), mesh)
    self._mesh, self._seed, self._optimizer = mesh, config.seed, make_optimizer(config)
    dtype = transformer.embed_tokens.embedding.dtype
    kernel = kernels.for_training(config.attention, mesh.devices.flat[0], dtype)
    self._loss = functools.partial(batch_loss, vocabulary=vocabulary, config=config, kernel=kernel)
    self.optimizer_shapes = sharding.place(jax.eval_shape(self._optimizer.init, self.params), mesh)
    self._layout = jax.tree.map(lambda x: x.sharding, (self.params, self.optimizer_shapes))
    everywhere = sharding.named(mesh, ())
    # Apart, because each shape of batch compiles anew, and the optimizer need not.
    differentiated = jax.grad(self._loss_of, has_aux=True)
    self.gradients = jax.jit(differentiated, out_shardings=(self._layout[0], everywhere))
    self.update = jax.jit(self._updated, out_shardings=(*self._layout, everywhere))
    self._measure = jax.jit(self._loss_of, out_shardings=everywhere)
    self._in_flight: collections.deque[Figures] = collections.deque()

  def first_state(self) -> TrainState:
    return TrainState(
      params=self.params,
      optimizer=jax.jit(self._optimizer.init, out_shardings=self._layout[1])(self.params),
      best_params=self.params,
      best_loss=self._scalar(np.inf),
    )

  def step(
    self, state: TrainState, batches: Iterable[tuple[int, Batch]]
  ) -> tuple[TrainState, list[Figures]]:
    """Follows the mean gradient of some batches, each with the number that seeds its dropout."""
    total, figures = None, []
    for number, batch in batches:
      seeds = np.array([self._seed, number], np.uint32)
      with jax.set_mesh(self._mesh):
        part, found = self.gradients(state.params, self.constants, self._placed(batch), seeds)
      total = part if total is None else _added(total, part)
      del part  # Or it would still take up memory during the next batch.
      figures.append(self._paced(found))
    params, optimizer, norm = self.update(state.params, state.optimizer, total, len(figures))
    state = dataclasses.replace(state, params=params, optimizer=optimizer)
    return state, [{**found, "gradient_norm": norm} for found in figures]

  def validate(self, state: TrainState, batches: Sequence[Batch]) -> dict[str, float]:
    with jax.set_mesh(self._mesh):
      found = (self._measure(state.params, self.constants, self._placed(b), None) for b in batches)
      return means([self._paced(figures) for _, figures in found])

  def with_best(self, state: TrainState, loss: float) -> TrainState:
    if loss > np.asarray(state.best_loss):
      return state
    return dataclasses.replace(state, best_params=state.params, best_loss=self._scalar(loss))

  def transformer(self, params: nnx.State) -> Transformer:
    return nnx.merge(self._graph, params, self.constants[0])

  def _paced(self, figures: Figures) -> Figures:
    """Lets the host run ahead of the devices, but not far."""
    self._in_flight.append(figures)
    if len(self._in_flight) > _MOST_BATCHES_AHEAD:
      jax.block_until_ready(self._in_flight.popleft())
    return figures

  def _scalar(self, value: float) -> jax.Array:
    return sharding.put(np.array(value, np.float32), self._mesh)

  def _placed(self, batch: Batch) -> Batch:
    return jax.tree.map(lambda x: sharding.put(x, self._mesh, "batch"), batch)

  def _loss_of(self, params: nnx.State, constants: Any, batch: Batch, seeds: Any) -> Any:
    frozen, distances = constants
    transformer = nnx.merge(self._graph, params, frozen, copy=True)
    if seeds is not None:
      lora.start_dropout(transformer, jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]))
    return self._loss(transformer, batch, distances)

  def _updated(self, params: nnx.State, optimizer: Any, total: nnx.State, count: int) -> Any:
    gradients = jax.tree.map(lambda x: x / count, total)
    updates, optimizer = self._optimizer.update(gradients, optimizer, params)
    return optax.apply_updates(params, updates), optimizer, optax.tree.norm(gradients)


def means(figures: Sequence[Figures]) -> dict[str, float]:
  fetched = jax.device_get(figures)
  return {name: float(np.mean([step[name] for step in fetched])) for name in fetched[0]}


@functools.partial(jax.jit, donate_argnums=0)
def _added(total: nnx.State, part: nnx.State) -> nnx.State:
  return optax.tree.add(total, part)
