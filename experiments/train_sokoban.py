"""Trains a centred Sokoban planner on many more states than `mvot train` reads in the same time.

python experiments/train_sokoban.py --levels=boxoban-levels/unfiltered/train --out=runs/sokoban

It goes by the model's own fast passes, in which a state costs one token and not two whole frames.
With `--model` and `--search`, it goes on from a model, on the plans that its own search finds.
"""

import dataclasses
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import tqdm
from absl import app, flags
from etils import epath

import mvot_jax
from mvot_jax.api import Model
from mvot_jax.checkpoints.data_record import LISTED, DataRecord, DataSource, Hashes
from mvot_jax.environments.formats import sokoban_levels
from mvot_jax.environments.sokoban import art, solver
from mvot_jax.environments.sokoban.rules import SIZE, Level
from mvot_jax.environments.sokoban.task import TASK
from mvot_jax.experiments import sokoban_examples
from mvot_jax.experiments.sokoban_examples import NO_MOVE, Plan, States, Taught, Teacher
from mvot_jax.model import hardware
from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.sampling import centred_passes
from mvot_jax.training.config import OptimizerConfig
from mvot_jax.training.stepper import make_optimizer

_MOVES, _STOPS, _CELLS = 512, 8, 128  # The rows of each kind in a step.
_WEIGHTS = {"moves": 1.0, "stops": 0.1, "cells": 0.5, "astray": 0.2}
_MARGIN = 6.0  # In logits.
_MOST_ASTRAY = 50_000
_LOG_EVERY = 250


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
  """The script's flags, which `--help` explains."""

  out: str = ""
  levels: str = ""
  count: int = 20_000
  generated: int = 2000
  model: str = ""
  search: int = 0
  astray: int = 128
  steps: int = 6000
  rate: float = 6e-3
  seed: int = 0


def untrained_model(**settings: Any) -> Model:
  """Returns a new centred model for Sokoban."""
  sizes = {name: TASK.defaults.flags[name] for name in ("width", "layers", "window", "centred")}
  problems = mvot_jax.draw_problems(TASK, 4)
  return mvot_jax.new_model(
    problems, context="recent", draw="parallel", number_steps=False, **sizes | settings
  )


def solver_plans(levels: Sequence[Level]) -> Iterator[Plan]:
  """Yields the solver's plan for each level that it solves."""
  for level in tqdm.tqdm(levels, "solving", disable=None):
    if plan := solver.solve(level).plan:
      yield level, plan


def own_plans(model: Model, levels: Sequence[Level], budget: int) -> Iterator[Plan]:
  """Yields the plan that the model's search finds for each level, if it works in the simulator."""
  for level in tqdm.tqdm(levels, "searching", disable=None):
    trace = mvot_jax.search(model, art.render(level), budget)
    if trace.plan and not trace.doubts:
      yield level, trace.plan


def train(model: Model, states: States, job: Job) -> Model:
  """Returns the model after the job's steps on these states."""
  rng, network, steps, rate = np.random.default_rng(job.seed), model.network, job.steps, job.rate
  teacher = Teacher(model, rng)
  astray = sokoban_examples.states_astray(states, min(steps * job.astray, _MOST_ASTRAY) + 1, rng)
  rates = OptimizerConfig(learning_rate=rate, embedding_rate=rate / 2, norm_rate=rate)
  optimizer = make_optimizer(rates, steps)

  def loss(
    params: Any, moves: Taught, stops: Taught, cells: Taught, unsolved: Taught
  ) -> tuple[jax.Array, Any]:
    transformer = network.with_params(params).transformer()
    config = transformer.config
    assert isinstance(config, CentredConfig)
    frame = centred_passes.make_tables(transformer, config, teacher.frame_cells)
    window = centred_passes.make_tables(transformer, config, teacher.window_cells)

    def cross_entropy(tables: Any, taught: Taught) -> jax.Array:
      logits = centred_passes.reply_logits(transformer, config, tables, taught.replies)
      losses = optax.softmax_cross_entropy_with_integer_labels(logits, taught.targets.clip(0))
      return jnp.mean(losses, where=taught.targets >= 0)

    terms = {
      "moves": cross_entropy(frame, moves),
      "stops": cross_entropy(frame, stops),
      "cells": cross_entropy(window, cells),
    }
    if job.astray:  # Any move will do there, but the answer must be far less likely.
      logits = centred_passes.reply_logits(transformer, config, frame, unsolved.replies)
      words = logits[:, 0, teacher.tokens]
      lead = words[:, NO_MOVE] - jax.nn.logsumexp(words[:, :NO_MOVE], axis=-1)
      terms["astray"] = jnp.mean(jax.nn.softplus(lead + _MARGIN))
    total = jnp.sum(jnp.array([_WEIGHTS[name] * term for name, term in terms.items()]))
    return total, terms | {"loss": total}

  def update(params: Any, state: Any, *batch: Taught) -> tuple[Any, Any, Any]:
    gradient, terms = jax.grad(loss, has_aux=True)(params, *batch)
    updates, state = optimizer.update(gradient, state, params)
    return optax.apply_updates(params, updates), state, terms

  step = jax.jit(update, compiler_options=dict(hardware.current_profile().compiler_options))
  params, state = network.params, optimizer.init(network.params)
  history, recent = list(model.history), []
  for number in range(1, steps + 1):
    moves = teacher.moves(states, rng.integers(len(states.boards), size=_MOVES))
    unsolved = teacher.moves(astray, rng.integers(len(astray.boards), size=max(1, job.astray)))
    batch = moves, teacher.stops(states, _STOPS), teacher.cells(_CELLS), unsolved
    params, state, terms = step(params, state, *batch)
    recent.append(jax.device_get(terms))
    if number % _LOG_EVERY == 0 or number == steps:
      means = {name: float(np.mean([each[name] for each in recent])) for name in terms}
      print(f"step {number}:", *(f"{name} {x:.4f}" for name, x in means.items()), flush=True)
      history.append({"step": number, **means})
      recent.clear()
  return dataclasses.replace(model.with_params(params), history=history)


