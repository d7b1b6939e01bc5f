"""A batch's rows laid end to end without their padding, for a model on which a token takes long.

The opening that all the rows share stands once. The packed sequence is cut into one piece for each
device, so the devices have equal work however the rows differ, and each reads all of the keys.

Shapes: B rows of N tokens; P pieces of T tokens.
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.flash_attention import RangeMask, Tiling
from mvot_jax.model.kernels import Kernel
from mvot_jax.model.ops import Heads
from mvot_jax.model.tree_mask import TreeMask

_TILE = 128  # In tokens. Larger tiles would span more rows, whose scores are wasted.


@dataclasses.dataclass(frozen=True)
class Packing:
  """Where each token of a batch goes in the packed sequence.

  Attributes:
    is_kept: The tokens that are in that sequence.
    sources: Each packed token's index in the flattened batch. Past the end, it is 0.
    opening: The number of tokens that all the rows start with. Only the first row keeps them.
  """

  is_kept: Bool[Array, "B N"]
  sources: Int[Array, "P T"]
  opening: int

  @classmethod
  def plan(cls, is_kept: Bool[Array, "B N"], opening: int, length: int, pieces: int) -> "Packing":
    """Returns the packing of the kept tokens, in a sequence with room for `length`."""
    (sources,) = jnp.nonzero(is_kept.ravel(), size=length)
    return cls(is_kept, sources.reshape(pieces, -1), opening)

  def pack(self, x: Array) -> Array:
    """Turns an array [B, N, ...] into [P, T, ...]."""
    return x.reshape(-1, *x.shape[2:])[self.sources]

  def pack_vectors(
    self, tokens: Int[Array, "P T"], vectors: Float[Array | np.ndarray, "B M D"], first_id: int
  ) -> tuple[Int[Array, "P T"], Float[Array, "P B*M D"]]:
    """Returns the packed tokens with latent ids that count through all rows, and their vectors."""
    rows = self.sources // self.is_kept.shape[1]
    tokens = jnp.where(tokens < first_id, tokens, tokens + rows * vectors.shape[1])
    table = jnp.reshape(vectors, (-1, vectors.shape[-1]))
    return tokens, jnp.broadcast_to(table, (len(tokens), *table.shape))

  def unpack(self, x: Float[Array, "P T D"], first: int) -> Float[Array, "B N-first D"]:
    """Undoes `pack` for the tokens of each row from `first` on. Padding gets zeros."""
    places = self._places()[:-1].reshape(self.is_kept.shape)[:, first:]
    return jnp.where(self.is_kept[:, first:, None], x.reshape(-1, x.shape[-1])[places], 0)

  def pack_mask(self, tree: TreeMask) -> RangeMask:
    """Returns the packed keys that each packed token sees: the tree's ranges, and the opening."""
    rows, length = self.is_kept.shape
    row = jnp.arange(rows)[:, None, None]
    in_row = tree.range_mask(length)
    starts, stops = (self._places()[row * length + edges] for edges in in_row)
    opening_stops = jnp.where(row > 0, jnp.minimum(in_row.stops[:, :1], self.opening), 0)
    starts = jnp.concatenate([starts, jnp.zeros_like(opening_stops)], axis=1)
    stops = jnp.concatenate([stops, opening_stops], axis=1)
    return RangeMask(self.pack(starts.mT).mT, self.pack(stops.mT).mT)

  def _places(self) -> Int[Array, " B*N+1"]:
    """Returns how many tokens are kept before each token of the flattened batch, and in all."""
    return jnp.cumulative_sum(self.is_kept.ravel(), include_initial=True)


@dataclasses.dataclass(frozen=True)
class PackedAttention:
  """A transformer's `attend` function for packed pieces, under a model's window if given."""

  mask: RangeMask
  kernel: Kernel
  window: tuple[TransformerConfig, Array] | None  # A config, and the pieces' positions.

  def __call__(self, layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
    k, v = _join_pieces(k), _join_pieces(v)
    if self.kernel.with_ranges and self.window is None:
      queries, keys = (Tiling.from_segments([x.shape[1]], _TILE) for x in (q, k))
      k, v = (jnp.repeat(x, q.shape[2] // x.shape[2], axis=2) for x in (k, v))
      return self.kernel.with_ranges(queries, keys, q, k, v, self.mask)
    visible = self.mask.sees(jnp.arange(k.shape[1]))
    if self.window is not None:
      config, positions = self.window
      window = config.window_mask(positions, _join_pieces(positions))
      visible = visible if window is None else visible & window
    return self.kernel(q, k, v, visible)


def _join_pieces(x: Array) -> Array:
  """Gives every piece the whole sequence: [P, T, ...] becomes [P, P * T, ...]."""
  whole = x.reshape(-1, *x.shape[2:])
  return jnp.broadcast_to(whole, (len(x), *whole.shape))
