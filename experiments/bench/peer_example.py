"""What our process hands to the peer's for training. It imports neither JAX nor PyTorch."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

Tokens = Sequence[int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class PeerExample:
  """One example as the authors' 2n + 1 rows, each a context and a target, and how to learn it."""

  rows: Sequence[tuple[Tokens, Tokens]]
  pad: int
  codes: slice
  lora: Mapping[str, Any]  # Arguments of `peft.LoraConfig`.
  learning_rate: float
