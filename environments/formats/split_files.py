"""Which split each file of a dataset's folder belongs to.

The split names and the README's `configs` follow Hugging Face's `datasets`. Where that library
would put a file in two splits, or train on a file that is plainly a test, the file is held out.
"""

import collections
import functools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import yaml
from etils import epath

from mvot_jax.io import fields, files

# The split of files that name no split, when other files are named train. It is never trained on.
OTHER = "other"
# Files with these names are usually the test split. `_resolve_splits` has the exceptions.
_EVAL, _HELD_OUT = "eval", "heldout"
_UNKNOWN = "unknown"  # A README's split whose name is none of these words.
_SPLIT_WORDS = {
  **dict.fromkeys(("train", "training"), "train"),
  **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
  **dict.fromkeys(("test", "testing"), "test"),
  **dict.fromkeys(("eval", "evaluation"), _EVAL),
  **dict.fromkeys(("heldout", "holdout"), _HELD_OUT),
}
_WORD_ENDING = re.compile(r"(?:set|data|split|mini)$")
_UNION_WORDS = {"all", "full", "raw", "combined", "merged", "trainval"}
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)\n---", re.DOTALL)
_MAX_DEPTH = 3
_COMMANDS = ("train", "evaluate", "tokenizer-train", "hosted")  # These commands write JSON Lines.
_CONVERT = "convert it to parquet or JSON Lines"
_UNREADABLE_FORMATS = {
  (".tar", ".tar.gz", ".tgz"): (
    "a tar archive, such as a WebDataset shard",
    f"unpack it, or {_CONVERT}",
  ),
  (".zip", ".7z", ".rar"): ("an archive", "unpack it"),
  (".gz", ".bz2", ".xz", ".zst", ".zstd", ".lz4"): ("a compressed file", "decompress it"),
  (".csv", ".tsv"): ("a CSV or TSV table", _CONVERT),
  (".xlsx", ".xls", ".ods"): ("a spreadsheet", _CONVERT),
  (".pkl", ".pickle", ".pt", ".pth"): ("a pickle", _CONVERT),
  (".npy", ".npz"): ("a NumPy file", _CONVERT),
  (".h5", ".hdf5"): ("an HDF5 file", _CONVERT),
  (".tfrecord", ".tfrecords"): ("a TFRecord file", _CONVERT),
  (".lance",): ("a Lance table", _CONVERT),
  (".mds",): ("a MosaicML shard", _CONVERT),
  (".avro", ".orc"): ("an Avro or ORC table", _CONVERT),
  (".db", ".sqlite", ".duckdb", ".mdb"): ("a database", _CONVERT),
}
_ROW_SUFFIXES = (".jsonl", ".ndjson", ".parquet", ".arrow")

Splits = dict[str, list[epath.Path]]


def files_below(folder: epath.Path, pattern: str, max_depth: int = _MAX_DEPTH) -> list[epath.Path]:
  """Lists the paths below a folder that match `pattern`, the shallowest first.

  Hidden files and folders are left out. So are our own result folders, because a training log is
  named `train.jsonl`.
  """
  depths = range(max_depth + 1)
  found = (path for depth in depths for path in sorted(files.glob(folder, "*/" * depth + pattern)))

  @functools.cache
  def is_among_results(folders: tuple[str, ...]) -> bool:
    if not folders:
      return False
    records = (folder.joinpath(*folders, f"{command}.settings.json") for command in _COMMANDS)
    return is_among_results(folders[:-1]) or any(record.exists() for record in records)

  visible = (path for path in found if not _is_hidden(names_below(path, folder)))
  return [path for path in visible if not is_among_results(tuple(names_below(path, folder)[:-1]))]


def names_below(path: epath.Path, root: epath.Path) -> Sequence[str]:
  """Returns the parts of a path that follow `root`."""
  return path.parts[len(root.parts) :]


def divide(paths: Sequence[epath.Path], root: epath.Path) -> Splits:
  """Assigns files to "train", "validation", "test" and `OTHER`, and omits empty splits."""
  named = _named_splits(paths, root)
  if configured := _configured_splits(named, root):
    held_out = {path: OTHER for path, split in named.items() if is_held_out(split)}
    named = held_out | configured
  return _resolve_splits({path: named[path] for path in paths if path in named})


def divide_images(paths: Sequence[epath.Path], root: epath.Path) -> Splits:
  """Assigns image files to splits, by file name if every name has a split and else by folder.

  A lone `train_station.jpg` among other images therefore names no split.
  """
  if all(split_in_name(path.stem) for path in paths):
    return _resolve_splits(_named_splits(paths, root))
  by_folder = {path: _folder_split(names_below(path, root)[:-1]) for path in paths}
  unnamed = {
    names_below(path, root)[0] for path in paths if path.parent != root and not by_folder[path]
  }
  if len(unnamed) > 2 and not any(map(is_held_out, by_folder.values())):
    return {"train": list(paths)}  # The folders are classes, such as bus, car, ship and train.
  return _resolve_splits(by_folder)


