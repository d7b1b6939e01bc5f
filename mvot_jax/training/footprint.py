"""Compiling a training step for a TPU that is not here, with no weights, to see if it fits."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from flax import nnx

from mvot_jax.api import Model
from mvot_jax.model import memory, sharding
from mvot_jax.model.chips import Chips
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.footprint import DecodingMemory
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.flops import row_flops
from mvot_jax.training.loss import for_codebook
from mvot_jax.training.optimizer import make_optimizer
from mvot_jax.training.stepper import Stepper

_CODE_CHANNELS = 256  # As in Chameleon's VQGAN.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingMemory:
  """Sizes are bytes on each chip. `working` is None if the compiler found no room."""

  chips: int
  shape: TreeShape
  micro_batch: int  # Rows on a chip at once, as training would choose.
  flops: float
  weights: int
  training_state: int
  working: int | None
  capacity: int
  decoding: DecodingMemory | None = None

  @property
  def fits(self) -> bool:
    return (
      self.working is not None
      and self.weights + self.training_state + self.working <= self.capacity
    )


def longest_row(template: Template, frame: int, branches: int) -> TreeShape:
  """An upper bound that needs no tokenizer: no text has more tokens than bytes."""
  wording = template.wording
  actions = [
    max(wording.actions, key=lambda name: len(wording.actions[name]))
  ] * template.max_actions
  words, caption = len(template.steps(actions)[-1].encode()), len(wording.first_caption.encode())
  opening = len((template.prompt(actions) + wording.after_picture).encode())
  return TreeShape(
    trunk=1 + opening + frame + caption + template.max_actions * (words + caption),
    branches=branches,
    stem=frame + caption + 1,
    words=len(template.ending(template.max_actions, "A").encode()) + 2,
    picture=words + frame + caption + 2,
  )


def measure(
  chips: Chips, sizes: TransformerConfig, vq: VQConfig, template: Template, config: TrainConfig
) -> TrainingMemory:
  mesh = sharding.make_mesh(config.mesh or "fsdp=all", chips.devices)
  stepper = stepper_for(sizes, vq.num_embeddings, config, mesh)
  shape = longest_row(template, vq.side**2 + 2, config.branches)
  weights, training_state = held_bytes(stepper)
  params, optimizer, shards = stepper.params, stepper.optimizer_shapes, sharding.batch_shards(mesh)
  shards = 1 if config.batch_size % shards else shards
  own = config.batch_size // shards
  seeds = sharding.place(jax.ShapeDtypeStruct((2,), np.uint32), mesh)

  @functools.cache
  def gradient_use(rows: int) -> Any:
    with jax.set_mesh(mesh):
      batch = batch_shapes(shape, rows * shards, mesh)
      return memory.compiled_use(stepper.gradients.lower(params, stepper.constants, batch, seeds))

  most = config.micro_batch or 1
  if not config.micro_batch and (one_row := gradient_use(1)):
    free = chips.capacity - weights - memory.bytes_on_a_device(optimizer)
    most = memory.rows_that_fit(one_row, free)
  rows = max(n for n in range(1, min(most, own) + 1) if own % n == 0)
  update = memory.compiled_use(stepper.update.lower(params, optimizer, params))
  uses = [gradient_use(rows), update]
  working = [use.temp_size_in_bytes + use.output_size_in_bytes for use in uses if use]
  return TrainingMemory(
    chips=mesh.size,
    shape=shape,
    micro_batch=rows,
    flops=config.batch_size * config.accumulate * row_flops(sizes, shape, config.full_finetune),
    weights=weights,
    training_state=training_state,
    working=max(working) if all(uses) else None,
    capacity=chips.capacity,
  )


def stepper_for(
  sizes: TransformerConfig, num_codes: int, config: TrainConfig, mesh: jax.sharding.Mesh
) -> Stepper:
  """With shapes in place of weights."""
  codebook = jax.ShapeDtypeStruct((num_codes, _CODE_CHANNELS), np.float32)
  return stepper_of(network_shapes(sizes, config), codebook, config, mesh)


def network_shapes(sizes: TransformerConfig, config: TrainConfig) -> Network:
  def build() -> Network:
    network = Network.of(Transformer(sizes, rngs=nnx.Rngs(0), dtype=config.weights_dtype()))
    network = network if config.full_finetune else network.with_lora(config.lora())
    return network.for_training(config.remat)

  return jax.eval_shape(build)


def stepper_of(
  network: Network, codebook: Any, config: TrainConfig, mesh: jax.sharding.Mesh
) -> Stepper:
  """The trainer's own, for weights that come with no tokenizers."""
  model = without_tokenizers(network.on(mesh, config.attention), len(codebook))
  loss = for_codebook(codebook, VQConfig().side ** 2, config)
  return Stepper(model, loss, make_optimizer(config, max(config.steps, 1)), config.seed)


def without_tokenizers(network: Network, num_codes: int) -> Model:
  """It takes batches, but no episodes."""
  vocabulary = dataclasses.replace(Vocabulary.small(num_codes, 0), size=network.config.vocab_size)
  missing: Any = None
  processor = Processor(template=missing, text=missing, images=missing, vocabulary=vocabulary)
  return Model(task="", frames="", network=network, processor=processor)


def held_bytes(stepper: Stepper) -> tuple[int, int]:
  """On a chip between steps: the weights, and the training state."""
  params = stepper.params
  # The optimizer's moments, the first and the best weights, and the summed gradients.
  state = stepper.optimizer_shapes, params, params, params
  return memory.bytes_on_a_device((params, stepper.constants)), memory.bytes_on_a_device(state)


def batch_shapes(shape: TreeShape, rows: int, mesh: jax.sharding.Mesh) -> Batch:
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
    leaf_lengths=array(shape.branches),
    weights=array(targets, np.float32),
    marker_weights=array(targets, np.float32),
    episode_index=array(targets),
  )
