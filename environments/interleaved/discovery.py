"""Finding the files of an interleaved dataset, and telling them from whatever lies beside them."""

import re
from collections.abc import Callable, Sequence

from etils import epath

from mvot_jax.environments.formats import split_files, tables
from mvot_jax.environments.interleaved import conventions, layouts
from mvot_jax.io import fields, files
from mvot_jax.splits import SplitRules

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SAVED_STATE = "state.json"  # What `save_to_disk` lists a split's files in.


def find(path: epath.Path, rules: SplitRules = SplitRules.DISJOINT) -> split_files.Splits:
  """Returns the files of each split, or nothing if `path` is no interleaved dataset."""
  if not path.is_dir():
    found = {"train": [path]} if tables.is_columnar(path) or _holds_traces(path) else {}
  elif _has_splits_of_another_format(path):
    return {}
  elif rules == SplitRules.ORIGINAL:
    found = _find_original(path)
  else:
    found = _find_in_folder(path)
  if rules != SplitRules.ORIGINAL:
    for file in found.get("train", ()):
      check_holds_one_split(file, path)
  return found


def json_files(folder: epath.Path) -> list[epath.Path]:
  """Lists the JSON files that may hold rows. Deep down, a `.json` must say that it is a split."""
  return [
    file
    for file in split_files.files_below(folder, "*.*[lnLN]")
    if file.suffix.lower() in JSON_SUFFIXES and not file.is_dir()
    if file.suffix.lower() != ".json"
    or len(split_files.names_below(file, folder)) <= 2
    or split_files.split_of_path(file, folder)
  ]


def with_broken_shards(
  candidates: Sequence[epath.Path],
  known: Sequence[epath.Path],
  names_split: Callable[[epath.Path], object],
) -> list[epath.Path]:
  """Adds the files that look like `known` ones, so that a broken shard is not passed over."""
  sound, folders = set(known), {file.parent for file in known}
  deepest = max((len(file.parts) for file in known), default=0)

  def is_shard(file: epath.Path) -> bool:
    if len(file.parts) > deepest + 1:
      return False
    looks_so = file.suffix.lower() != ".json" or names_split(file)
    return bool(looks_so) and (file.parent in folders or not tables.first_records(file))

  return [file for file in candidates if sound and (file in sound or is_shard(file))]


def check_holds_one_split(file: epath.Path, root: epath.Path) -> None:
  """Raises if no name says that `file` is for training, and some of its rows say they are tests."""
  if split_files.split_in(file.stem) or (file != root and split_files.split_of_path(file, root)):
    return
  columns = {name.strip().lower(): name for name in tables.columns(file)}
  for column in (columns[name] for name in ("split", "file_name") if name in columns):
    is_path = column.strip().lower() == "file_name"
    values = {str(value) for value in tables.values_of(file, column)}
    names = {value.rpartition("/")[0] for value in values} if is_path else values
    splits = set(map(split_files.split_in, names))
    if "train" in splits and any(map(split_files.is_held_out, splits)):
      raise ValueError(
        f"{file}: its column {column!r} says that some rows are for training and others are held "
        f"out; give each split a file, such as train{file.suffix} and test{file.suffix}"
      )


def _find_in_folder(folder: epath.Path) -> split_files.Splits:
  below = split_files.files_below(folder, "*.*[twTW]")
  found = [file for file in below if tables.is_columnar(file) and not file.is_dir()]
  saved = {parent: _saved_files(parent) for parent in {file.parent for file in found}}
  found = [file for file in found if file.name in (saved[file.parent] or [file.name])]
  candidates = json_files(folder)
  if any(map(_holds_traces, candidates)):
    known = [file for file in candidates if _has_layout(file)]
    found += with_broken_shards(candidates, known, lambda file: split_files.split_in(file.stem))
  return without_strangers(split_files.divide(found, folder))


def without_strangers(splits: split_files.Splits) -> split_files.Splits:
  """Drops the files of no split whose rows are plainly something else, such as predictions."""
  others = [file for file in splits.pop(split_files.OTHER, []) if file.stat().length]
  if others := [file for file in others if not tables.columns(file) or _has_layout(file)]:
    splits[split_files.OTHER] = others
  return splits


def _saved_files(folder: epath.Path) -> list[str]:
  """Returns the names that `save_to_disk` listed here. Any other Arrow file is its cache."""
  state = files.read_optional_json(folder / _SAVED_STATE)
  if not isinstance(state, dict) or "_data_files" not in state:
    return []
  with files.within(folder / _SAVED_STATE):
    entries = fields.get(state, "_data_files", list, of=dict)
    names = [fields.get(entry, "filename", str) for entry in entries]
  if missing := [name for name in names if not (folder / name).exists()]:
    raise FileNotFoundError(f"{folder / missing[0]}: no such file, though {_SAVED_STATE} lists it")
  return names


def _find_original(folder: epath.Path) -> split_files.Splits:
  def names(file: epath.Path) -> Sequence[str]:
    return split_files.names_below(file, folder)

  below = [
    x for depth in range(4) for x in sorted(files.glob(folder, "*/" * depth + "*.*[tlnTLN]"))
  ]
  below = [x for x in below if not any(name.startswith(".") for name in names(x))]
  near = [x for x in below if x.suffix.lower() in JSON_SUFFIXES and len(names(x)) <= 2]
  known = list(filter(_holds_traces, near))
  found = [x for x in below if x.suffix.lower() == ".parquet" and not x.is_dir()]
  found += with_broken_shards(near, known, lambda file: _original_split_of(file, folder))
  splits: split_files.Splits = {}
  for file in found:
    splits.setdefault(_original_split_of(file, folder) or "train", []).append(file)
  return splits


def _has_splits_of_another_format(folder: epath.Path) -> bool:
  named = [
    file
    for file in split_files.files_below(folder, "*.*[lnLN]", most_folders=0)
    if file.suffix.lower() in JSON_SUFFIXES and file.stem.lower() in SPLIT_WORDS
    if not file.is_dir()
  ]
  return not any(map(_holds_traces, named)) and any(map(tables.first_records, named))


def _has_layout(file: epath.Path) -> bool:
  return layouts.find_layout(dict.fromkeys(tables.columns(file))) is not None


def _holds_traces(path: epath.Path) -> bool:
  if path.suffix.lower() not in JSON_SUFFIXES or path.is_dir():
    return False
  records = [layouts.lowered(x) for x in tables.first_records(path) if isinstance(x, dict)]
  return any(map(layouts.find_layout, records)) and not all(map(_is_simple, records))


def _is_simple(record: layouts.Record) -> bool:
  """Whether it is of our format with one picture, or is meant to be."""
  if {"prompt", "image", "answer"} <= set(record):
    return True
  # With no answer, an image folder's `prompt` is only a caption.
  is_image_folder = "answer" in record and conventions.names_files(record)
  has_other_pictures = "images" in record or is_image_folder
  return layouts.find_layout(record) is layouts.STEPS and not has_other_pictures


SPLIT_WORDS = {"train": "train"} | dict.fromkeys(("test", "testing", "testmini"), "test")


SPLIT_WORDS |= dict.fromkeys(("validation", "val", "valid", "dev", "eval"), "validation")


def _original_split_of(file: epath.Path, root: epath.Path) -> str | None:
  *folders, name = (part.lower() for part in split_files.names_below(file, root))
  words = [*folders, *re.findall("[a-z]+", name)]
  return next((SPLIT_WORDS[word] for word in words[::-1] if word in SPLIT_WORDS), None)
