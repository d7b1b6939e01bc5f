"""Checks of a finished trace. The model is done before any of them runs, and sees none of them."""

import dataclasses
import functools
import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Bool

from mvot_jax.environments import grid, questions, tasks
from mvot_jax.environments.art import gymnasium_tiles
from mvot_jax.environments.art.canvas import CELL_PIXELS
from mvot_jax.environments.planning import replay
from mvot_jax.environments.planning.reading import read_world, with_faint_walls
from mvot_jax.environments.planning.task import NO_PATH
from mvot_jax.environments.planning.world import World
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Image, verdict
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences import methods
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.patch_vq import PatchVQ


class PlanError(ValueError):
  """A plan fails on the cells of its picture, or the picture shows no problem to plan for.

  Attributes:
    trace: All that the model wrote and drew. Its `doubts` say what is wrong.
  """

  def __init__(self, trace: Trace):
    super().__init__(trace)
    self.trace = trace

  def __str__(self) -> str:
    return f"{'; '.join(self.trace.doubts)}. Pass check=False to get the trace all the same"


def with_departure(trace: Trace, processor: Processor, task: str) -> Trace:
  may_skip = methods.is_users_own(processor.method)
  doubt = departure(trace, trace.episode.actions, processor.template, task, may_skip)
  return dataclasses.replace(trace, doubts=(doubt,) if doubt else ())


def with_replay(trace: Trace, processor: Processor, art: str, is_edited: bool = False) -> Trace:
  """Holds a trace against its task's rules, on the cells of its picture, if those can be read.

  An edited trace no longer follows from its picture, so only its question is checked.
  """
  first = next((part for part in trace.episode.prompt if isinstance(part, Image)), None)
  if first is None or tasks.is_users_own(processor.task):
    return trace
  try:
    truth = _read_question(processor, first, trace.episode.actions, art)
  except ValueError as error:
    return dataclasses.replace(trace, doubts=(str(error), *trace.doubts))
  if truth is None or trace.answer is None or trace.doubts or is_edited:
    return trace
  if isinstance(truth, World):
    fault = replay.fault(truth, None if trace.answer == NO_PATH else trace.plan)
  else:
    fault = _misplaced_agent(trace, truth, processor) or _wrong_answer(trace, truth)
  return dataclasses.replace(trace, doubts=(fault,) if fault else (), replayed=True)


def _read_question(
  processor: Processor, first: Image, actions: Sequence[str], art: str
) -> World | Problem | None:
  """Returns a planner's world, or the true trace of a list. None means that the art is unknown."""
  images = processor.images
  sizes = [x for x in ([first.size] if first.size else images.sizes) if isinstance(x, int)]
  assert first.codes is not None
  seen = images.decode_frame(first.codes) if images.sizes else first.pixels  # With no margin.
  if not processor.template.plans:
    return questions.read_problem(processor.task, seen, actions, sizes)
  task = tasks.get_task(processor.task)
  if art not in task.kind.ARTS:
    art = "drawn"
  elif not gymnasium_tiles.is_installed():
    return None
  sizes = sizes or [min(max(len(seen) // CELL_PIXELS, 2), grid.MAX_SIZE), *task.SIZE_WEIGHTS]
  world = read_world(task.kind, seen, sizes, art)
  return world and with_faint_walls(world, seen)


def _misplaced_agent(trace: Trace, truth: Problem, processor: Processor) -> str | None:
  """Names the first drawn frame that does not show the agent where the rules put it."""
  images = processor.images
  if not isinstance(images, PatchVQ) or images.keeps_shape:  # Its codes stand for no cells.
    return None
  if not methods.draws_each_move(processor.method.name):
    return None
  assert truth.focus
  if len(trace.steps) != len(truth.executed):
    return f"the trace has {len(trace.steps)} steps, but the rules allow {len(truth.executed)}"
  for number, (step, focus) in enumerate(zip(trace.steps, truth.focus[1:], strict=True), 1):
    if np.argwhere(_shows_agent(truth.task, images)[step.codes]).tolist() != [list(focus.agent)]:
      return f"frame {number} is impossible: the agent must be at {list(focus.agent)} alone"
  return None


@functools.lru_cache(8)
def _shows_agent(task: str, images: PatchVQ) -> Bool[np.ndarray, " K"]:
  """Returns whether each code's tile has the agent on it."""
  return np.array([questions.shows_agent(task, tile) for tile in images.tiles])


def _wrong_answer(trace: Trace, truth: Problem) -> str | None:
  if trace.answer == truth.answer:
    return None
  return f"the list does not lead to {trace.answer} on the cells of the picture"


def departure(
  trace: Trace, actions: Sequence[str], template: Template, task: str, may_skip: bool = False
) -> str | None:
  """Says where the written steps leave the listed actions, if actions have fixed sentences.

  With `may_skip`, the trace need not name every action, but those that it names must be in order.
  """
  sentences = {name: text.strip() for name, text in template.wording.actions.items()}
  is_only_an_answer = not trace.steps and trace.ending.strip() == verdict(trace.answer)
  if not sentences or not all(sentences.values()) or is_only_an_answer or template.plans:
    return None
  find = re.compile("|".join(map(re.escape, sorted(sentences.values(), key=len)[::-1]))).findall
  if may_skip:
    named = find(" ".join([*(step.text for step in trace.steps), trace.ending]))
    listed = (sentences[action] for action in actions)
    if all(sentence in listed for sentence in named):  # Each search goes on from the last.
      return None
  written = [text for step in trace.steps for text in find(step.text) or [step.text]]
  written += find(trace.ending)
  for number, (own, action) in enumerate(zip(written, actions, strict=False), 1):
    if own != sentences[action]:
      return f"step {number} says {own!r}, but the list says {sentences[action]!r}"
  is_short = len(written) < len(actions) and not questions.may_end_early(task, trace.answer)
  if len(written) > len(actions) or (is_short and trace.answer is not None):
    return f"the trace has {len(written)} steps, but the list has {len(actions)}"
  return None
