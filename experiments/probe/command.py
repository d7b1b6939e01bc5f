"""The command: choosing stories, asking about them, and keeping what is finished."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from etils import epath

from mvot_jax.environments.mathworld.stories import MAX_DEPTH, Story, read_stories
from mvot_jax.environments.mathworld.task import draw_test_stories
from mvot_jax.experiments import jobs
from mvot_jax.experiments.hosted import workers
from mvot_jax.experiments.hosted.replies import REPLIES, TokenLimit
from mvot_jax.experiments.hosted.workers import Workers
from mvot_jax.experiments.jobs import REQUIRED, Listed, read_list, read_numbers, to_path
from mvot_jax.experiments.probe import dialogue, prompts, report
from mvot_jax.experiments.probe.backends import BackendFlags, open_model
from mvot_jax.experiments.probe.dialogue import Examiner, Transcript
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option

_RESULTS, _TRANSCRIPTS = "results.jsonl", "transcripts.jsonl"
_OUTPUTS = (_RESULTS, _TRANSCRIPTS, REPLIES, report.REPORT, report.PICTURES, "table1.csv")
_DECODING = ("temperature", "max_tokens", "split_pictures")
_PAPERS_DEPTHS = range(1, 7)
_MAX_COUNT = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeJob(BackendFlags):
  MAIN_FLAGS = (
    *("model", "out", "base_url", "methods", "depths", "count", "seed", "data", "compare"),
    *("temperature", "max_tokens"),
  )

  out: Location = option(REQUIRED, "The folder for results, transcripts and the report.")
  methods: Listed = option("", "Such as cot,text_mm,vis_mm+blank; or paper, text or all.")
  depths: Listed = option("", "Transfers in a story, such as 1,2. By default 1 to 6, or --data's.")
  count: int = option(400, "Stories of each depth.", at_least=1)
  seed: int = option(0, "The same seed gives the same stories and samples.", at_least=0)
  data: Location = option("", "The authors' problem files. By default, generated stories.")
  compare: Listed = option("", "Other models' probe folders, to join this one's tables.")


def probe(job: ProbeJob) -> list[dict[str, Any]]:
  """Tells a model word problems piece by piece, and returns the lines of results.jsonl.

  A folder gathers all that one model was ever asked.
  """
  stories, source = _read_stories(job)
  chosen = prompts.read_arms(read_list(job.methods))
  settings = source | {name: getattr(job, name) for name in _DECODING}
  settings |= {outputs.SAMPLING_SEED: job.seed} if job.temperature else {}
  others = [_compared(to_path(f.strip()), settings) for f in str(job.compare).split(",") if f]
  with exclusive(out := to_path(job.out)), contextlib.ExitStack() as connection:
    limit = TokenLimit.of(out, "probe", job.max_tokens)
    probed = open_model(job, out / REPLIES, limit, connection)
    chosen = chosen or prompts.read_arms(probed.default_methods)
    for arm in chosen:
      probed.check(arm)
    limit.claim(out, "probe", {"model": probed.identity, **settings}, _OUTPUTS)
    jobs.write_flag_file(out, dataclasses.replace(job, methods=list(map(str, chosen))))

    stored = dialogue.read(out / _TRANSCRIPTS) if (out / _TRANSCRIPTS).exists() else []
    done = {(each.method, each.id): each for each in stored}
    settled = {key for key, each in done.items() if _is_settled(each)}
    asked = [(arm, story) for arm in chosen if arm.method != prompts.ORACLE for story in stories]
    asked = [(arm, story) for arm, story in asked if (str(arm), story.id) not in settled]
    wanted = len({*done, *((str(arm), story.id) for arm, story in asked)})
    name = stored[0].model if stored else str(job.model)
    keep = functools.cache(functools.partial(_keep, out))
    examiner = Examiner(name, probed.backend, keep, job.seed if job.temperature else None)

    def examine(pair: tuple[prompts.Arm, Story]) -> None:
      transcript = examiner.examine(*pair)
      done[transcript.method, transcript.id] = transcript

    try:
      outcomes = workers.ask_all(
        asked,
        examine,
        Workers(probed.concurrency),
        kind=lambda pair: (pair[0], pair[1].depth),  # Long ones may overflow a model's context.
      )
    finally:  # After Ctrl-C too.
      connection.close()  # Stories under way ask no more.
      finished, lists_oracle = list(done.copy().values()), prompts.Arm(prompts.ORACLE) in chosen
      _sort(finished, [*dict.fromkeys(each.method for each in stored), *map(str, chosen)])
      missing = wanted - len(finished)
      results = _write(out, finished, others, missing, lists_oracle, limit) if finished else []
  workers.raise_failures(outcomes)
  return results


def _is_settled(transcript: Transcript) -> bool:
  """Any other story is gone through again, which asks only for replies that are not kept."""
  return not any(turn.is_truncated or turn.is_outdated for turn in transcript.turns)


def _read_stories(job: ProbeJob) -> tuple[list[Story], dict[str, Any]]:
  """Also returns what decides which story has which id."""
  depths = read_numbers(job.depths, "depths")
  if job.count > _MAX_COUNT or not set(depths) <= set(range(1, MAX_DEPTH + 1)):
    raise ValueError(f"depths run from 1 to {MAX_DEPTH}, and count to {_MAX_COUNT}")
  if not job.data:
    drawn = (draw_test_stories(depth, job.count, job.seed) for depth in depths or _PAPERS_DEPTHS)
    return [story for of_depth in drawn for story in of_depth], {"seed": job.seed, "data": None}
  given, stories = read_stories(to_path(job.data)), []
  for depth in depths or sorted({story.depth for story in given}):
    if not (of_depth := [story for story in given if story.depth == depth]):
      raise ValueError(f"{job.data}: holds no story of depth {depth}")
    stories += of_depth[: job.count]
  return stories, {"data": outputs.digest(*([s.id, s.sentences, s.question] for s in given))}


def _compared(folder: epath.Path, settings: dict[str, Any]) -> list[Transcript]:
  found = dialogue.read(folder / _TRANSCRIPTS)
  if cause := outputs.difference(folder, "probe", settings):
    print(f"Note that {folder} differs from this run: {cause}")
  return found


def _keep(out: epath.Path, png: bytes) -> str:
  name = f"{report.PICTURES}/{hashlib.sha256(png).hexdigest()[:16]}.png"
  (out / report.PICTURES).mkdir(exist_ok=True)
  (out / name).write_bytes(png)
  return name


def _sort(done: list[Transcript], methods: Sequence[str]) -> None:
  done.sort(key=lambda each: (methods.index(each.method), each.depth, len(each.id), each.id))


def _write(
  out: epath.Path,
  done: list[Transcript],
  others: Sequence[Sequence[Transcript]],
  failed: int,
  lists_oracle: bool,
  limit: TokenLimit,
) -> list[dict[str, Any]]:
  dialogue.write(out / _TRANSCRIPTS, done)
  text, vision = ([each for each in done if each.method == m] for m in ("text_mm", "vis_mm"))
  if (out / _RESULTS).exists():
    lines = files.read_json_lines(out / _RESULTS)
    lists_oracle |= any(line["method"] == prompts.ORACLE for _, line in lines)
  switched = report.switched(prompts.ORACLE, text, vision) if lists_oracle else []
  results = [each.result() for each in (*done, *switched)]
  files.write_json_lines(out / _RESULTS, results)
  series = report.gather([done, *others])
  notes = report.notes(done, others, limit)
  report.write_report(out, series, done, failed, notes)
  print(report.accuracy(series).as_markdown(), end="")
  print(*notes, f"The report is {out / report.REPORT}", sep="\n")
  return results
