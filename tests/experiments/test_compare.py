import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from mvot_jax import commands
from mvot_jax.experiments import cli

ROOT = Path(__file__).parents[2]
PLAIN, WEIGHTED = [0.50, 0.62, 0.71], [0.58, 0.66, 0.80]


@pytest.fixture
def make(tmp_path, fixtures):
  """A run's folder, as a release wrote it, with other flags and answers."""

  def run(name, accuracy, **flags):
    (folder := tmp_path / "runs" / name).mkdir(parents=True)
    for each in ("train.jsonl", "evaluate.settings.json"):
      shutil.copy(fixtures / "v1/run" / each, folder)
    scores = json.loads((fixtures / "v1/run/metrics.json").read_text())
    scores |= {"accuracy": accuracy, "count": 100, "scores": {"steps": 10 * accuracy}}
    (folder / "metrics.json").write_text(json.dumps(scores))
    right = np.random.default_rng(int(100 * accuracy)).permutation(100) < round(100 * accuracy)
    lines = (json.dumps({"answer": "A", "predicted": "A" if x else None}) for x in right)
    (folder / "predictions.jsonl").write_text("\n".join(lines))
    flags = {"seed": 0, "method": "mvot", "out": folder, **flags}
    (folder / "run.flags").write_text("".join(f"--{k}={v}\n" for k, v in flags.items()))
    return folder, right

  return run


@pytest.fixture
def compare(tmp_path):
  def run(*runs, **flags):
    report = commands.compare(commands.CompareJob(runs=runs, out=tmp_path / "out", **flags))
    paths = Path(report).parent.glob("*.csv")
    return {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in paths}

  return run


def ends(row, column):
  return [float(row[f"{column}{end}"]) for end in ("", " low", " high")]


def test_means_and_differences_match_scipys_and_the_plots_are_grey(make, compare, tmp_path):
  for seed in range(3):
    make(f"a{seed}", PLAIN[seed], seed=seed)  # Older than the flag, so it had the default.
    make(f"b{2 - seed}", WEIGHTED[seed], seed=seed, change_weight=3.0, log_every=seed + 1)
  found = compare(tmp_path / "runs", tmp_path / "runs/a0")
  assert [(x["Group"], x["Seeds"]) for x in found["means"]] == [
    ("mvot", "3"),
    ("mvot, change_weight=3.0", "3"),
  ]
  wanted = stats.ttest_1samp(PLAIN, 0).confidence_interval()
  assert ends(found["means"][0], "Accuracy") == pytest.approx([np.mean(PLAIN), *wanted], abs=1e-4)
  paired = [0.07, *stats.ttest_rel(WEIGHTED, PLAIN).confidence_interval()]
  gaps = {row["Metric"]: ends(row, "Difference") for row in found["differences"]}
  assert gaps["Accuracy"] == pytest.approx(paired, abs=1e-4)
  assert gaps["steps"] == pytest.approx(10 * np.array(paired), abs=1e-4)
  assert r"change\_weight=3.0" in (tmp_path / "out/means.tex").read_text()
  figures = sorted((tmp_path / "out/figures").iterdir())
  assert [x.name for x in figures] == [
    f"{x}.{y}" for x in ("accuracy", "loss_by_step") for y in ("pdf", "svg")
  ]
  assert figures[0].read_bytes().startswith(b"%PDF") and b"/Type3" not in figures[0].read_bytes()
  colours = re.findall(
    r"(?:fill|stroke): #(..)(..)(..)", figures[1].read_text() + figures[3].read_text()
  )
  assert colours and all(len(set(colour)) == 1 for colour in colours)


def test_single_runs_are_paired_by_problem_and_a_baseline_can_be_named(make, compare):
  (a, right_a), (b, right_b) = make("a", 0.5), make("b", 0.7, width=8)
  found = compare(a, b, baseline=b, metrics="accuracy")
  (row,) = found["differences"]
  assert (row["Minus"], row["Pairs"]) == ("mvot, width=8", "100 problems")
  wanted = stats.ttest_rel(right_a.astype(float), right_b.astype(float)).confidence_interval()
  assert ends(row, "Difference") == pytest.approx([-0.2, *wanted], abs=1e-4)
  wilson = stats.binomtest(50, 100).proportion_ci(method="wilson")
  assert ends(found["means"][0], "Accuracy") == pytest.approx([0.5, *wilson], abs=1e-4)
  (b / "evaluate.settings.json").unlink()
  assert compare(a, b, metrics="accuracy")["differences"][0]["Pairs"] == "none"
  assert "differences" not in compare(a)


def test_seeds_that_agree_leave_the_doubt_of_the_test_set_and_names_stay_text(
  make, compare, tmp_path
):
  runs = [make(f"a{x}", 1.0, seed=x, model=f"base{x}")[0] for x in range(2)]
  odd = make("odd", 0.5, loss="<b>$\\x$.py:f")[0]
  found = compare(*runs, odd, ignore="model")
  assert (
    found["means"][0]["Seeds"] == "2" and 0.95 < float(found["means"][0]["Accuracy low"]) < 0.97
  )
  assert "loss=&lt;b&gt;" in (tmp_path / "out/report.html").read_text()


def test_a_repeated_seed_starts_another_group(make, compare):
  runs = [make(f"{x}-{seed}", 0.5, seed=seed)[0] for x in ("old", "new") for seed in range(2)]
  assert [(x["Group"][-6:], x["Seeds"]) for x in compare(*runs)["means"]] == [
    ("old-*)", "2"),
    ("new-*)", "2"),
  ]


def test_it_reads_what_releases_stored(compare, fixtures):
  found = compare(fixtures / "v1/run", fixtures / "v1/hosted", ROOT / "studies/small")
  stored = json.loads((fixtures / "v1/run/metrics.json").read_text())
  assert len(found["runs"]) == 38
  assert float(found["runs"][0]["Accuracy"]) == pytest.approx(stored["accuracy"], abs=1e-4)
  (row,) = [
    x for x in found["means"] if (x["Task"], x["Group"], x["Seeds"]) == ("maze", "mvot", "3")
  ]
  assert float(row["Accuracy"]) == pytest.approx(0.965, abs=1e-3)


def test_errors(make, tmp_path, capsys):
  (a, _), (b, _), (broken, _) = make("a", 0.5), make("b", 0.6), make("broken", 0.5, width=8)
  (broken / "metrics.json").write_text('{"format_version": 1, "psnr": 30}')
  (empty := tmp_path / "empty").mkdir()
  cases = {
    "one or more runs": [],
    "no such folder": [tmp_path / "absent"],
    "holds no run": [empty],
    "accuracy": [broken],
    "none of these runs": [a, "--baseline=cot"],
    "no run has a number named 'speed'": [a, "--metrics=speed"],
    "no setting of these runs": [a, "--ignore=colour"],
    "holds another run": [a, f"--out={b}"],
  }
  (b / "report.html").write_text("Its own.")
  for cause, given in cases.items():
    assert cli.main(["compare", f"--out={tmp_path}/out", *map(str, given)]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line and not (tmp_path / "out/report.html").exists()
