"""Loading and saving models. `mvot.json` says what a model was trained on; nothing is pickled."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.environments import files, plugins
from mvot_jax.environments.interleaved import task as traces
from mvot_jax.environments.protocol import Wording
from mvot_jax.model import lora, quantization, sharding
from mvot_jax.model.network import Network
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template
from mvot_jax.sequences.templates import template_for
from mvot_jax.tokenizers.interface import FrameTokenizer, ImageTokenizer, TextTokenizer
from mvot_jax.tokenizers.plain import PlainTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan import VQGAN, FittedVQGAN
from mvot_jax.weights import (
  adapter_config,
  adapters,
  hub_layout,
  safetensors_files,
  small_layout,
  tensors,
)
from mvot_jax.weights.chameleon import Checkpoint
from mvot_jax.weights.data_record import DataRecord
from mvot_jax.weights.origin import (
  INDEX,
  OWN_BASE,
  Origin,
  Source,
  find_folder,
  find_model,
  read_origin,
)

# 2 added `method`, 3 the lossy tokenizer's `tint`, 4 free text, 5 `vq_dtype` and adapters that are
# more than the same LoRA in every layer, 6 users' own objects and a small model's LoRA, 7
# planners and windows, 8 trained tokenizers, oblong pictures, interleaved data and mixtures, 9
# coupled steps, and 10 the record of its data.
FORMAT_VERSION = 10
_DTYPES = ("float32", "bfloat16")
_USUAL_METHOD = {"name": methods.MVoT.name, "context": contexts.name_of(contexts.latest_frame)}
_NO_TEMPLATE = Template(
  wording=Wording(instruction="", actions={}, ending=""), max_actions=0, numbered=False
)


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Contents:
  """All that a model's folder holds."""

  task: str
  frames: str
  history: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), repr=False)
  priors: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
  data_record: DataRecord | None = dataclasses.field(default=None, repr=False)
  network: Network = dataclasses.field(repr=False)
  processor: Processor = dataclasses.field(repr=False)
  origin: Origin | None = dataclasses.field(default=None, repr=False)  # Of Chameleon's weights.
  loaded_as: str = dataclasses.field(
    default="", repr=False
  )  # Their fingerprint, until they change.


class Replacements(NamedTuple):
  """A user's objects, in place of what a folder stores or only names."""

  method: str | methods.Method | None = None
  context: str | contexts.ContextPolicy | None = None
  image_tokenizer: ImageTokenizer | None = None

  @classmethod
  def of(cls, *given: Any) -> "Replacements":
    """Each may also be a class, or `file.py:Name`."""
    kinds = (kind.replace("_", " ") for kind in cls._fields)
    return cls(*(plugins.resolve(x, kind) or None for x, kind in zip(given, kinds, strict=True)))


def read(
  source: Source,
  dtype: str = "float32",
  adapter: Source | None = None,
  vqgan: Source | None = None,
  mesh: str = "",
  vq_dtype: str = "",
  own: Replacements = Replacements(),
  quantize: str = "",
) -> Contents:
  check_dtype(dtype)
  quantization.scheme_named(quantize)  # Before any download.
  if is_small(index := read_index(source)):
    if adapter or vqgan or vq_dtype:
      raise ValueError(f"{source} is a small model, which takes no adapter and no VQGAN")
    if quantize:
      raise ValueError(f"{source} is a small model; quantize is for Chameleon's weights")
    return _read_small(find_folder(source), index, dtype, own)
  origin, index = _read_origin(source, adapter, vqgan, vq_dtype)
  with files.located(source):
    return _read_chameleon(origin, index, dtype, mesh, own, quantize)


def read_processor(
  source: Source, adapter: Source | None, vqgan: Source | None, vq_dtype: str, own: Replacements
) -> Processor:
  """As `read`, without Chameleon's transformer."""
  if is_small(read_index(source)):
    return read(source, "float32", adapter, vqgan, "", vq_dtype, own).processor
  origin, index = _read_origin(source, adapter, vqgan, vq_dtype)
  with files.located(source):
    return _chameleons_processor(origin.frozen(), index, own)


