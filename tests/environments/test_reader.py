"""The reader on pictures that other libraries draw."""

import io

import numpy as np
import pytest
from matplotlib.figure import Figure
from PIL import Image

import mvot_jax
from mvot_jax.environments import grid
from mvot_jax.environments.reader import network, reading
from mvot_jax.errors import UnfamiliarPictureError
from mvot_jax.experiments import train_reader


def pixels(figure):
  figure.savefig(file := io.BytesIO(), format="png")
  return np.asarray(Image.open(file).convert("RGB"))


def longest(task, size):
  drawn = mvot_jax.draw_problems(task, 6, split="test", sizes=[size])
  return max(drawn, key=lambda problem: len(problem.executed))


def plot_maze(world, has_markers=True, gaps=()):
  axes = (figure := Figure((4, 4))).subplots()
  for cell in grid.cells(world.size):
    for side, to in grid.neighbours(cell):
      if tuple(sorted((cell, to))) not in world.passages and (cell, side) not in gaps:
        centre, along = np.add(cell, to) / 2, np.subtract(to, cell)[::-1] / 2
        axes.plot(*np.transpose([centre - along, centre + along])[::-1], "navy", linewidth=2.5)
  if has_markers:
    axes.plot(*world.start[::-1], "o", color="orange", markersize=12)
    axes.plot(*world.goal[::-1], "*", color="purple", markersize=16)
  axes.invert_yaxis()
  axes.set_axis_off()
  return pixels(figure)


@pytest.fixture(scope="module")
def maze():
  return longest("maze-plan", 7)


def test_the_start_is_named_by_its_colour_its_cell_or_its_side(maze):
  world = maze.states[0].world
  picture, side = plot_maze(world), "left" if world.start[1] < world.goal[1] else "right"
  for start in ("Orange", "{}, {}".format(*world.start), side):
    assert type(world).from_foreign(picture, start) == world
  assert reading.read_line_maze(picture, "purple").start == world.goal
  for start in ("", "green", "9,9", "#zz"):
    with pytest.raises(ValueError, match="name it with --start"):
      reading.read_line_maze(picture, start)


def test_two_gaps_in_the_outer_wall_are_the_ends_of_a_maze_with_no_markers(maze):
  world = maze.states[0].world
  found = reading.read_line_maze(plot_maze(world, False, [((0, 2), "up"), ((6, 4), "down")]), "top")
  assert (found.start, found.goal) == ((0, 2), (6, 4))
  with pytest.raises(ValueError, match="0 markers"):
    reading.read_line_maze(plot_maze(world, False), "top")


def test_solve_saves_what_it_read_from_a_block_maze(mvot, mvot_error, tmp_path):
  problem = longest("grid-plan", 8)
  colours = {"#": (60, 40, 30), ".": (250, 240, 220), "S": (0, 90, 255), "G": (230, 0, 0)}
  cells = np.array([colours[x] for x in problem.layout["cells"]], np.uint8).reshape(8, 8, 3)
  Image.fromarray(cells.repeat(25, 0).repeat(25, 1)).save(image := tmp_path / "maze.jpg")
  flags = {"model": "grid-planner", "image": image, "out": tmp_path / "out"}
  assert "name it with --start" in mvot_error("solve", **flags)
  assert mvot("solve", start="blue", **flags).endswith(f"The plan is {problem.answer}.\n")
  read = np.asarray(Image.open(tmp_path / "out/read.png"))
  np.testing.assert_array_equal(read[:, -len(read) :], problem.frames[0])


def test_a_printed_sudoku_is_read_and_one_with_another_sign_is_refused():
  (problem,) = mvot_jax.draw_problems("sudoku", 1)
  axes = (figure := Figure((5, 5))).subplots()
  for index, digit in enumerate(problem.key):
    row, column = divmod(index, 9)
    axes.text(column, 8 - row, digit.strip("0"), ha="center", va="center_baseline", size=17)
  for edge in range(10):
    for draw in (axes.axhline, axes.axvline):
      draw(edge - 0.5, color="black", linewidth=1 if edge % 3 else 2.5)
  axes.set(xlim=(-0.5, 8.5), ylim=(-0.5, 8.5), title="A puzzle")
  assert "".join(map(str, reading.read_sudoku(pixels(figure)))) == problem.key
  row, column = divmod(problem.key.index("0"), 9)
  axes.text(column, 8 - row, "?", ha="center", va="center_baseline", size=17)
  with pytest.raises(ValueError, match=rf"unsure of the digit in the cell \[{row}, {column}\]"):
    reading.read_sudoku(pixels(figure))


