"""Finding a model's folder: on disk, in a run, among the shipped ones, or on the hub."""

import functools
import re
from collections.abc import Callable
from typing import Any

from etils import epath

from mvot_jax.backbones import causal_lm_hub, chameleon_hub, chameleon_meta
from mvot_jax.checkpoints import adapter_config, weight_files
from mvot_jax.io import files
from mvot_jax.io.files import Location

INDEX = "mvot.json"
_SHIPPED = epath.Path(__file__).parents[1] / "shipped"
_NEW_MODELS_START = "checkpoints/start"  # In a run that trains from scratch.
_MARKER_FILES = (INDEX, chameleon_hub.CONFIG, adapter_config.FILE)
_FIRST_DOWNLOAD = ("*.json", causal_lm_hub.TEMPLATE, "*.safetensors")
_OTHER_WEIGHTS = ["pytorch_model*.bin", "*consolidated*.pth", "*vqgan.ckpt", "*vqgan.yaml"]


def find_downloaded(name: str, revision: str | None) -> epath.Path:
  """Returns a folder, or the copy of a hub id that is on this machine already."""
  path = epath.Path(name).expanduser()
  if path.exists():
    return path
  return _fetch_snapshot(name, revision, _FIRST_DOWNLOAD, local_files_only=True)


def shipped_models() -> list[str]:
  """Returns the names of the models that come with the package."""
  return sorted(path.name for path in _SHIPPED.iterdir() if (path / INDEX).exists())


def find_folder(
  source: Location, revision: str | None = None, check: Callable[[epath.Path], None] | None = None
) -> epath.Path:
  """Returns the folder for a path, a run, a shipped name, or a hub id, which it downloads.

  `check` gets a download's folder once that has its config.json, and may stop it by raising.
  """
  folder = epath.Path(source).expanduser()
  shipped = shipped_models()
  is_shipped = str(source).lower() in shipped
  if folder.exists():
    found = folder / "model" if _is_run_with_model(folder) else folder
    # A folder of results may have a shipped model's name, as after --out=maze-small.
    if not is_shipped or _is_model(found) or (folder / _NEW_MODELS_START).exists():
      return found
  if is_shipped:
    return _SHIPPED / str(source).lower()
  if not is_hub_id(str(source)) or folder.parent.exists():
    raise FileNotFoundError(f"{source}: no such model folder; shipped are {', '.join(shipped)}")
  if check:
    check(_fetch_snapshot(str(source), revision, (chameleon_hub.CONFIG,)))
  return _download(str(source), revision)


def is_hub_id(name: str) -> bool:
  """Returns whether a name has the form owner/model."""
  return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", name))


def find_model(source: Location) -> epath.Path:
  """Returns the folder that `find_folder` finds, or raises if it holds no model or adapter."""
  if _is_model(folder := find_folder(source, check=_check_config)):
    return folder
  if not folder.is_dir():
    raise NotADirectoryError(f"{folder}: not a model folder, but a file; give the folder it is in")
  if (folder / "train.settings.json").exists():
    raise FileNotFoundError(f"{folder}: its training is unfinished; run that command again")
  raise FileNotFoundError(
    f"{folder}: not a model folder: no {', '.join(_MARKER_FILES)} or params.json"
  )


def absolute_name(source: Location) -> str:
  """Returns a hub id as it is, and a path in a form that holds from any working directory."""
  path = epath.Path(source).expanduser()
  if not path.exists():
    return str(source)
  # In the hub's cache a file links to a blob, which has no vqgan.yaml beside it.
  return str(
    files.absolute_path(path) if path.is_dir() else files.absolute_path(path.parent) / path.name
  )


def _check_config(folder: epath.Path) -> None:
  """Refuses a config.json that is neither Chameleon's nor that of a language model that we run."""
  if causal_lm_hub.model_type(folder) not in (None, "chameleon"):
    causal_lm_hub.read_config(folder)


def _is_model(folder: epath.Path) -> bool:
  return folder.is_dir() and (
    any((folder / name).exists() for name in _MARKER_FILES) or bool(chameleon_meta.find(folder))
  )


def _is_run_with_model(folder: epath.Path) -> bool:
  """Returns whether a folder has a `model` subfolder, and no weights of its own."""
  names = weight_files.MODEL + weight_files.ADAPTER
  return (folder / "model").is_dir() and not weight_files.find_weight_files(folder, names)


def _download(source: str, revision: str | None) -> epath.Path:
  """Downloads a hub repository, with weights in other formats only if it has no safetensors."""
  folder = _fetch_snapshot(source, revision, _FIRST_DOWNLOAD)
  is_adapter = (folder / adapter_config.FILE).exists()
  more = []
  if is_adapter and not any(files.glob(folder, "adapter_model*.safetensors")):
    more += ["adapter_model.bin"]
  may_be_model = not is_adapter or (folder / chameleon_hub.CONFIG).exists()
  if may_be_model and not any(files.glob(folder, "model*.safetensors")):
    more += _OTHER_WEIGHTS
  return _fetch_snapshot(source, revision, (*_FIRST_DOWNLOAD, *more)) if more else folder


@functools.cache  # A command opens its model many times, and should ask the hub only once.
def _fetch_snapshot(
  source: str, revision: str | None, patterns: tuple[str, ...], **options: Any
) -> epath.Path:
  """Returns the local copy of a hub repository's files that match `patterns`."""
  import huggingface_hub

  try:
    found = huggingface_hub.snapshot_download(
      source, revision=revision, allow_patterns=list(patterns), **options
    )
    return epath.Path(found)
  except Exception as error:  # The hub's and its HTTP client's errors share no base class.
    cause = str(error).strip().partition("\n")[0]
    raise FileNotFoundError(f"{source}: no such model folder, and the hub says: {cause}") from error
