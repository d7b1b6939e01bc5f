"""One optimizer step, as functions compiled for a mesh, and the commands' optimizers."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from mvot_jax.api import Model
from mvot_jax.io import hosts
from mvot_jax.model import hardware, sharding
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.training.checkpoints import TrainState
from mvot_jax.training.config import OptimizerConfig
from mvot_jax.training.loss import Loss

Metrics = Mapping[str, jax.Array]
Watch = Callable[[Sequence[Any]], Iterable[Any]]
# With 32 programs in flight, XLA's CPU devices can wait for each other until it aborts the process.
_MOST_BATCHES_AHEAD = 4
_MOST_SUMMED = 64  # A program that sums thousands of arguments takes minutes to compile.
# The seeds of micro-batches lie this far apart, so that none is the seed of a user's next run.
_SEED_STRIDE = 2654435761
_WARM_UP_STEPS = 30


class Stepper:
  """The compiled programs of a training step, with micro-batches and gradient accumulation.

  It works on shapes as well as on arrays, so that `mvot memory` compiles the very same step. The
  model must be on its mesh already. Its trainable weights are not kept here, but in a `TrainState`.
  """

  def __init__(
    self,
    model: Model,
    loss: Loss,
    optimizer: optax.GradientTransformation,
    seed: int = 0,
    micro_batch: int = 0,
    group_size: int = 1,
    round_products: bool = False,
  ):
    assert model.network.mesh is not None
    self.mesh = mesh = model.network.mesh
    self.param_shapes = sharding.place(jax.eval_shape(lambda x: x, model.network.params), mesh)
    self._seed, self._optimizer, self._group_size = seed, optimizer, group_size
    # As a pytree, the loss has its arrays passed in, and not compiled in.
    is_pytree = not jax.tree_util.all_leaves([loss])
    bound = sharding.place(loss if is_pytree else jax.tree_util.Partial(loss), mesh)
    self.constants = _with_params(model, nnx.State({})), bound
    self.optimizer_shapes = sharding.place(jax.eval_shape(optimizer.init, self.param_shapes), mesh)
    self._shardings = jax.tree.map(lambda x: x.sharding, (self.param_shapes, self.optimizer_shapes))
    replicated = sharding.named_sharding(mesh, ())
    # The update is a program of its own, so that a new shape of batch does not compile it again.
    gradients = jax.grad(_loss_and_metrics, has_aux=True)
    self.gradients = jax.jit(
      jax.default_matmul_precision("bfloat16")(gradients) if round_products else gradients,
      out_shardings=(self._shardings[0], replicated),
      compiler_options=dict(hardware.mesh_profile(mesh).compiler_options),
    )
    self.update = jax.jit(self._apply_gradients, out_shardings=(*self._shardings, replicated))
    self._measure = jax.jit(_loss_and_metrics, out_shardings=replicated)
    self._count = jax.jit(_term_counts, out_shardings=replicated)
    self._micro_batch = micro_batch
    self._rows_that_fit: dict[tuple[TreeShape, int], int] = {}
    self._in_flight: collections.deque[Metrics] = collections.deque()

  def first_state(self, params: nnx.State) -> TrainState:
    """Returns the state at step 0, for weights that are on the mesh."""
    return TrainState(
      params=params,
      optimizer=jax.jit(self._optimizer.init, out_shardings=self._shardings[1])(params),
      best_params=_copy_to_host(params),
      best_loss=self._put_scalar(np.inf),
    )

  def step(
    self, state: TrainState, batches: Iterable[tuple[int, Batch]], watch: Watch = iter
  ) -> tuple[TrainState, Metrics]:
    """Makes one update from the gradient of all the batches. Their numbers seed their dropout.

    Each long loop goes through `watch`, which may show its progress, or raise to give the step up.
    """
    micro_batches = [
      (rows, np.array([(self._seed + index * _SEED_STRIDE) % 2**32, number], np.uint32))
      for number, batch in watch(list(batches))
      for index, rows in enumerate(self._micro_batches(state.params, batch))
    ]
    counts = self._total_counts(state.params, micro_batches, watch)
    total, metrics = None, []
    for rows, seeds in watch(micro_batches):
      with jax.set_mesh(self.mesh):
        part, found = self.gradients(state.params, self.constants, rows, seeds, counts)
      total = part if total is None else _add_gradients(total, part)
      del part  # Otherwise it would still take up memory during the next batch.
      metrics.append(self._throttle(found))
    params, optimizer, norm = self.update(state.params, state.optimizer, total)
    state = dataclasses.replace(state, params=params, optimizer=optimizer)
    return state, {**_sum_metrics(metrics), "gradient_norm": norm}

  def validate(self, state: TrainState, batches: Sequence[Batch]) -> dict[str, float]:
    """Returns the metrics of all the batches as one, with no dropout."""
    parts = [(rows, None) for batch in batches for rows in self._micro_batches(state.params, batch)]
    counts = self._total_counts(state.params, parts)
    with jax.set_mesh(self.mesh):
      found = (self._measure(state.params, self.constants, *part, counts) for part in parts)
      return mean_metrics([_sum_metrics([self._throttle(metrics) for _, metrics in found])])

  def log_probs(self, params: nnx.State, batch: Batch, temperature: float) -> np.ndarray:
    """Returns `Model.log_probs` on the host, computed in the micro-batches of a step."""
    found = np.zeros(batch.weights.shape, np.float32)
    for rows in self._split_rows(params, batch):
      placed = self._put_rows(batch, rows)
      with jax.set_mesh(self.mesh):
        found[rows] = hosts.gather(_log_probs(params, self.constants[0], placed, temperature))
    return found

  def with_best(self, state: TrainState, loss: float) -> TrainState:
    """Returns the state with its weights kept as the best, unless an earlier loss was lower."""
    if loss > np.asarray(state.best_loss):
      return state
    best = _copy_to_host(state.params)
    return dataclasses.replace(state, best_params=best, best_loss=self._put_scalar(loss))

  def best_params(self, state: TrainState) -> nnx.State:
    """Returns the state's best weights, on the devices."""
    return sharding.place(state.best_params, self.mesh)

  def traced_gradients(self, batch: Batch) -> jax.stages.Traced:
    """Returns the JAX-traced gradient program for one micro-batch, which is given as shapes."""
    seeds = sharding.place(jax.ShapeDtypeStruct((2,), np.uint32), self.mesh)
    arguments = self.param_shapes, self.constants, batch, seeds
    with jax.set_mesh(self.mesh):
      counts = sharding.place(jax.eval_shape(_term_counts, *arguments), self.mesh)
      return self.gradients.trace(*arguments, counts)

  def model(self, params: nnx.State) -> Model:
    """Returns the model with these trainable weights."""
    return _with_params(self.constants[0], params)

  def _micro_batches(self, params: nnx.State, batch: Batch) -> list[Batch]:
    """Cuts a batch into micro-batches, and puts them on the devices."""
    return [self._put_rows(batch, rows) for rows in self._split_rows(params, batch)]

  def _split_rows(self, params: nnx.State, batch: Batch) -> list[np.ndarray]:
    """Returns the row indices of each micro-batch.

    Each takes every nth group, so that a row stays on the device, and the host, that made it.
    """
    rows, size, shards = len(batch.tokens), self._group_size, sharding.batch_shards(self.mesh)
    if rows % size:
      raise ValueError(f"{rows} rows do not make groups of {size}")
    groups = np.arange(rows).reshape(-1, size)
    per_device = len(groups) if len(groups) % shards else len(groups) // shards
    if self._micro_batch:
      most = self._micro_batch // size
    elif per_device > 1:
      most = self._count_fitting_groups(params, batch, groups[::per_device].ravel())
    else:
      most = 1
    divisors = (n for n in range(1, per_device + 1) if per_device % n == 0)
    count = next(n for n in divisors if per_device // n <= max(most, 1))
    return [groups[index::count].ravel() for index in range(count)]

  def _count_fitting_groups(self, params: nnx.State, batch: Batch, rows: np.ndarray) -> int:
    """Returns how many groups fit on a device, by compiling for `rows`: one group on each."""
    if self._free_bytes is None:
      return len(batch.tokens)
    size = batch.shape, batch.packed_length
    if size not in self._rows_that_fit:
      one_each, seeds = self._put_rows(batch, rows), np.zeros(2, np.uint32)
      counts = self._total_counts(params, [(one_each, seeds)] * 2)
      with jax.set_mesh(self.mesh):
        lowered = self.gradients.lower(params, self.constants, one_each, seeds, counts)
      use: Any = lowered.compile().memory_analysis()
      needed = use.temp_size_in_bytes, use.output_size_in_bytes
      self._rows_that_fit[size] = hardware.rows_that_fit(*needed, self._free_bytes)
    return self._rows_that_fit[size]

  @functools.cached_property
  def _free_bytes(self) -> int | None:
    """The free memory of a device before the first step, or None if unknown, as on a CPU."""
    return hardware.free_bytes(self.mesh)

  def _total_counts(
    self, params: nnx.State, parts: Sequence[tuple[Batch, Any]], watch: Watch = iter
  ) -> Metrics | None:
    """Returns each term's count over all the micro-batches, or None if there is only one.

    This is cheap, because the compiler drops whatever the counts do not need.
    """
    if len(parts) == 1:
      return None
    with jax.set_mesh(self.mesh):
      counts = (self._count(params, self.constants, *part) for part in watch(parts))
      return _sum_metrics(list(map(self._throttle, counts)))

  def _throttle(self, metrics: Metrics) -> Metrics:
    """Returns the metrics, after waiting for older ones if the host is far ahead."""
    self._in_flight.append(metrics)
    if len(self._in_flight) > _MOST_BATCHES_AHEAD:
      jax.block_until_ready(self._in_flight.popleft())
    return metrics

  def _put_scalar(self, value: float) -> jax.Array:
    return sharding.put(np.array(value, np.float32), self.mesh)

  def _put_rows(self, batch: Batch, rows: np.ndarray) -> Batch:
    """Puts some rows on the devices, as a batch whose episodes had been packed alone."""
    part = jax.tree.map(lambda x: x[rows], dataclasses.replace(batch, key=None, counts=None))
    numbers = np.where(part.episode_index < 0, -1, np.arange(len(rows), dtype=np.int32)[:, None])
    part = dataclasses.replace(part, episode_index=numbers)
    if part.packed_length:
      part = part.packed(part.opening)
    return jax.tree.map(lambda x: sharding.put(x, self.mesh, "batch"), part)

  def _apply_gradients(self, params: nnx.State, optimizer: Any, gradients: nnx.State) -> Any:
    """Returns the new weights, the optimizer's new state, and the norm of the gradient."""
    updates, optimizer = self._optimizer.update(gradients, optimizer, params)
    return optax.apply_updates(params, updates), optimizer, optax.tree.norm(gradients)


def mean_metrics(metrics: Sequence[Metrics]) -> dict[str, float]:
  """Returns each metric's mean over some steps, on the host."""
  by_name = _group_by_name(jax.device_get(metrics))
  return {name: float(np.mean(values)) for name, values in by_name.items()}


def _copy_to_host(params: nnx.State) -> nnx.State:
  """Returns a copy of the weights on the host. With several hosts, it returns them unchanged."""
  return jax.device_get(params) if jax.process_count() == 1 else params


def _with_params(model: Model, params: nnx.State) -> Model:
  return dataclasses.replace(model, network=model.network.with_params(params), loaded_as="")


@functools.partial(jax.jit, static_argnames="temperature")
def _log_probs(params: nnx.State, model: Model, batch: Batch, temperature: float) -> jax.Array:
  return _with_params(model, params).log_probs(batch, temperature)


def _loss_terms(params: nnx.State, constants: Any, batch: Batch, seeds: Any) -> dict[str, Any]:
  """Calls the loss, checks what it returns, and gives each term as (sum, count, weight)."""
  model, loss = constants
  key = None if seeds is None else jax.random.fold_in(jax.random.key(seeds[0]), seeds[1])
  terms = loss(_with_params(model, params), dataclasses.replace(batch, key=key))
  if not isinstance(terms, Mapping) or not terms:
    raise ValueError("a loss must return named terms, such as {'nll': (sum, count)}")
  for name, term in terms.items():
    if not isinstance(term, tuple | list) or len(term) not in (2, 3) or any(map(jnp.ndim, term)):
      raise ValueError(f"the loss's term {name!r} must be a pair of numbers: (sum, count)")
  return {name: (*term, 1)[:3] for name, term in terms.items()}


def _term_counts(*arguments: Any) -> Metrics:
  return {name: jnp.float32(count) for name, (_, count, _) in _loss_terms(*arguments).items()}


def _loss_and_metrics(
  params: nnx.State, constants: Any, batch: Batch, seeds: Any, counts: Metrics | None = None
) -> tuple[jax.Array, Metrics]:
  """Returns a micro-batch's share of the step's loss, and of each term's mean."""
  loss, metrics = jnp.zeros(()), {}
  terms = _loss_terms(params, constants, dataclasses.replace(batch, counts=counts), seeds)
  for name, (total, own, weight) in terms.items():
    count = jax.lax.stop_gradient(counts[name] if counts else own)
    metrics[name] = total / jnp.where(count == 0, 1, count)
    if isinstance(weight, jax.Array) or weight:
      loss += weight * metrics[name]
  return loss, metrics | {"loss": loss}


def _group_by_name(metrics: Sequence[Mapping[str, Any]]) -> dict[str, list[Any]]:
  """Lists each metric's values. A batch with no images may lack a metric that others have."""
  names = dict.fromkeys(name for each in metrics for name in each)
  return {name: [each[name] for each in metrics if name in each] for name in names}


def _sum_metrics(metrics: Sequence[Metrics]) -> Metrics:
  """Returns each metric's sum. It is computed on the devices, so the host need not wait."""
  while len(metrics) > 1:
    starts = range(0, len(metrics), _MOST_SUMMED)
    metrics = [
      _sum_lists(_group_by_name(metrics[start : start + _MOST_SUMMED])) for start in starts
    ]
  return metrics[0]


@jax.jit
def _sum_lists(by_name: Mapping[str, Sequence[jax.Array]]) -> Metrics:
  return {name: jnp.sum(jnp.stack(values)) for name, values in by_name.items()}


@functools.partial(jax.jit, donate_argnums=0)
def _add_gradients(total: nnx.State, part: nnx.State) -> nnx.State:
  return optax.tree.add(total, part)


def make_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
  """Returns AdamW as in the paper, Adam with a warm-up, or Muon with Adam for its non-matrices."""
  if config.optimizer == "adamw":  # These are the defaults of the authors' transformers trainer.
    rate = optax.linear_schedule(config.learning_rate, 0, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0))

  def schedule(peak: float) -> optax.Schedule:
    """Returns a short warm-up, a plateau, and a decay to zero over the second half."""
    half = steps // 2
    rise = optax.linear_schedule(peak / _WARM_UP_STEPS, peak, _WARM_UP_STEPS)
    return optax.join_schedules([rise, optax.linear_schedule(peak, 0, steps - half)], [half])

  if config.optimizer == "adam":
    rates = {"new rows": config.embedding_rate, "other": config.learning_rate}
    adams = {kind: optax.adam(schedule(rate), b2=0.99) for kind, rate in rates.items()}
    return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(adams, _mark_new_rows))
  transforms = {
    "matrix": _stacked_muon(schedule(config.learning_rate)),
    "embedding": optax.adam(schedule(config.embedding_rate), b2=0.99),
    # The QK-norms set how sharp attention can be, and hold learning back at the embeddings' rate.
    "norm": optax.adam(schedule(config.norm_rate), b2=0.99),
  }
  return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(transforms, _kinds))


