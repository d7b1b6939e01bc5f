"""A Llama, a Mistral, a Qwen2 or a Qwen3 in Hugging Face's layout."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.backbones.chameleon_hub import CONFIG, read_tokenizer
from mvot_jax.checkpoints import tensors, weight_files
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files, hosts, outputs
from mvot_jax.model.config import CausalLMConfig, Family, Llama3Scaling
from mvot_jax.tokenizers.chat_text import ChatText

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDINGS, HEAD = "model.embed_tokens.weight", "lm_head.weight"
TEMPLATE = "chat_template.jinja"
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_GENERATION = "generation_config.json"
_QKV, _MLP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj", "down_proj")
_KEPT_BYTES = 2**31  # A step of a few thousand tokens on a model of 135M weights stays within it.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
  """A language model on disk. `tensors` has no head if that is tied to the embeddings."""

  config: CausalLMConfig
  tensors: LazyTensors
  record: Mapping[str, Any]  # The contents of config.json.
  tokenizer_json: str
  tokenizer_settings: Mapping[str, Any]
  generation_settings: Mapping[str, Any]

  def text_tokenizer(self) -> ChatText:
    """Returns the model's tokenizer, which knows every stop token that its configs name."""
    named = (each.get("eos_token_id") for each in (self.generation_settings, self.record))
    stops = [int(token) for ids in named if ids is not None for token in np.ravel(ids)]
    return ChatText(self.tokenizer_json, self.tokenizer_settings, stops, self.config.text_rows)

  def head(self) -> np.ndarray:
    """Reads the output head, which has a row for each token."""
    return self.tensors[EMBEDDINGS if self.config.family.is_tied else HEAD]

  def digest(self) -> str:
    """Returns a short digest of the weights, and of the settings that decide tokens and logits.

    Between the first layer and the last it reads only the norms, which keeps it quick.
    """
    config = self.config
    ends = ".layers.0.", f".layers.{config.num_hidden_layers - 1}."
    names = [x for x in self.tensors if "_proj" not in x or any(end in x for end in ends)]
    scaling = config.rope_scaling and dataclasses.astuple(config.rope_scaling)
    settings = config.rope_theta, scaling, config.rms_norm_eps, config.sliding_window
    tokens = json.loads(self.tokenizer_json)["model"]["vocab"]
    template = self.tokenizer_settings.get("chat_template")
    return outputs.digest(tensors.fingerprint(self.tensors, names), settings, tokens, template)[:8]

  def with_first_rows(self, count: int) -> "Checkpoint":
    """Returns the checkpoint with only the first rows of its tables."""
    if count >= self.config.text_rows:
      return self
    tables = [name for name in (EMBEDDINGS, HEAD) if name in self.tensors]
    cut = LazyTensors.from_function(lambda name: self.tensors[name][:count], tables)
    config = dataclasses.replace(self.config, vocab_size=count, text_rows=count)
    return dataclasses.replace(self, config=config, tensors=self.tensors | cut)


def model_type(folder: epath.Path) -> str | None:
  """Returns the `model_type` in a folder's config.json, or None if it has none."""
  record = files.read_optional_json(folder / CONFIG)
  with files.record_errors_at(folder / CONFIG):
    return record.get("model_type")


def read_config(folder: epath.Path) -> CausalLMConfig:
  """Returns a model's sizes, and refuses by name whatever in its config we cannot compute."""
  record = files.read_json(folder / CONFIG)
  with files.record_errors_at(folder / CONFIG):
    return _parse_config(record)


def read(folder: epath.Path) -> Checkpoint:
  """Opens the checkpoint in a folder. Its tensors are read only when they are asked for."""
  config = read_config(folder)
  stored = weight_files.read(folder, weight_files.MODEL)
  readers = weight_files.without_frequencies(stored)
  if config.family.is_tied and HEAD in readers:
    if np.array_equal(readers.setdefault(EMBEDDINGS, readers[HEAD])(), stored[HEAD]):
      del readers[HEAD]
    else:  # transformers, too, leaves tables apart if they were stored with different values.
      config = dataclasses.replace(config, layout=dataclasses.replace(config.layout, is_tied=False))
  with files.record_errors_at(folder):
    tensors.check_names(tensors.tensor_shapes(config), readers)
  settings = files.read_optional_json(folder / _TOKENIZER_CONFIG)
  if (folder / TEMPLATE).exists():
    settings = {**settings, "chat_template": files.read_text(folder / TEMPLATE)}
  return Checkpoint(
    config=config,
    tensors=LazyTensors(readers),
    record=files.read_json(folder / CONFIG),
    tokenizer_json=read_tokenizer(folder),
    tokenizer_settings=settings,
    generation_settings=files.read_optional_json(folder / _GENERATION),
  )


