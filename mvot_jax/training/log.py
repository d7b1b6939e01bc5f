"""A run's figures, in `train.jsonl` and in TensorBoard."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax import hosts
from mvot_jax.environments import files

FILE, TENSORBOARD = "train.jsonl", "tensorboard"


class Log:
  """Lines from after `first_step` are dropped: those steps run again. The folder is optional."""

  def __init__(self, folder: epath.Path | None, first_step: int):
    written = (folder / FILE).read_text() if folder and (folder / FILE).exists() else ""
    whole_lines = written.split("\n")[:-1]  # A kill may have cut the last one short.
    self.lines = [line for line in map(json.loads, whole_lines) if line["step"] <= first_step]
    self._folder = folder if hosts.is_first() else None
    self._board: Any = None
    if self._folder:
      files.write_json_lines(self._folder / FILE, self.lines)

  def write(self, step: int, figures: Mapping[str, float]) -> None:
    after = self.lines[-1]["step"] if self.lines else 0
    self.lines.append({"step": step, **figures})
    if not self._folder:
      return
    if files.is_remote(path := self._folder / FILE):  # A bucket cannot append.
      files.write_json_lines(path, self.lines)
    else:
      with path.open("a") as file:
        file.write(json.dumps(self.lines[-1]) + "\n")
    if not self._board:
      import tensorboardX  # Only a run that is logged needs it.

      self._board = tensorboardX.SummaryWriter(
        str(self._folder / TENSORBOARD), purge_step=after + 1
      )
    for name, value in figures.items():
      self._board.add_scalar(name, value, step)

  def close(self) -> None:
    """It opens again at the next line."""
    if self._board:
      self._board.close()
      self._board = None