def read_training_levels(job: Job) -> list[Level]:
  """Returns the job's levels of 10 x 10 cells, and then those that it asks to have generated."""
  levels = []
  if job.levels:
    found = sokoban_levels.find(epath.Path(job.levels).expanduser()).get("train", [])
    every = (x for file in found for x in sokoban_levels.read_levels(file).values())
    taken = list(itertools.islice(every, job.count))
    levels = [level for level in taken if level.size == SIZE]
    if larger := len(taken) - len(levels):
      print(f"{larger:,} levels are larger than {SIZE} x {SIZE} cells, and are left out.")
    if not levels:
      raise ValueError(f"{job.levels}: holds no training levels of at most {SIZE} x {SIZE} cells")
  problems = mvot_jax.draw_problems(TASK, job.generated, seed=job.seed)
  return levels + [TASK.first_state(problem) for problem in problems]


def with_record(model: Model, levels: Sequence[Level], name: str) -> Model:
  """Returns the model with these levels among those that an evaluation knows it to have met."""
  source = DataSource(task=TASK.name, kind=LISTED, name=name, rows=len(levels))
  record = DataRecord((source,), Hashes.from_keys(TASK.name, map(Level.map_key, levels)))
  return dataclasses.replace(model, data_record=(model.data_record or DataRecord()) | record)


def run(job: Job) -> None:
  """Trains a planner, and saves it."""
  if not job.out:
    raise ValueError("say where to save the model with --out")
  if job.search and not job.model:
    raise ValueError("--search needs a trained --model")
  planner = mvot_jax.load(job.model) if job.model else untrained_model(seed=job.seed)
  if planner.task != TASK.name or not isinstance(planner.network.config, CentredConfig):
    raise ValueError(f"{job.model} is no centred model for {TASK.name}")
  if (out := epath.Path(job.out).expanduser()).exists() and any(out.iterdir()):
    raise ValueError(f"{job.out} is not empty; choose another folder")
  levels = read_training_levels(job)
  plans = list(own_plans(planner, levels, job.search) if job.search else solver_plans(levels))
  if not plans:
    raise ValueError("no level was solved, so there is nothing to train on")
  states = sokoban_examples.states_along(plans)
  print(f"{len(plans):,} of {len(levels):,} levels were solved: {len(states.boards):,} states.")
  trained = train(planner, states, job)
  name = "its own search's plans" if job.search else "a solver's plans"
  with_record(trained, [level for level, _ in plans], name).save(out)
  print(f"Saved the model in {job.out}.")


def main(_: Sequence[str]) -> None:
  try:
    run(Job(**{field.name: getattr(flags.FLAGS, field.name) for field in dataclasses.fields(Job)}))
  except (ValueError, OSError) as error:
    sys.exit(f"error: {error}")


if __name__ == "__main__":
  flags.DEFINE_string("out", Job.out, "A new folder for the model.")
  flags.DEFINE_string("levels", Job.levels, "A file of levels to train on, or a folder of them.")
  flags.DEFINE_integer("count", Job.count, "The most levels to take from there.", lower_bound=1)
  flags.DEFINE_integer("generated", Job.generated, "Generated levels beside those.", lower_bound=0)
  flags.DEFINE_string("model", Job.model, "The model to go on from. By default, a new one.")
  flags.DEFINE_integer("search", Job.search, "Take its own plans, within so many frames.", 0)
  flags.DEFINE_integer("astray", Job.astray, "States after bad moves, in each step.", lower_bound=0)
  flags.DEFINE_integer("steps", Job.steps, "Optimizer steps, each on 512 states.", lower_bound=1)
  flags.DEFINE_float("rate", Job.rate, "Muon's peak learning rate.", lower_bound=0)
  flags.DEFINE_integer("seed", Job.seed, "The random seed.", lower_bound=0)
  app.run(main)
