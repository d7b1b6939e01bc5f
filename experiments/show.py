"""`mvot show`: the first examples, as the model of the same flags will see them in training."""

import dataclasses
from typing import Any

from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.data import lengths
from mvot_jax.experiments.jobs import to_path
from mvot_jax.experiments.report.page import describe_parts
from mvot_jax.experiments.report.writer import render
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.experiments.training_setup import set_up
from mvot_jax.io import outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.sequences import contexts
from mvot_jax.task import Problem
from mvot_jax.training import new_model, runs
from mvot_jax.training.runs import summarize

_REPORT = "report.html"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowJob(TrainingFlags):
  MAIN_FLAGS = ("data", "out", "count", "task", "model", "tokenizer", "method", "picture_side")

  out: Location = option("", "The folder for the page. By default a new one under runs/.")
  count: int = option(12, "How many examples to show.", at_least=1, at_most=1000)


def show(job: ShowJob) -> epath.Path:
  """Writes a page of the first training examples, and returns its path."""
  if not (job.data or job.task or job.mix):
    raise ValueError("show needs --data, --task or --mix")
  setup = set_up(job)
  settings = dataclasses.asdict(dataclasses.replace(job, out=""))
  with exclusive(out := to_path(job.out or f"runs/show-{outputs.digest(settings)[:8]}")):
    outputs.check_free(out, "show", {}, [_REPORT])  # A page of examples may replace another.
    source, config = setup.source, setup.config
    if setup.base:
      model = runs.adapted(setup.base, source, config)
    else:
      own = Replacements(*config.reasoning.resolve(), setup.image_tokenizer)
      model = new_model.for_source(source, config, own)
    positions = model.network.config.max_position_embeddings
    measured = lengths.of_a_sample(source, model.processor)
    print(summary := summarize(source, measured, model))
    names = {"method": model.method, "context": contexts.name_of(model.processor.context)}
    page = render(
      "report/show",
      scores={"task": " and ".join(part.name for part in source.parts), **names},
      summary=summary,
      positions=positions,
      examples=[
        _example(model, problem) for problem in source.first_problems(config.seed, job.count)
      ],
    )
    outputs.claim(out, "show", {}, [_REPORT])
    (out / _REPORT).write_text(page)
  print(f"The page is {out / _REPORT}")
  return out / _REPORT


def _example(model: Model, problem: Problem) -> dict[str, Any]:
  found = {"id": problem.id or problem.task, "place": problem.place, "flaw": problem.flaw}
  if problem.flaw:
    return found | {"parts": []}
  parts = describe_parts(model.processor.episode(problem).parts, model.processor)
  return found | {"parts": parts, "needed": lengths.measured(problem, model.processor).positions}
