"""The settings of a training run, by concern. Each field is also a flag."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Self

from mvot_jax.data.batches import RowSettings
from mvot_jax.environments import grid
from mvot_jax.io import plugins
from mvot_jax.model import quantization, sharding
from mvot_jax.model.canvas_config import BoxConfig, LocalConfig
from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.model.config import CoupledConfig, GridConfig, TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.options import Options, option, section
from mvot_jax.sequences import contexts, methods
from mvot_jax.tokenizers.vocabulary import SEQUENTIAL, Vocabulary, image_format_named
from mvot_jax.training.loss import LossConfig

CANVAS_PRIORS = ("boxes", "centred")  # These flags need a window, and drawing in parallel.
_LOCAL_POSITIONS = 2**14  # Room for three frames of the largest grid.
_LOSSY_CODES = range(8, 2049)
# A run may resume with other values of these.
FREE_SETTINGS = (
  *("mesh", "micro_batch", "attention", "round_products"),
  *("log_every", "save_every", "curve_problems"),
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodConfig(Options):
  """The method by which the model reasons, the frames that it sees, and how it draws them."""

  method: str = option(
    "mvot", "mvot, direct, cot, cot_no_layout, interleaved, search, moves, or file.py:Name."
  )
  context: str = option(
    "latest", "Frames in view: latest, full, recent, step (mathworld), or file.py:name."
  )
  draw: str = option(SEQUENTIAL, "sequential (code by code), or parallel (a frame in one pass).")

  def __post_init__(self) -> None:
    super().__post_init__()
    image_format_named(self.draw)
    self.resolve()  # This raises if a name is unknown.

  @property
  def has_canvas(self) -> bool:
    """True if frames are drawn in one pass."""
    return image_format_named(self.draw).has_canvas

  def resolve(self) -> tuple[methods.Method, contexts.ContextPolicy]:
    """Returns the method and the context policy that the flags name."""
    named = plugins.resolve(self.method, "method"), plugins.resolve(self.context, "context")
    return methods.resolve(*named)


@dataclasses.dataclass(frozen=True, kw_only=True)
class InputConfig(Options):
  """The form of prompts and images. A small model cannot change it once it is made."""

  number_steps: bool = option(True, "Number the actions in the prompt and in the trace.")
  picture_side: int = option(
    0,
    "Pixels along a picture's longer side, for Chameleon or interleaved data.",
    at_least=0,
    at_most=4096,
  )


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewModelConfig(Options):
  """The sizes and the priors of a new small model."""

  width: int = option(64, "Width of a new model.", at_least=2, at_most=2**16)
  layers: int = option(3, "Layers of a new model.", at_least=1, at_most=1024)
  heads: int = option(4, "Attention heads of a new model.", at_least=1, at_most=1024)
  end_rows: bool = option(True, "Close each row of codes with a blank, to mark the grid's edge.")
  window: int = option(
    0, "With 1 or more, a cell sees only cells this near, and any grid size works.", at_least=0
  )
  positions: int = option(
    0, "The longest sequence of a new model; 0 for the usual.", at_least=0, at_most=2**17
  )
  aimed_heads: bool = option(True, "Start some heads aimed at the tokens that the method needs.")
  codebook_embeddings: bool = option(True, "Start the codes' embeddings from the codebook.")
  coordinate_tokens: bool = option(
    False, "For CoT: a sentence that names a cell is one token, embedded by its row and column."
  )
  coupled_steps: bool = option(
    False, "With a window: the nth action and the nth step of the trace share a position."
  )
  boxes: bool = option(False, "For Sudoku: place a cell by its row, its column and its box.")
  centred: bool = option(False, "For Sokoban: words see the frame from the agent's cell.")

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.window and not self.end_rows:
      raise ValueError("a window needs end_rows")
    if self.coupled_steps and not self.window:
      raise ValueError("coupled_steps needs a window, such as --window=1")
    if self.boxes and self.centred:
      raise ValueError("boxes and centred do not go together")
    self.transformer(Vocabulary.small(1, 1))  # This raises if the sizes do not fit together.

  def transformer(
    self,
    vocabulary: Vocabulary,
    step_tokens: Sequence[int] = (),
    has_canvas: bool = False,
    agent_codes: Sequence[int] = (),
  ) -> TransformerConfig:
    """Returns the transformer's config.

    `step_tokens` are for coupled steps, and `agent_codes` for a centred model.
    """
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
    sizes = {**dataclasses.asdict(plain), "window": self.window, **tokens}
    if has_canvas:
      sizes["max_position_embeddings"] = self.positions or _LOCAL_POSITIONS
      sizes |= {"end_image": vocabulary.end_image, "sep": vocabulary.sep}
      if self.centred:
        return CentredConfig(**sizes, agent_codes=tuple(agent_codes))
      return BoxConfig(**sizes) if self.boxes else LocalConfig(**sizes)
    if self.coupled_steps:
      return CoupledConfig(**sizes, step_tokens=tuple(step_tokens))
    return GridConfig(**sizes)


@dataclasses.dataclass(frozen=True, kw_only=True)
class TileConfig(Options):
  """The tile codes that a new model learns, unless it is given an image tokenizer."""

  max_codes: int = option(1024, "The most codes that a new tokenizer may learn.", at_least=3)
  lossy_codes: int = option(
    0, "Instead learn this many, most of them near-duplicates.", at_least=0, at_most=2**20
  )
  largest_size: int = option(0, "Leave room for grids up to this size, beyond the data's.")

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.lossy_codes and self.lossy_codes not in _LOSSY_CODES:
      raise ValueError(f"lossy_codes must be from {_LOSSY_CODES[0]} to {_LOSSY_CODES[-1]}")
    if not 0 <= self.largest_size <= grid.MAX_SIZE:
      raise ValueError(f"largest_size must be at most {grid.MAX_SIZE}; got {self.largest_size}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TuningConfig(Options):
  """The choice of a pretrained model's weights to train, and the format of the frozen ones."""

  full_finetune: bool = option(True, "Train every weight, in float32, and no adapter.")
  dtype: str = option("float32", "Of the frozen weights under an adapter: float32 or bfloat16.")
  quantize: str = option("", "int8 or int4, for the frozen matrices of pretrained blocks.")

  def __post_init__(self) -> None:
    super().__post_init__()
    if quantization.scheme_named(self.quantize) and self.full_finetune:
      raise ValueError("quantize is for pretrained weights under an adapter, not full_finetune")

  @property
  def weights_dtype(self) -> str:
    """The dtype to load the model in."""
    return "float32" if self.full_finetune else self.dtype


