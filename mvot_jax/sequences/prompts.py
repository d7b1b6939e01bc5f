"""From a picture and a list of actions, as users give them, to a checked prompt."""

import functools
import os
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
from etils import epath

from mvot_jax.environments import files
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Episode, Frame, Image
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.interface import UnfamiliarInputError

Picture = Frame | PIL.Image.Image | str | os.PathLike[str] | Callable[[], Frame]


def prompt(
  processor: Processor,
  picture: Picture | Sequence[Picture],
  actions: str | Sequence[str],
  positions: int,
  mission: str = "",
) -> Episode:
  """Refuses a list, a text or a picture that the model cannot read."""
  template = processor.template.with_mission(mission)
  template.check_length(names := template.read_actions(actions))
  if template.is_free_form:
    pictures: Any = picture if isinstance(picture, list | tuple) else [picture]
    start = template.start(names, *(image(processor, each) for each in pictures))
    _check_room(processor, len(processor.context_tokens(start)), positions, UnfamiliarInputError)
    return start
  if isinstance(picture, list | tuple) and (not picture or np.ndim(picture[0]) != 2):
    raise ValueError("this model takes one picture; only those of interleaved data take a list")
  needed = len(processor.text.encode(template.prompt(names)))
  _check_room(processor, needed + processor.frame_length * (1 + processor.draws), positions)
  return template.start(names, image(processor, typing.cast(Picture, picture)))


def given_pictures(problem: Problem) -> Any:
  """All that a model gets to see of a problem, beside its actions. None is kept in memory."""
  if problem.episode is None:
    return functools.partial(problem.frames.__getitem__, 0)
  return [part.source for part in problem.episode.prompt if isinstance(part, Image)]


def image(processor: Processor, picture: Picture) -> Image:
  """A picture that is a function is not kept in memory."""
  if isinstance(picture, str | os.PathLike):
    frame = files.read_picture(epath.Path(picture).expanduser())
  else:
    frame = files.as_frame(picture() if callable(picture) else picture)
  codes = processor.images.encode_frame(processor.fit(frame))
  size = len(codes) if processor.is_unpadded else None
  return Image(picture if callable(picture) else frame, codes=codes, size=size)


def _check_room(
  processor: Processor, needed: int, positions: int, error: type[ValueError] = ValueError
) -> None:
  if needed >= positions and processor.sees_prompt:
    raise error(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )
