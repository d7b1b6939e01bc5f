"""`--objective=grpo`: a command's reinforcement learning, by way of a `GRPOTrainer`."""

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.api import Model
from mvot_jax.data.corpus import Corpus
from mvot_jax.environments.protocol import Problem
from mvot_jax.training import runs
from mvot_jax.training.config import AdapterConfig, OptimizerConfig, TrainConfig
from mvot_jax.training.grpo import GRPOConfig, GRPOTrainer
from mvot_jax.training.log import Logger
from mvot_jax.training.optimizer import make_optimizer
from mvot_jax.training.trainer import MODEL
from mvot_jax.weights import store

_FOR_THE_TRAINER = (
  *("batch_size", "branches", "micro_batch", "attention"),
  *("seed", "log_every", "save_every"),
)
# The training flags that it reads. The others, as those of the paper's loss, mean nothing here.
FLAGS = (
  *(x.name for concern in (AdapterConfig, OptimizerConfig) for x in dataclasses.fields(concern)),
  *(*_FOR_THE_TRAINER, "steps", "mesh", "remat", "method", "context"),
)


def train(
  corpus: Corpus,
  config: TrainConfig,
  grpo: GRPOConfig,
  reward: str,
  out: epath.Path,
  base: Model,
  on_claim: Callable[[], None],
  logger: Logger | None,
) -> None:
  """`out / "model"` gets the last step's weights."""
  model = runs.with_adapter(runs.adapted(base, corpus, config), config)
  for problem in corpus.validation:  # Before the folder is taken.
    model.processor.images.check_size(problem.size)
  settings = {"frames": corpus.frames, **corpus.identity, **config.identity()}
  # Here it changes no gradient, so a run may resume with another value.
  begun = outputs.recorded(out, "train").get("settings", {})
  settings["branches"] = begun.get("branches", config.branches)
  trainer = GRPOTrainer(
    model.with_remat(donate=True) if config.remat else model,
    reward,
    make_optimizer(config, config.steps),
    out,
    mesh=config.mesh_spec(),
    logger=logger,
    settings=settings | runs.split_settings(out),
    **{name: getattr(config, name) for name in _FOR_THE_TRAINER},
    **vars(grpo),
  )
  if hosts.is_first():
    on_claim()

  def problems(step: int) -> list[Problem]:
    rng = np.random.default_rng([config.seed, 2, step])
    drawn = corpus.shuffled(rng, step * config.batch_size)
    return list(itertools.islice((x for x in drawn if not x.flaw), config.batch_size))

  if trainer.steps_done < config.steps:
    trainer.fit(problems, config.steps)
  elif not store.holds_model(out / MODEL):
    trainer.save()
