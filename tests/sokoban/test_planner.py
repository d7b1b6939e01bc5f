"""The shipped Sokoban planner, as users run it, and the script that trains it."""

import json

import numpy as np
import pytest

import mvot_jax
from mvot_jax.environments import grid
from mvot_jax.environments.sokoban import art, generator
from mvot_jax.environments.sokoban.rules import Level
from mvot_jax.environments.sokoban.task import TASK
from mvot_jax.experiments import train_sokoban
from mvot_jax.experiments.play.board import Player
from mvot_jax.sampling.centred_sampler import CentredSampler

TWO_CRATES = "######\n#@$ .#\n# $ .#\n######\n"


@pytest.fixture(scope="module")
def planner():
  return mvot_jax.load("sokoban-planner")


def test_it_draws_what_random_moves_lead_to(planner):
  rng = np.random.default_rng(5)
  levels = [generator.random_level(rng) for _ in range(8)]
  with planner.session() as session:
    nodes = [session.root(planner.prompt(art.render(level))) for level in levels]
    for _ in range(15):
      moves = [grid.pick(rng, list(grid.MOVES)) for _ in nodes]
      steps = zip(session.step(nodes, moves), map(Level.after, levels, moves), strict=True)
      nodes, levels = [], []
      for node, level in steps:
        assert TASK.read_state(node.image, [10], "drawn") == level
        assert node.is_terminal == level.is_solved
        if not node.is_terminal:
          nodes.append(node)
          levels.append(level)
  assert len(nodes) > 3


def test_a_second_search_of_a_level_finds_the_same_and_computes_nothing(planner, monkeypatch):
  picture = art.render(Level.from_rows(TWO_CRATES.splitlines()))
  first, answer, asked = mvot_jax.search(planner, picture), CentredSampler._answer, []
  monkeypatch.setattr(CentredSampler, "_answer", lambda x, y: asked.extend(y) or answer(x, y))
  second = mvot_jax.search(planner, picture)
  assert first.plan and (second.plan, second.nodes, asked) == (first.plan, first.nodes, [])


def test_solve_takes_a_level_as_text(mvot, mvot_error, tmp_path):
  (tmp_path / "one.txt").write_text(TWO_CRATES)
  flags = {"model": "sokoban-planner", "search": 500, "out": tmp_path / "out"}
  mvot("solve", image=tmp_path / "one.txt", **flags)
  level = Level.from_rows(TWO_CRATES.splitlines())
  for move in json.loads((tmp_path / "out/trace.json").read_text())["plan"]:
    level = level.after(move)
  assert level.is_solved
  (tmp_path / "two.txt").write_text(f"{TWO_CRATES}\n{TWO_CRATES}")
  assert "holds 2 levels, not one" in mvot_error("solve", image=tmp_path / "two.txt", **flags)


def test_evaluate_reports_a_search_on_a_file_of_levels(mvot, tmp_path):
  (tmp_path / "levels.txt").write_text(f"{TWO_CRATES}\n#####\n#$ .#\n# @ #\n#####\n")
  mvot(
    "evaluate",
    model="sokoban-planner",
    data=tmp_path / "levels.txt",
    search=200,
    out=tmp_path / "out",
  )
  metrics = json.loads((tmp_path / "out/metrics.json").read_text())
  assert (metrics["accuracy"], metrics["solvable"], metrics["reached"]) == (0.5, 1, 1)
  assert "Goals by the size of the search" in (tmp_path / "out/report.html").read_text()


def test_the_page_steers_it_beside_the_true_frame(planner):
  player = Player("sokoban-planner", planner, TASK)
  board = player.steer(player.new_puzzle(seed=0), "left")
  true = TASK.read_state(player.true_frame(board), [10], "drawn")
  assert TASK.read_state(board.node.image, [10], "drawn") == true == board.state.after("left")


@pytest.mark.slow
def test_the_script_learns_from_its_own_search_and_records_the_levels(planner, tmp_path):
  (tmp_path / "one.txt").write_text(TWO_CRATES)
  options = {"model": "sokoban-planner", "search": 500, "generated": 0, "steps": 2, "rate": 1e-4}
  job = train_sokoban.Job(levels=str(tmp_path / "one.txt"), out=str(tmp_path / "out"), **options)
  train_sokoban.run(job)
  trained, (problem,) = mvot_jax.load(job.out), mvot_jax.read_problems(job.levels)
  assert trained.fingerprint != planner.fingerprint
  assert trained.data_record.was_trained_on(problem)
  assert not planner.data_record.was_trained_on(problem)
  # The shipped model draws and stops rightly, so any fault in those examples would show as a loss.
  assert max(trained.history[-1]["cells"], trained.history[-1]["stops"]) < 1e-2
  with pytest.raises(ValueError, match="is not empty"):
    train_sokoban.run(job)
