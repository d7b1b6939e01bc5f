"""Orbax checkpoints of a run's state."""

import dataclasses
from typing import Any

import jax
import optax
import orbax.checkpoint as ocp
from etils import epath
from flax import nnx
from jaxtyping import Array, Float

FORMAT_VERSION = 1


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainState:
  params: nnx.State
  optimizer: optax.OptState
  best_params: nnx.State  # Those with the lowest validation loss so far.
  best_loss: Float[Array, ""]


class Checkpoints:
  """Keeps the latest complete step. Use it in a `with` block, which waits for the last write."""

  def __init__(self, folder: epath.Path):
    self._manager = ocp.CheckpointManager(
      folder.resolve(),
      options=ocp.CheckpointManagerOptions(max_to_keep=1, cleanup_tmp_directories=True),
      metadata={"format_version": FORMAT_VERSION},
    )

  def __enter__(self) -> "Checkpoints":
    return self

  def __exit__(self, *_: object) -> None:
    self._manager.close()

  def save(self, step: int, state: TrainState) -> None:
    self._manager.save(step, args=ocp.args.StandardSave(_by_name(state)), force=True)

  def restore(self, like: TrainState) -> tuple[int, TrainState]:
    """Returns the latest step and its state, sharded as `like` is; or 0 and `like`."""
    if (step := self._manager.latest_step()) is None:
      return 0, like
    named = _by_name(like)
    try:
      saved = self._manager.restore(step, args=ocp.args.StandardRestore(named))
    except Exception as error:  # Orbax raises plain Exceptions for unreadable arrays.
      raise ValueError(f"{self._manager.directory}: checkpoint {step} is damaged") from error
    return step, jax.tree.unflatten(jax.tree.structure(like), [saved[name] for name in named])


def _by_name(state: TrainState) -> dict[str, Any]:
  leaves = jax.tree.leaves_with_path(state)
  return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
