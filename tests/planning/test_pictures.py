"""Pictures that people draw otherwise than we do, and the replay of a plan on their cells."""

import dataclasses
import functools
import io

import numpy as np
import pytest
from PIL import Image, ImageOps

import mvot_jax
from mvot_jax.environments import grid
from mvot_jax.environments.art import mosaic
from mvot_jax.environments.frozenlake.art import tile
from mvot_jax.environments.frozenlake.planning import Lake
from mvot_jax.environments.grid_world import Scene, read_world, render
from mvot_jax.environments.maze.art import planning_tile
from mvot_jax.environments.maze.rules import walls_of
from mvot_jax.environments.minibehavior.planning import Room
from mvot_jax.environments.plan_task import as_answer
from mvot_jax.environments.registry import resolve_task
from mvot_jax.sampling import checks
from mvot_jax.sequences import methods
from mvot_jax.task import Outcome

LAKES, MAZES, ROOMS = (resolve_task(f"{x}-plan") for x in ("frozenlake", "maze", "minibehavior"))
load = functools.cache(mvot_jax.load)


def codes_given(model, picture):
  return model.prompt(picture).prompt[-1].codes


def with_fewer_strokes(world, rng):
  """Draws a maze with gaps in its outer wall, and half of its inner walls in one cell only."""
  walls = {cell: list(sides) for cell, sides in walls_of(world.size, world.passages).items()}
  for cell, sides in walls.items():
    for side in list(sides):
      beyond = grid.moved(cell, side)
      is_outer = beyond not in walls
      can_go = is_outer or grid.move_between(beyond, cell) in walls[beyond]
      if can_go and rng.random() < (0.2 if is_outer else 0.3):
        sides.remove(side)
  tiles = [
    planning_tile(tuple(sides), cell == world.goal, cell == world.start)
    for cell, sides in walls.items()
  ]
  return mosaic(tiles, world.size)


def as_screenshot(picture):
  image = Image.fromarray(picture).resize((2 * len(picture),) * 2, Image.Resampling.BICUBIC)
  ImageOps.expand(image, (30, 9, 12, 20), "white").save(saved := io.BytesIO(), "JPEG", quality=85)
  return Image.open(saved)


@pytest.mark.parametrize("task", [LAKES, MAZES, ROOMS], ids=lambda task: task.name)
def test_a_generated_picture_reads_as_its_world_and_keeps_its_codes(task):
  model = load(f"{task.name}ner")
  for problem in mvot_jax.draw_problems(task.name, 12, seed=3):
    picture = problem.frames[0]
    assert read_world(task.game.world, picture, [problem.size]) == problem.states[0].world
    assert read_world(task.game.world, 255 - picture, [problem.size]) is None
    codes = model.image_tokenizer.encode_frame(picture)
    np.testing.assert_array_equal(codes_given(model, picture), codes)


@pytest.mark.parametrize(("saved", "count"), [(np.asarray, 20), (as_screenshot, 3)])
def test_a_maze_with_gaps_and_thin_walls_is_given_as_the_closed_one(saved, count):
  model, rng = load("maze-planner"), np.random.default_rng(0)
  for problem in mvot_jax.draw_problems("maze-plan", count, sizes=[4, 5, 6]):
    picture, clean = with_fewer_strokes(problem.states[0].world, rng), problem.frames[0]
    assert not np.array_equal(picture, clean)
    wanted = model.image_tokenizer.encode_frame(clean)
    np.testing.assert_array_equal(codes_given(model, saved(picture)), wanted)


@pytest.mark.parametrize(("width", "grey"), [(1, 0), (4, 200)], ids=["hairline", "pale"])
def test_a_faint_line_across_a_passage_is_a_wall(width, grey):
  model = load("maze-planner")
  world = mvot_jax.draw_problems(MAZES, 1, sizes=[4])[0].states[0].world
  for passage in sorted(world.passages)[:6]:
    first, (row, column) = passage
    picture = render(Scene(world, world.first)).repeat(2, axis=0).repeat(2, axis=1)
    height, length = (width, 64) if first[1] == column else (64, width)
    picture[64 * row : 64 * row + height, 64 * column : 64 * column + length] = grey
    closed = dataclasses.replace(world, passages=world.passages - {passage})
    wanted = model.image_tokenizer.encode_frame(render(Scene(closed, closed.first)))
    np.testing.assert_array_equal(codes_given(model, picture), wanted)


