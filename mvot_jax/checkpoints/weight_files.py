"""Reading weights from safetensors files and PyTorch archives, without running a file's code.

Which of a folder's files hold its weights follows the rules of transformers and PEFT.
"""

import collections
import dataclasses
import functools
import json
import pickle
import re
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np
import safetensors.numpy
from etils import epath
from ml_dtypes import bfloat16

from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files, hosts

# The first name that exists is used, so an index that an earlier save left behind is ignored.
MODEL = (
  "model.safetensors",
  "model.safetensors.index.json",
  "pytorch_model.bin",
  "pytorch_model.bin.index.json",
)
ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_SHARD_BYTES = 2**28  # A shard is in memory twice while it is written.
_SHARD = re.compile(r"-\d+-of-\d+\.")
# torch.compile, DDP, FSDP and activation checkpointing put these into a module's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\\?\.")

_SAFETENSORS_DTYPES = {
  "BF16": bfloat16,
  "F16": "<f2",
  "F32": "<f4",
  "F64": "<f8",
  "I64": "<i8",
  "U8": "u1",
}
_MAX_HEADER_BYTES = 10**8  # The format's own limit.
_TORCH_DTYPES = {
  "BFloat16Storage": bfloat16,
  "HalfStorage": np.float16,
  "FloatStorage": np.float32,
  "DoubleStorage": np.float64,
  "LongStorage": np.int64,
  "IntStorage": np.int32,
  "ByteStorage": np.uint8,
  "BoolStorage": np.bool_,
}
# A training checkpoint, as vqgan.ckpt is, also records its trainer's objects. They are skipped.
_IGNORED_GLOBALS = re.compile(
  r"(pytorch_lightning|lightning|omegaconf|argparse|typing|numpy|_codecs)\..*"
  r"|collections\.defaultdict|(builtins|__builtin__)\.(dict|list|int|long)"
)


def find_weight_files(folder: epath.Path, names: Sequence[str]) -> list[epath.Path]:
  """Returns the first of `names` that exists, or else its variants, as model.fp16.safetensors."""
  variants = ["{}.*.{}".format(*name.rsplit(".", 1)) for name in names]
  for pattern in [*names, *variants]:
    if found := [path for path in files.glob(folder, pattern) if not _SHARD.search(path.name)]:
      return sorted(found)
  return []


def read(folder: epath.Path, names: tuple[str, ...]) -> LazyTensors:
  """Returns the tensors of the first of `names` that a folder has, or of that index's shards."""
  found = find_weight_files(folder, names)
  if not found:
    raise FileNotFoundError(f"{folder}: no weights: it has no {' or '.join(names)}")
  if len(found) > 1:
    raise ValueError(f"{folder} holds the variants {found[0].name} and {found[1].name}; keep one")
  (path,) = found
  if path.suffix == ".json":
    index = files.read_json(path)
    with files.record_errors_at(path):
      found = [folder / shard for shard in sorted(set(index["weight_map"].values()))]
  return read_files(found)


def without_frequencies(stored: LazyTensors) -> dict[str, Callable[[], np.ndarray]]:
  """Returns the readers of all the tensors but RoPE's frequencies, which follow from the config.

  Older releases of transformers saved those.
  """
  return {n: r for n, r in stored.readers.items() if not n.endswith("rotary_emb.inv_freq")}


def read_files(paths: Iterable[epath.Path]) -> LazyTensors:
  """Returns the tensors of several files, under the names that the unwrapped model gives them."""
  readers: dict[str, Callable[[], np.ndarray]] = {}
  for path in paths:
    _check_not_lfs_pointer(path)
    stored = read_safetensors(path) if path.suffix == ".safetensors" else read_torch_archive(path)
    for name, reader in stored.readers.items():
      if strip_wrappers(name) in readers:
        raise ValueError(f"{path}: the tensor {strip_wrappers(name)} is stored twice")
      readers[strip_wrappers(name)] = reader
  return LazyTensors(readers)


def strip_wrappers(name: str) -> str:
  """Removes what PyTorch's wrappers add to a name, or to a regular expression for names."""
  return _WRAPPERS.sub("", name)


def _check_not_lfs_pointer(path: epath.Path) -> None:
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such file")
  with path.open("rb") as file:
    if b"git-lfs" in file.read(32):
      raise ValueError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")


def read_safetensors(path: epath.Path) -> LazyTensors:
  """Returns the tensors of a safetensors file, each to be read by its offset.

  The library's reader maps a local file or takes a whole one as bytes. Reading by offset streams
  from buckets too, and keeps no pages of tensors that are already on their devices.
  """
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
      dtype = np.dtype(_SAFETENSORS_DTYPES[entry["dtype"]])
      readers[name] = functools.partial(
        _read_bytes_as_tensor, path, start, stop, dtype, entry["shape"]
      )
  except (ValueError, KeyError, TypeError, AttributeError) as error:
    raise ValueError(f"{path}: truncated, or not a safetensors file of floats: {error}") from error
  return LazyTensors(readers)


