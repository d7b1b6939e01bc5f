"""From a picture and a list of actions, as users give them, to a checked prompt."""

import os
from collections.abc import Callable, Sequence

import PIL.Image
from etils import epath

from mvot_jax.environments import files, tasks
from mvot_jax.episode import Episode, Frame, Image
from mvot_jax.sequences.processor import Processor

Picture = Frame | PIL.Image.Image | str | os.PathLike[str] | Callable[[], Frame]


def prompt(
  processor: Processor, task: str, picture: Picture, actions: str | Sequence[str], positions: int
) -> Episode:
  """Refuses a list, a text or a picture that the model cannot read."""
  template, known = processor.template, processor.template.wording.actions
  if isinstance(actions, str):
    names = tasks.read_actions(actions, known)
  else:
    names = [tasks.read_action(action, known) for action in actions]
  template.check_length(names)
  needed = len(processor.text.encode(template.prompt(names)))
  needed += processor.frame_length * (1 + processor.draws)
  if needed >= positions and processor.sees_prompt:
    raise ValueError(
      f"the prompt and its first frames need {needed} positions; the model has {positions}"
    )
  return template.start(names, image(processor, task, picture))


def image(processor: Processor, task: str, picture: Picture) -> Image:
  """A picture that is a function is not kept in memory."""
  if isinstance(picture, str | os.PathLike):
    frame = files.read_picture(epath.Path(picture).expanduser())
  else:
    frame = files.as_frame(picture() if callable(picture) else picture)
  fitted = files.squared(frame) if tasks.is_users_own(task) else frame
  codes = processor.images.encode_frame(fitted)
  size = len(codes) if processor.is_unpadded else None
  return Image(picture if callable(picture) else frame, codes=codes, size=size)
