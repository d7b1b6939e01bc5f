"""Sokoban's rules against a slow and obvious version, and its levels, files and scores."""

import collections
import itertools
import textwrap

import numpy as np
import pytest

import mvot_jax
from mvot_jax.environments import grid
from mvot_jax.environments.formats import datasets, sokoban_levels
from mvot_jax.environments.game import Variety
from mvot_jax.environments.puzzle import Ending
from mvot_jax.environments.sokoban import art, generator, rules, solver
from mvot_jax.environments.sokoban.rules import Level
from mvot_jax.environments.sokoban.task import TASK
from mvot_jax.episode import Text
from mvot_jax.task import Outcome

ONE_PUSH = "#####\n#@$.#\n#   #\n#####\n"
RAGGED = "  ####\n###  #\n#@$ .#\n#  ###\n####\n"
CORNERED = "#####\n#$ .#\n# @ #\n#####\n"


def level_of(text):
  return Level.from_rows(text.splitlines())


def random_levels(count):
  rng = np.random.default_rng(0)
  return [generator.random_level(rng) for _ in range(count)]


def slow_move(rows, move):
  """Moves the characters of a level's text."""
  cells = {(r, c): x for r, row in enumerate(rows) for c, x in enumerate(row)}
  here = next(cell for cell, x in cells.items() if x in "@+")
  ahead = grid.moved(here, move)
  behind = grid.moved(ahead, move)
  if cells[ahead] == "#" or (cells[ahead] in "$*" and cells[behind] in "#$*"):
    return rows
  if cells[ahead] in "$*":
    cells[behind] = "*" if cells[behind] == "." else "$"
  cells[ahead] = "+" if cells[ahead] in ".*" else "@"
  cells[here] = "." if cells[here] == "+" else " "
  return ["".join(cells[r, c] for c in range(len(rows))) for r in range(len(rows))]


def slow_is_solvable(rows):
  queue, seen = collections.deque([rows]), {tuple(rows)}
  while queue:
    if "$" not in "".join(rows := queue.popleft()):
      return True
    for after in (slow_move(rows, move) for move in grid.MOVES):
      if tuple(after) not in seen:
        seen.add(tuple(after))
        queue.append(after)
  return False


def score(text, plan):
  level = level_of(text)
  return TASK.score(TASK.problem(level, level.size), Outcome(", ".join(plan), plan))


def test_moves_agree_with_moving_the_characters():
  rng, kinds = np.random.default_rng(1), collections.Counter()
  for level in random_levels(30):
    for move in rng.choice(list(grid.MOVES), 40):
      after = level.after(move)
      assert after.rows() == slow_move(level.rows(), move)
      kinds[after == level, after.crates == level.crates] += 1
      level = after
  assert len(kinds) == 3 and min(kinds.values()) > 20


def test_generated_levels_are_solved_by_the_solvers_plan():
  for level in random_levels(30):
    rows, plan = level.rows(), solver.solve(level).plan
    for move in plan:
      assert "$" in "".join(rows)
      rows = slow_move(rows, move)
    assert plan and "$" not in "".join(rows)


def test_the_solver_says_no_path_only_where_a_full_search_does():
  rng, endings = np.random.default_rng(2), set()
  for _ in range(40):
    cells = "".join(rng.permutation(list("@$$..#          ")))
    level = Level.from_rows(["#" * 6, *(f"#{cells[n : n + 4]}#" for n in range(0, 16, 4)), "#" * 6])
    endings.add(ending := solver.solve(level).ending)
    assert (ending is Ending.SOLVED) == slow_is_solvable([x[:6] for x in level.rows()[:6]])
  assert endings == {Ending.SOLVED, Ending.NO_PATH}


def test_shortest_walks_drop_detours_and_keep_the_pushes():
  plan = ["down", "left", "right", "left", "up", "right"]
  assert solver.with_shortest_walks(level_of(ONE_PUSH), plan) == ("right",)


def test_turned_and_played_levels_share_a_split_key_and_other_maps_do_not():
  small = ["######", "#@$ .#", "# $. #", "######"]
  copies = small, small[::-1], [row[::-1] for row in small], ["#" + row for row in small]
  assert len({Level.from_rows(rows).map_key() for rows in copies}) == 1
  levels = random_levels(10)
  for level in levels:
    played = itertools.accumulate(solver.solve(level).plan, Level.after, initial=level)
    turned = map(Level.from_board, rules.symmetries(level.board()))
    assert {each.map_key() for each in (*played, *turned)} == {level.map_key()}
  assert len({level.map_key() for level in levels}) == 10


def test_a_picture_reads_back_as_its_level():
  for level in [*random_levels(3), level_of("#" * 12 + "\n#+*$" + " " * 7 + "#\n" + "#" * 12)]:
    assert TASK.read_state(art.render(level), (), "drawn") == level
  assert TASK.read_state(np.zeros((320, 320, 3), np.uint8), (), "drawn") is None


def test_a_plan_counts_if_it_solves_the_level_within_120_moves():
  assert score(ONE_PUSH, ["right"]) == {"correct": 1, "reached": 1, "illegal": 0}
  assert score(ONE_PUSH, ["up"] * 119 + ["right"]) == {"correct": 1, "reached": 1, "illegal": 1}
  assert not score(ONE_PUSH, ["up"] * 120 + ["right"])["correct"]
  assert not score(ONE_PUSH, ["down"])["correct"]
  assert TASK.problem(level_of(CORNERED), 10).answer == "no path"


