"""`mvot solve`: reasons from a picture alone."""

import dataclasses
import hashlib
from typing import Any

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.api import Model
from mvot_jax.environments import files, sampling
from mvot_jax.environments.interleaved import task as traces
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.environments.split_rules import SplitRules
from mvot_jax.environments.tasks import get_task, is_planning
from mvot_jax.episode import size_name, verdict
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.jobs import Listed, Location, to_path
from mvot_jax.experiments.model_flags import InferenceFlags, inference_settings
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.trace import Step, Trace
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
  plans = is_planning(job.named_task() or "")
  if plans and job.actions:
    raise ValueError("a planner finds the moves itself; leave out --actions")
  is_free = job.named_task() == traces.NAME
  if is_free and not job.actions:
    raise ValueError("this model needs its question as --actions, and any pictures as --image")
  if bool(job.image) != bool(job.actions) and not (plans or is_free):
    missing = "actions" if job.image else "image"
    raise ValueError(f"solve needs --{missing}; with neither --image nor --actions it draws both")
  is_list = is_free and not (job.image and to_path(job.image).exists())
  paths = str(job.image).split(",") if is_list else [job.image]
  given = [files.read_picture(to_path(path)) for path in paths if path]
  job.connect()
  model, config = job.load_for(job.named_task() or ""), job.over(DecodeConfig())
  pictures, actions, mission = _question(job, model, given)
  picture, pixels = pictures if is_free else pictures[0], (x.tobytes() for x in pictures)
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
    if not hosts.is_first():
      return trace
    _save(out, trace, settings)
    launch_record.record(out, job)
  if (is_free or not trace.steps) and trace.ending.strip() not in ("", verdict(trace.answer)):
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


def _question(
  job: SolveJob, model: Model, given: list[Frame]
) -> tuple[list[Frame], list[str], str]:
  """Returns the pictures, the actions and the mission."""
  template = model.processor.template
  if job.mission and not (given and template.wording.needs_mission):
    raise ValueError("--mission goes with --image, for a task whose problems each have a mission")
  if given or job.actions:
    return given, template.read_actions(str(job.actions)) if job.actions else [], job.mission
  problem = _drawn_problem(model, job.seed)
  mission = problem.mission if template.wording.needs_mission else ""
  if hosts.is_first():
    if model.processor.template.is_open:
      print(f"A {model.task} problem: {' '.join(problem.actions)}")
    else:
      listed = f": {', '.join(problem.actions)}" if problem.actions else ""
      print(f"A {size_name(problem.size or 1)} {model.task} problem{listed}")
    if mission:
      print(f"Its mission: {mission}")
    print(f"Its true answer, which the model is not shown: {problem.answer}", flush=True)
  return [problem.frames[0]], list(problem.actions), mission


def _show(step: Step) -> None:
  if hosts.is_first():
    print(f"{step.text} {step.caption}".strip(), flush=True)


def _save(out: epath.Path, trace: Trace, settings: dict[str, Any]) -> None:
  outputs.claim(out, "solve", settings, _OUTPUTS)
  trace.save(out / _PICTURE)
  trace.save(out / _ANIMATION)
  files.write_json(out / _RECORD, {"format_version": _FORMAT_VERSION, **trace.record()})


def _drawn_problem(model: Model, seed: int) -> Problem:
  """One from the test split, of a size that the model knows."""
  if model.frames == "given":
    raise ValueError("this model was trained on given pictures, so it needs --image and --actions")
  # A story's size is its depth, which has nothing to do with the cells of its pictures.
  has_its_own = model.task == mathworld.NAME or len(model.tasks) > 1
  sizes = () if has_its_own else model.processor.images.sizes
  count = len(sizes) + 3 if is_planning(model.task) else 1  # Or it may be over in one move.
  # A model from before version 0.3 may be of an environment whose new problems are refused.
  rules = SplitRules.DISJOINT if model.data_record else SplitRules.ORIGINAL
  drawn = sampling.draw_split(get_task(model.task, rules), "test", count, seed, sizes)
  return max(drawn, key=lambda problem: len(problem.executed)).with_frames(model.frames)
