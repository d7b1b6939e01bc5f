"""LoRA (Hu et al., 2021), wrapped around a finished transformer."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mvot_jax.model import hardware
from mvot_jax.model.ops import DropoutKey, dropout
from mvot_jax.model.transformer import NewRows, Transformer

TARGETS = {
  **dict.fromkeys(("q_proj", "k_proj", "v_proj", "o_proj"), "self_attn"),
  **dict.fromkeys(("gate_proj", "up_proj", "down_proj"), "mlp"),
}


class LayerLora(NamedTuple):
  """The rank and the alpha of one adapted projection."""

  layer: int
  target: str
  rank: int
  alpha: float


@dataclasses.dataclass(frozen=True, kw_only=True)
class LoraConfig:
  """The settings of an adapter.

  Where layers differ, `by_layer` lists those that are adapted, and `rank` is their largest. Every
  layer still gets factors of that rank, so that layers can be stacked. The rows and columns that it
  lacks are zero in both factors, where no gradient reaches them.

  `head_rows` are the tokens whose rows of the head are trained, where the whole head is not.
  """

  rank: int
  alpha: float
  dropout: float
  targets: tuple[str, ...]
  trains_head: bool
  by_layer: tuple[LayerLora, ...] = ()
  dora: bool = False
  head_rows: range = range(0)

  def __post_init__(self) -> None:
    if not self.targets or set(self.targets) - set(TARGETS):
      raise ValueError(f"LoRA targets must be among {', '.join(TARGETS)}; got {self.targets}")
    if self.rank < 1 or not 0 <= self.dropout < 1:
      raise ValueError(f"LoRA needs a rank of 1 or more and a dropout below 1; got {self}")

  @classmethod
  def from_layers(
    cls, layers: Sequence[LayerLora], num_layers: int, dropout: float, trains_head: bool, dora: bool
  ) -> "LoraConfig":
    """Returns the config that adapts these projections. It lists them only if they differ."""
    rank, alpha = max((each.rank, each.alpha) for each in layers)
    targets = tuple(sorted({each.target for each in layers}))
    uniform = cls(
      rank=rank, alpha=alpha, dropout=dropout, targets=targets, trains_head=trains_head, dora=dora
    )
    is_uniform = set(uniform.layers(num_layers)) == set(layers)
    return uniform if is_uniform else dataclasses.replace(uniform, by_layer=tuple(layers))

  @classmethod
  def from_json(cls, record: Mapping[str, Any]) -> "LoraConfig":
    """Reads what `to_json` gives."""
    return cls(**{**record, "targets": tuple(record["targets"]), "by_layer": ()})

  def to_json(self) -> dict[str, Any]:
    """Returns the settings of an adapter that `with_lora` made, for a model's index."""
    record = dataclasses.asdict(self)
    del record["head_rows"]  # Only Chameleon's adapters have any, and PEFT's files hold those.
    return record

  def layers(self, num_layers: int) -> Sequence[LayerLora]:
    """Returns every adapted projection of a model with this many layers."""
    return self.by_layer or [
      LayerLora(layer, target, self.rank, self.alpha)
      for layer in range(num_layers)
      for target in self.targets
    ]


class Scale(nnx.Variable):
  """LoRA's alpha / rank. It is an array because stacked layers may differ in it."""


class Gain(nnx.Variable):
  """The factor by which DoRA multiplies each output. Training leaves it as it was loaded."""


ADAPTER_WEIGHTS = (nnx.LoRAParam, Gain)


