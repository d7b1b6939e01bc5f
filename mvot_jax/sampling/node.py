"""The `Node`: a point in a tree of imagined steps."""

import dataclasses
from collections.abc import Hashable, Sequence

import numpy as np
from jaxtyping import Int

from mvot_jax.episode import Episode, Frame, Image, last_image
from mvot_jax.sampling.trace import Trace, make_trace
from mvot_jax.sequences.processor import Processor


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Node:
  """An episode that ends in a frame, or in an answer. It holds no memory on a device.

  Attributes:
    episode: The prompt and every step so far, with the tokens that were sampled. `Model.pack`
      takes it as it is.
    parent: The node that it came from, or None for a root.
    action: The name of the action that its step's words spell, or "" if they spell none.
    depth: How many steps lead to it.
    log_probability: That of all the words and frames since the root, at temperature 1. Words that
      were given count with the probability that the model has for them.
    is_terminal: Whether the model's likeliest words after the frame were an answer, which `episode`
      then ends with, or a limit was reached.
  """

  episode: Episode = dataclasses.field(repr=False)
  parent: "Node | None" = dataclasses.field(default=None, repr=False)
  action: str = ""
  depth: int = 0
  log_probability: float = 0.0
  is_terminal: bool = False
  processor: Processor = dataclasses.field(repr=False)
  # These two are for the node's own step.
  token_log_probs: Sequence[float] = dataclasses.field(default=(), repr=False)
  passes: int = dataclasses.field(default=0, repr=False)

  @property
  def codes(self) -> Int[np.ndarray, "h w"]:
    """Its last whole frame, as [h, w] codes."""
    return self.processor.codes(self._last_frame())

  @property
  def image(self) -> Frame:
    """Those codes as pixels, uint8 [H, W, 3]."""
    return self.processor.images.decode_frame(self.codes)

  @property
  def key(self) -> Hashable:
    """A value that nodes share if they have the same last frame, with the same caption."""
    frame = self._last_frame()
    is_first = frame is last_image(self.episode.prompt)  # Its caption has the prompt's last words.
    caption = self.processor.task.wording.first_caption if is_first else frame.caption
    codes = self.processor.codes(frame)
    return codes.shape, codes.tobytes(), caption.strip()

  @property
  def answer(self) -> str | None:
    """What the model answered here, or None if it has not."""
    return self.episode.answer

  @property
  def path(self) -> list["Node"]:
    """The nodes from its root to it."""
    nodes = [self]
    while nodes[-1].parent:
      nodes.append(nodes[-1].parent)
    return nodes[::-1]

  def trace(self) -> Trace:
    """Returns the trace of its episode, which can be shown, saved or scored."""
    log_probs = [x for node in self.path for x in node.token_log_probs]
    passes = sum(node.passes for node in self.path)
    return make_trace(self.processor, self.episode, log_probs, self.log_probability, passes)

  def _last_frame(self) -> Image:
    images = (part for part in reversed(self.episode.parts) if isinstance(part, Image))
    frame = next((image for image in images if not image.cut_off), None)
    if frame is None:
      raise ValueError("this node has no frame, since its prompt has no picture")
    return frame
