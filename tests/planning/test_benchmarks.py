"""VSP and VPRL: small copies in their layouts, and the real ones where they are at hand."""

import json
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from PIL import Image

import mvot_jax
from mvot_jax.scoring.metrics import score_trace

LAKES = [["SFH", "FGF", "FFF"], ["GHS", "FHF", "FFF"]]
ROOM = {"level": 5, "start_pos": [2, 4], "printer_pos": [1, 1], "table_pos": [[3, 1], [3, 2]]}


def write_level(level, **texts):
  for number, rows in enumerate(LAKES):
    lines = [f"| Row {n + 1} | {' | '.join(row)} |" for n, row in enumerate(rows)]
    table = "| | Col 1 | Col 2 | Col 3 |\r\n" + "\r\n".join(lines).translate(
      str.maketrans("SGHF", "@*#_")
    )
    for kind, text in {"table": table, **{k: v[number] for k, v in texts.items()}}.items():
      (level / kind).mkdir(parents=True, exist_ok=True)
      (level / kind / f"{number}.txt").write_text(text, "utf-8-sig")
    env = gymnasium.make("FrozenLake-v1", desc=rows, render_mode="rgb_array")
    env.reset()
    (level / "img").mkdir(exist_ok=True)
    Image.fromarray(env.render()).save(level / f"img/{number}.png")


@pytest.fixture
def vsp(tmp_path):
  write_level(tmp_path / "vsp/task-main/maps/level3")
  write_level(tmp_path / "vsp/task4/maps/level_step4", question=["RDUR", "DDLL"], answer="NY")
  return tmp_path / "vsp"


@pytest.fixture
def vprl(tmp_path):
  metas = {"lake": [{"level": 3, "layout": list(map(list, x))} for x in LAKES], "room": [ROOM]}
  for name, of_task in metas.items():
    (tmp_path / "vprl" / name).mkdir(parents=True)
    lines = (json.dumps({"input_state": [], "meta": meta}) for meta in of_task)
    (tmp_path / "vprl" / name / "test_dataset.jsonl").write_text("\n".join(lines))
  return tmp_path / "vprl"


@pytest.fixture
def real():
  if not (path := Path(__file__).parents[3] / "shared/benchmarks").exists():
    pytest.skip("the public benchmarks are not here")
  return path


def test_vsp_is_read_from_any_of_its_folders_with_its_own_pictures(vsp):
  for below in ("", "task-main", "task-main/maps", "task-main/maps/level3"):
    problems = mvot_jax.read_problems(vsp / below, task="frozenlake-plan")
    assert [problem.layout["lake"] for problem in problems] == ["".join(rows) for rows in LAKES]
  for problem, ours in zip(
    problems, mvot_jax.read_problems(vsp, task="frozenlake-plan", frames="gymnasium"), strict=True
  ):
    np.testing.assert_array_equal(problem.with_frames("drawn").frames[0], ours.frames[0])


def test_each_benchmark_has_its_own_rule(vsp, vprl):
  trace = mvot_jax.Trace(steps=(), ending="", answer="x", passes=0, plan=["up", "right", "down"])
  firsts = (mvot_jax.read_problems(path, task="frozenlake-plan")[0] for path in (vsp, vprl))
  assert [score_trace(None, problem, trace)["correct"] for problem in firsts] == [1, 0]


def test_vsps_given_moves_go_on_through_the_goal(vsp, mvot, tmp_path):
  printed = mvot("evaluate", model="frozenlake-small", data=vsp, frames="drawn", out=tmp_path)
  lines = map(json.loads, (tmp_path / "predictions.jsonl").read_text().splitlines())
  assert [(line["answer"], line["predicted"]) for line in lines] == [("N", "Y"), ("Y", "Y")]
  assert "not VSP's own test" in printed


def test_a_model_that_cannot_read_vsps_art_says_how_to_train_one(vsp, mvot_error, tmp_path):
  line = mvot_error("evaluate", model="frozenlake-small", data=vsp, out=tmp_path)
  assert "unlike this model's training pictures" in line and "--art=gymnasium" in line


