"""The study's analyses: why CoT errs, an ensemble, neighbours of codes, and sheets of frames."""

import dataclasses
import itertools
import re
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int
from PIL import Image, ImageDraw, ImageFont
from scipy import optimize, special

import mvot_jax
from mvot_jax.episode import Frame
from mvot_jax.scoring.metrics import Result
from mvot_jax.task import Task

CAUSES = ("layout", "position", "step", "answer", "endless")
_SENTENCE_END = re.compile(r"(?<=\.) ")
_LEAST_NLL = 1e-6  # Below this, float32 has rounded a trace's probability to 1.
_RIDGE = 0.01  # Keeps the fit finite for a model that was always right.
_SIDE, _GAP, _LABEL_WIDTH = 120, 6, 170


def classify_error(task: Task, result: Result) -> str:
  """Returns which of `CAUSES` describes the first wrong sentence of a chain of thought.

  "layout" misreads the first image, "position" loses the agent on the way, "step" takes the wrong
  action, caption or time to stop, and "answer" draws the wrong conclusion from a true trace. An
  "endless" chain ran past its limit, and its words are not kept.
  """
  if not result.trace.ending:
    return "endless"
  true = _split_sentences(true_chain(task, result.problem))
  written = _split_sentences(result.trace.ending)
  pairs = enumerate(itertools.zip_longest(true, written))
  first = next((index for index, (a, b) in pairs if a != b), len(true))
  if first < len(_split_sentences(result.problem.description)):
    return "layout"
  if first >= len(true) - 1:
    return "answer"
  return "position" if true[first].startswith("The agent is at") else "step"


def true_chain(task: Task, problem: mvot_jax.Problem) -> str:
  """Returns the chain of thought that CoT should write."""
  method = mvot_jax.CoT()
  return method.ending(method.episode(task.true_episode(problem)))


def misplaces_holes(result: Result) -> bool:
  """Returns whether a chain lists the wrong holes, the error that the paper counts on lakes."""
  true = [each for each in _split_sentences(result.problem.description) if each.startswith("Holes")]
  return bool(result.trace.ending) and not set(true) <= set(_split_sentences(result.trace.ending))


def _split_sentences(text: str) -> list[str]:
  return _SENTENCE_END.split(text.strip())


@dataclasses.dataclass(frozen=True)
class Attempts:
  """One model's outcome on each of some problems, and the probability of its trace."""

  is_right: Bool[np.ndarray, " N"]
  log_probability: Float[np.ndarray, " N"]


def calibrate(
  validation: Attempts, log_probability: Float[np.ndarray, " N"]
) -> Float[np.ndarray, " N"]:
  """Returns the probability that each trace's answer is right.

  A trace with frames has far more tokens than one without, so their raw probabilities cannot be
  compared. This is a logistic regression on the log of the negative log-likelihood (Platt, 1999).
  """
  known = _regression_features(validation.log_probability)
  signs = np.where(validation.is_right, 1, -1)

  def loss(weights: np.ndarray) -> float:
    return _RIDGE * weights @ weights - special.log_expit(signs * (known @ weights)).sum()

  return special.expit(
    _regression_features(log_probability) @ optimize.minimize(loss, np.zeros(2)).x
  )


def score_ensemble(
  validations: tuple[Attempts, Attempts], tests: tuple[Attempts, Attempts]
) -> Bool[np.ndarray, " N"]:
  """Returns whether the more confident model is right on each problem. A tie goes to the first."""
  first, second = (
    calibrate(known, test.log_probability) for known, test in zip(validations, tests, strict=True)
  )
  return np.where(first >= second, tests[0].is_right, tests[1].is_right)


def _regression_features(log_probability: Float[np.ndarray, " N"]) -> Float[np.ndarray, "N 2"]:
  nll = np.maximum(-log_probability, _LEAST_NLL)
  return np.stack([np.ones_like(nll), np.log(nll)], axis=1)


def code_embeddings(model: mvot_jax.Model) -> Float[np.ndarray, "K D"]:
  """Returns the transformer's input embedding of each image code."""
  return model.network.embeddings()[model.code_ids]


def nearest_neighbours(vectors: Float[np.ndarray, "K D"], count: int) -> Int[np.ndarray, "K N"]:
  """Returns the `count` other rows with the highest cosine to each row, the nearest first."""
  units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
  cosines = units @ units.T
  np.fill_diagonal(cosines, -np.inf)
  return np.argsort(-cosines, axis=1, kind="stable")[:, :count]


def neighbour_overlaps(
  a: Float[np.ndarray, "K D"], b: Float[np.ndarray, "K E"], counts: Sequence[int]
) -> list[float]:
  """Returns, for each k, the mean share of a code's k nearest neighbours that two spaces share."""
  in_a, in_b = (nearest_neighbours(vectors, max(counts)) for vectors in (a, b))
  return [float(np.mean((in_a[:, :k, None] == in_b[:, None, :k]).any(axis=2))) for k in counts]


def draw_sheet(rows: Mapping[str, Sequence[Frame]], titles: Sequence[str]) -> Frame:
  """Draws labelled rows of frames as one image. Frames beyond the last title are left out."""
  pitch, top = _SIDE + _GAP, 24
  font = ImageFont.load_default(14)
  sheet = Image.new("RGB", (_LABEL_WIDTH + len(titles) * pitch, top + len(rows) * pitch), "white")
  draw = ImageDraw.Draw(sheet)
  for column, title in enumerate(titles):
    draw.text((_LABEL_WIDTH + column * pitch, top - 4), title, "black", font, anchor="ld")
  for row, (label, frames) in enumerate(rows.items()):
    draw.text((_GAP, top + row * pitch + _SIDE // 2), label, "black", font, anchor="lm")
    for column, frame in enumerate(frames[: len(titles)]):
      small = Image.fromarray(frame).resize((_SIDE, _SIDE), Image.Resampling.BOX)
      sheet.paste(small, (_LABEL_WIDTH + column * pitch, top + row * pitch))
  return np.asarray(sheet)
