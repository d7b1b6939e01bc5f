import csv
import dataclasses
import json
import multiprocessing
import os
import re
import shutil
from pathlib import Path

import pytest
from etils import epath
from scipy import stats

from mvot_jax import commands
from mvot_jax.experiments import recipes, training_data
from mvot_jax.experiments.report import published
from mvot_jax.experiments.report.table import Share, Table
from mvot_jax.experiments.study import command, measurements
from mvot_jax.experiments.study.command import run_in_workers
from mvot_jax.experiments.study.designs import DESIGNS, Cell, Scale
from mvot_jax.experiments.study.results import Study

ROOT = Path(__file__).parents[2]
CLAIMS = DESIGNS["claims"]
TINY = {"preset": "quick", "tokens": 20_000, "data_share": 0.006, "probed": 6, "workers": 1}
pytestmark = pytest.mark.usefixtures("one_device", "few_samples")


def table(folder, name):
  return list(csv.DictReader((folder / f"{name}.csv").read_text().splitlines()))


def result(folder, name):
  return json.loads((folder / "results" / f"{name}.json").read_text())


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
  """Making them also shows that stored results still open."""
  folder = shutil.copytree(ROOT / "studies", tmp_path_factory.mktemp("stored") / "studies")
  for preset in ("small", "claims", "language-model"):
    commands.study(commands.StudyJob(preset=preset, cells="", out=folder / preset))
  return folder


def test_the_stored_study_gives_its_report(reports):
  out = reports / "small"
  record = result(out, "frozenlake/cot-0/test")
  pairs = list(zip(record["answers"].split(), record["predicted"].split(), strict=True))
  right = stats.binomtest(sum(a == b for a, b in pairs), len(pairs))
  (row,) = [
    row for row in table(out, "table2") if (row["Task"], row["Method"]) == ("FrozenLake", "CoT")
  ]
  found = [float(row[f"Accuracy{end}"]) for end in ("", " low", " high")]
  assert len(pairs) == 1664
  assert found == pytest.approx([right.statistic, *right.proportion_ci(method="wilson")], abs=1e-4)
  for number in (2, 3, 4, 15, 16):
    assert r"\toprule" in (out / f"table{number}.tex").read_text()
  figures = {path.stem.split("_")[0] for path in (out / "figures").iterdir()}
  assert figures >= {f"figure{number}" for number in range(4, 11)}
  assert 'src="http' not in (out / "report.html").read_text()


def markdown_rows(text):
  head, _, *body = (line.strip("| ").split(" | ") for line in text.splitlines())
  return [dict(zip(head, cells, strict=True)) for cells in body]


@pytest.mark.parametrize(
  ("page", "preset", "tables"), [("study", "claims", 4), ("language_models", "language-model", 3)]
)
def test_the_docs_quote_the_tables_of_the_stored_studies(reports, page, preset, tables):
  docs, out = (ROOT / f"docs/results/{page}.md").read_text(), reports / preset
  docs = docs.partition("## Against transformers")[0]
  stored = [markdown_rows(path.read_text()) for path in out.glob("*.md")]
  quoted = list(map(markdown_rows, re.findall(r"(?:^\|.*\n)+", docs, re.MULTILINE)))
  assert len(quoted) == tables
  for rows in quoted:  # Each is some rows and columns of one stored table.
    assert any(all(any(x.items() <= y.items() for y in whole) for x in rows) for whole in stored)


def test_a_gain_has_the_interval_of_a_paired_test(reports):
  out = reports / "claims"
  scores = {
    variant.label: [result(out, f"frozenlake/{name}-{seed}/test")["v_acc"] for seed in range(8)]
    for name, variant in CLAIMS.variants.items()
    if name in CLAIMS.ablations["discrepancy"].variants
  }
  rows = table(out, "discrepancy_gains")
  assert len(rows) == 3
  for row in rows:
    found = [float(row[f"V-Acc {end}"]) for end in ("low", "high")]
    paired = stats.ttest_rel(scores[row["Method"]], scores["Without L_D"])
    # Even seeds that agree may all have missed a kind of problem.
    count = result(out, "frozenlake/learned-0/test")["count"]
    missed = stats.binomtest(0, count).proportion_ci(method="wilson").high
    (low, high), gain = paired.confidence_interval(), float(row["V-Acc"])
    wanted = min(low, gain - missed * (1 + gain)), max(high, gain + missed * (1 - gain))
    assert found == pytest.approx(wanted, abs=2e-4)


def resolved(flags):
  """Returns all the settings that `mvot train` comes to with these flags, before it reads data."""
  job = commands.TrainJob(**flags, out="unused")
  spec = training_data.find_source(job, {}, "")
  config = recipes.resolve_config(spec.job, {job.task: spec}, {})
  shares = recipes.rare_problem_shares(spec, config, {})
  settings = dataclasses.asdict(spec.job) | config.flags() | shares | {"sizes": flags.get("sizes")}
  return json.loads(json.dumps(settings))


