"""`mvot probe`: choosing stories, asking about them, and keeping what is finished."""

import contextlib
import dataclasses
import functools
import hashlib
from collections.abc import Sequence
from typing import Any

from etils import epath

from mvot_jax.environments.mathworld.stories import MAX_DEPTH, Story, read_stories
from mvot_jax.environments.mathworld.task import generate_test_stories
from mvot_jax.experiments.hosted.replies import REPLIES, TokenLimit
from mvot_jax.experiments.hosted.workers import ask_all, raise_failures
from mvot_jax.experiments.jobs import (
  REQUIRED,
  Listed,
  read_list,
  read_numbers,
  to_path,
  write_flag_file,
)
from mvot_jax.experiments.probe import report
from mvot_jax.experiments.probe.backends import BackendFlags, open_model
from mvot_jax.experiments.probe.dialogue import (
  Examiner,
  Transcript,
  read_transcripts,
  write_transcripts,
)
from mvot_jax.experiments.probe.prompts import ORACLE, Arm, read_arms
from mvot_jax.experiments.report.writer import REPORT
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.options import option

_RESULTS, _TRANSCRIPTS, _IMAGES = "results.jsonl", "transcripts.jsonl", "pictures"
_OUTPUTS = (_RESULTS, _TRANSCRIPTS, REPLIES, REPORT, _IMAGES, "table1.csv")
_DECODING_FLAGS = ("temperature", "max_tokens", "split_pictures")
_PAPER_DEPTHS = range(1, 7)
_MAX_COUNT = 10_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class ProbeJob(BackendFlags):
  """The flags of `mvot probe`."""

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
  """Puts word problems to a model, writes a report, and returns the lines of results.jsonl.

  Results accumulate in the folder over all runs of one model.
  """
  stories, settings = _choose_stories(job)
  arms = read_arms(read_list(job.methods))
  settings |= {name: getattr(job, name) for name in _DECODING_FLAGS}
  if job.temperature:
    settings[outputs.SAMPLING_SEED] = job.seed
  folders = [to_path(name.strip()) for name in str(job.compare).split(",") if name]
  others = [_read_other_run(folder, settings) for folder in folders]
  out = to_path(job.out)
  with outputs.lock_folder(out), contextlib.ExitStack() as connection:
    limit = TokenLimit.read(out, "probe", job.max_tokens)
    probed = open_model(job, out / REPLIES, limit, connection)
    arms = arms or read_arms(probed.default_methods)
    for arm in arms:
      probed.check_arm(arm)
    limit.claim_folder(out, "probe", {"model": probed.identity, **settings}, _OUTPUTS)
    write_flag_file(out, dataclasses.replace(job, methods=list(map(str, arms))))

    stored = read_transcripts(out / _TRANSCRIPTS) if (out / _TRANSCRIPTS).exists() else []
    done = {(each.method, each.id): each for each in stored}
    final = {key for key, each in done.items() if _is_final(each)}
    pending = [(arm, story) for arm in arms if arm.method != ORACLE for story in stories]
    pending = [(arm, story) for arm, story in pending if (str(arm), story.id) not in final]
    total = len({*done, *((str(arm), story.id) for arm, story in pending)})
    name = stored[0].model if stored else str(job.model)
    save_png = functools.cache(functools.partial(_save_png, out))
    examiner = Examiner(name, probed.backend, save_png, job.seed if job.temperature else None)

    def examine(pair: tuple[Arm, Story]) -> None:
      transcript = examiner.examine(*pair)
      done[transcript.method, transcript.id] = transcript

    try:
      # Long stories may overflow a model's context, so each depth of an arm fails on its own.
      outcomes = ask_all(pending, examine, probed.workers, lambda pair: (pair[0], pair[1].depth))
    finally:  # What is finished is written after Ctrl-C too.
      connection.close()  # Stories that are in progress can make no more requests.
      methods = [*dict.fromkeys(each.method for each in stored), *map(str, arms)]
      finished = sorted(
        done.copy().values(), key=lambda t: (methods.index(t.method), t.depth, len(t.id), t.id)
      )
      results = []
      if finished:
        write_transcripts(out / _TRANSCRIPTS, finished)
        results = _write_results(out / _RESULTS, finished, Arm(ORACLE) in arms)
        report.write_report(out, finished, others, total - len(finished), limit)
  raise_failures(outcomes)
  return results


def _choose_stories(job: ProbeJob) -> tuple[list[Story], dict[str, Any]]:
  """Returns the stories to ask about, and the settings that decide which story has which id."""
  depths = read_numbers(job.depths, "depths")
  if job.count > _MAX_COUNT or not set(depths) <= set(range(1, MAX_DEPTH + 1)):
    raise ValueError(f"depths run from 1 to {MAX_DEPTH}, and count to {_MAX_COUNT}")
  stories = []
  if not job.data:
    for depth in depths or _PAPER_DEPTHS:
      stories += generate_test_stories(depth, job.count, job.seed)
    return stories, {"seed": job.seed, "data": None}
  given = read_stories(to_path(job.data))
  for depth in depths or sorted({story.depth for story in given}):
    of_depth = [story for story in given if story.depth == depth]
    if not of_depth:
      raise ValueError(f"{job.data}: holds no story of depth {depth}")
    stories += of_depth[: job.count]
  return stories, {"data": outputs.digest(*([s.id, s.sentences, s.question] for s in given))}


def _read_other_run(folder: epath.Path, settings: dict[str, Any]) -> list[Transcript]:
  """Returns the transcripts of a run to compare with, and warns if its settings differ."""
  transcripts = read_transcripts(folder / _TRANSCRIPTS)
  if cause := outputs.describe_difference(folder, "probe", settings):
    print(f"Note that {folder} differs from this run: {cause}")
  return transcripts


def _is_final(transcript: Transcript) -> bool:
  """Returns whether a stored transcript can be kept. A truncated or outdated one is asked again."""
  return not any(turn.is_truncated or turn.is_outdated for turn in transcript.turns)


def _save_png(out: epath.Path, png: bytes) -> str:
  """Saves an image under its hash, and returns its path within `out`."""
  name = f"{_IMAGES}/{hashlib.sha256(png).hexdigest()[:16]}.png"
  (out / _IMAGES).mkdir(exist_ok=True)
  (out / name).write_bytes(png)
  return name


def _write_results(
  path: epath.Path, transcripts: Sequence[Transcript], add_oracle: bool
) -> list[dict[str, Any]]:
  """Writes and returns a line for each story. Oracle lines are kept if the file already has any."""
  if path.exists():
    add_oracle |= any(line["method"] == ORACLE for _, line in files.read_json_lines(path))
  oracle = report.apply_switch(ORACLE, transcripts) if add_oracle else []
  results = [each.result_record() for each in (*transcripts, *oracle)]
  files.write_json_lines(path, results)
  return results
