"""A small model's files. Its sizes and tokenizers' settings go in `mvot.json`, the index."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.model import lora
from mvot_jax.model.config import CoupledConfig, GridConfig, TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.bpe import BPETokenizer, parse_tokenizer
from mvot_jax.tokenizers.interface import FrameTokenizer, TextTokenizer
from mvot_jax.tokenizers.lossy_vq import LossyVQ
from mvot_jax.tokenizers.oblong_vq import MosaicVQ, OblongVQ
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.tokenizers.unpadded_vq import UnpaddedVQ
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan import FittedVQGAN
from mvot_jax.weights import safetensors_files, tensors, vq_files

WEIGHTS, _TILES = "model.safetensors", "patch_vq.safetensors"
_CONFIGS = {"step_tokens": CoupledConfig, "window": GridConfig}
_MARKED_KINDS = {"unpadded": UnpaddedVQ, "oblong": OblongVQ, "mosaic": MosaicVQ}


def write(network: Network, processor: Processor, folder: epath.Path) -> dict[str, Any]:
  """Returns its fields of the index."""
  safetensors_files.write(folder / WEIGHTS, tensors.to_tensors(network.transformer()))
  index: dict[str, Any] = {
    "transformer": dataclasses.asdict(network.config),
    "vocabulary": dataclasses.asdict(processor.vocabulary),
  }
  if isinstance(processor.images, PatchVQ):
    safetensors_files.write(folder / _TILES, {"tiles": processor.images.tiles})
    index["patch_vq"] = processor.images.settings()
    if processor.images.tolerance is not None:
      index["cell_tolerance"] = processor.images.tolerance
  if isinstance(processor.images, FittedVQGAN):
    vq_files.write(processor.images, folder)
  if network.adapter:
    index["lora"] = dataclasses.asdict(network.adapter)
    del index["lora"]["head_rows"]  # Only Chameleon's adapters have any.
  if isinstance(processor.text, BPETokenizer):
    return index | {"bpe": json.loads(processor.text.backend.to_str())}
  assert isinstance(processor.text, PieceTokenizer)
  return index | {"pieces": processor.text.pieces}


def read_network(weights: tensors.LazyTensors, index: Mapping[str, Any], dtype: str) -> Network:
  kind = next(
    (x for mark, x in _CONFIGS.items() if mark in index["transformer"]), TransformerConfig
  )
  transformer, adapter = tensors.without_values(kind(**index["transformer"]), dtype), None
  if stored := index.get("lora"):
    adapter = LoraConfig(**stored | {"targets": tuple(stored["targets"]), "by_layer": ()})
    lora.add_lora(transformer, adapter)
  tensors.assign(transformer, weights, None)
  return Network.from_transformer(transformer, adapter)


def read_tokenizers(
  folder: epath.Path, index: Mapping[str, Any]
) -> tuple[TextTokenizer, FrameTokenizer | None, Vocabulary]:
  vocabulary, images = Vocabulary(**index["vocabulary"]), _read_images(folder, index)
  if "bpe" in index:
    backend = parse_tokenizer(json.dumps(index["bpe"]))
    return BPETokenizer(backend, vocabulary.codes.stop), images, vocabulary
  return PieceTokenizer(index["pieces"], vocabulary.codes.stop), images, vocabulary


def _read_images(folder: epath.Path, index: Mapping[str, Any]) -> FrameTokenizer | None:
  """A user's image tokenizer is not stored."""
  if "picture_shape" in index:
    return vq_files.read(folder)
  if not (settings := dict(index.get("patch_vq", {}))):
    return None
  plain = next((x for mark, x in _MARKED_KINDS.items() if settings.pop(mark, False)), PatchVQ)
  kind: Any = LossyVQ if "tint" in settings else plain
  settings["sizes"] = [tuple(x) if isinstance(x, list) else x for x in settings["sizes"]]
  images = kind(safetensors_files.read(folder / _TILES)["tiles"], **settings)
  if "cell_tolerance" in index:
    images.tolerance = float(index["cell_tolerance"])
  return images
