"""The images that a VQGAN is trained and tested on, and how well it reconstructs them."""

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
_MAX_FOLDER_DEPTH = 6
_CACHED_BYTES = 2**30
_MAX_UNSEEN = {"validation": 256, "test": 2000}
_BATCH_PIXELS = 2**18
_FLICKER_PROBLEMS = 100


class LazyImage(NamedTuple):
  """An image that is read on demand, with its problem if it is a frame of one."""

  read: Callable[[], Frame]
  problem: Problem | None = None


class TrainingImages:
  """A tokenizer's training images. All are read once, so that a bad file stops a run at its start.

  Attributes:
    count: The number of training images.
    digest: A hash of their pixels.
    unseen: The validation and the test images that differ from every one in training, by split.
  """

  def __init__(self, splits: Mapping[str, Sequence[LazyImage]], shape: image_ops.Shape, patch: int):
    def read(image: LazyImage) -> Frame:
      return image_ops.letterbox(image.read(), shape)

    train = splits["train"]
    self.count = len(train)
    cache_size = _CACHED_BYTES // (3 * shape[0] * shape[1])
    self._read_at = functools.lru_cache(cache_size)(lambda index: read(train[index]))
    indices = tqdm(range(self.count), "reading", leave=False, disable=None)
    hashes = np.stack([_patch_hashes(self._read_at(index), patch) for index in indices])
    _, kinds, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    rarity = np.sum(1 / counts[kinds].reshape(hashes.shape), axis=1)
    self._probabilities = rarity / rarity.sum()
    self.digest = hashlib.sha256(hashes.tobytes()).hexdigest()[:16]
    seen = set(map(bytes, hashes))
    self.unseen = dict[str, list[LazyImage]]()
    for split, limit in _MAX_UNSEEN.items():
      distinct = {bytes(_patch_hashes(read(x), patch)): x for x in spread(splits[split], 2 * limit)}
      self.unseen[split] = spread([x for key, x in distinct.items() if key not in seen], limit)

  def sample_batch(self, rng: np.random.Generator, count: int) -> UInt8[np.ndarray, "B H W 3"]:
    """Samples a batch, with each image weighted by the rarity of its patches.

    Rare patches often matter most, so they come up about as often as common ones.
    """
    indices = rng.choice(self.count, count, p=self._probabilities).tolist()
    return np.stack([self._read_at(index) for index in indices])


def images_in_problems(problems: Iterable[Problem]) -> list[LazyImage]:
  """Returns every frame of the problems."""
  return [
    LazyImage(functools.partial(problem.frames.__getitem__, index), problem)
    for problem in problems
    for index in range(len(problem.frames))
  ]


def images_in_folder(
  folder: epath.Path, skip_broken: bool = False, rules: SplitRules = SplitRules.DISJOINT
) -> dict[str, list[LazyImage]]:
  """Returns the images below a folder, by split. A split that has no folder is cut by hash."""
  names = {}
  for depth in range(_MAX_FOLDER_DEPTH):
    for path in sorted(files.glob(folder, "*/" * depth + "*.*")):
      parts = split_files.names_below(path, folder)
      is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
      is_image = path.suffix.lower() in _SUFFIXES and not is_hidden
      if is_image and not (skip_broken and _is_broken(path)):
        names[path] = "/".join(parts)
  given = {"train": list(names)}
  if rules != SplitRules.ORIGINAL:
    given = split_files.divide_images(list(names), folder)
  training = given.pop("train", [])
  if others := given.pop(split_files.OTHER, []):
    given.setdefault("test", others)
  splits = {split: list(given.get(split, ())) for split in SPLITS}
  for path in training:
    split = split_of_key(names[path])
    splits["train" if split in given else split].append(path)
  if not splits["train"]:  # There are too few images to hold any out.
    few = sorted(training, key=lambda path: SPLITS.index(split_of_key(names[path])))
    splits = {split: given.get(split, []) for split in SPLITS} | {"train": few}
  return {
    split: [LazyImage(functools.partial(_read_image, path)) for path in paths]
    for split, paths in splits.items()
  }


def _read_image(path: epath.Path) -> Frame:
  with tables.report_broken_row(path):
    return image_files.decode_picture(files.read_bytes(path), shrink=True)