@dataclasses.dataclass(frozen=True, kw_only=True)
class AdapterConfig(Options):
  """The settings of a new LoRA adapter."""

  lora_rank: int = option(8, "Rank of a new adapter.", at_least=1, at_most=2**16)
  lora_alpha: float = option(16.0, "Its update is scaled by alpha / rank.", at_least=0)
  lora_dropout: float = option(0.1, "Dropout on its input.", at_least=0)
  lora_targets: str = option("q_proj,k_proj,v_proj,o_proj", "The layers that it adapts.")
  train_head: bool = option(True, "Train the whole output head beside it.")
  image_rows_only: bool = option(False, "Of Chameleon's head, train only the rows of image codes.")

  def __post_init__(self) -> None:
    super().__post_init__()
    self.lora()  # This raises if a setting is invalid.

  def lora(self, codes: slice = slice(0, 0)) -> LoraConfig:
    """Returns the adapter's config. `codes` are the tokens of the model's image codes."""
    trains_rows = self.train_head and self.image_rows_only
    return LoraConfig(
      rank=self.lora_rank,
      alpha=self.lora_alpha,
      dropout=self.lora_dropout,
      targets=tuple(sorted(set(self.lora_targets.replace(",", " ").split()))),
      trains_head=self.train_head and not trains_rows,
      head_rows=range(codes.start, codes.stop) if trains_rows else range(0),
    )


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Options):
  """The optimizer and its learning rates."""

  optimizer: str = option(
    "muon", "muon (with Adam for embeddings and norms), adamw, or adam (with a warm-up)."
  )
  learning_rate: float = option(9e-3, "The optimizer's peak rate.", at_least=0)
  embedding_rate: float = option(
    3e-3, "For embeddings and the head beside Muon; with adam, for new tokens.", at_least=0
  )
  norm_rate: float = option(2e-2, "Beside Muon, for the norms.", at_least=0)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.optimizer not in ("muon", "adamw", "adam"):
      raise ValueError(f"unknown optimizer {self.optimizer!r}; choose from muon, adamw, adam")


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoopConfig(Options):
  """The training loop and its devices, for any objective."""

  steps: int = option(2000, "Optimizer steps. Each task has its own default.", at_least=0)
  mesh: str = option("", "Devices, such as fsdp=4,tensor=2. By default they share the batch.")
  micro_batch: int = option(0, "The most rows on a device at once; 0 for all that fit.", at_least=0)
  remat: bool = option(False, "Scan the layers, and compute each again in the backward pass.")
  attention: str = option("auto", "auto, dense, blocked, splash (TPU), triton or cudnn (NVIDIA).")
  round_products: bool = option(False, "Multiply float32 matrices in bfloat16, for the gradient.")
  log_every: int = option(50, "Steps between lines of train.jsonl.", at_least=1)
  save_every: int = option(500, "Steps between checkpoints, each validated.", at_least=1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SupervisedConfig(Options):
  """The settings that only supervised training has: a data budget, a loss and validation."""

  epochs: float = option(0.0, "Passes over the data, unless --steps is given.", at_least=0)
  tokens: int = option(0, "Or train until the rows have held this many tokens.", at_least=0)
  accumulate: int = option(1, "Batches in an optimizer step.", at_least=1, at_most=2**20)
  validation_rows: int = option(256, "The most validation problems at a checkpoint.", at_least=1)
  curve_problems: int = option(
    0, "Validation problems to solve at each checkpoint, for accuracy against cost.", at_least=0
  )
  keep_last: bool = option(False, "The model is the last checkpoint, not the best validated one.")
  loss: str = option("", "Your own loss, as file.py:name, in place of the paper's.")
  paper_loss: LossConfig = section(LossConfig)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.loss and not callable(plugins.resolve(self.loss, "loss")):
      raise ValueError(f"a loss is a function, named as file.py:name; got {self.loss!r}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(Options):
  """All the settings of a command's run. A run uses only the sections that apply to it."""

  seed: int = option(0, "Seeds the weights and the order of the data.", at_least=0)
  reasoning: MethodConfig = section(MethodConfig)
  inputs: InputConfig = section(InputConfig)
  new_model: NewModelConfig = section(NewModelConfig)
  tiles: TileConfig = section(TileConfig)
  tuning: TuningConfig = section(TuningConfig)
  adapter: AdapterConfig = section(AdapterConfig)
  optimization: OptimizerConfig = section(OptimizerConfig)
  loop: LoopConfig = section(LoopConfig)
  rows: RowSettings = section(RowSettings)
  supervised: SupervisedConfig = section(SupervisedConfig)

  def __post_init__(self) -> None:
    super().__post_init__()
    method = methods.BUILT_IN.get(self.reasoning.method)
    if method and self.rows.hide_frames and not method.hidden_frames:
      raise ValueError("hide_frames is for --method=interleaved")
    if method and self.rows.hide_words and not method.draws_states:
      raise ValueError("hide_words is for --method=mvot")
    if self.rows.reveal_share and not self.reasoning.has_canvas:
      raise ValueError("reveal_share is for --draw=parallel")
    if self.new_model.window and self.tiles.lossy_codes:
      raise ValueError("a window needs end_rows, and no lossy_codes")
    if self.reasoning.has_canvas and self.new_model.coupled_steps:
      raise ValueError("coupled_steps is for a model that draws code by code")
    for flag in CANVAS_PRIORS:
      if getattr(self.new_model, flag) and not (
        self.reasoning.has_canvas and self.new_model.window
      ):
        raise ValueError(f"{flag} needs a window and --draw=parallel; or else give --no{flag}")
    if self.optimization.optimizer == "muon" and (self.loop.remat or not self.tuning.full_finetune):
      raise ValueError("remat and adapters need --optimizer=adamw or adam")

  @classmethod
  def from_flags(cls, **values: Any) -> Self:
    """Returns the default settings, with these flags' values."""
    return cls().with_flags(**values)

  @property
  def mesh_spec(self) -> str:
    """The devices to train on. By default they share the batch."""
    return self.loop.mesh or sharding.data_parallel(self.rows.batch_size)

  def with_budget_as_steps(self, rows_per_epoch: int, tokens_per_row: float) -> Self:
    """Returns the config with the steps that its tokens or its epochs come to, if it has either."""
    budget = self.supervised
    rows = budget.tokens / tokens_per_row if budget.tokens else budget.epochs * rows_per_epoch
    steps = math.ceil(rows / (self.rows.batch_size * budget.accumulate))
    return self.with_flags(steps=steps) if rows else self
