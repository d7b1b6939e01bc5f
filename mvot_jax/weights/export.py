"""Writing any model in Hugging Face's layout, tensor by tensor and with no device."""

import dataclasses
import functools

import numpy as np
from etils import epath

from mvot_jax import outputs
from mvot_jax.environments import files
from mvot_jax.model import lora
from mvot_jax.tokenizers.chameleon_text import ChameleonText, token_names
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.weights import adapters, hub_layout, store, tensors
from mvot_jax.weights.origin import Origin, Source, read_origin
from mvot_jax.weights.tensors import LazyTensors

_OUTPUTS = (*hub_layout.OUTPUTS, store.INDEX, adapters.CONFIG, "model", "params.json")


def export(
  source: Source,
  adapter: Source | None,
  vqgan: Source | None,
  out: epath.Path,
  for_transformers: bool,
  dtype: str = "",
) -> None:
  """Merges any adapter into the weights. What is written loads here again, whatever it was."""
  store.check_dtype(dtype or "float32")
  outputs.check_free(out, "convert", None, _OUTPUTS)
  if store.is_small(index := store.read_index(source, adapter)):
    model = store.load(source, dtype or "float32", adapter, vqgan=vqgan)
    store.save(model, out)
    if for_transformers:
      _describe_small(model, out)
    return
  origin = read_origin(source, adapter, vqgan or index.get("vqgan"))
  with files.located(source):
    weights = _checked_weights(origin, dtype)
  hub_layout.write(dataclasses.replace(origin.checkpoint, tensors=weights), out)
  store.write_index(out, {key: value for key, value in index.items() if key != "vqgan"})


def _checked_weights(origin: Origin, dtype: str) -> LazyTensors:
  """Checks all that can be checked before a byte is written; shapes, as tensors are read."""
  checkpoint, adapter = origin.checkpoint, origin.adapter
  shapes = tensors.tensor_shapes(checkpoint.config)
  tensors.check_names(shapes, checkpoint.tensors)
  checkpoint.vq.read()
  text = ChameleonText(checkpoint.tokenizer_json)
  text.vocabulary(checkpoint.config.vocab_size, checkpoint.vq.config.num_embeddings)
  if adapter:
    skeleton = tensors.without_values(checkpoint.config, np.float32)
    lora.add_lora(skeleton, adapter.config)
    tensors.assign(skeleton, adapter.tensors, None, lora.trained_weights(adapter.config))
  weights = adapter.merged_into(checkpoint.tensors) if adapter else checkpoint.tensors

  def read(name: str) -> np.ndarray:
    tensor = tensors.checked(name, weights[name], shapes[name])
    return tensor.astype(dtype) if dtype else tensor

  return LazyTensors({name: functools.partial(read, name) for name in shapes})


def _describe_small(model: store.Model, out: epath.Path) -> None:
  """Adds a config.json. transformers has no patch VQ, so it makes a tiny unused VQGAN instead."""
  vocabulary = model._codec.vocabulary
  unused = VQConfig(
    num_embeddings=vocabulary.num_codes, base_channels=32, channel_multiplier=(1,), num_res_blocks=1
  )
  names = token_names(vocabulary) | {"<image>": vocabulary.pad}
  dtype = model._transformer.lm_head.kernel.dtype.name
  hub_layout.write_config(out, model._transformer.config, unused, names, dtype)
