"""One layer's LoRA on the host, in float32, with PyTorch's (out, in) layout and PEFT's names."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from mvot_jax.checkpoints.adapter_config import EMBEDDINGS

_Weight = Float[np.ndarray, "O I"]


@dataclasses.dataclass(frozen=True)
class Factors:
  """W + scale B A. DoRA (Liu et al., 2024) then gives each row the length in `magnitude`."""

  down: Float[np.ndarray, "R I"]
  up: Float[np.ndarray, "O R"]
  scale: float
  magnitude: Float[np.ndarray, " O"] | None = None

  @classmethod
  def none(cls, size_out: int, size_in: int) -> "Factors":
    return cls(np.zeros((0, size_in), np.float32), np.zeros((size_out, 0), np.float32), 0.0)

  @classmethod
  def read(cls, stored: Mapping[str, np.ndarray], module: str, scale: float) -> "Factors":
    down, up, *magnitude = (stored[n].astype(np.float32) for n in _names(module) if n in stored)
    return cls(down, up, scale, *magnitude)

  @staticmethod
  def shapes(
    module: str, size_out: int, size_in: int, rank: int, dora: bool
  ) -> dict[str, tuple[int, ...]]:
    shapes = [(rank, size_in), (size_out, rank), *[(size_out,)] * dora]
    return dict(zip(_names(module), shapes, strict=False))

  def tensors(self, module: str) -> dict[str, np.ndarray]:
    values = zip(_names(module), (self.down, self.up, self.magnitude), strict=True)
    return {name: value for name, value in values if value is not None}

  def merged(self, weight: _Weight) -> _Weight:
    return self._added(weight) * self.gain(weight)[:, None]

  def gain(self, weight: _Weight) -> Float[np.ndarray, " O"]:
    """What DoRA multiplies each output by."""
    if self.magnitude is None:
      return np.ones(len(self.up), np.float32)
    return self.magnitude / np.linalg.norm(self._added(weight), axis=1)

  def with_gain(self, weight: _Weight, gain: Float[np.ndarray, " O"]) -> "Factors":
    return dataclasses.replace(self, magnitude=gain * np.linalg.norm(self._added(weight), axis=1))

  def _added(self, weight: _Weight) -> _Weight:
    return weight.astype(np.float32) + self.scale * (self.up @ self.down)


def _names(module: str) -> list[str]:
  factor = "lora_embedding_{}" if module == EMBEDDINGS else "lora_{}.weight"
  return [f"{module}.{name}" for name in (*map(factor.format, "AB"), "lora_magnitude_vector")]