@pytest.mark.parametrize("cell", CLAIMS.cells, ids=str)
def test_the_stored_claims_were_trained_as_the_preset_says(cell):
  stored = result(ROOT / "studies/claims", f"{cell}/test")["training"]["flags"]
  found = resolved(CLAIMS.train_flags(cell))
  # Version 0.2 trained them, with raw distances and with none of the window's recipe by default.
  unnamed = {"raw_distances": True, "unusual_share": 0.0, "restart_share": 0.0}
  plain = resolved({"task": cell.task, "preset": "plain", "method": found["method"]})
  expected = plain | unnamed | stored
  for key in ("preset", "save_every", "curve_problems"):  # These cannot change the model.
    del expected[key], found[key]
  assert found == expected


@pytest.mark.parametrize("name", ["quick", "small"])
def test_every_cell_has_flags_that_go_together(name):
  design = DESIGNS[name]
  for cell in design.cells:
    assert resolved(design.train_flags(cell))["task"] == cell.task


@pytest.mark.slow
def test_a_cell_of_the_claims_trains_and_is_measured(mvot, tmp_path):
  mvot("study", **TINY | {"preset": "claims", "tokens": 300}, cells="maze/direct-0", out=tmp_path)
  record = result(tmp_path, "maze/direct-0/test")
  (row,) = [row for row in table(tmp_path, "table2") if row["Accuracy"]]
  pairs = zip(record["answers"].split(), record["predicted"].split(), strict=True)
  assert float(row["Accuracy"]) == pytest.approx(
    sum(a == b for a, b in pairs) / record["count"], abs=1e-4
  )
  assert "curriculum" in record["priors"]


@pytest.mark.slow
def test_a_cell_trains_once_and_a_lost_result_is_measured_again(mvot, mvot_error, tmp_path):
  flags = {**TINY, "cells": "frozenlake/direct-0", "out": tmp_path}
  assert "23 of 24 cells are still to run" in mvot("study", **flags)
  first, weights = (
    result(tmp_path, "frozenlake/direct-0/test"),
    tmp_path / "runs/frozenlake/direct-0/model/model.safetensors",
  )
  assert (first["count"], first["training"]["flags"]["method"]) == (12, "direct")
  trained_at = weights.stat().st_mtime_ns
  assert "1 of 1" not in mvot("study", **flags)
  (tmp_path / "results/frozenlake/direct-0/test.json").unlink()
  mvot("study", **flags)
  assert (
    result(tmp_path, "frozenlake/direct-0/test") | {"cpu_seconds": first["cpu_seconds"]} == first
  )
  assert weights.stat().st_mtime_ns == trained_at
  # The training's time went with the lost result, and the scoring alone must not pass for it.
  assert "cpu_seconds" not in result(tmp_path, "frozenlake/direct-0/test")
  assert "its tokens is 20000, not 5" in mvot_error("study", **flags | {"tokens": 5})


@pytest.mark.slow
def test_the_measurements_of_a_good_model_say_that_it_is_good(mvot, fixtures, tmp_path, optimized):
  run = tmp_path / "runs/frozenlake/mvot-0"
  flags = {**TINY, "data_share": 0.025, "probed": 12, "out": tmp_path}  # One size of batch.
  mvot("study", cells="", **flags)
  shutil.copytree(fixtures / "v1/model", run / "model")
  mvot("study", cells="frozenlake/mvot-0", **flags)
  assert result(tmp_path, "frozenlake/mvot-0/test")["accuracy"] > 0.9
  assert result(tmp_path, "frozenlake/mvot-0/frames")["v_acc"] > 0.9
  edits = {row["Edit"]: row for row in table(tmp_path, "edits")}
  assert float(edits["replace"]["Follows the edit"]) > 0.6
  assert float(edits["blank"]["Still right"]) < float(edits["blank"]["Right, unedited"])
  assert float(table(tmp_path, "guidance")[0]["Accuracy"]) > 0.8


def test_narrow_training_leaves_larger_and_longer_problems_for_the_test(lakes):
  splits = measurements.narrow_splits(dict.fromkeys(("train", "validation", "test"), lakes))
  groups, longest = (
    measurements.novelty_tests(splits["train"]),
    max(len(p.actions) for p in splits["train"]),
  )
  assert splits["test"] == lakes and splits["validation"] == splits["train"]
  assert [p for p in lakes if groups["within"](p)] == splits["train"]
  assert {p.size for p in lakes if groups["larger"](p)} == {6}
  assert min(len(p.actions) for p in lakes if groups["longer"](p)) > longest
  kinds = measurements.label_layouts(splits)
  assert [p for p, kind in zip(lakes, kinds, strict=True) if kind == f"{p.size}seen"] == splits[
    "train"
  ]


