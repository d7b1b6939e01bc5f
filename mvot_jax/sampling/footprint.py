"""Compiling the decoding loop for devices that are not here, with no weights, to see if it fits."""

import dataclasses

import jax
import numpy as np

from mvot_jax.model import memory, sharding
from mvot_jax.model.chips import Chips
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sampling import cache, passes
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sharded import ShardedWeights, place_shapes
from mvot_jax.sampling.speculative import idle_rows, packed
from mvot_jax.tokenizers.grammar import Grammar


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingMemory:
  """Sizes are bytes on each chip. `working` is None if the compiler found no room."""

  traces: int
  slots: int
  weights: int
  cache: int
  working: int | None
  capacity: int

  @property
  def fits(self) -> bool:
    return self.working is not None and self.weights + self.cache + self.working <= self.capacity


def measure(
  chips: Chips, sizes: TransformerConfig, dtype: str, grammar: Grammar, config: DecodeConfig
) -> DecodingMemory:
  """For as many traces as an evaluation decodes at once, each of the model's full length."""
  spec = sharding.tensor_parallel(sizes.num_key_value_heads, chips.devices)
  model = place_shapes(sizes, dtype, sharding.make_mesh(spec, chips.devices))
  weights, slots = memory.bytes_on_a_device(model.weights), sizes.max_position_embeddings
  traces = cache.traces_that_fit(model, config, chips.capacity - weights)
  traces = min(traces, cache.MOST_TRACES)
  use = memory.compiled_use(traced(model, grammar, config, traces, slots).lower())
  return DecodingMemory(
    traces=traces,
    slots=slots,
    weights=weights,
    cache=memory.bytes_on_a_device(cache.cache_shapes(model, traces * config.sequences(), slots)),
    # The new cache takes the old one's place.
    working=use and use.temp_size_in_bytes + use.output_size_in_bytes - use.alias_size_in_bytes,
    capacity=chips.capacity,
  )


def traced(
  model: ShardedWeights, grammar: Grammar, config: DecodeConfig, traces: int, slots: int
) -> jax.stages.Traced:
  """The program that a `Sampler` runs."""
  sequences = traces * config.sequences()
  small = [grammar.candidates, grammar.kinds, np.float32(config.guidance)]
  tables, rows = sharding.place(
    jax.eval_shape(lambda x: x, (small, packed(idle_rows(traces, slots)))), model.mesh
  )
  loop = passes.compiled(passes.loop_for(model, grammar, config, sequences))
  with jax.set_mesh(model.mesh):
    return loop.trace(model.weights, tables, cache.cache_shapes(model, sequences, slots), rows)
