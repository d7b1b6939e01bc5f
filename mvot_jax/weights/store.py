"""A model folder: `mvot.json` and two safetensors files. Nothing in it is pickled."""

import dataclasses
import hashlib
import os

import numpy as np
import safetensors.numpy
from etils import epath

from mvot_jax.data.codec import Codec
from mvot_jax.data.script import Script
from mvot_jax.environments import files
from mvot_jax.environments.protocol import Wording
from mvot_jax.model.config import TransformerConfig
from mvot_jax.reasoner import Model
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.weights.tensors import from_tensors, to_tensors

FORMAT_VERSION = 1
INDEX, _WEIGHTS, _TILES = "mvot.json", "model.safetensors", "patch_vq.safetensors"
_DTYPES = ("float32", "bfloat16")


def save(model: Model, folder: epath.Path) -> None:
  codec = model._codec
  assert isinstance(codec.images, PatchVQ) and isinstance(codec.text, PieceTokenizer)
  folder.mkdir(parents=True, exist_ok=True)
  (folder / INDEX).unlink(missing_ok=True)  # Written last, so a folder that has it is whole.
  (folder / _WEIGHTS).write_bytes(safetensors.numpy.save(to_tensors(model._transformer)))
  (folder / _TILES).write_bytes(safetensors.numpy.save({"tiles": codec.images.tiles}))
  index = {
    "format_version": FORMAT_VERSION,
    "task": model.task,
    "frames": model.frames,
    "transformer": dataclasses.asdict(model._transformer.config),
    "script": dataclasses.asdict(codec.script),
    "vocabulary": dataclasses.asdict(codec.vocabulary),
    "patch_vq": {key: getattr(codec.images, key) for key in ("sizes", "error_limit", "end_rows")},
    "pieces": codec.text.pieces,
    "history": model.history,
  }
  files.write_json(folder / INDEX, index)


def load(source: str | os.PathLike[str], dtype: str = "float32", adapter: None = None) -> Model:
  """Opens a model folder, or the folder of a run that holds one.

  Args:
    source: The folder.
    dtype: Of the weights and activations: "float32" or "bfloat16".
    adapter: Must be None: small models are trained whole.
  """
  if dtype not in _DTYPES:
    raise ValueError(f"dtype must be {' or '.join(_DTYPES)}; got {dtype!r}")
  if adapter is not None:
    raise ValueError("small models are trained whole and take no adapter")
  folder = epath.Path(source).expanduser()
  if not holds_model(folder) and holds_model(folder / "model"):
    folder = folder / "model"
  if not holds_model(folder):
    cause = f"not a model folder: it has no {INDEX}" if folder.exists() else "no such model folder"
    raise FileNotFoundError(f"{source}: {cause}")
  index = files.read_versioned(folder / INDEX, FORMAT_VERSION)
  weights, tiles = _read_tensors(folder / _WEIGHTS), _read_tensors(folder / _TILES)
  with files.located(folder):
    vocabulary = Vocabulary(**index["vocabulary"])
    codec = Codec(
      script=Script(**index["script"] | {"wording": Wording(**index["script"]["wording"])}),
      text=PieceTokenizer(index["pieces"], vocabulary.codes.stop),
      images=PatchVQ(tiles["tiles"], **index["patch_vq"]),
      vocabulary=vocabulary,
    )
    return Model(
      task=index["task"],
      frames=index["frames"],
      history=index["history"],
      _transformer=from_tensors(TransformerConfig(**index["transformer"]), weights, dtype),
      _codec=codec,
    )


def holds_model(folder: epath.Path) -> bool:
  return (folder / INDEX).exists()


def fingerprint(model: Model) -> str:
  """Tells apart two models that have stood at the same path."""
  return hashlib.sha256(safetensors.numpy.save(to_tensors(model._transformer))).hexdigest()[:16]


def _read_tensors(path: epath.Path) -> dict[str, np.ndarray]:
  try:
    return safetensors.numpy.load(files.read_bytes(path))
  except safetensors.SafetensorError as error:
    raise ValueError(f"{path}: truncated, or not a safetensors file") from error
