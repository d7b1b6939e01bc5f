"""What a run is about to train, and on what, in words."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from mvot_jax.api import Model
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.lengths import Length


def summarize(corpus: Corpus, lengths: Sequence[Length], model: Model) -> str:
  """`lengths` are those of the training examples, or of the first fresh ones."""
  steps, network = [length.steps for length in lengths], model.network
  pictures = sum(length.pictures for length in lengths)
  counts = f"{len(lengths):,} examples with {sum(steps):,} steps and {pictures:,} pictures"
  data = f"fresh problems, measured on {counts}" if callable(corpus.train) else counts
  positions = _range([length.positions for length in lengths])
  trained = _count(model.params)
  weights = _count(nnx.state(network.transformer(), nnx.Param))
  return (
    f"Data: {data}; {len(corpus.validation):,} more examples for validation.\n"
    f"Lengths: {_range(steps)} steps; {positions} tokens in the longest context, of the "
    f"model's {network.config.max_position_embeddings:,} positions.\n"
    f"Weights: {trained:,} trainable of {weights:,} ({trained / weights:.1%})."
  )


def _range(values: Sequence[int]) -> str:
  return f"{min(values):,} to {max(values):,} (median {np.median(values):,.0f})"


def _count(state: nnx.State) -> int:
  return sum(weight.size for weight in jax.tree.leaves(state))
