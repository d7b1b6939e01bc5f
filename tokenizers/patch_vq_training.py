"""Learning a patch VQ's codebook from pictures, by k-means with as many codes as the art needs."""

from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Float, UInt8

from mvot_jax.tokenizers import cells
from mvot_jax.tokenizers.interface import Frame
from mvot_jax.tokenizers.patch_vq import PatchVQ, nearest_code

_MAX_TILE_PIXELS = 64
_MAX_DISTINCT_CELLS = 12_000  # Bounds time and memory on noisy pictures, where no cell repeats.
_SAME_CELL_ERROR = 0.04  # Above the noise of a good JPEG, below the smallest mark of our art.
_LLOYD_ROUNDS = 4
_MIN_ERROR_LIMIT = 0.17  # Clean art has no error at all, yet rescaled JPEGs of it must pass.
_BLANK_GREY = 128


def train_patch_vq(
  pictures: Iterable[tuple[Frame, int]],
  sizes: Sequence[int],
  max_codes: int = 1024,
  end_rows: bool = True,
) -> PatchVQ:
  """Learns from pictures, each with the number of cells along its side."""
  tiles, counts = _distinct_cells(pictures)
  latents = np.concatenate([cells.features(tile, 1) for tile in tiles])
  centres = _farthest_points(latents, int(counts.argmax()), max_codes - 1)
  for _ in range(_LLOYD_ROUNDS):
    codes, _ = nearest_code(latents, centres)
    centres = _means(latents, counts, codes)
  codes, errors = nearest_code(latents, centres)
  learned = np.rint(_means(tiles, counts, codes)).astype(np.uint8)
  blank = np.full_like(learned[:1], _BLANK_GREY)
  error_limit = max(_MIN_ERROR_LIMIT, 2 * float(errors.max()))
  return PatchVQ(np.concatenate([blank, learned]), sorted(set(sizes)), error_limit, end_rows)


def _distinct_cells(
  pictures: Iterable[tuple[Frame, int]],
) -> tuple[UInt8[np.ndarray, "N P P 3"], np.ndarray]:
  counts: dict[bytes, int] = {}
  pixels = 0
  for frame, size in pictures:
    frame = cells.trim_margin(frame)
    pixels = pixels or int(np.clip(frame.shape[0] // size, cells.FEATURE_PIXELS, _MAX_TILE_PIXELS))
    for cell in cells.cut(frame, size, pixels):
      key = cell.tobytes()
      counts[key] = counts.get(key, 0) + 1
    if len(counts) >= _MAX_DISTINCT_CELLS:
      break
  tiles = np.frombuffer(b"".join(counts), np.uint8).reshape(-1, pixels, pixels, 3)
  return tiles, np.array(list(counts.values()))


def _farthest_points(
  latents: Float[np.ndarray, "N D"], first: int, limit: int
) -> Float[np.ndarray, "K D"]:
  """Adds the worst-served cell until all are served well. Rare cells matter most: the agent's."""
  norms, chosen = np.sum(latents**2, axis=1), [first]
  distances = np.full(len(latents), np.inf)
  while len(chosen) < limit:
    last = chosen[-1]
    distances = np.minimum(distances, norms - 2 * (latents @ latents[last]) + norms[last])
    if distances.max() <= _SAME_CELL_ERROR**2 * latents.shape[1]:
      break
    chosen.append(int(distances.argmax()))
  return latents[chosen]


def _means(values: np.ndarray, counts: np.ndarray, codes: np.ndarray) -> np.ndarray:
  groups = (codes == code for code in np.unique(codes))
  means = [np.average(values[group], axis=0, weights=counts[group]) for group in groups]
  return np.array(means, np.float32)
