"""Who sees whom: plain causal attention, and trunk-and-branch rows."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from mvot_jax.model.kernels import Kernel, Mask, by_size
from mvot_jax.sequences.rows import TreeShape

Heads = Float[Array, "B T H C"]
# (layer, q, k, v) -> output. Where q is shorter than k, it holds the last tokens.
Attend = Callable[[int, Heads, Heads, Heads], Heads]


def causal(layer: int, q: Heads, k: Heads, v: Heads, kernel: Kernel = by_size) -> Heads:
  mask = jnp.tri(q.shape[1], k.shape[1], k.shape[1] - q.shape[1], bool)
  return _attend(kernel, q, k, v, mask[None])


@dataclasses.dataclass(frozen=True)
class TreeAttention:
  """A token sees its ancestors only. Branches are a batch axis, so no score spans two of them."""

  shape: TreeShape
  forks: Int[Array, "B R"]  # How much of the trunk each branch sees.
  stem_lengths: Int[Array, "B R"]
  leaves_lengths: Int[Array, "B R"]  # Up to the last token of either leaf.
  kernel: Kernel = by_size

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    shape, rows = self.shape, q.shape[0]
    (k_trunk, k_stem, k_leaf), (v_trunk, v_stem, v_leaf) = self._split(k), self._split(v)
    k_path, v_path = self._under_trunk(k_trunk, k_stem), self._under_trunk(v_trunk, v_stem)
    sees_trunk = jnp.arange(shape.trunk) < self.forks.reshape(-1, 1, 1)
    sees_stem = jnp.arange(shape.stem) < self.stem_lengths.reshape(-1, 1, 1)
    is_picture = np.arange(shape.leaves) >= shape.words
    sees_leaf = np.tri(shape.leaves, dtype=bool) & (is_picture[:, None] == is_picture)

    def along_branches(q: Heads, k: Heads, v: Heads, lengths: Array, *masks: Mask) -> Heads:
      parts = [jnp.broadcast_to(part, (*q.shape[:2], part.shape[-1])) for part in masks]
      # Padding sees the first key alone, so that a kernel can skip the rest of its tiles.
      is_token = jnp.arange(q.shape[1])[:, None] < lengths.reshape(-1, 1, 1)
      mask = jnp.where(is_token, jnp.concatenate(parts, axis=-1), jnp.arange(k.shape[1]) == 0)
      return _attend(self.kernel, q, k, v, mask).reshape(rows, -1, *q.shape[2:])

    leaves = along_branches(
      q[:, -shape.branches * shape.leaves :].reshape(-1, shape.leaves, *q.shape[2:]),
      jnp.concatenate([k_path, k_leaf], axis=1),
      jnp.concatenate([v_path, v_leaf], axis=1),
      self.leaves_lengths,
      sees_trunk,
      sees_stem,
      sees_leaf,
    )
    if q.shape[1] < k.shape[1]:
      return leaves
    q_trunk, q_stem, _ = self._split(q)
    within_stem = np.tri(shape.stem, dtype=bool)
    stems = along_branches(q_stem, k_path, v_path, self.stem_lengths, sees_trunk, within_stem)
    return jnp.concatenate(
      [causal(layer, q_trunk, k_trunk, v_trunk, self.kernel), stems, leaves], axis=1
    )

  def _split(self, x: Heads) -> tuple[Heads, Heads, Heads]:
    trunk, stems, leaves = jnp.split(x, [self.shape.trunk, self.shape.context], axis=1)
    branches = x.shape[0] * self.shape.branches
    return trunk, *(part.reshape(branches, -1, *x.shape[2:]) for part in (stems, leaves))  # type: ignore[return-value]

  def _under_trunk(self, trunk: Heads, stems: Heads) -> Heads:
    return jnp.concatenate([jnp.repeat(trunk, self.shape.branches, axis=0), stems], axis=1)


def _attend(kernel: Kernel, q: Heads, k: Heads, v: Heads, mask: Mask) -> Heads:
  k, v = (jnp.repeat(x.swapaxes(1, 2), q.shape[2] // x.shape[2], axis=1) for x in (k, v))
  return kernel(q.swapaxes(1, 2), k, v, mask).swapaxes(1, 2)
