"""Learning tile codes from images, by k-means with as many codes as the art needs."""

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxtyping import Float, UInt8

from mvot_jax.episode import Frame, Size, sides
from mvot_jax.tokenizers import cells
from mvot_jax.tokenizers.codec import BLANK
from mvot_jax.tokenizers.tiles import TINT, MissingCodeError, Tiles, TintedTiles, nearest_code

_MAX_TILE_PIXELS = 64
_MAX_DISTINCT_CELLS = 12_000  # Bounds time and memory on noisy pictures, where no cell repeats.
_SAME_CELL_ERROR = 0.04  # Above the noise of a good JPEG, below the smallest mark of our art.
_SAME_CLEAN_CELL_ERROR = 0.004  # Half a grey level, which float32 can still tell apart.
_LLOYD_ROUNDS = 4
_MIN_ERROR_LIMIT = 0.17  # Clean art has no error at all, yet rescaled JPEGs of it must pass.
_BLANK_GREY = 128
_TINTED_CELLS_A_CODE = 16


class Art(enum.Enum):
  """What kind of pictures the codes are for, which decides how faithful they must be."""

  GRIDLESS = enum.auto()  # Their cells need not repeat, so the codes only come near them.
  GIVEN = enum.auto()  # Files of a grid. Each kind of cell gets a code, while there are any left.
  DRAWN = enum.auto()  # A simulator's grid. Each kind of cell must get a code.


def learn_tiles(
  pictures: Iterable[tuple[Frame, Size]],
  sizes: Sequence[Size],
  max_codes: int = 1024,
  is_square: bool = True,
  art: Art = Art.GRIDLESS,
) -> Tiles:
  """Learns from pictures, each with the size of its grid."""
  pictures = _whole_grids(pictures, not is_square)
  tiles, counts, are_aligned = _distinct_cells(pictures, not is_square)
  latents = cells.tile_features(tiles)
  is_clean = art is Art.DRAWN and are_aligned and len(tiles) < max_codes
  same_error = _SAME_CLEAN_CELL_ERROR if is_clean else _SAME_CELL_ERROR
  centres = _farthest_points(latents, int(counts.argmax()), max_codes - 1, same_error)
  learned, error = _clustered(tiles, counts, latents, centres)
  tolerance, is_complete = 2 * max(same_error, error), False
  if art is not Art.GRIDLESS and error <= 2 * _SAME_CELL_ERROR:
    learned, is_complete = _with_missing_cells(learned, pictures, tolerance, max_codes)
  if art is Art.DRAWN and not is_complete:
    raise MissingCodeError(
      f"the frames have more kinds of cell than {max_codes:,} image codes can show, so the model "
      "would learn wrong pictures; raise --max_codes, draw each thing the same way in every cell, "
      "or give a --tokenizer; for rough pictures, set `shows_grid = False` in your simulator"
    )
  found = Tiles(learned, sorted(set(sizes), key=sides), _error_limit(error), is_square)
  if is_complete:  # Files may be noisy, so training takes whatever `encode` would.
    found.tolerance = tolerance if art is Art.DRAWN else found.error_limit
  return found


