"""Sizes of the transformer, under the names of Hugging Face's `ChameleonConfig`."""

import dataclasses


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
  """The defaults are those of Chameleon and Anole 7B."""

  vocab_size: int = 65536
  hidden_size: int = 4096
  intermediate_size: int = 11008
  num_hidden_layers: int = 32
  num_attention_heads: int = 32
  num_key_value_heads: int = 32
  max_position_embeddings: int = 4096
  rms_norm_eps: float = 1e-5
  rope_theta: float = 10000.0
  swin_norm: bool = False  # Norms on each branch's output, as in the larger Chameleon.

  def __post_init__(self) -> None:
    heads, shared = self.num_attention_heads, self.num_key_value_heads
    if min(heads, shared, self.hidden_size, self.num_hidden_layers) < 1:
      raise ValueError(f"sizes must be positive; got {self}")
    if self.hidden_size % (2 * heads):
      raise ValueError(f"a width of {self.hidden_size} does not make {heads} heads of even size")
    if heads % shared:
      raise ValueError(f"{heads} heads cannot share {shared} key/value heads evenly")

  @property
  def head_dim(self) -> int:
    return self.hidden_size // self.num_attention_heads
