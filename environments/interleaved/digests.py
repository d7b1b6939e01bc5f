"""What a run knows its streamed data by: the bytes of its files, and not their places or dates."""

import concurrent.futures
import functools
import hashlib
from collections.abc import Sequence

from etils import epath

_TABLE_BYTES, _PICTURE_BYTES = 2**29, 2**28  # The most that is read of each kind of file.
_LEAST_BYTES, _PIECES, _READ_BYTES = 2**12, 16, 2**20
_THREADS = 8


def of_dataset(tables: Sequence[epath.Path], pictures: Sequence[epath.Path]) -> str:
  return hashlib.sha256(
    _of_files(tables, _TABLE_BYTES) + _of_files(pictures, _PICTURE_BYTES)
  ).hexdigest()[:16]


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
