"""Checks that put warnings in a finished trace's `doubts`. The model sees none of them."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Bool

from mvot_jax.episode import Cell, Image
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences.processor import Processor
from mvot_jax.task import Problem, Task
from mvot_jax.tokenizers.codec import Quantizer


class PlanError(ValueError):
  """The error for a plan that fails on the cells of its image, or an image with no problem in it.

  Attributes:
    trace: All that the model wrote and drew. Its `doubts` say what is wrong.
  """

  def __init__(self, trace: Trace):
    super().__init__(trace)
    self.trace = trace

  def __str__(self) -> str:
    return f"{'; '.join(self.trace.doubts)}. Pass check=False to get the trace all the same"


def check_follows_actions(trace: Trace, processor: Processor) -> Trace:
  """Returns the trace with a warning if its steps deviate from the prompt's list of actions."""
  steps = [step.text for step in trace.steps]
  may_skip = not processor.method.is_built_in
  warning = processor.task.find_departure(
    trace.episode.actions, steps, trace.ending, trace.answer, may_skip
  )
  return dataclasses.replace(trace, doubts=(warning,) if warning else ())


def check_against_image(
  trace: Trace, processor: Processor, art: str, is_edited: bool = False
) -> Trace:
  """Returns the trace with any warning from replaying it on the grid in its prompt's image.

  The trace is returned unchanged if the task cannot read that image. An edited trace no longer
  follows from its image, so then only the problem that the image shows is checked.
  """
  first = next((part for part in trace.episode.prompt if isinstance(part, Image)), None)
  if first is None or first.codes is None:
    return trace
  task, images = processor.task, processor.images
  sizes = [x for x in ([first.size] if first.size else images.sizes) if isinstance(x, int)]
  # Decoded tile codes show the grid alone, without the margin that a user's image may have.
  pixels = images.decode_frame(first.codes) if images.sizes else first.pixels
  try:
    problem = task.read_problem(pixels, trace.episode.actions, sizes, art)
  except ValueError as error:
    return dataclasses.replace(trace, doubts=(str(error), *trace.doubts))
  if problem is None or trace.answer is None or trace.doubts or is_edited:
    return trace
  fault = task.find_fault(problem, trace.outcome, _find_agents(trace, processor))
  return dataclasses.replace(trace, doubts=(fault,) if fault else (), replayed=True)


def check_against_puzzle(trace: Trace, problem: Problem) -> Trace:
  """Returns the trace with any warning from replaying its plan in the problem's own puzzle.

  This is the fallback for a finished plan that `check_against_image` could not replay. Any other
  trace is returned unchanged.
  """
  is_unchecked = trace.plan is not None and trace.answer is not None and not trace.replayed
  if not is_unchecked or trace.doubts or problem.art != "drawn":
    return trace
  fault = problem.definition.find_fault(problem, trace.outcome, None)
  return dataclasses.replace(trace, doubts=(fault,) if fault else (), replayed=True)


def _find_agents(trace: Trace, processor: Processor) -> list[list[Cell]] | None:
  """Returns the cells that show an agent in each generated frame.

  The result is None unless the method draws one frame for each move, and each code is one cell.
  """
  method, quantizer = processor.method, processor.images.quantizer
  if not (quantizer.is_square and method.is_built_in and method.draws_each_move):
    return None
  shows_agent = codes_with_agent(processor.task, quantizer)
  found = (np.argwhere(shows_agent[step.codes]).tolist() for step in trace.steps)
  return [[(row, column) for row, column in cells] for cells in found]


@functools.lru_cache(8)
def codes_with_agent(task: Task, quantizer: Quantizer) -> Bool[np.ndarray, " K"]:
  """Returns whether each code's tile has the agent on it."""
  tiles = (quantizer.decode_frame(np.array([[code]])) for code in range(len(quantizer.codebook)))
  return np.array([task.shows_agent(tile) for tile in tiles])
