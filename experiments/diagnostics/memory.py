"""`mvot memory`: compiles training and decoding for chips that are not here, to see if they fit."""

import contextlib
import dataclasses
import functools
from typing import Any

import jax
import numpy as np
from etils import epath

from mvot_jax.backbones.base import ModelFiles
from mvot_jax.backbones.chameleon import Chameleon
from mvot_jax.checkpoints import store
from mvot_jax.data.code_cache import IMAGES_PER_DEVICE
from mvot_jax.environments.game import GameTask
from mvot_jax.environments.registry import resolve_task
from mvot_jax.episode import sides
from mvot_jax.experiments import recipes
from mvot_jax.experiments.diagnostics.workloads import Workload, resident_bytes
from mvot_jax.experiments.jobs import REQUIRED, Job, to_path
from mvot_jax.experiments.training_flags import GRPOOverrides, TrainOverrides, check_objective
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.model import hardware, sharding
from mvot_jax.model.hardware import GIB, Footprint, bytes_on_a_device, rows_that_fit
from mvot_jax.options import option
from mvot_jax.sampling import decode_loop, speculative
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sampler import cache_length
from mvot_jax.sequences.batch import bucket_shape
from mvot_jax.sequences.rows import TreeShape
from mvot_jax.tokenizers import vqgan, vqgan_network
from mvot_jax.tokenizers.vocabulary import ChatVocabulary, Grammar
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training.config import TileConfig, TrainConfig
from mvot_jax.training.grpo import GRPOConfig, rows_in_a_batch
from mvot_jax.training.log import row_flops

