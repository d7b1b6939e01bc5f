"""The `mvot` console script: it runs a command, and turns errors and Ctrl-C into one line.

So that `mvot --help` is quick, this module imports no library until a command runs.
"""

import _thread  # noqa: PLC2701  It is public, despite its name.
import contextlib
import dataclasses
import errno
import gc
import io
import os
import re
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, NoReturn

from mvot_jax import commands
from mvot_jax.experiments import host
from mvot_jax.io.fields import UnknownFieldWarning

_COMMANDS = {
  "run": "train a model from scratch, evaluate it, and write a report",
  "generate": "write a dataset with train, validation and test splits",
  "train": "train a model, or resume its training",
  "evaluate": "let a model reason freely about a dataset, and write scores and a report",
  "solve": "reason from one picture and a list of actions, or plan from the picture alone",
  "play": "serve a page on which to draw a puzzle, and to watch, steer and edit a model",
  "show": "write a page of the first examples as a model will see them",
  "tokenizer train": "train an image tokenizer on a task or on pictures, or tune Chameleon's",
  "tokenizer roundtrip": "show what a model's image tokenizer does to a picture",
  "convert": "read Chameleon weights, or write any model for transformers",
  "memory": "compile 7B training and decoding for GPUs or a TPU, and say whether they fit",
  "doctor": "check this machine's devices and kernels before a long run",
  "hosted": "put the problems to a model behind an OpenAI-compatible endpoint",
  "compare": "make tables and plots of any runs, with means over seeds and paired differences",
  "study": "train every method on every task, and make the paper's tables and figures",
  "probe": "test whether a model keeps a state when a word problem arrives step by step",
  "bench": "measure speed beside PyTorch's transformers and PEFT",
}
_USAGE = "\n".join(
  [
    "usage: mvot COMMAND [--flag=value ...] [--flagfile=FILE] [--traceback]\n",
    *(f"  {name:21}{summary}" for name, summary in _COMMANDS.items()),
    "\n`mvot COMMAND --help` lists a command's flags.",
  ]
)
# Only these commands take most of a GPU's memory. The others may have to share the GPU.
_TAKE_MOST_OF_A_GPU = ("run", "train", "evaluate", "doctor", "tokenizer train")

_BUG_STATUS = 70  # EX_SOFTWARE in sysexits.h.
_WRITE_ERRORS = (errno.EFBIG, errno.ENOSPC, errno.EDQUOT)
_OUT_OF_MEMORY = re.compile(r"(?is)^RESOURCE_EXHAUSTED.*(memory|allocat|hbm)|^CUDA out of memory")
# Ways to save device memory, by the flags that a job must have. The first ones change no result.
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
# A flag that is already at this value cannot save more memory.
_LEANEST = {"remat": True, "dtype": "bfloat16", "quantize": "int8"}
_LEANEST |= dict.fromkeys(("branches", "batch_size", "micro_batch"), 1)

_RETRY_SECONDS = 0.1
_ctrl_c_pressed = threading.Event()
_command_is_running = threading.Event()


def main(argv: Sequence[str] | None = None) -> int:
  """Runs a command, and returns its exit status. Bad input prints one line, not a traceback.

  With no `argv` it is the console script, and Ctrl-C ends the process.
  """
  if argv is None:
    status = run_as_console(lambda: _run_command(sys.argv[1:]))
    gc.freeze()  # Otherwise Python would go through all of JAX's objects as it exits.
    return status
  try:
    return _run_command(argv)
  except KeyboardInterrupt:
    return _report_interrupt()


def _run_command(argv: Sequence[str]) -> int:
  """Parses the command line, runs its command, and returns the exit status."""
  command, *arguments = argv or ["--help"]
  if (
    command == "tokenizer" and arguments and arguments[0] in ("train", "roundtrip", "-h", "--help")
  ):
    word = arguments.pop(0)
    command = word if word.startswith("-") else f"tokenizer {word}"
  if command in ("-h", "--help", "help"):
    print(_USAGE)
    return 0
  host.prepare(compiles_only=command == "memory")
  if command in _TAKE_MOST_OF_A_GPU:
    host.take_most_of_a_gpu()
  job = None
  shows_traceback = "--traceback" in arguments
  try:
    if command not in _COMMANDS:
      raise ValueError(f"unknown command {command!r}; choose from {', '.join(_COMMANDS)}")
    from mvot_jax.experiments import jobs  # It imports JAX, which must follow `host.prepare`.

    arguments = list(jobs.expand_flag_files(arguments))
    shows_traceback = jobs.wants_traceback(arguments)
    job = jobs.parse(getattr(commands, f"{command.title().replace(' ', '')}Job"), arguments)
    if command in ("run", "train"):
      host.free_memory_after_compiling()
      if job.model or job.preset.startswith("anole"):
        host.return_freed_memory()
      else:
        host.keep_freed_memory()
    with _print_field_warnings_once(), unwind_on_ctrl_c():
      getattr(commands, command.replace(" ", "_"))(job)
  except Exception as error:
    if shows_traceback:
      traceback.print_exc()
    status, message = explain_error(error, job)
    print("mvot:", *message.splitlines(), file=sys.stderr)
    return status
  return 0


