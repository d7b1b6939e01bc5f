"""The objective of GRPO (Shao et al., DeepSeekMath, 2024): rewards, advantages and the loss."""

import inspect
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mvot_jax.api import Model
from mvot_jax.episode import Episode
from mvot_jax.io import plugins
from mvot_jax.sampling.trace import Trace
from mvot_jax.scoring.metrics import as_scalar
from mvot_jax.sequences.batch import Batch, Values, pad
from mvot_jax.sequences.rows import Row, make_rows
from mvot_jax.task import Problem
from mvot_jax.training.loss import Loss

_LOGGED_EXTRAS = ("reward", "cut_off", "equal_groups")
_MOST_LOG_RATIO = 20.0  # This keeps exp finite.
_ADDED_DEVIATION = 1e-4
_FLOAT32_ROUNDING = 3e-7  # A few units in the last place.
_LARGEST_REWARD = 1e30  # The log sums rewards in float32.

Reward = Callable[[Problem, Trace], float]


def group_advantages(rewards: Sequence[float]) -> Float[np.ndarray, " G"]:
  """Returns how many standard deviations each reward is above the mean.

  As in TRL and VPRL, 1e-4 is added to the deviation. Rewards that differ only by rounding give 0.
  """
  values = np.asarray(rewards, np.float64)
  if values.ndim != 1 or not values.size or not np.isfinite(values).all():
    raise ValueError(f"a group's rewards are a list of finite numbers; got {rewards!r:.60}")
  # Adam and Muon would scale even a tiny advantage up to a whole step, if no group had a real one.
  if np.allclose(values.max(), values.min(), rtol=_FLOAT32_ROUNDING, atol=1e-12):
    return np.zeros_like(values)
  return (values - values.mean()) / (values.std() + _ADDED_DEVIATION)


def grpo_loss(
  model: Model, *, clip: float = 0.2, kl: float = 0.0, temperature: float = 1.0
) -> Loss:
  """Returns GRPO's loss for a `Trainer`: a mean over each episode's tokens, and then over episodes.

  Each episode needs the extra `advantage`. It may have a `count`, to stand for that many equal
  episodes. Episodes that an old policy sampled need `old_log_probs`, a number for each sampled
  token. Without those, the old policy is the current one, and the ratio is exactly 1.

  Args:
    model: The reference of the KL term.
    clip: The importance ratio gives no gain beyond this distance from 1.
    kl: The weight of the KL term; 0 leaves it out.
    temperature: The temperature that the episodes were sampled at.
  """

  def grpo(reference: Any, model: Model, batch: Batch) -> dict[str, tuple[Any, ...]]:
    if "advantage" not in batch.extras:
      raise ValueError("GRPO's loss needs episode.with_extras(advantage=...)")
    is_sampled, extras = batch.weights > 0, batch.extras
    tokens = is_sampled.sum(axis=1)
    counts = jnp.max(is_sampled * extras.get("count", 1.0), axis=1)

    def mean(values: Values, weight: float = 0) -> tuple[Any, ...]:
      episode_means = jnp.sum(values * is_sampled, axis=1) / jnp.maximum(tokens, 1)
      return jnp.sum(episode_means * counts), jnp.sum(counts), weight

    log_probs = model.log_probs(batch, temperature)  # With dropout the first ratio would not be 1.
    old_log_probs = extras.get("old_log_probs", jax.lax.stop_gradient(log_probs))
    ratio = _probability_ratio(log_probs, old_log_probs)
    advantage = extras["advantage"]
    gain = jnp.minimum(ratio * advantage, jnp.clip(ratio, 1 - clip, 1 + clip) * advantage)
    terms = {"policy": mean(-gain, 1), "ratio": mean(ratio), "clipped": mean(abs(ratio - 1) > clip)}
    if kl:
      reference_log_probs = model.with_params(reference).log_probs(batch, temperature)
      inverse = _probability_ratio(reference_log_probs, log_probs)
      terms["kl"] = mean(inverse - jnp.log(inverse) - 1, kl)
    return terms | {name: mean(extras[name]) for name in _LOGGED_EXTRAS if name in extras}

  # Under an adapter, only the adapter's first weights are kept twice.
  return jax.tree_util.Partial(grpo, model.params if kl else None)


def split_into_rows(
  model: Model, episode: Episode, branches: int
) -> list[tuple[Row, dict[str, Any]]]:
  """Cuts a rollout into rows of at most so many branches, each with its extras.

  A row counts for its share of the rollout's sampled tokens. So the mean of the rows' means is the
  rollout's own mean, and the gradient is that of one long row.
  """
  processor = model.processor
  rows = make_rows(processor, episode, branches, processor.training_codes)
  tokens = [np.count_nonzero(pad([row], row.shape(), processor.vocabulary).weights) for row in rows]
  shares = np.array(tokens, np.float32) / max(sum(tokens), 1)
  counts = episode.extras["count"] * shares
  return [(row, {**episode.extras, "count": n}) for row, n in zip(rows, counts, strict=True)]


def _probability_ratio(log_probs: Array, others: Values) -> Array:
  return jnp.exp(jnp.clip(log_probs - others, -_MOST_LOG_RATIO, _MOST_LOG_RATIO))


# A run's stored settings hold the names of these two rewards.
def correct(problem: Problem, trace: Trace) -> float:
  """Returns 1 for what the task scores as right, such as the true answer, and else 0."""
  return problem.definition.score(problem, trace.outcome)["correct"]


def progress(problem: Problem, trace: Trace) -> float:
  """Returns the mean over a planner's sampled moves: 1 if closer, 0 if legal, and -5 if not."""
  return problem.definition.progress_reward(problem, trace.outcome, trace.episode)


_BUILT_IN_REWARDS: dict[str, Reward] = {"correct": correct, "progress": progress}


def resolve_reward(given: Reward | str) -> Reward:
  """Returns the reward function that a built-in name, a file.py:name or a function stands for."""
  reward = plugins.resolve(given, "reward")
  if isinstance(reward, str):
    reward = _BUILT_IN_REWARDS.get(reward)
  if not callable(reward):
    raise ValueError(
      f"unknown reward {given!r:.60}; choose from {', '.join(_BUILT_IN_REWARDS)}, or give a "
      "function of a problem and a trace, as file.py:name"
    )
  try:
    inspect.signature(reward).bind(None, None)
  except TypeError as error:
    raise ValueError(f"a reward takes a problem and a trace: {error}") from error
  return reward


def compute_reward(reward: Reward, problem: Problem, trace: Trace) -> float:
  """Returns a trace's reward as a float. A reward may be a NumPy, JAX or PyTorch scalar."""
  found = reward(problem, trace)
  value = as_scalar(found)
  is_number = isinstance(value, numbers.Real)
  if not (is_number and abs(value) <= _LARGEST_REWARD):
    raise ValueError(
      f"a reward must be one finite number, of size {_LARGEST_REWARD:g} at most; "
      f"got {found!r:.60} for problem {problem.id}"
    )
  return float(value)
