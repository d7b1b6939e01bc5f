"""What the diagnostics run or compile: a model with random weights, or with only their shapes."""

import dataclasses
import functools
import time
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding

import mvot_jax
from mvot_jax.checkpoints import tensors
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.diagnostics.peer_inputs import CODE_CHANNELS, random_tensor
from mvot_jax.model import hardware, lora, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.hardware import bytes_on_a_device
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.clients import Client, Reply, Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sampler import Sampler
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.tokenizers.vocabulary import CodeByCode, Grammar, Vocabulary, make_grammar
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.training.loss import for_codebook
from mvot_jax.training.stepper import Stepper, make_optimizer, mean_metrics

# The scale of LoRA's B matrix. Training starts B at zero, where A would have no gradient to check.
_ADAPTER_SCALE = 0.01
_BFLOAT16_BITS = jnp.finfo(jnp.bfloat16).nexp, jnp.finfo(jnp.bfloat16).nmant
_MATMUL_TRIES = 8
_STEP_TOKENS = 256
_STREAMED_BYTES = 2**30  # Far more than any cache holds.
_NO_ROW = TreeShape(trunk=0, branches=0, stem=0, words=0, frame=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
  """The sizes of a synthetic model and of its training row. The defaults are the 7B's.

  Attributes:
    row: Empty in the benchmark, whose rows come from the trainer's own input pipeline.
    own_vocabulary: A language model's, in which the codes are new tokens.
    matches_peer: Whether the weights are sampled on the host, to equal the PyTorch peer's.
      Otherwise they are sampled on their devices, which is much faster for the 7B.
  """

  sizes: TransformerConfig = dataclasses.field(default_factory=TransformerConfig)
  num_codes: int = VQConfig().num_embeddings
  frame_side: int = VQConfig().side
  row: TreeShape = _NO_ROW
  own_vocabulary: Vocabulary | None = None
  matches_peer: bool = False

  @property
  def vocabulary(self) -> Vocabulary:
    """The token ids. By default they are special tokens, then codes, then text."""
    if self.own_vocabulary:
      return self.own_vocabulary
    return dataclasses.replace(Vocabulary.small(self.num_codes, 0), size=self.sizes.vocab_size)

  @property
  def grammar(self) -> Grammar:
    """The tokens that decoding allows at each position of a frame and of a step's words."""
    return make_grammar(CodeByCode(self.vocabulary), self.frame_side**2, self._longest_text)

  @property
  def _longest_text(self) -> int:
    """The most tokens in one part's text. A row with no leaf for frames holds a whole trace."""
    return self.row.words if self.row.frame else min(self.row.words, _STEP_TOKENS)

  @property
  def longest_path(self) -> int:
    """The most tokens that one target of the row sees, and so the slots that a trace needs."""
    return self.row.trunk + self.row.stem + max(self.row.words, self.row.frame)

  def with_longest_row(self, recipe: TrainConfig, task: str = "maze") -> "Workload":
    """Returns this workload with a row that holds any of the task's problems.

    The bound needs no tokenizer, since no text has more tokens than bytes.
    """
    words = resolve_task(task).with_words(numbered=recipe.inputs.number_steps)
    wording, steps = words.wording, words.max_actions
    if not wording.actions:
      raise ValueError(f"memory needs a task with fixed sentences, which {words.name} is not")
    actions = [max(wording.actions, key=lambda name: len(wording.actions[name]))] * steps
    prompt = len((words.prompt_text(actions) + wording.after_picture).encode())
    step = len(words.step_texts(actions)[-1].encode())
    caption = len(wording.first_caption.encode())
    frame = len(CodeByCode(self.vocabulary).slots(self.frame_side**2))
    template = len(self.vocabulary.opening) + len(self.vocabulary.handover) - 1
    ending = len(words.ending_text(steps, "A").encode()) + 2
    if recipe.reasoning.context == "full":  # The whole trace is then one leaf.
      trace = steps * (step + frame + caption + 2) + ending
      opening = template + prompt + frame + caption
      row = TreeShape(trunk=opening, branches=1, stem=1, words=trace, frame=0)
      return dataclasses.replace(self, row=row)
    row = TreeShape(
      trunk=template + prompt + frame + caption + steps * (step + caption),
      branches=recipe.rows.branches,
      stem=frame + caption + 1,
      words=ending,
      frame=step + frame + caption + 2,
    )
    return dataclasses.replace(self, row=row)

  def random_codes(self, *shape: int) -> np.ndarray:
    """Returns the token ids of random image codes."""
    span = self.vocabulary.codes
    return np.random.default_rng(0).integers(span.start, span.stop, shape, np.int32)

  def random_batch(self, rows: int, shape: TreeShape) -> mvot_jax.Batch:
    """Returns rows of random codes with no padding, so that all of their arithmetic counts."""
    leaves = shape.trunk + shape.stem + np.r_[: shape.words, : shape.frame]
    stem = shape.trunk + np.arange(shape.stem)
    positions = np.r_[: shape.trunk, np.tile(stem, shape.branches), np.tile(leaves, shape.branches)]
    tokens, targets = self.random_codes(2, rows, len(positions))
    per_branch = rows, shape.branches
    per_target = rows, shape.branches * shape.leaves
    return mvot_jax.Batch(
      shape=shape,
      tokens=tokens,
      positions=np.tile(positions.astype(np.int32), (rows, 1)),
      forks=np.full(per_branch, shape.trunk, np.int32),
      stem_lengths=np.full(per_branch, shape.stem, np.int32),
      targets=targets[:, shape.context :],
      leaf_lengths=np.full(per_branch, shape.leaves, np.int32),
      weights=np.ones(per_target, np.float32),
      marker_weights=np.zeros(per_target, np.float32),
      episode_index=np.indices(per_target, np.int32)[0],
    )

  def abstract_batch(self, rows: int, mesh: Mesh, extras: Sequence[str] = ()) -> mvot_jax.Batch:
    """Returns the shapes of a batch on a mesh. `extras` name further arrays that a loss reads."""
    batch = self.random_batch(rows, self.row)
    batch = dataclasses.replace(batch, extras=dict.fromkeys(extras, batch.weights))
    layout = sharding.named_sharding(mesh, (rows,), "batch")
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=layout), batch)

  def random_transformer(
    self, dtype: str, mesh: Mesh, adapter: lora.LoraConfig | None = None, quantize: str = ""
  ) -> Transformer:
    """Returns a transformer with random weights. The adapter's are too, so that checks cover it."""
    transformer = tensors.abstract_transformer(
      self.sizes, dtype, quantization.scheme_named(quantize)
    )
    fill = _sample_weights_on_host if self.matches_peer else _sample_weights_on_devices
    fill(transformer, dtype, mesh, adapter)
    return transformer

  def abstract_network(self, recipe: TrainConfig) -> Network:
    """Returns the network as `load` would give it after training, with shapes for weights."""
    scheme = quantization.scheme_named(recipe.tuning.quantize)
    base = Network.from_transformer(
      tensors.abstract_transformer(self.sizes, recipe.tuning.weights_dtype, scheme)
    )
    if recipe.tuning.full_finetune:
      return base
    return jax.eval_shape(lambda x: x.with_lora(recipe.adapter.lora(self.vocabulary.codes)), base)

  def abstract_stepper(
    self, recipe: TrainConfig, mesh: Mesh, grpo: GRPOConfig | None = None
  ) -> Stepper:
    """Returns the trainer's stepper, with shapes for weights."""
    network = jax.eval_shape(
      lambda x: x.for_training(recipe.loop.remat), self.abstract_network(recipe)
    )
    codebook = jax.ShapeDtypeStruct((self.num_codes, CODE_CHANNELS), np.float32)
    return self.make_stepper(network.on_mesh(mesh, recipe.loop.attention), codebook, recipe, grpo)

  def make_stepper(
    self, network: Network, codebook: Any, recipe: TrainConfig, grpo: GRPOConfig | None = None
  ) -> Stepper:
    """Returns the trainer's stepper for a network on a mesh, with the paper's loss or GRPO's."""
    model = self.model_without_tokenizers(network)
    if grpo:
      loss = mvot_jax.grpo_loss(model, clip=grpo.clip, kl=grpo.kl, temperature=grpo.temperature)
    else:
      loss = for_codebook(codebook, VQConfig().side ** 2, recipe.supervised.paper_loss)
    return Stepper(
      model, loss, make_optimizer(recipe.optimization, max(recipe.loop.steps, 1)), recipe.seed
    )

  def model_without_tokenizers(self, network: Network) -> mvot_jax.Model:
    """Returns a model that takes batches, but no episodes."""
    absent: Any = None
    processor = Processor(text=absent, images=absent, vocabulary=self.vocabulary)
    return mvot_jax.Model(frames="", network=network, processor=processor)

  def decoding_mesh(self, devices: Sequence[jax.Device] | None = None) -> Mesh:
    """Returns the mesh that an evaluation decodes on: the heads are split over the devices."""
    spec = sharding.tensor_parallel(self.sizes.num_key_value_heads, devices)
    return sharding.make_mesh(spec, devices)


