"""`mvot memory`: compiles training and decoding for a TPU, and says whether they fit."""

import dataclasses

from mvot_jax.environments.tasks import get_task, task_name
from mvot_jax.experiments import presets
from mvot_jax.experiments.jobs import REQUIRED, Job, Location
from mvot_jax.experiments.training_flags import TrainOverrides
from mvot_jax.model import chips
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.memory import GIB
from mvot_jax.options import option
from mvot_jax.sampling import footprint as decoding_footprint
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.footprint import DecodingMemory
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.grammar import make_grammar
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training import footprint
from mvot_jax.training.footprint import TrainingMemory
from mvot_jax.weights.origin import read_origin


@dataclasses.dataclass(frozen=True, kw_only=True)
class MemoryJob(Job, TrainOverrides):
  MAIN_FLAGS = ("topology", "preset", "task", "model", "batch_size", "branches", "mesh", "decode")

  topology: str = option(REQUIRED, "A TPU slice, such as v5e-8, v6e-16, v4-32 or v5p-8.")
  preset: str = option("anole-7b", "anole-7b or anole-7b-released.")
  task: str = option("maze", "The task whose longest problem must fit.")
  model: Location = option(
    "", "A Chameleon checkpoint to take the sizes from. By default the 7B's."
  )
  decode: bool = option(False, "Also compile decoding, which takes the longest.")
  cache_gib: float = option(0.0, "KV cache on each chip; 0 for half of what is free.", at_least=0)


def memory(job: MemoryJob) -> TrainingMemory:
  """Compiles a training step for a TPU, and returns the memory of each chip and whether it `fits`.

  With `decode`, the same for decoding is under `decoding`. It needs libtpu.
  """
  task, config = (
    get_task(task_name(job.task)),
    job.over(preset := presets.for_chameleon(job.preset)),
  )
  if not task.WORDING.actions:
    raise ValueError(f"memory needs a task with fixed sentences, which {task.NAME} is not")
  if (config.method, config.context) != (preset.method, preset.context) or config.loss:
    raise ValueError("memory sizes up only the preset's method, context and loss")
  sizes, vq = TransformerConfig(), VQConfig()
  if job.model:
    checkpoint = read_origin(job.model, None, None).checkpoint
    sizes, vq = checkpoint.config, checkpoint.vq.config
  template = Template(
    wording=task.WORDING, max_actions=task.MAX_ACTIONS, numbered=config.number_steps
  )
  slice_ = chips.tpu_slice(job.topology)
  found = footprint.measure(slice_, sizes, vq, template, config)
  tokens = found.shape.context + found.shape.branches * found.shape.leaves
  print(f"{job.preset} on {job.topology} ({_counted(found.chips, 'chip')}): compiled, not run")
  print(
    f"Rows: {config.batch_size} in a batch, each of {config.branches} branches, {tokens} tokens"
  )
  print(f"Micro-batch: {_counted(found.micro_batch, 'row')} on a chip at once")
  print(f"Model FLOPs in an optimizer step: {found.flops:.3g}")
  _show({"weights": found.weights, "training state": found.training_state}, found)
  remedy = "lower --micro_batch or --branches" if found.micro_batch > 1 else "lower --branches"
  print("It fits." if found.fits else f"It does not fit: {remedy}, or add chips.", flush=True)
  if not job.decode:
    return found
  vocabulary = dataclasses.replace(Vocabulary.small(vq.num_embeddings, 0), size=sizes.vocab_size)
  grammar = make_grammar(vocabulary, vq.side**2, found.shape.words)
  decoding = DecodeConfig(cache_gib=job.cache_gib)
  loop = decoding_footprint.measure(slice_, sizes, "bfloat16", grammar, decoding)
  print(f"\nDecoding: {_counted(loop.traces, 'trace')} at once, of up to {loop.slots} tokens")
  _show({"weights": loop.weights, "KV cache": loop.cache}, loop)
  remedy = "lower --cache_gib, or add chips" if loop.traces > 1 else "add chips"
  print("It fits." if loop.fits else f"It does not fit: {remedy}.")
  return dataclasses.replace(found, decoding=loop)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanJob(MemoryJob):
  """`MemoryJob`, under the command's former name."""


plan = memory


def _show(held: dict[str, int], found: TrainingMemory | DecodingMemory) -> None:
  print(f"Memory per chip, of {found.capacity / GIB:.2f} GiB:")
  if found.working is not None:
    held = held | {"working memory": found.working, "total": sum(held.values()) + found.working}
  for name, size in held.items():
    print(f"  {name:16}{size / GIB:6.2f} GiB")
  if found.working is None:
    print("  working memory  more than the compiler could find")


def _counted(count: int, noun: str) -> str:
  return f"{count} {noun}{'s' * (count > 1)}"
