"""A small model's files. Its sizes and tokenizers' settings go in `mvot.json`, the index."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax.api import Model
from mvot_jax.environments import files
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.lossy_vq import LossyVQ
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.weights import safetensors_files, tensors

_WEIGHTS, _TILES = "model.safetensors", "patch_vq.safetensors"


def write(model: Model, folder: epath.Path) -> dict[str, Any]:
  """Returns its fields of the index."""
  processor = model._processor
  assert isinstance(processor.images, PatchVQ) and isinstance(processor.text, PieceTokenizer)
  safetensors_files.write(folder / _WEIGHTS, tensors.to_tensors(model._transformer))
  safetensors_files.write(folder / _TILES, {"tiles": processor.images.tiles})
  return {
    "transformer": dataclasses.asdict(model._transformer.config),
    "vocabulary": dataclasses.asdict(processor.vocabulary),
    "patch_vq": processor.images.settings(),
    "pieces": processor.text.pieces,
  }


def read(
  folder: epath.Path, index: Mapping[str, Any], template: Template, method: Method, dtype: str
) -> Model:
  weights, tiles = (safetensors_files.read(folder / name) for name in (_WEIGHTS, _TILES))
  with files.located(folder):
    vocabulary = Vocabulary(**index["vocabulary"])
    kind = LossyVQ if "tint" in index["patch_vq"] else PatchVQ
    processor = Processor(
      template=template,
      text=PieceTokenizer(index["pieces"], vocabulary.codes.stop),
      images=kind(tiles["tiles"], **index["patch_vq"]),
      vocabulary=vocabulary,
      method=method,
      longest_text=int(index.get("longest_text", 0)),
    )
    return Model(
      task=index["task"],
      frames=index["frames"],
      history=index["history"],
      _transformer=tensors.from_tensors(TransformerConfig(**index["transformer"]), weights, dtype),
      _processor=processor,
      _fingerprint=f"{tensors.fingerprint(weights)} {dtype}",
    )
