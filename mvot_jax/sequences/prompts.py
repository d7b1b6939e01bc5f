"""From a picture and a list of actions, as users give them, to a checked prompt."""

import os
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
from etils import epath

from mvot_jax.episode import Episode, Frame, Image
from mvot_jax.io import image_files
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.codec import Codes
from mvot_jax.tokenizers.text import UnfamiliarInputError

ImageLike = Frame | PIL.Image.Image | str | os.PathLike[str] | Callable[[], Frame]


def make_prompt(
  processor: Processor,
  picture: ImageLike | Sequence[ImageLike],
  actions: str | Sequence[str],
  positions: int,
  mission: str = "",
) -> Episode:
  """Returns the prompt, or refuses a list, a text or an image that the model cannot read."""
  task = processor.task.with_mission(mission)
  names = task.read_actions(actions)
  if task.is_free_form:
    pictures: Any = picture if isinstance(picture, list | tuple) else [picture]
    start = task.prompt(names, *(encode_image(processor, each) for each in pictures))
    _check_room(processor, len(processor.context_tokens(start)), positions, UnfamiliarInputError)
    return start
  if isinstance(picture, list | tuple) and (not picture or np.ndim(picture[0]) != 2):
    raise ValueError("this model takes one picture; only those of interleaved data take a list")
  needed, frames = len(processor.text.encode(task.prompt_text(names))), 2 if processor.draws else 1
  _check_room(processor, needed + frames * processor.frame_length, positions)
  return task.prompt(names, _first_frame(processor, typing.cast(ImageLike, picture)))


def encode_image(processor: Processor, picture: ImageLike) -> Image:
  """A picture that is a function is not kept in memory."""
  frame = _pixels(picture)
  return _encoded(processor, picture, frame, processor.images.encode_frame(frame))


def _first_frame(processor: Processor, picture: ImageLike) -> Image:
  """Encodes a prompt's image. A task may first redraw its cells as they looked in training."""
  images, frame = processor.images, _pixels(picture)
  found = images.quantizer.find_grid(images.resize(frame)) if images.sizes else None
  if found is None:
    return _encoded(processor, picture, frame, images.encode_frame(frame))
  redrawn = processor.task.redraw(
    found.crop, images.quantizer.decode_frame(found.codes), found.size
  )
  codes = (
    images.pad(found.codes) if redrawn is None else images.encode_known_frame(redrawn, found.size)
  )
  return _encoded(processor, picture, frame, codes)


def _pixels(picture: ImageLike) -> Frame:
  if isinstance(picture, str | os.PathLike):
    return image_files.read_picture(epath.Path(picture).expanduser())
  return image_files.as_frame(picture() if callable(picture) else picture)


def _encoded(processor: Processor, picture: ImageLike, frame: Frame, codes: Codes) -> Image:
  size = len(codes) if processor.images.is_unpadded else None
  return Image(picture if callable(picture) else frame, codes=codes, size=size)


def _check_room(
  processor: Processor, needed: int, positions: int, error: type[ValueError] = ValueError
) -> None:
  if needed >= positions and processor.sees_prompt:
    raise error(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )
