"""Naming the formats of data that we do not read, so that none is taken for a damaged file."""

from collections.abc import Collection

from etils import epath

from mvot_jax.environments import split_files

_CONVERT = "convert it to parquet or JSON Lines"
_FORMATS = {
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


def check(path: epath.Path) -> None:
  """Raises if this file, or one in this folder, is in a format that we know and do not read."""
  for file in split_files.files_below(path, "*.*") if path.is_dir() else [path]:
    if cause := _cause(file):
      raise ValueError(f"{file}: {cause}")


def check_no_test_is_missed(folder: epath.Path, read: Collection[epath.Path]) -> None:
  """Raises if a file that is named as a test was not read, before training rows take its place."""
  for file in split_files.files_below(folder, "*.*"):
    cause = _cause(file)
    if file.suffix.lower() in _ROW_SUFFIXES and file not in read:
      cause = "its columns are not those of the other files; give --data the file to score"
    if cause and split_files.is_held_out(split_files.split_of_path(file, folder)):
      raise ValueError(f"{file}: it is named as a test, but {cause}")


def _cause(file: epath.Path) -> str | None:
  for suffixes, (name, advice) in _FORMATS.items():
    if file.name.lower().endswith(suffixes) and file.name != "Thumbs.db":
      return f"it is {name}, which mvot does not read; {advice}"
  return None
