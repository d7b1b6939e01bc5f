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
from mvot_jax.episode import Frame, Text
from mvot_jax.experiments import jobs
from mvot_jax.experiments.hosted import modes
from mvot_jax.experiments.hosted.client import Client, ClientConfig
from mvot_jax.experiments.hosted.modes import Conversation
from mvot_jax.experiments.hosted.replies import (
  DEFAULT_TEMPERATURE,
  REPLIES,
  RequestFailed,
  TokenLimit,
)
from mvot_jax.experiments.hosted.workers import Outcome, Workers, ask_all, raise_failures
from mvot_jax.experiments.jobs import REQUIRED, Job, to_path
from mvot_jax.intervals import wilson_interval
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.sampling.trace import Step
from mvot_jax.scoring.metrics import describe_accuracy, describe_benchmark
from mvot_jax.task import Problem, Task

_METRICS, _PREDICTIONS = "metrics.json", "predictions.jsonl"
_OUTPUTS = (_METRICS, _PREDICTIONS, REPLIES)


@dataclasses.dataclass(frozen=True, kw_only=True)
class HostedJob(Job, ClientConfig):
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
  """Puts the problems to a hosted model, and returns what metrics.json holds.

  If requests failed, it writes that file and then raises.
  """
  out = to_path(job.out)
  limit = TokenLimit.of(out, "hosted", job.max_tokens)
  client, workers = Client(job.model, job, out / REPLIES, limit), Workers(job.concurrency)
  problems, frames, drawer = _read_inputs(job)
  task = problems[0].definition
  settings = {
    **{name: getattr(job, name) for name in ("base_url", "temperature", "model", "mode")},
    "drawer": drawer and drawer.fingerprint,
    "data": digest_problems(problems),
    outputs.CONTENTS: digest_contents(problems, frames),
  }
  samples = _samples(problems) if job.temperature else {}

  def converse(problem: Problem) -> modes.Conversation:
    picture, actions = problem.frames[0], problem.actions
    ask = functools.partial(client.reply, sample=samples.get(id(problem), 0))
    if drawer and drawer.processor.method.style == "search":
      search = workers.in_caller(_search, drawer, picture)
      return modes.converse_about_plan(job.mode, task, picture, ask, search=search)
    drawing = workers.in_caller(_drawing, drawer, problem, picture) if drawer else None
    draw = functools.partial(workers.in_caller, drawing) if drawing else None
    if not task.lists_actions:
      return modes.converse_about_plan(job.mode, task, picture, ask, draw)
    return modes.converse(job.mode, task, picture, actions, ask, draw, problem.mission)

  with exclusive(out), contextlib.closing(client):
    limit.claim(out, "hosted", settings, _OUTPUTS)
    jobs.write_flag_file(out, job)
    outcomes = ask_all(problems, converse, workers)
    scores = {
      "task": task.name,
      "model": job.model,
      "mode": job.mode,
      "frames": frames,
      **summarize(outcomes),
    }
    if scores["count"]:  # Else the folder stays free, for the same command with a typo mended.
      files.write_json_lines(out / _PREDICTIONS, map(_prediction, outcomes))
      files.write_json(out / _METRICS, scores)
      print(*_summary(scores, task, limit), sep="\n")
  raise_failures(outcomes)
  return scores


def _drawing(drawer: Model, problem: Problem, picture: Frame) -> modes.Draw:
  """Returns a function that draws where the next action leads. The caller chooses the actions."""
  episode, count = drawer.prompt(picture, problem.actions, mission=problem.mission), 0

  def draw(action: str) -> Step | None:
    nonlocal episode, count
    words = Text(drawer.processor.task.step_text(count, action))
    ((_, trace),) = drawer.generate([episode.then(words)], max_parts=1)
    episode, count = trace.episode, count + 1
    return trace.steps[-1] if len(trace.steps) == count else None

  return draw


def _search(drawer: Model, picture: Frame) -> Frame:
  """The last frame of the drawer's search. Neither its moves nor its answer are passed on."""
  steps = drawer.solve_picture(picture, check=False).steps
  moves_in = drawer.processor.task.moves_in
  spreading = list(itertools.takewhile(lambda step: not moves_in(step.text), steps))
  if not spreading:
    raise RequestFailed("our own model failed to draw a search")
  return spreading[-1].image


def _samples(problems: Sequence[Problem]) -> dict[int, int]:
  """Numbers the copies of each problem, so that each is sampled anew. By `id`, as ids may recur."""
  seen, samples = collections.Counter[str](), {}
  for problem in problems:
    samples[id(problem)] = seen[problem.key]
    seen[problem.key] += 1
  return samples


