"""Trials that tell whether an environment's picture and a list of moves decide what follows."""

import inspect
import itertools
from collections.abc import Iterable, Sequence

import numpy as np

from mvot_jax.environments.gym import names, registry, traits
from mvot_jax.environments.gym.lists import SEEDS
from mvot_jax.environments.gym.player import Play, Player, ignores_its_seed, is_same
from mvot_jax.environments.gym_simulator import CHANCE, GymSimulator
from mvot_jax.environments.protocol import Frame

Trial = tuple[int, tuple[str, ...]]  # A seed and its moves.
_REPEATED_TRIALS = 12


def check_heeds_its_seed(simulator: GymSimulator, trials: Sequence[Trial]) -> None:
  """Plays some trials here, and again in the reverse order on an environment that is made anew."""
  player = simulator.player
  other = Player(registry.make(simulator.env_id, simulator.options), player.numbers)
  plays = [(seed, x) for seed, moves in trials[:_REPEATED_TRIALS] for x in ((), moves)]
  firsts = [player.replay_and_render(*play) for play in plays]
  for play, first in zip(plays[::-1], firsts[::-1], strict=True):
    if not is_same(first, other.replay_and_render(*play)):
      raise ignores_its_seed(player.env)


def check_is_firm(
  simulator: GymSimulator, trials: Iterable[Trial], twins: Sequence[Sequence[int]]
) -> None:
  """Refuses an environment in which the same moves from the same start can end in two ways.

  Args:
    simulator: Its environment must heed its seed.
    trials: Each is played with its own luck and with another's, and from a twin of its seed.
    twins: Groups of seeds that have the same first picture.
  """
  player = simulator.player
  twin_of = {a: b for group in twins for a, b in itertools.pairwise(group)}
  for luck, (seed, moves) in enumerate(trials, SEEDS):  # No seed has such luck of its own.
    twin = twin_of.get(seed, seed)
    # A picture may hide part of the state, as CartPole's does its speed. That is not chance.
    starts = [player.after(each, ()).observation for each in (seed, twin)]
    if traits.is_minigrid(player.env) or not is_same(*starts):
      twin = seed
    own = player.replay_and_render(seed, moves)
    if not is_same(_outcome(*own), _outcome(*player.replay_and_render(twin, moves, luck))):
      raise ValueError(
        f"the moves of {simulator.env_id} involve chance, so a picture and a list do not decide "
        f"the answer; {_ways_out(simulator)}"
      )


def _outcome(state: Play, picture: Frame) -> tuple[int, float, bool, np.ndarray]:
  return len(state.moves), state.total_reward, state.is_over, picture


def _ways_out(simulator: GymSimulator) -> str:
  env = simulator.player.env
  settings = dict(env.spec.kwargs)
  if traits.is_unaltered(env):  # Otherwise its options may not reach the environment's class.
    parameters = inspect.signature(type(env.unwrapped)).parameters
    settings = {name: x.default for name, x in parameters.items()} | settings
  firm = {name: value for name, value in traits.FIRM_OPTIONS.items() if settings.get(name)}
  if isinstance(settings.get("frameskip"), tuple):  # Atari then skips a random number of frames.
    firm["frameskip"] = 4
  if type(simulator) is GymSimulator:
    take_out = f"give --task={names.typed(simulator.env_id, {**simulator.options, **firm})}"
    keep = f"add :{CHANCE}=true to the task"
  else:
    take_out, keep = f"put {firm} in its `options`", f"set `{CHANCE} = True`"
  keep += " to keep the chance, and be told the best possible accuracy"
  return f"{take_out} for firm moves, or {keep}" if firm else keep
