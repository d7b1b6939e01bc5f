"""Compiling a training step for devices that are not here, with no weights, to see if it fits."""

import dataclasses
import functools
from typing import Any

import jax
import numpy as np

from mvot_jax.api import Model
from mvot_jax.model import hardware, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.hardware import Chips, Program
from mvot_jax.model.network import Network
from mvot_jax.sampling.footprint import DecodingMemory
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers import vqgan, vqgan_network
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.flops import row_flops
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.training.grpo_loss import grpo_loss
from mvot_jax.training.loss import for_codebook
from mvot_jax.training.optimizer import make_optimizer
from mvot_jax.training.stepper import Stepper
from mvot_jax.weights import tensors

_CODE_CHANNELS = 256  # As in Chameleon's VQGAN.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingMemory:
  """Sizes are bytes on each chip. `working` is None if the compiler found no room.

  Attributes:
    micro_batch: Rows on a chip at once, as training would choose.
    weights: The transformer's and the VQGAN's, and the loss's matrix of distances.
    training_state: The optimizer's moments, the summed gradients and any copies of weights.
    scratch: What the gradient of a micro-batch needs while it is computed.
    working: That, or what the optimizer's update or the VQGAN needs, whichever is most.
    program: The text of the compiled gradient.
  """

  chips: int
  shape: TreeShape
  micro_batch: int
  flops: float
  weights: int
  training_state: int
  scratch: int | None
  working: int | None
  capacity: int
  program: str = dataclasses.field(repr=False)
  decoding: DecodingMemory | None = None

  @property
  def total(self) -> int | None:
    return None if self.working is None else self.weights + self.training_state + self.working

  @property
  def fits(self) -> bool:
    return self.total is not None and self.total <= self.capacity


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
  chips: Chips,
  stepper: Stepper,
  shape: TreeShape,
  config: TrainConfig,
  vq: hardware.Footprint,
  copies: int = 0,
  extras: tuple[str, ...] = (),
) -> TrainingMemory:
  """`copies` are further bytes that stay on a chip, and `extras` name what the loss reads."""
  mesh, shards = stepper.mesh, sharding.batch_shards(stepper.mesh)
  weights, state = held_bytes(stepper)
  weights, state = weights + vq.weights, state + copies
  shards = 1 if config.batch_size % shards else shards
  own = config.batch_size // shards

  @functools.cache
  def gradient_of(rows: int) -> Program | None:
    with jax.set_mesh(mesh):
      return chips.compile(
        stepper.traced_gradients(batch_shapes(shape, rows * shards, mesh, extras))
      )

  most, params = config.micro_batch or 1, stepper.param_shapes
  if not config.micro_batch and own > 1 and (one_row := gradient_of(1)):
    free = chips.capacity - weights - copies - hardware.bytes_on_a_device(stepper.optimizer_shapes)
    most = hardware.rows_that_fit(one_row.scratch, one_row.outputs, free)
  rows = max(n for n in range(1, min(most, own) + 1) if own % n == 0)
  gradient = gradient_of(rows)
  update = chips.compile(stepper.update.trace(params, stepper.optimizer_shapes, params))
  row = row_flops(stepper.model(params).network.config, shape, config.full_finetune)
  return TrainingMemory(
    chips=mesh.size,
    shape=shape,
    micro_batch=rows,
    flops=config.batch_size * config.accumulate * row,
    weights=weights,
    training_state=state,
    scratch=gradient.working if gradient else None,
    working=max(gradient.working, update.working, vq.working) if gradient and update else None,
    capacity=chips.capacity,
    program=gradient.text if gradient else "",
  )