@pytest.mark.slow
def test_a_model_trained_in_gymnasiums_art_takes_vsps_pictures(
  vsp, vprl, mvot, tmp_path, few_samples
):
  tiny = {"steps": 0, "sizes": 3, "width": 8, "heads": 1, "layers": 1, "out": tmp_path / "run"}
  mvot("train", task="frozenlake-plan", art="gymnasium", hold_out=f"{vsp},{vprl}", **tiny)
  mvot("evaluate", model=tmp_path / "run", data=vsp, out=tmp_path)
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert [scores[x] for x in ("benchmark", "frames", "count", "refused")] == ["VSP", "given", 2, 0]


@pytest.mark.slow
def test_the_shipped_planners_solve_vprls_layouts(vprl, mvot, tmp_path):
  for task, plan in [("frozenlake", 6), ("minibehavior", 5)]:
    printed = mvot("evaluate", model=f"{task}-planner", data=vprl, out=tmp_path / task)
    last = json.loads((tmp_path / task / "predictions.jsonl").read_text().splitlines()[-1])
    assert (last["status"], len(last["plan"]), last["scores"]["shortest"]) == ("planned", plan, 1)
    assert "drawn here" in printed


def test_bad_benchmarks_are_named(vsp, vprl, mvot_error, tmp_path):
  run = {"task": "frozenlake-plan", "out": tmp_path / "out"}
  assert "VSP is a test set" in mvot_error("train", data=vsp, **run)
  both = mvot_error("evaluate", model="frozenlake-planner", data=tmp_path, **run)
  assert "both VSP and VPRL" in both
  (vprl / "room/test_dataset.jsonl").write_text(json.dumps({"input_state": [], "meta": {"a": 1}}))
  (vsp / "task4/maps/level_step4/answer/0.txt").write_text("Y")
  (vsp / "task-main/maps/level3/table/1.txt").write_text("| Row 1 | @ | ? |")
  for path, cause in [
    (vprl / "room", "only FrozenLake and MiniBehavior"),
    (vsp / "task4", "0.txt: the answer is 'Y', but the moves give N"),
    (vsp / "task-main", "1.txt: expected a square Markdown table"),
  ]:
    with pytest.raises(ValueError, match=cause):
      mvot_jax.read_problems(path)
  (vsp / "task-main/maps/level3/img/0.png").unlink()
  with pytest.raises(FileNotFoundError, match=r"0\.png: no such picture"):
    mvot_jax.read_problems(vsp / "task-main")


def test_the_real_vsp(real):
  lakes = mvot_jax.read_problems(real / "vsp/task-main")
  reached = [mvot_jax.replay(lake, lake.definition.baseline_plan(lake)).reached for lake in lakes]
  assert (len(lakes), sum(reached)) == (600, 485)
  redrawn = mvot_jax.read_problems(real / "vsp/task-main", frames="gymnasium")
  for lake, ours in zip(lakes[::50], redrawn[::50], strict=True):
    np.testing.assert_array_equal(lake.frames[0], ours.frames[0])
  assert [x.answer for x in mvot_jax.read_problems(real / "vsp/task4")].count("Y") == 250


def test_the_real_vprls_plans_are_as_long_as_ours(real):
  for file in real.glob("vprl/*/test_dataset.jsonl"):
    theirs = [len(json.loads(line)["input_state"]) - 1 for line in file.read_text().splitlines()]
    assert [len(problem.executed) for problem in mvot_jax.read_problems(file)] == theirs


def test_a_folder_of_several_benchmarks_gives_the_problems_of_each(vsp, vprl, tmp_path):
  lakes = tmp_path / "FrozenLake/3_test"
  (lakes / "table").mkdir(parents=True)
  for kind, name in [("table/0.txt", "table/3_1.txt"), ("img/0.png", "3_1.png")]:
    (lakes / name).write_bytes((vsp / "task-main/maps/level3" / kind).read_bytes())
  found = mvot_jax.read_problems(tmp_path, task="frozenlake-plan", frames="drawn")
  assert {problem.benchmark for problem in found} == {"VSP", "VPRL", "DiffThinker"}
  assert len(mvot_jax.read_problems(tmp_path, task="minibehavior-plan")) == 1
