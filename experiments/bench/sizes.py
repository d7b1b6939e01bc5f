"""What the benchmarks run: models of random weights, and the paper's shape of sequence."""

import dataclasses
import zlib

import numpy as np

from mvot_jax.model.config import TransformerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sizes:
  trained: TransformerConfig
  decoded: TransformerConfig
  dtype: str = "float32"
  remat: bool = False
  frame_side: int = 32
  num_codes: int = 8192
  actions: int = 9  # The paper's mean maze.
  instruction_tokens: int = 100  # With the actions, about the length of the paper's prompt.
  branches: int = 5
  padded_context: int = 2600  # The released code pads every row to these two lengths.
  padded_target: int = 1299
  traces: int = 8  # For each model.
  dataset: int = 200  # Problems, and then ten times as many.
  compiles_peer: bool = True  # A further contender, with `torch.compile`.
  started: tuple[str, ...] = ("maze-small", "minibehavior-small", "frozenlake-small")
  run_flags: tuple[str, ...] = ()

  @property
  def is_exact(self) -> bool:
    """In bfloat16, rounding decides between close tokens, and two programs may differ."""
    return self.dtype == "float32"


def _model(width: int, inner: int, layers: int, heads: int, vocabulary: int) -> TransformerConfig:
  return TransformerConfig(
    vocab_size=vocabulary,
    hidden_size=width,
    intermediate_size=inner,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=heads,
  )


PRESETS = {
  "cpu": Sizes(trained=_model(256, 688, 4, 4, 16384), decoded=_model(768, 2048, 11, 12, 16384)),
  "7b": Sizes(
    trained=TransformerConfig(), decoded=TransformerConfig(), dtype="bfloat16", remat=True
  ),
  "tiny": Sizes(
    trained=_model(16, 32, 1, 2, 256),
    decoded=_model(16, 32, 1, 2, 256),
    frame_side=5,
    num_codes=64,
    actions=3,
    instruction_tokens=5,
    branches=2,
    padded_context=100,
    padded_target=40,
    traces=1,
    dataset=3,
    compiles_peer=False,
    started=("frozenlake-small",),
    run_flags=("--steps=2", "--sizes=3", "--test_count=2"),
  ),
}


def random_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
  """Depends on the name alone, so that ours and the peer's process draw the same weights."""
  rng = np.random.default_rng(zlib.crc32(name.encode()))
  if "norm" in name:
    return np.full(shape, name.endswith("weight"), np.float32)
  scale = 1.0 if "embed" in name else shape[-1] ** -0.5
  return rng.standard_normal(shape, np.float32) * np.float32(scale)