def scored_split(splits: Mapping[str, Any]) -> str:
  """Returns which split to score a model on. It is "train" only if no file is held out."""
  return next(split for split in ("test", OTHER, "validation", "train") if split in splits)


def is_held_out(split: str | None) -> bool:
  """Returns whether a split's name keeps its files out of training."""
  return split not in (None, "train")


def split_of_path(path: epath.Path, root: epath.Path) -> str | None:
  """Returns the split that a file's folders name, or else that its own name does, or else None."""
  return _folder_split(names_below(path, root)[:-1]) or split_in_name(path.stem)


def split_in_name(name: str) -> str | None:
  """Returns the split that a name mentions, or None. A word at either end of the name wins."""
  splits = [_SPLIT_WORDS.get(_WORD_ENDING.sub("", word)) for word in _split_into_words(name)]
  if not any(splits):
    return None
  if is_held_out(splits[0]):
    return splits[0]
  return splits[-1] or splits[0] or next(filter(is_held_out, splits), "train")


def _is_hidden(names: Sequence[str]) -> bool:
  *folders, name = names
  return name.startswith(".") or any(folder.startswith((".", "__")) for folder in folders)


def _split_into_words(name: str) -> list[str]:
  """Returns the words of a name in lower case, without the numbers of a shard."""
  spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|\d-of-\d", " ", name).lower()
  return re.findall("[a-z]+", re.sub(r"(h[eo]ld)[-_ ]out", r"\1out", spaced))


def _is_split_name(name: str) -> bool:
  """Returns whether a name is a single word that names a split."""
  return len(_split_into_words(name)) == 1 and split_in_name(name) is not None


def _folder_split(folders: Sequence[str]) -> str | None:
  """Returns the split that some folders name, or None. `test/` outranks a name like `iq_test/`."""
  named = list(filter(_is_split_name, folders)) or folders
  splits = [split for split in map(split_in_name, reversed(named)) if split]
  return next(filter(is_held_out, splits), splits[0] if splits else None)


def _named_splits(paths: Sequence[epath.Path], root: epath.Path) -> dict[epath.Path, str | None]:
  """Returns each file's split by its name and its folders, or None where they name none."""
  folders = {path.parent: names_below(path.parent, root) for path in paths}
  is_divided_by_folder = len(set(map(_folder_split, folders.values())) - {None}) > 1
  named_within = collections.defaultdict(set)
  for path in paths:
    if split := split_in_name(path.stem):
      named_within[path.parent].add(split)

  def split_of(path: epath.Path) -> str | None:
    by_folder, by_name = _folder_split(folders[path.parent]), split_in_name(path.stem)
    if not (by_folder and by_name):
      return by_folder or by_name
    if is_divided_by_folder or any(map(_is_split_name, folders[path.parent])):
      # train/val.jsonl is held out, but train/iq_test_puzzles.jsonl is not.
      return by_name if by_folder == "train" and _is_split_name(path.stem) else by_folder
    # A subset's folder, such as iq_test/, may only happen to have the word.
    is_divided_by_name = _is_split_name(path.stem) or len(named_within[path.parent]) > 1
    return by_name if is_divided_by_name else by_folder

  return {path: split_of(path) for path in paths}


def _resolve_splits(named: Mapping[epath.Path, str | None]) -> Splits:
  """Groups files by split, and decides those whose split depends on what the other files are."""
  present = set(named.values())
  meanings = {None: OTHER if "train" in present else "train", _EVAL: "test", _HELD_OUT: "test"}
  if "test" in present:
    meanings[_HELD_OUT] = OTHER
    if "validation" not in present:
      meanings[_EVAL] = "validation"
  splits: Splits = {}
  for path, split in named.items():
    # all.jsonl repeats the training rows, so holding its rows out would leave none.
    if split is None and "train" in present and _UNION_WORDS & set(_split_into_words(path.stem)):
      continue
    splits.setdefault(meanings.get(split) or str(split), []).append(path)
  return splits


