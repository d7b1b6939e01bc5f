"""What our process and the PyTorch peer's have in common. It imports neither JAX nor PyTorch."""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.model.config import TransformerConfig

Tokens = Sequence[int]
CODE_CHANNELS = 256  # As in Chameleon's VQGAN.


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeerExample:
  """One example as the authors' 2n + 1 rows, with the model and the recipe that train on it."""

  rows: Sequence[tuple[Tokens, Tokens]]  # Each is a context and a target.
  padded_lengths: tuple[int, int]  # Of a context and of a target.
  pad: int
  codes: slice
  sizes: TransformerConfig
  dtype: str
  lora: Mapping[str, Any]  # Arguments of `peft.LoraConfig`.
  learning_rate: float


def random_tensor(name: str, shape: tuple[int, ...]) -> np.ndarray:
  """Returns random weights seeded by the name, so that both processes get the same values."""
  rng = np.random.default_rng(zlib.crc32(name.encode()))
  if "norm" in name:
    return np.full(shape, name.endswith("weight"), np.float32)
  scale = 1.0 if "embed" in name else shape[-1] ** -0.5
  return rng.standard_normal(shape, np.float32) * np.float32(scale)
