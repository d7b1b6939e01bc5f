"""The pictures that an image tokenizer is trained and tested on."""

import functools
import hashlib
import sys
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import einops
import numpy as np
from etils import epath
from jaxtyping import UInt8
from tqdm.auto import tqdm

from mvot_jax.environments.formats import split_files, tables
from mvot_jax.episode import Frame
from mvot_jax.io import files, image_files
from mvot_jax.splits import SPLITS, SplitRules, split_of_key, spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers import image_ops

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".gif", ".tif", ".tiff")
_KEPT_BYTES = 2**30
_HELD_OUT = {"validation": 256, "test": 2000}
_MOST_DEPTH = 6


class LazyImage(NamedTuple):
  read: Callable[[], Frame]
  problem: Problem | None = None


def images_in_problems(problems: Iterable[Problem]) -> list[LazyImage]:
  return [
    LazyImage(functools.partial(problem.frames.__getitem__, index), problem)
    for problem in problems
    for index in range(len(problem.frames))
  ]


def images_in_folder(
  folder: epath.Path, skip_broken: bool = False, rules: SplitRules = SplitRules.DISJOINT
) -> dict[str, list[LazyImage]]:
  """Returns every picture below it. A split that no folder is named after is cut by hash."""
  names = {}
  for path in (
    x for depth in range(_MOST_DEPTH) for x in sorted(files.glob(folder, "*/" * depth + "*.*"))
  ):
    parts = split_files.names_below(path, folder)
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
    if (
      path.suffix.lower() in _SUFFIXES and not is_hidden and not (skip_broken and _is_broken(path))
    ):
      names[path] = "/".join(parts)
  given = {"train": list(names)}
  if rules != SplitRules.ORIGINAL:
    given = split_files.divide_pictures(list(names), folder)
  others, training = given.pop(split_files.OTHER, []), given.pop("train", [])
  if others:
    given.setdefault("test", others)
  splits = {split: list(given.get(split, ())) for split in SPLITS}
  for path in training:
    split = split_of_key(names[path])
    splits["train" if split in given else split].append(path)
  if not splits["train"]:  # There are only a few.
    few = sorted(training, key=lambda path: SPLITS.index(split_of_key(names[path])))
    splits = {split: given.get(split, []) for split in SPLITS} | {"train": few}
  return {
    split: [LazyImage(functools.partial(_read, path)) for path in paths]
    for split, paths in splits.items()
  }


def _read(path: epath.Path) -> Frame:
  with tables.report_broken_row(path):
    return image_files.decode_picture(files.read_bytes(path), shrink=True)


def _is_broken(path: epath.Path) -> bool:
  try:
    _read(path)
  except tables.BrokenRowError as error:
    print(f"Skipped: {error.flaw}", file=sys.stderr)
    return True
  return False


class TrainingImages:
  """Reads them all once, so that a bad file stops a run before it starts.

  Attributes:
    unseen: For validation and for the test, pictures that differ from every one in training.
  """

  def __init__(self, splits: Mapping[str, Sequence[LazyImage]], shape: image_ops.Shape, patch: int):
    self._train, self._shape = splits["train"], shape
    self._kept = functools.lru_cache(_KEPT_BYTES // (3 * shape[0] * shape[1]))(self._of_training)
    indices = tqdm(range(len(self._train)), "reading", leave=False, disable=None)
    patches = np.stack([_patch_hashes(self._kept(index), patch) for index in indices])
    _, kinds, counts = np.unique(patches, return_inverse=True, return_counts=True)
    rarity = np.sum(1 / counts[kinds].reshape(patches.shape), axis=1)
    self._chances, self.count = rarity / rarity.sum(), len(patches)
    self.digest, seen = hashlib.sha256(patches.tobytes()).hexdigest()[:16], set(map(bytes, patches))
    self.unseen = dict[str, list[LazyImage]]()
    for split, most in _HELD_OUT.items():
      some = spread(splits[split], 2 * most)
      different = {bytes(_patch_hashes(self.fitted(x), patch)): x for x in some}
      self.unseen[split] = spread([x for key, x in different.items() if key not in seen], most)

  def draw(self, rng: np.random.Generator, count: int) -> UInt8[np.ndarray, "B H W 3"]:
    """Each different patch gets about the same share: the rare ones often matter most."""
    return np.stack(list(map(self._kept, rng.choice(self.count, count, p=self._chances).tolist())))

  def fitted(self, picture: LazyImage) -> Frame:
    return image_ops.letterbox(picture.read(), self._shape)

  def _of_training(self, index: int) -> Frame:
    return self.fitted(self._train[index])


def _patch_hashes(frame: Frame, side: int) -> np.ndarray:
  patches = einops.rearrange(frame, "(h y) (w x) c -> (h w) (y x c)", y=side, x=side)
  return np.array([zlib.crc32(patch.tobytes()) for patch in patches], np.uint32)
