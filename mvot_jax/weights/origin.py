"""Finding the files of a Chameleon model: its checkpoint, and perhaps an adapter and a VQGAN."""

import dataclasses
import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.environments import files
from mvot_jax.weights import (
  adapter_config,
  adapters,
  hub_layout,
  meta_layout,
  tensors,
  vq_files,
  weight_files,
)
from mvot_jax.weights.adapters import Adapter
from mvot_jax.weights.chameleon import Checkpoint, VQWeights

Source = str | os.PathLike[str]

INDEX = "mvot.json"
OWN_BASE = "base"  # Beside an adapter whose base no other folder holds.
_SHIPPED = epath.Path(__file__).parents[1] / "shipped"
_NEW_MODELS_START = "checkpoints/start"  # In a run that trains from scratch.
_MARKS = (INDEX, hub_layout.CONFIG, adapter_config.FILE)
_FIRST_DOWNLOAD = ["*.json", "*.safetensors"]
_OTHER_WEIGHTS = ["pytorch_model*.bin", "*consolidated*.pth", "*vqgan.ckpt", "*vqgan.yaml"]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Origin:
  """Where a model's weights are. `base` and `vqgan` are absolute paths or hub ids."""

  checkpoint: Checkpoint  # The base's own.
  adapter: Adapter | None
  base: str
  vqgan: str | None
  revision: str | None = None  # Of a base on the hub.
  digest: str = ""  # Of all the base's weights, if it was saved here.
  checksums: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Of `frozen`, as loaded.

  def frozen(self) -> Checkpoint:
    """The checkpoint with whatever the adapter replaces in it."""
    return self.adapter.frozen(self.checkpoint) if self.adapter else self.checkpoint

  def head(self) -> np.ndarray:
    """The output head, as [width, vocabulary]."""
    return self.frozen().tensors[f"{adapter_config.HEAD}.weight"].T

  def without_adapter(self) -> "Origin":
    if self.adapter and (others := set(self.adapter.replaced) - {f"{adapter_config.HEAD}.weight"}):
      raise ValueError(f"this adapter also replaces {min(others)}; load its base, {self.base}")
    replaced = self.adapter.replaced if self.adapter else ()
    kept = {name: value for name, value in self.checksums.items() if name not in replaced}
    return dataclasses.replace(self, adapter=None, checksums=kept)

  def fingerprint(self) -> str:
    base = self.checkpoint.fingerprint() + self.digest
    return base + (self.adapter.fingerprint if self.adapter else "")


def shipped_models() -> list[str]:
  return sorted(path.name for path in _SHIPPED.iterdir() if (path / INDEX).exists())


def find_folder(source: Source, revision: str | None = None) -> epath.Path:
  """Returns a model's folder, that of a run's model or a shipped one, or a hub id's download."""
  folder = epath.Path(source).expanduser()
  is_shipped = str(source).lower() in (shipped := shipped_models())
  if folder.exists():
    found = folder / "model" if (folder / "model").is_dir() and not _has_weights(folder) else folder
    # A folder of results may have a shipped model's name, as after --out=maze-small.
    if not is_shipped or _is_model(found) or (folder / _NEW_MODELS_START).exists():
      return found
  if is_shipped:
    return _SHIPPED / str(source).lower()
  if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) or folder.parent.exists():
    raise FileNotFoundError(f"{source}: no such model folder; shipped are {', '.join(shipped)}")
  return _download(str(source), revision)


def find_model(source: Source) -> epath.Path:
  """As `find_folder`, but the folder must hold a model or an adapter."""
  if _is_model(folder := find_folder(source)):
    return folder
  if not folder.is_dir():
    raise NotADirectoryError(f"{folder}: not a model folder, but a file; give the folder it is in")
  if (folder / "train.settings.json").exists():
    raise FileNotFoundError(f"{folder}: its training is unfinished; run that command again")
  raise FileNotFoundError(f"{folder}: not a model folder: no {', '.join(_MARKS)} or params.json")


def _is_model(folder: epath.Path) -> bool:
  return folder.is_dir() and (
    any((folder / name).exists() for name in _MARKS) or bool(meta_layout.find(folder))
  )


def _has_weights(folder: epath.Path) -> bool:
  return bool(weight_files.candidates(folder, weight_files.MODEL + weight_files.ADAPTER))


def _download(source: str, revision: str | None) -> epath.Path:
  """A repository may hold its weights in several formats, so others come only if they must."""
  folder = _snapshot(source, revision, _FIRST_DOWNLOAD)
  is_adapter, more = (folder / adapter_config.FILE).exists(), []
  if is_adapter and not any(files.glob(folder, "adapter_model*.safetensors")):
    more += ["adapter_model.bin"]
  may_be_model = not is_adapter or (folder / hub_layout.CONFIG).exists()
  if may_be_model and not any(files.glob(folder, "model*.safetensors")):
    more += _OTHER_WEIGHTS
  return _snapshot(source, revision, _FIRST_DOWNLOAD + more) if more else folder


