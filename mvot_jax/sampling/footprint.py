"""Compiling the decoding loop for devices that are not here, with no weights, to see if it fits."""

import dataclasses

import jax
import numpy as np

from mvot_jax.model import hardware, sharding
from mvot_jax.model.hardware import Chips
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sampling.speculative import idle_state, pack_state
from mvot_jax.tokenizers.grammar import Grammar


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingMemory:
  """Sizes are bytes on each chip. `working` is None if the compiler found no room.

  Attributes:
    weights: The transformer's and the VQGAN's.
    training_state: What a trainer keeps on the chip meanwhile, if there is one.
    scratch: What the loop needs while it runs.
    working: That, or what the VQGAN needs to draw a frame, whichever is more.
    program: The text of the compiled loop.
  """

  traces: int
  slots: int
  weights: int
  training_state: int
  cache: int
  scratch: int | None
  working: int | None
  capacity: int
  program: str = dataclasses.field(repr=False)

  @property
  def total(self) -> int | None:
    if self.working is None:
      return None
    return self.weights + self.training_state + self.cache + self.working

  @property
  def fits(self) -> bool:
    return self.total is not None and self.total <= self.capacity


def measure(
  chips: Chips,
  model: ShardedWeights,
  grammar: Grammar,
  config: DecodeConfig,
  vqgan: hardware.Footprint,
  training_state: int = 0,
) -> DecodingMemory:
  """Compiles for as many traces as a sampler would take on, each of the model's full length."""
  weights = hardware.bytes_on_a_device(model.weights) + vqgan.weights
  slots = model.config.max_position_embeddings
  traces = model.cache_spec.traces_that_fit(config, chips.capacity - weights - training_state)
  traces = min(traces, hardware.mesh_profile(model.mesh).max_traces)
  traces += -traces % sharding.batch_shards(model.mesh)
  with jax.set_mesh(model.mesh):
    loop = chips.compile(traced(model, grammar, config, traces, slots))
  return DecodingMemory(
    traces=traces,
    slots=slots,
    weights=weights,
    training_state=training_state,
    cache=hardware.bytes_on_a_device(model.cache_spec.shapes(traces * config.sequences(), slots)),
    scratch=loop.working if loop else None,
    working=max(loop.working, vqgan.working) if loop else None,
    capacity=chips.capacity,
    program=loop.text if loop else "",
  )


def traced(
  model: ShardedWeights, grammar: Grammar, config: DecodeConfig, traces: int, slots: int
) -> jax.stages.Traced:
  """Returns the program that a `Sampler` runs."""
  sequences = traces * config.sequences()
  small = [grammar.candidates, grammar.kinds, np.float32(config.guidance)]
  tables, rows = sharding.place(
    jax.eval_shape(lambda x: x, (small, pack_state(idle_state(traces, slots)))), model.mesh
  )
  loop = decode_loop.jit_loop(decode_loop.make_loop(model, grammar, config, sequences))
  with jax.set_mesh(model.mesh):
    return loop.trace(model.weights, tables, model.cache_spec.shapes(sequences, slots), rows)
