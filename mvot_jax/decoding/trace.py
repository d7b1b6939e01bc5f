"""What a model thought."""

import dataclasses
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from mvot_jax.environments.protocol import Frame


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Step:
  """Some words, the frame that the model drew for them, and its caption, if the task has any."""

  text: str
  codes: Int[np.ndarray, "h w"] = dataclasses.field(repr=False)
  caption: str
  _draw: Callable[[np.ndarray], Frame] = dataclasses.field(repr=False)

  @property
  def image(self) -> Frame:
    """The codes as pixels, uint8 [H, W, 3]."""
    return self._draw(self.codes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Trace:
  """A model's reasoning about one problem.

  Attributes:
    steps: In the order that it wrote them. A method that draws nothing has none.
    ending: Its last words; with no steps, all of its words.
    answer: None if it reached a limit without answering.
    passes: Forward passes of the transformer that this trace took part in.
    log_probability: Of all that it wrote and drew: a measure of its confidence.
  """

  steps: tuple[Step, ...]
  ending: str
  answer: str | None
  passes: int
  log_probability: float = dataclasses.field(default=0.0, compare=False)
