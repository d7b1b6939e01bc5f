"""The traces of an unfinished evaluation, kept so that it can go on from them."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.episode import Episode, Frame, Image, Latent, Part, Text
from mvot_jax.io import files, hosts
from mvot_jax.sampling.trace import Step, Trace

_FORMAT_VERSION = 1
_SECONDS_BETWEEN_WRITES = 1
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (Text, Image, Latent)}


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
    for path in files.glob(self._folder, "*.json"):
      with files.located(path):
        for record in files.read_versioned(path, _FORMAT_VERSION)["traces"]:
          traces[record["index"]] = _trace(record, draw)
    return traces

  def add(self, index: int, trace: Trace) -> None:
    self._unwritten.append({"index": index, **_record(trace)})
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


def _record(trace: Trace) -> dict[str, Any]:
  def of_part(part: Part) -> list[Any]:
    values = {field.name: getattr(part, field.name) for field in dataclasses.fields(part)}
    values.pop("source", None)
    return [
      type(part).__name__,
      {k: getattr(v, "tolist", lambda v=v: v)() for k, v in values.items()},
    ]

  episode = trace.episode
  return trace.record() | {
    "passes": trace.passes,
    "log_probability": trace.log_probability,
    "token_log_probs": trace.token_log_probs.tolist(),
    "episode": [list(map(of_part, episode.parts)), episode.prompt_length, episode.actions],
    **({"answer_tags": True} if episode.answer_tags else {}),
  }


def _trace(record: dict[str, Any], draw: Callable[[np.ndarray], Frame]) -> Trace:
  steps = (
    Step(text=step["text"], caption=step["caption"], codes=np.array(step["codes"]), decode=draw)
    for step in record["steps"]
  )
  plain = {name: record[name] for name in ("ending", "answer", "passes", "log_probability")}

  def part(kind: str, values: dict[str, Any]) -> Part:
    if values.get("codes"):
      values["source"] = functools.partial(draw, np.array(values["codes"]))
    if isinstance(values.get("size"), list):
      values["size"] = tuple(values["size"])
    return _KINDS[kind](**values | ({"ids": tuple(values["ids"])} if values.get("ids") else {}))

  parts, length, actions = record.get("episode", ((), 0, ()))  # The first release kept none.
  return Trace(
    steps=tuple(steps),
    doubts=tuple(record["doubts"]),
    episode=Episode(
      tuple(part(*x) for x in parts),
      prompt_length=length,
      actions=tuple(actions),
      answer_tags=record.get("answer_tags", False),
    ),
    token_log_probs=np.array(record.get("token_log_probs", ()), np.float32),
    plan=record.get("plan"),
    status=record.get("status"),
    **plain,
  )
