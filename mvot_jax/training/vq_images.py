"""The pictures that an image tokenizer is trained and tested on."""

import functools
import hashlib
import itertools
import math
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import einops
import numpy as np
from etils import epath
from jaxtyping import UInt8
from tqdm.auto import tqdm

from mvot_jax.environments.formats import split_files, tables
from mvot_jax.episode import Frame
from mvot_jax.io import files, image_files
from mvot_jax.scoring.frames import CellReader
from mvot_jax.splits import SPLITS, SplitRules, split_of_key, spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.codec import FrameCodec
from mvot_jax.tokenizers.vqgan import vqgan_of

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
    given = split_files.divide_images(list(names), folder)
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


_BATCH_PIXELS = 2**18
_FLICKER_PROBLEMS = 100


class RoundTrip(NamedTuple):
  original: Frame
  codes: np.ndarray
  decoded: Frame  # Without the bars.


def round_trips(codec: FrameCodec, pictures: Sequence[LazyImage]) -> Iterator[RoundTrip]:
  vq = vqgan_of(codec)
  size = max(1, _BATCH_PIXELS // (math.prod(codec.shape) * vq.config.stride**2))
  for start in range(0, len(pictures), size := min(size, len(pictures)) or 1):
    frames = [picture.read() for picture in pictures[start : start + size]]
    whole = itertools.islice(itertools.cycle(frames), size)  # One shape compiles once.
    codes = vq.encode(np.stack([vq.frame_pixels(codec.resize(frame)) for frame in whole]))
    for frame, own, decoded in zip(frames, codes, vq.to_frames(vq.decode(codes)), strict=False):
      yield RoundTrip(frame, own, image_ops.without_bars(decoded, frame))


def reconstruction_metrics(
  codec: FrameCodec, pictures: Sequence[LazyImage], is_full: bool = False
) -> dict[str, Any]:
  """The PSNR of the mean error, and how much of the codebook is used. In full, also the rest."""
  problems = [x.problem for x in pictures if x.problem and x.problem.size] if is_full else []
  reader, counts = CellReader(problems), np.zeros(len(codec.codebook))
  ratios, full_ratios, readable = list[float](), list[float](), list[bool]()
  for picture, (frame, codes, decoded) in zip(pictures, round_trips(codec, pictures), strict=True):
    counts += np.bincount(codes.ravel(), minlength=len(counts))
    ratios.append(image_ops.psnr(decoded, image_ops.resize_like(frame, decoded)))
    if is_full:
      full_ratios.append(image_ops.psnr(frame, image_ops.resize_like(decoded, frame)))
    if problems and picture.problem:
      readable.append(reader.reads_as(decoded, frame, picture.problem))
  shares = counts[counts > 0] / counts.sum()
  found = {
    "psnr": _of_the_mean_error(ratios),
    "codes_used": len(shares),
    "perplexity": float(np.exp(-np.sum(shares * np.log(shares)))),
  }
  if not is_full:
    return found
  return found | {
    "count": len(pictures),
    "psnr_at_full_size": _of_the_mean_error(full_ratios),
    "readable": float(np.mean(readable)) if readable else None,
    "flicker": _flicker(codec, pictures),
  }


def _of_the_mean_error(ratios: Sequence[float]) -> float:
  return float(-10 * np.log10(np.mean(10 ** (-np.array(ratios) / 10))))


def _flicker(codec: FrameCodec, pictures: Sequence[LazyImage]) -> float | None:
  """Of the patches that a problem's first and last frames share, those whose code differs."""
  problems = {id(x.problem): x.problem for x in pictures if x.problem and len(x.problem.frames) > 1}
  vq = vqgan_of(codec)
  changed, side = list[bool](), vq.config.stride
  for problem in itertools.islice(problems.values(), _FLICKER_PROBLEMS):
    pixels = np.stack([vq.frame_pixels(codec.resize(problem.frames[index])) for index in (0, -1)])
    is_same = einops.reduce(pixels[0] == pixels[1], "(h y) (w x) c -> h w", "min", y=side, x=side)
    changed += np.not_equal(*vq.encode(pixels))[is_same].tolist()
  return float(np.mean(changed)) if changed else None
