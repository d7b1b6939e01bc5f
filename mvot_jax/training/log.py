"""A run's figures, in `train.jsonl`, in TensorBoard, and for a logger of the user's."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from etils import epath

from mvot_jax.io import files, hosts

FILE, TENSORBOARD = "train.jsonl", "tensorboard"
_OF_SPEED = ("tokens_a_second", "flop_utilisation")

Logger = Callable[[int, Mapping[str, float]], object]


def whole_lines(folder: epath.Path) -> list[dict[str, Any]]:
  """A kill may have cut the last one short."""
  written = files.read_text(folder / FILE) if (folder / FILE).exists() else ""
  return [json.loads(line) for line in written.split("\n")[:-1] if line.strip()]


def _repeatable(line: Mapping[str, Any]) -> dict[str, Any]:
  return {name: value for name, value in line.items() if name not in _OF_SPEED}


class Log:
  """Lines from after `first_step` are dropped: those steps run again. The folder is optional.

  Attributes:
    lines: Without the figures of speed, so that the same run gives the same model files.
  """

  def __init__(self, folder: epath.Path | None, first_step: int, logger: Logger | None = None):
    self._stored = [x for x in whole_lines(folder) if x["step"] <= first_step] if folder else []
    self.lines = list(map(_repeatable, self._stored))
    self._folder = folder if hosts.is_first() else None
    self._logger = logger if hosts.is_first() else None
    self._board: Any = None
    if self._folder:
      files.write_json_lines(self._folder / FILE, self._stored)

  def write(self, step: int, figures: Mapping[str, float]) -> None:
    after = self.lines[-1]["step"] if self.lines else 0
    self._stored.append({"step": step, **figures})
    self.lines.append(_repeatable(self._stored[-1]))
    if self._folder:
      self._store(self._folder, step, after, figures)
    if self._logger:
      self._logger(step, dict(figures))

  def _store(self, folder: epath.Path, step: int, after: int, figures: Mapping[str, float]) -> None:
    if files.is_remote(path := folder / FILE):  # A bucket cannot append.
      files.write_json_lines(path, self._stored)
    else:
      with path.open("a") as file:
        file.write(json.dumps(self._stored[-1]) + "\n")
    if not self._board:
      import tensorboardX  # Only a run that is logged needs it.

      self._board = tensorboardX.SummaryWriter(str(folder / TENSORBOARD), purge_step=after + 1)
    for name, value in figures.items():
      self._board.add_scalar(name, value, step)

  def close(self) -> None:
    """It opens again at the next line."""
    if self._board:
      self._board.close()
      self._board = None
