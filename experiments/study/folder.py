"""A study's folder. `results/` is small, and is all that the report needs."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax import hosts
from mvot_jax.environments import files
from mvot_jax.environments.protocol import Frame

FORMAT_VERSION = 1
DATA, RUNS, RESULTS, FIGURES, REPORT = "data", "runs", "results", "figures", "report.html"
OUTPUTS = (DATA, RUNS, RESULTS, FIGURES, REPORT, "table2.csv", "table2.tex")

Record = Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Folder:
  """A result belongs to an owner, which is a cell or a task, and may have a picture."""

  root: epath.Path

  def data(self, task: str) -> epath.Path:
    return self.root / DATA / task

  def run(self, cell: object) -> epath.Path:
    return self.root / RUNS / str(cell)

  def read(self, owner: object, name: str) -> Record | None:
    path = self._path(owner, f"{name}.json")
    return files.read_versioned(path, FORMAT_VERSION) if path.exists() else None

  def picture(self, owner: object, name: str) -> Frame | None:
    path = self._path(owner, f"{name}.png")
    return files.read_picture(path) if path.exists() and self.read(owner, name) else None

  def write(self, owner: object, name: str, record: Record, picture: Frame | None = None) -> None:
    """The record comes last, so a result that has one is whole."""
    if hosts.is_first():
      path = self._path(owner, f"{name}.json")
      path.parent.mkdir(parents=True, exist_ok=True)
      if picture is not None:
        self._path(owner, f"{name}.png").write_bytes(files.png_bytes(picture))
      files.write_json(path, {**record, "format_version": FORMAT_VERSION})
    hosts.wait_for_all(f"wrote {name}")

  def _path(self, owner: object, name: str) -> epath.Path:
    return self.root / RESULTS / str(owner) / name
