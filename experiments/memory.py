"""`mvot memory`: compiles training and decoding for GPUs or a TPU, and says whether they fit."""

import contextlib
import dataclasses
from typing import Any

from etils import epath

from mvot_jax import outputs
from mvot_jax.data.code_cache import PICTURES_ON_A_DEVICE
from mvot_jax.environments import files
from mvot_jax.environments.tasks import get_task, task_name
from mvot_jax.experiments import presets
from mvot_jax.experiments.jobs import REQUIRED, Job, Location, to_path
from mvot_jax.experiments.training_flags import GRPOOverrides, TrainOverrides, check_objective
from mvot_jax.folder_lock import exclusive
from mvot_jax.model import hardware, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.hardware import GIB, bytes_on_a_device
from mvot_jax.options import option
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling import footprint as decoding_footprint
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.footprint import DecodingMemory
from mvot_jax.sequences.batch import bucketed
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.grammar import make_grammar
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training import footprint
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.footprint import TrainingMemory
from mvot_jax.training.grpo import GRPOConfig, rows_in_a_batch
from mvot_jax.weights import store
from mvot_jax.weights.origin import read_origin

FORMAT_VERSION = 1
_FILE, _TRAINING, _DECODING = _OUTPUTS = "memory.json", "training.hlo", "decoding.hlo"


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryJob(Job, GRPOOverrides, TrainOverrides):
  MAIN_FLAGS = (
    *("topology", "preset", "out", "decode", "objective", "quantize"),
    *("task", "model", "batch_size", "branches", "mesh"),
  )

  topology: str = option(
    REQUIRED, "h100, a100-40, l4 or t4; several, as h100x8; or a TPU slice, as v5e-8 or v4-32."
  )
  preset: str = option("anole-7b", "anole-7b, anole-7b-released, anole-7b-24gb or anole-7b-16gb.")
  out: Location = option("", "A folder for memory.json and the text of the compiled programs.")
  objective: str = option("supervised", "supervised, or grpo, which also compiles its sampling.")
  task: str = option("maze", "The task whose longest problem must fit.")
  model: Location = option(
    "", "A Chameleon checkpoint to take the sizes from. By default the 7B's."
  )
  decode: bool = option(False, "Also compile decoding, which takes the longest.")
  cache_gib: float = option(0.0, "KV cache on each chip; 0 for half of what is free.", at_least=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanJob(MemoryJob):
  """`MemoryJob`, under the command's former name."""


def memory(job: MemoryJob) -> TrainingMemory:
  """Compiles a training step, and returns the memory of each chip and whether it `fits`.

  With `decode`, the same for decoding is under `decoding`. It needs the extra `compile` for a GPU,
  and libtpu for a TPU.
  """
  setting = _Setting(job)
  out = to_path(job.out) if job.out else None
  with exclusive(out) if out else contextlib.nullcontext():
    if out:
      outputs.claim(out, "memory", {}, _OUTPUTS)
    print(f"{job.preset} on {job.topology}: compiled, not run", flush=True)
    found = setting.measure_training()
    _show_training(found, setting.config)
    if job.decode or setting.grpo:
      print("\nCompiling the decoding loop takes several minutes for the 7B.", flush=True)
      decoding = setting.measure_decoding()
      _show_decoding(decoding)
      found = dataclasses.replace(found, decoding=decoding)
    if out:
      _write(out, job, found)
      print(f"The figures are in {out / _FILE}")
  return found


plan = memory


class _Setting:
  """A job's model, row and chips, with shapes in place of all weights."""

  def __init__(self, job: MemoryJob):
    task, preset = get_task(task_name(job.task)), presets.for_chameleon(job.preset)
    self.grpo, self._cache_gib = _read_grpo(job), job.cache_gib
    self.config = config = job.over(presets.for_grpo(preset) if self.grpo else preset)
    store.check_dtype(config.dtype)
    if not task.WORDING.actions:
      raise ValueError(f"memory needs a task with fixed sentences, which {task.NAME} is not")
    if (config.method, config.context) != (preset.method, preset.context) or config.loss:
      raise ValueError("memory sizes up only the preset's method, context and loss")
    if config.attention == "cudnn":
      raise ValueError("cuDNN's attention cannot be compiled with no GPU; leave out --attention")
    if job.model and store.is_small(store.read_index(job.model)):
      raise ValueError(f"{job.model} is a small model, which fits any chip; give Chameleon's")
    self._chips = hardware.named_chips(job.topology)
    self._sizes, self._vq = TransformerConfig(), VQConfig()
    if job.model:
      checkpoint = read_origin(job.model, None, None).checkpoint
      self._sizes, self._vq = checkpoint.config, checkpoint.vq.config
    template = Template(
      wording=task.WORDING, max_actions=task.MAX_ACTIONS, numbered=config.number_steps
    )
    self._row = footprint.longest_row(template, self._vq.side**2 + 2, config.branches)
    mesh = sharding.make_mesh(config.mesh or "fsdp=all", self._chips.devices)
    codes = self._vq.num_embeddings
    self._stepper = footprint.stepper_for(self._sizes, codes, config, mesh, self.grpo)

  def measure_training(self) -> TrainingMemory:
    pictures = 1 if self.grpo else PICTURES_ON_A_DEVICE
    vqgan = footprint.measure_vqgan(self._chips, self._vq, pictures)
    if not self.grpo:
      return footprint.measure(self._chips, self._stepper, self._row, self.config, vqgan)
    rows = rows_in_a_batch(len(self._chips.devices))
    config = dataclasses.replace(self.config, batch_size=rows, accumulate=1)
    extras = ("advantage", "count")
    shape, copies = bucketed(self._row), self._grpo_copies()
    return footprint.measure(self._chips, self._stepper, shape, config, vqgan, copies, extras)

  def measure_decoding(self) -> DecodingMemory:
    vocabulary = footprint.vocabulary_for(self._sizes, self._vq.num_embeddings)
    grammar = make_grammar(vocabulary, self._vq.side**2, self._row.words)
    model, vqgan = self._sampler(), footprint.measure_vqgan(self._chips, self._vq, pictures=1)
    config, held = DecodeConfig(cache_gib=self._cache_gib), 0
    if self.grpo:
      config = dataclasses.replace(config, temperature=self.grpo.temperature)
      held = sum(footprint.held_bytes(self._stepper)) + self._grpo_copies()
      held -= bytes_on_a_device(model.weights)
    return decoding_footprint.measure(self._chips, model, grammar, config, vqgan, held)

  def _sampler(self) -> decode_loop.ShardedWeights:
    """Returns the weights that draw GRPO's rollouts, or else those that an evaluation loads."""
    if self.grpo:
      return decode_loop.sampling_weights(
        self._stepper.model(self._stepper.param_shapes).network, 1
      )
    spec = sharding.tensor_parallel(self._sizes.num_key_value_heads, self._chips.devices)
    network = footprint.network_shapes(self._sizes, self._vq.num_embeddings, self.config)
    return decode_loop.place_weights(
      network.transformer(), sharding.make_mesh(spec, self._chips.devices)
    )

  def _grpo_copies(self) -> int:
    """Returns the bytes of the sampler's own layout, and of the weights that last sampled."""
    sampler, copies = self._sampler(), 0
    if sampler.mesh != self._stepper.mesh:
      copies += bytes_on_a_device(sampler.weights)
    elif self.config.weights_dtype() == "bfloat16":  # It has the trained head in that type too.
      copies += bytes_on_a_device(self._stepper.param_shapes.get("lm_head")) // 2
    if self.grpo and self.grpo.updates > 1:
      copies += bytes_on_a_device(self._stepper.param_shapes)
    return copies


def _read_grpo(job: MemoryJob) -> GRPOConfig | None:
  check_objective(job.objective, job.has)
  if job.objective != "grpo":
    return None
  if job.cache_gib:
    raise ValueError("--cache_gib has no effect with --objective=grpo")
  return job.over(GRPOConfig())


def _show_training(found: TrainingMemory, config: TrainConfig) -> None:
  print(f"The longest row: {found.shape.length:,} tokens, with --branches={config.branches}")
  print(f"Micro-batch: {_counted(found.micro_batch, 'row')} on a chip at once")
  if config.epochs:
    print(f"Model FLOPs in an optimizer step: {found.flops:.3g}")
  remedies = ["lower --micro_batch"] if found.micro_batch > 1 else []
  if config.train_head and not (config.image_rows_only or config.full_finetune):
    remedies.append("give --image_rows_only")
  if not (config.quantize or config.full_finetune):
    remedies.append("give --quantize=int8")
  _show(found, {}, ", ".join([*remedies, "lower --branches", "or add chips"]))


def _show_decoding(found: DecodingMemory) -> None:
  print(f"Decoding: {_counted(found.traces, 'trace')} at once, of up to {found.slots} tokens")
  remedy = "lower --cache_gib" if found.traces > 1 else "give --quantize"
  _show(found, {"KV cache": found.cache}, f"{remedy}, or add chips")


def _show(found: TrainingMemory | DecodingMemory, more: dict[str, int], remedy: str) -> None:
  print(f"Memory per chip, of {found.capacity / GIB:.2f} GiB:")
  held = {"weights": found.weights, "training state": found.training_state, **more}
  for name, size in (held | {"working memory": found.working, "total": found.total}).items():
    if size:
      print(f"  {name:16}{size / GIB:6.2f} GiB")
  if found.working is None:
    print("  working memory  more than the compiler could find")
  print("It fits." if found.fits else f"It does not fit: {remedy}.", flush=True)


def _counted(count: int, noun: str) -> str:
  return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def _write(out: epath.Path, job: MemoryJob, found: TrainingMemory) -> None:
  record: dict[str, Any] = {
    "format_version": FORMAT_VERSION,
    **{name: getattr(job, name) for name in ("preset", "topology", "objective", "task")},
    "chips": found.chips,
    "capacity": found.capacity,
    "fits": found.fits and (found.decoding is None or found.decoding.fits),
    "training": _figures(found) | {"tokens": found.shape.length, "rows": found.micro_batch},
    "decoding": None,
  }
  (out / _TRAINING).write_text(found.program)
  if decoding := found.decoding:
    cached = {"cache": decoding.cache, "traces": decoding.traces, "slots": decoding.slots}
    record["decoding"] = _figures(decoding) | cached
    (out / _DECODING).write_text(decoding.program)
  else:
    (out / _DECODING).unlink(missing_ok=True)  # An earlier run's would pass for this one's.
  files.write_json(out / _FILE, record)


def _figures(found: TrainingMemory | DecodingMemory) -> dict[str, Any]:
  """In the file, `working` is all that is neither weights nor cache."""
  return {
    "fits": found.fits,
    "weights": found.weights,
    "working": None if found.working is None else found.working + found.training_state,
    "total": found.total,
    "training_state": found.training_state,
    "scratch": found.scratch,
  }
