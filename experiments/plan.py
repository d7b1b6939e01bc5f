"""`mvot plan`: compiles the training step for a TPU, and says whether it fits."""

import dataclasses

from mvot_jax.data.script import Script
from mvot_jax.environments.tasks import get_task, task_name
from mvot_jax.experiments import presets
from mvot_jax.experiments.jobs import REQUIRED, Job, Location
from mvot_jax.experiments.training_setup import TrainOverrides
from mvot_jax.model.config import TransformerConfig
from mvot_jax.options import option
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training import planning
from mvot_jax.training.planning import GIB, Plan
from mvot_jax.weights.origin import read_origin


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlanJob(Job, TrainOverrides):
  MAIN_FLAGS = ("topology", "preset", "task", "model", "batch_size", "branches", "mesh")

  topology: str = option(REQUIRED, "A TPU slice, such as v5e-8, v6e-16, v4-32 or v5p-8.")
  preset: str = option("anole-7b", "anole-7b or anole-7b-released.")
  task: str = option("maze", "The task whose longest problem must fit.")
  model: Location = option(
    "", "A Chameleon checkpoint to take the sizes from. By default the 7B's."
  )


def plan(job: PlanJob) -> Plan:
  """Returns the memory of each chip, and whether the step `fits`. It needs libtpu."""
  task, config = get_task(task_name(job.task)), job.over(presets.for_chameleon(job.preset))
  if not task.WORDING.actions:
    raise ValueError(f"plan needs a task with fixed sentences, which {task.NAME} is not")
  if (config.method, config.context) != ("mvot", "latest"):
    raise ValueError("plan sizes up only --method=mvot with --context=latest")
  sizes, vq = TransformerConfig(), VQConfig()
  if job.model:
    checkpoint = read_origin(job.model, None, None).checkpoint
    sizes, vq = checkpoint.config, checkpoint.vq.config
  script = Script(wording=task.WORDING, max_actions=task.MAX_ACTIONS, numbered=config.number_steps)
  found = planning.plan(job.topology, sizes, vq, script, config)
  tokens = found.shape.context + found.shape.branches * found.shape.leaves
  chips = f"{found.chips} chip{'s' * (found.chips > 1)}"
  print(f"{job.preset} on {job.topology} ({chips}): compiled, not run")
  print(f"Rows: {config.batch_size} at once, each of {config.branches} branches, {tokens} tokens")
  print(f"Model FLOPs in an optimizer step: {found.flops:.3g}")
  print(f"Memory per chip, of {found.capacity / GIB:.2f} GiB:")
  print(f"  weights         {found.weights / GIB:6.2f} GiB")
  print(f"  training state  {found.training_state / GIB:6.2f} GiB")
  if found.working is None:
    print("  working memory  more than the compiler could find")
  else:
    print(f"  working memory  {found.working / GIB:6.2f} GiB")
    print(
      f"  total           {(found.weights + found.training_state + found.working) / GIB:6.2f} GiB"
    )
  print(
    "It fits." if found.fits else "It does not fit: lower --branches or --batch_size, or add chips."
  )
  return found
