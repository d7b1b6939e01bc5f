"""Writing any model in Hugging Face's layout, tensor by tensor and with no device."""

import dataclasses
import functools

import numpy as np
from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import files
from mvot_jax.tokenizers.chameleon_text import ChameleonText, token_names
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.weights import adapter_config, hub_layout, store, tensors
from mvot_jax.weights.chameleon import Checkpoint
from mvot_jax.weights.origin import Source, read_origin
from mvot_jax.weights.tensors import LazyTensors

_OUTPUTS = (*hub_layout.OUTPUTS, store.INDEX, adapter_config.FILE, "model", "params.json")


def export(
  source: Source,
  adapter: Source | None,
  vqgan: Source | None,
  out: epath.Path,
  for_transformers: bool,
  dtype: str = "",
  vq_dtype: str = "",
  own: store.Replacements = store.Replacements(),
) -> None:
  """Merges any adapter into the weights. What is written loads here again, whatever it was."""
  store.check_dtype(dtype or "float32")
  outputs.check_free(out, "convert", None, _OUTPUTS)
  if store.is_small(index := store.read_index(source, adapter)):
    model = store.read(source, dtype or "float32", adapter, vqgan, vq_dtype=vq_dtype, own=own)
    if for_transformers and model.network.adapter:
      raise ValueError(f"{source} is a small model with an adapter, which transformers cannot read")
    if for_transformers and model.network.config.has_window:
      raise ValueError(
        f"{source} has a window and 2D positions, which transformers cannot run; "
        "train it with --preset=plain"
      )
    store.write(model, out)
    if for_transformers:
      _describe_small(model, out)
    return
  index = store.with_vq_dtype(index, vq_dtype)
  origin = read_origin(source, adapter, vqgan or index.get("vqgan"))
  checkpoint = origin.adapter.merged(origin.checkpoint) if origin.adapter else origin.checkpoint
  with files.located(source):
    weights = _checked_weights(checkpoint, dtype)
  hub_layout.write(dataclasses.replace(checkpoint, tensors=weights), out)
  index.pop("vqgan", None)
  if index.pop("base_digest", None) or origin.digest:
    index["digest"] = outputs.digest(origin.fingerprint())[:8]
  store.write_index(out, index, not checkpoint.pictures.resizing)


def _checked_weights(checkpoint: Checkpoint, dtype: str) -> LazyTensors:
  """Checks all that can be checked before a byte is written; shapes, as tensors are read."""
  shapes, weights = tensors.tensor_shapes(checkpoint.config), checkpoint.tensors
  checkpoint.vq.read()
  text = ChameleonText(checkpoint.tokenizer_json, checkpoint.config.vocab_size)
  text.vocabulary(checkpoint.vq.config.num_embeddings)

  def read(name: str) -> np.ndarray:
    tensor = tensors.checked(name, weights[name], shapes[name])
    return tensor.astype(dtype) if dtype else tensor

  return LazyTensors({name: functools.partial(read, name) for name in shapes})


def _describe_small(model: store.Contents, out: epath.Path) -> None:
  """Adds a config.json. transformers has no patch VQ, so it makes a tiny unused VQGAN instead."""
  vocabulary = model.processor.vocabulary
  unused = VQConfig(
    num_embeddings=vocabulary.num_codes, base_channels=32, channel_multiplier=(1,), num_res_blocks=1
  )
  names = token_names(vocabulary) | {"<image>": vocabulary.pad}
  hub_layout.write_config(out, model.network.config, unused, names, model.network.dtype.name)
