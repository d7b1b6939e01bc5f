"""Choosing between two models' answers by how sure each is."""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float
from scipy import optimize, special

_LEAST_NLL = 1e-6  # Below this, float32 has rounded a trace's probability to 1.
_RIDGE = 0.01  # Keeps the fit finite for a model that was always right.


@dataclasses.dataclass(frozen=True)
class Attempts:
  """One model's traces of some problems."""

  is_right: Bool[np.ndarray, " N"]
  log_probability: Float[np.ndarray, " N"]


def chance_right(
  validation: Attempts, log_probability: Float[np.ndarray, " N"]
) -> Float[np.ndarray, " N"]:
  """Calibrates a trace's probability, since a frame's hundred tokens are no match for a sentence's.

  It is a logistic regression on the logarithm of the trace's negative log-likelihood (Platt, 1999).
  """
  known, signs = _features(validation.log_probability), np.where(validation.is_right, 1, -1)

  def loss(weights: np.ndarray) -> float:
    return _RIDGE * weights @ weights - special.log_expit(signs * (known @ weights)).sum()

  return special.expit(_features(log_probability) @ optimize.minimize(loss, np.zeros(2)).x)


def by_confidence(
  validations: tuple[Attempts, Attempts], tests: tuple[Attempts, Attempts]
) -> Bool[np.ndarray, " N"]:
  """Whether the surer model is right. The choice sees no test answer; a tie goes to the first."""
  first, second = (
    chance_right(known, test.log_probability)
    for known, test in zip(validations, tests, strict=True)
  )
  return np.where(first >= second, tests[0].is_right, tests[1].is_right)


def _features(log_probability: Float[np.ndarray, " N"]) -> Float[np.ndarray, "N 2"]:
  nll = np.maximum(-log_probability, _LEAST_NLL)
  return np.stack([np.ones_like(nll), np.log(nll)], axis=1)
