"""Finding the files of an interleaved dataset, and telling them from other files in its folder."""

import re
from collections.abc import Callable, Sequence

from etils import epath

from mvot_jax.environments.formats import split_files, tables
from mvot_jax.environments.interleaved import conventions, layouts
from mvot_jax.io import fields, files
from mvot_jax.splits import SplitRules

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SAVED_STATE = "state.json"  # `save_to_disk` lists a split's files in it.
_ORIGINAL_SPLIT_WORDS = {"train": "train"} | dict.fromkeys(("test", "testing", "testmini"), "test")
_ORIGINAL_SPLIT_WORDS |= dict.fromkeys(("validation", "val", "valid", "dev", "eval"), "validation")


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
  """Lists the JSON files that may hold rows. A `.json` in a nested subfolder must name a split."""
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
  names_split: Callable[[epath.Path], object] = lambda file: split_files.split_in_name(file.stem),
) -> list[epath.Path]:
  """Returns the `known` files, and any candidates that look like further or damaged shards."""
  if not known:
    return []
  known_files = set(known)
  folders = {file.parent for file in known}
  deepest = max(len(file.parts) for file in known)

  def is_shard(file: epath.Path) -> bool:
    if len(file.parts) > deepest + 1 or (file.suffix.lower() == ".json" and not names_split(file)):
      return False
    return file.parent in folders or not tables.first_records(file)

  return [file for file in candidates if file in known_files or is_shard(file)]


def check_holds_one_split(file: epath.Path, root: epath.Path) -> None:
  """Raises if a file whose path names no split has a column that mixes train and held-out rows."""
  if split_files.split_in_name(file.stem) or (
    file != root and split_files.split_of_path(file, root)
  ):
    return
  columns = {name.strip().lower(): name for name in tables.column_names(file)}
  for column in (columns[name] for name in ("split", "file_name") if name in columns):
    names = {str(value) for value in tables.read_column(file, column)}
    if column.strip().lower() == "file_name":
      names = {name.rpartition("/")[0] for name in names}
    splits = set(map(split_files.split_in_name, names))
    if "train" in splits and any(map(split_files.is_held_out, splits)):
      raise ValueError(
        f"{file}: its column {column!r} says that some rows are for training and others are held "
        f"out; give each split a file, such as train{file.suffix} and test{file.suffix}"
      )


def _find_in_folder(folder: epath.Path) -> split_files.Splits:
  """Returns each split's parquet, Arrow and JSON files."""
  below = split_files.files_below(folder, "*.*[twTW]")
  found = [file for file in below if tables.is_columnar(file) and not file.is_dir()]
  saved = {parent: _saved_files(parent) for parent in {file.parent for file in found}}
  found = [file for file in found if file.name in (saved[file.parent] or [file.name])]
  candidates = json_files(folder)
  if any(map(_holds_traces, candidates)):
    known = [file for file in candidates if _has_layout(file)]
    found += with_broken_shards(candidates, known)
  return drop_unrelated_files(split_files.divide(found, folder))


def drop_unrelated_files(splits: split_files.Splits) -> split_files.Splits:
  """Drops the files of no split whose rows are plainly something else, such as predictions."""
  others = [file for file in splits.pop(split_files.OTHER, []) if file.stat().length]
  if others := [file for file in others if not tables.column_names(file) or _has_layout(file)]:
    splits[split_files.OTHER] = others
  return splits


def _saved_files(folder: epath.Path) -> list[str]:
  """Returns the file names that `save_to_disk` listed in a folder. Other Arrow files are caches."""
  state = files.read_optional_json(folder / _SAVED_STATE)
  if not isinstance(state, dict) or "_data_files" not in state:
    return []
  with files.errors_at(folder / _SAVED_STATE):
    entries = fields.get(state, "_data_files", list, of=dict)
    names = [fields.get(entry, "filename", str) for entry in entries]
  if missing := [name for name in names if not (folder / name).exists()]:
    raise FileNotFoundError(f"{folder / missing[0]}: no such file, though {_SAVED_STATE} lists it")
  return names


def _find_original(folder: epath.Path) -> split_files.Splits:
  """Finds each split's files under `SplitRules.ORIGINAL`. Resumed runs need it unchanged."""

  def names(file: epath.Path) -> Sequence[str]:
    return split_files.names_below(file, folder)

  def find_split(file: epath.Path) -> str | None:
    *folders, name = (part.lower() for part in names(file))
    words = [*folders, *re.findall("[a-z]+", name)]
    return next(filter(None, map(_ORIGINAL_SPLIT_WORDS.get, reversed(words))), None)

  patterns = ("*/" * depth + "*.*[tlnTLN]" for depth in range(4))
  below = [file for pattern in patterns for file in sorted(files.glob(folder, pattern))]
  below = [x for x in below if not any(name.startswith(".") for name in names(x))]
  near = [x for x in below if x.suffix.lower() in JSON_SUFFIXES and len(names(x)) <= 2]
  found = [x for x in below if x.suffix.lower() == ".parquet" and not x.is_dir()]
  found += with_broken_shards(near, list(filter(_holds_traces, near)), find_split)
  splits: split_files.Splits = {}
  for file in found:
    splits.setdefault(find_split(file) or "train", []).append(file)
  return splits


def _has_splits_of_another_format(folder: epath.Path) -> bool:
  """Returns whether a folder's JSON files named after splits hold rows of another format."""
  named = [
    file
    for file in split_files.files_below(folder, "*.*[lnLN]", max_depth=0)
    if file.suffix.lower() in JSON_SUFFIXES and file.stem.lower() in _ORIGINAL_SPLIT_WORDS
    if not file.is_dir()
  ]
  return not any(map(_holds_traces, named)) and any(map(tables.first_records, named))


def _has_layout(file: epath.Path) -> bool:
  return layouts.find_layout(dict.fromkeys(tables.column_names(file))) is not None


def _holds_traces(path: epath.Path) -> bool:
  """Returns whether a file is JSON in one of the layouts, and not our simple JSON Lines format."""
  if path.suffix.lower() not in JSON_SUFFIXES or path.is_dir():
    return False
  records = [layouts.lower_keys(x) for x in tables.first_records(path) if isinstance(x, dict)]
  return any(map(layouts.find_layout, records)) and not all(map(_is_simple_jsonl, records))


def _is_simple_jsonl(record: layouts.Record) -> bool:
  """Returns whether a record is in our JSON Lines format with one image, or is meant to be."""
  if {"prompt", "image", "answer"} <= set(record):
    return True
  # With no answer, an image folder's `prompt` is only a caption.
  is_image_folder = "answer" in record and conventions.is_image_folder_row(record)
  has_other_images = "images" in record or is_image_folder
  return layouts.find_layout(record) is layouts.STEPS and not has_other_images
