"""The training loop."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from etils import epath
from flax import nnx

from mvot_jax import outputs
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.rows import Batch
from mvot_jax.model import sharding
from mvot_jax.reasoner import Model
from mvot_jax.training import log
from mvot_jax.training.checkpoints import Checkpoints, TrainState
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.loss import batch_loss, codebook_distances
from mvot_jax.training.new_model import new_model
from mvot_jax.training.optimizer import make_optimizer
from mvot_jax.weights import store

_MODEL, _CHECKPOINTS = "model", "checkpoints"
_OUTPUTS = (_MODEL, _CHECKPOINTS, log.FILE, log.TENSORBOARD, store.INDEX)
_VALIDATION_ROWS = 256

Figures = Mapping[str, jax.Array]


def train(corpus: Corpus, config: TrainConfig, out: epath.Path, base: Model | None = None) -> Model:
  """Trains a new model, or `base` further, into `out`. The same call resumes an unfinished run.

  Returns the checkpoint with the lowest validation loss.
  """
  settings = {"task": corpus.task, "frames": corpus.frames, **corpus.identity, **config.identity()}
  settings["base"] = store.fingerprint(base) if base else None
  outputs.check_free(out, "train", settings, _OUTPUTS)
  if store.holds_model(out / _MODEL):
    return store.load(out / _MODEL)
  if base:
    _check_base(base, corpus)
  mesh = sharding.make_mesh(config.mesh or sharding.data_parallel(config.batch_size))

  start = out / _CHECKPOINTS / "start"  # A resumed run must have the very same tokenizers.
  is_resumed = store.holds_model(start)
  model = store.load(start) if is_resumed else base or new_model(corpus, config)
  row_settings = {f.name: getattr(config, f.name) for f in dataclasses.fields(RowSettings)}
  batches = Batches(corpus, model._codec, RowSettings(**row_settings), config.seed)
  validation = batches.validation(_VALIDATION_ROWS)
  outputs.claim(out, "train", settings, _OUTPUTS)
  if not is_resumed:
    store.save(model, start)

  with jax.set_mesh(mesh):
    model = _optimize(model, batches, validation, config, mesh, out)
  store.save(dataclasses.replace(model, frames=corpus.frames), out / _MODEL)
  return store.load(out / _MODEL)


def _check_base(base: Model, corpus: Corpus) -> None:
  """Its tokenizer stays frozen, so it must know the corpus's pictures already."""
  if base.task != corpus.task:
    raise ValueError(f"the base model is for {base.task}, but the task is {corpus.task}")
  base.image_tokenizer.encode_frame(next(corpus.shuffled(np.random.default_rng(0))).frames[0])


class _Stepper:
  """The jitted functions of one run."""

  def __init__(self, model: Model, config: TrainConfig, mesh: jax.sharding.Mesh):
    self.graph, params = nnx.split(model._transformer)
    self._mesh, self._optimizer = mesh, make_optimizer(config)
    self._loss = functools.partial(batch_loss, vocabulary=model._codec.vocabulary, config=config)
    self._distances = codebook_distances(model.image_tokenizer.codebook, config.euclidean)
    params = sharding.place(params, mesh)
    self.first_state = TrainState(
      params=params,
      optimizer=sharding.place(jax.jit(self._optimizer.init)(params), mesh),
      best_params=params,
      best_loss=sharding.place(jnp.float32(jnp.inf), mesh),
    )
    layout = jax.tree.map(lambda x: x.sharding, (params, self.first_state.optimizer))
    # Apart, because each shape of batch compiles anew, and the optimizer need not.
    differentiated = jax.grad(self._loss_of, has_aux=True)
    self._gradients = jax.jit(differentiated, out_shardings=(layout[0], None))
    self._update = jax.jit(self._updated, out_shardings=layout)
    self._measure = jax.jit(self._loss_of)

  def step(self, state: TrainState, batch: Batch) -> tuple[TrainState, Figures]:
    gradients, figures = self._gradients(state.params, self._placed(batch), self._distances)
    params, optimizer = self._update(state.params, state.optimizer, gradients)
    return dataclasses.replace(state, params=params, optimizer=optimizer), figures

  def validate(self, state: TrainState, batches: Sequence[Batch]) -> dict[str, float]:
    return _means(
      [self._measure(state.params, self._placed(b), self._distances)[1] for b in batches]
    )

  def _placed(self, batch: Batch) -> Batch:
    return jax.device_put(batch, sharding.named(self._mesh, batch.tokens.shape, "batch"))

  def _loss_of(self, params: nnx.State, batch: Batch, distances: jax.Array) -> Any:
    return self._loss(nnx.merge(self.graph, params), batch, distances)

  def _updated(self, params: nnx.State, optimizer: optax.OptState, gradients: nnx.State) -> Any:
    updates, optimizer = self._optimizer.update(gradients, optimizer, params)
    return optax.apply_updates(params, updates), optimizer


def _optimize(
  model: Model,
  batches: Batches,
  validation: Sequence[Batch],
  config: TrainConfig,
  mesh: jax.sharding.Mesh,
  out: epath.Path,
) -> Model:
  stepper = _Stepper(model, config, mesh)
  with Checkpoints(out / _CHECKPOINTS / "steps") as checkpoints:
    done, state = checkpoints.restore(stepper.first_state)
    with log.Log(out, done, config.steps) as run_log:
      pending: list[Figures] = []  # Left on the device, so that the host can run ahead.
      for step in range(done + 1, config.steps + 1):
        state, figures = stepper.step(state, batches[step - 1])
        pending.append(figures)
        saves = step % config.save_every == 0 or step == config.steps
        if not saves and step % config.log_every:
          continue
        line, pending = _means(pending), []
        if not math.isfinite(line["loss"]):
          raise FloatingPointError(f"the loss is {line['loss']} at step {step}; lower the rates")
        if saves:
          scores = stepper.validate(state, validation) if validation else {}
          line |= {f"validation_{name}": value for name, value in scores.items()}
          if (loss := scores.get("loss", 0.0)) <= state.best_loss:
            best_loss = sharding.place(jnp.float32(loss), mesh)
            state = dataclasses.replace(state, best_params=state.params, best_loss=best_loss)
        run_log.write(step, line)
        if saves:
          checkpoints.save(step, state)
  transformer = nnx.merge(stepper.graph, state.best_params)
  return dataclasses.replace(model, _transformer=transformer, history=run_log.lines)


def _means(figures: Sequence[Figures]) -> dict[str, float]:
  fetched = jax.device_get(figures)
  return {name: float(np.mean([step[name] for step in fetched])) for name in fetched[0]}