def write(checkpoint: Checkpoint, folder: epath.Path) -> None:
  """Writes a checkpoint that transformers loads. Its tables may have more rows than it had."""
  dtypes = weight_files.write_shards(checkpoint.tensors, folder)
  rows = len(checkpoint.tensors[EMBEDDINGS])
  if not hosts.is_first():
    return
  record = {name: x for name, x in checkpoint.record.items() if name != "torch_dtype"}
  record["vocab_size"], record["dtype"] = rows, dtypes[EMBEDDINGS]
  record["tie_word_embeddings"] = HEAD not in checkpoint.tensors
  files.write_json(folder / CONFIG, record)
  if checkpoint.generation_settings:
    files.write_json(folder / _GENERATION, checkpoint.generation_settings)
  write_tokenizer(checkpoint, folder)


def write_tokenizer(checkpoint: Checkpoint, folder: epath.Path) -> None:
  """Writes the tokenizer's files. Only tokenizer.json lists the added tokens."""
  (folder / _TOKENIZER).write_text(checkpoint.tokenizer_json)
  settings = dict(checkpoint.tokenizer_settings)
  settings.pop("added_tokens_decoder", None)
  files.write_json(folder / _TOKENIZER_CONFIG, settings)


def _parse_config(record: Mapping[str, Any]) -> CausalLMConfig:
  kind = record.get("model_type")
  if kind not in MODEL_TYPES:
    raise ValueError(f"model_type is {kind!r:.40}, not chameleon, {', '.join(MODEL_TYPES)}")
  if record.get("quantization_config"):
    raise ValueError("it has a quantization_config, and quantized weights are not supported")
  if "AutoModelForCausalLM" in (record.get("auto_map") or {}):
    raise ValueError("its auto_map names code of its own, which is never run here")
  full = _with_defaults(record)
  if full["hidden_act"] != "silu":
    raise ValueError(f"hidden_act is {full['hidden_act']!r:.40}; only silu is supported")
  biased: tuple[str, ...] = _QKV if kind == "qwen2" else ()
  if kind in ("llama", "qwen3") and full["attention_bias"]:
    biased += (*_QKV, "o_proj")
  if kind == "llama" and full["mlp_bias"]:
    biased += _MLP
  family = Family(
    qk_norm="rms" if kind == "qwen3" else "none",
    biased=biased,
    is_tied=bool(full["tie_word_embeddings"]),
    kept_bytes=_KEPT_BYTES,
  )
  sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "rms_norm_eps")
  heads = full["num_attention_heads"]
  return CausalLMConfig(
    **{name: full[name] for name in sizes},
    num_attention_heads=heads,
    num_key_value_heads=full["num_key_value_heads"] or heads,
    max_position_embeddings=full["max_position_embeddings"],
    rope_theta=float(full["rope_parameters"]["rope_theta"]),
    text_rows=full["vocab_size"],
    head_size=full.get("head_dim") or full["hidden_size"] // max(heads, 1),
    layout=family,
    rope_scaling=_parse_rope_scaling(full),
    sliding_window=0 if kind == "llama" else _parse_sliding_window(full),
  )


def _with_defaults(record: Mapping[str, Any]) -> dict[str, Any]:
  """Returns a config as transformers reads it, with its family's defaults and the newest keys."""
  import transformers  # It is slow to import.

  try:
    return transformers.AutoConfig.for_model(**json.loads(json.dumps(record))).to_dict()
  except Exception as error:  # Its checks raise errors that share no other base class.
    raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from error


def _parse_rope_scaling(config: Mapping[str, Any]) -> Llama3Scaling | None:
  rope = config["rope_parameters"]
  share = rope.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1
  if share != 1:
    raise ValueError(f"partial_rotary_factor is {share}; only 1 is supported")
  kind = rope.get("rope_type", "default")
  if kind == "default":
    return None
  if kind != "llama3":
    raise ValueError(f"its RoPE scaling has the rope_type {kind!r:.40}; only llama3 is supported")
  return Llama3Scaling(**{x.name: rope[x.name] for x in dataclasses.fields(Llama3Scaling)})


def _parse_sliding_window(config: Mapping[str, Any]) -> int:
  """Returns the window that every layer has, or 0 if none has one."""
  kinds = set(config.get("layer_types") or ["sliding_attention"])
  if kinds == {"full_attention"}:
    return 0
  if kinds != {"sliding_attention"}:
    raise ValueError(
      "its layer_types or max_window_layers give only some layers a sliding window, which is not "
      "supported"
    )
  return config["sliding_window"] or 0
