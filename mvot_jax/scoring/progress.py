"""The traces of an unfinished evaluation, kept so that it can go on from them."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from mvot_jax import hosts
from mvot_jax.environments import files
from mvot_jax.environments.protocol import Frame
from mvot_jax.sampling.trace import Step, Trace

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1


class Progress:
  """Each write is a new, whole file: a bucket cannot append, and a kill cuts nothing short.

  The folder must be of one model, one dataset and one way of sampling.
  """

  def __init__(self, folder: epath.Path):
    self._folder, self._written_at = folder, 0.0
    self._unwritten: list[dict[str, Any]] = []

  def read(self, draw: Callable[[np.ndarray], Frame]) -> dict[int, Trace]:
    """By the index of their problems."""
    traces = {}
    for path in self._folder.glob("*.json"):
      with files.located(path):
        for record in files.read_versioned(path, _FORMAT_VERSION)["traces"]:
          traces[record["index"]] = _trace(record, draw)
    return traces

  def add(self, index: int, trace: Trace) -> None:
    self._unwritten.append({"index": index, **trace._record(), "passes": trace.passes})
    self._unwritten[-1]["log_probability"] = trace.log_probability
    if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
      self._write()

  def close(self) -> None:
    self._write()

  def _write(self) -> None:
    if self._unwritten and hosts.is_first():
      self._folder.mkdir(parents=True, exist_ok=True)
      record = {"format_version": _FORMAT_VERSION, "traces": self._unwritten}
      files.write_json_lines(self._folder / f"{self._unwritten[0]['index']}.json", [record])
    self._unwritten, self._written_at = [], time.monotonic()

  def delete(self) -> None:
    self._folder.rmtree(missing_ok=True)


def _trace(record: dict[str, Any], draw: Callable[[np.ndarray], Frame]) -> Trace:
  steps = (
    Step(text=step["text"], caption=step["caption"], codes=np.array(step["codes"]), _draw=draw)
    for step in record["steps"]
  )
  plain = {name: record[name] for name in ("ending", "answer", "passes", "log_probability")}
  return Trace(steps=tuple(steps), doubts=tuple(record["doubts"]), **plain)
