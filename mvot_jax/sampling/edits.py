"""The hooks of `Model.solve`, as one function of the episode so far."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image

from mvot_jax.episode import Episode, Image, Part, Text
from mvot_jax.sampling.trace import Step, collect_steps
from mvot_jax.sequences import prompts
from mvot_jax.sequences.processor import Processor

EditFrame = Callable[[Sequence[Step]], prompts.ImageLike | Step | None]  # Two axes mean codes.
EditWords = Callable[[Episode], str | None]


@dataclasses.dataclass
class Hooks:
  """Of one trace. `steps` are the very objects that the hooks were shown."""

  processor: Processor
  frame: EditFrame | None = None
  words: EditWords | None = None
  on_step: Callable[[Step], object] | None = None
  steps: list[Step] = dataclasses.field(default_factory=list)
  has_edited: bool = False

  def __call__(self, episode: Episode) -> Part | None:
    last, decode = episode.parts[-1], self.processor.images.decode_frame
    if isinstance(last, Text) and self.words:
      if not isinstance(words := self.words(episode), str | None):
        raise ValueError(f"edit_words must return words or None; got {words!r:.60}")
      if words is None or words == last.text:
        return None
      self.has_edited = True
      return Text(words)
    if not isinstance(last, Image):
      return None
    step = collect_steps(episode, decode)[-1]
    if self.frame and (given := self.frame((*self.steps, step))) is not None:
      last, self.has_edited = self._replaced(last, given), True
      step = dataclasses.replace(step, codes=np.array(last.codes), caption=last.caption.strip())
    self.steps.append(step)
    if self.on_step:
      self.on_step(step)
    return last

  def _replaced(self, drawn: Image, given: prompts.ImageLike | Step) -> Image:
    caption = drawn.caption
    if isinstance(given, Step):
      if given.caption != caption.strip():  # Keep the space that ends a caption.
        caption = given.caption + caption[len(caption.rstrip()) :]
      given = given.codes
    if (
      callable(given)
      or isinstance(given, str | os.PathLike | PIL.Image.Image)
      or np.ndim(given) != 2
    ):
      return dataclasses.replace(prompts.encode_image(self.processor, given), caption=caption)
    codes = self.processor.check_codes(given)
    return Image(functools.partial(self.processor.images.decode_frame, codes), caption, codes=codes)
