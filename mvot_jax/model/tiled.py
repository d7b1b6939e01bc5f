"""Flash attention (Dao et al., 2022) in plain JAX, over only the tiles that the mask leaves open.

Shapes: B batch, H heads, C channels; M tiles of T queries, and N tiles of S keys.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

Queries = Float[Array, "B M H T C"]
Keys = Float[Array, "B N H S C"]
Mask = Bool[Array, "B M N T S"]

_Sums = tuple[Array, Array, Array]  # What the tiles add up to.
_Saved = tuple[Queries, Keys, Keys, Mask, Queries, Float[Array, "B M H T 1"]]
_MASKED = -1e30


@jax.custom_vjp
def attend(q: Queries, k: Keys, v: Keys, mask: Mask) -> Queries:
  """`q` is scaled already. Every query must see at least one key."""
  return _forward(q, k, v, mask)[0]


def _forward(q: Queries, k: Keys, v: Keys, mask: Mask) -> tuple[Queries, _Saved]:
  def add_tile(b: Array, m: Array, n: Array, carry: _Sums) -> _Sums:
    peak, total, mixed = (part[b, m] for part in carry)
    scores = _scores(q[b, m], k[b, n], mask[b, m, n])
    new_peak = jnp.maximum(peak, scores.max(axis=-1, keepdims=True))
    weights, fade = jnp.exp(scores - new_peak), jnp.exp(peak - new_peak)
    total = fade * total + weights.sum(axis=-1, keepdims=True)
    mixed = fade * mixed + _dot("hts,hsc->htc", weights, v[b, n])
    return jax.tree.map(
      lambda tiles, tile: _put(tiles, tile, b, m), carry, (new_peak, total, mixed)
    )

  zeros = jnp.zeros((*q.shape[:-1], 1))
  peak, total, mixed = _open_tiles(mask, add_tile, (zeros + _MASKED, zeros, jnp.zeros(q.shape)))
  output = (mixed / total).astype(v.dtype)
  return output, (q, k, v, mask, output, peak + jnp.log(total))


def _backward(saved: _Saved, d_output: Queries) -> tuple[Queries, Keys, Keys, None]:
  q, k, v, mask, output, log_total = saved
  mean = jnp.sum(d_output.astype(jnp.float32) * output, axis=-1, keepdims=True)

  def add_tile(b: Array, m: Array, n: Array, carry: _Sums) -> _Sums:
    d_q, d_k, d_v = carry
    weights = jnp.exp(_scores(q[b, m], k[b, n], mask[b, m, n]) - log_total[b, m])
    d_scores = weights * (_dot("htc,hsc->hts", d_output[b, m], v[b, n]) - mean[b, m])
    # Keys' gradients lie channels first, so that the small operand is transposed, not the scores.
    return (
      _put(d_q, d_q[b, m] + _dot("hts,hsc->htc", d_scores, k[b, n]), b, m),
      _put(d_k, d_k[b, n] + _dot("hct,hts->hcs", q[b, m].mT, d_scores), b, n),
      _put(d_v, d_v[b, n] + _dot("hct,hts->hcs", d_output[b, m].mT, weights), b, n),
    )

  zeros = jnp.zeros(q.shape), jnp.zeros(k.mT.shape), jnp.zeros(v.mT.shape)
  d_q, d_k, d_v = _open_tiles(mask, add_tile, zeros)
  return d_q.astype(q.dtype), d_k.mT.astype(k.dtype), d_v.mT.astype(v.dtype), None


attend.defvjp(_forward, _backward)


def _open_tiles(
  mask: Mask, add_tile: Callable[[Array, Array, Array, _Sums], _Sums], carry: _Sums
) -> _Sums:
  is_open = mask.any(axis=(-2, -1))
  tiles = jnp.argwhere(is_open, size=is_open.size).astype(jnp.uint32)

  def one(index: Array, carry: _Sums) -> _Sums:
    b, m, n = tiles[index]
    return add_tile(b, m, n, carry)

  return jax.lax.fori_loop(0, is_open.sum(), one, carry)


def _scores(q: Array, k: Array, mask: Array) -> Float[Array, "H T S"]:
  return _dot("htc,hsc->hts", q, k) + jnp.where(mask, 0, _MASKED)


def _dot(spec: str, a: Array, b: Array) -> Array:
  """Multiplies in the narrower of the two types, and adds up in float32."""
  narrow = min(a.dtype, b.dtype, key=lambda dtype: dtype.itemsize)
  return jnp.einsum(spec, a.astype(narrow), b.astype(narrow), preferred_element_type=jnp.float32)


def _put(tiles: Array, tile: Array, row: Array, index: Array) -> Array:
  return jax.lax.dynamic_update_slice(tiles, tile[None, None], (row, index, *[row * 0] * 3))
