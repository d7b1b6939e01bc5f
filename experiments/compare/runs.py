"""Reading what runs, evaluations and studies have left in their folders."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import files
from mvot_jax.experiments import launch_record
from mvot_jax.experiments.compare import contents
from mvot_jax.experiments.study import folder as study
from mvot_jax.scoring import metrics
from mvot_jax.training import log, provenance
from mvot_jax.training.trainer import MODEL, REVISION
from mvot_jax.weights import store

_METRICS, _PREDICTIONS = "metrics.json", "predictions.jsonl"
_DEPTH = 4  # Of folders that hold only other runs.
# Digests that change with the seed, where no flags are at hand to say more.
_BY_SEED = ("simulator", "base", outputs.CONTENTS)
_SIZES = {
  "width": "hidden_size",
  "layers": "num_hidden_layers",
  "heads": "num_attention_heads",
  "window": "window",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
  """One model on one task.

  Attributes:
    place: Where it was found.
    label: What a study calls it; else its settings name it.
    settings: Those of its training and its evaluation, as text.
    contents: Digests of what those settings only name, as far as it has recorded them.
    scores: Its `metrics.json`; empty if it has not been evaluated.
    history: Its training log.
    right: For each test problem whether the answer was right, if that is stored.
    problems: A digest of the test problems.
  """

  place: str
  task: str
  seed: str
  label: str = ""
  settings: Mapping[str, str] = dataclasses.field(default_factory=dict)
  contents: Mapping[tuple[str, str], str] = dataclasses.field(default_factory=dict)
  scores: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  history: Sequence[Mapping[str, Any]] = ()
  right: Sequence[bool] = ()
  problems: str = ""


def read_runs(path: epath.Path) -> list[Run]:
  """Of a run, an evaluation, a study, or a folder of those."""
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such folder")
  if path.name in (_METRICS, log.FILE, "model"):
    path = path.parent
  if not path.is_dir() or not (runs := list(_found(path, _DEPTH))):
    raise ValueError(f"{path} holds no run: it has no {_METRICS} of a model, and no {log.FILE}")
  return runs


def of_a_cell(place: str, task: str, variant: str, seed: object, record: study.Record) -> Run:
  """From a study's `test.json`."""
  answers, predicted = (record.get(key, "").split() for key in ("answers", "predicted"))
  return Run(
    place=place,
    task=task,
    seed=str(seed),
    label=variant,
    scores=record,
    history=record["training"].get("curve", ()),
    right=[a == b for a, b in zip(answers, predicted, strict=True)],
    problems=outputs.digest(answers),
  )


def _found(folder: epath.Path, depth: int) -> Iterator[Run]:
  if (folder / "study.settings.json").exists():
    yield from _of_a_study(folder)
  elif (folder / "vq.json").exists():
    return  # A tokenizer has files of the same names.
  elif (folder / _METRICS).exists() or (folder / log.FILE).exists():
    with files.located(folder):
      yield from _of_a_run(folder)
  elif depth:
    for child in sorted(x for x in folder.iterdir() if x.is_dir()):
      yield from _found(child, depth - 1)


def _of_a_study(folder: epath.Path) -> Iterator[Run]:
  for path in sorted(files.glob(folder / study.RESULTS, "*/*/test.json")):
    variant, _, seed = path.parent.name.rpartition("-")
    with files.located(path):
      record = files.read_versioned(path, study.FORMAT_VERSION)
      yield of_a_cell(str(path.parent), path.parent.parent.name, variant, seed, record)


