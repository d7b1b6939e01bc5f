"""One optimizer step, as functions compiled for a mesh."""

import collections
import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh

from mvot_jax.model import kernels, lora, memory, sharding
from mvot_jax.model.attention import TreeShape
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import Transformer, stack_layers
from mvot_jax.sequences.rows import Batch
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.checkpoints import TrainState
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.loss import Counts, batch_counts, batch_loss
from mvot_jax.training.optimizer import make_optimizer

Figures = Mapping[str, jax.Array]
_Figures = TypeVar("_Figures", bound=Figures)
# With 32 programs in flight, XLA's CPU devices can wait for each other until it aborts the process.
_MOST_BATCHES_AHEAD = 4
_SEED_STRIDE = 2654435761  # Between micro-batches, so that none gets the seed of a user's next run.


def prepare(transformer: Transformer, adapter: LoraConfig | None, config: TrainConfig) -> None:
  """Readies a transformer for training, in place. It must have its adapter already."""
  if adapter and adapter.trains_head:
    head = transformer.lm_head  # Small updates would vanish in bfloat16, so keep it in float32.
    head.dtype = head.kernel.dtype
    head.kernel.set_value(head.kernel[...].astype(jnp.float32))
  if config.remat:
    stack_layers(transformer)


class Stepper:
  """Works on shapes as well as on arrays, so that `mvot memory` compiles the very same step."""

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
    count = functools.partial(batch_counts, vocabulary=vocabulary)
    self._count = jax.jit(count, out_shardings=everywhere)
    self._micro_batch, self._rows_that_fit = config.micro_batch, dict[TreeShape, int]()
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
    """Follows the gradient of all the batches as one. Their numbers seed their dropout."""
    micro_batches = [
      (np.array([(self._seed + index * _SEED_STRIDE) % 2**32, number], np.uint32), rows)
      for number, batch in batches
      for index, rows in enumerate(self._micro_batches(batch))
    ]
    total, figures, counts = None, [], self._mean_counts([rows for _, rows in micro_batches])
    for seeds, rows in micro_batches:
      with jax.set_mesh(self._mesh):
        part, found = self.gradients(state.params, self.constants, rows, seeds, counts)
      total = part if total is None else _added(total, part)
      del part  # Or it would still take up memory during the next batch.
      figures.append(self._paced(found))
    params, optimizer, norm = self.update(state.params, state.optimizer, total, len(figures))
    state = dataclasses.replace(state, params=params, optimizer=optimizer)
    return state, [{**_mean(figures), "gradient_norm": norm}]

  def validate(self, state: TrainState, batches: Sequence[Batch]) -> dict[str, float]:
    """The figures of all the batches as one."""
    parts = [rows for batch in batches for rows in self._micro_batches(batch)]
    counts = self._mean_counts(parts)
    with jax.set_mesh(self._mesh):
      found = (self._measure(state.params, self.constants, rows, None, counts) for rows in parts)
      return means([self._paced(figures) for _, figures in found])

  def with_best(self, state: TrainState, loss: float) -> TrainState:
    if loss > np.asarray(state.best_loss):
      return state
    return dataclasses.replace(state, best_params=state.params, best_loss=self._scalar(loss))

  def transformer(self, params: nnx.State) -> Transformer:
    return nnx.merge(self._graph, params, self.constants[0])

  def _micro_batches(self, batch: Batch) -> list[Batch]:
    """Splits by every nth row, so that each row stays on the device, and the host, that made it."""
    rows, shards = len(batch.tokens), sharding.batch_shards(self._mesh)
    own = rows if rows % shards else rows // shards
    most = self._micro_batch or (self._fitting(batch, own) if own > 1 else 1)
    count = next(n for n in range(1, own + 1) if own % n == 0 and own // n <= most)
    return [self._placed(batch, slice(index, None, count)) for index in range(count)]

  def _fitting(self, batch: Batch, own: int) -> int:
    """How many rows like these fit on a device, by what the compiler needs for one."""
    if self._free_bytes is None:
      return own
    if batch.shape not in self._rows_that_fit:
      one_each, seeds = self._placed(batch, slice(None, None, own)), np.zeros(2, np.uint32)
      with jax.set_mesh(self._mesh):
        counts = self._mean_counts([one_each] * 2)
        lowered = self.gradients.lower(self.params, self.constants, one_each, seeds, counts)
      use = lowered.compile().memory_analysis()
      self._rows_that_fit[batch.shape] = memory.rows_that_fit(use, self._free_bytes)
    return self._rows_that_fit[batch.shape]

  @functools.cached_property
  def _free_bytes(self) -> int | None:
    """Before the first step, with the weights and the optimizer in place."""
    return memory.free_bytes(self._mesh)

  def _mean_counts(self, batches: Sequence[Batch]) -> Counts | None:
    """Counted on the devices, since a host knows the weights of its own rows only."""
    if len(batches) == 1:
      return None
    return _mean([self._paced(self._count(batch)) for batch in batches])

  def _paced(self, figures: _Figures) -> _Figures:
    """Lets the host run ahead of the devices, but not far."""
    self._in_flight.append(figures)
    if len(self._in_flight) > _MOST_BATCHES_AHEAD:
      jax.block_until_ready(self._in_flight.popleft())
    return figures

  def _scalar(self, value: float) -> jax.Array:
    return sharding.put(np.array(value, np.float32), self._mesh)

  def _placed(self, batch: Batch, rows: slice) -> Batch:
    return jax.tree.map(lambda x: sharding.put(x[rows], self._mesh, "batch"), batch)

  def _loss_of(
    self, params: nnx.State, constants: Any, batch: Batch, seeds: Any, counts: Counts | None = None
  ) -> Any:
    frozen, distances = constants
    transformer = nnx.merge(self._graph, params, frozen, copy=True)
    if seeds is not None:
      lora.start_dropout(transformer, jax.random.fold_in(jax.random.key(seeds[0]), seeds[1]))
    return self._loss(transformer, batch, distances, counts=counts)

  def _updated(self, params: nnx.State, optimizer: Any, total: nnx.State, count: int) -> Any:
    gradients = jax.tree.map(lambda x: x / count, total)
    updates, optimizer = self._optimizer.update(gradients, optimizer, params)
    return optax.apply_updates(params, updates), optimizer, optax.tree.norm(gradients)


def means(figures: Sequence[Figures]) -> dict[str, float]:
  fetched = jax.device_get(figures)
  return {name: float(np.mean([step[name] for step in fetched])) for name in fetched[0]}


def _mean(figures: Sequence[_Figures]) -> _Figures:
  """On the devices, so that the host need not wait."""
  return figures[0] if len(figures) == 1 else _stacked_mean(figures)


@jax.jit
def _stacked_mean(figures: Sequence[Figures]) -> Any:
  return jax.tree.map(lambda *values: jnp.mean(jnp.stack(values)), *figures)


@functools.partial(jax.jit, donate_argnums=0)
def _added(total: nnx.State, part: nnx.State) -> nnx.State:
  return optax.tree.add(total, part)