def resident_bytes(stepper: Stepper) -> tuple[int, int]:
  """Returns the bytes that stay on a device between steps: the weights, and the training state."""
  params = stepper.param_shapes
  state = [stepper.optimizer_shapes, params]  # The moments, and the summed gradients.
  if len({device.process_index for device in stepper.mesh.devices.flat}) > 1:
    state.append(params)  # The best weights, which a single host keeps in its own memory.
  return bytes_on_a_device((params, stepper.constants)), bytes_on_a_device(state)


def _sample_weights_on_host(
  transformer: Transformer, dtype: str, mesh: Mesh, adapter: lora.LoraConfig | None
) -> None:
  if adapter:
    lora.add_lora(transformer, adapter)
  shapes = tensors.param_shapes(transformer)
  readers = {name: functools.partial(random_tensor, name, shape) for name, shape in shapes.items()}
  tensors.assign(transformer, tensors.LazyTensors(readers), mesh, nnx.Param)


def _sample_weights_on_devices(
  transformer: Transformer, dtype: str, mesh: Mesh, adapter: lora.LoraConfig | None
) -> None:
  """Fills a transformer with values that depend on neither `dtype` nor the mesh."""

  def sample_weight(path: tuple[object, ...], weight: nnx.Variable, dtype: str) -> jax.Array:
    deviation = 1.0 if path[-1] == "embedding" else weight.shape[0] ** -0.5
    seed = np.uint32(zlib.crc32(repr(path).encode()))
    layout = sharding.named_sharding(mesh, weight.shape, *weight.axes)
    return _sample_uniform(seed, deviation, weight.shape, jnp.dtype(dtype), layout)

  quantized = tensors.quantized_layers(transformer)
  for path, weight in tensors.params_in_load_order(transformer):
    if weight.ndim == 1 or path[-1] in ("scale", "bias"):
      norm = np.full(weight.shape, path[-1] == "scale", weight.dtype)
      weight.set_value(sharding.put(norm, mesh, *weight.axes))
    elif path in quantized:
      quantized[path].set_weights(sample_weight(path, weight, dtype))
    else:
      weight.set_value(sample_weight(path, weight, dtype))
  if adapter:
    lora.add_lora(transformer, adapter)
    for path, weight in tensors.params_in_load_order(transformer, nnx.PathContains("lora_B")):
      weight.set_value(_ADAPTER_SCALE * sample_weight(path, weight, "float32"))


