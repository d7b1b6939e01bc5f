"""A study's datasets, and the parts of them that are scored apart."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from mvot_jax import hosts
from mvot_jax.environments import datasets, paper, sampling
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.report.dataset_statistics import beside_the_paper
from mvot_jax.experiments.study.folder import Folder

Splits = Mapping[str, Sequence[Problem]]
_SHORT_LISTS = 0.8  # The quantile of list lengths that narrow training stops at.


def prepare(folder: Folder, task: str, share: float) -> None:
  """With a `share` of 1, writes what `mvot generate --paper` does."""
  if hosts.is_first() and not datasets.holds_dataset(folder.data(task)):
    draw = functools.partial(paper.draw_split, get_task(task), share=share)
    datasets.write_dataset(folder.data(task), {s: draw(s) for s in sampling.SPLITS}, seed=0)
  hosts.wait_for_all("drew a dataset")
  if not folder.read(task, "data"):
    splits = read(folder, task)
    record = {"statistics": list(beside_the_paper(splits)), "layouts": " ".join(layouts(splits))}
    folder.write(task, "data", record)


@functools.cache
def read(folder: Folder, task: str) -> Splits:
  return datasets.read_splits(folder.data(task))


def narrowed(splits: Splits) -> Splits:
  """Leaves the largest grids and the longest lists to the test split."""
  size = max(problem.size or 0 for problem in splits["train"])
  longest = math.ceil(np.quantile([len(p.actions) for p in splits["train"]], _SHORT_LISTS))
  kept = {
    split: [p for p in splits[split] if p.size != size and len(p.actions) <= longest]
    for split in ("train", "validation")
  }
  return {**splits, **kept}


def layouts(splits: Splits) -> list[str]:
  """For each test problem, its grid size and whether training has its layout: "3new" or "3seen"."""
  known = set(map(paper.scenery, splits["train"]))
  return [f"{p.size}{'seen' if paper.scenery(p) in known else 'new'}" for p in splits["test"]]


def groups(train: Sequence[Problem]) -> dict[str, Callable[[Problem], bool]]:
  """Kinds of test problem, by what training held of their like."""
  sizes = {problem.size for problem in train}
  longest = max(len(problem.actions) for problem in train)
  return {
    "within": lambda p: p.size in sizes and len(p.actions) <= longest,
    "larger": lambda p: p.size not in sizes and len(p.actions) <= longest,
    "longer": lambda p: p.size in sizes and len(p.actions) > longest,
    "larger_and_longer": lambda p: p.size not in sizes and len(p.actions) > longest,
  }
