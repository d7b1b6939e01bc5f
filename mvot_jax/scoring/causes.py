"""Why a chain of thought went wrong: the first of its sentences that is not the true one."""

import itertools
import re

from mvot_jax.environments.protocol import Problem
from mvot_jax.scoring.metrics import Result
from mvot_jax.sequences.methods import CoT
from mvot_jax.sequences.template import Template

CAUSES = ("layout", "position", "step", "answer", "endless")
_SENTENCE_END = re.compile(r"(?<=\.) ")


def cause(template: Template, result: Result) -> str:
  """Returns one of `CAUSES` for a wrong result of the method "cot".

  "layout" misreads the first picture, "position" loses the agent on the way, "step" takes the wrong
  action, caption or time to stop, and "answer" draws the wrong conclusion from a true trace. An
  "endless" chain ran past its limit, and its words are not kept.
  """
  if not result.trace.ending:
    return "endless"
  true, written = (
    _sentences(true_chain(template, result.problem)),
    _sentences(result.trace.ending),
  )
  pairs = enumerate(itertools.zip_longest(true, written))
  first = next((index for index, (a, b) in pairs if a != b), len(true))
  if first < len(_sentences(result.problem.description)):
    return "layout"
  if first >= len(true) - 1:
    return "answer"
  return "position" if true[first].startswith("The agent is at") else "step"


def true_chain(template: Template, problem: Problem) -> str:
  return CoT().ending(CoT().episode(template.true_episode(problem)))


def misplaces_holes(result: Result) -> bool:
  """The error that the paper counts on FrozenLake."""
  true = [each for each in _sentences(result.problem.description) if each.startswith("Holes")]
  return bool(result.trace.ending) and not set(true) <= set(_sentences(result.trace.ending))


def _sentences(text: str) -> list[str]:
  return _SENTENCE_END.split(text.strip())