@functools.partial(jax.jit, static_argnames=("shape", "dtype", "layout"))
def _sample_uniform(
  seed: jax.Array, deviation: float, shape: tuple[int, ...], dtype: np.dtype, layout: NamedSharding
) -> jax.Array:
  values = jax.random.uniform(jax.random.key(seed), shape, minval=-1) * deviation * 3**0.5
  rounded = jax.lax.reduce_precision(values, *_BFLOAT16_BITS)  # XLA may drop a pair of casts.
  return jax.lax.with_sharding_constraint(rounded.astype(dtype), layout)


class TrainingTrial:
  """The trainer's own step, on a workload with random weights."""

  def __init__(self, workload: Workload, recipe: TrainConfig, mesh: Mesh):
    adapter = recipe.adapter.lora(workload.vocabulary.codes)
    transformer = workload.random_transformer(
      recipe.tuning.dtype, mesh, adapter, recipe.tuning.quantize
    )
    network = Network.from_transformer(transformer, adapter).for_training(
      recipe.loop.remat, donate=True
    )
    codebook = random_tensor("codebook", (workload.num_codes, CODE_CHANNELS))
    self.stepper = workload.make_stepper(
      network.on_mesh(mesh, recipe.loop.attention), codebook, recipe
    )
    self.state = self.stepper.first_state(sharding.place(network.params, mesh))

  def step(self, batch: mvot_jax.Batch) -> float:
    """Takes an optimizer step, always with the same dropout, and returns the loss before it."""
    self.state, metrics = jax.block_until_ready(self.stepper.step(self.state, [(0, batch)]))
    return mean_metrics([metrics])["loss"]


