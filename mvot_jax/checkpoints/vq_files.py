"""A trained image tokenizer on disk: in a folder of its own, or in that of a model."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.backbones.chameleon_hub import VQWeights
from mvot_jax.checkpoints import weight_files
from mvot_jax.io import files, hosts
from mvot_jax.tokenizers.codec import NO_IMAGES, FrameCodec, ImageTokenizer
from mvot_jax.tokenizers.tiles import Tiles
from mvot_jax.tokenizers.vqgan import VQGAN, vqgan_of
from mvot_jax.tokenizers.vqgan_network import PatchVQConfig, VQConfig

FORMAT_VERSION = 1
INDEX, WEIGHTS = "vq.json", "vq.safetensors"
_TILES = "patch_vq.safetensors"
RUN = "tokenizer-train"  # The name that its training's records have.


def load_tokenizer(folder: str | os.PathLike[str]) -> ImageTokenizer:
  """Opens what `mvot tokenizer train` wrote. `new_model` takes it, and stores it with the model."""
  return read(epath.Path(folder).expanduser())


def holds_tokenizer(folder: epath.Path) -> bool:
  """Returns whether a trained tokenizer was saved here, whole."""
  return folder.is_dir() and (folder / INDEX).exists()


def is_unfinished(folder: epath.Path) -> bool:
  """Returns whether a tokenizer's training was started here, and has not finished."""
  has_run = folder.is_dir() and (folder / f"{RUN}.settings.json").exists()
  return has_run and not holds_tokenizer(folder)


def read(folder: epath.Path) -> FrameCodec:
  """Returns the codec of the tokenizer in a folder."""
  if is_unfinished(folder):
    raise FileNotFoundError(f"{folder}: its training is unfinished; run that command again")
  if not holds_tokenizer(folder):
    raise FileNotFoundError(f"{folder}: not a tokenizer's folder; mvot tokenizer train makes one")
  index, stored = files.read_versioned(folder / INDEX, FORMAT_VERSION), read_weights(folder)
  with files.record_errors_at(folder):
    height, width = index["picture_shape"]
    return VQGAN(stored.config, stored.read(), index["recipe"]).letterboxed((height, width))


def read_weights(folder: epath.Path) -> VQWeights:
  """Returns the sizes and the tensors of the VQGAN in a folder."""
  index = files.read_versioned(folder / INDEX, FORMAT_VERSION)
  with files.record_errors_at(folder / INDEX):
    sizes: dict[str, Any] = {
      name: tuple(x) if isinstance(x, list) else x for name, x in index["config"].items()
    }
    config = (PatchVQConfig if "patch" in sizes else VQConfig)(**sizes)
  return VQWeights(config=config, tensors=weight_files.read_safetensors(folder / WEIGHTS))


def write(codec: FrameCodec, folder: epath.Path) -> None:
  """Saves a letterboxed VQGAN. The index comes last, so that a folder which has it is whole."""
  vq = vqgan_of(codec)
  weight_files.write_safetensors(
    folder / WEIGHTS, {name: np.asarray(x) for name, x in vq.weights.items()}
  )
  index = {
    "format_version": FORMAT_VERSION,
    "config": dataclasses.asdict(vq.config),
    "recipe": vq.recipe,
    "picture_shape": [count * vq.config.stride for count in codec.largest],
  }
  if hosts.is_first():
    files.write_json(folder / INDEX, index)


def write_codec(codec: FrameCodec, folder: epath.Path) -> None:
  """Saves a model's tiles or its VQGAN in its folder. A user's own tokenizer is only named."""
  if isinstance(codec.quantizer, Tiles):
    weight_files.write_safetensors(folder / _TILES, {"tiles": codec.quantizer.tiles})
  elif codec.is_neural:
    write(codec, folder)


def read_codec(folder: epath.Path, record: Mapping[str, Any]) -> FrameCodec | None:
  """Returns the image tokenizer that a model's index records, or None if it was a user's own."""
  if record["kind"] == Tiles.kind:
    tiles = Tiles.from_json(weight_files.read_safetensors(folder / _TILES)["tiles"], record)
    return FrameCodec.from_json(tiles, tiles.largest, record)
  if record["kind"] == VQGAN.kind:
    trained = read(folder)
    return FrameCodec.from_json(trained.quantizer, trained.largest, record)
  return NO_IMAGES if record["kind"] == NO_IMAGES.quantizer.kind else None