def explain_error(error: Exception, job: object) -> tuple[int, str]:
  """Returns an error's exit status and message. `job` is None if the flags were not read."""
  from absl import flags

  from mvot_jax.io import plugins

  if isinstance(error, InterruptedError):
    return 128 + signal.SIGTERM, str(error)
  if isinstance(error, MemoryError):
    return 1, "error: out of memory; choose a smaller model, batch or dataset"
  if _is_out_of_device_memory(error):
    return 1, f"error: out of device memory; {_memory_advice(job)}"
  if _is_failed_write_with_no_path(error):
    path = _file_being_written(error) or getattr(job, "out", None)
    if path:
      return 1, f"error: {path}: {error}"
  if isinstance(error, ValueError | OSError | FloatingPointError | flags.Error):
    return 1, "error: " + re.sub(r"(\d{40})\d{20,}", r"\1...", str(error))
  # Libraries raise RuntimeError or ImportError when a device, a host or a package fails, which is
  # no bug of ours.
  kind = "failed" if isinstance(error, RuntimeError | ImportError) else "a bug"
  return _BUG_STATUS, f"{kind} {plugins.describe_error(error)}; --traceback shows the calls"


def _is_out_of_device_memory(error: Exception) -> bool:
  if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" in str(error):
    return True
  # JAX may also raise a ValueError. A server's quota error has the same status code, but not at the
  # start of its message.
  return isinstance(error, RuntimeError | ValueError) and bool(_OUT_OF_MEMORY.search(str(error)))


def _memory_advice(job: object) -> str:
  """Returns the ways to save device memory that this job's flags still offer."""
  values = vars(job) if dataclasses.is_dataclass(job) else {}
  remedies = [
    remedy
    for names, remedy in _REMEDIES.items()
    if set(names) <= set(values) and (names[0], values[names[0]]) not in _LEANEST.items()
  ]
  return "; or ".join([*remedies, "free the device of other programs"])


def _is_failed_write_with_no_path(error: Exception) -> bool:
  # An OSError names its file only if opening the file failed.
  if isinstance(error, OSError) and error.filename:
    return False
  is_failed_write = any(os.strerror(number) in str(error) for number in _WRITE_ERRORS)
  return is_failed_write and "/" not in str(error)


def _file_being_written(error: Exception) -> str | None:
  """Returns the file that the innermost writing call in an error's traceback had open."""
  for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
    if frame.f_code.co_name in ("write_bytes", "write_text") and "self" in frame.f_locals:
      return str(frame.f_locals["self"])
    for value in frame.f_locals.values():
      if isinstance(value, io.IOBase) and "r" not in str(getattr(value, "mode", "r")):
        name = getattr(value, "name", None)
        if isinstance(name, str) and not name.startswith("<"):  # <stdout> is not a file.
          return name
  return None


@contextlib.contextmanager
def _print_field_warnings_once() -> Iterator[None]:
  """Prints one line for each unknown field, even if several files have it."""
  printed = set()
  show_usual = warnings.showwarning

  def show(message: Any, category: type[Warning], *location: Any, **options: Any) -> None:
    cause = str(message).partition(": ")[2]
    if category is not UnknownFieldWarning:
      show_usual(message, category, *location, **options)
    elif cause not in printed:
      printed.add(cause)
      print(f"mvot: warning: {message}", file=sys.stderr)

  with warnings.catch_warnings(action="always", category=UnknownFieldWarning):
    warnings.showwarning = show
    yield


def run_as_console(command: Callable[[], int]) -> int:
  """Runs a command and returns its status. Ctrl-C at any moment ends the process with 130."""
  if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
    return command()  # A shell has told its background job to ignore Ctrl-C.
  signal.signal(signal.SIGINT, _on_ctrl_c)
  with contextlib.suppress(KeyboardInterrupt):
    status = command()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own shutdown would print a traceback.
    return status
  _exit_at_once()


@contextlib.contextmanager
def unwind_on_ctrl_c() -> Iterator[None]:
  """Makes Ctrl-C raise KeyboardInterrupt, so that files are closed and locks are freed."""
  usual_hook = sys.unraisablehook

  def on_unraisable(unraisable: Any) -> None:
    # Python prints exceptions from finalizers and garbage collection callbacks, and JAX has such a
    # callback. An interrupt there is not printed, since it is sent again.
    if unraisable.exc_type is not _Interrupt:
      usual_hook(unraisable)

  sys.unraisablehook = on_unraisable
  _command_is_running.set()
  try:
    yield
  except Exception as error:
    if _ctrl_c_pressed.is_set():  # An extension module may turn Ctrl-C into an ImportError.
      raise KeyboardInterrupt from error
    raise
  finally:
    _command_is_running.clear()
    sys.unraisablehook = usual_hook


class _Interrupt(KeyboardInterrupt):
  """A Ctrl-C that is sent again if a finalizer or C code swallows it."""

  def __del__(self) -> None:
    if _command_is_running.is_set():
      _interrupt_again_soon()


def _on_ctrl_c(_: int, frame: FrameType | None) -> None:
  """Interrupts the running command, or retries shortly if Orbax code is on the stack."""
  _ctrl_c_pressed.set()
  if not _command_is_running.is_set():
    _exit_at_once()
  modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
  if not any(name.startswith("orbax.") for name in modules):
    raise _Interrupt
  _interrupt_again_soon()


def _interrupt_again_soon() -> None:
  timer = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
  timer.daemon = True
  timer.start()


def _report_interrupt() -> int:
  """Prints that the command was interrupted, and returns the exit status for that."""
  print("mvot: interrupted; the same command continues", file=sys.stderr)
  return 128 + signal.SIGINT


def _exit_at_once() -> NoReturn:
  """Exits without Python's shutdown, which frees what XLA's threads may still be using."""
  signal.signal(signal.SIGINT, signal.SIG_IGN)
  gc.collect()  # This frees a worker pool's semaphores, which would be reported as leaked.
  with contextlib.suppress(OSError, RuntimeError):  # Ctrl-C may have ended a pipe's reader too.
    sys.stdout.flush()
  with contextlib.suppress(OSError, RuntimeError):
    _report_interrupt()
  os._exit(128 + signal.SIGINT)
