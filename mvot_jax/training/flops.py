"""The arithmetic that a training row needs."""

import functools
import math

from mvot_jax.checkpoints.tensors import tensor_shapes
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sequences.rows import TreeShape


def row_flops(sizes: TransformerConfig, shape: TreeShape, trains_blocks: bool) -> float:
  """Counted by formula, without rematerialization: the compiler counts a scanned layer once."""
  blocks = _block_weights(sizes)
  targets, layers = shape.branches * shape.leaves, sizes.num_hidden_layers
  leaf_pairs = shape.leaves * (shape.trunk + shape.stem) + (shape.words**2 + shape.picture**2) / 2
  context_pairs = shape.trunk**2 / 2 + shape.branches * shape.stem * (shape.trunk + shape.stem / 2)
  needed = (layers - 1) / layers  # Of the last layer, context needs no more than keys and values.
  return (
    (6 if trains_blocks else 4) * blocks * (needed * shape.context + targets)
    + 12 * layers * sizes.hidden_size * (needed * context_pairs + shape.branches * leaf_pairs)
    + 6 * sizes.hidden_size * sizes.vocab_size * targets
  )


@functools.cache  # It is asked for at every step.
def _block_weights(sizes: TransformerConfig) -> int:
  return sum(math.prod(size) for name, size in tensor_shapes(sizes).items() if "_proj" in name)
