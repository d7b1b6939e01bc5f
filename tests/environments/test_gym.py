import collections
import itertools
import json
import random
import re
import shlex
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.envs.registration import EnvSpec
from gymnasium.envs.toy_text.frozen_lake import FrozenLakeEnv
from minigrid.core import constants, world_object
from minigrid.envs import EmptyEnv, FetchEnv
from minigrid.wrappers import ImgObsWrapper
from sources import fresh_problems

import mvot_jax
from mvot_jax.data.problems import fresh_source
from mvot_jax.environments import game
from mvot_jax.environments.gym import envs
from mvot_jax.environments.registry import resolve_task, task_named
from mvot_jax.experiments import training_data
from mvot_jax.experiments.train import RunJob
from mvot_jax.io import plugins
from mvot_jax.sampling.trace import Trace
from mvot_jax.scoring import evaluate, metrics
from mvot_jax.splits import SPLITS, SplitRules
from mvot_jax.tokenizers import image_ops

CLIFF, FETCH, LINE = "gym:CliffWalking-v1", "gym:MiniGrid-Fetch-5x5-N2-v0", "gym:Line-v0"
MOVES = ["up", "right", "down", "left"]


MOCK_ATARI = """
import gymnasium
from {module} import Line

class Game(Line):
  loads = 0

  def __init__(self, render_mode, frameskip, repeat_action_probability):
    super().__init__(render_mode)

  def reset(self, seed=None, options=None):
    self.loads += 1
    return super().reset(seed)

  def clone_state(self, include_rng):
    return self.place

  def restore_state(self, place):
    self.place = place

gymnasium.register("Mockball-v4", Game, kwargs=dict(frameskip=1, repeat_action_probability=0.0))
"""


class Line(gymnasium.Env):
  """A walk whose goal is 12 steps to the right of its start. It may be given a fault."""

  metadata = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012
  action_space, observation_space = gymnasium.spaces.Discrete(2), gymnasium.spaces.Discrete(256)

  def __init__(self, render_mode, starts=1, fault=""):
    self.render_mode, self.starts, self.fault, self.episodes = render_mode, starts, fault, 0
    self.own = random.Random()

  def reset(self, seed=None, options=None):
    super().reset(seed=seed)
    self.episodes += 1
    if self.fault == "slips_by_its_own_generator":
      self.own.seed(seed)
    faulty = {"starts_anywhere": self.own.randrange(200), "remembers": self.episodes % 200}
    self.start = self.place = faulty.get(self.fault, int(self.np_random.integers(self.starts)))
    return self.place, {}

  def step(self, action):
    luck = {"slips": self.np_random, "slips_by_its_own_generator": self.own}.get(self.fault)
    move = 0 if luck and luck.random() < 0.05 else 2 * action - 1
    self.place = max(self.start, self.place + move)
    is_over = self.place == self.start + 12
    prize = self.np_random.random() if self.fault == "draws_a_prize" else 1
    return self.place, prize * is_over, is_over, False, {}

  def render(self):
    return np.full((8, 8, 3), self.place % 256, np.uint8)


class Slips(gymnasium.Wrapper):
  """It heeds its seed, and slips by a generator that the environment inside does not hold."""

  def __init__(self, env, source):
    super().__init__(env)
    self.luck = {"own": random.Random(), "numpy": np.random, "python": random}[source]

  def reset(self, *, seed=None, options=None):
    self.luck.seed(seed)
    return super().reset(seed=seed)

  def step(self, action):
    return super().step(1 - action if self.luck.random() < 0.1 else action)


class MovingHole(gymnasium.Wrapper):
  """The seed decides which cell of the lake is drawn as a hole."""

  def reset(self, *, seed=None, options=None):
    self.unwrapped.desc[1] = [b"F", b"H"] if seed % 2 else [b"H", b"F"]
    return super().reset(seed=seed)


def slipping_line(render_mode, source):
  return Slips(Line(render_mode, starts=10**6), source)


def wrapped_lake(render_mode, wrapper):
  return wrapper(FrozenLakeEnv(render_mode, desc=["SF", "FF"], is_slippery=False))


