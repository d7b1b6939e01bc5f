"""Loading and saving models. `mvot.json` says what a model was trained on; nothing is pickled."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax import hosts
from mvot_jax.data.codec import Codec
from mvot_jax.data.method import Method
from mvot_jax.data.script import Script
from mvot_jax.environments import files
from mvot_jax.environments.protocol import Wording
from mvot_jax.model import lora, sharding
from mvot_jax.reasoner import Model
from mvot_jax.tokenizers.vqgan import VQGAN
from mvot_jax.weights import adapters, hub_layout, small_layout, tensors
from mvot_jax.weights.origin import Origin, Source, find_folder, read_origin

FORMAT_VERSION = 4  # 2 added `method`, 3 the lossy tokenizer's `tint`, and 4 free text.
INDEX = "mvot.json"
_DTYPES = ("float32", "bfloat16")
_NO_SCRIPT = Script(
  wording=Wording(instruction="", actions={}, ending=""), max_actions=0, numbered=False
)


def load(
  source: Source,
  dtype: str = "float32",
  adapter: Source | None = None,
  *,
  vqgan: Source | None = None,
  mesh: str = "",
) -> Model:
  """Opens one of our models, or Chameleon weights in Hugging Face's or Meta's layout.

  Args:
    source: A shipped name such as "maze-small", a model's or a run's folder, a PEFT adapter that
      names its base, or a hub id.
    dtype: Of the weights and activations: "float32" or "bfloat16".
    adapter: A PEFT adapter for a Chameleon `source`.
    vqgan: Meta's vqgan.ckpt, or another checkpoint, if `source` has no VQ decoder.
    mesh: Where Chameleon's weights go, such as "tensor=4". By default, over all accelerators.
  """
  check_dtype(dtype)
  if is_small(index := read_index(source)):
    if adapter or vqgan:
      raise ValueError(f"{source} is a small model, which takes no adapter and no VQGAN")
    return small_layout.read(find_folder(source), index, _script(index), read_method(index), dtype)
  index = read_index(source, adapter)
  origin = read_origin(source, adapter, vqgan or index.get("vqgan"))
  with files.located(source):
    return _load_chameleon(origin, index, dtype, mesh)


def check_dtype(dtype: str) -> None:
  if dtype not in _DTYPES:
    raise ValueError(f"dtype must be {' or '.join(_DTYPES)}; got {dtype!r}")


def read_index(source: Source, adapter: Source | None = None) -> dict[str, Any]:
  """Returns the adapter's mvot.json, else the model's, or nothing for weights from elsewhere."""
  if adapter and (own := read_index(adapter)):
    return own
  folder = find_folder(source)
  index = files.read_versioned(folder / INDEX, FORMAT_VERSION) if holds_model(folder) else {}
  if not re.fullmatch(r"\w*", str(index.get("task", ""))):  # Above all, not a module to import.
    raise ValueError(f"{folder / INDEX}: {index['task']!r:.60} is no task's name")
  return index


def read_method(index: Mapping[str, Any]) -> Method:
  with files.located(INDEX):
    return Method(**index.get("method", {}))


def is_small(index: Mapping[str, Any]) -> bool:
  return "patch_vq" in index


def holds_model(folder: epath.Path) -> bool:
  return (folder / INDEX).exists()


def save(model: Model, folder: epath.Path) -> None:
  """Writes a small model in our layout, an adapter in PEFT's, and Chameleon in Hugging Face's."""
  origin, transformer = model._origin, model._transformer
  folder.mkdir(parents=True, exist_ok=True)
  index: dict[str, Any] = {"task": model.task, "frames": model.frames, "history": model.history}
  index["script"] = dataclasses.asdict(model._codec.script)
  if model._codec.method != Method():
    index["method"] = dataclasses.asdict(model._codec.method)
  if model._codec.longest_text:
    index["longest_text"] = model._codec.longest_text
  if origin is None:
    index |= small_layout.write(model, folder)
  elif model._lora:
    trained = tensors.to_tensors(transformer, lora.trained_weights(model._lora))
    adapters.write(adapters.Adapter(config=model._lora, tensors=trained, base=origin.base), folder)
    index["vqgan"] = origin.vqgan
  else:
    weights = tensors.to_tensors(transformer)
    hub_layout.write(dataclasses.replace(origin.checkpoint, tensors=weights), folder)
  write_index(folder, index)


def write_index(folder: epath.Path, index: Mapping[str, Any]) -> None:
  """Comes last, so that a folder which has it is whole."""
  if hosts.is_first():
    files.write_json(folder / INDEX, {**index, "format_version": _oldest_version(index)})
  hosts.wait_for_all("saved a model")


def _oldest_version(index: Mapping[str, Any]) -> int:
  """The first that can hold this model, so that older releases open what they can."""
  if "script" in index and not index["script"]["wording"]["actions"]:
    return 4
  return 3 if "tint" in index.get("patch_vq", {}) else 2 if "method" in index else 1


def _load_chameleon(origin: Origin, index: Mapping[str, Any], dtype: str, spec: str) -> Model:
  from mvot_jax.tokenizers.chameleon_text import ChameleonText  # transformers is slow to import.

  checkpoint, adapter = origin.checkpoint, origin.adapter
  config, text = checkpoint.config, ChameleonText(checkpoint.tokenizer_json)
  codec = Codec(
    script=_script(index),
    text=text,
    images=VQGAN(checkpoint.vq.config, checkpoint.vq.read(), checkpoint.pixel_recipe),
    vocabulary=text.vocabulary(config.vocab_size, checkpoint.vq.config.num_embeddings),
    method=read_method(index),
    longest_text=index.get("longest_text", 0),
  )
  fingerprint = checkpoint.fingerprint() + (tensors.fingerprint(adapter.tensors) if adapter else "")
  mesh = sharding.make_mesh(spec or sharding.tensor_parallel(config.num_key_value_heads))
  transformer = tensors.from_tensors(config, checkpoint.tensors, dtype, mesh)
  if adapter:
    lora.add_lora(transformer, adapter.config)
    tensors.assign(transformer, adapter.tensors, mesh, lora.trained_weights(adapter.config))
  return Model(
    task=index.get("task", ""),
    frames=index.get("frames", ""),
    history=index.get("history", ()),
    _transformer=transformer,
    _codec=codec,
    _fingerprint=f"{fingerprint} {dtype}",
    _origin=origin,
    _lora=adapter.config if adapter else None,
    _mesh=mesh,
  )


def _script(index: Mapping[str, Any]) -> Script:
  if "script" not in index:
    return _NO_SCRIPT
  with files.located(INDEX):
    return Script(**index["script"] | {"wording": Wording(**index["script"]["wording"])})