def _configured_splits(
  named: Mapping[epath.Path, str | None], root: epath.Path
) -> dict[epath.Path, str | None]:
  """Returns each file's split by the README's default config, or by all if none is the default."""
  readme = root / "README.md"
  found: dict[epath.Path, str | None] = {}
  if not named or not readme.exists():
    return found
  relative = {path: "/".join(names_below(path, root)) for path in named}
  with files.errors_at(f"{readme}: configs"):
    configs = _read_configs(readme)
    defaults = [x for x in configs if x.get("default") or x.get("config_name") == "default"]
    for config in defaults or configs:
      for stated, pattern in _data_patterns(config):
        matches = _glob_matcher(f"{config.get('data_dir') or ''}/{pattern}").fullmatch
        for path in (path for path in named if matches(relative[path])):
          split = named[path] if stated is None else (split_in_name(stated) or _UNKNOWN)
          if not is_held_out(split):
            split = _evident_held_out_split(config, pattern, relative[path]) or split
          if path not in found or _precedence(split) > _precedence(found[path]):
            found[path] = split
  return {path: None if split == _UNKNOWN else split for path, split in found.items()}


def _evident_held_out_split(config: Mapping[str, Any], pattern: str, path: str) -> str | None:
  """Returns the held-out split of a file that the README would train on by mistake, or None.

  The mistake is a config named like `test`, or a wildcard that matches a file like `test.jsonl`.
  """
  *folders, name = path.split("/")
  swept = [x for x in (*folders, name.partition(".")[0]) if x not in re.split("[/.]", pattern)]
  names = filter(_is_split_name, [str(config.get("config_name")), *swept])
  return next(filter(is_held_out, map(split_in_name, names)), None)


def _precedence(split: str | None) -> int:
  """Ranks splits, so that a file that matches several patterns is held out if any says so."""
  return {None: 0, "train": 1, _UNKNOWN: 2}.get(split, 3)


def _read_configs(readme: epath.Path) -> list[Mapping[str, Any]]:
  """Returns the `configs` in a README's YAML front matter."""
  front = _FRONT_MATTER.match(readme.read_bytes().decode("utf-8-sig", "replace"))
  if not front or "configs" not in front[1]:
    return []
  try:
    card = yaml.safe_load(front[1])
  except yaml.YAMLError as error:
    raise ValueError(f"invalid YAML: {' '.join(str(error).split())}") from error
  configs = card.get("configs") if isinstance(card, dict) else None
  return [config for config in _as_list(configs) if isinstance(config, dict)]


def _data_patterns(config: Mapping[str, Any]) -> Iterator[tuple[str | None, str]]:
  """Yields a config's (split, pattern) pairs. The split is None if the files' names decide it."""
  entries = config.get("data_files") or "**"
  if isinstance(entries, dict):
    entries = [{"split": split, "path": path} for split, path in entries.items()]
  for entry in _as_list(entries):
    split = None
    if isinstance(entry, dict):
      split, entry = str(fields.get(entry, "split")), fields.get(entry, "path")
    for pattern in _as_list(entry):
      if not isinstance(pattern, str):
        raise ValueError(f"expected a file's name or a pattern; got {pattern!r:.60}")
      yield split, pattern


def _as_list(value: Any) -> list[Any]:
  return value if isinstance(value, list) else [value]


def _glob_matcher(pattern: str) -> re.Pattern[str]:
  """Compiles a glob, in which `**` crosses folders and a folder's name matches all its files."""
  wildcards = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
  pattern = "/".join(part for part in pattern.split("/") if part not in ("", "."))
  pieces = []
  for index, piece in enumerate(re.split(r"(\*\*/?|[*?]|\[!?[\w-]+\])", pattern)):
    is_literal = index % 2 == 0
    pieces.append(re.escape(piece) if is_literal else wildcards.get(piece, piece.replace("!", "^")))
  if len(pieces) == 1:
    pieces.append("(?:/.*)?")
  try:
    return re.compile("".join(pieces))
  except re.error as error:
    raise ValueError(f"{pattern!r:.80} is no valid pattern") from error


def check_format(path: epath.Path) -> None:
  """Raises if this file, or one in this folder, is in a format that we know and do not read."""
  for file in files_below(path, "*.*") if path.is_dir() else [path]:
    if cause := _why_unreadable(file):
      raise ValueError(f"{file}: {cause}")


def check_no_test_is_missed(folder: epath.Path, read: Collection[epath.Path]) -> None:
  """Raises if a file named as held out is not in `read`, which would score training rows."""
  for file in files_below(folder, "*.*"):
    cause = _why_unreadable(file)
    if file.suffix.lower() in _ROW_SUFFIXES and file not in read:
      cause = "its columns are not those of the other files; give --data the file to score"
    if cause and is_held_out(split_of_path(file, folder)):
      raise ValueError(f"{file}: it is named as a test, but {cause}")


def _why_unreadable(file: epath.Path) -> str | None:
  """Returns a message if a file is in a format that we know and do not read."""
  for suffixes, (name, advice) in _UNREADABLE_FORMATS.items():
    if file.name.lower().endswith(suffixes) and file.name != "Thumbs.db":
      return f"it is {name}, which mvot does not read; {advice}"
  return None
