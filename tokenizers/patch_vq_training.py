"""Learning a patch VQ's codebook from pictures, by k-means with as many codes as the art needs."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from mvot_jax.episode import Frame, Size, sides
from mvot_jax.tokenizers import cells
from mvot_jax.tokenizers.lossy_vq import TINT, LossyVQ
from mvot_jax.tokenizers.patch_vq import PatchVQ, nearest_code

_MAX_TILE_PIXELS = 64
_MAX_DISTINCT_CELLS = 12_000  # Bounds time and memory on noisy pictures, where no cell repeats.
_SAME_CELL_ERROR = 0.04  # Above the noise of a good JPEG, below the smallest mark of our art.
_LLOYD_ROUNDS = 4
_MIN_ERROR_LIMIT = 0.17  # Clean art has no error at all, yet rescaled JPEGs of it must pass.
_BLANK_GREY = 128
_TINTED_CELLS_A_CODE = 16


def train_patch_vq(
  pictures: Iterable[tuple[Frame, Size]],
  sizes: Sequence[Size],
  max_codes: int = 1024,
  end_rows: bool = True,
  kind: type[PatchVQ] = PatchVQ,
) -> PatchVQ:
  """Learns from pictures, each with the size of its grid."""
  tiles, counts = _distinct_cells(pictures, kind.keeps_shape)
  latents = _latents(tiles)
  centres = _farthest_points(latents, int(counts.argmax()), max_codes - 1)
  learned, error_limit = _clustered(tiles, counts, latents, centres)
  return kind(learned, sorted(set(sizes), key=sides), error_limit, end_rows)


def train_lossy_vq(
  pictures: Iterable[tuple[Frame, Size]], sizes: Sequence[Any], codes: int, end_rows: bool = True
) -> LossyVQ:
  """Up to half of the `codes` go to different cells. The rest are tints, most of common cells."""
  rng = np.random.default_rng(0)
  tiles, counts = _distinct_cells(pictures)
  distinct = _farthest_points(_latents(tiles), int(counts.argmax()), (codes - 1) // 2)
  chances = np.sqrt(counts) / np.sqrt(counts).sum()
  copies = tiles[rng.choice(len(tiles), _TINTED_CELLS_A_CODE * codes, p=chances)]
  tints = rng.uniform(-TINT, TINT, (len(copies), 1, 1, 3)).astype(np.float32)
  tiles = np.concatenate([cells.to_uint8(cells.to_float(copies) + tints), tiles])
  latents = _latents(tiles)
  centres = np.concatenate([distinct, latents[: codes - 1 - len(distinct)]])
  learned, error_limit = _clustered(tiles, np.ones(len(tiles)), latents, centres)
  return LossyVQ(learned, sorted(set(sizes)), error_limit + TINT, end_rows, TINT)


def _latents(tiles: UInt8[np.ndarray, "N P P 3"]) -> Float[np.ndarray, "N D"]:
  return np.concatenate([cells.features(tile, 1) for tile in tiles])


def _clustered(
  tiles: UInt8[np.ndarray, "N P P 3"], counts: np.ndarray, latents: np.ndarray, centres: np.ndarray
) -> tuple[UInt8[np.ndarray, "K P P 3"], float]:
  """Returns the tile of each code, the blank first, and the error that a familiar cell may have."""
  for _ in range(_LLOYD_ROUNDS):
    codes, _ = nearest_code(latents, centres)
    centres = _means(latents, counts, codes)
  codes, errors = nearest_code(latents, centres)
  learned = np.rint(_means(tiles, counts, codes)).astype(np.uint8)
  blank = np.full_like(learned[:1], _BLANK_GREY)
  return np.concatenate([blank, learned]), max(_MIN_ERROR_LIMIT, 2 * float(errors.max()))


def _distinct_cells(
  pictures: Iterable[tuple[Frame, Size]], keeps_shape: bool = False
) -> tuple[UInt8[np.ndarray, "N P P 3"], np.ndarray]:
  counts: dict[bytes, int] = {}
  pixels: Size = 0
  for frame, size in pictures:
    frame = frame if keeps_shape else cells.trim_margin(frame)
    pixels = pixels or _tile_shape(frame, size, keeps_shape)
    for cell in cells.cut(frame, size, pixels):
      key = cell.tobytes()
      counts[key] = counts.get(key, 0) + 1
    if len(counts) >= _MAX_DISTINCT_CELLS:
      break
  tiles = np.frombuffer(b"".join(counts), np.uint8).reshape(-1, *sides(pixels), 3)
  return tiles, np.array(list(counts.values()))


def _tile_shape(frame: Frame, size: Size, keeps_shape: bool) -> Size:
  cell = np.divide(frame.shape[:2], sides(size))
  if not keeps_shape:
    return int(np.clip(cell[0], cells.FEATURE_PIXELS, _MAX_TILE_PIXELS))
  scale = np.clip(cell.max(), cells.FEATURE_PIXELS, _MAX_TILE_PIXELS) / cell.max()
  height, width = (max(1, round(length * scale)) for length in cell)
  return height, width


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
