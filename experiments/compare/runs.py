"""Reading what runs, evaluations and studies have left in their folders.

A run's settings only name some things: the data at a path, a model's weights, the user's code. Its
*contents* are digests of those things. Each is keyed by a pair: the flag name that `--ignore` takes
and a label. Digests that depend on the seed, such as those of generated problems, are left out.
"""

import dataclasses
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax.checkpoints import folders
from mvot_jax.experiments import jobs
from mvot_jax.io import files, outputs
from mvot_jax.scoring import metrics
from mvot_jax.training import log, provenance
from mvot_jax.training.provenance import MODEL, REVISION

Contents = dict[tuple[str, str], str]

_METRICS, _PREDICTIONS = "metrics.json", "predictions.jsonl"
_MAX_DEPTH = 4  # Folders are searched for runs down to this depth.
# These digests in a `Trainer`'s settings may change with the seed.
_SEEDED_DIGESTS = ("simulator", "base", outputs.CONTENTS)
_SIZES = {
  "width": "hidden_size",
  "layers": "num_hidden_layers",
  "heads": "num_attention_heads",
  "window": "window",
}
# For each flag that names a file, the stored settings that tell what it held.
_FILE_DIGESTS = {
  "data": ("data", outputs.CONTENTS),
  "model": ("base",),
  "hold_out": ("hold_out",),
  "wording": ("wording",),
  "tokenizer": ("image_tokenizer",),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Run:
  """One model on one task.

  Attributes:
    folder: Where it was found.
    label: Its name in a study. Any other run is named by its settings.
    settings: Those of its training and its evaluation, as text.
    contents: The recorded digests of the data, weights and code that the settings refer to.
    scores: Its `metrics.json`; empty if it has not been evaluated.
    history: Its training log.
    right: For each test problem whether the answer was right, if that is stored.
    problems: A digest of the test problems.
  """

  folder: str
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
  """Reads the runs in the folder of a run, an evaluation or a study, or in a folder of those."""
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such folder")
  if path.name in (_METRICS, log.FILE, "model"):
    path = path.parent
  runs = list(_find_runs(path, _MAX_DEPTH)) if path.is_dir() else []
  if not runs:
    raise ValueError(f"{path} holds no run: it has no {_METRICS} of a model, and no {log.FILE}")
  return runs


def run_from_cell(
  folder: str, task: str, variant: str, seed: object, record: Mapping[str, Any]
) -> Run:
  """Returns the run that a study's `test.json` describes."""
  answers, predicted = (record.get(key, "").split() for key in ("answers", "predicted"))
  return Run(
    folder=folder,
    task=task,
    seed=str(seed),
    label=variant,
    scores=record,
    history=record["training"].get("curve", ()),
    right=[a == b for a, b in zip(answers, predicted, strict=True)],
    problems=outputs.digest(answers),
  )


def _find_runs(folder: epath.Path, depth: int) -> Iterator[Run]:
  if (folder / "study.settings.json").exists():
    yield from _read_study(folder)
  elif (folder / "vq.json").exists():
    return  # A tokenizer has files of the same names.
  elif (folder / _METRICS).exists() or (folder / log.FILE).exists():
    with files.record_errors_at(folder):
      yield from _read_run(folder)
  elif depth:
    for child in sorted(x for x in folder.iterdir() if x.is_dir()):
      yield from _find_runs(child, depth - 1)


def _read_study(folder: epath.Path) -> Iterator[Run]:
  for path in sorted(files.glob(folder / "results", "*/*/test.json")):
    variant, _, seed = path.parent.name.rpartition("-")
    with files.record_errors_at(path):
      record = files.read_versioned(path, metrics.FORMAT_VERSION)
      yield run_from_cell(str(path.parent), path.parent.parent.name, variant, seed, record)


def _read_run(folder: epath.Path) -> Iterator[Run]:
  """Yields one run for each task that the folder's model was scored on."""
  has_scores = (folder / _METRICS).exists()
  scores = files.read_versioned(folder / _METRICS, metrics.FORMAT_VERSION) if has_scores else {}
  asked = jobs.read_flag_file(folder, "evaluate") or jobs.read_flag_file(folder, "hosted")
  trained = _find_training_folder(folder, asked.get("model", ""))
  history = log.read_lines(trained) if trained else []
  settings, digests = _read_training(trained, history) if trained else ({}, {})
  # A run's own test problems follow from its seed, unless they are the test split of stored data.
  has_test_file = bool(asked.get("data")) or ("data", outputs.CONTENTS) in digests
  seed = settings.get("seed", "")
  if scores.get("sampling") or not trained:  # Only then does the evaluation's seed matter.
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
    tested = _read_settings(own, "evaluate") or _read_settings(own, "hosted")
    test_digests = _evaluation_contents(tested, each.get("count", 0), has_test_file, not trained)
    # A group is always named by its method, so a search or a vote is never left unsaid.
    strategy = "".join(f" with {name}={x}" for name, x in each.get("strategy", {}).items())
    yield Run(
      folder=str(own),
      task=task or each.get("task") or settings.get("task", "").rpartition(":")[2] or "unnamed",
      seed=seed,
      settings={**settings, **({"method": each["method"] + strategy} if "method" in each else {})},
      contents=digests | test_digests,
      scores=each,
      history=history,
      right=_read_correctness(own),
      problems=tested.get("data", ""),
    )


def _find_training_folder(folder: epath.Path, model: str) -> epath.Path | None:
  """Returns this folder or the evaluated model's, whichever has a training log, or else None.

  An evaluation takes its flags and its seed from that folder, if it is still there.
  """
  named = [epath.Path(model), epath.Path(model).parent] if os.sep in model else []
  return next((each for each in (folder, *named) if (each / log.FILE).exists()), None)


def _read_training(
  folder: epath.Path, history: Sequence[Mapping[str, Any]]
) -> tuple[dict[str, str], Contents]:
  """Returns a run's settings and their contents. A command's settings are its flags."""
  stored = _read_settings(folder, "train")
  record = provenance.read(folder)
  digests = _provenance_contents(record, stored.get("base"))
  if flags := jobs.read_flag_file(folder, "run") or jobs.read_flag_file(folder, "train"):
    if "discrepancy_weight" in flags:
      flags.setdefault("raw_distances", "True")  # Runs from before this flag had raw distances.
    # A command's flags fully determine its optimizer, so the optimizer's digests are dropped.
    digests = {key: digest for key, digest in digests.items() if key[0] != "optimizer"}
    return flags, digests | _command_contents(flags, stored)
  own = {name: x for name, x in stored.items() if name not in (*_SEEDED_DIGESTS, REVISION)}
  if isinstance(own.get("method"), list):
    own["method"], own["context"] = own["method"]
  made = {**_read_model_sizes(folder, record), "steps": history[-1]["step"] if history else 0}
  return {name: str(x) for name, x in (own.pop("settings", {}) | made | own).items()}, digests


def _read_model_sizes(folder: epath.Path, record: provenance.Record) -> dict[str, Any]:
  """Returns the sizes of a `Trainer`'s model, from its provenance or else its saved model."""
  known = dict(record.model)
  index, adapter = folder / MODEL / folders.INDEX, folder / MODEL / "adapter_config.json"
  if not known and index.exists():
    known = files.read_json(index)
    known["lora_rank"] = known.get("lora", {}).get("rank")
    if adapter.exists():
      known["lora_rank"] = files.read_json(adapter).get("r")
  sizes = {name: known.get("transformer", {}).get(key) for name, key in _SIZES.items()}
  return {name: x for name, x in (sizes | {"lora_rank": known.get("lora_rank")}).items() if x}


def _read_settings(folder: epath.Path, command: str) -> dict[str, Any]:
  path = folder / f"{command}.settings.json"
  return files.read_versioned(path, outputs.FORMAT_VERSION)["settings"] if path.exists() else {}


def _read_correctness(folder: epath.Path) -> list[bool]:
  """Returns whether each stored prediction was right."""
  path = folder / _PREDICTIONS
  lines = [line for _, line in files.read_json_lines(path)] if path.exists() else []
  return [bool(x.get("scores", {}).get("correct", x["predicted"] == x["answer"])) for x in lines]


def _command_contents(flags: Mapping[str, str], stored: Mapping[str, Any]) -> Contents:
  """Returns the contents of the files that a command trained on."""
  stored = {**stored.get("settings", {}), **stored}  # GRPO's are nested.
  found = {(flag, x): stored.get(x) for flag, names in _FILE_DIGESTS.items() for x in names}
  if stored.get("settings") and not stored.get("full_finetune"):
    # This digest covers a new adapter, which depends on the seed. The provenance covers the frozen
    # weights.
    del found["model", "base"]
  found = {key: value for key, value in found.items() if flags.get(key[0])}
  for index, (_, part) in enumerate(stored.get("mix", ())):
    if "simulator" not in part:
      found |= {("mix", f"{index} {name}"): part.get(name) for name in _FILE_DIGESTS["data"]}
  return _to_json_values(found)


def _evaluation_contents(
  stored: Mapping[str, Any], count: int, with_data: bool, with_model: bool
) -> Contents:
  """Returns digests of the evaluated model and data. Only test sets of equal size share a key."""
  found = {("model", "evaluated"): stored.get("model")} if with_model else {}
  if with_data:
    found |= {
      ("data", f"{name} of {count} tests"): stored.get(name) for name in _FILE_DIGESTS["data"]
    }
  return _to_json_values(found)


def _provenance_contents(record: provenance.Record, base: str | None) -> Contents:
  """Returns the fingerprints of the code, the optimizer and the episodes of a run."""
  model = record.model
  found = _to_json_values(
    {("model", "start"): model.get("start"), ("dtype", ""): model.get("dtype")}
  )
  fingerprints = [record.parts, *(entries for _, entries in record.sources)]
  for index, entries in enumerate(fingerprints):
    for path, entry in entries.items():
      names = re.findall(r"\w+", path)
      if entry in (provenance.VARIES, base) or "seed" in names[-1].lower():
        continue
      found[names[0], f"{index} {path} {record.versions_behind(path, entry)}"] = entry
  return found


def _to_json_values(found: Mapping[tuple[str, str], Any]) -> Contents:
  return {key: json.dumps(value, sort_keys=True) for key, value in found.items() if value}
