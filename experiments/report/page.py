"""The self-contained report.html."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.environments.protocol import Frame
from mvot_jax.environments.sampling import spread
from mvot_jax.episode import Episode
from mvot_jax.experiments.report.by_length import draw_by_length
from mvot_jax.experiments.report.curves import draw_curves
from mvot_jax.experiments.report.html import data_url, render
from mvot_jax.experiments.report.parts import shown_parts, thumbnail
from mvot_jax.scoring.metrics import Result
from mvot_jax.tokenizers.cells import trim_margin

_STRIPS_IN_A_SECTION = 12
_FRAMES_IN_A_PLAN = 26


def render_report(
  scores: Mapping[str, Any], results: Sequence[Result], history: Sequence[Mapping[str, Any]]
) -> str:
  right = [result for result in results if result.is_correct]
  wrong = [result for result in results if not result.is_correct]
  groups = {"Right answer": right, "Wrong answer, or none": wrong}
  if any(result.has_frames for result in results):
    groups = {
      "Right answer, every frame right": [r for r in right if not r.first_wrong_frame],
      "Wrong answer, or none": wrong,
      "Right answer despite a wrong frame": [r for r in right if r.first_wrong_frame],
    }
  if results[0].problem.episode:
    return _render_traces(scores, groups, history)
  plans = "shortest" in scores
  sections = [
    {"title": title, "count": len(group), "strips": [_strip(r, plans) for r in _varied(group)]}
    for title, group in groups.items()
  ]
  return render(
    __package__,
    "plans.html.jinja" if plans else "report.html.jinja",
    by_length=data_url("image/png", draw_by_length({"model": [scores]})) if plans else None,
    scores=scores,
    sections=sections,
    draws=any(result.has_frames or result.trace.steps for result in results),
    curves=_curves(history),
  )


def render_mixture(scores: Mapping[str, Any], history: Sequence[Mapping[str, Any]]) -> str:
  named = {**scores, "task": ", ".join(scores["by_task"])}
  return render(__package__, "mixture.html.jinja", scores=named, curves=_curves(history))


def _render_traces(
  scores: Mapping[str, Any],
  groups: Mapping[str, Sequence[Result]],
  history: Sequence[Mapping[str, Any]],
) -> str:
  def example(result: Result) -> dict[str, Any]:
    true, made = result.problem.episode or Episode(()), result.trace.episode
    parts = {"prompt": true.prompt, "made": made.trace, "true": true.trace}
    return {"result": result, **{name: shown_parts(each) for name, each in parts.items()}}

  sections = [
    {"title": title, "count": len(group), "examples": list(map(example, _varied(group)))}
    for title, group in groups.items()
  ]
  values = {"scores": scores, "sections": sections, "curves": _curves(history)}
  return render(__package__, "traces.html.jinja", **values)


def _curves(history: Sequence[Mapping[str, Any]]) -> str | None:
  return data_url("image/svg+xml", draw_curves(history)) if history else None


def _varied(results: Sequence[Result]) -> list[Result]:
  """The first of each grid size and answer, then the second of each, until the section is full."""
  kinds: dict[tuple[object, str], list[Result]] = {}
  for result in results:
    kinds.setdefault((result.problem.size, result.problem.answer), []).append(result)
  in_turn = itertools.chain.from_iterable(itertools.zip_longest(*kinds.values()))
  return list(itertools.islice(filter(None, in_turn), _STRIPS_IN_A_SECTION))


def _strip(result: Result, plans: bool) -> dict[str, Any]:
  problem = result.problem
  if plans:  # It has no one true trace.
    steps = spread(result.trace.steps[::-1], _FRAMES_IN_A_PLAN)[::-1]
    shown = [{"step": step, "imagined": _thumbnail(step.image)} for step in steps]
    return {"result": result, "first": _thumbnail(problem.frames[0]), "columns": shown}
  frames = (problem.frames[step] for step in result.true_steps)
  spans = itertools.pairwise([0, *result.true_steps])
  actions = (", ".join(problem.executed[start:stop]) for start, stop in spans)
  pairs = itertools.zip_longest(result.trace.steps, frames, actions)
  columns = [
    {
      "step": step,
      "action": action,
      "imagined": _thumbnail(step.image) if step else None,
      "true": None if true is None else _thumbnail(true),
    }
    for step, true, action in pairs
  ]
  height, width, _ = (first := problem.frames[0]).shape
  is_wide = width >= 2 * height
  return {"result": result, "first": _thumbnail(first), "columns": columns, "is_wide": is_wide}


def _thumbnail(frame: Frame) -> str:
  return thumbnail(trim_margin(frame))
