"""A study's folder. Its `results/` is small, and is all that the report needs."""

import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from etils import epath

from mvot_jax.episode import Frame
from mvot_jax.experiments.compare.groups import Group
from mvot_jax.experiments.compare.runs import run_from_cell
from mvot_jax.experiments.report.published import TASKS
from mvot_jax.experiments.report.writer import FIGURES, REPORT
from mvot_jax.experiments.study.designs import Cell, Design
from mvot_jax.io import files, hosts, image_files

FORMAT_VERSION = 1
DATA, RUNS, RESULTS = "data", "runs", "results"
OUTPUTS = (DATA, RUNS, RESULTS, FIGURES, REPORT, "table2.csv", "table2.tex")
TOKENIZER = "tokenizer"  # The name of the trained tokenizer's folder, under data/ and results/.

Record = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
  """A design, and the folder that holds its records.

  A record has a name and an owner, which is a cell or a task. It may have an image beside it.
  """

  design: Design
  root: epath.Path

  def path(self, owner: object, name: str, suffix: str = "json") -> epath.Path:
    """Returns the path of a record, or of its image."""
    return self.root / RESULTS / str(owner) / f"{name}.{suffix}"

  def read(self, owner: object, name: str) -> Record:
    """Returns a record in today's form, or an empty one if it has not been written."""
    path = self.path(owner, name)
    return _upgrade(name, files.read_versioned(path, FORMAT_VERSION)) if path.exists() else {}

  def write(self, owner: object, name: str, record: Record, image: Frame | None = None) -> None:
    """Writes a record after its image, so that an existing record means a complete result."""
    if hosts.is_first():
      self.path(owner, name).parent.mkdir(parents=True, exist_ok=True)
      if image is not None:
        self.path(owner, name, "png").write_bytes(image_files.png_bytes(image))
      files.write_json(self.path(owner, name), {**record, "format_version": FORMAT_VERSION})
    hosts.wait_for_all(f"wrote {name}")

  def missing_measurements(self, cell: Cell) -> list[str]:
    """Returns the measurements that a cell has yet to take."""
    return [name for name in self.design.measurement_names(cell) if not self.read(cell, name)]

  def records(self, name: str, variants: Iterable[str] = ()) -> Iterator["Seeds"]:
    """Yields a measurement's records for each task and each of `variants`, by default all."""
    variants = list(variants or self.design.variants)
    for task in TASKS:
      for variant in variants:
        way = self.design.variants[variant]
        found = {seed: self.read(Cell(task, variant, seed), name) for seed in range(way.seeds)}
        if by_seed := {seed: record for seed, record in found.items() if record}:
          yield Seeds(task, variant, way.label, by_seed)


@dataclasses.dataclass(frozen=True)
class Seeds:
  """The records of one measurement, for the seeds of one variant on one task."""

  task: str
  variant: str
  label: str
  by_seed: Mapping[int, Record]

  @property
  def first(self) -> Record:
    """The record of the lowest seed."""
    return self.by_seed[min(self.by_seed)]

  @property
  def names(self) -> dict[str, str]:
    """The first two columns of its rows in a table."""
    return {"Task": TASKS[self.task], "Method": self.label}

  def to_group(self, size: str = "") -> Group:
    """Returns records of the test as a group of runs, with the scores of one grid size or all."""
    runs = []
    for seed, record in self.by_seed.items():
      cell = Cell(self.task, self.variant, seed)
      run = run_from_cell(str(cell), self.task, self.variant, seed, record)
      runs.append(dataclasses.replace(run, scores=record["by_size"][size]) if size else run)
    return Group(TASKS[self.task], self.label, runs)


def _upgrade(name: str, record: dict[str, Any]) -> Record:
  """Returns a record that an earlier release wrote, in the form that this one writes."""
  if name == "test" and "curve" not in record["training"]:
    record["training"]["curve"] = [{"step": record["training"]["steps"]}]
  if name == "embeddings" and "codes" not in record:
    codes = round(record["neighbours"] / record["chance"]) + 1
    record |= {"codes": codes, "neighbours": [record["neighbours"]], "overlap": [record["overlap"]]}
  return record
