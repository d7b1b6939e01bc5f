"""The settings of a training run."""

import dataclasses

from mvot_jax.model.config import TransformerConfig
from mvot_jax.options import check_bounds, option
from mvot_jax.training.loss import LossConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig(LossConfig):
  method: str = option("mvot", "What the model learns to write: mvot.")
  steps: int = option(2000, "Optimizer steps. Each task has its own default.", at_least=0)
  seed: int = option(0, "Seeds the weights and the order of the data.", at_least=0)

  batch_size: int = option(8, "Rows (trunks) in a step.", at_least=1)
  branches: int = option(2, "Branches in a row: steps of the trace that it teaches.", at_least=1)
  sample_branches: bool = option(True, "Pick a row's branches at random; else use all of --data's.")
  change_weight: float = option(10.0, "Loss weight of words and of codes that change.", at_least=0)
  number_steps: bool = option(True, "Number the actions in the prompt and in the trace.")

  width: int = option(64, "Width of a new model.", at_least=2)
  layers: int = option(3, "Layers of a new model.", at_least=1)
  heads: int = option(4, "Attention heads of a new model.", at_least=1)
  max_codes: int = option(1024, "The most codes that a new tokenizer may learn.", at_least=3)
  end_rows: bool = option(True, "Close each row of codes with a blank, to mark the grid's edge.")

  learning_rate: float = option(9e-3, "Muon's peak rate, for the blocks' matrices.", at_least=0)
  embedding_rate: float = option(3e-3, "Adam's, for the embeddings and the head.", at_least=0)
  norm_rate: float = option(2e-2, "Adam's, for the norms.", at_least=0)

  mesh: str = option("", "Devices, such as fsdp=4,tensor=2. By default they share the batch.")
  log_every: int = option(50, "Steps between lines of train.jsonl.", at_least=1)
  save_every: int = option(500, "Steps between checkpoints, each validated.", at_least=1)

  def __post_init__(self) -> None:
    check_bounds(self)
    if self.label_smoothing >= 1:
      raise ValueError(f"label_smoothing must be below 1; got {self.label_smoothing}")
    if self.method != "mvot":
      raise ValueError(f"unknown method {self.method!r}; choose from mvot")
    self.transformer(vocab_size=1)

  def transformer(self, vocab_size: int) -> TransformerConfig:
    return TransformerConfig(
      vocab_size=vocab_size,
      hidden_size=self.width,
      intermediate_size=2 * self.width,
      num_hidden_layers=self.layers,
      num_attention_heads=self.heads,
      num_key_value_heads=self.heads,
    )

  def identity(self) -> dict[str, object]:
    """The settings that a resumed run must keep."""
    free = ("mesh", "log_every", "save_every")
    return {key: value for key, value in dataclasses.asdict(self).items() if key not in free}