def _of_a_run(folder: epath.Path) -> Iterator[Run]:
  has_scores = (folder / _METRICS).exists()
  scores = files.read_versioned(folder / _METRICS, metrics.FORMAT_VERSION) if has_scores else {}
  asked = launch_record.read(folder, "evaluate") or launch_record.read(folder, "hosted")
  trained = _training_folder(folder, asked.get("model", ""))
  history = log.whole_lines(trained) if trained else []
  settings, digests = _training(trained, history) if trained else ({}, {})
  # A run's own test problems follow from its seed, unless they are the test split of stored data.
  has_test_file = bool(asked.get("data")) or ("data", outputs.CONTENTS) in digests
  seed = settings.get("seed", "")
  if scores.get("sampling") or not trained:  # Else the evaluation's seed changes nothing.
    seed = "/".join(filter(None, [seed, asked.get("seed", "")]))
  settings |= {
    name if not trained else f"evaluate {name}": value
    for name, value in asked.items()
    if name not in ("out", "seed") and not (trained and name == "model")
  }
  for task, each in scores.get("by_task", {"": scores}).items():
    own = folder / task if task else folder
    if each and not 0 <= each["accuracy"] <= 1 <= each["count"]:
      raise ValueError(f"its {_METRICS} has no accuracy")
    tested = _stored(own, "evaluate") or _stored(own, "hosted")
    of_test = contents.of_an_evaluation(tested, each.get("count", 0), has_test_file, not trained)
    yield Run(
      place=str(own),
      task=task or each.get("task") or settings.get("task", "").rpartition(":")[2] or "unnamed",
      seed=seed,
      settings={**settings, **({"method": each["method"]} if "method" in each else {})},
      contents=digests | of_test,
      scores=each,
      history=history,
      right=_right(own),
      problems=tested.get("data", ""),
    )


def _training_folder(folder: epath.Path, model: str) -> epath.Path | None:
  """Its own, or that of the model which it evaluated."""
  named = [epath.Path(model), epath.Path(model).parent] if os.sep in model else []
  return next((each for each in (folder, *named) if (each / log.FILE).exists()), None)


def _training(
  folder: epath.Path, history: Sequence[Mapping[str, Any]]
) -> tuple[dict[str, str], contents.Contents]:
  """The flags of a command's run, or else what a `Trainer` knows its run by; and their contents."""
  stored, record = _stored(folder, "train"), provenance.read(folder)
  digests = contents.of_the_provenance(record, stored.get("base"))
  if flags := launch_record.read(folder, "run") or launch_record.read(folder, "train"):
    if "discrepancy_weight" in flags:
      flags.setdefault("raw_distances", "True")  # As every run had before there was such a flag.
    # The flags say all that there is to say of a command's optimizer.
    digests = {key: digest for key, digest in digests.items() if key[0] != "optimizer"}
    return flags, digests | contents.of_a_command(flags, stored)
  own = {name: x for name, x in stored.items() if name not in (*_BY_SEED, REVISION)}
  if isinstance(own.get("method"), list):
    own["method"], own["context"] = own["method"]
  made = {**_sizes(folder, record), "steps": history[-1]["step"] if history else 0}
  return {name: str(x) for name, x in (own.pop("settings", {}) | made | own).items()}, digests


def _sizes(folder: epath.Path, record: provenance.Record) -> dict[str, Any]:
  """Of a `Trainer`'s model. A run with no provenance has them only in its saved model."""
  known = dict(record.model)
  if not known and (index := folder / MODEL / store.INDEX).exists():
    known = files.read_json(index)
    known["lora_rank"] = known.get("lora", {}).get("rank")
    if (adapter := folder / MODEL / "adapter_config.json").exists():
      known["lora_rank"] = files.read_json(adapter).get("r")
  sizes = {name: known.get("transformer", {}).get(key) for name, key in _SIZES.items()}
  return {name: x for name, x in (sizes | {"lora_rank": known.get("lora_rank")}).items() if x}


def _stored(folder: epath.Path, command: str) -> dict[str, Any]:
  path = folder / f"{command}.settings.json"
  return files.read_versioned(path, outputs.FORMAT_VERSION)["settings"] if path.exists() else {}


def _right(folder: epath.Path) -> list[bool]:
  path = folder / _PREDICTIONS
  lines = [line for _, line in files.read_json_lines(path)] if path.exists() else []
  return [bool(x.get("scores", {}).get("correct", x["predicted"] == x["answer"])) for x in lines]
