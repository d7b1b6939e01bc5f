"""Multimodal Visualization-of-Thought in JAX.

The names here and in `mvot_jax.commands` are the public API; other submodules are private. They
load on first use, so that `mvot_jax.environments` imports without JAX.
"""

from etils import epy

with epy.lazy_api_imports(globals()):
  from mvot_jax.api import Model, load
  from mvot_jax.checkpoints.vq_files import load_tokenizer
  from mvot_jax.environments.formats.datasets import read_problems
  from mvot_jax.environments.gym.simulator import GymSimulator
  from mvot_jax.environments.puzzle import Puzzle
  from mvot_jax.environments.puzzle_task import Replay, replay
  from mvot_jax.environments.registry import draw_problems
  from mvot_jax.environments.simulator import Simulator
  from mvot_jax.episode import Episode, Image, Latent, Text
  from mvot_jax.imagining.imagined_env import ImaginedEnv
  from mvot_jax.imagining.searches import beam_search, search
  from mvot_jax.imagining.voting import vote
  from mvot_jax.model.network import Attention
  from mvot_jax.sampling.checks import PlanError
  from mvot_jax.sampling.node import Node
  from mvot_jax.sampling.session import Session
  from mvot_jax.sampling.trace import Step, Trace
  from mvot_jax.scoring.evaluate import evaluate
  from mvot_jax.scoring.metrics import exact_match
  from mvot_jax.sequences.batch import Batch
  from mvot_jax.sequences.contexts import Separator, full_history, latest_frame, recent_step
  from mvot_jax.sequences.methods import CoT, Direct, Interleaved, Method, Moves, MVoT, Search
  from mvot_jax.task import Problem
  from mvot_jax.tokenizers.codec import ImageTokenizer
  from mvot_jax.training.grpo import GRPOTrainer
  from mvot_jax.training.grpo_objective import group_advantages, grpo_loss
  from mvot_jax.training.log import WandbLogger
  from mvot_jax.training.loss import codebook_distances, mvot_loss, token_discrepancy_loss
  from mvot_jax.training.new_model import new_model
  from mvot_jax.training.trainer import Trainer

__all__ = sorted(name for name in __dir__() if name != "epy" and not name.startswith("_"))  # type: ignore[name-defined]