def _snapshot(source: str, revision: str | None, patterns: list[str], **options: Any) -> epath.Path:
  import huggingface_hub

  try:
    found = huggingface_hub.snapshot_download(
      source, revision=revision, allow_patterns=patterns, **options
    )
    return epath.Path(found)
  except Exception as error:  # The hub's and its HTTP client's errors share no base class.
    cause = str(error).strip().partition("\n")[0]
    raise FileNotFoundError(f"{source}: no such model folder, and the hub says: {cause}") from error


def read_origin(source: Source, adapter: Source | None, vqgan: Source | None) -> Origin:
  """`source` may itself be an adapter. Its base is then in the same folder, or else it names it."""
  folder, revision = find_model(source), None
  adapter_folder = find_model(adapter) if adapter else None
  if (folder / adapter_config.FILE).exists():
    adapter_folder = adapter_folder or folder
    has_base = hub_layout.holds_checkpoint(folder) or meta_layout.find(folder)
    if adapter and not has_base:
      raise ValueError(f"{source} is an adapter already; give its base model with --adapter")
    if not has_base or (not adapter and _holds_merged_copy(folder)):
      source, revision = adapter_config.read_base(folder)
      if epath.Path(source).name == OWN_BASE and (folder / OWN_BASE / INDEX).exists():
        source = folder / OWN_BASE  # The two may have been moved together.
      folder = _find_base(str(source), revision, folder)
  checkpoint = _read_checkpoint(folder)
  if vqgan:
    checkpoint = checkpoint.with_vq(_read_vq(vqgan))
  with files.located(source):
    tensors.check_names(tensors.tensor_shapes(checkpoint.config), checkpoint.tensors)
  return Origin(
    checkpoint=checkpoint,
    adapter=adapters.read(adapter_folder, checkpoint) if adapter_folder else None,
    base=_lasting_name(source),
    vqgan=_lasting_name(vqgan) if vqgan else None,
    revision=revision,
    digest=_digest(folder),
  )


def _digest(folder: epath.Path) -> str:
  with files.located(folder / INDEX):
    return str(files.read_optional_json(folder / INDEX).get("digest", ""))


def _holds_merged_copy(folder: epath.Path) -> bool:
  """Whether the weights beside an adapter have it merged in, and so would get it twice.

  Only the base that it names can tell, and that is not downloaded for the purpose.
  """
  name, revision = adapter_config.read_base(folder)
  try:
    named = epath.Path(name).expanduser()
    if not named.exists():
      named = _snapshot(name, revision, _FIRST_DOWNLOAD, local_files_only=True)
    base, own = _read_checkpoint(named), _read_checkpoint(folder)
    return adapters.read(folder, own).is_merged_in(own, base)
  except (OSError, ValueError, KeyError):  # It is gone, or is a model of another shape.
    return False


def _find_base(base: str, revision: str | None, adapter: epath.Path) -> epath.Path:
  advice = f"use --model=BASE --adapter={adapter}"
  if not base:
    raise ValueError(f"{adapter} names no base model; {advice}")
  try:
    return find_folder(base, revision)
  except FileNotFoundError as error:
    raise FileNotFoundError(f"base model {error}; {advice}") from error


def _read_checkpoint(folder: epath.Path) -> Checkpoint:
  may_be_metas = folder.is_dir() and not hub_layout.holds_checkpoint(folder)
  if may_be_metas and (found := meta_layout.find(folder)):
    return meta_layout.read(found)
  if (folder / hub_layout.CONFIG).exists():
    return hub_layout.read(folder)
  raise FileNotFoundError(f"{folder}: not a model folder: no mvot.json, config.json or params.json")


def _read_vq(source: Source) -> VQWeights:
  if vq_files.holds_tokenizer(path := find_folder(source)):
    return vq_files.read_weights(path)
  found = (
    [*files.glob(path, "vqgan.ckpt"), *files.glob(path, "tokenizer/vqgan.ckpt")]
    if path.is_dir()
    else [path]
  )
  return meta_layout.read_vq(found[0]) if found else _read_checkpoint(path).vq


def _lasting_name(source: Source) -> str:
  path = epath.Path(source).expanduser()
  if not path.exists():
    return str(source)
  # In the hub's cache a file links to a blob, which has no vqgan.yaml beside it.
  return str(files.absolute(path) if path.is_dir() else files.absolute(path.parent) / path.name)
