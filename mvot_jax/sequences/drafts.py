"""Guessing a trace from its prompt, with no model: to draft for speculative decoding, and to size.

The prompt's list of actions is the guess at the words, and each picture the guess at the next.
"""

import dataclasses

from mvot_jax.episode import Episode, Image, Part, Text
from mvot_jax.sequences.methods import Method
from mvot_jax.task import Task

_PARTS_FOR_A_TEXT = 8  # Stops a method that never asks for words, and never ends.


def draft_part(task: Task, episode: Episode, wanted: Part) -> Part:
  """Fills in a part that a method has asked for, unless the method gave a draft of its own."""
  if isinstance(wanted, Text) and not wanted.text:
    step = sum(isinstance(part, Text) and bool(part.text) for part in episode.trace)
    return Text(task.draft_text(step, episode.actions), generated=True)
  if isinstance(wanted, Image) and wanted.source is None and wanted.codes is None:
    last = next((part for part in episode.parts[::-1] if isinstance(part, Image)), wanted)
    is_first = any(last is part for part in episode.prompt)
    caption = task.wording.first_caption if is_first else last.caption
    return dataclasses.replace(last, caption=caption, generated=True, ids=None)
  return wanted


def rollout_limits(task: Task, method: Method, episode: Episode) -> tuple[int, int]:
  """The most texts that a rollout may generate, and the most parts that it may come to."""
  texts = method.max_texts(task.max_steps(episode))
  return texts, len(episode.parts) + _PARTS_FOR_A_TEXT * texts


def expected_episode(task: Task, method: Method, episode: Episode) -> Episode:
  """How the episode would go on if the model agreed with every draft."""
  _, most = rollout_limits(task, method, episode)
  while len(episode.parts) < most and (part := method.next_part(episode)):
    episode = episode.then(draft_part(task, episode, part) if part.generated else part)
  return episode


def typical_episode(task: Task, method: Method, action: str = "") -> Episode:
  """The expected episode of a longest list, with no pixels. It shows what a method asks for."""
  actions = [next(iter(task.wording.actions), action)] * max(2, task.max_actions)
  start = task.prompt(actions, Image())
  # As every later picture is, the first is followed by a caption alone.
  parts = start.parts[0], Image(caption=task.wording.first_caption, step=0)
  return expected_episode(task, method, dataclasses.replace(start, parts=parts))
