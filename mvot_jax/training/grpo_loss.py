"""The objective of group relative policy optimization (Shao et al., DeepSeekMath, 2024)."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mvot_jax.api import Model
from mvot_jax.sequences.batch import Batch, Values
from mvot_jax.training.stepper import Loss

_LOGGED = ("reward", "cut_off", "equal_groups")
_MOST_LOG_RATIO = 20.0  # Keeps exp finite.


def group_advantages(rewards: Sequence[float]) -> Float[np.ndarray, " G"]:
  """Returns how many standard deviations each reward is above the mean; 0 if all are equal."""
  values = np.asarray(rewards, np.float64)
  return (values - values.mean()) / values.std() if np.ptp(values) else np.zeros_like(values)


def grpo_loss(
  model: Model, *, clip: float = 0.2, kl: float = 0.0, temperature: float = 1.0
) -> Loss:
  """Returns GRPO's loss for a `Trainer`: a mean over each episode's tokens, and then over episodes.

  Each episode needs the extras `advantage`, and `old_log_probs` from `trace.token_log_probs`. It
  may have a `count`, to stand for that many equal episodes.

  Args:
    model: The reference of the KL term.
    clip: The importance ratio gives no gain beyond this distance from 1.
    kl: The weight of the KL term; 0 leaves it out.
    temperature: The one that the episodes were sampled at.
  """

  def grpo(reference: Any, model: Model, batch: Batch) -> dict[str, tuple[Any, ...]]:
    if missing := [name for name in ("advantage", "old_log_probs") if name not in batch.extras]:
      raise ValueError(f"GRPO's loss needs episode.with_extras({missing[0]}=...)")
    is_sampled, extras = batch.weights > 0, batch.extras
    tokens = jnp.maximum(is_sampled.sum(axis=1, keepdims=True), 1)
    weights = is_sampled * extras.get("count", 1.0) / tokens

    def mean(values: Values, weight: float = 0) -> tuple[Any, ...]:
      return jnp.sum(values * weights), jnp.sum(weights), weight

    log_probs = model.log_probs(batch, temperature)  # No dropout, or the first ratio is not 1.
    ratio, advantage = _ratio(log_probs, extras["old_log_probs"]), extras["advantage"]
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    terms = {"policy": mean(-gain, 1), "ratio": mean(ratio), "clipped": mean(abs(ratio - 1) > clip)}
    if kl:
      inverse = _ratio(model.with_params(reference).log_probs(batch, temperature), log_probs)
      terms["kl"] = mean(inverse - jnp.log(inverse) - 1, kl)
    return terms | {name: mean(extras[name]) for name in _LOGGED if name in extras}

  # Under an adapter, only the adapter's first weights are kept twice.
  return jax.tree_util.Partial(grpo, model.params if kl else None)


def _ratio(log_probs: Array, others: Values) -> Array:
  return jnp.exp(jnp.clip(log_probs - others, -_MOST_LOG_RATIO, _MOST_LOG_RATIO))
