"""Which of a folder's files hold its weights, by the rules of transformers and PEFT."""

import re
from collections.abc import Callable, Iterable

import numpy as np
from etils import epath

from mvot_jax.checkpoints import safetensors_files, torch_files
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files

# The first that exists counts, so an index that an earlier save left behind does not.
MODEL = (
  "model.safetensors",
  "model.safetensors.index.json",
  "pytorch_model.bin",
  "pytorch_model.bin.index.json",
)
ADAPTER = ("adapter_model.safetensors", "adapter_model.bin")
_SHARD = re.compile(r"-\d+-of-\d+\.")
# What torch.compile, DDP, FSDP and activation checkpointing put into a module's name.
_WRAPPERS = re.compile(r"\b(_orig_mod|module|_fsdp_wrapped_module|_checkpoint_wrapped_module)\\?\.")


def candidates(folder: epath.Path, names: Iterable[str]) -> list[epath.Path]:
  """The file that counts; or if there are only variants, as model.fp16.safetensors, those."""
  names = list(names)
  for pattern in [*names, *("{}.*.{}".format(*name.rsplit(".", 1)) for name in names)]:
    if found := sorted(
      path for path in files.glob(folder, pattern) if not _SHARD.search(path.name)
    ):
      return found
  return []


def read(folder: epath.Path, names: tuple[str, ...]) -> LazyTensors:
  found = candidates(folder, names)
  if not found:
    raise FileNotFoundError(f"{folder}: no weights: it has no {' or '.join(names)}")
  if len(found) > 1:
    raise ValueError(f"{folder} holds the variants {found[0].name} and {found[1].name}; keep one")
  (path,) = found
  if path.suffix == ".json":
    index = files.read_json(path)
    with files.located(path):
      found = [folder / shard for shard in sorted(set(index["weight_map"].values()))]
  return read_files(found)


def read_files(paths: Iterable[epath.Path]) -> LazyTensors:
  """Their tensors, under the names that the bare model gives them."""
  readers: dict[str, Callable[[], np.ndarray]] = {}
  for path in paths:
    _check_downloaded(path)
    stored = (safetensors_files if path.suffix == ".safetensors" else torch_files).read(path)
    for name, reader in stored.readers.items():
      if unwrapped(name) in readers:
        raise ValueError(f"{path}: the tensor {unwrapped(name)} is stored twice")
      readers[unwrapped(name)] = reader
  return LazyTensors(readers)


def unwrapped(name: str) -> str:
  """Takes a name, or a regular expression for names."""
  return _WRAPPERS.sub("", name)


def _check_downloaded(path: epath.Path) -> None:
  if not path.exists():
    raise FileNotFoundError(f"{path}: no such file")
  with path.open("rb") as file:
    if b"git-lfs" in file.read(32):
      raise ValueError(f"{path} is a Git LFS pointer, not the weights; run git lfs pull")
