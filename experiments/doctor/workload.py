"""What a trial runs: a model of random weights, and rows of random tokens."""

import dataclasses
import functools
import zlib

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

from mvot_jax.model import lora, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import Transformer
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training import footprint
from mvot_jax.weights import tensors

_ADAPTER_SCALE = 0.01  # Of B. At zero, where training starts it, A would have no gradient to check.
_BFLOAT16_BITS = jnp.finfo(jnp.bfloat16).nexp, jnp.finfo(jnp.bfloat16).nmant


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
  sizes: TransformerConfig
  num_codes: int
  row: TreeShape
  written: int  # Codes that decoding writes, after the trunk and a stem.

  @property
  def vocabulary(self) -> Vocabulary:
    return footprint.vocabulary_for(self.sizes, self.num_codes)

  def codes(self, *shape: int) -> np.ndarray:
    span = self.vocabulary.codes
    return np.random.default_rng(0).integers(span.start, span.stop, shape, np.int32)

  def batch(self, rows: int, branches: int) -> Batch:
    """With no padding, so that all of its arithmetic counts."""
    shape = dataclasses.replace(self.row, branches=branches)
    leaves = shape.trunk + shape.stem + np.r_[: shape.words, : shape.picture]
    stem = shape.trunk + np.arange(shape.stem)
    positions = np.r_[: shape.trunk, np.tile(stem, branches), np.tile(leaves, branches)]
    tokens, targets = self.codes(2, rows, len(positions))
    places = rows, branches * shape.leaves
    return Batch(
      shape=shape,
      tokens=tokens,
      positions=np.tile(positions.astype(np.int32), (rows, 1)),
      forks=np.full((rows, branches), shape.trunk, np.int32),
      stem_lengths=np.full((rows, branches), shape.stem, np.int32),
      targets=targets[:, shape.context :],
      leaf_lengths=np.full((rows, branches), shape.leaves, np.int32),
      weights=np.ones(places, np.float32),
      marker_weights=np.zeros(places, np.float32),
      episode_index=np.indices(places, np.int32)[0],
    )

  def transformer(
    self,
    dtype: str,
    mesh: Mesh,
    adapter: LoraConfig | None = None,
    scheme: quantization.Scheme | None = None,
  ) -> Transformer:
    """Each weight is drawn on its devices. Its values depend on neither `dtype` nor the mesh."""
    built = tensors.without_values(self.sizes, dtype, scheme)
    quantized = tensors.quantized_layers(built)
    for path, weight in tensors.by_kind(built):
      if weight.ndim == 1 or path[-1] in ("scale", "bias"):
        norm = np.full(weight.shape, path[-1] == "scale", weight.dtype)
        weight.set_value(sharding.put(norm, mesh, *weight.axes))
      elif path in quantized:
        quantized[path].set_weights(_random(path, weight, dtype, mesh))
      else:
        weight.set_value(_random(path, weight, dtype, mesh))
    if adapter:
      lora.add_lora(built, adapter)
      for path, weight in tensors.by_kind(built, nnx.PathContains("lora_B")):
        weight.set_value(_ADAPTER_SCALE * _random(path, weight, "float32", mesh))
    return built


SMALL = Workload(
  sizes=TransformerConfig(
    vocab_size=256,
    hidden_size=256,
    intermediate_size=256,
    num_hidden_layers=2,
    num_attention_heads=2,  # Of the 7B's size.
    num_key_value_heads=2,
  ),
  num_codes=128,
  row=TreeShape(trunk=50, branches=2, stem=27, words=6, picture=33),
  written=24,
)


def _random(path: tuple[object, ...], like: nnx.Variable, dtype: str, mesh: Mesh) -> jax.Array:
  deviation = 1.0 if path[-1] == "embedding" else like.shape[0] ** -0.5
  seed = np.uint32(zlib.crc32(repr(path).encode()))
  layout = sharding.named_sharding(mesh, like.shape, *like.axes)
  return _drawn(seed, deviation, like.shape, jnp.dtype(dtype), layout)


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "layout"))
def _drawn(
  seed: jax.Array, deviation: float, shape: tuple[int, ...], dtype: np.dtype, layout: NamedSharding
) -> jax.Array:
  values = jax.random.uniform(jax.random.key(seed), shape, minval=-1) * deviation * 3**0.5
  rounded = jax.lax.reduce_precision(values, *_BFLOAT16_BITS)  # XLA may drop a pair of casts.
  return jax.lax.with_sharding_constraint(rounded.astype(dtype), layout)
