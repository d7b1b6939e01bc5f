"""Guessing a trace from its prompt, with no model: to draft for speculative decoding, and to size.

The prompt's list of actions is the guess at the words, and each picture the guess at the next.
"""

import dataclasses

from mvot_jax.episode import Episode, Image, Part, Text
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.template import Template

_PARTS_FOR_A_TEXT = 8  # Stops a method that never asks for words, and never ends.


def drafted(template: Template, episode: Episode, wanted: Part) -> Part:
  """Fills in a part that a method has asked for, unless the method gave a draft of its own."""
  if isinstance(wanted, Text) and not wanted.text:
    step = sum(isinstance(part, Text) and bool(part.text) for part in episode.trace)
    return Text(template.guess(step, episode.actions), generated=True)
  if isinstance(wanted, Image) and wanted.source is None and wanted.codes is None:
    last = next((part for part in episode.parts[::-1] if isinstance(part, Image)), wanted)
    is_first = any(last is part for part in episode.prompt)
    caption = template.wording.first_caption if is_first else last.caption
    return dataclasses.replace(last, caption=caption, generated=True, ids=None)
  return wanted


def limits(template: Template, method: Method, episode: Episode) -> tuple[int, int]:
  """The most texts that a rollout may generate, and the most parts that it may come to."""
  texts = method.max_texts(template.most_steps(episode))
  return texts, len(episode.parts) + _PARTS_FOR_A_TEXT * texts


def expected(template: Template, method: Method, episode: Episode) -> Episode:
  """How the episode would go on if the model agreed with every draft."""
  _, most = limits(template, method, episode)
  while len(episode.parts) < most and (part := method.next_part(episode)):
    episode = episode.then(drafted(template, episode, part) if part.generated else part)
  return episode


def typical(template: Template, method: Method, action: str = "") -> Episode:
  """The expected episode of a longest list, with no pixels. It shows what a method asks for."""
  actions = [next(iter(template.wording.actions), action)] * max(2, template.max_actions)
  start = template.start(actions, Image())
  # As every later picture is, the first is followed by a caption alone.
  parts = start.parts[0], Image(caption=template.wording.first_caption, step=0)
  return expected(template, method, dataclasses.replace(start, parts=parts))
