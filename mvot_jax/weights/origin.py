"""Finding the files of a Chameleon model: its checkpoint, and perhaps an adapter and a VQGAN."""

import dataclasses
import functools
import os
import re

from etils import epath

from mvot_jax.environments import files
from mvot_jax.weights import adapters, hub_layout, meta_layout
from mvot_jax.weights.adapters import Adapter
from mvot_jax.weights.chameleon import Checkpoint, VQWeights

Source = str | os.PathLike[str]

_SHIPPED = epath.Path(__file__).parents[1] / "shipped"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Origin:
  """Where a model's weights are. `base` and `vqgan` are absolute paths or hub ids."""

  checkpoint: Checkpoint
  adapter: Adapter | None
  base: str
  vqgan: str | None


def shipped_models() -> list[str]:
  return sorted(path.name for path in _SHIPPED.glob("*-small"))


def find_folder(source: Source) -> epath.Path:
  """Returns a model's folder, that of a run's model or a shipped one, or a hub id's download."""
  folder = epath.Path(source).expanduser()
  if folder.exists():
    is_run = (folder / "model").is_dir() and not any(folder.glob("*.safetensors"))
    return folder / "model" if is_run else folder
  if str(source).lower() in (shipped := shipped_models()):
    return _SHIPPED / str(source).lower()
  if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", str(source)) or folder.parent.exists():
    raise FileNotFoundError(f"{source}: no such model folder; shipped are {', '.join(shipped)}")
  return _download(str(source))


@functools.cache  # One load looks for its folder several times, and must get one revision.
def _download(source: str) -> epath.Path:
  import huggingface_hub

  try:
    patterns = ["*.json", "*.safetensors"]
    return epath.Path(huggingface_hub.snapshot_download(source, allow_patterns=patterns))
  except Exception as error:  # The hub's and its HTTP client's errors share no base class.
    cause = str(error).strip().splitlines()[0]
    raise FileNotFoundError(f"{source}: no such model folder, and the hub says: {cause}") from error


def read_origin(source: Source, adapter: Source | None, vqgan: Source | None) -> Origin:
  """`source` may itself be an adapter, which names its base."""
  folder = find_folder(source)
  lora = adapters.read(find_folder(adapter)) if adapter else None
  if (folder / adapters.CONFIG).exists():
    if lora:
      raise ValueError(f"{source} is an adapter already; give its base model with --adapter")
    lora = adapters.read(folder)
    if not lora.base:
      raise ValueError(f"{source} names no base model; use --model=BASE --adapter={folder}")
    try:
      source, folder = lora.base, find_folder(lora.base)
    except FileNotFoundError as error:
      raise FileNotFoundError(f"base model {error}; use --model=BASE --adapter={folder}") from error
  checkpoint = _read_checkpoint(folder)
  return Origin(
    checkpoint=checkpoint.with_vq(_read_vq(vqgan)) if vqgan else checkpoint,
    adapter=lora,
    base=_lasting_name(source),
    vqgan=_lasting_name(vqgan) if vqgan else None,
  )


def _read_checkpoint(folder: epath.Path) -> Checkpoint:
  if (folder / hub_layout.CONFIG).exists():
    return hub_layout.read(folder)
  if folder.is_dir() and (found := meta_layout.find(folder)):
    return meta_layout.read(found)
  raise FileNotFoundError(f"{folder}: not a model folder: no mvot.json, config.json or params.json")


def _read_vq(source: Source) -> VQWeights:
  path = find_folder(source)
  found = (
    [*path.glob("vqgan.ckpt"), *path.glob("tokenizer/vqgan.ckpt")] if path.is_dir() else [path]
  )
  return meta_layout.read_vq(found[0]) if found else _read_checkpoint(path).vq


def _lasting_name(source: Source) -> str:
  path = epath.Path(source).expanduser()
  return str(files.absolute(path) if path.exists() else source)
