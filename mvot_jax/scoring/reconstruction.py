"""What a trained image tokenizer does to pictures."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import einops
import numpy as np

from mvot_jax.data.pictures import LazyImage
from mvot_jax.episode import Frame
from mvot_jax.scoring.frames import CellReader
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.codec import FrameCodec
from mvot_jax.tokenizers.vqgan import vqgan_of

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
