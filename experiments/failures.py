"""What a command says when something goes wrong: one line, and an exit status."""

import contextlib
import dataclasses
import errno
import io
import os
import re
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

from absl import flags

from mvot_jax.io import plugins
from mvot_jax.io.fields import UnknownFieldWarning

BUG = 70  # EX_SOFTWARE in sysexits.h.
# Each remedy follows the flags that a job must have for it. The first ones change no result.
_REMEDIES = {
  ("cache_gib",): "set a smaller --cache_gib",
  ("micro_batch",): "set a smaller --micro_batch",
  ("batch_size", "accumulate"): "lower --batch_size and raise --accumulate to match",
  ("remat", "optimizer"): "give --remat, with --optimizer=adamw",
  ("branches",): "lower --branches",
  ("workers",): "lower --workers",
  ("traces",): "lower --traces",
  ("dtype", "model"): "load Chameleon weights with --dtype=bfloat16",
  ("quantize", "model"): "load them with --quantize=int8",
  ("mesh",): "spread the model over more devices with --mesh",
}
_WRITE_ERRORS = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)
_OUT_OF_MEMORY = re.compile(r"(?is)^RESOURCE_EXHAUSTED.*(memory|allocat|hbm)|^CUDA out of memory")


def explain(error: Exception, job: object) -> tuple[int, str]:
  """Returns the exit status and the message. `job` is None if the flags were not read."""
  if isinstance(error, InterruptedError):
    return 128 + signal.SIGTERM, str(error)
  if isinstance(error, MemoryError):
    return 1, "error: out of memory; choose a smaller model, batch or dataset"
  if _is_out_of_device_memory(error):
    return 1, f"error: out of device memory; {_advice(job)}"
  if _names_no_file(error) and (path := _file_at_fault(error) or getattr(job, "out", None)):
    return 1, f"error: {path}: {error}"
  if isinstance(error, ValueError | OSError | FloatingPointError | flags.Error):
    return 1, "error: " + re.sub(r"(\d{40})\d{20,}", r"\1...", str(error))
  # A library says in these that a device, a host or a package failed it.
  kind = "failed" if isinstance(error, RuntimeError | ImportError) else "a bug"
  return BUG, f"{kind} {plugins.describe_error(error)}; --traceback shows the calls"


@contextlib.contextmanager
def warnings_as_lines() -> Iterator[None]:
  """Shows each unknown field once, though several files have it or one is read twice."""
  shown, usual = set(), warnings.showwarning

  def show(message: Any, category: type[Warning], *place: Any, **options: Any) -> None:
    if category is not UnknownFieldWarning:
      usual(message, category, *place, **options)
    elif (cause := str(message).partition(": ")[2]) not in shown:
      shown.add(cause)
      print(f"mvot: warning: {message}", file=sys.stderr)

  with warnings.catch_warnings(action="always", category=UnknownFieldWarning):
    warnings.showwarning = show
    yield


def _names_no_file(error: Exception) -> bool:
  """Whether a write failed. The system names a file only if it cannot be opened."""
  if isinstance(error, OSError) and error.filename:
    return False
  is_cut_short = any(os.strerror(number) in str(error) for number in _WRITE_ERRORS)
  return is_cut_short and "/" not in str(error)


def _file_at_fault(error: Exception) -> str | None:
  """Returns the file that the innermost call to have one was writing."""
  for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
    if frame.f_code.co_name in ("write_bytes", "write_text") and "self" in frame.f_locals:
      return str(frame.f_locals["self"])
    for value in frame.f_locals.values():
      if isinstance(value, io.IOBase) and "r" not in str(getattr(value, "mode", "r")):
        name = getattr(value, "name", None)
        if isinstance(name, str) and not name.startswith("<"):  # As in <stdout>.
          return name
  return None


def _is_out_of_device_memory(error: BaseException | None) -> bool:
  """JAX raises it as a ValueError too. A server's quota has the same name, but not first."""
  if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
    return True
  return isinstance(error, RuntimeError | ValueError) and bool(_OUT_OF_MEMORY.search(str(error)))


def _advice(job: object) -> str:
  in_use = {"remat": True, "dtype": "bfloat16", "branches": 1, "batch_size": 1, "micro_batch": 1}
  in_use["quantize"] = "int8"
  fields = dataclasses.fields(job) if dataclasses.is_dataclass(job) else ()
  values = {field.name: getattr(job, field.name) for field in fields}
  remedies = [
    remedy
    for names, remedy in _REMEDIES.items()
    if set(names) <= set(values) and (names[0], values[names[0]]) not in in_use.items()
  ]
  return "; or ".join([*remedies, "free the device of other programs"])
