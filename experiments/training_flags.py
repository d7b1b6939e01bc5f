"""The flags that `train`, `run` and `show` share, and which of them go together."""

import dataclasses
import typing
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

from mvot_jax.api import Model
from mvot_jax.backbones.base import Index
from mvot_jax.checkpoints import store
from mvot_jax.data.batches import BatchSettings, RowSettings
from mvot_jax.experiments.jobs import Listed, overrides
from mvot_jax.experiments.model_flags import ModelFlags
from mvot_jax.io.files import Location
from mvot_jax.options import flag_names, option
from mvot_jax.training.config import (
  AdapterConfig,
  InputConfig,
  NewModelConfig,
  SupervisedConfig,
  TileConfig,
  TrainConfig,
)
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.training.new_model import SMALL_MODEL_FLAGS

if typing.TYPE_CHECKING:
  GRPOOverrides = GRPOConfig

  class TrainOverrides:
    def __getattr__(self, flag: str) -> Any: ...

else:
  TrainOverrides = overrides(TrainConfig)
  GRPOOverrides = overrides(GRPOConfig)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SourceFlags:
  """The flags that describe one task or dataset, and so no mixture."""

  data: Location = option("", "A dataset, the authors' layout, JSON Lines or parquet.")
  frames: str = option("", "given (the pictures on disk, the default if there are any) or drawn.")
  sizes: Listed = option(
    "", "Grid sizes of generated problems, such as 3,4; for mathworld, depths."
  )
  broad_answers: Listed = option("", "How often each answer is among those, A first: 2,3,1,4.")
  curriculum: int = option(
    0, "Start on the smallest grids, and add a size every so many steps.", at_least=0
  )
  art: str = option("", "gymnasium draws lakes as the installed Gymnasium does. By default, ours.")
  random_walks: bool = option(
    False, "Teach a planner legal moves at random, and no solver's plans."
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingFlags(ModelFlags, SourceFlags, GRPOOverrides, TrainOverrides):
  """The flags of training. A setting that is None takes the preset's value."""

  MAIN_FLAGS: ClassVar[Sequence[str]] = (
    *("task", "out", "data", "method", "preset", "model", "steps", "seed", "sizes"),
    *("batch_size", "learning_rate", "mesh", "mix", "tokenizer"),
  )

  preset: str = option(
    "",
    "small, or plain (with no window). For Chameleon: anole-7b (the default), anole-7b-released, "
    "anole-7b-24gb or anole-7b-16gb.",
  )
  mix: Listed = option("", "Tasks and files for one model, each with a weight: maze=3,a.parquet=1.")
  tokenizer: Location = option(
    "", "A trained image tokenizer's folder, for a new model or a language model."
  )
  skip_broken: bool = option(False, "List an interleaved dataset's broken rows, and go on.")
  broad_share: float | None = option(None, "Share of fresh problems that are long or odd (0.3).")
  unusual_share: float | None = option(
    None, "Share that step back in a maze, or handle the printer anywhere.", at_least=0
  )
  restart_share: float | None = option(
    None, "Share that start where an episode ended.", at_least=0, at_most=1
  )
  longest_list: int = option(0, "Train on no fresh problem with more actions.", at_least=0)
  hold_out: Location = option("", "Data or benchmarks, with commas, that training must not meet.")
  logger: str = option(
    "", "Also log to wandb, or to your function of a step and its metrics: file.py:name."
  )

  objective: str = option("supervised", "supervised, or grpo: reinforcement learning from --model.")
  reward: str = option("", "For grpo: correct (the default), progress, or yours as file.py:name.")

  def replacements(self) -> dict[str, Any]:
    """Returns only the objects named as `file.py:Name`, since built-in ones need no importing."""
    return {kind: name for kind, name in super().replacements().items() if ":" in (name or "")}

  def for_base(self) -> Self:
    """Returns the flags that open `model`, less those that give a language model its codes."""
    if store.lacks_image_tokens(self.read_index()):
      return dataclasses.replace(self, vqgan="", image_tokenizer="")
    return self

  def check_objective_flags(self) -> None:
    """Refuses flags that belong to another objective than the job's."""
    check_objective(self.objective, self.has)
    if self.objective != "grpo":
      if self.reward:
        raise ValueError("--reward is for --objective=grpo")
    elif self.curriculum:
      raise ValueError("--curriculum has no effect with --objective=grpo")
    elif self.mix:
      raise ValueError("grpo takes one task at a time; name it with --task")
    elif not self.model:
      raise ValueError(
        "grpo needs a --model to start from, such as one trained with --random_walks"
      )

  def unused_flags(self, index: Index, base: Model | None = None) -> dict[str, str]:
    """Returns the flags that this run has no use for, each with the reason."""
    unused: dict[str, str] = {}
    if self.objective == "grpo":
      supervised = set(flag_names(SupervisedConfig, RowSettings, InputConfig))
      names = sorted(supervised - set(flag_names(BatchSettings)))
      unused |= dict.fromkeys(names, "has no effect with --objective=grpo")
    if self.tokenizer:
      unused |= dict.fromkeys(flag_names(TileConfig), "has no effect with --tokenizer")
    if store.lacks_image_tokens(index):
      unused |= dict.fromkeys(SMALL_MODEL_FLAGS, "is for a new model; --model brings its own")
    elif self.model:
      sections: list[type] = [NewModelConfig, TileConfig]
      if index and not store.is_pretrained(index):
        sections.append(InputConfig)
      unused |= dict.fromkeys(flag_names(*sections), "is for a new model; --model brings its own")
      if base and not base.processor.images.is_neural:
        unused.setdefault("picture_side", "is for a new model; --model brings its own")
    if base and base.network.adapter:
      unused |= dict.fromkeys(flag_names(AdapterConfig), "is for a new adapter; this model has one")
    return unused

  def refuse_unused_flags(self, index: Index, base: Model | None = None) -> None:
    """Raises if the job gives any of its `unused_flags`."""
    for name, reason in self.unused_flags(index, base).items():
      if self.has(name):
        raise ValueError(f"--{name} {reason}")


def check_objective(objective: str, is_given: Callable[[str], bool]) -> None:
  """Refuses an unknown objective, and GRPO's flags with any other."""
  if objective not in ("supervised", "grpo"):
    raise ValueError(f"unknown objective {objective!r}; choose from supervised, grpo")
  given = [name for name in flag_names(GRPOConfig) if is_given(name)]
  if given and objective != "grpo":
    raise ValueError(f"--{given[0]} is for --objective=grpo")
