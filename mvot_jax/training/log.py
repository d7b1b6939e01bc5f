"""A run's figures, in `train.jsonl`, in TensorBoard and on the progress bar."""

import json
from collections.abc import Mapping

from etils import epath
from tqdm.auto import tqdm

from mvot_jax import hosts
from mvot_jax.environments import files

FILE, TENSORBOARD = "train.jsonl", "tensorboard"


class Log:
  """Use it in a `with` block. Lines from after `first_step` are dropped: those steps run again."""

  def __init__(self, folder: epath.Path, first_step: int, steps: int):
    import tensorboardX  # Only a run that is logged needs it.

    self._path = folder / FILE
    written = self._path.read_text() if self._path.exists() else ""
    whole_lines = written.split("\n")[:-1]  # A kill may have cut the last one short.
    self.lines = [line for line in map(json.loads, whole_lines) if line["step"] <= first_step]
    self._writes = hosts.is_first()
    if self._writes:
      files.write_json_lines(self._path, self.lines)
    self._board = tensorboardX.SummaryWriter(
      str(folder / TENSORBOARD), purge_step=first_step + 1, write_to_disk=self._writes
    )
    self._bar = tqdm(
      desc="training", initial=first_step, total=steps, mininterval=2, disable=not self._writes
    )

  def __enter__(self) -> "Log":
    return self

  def __exit__(self, *_: object) -> None:
    self._board.close()
    self._bar.close()

  def write(self, step: int, figures: Mapping[str, float]) -> None:
    self.lines.append({"step": step, **figures})
    if not self._writes:
      return
    if files.is_remote(self._path):  # A bucket cannot append.
      files.write_json_lines(self._path, self.lines)
    else:
      with self._path.open("a") as file:
        file.write(json.dumps(self.lines[-1]) + "\n")
    for name, value in figures.items():
      self._board.add_scalar(name, value, step)
    self._bar.set_postfix(loss=f"{figures['loss']:.4f}", refresh=False)
    self._bar.update(step - self._bar.n)