def _mark_new_rows(params: nnx.State) -> nnx.State:
  """Labels each weight as the "new rows" of a language model's tables, or as "other"."""

  def kind(path: jax.tree_util.KeyPath, _: jax.Array) -> str:
    return "new rows" if "new_" in jax.tree_util.keystr(path) else "other"

  return jax.tree.map_with_path(kind, params)


# A GRPO run's provenance holds digests of the names `_stacked_muon`, `update` and `_kinds`.
def _stacked_muon(rate: optax.Schedule) -> optax.GradientTransformation:
  """Returns Muon on stacks of same-shaped matrices: the same updates, in fewer operations."""
  axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
  muon = optax.contrib.muon(
    rate, muon_weight_dimension_numbers=lambda stacks: jax.tree.map(lambda _: axes, stacks)
  )

  def stack_by_shape(tree: Any) -> dict[str, jax.Array]:
    groups: dict[str, list[jax.Array]] = {}
    for matrix in jax.tree.leaves(tree):
      groups.setdefault(str(matrix.shape), []).append(matrix)
    return {shape: jnp.stack(group) for shape, group in groups.items()}

  def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[Any, Any]:
    stacks, state = muon.update(stack_by_shape(gradients), state, stack_by_shape(params))
    updates = {shape: iter(stack) for shape, stack in stacks.items()}
    return jax.tree.map(lambda matrix: next(updates[str(matrix.shape)]), gradients), state

  return optax.GradientTransformation(lambda params: muon.init(stack_by_shape(params)), update)


def _kinds(params: nnx.State) -> nnx.State:
  """Labels each weight as a "matrix", a "norm" or an "embedding"."""

  def kind(path: jax.tree_util.KeyPath, _: jax.Array) -> str:
    name = jax.tree_util.keystr(path)
    if "_proj" in name:
      return "matrix"
    return "norm" if "norm" in name else "embedding"

  return jax.tree.map_with_path(kind, params)