def test_a_level_that_is_too_hard_for_the_solver_is_still_scored(monkeypatch, tmp_path):
  monkeypatch.setattr(solver, "solve", lambda _: (Ending.TOO_MANY_STATES, None))
  monkeypatch.setattr(TASK, "_solutions", {})
  problem = TASK.problem(level_of(ONE_PUSH), 10)
  assert TASK.true_episode(problem).answer is None
  (tmp_path / "train.txt").write_text(ONE_PUSH)
  (tmp_path / "test.txt").write_text(RAGGED)
  assert [len(datasets.read_splits(tmp_path)[split]) for split in ("train", "test")] == [0, 1]
  assert score(ONE_PUSH, ["right"])["correct"]


def test_training_shows_blocked_moves_and_never_teaches_their_words():
  rng, bumps = np.random.default_rng(0), 0
  for _ in range(5):
    problem = TASK.generate_for_training(rng, 10, Variety(), ())
    words = [x for x in TASK.true_episode(problem).trace if isinstance(x, Text)]
    moved = [a != b for a, b in itertools.pairwise(problem.states)]
    assert [x.generated for x in words] == [*moved, True] and problem.states[-1].is_solved
    bumps += moved.count(False)
  assert bumps > 5


@pytest.mark.parametrize(
  "saved",
  [
    lambda text: text,
    lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    lambda text: text.replace("\n", "  \r").rstrip(),
    lambda text: text.replace(" ", "-"),
    lambda text: "##########\n\n# my own levels\n\n" + text,
    lambda text: "#################\n# me@my.set 1.0 #\n#################\n\n" + text,
    lambda text: text.replace("; 0", "### Level 1 ###").replace("; 1", "#2#"),
    lambda text: text.replace(".#\n", ".# ; a note\n"),
    lambda text: textwrap.indent(text, " " * 8),
    lambda text: textwrap.indent(text, "\t"),
    lambda text: text.replace(" ", "\N{NO-BREAK SPACE}"),
  ],
)
def test_files_as_people_save_them_give_the_same_levels(saved, tmp_path):
  text = f"; 0\n{ONE_PUSH}Title: Café\n\n; 1\n{RAGGED}"
  (tmp_path / "mine.TXT").write_bytes(saved(text).encode())
  for path in (tmp_path, tmp_path / "mine.TXT"):
    found = [problem.states[0] for problem in mvot_jax.read_problems(path)]
    assert found == [level_of(ONE_PUSH), level_of(RAGGED)]


def test_a_title_in_another_encoding_does_not_matter_and_utf16_is_named(tmp_path):
  path, text = tmp_path / "old.sok", f"Author: Müller\n{ONE_PUSH}"
  path.write_text(text, "cp1252")
  assert [problem.states[0] for problem in mvot_jax.read_problems(path)] == [level_of(ONE_PUSH)]
  path.write_text(f"Уровень 1\n{ONE_PUSH}", "utf-16")
  with pytest.raises(ValueError, match="UTF-8"):
    mvot_jax.read_problems(path)


def test_a_banner_in_a_text_is_no_level_and_a_sokoban_file_needs_one(tmp_path):
  (tmp_path / "README.txt").write_text("########\n# data #\n########\n")
  assert not sokoban_levels.find(tmp_path)
  (tmp_path / "packed.sok").write_text("5#|#@$.#|5#")
  with pytest.raises(ValueError, match="holds no level that is drawn row by row"):
    mvot_jax.read_problems(tmp_path)


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    (ONE_PUSH.replace("@", " "), "line 2: the level has 0 keepers"),
    (ONE_PUSH.replace(".", "$"), "2 crates for 0 targets"),
    (ONE_PUSH.replace("#   #", "#    "), "do not close it in"),
    (ONE_PUSH.replace("#   #", "# x #"), "row 3 has 'x'"),
    ("#" * 70 + "\n#@$.#\n#####", "at most 64 cells"),
  ],
)
def test_a_broken_level_is_refused_with_its_place(text, cause, tmp_path):
  (tmp_path / "bad.txt").write_text("; 0\n" + text)
  with pytest.raises(ValueError, match=cause):
    mvot_jax.read_problems(tmp_path / "bad.txt")


@pytest.mark.parametrize("test", ["test", "eval", "heldout"])
def test_folders_name_the_splits_and_a_test_map_is_kept_out_of_training(test, tmp_path):
  first, second, third = random_levels(3)
  mirrored = Level.from_board(third.board()[::-1])
  for name, levels in {"train": [first, mirrored], "valid": [second], test: [third]}.items():
    (tmp_path / name).mkdir()
    (tmp_path / name / "000.txt").write_text("\n\n".join("\n".join(x.rows()) for x in levels))
  splits = {name: [x.states[0] for x in xs] for name, xs in datasets.read_splits(tmp_path).items()}
  assert splits == {"train": [first], "validation": [second], "test": [third]}
  assert [x.states[0] for x in mvot_jax.read_problems(tmp_path)] == [third]


def test_a_generated_dataset_comes_back(tmp_path):
  problems = mvot_jax.draw_problems("sokoban-plan", 3, split="test")
  datasets.write_dataset(tmp_path, {"train": [], "validation": [], "test": problems}, 0)
  assert mvot_jax.read_problems(tmp_path) == problems
