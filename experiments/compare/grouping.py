"""Sorting runs into groups that differ only in their seed, and naming each group."""

import dataclasses
import os
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from mvot_jax.experiments.compare.groups import Group
from mvot_jax.experiments.compare.runs import Run
from mvot_jax.experiments.run import RunJob
from mvot_jax.training.config import FREE_SETTINGS

_NO_SETTINGS = (*FREE_SETTINGS, "seed", "out", "logger", "task", "test_count", "scorer")
_MOST_NAMED = 4  # Settings in a label.


def grouped(runs: Sequence[Run], ignored: Collection[str] = ()) -> list[Group]:
  """Task by task, in the order given. A label has the settings in which a group stands out."""
  groups = []
  for task in dict.fromkeys(run.task for run in runs):
    own = [run for run in runs if run.task == task]
    names = dict.fromkeys(name for run in own for name in run.settings)
    kept = [x for x in names if x.removeprefix("evaluate ") not in (*_NO_SETTINGS, *ignored)]
    members: dict[tuple[str, ...], list[Run]] = {}
    for run in own:
      key = run.label, *(run.settings.get(name, _USUAL.get(name, "")) for name in kept)
      members.setdefault(key, []).append(run)
    settings = [dict(zip(kept, key[1:], strict=True)) for key in members]
    pairs = list(zip(members.values(), settings, strict=True))
    unnamed = [each for group, each in pairs if not group[0].label]
    labels = [group[0].label or _label(group, each, unnamed) for group, each in pairs]
    for label, group in zip(labels, members.values(), strict=True):
      kinds = _by_contents(group, ignored)
      for kind in kinds:
        others = [run for other in kinds if other is not kind for run in other]
        causes = sorted({x for other in others for x in _differences(kind[0], other, ignored)})
        for place, part in _without_repeats(kind).items():
          if len(kinds) > 1 or (not place and labels.count(label) > 1):
            place = part[0].place
          groups.append(Group(task, f"{label} ({place})" if place else label, part, causes))
  return groups


def _by_contents(runs: Sequence[Run], ignored: Collection[str]) -> list[list[Run]]:
  """Splits runs with the same settings by what those named, such as the data at a path.

  An older run has recorded less. It joins the others unless it could belong to several kinds.
  """
  kinds = list[list[Run]]()
  for run in sorted(runs, key=lambda run: -len(run.contents)):
    alike = [kind for kind in kinds if not any(_differences(run, x, ignored) for x in kind)]
    if len(alike) > 1:
      alike = [kind for kind in alike if kind[0].contents.keys() == run.contents.keys()]
    if alike:
      alike[0].append(run)
    else:
      kinds.append([run])
  order = {id(run): index for index, run in enumerate(runs)}
  in_order = [sorted(kind, key=lambda run: order[id(run)]) for kind in kinds]
  return sorted(in_order, key=lambda kind: order[id(kind[0])])


def _differences(run: Run, other: Run, ignored: Collection[str]) -> set[str]:
  shared = run.contents.keys() & other.contents.keys()
  return {key[0] for key in shared if run.contents[key] != other.contents[key]} - set(ignored)


def _usual(field: dataclasses.Field[Any]) -> str:
  usual = field.metadata.get("usual", field.default)
  return "" if usual is None else str(usual)


# A run that is older than a flag had its default.
_USUAL = {field.name: _usual(field) for field in dataclasses.fields(RunJob)}
_USUAL |= {"unusual_share": "0.0", "restart_share": "0.0"}  # As a run records none of them.


def _label(runs: Sequence[Run], own: Mapping[str, str], all_of: Sequence[Mapping[str, str]]) -> str:
  """The method, and the other settings that not every group of that method shares."""
  method = runs[0].settings.get("method") or runs[0].settings.get("model", "run")
  alike = [each for each in all_of if each.get("method") == own.get("method")]
  varying = [name for name in own if any(each[name] != own[name] for each in alike)]
  named = [f"{x}={os.path.basename(own[x])}" for x in varying if own[x] != _USUAL.get(x, "")]
  if len(named) > _MOST_NAMED:
    return os.path.basename(os.path.abspath(runs[0].place))
  return ", ".join([method, *named])


def _without_repeats(runs: Sequence[Run]) -> dict[str, list[Run]]:
  """Runs with the same flags and seed are no further seeds. Their folders tell them apart."""
  namings: list[Callable[[str], str]] = [
    lambda _: "",
    os.path.dirname,
    lambda place: re.sub(r"\d+$", "*", place),
    lambda place: place,
  ]
  for named in namings:
    if len({(named(run.place), run.seed) for run in runs}) == len(runs):
      break
  return {x: [run for run in runs if named(run.place) == x] for x in (named(r.place) for r in runs)}
