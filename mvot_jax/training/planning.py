"""Compiling a training step for a TPU that is not here, with no weights, to see if it fits."""

import dataclasses
import importlib.util
import math
import re
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import topologies

from mvot_jax.data.rows import Batch
from mvot_jax.data.script import Script
from mvot_jax.model import lora, sharding
from mvot_jax.model.attention import TreeShape
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.transformer import Transformer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.flops import row_flops
from mvot_jax.training.stepper import Stepper, prepare

GIB = 2**30
_CHIP_MEMORY = {"v4": 32 * GIB, "v5e": 16 * GIB, "v5p": 95 * GIB, "v6e": 32 * GIB}
_RESERVED = GIB // 4  # The runtime keeps this much of a v5e chip for itself.
# One chip, as Colab lends, is taken from the smallest slice that the compiler describes.
_FLAT_SLICES = {
  1: "2x2",
  4: "2x2",
  8: "2x4",
  16: "4x4",
  32: "4x8",
  64: "8x8",
  128: "8x16",
  256: "16x16",
}
_SOLID_SLICES = {
  8: "2x2x1",
  16: "2x2x2",
  32: "2x2x4",
  64: "2x4x4",
  128: "4x4x4",
}  # Two cores a chip.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
  """Sizes are bytes on each chip. `working` is None if the compiler found no room."""

  chips: int
  shape: TreeShape
  flops: float
  weights: int
  training_state: int
  working: int | None
  capacity: int

  @property
  def fits(self) -> bool:
    return (
      self.working is not None
      and self.weights + self.training_state + self.working <= self.capacity
    )


def longest_row(script: Script, frame: int, branches: int) -> TreeShape:
  """An upper bound that needs no tokenizer: no text has more tokens than bytes."""
  wording = script.wording
  actions = [max(wording.actions, key=lambda name: len(wording.actions[name]))] * script.max_actions
  words, caption = len(script.steps(actions)[-1].encode()), len(wording.first_caption.encode())
  opening = len((script.prompt(actions) + wording.after_picture).encode())
  return TreeShape(
    trunk=1 + opening + frame + caption + script.max_actions * (words + caption),
    branches=branches,
    stem=frame + caption + 1,
    words=len(script.ending(script.max_actions, "A").encode()) + 2,
    picture=words + frame + caption + 2,
  )


def plan(
  topology: str, sizes: TransformerConfig, vq: VQConfig, script: Script, config: TrainConfig
) -> Plan:
  generation, devices = _devices(topology)
  mesh = sharding.make_mesh(config.mesh or "fsdp=all", devices)
  adapter = None if config.full_finetune else config.lora()

  def build() -> Transformer:
    transformer = Transformer(sizes, rngs=nnx.Rngs(0), dtype=config.weights_dtype())
    if adapter:
      lora.add_lora(transformer, adapter)
    prepare(transformer, adapter, config)
    return transformer

  config = dataclasses.replace(config, steps=max(config.steps, 1))
  vocabulary = dataclasses.replace(Vocabulary.small(vq.num_embeddings, 0), size=sizes.vocab_size)
  distances = jax.ShapeDtypeStruct((vq.num_embeddings,) * 2, np.float32)
  stepper = Stepper(nnx.eval_shape(build), adapter, vocabulary, distances, config, mesh)
  shape = longest_row(script, vq.side**2 + 2, config.branches)
  params, optimizer = stepper.params, stepper.optimizer_shapes
  seeds, count = sharding.place(
    (jax.ShapeDtypeStruct((2,), np.uint32), jax.ShapeDtypeStruct((), np.int32)), mesh
  )
  with jax.set_mesh(mesh):
    batch = _batch_shapes(shape, config.batch_size, mesh)
    gradients = stepper.gradients.lower(params, stepper.constants, batch, seeds)
  update = stepper.update.lower(params, optimizer, params, count)
  working: int | None
  try:
    uses: list[Any] = [program.compile().memory_analysis() for program in (gradients, update)]
    working = max(use.temp_size_in_bytes + use.output_size_in_bytes for use in uses)
  except jax.errors.JaxRuntimeError as error:
    if "RESOURCE_EXHAUSTED" not in str(error):
      raise
    working = None
  return Plan(
    chips=mesh.size,
    shape=shape,
    flops=config.batch_size * config.accumulate * row_flops(sizes, shape, adapter is None),
    weights=_bytes_on_a_chip((params, stepper.constants)),
    # The optimizer's moments, the first and the best weights, and the summed gradients.
    training_state=_bytes_on_a_chip((optimizer, params, params, params)),
    working=working,
    capacity=_CHIP_MEMORY[generation] - _RESERVED,
  )


def _devices(topology: str) -> tuple[str, list[Any]]:
  match = re.fullmatch(rf"({'|'.join(_CHIP_MEMORY)})-(\d+)", topology.replace("litepod", "e"))
  slices = _FLAT_SLICES if match and match[1].endswith("e") else _SOLID_SLICES
  if not match or int(match[2]) not in slices:
    raise ValueError(
      f"unknown topology {topology!r}; name one such as v5e-8, v6e-16, v4-32 or v5p-8"
    )
  if not importlib.util.find_spec("libtpu"):
    raise ValueError("planning needs the TPU compiler: pip install 'jax[tpu]'")
  shape = slices[count := int(match[2])]
  devices = topologies.get_topology_desc(f"{match[1]}:{shape}", "tpu").devices
  return match[1], devices[:count]


def _batch_shapes(shape: TreeShape, rows: int, mesh: jax.sharding.Mesh) -> Batch:
  def array(length: int, dtype: type = np.int32) -> Any:
    return jax.ShapeDtypeStruct(
      (rows, length), dtype, sharding=sharding.named(mesh, (rows,), "batch")
    )

  targets = shape.branches * shape.leaves
  return Batch(
    shape=shape,
    tokens=array(shape.context + targets),
    positions=array(shape.context + targets),
    forks=array(shape.branches),
    stem_lengths=array(shape.branches),
    targets=array(targets),
    weights=array(targets, np.float32),
  )


def _bytes_on_a_chip(tree: Any) -> int:
  leaves = jax.tree.leaves(tree)
  return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in leaves)
