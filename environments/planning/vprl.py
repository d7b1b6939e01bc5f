"""The VPRL benchmark's test files, as its authors ship them. They have layouts and no pictures."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from etils import epath

from mvot_jax.environments import fields, files
from mvot_jax.environments.interleaved import tables
from mvot_jax.environments.planning.task import FROZENLAKE, MINIBEHAVIOR
from mvot_jax.environments.protocol import VPRL, Problem

_FILE = "test_dataset.jsonl"
_SFT = "tokenized_dataset/SFT/"
_ABOVE_FILES = ("", "*/", "*/*/", f"*/{_SFT}", f"*dataset/*/{_SFT}", f"*/dataset/*/{_SFT}")


def test_files(path: epath.Path) -> list[epath.Path]:
  """`path` itself if it is one of theirs, or those below it."""
  found = (
    {x for above in _ABOVE_FILES for x in files.glob(path, above + _FILE)} if path.is_dir() else ()
  )
  is_lines = not path.is_dir() and path.suffix.lower() in (".jsonl", ".json", ".ndjson")
  return [file for file in ([path] if is_lines else sorted(found)) if _meta_of(file)]


def task_of(file: epath.Path) -> str:
  """Empty for their mazes, whose layouts we cannot read."""
  meta = _meta_of(file)
  if "printer_pos" in meta:
    return MINIBEHAVIOR.NAME
  return FROZENLAKE.NAME if {"S", "G"} <= set(str(meta.get("layout"))) else ""


def read(file: epath.Path) -> Iterator[Problem]:
  if not (name := task_of(file)):
    raise ValueError(f"{file}: of VPRL's tasks, only FrozenLake and MiniBehavior can be read")
  task = FROZENLAKE if name == FROZENLAKE.NAME else MINIBEHAVIOR
  for where, number, record in files.read_records(file):
    with files.located(where):
      meta = fields.get(fields.as_object(record, ["meta"]), "meta", dict)
      if task is FROZENLAKE:
        layout = {"lake": meta["layout"]}
      else:
        layout = {"agent": meta["start_pos"], "printer": meta["printer_pos"]}
        layout["table"] = meta["table_pos"]
      world = task.from_layout(layout | {"size": meta["level"]})
    yield dataclasses.replace(task.problem(world, f"vprl-{number}"), benchmark=VPRL)


def _meta_of(file: epath.Path) -> Mapping[str, Any]:
  """That of its first record, if the file is one of theirs."""
  first = next(iter(tables.first_records(file)), None)
  meta = first.get("meta") if isinstance(first, dict) and "input_state" in first else None
  return meta if isinstance(meta, dict) else {}