def _summary(scores: dict[str, Any], task: Task, limit: TokenLimit) -> list[str]:
  notes = {
    "cut_off": f"{scores['cut_off']} of those were cut off; {limit.advice}",
    "refused": f"{scores['refused']} of those were refused",
    "default_temperature": DEFAULT_TEMPERATURE,
  }
  return [
    f"{scores['task']}, {scores['mode']}, {describe_accuracy(scores)}; "
    f"{scores['unanswered']} gave no answer, and count as wrong",
    *(note for key, note in notes.items() if scores[key]),
    *(task.describe_metrics(scores) if "shortest" in scores else ()),
  ]


def _read_inputs(job: HostedJob) -> tuple[list[Problem], str, Model | None]:
  if job.mode not in modes.MODES:
    raise ValueError(f"unknown mode {job.mode!r}; choose from {', '.join(modes.MODES)}")
  if job.drawer and job.mode != "plugin":
    raise ValueError("--drawer is for --mode=plugin")
  is_plugin = job.mode == "plugin"
  index = store.read_index(job.drawer) if job.drawer else {"frames": "drawn"}
  frames = job.frames or datasets.default_frames(
    job.data, index.get("frames") if is_plugin else None
  )
  problems = datasets.read_problems(job.data, frames=frames, task=job.task or index.get("task"))
  task = datasets.only_task(problems)
  has_letters = task.wording.actions and {p.answer for p in problems} <= set("ABCD")
  if task.lists_actions and not has_letters:
    raise ValueError("hosted needs a planning task, or fixed actions and answers from A to D")
  describe_benchmark(problems)  # Before any request is paid for.
  problems = splits.spread(problems, job.count or len(problems))
  frames = frames or problems[0].art
  if job.mode != "plugin":
    return problems, frames, None
  shipped = f"{task.name}ner" if task.name.endswith("-plan") else f"{task.name}-small"
  drawer = load(job.drawer or shipped).with_task(task)
  if not drawer.processor.draws:
    raise ValueError(f"{job.drawer} learned {drawer.method}, and cannot draw")
  for problem in problems:  # Before any request is paid for.
    with files.located(f"problem {problem.id}"):
      drawer.prompt(problem.frames[0], problem.actions, mission=problem.mission)
  return problems, frames, drawer


def _prediction(outcome: Outcome[Problem, modes.Conversation]) -> dict[str, Any]:
  said = outcome.conversation or modes.Conversation()
  _, plan, status = outcome.problem.definition.outcome_of(said.answer)
  reasoning = [reply.reasoning for reply in said.replies]
  return {
    "id": outcome.problem.id,
    "answer": outcome.problem.answer,
    "predicted": said.answer,
    "failure": outcome.failure,
    "replies": [reply.text for reply in said.replies],
    "actions": said.actions,
    **({"reasoning": reasoning} if any(reasoning) else {}),
    **({"plan": plan, "status": status} if status else {}),
    **({said.fault: True} if said.fault else {}),
  }


FORMAT_VERSION = 1


def summarize(outcomes: Sequence[Outcome[Problem, Conversation]]) -> dict[str, Any]:
  """A failed request is left out. A reply that is cut off, refused or has no answer is wrong."""
  answered = [outcome for outcome in outcomes if outcome.conversation]
  task, problems = outcomes[0].problem.definition, [outcome.problem for outcome in answered]
  answers = [outcome.conversation.answer for outcome in answered if outcome.conversation]
  scores = [task.score(x, task.outcome_of(y)) for x, y in zip(problems, answers, strict=True)]
  talks = [outcome.conversation for outcome in outcomes if outcome.conversation]
  faults = collections.Counter(talk.fault for talk in talks if talk.answer is None)
  right = sum(each["correct"] for each in scores)
  return {
    "format_version": FORMAT_VERSION,
    "count": len(answers),
    "accuracy": right / len(answers) if answers else None,
    "accuracy_interval": wilson_interval(right, len(answers)) if answers else None,
    "unanswered": faults.total(),
    "cut_off": faults["cut_off"],
    "refused": faults["refused"],
    "failed": len(outcomes) - len(answers),
    "default_temperature": any(r.has_default_temperature for t in talks for r in t.replies),
    **describe_benchmark([outcome.problem for outcome in outcomes]),
    **(task.mean_scores(scores) | task.summarize(problems, scores) if scores else {}),
  }
