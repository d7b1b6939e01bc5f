"""A Chameleon checkpoint, and its files in Hugging Face's layout."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from etils import epath
from PIL import Image

from mvot_jax.checkpoints import weight_files
from mvot_jax.checkpoints.tensors import LazyTensors, check_names, check_tensor, fingerprint
from mvot_jax.io import files, hosts, outputs
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers import vqgan_network
from mvot_jax.tokenizers.vqgan import PIXEL_SCALES, Resizing
from mvot_jax.tokenizers.vqgan_network import VQConfig

CONFIG = "config.json"
VQ_PREFIX = "model.vqmodel."
_TOKENIZER, _TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
_ADDED_TOKENS = "added_tokens.json"
_PROCESSOR, _PREPROCESSOR = "processor_config.json", "preprocessor_config.json"
_TOKENIZER_FILES = (_TOKENIZER, _TOKENIZER_CONFIG, _ADDED_TOKENS)
OUTPUTS = (CONFIG, *weight_files.MODEL, *_TOKENIZER_FILES, _PROCESSOR, _PREPROCESSOR)

_TIED = ("model.embed_tokens.weight", "lm_head.weight")
_FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "rope_scaling": None}
_PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)

_Config = TypeVar("_Config", TransformerConfig, VQConfig)


class PictureSettings(NamedTuple):
  """How a checkpoint preprocesses images. Its `repr` is part of stored adapters' fingerprints."""

  recipe: str  # A key of `PIXEL_SCALES`.
  resizing: Resizing | None = None  # None stands for the VQGAN's own resolution.


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQWeights:
  """A VQGAN's sizes, and its tensors on disk."""

  config: VQConfig
  tensors: LazyTensors  # Without `VQ_PREFIX`.

  def read(self) -> dict[str, np.ndarray]:
    """Reads and checks all the tensors."""
    if not any(name.startswith("decoder.") for name in self.tensors):
      raise ValueError(
        "the checkpoint has no VQ decoder, so it cannot draw; give --vqgan Meta's vqgan.ckpt, "
        "or a checkpoint that has one"
      )
    shapes = vqgan_network.tensor_shapes(self.config)
    check_names([VQ_PREFIX + name for name in shapes], [VQ_PREFIX + name for name in self.tensors])
    return {n: check_tensor(VQ_PREFIX + n, self.tensors[n], s) for n, s in shapes.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
  """A Chameleon model on disk, with Hugging Face's tensor names and channel order."""

  config: TransformerConfig
  tensors: LazyTensors
  vq: VQWeights
  tokenizer_json: str
  image_settings: PictureSettings
  # The config's `tie_word_embeddings`. Even if it is set, `tensors` has the head.
  tied: bool = False

  def with_vq(self, other: VQWeights) -> "Checkpoint":
    """Returns a copy with another VQGAN, which must give the codes that the transformer knows."""
    name = vqgan_network.CODEBOOK
    if name in self.vq.tensors and name in other.tensors:
      own, theirs = (vq.tensors[name].astype(np.float32) for vq in (self.vq, other))
      if own.shape != theirs.shape or not np.allclose(own, theirs, rtol=0.01, atol=1e-4):
        raise ValueError("--vqgan has another codebook than the model's, so its pictures differ")
    return dataclasses.replace(self, vq=other)

  def fingerprint(self) -> str:
    """Returns a short digest that tells checkpoints apart."""
    # Most of the blocks are left out, as they are slow to read. Anole differs only in its head.
    names = [name for name in self.tensors if ".layers." not in name or ".layers.0." in name]
    weights = fingerprint(self.tensors, names) + fingerprint(self.vq.tensors)
    resizing = self.image_settings.resizing
    return weights + (outputs.digest(vars(resizing))[:8] if resizing else "")


def split_vq(stored: LazyTensors) -> tuple[LazyTensors, LazyTensors]:
  """Splits tensors into the transformer's, and the VQGAN's without their prefix."""
  rest = dict(stored.readers)
  vq = {n.removeprefix(VQ_PREFIX): rest.pop(n) for n in stored if n.startswith(VQ_PREFIX)}
  return LazyTensors(rest), LazyTensors(vq)


def holds_checkpoint(folder: epath.Path) -> bool:
  """Returns whether a folder has both a config.json and weights in Hugging Face's format."""
  if not (folder / CONFIG).exists():
    return False
  return bool(weight_files.find_weight_files(folder, weight_files.MODEL))


def read(folder: epath.Path) -> Checkpoint:
  """Opens the checkpoint in a folder. Its tensors are read only when they are asked for."""
  record = files.read_json(folder / CONFIG)
  with files.record_errors_at(folder / CONFIG):
    config, vq_config = read_configs(record)
  named = record.get("transformers_weights")
  stored, vq = split_vq(weight_files.read(folder, (str(named),) if named else weight_files.MODEL))
  readers = weight_files.without_frequencies(stored)
  tied = bool(record.get("tie_word_embeddings"))
  found = [readers[name] for name in _TIED if name in readers]
  if tied and found:
    # A tensor that is stored keeps its own values.
    readers = dict.fromkeys(_TIED, found[0]) | readers
  return Checkpoint(
    config=config,
    tensors=LazyTensors(readers),
    vq=VQWeights(config=vq_config, tensors=vq),
    tokenizer_json=read_tokenizer(folder),
    image_settings=read_image_settings(folder, vq_config) or PictureSettings("hf"),
    tied=tied,
  )


def read_configs(record: Mapping[str, Any]) -> tuple[TransformerConfig, VQConfig]:
  """Returns the transformer's and the VQGAN's sizes, given the contents of a config.json."""
  if record.get("model_type") != "chameleon":
    raise ValueError(f"model_type is {record.get('model_type')!r}, not 'chameleon'")
  if record.get("quantization_config"):
    raise ValueError("it has a quantization_config, and quantized weights are not supported")
  rope = record.get("rope_parameters") or {}  # Where transformers 5 keeps the base.
  for key, value in (_FIXED | {"rope_type": "default"}).items():
    if (found := {**record, **rope}.get(key, value)) != value:
      raise ValueError(f"{key} is {found!r}; Chameleon has {value!r}")
  heads = record.get("num_attention_heads", TransformerConfig.num_attention_heads)
  shared = {"num_key_value_heads": record.get("num_key_value_heads") or heads}
  config = _config_from_record(TransformerConfig, {**record, **rope, **shared})
  return config, _config_from_record(VQConfig, record.get("vq_config") or {})


def write(checkpoint: Checkpoint, folder: epath.Path) -> None:
  """Writes a checkpoint, each shard before the next is read, and then its other files."""
  config, vq_config = checkpoint.config, checkpoint.vq.config
  ids = token_ids(checkpoint.tokenizer_json)
  vq = {VQ_PREFIX + name: reader for name, reader in checkpoint.vq.tensors.readers.items()}
  dtypes = weight_files.write_shards(checkpoint.tensors | LazyTensors(vq), folder)
  if hosts.is_first():
    write_config(folder, config, vq_config, ids, dtypes["model.layers.0.mlp.up_proj.weight"])
    write_tokenizer(checkpoint.tokenizer_json, folder)
    write_image_settings(folder, checkpoint.image_settings, vq_config)


def write_config(
  folder: epath.Path,
  config: TransformerConfig,
  vq_config: VQConfig,
  token_ids: Mapping[str, int],
  dtype: str,
) -> None:
  """Writes the config.json by which transformers loads a folder."""
  record = {
    "model_type": "chameleon",
    "architectures": ["ChameleonForConditionalGeneration"],
    "torch_dtype": dtype,
    "tie_word_embeddings": False,
    "bos_token_id": token_ids["<s>"],
    **dataclasses.asdict(config),
    "vq_config": dataclasses.asdict(vq_config),
    "vocabulary_map": dict(token_ids),
  }
  files.write_json(folder / CONFIG, record)


def _config_from_record(kind: type[_Config], record: Mapping[str, Any]) -> _Config:
  """Builds a config from those of its fields that a JSON record sets."""
  given: dict[str, Any] = {}
  for field in dataclasses.fields(kind):
    if (value := record.get(field.name)) is not None:
      given[field.name] = tuple(value) if isinstance(value, list) else value
  return kind(**given)


def read_tokenizer(folder: epath.Path, default: str = "") -> str:
  """Returns a folder's tokenizer.json, or else `default`, with the tokens that other files add."""
  path = folder / _TOKENIZER
  text = default if default and not path.exists() else files.read_text(path)
  listed = _read_added_tokens(folder)
  with files.record_errors_at(path):
    count = max(token_ids(text).values()) + 1
  added = sorted(index for index in listed if index >= count)
  if not added:
    return text
  if added != list(range(count, count + len(added))):
    raise ValueError(f"{folder}: the ids of its added tokens do not follow on from {count - 1}")
  record = json.loads(text)
  record["added_tokens"] += [_PLAIN_TOKEN | listed[index] | {"id": index} for index in added]
  return json.dumps(record)


def write_tokenizer(tokenizer_json: str, folder: epath.Path) -> None:
  """Writes the text tokenizer's files, as transformers saves them."""
  (folder / _TOKENIZER).write_text(tokenizer_json)
  special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
  special |= {"sep_token": "<reserved08706>", "tokenizer_class": "PreTrainedTokenizerFast"}
  files.write_json(folder / _TOKENIZER_CONFIG, special)


def token_ids(tokenizer_json: str) -> dict[str, int]:
  """Returns the id of every token in the text of a tokenizer.json."""
  record = json.loads(tokenizer_json)
  return record["model"]["vocab"] | {t["content"]: t["id"] for t in record["added_tokens"]}


def _read_added_tokens(folder: epath.Path) -> dict[int, dict[str, Any]]:
  """Returns the tokens that files beside tokenizer.json list, as a slow tokenizer saves them."""
  added = files.read_optional_json(folder / _ADDED_TOKENS)
  config = files.read_optional_json(folder / _TOKENIZER_CONFIG)
  with files.record_errors_at(folder / _ADDED_TOKENS):
    tokens = {int(index): {"content": name} for name, index in added.items()}
  with files.record_errors_at(folder / _TOKENIZER_CONFIG):
    return tokens | {int(i): dict(t) for i, t in config.get("added_tokens_decoder", {}).items()}


def read_image_settings(folder: epath.Path, vq: VQConfig) -> PictureSettings | None:
  """Returns the settings of a folder's image processor, or None if the folder has none."""
  for name in (_PROCESSOR, _PREPROCESSOR):  # transformers 5 saves the first, and reads it first.
    record = files.read_optional_json(folder / name)
    with files.record_errors_at(folder / name):
      if name == _PROCESSOR:
        record = record.get("image_processor")
      if record:
        given = {key: value for key, value in record.items() if value is not None}
        resizing = _parse_resizing(given, vq)
        is_default = resizing == Resizing.to(vq.resolution)
        return PictureSettings(_pixel_recipe(given), None if is_default else resizing)
  return None


def write_image_settings(folder: epath.Path, settings: PictureSettings, vq: VQConfig) -> None:
  """Writes the config of Hugging Face's image processor."""
  resizing = settings.resizing or Resizing.to(vq.resolution)
  record = {
    "image_processor_type": "ChameleonImageProcessor",
    "size": {"shortest_edge": resizing.short_side},
    "crop_size": {"height": resizing.crop, "width": resizing.crop},
    "resample": int(resizing.resample),
    "rescale_factor": PIXEL_SCALES[settings.recipe],
  }
  files.write_json(folder / _PREPROCESSOR, record)


def _pixel_recipe(record: Mapping[str, Any]) -> str:
  """Returns the key of `PIXEL_SCALES` that normalizes pixels as an image processor does."""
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


def _parse_resizing(record: Mapping[str, Any], vq: VQConfig) -> Resizing:
  """Returns how an image processor resizes and crops."""
  if not record.get("do_resize", True):
    raise ValueError("do_resize is false, but every picture must give the same number of codes")
  short_side = _square_side(record, "size", vq.resolution)
  is_cropped = record.get("do_center_crop", True)
  crop = _square_side(record, "crop_size", vq.resolution) if is_cropped else short_side
  if not 0 < crop <= short_side or crop % vq.stride:
    raise ValueError(
      f"crop_size must be a multiple of {vq.stride}, and at most size, {short_side}; got {crop}"
    )
  resample = Image.Resampling(record.get("resample", Image.Resampling.LANCZOS))
  return Resizing(short_side, crop, resample)


def _square_side(record: Mapping[str, Any], key: str, default: int) -> int:
  """Returns a size setting as one length. Frames are square, so a short side is any side."""
  size = record.get(key, default)
  if isinstance(size, dict):
    size = [length for length in size.values() if length is not None]
  sides = set(np.ravel(size).tolist())
  if len(sides) != 1:
    raise ValueError(f"{key} is {record[key]}, but pictures must be square")
  return int(sides.pop())