@pytest.mark.parametrize("grounds", ["FHFG", "FHSG"], ids=["no flag", "a flag elsewhere"])
def test_a_lake_starts_where_the_walker_stands(grounds):
  def draw(grounds):
    facings = ["down", None, None, None]
    return mosaic(list(map(tile, grounds, facings)), 2)

  model = load("frozenlake-planner")
  wanted = model.image_tokenizer.encode_frame(draw("SHFG"))
  np.testing.assert_array_equal(codes_given(model, draw(grounds)), wanted)


@pytest.mark.parametrize(
  ("picture", "plan"),
  [
    (
      "maze-gaps-false-no-path.png",
      "up, up, left, left, left, up, left, down, down, right, down, right, up, right, down, down, "
      "right",
    ),
    ("maze-thin-wall.png", "no path"),  # The thin wall shuts the agent in.
  ],
)
def test_a_maze_with_gaps_or_a_thin_wall_is_solved(fixtures, picture, plan):
  trace = load("maze-planner").solve_picture(fixtures / "pictures" / picture)
  assert trace.answer == plan and trace.replayed


@pytest.mark.parametrize("art", ["drawn", "gymnasium"])
def test_a_plan_is_replayed_on_the_pixels_that_a_vqgan_was_given(hub_model, art):
  model = hub_model.with_task("frozenlake-plan")
  lake = Lake.from_layout({"size": 3, "lake": "SHF FFF FFG"})
  picture = render(Scene(lake, lake.first), art)

  def replayed(picture):
    given = mvot_jax.Image(picture, codes=np.zeros(model.processor.images.shape, int))
    start = model.processor.task.prompt((), given)
    trace = mvot_jax.Trace(steps=(), ending="", answer="x", passes=0, plan=["right"], episode=start)
    trace = checks.check_against_image(trace, model.processor, art)
    return trace.replayed, trace.doubts

  assert replayed(picture) == (True, ("move 1 of the plan, right, is illegal",))
  assert replayed(255 - picture) == (False, ())


@pytest.mark.slow
def test_a_winding_room_is_solved(fixtures, optimized):
  trace = load("minibehavior-planner").solve_picture(fixtures / "pictures/room9-winding.png")
  assert len(trace.plan) == 93 and trace.replayed


@pytest.mark.parametrize("size", [9, 15])
def test_the_limits_allow_the_longest_search_in_a_winding_room(size):
  doors = {(row, size - 1 if row % 4 == 1 else 0) for row in range(size)}
  walls = frozenset(cell for cell in grid.cells(size) if cell[0] % 2) - doors
  far_end = size - 1, size - 1 if size % 4 == 1 else 0
  room = Room(size=size, start=(0, 1), printer=far_end, table=frozenset([(0, 0)]), walls=walls)
  assert len(room.shortest_plan(room.first)) > size**2 + 2
  processor = load("minibehavior-planner").processor
  true = processor.episode(ROOMS.problem_in(room))
  texts, parts = methods.rollout_limits(processor.task, processor.method, true.with_trace(()))
  assert sum(isinstance(part, mvot_jax.Text) for part in true.trace) <= texts
  assert len(true.parts) <= parts


@pytest.mark.parametrize(
  ("lake", "plan", "fault"),
  [
    ("SHFG", "down right", None),
    ("SHHG", None, None),
    ("SHFG", None, "the model says that there is no path, but there is one"),
    ("SHFG", "right down", "move 1 of the plan, right, is illegal"),
    ("SHHG", "down right", "move 1 of the plan, down, is illegal"),
    ("SHFG", "down down right", "move 2 of the plan, down, is illegal"),
    ("SHFG", "down", "the plan does not reach the goal"),
    ("SHHG", "", "the plan does not reach the goal"),
    ("SHFG", "down up down right", "the plan has 4 moves, but a shortest one has 2"),
    ("SHFG", "down right up", "the plan has 3 moves, but a shortest one has 2"),
  ],
)
def test_a_replay_says_why_a_plan_fails(lake, plan, fault):
  problem = LAKES.problem_in(Lake.from_layout({"size": 2, "lake": lake}))
  moves = None if plan is None else plan.split()
  assert LAKES.find_fault(problem, Outcome(as_answer(moves), moves), None) == fault
