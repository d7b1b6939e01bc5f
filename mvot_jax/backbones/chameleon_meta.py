"""Meta's layout: models/<size>/consolidated.pth beside tokenizer/."""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tokenizers
import yaml
from etils import epath

from mvot_jax.backbones.chameleon_hub import Checkpoint, PictureSettings, VQWeights
from mvot_jax.checkpoints import weight_files
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers.text import parse_tokenizer
from mvot_jax.tokenizers.vqgan_network import VQConfig

_PARAMS = "params.json"
_NAMES = {
  "tok_embeddings": "model.embed_tokens",
  "norm": "model.norm",
  "output": "lm_head",
  "attention.wq": "self_attn.q_proj",
  "attention.wk": "self_attn.k_proj",
  "attention.wv": "self_attn.v_proj",
  "attention.wo": "self_attn.o_proj",
  "attention.q_normalization": "self_attn.q_norm",
  "attention.k_normalization": "self_attn.k_norm",
  "feed_forward.w1": "mlp.gate_proj",
  "feed_forward.w3": "mlp.up_proj",
  "feed_forward.w2": "mlp.down_proj",
  "attention_norm": "input_layernorm",
  "ffn_norm": "post_attention_layernorm",
}


def find(folder: epath.Path) -> epath.Path | None:
  """Returns the folder with params.json, at or below `folder`, or None if there is none."""
  found = [*files.glob(folder, _PARAMS), *files.glob(folder, f"models/*/{_PARAMS}")]
  if len(found) > 1:
    raise ValueError(f"{folder} holds several models; name one, such as {found[0].parent}")
  return found[0].parent if found else None


def read(folder: epath.Path) -> Checkpoint:
  """Opens the checkpoint whose transformer is in `folder`, with Hugging Face's tensor names."""
  record = files.read_json(folder / _PARAMS)
  with files.record_errors_at(folder / _PARAMS):
    config = _transformer_config(record | record.get("model", {}))
  shards = sorted(files.glob(folder, "consolidated*.pth"))
  if len(shards) != 1:
    raise ValueError(f"{folder}: needs one consolidated.pth; found {len(shards)}")
  readers = {}
  for name, reader in weight_files.read_files(shards).readers.items():
    if name != "rope.freqs":
      readers[_hub_name(name)] = functools.partial(_read_in_hub_layout, name, reader, config)
  tokenizer = files.absolute_path(folder).parent.parent / "tokenizer"
  vq = VQWeights(config=VQConfig(), tensors=LazyTensors({}))
  if (tokenizer / "vqgan.ckpt").exists():
    vq = read_vq(tokenizer / "vqgan.ckpt")
  return Checkpoint(
    config=config,
    tensors=LazyTensors(readers),
    vq=vq,
    tokenizer_json=_read_hub_tokenizer(tokenizer / "text_tokenizer.json"),
    image_settings=PictureSettings("meta"),
  )


def read_vq(path: epath.Path) -> VQWeights:
  """Reads a vqgan.ckpt, and the .yaml of the same name."""
  settings = path.with_suffix(".yaml")
  text = files.read_text(settings)
  with files.record_errors_at(settings):
    try:
      params = yaml.safe_load(text)["model"]["params"]
    except yaml.YAMLError as error:
      raise ValueError(f"truncated or invalid YAML: {error}") from error
    sizes = params["ddconfig"]
    config = VQConfig(
      embed_dim=params["embed_dim"],
      num_embeddings=params["n_embed"],
      latent_channels=sizes["z_channels"],
      resolution=sizes["resolution"],
      base_channels=sizes["ch"],
      channel_multiplier=tuple(sizes["ch_mult"]),
      num_res_blocks=sizes["num_res_blocks"],
      in_channels=sizes["in_channels"],
      out_channels=sizes["out_ch"],
      double_latent=sizes["double_z"],
      attn_type=sizes.get("attn_type", "vanilla"),
      attn_resolutions=tuple(sizes["attn_resolutions"]),
    )
  readers = weight_files.read_files([path]).readers
  # The rest, such as the discriminator, served only the VQGAN's own training.
  parts = ("encoder.", "decoder.", "quantize.", "quant_conv.", "post_quant_conv.")
  kept = {name: reader for name, reader in readers.items() if name.startswith(parts)}
  return VQWeights(config=config, tensors=LazyTensors(kept))


def _transformer_config(params: Mapping[str, Any]) -> TransformerConfig:
  """Returns the sizes that the contents of a params.json describe."""
  inner = int((params.get("ffn_dim_multiplier") or 1) * int(8 * params["dim"] / 3))
  multiple = params.get("multiple_of", 256)
  return TransformerConfig(
    vocab_size=params["vocab_size"],
    hidden_size=params["dim"],
    intermediate_size=-(-inner // multiple) * multiple,
    num_hidden_layers=params["n_layers"],
    num_attention_heads=params["n_heads"],
    num_key_value_heads=params.get("n_kv_heads") or params["n_heads"],
    rms_norm_eps=params.get("norm_eps", 1e-5),
    rope_theta=params.get("rope_theta", 10000.0),
    swin_norm=params.get("swin_norm", False),
  )


def _hub_name(name: str) -> str:
  """Returns Hugging Face's name for a tensor. An unknown name is kept, to be reported later."""
  match = re.fullmatch(r"(layers\.\d+\.)?(.+)\.(weight|bias)", name)
  if not match or match[2] not in _NAMES:
    return name
  layer, module, kind = match.groups()
  prefix = f"model.{layer}" if layer else ""
  return f"{prefix}{_NAMES[module]}.{kind}"


def _read_in_hub_layout(
  name: str, read: Callable[[], np.ndarray], config: TransformerConfig
) -> np.ndarray:
  """Reads a tensor, and reorders the channels of queries and keys as Hugging Face has them."""
  tensor, size = read(), config.head_dim
  # Meta's RoPE pairs neighbouring channels; ours needs a head's even channels before its odd.
  order = np.r_[0:size:2, 1:size:2]
  if "_normalization" in name and tensor.shape == (size,):
    heads = config.num_attention_heads if "q_norm" in name else config.num_key_value_heads
    return np.tile(tensor[order], (heads, 1))
  if re.search(r"\.w[qk]\.", name) and tensor.ndim == 2 and len(tensor) % size == 0:
    return tensor.reshape(-1, size, tensor.shape[1])[:, order].reshape(tensor.shape)
  return tensor


def _read_hub_tokenizer(path: epath.Path) -> str:
  """Returns Meta's tokenizer as Hugging Face has it: with an <image> token, and adding <s>."""
  tokenizer = parse_tokenizer(files.read_text(path).replace("<reserved08707>", "<image>"))
  start = [("<s>", tokenizer.token_to_id("<s>"))]
  tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
    "<s> $A", "<s> $A <s> $B", start
  )
  return tokenizer.to_str()