def _is_broken(path: epath.Path) -> bool:
  """Returns whether an image file cannot be read, and if so tells the user that it is skipped."""
  try:
    _read_image(path)
  except tables.BrokenRowError as error:
    print(f"Skipped: {error.flaw}", file=sys.stderr)
    return True
  return False


def _patch_hashes(image: Frame, side: int) -> np.ndarray:
  """Returns a hash of each square patch of an image."""
  patches = einops.rearrange(image, "(h y) (w x) c -> (h w) (y x c)", y=side, x=side)
  return np.array([zlib.crc32(patch.tobytes()) for patch in patches], np.uint32)


class RoundTrip(NamedTuple):
  """An image, its codes, and what those decode to, without the bars of letterboxing."""

  original: Frame
  codes: np.ndarray
  decoded: Frame


def round_trips(codec: FrameCodec, images: Sequence[LazyImage]) -> Iterator[RoundTrip]:
  """Encodes and decodes the images in batches, and yields the result for each."""
  vq = vqgan_of(codec)
  pixels_per_image = math.prod(codec.shape) * vq.config.stride**2
  size = max(1, min(_BATCH_PIXELS // pixels_per_image, len(images)))
  for start in range(0, len(images), size):
    originals = [image.read() for image in images[start : start + size]]
    padded = itertools.islice(itertools.cycle(originals), size)  # One shape compiles once.
    codes = vq.encode(np.stack([vq.frame_pixels(codec.resize(image)) for image in padded]))
    for image, own, decoded in zip(originals, codes, vq.to_frames(vq.decode(codes)), strict=False):
      yield RoundTrip(image, own, image_ops.without_bars(decoded, image))


def reconstruction_metrics(
  codec: FrameCodec, images: Sequence[LazyImage], is_full: bool = False
) -> dict[str, Any]:
  """Returns a VQGAN's PSNR and its use of the codebook, and with `is_full` the slower metrics."""
  problems = [x.problem for x in images if x.problem and x.problem.size] if is_full else []
  reader = CellReader(problems)
  code_counts = np.zeros(len(codec.codebook))
  psnrs, full_size_psnrs, readable = list[float](), list[float](), list[bool]()
  for image, (original, codes, decoded) in zip(images, round_trips(codec, images), strict=True):
    code_counts += np.bincount(codes.ravel(), minlength=len(code_counts))
    psnrs.append(image_ops.psnr(decoded, image_ops.resize_like(original, decoded)))
    if is_full:
      full_size_psnrs.append(image_ops.psnr(original, image_ops.resize_like(decoded, original)))
    if problems and image.problem:
      readable.append(reader.reads_as(decoded, original, image.problem))
  shares = code_counts[code_counts > 0] / code_counts.sum()
  metrics = {
    "psnr": _psnr_of_mean_error(psnrs),
    "codes_used": len(shares),
    "perplexity": float(np.exp(-np.sum(shares * np.log(shares)))),
  }
  if not is_full:
    return metrics
  return metrics | {
    "count": len(images),
    "psnr_at_full_size": _psnr_of_mean_error(full_size_psnrs),
    "readable": float(np.mean(readable)) if readable else None,
    "flicker": _measure_flicker(codec, images),
  }


def _psnr_of_mean_error(psnrs: Sequence[float]) -> float:
  """Combines the PSNRs of several images by averaging their squared errors."""
  return float(-10 * np.log10(np.mean(10 ** (-np.array(psnrs) / 10))))


def _measure_flicker(codec: FrameCodec, images: Sequence[LazyImage]) -> float | None:
  """Returns how often an unchanged patch changes its code from a problem's first frame to its last.

  The result is None if there is no such patch to compare.
  """
  problems = {id(x.problem): x.problem for x in images if x.problem and len(x.problem.frames) > 1}
  vq = vqgan_of(codec)
  side = vq.config.stride
  changed = list[bool]()
  for problem in itertools.islice(problems.values(), _FLICKER_PROBLEMS):
    pixels = np.stack([vq.frame_pixels(codec.resize(problem.frames[index])) for index in (0, -1)])
    is_same = einops.reduce(pixels[0] == pixels[1], "(h y) (w x) c -> h w", "min", y=side, x=side)
    changed += np.not_equal(*vq.encode(pixels))[is_same].tolist()
  return float(np.mean(changed)) if changed else None
