import json

import numpy as np
import pytest
from etils import epath
from gymnasium_episodes import write_episodes
from PIL import Image

from mvot_jax import read_problems
from mvot_jax.environments import game
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.registry import resolve_task
from mvot_jax.io import image_files

# The paper's Maze example, with walls of our own.
MAZE = {
  "path_id": 0,
  "grid_num": 3,
  "path_locs": [[1, 2], [2, 2], [2, 1], [2, 0], [1, 0], [0, 0]],
  "file_prefix": "maze/grid3/path_0",
  "action_list": ["down-1", "left-1", "left-1", "up-1", "up-1"],
  "candidate_locs": [[0, 0], [0, 2], [1, 0], [1, 1]],
  "maze_info": "TTTTFTFFFTFFFFFTTF",
}


def write_maze(root, encoding="utf-8", **changes):
  (root / "maze").mkdir(exist_ok=True)
  (root / "maze/grid3.json").write_text(json.dumps([MAZE | changes], indent=1), encoding)
  return root


@pytest.mark.parametrize("name", ["maze", "minibehavior", "frozenlake"])
def test_our_dataset_round_trips(name, tmp_path):
  splits = game.generate_dataset(resolve_task(name), 20, seed=0)
  datasets.write_dataset(epath.Path(tmp_path), splits, seed=0)
  assert datasets.read_splits(tmp_path) == splits
  assert read_problems(tmp_path) == splits["test"]

  with pytest.raises(ValueError, match="is one split"):
    datasets.read_splits(tmp_path / "test.jsonl")
  lines = (tmp_path / "test.jsonl").read_text().splitlines()
  (tmp_path / "test.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
  assert read_problems(tmp_path) == splits["test"]
  (tmp_path / "test.jsonl").write_text(lines[0])
  with pytest.raises(ValueError, match="truncated: has 1 of the 2"):
    read_problems(tmp_path)


def test_the_authors_samples(authors_samples):
  mazes = read_problems(authors_samples, task="maze")
  assert "".join(problem.answer for problem in mazes) == "ACABAC"
  assert sum(len(problem.frames) for problem in mazes) == 35
  assert mazes[0].frames[0].shape == (480, 640, 3)
  lakes = read_problems(authors_samples / "frozenlake/level3/data.json", frames="drawn")
  assert "".join(problem.answer for problem in lakes) == "AAABABBABCCC"
  assert sum(len(problem.frames) for problem in lakes) == 47
  assert lakes[6].actions == ("left", "up", "right", "right", "right")
  assert len(read_problems(authors_samples)) == 18


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_spelling_and_byte_order_marks_make_no_difference(encoding, tmp_path):
  (clean,) = read_problems(write_maze(tmp_path))
  spelled = ["Go down.", "LEFT", "left", "Go Up", "up-1"]
  assert read_problems(write_maze(tmp_path, encoding, action_list=spelled)) == [clean]
  assert clean.answer == "A"


@pytest.mark.parametrize(
  ("changes", "cause"),
  [
    (
      {"maze_info": "TTTTFFFFFTFFFFFTTF"},
      r"maze 0: the path goes through a wall: down from \[1, 2\]",
    ),
    ({"action_list": ["jump"]}, "unknown action 'jump'"),
    ({"path_locs": [[1, 2], [0, 0]]}, "path_locs disagrees"),
    ({"candidate_locs": [[0, 1], [0, 2], [1, 0], [1, 1]]}, "has no letter"),
    ({"grid_num": 10**6}, "grid size"),
    ({"action_list": None}, "wrong type"),
  ],
)
def test_a_bad_maze_names_its_fault(changes, cause, tmp_path):
  with pytest.raises(ValueError, match=cause):
    read_problems(write_maze(tmp_path, **changes))


def test_maze_pictures_count_from_one_in_a_renamed_folder(tmp_path):
  (write_maze(tmp_path) / "maze").rename(tmp_path / "copy")
  (tmp_path / "copy/grid3").mkdir()
  for number in range(1, 7):
    Image.new("L", (8, 8), number).save(tmp_path / f"copy/grid3/path_0_{number}.PNG")
  (problem,) = read_problems(tmp_path / "copy", frames="given")
  assert [frame[0, 0, 0] for frame in problem.frames] == [1, 2, 3, 4, 5, 6]


def test_missing_and_truncated_frames(tmp_path):
  write_episodes(tmp_path, 2, sizes=(3,))
  path = tmp_path / "frozenlake/level3/1/1.png"
  path.write_bytes(path.read_bytes()[:200])
  with pytest.raises(ValueError, match=r"1\.png: truncated"):
    read_problems(tmp_path)[1].frames[1]
  path.unlink()
  with pytest.raises(FileNotFoundError, match="frame of level3-1 is missing"):
    read_problems(tmp_path)
  assert len(read_problems(tmp_path, frames="drawn")) == 2
  (tmp_path / "frozenlake/level4").mkdir()
  with pytest.raises(FileNotFoundError, match=r"level4/data\.json"):
    read_problems(tmp_path, frames="drawn")


def test_pictures_are_read_upright_over_white_and_within_the_limit(tmp_path):
  path = epath.Path(tmp_path / "picture.png")
  Image.fromarray(np.array([[[9, 9, 9, 255], [0, 0, 0, 0]]], np.uint8)).save(path)
  assert image_files.read_picture(path).tolist() == [[[9, 9, 9], [255, 255, 255]]]
  sideways = Image.Exif()
  sideways[0x0112] = 6
  Image.new("RGB", (4, 2)).save(path, exif=sideways)
  assert image_files.read_picture(path).shape == (4, 2, 3)
  Image.new("1", (5000, 2)).save(path)
  with pytest.raises(ValueError, match="over the limit"):
    image_files.read_picture(path)