def learn_tinted_tiles(
  pictures: Iterable[tuple[Frame, Size]], sizes: Sequence[Any], codes: int
) -> TintedTiles:
  """Learns `codes` tiles: up to half are different cells, and the rest are tints of them."""
  rng = np.random.default_rng(0)
  tiles, counts, _ = _distinct_cells(_whole_grids(pictures))
  distinct = _farthest_points(cells.tile_features(tiles), int(counts.argmax()), (codes - 1) // 2)
  chances = np.sqrt(counts) / np.sqrt(counts).sum()
  copies = tiles[rng.choice(len(tiles), _TINTED_CELLS_A_CODE * codes, p=chances)]
  tints = rng.uniform(-TINT, TINT, (len(copies), 1, 1, 3)).astype(np.float32)
  tiles = np.concatenate([cells.to_uint8(cells.to_float(copies) + tints), tiles])
  latents = cells.tile_features(tiles)
  centres = np.concatenate([distinct, latents[: codes - 1 - len(distinct)]])
  learned, error = _clustered(tiles, np.ones(len(tiles)), latents, centres)
  return TintedTiles(learned, sorted(set(sizes)), _error_limit(error) + TINT, TINT)


def _error_limit(error: float) -> float:
  """Returns the error that a familiar cell may have, given the worst in learning."""
  return max(_MIN_ERROR_LIMIT, 2 * error)


def _whole_grids(
  pictures: Iterable[tuple[Frame, Size]], keeps_shape: bool = False
) -> Iterator[tuple[Frame, Size]]:
  return ((frame if keeps_shape else cells.trim_margin(frame), size) for frame, size in pictures)


def _with_missing_cells(
  tiles: UInt8[np.ndarray, "K P P 3"],
  pictures: Iterable[tuple[Frame, Size]],
  tolerance: float,
  max_codes: int,
) -> tuple[UInt8[np.ndarray, "L P P 3"], bool]:
  """Adds each cell of `pictures` that no tile is near. Also returns whether all had room."""
  codebook = cells.tile_features(tiles[BLANK + 1 :])
  for frame, size in pictures:
    found = cells.cut(frame, size, tiles.shape[1:3])
    latents = cells.tile_features(found)
    while (errors := nearest_code(latents, codebook)[1]).max() > tolerance:
      if len(tiles) >= max_codes:
        return tiles, False
      worst = [errors.argmax()]
      tiles = np.concatenate([tiles, found[worst]])
      codebook = np.concatenate([codebook, latents[worst]])
  return tiles, True


def _clustered(
  tiles: UInt8[np.ndarray, "N P P 3"], counts: np.ndarray, latents: np.ndarray, centres: np.ndarray
) -> tuple[UInt8[np.ndarray, "K P P 3"], float]:
  """Returns the tile of each code, the blank first, and the error of the worst-served cell."""
  for _ in range(_LLOYD_ROUNDS):
    codes, _ = nearest_code(latents, centres)
    centres = _means(latents, counts, codes)
  codes, errors = nearest_code(latents, centres)
  learned = np.rint(_means(tiles, counts, codes)).astype(np.uint8)
  blank = np.full_like(learned[:1], _BLANK_GREY)
  return np.concatenate([blank, learned]), float(errors.max())


def _distinct_cells(
  pictures: Iterable[tuple[Frame, Size]], keeps_shape: bool = False
) -> tuple[UInt8[np.ndarray, "N P P 3"], np.ndarray, bool]:
  """Returns the different cells, how often each occurs, and whether all end between pixels.

  It takes no more pictures once it has very many cells.
  """
  counts: dict[bytes, int] = {}
  pixels: Size = 0
  are_aligned = True
  for frame, size in pictures:
    (height, width), (rows, columns) = frame.shape[:2], sides(size)
    are_aligned &= height % rows == 0 and width % columns == 0
    pixels = pixels or _tile_shape(frame, size, keeps_shape)
    for cell in cells.cut(frame, size, pixels):
      key = cell.tobytes()
      counts[key] = counts.get(key, 0) + 1
    if len(counts) >= _MAX_DISTINCT_CELLS:
      break
  tiles = np.frombuffer(b"".join(counts), np.uint8).reshape(-1, *sides(pixels), 3)
  return tiles, np.array(list(counts.values())), are_aligned


def _tile_shape(frame: Frame, size: Size, keeps_shape: bool) -> Size:
  cell = np.divide(frame.shape[:2], sides(size))
  if not keeps_shape:
    return int(np.clip(cell[0], cells.FEATURE_PIXELS, _MAX_TILE_PIXELS))
  scale = np.clip(cell.max(), cells.FEATURE_PIXELS, _MAX_TILE_PIXELS) / cell.max()
  height, width = (max(1, round(length * scale)) for length in cell)
  return height, width


def _farthest_points(
  latents: Float[np.ndarray, "N D"], first: int, limit: int, same_error: float = _SAME_CELL_ERROR
) -> Float[np.ndarray, "K D"]:
  """Adds the worst-served cell until all are served well. Rare cells matter most: the agent's."""
  norms, chosen = np.sum(latents**2, axis=1), [first]
  distances = np.full(len(latents), np.inf)
  while len(chosen) < limit:
    last = chosen[-1]
    distances = np.minimum(distances, norms - 2 * (latents @ latents[last]) + norms[last])
    if distances.max() <= same_error**2 * latents.shape[1]:
      break
    chosen.append(int(distances.argmax()))
  return latents[chosen]


def _means(values: np.ndarray, counts: np.ndarray, codes: np.ndarray) -> np.ndarray:
  groups = (codes == code for code in np.unique(codes))
  means = [np.average(values[group], axis=0, weights=counts[group]) for group in groups]
  return np.array(means, np.float32)
