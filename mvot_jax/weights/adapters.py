"""LoRA adapters in PEFT's format."""

import dataclasses
import functools
from collections.abc import Mapping

import numpy as np
from etils import epath

from mvot_jax import hosts
from mvot_jax.environments import files
from mvot_jax.model.lora import LoraConfig
from mvot_jax.weights import safetensors_files
from mvot_jax.weights.tensors import LazyTensors

CONFIG, _WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_PREFIX = "base_model.model."
_UNSUPPORTED = (
  "use_dora",
  "rank_pattern",
  "alpha_pattern",
  "layers_to_transform",
  "layer_replication",
  "lora_bias",
  "alora_invocation_tokens",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter:
  config: LoraConfig
  tensors: Mapping[str, np.ndarray]  # Each lora_A and lora_B, and perhaps a new lm_head.
  base: str  # The folder or hub id of the model that it adapts.

  def merged_into(self, tensors: LazyTensors) -> LazyTensors:
    """Returns the adapted model's plain weights, in float32."""

    def merged(name: str) -> np.ndarray:
      weight = (self.tensors if name in self.tensors else tensors)[name].astype(np.float32)
      down, up = (name.replace(".weight", f".lora_{part}.weight") for part in "AB")
      if down == name or down not in self.tensors:
        return weight
      update = self.tensors[up].astype(np.float32) @ self.tensors[down].astype(np.float32)
      return weight + self.config.alpha / self.config.rank * update

    return LazyTensors({name: functools.partial(merged, name) for name in tensors})


def read(folder: epath.Path) -> Adapter:
  record = files.read_json(folder / CONFIG)
  readers = safetensors_files.read(folder / _WEIGHTS).readers
  tensors = LazyTensors({name.removeprefix(_PREFIX): reader for name, reader in readers.items()})
  with files.located(folder / CONFIG):
    if record["peft_type"] != "LORA":
      raise ValueError(f"peft_type is {record['peft_type']!r}, not 'LORA'")
    if used := next((key for key in _UNSUPPORTED if record.get(key)), None):
      raise ValueError(f"{used} is not supported")
    if (start := record.get("init_lora_weights", True)) not in (True, False, "gaussian"):
      raise ValueError(f"init_lora_weights={start!r} is not supported: it may alter the base")
    config = LoraConfig(
      rank=record["r"],
      alpha=float(record["lora_alpha"] * (record["r"] ** 0.5 if record.get("use_rslora") else 1)),
      dropout=float(record.get("lora_dropout", 0)),
      # From the tensors, since target_modules may be a pattern.
      targets=tuple(sorted({name.split(".")[-3] for name in tensors if ".lora_" in name})),
      trains_head="lm_head.weight" in tensors,
    )
    return Adapter(config=config, tensors=tensors, base=record.get("base_model_name_or_path") or "")


def write(adapter: Adapter, folder: epath.Path) -> None:
  config = adapter.config
  folder.mkdir(parents=True, exist_ok=True)
  safetensors_files.write(folder / _WEIGHTS, {_PREFIX + n: t for n, t in adapter.tensors.items()})
  record = {
    "peft_type": "LORA",
    "base_model_name_or_path": adapter.base,
    "r": config.rank,
    "lora_alpha": config.alpha,
    "lora_dropout": config.dropout,
    "target_modules": sorted(config.targets),
    "modules_to_save": ["lm_head"] if config.trains_head else None,
    "bias": "none",
    "inference_mode": True,
  }
  if hosts.is_first():
    files.write_json(folder / CONFIG, record)
