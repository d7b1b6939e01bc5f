"""What a run is about to train, and on what, in words."""

from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from mvot_jax.api import Model
from mvot_jax.data.lengths import SHORTENING, Length
from mvot_jax.data.source import Source

SKIPPED = "skipped.txt"
_NAMED_ROWS = 5


def summarize(source: Source, lengths: Sequence[Length], model: Model) -> str:
  """`lengths` are those of the training examples, or of the first fresh ones."""
  steps, network = [length.steps for length in lengths], model.network
  pictures = sum(length.pictures for length in lengths)
  counts = f"{len(lengths):,} examples with {sum(steps):,} steps and {pictures:,} pictures"
  data = source.describe(counts)
  positions = _range([length.positions for length in lengths])
  too_long = _too_long(lengths, network.config.max_position_embeddings)
  report = f"{source.report}\n" if source.report else ""
  trained = _count(model.params)
  weights = _count(nnx.state(network.transformer(), nnx.Param))
  return (
    f"{report}Data: {data}; {len(source.validation):,} more examples for validation.\n"
    f"Lengths: {_range(steps)} steps; {positions} tokens in the longest context, of the "
    f"model's {network.config.max_position_embeddings:,} positions.\n{too_long}"
    f"Weights: {trained:,} trainable of {weights:,} ({trained / weights:.1%})."
  )


def _too_long(lengths: Sequence[Length], positions: int) -> str:
  if not (rows := [length for length in lengths if length.place]):
    return ""
  over = [f"  {x.place} needs {x.positions:,}\n" for x in rows if x.positions > positions]
  found = f"Too long: {len(over):,} of the {len(rows):,} rows measured."
  fate = f"Any step that does not fit is skipped, and its row is listed in {SKIPPED}"
  return f"{found} {fate}{f'; {SHORTENING}' * bool(over)}.\n{''.join(over[:_NAMED_ROWS])}"


def _range(values: Sequence[int]) -> str:
  return f"{min(values):,} to {max(values):,} (median {np.median(values):,.0f})"


def _count(state: nnx.State) -> int:
  return sum(weight.size for weight in jax.tree.leaves(state))
