import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from etils import epath
from scipy import stats

import mvot_jax
from mvot_jax import commands
from mvot_jax.experiments import cli
from mvot_jax.experiments.compare import command
from mvot_jax.experiments.compare.groups import group_runs
from mvot_jax.experiments.compare.runs import read_runs
from mvot_jax.intervals import paired_interval
from mvot_jax.io import outputs
from mvot_jax.training import provenance

ROOT = Path(__file__).parents[2]
PLAIN, WEIGHTED = [0.50, 0.62, 0.71], [0.58, 0.66, 0.80]


@pytest.fixture
def make(tmp_path, fixtures):
  """A run's folder, as a release wrote it, with other flags and answers."""

  def run(name, accuracy, count=100, stored=None, **flags):
    (folder := tmp_path / "runs" / name).mkdir(parents=True)
    for each in ("train.jsonl", "evaluate.settings.json"):
      shutil.copy(fixtures / "v1/run" / each, folder)
    scores = json.loads((fixtures / "v1/run/metrics.json").read_text())
    scores |= {"accuracy": accuracy, "count": count, "scores": {"steps": 10 * accuracy}}
    (folder / "metrics.json").write_text(json.dumps(scores))
    right = np.random.default_rng(int(100 * accuracy)).permutation(count) < round(count * accuracy)
    lines = (json.dumps({"answer": "A", "predicted": "A" if x else None}) for x in right)
    (folder / "predictions.jsonl").write_text("\n".join(lines))
    flags = {"seed": 0, "method": "mvot", "out": folder, **flags}
    (folder / "run.flags").write_text("".join(f"--{k}={v}\n" for k, v in flags.items()))
    if stored:
      outputs.claim(epath.Path(folder), "train", stored, ())
    return folder, right

  return run


@pytest.fixture
def compare(tmp_path, monkeypatch):
  def run(*runs, with_plots=False, **flags):
    with monkeypatch.context() as patch:
      if not with_plots:
        patch.setattr(command, "plot_groups", lambda _: [])
      report = commands.compare(commands.CompareJob(runs=runs, out=tmp_path / "out", **flags))
    paths = Path(report).parent.glob("*.csv")
    return {path.stem: list(csv.DictReader(path.read_text().splitlines())) for path in paths}

  return run


def ends(row, column):
  return [float(row[f"{column}{end}"]) for end in ("", " low", " high")]


def test_means_and_differences_match_scipys_and_the_plots_are_grey(make, compare, tmp_path):
  for seed in range(3):
    make(f"a{seed}", PLAIN[seed], 500, seed=seed)  # Older than the flag, so it had the default.
    make(f"b{2 - seed}", WEIGHTED[seed], 500, seed=seed, change_weight=3.0, log_every=seed + 1)
  found = compare(tmp_path / "runs", tmp_path / "runs/a0", with_plots=True)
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
  wanted = paired_interval(right_a.astype(int) - right_b)
  assert ends(row, "Difference") == pytest.approx([-0.2, *wanted], abs=1e-4)
  roughly = stats.ttest_rel(right_a.astype(float), right_b.astype(float)).confidence_interval()
  assert wanted == pytest.approx(roughly, abs=0.01)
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
  found = compare(*runs, odd, ignore="model", with_plots=True)
  assert (
    found["means"][0]["Seeds"] == "2" and 0.95 < float(found["means"][0]["Accuracy low"]) < 0.97
  )
  assert "loss=&lt;b&gt;" in (tmp_path / "out/report.html").read_text()


@pytest.mark.parametrize("seeds", [1, 3])
def test_runs_that_agree_on_five_problems_leave_the_difference_open(make, compare, tmp_path, seeds):
  for seed in range(seeds):
    make(f"a{seed}", 1.0, 5, seed=seed)
    make(f"b{seed}", 1.0, 5, seed=seed, width=8)
  found = compare(tmp_path / "runs", metrics="accuracy,v_acc,steps")
  accuracy, frames, steps = found["differences"]
  # Five problems miss a kind that makes up 43% of all, one time in twenty or so.
  assert ends(accuracy, "Difference") == pytest.approx([0, -0.4345, 0.4345], abs=1e-4)
  assert frames["Difference high"] == ("0.4345" if seeds > 1 else "")
  assert not steps["Difference high"] and "steps high" not in found["means"][0]


