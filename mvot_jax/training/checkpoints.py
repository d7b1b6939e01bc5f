"""Orbax checkpoints of a run's state."""

import contextlib
import dataclasses
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from jax.experimental import multihost_utils
from jaxtyping import Array, Float

from mvot_jax.io import files, hosts

FORMAT_VERSION = 1
_DRIVE_ROOTS = {"MyDrive", "My Drive", "Shareddrives", "Shared drives", ".shortcut-targets-by-id"}
_DISCARDED = "discarded"  # On Google Drive, Orbax moves old checkpoints here and leaves them to us.
_UNFINISHED = "*.orbax-checkpoint-tmp*"


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainState:
  """The contents of a checkpoint. GRPO stores its old policy and step in the `best_` fields."""

  params: nnx.State
  optimizer: optax.OptState
  best_params: nnx.State  # Those with the lowest validation loss so far.
  best_loss: Float[Array, ""]


class Checkpoints:
  """A folder of checkpoints, which keeps the latest complete step and writes in the background.

  Use it in a `with` block, which catches SIGTERM and at its end waits for the last write. The step
  is also the data position and the random state, since batches and dropout derive from it.
  """

  def __init__(self, folder: epath.Path):
    version = {"format_version": FORMAT_VERSION}
    if files.is_remote(folder):
      # A bucket has no empty folders, and there Orbax takes its own metadata for a broken step.
      if hosts.is_first():
        files.write_json(folder / "format.json", version)
      hosts.wait_for_all("made the checkpoints' folder")
    self._folder, self._is_on_drive = folder, _is_on_google_drive(folder)
    self._discard_from_drive()
    # To merge its usual format Orbax globs the folder, and finds nothing in one like runs/lr[1].
    has_brackets = "[" in str(files.absolute_path(folder))
    self._manager = ocp.CheckpointManager(
      files.absolute_path(folder),
      item_handlers=ocp.StandardCheckpointHandler(use_ocdbt=False) if has_brackets else None,
      options=ocp.CheckpointManagerOptions(
        max_to_keep=1,
        cleanup_tmp_directories=True,
        todelete_subdir=_DISCARDED if self._is_on_drive else None,
      ),
      metadata=None if files.is_remote(folder) else version,
    )
    self._is_writing = False
    self._signalled = threading.Event()
    self._undo = contextlib.ExitStack()

  def __enter__(self) -> "Checkpoints":
    is_main_thread = threading.current_thread() is threading.main_thread()
    # With several processes JAX handles the signal, and agrees on one step for all to stop at.
    if is_main_thread and not jax.distributed.is_initialized():
      previous = signal.signal(signal.SIGTERM, lambda *_: self._signalled.set())
      self._undo.callback(signal.signal, signal.SIGTERM, previous)
    return self

  def __exit__(self, *_: object) -> None:
    with self._undo, self._explain_write_errors():
      self._manager.close()
      self._discard_from_drive()

  @property
  def is_signalled(self) -> bool:
    """True once SIGTERM has come to a run of one process, which may stop within a step."""
    return self._signalled.is_set()

  def must_stop(self, step: int) -> bool:
    """Returns whether all processes are to stop after this step, because of SIGTERM."""
    if jax.distributed.is_initialized():
      return multihost_utils.reached_preemption_sync_point(step)
    return self._signalled.is_set()

  def save(self, step: int, state: TrainState) -> None:
    """Starts to write a checkpoint, once the one before it is complete."""
    self.finish_writing()
    with self._explain_write_errors():
      self._discard_from_drive()
      self._manager.save(step, args=ocp.args.StandardSave(leaves_by_name(state)), force=True)
    self._is_writing = True

  def finish_writing(self) -> None:
    """Waits for the last write. Until that ends, Orbax keeps the saved state on the devices."""
    if self._is_writing:
      self._is_writing = False
      with self._explain_write_errors():
        self._manager.wait_until_finished()

  def restore(self, like: TrainState) -> tuple[int, TrainState]:
    """Returns the latest step and its state, sharded as `like` is, or else (0, `like`)."""
    if (step := self._manager.latest_step()) is None:
      return 0, like
    named = leaves_by_name(like)
    try:
      saved = self._manager.restore(step, args=ocp.args.StandardRestore(named))
    except Exception as error:  # Orbax raises plain Exceptions for unreadable arrays.
      raise ValueError(f"{self._manager.directory}: checkpoint {step} is damaged") from error
    return step, jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in named])

  @contextlib.contextmanager
  def _explain_write_errors(self) -> Iterator[None]:
    try:
      yield
    except (OSError, ValueError) as error:  # TensorStore reports a full disk as a ValueError.
      cause = str(error).partition(" [")[0]
      raise OSError(f"could not write a checkpoint; the last one is intact: {cause}") from error

  def _discard_from_drive(self) -> None:
    """Removes old and unfinished checkpoints from Google Drive. Never call it during a write.

    Drive keeps a deleted file in its bin for 30 days at full size, so each file is emptied first.
    Elsewhere that would be wrong, since a file may have hard links.
    """
    if not self._is_on_drive:
      return
    for old in [*files.glob(self._folder, _UNFINISHED), *files.glob(self._folder, _DISCARDED)]:
      for parent, _, names in os.walk(old):
        for name in names:
          epath.Path(parent, name).write_bytes(b"")
      old.rmtree()


def latest_step(folder: epath.Path) -> int:
  """Returns the step of the latest complete checkpoint, or 0."""
  steps = ocp.utils.checkpoint_steps(files.absolute_path(folder)) if folder.exists() else []
  return max(steps, default=0)


def leaves_by_name(state: TrainState) -> dict[str, Any]:
  """Returns the state's arrays under the names that a checkpoint stores them by."""
  leaves = jax.tree.leaves_with_path(state)
  return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _is_on_google_drive(folder: epath.Path) -> bool:
  parts = epath.Path(os.path.realpath(folder)).parts
  return not files.is_remote(folder) and not _DRIVE_ROOTS.isdisjoint(parts)
