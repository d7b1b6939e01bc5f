"""From a picture and a list of actions, as users give them, to a checked prompt."""

import functools
import os
import typing
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import PIL.Image
from etils import epath

from mvot_jax.environments import files, tasks
from mvot_jax.environments.planning.reading import read_world, with_faint_walls
from mvot_jax.environments.planning.world import Scene, render
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Episode, Frame, Image
from mvot_jax.sequences.processor import Codes, Processor
from mvot_jax.tokenizers.interface import UnfamiliarInputError
from mvot_jax.tokenizers.patch_vq import PatchVQ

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
  read = _first_frame_to_plan_on if template.plans else image
  return template.start(names, read(processor, typing.cast(Picture, picture)))


def given_pictures(problem: Problem) -> Any:
  """All that a model gets to see of a problem, beside its actions. None is kept in memory."""
  if problem.episode is None:
    return functools.partial(problem.frames.__getitem__, 0)
  return [part.source for part in problem.episode.prompt if isinstance(part, Image)]


def image(processor: Processor, picture: Picture) -> Image:
  """A picture that is a function is not kept in memory."""
  frame = _pixels(picture)
  return _encoded(processor, picture, frame, processor.images.encode_frame(processor.fit(frame)))


def _first_frame_to_plan_on(processor: Processor, picture: Picture) -> Image:
  """Gives a planner its picture's cells as its training pictures drew them.

  There the outer wall is closed, both cells draw the wall between them, and the flag is under the
  walker. A picture in other art, or one that shows no problem, keeps its codes.
  """
  images = processor.images
  if not isinstance(images, PatchVQ) or images.keeps_shape:
    return image(processor, picture)
  frame = _pixels(picture)
  codes, crop, size = images.find_grid(processor.fit(frame))
  kind = tasks.get_task(processor.task).kind
  try:
    # The pixels come first, since a lossy code may stand for another kind of cell.
    world = read_world(kind, crop, [size]) or read_world(kind, images.decode_frame(codes), [size])
  except ValueError:
    world = None  # The checks of the finished trace say what is wrong with the picture.
  if world:
    world = with_faint_walls(world, crop)
    codes = images.encode_known_frame(render(Scene(world, world.first)), size)
  return _encoded(processor, picture, frame, codes)


def _pixels(picture: Picture) -> Frame:
  if isinstance(picture, str | os.PathLike):
    return files.read_picture(epath.Path(picture).expanduser())
  return files.as_frame(picture() if callable(picture) else picture)


def _encoded(processor: Processor, picture: Picture, frame: Frame, codes: Codes) -> Image:
  size = len(codes) if processor.is_unpadded else None
  return Image(picture if callable(picture) else frame, codes=codes, size=size)


def _check_room(
  processor: Processor, needed: int, positions: int, error: type[ValueError] = ValueError
) -> None:
  if needed >= positions and processor.sees_prompt:
    raise error(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )
