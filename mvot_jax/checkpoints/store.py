"""Loading and saving models. `mvot.json` says what a model was trained on; nothing is pickled."""

import dataclasses
import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from etils import epath

from mvot_jax.backbones import causal_lm_hub, chameleon_hub, scratch
from mvot_jax.backbones.base import Backbone, Index, ModelFiles
from mvot_jax.backbones.causal_lm import CausalLM
from mvot_jax.backbones.chameleon import Chameleon
from mvot_jax.checkpoints import adapter_config, card, migrate
from mvot_jax.checkpoints.data_record import DataRecord
from mvot_jax.checkpoints.folders import INDEX, find_model, is_hub_id
from mvot_jax.environments.registry import stored_task
from mvot_jax.io import files, hosts, outputs, plugins
from mvot_jax.io.files import Location
from mvot_jax.model import quantization
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.codec import (
  NO_IMAGES,
  FrameCodec,
  ImageTokenizer,
  Padding,
  Resize,
  UserQuantizer,
  codebook_digest,
)
from mvot_jax.tokenizers.vocabulary import SEQUENTIAL, image_format_named

BACKBONES: dict[str, type[Backbone]] = {
  each.name: each for each in (scratch.Scratch, Chameleon, CausalLM)
}
_DTYPES = ("float32", "bfloat16")
_MODEL_FILES = (INDEX, chameleon_hub.CONFIG, adapter_config.FILE, scratch.WEIGHTS, "params.json")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Contents:
  """All that a model's folder holds."""

  frames: str
  history: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), repr=False)
  priors: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
  data_record: DataRecord | None = dataclasses.field(default=None, repr=False)
  network: Network = dataclasses.field(repr=False)
  processor: Processor = dataclasses.field(repr=False)
  backbone: Backbone = dataclasses.field(default_factory=scratch.Scratch, repr=False)
  # This is the fingerprint of the files, for as long as the weights are unchanged.
  loaded_as: str = dataclasses.field(default="", repr=False)


class Replacements(NamedTuple):
  """A user's objects, in place of what a folder stores or only names."""

  method: str | methods.Method | None = None
  context: str | contexts.ContextPolicy | None = None
  image_tokenizer: ImageTokenizer | None = None

  @classmethod
  def resolve(cls, *given: Any) -> "Replacements":
    """Returns the replacements for values that are objects, classes or `file.py:Name`."""
    kinds = (kind.replace("_", " ") for kind in cls._fields)
    return cls(*(plugins.resolve(x, kind) or None for x, kind in zip(given, kinds, strict=True)))


def read(
  where: ModelFiles,
  dtype: str = "float32",
  mesh: str = "",
  quantize: str = "",
  own: Replacements = Replacements(),
) -> Contents:
  """Reads a model of any release and any backbone."""
  check_dtype(dtype)
  quantization.scheme_named(quantize)  # A misspelt name must not start a download.
  backbone, index = open_backbone(where)
  with files.record_errors_at(where.source):
    processor = _read_processor(backbone, index, own)
    network, fingerprint, backbone = backbone.read_weights(index, dtype, mesh, quantize)
    return Contents(
      frames=index["frames"],
      history=index["history"],
      priors=tuple(map(str, index["priors"])) if "priors" in index else None,
      data_record=read_data_record(index),
      network=network,
      processor=processor,
      backbone=backbone,
      loaded_as=fingerprint,
    )


def read_processor(where: ModelFiles, own: Replacements = Replacements()) -> Processor:
  """Reads all of a model but its transformer."""
  backbone, index = open_backbone(where)
  with files.record_errors_at(where.source):
    return _read_processor(backbone, index, own)


def read_config(where: ModelFiles) -> TransformerConfig:
  """Reads the sizes of a model's transformer."""
  backbone, index = open_backbone(where)
  with files.record_errors_at(where.source):
    return backbone.read_config(index)


def open_backbone(where: ModelFiles) -> tuple[Backbone, dict[str, Any]]:
  """Finds a model's files, and returns its backbone and its index."""
  index = read_index(where.source, where.adapter)
  backbone = BACKBONES[index["backbone"]].open(where, index)
  if where.vq_dtype:
    check_dtype(where.vq_dtype, "vq_dtype")
    index["images"] = {**index["images"], "dtype": where.vq_dtype}
  return backbone, index


def read_index(source: Location, adapter: Location | None = None) -> dict[str, Any]:
  """Returns the adapter's `mvot.json`, or else the model's, in the newest format."""
  folder = find_model(adapter or source)
  if adapter and not holds_model(folder):
    return read_index(source)
  stored = {}
  if holds_model(folder):
    stored = files.read_versioned(folder / INDEX, migrate.FORMAT_VERSION)
  with files.record_errors_at(folder / INDEX):
    # A stored name must never be taken for a module to import.
    for name in (stored.get("task", ""), *stored.get("tasks", ())):
      if not re.fullmatch(r"[\w-]*", str(name)):
        raise ValueError(f"{name!r:.60} is no task's name")
    index = migrate.upgrade(stored)
    if not stored and causal_lm_hub.model_type(folder) not in (None, "chameleon"):
      index |= {"backbone": CausalLM.name, "images": NO_IMAGES.to_json()}
    for name in (index["method"]["name"], index["method"]["context"]):
      if not re.fullmatch(r"[^:]+", name):
        raise ValueError(f"{name!r:.60} is no method's name")
    if index["backbone"] not in BACKBONES:
      raise ValueError(f"the backbone {index['backbone']!r:.60} needs a newer mvot-jax")
    image_format_named(index.setdefault("draw", SEQUENTIAL))
    check_dtype(index["images"].get("dtype", "float32"), "vq_dtype")
  return index


def is_pretrained(index: Index) -> bool:
  """Returns whether an index is that of weights from elsewhere. An empty one means no model."""
  return bool(index) and BACKBONES[index["backbone"]].is_pretrained


def lacks_image_tokens(index: Index) -> bool:
  """Returns whether an index is that of a language model which has not been given any yet."""
  return bool(index) and index["images"]["kind"] == NO_IMAGES.quantizer.kind


def only_task_name(index: Index) -> str | None:
  """Returns the name of a model's only task, or None if it has several tasks or none."""
  return index["task"] if len(index.get("tasks", ())) == 1 else None


def read_data_record(index: Index) -> DataRecord | None:
  """Returns the record of a model's training data, or None if its index has none."""
  with files.record_errors_at(f"{INDEX}: the field 'data'"):
    return DataRecord.from_json(index["data"]) if "data" in index else None


def check_dtype(dtype: str, name: str = "dtype") -> None:
  """Refuses a dtype that weights cannot have."""
  if dtype not in _DTYPES:
    raise ValueError(f"{name} must be {' or '.join(_DTYPES)}; got {dtype!r}")


def check_has_objects(index: Index, given: Collection[str]) -> None:
  """Raises ValueError if the model needs a user's method, context or tokenizer not in `given`."""
  causes = [
    f"this model names the {kind.replace('_', ' ')} {name}, whose code it does not hold; "
    f"give it as load(..., {kind}=...), or as --{kind}=file.py:{name}"
    for kind, name in _named_objects(index).items()
    if kind not in given
  ]
  if causes:
    raise ValueError("; also, ".join(causes))


def _named_objects(index: Index) -> dict[str, str]:
  """Returns the names of the user's objects that a model needs, by their arguments of `load`."""
  method, context, images = index["method"]["name"], index["method"]["context"], index["images"]
  named = {}
  if method not in methods.BUILT_IN:
    named["method"] = method
  if context not in contexts.BUILT_IN:
    named["context"] = context
  if images["kind"] == UserQuantizer.kind:
    named["image_tokenizer"] = images["name"]
  return named


def holds_model(folder: epath.Path) -> bool:
  """Returns whether a model was saved here, whole."""
  return (folder / INDEX).exists()


def check_free(model: Contents, folder: epath.Path) -> None:
  """Refuses to save over anything but a model of the same kind that was saved here."""
  model.backbone.check_can_write(folder)
  if folder.exists() and not folder.is_dir():
    raise FileExistsError(f"{folder} is a file; choose a folder")
  if any((folder / name).exists() for name in _MODEL_FILES):
    backbone = read_index(folder)["backbone"] if holds_model(folder) else None
    has_adapter = (folder / adapter_config.FILE).exists()
    writes_adapter = model.backbone.saves_only_adapter(model.network)
    if backbone != model.backbone.name or has_adapter != writes_adapter:
      raise FileExistsError(f"{folder} holds a model of another kind; choose another folder")


def write(model: Contents, folder: epath.Path) -> None:
  """Saves a model in the newest format."""

  def write_base(path: epath.Path) -> None:
    base = dataclasses.replace(model, network=model.network.without_lora())
    check_free(base, path)
    write(base, path)

  processor = model.processor
  index: dict[str, Any] = {
    "backbone": model.backbone.name,
    "task": processor.task_name,
    "tasks": {x.name: {"kind": x.kind, **x.words_to_json()} for x in processor.tasks.values()},
    "frames": model.frames,
    "method": {"name": processor.method.name, "context": contexts.policy_name(processor.context)},
    "images": processor.images.to_json(),
    "draw": processor.draw,
    "longest_text": processor.longest_text,
    "history": model.history,
  }
  if model.priors is not None:
    index["priors"] = model.priors
  if model.data_record not in (None, DataRecord.unknown(processor.tasks)):
    index["data"] = model.data_record.to_json()
  folder.mkdir(parents=True, exist_ok=True)
  _write_index(folder, index | model.backbone.write(model.network, processor, folder, write_base))


def base_of(folder: epath.Path, index: Index) -> str:
  """Returns the hub id or the path of the weights that a saved model only names, or else ""."""
  if (folder / adapter_config.FILE).exists():
    return str(files.read_json(folder / adapter_config.FILE).get("base_model_name_or_path") or "")
  return str(index.get("base", ""))


def write_card(folder: epath.Path, index: Index, **listing: Any) -> None:
  """Writes the card of a saved model. `listing` has more fields of a `card.Listing`."""
  if hosts.is_first():
    base = base_of(folder, index)
    listing |= {"base": base if is_hub_id(base) else "", "needs": tuple(_named_objects(index))}
    card.write(folder, index, card.Listing(**listing))


def export(
  where: ModelFiles,
  out: epath.Path,
  to: str,
  dtype: str = "",
  own: Replacements = Replacements(),
) -> None:
  """Writes any model to a folder for "mvot", "hf" or "peft", which also loads here again."""
  check_dtype(dtype or "float32")
  outputs.check_free(out, "convert", None, (*chameleon_hub.OUTPUTS, *_MODEL_FILES, "model"))
  backbone, index = open_backbone(where)
  processor = functools.partial(_read_processor, backbone, index, own)
  with files.record_errors_at(where.source):
    exported = backbone.export(index, out, dtype, to, processor)
  _write_index(out, exported)


def _write_index(folder: epath.Path, index: Index) -> None:
  """Writes the card and `mvot.json`, and waits for all hosts. The index marks a whole folder."""
  write_card(folder, index)
  if hosts.is_first():
    files.write_json(folder / INDEX, {**index, "format_version": migrate.FORMAT_VERSION})
  hosts.wait_for_all("saved a model")


def _read_processor(backbone: Backbone, index: Index, own: Replacements) -> Processor:
  """Builds a model's processor from its files, with any objects of the user's own."""
  check_has_objects(index, [kind for kind, given in own._asdict().items() if given is not None])
  text, images, vocabulary = backbone.read_tokenizers(index)
  if own.image_tokenizer is not None:
    images = _with_own_tokenizer(own.image_tokenizer, index["images"], images)
    if len(images.codebook) != vocabulary.num_codes:
      raise ValueError(
        f"the model has {vocabulary.num_codes} codes, and this image tokenizer "
        f"{len(images.codebook)}"
      )
    digest = codebook_digest(own.image_tokenizer)
    if index["images"].get("codebook", digest) != digest:
      name = index["images"]["name"]
      raise ValueError(f"this image tokenizer has another codebook than the model's {name}")
  if images is None:
    raise ValueError("it has no image tokenizer")
  stored = index["method"]
  method, context = methods.resolve(own.method or stored["name"], own.context or stored["context"])
  with files.record_errors_at(INDEX):
    tasks = {name: stored_task(name, record) for name, record in index["tasks"].items()}
  return Processor(
    tasks=tasks,
    task_name=index["task"],
    text=text,
    images=images,
    vocabulary=vocabulary,
    method=method,
    context=context,
    draw=index["draw"],
    longest_text=int(index.get("longest_text", 0)),
  )


def _with_own_tokenizer(
  own: ImageTokenizer, record: Index, stored: FrameCodec | None
) -> FrameCodec:
  """Returns the codec for a user's tokenizer, which the model names or which replaces its own."""
  if stored is None:
    rows, columns = record["shape"]
    return FrameCodec.from_json(UserQuantizer(own, (rows, columns)), (rows, columns), record)
  if isinstance(own, FrameCodec) and np.array_equal(own.codebook, stored.base_quantizer.codebook):
    # The user gave the model's own tokenizer, or a fine-tuned one with the same codebook.
    is_windowed = stored.padding == Padding(end_rows=True)
    return dataclasses.replace(own.for_window() if is_windowed else own, resize=stored.resize)
  resize = Resize() if stored.keeps_shape else stored.resize
  return FrameCodec(UserQuantizer(own, stored.shape), stored.shape, resize)