@pytest.mark.parametrize("shape", [(1, 1), (3, 400), (200, 200)])
def test_a_picture_with_no_grid_is_refused(shape):
  noise = np.random.default_rng(0).integers(256, size=(*shape, 3), dtype=np.uint8)
  for picture in (noise, 0 * noise):
    for read in (reading.read_line_maze, reading.read_block_maze):
      with pytest.raises(ValueError, match="the reader"):
        read(picture, "top")
    with pytest.raises(ValueError, match="the reader"):
      reading.read_sudoku(picture)


@pytest.mark.slow
def test_training_teaches_the_network_to_see_walls(optimized):
  weights = train_reader.train(network.LINES, pictures=30, steps=100)
  patches, labels = next(train_reader._examples(network.LINES, np.random.default_rng(5), 1))
  found = network.forward(weights, patches.astype(np.float32)) > 0
  assert np.mean(found[:, 1:5] == labels[:, 1:5]) > 0.9


@pytest.mark.parametrize("margin", [0, 17])
def test_free_cells_at_the_edge_are_kept_though_their_lines_are_faint(margin):
  cells = np.full((10, 10, 3), 255, np.uint8)
  cells[1:9, 4] = cells[1, 1] = cells[8, 8] = 0
  cells[4, 2], cells[5, 7] = (255, 0, 0), (0, 160, 0)
  picture = np.pad(cells.repeat(30, 0).repeat(30, 1), [(0, 1), (0, 1), (0, 0)])
  picture[::30] = picture[:, ::30] = 221
  picture = np.pad(picture, [(margin, margin)] * 2 + [(0, 0)], constant_values=255)
  found = reading.read_block_maze(picture, (4, 2))
  assert (found.size, found.goal, len(found.walls)) == (10, (5, 7), 10)


def test_a_sudoku_that_is_read_with_a_digit_twice_is_refused(monkeypatch):
  monkeypatch.setattr(reading, "read_sudoku", lambda _: np.ones(81, int))
  with pytest.raises(UnfamiliarPictureError, match=r"twice .* cell \[0, 0\]"):
    mvot_jax.load("sudoku-solver").prompt(np.zeros((90, 90, 3), np.uint8))


def corridors(world):
  """Returns a line maze as blocks, with a room in every second cell of every second row."""
  is_wall = np.ones((2 * world.size + 1,) * 2, bool)
  for first, second in world.passages:
    for cell in (np.add(first, first), np.add(first, second), np.add(second, second)):
      is_wall[tuple(cell + 1)] = False
  return is_wall, [tuple(2 * np.array(cell) + 1) for cell in (world.start, world.goal)]


@pytest.mark.parametrize("inset", [0, 6])  # With none, a marker hides the floor under it.
@pytest.mark.parametrize("kind", ["corridors", "scattered"])
def test_a_dark_floor_is_refused_and_its_inverse_is_read(maze, kind, inset):
  is_wall, ends = corridors(maze.states[0].world)
  if kind == "scattered":
    is_wall, ends = np.random.default_rng(0).random((15, 15)) < 0.3, [(2, 3), (11, 12)]
    is_wall[2, 3:13] = is_wall[2:12, 12] = False

  def picture(floor):
    levels = np.where(is_wall, 255 - floor, floor).astype(np.uint8)
    drawn = np.dstack([levels.repeat(24, 0).repeat(24, 1)] * 3)
    for (row, column), colour in zip(ends, [(255, 0, 0), (0, 180, 0)], strict=True):
      drawn[24 * row :, 24 * column :][inset : 24 - inset, inset : 24 - inset] = colour
    return drawn

  found = reading.read_block_maze(picture(floor=245), "red")
  ring = (len(is_wall) - found.size) // 2  # A closed outer wall may pass for a margin.
  inner = is_wall[ring:, ring:][: found.size, : found.size]
  assert ring <= 1 and set(found.walls) == set(map(tuple, np.argwhere(inner)))
  with pytest.raises(UnfamiliarPictureError):
    reading.read_block_maze(picture(floor=10), "red")
