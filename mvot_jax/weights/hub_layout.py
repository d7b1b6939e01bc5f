"""Hugging Face's layout: config.json, tokenizer.json and safetensors shards."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, TypeVar

import numpy as np
from etils import epath

from mvot_jax import hosts
from mvot_jax.environments import files
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers.vqgan import PIXEL_SCALES
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.weights import safetensors_files
from mvot_jax.weights.chameleon import VQ_PREFIX, Checkpoint, VQWeights
from mvot_jax.weights.tensors import LazyTensors

_Config = TypeVar("_Config", TransformerConfig, VQConfig)

CONFIG, _INDEX, _SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_TOKENIZER, _PREPROCESSOR = "tokenizer.json", "preprocessor_config.json"
OUTPUTS = (CONFIG, _INDEX, _SINGLE, _TOKENIZER, _PREPROCESSOR, "tokenizer_config.json")
_SHARD_BYTES = 2**28  # A shard is in memory twice while it is written.
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_scaling": None}


def read(folder: epath.Path) -> Checkpoint:
  record = files.read_json(folder / CONFIG)
  with files.located(folder / CONFIG):
    config, vq_config = read_configs(record)
  if (folder / _INDEX).exists():
    index = files.read_json(folder / _INDEX)
    with files.located(folder / _INDEX):
      shards = sorted(set(index["weight_map"].values()))
  else:
    shards = [_SINGLE]
  readers = {
    n: r for shard in shards for n, r in safetensors_files.read(folder / shard).readers.items()
  }
  vq = {n.removeprefix(VQ_PREFIX): readers.pop(n) for n in list(readers) if n.startswith(VQ_PREFIX)}
  return Checkpoint(
    config=config,
    tensors=LazyTensors(readers),
    vq=VQWeights(config=vq_config, tensors=LazyTensors(vq)),
    tokenizer_json=files.read_text(folder / _TOKENIZER),
    pixel_recipe=_pixel_recipe(folder / _PREPROCESSOR),
  )


def read_configs(record: Mapping[str, Any]) -> tuple[TransformerConfig, VQConfig]:
  if record.get("model_type") != "chameleon":
    raise ValueError(f"model_type is {record.get('model_type')!r}, not 'chameleon'")
  rope = record.get("rope_parameters") or {}  # Where transformers 5 keeps the base.
  for key, value in (_FIXED | {"rope_type": "default"}).items():
    if (found := {**record, **rope}.get(key, value)) != value:
      raise ValueError(f"{key} is {found!r}; Chameleon has {value!r}")
  heads = record.get("num_attention_heads", TransformerConfig.num_attention_heads)
  shared = {"num_key_value_heads": record.get("num_key_value_heads") or heads}
  config = _from_record(TransformerConfig, {**record, **rope, **shared})
  return config, _from_record(VQConfig, record.get("vq_config") or {})


def write(checkpoint: Checkpoint, folder: epath.Path) -> None:
  tokenizer = json.loads(checkpoint.tokenizer_json)
  ids = tokenizer["model"]["vocab"] | {t["content"]: t["id"] for t in tokenizer["added_tokens"]}
  vq = {VQ_PREFIX + name: reader for name, reader in checkpoint.vq.tensors.readers.items()}
  tensors = LazyTensors(checkpoint.tensors.readers | vq)
  _write_weights(folder, tensors, checkpoint.config, checkpoint.vq.config, ids)
  if not hosts.is_first():
    return
  (folder / _TOKENIZER).write_text(checkpoint.tokenizer_json)
  special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
  special |= {"sep_token": "<reserved08706>", "tokenizer_class": "PreTrainedTokenizerFast"}
  files.write_json(folder / "tokenizer_config.json", special)
  side = checkpoint.vq.config.resolution
  pixels = {
    "image_processor_type": "ChameleonImageProcessor",
    "size": {"shortest_edge": side},
    "crop_size": {"height": side, "width": side},
    "rescale_factor": PIXEL_SCALES[checkpoint.pixel_recipe],
  }
  files.write_json(folder / _PREPROCESSOR, pixels)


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


def _pixel_recipe(path: epath.Path) -> str:
  record = files.read_json(path) if path.exists() else {}
  with files.located(path):
    shift = [record.get(key, 1) for key in ("image_mean", "image_std")]
    for recipe, scale in PIXEL_SCALES.items():
      if np.isclose(record.get("rescale_factor", PIXEL_SCALES["hf"]), scale) and np.all(
        np.hstack(shift) == 1
      ):
        return recipe
    raise ValueError("it normalizes pixels as neither Hugging Face's nor Meta's Chameleon does")


def _from_record(kind: type[_Config], record: Mapping[str, Any]) -> _Config:
  given = {
    f.name: record[f.name] for f in dataclasses.fields(kind) if record.get(f.name) is not None
  }
  return kind(**{key: tuple(v) if isinstance(v, list) else v for key, v in given.items()})  # type: ignore[arg-type]
