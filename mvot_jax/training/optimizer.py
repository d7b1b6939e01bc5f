"""AdamW as in the paper, or Muon for the blocks' matrices with Adam for the rest."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from mvot_jax.training.config import OptimizerConfig

_WARM_UP_STEPS = 30


def make_optimizer(config: OptimizerConfig, steps: int) -> optax.GradientTransformation:
  if config.optimizer == "adamw":  # The defaults of the transformers trainer that the authors use.
    rate = optax.linear_schedule(config.learning_rate, 0, steps)
    return optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, weight_decay=0))

  def schedule(peak: float) -> optax.Schedule:
    """A short warm-up, a plateau, and a decay to zero over the second half."""
    half = steps // 2
    rise = optax.linear_schedule(peak / _WARM_UP_STEPS, peak, _WARM_UP_STEPS)
    return optax.join_schedules([rise, optax.linear_schedule(peak, 0, steps - half)], [half])

  transforms = {
    "matrix": _stacked_muon(schedule(config.learning_rate)),
    "embedding": optax.adam(schedule(config.embedding_rate), b2=0.99),
    # The QK-norms set how sharp attention can be, and hold learning back at the embeddings' rate.
    "norm": optax.adam(schedule(config.norm_rate), b2=0.99),
  }
  return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(transforms, _kinds))


def _stacked_muon(rate: optax.Schedule) -> optax.GradientTransformation:
  """Muon on stacks of the matrices that share a shape: the same updates, fewer operations."""
  axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
  muon = optax.contrib.muon(
    rate, muon_weight_dimension_numbers=lambda stacks: jax.tree.map(lambda _: axes, stacks)
  )

  def stacked(tree: Any) -> dict[str, jax.Array]:
    groups: dict[str, list[jax.Array]] = {}
    for matrix in jax.tree.leaves(tree):
      groups.setdefault(str(matrix.shape), []).append(matrix)
    return {shape: jnp.stack(group) for shape, group in groups.items()}

  def update(gradients: Any, state: optax.OptState, params: Any = None) -> tuple[Any, Any]:
    stacks, state = muon.update(stacked(gradients), state, stacked(params))
    updates = {shape: iter(stack) for shape, stack in stacks.items()}
    return jax.tree.map(lambda matrix: next(updates[str(matrix.shape)]), gradients), state

  return optax.GradientTransformation(lambda params: muon.init(stacked(params)), update)


def _kinds(params: nnx.State) -> nnx.State:
  def kind(path: jax.tree_util.KeyPath, _: jax.Array) -> str:
    name = jax.tree_util.keystr(path)
    return "matrix" if "_proj" in name else "norm" if "norm" in name else "embedding"

  return jax.tree.map_with_path(kind, params)