class LoraLinear(nnx.Module):
  """The layer W x + (alpha / rank) B A dropout(x). `nnx.LoRA` has no scale and no dropout."""

  def __init__(self, base: nnx.Linear, config: LoraConfig, scale: float, rng: np.random.Generator):
    self.base, self.dropout = base, config.dropout
    (size_in, size_out), (axis_in, axis_out) = base.kernel.shape, base.kernel.axes
    # This is PEFT's initialization.
    down = rng.uniform(-1, 1, (size_in, config.rank)) / size_in**0.5
    self.lora_A = nnx.LoRAParam(jnp.asarray(down, jnp.float32), axes=(axis_in, None))
    self.lora_B = nnx.LoRAParam(jnp.zeros((config.rank, size_out)), axes=(None, axis_out))
    self.scale = Scale(jnp.asarray(scale, jnp.float32), axes=())
    self.gain = Gain(jnp.ones(size_out), axes=(axis_out,)) if config.dora else None
    self.key: DropoutKey | None = nnx.data(None)

  def __call__(self, x: Float[Array, "... I"]) -> Float[Array, "... O"]:
    kept = x
    if self.key is not None and self.dropout:
      kept = dropout(x, self.key[...], self.dropout)
    down, up, scale = (part[...].astype(x.dtype) for part in (self.lora_A, self.lora_B, self.scale))
    y = self.base(x) + hardware.linear(scale * hardware.linear(kept, down), up)
    return y if self.gain is None else (y * self.gain[...]).astype(y.dtype)


class HeadRows(nnx.Module):
  """A frozen head, of which a run of tokens' rows is replaced by rows that train in float32."""

  def __init__(self, base: nnx.Linear, tokens: range):
    self.base, self.first = base, tokens.start
    rows = base.kernel[:, tokens.start : tokens.stop].T.astype(jnp.float32)
    self.rows = nnx.LoRAParam(rows, axes=base.kernel.axes[::-1])

  def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... V"]:
    trained = hardware.linear(x, self.rows[...].T.astype(x.dtype))
    return jax.lax.dynamic_update_slice_in_dim(self.base(x), trained, self.first, axis=-1)


def add_lora(transformer: Transformer, config: LoraConfig, seed: int = 0) -> None:
  """Wraps the target layers in place. Their outputs do not change until they are trained."""
  rng = np.random.default_rng(seed)
  adapted = config.layers(transformer.config.num_hidden_layers)
  scales = {(each.layer, each.target): each.alpha / each.rank for each in adapted}
  for index, layer in enumerate(transformer.layers):
    for target in sorted(config.targets):
      owner = getattr(layer, TARGETS[target])
      scale = scales.get((index, target), 0.0)
      setattr(owner, target, LoraLinear(getattr(owner, target), config, scale, rng))
  if config.head_rows:
    transformer.lm_head = HeadRows(transformer.lm_head, config.head_rows)  # type: ignore[assignment]


def without_lora(transformer: Transformer) -> Transformer:
  """Returns the base transformer, which shares its weights with the adapted one."""

  def unwrap(_: object, module: nnx.Module) -> nnx.Module:
    return module.base if isinstance(module, LoraLinear | HeadRows) else module

  return nnx.recursive_map(unwrap, transformer)


def module_name(layer: int, target: str) -> str:
  """Returns the name that Hugging Face's model gives a projection."""
  return f"model.layers.{layer}.{TARGETS[target]}.{target}"


def start_dropout(transformer: Transformer, key: Array) -> None:
  """Gives every adapted layer a dropout key derived from `key`, in place."""
  for index, wrapper in enumerate(_lora_layers(transformer)):
    shape = *wrapper.lora_A.shape[:-2], 2  # Stacked layers have a key each.
    bits = jax.random.bits(jax.random.fold_in(key, index), shape, jnp.uint32)
    wrapper.key = DropoutKey(bits, axes=(None,))


def trained_weights(config: LoraConfig | None) -> nnx.filterlib.Filter:
  """Selects the adapter, any new rows and perhaps the head; with no adapter, every weight."""
  if config is None:
    return nnx.Param
  if config.trains_head:
    return nnx.LoRAParam, nnx.PathContains("lm_head")
  return nnx.LoRAParam, NewRows


def _lora_layers(transformer: Transformer) -> Iterator[LoraLinear]:
  return (module for _, module in nnx.iter_modules(transformer) if isinstance(module, LoraLinear))
