"""`mvot solve`: reasons from a picture alone."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from mvot_jax.api import Model
from mvot_jax.environments.registry import resolve_game_task, resolve_task
from mvot_jax.episode import size_name, verdict
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.jobs import Listed, to_path
from mvot_jax.experiments.model_flags import InferenceFlags, inference_settings
from mvot_jax.io import files, hosts, image_files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.doubts import with_puzzle_replay
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.splits import SplitRules
from mvot_jax.task import Problem
from mvot_jax.tokenizers.interface import UnfamiliarPictureError

_FORMAT_VERSION = 1
_PICTURE, _ANIMATION, _RECORD = _OUTPUTS = ("trace.png", "trace.gif", "trace.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class SolveJob(InferenceFlags):
  MAIN_FLAGS = ("model", "image", "actions", "out", "task", "temperature", "seed")

  image: Location = option("", "A picture of the first state. By default, --seed draws a problem.")
  actions: Listed = option("", "Such as right,up, for --image; or a prompt. A planner takes none.")
  mission: str = option("", "With --image, if each problem of the task has one: get a blue key.")
  out: Location = option("", "The folder for the trace. By default a new one under runs/.")


def solve(job: SolveJob) -> Trace:
  """Prints each step as it is drawn, and saves and returns the trace. A doubt is an error."""
  task = job.named_task()
  paths = task.image_paths(str(job.image), str(job.actions or ""))
  given = [image_files.read_picture(to_path(path)) for path in paths]
  job.connect()
  model, config = job.load_for(task), job.over(DecodeConfig())
  task, problem = model.processor.task, None
  if job.mission and not (given and task.wording.needs_mission):
    raise ValueError("--mission goes with --image, for a task whose problems each have a mission")
  if given or job.actions:
    actions, mission = task.read_actions(str(job.actions)), job.mission
  else:
    problem = _draw_problem(job, model)
    given, actions = [problem.frames[0]], list(problem.actions)
    mission = problem.mission if task.wording.needs_mission else ""
    if hosts.is_first():
      print(*_describe_problem(problem, mission), sep="\n", flush=True)
  picture = given[0] if len(given) == 1 else given
  pixels = (frame.tobytes() for frame in given)
  settings = {
    **inference_settings(model, config, job),
    "image": hashlib.sha256(b"".join(pixels)).hexdigest()[:16],
    "actions": actions,
    **({"mission": mission} if mission else {}),
  }
  with exclusive(out := to_path(job.out or f"runs/solve-{outputs.digest(settings)[:8]}")):
    outputs.check_free(out, "solve", settings, _OUTPUTS)
    try:
      trace = model.solve_picture(
        picture, actions, mission=mission, on_step=_show, check=False, **vars(config)
      )
    except UnfamiliarPictureError as error:
      raise ValueError(f"{job.image or 'the drawn problem'}: {error}") from error
    if problem:
      trace = with_puzzle_replay(trace, problem)
    if not hosts.is_first():
      return trace
    _save(out, trace, settings)
    launch_record.record(out, job)
  usual_endings = verdict(trace.answer), task.ending_text(len(trace.steps), trace.answer or "")
  if trace.ending.strip() not in ("", *usual_endings):
    print(trace.ending)
  print(f"The trace is {out / _PICTURE}")
  if trace.answer is None:
    causes = ["the model reached its limit without giving an answer", *trace.doubts]
    raise ValueError("; and ".join(causes))
  if trace.doubts:
    raise ValueError(f"no answer can be trusted, since {'; and '.join(trace.doubts)}")
  if trace.status and not trace.replayed:
    print("The plan was not replayed, since the cells of this picture's art cannot be read.")
  print(f"The {'plan' if trace.plan else 'answer'} is {trace.answer}.")
  return trace


def _describe_problem(problem: Problem, mission: str) -> Iterator[str]:
  """Yields the lines that present a drawn problem."""
  if problem.definition.wording.actions:
    listed = f": {', '.join(problem.actions)}" if problem.actions else ""
    yield f"A {size_name(problem.size or 1)} {problem.task} problem{listed}"
  else:
    yield f"A {problem.task} problem: {' '.join(problem.actions)}"
  if mission:
    yield f"Its mission: {mission}"
  yield f"Its true answer, which the model is not shown: {problem.answer}"


def _show(step: Step) -> None:
  if hosts.is_first():
    print(f"{step.text} {step.caption}".strip(), flush=True)


def _save(out: epath.Path, trace: Trace, settings: dict[str, Any]) -> None:
  outputs.claim(out, "solve", settings, _OUTPUTS)
  trace.save(out / _PICTURE)
  trace.save(out / _ANIMATION)
  files.write_json(out / _RECORD, {"format_version": _FORMAT_VERSION, **trace.record()})


def _draw_problem(job: SolveJob, model: Model) -> Problem:
  """Draws a problem of the test split, of a size that the model knows."""
  if model.frames == "given":
    raise ValueError("this model was trained on given pictures, so it needs --image and --actions")
  # A model from before version 0.3 may be of an environment whose new problems are refused.
  rules = SplitRules.DISJOINT if model.data_record else SplitRules.ORIGINAL
  task = resolve_game_task(resolve_task(job.task or model.task).under(rules))
  sizes = model.processor.images.sizes if task.has_grid_sizes and len(model.tasks) == 1 else ()
  return task.draw_example(job.seed, sizes).with_frames(model.frames)
