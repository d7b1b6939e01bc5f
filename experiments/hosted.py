"""`mvot hosted`: a hosted model answers at once, step by step, or with our drawings."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import datasets, files, sampling
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import get_task
from mvot_jax.evaluation.metrics import accuracy_in_words
from mvot_jax.experiments.arguments import REQUIRED, Arguments
from mvot_jax.hosted import modes, scoring
from mvot_jax.hosted.client import Client, ClientConfig
from mvot_jax.options import check_bounds, option
from mvot_jax.reasoner import Model
from mvot_jax.weights import store

_METRICS, _PREDICTIONS, _REPLIES = _OUTPUTS = ("metrics.json", "predictions.jsonl", "replies")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
  model: str = option(REQUIRED, "The hosted model's name, such as gpt-4o.")
  data: str = option(REQUIRED, "Our dataset (its test split) or the authors' layout (all of it).")
  out: str = option(REQUIRED, "The folder for scores, predictions and cached replies.")
  mode: str = option("direct", "direct, cot, or plugin: it reasons, and --drawer draws each step.")
  drawer: str = option("", "For plugin: one of our models. By default the task's shipped one.")
  task: str = option("", "Which task to take from data that holds several.")
  frames: str = option("", "given or drawn. By default the drawer's kind, or the pictures on disk.")
  count: int = option(0, "Ask about this many problems, evenly spread; 0 for all.", at_least=0)


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("hosted", argv, Flags, ClientConfig)
  flags, config = arguments.over(Flags()), arguments.over(ClientConfig())
  out = epath.Path(flags.out).expanduser()
  client = Client(flags.model, config, out / _REPLIES)
  problems, drawer = _read_inputs(flags)
  task = get_task(problems[0].task)
  settings = {
    **{name: getattr(config, name) for name in ("base_url", "temperature", "max_tokens")},
    "model": flags.model,
    "mode": flags.mode,
    "drawer": drawer and drawer._fingerprint,
    "data": outputs.digest_problems(problems),
  }
  outputs.claim(out, "hosted", settings, _OUTPUTS)

  def converse(problem: Problem) -> modes.Conversation:
    picture, actions = problem.frames[0], problem.actions
    draw = drawer._drawing(picture, actions) if drawer else None
    return modes.converse(flags.mode, task, picture, actions, client.reply, draw)

  with contextlib.closing(client):
    outcomes = scoring.ask_all(problems, converse, config.concurrency)
  scores = {"task": task.NAME, "model": flags.model, "mode": flags.mode}
  scores |= scoring.summarize(outcomes)
  if scores["count"]:  # Else the folder stays free, for the same command with a typo mended.
    files.write_json_lines(out / _PREDICTIONS, map(_prediction, outcomes))
    files.write_json(out / _METRICS, scores)
  _report(scores, outcomes)


def _read_inputs(flags: Flags) -> tuple[list[Problem], Model | None]:
  check_bounds(flags)
  if flags.mode not in modes.MODES:
    raise ValueError(f"unknown mode {flags.mode!r}; choose from {', '.join(modes.MODES)}")
  if flags.drawer and flags.mode != "plugin":
    raise ValueError("--drawer is for --mode=plugin")
  index = store.read_index(flags.drawer) if flags.drawer else {"frames": "drawn"}
  frames = flags.frames or (index.get("frames") if flags.mode == "plugin" else None)
  task = get_task(flags.task).NAME if flags.task else index.get("task")
  problems = datasets.read_problems(flags.data, frames=frames, task=task)
  task, problems = (
    datasets.only_task(problems),
    sampling.spread(problems, flags.count or len(problems)),
  )
  if flags.mode != "plugin":
    return problems, None
  drawer = store.load(flags.drawer or f"{task}-small").with_task(task or "")
  if drawer.method != "mvot":
    raise ValueError(f"{flags.drawer} learned {drawer.method}, and cannot draw")
  for problem in problems:  # Before any request is paid for.
    with files.located(f"problem {problem.id}"):
      drawer._question(problem.frames[0], problem.actions)
  return problems, drawer


def _prediction(outcome: scoring.Outcome) -> dict[str, Any]:
  said = outcome.conversation or modes.Conversation()
  return {
    "id": outcome.problem.id,
    "answer": outcome.problem.answer,
    "predicted": said.answer,
    "failure": outcome.failure,
    "replies": said.replies,
    "actions": said.actions,
  }


def _report(scores: dict[str, Any], outcomes: Sequence[scoring.Outcome]) -> None:
  if scores["count"]:
    print(
      f"{scores['task']}, {scores['mode']}, {accuracy_in_words(scores)}; "
      f"{scores['unanswered']} gave no answer, and count as wrong"
    )
  if cause := next((outcome.failure for outcome in outcomes if outcome.failure), None):
    raise OSError(
      f"{cause}; {scores['failed']} of {len(outcomes)} problems are not scored, and the same "
      "command asks about them again"
    )
