"""Reading tensors from a `torch.save` archive, with no PyTorch and without running its code.

The archive's index is a pickle. It is interpreted with every global that it names replaced by one
of the inert builders here, so it can describe tensors and containers but call nothing.
"""

import collections
import dataclasses
import pickle
import re
import zipfile
from typing import IO, Any

import ml_dtypes
import numpy as np
from etils import epath

from mvot_jax.checkpoints.tensors import LazyTensors

_DTYPES = {
  "BFloat16Storage": ml_dtypes.bfloat16,
  "HalfStorage": np.float16,
  "FloatStorage": np.float32,
  "DoubleStorage": np.float64,
  "LongStorage": np.int64,
  "IntStorage": np.int32,
  "ByteStorage": np.uint8,
  "BoolStorage": np.bool_,
}
# A training checkpoint, as vqgan.ckpt is, also records its trainer's objects. They are skipped.
_IGNORED = re.compile(
  r"(pytorch_lightning|lightning|omegaconf|argparse|typing|numpy|_codecs)\..*"
  r"|collections\.defaultdict|(builtins|__builtin__)\.(dict|list|int|long)"
)


@dataclasses.dataclass(frozen=True, slots=True)
class _Tensor:
  path: epath.Path
  member: str
  dtype: np.dtype
  offset: int
  shape: tuple[int, ...]
  strides: tuple[int, ...]

  def read(self) -> np.ndarray:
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
  """Takes whatever a pickle gives to an object, a list or a dict, and keeps none of it."""

  def __init__(self, *_: Any, **__: Any): ...

  __setstate__ = __setitem__ = append = extend = __init__


class _IndexReader(pickle.Unpickler):
  def __init__(self, file: IO[bytes], path: epath.Path, folder: str):
    super().__init__(file)
    self._path, self._folder = path, folder

  def find_class(self, module: str, name: str) -> Any:
    if module == "torch" and name in _DTYPES:
      return name
    if (module, name) == ("collections", "OrderedDict"):
      return collections.OrderedDict
    if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
      return lambda storage, *view: _Tensor(self._path, *storage, *view[:3])
    if (module, name) == ("torch._utils", "_rebuild_parameter"):
      return lambda tensor, *_: tensor
    if _IGNORED.fullmatch(f"{module}.{name}"):
      return _Ignored
    raise pickle.UnpicklingError(f"it asks to run {module}.{name}, which is refused")

  def persistent_load(self, reference: Any) -> tuple[str, np.dtype]:
    _, storage_type, key, *_ = reference
    return f"{self._folder}data/{key}", np.dtype(_DTYPES[storage_type])


def read(path: epath.Path) -> LazyTensors:
  """Returns the tensors of a state dict, or of a checkpoint's `state_dict`."""
  try:
    with path.open("rb") as file, zipfile.ZipFile(file) as archive:
      member = next(name for name in archive.namelist() if name.endswith("/data.pkl"))
      index = _IndexReader(archive.open(member), path, member.removesuffix("data.pkl")).load()
      entries = index.get("state_dict", index).items()
  except (zipfile.BadZipFile, StopIteration) as error:
    raise ValueError(f"{path}: truncated, or not a PyTorch zip archive") from error
  except (pickle.UnpicklingError, EOFError, KeyError, TypeError, AttributeError) as error:
    raise ValueError(f"{path}: not plain tensors: {error}") from error
  return LazyTensors({name: value.read for name, value in entries if isinstance(value, _Tensor)})