def test_seeds_on_other_problems_are_widened_as_unpaired_shares(make, compare, tmp_path):
  for seed in range(2):
    make(f"a{seed}", 0.6, 5, seed=seed)
    (make(f"b{seed}", 0.8, 5, seed=seed, width=8)[0] / "predictions.jsonl").unlink()
  (row,) = compare(tmp_path / "runs", metrics="accuracy")["differences"]
  assert ends(row, "Difference") == pytest.approx([0.2, -0.3098, 0.6040], abs=1e-3)


def sizes_of_groups(folder, ignored=()):
  return [len(group.runs) for group in group_runs(read_runs(epath.Path(folder)), ignored)]


@pytest.mark.parametrize(
  ("flag", "stored"),
  [
    ("data", lambda x: {"data": x}),
    ("data", lambda x: {"data": "same texts", "contents": x}),
    ("data", lambda x: {"data": {"train": "same", "test": x}}),
    ("data", lambda x: {"settings": {"data": x}}),
    ("mix", lambda x: {"mix": [["maze", {"simulator": None}], ["files", {"data": x}]]}),
    ("model", lambda x: {"base": x}),
    ("hold_out", lambda x: {"hold_out": x}),
    ("wording", lambda x: {"wording": {"instruction": x}}),
    ("tokenizer", lambda x: {"image_tokenizer": x}),
  ],
)
def test_other_contents_at_one_path_make_another_group(make, tmp_path, flag, stored):
  for seed, digest in enumerate("aab"):
    make(f"run{seed}", 0.5, stored=stored(digest), seed=seed, **{flag: "/one/path"})
  assert sizes_of_groups(tmp_path) == [2, 1]
  assert sizes_of_groups(tmp_path, [flag]) == [3]


def test_generated_problems_may_follow_the_seed_and_the_cause_of_a_split_is_told(
  make, compare, tmp_path, capsys
):
  for seed in range(2):
    make(f"drawn/{seed}", 0.5, stored={"data": f"of seed {seed}"}, seed=seed)
    make(f"stored/{seed}", 0.5, stored={"data": f"file {seed}"}, seed=seed, data="a.jsonl")
  assert [row["Seeds"] for row in compare(tmp_path / "runs")["means"]] == ["2", "1", "1"]
  assert "--ignore=data" in capsys.readouterr().out


def test_runs_from_before_the_distances_were_scaled_are_another_group(make, tmp_path):
  make("old", 0.5, seed=0, discrepancy_weight=1.0)
  make("resumed", 0.5, seed=1, discrepancy_weight=1.0, raw_distances=True, unusual_share=0.0)
  make("scaled", 0.5, seed=2, discrepancy_weight=1.0, raw_distances=False)
  assert sizes_of_groups(tmp_path) == [2, 1]


def test_trainers_are_grouped_by_their_sizes_and_rates(lakes, tmp_path):
  def save(name, seed, width=8, rate=1e-3, is_old=False):
    model = mvot_jax.new_model(lakes[:2], width=width, layers=1, heads=2, seed=seed)
    mvot_jax.Trainer(model, None, optax.sgd(rate), tmp_path / name, seed=seed).save()
    if is_old:
      (tmp_path / name / provenance.FILE).unlink()

  save("a", 0)
  save("b", 1, is_old=True)
  save("c", 2, width=16, is_old=True)
  groups = group_runs(read_runs(epath.Path(tmp_path)))
  assert [(x.label, len(x.runs)) for x in groups] == [("mvot, width=8", 2), ("mvot, width=16", 1)]
  save("d", 3, rate=1e-2)
  assert sizes_of_groups(tmp_path) == [1, 1, 1, 1]  # The old run might have had either rate.
  assert sizes_of_groups(tmp_path, ["optimizer"]) == [3, 1]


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
