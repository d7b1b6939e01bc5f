"""The settings of Hugging Face's image processor."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath
from PIL import Image

from mvot_jax.checkpoints.tensors import LazyTensors, check_names, checked
from mvot_jax.checkpoints.tensors import fingerprint as fingerprint_of
from mvot_jax.io import files, outputs
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers import vqgan_network
from mvot_jax.tokenizers.vqgan import PIXEL_SCALES, Resizing
from mvot_jax.tokenizers.vqgan_network import VQConfig

FILES = _PROCESSOR, _PREPROCESSOR = "processor_config.json", "preprocessor_config.json"


class PictureSettings(NamedTuple):
  recipe: str  # Of `PIXEL_SCALES`.
  resizing: Resizing | None = None  # If not to the VQGAN's own resolution.


def read(folder: epath.Path, vq: VQConfig) -> PictureSettings | None:
  for name in FILES:  # transformers 5 saves the first, and reads it first.
    record = files.read_optional_json(folder / name)
    with files.located(folder / name):
      if record := record.get("image_processor") if name == _PROCESSOR else record:
        given = {key: value for key, value in record.items() if value is not None}
        resizing = _resizing(given, vq)
        is_own = resizing == Resizing.to(vq.resolution)
        return PictureSettings(_recipe(given), None if is_own else resizing)
  return None


def write(folder: epath.Path, settings: PictureSettings, vq: VQConfig) -> None:
  resizing = settings.resizing or Resizing.to(vq.resolution)
  record = {
    "image_processor_type": "ChameleonImageProcessor",
    "size": {"shortest_edge": resizing.short_side},
    "crop_size": {"height": resizing.crop, "width": resizing.crop},
    "resample": int(resizing.resample),
    "rescale_factor": PIXEL_SCALES[settings.recipe],
  }
  files.write_json(folder / _PREPROCESSOR, record)


def _recipe(record: Mapping[str, Any]) -> str:
  factor = record.get("rescale_factor", PIXEL_SCALES["hf"]) if record.get("do_rescale", True) else 1
  mean, std = (np.asarray(record.get(key, 1), float) for key in ("image_mean", "image_std"))
  if record.get("do_normalize", True) and np.allclose(mean, std):
    for recipe, scale in PIXEL_SCALES.items():
      if np.allclose(factor, scale * std):
        return recipe
  raise ValueError(
    "it normalizes pixels as neither Hugging Face's nor Meta's Chameleon does; "
    "see its rescale_factor, image_mean, image_std, do_rescale and do_normalize"
  )


def _resizing(record: Mapping[str, Any], vq: VQConfig) -> Resizing:
  if not record.get("do_resize", True):
    raise ValueError("do_resize is false, but every picture must give the same number of codes")
  short_side = _side(record, "size", vq.resolution)
  is_cropped = record.get("do_center_crop", True)
  crop = _side(record, "crop_size", vq.resolution) if is_cropped else short_side
  if not 0 < crop <= short_side or crop % vq.stride:
    raise ValueError(
      f"crop_size must be a multiple of {vq.stride}, and at most size, {short_side}; got {crop}"
    )
  return Resizing(
    short_side, crop, Image.Resampling(record.get("resample", Image.Resampling.LANCZOS))
  )


def _side(record: Mapping[str, Any], key: str, default: int) -> int:
  """Frames are square by then, so a short side is the same as a height and a width."""
  size = record.get(key, default)
  if isinstance(size, dict):
    size = [length for length in size.values() if length is not None]
  if len(sides := set(np.ravel(size).tolist())) != 1:
    raise ValueError(f"{key} is {record[key]}, but pictures must be square")
  return int(sides.pop())


VQ_PREFIX = "model.vqmodel."


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQWeights:
  config: VQConfig
  tensors: LazyTensors  # Without `VQ_PREFIX`.

  def read(self) -> dict[str, np.ndarray]:
    if not any(name.startswith("decoder.") for name in self.tensors):
      raise ValueError(
        "the checkpoint has no VQ decoder, so it cannot draw; give --vqgan Meta's vqgan.ckpt, "
        "or a checkpoint that has one"
      )
    shapes = vqgan_network.tensor_shapes(self.config)
    check_names(*({VQ_PREFIX + name: 0 for name in of} for of in (shapes, self.tensors)))
    return {n: checked(VQ_PREFIX + n, self.tensors[n], s) for n, s in shapes.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
  """Tensors have Hugging Face's names and channel order, and are read on demand."""

  config: TransformerConfig
  tensors: LazyTensors
  vq: VQWeights
  tokenizer_json: str
  pictures: PictureSettings
  tied: bool = False  # Its `tie_word_embeddings`. `tensors` has the head all the same.

  def with_vq(self, other: VQWeights) -> "Checkpoint":
    """Takes another VQGAN, which must give the codes that the transformer knows."""
    name = "quantize.embedding.weight"
    if name in self.vq.tensors and name in other.tensors:
      own, theirs = (vq.tensors[name].astype(np.float32) for vq in (self.vq, other))
      if own.shape != theirs.shape or not np.allclose(own, theirs, rtol=0.01, atol=1e-4):
        raise ValueError("--vqgan has another codebook than the model's, so its pictures differ")
    return dataclasses.replace(self, vq=other)

  def fingerprint(self) -> str:
    """Leaves out most of the blocks, which are slow to read. Anole differs only in its head."""
    names = [name for name in self.tensors if ".layers." not in name or ".layers.0." in name]
    weights = fingerprint_of(self.tensors, names) + fingerprint_of(self.vq.tensors)
    resizing = self.pictures.resizing
    return weights + (outputs.digest(vars(resizing))[:8] if resizing else "")


def split_vq(stored: LazyTensors) -> tuple[LazyTensors, LazyTensors]:
  """The transformer's tensors, and the VQGAN's without their prefix."""
  rest = dict(stored.readers)
  vq = {n.removeprefix(VQ_PREFIX): rest.pop(n) for n in stored if n.startswith(VQ_PREFIX)}
  return LazyTensors(rest), LazyTensors(vq)
