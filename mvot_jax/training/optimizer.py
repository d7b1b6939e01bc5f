"""Muon for the blocks' matrices, and Adam for the rest."""

import jax
import optax
from flax import nnx

from mvot_jax.training.config import TrainConfig

_WARM_UP_STEPS = 30


def make_optimizer(config: TrainConfig) -> optax.GradientTransformation:
  def schedule(peak: float) -> optax.Schedule:
    """A short warm-up, a plateau, and a decay to zero over the second half."""
    half = config.steps // 2
    rise = optax.linear_schedule(peak / _WARM_UP_STEPS, peak, _WARM_UP_STEPS)
    return optax.join_schedules([rise, optax.linear_schedule(peak, 0, config.steps - half)], [half])

  transforms = {
    "matrix": optax.contrib.muon(schedule(config.learning_rate)),
    "embedding": optax.adam(schedule(config.embedding_rate), b2=0.99),
    # The QK-norms set how sharp attention can be, and hold learning back at the embeddings' rate.
    "norm": optax.adam(schedule(config.norm_rate), b2=0.99),
  }
  return optax.chain(optax.clip_by_global_norm(1.0), optax.partition(transforms, _kinds))


def _kinds(params: nnx.State) -> nnx.State:
  def kind(path: jax.tree_util.KeyPath, _: jax.Array) -> str:
    name = jax.tree_util.keystr(path)
    return "matrix" if "_proj" in name else "norm" if "norm" in name else "embedding"

  return jax.tree.map_with_path(kind, params)
