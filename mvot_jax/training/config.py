"""The settings of a training run, by concern. Each field is also a flag."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from mvot_jax.data.batches import RowSettings
from mvot_jax.environments import grid, plugins
from mvot_jax.model import quantization, sharding
from mvot_jax.model.config import CoupledConfig, GridConfig, TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.options import Options, option
from mvot_jax.sequences import contexts, methods
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.loss import LossConfig

_LOSSY_CODES = range(8, 2049)
# A run may resume with other values of these.
FREE_SETTINGS = ("mesh", "micro_batch", "attention", "log_every", "save_every", "curve_problems")


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodConfig(Options):
  method: str = option(
    "mvot", "mvot, direct, cot, cot_no_layout, interleaved, search, moves, or file.py:Name."
  )
  context: str = option(
    "latest", "Frames in view: latest, full, recent, step (mathworld), or file.py:name."
  )
  number_steps: bool = option(True, "Number the actions in the prompt and in the trace.")

  def __post_init__(self) -> None:
    super().__post_init__()
    self.method_and_context()

  def method_and_context(self) -> tuple[methods.Method, contexts.ContextPolicy]:
    named = plugins.resolve(self.method, "method"), plugins.resolve(self.context, "context")
    return methods.resolve(*named)


@dataclasses.dataclass(frozen=True, kw_only=True)
class BudgetConfig(Options):
  steps: int = option(2000, "Optimizer steps. Each task has its own default.", at_least=0)
  epochs: float = option(0.0, "Passes over the data, unless --steps is given.", at_least=0)
  tokens: int = option(0, "Or train until the rows have held this many tokens.", at_least=0)
  accumulate: int = option(1, "Batches in an optimizer step.", at_least=1, at_most=2**20)


@dataclasses.dataclass(frozen=True, kw_only=True)
class PriorConfig(Options):
  aimed_heads: bool = option(True, "Start some heads aimed at the tokens that the method needs.")
  codebook_embeddings: bool = option(True, "Start the codes' embeddings from the codebook.")
  coordinate_tokens: bool = option(
    False, "For CoT: a sentence that names a cell is one token, embedded by its row and column."
  )
  coupled_steps: bool = option(
    False, "With a window: the nth action and the nth step of the trace share a position."
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewModelConfig(PriorConfig, MethodConfig):
  seed: int = option(0, "Seeds the weights and the order of the data.", at_least=0)
  width: int = option(64, "Width of a new model.", at_least=2, at_most=2**16)
  layers: int = option(3, "Layers of a new model.", at_least=1, at_most=1024)
  heads: int = option(4, "Attention heads of a new model.", at_least=1, at_most=1024)
  max_codes: int = option(1024, "The most codes that a new tokenizer may learn.", at_least=3)
  lossy_codes: int = option(
    0, "Instead learn this many, most of them near-duplicates.", at_least=0, at_most=2**20
  )
  largest_size: int = option(0, "Leave room for grids up to this size, beyond the data's.")
  end_rows: bool = option(True, "Close each row of codes with a blank, to mark the grid's edge.")
  window: int = option(
    0, "With 1 or more, a cell sees only cells this near, and any grid size works.", at_least=0
  )
  positions: int = option(
    0, "The longest sequence of a new model; 0 for 4,096.", at_least=0, at_most=2**17
  )
  picture_side: int = option(
    0,
    "Pixels along a picture's longer side, for Chameleon or interleaved data.",
    at_least=0,
    at_most=4096,
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.lossy_codes and self.lossy_codes not in _LOSSY_CODES:
      raise ValueError(f"lossy_codes must be from {_LOSSY_CODES[0]} to {_LOSSY_CODES[-1]}")
    if not 0 <= self.largest_size <= grid.MAX_SIZE:
      raise ValueError(f"largest_size must be at most {grid.MAX_SIZE}; got {self.largest_size}")
    if self.window and (self.lossy_codes or not self.end_rows):
      raise ValueError("a window needs end_rows, and no lossy_codes")
    if self.coupled_steps and not self.window:
      raise ValueError("coupled_steps needs a window, such as --window=1")
    self.transformer(Vocabulary.small(1, 1))

  def transformer(
    self, vocabulary: Vocabulary, step_tokens: Sequence[int] = ()
  ) -> TransformerConfig:
    plain = TransformerConfig(
      vocab_size=vocabulary.size,
      hidden_size=self.width,
      intermediate_size=2 * self.width,
      num_hidden_layers=self.layers,
      num_attention_heads=self.heads,
      num_key_value_heads=self.heads,
      max_position_embeddings=self.positions or TransformerConfig.max_position_embeddings,
    )
    if not self.window:
      return plain
    tokens = {x: getattr(vocabulary, x) for x in ("first_code", "num_codes", "begin_image")}
    grid = {**dataclasses.asdict(plain), "window": self.window, **tokens}
    if self.coupled_steps:
      return CoupledConfig(**grid, step_tokens=tuple(step_tokens))
    return GridConfig(**grid)


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterConfig(Options):
  full_finetune: bool = option(True, "Train every weight, in float32, and no adapter.")
  lora_rank: int = option(8, "Rank of a new adapter.", at_least=1, at_most=2**16)
  lora_alpha: float = option(16.0, "Its update is scaled by alpha / rank.", at_least=0)
  lora_dropout: float = option(0.1, "Dropout on its input.", at_least=0)
  lora_targets: str = option("q_proj,k_proj,v_proj,o_proj", "The layers that it adapts.")
  train_head: bool = option(True, "Train the whole output head beside it.")
  image_rows_only: bool = option(False, "Of Chameleon's head, train only the rows of image codes.")
  dtype: str = option("float32", "Of the frozen weights under an adapter: float32 or bfloat16.")
  quantize: str = option("", "int8 or int4, for the frozen matrices of Chameleon's blocks.")

  def __post_init__(self) -> None:
    super().__post_init__()
    self.lora()
    if quantization.scheme_named(self.quantize) and self.full_finetune:
      raise ValueError("quantize is for Chameleon's weights under an adapter, not full_finetune")

  def lora(self, codes: slice = slice(0, 0)) -> LoraConfig:
    """`codes` are the tokens of the model's image codes."""
    trains_rows = self.train_head and self.image_rows_only
    return LoraConfig(
      rank=self.lora_rank,
      alpha=self.lora_alpha,
      dropout=self.lora_dropout,
      targets=tuple(sorted(set(self.lora_targets.replace(",", " ").split()))),
      trains_head=self.train_head and not trains_rows,
      head_rows=range(codes.start, codes.stop) if trains_rows else range(0),
    )

  def weights_dtype(self) -> str:
    return "float32" if self.full_finetune else self.dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Options):
  optimizer: str = option("muon", "muon (with Adam for embeddings and norms) or adamw.")
  learning_rate: float = option(9e-3, "The peak rate of AdamW, or of Muon.", at_least=0)
  embedding_rate: float = option(3e-3, "Beside Muon, for embeddings and the head.", at_least=0)
  norm_rate: float = option(2e-2, "Beside Muon, for the norms.", at_least=0)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.optimizer not in ("muon", "adamw"):
      raise ValueError(f"unknown optimizer {self.optimizer!r}; choose from muon, adamw")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopConfig(Options):
  mesh: str = option("", "Devices, such as fsdp=4,tensor=2. By default they share the batch.")
  micro_batch: int = option(0, "The most rows on a device at once; 0 for all that fit.", at_least=0)
  remat: bool = option(False, "Scan the layers, and compute each again in the backward pass.")
  attention: str = option("auto", "auto, dense, blocked, splash (TPU), triton or cudnn (NVIDIA).")
  validation_rows: int = option(256, "The most validation problems at a checkpoint.", at_least=1)
  log_every: int = option(50, "Steps between lines of train.jsonl.", at_least=1)
  save_every: int = option(500, "Steps between checkpoints, each validated.", at_least=1)
  curve_problems: int = option(
    0, "Validation problems to solve at each checkpoint, for accuracy against cost.", at_least=0
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(
  LoopConfig, OptimizerConfig, AdapterConfig, NewModelConfig, RowSettings, BudgetConfig, LossConfig
):
  """All of them together, as a command takes them."""

  keep_last: bool = option(False, "The model is the last checkpoint, not the best validated one.")
  loss: str = option("", "Your own loss, as file.py:name, in place of the paper's.")

  def __post_init__(self) -> None:
    super().__post_init__()
    methods.check_hiding(self.method, bool(self.hide_frames), bool(self.hide_words))
    if self.optimizer == "muon" and (self.remat or not self.full_finetune):
      raise ValueError("remat and adapters need --optimizer=adamw")
    if self.loss and not callable(plugins.resolve(self.loss, "loss")):
      raise ValueError(f"a loss is a function, named as file.py:name; got {self.loss!r}")

  def of(self, concern: Any) -> dict[str, Any]:
    """The values of one of its bases."""
    return {field.name: getattr(self, field.name) for field in dataclasses.fields(concern)}

  def mesh_spec(self) -> str:
    return self.mesh or sharding.data_parallel(self.batch_size)

  def with_budget_as_steps(self, rows_in_an_epoch: int, tokens_in_a_row: float) -> "TrainConfig":
    rows = self.tokens / tokens_in_a_row or self.epochs * rows_in_an_epoch
    steps = math.ceil(rows / (self.batch_size * self.accumulate))
    return dataclasses.replace(self, steps=steps) if rows else self

  def identity(self) -> dict[str, object]:
    """The settings that a resumed run must keep. A user's file may have moved."""
    kept = {
      key: value for key, value in dataclasses.asdict(self).items() if key not in FREE_SETTINGS
    }
    kept |= {key: kept[key].rpartition(":")[2] for key in ("method", "context", "loss")}
    # A run that is older than a setting counts as having had it switched off.
    kept |= {f"no{key}": not kept.pop(key) for key in ("aimed_heads", "codebook_embeddings")}
    del kept["raw_distances"]
    kept["scales_distances"] = self.scales_distances
    return kept | {"context": None if self.context == "latest" else kept["context"]}
