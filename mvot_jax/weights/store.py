"""Loading and saving models. `mvot.json` says what a model was trained on; nothing is pickled."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from etils import epath

from mvot_jax import hosts
from mvot_jax.api import Model
from mvot_jax.environments import files
from mvot_jax.environments.protocol import Wording
from mvot_jax.model import lora, sharding
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.vqgan import VQGAN
from mvot_jax.weights import adapters, hub_layout, small_layout, tensors
from mvot_jax.weights.origin import INDEX, Origin, Source, find_folder, find_model, read_origin

# 2 added `method`, 3 the lossy tokenizer's `tint`, 4 free text, and 5 `vq_dtype` and adapters that
# are more than the same LoRA in every layer.
FORMAT_VERSION = 5
_DTYPES = ("float32", "bfloat16")
_NO_TEMPLATE = Template(
  wording=Wording(instruction="", actions={}, ending=""), max_actions=0, numbered=False
)


def load(
  source: Source,
  dtype: str = "float32",
  adapter: Source | None = None,
  *,
  vqgan: Source | None = None,
  mesh: str = "",
  vq_dtype: str = "",
) -> Model:
  """Opens one of our models, or Chameleon weights in Hugging Face's or Meta's layout.

  Args:
    source: A shipped name such as "maze-small", a model's or a run's folder, a PEFT adapter that
      names its base, or a hub id.
    dtype: Of the weights and activations: "float32" or "bfloat16".
    adapter: A PEFT adapter for a Chameleon `source`.
    vqgan: Meta's vqgan.ckpt, or another checkpoint, if `source` has no VQ decoder.
    mesh: Where Chameleon's weights go, such as "tensor=4". By default, over all accelerators.
    vq_dtype: Of Chameleon's VQGAN: "bfloat16", as the authors run it, or "float32". By default
      the one that the model was trained with here, or else float32.
  """
  check_dtype(dtype)
  if is_small(index := read_index(source)):
    if adapter or vqgan or vq_dtype:
      raise ValueError(f"{source} is a small model, which takes no adapter and no VQGAN")
    return small_layout.read(
      find_folder(source), index, _template(index), read_method(index), dtype
    )
  index = with_vq_dtype(read_index(source, adapter), vq_dtype)
  origin = read_origin(source, adapter, vqgan or index.get("vqgan"))
  with files.located(source):
    return _load_chameleon(origin, index, dtype, mesh)


def check_dtype(dtype: str, name: str = "dtype") -> None:
  if dtype not in _DTYPES:
    raise ValueError(f"{name} must be {' or '.join(_DTYPES)}; got {dtype!r}")


def with_vq_dtype(index: Mapping[str, Any], vq_dtype: str) -> dict[str, Any]:
  """An index names it only if it is not float32."""
  check_dtype(vq_dtype := vq_dtype or index.get("vq_dtype", "float32"), "vq_dtype")
  rest = {key: value for key, value in index.items() if key != "vq_dtype"}
  return rest if vq_dtype == "float32" else rest | {"vq_dtype": vq_dtype}


def read_index(source: Source, adapter: Source | None = None) -> dict[str, Any]:
  """Returns the adapter's mvot.json, else the model's, or nothing for weights from elsewhere."""
  if adapter and (own := read_index(adapter)):
    return own
  folder = find_model(source)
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
  index["script"] = dataclasses.asdict(model._processor.template)
  if model._processor.method != Method():
    index["method"] = dataclasses.asdict(model._processor.method)
  if model._processor.longest_text:
    index["longest_text"] = model._processor.longest_text
  if origin is None:
    write_index(folder, index | small_layout.write(model, folder))
    return
  assert isinstance(model.image_tokenizer, VQGAN)
  index, frozen = with_vq_dtype(index, model.image_tokenizer.dtype), origin.frozen()
  if model._lora:
    values = tensors.to_tensors(transformer, (lora.trained_weights(model._lora), lora.Gain))
    adapter = (origin.adapter or adapters.Adapter()).trained(model._lora, values, frozen)
    adapters.write(adapter, folder, origin.base, origin.revision, frozen.vq.config)
    is_plain = adapter.is_plain and not frozen.pictures.resizing
    write_index(folder, index | {"vqgan": origin.vqgan}, is_plain)
  else:
    hub_layout.write(dataclasses.replace(frozen, tensors=tensors.to_tensors(transformer)), folder)
    write_index(folder, index, not frozen.pictures.resizing)


def write_index(folder: epath.Path, index: Mapping[str, Any], is_plain: bool = True) -> None:
  """Comes last, so that a folder which has it is whole. Other weights than plain need version 5."""
  version = _oldest_version(index) if is_plain and "vq_dtype" not in index else 5
  if hosts.is_first():
    files.write_json(folder / INDEX, {**index, "format_version": version})
  hosts.wait_for_all("saved a model")


def _oldest_version(index: Mapping[str, Any]) -> int:
  """The first that can hold this model, so that older releases open what they can."""
  if "script" in index and not index["script"]["wording"]["actions"]:
    return 4
  return 3 if "tint" in index.get("patch_vq", {}) else 2 if "method" in index else 1


def _load_chameleon(origin: Origin, index: Mapping[str, Any], dtype: str, spec: str) -> Model:
  from mvot_jax.tokenizers.chameleon_text import ChameleonText  # transformers is slow to import.

  checkpoint, adapter = origin.frozen(), origin.adapter
  config, vq, vq_dtype = checkpoint.config, checkpoint.vq, index.get("vq_dtype", "float32")
  recipe, resizing = checkpoint.pictures
  text = ChameleonText(checkpoint.tokenizer_json, config.vocab_size)
  processor = Processor(
    template=_template(index),
    text=text,
    images=VQGAN(vq.config, vq.read(), recipe, vq_dtype, resizing),
    vocabulary=text.vocabulary(vq.config.num_embeddings),
    method=read_method(index),
    longest_text=index.get("longest_text", 0),
  )
  fingerprint = f"{origin.fingerprint()} {dtype}" + f", VQGAN in {vq_dtype}" * ("vq_dtype" in index)
  mesh = sharding.make_mesh(spec or sharding.tensor_parallel(config.num_key_value_heads))
  transformer = tensors.from_tensors(config, checkpoint.tensors, dtype, mesh)
  if adapter and adapter.config:
    lora.add_lora(transformer, adapter.config)
    tensors.assign(transformer, adapter.layer_tensors(checkpoint), mesh, lora.ADAPTER_WEIGHTS)
  return Model(
    task=index.get("task", ""),
    frames=index.get("frames", ""),
    history=index.get("history", ()),
    _transformer=transformer,
    _processor=processor,
    _fingerprint=fingerprint,
    _origin=origin,
    _lora=adapter.config if adapter else None,
    _mesh=mesh,
  )


def _template(index: Mapping[str, Any]) -> Template:
  if "script" not in index:
    return _NO_TEMPLATE
  with files.located(INDEX):
    return Template(**index["script"] | {"wording": Wording(**index["script"]["wording"])})