def _read_origin(
  source: Source, adapter: Source | None, vqgan: Source | None, vq_dtype: str
) -> tuple[Origin, dict[str, Any]]:
  index = with_vq_dtype(read_index(source, adapter), vq_dtype)
  origin = read_origin(source, adapter, vqgan or index.get("vqgan"))
  if not adapter and index.get("base_digest", origin.digest) != origin.digest:
    raise ValueError(
      f"{origin.base} has been overwritten since this adapter was saved; "
      f"to use them together all the same, give --model={origin.base} --adapter={source}"
    )
  return origin, index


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
  with files.located(folder / INDEX):
    for name in (index.get("task", ""), *index.get("tasks", ())):
      if not re.fullmatch(r"[\w-]*", str(name)):  # Above all, not a module to import.
        raise ValueError(f"{name!r:.60} is no task's name")
  return index


def read_method(index: Mapping[str, Any]) -> tuple[str, str]:
  """The names of its method and of its context policy."""
  with files.located(INDEX):
    named = _USUAL_METHOD | index.get("method", {})
    if odd := [name for name in named.values() if not re.fullmatch(r"[^:]+", name)]:
      raise ValueError(f"{odd[0]!r:.60} is no method's name")  # Above all, nothing to import.
    return named["name"], named["context"]


def missing_objects(index: Mapping[str, Any]) -> dict[str, str]:
  """The user's objects that it names and cannot hold, by the argument that takes each."""
  (method, context), images = read_method(index), index.get("image_tokenizer")
  with files.located(INDEX):
    named = {
      "method": method not in methods.BUILT_IN and method,
      "context": context not in contexts.BUILT_IN and context,
      "image_tokenizer": images and images["name"],
    }
  return {kind: name for kind, name in named.items() if name}


def what_is_missing(index: Mapping[str, Any], kind: str) -> str:
  name = missing_objects(index)[kind]
  return (
    f"this model names the {kind.replace('_', ' ')} {name}, whose code it does not hold; "
    f"give it as load(..., {kind}=...), or as --{kind}=file.py:{name}"
  )


def is_small(index: Mapping[str, Any]) -> bool:
  return not index.keys().isdisjoint(("pieces", "bpe", "patch_vq"))


def holds_model(folder: epath.Path) -> bool:
  return (folder / INDEX).exists()


def check_free(model: Contents, folder: epath.Path) -> None:
  """A model may replace one of its own kind that was saved here, but not weights that it reads."""
  origin, is_adapter = model.origin, bool(model.origin and model.network.adapter)
  if origin and str(files.absolute(folder)) == origin.base:
    raise FileExistsError(f"{folder} holds the weights that this model was loaded from")
  if folder.exists() and not folder.is_dir():
    raise FileExistsError(f"{folder} is a file; choose a folder")
  marks = (INDEX, hub_layout.CONFIG, adapter_config.FILE, small_layout.WEIGHTS, "params.json")
  if any((folder / name).exists() for name in marks):
    index = read_index(folder) if holds_model(folder) else None
    found = index and (is_small(index), (folder / adapter_config.FILE).exists())
    if found != (origin is None, is_adapter):
      raise FileExistsError(f"{folder} holds a model of another kind; choose another folder")


