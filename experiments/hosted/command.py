"""`mvot hosted`: a hosted model answers at once, step by step, or with our drawings."""

import collections
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from mvot_jax import splits
from mvot_jax.api import Model, load
from mvot_jax.checkpoints import store
from mvot_jax.data.problems import digest_contents, digest_problems
from mvot_jax.environments.formats import datasets
from mvot_jax.episode import Episode, Frame, Text
from mvot_jax.experiments.hosted import modes
from mvot_jax.experiments.hosted.client import Client, ClientConfig
from mvot_jax.experiments.hosted.modes import Conversation
from mvot_jax.experiments.hosted.replies import (
  REPLIES,
  TEMPERATURE_WARNING,
  RequestFailed,
  TokenLimit,
)
from mvot_jax.experiments.hosted.workers import Workers, ask_all, raise_failures
from mvot_jax.experiments.jobs import REQUIRED, Job, to_path, write_flag_file
from mvot_jax.intervals import wilson_interval
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.options import option
from mvot_jax.sampling.trace import Step
from mvot_jax.scoring.metrics import describe_accuracy, describe_benchmark
from mvot_jax.task import Problem, Task

FORMAT_VERSION = 1
_METRICS, _PREDICTIONS = "metrics.json", "predictions.jsonl"
_OUTPUTS = (_METRICS, _PREDICTIONS, REPLIES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostedJob(Job, ClientConfig):
  """The flags of `mvot hosted`."""

  model: str = option(REQUIRED, "The hosted model's name, such as gpt-4o.")
  data: Location = option(
    REQUIRED, "A dataset (its test split) or the authors' layout (all of it)."
  )
  out: Location = option(REQUIRED, "The folder for scores, predictions and cached replies.")
  mode: str = option("direct", "direct, cot, or plugin: it reasons, and --drawer draws each step.")
  drawer: Location = option("", "For plugin: one of our models. By default the task's shipped one.")
  task: str = option(
    "", "Which task to take from data that holds several, or yours as module:name."
  )
  frames: str = option("", "given or drawn. By default the drawer's kind, or the pictures on disk.")
  count: int = option(0, "Ask about this many problems, evenly spread; 0 for all.", at_least=0)


def hosted(job: HostedJob) -> dict[str, Any]:
  """Puts the problems to a hosted model, writes the results, and returns what metrics.json holds.

  If requests failed, it writes that file and then raises.
  """
  out = to_path(job.out)
  limit = TokenLimit.read(out, "hosted", job.max_tokens)
  client = Client(job.model, job, out / REPLIES, limit)
  workers = Workers(job.concurrency)
  problems, frames = _read_problems(job)
  ask_about = _choose_question(problems)
  describe_benchmark(problems)  # This checks the problems before any request is paid for.
  problems = splits.spread(problems, job.count or len(problems))
  task = problems[0].definition
  frames = frames or problems[0].art
  drawer = _load_drawer(job, task, problems) if job.mode == "plugin" else None
  settings = {
    **{name: getattr(job, name) for name in ("base_url", "temperature", "model", "mode")},
    "drawer": drawer and drawer.fingerprint,
    "data": digest_problems(problems),
    outputs.CONTENTS: digest_contents(problems, frames),
  }
  samples = _number_copies(problems) if job.temperature else {}

  def converse(problem: Problem) -> Conversation:
    ask = functools.partial(client.reply, sample=samples.get(id(problem), 0))
    if not drawer:
      return ask_about(job.mode, task, problem, ask, None)
    if drawer.processor.method.style == "search":
      search = workers.run_in_caller(_draw_search, drawer, problem)
      return modes.ask_for_plan(job.mode, task, problem, ask, None, search)
    draw = workers.run_in_caller(_start_drawing, drawer, problem)
    return ask_about(job.mode, task, problem, ask, functools.partial(workers.run_in_caller, draw))

  with outputs.lock_folder(out), contextlib.closing(client):
    limit.claim_folder(out, "hosted", settings, _OUTPUTS)
    write_flag_file(out, job)
    outcomes = ask_all(problems, converse, workers)
    metrics = {"task": task.name, "model": job.model, "mode": job.mode, "frames": frames}
    metrics |= _compute_metrics(task, problems, outcomes)
    # If every request failed, no result is written, so the command can be corrected and rerun in
    # the same folder.
    if metrics["count"]:
      files.write_json_lines(out / _PREDICTIONS, map(_prediction_record, problems, outcomes))
      files.write_json(out / _METRICS, metrics)
      _print_summary(metrics, task, limit)
  raise_failures(outcomes)
  return metrics


def _read_problems(job: HostedJob) -> tuple[list[Problem], str | None]:
  """Checks the mode, and returns the problems with the kind of frames that was chosen for them."""
  if job.mode not in modes.MODES:
    raise ValueError(f"unknown mode {job.mode!r}; choose from {', '.join(modes.MODES)}")
  if job.drawer and job.mode != "plugin":
    raise ValueError("--drawer is for --mode=plugin")
  index = store.read_index(job.drawer) if job.drawer else {"frames": "drawn"}
  drawer_frames = index.get("frames") if job.mode == "plugin" else None
  frames = job.frames or datasets.default_frames(job.data, drawer_frames)
  return datasets.read_problems(job.data, frames=frames, task=job.task or index.get("task")), frames


def _choose_question(problems: Sequence[Problem]) -> modes.Converse:
  """Returns the function that asks for these problems' kind of answer: a plan or a letter."""
  task = datasets.only_task(problems)
  if any(x.benchmark == "DiffThinker" and x.art == "given" for x in problems):
    raise ValueError("our prompts describe our own art, so DiffThinker needs --frames=drawn")
  if task.kind == "plan":
    return modes.ask_for_plan
  if task.wording.actions and {problem.answer for problem in problems} <= set("ABCD"):
    return modes.ask_for_letter
  raise ValueError("hosted needs a planning task, or fixed actions and answers from A to D")


def _load_drawer(job: HostedJob, task: Task, problems: Sequence[Problem]) -> Model:
  """Loads our model that draws, and checks each problem on it before any request is paid for."""
  shipped = f"{task.name}ner" if task.name.endswith("-plan") else f"{task.name}-small"
  drawer = load(job.drawer or shipped).with_task(task)
  if not drawer.processor.draws:
    raise ValueError(f"{job.drawer} learned {drawer.method}, and cannot draw")
  for problem in problems:
    with files.record_errors_at(f"problem {problem.id}"):
      _drawers_prompt(drawer, problem)
  return drawer


def _drawers_prompt(drawer: Model, problem: Problem) -> Episode:
  first, actions = problem.frames[0], problem.actions
  return drawer.prompt(first, actions, mission=problem.mission, start=problem.start)


def _number_copies(problems: Sequence[Problem]) -> dict[int, int]:
  """Numbers the copies of each problem from 0, so that each copy is sampled anew."""
  counters = collections.defaultdict[str, Any](itertools.count)
  # The result is keyed by `id()`, because two problems may have the same `Problem.id`.
  return {id(problem): next(counters[problem.key]) for problem in problems}


def _start_drawing(drawer: Model, problem: Problem) -> modes.Draw:
  """Returns a function that draws where the next action leads. The caller chooses the actions."""
  episode = _drawers_prompt(drawer, problem)
  count = 0

  def draw(action: str) -> Step | None:
    nonlocal episode, count
    words = Text(drawer.processor.task.step_text(count, action))
    ((_, trace),) = drawer.generate([episode.then(words)], max_parts=1)
    episode = trace.episode
    count += 1
    return trace.steps[-1] if len(trace.steps) == count else None

  return draw


def _draw_search(drawer: Model, problem: Problem) -> Frame:
  """Returns the last frame of the drawer's search, which comes before any of its moves."""
  steps = drawer.solve_picture(problem.frames[0], start=problem.start, check=False).steps
  moves_in = drawer.processor.task.moves_in
  search = list(itertools.takewhile(lambda step: not moves_in(step.text), steps))
  if not search:
    raise RequestFailed("our own model failed to draw a search")
  return search[-1].image


def _compute_metrics(
  task: Task, problems: Sequence[Problem], outcomes: Sequence[Conversation | RequestFailed]
) -> dict[str, Any]:
  """Scores the problems that got a reply. A cut-off, refused or unparseable reply is wrong."""
  asked, conversations, scores = [], [], []
  for problem, outcome in zip(problems, outcomes, strict=True):
    if isinstance(outcome, Conversation):
      asked.append(problem)
      conversations.append(outcome)
      scores.append(task.score(problem, task.outcome_of(outcome.answer)))
  faults = collections.Counter(each.fault for each in conversations if each.answer is None)
  replies = [reply for each in conversations for reply in each.replies]
  correct = sum(each["correct"] for each in scores)
  metrics = {
    "format_version": FORMAT_VERSION,
    "count": len(asked),
    "accuracy": correct / len(asked) if asked else None,
    "accuracy_interval": wilson_interval(correct, len(asked)) if asked else None,
    "unanswered": faults.total(),
    "cut_off": faults["cut_off"],
    "refused": faults["refused"],
    "failed": len(problems) - len(asked),
    "default_temperature": any(reply.has_default_temperature for reply in replies),
    **describe_benchmark(problems),
  }
  if asked:
    metrics |= task.mean_scores(scores) | task.summarize(asked, scores)
  return metrics


def _prediction_record(problem: Problem, outcome: Conversation | RequestFailed) -> dict[str, Any]:
  """Returns a problem's line of predictions.jsonl."""
  conversation = outcome if isinstance(outcome, Conversation) else Conversation()
  record: dict[str, Any] = {
    "id": problem.id,
    "answer": problem.answer,
    "predicted": conversation.answer,
    "failure": str(outcome) if isinstance(outcome, RequestFailed) else None,
    "replies": [reply.text for reply in conversation.replies],
    "actions": conversation.actions,
  }
  if any(reply.reasoning for reply in conversation.replies):
    record["reasoning"] = [reply.reasoning for reply in conversation.replies]
  _, plan, status = problem.definition.outcome_of(conversation.answer)
  if status:
    record |= {"plan": plan, "status": status}
  if conversation.fault:
    record[conversation.fault] = True
  return record


def _print_summary(metrics: dict[str, Any], task: Task, limit: TokenLimit) -> None:
  print(
    f"{metrics['task']}, {metrics['mode']}, {describe_accuracy(metrics)}; "
    f"{metrics['unanswered']} gave no answer, and count as wrong"
  )
  if metrics["cut_off"]:
    print(f"{metrics['cut_off']} of those were cut off; {limit.advice}")
  if metrics["refused"]:
    print(f"{metrics['refused']} of those were refused")
  if metrics["default_temperature"]:
    print(TEMPERATURE_WARNING)
  if "shortest" in metrics:
    print(*task.describe_metrics(metrics), sep="\n")