FORMAT_VERSION = 1
_DEFAULT_PRESET = "anole-7b"
_FILE, _TRAINING, _DECODING = _OUTPUTS = "memory.json", "training.hlo", "decoding.hlo"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryJob(Job, GRPOOverrides, TrainOverrides):
  """The flags of `mvot memory`."""

  MAIN_FLAGS = (
    *("topology", "preset", "out", "decode", "objective", "quantize"),
    *("task", "model", "batch_size", "branches", "mesh"),
  )

  topology: str = option(
    REQUIRED, "h100, a100-40, l4 or t4; several, as h100x8; or a TPU slice, as v5e-8 or v4-32."
  )
  preset: str = option(
    "", "anole-7b (the default), anole-7b-released, anole-7b-24gb or anole-7b-16gb."
  )
  out: Location = option("", "A folder for memory.json and the text of the compiled programs.")
  objective: str = option("supervised", "supervised, or grpo, which also compiles its sampling.")
  task: str = option("maze", "The task whose longest problem must fit.")
  model: Location = option(
    "", "Chameleon or a language model, to take the sizes from. By default the 7B's."
  )
  decode: bool = option(False, "Also compile decoding, which takes the longest.")
  cache_gib: float = option(0.0, "KV cache on each chip; 0 for half of what is free.", at_least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ChipMemory:
  """The bytes that a program takes on each chip.

  Attributes:
    weights: The transformer's and the VQGAN's, and in training the loss's matrix of distances.
    training_state: The optimizer's moments, the summed gradients and any copies of weights.
    cache: The KV cache.
    scratch: What the decoding loop, or the gradient of a micro-batch, needs while it runs.
    working: The peak temporary memory, which is the largest of `scratch`, the VQGAN's and the
      optimizer update's. It is None if the compiler found no room. The key `working` in memory.json
      also includes `training_state`.
    program: The text of the compiled loop or gradient.
  """

  weights: int
  training_state: int
  cache: int = 0
  scratch: int | None
  working: int | None
  capacity: int
  program: str = dataclasses.field(repr=False)

  @property
  def total(self) -> int | None:
    """The bytes at the peak, or None if the compiler found no room."""
    if self.working is None:
      return None
    return self.weights + self.training_state + self.cache + self.working

  @property
  def fits(self) -> bool:
    """True if the total is within the chip's capacity."""
    return self.total is not None and self.total <= self.capacity


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodingMemory(ChipMemory):
  """The memory of the decoding loop, for `traces` at once of up to `slots` tokens each."""

  traces: int
  slots: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingMemory(ChipMemory):
  """The memory of a training step, with `micro_batch` rows of `shape` on a chip at once."""

  chips: int
  shape: TreeShape
  micro_batch: int
  flops: float
  decoding: DecodingMemory | None = None


def memory(job: MemoryJob) -> TrainingMemory:
  """Compiles a training step, prints each chip's memory and whether it `fits`, and returns those.

  With `decode` or GRPO it also compiles decoding, whose result is under `decoding`. With `out` it
  writes memory.json and the compiled programs. It needs the extra `compile` for a GPU, and libtpu
  for a TPU.
  """
  estimator = _MemoryEstimator(job)
  out = to_path(job.out) if job.out else None
  with lock_folder(out) if out else contextlib.nullcontext():
    if out:
      outputs.claim(out, "memory", {}, _OUTPUTS)
    print(f"{estimator.name} on {job.topology}: compiled, not run", flush=True)
    result = estimator.compile_training()
    _print_training(result, estimator.recipe)
    if job.decode or estimator.grpo:
      print("\nCompiling the decoding loop takes several minutes for the 7B.", flush=True)
      decoding = estimator.compile_decoding()
      print(f"Decoding: {_plural(decoding.traces, 'trace')} at once,", end=" ")
      print(f"of up to {decoding.slots} tokens")
      remedy = "lower --cache_gib" if decoding.traces > 1 else "give --quantize"
      _print_memory(decoding, [remedy])
      result = dataclasses.replace(result, decoding=decoding)
    if out:
      _write_outputs(out, job, estimator.name, result)
      print(f"The figures are in {out / _FILE}")
  return result


class _MemoryEstimator:
  """A job's model, row and chips, with shapes in place of all weights."""

  def __init__(self, job: MemoryJob):
    check_objective(job.objective, job.has)
    workload, self._vq = _read_workload(job)
    is_language_model = bool(workload.sizes.new_tokens)
    if is_language_model:
      self.name = str(job.model)
      preset = recipes.for_language_model(job.preset)
      preset = preset.with_flags(context=job.context or ("latest" if self._vq else "full"))
    else:
      self.name = job.preset or _DEFAULT_PRESET
      preset = recipes.for_chameleon(self.name)
    self.grpo = job.apply_to(GRPOConfig()) if job.objective == "grpo" else None
    if self.grpo and job.cache_gib:
      raise ValueError("--cache_gib has no effect with --objective=grpo")
    self._cache_gib = job.cache_gib
    self.recipe = recipe = job.apply_to(recipes.for_grpo(preset) if self.grpo else preset)
    store.check_dtype(recipe.tuning.dtype)
    if (recipe.reasoning.method, recipe.reasoning.context) != (
      preset.reasoning.method,
      preset.reasoning.context,
    ) or recipe.supervised.loss:
      raise ValueError("memory sizes up only the preset's method, context and loss")
    if recipe.reasoning.has_canvas:
      raise ValueError("memory sizes up only drawing code by code; leave out --draw")
    if recipe.loop.attention == "cudnn":
      raise ValueError("cuDNN's attention cannot be compiled with no GPU; leave out --attention")
    self._workload = workload.with_longest_row(recipe, job.task)
    # A language model has far more positions than a task needs.
    self._needed_slots = self._workload.longest_path if is_language_model else 0
    self._chips = hardware.named_chips(job.topology)
    mesh = sharding.make_mesh(recipe.loop.mesh or "fsdp=all", self._chips.devices)
    self._stepper = self._workload.abstract_stepper(recipe, mesh, self.grpo)

  def compile_training(self) -> TrainingMemory:
    """Compiles a step with as many rows on a chip as training would choose."""
    stepper, workload, recipe = self._stepper, self._workload, self.recipe
    mesh, params = stepper.mesh, stepper.param_shapes
    extras: tuple[str, ...] = ()
    if self.grpo:
      extras = ("advantage", "count")
      workload = dataclasses.replace(workload, row=bucket_shape(workload.row))
      batch_size = rows_in_a_batch(len(self._chips.devices))
      recipe = recipe.with_flags(batch_size=batch_size, accumulate=1)
    vq = self._vqgan_for_one_image if self.grpo else self._compile_vqgan(IMAGES_PER_DEVICE)
    copies = self._grpo_copy_bytes()
    weights, state = resident_bytes(stepper)
    weights += vq.weights
    shards = sharding.batch_shards(mesh)
    if recipe.rows.batch_size % shards:
      shards = 1  # Every chip then computes the whole batch.
    chip_rows = recipe.rows.batch_size // shards

    @functools.cache
    def compile_gradient(rows: int) -> hardware.Program | None:
      with jax.set_mesh(mesh):
        batch = workload.abstract_batch(rows * shards, mesh, extras)
        return self._chips.compile(stepper.traced_gradients(batch))

    most = recipe.loop.micro_batch or 1
    one_row = compile_gradient(1) if not recipe.loop.micro_batch and chip_rows > 1 else None
    if one_row:
      free = self._chips.capacity - weights - copies - bytes_on_a_device(stepper.optimizer_shapes)
      most = rows_that_fit(one_row.scratch, one_row.outputs, free)
    rows = max(n for n in range(1, min(most, chip_rows) + 1) if chip_rows % n == 0)
    gradient = compile_gradient(rows)
    update = self._chips.compile(stepper.update.trace(params, stepper.optimizer_shapes, params))
    flops = row_flops(workload.sizes, workload.row, recipe.tuning.full_finetune)
    return TrainingMemory(
      chips=mesh.size,
      shape=workload.row,
      micro_batch=rows,
      flops=recipe.rows.batch_size * recipe.supervised.accumulate * flops,
      weights=weights,
      training_state=state + copies,
      scratch=gradient.working if gradient else None,
      working=max(gradient.working, update.working, vq.working) if gradient and update else None,
      capacity=self._chips.capacity,
      program=gradient.text if gradient else "",
    )

  def compile_decoding(self) -> DecodingMemory:
    """Compiles the loop for as many traces of the greatest length as a sampler would run."""
    model, vq = self._sampling_weights, self._vqgan_for_one_image
    config = DecodeConfig(cache_gib=self._cache_gib)
    state = 0
    if self.grpo:
      config = dataclasses.replace(config, temperature=self.grpo.temperature)
      state = sum(resident_bytes(self._stepper)) + self._grpo_copy_bytes()
      state -= bytes_on_a_device(model.weights)
    weights = bytes_on_a_device(model.weights) + vq.weights
    slots = cache_length(self._needed_slots) or model.config.max_position_embeddings
    free = self._chips.capacity - weights - state
    traces = model.cache_spec.traces_that_fit(config, free, slots)
    traces = min(traces, hardware.mesh_profile(model.mesh).max_traces)
    traces += -traces % sharding.batch_shards(model.mesh)
    with jax.set_mesh(model.mesh):
      traced = trace_decoding_loop(model, self._workload.grammar, config, traces, slots)
      loop = self._chips.compile(traced)
    return DecodingMemory(
      traces=traces,
      slots=slots,
      weights=weights,
      training_state=state,
      cache=bytes_on_a_device(model.cache_spec.shapes(traces * config.sequences(), slots)),
      scratch=loop.working if loop else None,
      working=max(loop.working, vq.working) if loop else None,
      capacity=self._chips.capacity,
      program=loop.text if loop else "",
    )

  @functools.cached_property
  def _vqgan_for_one_image(self) -> Footprint:
    return self._compile_vqgan(1)

  def _compile_vqgan(self, images: int) -> Footprint:
    """Compiles the VQGAN's encoder and decoder in float32, and returns their memory on one chip."""
    if self._vq is None:
      return Footprint(0, 0)
    config, mesh = self._vq, sharding.make_mesh("", self._chips.devices[:1])
    shapes = vqgan_network.tensor_shapes(config)
    weights = {name: jax.ShapeDtypeStruct(shape, np.float32) for name, shape in shapes.items()}
    pixels = jax.ShapeDtypeStruct((images, config.resolution, config.resolution, 3), np.float32)
    codes = jax.ShapeDtypeStruct((images, config.side, config.side), np.int32)
    weights, pixels, codes = sharding.place((weights, pixels, codes), mesh)
    programs = [
      self._chips.compile(vqgan.encode_pixels.trace(config, weights, pixels)),
      self._chips.compile(vqgan.decode_codes.trace(config, weights, codes)),
    ]
    working = max(program.working if program else self._chips.capacity for program in programs)
    return Footprint(bytes_on_a_device(weights), working)

  @functools.cached_property
  def _sampling_weights(self) -> decode_loop.ShardedWeights:
    """The weights that sample GRPO's rollouts, or else those that an evaluation loads."""
    if self.grpo:
      return decode_loop.sampling_weights(
        self._stepper.model(self._stepper.param_shapes).network, 1
      )
    transformer = self._workload.abstract_network(self.recipe).transformer()
    return decode_loop.place_weights(transformer, self._workload.decoding_mesh(self._chips.devices))

  def _grpo_copy_bytes(self) -> int:
    """Returns the bytes of the extra weights that GRPO keeps on each chip, or 0 without GRPO.

    The sampler has a resharded copy if its mesh differs from training's, or else a bfloat16 copy of
    the trained head. With several updates for each batch, GRPO also keeps the old policy's weights.
    """
    if not self.grpo:
      return 0
    copies = 0
    if self._sampling_weights.mesh != self._stepper.mesh:
      copies += bytes_on_a_device(self._sampling_weights.weights)
    elif self.recipe.tuning.weights_dtype == "bfloat16":
      copies += bytes_on_a_device(self._stepper.param_shapes.get("lm_head")) // 2
    if self.grpo.updates > 1:
      copies += bytes_on_a_device(self._stepper.param_shapes)
    return copies


def _read_workload(job: MemoryJob) -> tuple[Workload, VQConfig | None]:
  """Returns the sizes of the job's model, and those of its VQGAN, or None if it has tile codes.

  A language model that has no image tokens yet counts with the most tiles that it may learn.
  """
  if not job.model:
    return Workload(), VQConfig()
  where = ModelFiles(job.model)
  backbone, index = store.open_backbone(where)
  sizes = backbone.read_config(index)
  if isinstance(backbone, Chameleon):
    vq = backbone.checkpoint.vq.config
    return Workload(sizes=sizes, num_codes=vq.num_embeddings, frame_side=vq.side), vq
  if not backbone.is_pretrained:
    raise ValueError(f"{job.model} is a small model, which fits any chip; give a pretrained one")
  _, images, vocabulary = backbone.read_tokenizers(index)
  assert isinstance(vocabulary, ChatVocabulary)
  if store.lacks_image_tokens(index):
    vocabulary = vocabulary.with_codes(job.max_codes or TileConfig.max_codes)
    task = resolve_task(job.task)
    if not isinstance(task, GameTask):
      raise ValueError(f"memory needs a task with grids, which {task.name} is not")
    shape = max(map(sides, task.sizes), key=max)
  else:
    shape = index["images"]["shape"]
  workload = Workload(
    sizes=dataclasses.replace(sizes, vocab_size=vocabulary.size),
    num_codes=vocabulary.num_codes,
    frame_side=max(shape),
    own_vocabulary=vocabulary,
  )
  return workload, vqgan.vqgan_of(images).config if images and images.is_neural else None


def trace_decoding_loop(
  model: decode_loop.ShardedWeights, grammar: Grammar, config: DecodeConfig, traces: int, slots: int
) -> jax.stages.Traced:
  """Returns the decoding loop of a `Sampler`, traced by JAX on shapes and ready to compile.

  `traces` is the number of reasoning traces that are decoded at once, each of up to `slots` tokens.
  """
  sequences = traces * config.sequences()
  tables = [grammar.candidates, grammar.kinds, np.float32(config.guidance)]
  rows = speculative.pack_state(speculative.idle_state(traces, slots))
  tables, rows = sharding.place(jax.eval_shape(lambda x: x, (tables, rows)), model.mesh)
  loop = decode_loop.jit_loop(decode_loop.make_loop(model, grammar, config, sequences))
  with jax.set_mesh(model.mesh):
    return loop.trace(model.weights, tables, model.cache_spec.shapes(sequences, slots), rows)


def _print_training(result: TrainingMemory, recipe: TrainConfig) -> None:
  print(f"The longest row: {result.shape.length:,} tokens, with --branches={recipe.rows.branches}")
  print(f"Micro-batch: {_plural(result.micro_batch, 'row')} on a chip at once")
  if recipe.supervised.epochs:
    print(f"Model FLOPs in an optimizer step: {result.flops:.3g}")
  remedies = ["lower --micro_batch"] if result.micro_batch > 1 else []
  if recipe.adapter.train_head and not (
    recipe.adapter.image_rows_only or recipe.tuning.full_finetune
  ):
    remedies.append("give --image_rows_only")
  if not (recipe.tuning.quantize or recipe.tuning.full_finetune):
    remedies.append("give --quantize=int8")
  _print_memory(result, [*remedies, "lower --branches"])


def _print_memory(result: ChipMemory, remedies: list[str]) -> None:
  """Prints a table of a chip's memory, and the remedies if the program does not fit."""
  print(f"Memory per chip, of {result.capacity / GIB:.2f} GiB:")
  sizes = {
    "weights": result.weights,
    "training state": result.training_state,
    "KV cache": result.cache,
    "working memory": result.working,
    "total": result.total,
  }
  for name, size in sizes.items():
    if size:
      print(f"  {name:16}{size / GIB:6.2f} GiB")
  if result.working is None:
    print("  working memory  more than the compiler could find")
  advice = f"It does not fit: {', '.join(remedies)}, or add chips."
  print("It fits." if result.fits else advice, flush=True)


def _plural(count: int, noun: str) -> str:
  """Returns a count with its noun, such as "1 row" or "2 rows"."""
  return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _write_outputs(out: epath.Path, job: MemoryJob, name: str, result: TrainingMemory) -> None:
  """Writes memory.json, and the text of the compiled programs."""
  record: dict[str, Any] = {
    "format_version": FORMAT_VERSION,
    "preset": name,
    **{flag: getattr(job, flag) for flag in ("topology", "objective", "task")},
    "chips": result.chips,
    "capacity": result.capacity,
    "fits": result.fits and (result.decoding is None or result.decoding.fits),
    "training": _to_json(result) | {"tokens": result.shape.length, "rows": result.micro_batch},
    "decoding": None,
  }
  (out / _TRAINING).write_text(result.program)
  if decoding := result.decoding:
    cached = {"cache": decoding.cache, "traces": decoding.traces, "slots": decoding.slots}
    record["decoding"] = _to_json(decoding) | cached
    (out / _DECODING).write_text(decoding.program)
  else:
    # An earlier run's file would be mistaken for this run's.
    (out / _DECODING).unlink(missing_ok=True)
  files.write_json(out / _FILE, record)


def _to_json(result: ChipMemory) -> dict[str, Any]:
  """Returns an entry of memory.json. Its `working` is `result.working` plus the training state."""
  return {
    "fits": result.fits,
    "weights": result.weights,
    "working": None if result.working is None else result.working + result.training_state,
    "total": result.total,
    "training_state": result.training_state,
    "scratch": result.scratch,
  }
