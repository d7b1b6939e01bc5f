"""LoRA (Hu et al., 2021), wrapped around a finished transformer."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mvot_jax.model.transformer import Transformer

TARGETS = {
  **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "self_attn"),
  **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mlp"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
  rank: int
  alpha: float
  dropout: float
  targets: tuple[str, ...]
  trains_head: bool

  def __post_init__(self) -> None:
    if not self.targets or set(self.targets) - set(TARGETS):
      raise ValueError(f"LoRA targets must be among {', '.join(TARGETS)}; got {self.targets}")
    if self.rank < 1 or not 0 <= self.dropout < 1:
      raise ValueError(f"LoRA needs a rank of 1 or more and a dropout below 1; got {self}")


class DropoutKey(nnx.Variable):
  """Random bits, set anew for every batch."""


class LoraLinear(nnx.Module):
  """W x + (alpha / rank) B A dropout(x). `nnx.LoRA` has neither the scale nor the dropout."""

  def __init__(self, base: nnx.Linear, config: LoraConfig, rng: np.random.Generator):
    self.base, self.scale, self.dropout, self.training = (
      base,
      config.alpha / config.rank,
      config.dropout,
      False,
    )
    (size_in, size_out), (axis_in, axis_out) = base.kernel.shape, base.kernel.axes
    down = rng.uniform(-1, 1, (size_in, config.rank)) / size_in**0.5  # As PEFT draws it.
    self.lora_A = nnx.LoRAParam(jnp.asarray(down, jnp.float32), axes=(axis_in, None))
    self.lora_B = nnx.LoRAParam(jnp.zeros((config.rank, size_out)), axes=(None, axis_out))
    self.key = DropoutKey(jnp.zeros(2, jnp.uint32), axes=(None,))

  def __call__(self, x: Float[Array, "... I"]) -> Float[Array, "... O"]:
    kept = x
    if self.training and self.dropout:
      key = jax.random.wrap_key_data(self.key[...], impl="threefry2x32")
      kept = jnp.where(jax.random.bernoulli(key, self.dropout, x.shape), 0, x / (1 - self.dropout))
    down, up = (part[...].astype(x.dtype) for part in (self.lora_A, self.lora_B))
    return self.base(x) + self.scale * (kept @ down @ up)


def add_lora(transformer: Transformer, config: LoraConfig, seed: int = 0) -> None:
  """Wraps the target layers in place. Their outputs do not change until they are trained."""
  rng = np.random.default_rng(seed)
  for layer in transformer.layers:
    for target in sorted(config.targets):
      owner = getattr(layer, TARGETS[target])
      setattr(owner, target, LoraLinear(getattr(owner, target), config, rng))


def start_dropout(transformer: Transformer, key: Array) -> None:
  for index, wrapper in enumerate(_wrappers(transformer)):
    wrapper.training = True
    wrapper.key[...] = jax.random.bits(jax.random.fold_in(key, index), wrapper.key.shape)


def trained_weights(config: LoraConfig | None) -> nnx.filterlib.Filter:
  """Selects the adapter and perhaps the head; with no adapter, every weight."""
  if config is None:
    return nnx.Param
  return (nnx.LoRAParam, nnx.PathContains("lm_head")) if config.trains_head else nnx.LoRAParam


def _wrappers(transformer: Transformer) -> Iterator[LoraLinear]:
  return (module for _, module in nnx.iter_modules(transformer) if isinstance(module, LoraLinear))
