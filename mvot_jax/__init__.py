"""Multimodal Visualization-of-Thought in JAX.

The names here and in `mvot_jax.commands` are the public API; other submodules are private. They
load on first use, so that `mvot_jax.environments` imports without JAX.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
  from mvot_jax.api import Model, load
  from mvot_jax.environments.datasets import draw_problems, read_problems
  from mvot_jax.environments.gym_simulator import GymSimulator
  from mvot_jax.environments.planning.replay import Replay, replay
  from mvot_jax.environments.protocol import Problem
  from mvot_jax.environments.simulator import Simulator
  from mvot_jax.episode import Episode, Image, Latent, Text
  from mvot_jax.model.network import Attention
  from mvot_jax.sampling.doubts import PlanError
  from mvot_jax.sampling.trace import Step, Trace
  from mvot_jax.scoring.evaluate import evaluate
  from mvot_jax.scoring.scorers import exact_match
  from mvot_jax.sequences.batch import Batch
  from mvot_jax.sequences.contexts import Separator, full_history, latest_frame, recent_step
  from mvot_jax.sequences.methods import CoT, Direct, Interleaved, Method, Moves, MVoT, Search
  from mvot_jax.tokenizers.interface import ImageTokenizer
  from mvot_jax.training.grpo import GRPOTrainer
  from mvot_jax.training.grpo_loss import group_advantages, grpo_loss
  from mvot_jax.training.loss import codebook_distances, mvot_loss, token_discrepancy_loss
  from mvot_jax.training.small_model import new_model
  from mvot_jax.training.trainer import Trainer
  from mvot_jax.training.wandb_logger import WandbLogger
  from mvot_jax.weights.vq_files import load_tokenizer

__all__ = [
  "Attention",
  "Batch",
  "CoT",
  "Direct",
  "Episode",
  "GRPOTrainer",
  "GymSimulator",
  "Image",
  "ImageTokenizer",
  "Interleaved",
  "Latent",
  "MVoT",
  "Method",
  "Model",
  "Moves",
  "PlanError",
  "Problem",
  "Replay",
  "Search",
  "Separator",
  "Simulator",
  "Step",
  "Text",
  "Trace",
  "Trainer",
  "WandbLogger",
  "codebook_distances",
  "draw_problems",
  "evaluate",
  "exact_match",
  "full_history",
  "group_advantages",
  "grpo_loss",
  "latest_frame",
  "load",
  "load_tokenizer",
  "mvot_loss",
  "new_model",
  "read_problems",
  "recent_step",
  "replay",
  "token_discrepancy_loss",
]
_MODULES = {
  "Attention": "model.network",
  "Batch": "sequences.batch",
  "CoT": "sequences.methods",
  "Direct": "sequences.methods",
  "Episode": "episode",
  "GRPOTrainer": "training.grpo",
  "GymSimulator": "environments.gym_simulator",
  "Image": "episode",
  "ImageTokenizer": "tokenizers.interface",
  "Interleaved": "sequences.methods",
  "Latent": "episode",
  "MVoT": "sequences.methods",
  "Method": "sequences.methods",
  "Model": "api",
  "Moves": "sequences.methods",
  "PlanError": "sampling.doubts",
  "Problem": "environments.protocol",
  "Replay": "environments.planning.replay",
  "Search": "sequences.methods",
  "Separator": "sequences.contexts",
  "Simulator": "environments.simulator",
  "Step": "sampling.trace",
  "Text": "episode",
  "Trace": "sampling.trace",
  "Trainer": "training.trainer",
  "WandbLogger": "training.wandb_logger",
  "codebook_distances": "training.loss",
  "draw_problems": "environments.datasets",
  "evaluate": "scoring.evaluate",
  "exact_match": "scoring.scorers",
  "full_history": "sequences.contexts",
  "group_advantages": "training.grpo_loss",
  "grpo_loss": "training.grpo_loss",
  "latest_frame": "sequences.contexts",
  "load": "api",
  "load_tokenizer": "weights.vq_files",
  "mvot_loss": "training.loss",
  "new_model": "training.small_model",
  "read_problems": "environments.datasets",
  "recent_step": "sequences.contexts",
  "replay": "environments.planning.replay",
  "token_discrepancy_loss": "training.loss",
}


def __getattr__(name: str) -> typing.Any:
  if name not in _MODULES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
  return __all__
