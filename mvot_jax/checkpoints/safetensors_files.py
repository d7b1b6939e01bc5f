"""Reading and writing safetensors files.

The library's reader maps a local file or takes a whole one as bytes. Reading by offset streams from
buckets too, and keeps no pages of tensors that are already on their devices.
"""

import functools
import json
from collections.abc import Mapping

import numpy as np
import safetensors.numpy
from etils import epath
from ml_dtypes import bfloat16

from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import hosts

_DTYPES = {"BF16": bfloat16, "F16": "<f2", "F32": "<f4", "F64": "<f8", "I64": "<i8", "U8": "u1"}
_MAX_HEADER_BYTES = 10**8  # The format's own limit.


def read(path: epath.Path) -> LazyTensors:
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such file")
  readers, length = {}, path.stat().length
  try:
    with path.open("rb") as file:
      size = int.from_bytes(file.read(8), "little")
      header = json.loads(file.read(min(size, _MAX_HEADER_BYTES)))
    header.pop("__metadata__", None)
    for name, entry in header.items():
      start, stop = (8 + size + offset for offset in entry["data_offsets"])
      if not start <= stop <= length:
        raise ValueError(f"{name} lies past its end")
      dtype = np.dtype(_DTYPES[entry["dtype"]])
      readers[name] = functools.partial(_read_one, path, start, stop, dtype, entry["shape"])
  except (ValueError, KeyError, TypeError, AttributeError) as error:
    raise ValueError(f"{path}: truncated, or not a safetensors file of floats: {error}") from error
  return LazyTensors(readers)


def write(path: epath.Path, tensors: Mapping[str, np.ndarray]) -> None:
  whole = {name: np.ascontiguousarray(tensors[name]) for name in tensors}
  if hosts.is_first():
    path.write_bytes(safetensors.numpy.save(whole, {"format": "pt"}))


def _read_one(
  path: epath.Path, start: int, stop: int, dtype: np.dtype, shape: list[int]
) -> np.ndarray:
  with path.open("rb") as file:
    file.seek(start)
    return np.frombuffer(file.read(stop - start), dtype).reshape(shape)