def measure_vqgan(chips: Chips, config: VQConfig, pictures: int) -> hardware.Footprint:
  """Compiles its encoder and its decoder for one chip, in float32, and for so many pictures."""
  mesh = sharding.make_mesh("", chips.devices[:1])
  shapes = vqgan_network.tensor_shapes(config)
  weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
  pixels = jax.ShapeDtypeStruct((pictures, config.resolution, config.resolution, 3), np.float32)
  codes = jax.ShapeDtypeStruct((pictures, config.side, config.side), np.int32)
  weights, pixels, codes = sharding.place((weights, pixels, codes), mesh)
  programs = [
    chips.compile(vqgan.encode_pixels.trace(config, weights, pixels)),
    chips.compile(vqgan.decode_codes.trace(config, weights, codes)),
  ]
  working = max(program.working if program else chips.capacity for program in programs)
  return hardware.Footprint(hardware.bytes_on_a_device(weights), working)


def stepper_for(
  sizes: TransformerConfig,
  num_codes: int,
  config: TrainConfig,
  mesh: jax.sharding.Mesh,
  grpo: GRPOConfig | None = None,
) -> Stepper:
  """Returns a trainer's stepper, with shapes in place of weights."""
  network = network_shapes(sizes, num_codes, config)
  network = jax.eval_shape(lambda x: x.for_training(config.remat), network)
  if grpo is None:
    codebook = jax.ShapeDtypeStruct((num_codes, _CODE_CHANNELS), np.float32)
    return stepper_of(network, codebook, config, mesh)
  model = without_tokenizers(network.on_mesh(mesh, config.attention), num_codes)
  loss = grpo_loss(model, clip=grpo.clip, kl=grpo.kl, temperature=grpo.temperature)
  return Stepper(model, loss, make_optimizer(config, max(config.steps, 1)), config.seed)


def network_shapes(sizes: TransformerConfig, num_codes: int, config: TrainConfig) -> Network:
  """Returns the network as `load` would give it after training, with shapes for weights."""
  scheme = quantization.scheme_named(config.quantize)
  base = Network.from_transformer(tensors.without_values(sizes, config.weights_dtype(), scheme))
  if config.full_finetune:
    return base
  adapter = config.lora(vocabulary_for(sizes, num_codes).codes)
  return jax.eval_shape(lambda x: x.with_lora(adapter), base)


def stepper_of(
  network: Network, codebook: Any, config: TrainConfig, mesh: jax.sharding.Mesh
) -> Stepper:
  """The trainer's own, for weights that come with no tokenizers."""
  model = without_tokenizers(network.on_mesh(mesh, config.attention), len(codebook))
  loss = for_codebook(codebook, VQConfig().side ** 2, config)
  return Stepper(model, loss, make_optimizer(config, max(config.steps, 1)), config.seed)


def vocabulary_for(sizes: TransformerConfig, num_codes: int) -> Vocabulary:
  return dataclasses.replace(Vocabulary.small(num_codes, 0), size=sizes.vocab_size)


def without_tokenizers(network: Network, num_codes: int) -> Model:
  """It takes batches, but no episodes."""
  vocabulary = vocabulary_for(network.config, num_codes)
  missing: Any = None
  processor = Processor(template=missing, text=missing, images=missing, vocabulary=vocabulary)
  return Model(task="", frames="", network=network, processor=processor)


def held_bytes(stepper: Stepper) -> tuple[int, int]:
  """Returns what is on a chip between steps: the weights, and the training state."""
  params = stepper.param_shapes
  state = [stepper.optimizer_shapes, params]  # The moments, and the summed gradients.
  if len({device.process_index for device in stepper.mesh.devices.flat}) > 1:
    state.append(params)  # The best weights, which a single host keeps in its own memory.
  return hardware.bytes_on_a_device((params, stepper.constants)), hardware.bytes_on_a_device(state)


def batch_shapes(
  shape: TreeShape, rows: int, mesh: jax.sharding.Mesh, extras: tuple[str, ...] = ()
) -> Batch:
  def array(length: int, dtype: type = np.int32) -> Any:
    return jax.ShapeDtypeStruct(
      (rows, length), dtype, sharding=sharding.named_sharding(mesh, (rows,), "batch")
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
    extras={name: array(targets, np.float32) for name in extras},
  )
