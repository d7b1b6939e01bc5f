"""Tables of the experiments that the paper left open."""

import collections
import string
from collections.abc import Iterator

import numpy as np

from mvot_jax.experiments.compare.groups import Group
from mvot_jax.experiments.compare.runs import of_a_cell
from mvot_jax.experiments.report.table import Row, Share, Table, Value
from mvot_jax.experiments.study.design import (
  ABLATED,
  BASELINES,
  LOSSY,
  NARROW,
  TASKS,
  VARIANTS,
  Cell,
)
from mvot_jax.experiments.study.findings import Findings, attempts
from mvot_jax.experiments.study.paper_tables import accuracy, visual
from mvot_jax.scoring.interventions import KINDS

_REACH = {
  "within": "Within both limits",
  "larger": "Larger grid",
  "longer": "Longer list",
  "larger_and_longer": "Both",
}


def tables(found: Findings) -> list[Table]:
  return [
    Table(
      "discrepancy",
      "What the discrepancy loss adds to accuracy",
      "A seed gives both models the same first weights and batches. The gain is in points, with "
      "a 95% interval over seeds and test problems.",
      [*_discrepancy(found)],
    ),
    Table(
      "tokenizers",
      "A lossy tokenizer, and round trips",
      "One seed. The ceiling is the V-Acc of true frames through the tokenizer.",
      [*_tokenizers(found)],
    ),
    Table(
      "edits",
      "Does the model use its pictures?",
      "One frame is edited mid-trace, so that the remaining actions lead to another answer. A "
      "blank frame leads to none. Per cent of answers.",
      [*_edits(found)],
    ),
    Table(
      "guidance",
      "Classifier-free guidance for frames",
      "Logits are pushed away, by this scale, from those that the model gives with no text. "
      "Compare scales, not models: the second may have a smaller budget.",
      [*_guidance(found)],
    ),
    Table(
      "layouts",
      "Accuracy on a split by layout",
      "A layout is the walls, the holes and gift, or the printer and table. Small grids repeat "
      "theirs, so new and seen ones are compared at the size with most of both. The first seed.",
      [*_layouts(found)],
    ),
    Table(
      "reach",
      "Accuracy on larger grids and longer lists than any in training",
      "These models train without the largest grids and the longest fifth of the lists. A small "
      "model has then never met the higher step numbers, nor CoT the outer cells.",
      [*_reach(found)],
    ),
    Table(
      "cells",
      "Every cell",
      "The checkpoint is the last, or that of the lowest validation loss if it answers more "
      "validation problems.",
      [*_cells(found)],
    ),
  ]


def _labels(cell: Cell) -> Row:
  return {"Task": TASKS[cell.task], "Method": VARIANTS[cell.variant].label}


def _discrepancy(found: Findings) -> Iterator[Row]:
  for task, title in TASKS.items():
    tests = {variant: found.tests(task, variant) for variant in ABLATED}
    if not (seeds := sorted(set.intersection(*map(set, tests.values())))):
      continue
    with_it, without = (
      Group(task, name, [of_a_cell("", task, name, seed, by_seed[seed]) for seed in seeds])
      for name, by_seed in tests.items()
    )
    gain = with_it.minus(without, "accuracy")
    yield {
      "Task": title,
      "With L_D": _by_seed(with_it),
      "Without": _by_seed(without),
      "Gain": gain and gain[0],
    }


def _by_seed(group: Group) -> str:
  return ", ".join(str(Share(value)) for value in group.values("accuracy").values())


def _tokenizers(found: Findings) -> Iterator[Row]:
  has_own_trips = any(cell.variant == "no_round_trips" for cell in found.design.cells)
  for cell, test in found.each("test", ("mvot", "no_round_trips") if has_own_trips else LOSSY):
    ceiling = test["tokenizer_ceiling"]["v_acc"]
    yield {**_labels(cell), "Accuracy": accuracy([test]), **visual([test]), "Ceiling": ceiling}


def _edits(found: Findings) -> Iterator[Row]:
  for cell, record in found.each("edits", ["mvot"]):
    for kind in (kind for kind in KINDS if record[kind]["count"]):
      count, edited, unedited = (record[kind][key] for key in ("count", "edited", "unedited"))
      can_follow = kind != "blank"
      yield {
        "Task": TASKS[cell.task],
        "Edit": kind,
        "Problems": count,
        "Follows the edit": Share.of(edited["follows"], count) if can_follow else None,
        "That answer, unedited": Share(unedited["follows"] / count) if can_follow else None,
        "Still right": Share.of(edited["true"], count),
        "Right, unedited": Share(unedited["true"] / count),
      }


def _guidance(found: Findings) -> Iterator[Row]:
  for cell, record in found.each("guidance", ["mvot", "guided"]):
    for scale, scores in zip(record["scales"], record["scores"], strict=True):
      figures = {
        "Accuracy": accuracy([scores]),
        "V-Acc": scores["v_acc"],
        "V-Red": scores["v_red_episodes"],
      }
      yield {**_labels(cell), "Scale": scale, "Problems": scores["count"], **figures}


def _layouts(found: Findings) -> Iterator[Row]:
  for cell, first in found.each("test", (*BASELINES, "mvot")):
    words = (found.folder.read(cell.task, "data") or {})["layouts"].split()
    sizes = np.array([word.rstrip(string.ascii_letters) for word in words])
    is_new, is_right = np.char.endswith(words, "new"), attempts(first).is_right
    counts = {size: min(np.sum(k & (sizes == size)) for k in (is_new, ~is_new)) for size in sizes}
    size = max(counts, key=counts.__getitem__)
    kinds = {
      "New layouts": is_new,
      "New, at one size": is_new & (sizes == size),
      "Seen, at that size": ~is_new & (sizes == size),
    }
    shares: dict[str, Value] = {
      n: Share.of(int(is_right[k].sum()), int(k.sum())) for n, k in kinds.items() if k.any()
    }
    shares["That size"] = int(size)
    if answers := collections.Counter(np.array(first["answers"].split())[is_new]):
      shares["Majority class, new"] = Share(max(answers.values()) / answers.total())
    yield {**_labels(cell), "Problems": int(is_new.sum()), **shares}


def _reach(found: Findings) -> Iterator[Row]:
  for cell, test in found.each("test", NARROW):
    limits = "grid {largest_grid}, {longest_list} actions".format(**test["training"])
    for key, title in _REACH.items():
      if scores := test["groups"].get(key):
        yield {
          **_labels(cell),
          "Trained up to": limits,
          "Tested on": title,
          "Problems": scores["count"],
          "Accuracy": accuracy([scores]),
          "Majority class": Share(scores["majority_class_accuracy"]),
        }


def _cells(found: Findings) -> Iterator[Row]:
  for cell in sorted(found.design.cells):
    if test := found.folder.read(cell, "test"):
      yield {
        "Cell": str(cell),
        "Steps": test["training"]["steps"],
        "Chosen step": test["training"]["chosen_step"],
        "Accuracy": accuracy([test]),
        "Unanswered": test["unanswered"],
      }