def fetch_without_words(render_mode):
  return ImgObsWrapper(FetchEnv(size=5, numObjs=2, render_mode=render_mode))


gymnasium.register("Line-v0", Line)
gymnasium.register("SlippingLine-v0", slipping_line)
gymnasium.register("WrappedLake-v0", wrapped_lake)
gymnasium.register("FetchWithoutWords-v0", fetch_without_words)


class WhichRow(mvot_jax.GymSimulator):
  env_id, name, instruction = "CliffWalking-v1", "cliff_row", "In which row does the walk end?"

  def answer(self, state):
    return str(state.observation // 12)


class Steps(mvot_jax.GymSimulator):
  env_id = "Line-v0"

  def step(self, state, action):
    return super().step(state, action)._replace(total_reward=state.total_reward + 1)


@pytest.fixture(scope="module")
def walks():
  return mvot_jax.draw_problems(CLIFF, 60, split="test")


def replayed(env_id, seed, numbers):
  env, total, is_over = gymnasium.make(env_id, render_mode="rgb_array"), 0, False
  env.reset(seed=seed)
  for number in numbers:
    _, reward, terminated, truncated, _ = env.step(number)
    total, is_over = total + reward, terminated or truncated
  return env.render(), total, is_over


def test_a_problem_is_what_gymnasium_makes_of_its_moves(walks):
  rooms = mvot_jax.draw_problems("gym:MiniGrid-LavaGapS5-v0", 4)
  turns = ["left", "right", "forward", "pickup", "drop", "toggle", "done"]
  for env_id, problems, order in [
    ("CliffWalking-v1", walks[:8], MOVES),
    ("MiniGrid-LavaGapS5-v0", rooms, turns),
  ]:
    for problem in problems:
      seed, numbers = problem.layout["seed"], map(order.index, problem.executed)
      picture, total, is_over = replayed(env_id, seed, numbers)
      np.testing.assert_array_equal(problem.frames[-1], picture)
      assert problem.answer == f"{round(total, 3):g}, {'over' if is_over else 'not over'}"
  assert (walks[0].size, rooms[0].size) == ((4, 12), 5)


def test_lists_reach_the_goal_and_no_seed_brings_a_test_list_into_training(walks):
  assert any(problem.answer.endswith(", over") for problem in walks)
  drawn = {x.executed for x in fresh_problems(resolve_task("gym-CliffWalking-v1"), 800)}
  assert (
    len(shortest := {x.executed for x in walks if len(x.executed) <= 3}) and not drawn & shortest
  )


def test_a_user_asks_another_question():
  for problem in mvot_jax.draw_problems(WhichRow, 5):
    env = gymnasium.make("CliffWalking-v1")
    env.reset()
    last = [env.step(MOVES.index(move))[0] for move in problem.executed][-1]
    assert problem.answer == str(last // 12)


def test_a_dataset_needs_no_task_again_and_a_model_keeps_its_shape(mvot, tmp_path, walks):
  mvot("generate", task=CLIFF, count=10, out=tmp_path)
  (problem,) = mvot_jax.read_problems(tmp_path)
  mvot_jax.new_model(walks[:12], width=8, layers=1, heads=2).save(tmp_path / "model")
  model = mvot_jax.load(tmp_path / "model")
  codes = model.prompt(problem.frames[0], "up").parts[1].codes
  assert codes.shape == (4, 13)
  text = model.processor.text
  assert [text.decode([x]) for x in text.encode("Total -803 so far. ")][:2] == ["Total -", "8"]
  assert text.decode(text.encode(unseen := "Total 1e+12 so far. Over. ")) == unseen
  drawn = model.image_tokenizer.decode_frame(codes)
  assert drawn.shape == (240, 720, 3) and np.abs(drawn - problem.frames[0].astype(int)).mean() < 2
  assert json.loads((tmp_path / "model/mvot.json").read_text())["format_version"] == 11


@pytest.mark.parametrize(
  ("task", "cause"),
  [
    ("gym:Pendulum-v1", "discrete actions"),
    ("gym:Cliff-v9", "cannot make .* write gym:package:ID"),
    ("gym:", "name the"),
    ("gym:FrozenLake-v1:slippery=false", "unexpected keyword argument 'slippery'"),
    ("gym:FrozenLake-v1:map_name=9x9", "cannot make"),
    ("gym:FrozenLake-v1:is_slippery=no", "must be true, false or a number"),
    ("gym:FrozenLake-v1?is_slippery=false", "write options as in"),
    ("gym:FrozenLake-v1:a=1:a=2", "once"),
    ("gym:FrozenLake-v1:desc=os.path", "derive a class"),
    ("gym:FrozenLake-v1:desc=" + "F" * 200, "at most 200 characters"),
    ("gym:FrozenLake-v1", "give --task=gym:FrozenLake-v1:is_slippery=false for firm moves"),
    ("gym:FrozenLake-v1:map_name=8x8", "FrozenLake-v1:map_name=8x8:is_slippery=false for firm"),
    ("gym:MiniGrid-Dynamic-Obstacles-5x5-v0", "involve chance.* add :chance=true"),
    ("gym:Line-v0:fault=slips", "involve chance"),
    ("gym:Line-v0:fault=slips_by_its_own_generator", "involve chance"),
    ("gym:Line-v0:fault=draws_a_prize", "involve chance"),
    ("gym:SlippingLine-v0:source=own", "involve chance"),
    ("gym:SlippingLine-v0:source=numpy", "involve chance"),
    ("gym:SlippingLine-v0:source=python", "involve chance"),
    ("gym:Line-v0:fault=starts_anywhere", "ignores its seed"),
    ("gym:Line-v0:fault=remembers", "ignores its seed"),
    ("gym:FrozenLake-v1:map_name=none:is_slippery=false", "ignores its seed"),
  ],
)
def test_an_environment_that_does_not_suit_is_refused(task, cause):
  with pytest.raises(ValueError, match=cause):
    mvot_jax.draw_problems(task, 1)


def test_trying_other_luck_leaves_the_global_generators_as_they_were():
  player = mvot_jax.GymSimulator("Line-v0").player
  before = random.getstate(), np.random.get_state()[1].tolist()
  player.replay(0, ("action 1",), noise_seed=5)
  assert (random.getstate(), np.random.get_state()[1].tolist()) == before


@pytest.mark.parametrize("wrapper", [MovingHole, gymnasium.wrappers.FlattenObservation])
def test_a_wrapped_lake_is_drawn_as_it_draws_itself(wrapper):
  class Lake(mvot_jax.GymSimulator):
    env_id = "WrappedLake-v0"

  player = Lake(options={"wrapper": wrapper}).player
  for seed in (0, 1):
    env = wrapped_lake("rgb_array", wrapper)
    env.reset(seed=seed)
    np.testing.assert_array_equal(player.frame(player.state_after(seed, ())), env.render())


def test_a_mission_that_a_wrapper_takes_out_is_still_found():
  simulator, env = mvot_jax.GymSimulator("FetchWithoutWords-v0"), FetchEnv(size=5, numObjs=2)
  states = [simulator.player.state_after(seed, ()) for seed in range(4)]
  expected = [env.reset(seed=seed)[0]["mission"] for seed in range(4)]
  assert list(map(simulator.mission, states)) == expected


def test_a_derived_class_may_count_its_own_rewards():
  for problem in mvot_jax.draw_problems(Steps, 3):
    assert problem.answer.startswith(f"{len(problem.executed)},")


def test_a_run_on_a_slippery_lake_stops_before_it_begins(mvot_error, tmp_path):
  assert "is_slippery=false" in mvot_error("run", task="gym:FrozenLake-v1", out=tmp_path / "run")
  assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("task", "has_many_starts"), [(LINE, False), (f"{LINE}:starts=200", True)])
def test_no_seed_is_in_two_splits_nor_any_of_many_first_pictures(task, has_many_starts):
  task = resolve_task(task)
  splits = [game.generate_split(task, split, 40, seed=0) for split in SPLITS]
  splits[0] += fresh_problems(task, 100)
  for one, other in itertools.combinations(splits, 2):
    assert not {x.layout["seed"] for x in one} & {x.layout["seed"] for x in other}
    pictures = [{x.frames[0].tobytes() for x in each} for each in (one, other)]
    assert pictures[0].isdisjoint(pictures[1]) == has_many_starts
  for split, problems in zip(SPLITS, splits, strict=True):
    assert {problem.split for problem in problems} == {split}
    assert any(problem.answer == "1, over" for problem in problems)


def test_an_earlier_run_keeps_its_problems_its_wording_and_its_grid():
  """The values are those of release 0.2."""
  lake = resolve_task("gym:FrozenLake-v1").under(SplitRules.ORIGINAL)
  corpus = fresh_source(lake, 0, [], 0.3, validation_count=0)
  drawn = [(x.layout["seed"], "".join(a[0] for a in x.actions)) for x in corpus.sample(0, 3)]
  assert drawn == [(13, "ld"), (1566581935, "ldludlllldddluudddll"), (666239354, "dddduddl")]
  fetch = resolve_task(f"{FETCH}:agent_pov=true").under(SplitRules.ORIGINAL)
  assert "Mission" not in fetch.wording.instruction and list(fetch.sizes) == [5]
  assert resolve_task(fetch.name).size_weights([5]) == {5: 1}


def test_an_earlier_dataset_of_a_slippery_lake_opens(fixtures):
  (problem,) = mvot_jax.read_problems(fixtures / "v1/gym_lake")
  assert (problem.layout, problem.answer) == ({"seed": 799622490}, "0, over")
  with pytest.raises(ValueError, match="involve chance"):
    mvot_jax.new_model([problem])


@pytest.mark.parametrize(
  ("typed", "options"),
  [
    ("a=false:b=None:c=TRUE", {"a": False, "b": None, "c": True}),
    ("rate=0.25:shift=-3:map_name=8x8", {"rate": 0.25, "shift": -3, "map_name": "8x8"}),
    ("desc=SF/HG:rewards=1/-0.5/0.00001", {"desc": ["SF", "HG"], "rewards": [1, -0.5, 1e-5]}),
  ],
)
def test_options_come_back_from_a_stored_name(typed, options):
  assert envs.parse_typed_name(f"package:Some-v0:{typed}") == ("package:Some-v0", options)
  name = envs.stored_name("package:Some-v0", options)
  assert re.fullmatch(r"gym-Some-v0--[\w-]+", name)
  assert envs.parse_stored_options(name.partition("--")[2]) == options
  assert shlex.quote(again := envs.typed_name("Some-v0", options)) == again and "," not in again


def test_options_survive_a_mixture_a_flag_file_and_a_stored_dataset(mvot, tmp_path):
  job = RunJob(mix=f"{LINE}:starts=3,{LINE}:starts=4=2,maze=3")
  weights = {name: weight for name, (_, weight) in training_data.split_mix(job).items()}
  assert weights == {"gym-Line-v0--starts-3": 1, "gym-Line-v0--starts-4": 2, "maze": 3}
  mvot("generate", task="gym:FrozenLake-v1:is_slippery=false:desc=SF/HG", count=10, out=tmp_path)
  mvot("generate", flagfile=tmp_path / "generate.flags", out=tmp_path / "again")
  (problem,) = mvot_jax.read_problems(tmp_path / "again")
  assert (problem.task, problem.size) == ("gym-FrozenLake-v1--desc-SF-HG--is_slippery-false", 2)


def test_a_stored_name_imports_no_module(tmp_path, monkeypatch):
  monkeypatch.syspath_prepend(tmp_path)
  (tmp_path / "planted.py").write_text("raise SystemExit('imported')")
  for name in ["gym-planted:Line-v0", "gym-planted", "gym-Line-v0--id-planted", "gym-"]:
    with pytest.raises(ValueError, match=r"unknown task|cannot make"):
      task_named(name)


def best_chance(table, moves):
  """Of the likeliest answer, from the lake's own table of transitions."""
  chances = collections.Counter({(0, 0, False): 1.0})
  for move in moves:
    before, chances = chances, collections.Counter()
    for (cell, total, is_over), chance in before.items():
      for share, to, reward, ends in [(1, cell, 0, True)] if is_over else table[cell][move]:
        chances[to, total + reward, ends] += chance * share
  answers = collections.Counter()
  for (_, *answer), chance in chances.items():
    answers[tuple(answer)] += chance
  return max(answers.values())


def test_whoever_asks_for_chance_is_told_the_best_possible_accuracy(walks):
  problems = mvot_jax.draw_problems("gym:FrozenLake-v1:is_slippery=true", 40, split="test")
  table, order = gymnasium.make("FrozenLake-v1").unwrapped.P, ["left", "down", "right", "up"]
  exact = np.mean([best_chance(table, map(order.index, x.actions)) for x in problems])

  def scores(problems):
    trace = Trace(steps=(), ending="", answer=None, passes=0)
    fields = {"trace": trace, "verdicts": (), "ceiling": (), "has_frames": False}
    return metrics.summarize([metrics.Result(problem=x, **fields) for x in problems])

  found = scores(problems)
  assert exact < 0.85 and found["best_possible_accuracy"] == pytest.approx(exact, abs=0.025)
  assert "chance allows about" in metrics.describe_accuracy(found)
  assert "best_possible_accuracy" not in scores(walks)
  # Luck has no say in the split, or one prompt could be in two.
  assert all(x.key.endswith(" " + ",".join(x.actions)) for x in problems)


def test_the_mission_is_in_the_prompt_of_training_and_of_inference():
  problems = mvot_jax.draw_problems(FETCH, 6)
  model = mvot_jax.new_model(problems, width=8, layers=1, heads=2)
  env = gymnasium.make(FETCH.removeprefix("gym:"))
  for problem in problems:
    mission = env.reset(seed=problem.layout["seed"])[0]["mission"]
    trained, asked = model.episode(problem).parts[0], evaluate._make_prompt(model, problem).parts[0]
    assert trained.text.startswith(f"Mission: {mission}\n") and asked.text == trained.text
    assert len(model.processor.text.encode(mission)) == len(mission.split())
  with pytest.raises(ValueError, match="has a mission; give it as --mission"):
    model.prompt(problem.frames[0], "left")
  rooms = resolve_task("gym:MiniGrid-Empty-5x5-v0")
  assert rooms.wording.instruction.startswith("Mission: get to the green goal square\n")


@pytest.mark.parametrize(
  ("env_id", "options", "size", "shows_grid"),
  [
    ("MiniGrid-Empty-6x6-v0", {"agent_pov": True}, 7, True),
    ("MiniGrid-Empty-6x6-v0", {"agent_pov": True, "agent_view_size": 3}, 3, True),
    ("MiniGrid-DistShift1-v0", {}, (7, 9), True),
    ("Taxi-v4", {}, (7, 11), True),
    ("CartPole-v1", {}, (5, 8), False),
  ],
)
def test_the_grid_is_the_pictures_own(env_id, options, size, shows_grid):
  simulator = mvot_jax.GymSimulator(env_id, options)
  assert (simulator.sizes, simulator.shows_grid) == ([size], shows_grid)


def test_minigrid_lists_the_cells_that_random_moves_seldom_show():
  simulator = mvot_jax.GymSimulator("MiniGrid-DoorKey-5x5-v0")
  listed = {cell.tobytes() for cell in simulator.rare_cells()}
  env = simulator.player.env.unwrapped
  door = next(thing for thing in env.grid.grid if thing and thing.type == "door")
  door.is_open, env.agent_pos = True, divmod(env.grid.grid.index(door), 5)[::-1]
  assert {cell.tobytes() for cell in image_ops.cut_cells(env.render(), 5, 32)} <= listed


@pytest.mark.parametrize("options", [{}, {"agent_pov": True}])
@pytest.mark.parametrize("env_id", ["MiniGrid-ObstructedMaze-1Dlhb-v0", "BabyAI-OpenRedDoor-v0"])
def test_minigrids_list_of_cells_is_whole(env_id, options):
  simulator = mvot_jax.GymSimulator(env_id, {"tile_size": 4, **options})
  listed, rng = {cell.tobytes() for cell in simulator.rare_cells()}, np.random.default_rng(0)
  env = simulator.player.env
  for seed in range(1000, 1004):
    env.reset(seed=seed)
    for number in rng.integers(6, size=40):
      assert {
        cell.tobytes() for cell in image_ops.cut_cells(env.render(), *simulator.sizes, 4)
      } <= listed
      env.step(number)
  assert simulator.lists_all_cells


def test_a_minigrid_may_have_an_object_of_its_own(monkeypatch):
  class Coin(world_object.WorldObj):
    def can_overlap(self):
      return True

    def render(self, picture):
      picture[:] = (255, 200, 0)

  class Coins(EmptyEnv):
    def _gen_grid(self, width, height):
      super()._gen_grid(width, height)
      self.put_obj(Coin("coin", "yellow"), 2, 2)

  monkeypatch.setitem(constants.OBJECT_TO_IDX, "coin", 11)
  monkeypatch.setitem(gymnasium.registry, "Coins-v0", EnvSpec("Coins-v0", Coins))
  simulator = mvot_jax.GymSimulator("Coins-v0", {"size": 5, "tile_size": 4})
  listed = {cell.tobytes() for cell in simulator.rare_cells()}
  on_the_coin = simulator.render(simulator.player.state_after(0, ("forward", "right", "forward")))
  assert {cell.tobytes() for cell in image_ops.cut_cells(on_the_coin, 5, 4)} <= listed
  assert not simulator.lists_all_cells


def test_a_frame_does_not_depend_on_the_frames_read_before_it():
  """Taxi's cab keeps the direction that it was last drawn in."""
  moves, numbers = ("east", "pickup", "north", "dropoff"), (2, 4, 1, 5)
  expected = [replayed("Taxi-v4", 3, numbers[:step])[0] for step in range(5)]
  for order in (range(5), range(4, -1, -1), (1, 4, 2, 0, 3)):
    player = mvot_jax.GymSimulator("Taxi-v4").player
    for step in order:
      np.testing.assert_array_equal(
        player.frame(player.state_after(3, moves[:step])), expected[step]
      )


def test_an_installed_atari_game_is_found_by_any_id_and_starts_from_a_saved_state(
  tmp_path, monkeypatch
):
  monkeypatch.syspath_prepend(tmp_path)
  monkeypatch.delitem(sys.modules, "ale_py", raising=False)
  (tmp_path / "ale_py.py").write_text(MOCK_ATARI.format(module=__name__))
  try:
    assert envs.find_stored_name("gym-Mockball-v4") == ("Mockball-v4", {})
    del sys.modules["ale_py"], gymnasium.registry["Mockball-v4"]
    problems = mvot_jax.draw_problems("gym:Mockball-v4", 5)
    assert problems[0].definition.game.player.env.unwrapped.loads == 1
    for problem in problems:
      numbers = [int(move[-1]) for move in problem.executed]
      np.testing.assert_array_equal(problem.frames[-1], replayed("Mockball-v4", 0, numbers)[0])
  finally:
    sys.modules.pop("ale_py", None)
    gymnasium.registry.pop("Mockball-v4", None)


def test_a_slow_simulator_shows_progress_and_one_with_no_grid_gives_a_small_sample(
  capsys, monkeypatch
):
  monkeypatch.setattr(plugins, "_QUIET_SECONDS", 0)
  monkeypatch.setattr(game, "FEW_PROBLEMS", 7)
  corpus = fresh_source(resolve_task(LINE), 0, [], 0, validation_count=2)
  assert len(corpus.sample_for_tokenizers(0, 4000)) == 7
  shown = capsys.readouterr().err
  assert "drawing validation problems" in shown and "drawing problems" in shown


@pytest.mark.slow
def test_rendering_leaves_sigterm_alone():
  code = "import mvot_jax, os; mvot_jax.GymSimulator('CliffWalking-v1'); os.kill(os.getpid(), 15)"
  assert subprocess.run([sys.executable, "-c", code]).returncode == -15
