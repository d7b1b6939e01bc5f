"""The arithmetic that a training row needs."""

import math

from mvot_jax.model.attention import TreeShape
from mvot_jax.model.config import TransformerConfig
from mvot_jax.weights.tensors import tensor_shapes


def row_flops(sizes: TransformerConfig, shape: TreeShape, trains_blocks: bool) -> float:
  """Counted by formula, without rematerialization: the compiler counts a scanned layer once."""
  blocks = sum(math.prod(size) for name, size in tensor_shapes(sizes).items() if "_proj" in name)
  targets = shape.branches * shape.leaves
  leaf_pairs = shape.leaves * (shape.trunk + shape.stem) + (shape.words**2 + shape.picture**2) / 2
  pairs = shape.trunk**2 / 2 + shape.branches * (
    shape.stem * (shape.trunk + shape.stem / 2) + leaf_pairs
  )
  return (
    (6 if trains_blocks else 4) * blocks * (shape.context + targets)
    + 12 * sizes.num_hidden_layers * sizes.hidden_size * pairs
    + 6 * sizes.hidden_size * sizes.vocab_size * targets
  )