def write(model: Contents, folder: epath.Path) -> None:
  """Writes a small model in our layout, an adapter in PEFT's, and Chameleon in Hugging Face's."""
  origin, network, processor = model.origin, model.network, model.processor
  folder.mkdir(parents=True, exist_ok=True)
  index: dict[str, Any] = {"task": model.task, "frames": model.frames, "history": model.history}
  index["script"] = dataclasses.asdict(processor.template)
  named = {"name": processor.method.name, "context": contexts.name_of(processor.context)}
  if named != _USUAL_METHOD:
    index["method"] = named
  if model.priors is not None:
    index["priors"] = model.priors
  unknown = DataRecord.unknown(processor.templates or [model.task])  # As with no record at all.
  if model.data_record not in (None, unknown):
    index["data"] = model.data_record.to_json()
  if processor.template.plans:
    index["plans"] = True
  if processor.templates:
    index["tasks"] = {name: dataclasses.asdict(x) for name, x in processor.templates.items()}
  if isinstance(processor.images, FittedVQGAN):
    index["picture_shape"] = processor.images.picture_shape
  if processor.longest_text:
    index["longest_text"] = processor.longest_text
  if isinstance(processor.images, PlainTokenizer):
    index["image_tokenizer"] = processor.images.settings()
  if origin is None:
    write_index(folder, index | small_layout.write(network, processor, folder))
    return
  if isinstance(processor.images, VQGAN):
    index = with_vq_dtype(index, processor.images.dtype)
  frozen, transformer = origin.frozen(), network.transformer()
  checksums = tensors.checksums(transformer)
  if not network.adapter:
    hub_layout.write(dataclasses.replace(frozen, tensors=tensors.to_tensors(transformer)), folder)
    write_index(folder, index | {"digest": _digest(checksums)}, not frozen.pictures.resizing)
    return
  changed = {name for name, value in checksums.items() if origin.checksums.get(name) != value}
  if changed - ({f"{adapter_config.HEAD}.weight"} if network.adapter.trains_head else set()):
    base = dataclasses.replace(model, network=network.without_lora())
    check_free(base, folder / OWN_BASE)
    write(base, folder / OWN_BASE)
    origin = read_origin(folder / OWN_BASE, None, None)
  if origin.digest:
    index["base_digest"] = origin.digest
  values = tensors.to_tensors(transformer, (lora.trained_weights(network.adapter), lora.Gain))
  adapter = (origin.adapter or adapters.Adapter()).trained(network.adapter, values, frozen)
  adapters.write(adapter, folder, origin.base, origin.revision, frozen.vq.config)
  is_plain = adapter.is_plain and not frozen.pictures.resizing
  write_index(folder, index | {"vqgan": origin.vqgan}, is_plain)


def _digest(checksums: Mapping[str, int]) -> str:
  """A checkpoint's fingerprint skips most layers, so our own folders also say what is in those."""
  return outputs.digest(sorted(checksums.items()))[:8]


def write_index(folder: epath.Path, index: Mapping[str, Any], is_plain: bool = True) -> None:
  """Comes last, so that a folder which has it is whole. Other weights than plain need version 5."""
  version = max(_oldest_version(index), 1 if is_plain else 5)
  if hosts.is_first():
    files.write_json(folder / INDEX, {**index, "format_version": version})
  hosts.wait_for_all("saved a model")


def _oldest_version(index: Mapping[str, Any]) -> int:
  """The first that can hold this model, so that older releases open what they can."""
  marks = {*index, *index.get("patch_vq", ()), index.get("task")}
  if "data" in index:
    return 10
  if "step_tokens" in index.get("transformer", {}):
    return 9
  if marks & {"tasks", "picture_shape", "bpe", "oblong", "mosaic", traces.NAME}:
    return 8
  is_new = {*read_method(index)} & {methods.Moves.name, methods.Search.name, "recent"}
  if "plans" in index or "window" in index.get("transformer", {}) or is_new:
    return 7
  if "lora" in index or missing_objects(index):
    return 6
  if "vq_dtype" in index:
    return 5
  if "script" in index and not index["script"]["wording"]["actions"]:
    return 4
  return 3 if "tint" in index.get("patch_vq", {}) else 2 if "method" in index else 1


def _read_small(
  folder: epath.Path, index: Mapping[str, Any], dtype: str, own: Replacements
) -> Contents:
  weights = safetensors_files.read(folder / small_layout.WEIGHTS)
  with files.located(folder):
    return Contents(
      task=index["task"],
      frames=index["frames"],
      history=index["history"],
      priors=_priors(index),
      data_record=read_data_record(index),
      processor=_processor(index, *small_layout.read_tokenizers(folder, index), own),
      network=small_layout.read_network(weights, index, dtype),
      loaded_as=f"{tensors.fingerprint(weights)} {dtype}",
    )