def write_safetensors(path: epath.Path, tensors: Mapping[str, np.ndarray]) -> None:
  """Writes a safetensors file. Every host must call it, since reading a tensor may gather it."""
  whole = {name: np.ascontiguousarray(tensors[name]) for name in tensors}
  if hosts.is_first():
    path.write_bytes(safetensors.numpy.save(whole, {"format": "pt"}))


def write_shards(weights: Mapping[str, np.ndarray], folder: epath.Path) -> dict[str, str]:
  """Writes a model's shards, each before the next is read, and returns each tensor's dtype."""
  folder.mkdir(parents=True, exist_ok=True)
  weight_map: dict[str, str] = {}
  shard, dtypes = {}, {}
  total_size = 0
  for count, name in enumerate(weights, 1):
    shard[name] = weights[name]
    dtypes[name] = shard[name].dtype.name
    total_size += shard[name].nbytes
    if count == len(weights) or sum(tensor.nbytes for tensor in shard.values()) >= _SHARD_BYTES:
      file = f"model-{len(set(weight_map.values())) + 1:05}.safetensors"
      write_safetensors(folder / file, shard)
      weight_map |= dict.fromkeys(shard, file)
      shard = {}
  if hosts.is_first():
    index = {"metadata": {"total_size": total_size}, "weight_map": weight_map}
    files.write_json(folder / "model.safetensors.index.json", index)
  return dtypes


def _read_bytes_as_tensor(
  path: epath.Path, start: int, stop: int, dtype: np.dtype, shape: list[int]
) -> np.ndarray:
  with path.open("rb") as file:
    file.seek(start)
    return np.frombuffer(file.read(stop - start), dtype).reshape(shape)


def read_torch_archive(path: epath.Path) -> LazyTensors:
  """Returns the tensors in a `torch.save` archive of a state dict, or of a checkpoint with one."""
  try:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
      member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
      index = _RestrictedUnpickler(
        archive.open(member), path, member.removesuffix("data.pkl")
      ).load()
      entries = index.get("state_dict", index).items()
  except (zipfile.BadZipFile, StopIteration) as error:
    raise ValueError(f"{path}: truncated, or not a PyTorch zip archive") from error
  except (pickle.UnpicklingError, EOFError, KeyError, TypeError, AttributeError) as error:
    raise ValueError(f"{path}: not plain tensors: {error}") from error
  return LazyTensors(
    {name: value.read for name, value in entries if isinstance(value, _ArchivedTensor)}
  )


@dataclasses.dataclass(frozen=True, slots=True)
class _ArchivedTensor:
  """Where a tensor lies in a `torch.save` archive."""

  path: epath.Path
  member: str
  dtype: np.dtype
  offset: int
  shape: tuple[int, ...]
  strides: tuple[int, ...]

  def read(self) -> np.ndarray:
    """Reads the tensor, and no more of the archive than it spans."""
    size = self.dtype.itemsize
    span = 1 + sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
    try:
      with self.path.open("rb") as file, zipfile.ZipFile(file).open(self.member) as data:
        data.seek(self.offset * size)
        values = data.read(span * size)
      # NumPy checks that the view stays within the bytes.
      return np.ndarray(self.shape, self.dtype, values, strides=[s * size for s in self.strides])
    except (zipfile.BadZipFile, KeyError, TypeError, ValueError) as error:
      raise ValueError(f"{self.path}: {self.member} is damaged: {error}") from error


class _Ignored:
  """A stand-in that takes whatever a pickle gives to an object, a list or a dict, and drops it."""

  def __init__(self, *_: Any, **__: Any): ...

  __setstate__ = __setitem__ = append = extend = __init__


class _RestrictedUnpickler(pickle.Unpickler):
  """A reader of an archive's index, which is a pickle.

  Every global that the pickle names is replaced by an inert builder or is refused, so it can
  describe tensors and containers but call nothing.
  """

  def __init__(self, file: IO[bytes], path: epath.Path, folder: str):
    super().__init__(file)
    self._path, self._folder = path, folder

  def find_class(self, module: str, name: str) -> Any:
    """Returns a harmless stand-in for a global that the pickle names, or refuses the global."""
    if module == "torch" and name in _TORCH_DTYPES:
      return name
    if (module, name) == ("collections", "OrderedDict"):
      return collections.OrderedDict
    if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
      return lambda storage, *view: _ArchivedTensor(self._path, *storage, *view[:3])
    if (module, name) == ("torch._utils", "_rebuild_parameter"):
      return lambda tensor, *_: tensor
    if _IGNORED_GLOBALS.fullmatch(f"{module}.{name}"):
      return _Ignored
    raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")

  def persistent_load(self, reference: Any) -> tuple[str, np.dtype]:
    """Returns the archive member and the dtype of a tensor's storage, without reading any data."""
    _, storage_type, key, *_ = reference
    return f"{self._folder}data/{key}", np.dtype(_TORCH_DTYPES[storage_type])