@pytest.mark.parametrize("name", ["quick", "small", "anole-7b"])
def test_every_method_of_a_task_has_the_same_budget(name):
  design = DESIGNS[name]
  compared = [design.train_flags(x) for x in design.cells if x.variant in published.ACCURACY]
  assert len({(x.get("tokens"), x["epochs"]) for x in compared}) == 1
  assert len({(x.get("method"), x.get("discrepancy_weight")) for x in compared}) == 6
  assert len(compared) == (30 if name == "small" else 18)


@pytest.mark.slow
def test_a_new_design_is_only_data(mvot, monkeypatch, tmp_path):
  quick = DESIGNS["quick"]
  design = dataclasses.replace(
    quick,
    scale=Scale(tokens=2000, data_share=0.02, probed=2),
    shared_flags={**quick.shared_flags, "width": 8, "heads": 2, "layers": 1, "validation_rows": 2},
    variants={"narrow_mvot": quick.variants["narrow_mvot"]},
    measurements={"embeddings": "*", "curve": "*"},
    ablations={},
  )
  monkeypatch.setitem(DESIGNS, "own", design)
  assert "still to run" not in mvot("study", preset="own", out=tmp_path, workers=1)
  assert table(tmp_path, "generalization")[0]["Trained up to"].startswith("grid 5")
  figures = {path.stem.split("_")[0] for path in (tmp_path / "figures").iterdir()}
  assert figures == {"figure5", "figure6", "figure9"}


def test_each_stage_starts_from_the_model_of_the_one_before(fixtures, monkeypatch, tmp_path):
  jobs = []

  def train(job):
    jobs.append(job)
    shutil.copytree(fixtures / "v1/model", f"{job.out}/model")

  monkeypatch.setattr(measurements, "train", train)
  monkeypatch.setitem(measurements._MEASUREMENTS, "test", lambda _: ({"count": 1}, None))
  study = Study(DESIGNS["language-model"], epath.Path(tmp_path))
  measurements.run_cell(study, Cell("maze", "third_stage", 0))
  first, second, third = jobs
  assert (first.model, first.seed, first.tokens) == (study.design.scale.model, 0, 520_000)
  assert (str(second.model), second.seed, second.tokens) == (f"{first.out}/model", 1, 330_000)
  assert (str(third.model), third.seed, third.tokens) == (f"{second.out}/model", 2, 700_000)


def test_no_stage_runs_beside_one_that_it_depends_on(monkeypatch, tmp_path):
  waves = []

  def run_in_workers(work, cells, count):
    waves.append([cell.variant for cell in cells])
    return []

  monkeypatch.setattr(command, "run_in_workers", run_in_workers)
  monkeypatch.setattr(measurements, "prepare_data", lambda *_: None)
  job = commands.StudyJob(preset="language-model", workers=2, out=tmp_path)
  study = Study(DESIGNS[job.preset], epath.Path(tmp_path))
  cells = study.design.select_cells("*/third*,*/second*,*/cot*,maze/mvot-0")
  command._run_cells(job, study, cells)
  assert waves == [["cot", "mvot"], ["second_stage", "cot_longer"], ["third_stage"]]


def test_longer_tuning_counts_the_tokens_of_every_stage(reports):
  rows = table(reports / "language-model", "longer_tuning")
  tokens = {row["Method"]: row["Tokens in all"] for row in rows}
  assert tokens["MVoT, second stage"] == "850,000"
  assert tokens["Direct, at a lower rate"] == "1,040,000"
  assert "MVoT" not in tokens
  assert not (reports / "small/longer_tuning.csv").exists()


@pytest.mark.slow
def test_workers_pass_an_error_on_and_stop(tmp_path):
  jobs = [tmp_path / "a", tmp_path / "b", tmp_path / "absent/c"]
  with pytest.raises(FileNotFoundError, match="absent"):
    list(run_in_workers(os.mkdir, jobs, 2))
  assert jobs[0].exists() and not multiprocessing.active_children()


def test_a_table_is_numbers_in_csv_and_escaped_in_latex():
  rows = [{"Method": "L_D & 5%", "Accuracy": Share(0.5, (0.25, 0.75))}, {"Method": "none"}]
  made = Table("name", "Title", "Note.", rows)
  assert made.as_csv().splitlines() == [
    "Method,Accuracy,Accuracy low,Accuracy high",
    "L_D & 5%,0.5,0.25,0.75",
    "none,,,",
  ]
  assert r"$L_D$ \& 5\% & 50.0 (25.0 to 75.0) \\" in made.as_latex()


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"preset": "huge"}, "unknown preset 'huge'"),
    ({"cells": "chess/*"}, "no cell matches 'chess/*'"),
    ({"model": "x"}, "is for --preset=language-model or anole-7b"),
    ({"preset": "anole-7b", "model": "/absent"}, "no such model folder"),
    ({"workers": 2, "coordinator": "auto"}, "leave out --workers"),
    ({"batch_size": -1}, "batch_size must be at least 1"),
    ({"data_share": 2}, "at most 1"),
    ({"workers": -1}, "workers must be at least 0"),
  ],
)
def test_errors(mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("study", out=tmp_path / "out", **flags)
  assert not (tmp_path / "out").exists()
