"""A small model's files. Its sizes and tokenizers' settings go in `mvot.json`, the index."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.model import lora
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.grid_positions import GridConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.lossy_vq import LossyVQ
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.tokenizers.unpadded_vq import UnpaddedVQ
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.weights import safetensors_files, tensors

WEIGHTS, _TILES = "model.safetensors", "patch_vq.safetensors"


def write(network: Network, processor: Processor, folder: epath.Path) -> dict[str, Any]:
  """Returns its fields of the index."""
  assert isinstance(processor.text, PieceTokenizer)
  safetensors_files.write(folder / WEIGHTS, tensors.to_tensors(network.transformer()))
  index: dict[str, Any] = {
    "transformer": dataclasses.asdict(network.config),
    "vocabulary": dataclasses.asdict(processor.vocabulary),
  }
  if isinstance(processor.images, PatchVQ):
    safetensors_files.write(folder / _TILES, {"tiles": processor.images.tiles})
    index["patch_vq"] = processor.images.settings()
  if network.adapter:
    index["lora"] = dataclasses.asdict(network.adapter)
  return index | {"pieces": processor.text.pieces}


def read_network(weights: tensors.LazyTensors, index: Mapping[str, Any], dtype: str) -> Network:
  kind = GridConfig if "window" in index["transformer"] else TransformerConfig
  transformer, adapter = tensors.without_values(kind(**index["transformer"]), dtype), None
  if stored := index.get("lora"):
    adapter = LoraConfig(**stored | {"targets": tuple(stored["targets"]), "by_layer": ()})
    lora.add_lora(transformer, adapter)
  tensors.assign(transformer, weights, None)
  return Network.of(transformer, adapter)


def read_tokenizers(
  folder: epath.Path, index: Mapping[str, Any]
) -> tuple[PieceTokenizer, PatchVQ | None, Vocabulary]:
  """A user's image tokenizer is not stored."""
  vocabulary, images = Vocabulary(**index["vocabulary"]), None
  if settings := dict(index.get("patch_vq", {})):
    plain = UnpaddedVQ if settings.pop("unpadded", False) else PatchVQ
    kind = LossyVQ if "tint" in settings else plain
    images = kind(safetensors_files.read(folder / _TILES)["tiles"], **settings)
  return PieceTokenizer(index["pieces"], vocabulary.codes.stop), images, vocabulary
