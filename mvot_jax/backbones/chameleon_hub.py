"""Hugging Face's layout: config.json, tokenizer.json and the weights, whole or in shards."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from etils import epath

from mvot_jax.backbones import chameleon_checkpoint, tokenizer_files
from mvot_jax.backbones.chameleon_checkpoint import (
  VQ_PREFIX,
  Checkpoint,
  PictureSettings,
  VQWeights,
  split_vq,
)
from mvot_jax.checkpoints import safetensors_files, weight_files
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files, hosts
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers.vqgan_network import VQConfig

_Config = TypeVar("_Config", TransformerConfig, VQConfig)

CONFIG, _INDEX = "config.json", "model.safetensors.index.json"
OUTPUTS = (CONFIG, *weight_files.MODEL, *tokenizer_files.FILES, *chameleon_checkpoint.FILES)
_TIED = ("model.embed_tokens.weight", "lm_head.weight")
_SHARD_BYTES = 2**28  # A shard is in memory twice while it is written.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_scaling": None}


def holds_checkpoint(folder: epath.Path) -> bool:
  """An adapter's folder and Meta's layout may have a config.json too, but not the weights."""
  return (folder / CONFIG).exists() and bool(weight_files.candidates(folder, weight_files.MODEL))


def read(folder: epath.Path) -> Checkpoint:
  record = files.read_json(folder / CONFIG)
  with files.located(folder / CONFIG):
    config, vq_config = read_configs(record)
  named = record.get("transformers_weights")
  stored, vq = split_vq(weight_files.read(folder, (str(named),) if named else weight_files.MODEL))
  # Older releases of transformers saved RoPE's frequencies, which follow from the config.
  readers = {n: r for n, r in stored.readers.items() if not n.endswith("rotary_emb.inv_freq")}
  tied = bool(record.get("tie_word_embeddings"))
  if tied and (found := [readers[name] for name in _TIED if name in readers]):
    readers = dict.fromkeys(_TIED, found[0]) | readers  # If both are stored, both count.
  return Checkpoint(
    config=config,
    tensors=LazyTensors(readers),
    vq=VQWeights(config=vq_config, tensors=vq),
    tokenizer_json=tokenizer_files.read(folder),
    pictures=chameleon_checkpoint.read(folder, vq_config) or PictureSettings("hf"),
    tied=tied,
  )


def read_configs(record: Mapping[str, Any]) -> tuple[TransformerConfig, VQConfig]:
  if record.get("model_type") != "chameleon":
    raise ValueError(f"model_type is {record.get('model_type')!r}, not 'chameleon'")
  if record.get("quantization_config"):
    raise ValueError("it has a quantization_config, and quantized weights are not supported")
  rope = record.get("rope_parameters") or {}  # Where transformers 5 keeps the base.
  for key, value in (_FIXED | {"rope_type": "default"}).items():
    if (found := {**record, **rope}.get(key, value)) != value:
      raise ValueError(f"{key} is {found!r}; Chameleon has {value!r}")
  heads = record.get("num_attention_heads", TransformerConfig.num_attention_heads)
  shared = {"num_key_value_heads": record.get("num_key_value_heads") or heads}
  config = _from_record(TransformerConfig, {**record, **rope, **shared})
  return config, _from_record(VQConfig, record.get("vq_config") or {})


def write(checkpoint: Checkpoint, folder: epath.Path) -> None:
  ids = tokenizer_files.token_ids(checkpoint.tokenizer_json)
  vq = {VQ_PREFIX + name: reader for name, reader in checkpoint.vq.tensors.readers.items()}
  tensors = LazyTensors(checkpoint.tensors.readers | vq)
  _write_weights(folder, tensors, checkpoint.config, checkpoint.vq.config, ids)
  if hosts.is_first():
    tokenizer_files.write(checkpoint.tokenizer_json, folder)
    chameleon_checkpoint.write(folder, checkpoint.pictures, checkpoint.vq.config)


def _write_weights(
  folder: epath.Path,
  tensors: Mapping[str, np.ndarray],
  config: TransformerConfig,
  vq_config: VQConfig,
  token_ids: Mapping[str, int],
) -> None:
  """Writes the shards, each before the next is read, and then config.json."""
  folder.mkdir(parents=True, exist_ok=True)
  places: dict[str, str] = {}
  shard: dict[str, np.ndarray] = {}
  total, dtypes = 0, {}
  for count, name in enumerate(tensors, 1):
    shard[name] = tensors[name]
    total, dtypes[name] = total + shard[name].nbytes, shard[name].dtype.name
    if count == len(tensors) or sum(t.nbytes for t in shard.values()) >= _SHARD_BYTES:
      file = f"model-{len(set(places.values())) + 1:05}.safetensors"
      safetensors_files.write(folder / file, shard)
      places, shard = places | dict.fromkeys(shard, file), {}
  if hosts.is_first():
    files.write_json(folder / _INDEX, {"metadata": {"total_size": total}, "weight_map": places})
    write_config(folder, config, vq_config, token_ids, dtypes["model.layers.0.mlp.up_proj.weight"])


def write_config(
  folder: epath.Path,
  config: TransformerConfig,
  vq_config: VQConfig,
  token_ids: Mapping[str, int],
  dtype: str,
) -> None:
  record = {
    "model_type": "chameleon",
    "architectures": ["ChameleonForConditionalGeneration"],
    "torch_dtype": dtype,
    "tie_word_embeddings": False,
    "bos_token_id": token_ids["<s>"],
    **dataclasses.asdict(config),
    "vq_config": dataclasses.asdict(vq_config),
    "vocabulary_map": dict(token_ids),
  }
  files.write_json(folder / CONFIG, record)


def _from_record(kind: type[_Config], record: Mapping[str, Any]) -> _Config:
  given = {
    f.name: record[f.name] for f in dataclasses.fields(kind) if record.get(f.name) is not None
  }
  return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in given.items()})  # type: ignore[arg-type]
