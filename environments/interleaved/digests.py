"""What a run knows its streamed data by: the bytes of its files, and not their places or dates."""

import concurrent.futures
import contextlib
import functools
import hashlib
import itertools
import os
import re
from collections.abc import Iterator, Sequence
from typing import Any

from etils import epath
from tqdm.auto import tqdm

from mvot_jax.environments.interleaved import tables

_TABLE_BYTES, _PICTURE_BYTES = 2**29, 2**28  # The most that is read of each kind of file.
_LEAST_BYTES, _PIECES, _READ_BYTES = 2**12, 16, 2**20
_THREADS, _FILES_AT_ONCE = 8, 256
_PICTURE_SUFFIX = re.compile(r"(?i)\.(?:png|jpe?g|webp|gif|bmp|tiff?|p[bgp]m|avif)")


def of_dataset(
  paths: Sequence[epath.Path], pictures: Sequence[epath.Path], picture_ends: bytes = b""
) -> str:
  """Covers the files of rows, the pictures, and what `of_picture_ends` returned.

  A file of JSON is always covered whole, since opening it reads all of it anyway.
  """
  columnar = [path for path in paths if tables.is_columnar(path)]
  whole = (_of_file(1, x, x.stat().length) for x in paths if not tables.is_columnar(x))
  parts = [*whole, _of_files(columnar, _TABLE_BYTES), _of_files(pictures, _PICTURE_BYTES)]
  return hashlib.sha256(b"".join([*parts, picture_ends])).hexdigest()[:16]


def of_picture_ends(local_tables: Sequence[tables.Table]) -> bytes:
  """Covers the size and the last bytes of every picture that any row names.

  This is many times quicker than reading each row by its layout and each picture whole.
  """
  digest, places = hashlib.sha256(), _named_pictures(local_tables)
  progress = tqdm(places, "checking the pictures", unit="", leave=False, delay=2, disable=None)
  waiting = iter(progress)
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:
    while some := list(itertools.islice(waiting, _THREADS * _FILES_AT_ONCE)):
      shares = (some[start::_THREADS] for start in range(_THREADS))
      digest.update(b"".join(pool.map(lambda share: b"".join(map(_end_of, share)), shares)))
  return digest.digest()


def _named_pictures(local_tables: Sequence[tables.Table]) -> Iterator[tuple[str, str]]:
  """Yields each text that ends like a picture's name, after the folder of its table."""
  for table in local_tables:
    folder = os.fspath(table.path.parent)
    for row in tables.all_rows(table):
      with contextlib.suppress(ValueError):  # A broken row is reported when it is read.
        yield from ((folder, name) for name in _picture_names(row.record()))


def _picture_names(record: Any) -> Iterator[str]:
  waiting = [record]
  while waiting:
    if isinstance(value := waiting.pop(), dict):
      waiting += value.values()
    elif isinstance(value, list):
      waiting += value
    elif isinstance(value, str) and _PICTURE_SUFFIX.fullmatch(
      name := value.strip(), name.rfind(".")
    ):
      yield name.removeprefix("file://").replace("\\", "/")


def _end_of(place: tuple[str, str]) -> bytes:
  folder, name = place
  for base in (folder, os.path.dirname(folder)):  # As in `pictures.content_of`.
    if os.path.isfile(path := os.path.join(base, name)):
      with open(path, "rb", buffering=0) as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(0, size - _LEAST_BYTES))
        return b"%d:%b" % (size, file.read(_LEAST_BYTES))
  return b""


def _of_files(paths: Sequence[epath.Path], most_bytes: int) -> bytes:
  """Covers every byte if there are at most so many, or else each file's size and a share of it."""
  sizes = [path.stat().length for path in paths]
  share = min(1, most_bytes / max(1, sum(sizes)))
  with concurrent.futures.ThreadPoolExecutor(_THREADS) as pool:  # For slow disks and buckets.
    return b"".join(pool.map(functools.partial(_of_file, share), paths, sizes))


def _of_file(share: float, path: epath.Path, size: int) -> bytes:
  digest, count = hashlib.sha256(str(size).encode()), max(_LEAST_BYTES, int(share * size))
  with path.open("rb") as file:
    if count >= size:
      while piece := file.read(_READ_BYTES):
        digest.update(piece)
    else:
      # The last piece ends the file. There a PNG has a checksum, and parquet its index.
      pieces = _PIECES if count > _READ_BYTES else 2
      length = count // pieces
      for index in range(pieces):
        file.seek((size - length) * index // (pieces - 1))
        digest.update(file.read(length))
  return digest.digest()