def _read_chameleon(
  origin: Origin, index: Mapping[str, Any], dtype: str, spec: str, own: Replacements, quantize: str
) -> Contents:
  checkpoint, adapter = origin.frozen(), origin.adapter
  config, vq_dtype = checkpoint.config, index.get("vq_dtype")
  processor = _chameleons_processor(checkpoint, index, own)
  fingerprint = f"{origin.fingerprint()} {dtype}" + f", VQGAN in {vq_dtype}" * ("vq_dtype" in index)
  if quantize:
    fingerprint += f", quantized to {quantize}"
  mesh = sharding.make_mesh(spec or sharding.tensor_parallel(config.num_key_value_heads))
  scheme = quantization.scheme_named(quantize)
  transformer = tensors.from_tensors(config, checkpoint.tensors, dtype, mesh, scheme)
  if adapter and adapter.config:
    lora.add_lora(transformer, adapter.config)
    tensors.assign(transformer, adapter.layer_tensors(checkpoint), mesh, lora.ADAPTER_WEIGHTS)
  return Contents(
    task=index.get("task", ""),
    frames=index.get("frames", ""),
    history=index.get("history", ()),
    priors=_priors(index),
    data_record=read_data_record(index),
    network=Network.from_transformer(transformer, adapter.config if adapter else None).on_mesh(
      mesh
    ),
    processor=processor,
    origin=dataclasses.replace(origin, checksums=tensors.checksums(transformer)),
    loaded_as=fingerprint,
  )


def read_data_record(index: Mapping[str, Any]) -> DataRecord | None:
  """Returns the record of a model's training data, if its files have one."""
  with files.located(f"{INDEX}: the field 'data'"):
    return DataRecord.from_json(index["data"]) if "data" in index else None


def _priors(index: Mapping[str, Any]) -> tuple[str, ...] | None:
  return tuple(map(str, index["priors"])) if "priors" in index else None


def _chameleons_processor(
  checkpoint: Checkpoint, index: Mapping[str, Any], own: Replacements
) -> Processor:
  from mvot_jax.tokenizers.chameleon_text import ChameleonText  # transformers is slow to import.

  vq, (recipe, resizing) = checkpoint.vq, checkpoint.pictures
  text = ChameleonText(checkpoint.tokenizer_json, checkpoint.config.vocab_size)
  images = VQGAN(vq.config, vq.read(), recipe, index.get("vq_dtype", "float32"), resizing)
  if "picture_shape" in index:
    height, width = index["picture_shape"]
    images = images.fitted_to((height, width))
  return _processor(index, text, images, text.vocabulary(vq.config.num_embeddings), own)


def _processor(
  index: Mapping[str, Any],
  text: TextTokenizer,
  images: FrameTokenizer | None,
  vocabulary: Vocabulary,
  own: Replacements,
) -> Processor:
  if missing := [kind for kind in missing_objects(index) if getattr(own, kind) is None]:
    raise ValueError("; also, ".join(what_is_missing(index, kind) for kind in missing))
  if own.image_tokenizer is not None:
    images = _own_tokenizer(own.image_tokenizer, index.get("image_tokenizer"), images, vocabulary)
  if images is None:
    raise ValueError("it has no image tokenizer")
  stored = read_method(index)
  method, context = methods.resolve(own.method or stored[0], own.context or stored[1])
  return Processor(
    task=(task := index.get("task", "")),
    template=_template(task, index["script"]) if "script" in index else _NO_TEMPLATE,
    templates={name: _template(name, script) for name, script in index.get("tasks", {}).items()},
    text=text,
    images=images,
    vocabulary=vocabulary,
    method=method,
    context=context,
    longest_text=int(index.get("longest_text", 0)),
  )


def _own_tokenizer(
  own: ImageTokenizer,
  named: Mapping[str, Any] | None,
  stored: FrameTokenizer | None,
  vocabulary: Vocabulary,
) -> FrameTokenizer:
  if isinstance(own, FittedVQGAN) and stored and np.array_equal(own.codebook, stored.codebook):
    return own
  rows, columns = stored.shape if stored and not named else (named or {})["shape"]
  images = PlainTokenizer(own, (rows, columns))
  if len(images.codebook) != vocabulary.num_codes:
    raise ValueError(
      f"the model has {vocabulary.num_codes} codes, and this image tokenizer {len(images.codebook)}"
    )
  if named and named["codebook"] != images.settings()["codebook"]:
    raise ValueError(f"this image tokenizer has another codebook than the model's {named['name']}")
  return images


def _template(task: str, script: Mapping[str, Any]) -> Template:
  with files.located(INDEX):
    return template_for(task, **{**script, "wording": Wording(**script["wording"])})