class DecodingTrial:
  """The sampler, on one request. Its context is prefilled once, and then stays in the KV cache."""

  def __init__(
    self, transformer: Transformer, mesh: Mesh, grammar: Grammar, request: Request, decoding: str
  ):
    self.model = decode_loop.place_weights(transformer, mesh)
    self.request = request
    slots = len(request.context) + len(request.grammar_states)
    self._sampler = Sampler(self.model, grammar, DecodeConfig(decoding=decoding), 1, slots)

  def decode(self) -> Reply:
    """Returns the sampler's reply to the request."""

    def client() -> Client[Reply]:
      return (yield self.request)

    ((_, reply),) = self._sampler.run([client()])
    return reply

  def bytes_read(self) -> int:
    """Returns the bytes that plain decoding of the request must read.

    Each token reads every weight but the embeddings, and the keys and values so far.
    """
    model, tokens = self.model, len(self.request.grammar_states)
    embeddings = model.skeleton.with_weights(model.weights).embed_tokens.embedding.nbytes
    weights = sum(weight.nbytes for weight in model.weights) - embeddings
    cached = model.cache_spec.slot_bytes() * (len(self.request.context) + tokens // 2)
    return tokens * (weights + cached)


def time_calls(function: Callable[[], Any], count: int) -> tuple[list[Any], list[float]]:
  """Calls a function that waits for the devices, and returns each call's result and seconds."""
  results, seconds = [], []
  for _ in range(count):
    start = time.perf_counter()
    results.append(function())
    seconds.append(time.perf_counter() - start)
  return results, seconds


def peer_mesh(rows: int) -> Mesh:
  """Returns a mesh of the hardware that the peer uses: all cores, or one accelerator."""
  return sharding.make_mesh(sharding.data_parallel(rows) if jax.default_backend() == "cpu" else "")


def measure_limits(dtype: str) -> dict[str, float]:
  """Returns the peak matmul FLOP/s and memory bandwidth of one accelerator, or of all cores."""
  dtype = hardware.current_profile().operand_dtype(dtype).name

  def best_seconds(left: tuple[int, ...], right: tuple[int, ...], queued: int) -> float:
    def multiply(x: jax.Array, y: jax.Array) -> None:
      jax.block_until_ready([x @ y for _ in range(queued)])

    seconds = []
    for mesh in {sharding.make_mesh(), peer_mesh(64)}:
      x = jnp.ones(left, dtype, device=sharding.named_sharding(mesh, left, "batch"))
      y = jnp.ones(right, dtype, device=sharding.named_sharding(mesh, right))
      seconds += time_calls(functools.partial(multiply, x, y), _MATMUL_TRIES)[1]
    return min(seconds) / queued

  # An accelerator reads `_STREAMED_BYTES` in about the time that dispatching a call takes, so
  # several calls are queued at once.
  side, queued = (1024, 1) if jax.default_backend() == "cpu" else (8192, 32)
  rows = _STREAMED_BYTES // jnp.dtype(dtype).itemsize // 4096
  return {
    "matmul_flops_a_second": 8 * side**3 / best_seconds((4 * side, side), (side, side), 1),
    "memory_bytes_a_second": _STREAMED_BYTES / best_seconds((rows, 4096), (4096,), queued),
  }
