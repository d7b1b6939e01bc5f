"""A user's images and actions as a prompt, which is all that a model gets to see of a problem."""

import contextlib
import dataclasses
import functools
import math
import os
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
from etils import epath

from mvot_jax.episode import Episode, Frame, Image
from mvot_jax.errors import OpenStartError, UnfamiliarInputError, UnfamiliarPictureError
from mvot_jax.io import image_files
from mvot_jax.sequences.processor import Processor

# The note of a prompt whose image went through the reader: a function that draws what was read.
AS_READ = "as_read"
_OPEN_LIST = "open_list"  # The note of a prompt whose list of actions a session fills in.

ImageLike = Frame | PIL.Image.Image | str | os.PathLike[str] | Callable[[], Frame]


def make_prompt(
  processor: Processor,
  image: ImageLike | Sequence[ImageLike],
  actions: str | Sequence[str],
  positions: int,
  mission: str = "",
  start: str = "",
  art: str = "drawn",
) -> Episode:
  """Returns the prompt for a user's image and actions, or refuses what the model cannot read.

  `art` is what the model was trained on.
  """

  def check_fits(needed: int, error: type[ValueError]) -> None:
    if needed >= positions and processor.sees_prompt:
      raise error(
        f"the prompt and its first frames need {needed} positions; the model has {positions}"
      )

  task = processor.task.with_mission(mission)
  actions = actions if isinstance(actions, str) else list(actions)
  is_open = task.lists_actions and not task.is_free_form and not actions
  names = [] if is_open else task.read_actions(actions)
  if task.is_free_form:
    images: Any = image if isinstance(image, list | tuple) else [image]
    prompt = task.prompt(names, *(encode_image(processor, each) for each in images))
    check_fits(len(processor.context_tokens(prompt)), UnfamiliarInputError)
    return prompt
  if isinstance(image, list | tuple) and (not image or np.ndim(image[0]) != 2):
    raise ValueError("this model takes one picture; only those of interleaved data take a list")
  text_tokens = len(processor.text.encode(task.prompt_text(names)))
  frames = 2 if processor.draws else 1
  check_fits(text_tokens + frames * processor.frame_length, ValueError)
  first, is_foreign = _encode_first_frame(processor, typing.cast(ImageLike, image), start, art)
  needed = frames * math.prod(processor.code_shape(first))
  if needed >= positions:  # A model with a window takes larger grids than it was trained on.
    raise UnfamiliarPictureError(
      f"frames of this grid need over {needed} positions; the model has {positions}"
    )
  prompt = task.prompt(names, first)
  notes = dict(prompt.notes)
  if is_open:
    notes[_OPEN_LIST] = True
  if is_foreign:
    notes[AS_READ] = functools.partial(processor.images.decode_frame, processor.codes(first))
  return dataclasses.replace(prompt, notes=notes)


def has_open_list(episode: Episode) -> bool:
  """Returns whether the prompt of a model that follows a list was made with no actions."""
  return _OPEN_LIST in episode.notes


def _encode_first_frame(
  processor: Processor, image: ImageLike, start: str, art: str
) -> tuple[Image, bool]:
  """Returns a prompt's image with its codes, and whether the task's reader had to read it.

  The reader takes what the model's tiles refuse. Our own art needs no `start`, so with one, a model
  of that art skips the slow search for its tiles.
  """
  task, refusal = processor.task, None
  if start and not task.takes_start:
    raise ValueError(f"{task.name} takes no start; leave it out")
  goes_to_reader = not task.reads_own_art or (start and art == "drawn")
  if not (goes_to_reader and processor.images.sizes):
    try:
      return encode_image(processor, image, redraw=True), False
    except UnfamiliarPictureError as error:
      refusal = error
  pixels = _read_pixels(image)
  try:
    for frame in task.read_foreign(pixels, start):
      with contextlib.suppress(UnfamiliarPictureError):  # The model knows only one of the arts.
        read = encode_image(processor, frame)
        source = image if callable(image) else pixels
        return dataclasses.replace(read, source=source), not np.array_equal(frame, pixels)
  except UnfamiliarPictureError as error:
    if refusal is None or isinstance(error, OpenStartError):
      raise
    raise UnfamiliarPictureError(f"{refusal}; and {error}") from error
  raise refusal or UnfamiliarPictureError(f"this {task.name} model reads only its own art")


def _read_pixels(image: ImageLike) -> Frame:
  if isinstance(image, str | os.PathLike):
    return image_files.read_picture(epath.Path(image).expanduser())
  return image_files.as_frame(image() if callable(image) else image)


def encode_image(processor: Processor, image: ImageLike, redraw: bool = False) -> Image:
  """Returns a user's image as an `Image` with codes. An image given as a function stays lazy.

  With `redraw`, the task may first render the cells of its grid again, as they looked in training.
  """
  pixels, codec = _read_pixels(image), processor.images
  grid = codec.quantizer.find_grid(codec.resize(pixels)) if redraw and codec.sizes else None
  if grid is None:
    codes = codec.encode_frame(pixels)
  else:
    redrawn = processor.task.redraw(grid.crop, codec.quantizer.decode_frame(grid.codes), grid.size)
    codes = (
      codec.pad(grid.codes) if redrawn is None else codec.encode_known_frame(redrawn, grid.size)
    )
  size = len(codes) if codec.is_unpadded else None
  return Image(image if callable(image) else pixels, codes=codes, size=size)
