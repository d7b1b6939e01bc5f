"""Ctrl-C for the console script: a clean stop with status 130, at any moment."""

import _thread  # noqa: PLC2701  Public, despite its name.
import contextlib
import gc
import os
import signal
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any, NoReturn

_RETRY_SECONDS = 0.1
_pressed, _has_work = threading.Event(), threading.Event()


class _Interrupt(KeyboardInterrupt):
  """Comes again if it is dropped, as by a finalizer, or by C code that ignores a call's error."""

  def __del__(self) -> None:
    if _has_work.is_set():
      _retry()


def report() -> int:
  print("mvot: interrupted; the same command continues", file=sys.stderr)
  return 128 + signal.SIGINT


def run_as_console(command: Callable[[], int]) -> int:
  """Returns the command's status, or after Ctrl-C ends the process."""
  if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
    return command()  # A shell has told its background job to ignore Ctrl-C.
  signal.signal(signal.SIGINT, _on_ctrl_c)
  with contextlib.suppress(KeyboardInterrupt):
    status = command()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Python's own shutdown would print a traceback.
    return status
  _exit()


@contextlib.contextmanager
def unwinding() -> Iterator[None]:
  """Within it, Ctrl-C raises KeyboardInterrupt, so that files are closed and locks are freed."""
  usual = sys.unraisablehook

  def on_unraisable(unraisable: Any) -> None:
    """Python prints what a finalizer or the garbage collector's callback raises. JAX has one."""
    if unraisable.exc_type is not _Interrupt:
      usual(unraisable)

  sys.unraisablehook = on_unraisable
  _has_work.set()
  try:
    yield
  except Exception as error:
    if _pressed.is_set():  # An extension module turns it into an ImportError, for example.
      raise KeyboardInterrupt from error
    raise
  finally:
    _has_work.clear()
    sys.unraisablehook = usual


def _on_ctrl_c(_: int, frame: FrameType | None) -> None:
  _pressed.set()
  if not _has_work.is_set():
    _exit()
  modules = (each.f_globals.get("__name__", "") for each, _ in traceback.walk_stack(frame))
  if not any(name.startswith("orbax.") for name in modules):
    raise _Interrupt
  _retry()  # Orbax is starting a checkpoint, or waiting until one is written.


def _retry() -> None:
  timer = threading.Timer(_RETRY_SECONDS, _thread.interrupt_main)
  timer.daemon = True
  timer.start()


def _exit() -> NoReturn:
  """Skips Python's shutdown, which frees what XLA's threads may still be compiling or running."""
  signal.signal(signal.SIGINT, signal.SIG_IGN)
  gc.collect()  # Frees the semaphores of a pool of workers, which would be reported as leaked.
  with contextlib.suppress(OSError, RuntimeError):  # Ctrl-C may have ended a pipe's reader too.
    sys.stdout.flush()
  with contextlib.suppress(OSError, RuntimeError):
    report()
  os._exit(128 + signal.SIGINT)
