"""Tile codes: one code for each cell of an image, from a codebook of images of cells.

The tiles are learned by k-means, with as many codes as the art needs.
"""

import contextlib
import copy
import enum
import math
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import einops
import numpy as np
from jaxtyping import Float, Int, UInt8

from mvot_jax.episode import Frame, Size, sides, size_name
from mvot_jax.errors import UnfamiliarPictureError
from mvot_jax.tokenizers import image_ops, screenshots
from mvot_jax.tokenizers.codec import (
  BLANK,
  Codes,
  FoundGrid,
  FrameCodec,
  Padding,
  Quantizer,
)

GRID_SIZES = range(2, 65)
TINT = 0.08  # The most that `TintedTiles` adds to a colour channel, of a range of 2.
_EXACT_ERROR = 0.01  # Below it, an image is made of the very tiles.
_MAX_CACHED_CELLS = 4096
_LARGEST_SCREENSHOT = 16  # In cells. Searching for a grid takes time by the square of its size.
# A larger grid takes long to try, so it is tried only if each of its cells has enough pixels.
_ALWAYS_TRIED, _LEAST_CELL_PIXELS = 32, 12
_CROP_ADVICE = "crop it to the whole grid and nothing else"

_MAX_TILE_PIXELS = 64
_MAX_DISTINCT_CELLS = 12_000  # Bounds time and memory on noisy images, where no cell repeats.
_SAME_CELL_ERROR = 0.04  # This lies between a good JPEG's noise and our art's smallest mark.
_SAME_CLEAN_CELL_ERROR = 0.004  # Half a grey level, which float32 can still tell apart.
_LLOYD_ROUNDS = 4
_MIN_ERROR_LIMIT = 0.17  # Clean art has no error at all, yet rescaled JPEGs of it must pass.
_BLANK_GREY = 128
_TINTED_CELLS_PER_CODE = 16


class MissingCodeError(ValueError):
  """An error for a training frame with a cell that tile codes should show exactly, but cannot."""


def nearest_code(
  latents: Float[np.ndarray, "N D"], codebook: Float[np.ndarray, "K D"]
) -> tuple[Int[np.ndarray, " N"], Float[np.ndarray, " N"]]:
  """Returns the closest row of `codebook` for each latent, and the RMS difference from it."""
  codes = np.argmax(2 * latents @ codebook.T - np.sum(codebook**2, axis=1), axis=1)
  return codes, np.sqrt(np.mean((latents - codebook[codes]) ** 2, axis=1))


class Tiles(Quantizer):
  """A quantizer for images of grids. It finds a grid's size from the pixels.

  Attributes:
    tiles: The image of each code. The first is the blank.
    error_limit: The largest RMS error that a cell of a familiar image may have.
    is_square: Whether its grids are square, and may be found within a margin or a screenshot.
      Otherwise the cells tile the whole image, and may be oblong.
    tolerance: The largest RMS error that a cell may have in training, if every kind of cell was
      given a code. None if not, or if its files do not say.
    takes_any_size: Whether it takes grids of other sizes than those it was trained on.
  """

  kind = "tiles"
  has_blank = True

  def __init__(
    self,
    tiles: UInt8[np.ndarray, "K P P 3"],
    sizes: Sequence[Any],
    error_limit: float,
    is_square: bool = True,
    tolerance: float | None = None,
  ):
    self.tiles, self.codebook = tiles, image_ops.tile_features(tiles)
    self.sizes = tuple(sizes)
    self.error_limit, self.tolerance = error_limit, tolerance
    self.is_square, self.keeps_shape = is_square, not is_square
    self.takes_any_size = False
    self._cached_codes: dict[bytes, int] = {}

  @staticmethod
  def from_json(tiles: UInt8[np.ndarray, "K P P 3"], record: Mapping[str, Any]) -> "Tiles":
    """Returns the quantizer with these tiles, and the settings that `to_json` stored."""
    sizes: list[Any] = [tuple(size) if isinstance(size, list) else size for size in record["sizes"]]
    limit = math.inf if record["error_limit"] is None else record["error_limit"]
    if "tint" in record:
      return TintedTiles(tiles, sizes, limit, record["tint"])
    tolerance = None if record["tolerance"] is None else float(record["tolerance"])
    return Tiles(tiles, sizes, limit, record["is_square"], tolerance)

  @property
  def largest(self) -> tuple[int, int]:
    """The most rows, and the most columns, of any of its `sizes`."""
    rows, columns = map(max, zip(*map(sides, self.sizes), strict=True))
    return rows, columns

  def to_json(self) -> dict[str, Any]:
    return {
      "sizes": self.sizes,
      "error_limit": None if self.error_limit == math.inf else self.error_limit,
      "is_square": self.is_square,
      "tolerance": self.tolerance,
    }

  def codec(self, end_rows: bool = True) -> FrameCodec:
    """Returns the codec that pads every frame to the largest grid."""
    return FrameCodec(self, self.largest, padding=Padding(to_largest=True, end_rows=end_rows))

  def with_blank(self) -> Self:
    """Returns a copy that takes square grids of any size. Tiles have a blank code already."""
    other = copy.copy(self)
    other.takes_any_size = self.is_square
    return other

  def for_noisy_files(self, checks_cells: bool) -> Self:
    other = copy.copy(self)
    other.tolerance = self.error_limit if checks_cells and self.tolerance is not None else None
    return other

  def decode_frame(self, codes: Codes) -> Frame:
    return einops.rearrange(self.tiles[codes], "h w y x c -> (h y) (w x) c")

  def encode_frame(self, image: Frame) -> Codes:
    if found := self.find_grid(image):
      return found.codes
    size, codes, error = self._best_grid(image, self.sizes)
    if error > self.error_limit:
      raise UnfamiliarPictureError(
        f"{self._describe_error(error)}; it must show the whole grid and nothing else"
      )
    return codes.reshape(sides(size))

  def find_grid(self, image: Frame) -> FoundGrid | None:
    """Finds the square grid in an image, or raises `UnfamiliarPictureError` if it has none.

    The result is None only if this quantizer is not for square grids.
    """
    if not self.is_square:
      return None
    errors: list[float] = []
    for crop, sizes in self._candidate_crops(image):
      size, codes, error = self._best_grid(crop, sizes)
      if not errors and error > _EXACT_ERROR:
        self._check_not_too_large(image)
      errors.append(error)
      if error > self.error_limit:
        continue
      if len(set(codes)) == 1:
        raise self._unfamiliar_error("the picture is blank: all of its cells look the same")
      # Cells that are exactly their tiles are no plainer than those.
      if not error or not screenshots.has_margin(crop, size, self.codebook[codes]):
        return FoundGrid(codes.reshape(size, size), crop, size)
    raise self._unfamiliar_error(self._diagnose(image_ops.trim_margin(image), min(errors)))

  def encode_grid(self, image: Frame, size: Size, exactly: bool = False) -> Codes:
    self.check_size(size)
    image = image_ops.trim_margin(image) if self.is_square else image
    return self._cell_codes(image, size, exactly).reshape(sides(size))

  def encode_nearest(self, image: Frame) -> Codes:
    size, codes, _ = self._best_grid(image, self.sizes)
    return codes.reshape(sides(size))

  def round_trip(self, codes: Codes) -> Codes:
    """Returns the codes unchanged, since each tile is its own nearest code."""
    return codes

  def check_size(self, size: Size) -> None:
    if size not in (GRID_SIZES if self.takes_any_size else self.sizes):
      raise ValueError(self._describe_unsupported(size))

  def _candidate_crops(self, image: Frame) -> Iterator[tuple[Frame, Sequence[Any]]]:
    """Yields where the grid may be, with the sizes that it may have there. The search is last."""
    sizes: Sequence[Any] = GRID_SIZES if self.takes_any_size else self.sizes
    yield image_ops.trim_margin(image), sizes
    yield image_ops.without_margin(image), sizes
    if self.takes_any_size:
      sizes = [size for size in sizes if size <= _LARGEST_SCREENSHOT]
    for crop, size in screenshots.find_grids(image, sizes, self.codebook[BLANK + 1 :]):
      yield crop, [size]

  def _check_not_too_large(self, image: Frame) -> None:
    """Refuses a grid beyond `GRID_SIZES`, whose cells could blur into fewer ones."""
    inner = image_ops.without_margin(image)
    for crop in [image] if inner is image else [image, inner]:
      size = screenshots.likely_size_above(crop, GRID_SIZES[-1], self.codebook[BLANK + 1 :])
      if size is None:
        continue
      codes, errors = self._quantize(crop, size)
      if errors.max() <= self.error_limit and len(set(codes)) > 1:
        raise self._unfamiliar_error(self._describe_unsupported(size))

  def _cell_codes(self, image: Frame, size: Any, exactly: bool) -> np.ndarray:
    """Returns each cell's code. Codes are cached by pixels, which is ten times faster in training.

    With `exactly`, a cell that no code shows raises `MissingCodeError`.
    """
    (height, width), extra = np.divmod(image.shape[:2], sides(size))
    keys = []
    if not extra.any():
      keys = [cell.tobytes() for cell in image_ops.cut_cells(image, size, (height, width))]
      with contextlib.suppress(KeyError):
        return np.array([self._cached_codes[key] for key in keys])
    codes, _ = self._quantize(image, size)
    missing = self._cell_without_code(image, size)
    if missing and exactly:
      raise MissingCodeError(
        f"no image code shows the cell {missing} of a frame, so the model would learn wrong "
        "pictures; train a new model on a dataset that has such frames, as from mvot generate, "
        "list the cell in your simulator's `rare_cells`, or give a --tokenizer"
      )
    if keys and not missing and len(self._cached_codes) < _MAX_CACHED_CELLS:
      self._cached_codes.update(zip(keys, codes.tolist(), strict=True))
    return codes

  def _cell_without_code(self, image: Frame, size: Any) -> list[int] | None:
    """Returns the row and column of the worst cell beyond `tolerance`, or None if there is none."""
    if self.tolerance is None:
      return None
    tiles = image_ops.cut_cells(
      image, size, self.tiles.shape[1:3]
    )  # As they were scaled for learning.
    _, errors = nearest_code(image_ops.tile_features(tiles), self.codebook[BLANK + 1 :])
    if errors.max() <= self.tolerance:
      return None
    return list(divmod(int(errors.argmax()), sides(size)[1]))

  def _quantize(self, image: Frame, size: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns the nearest code of each cell, and its error."""
    codes, errors = nearest_code(image_ops.cell_features(image, size), self.codebook[BLANK + 1 :])
    return codes + BLANK + 1, errors

  def _best_grid(self, image: Frame, sizes: Sequence[Any]) -> tuple[Any, np.ndarray, float]:
    """Returns the size whose worst cell is reconstructed best, its codes, and that cell's error."""
    fits = {}
    most = max(_ALWAYS_TRIED, len(image) // _LEAST_CELL_PIXELS)
    sizes = [size for size in sizes if size in self.sizes or size <= most]
    # Most images are at the scale of the tiles, so that size is tried first.
    for size in sorted(sizes, key=lambda size: sides(size)[0] * self.tiles.shape[1] != len(image)):
      fits[size] = self._quantize(image, size)
      error = fits[size][1].max()
      is_to_scale = len(image) // self.tiles.shape[1] == size
      if not error or (self.takes_any_size and is_to_scale and error < _EXACT_ERROR):
        break
    size = min(fits, key=lambda size: fits[size][1].max())
    return size, fits[size][0], float(fits[size][1].max())

  def _diagnose(self, image: Frame, error: float) -> str:
    """Says why no grid was found in an image."""
    if error <= self.error_limit:
      return f"the picture has a margin that could be taken for cells; {_CROP_ADVICE}"
    size, codes, best_error = self._best_grid(image, GRID_SIZES)
    has_margin = screenshots.has_margin(image, size, self.codebook[codes])
    if best_error <= self.error_limit and not has_margin:
      return self._describe_unsupported(size)
    return (
      f"{self._describe_error(error)}; if it is a screenshot, {_CROP_ADVICE}; "
      "or else use a model trained on this task and art"
    )

  def _describe_error(self, error: float) -> str:
    return (
      f"the picture is unlike this model's training pictures (reconstruction error {error:.2f}, "
      f"limit {self.error_limit:.2f})"
    )

  def _describe_unsupported(self, size: Size) -> str:
    if self.takes_any_size:
      return f"the grid is {size_name(size)}, which this model does not support"
    known = ", ".join(size_name(x) if isinstance(x, tuple) else str(x) for x in self.sizes)
    return f"the grid is {size_name(size)}; this model supports sizes {known}"

  def _unfamiliar_error(self, cause: str) -> UnfamiliarPictureError:
    """Returns the error that refuses an image, with advice on the grids that the model takes."""
    if self.takes_any_size:
      cause += (
        f". This model takes square grids of up to {GRID_SIZES[-1]} cells a side, with about 32 "
        "pixels or more to a cell"
      )
    return UnfamiliarPictureError(cause)


class TintedTiles(Tiles):
  """Tiles with a VQGAN's habits: many near-duplicate codes, and round trips that drift.

  The encoder adds a tint to each cell, which the cells around it decide in no orderly way. So one
  kind of cell takes many codes, a change disturbs its neighbours' codes, and a decoded image, being
  tinted, encodes to other codes again. Rare cells that look alike may be mistaken for each other.
  """

  def __init__(
    self, tiles: UInt8[np.ndarray, "K P P 3"], sizes: Sequence[int], error_limit: float, tint: float
  ):
    super().__init__(tiles, sizes, error_limit)
    self.tint = tint

  def to_json(self) -> dict[str, Any]:
    return super().to_json() | {"tint": self.tint}

  def round_trip(self, codes: Codes) -> Codes:
    """Tints the decoded tiles and encodes them again, which may give other codes."""
    return self._nearest_tinted(self.codebook[codes.ravel()], len(codes))[0].reshape(codes.shape)

  def _cell_codes(self, image: Frame, size: int, exactly: bool) -> np.ndarray:
    """Returns each cell's code, uncached since it depends on its neighbours. Ignores `exactly`."""
    return self._quantize(image, size)[0]

  def _quantize(self, image: Frame, size: int) -> tuple[np.ndarray, np.ndarray]:
    return self._nearest_tinted(image_ops.cell_features(image, size), size)

  def _nearest_tinted(
    self, latents: Float[np.ndarray, "N D"], size: int
  ) -> tuple[np.ndarray, np.ndarray]:
    """Tints each cell by its neighbourhood, and returns its nearest code and its error."""
    shifts = np.tile(self.tint * _hash_neighbourhoods(latents, size), latents.shape[1] // 3)
    codes, errors = nearest_code(latents + shifts, self.codebook[BLANK + 1 :])
    return codes + BLANK + 1, errors


def _hash_neighbourhoods(latents: Float[np.ndarray, "N D"], size: int) -> Float[np.ndarray, "N 3"]:
  """Returns three numbers in [-1, 1] for each cell, from a hash of the 3 x 3 cells around it."""
  hashes = np.array([zlib.crc32(latent.tobytes()) for latent in latents], "<u4")
  around = np.lib.stride_tricks.sliding_window_view(np.pad(hashes.reshape(size, size), 1), (3, 3))
  mixed = np.array([zlib.crc32(window.tobytes()) for window in around.reshape(-1, 9)], "<u4")
  return image_ops.to_float(mixed.view(np.uint8).reshape(-1, 4)[:, :3])


class Art(enum.Enum):
  """What kind of images the codes are for, which decides how faithful they must be."""

  GRIDLESS = enum.auto()  # Their cells need not repeat, so the codes only come near them.
  GIVEN = enum.auto()  # Files of a grid. Each kind of cell gets a code, while there are any left.
  DRAWN = enum.auto()  # A simulator's grid. Each kind of cell must get a code.


def learn_tiles(
  images: Iterable[tuple[Frame, Size]],
  sizes: Sequence[Size],
  max_codes: int = 1024,
  is_square: bool = True,
  art: Art = Art.GRIDLESS,
) -> Tiles:
  """Learns tile codes from images, each given with the size of its grid."""
  # This is an iterator, so that `_add_missing_cells` gets the images that clustering did not use.
  images = _trim_margins(images) if is_square else iter(images)
  tiles, counts, are_aligned = _distinct_cells(images, not is_square)
  latents = image_ops.tile_features(tiles)
  is_clean = art is Art.DRAWN and are_aligned and len(tiles) < max_codes
  same_error = _SAME_CLEAN_CELL_ERROR if is_clean else _SAME_CELL_ERROR
  centres = _farthest_points(latents, int(counts.argmax()), max_codes - 1, same_error)
  learned, error = _cluster_tiles(tiles, counts, latents, centres)
  tolerance = 2 * max(same_error, error)
  is_complete = False
  if art is not Art.GRIDLESS and error <= 2 * _SAME_CELL_ERROR:
    learned, is_complete = _add_missing_cells(learned, images, tolerance, max_codes)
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
  images: Iterable[tuple[Frame, Size]], sizes: Sequence[Any], codes: int
) -> TintedTiles:
  """Learns `codes` tiles: up to half are different cells, and the rest are tints of them."""
  rng = np.random.default_rng(0)
  tiles, counts, _ = _distinct_cells(_trim_margins(images))
  distinct = _farthest_points(
    image_ops.tile_features(tiles), int(counts.argmax()), (codes - 1) // 2
  )
  probabilities = np.sqrt(counts) / np.sqrt(counts).sum()
  copies = tiles[rng.choice(len(tiles), _TINTED_CELLS_PER_CODE * codes, p=probabilities)]
  tints = rng.uniform(-TINT, TINT, (len(copies), 1, 1, 3)).astype(np.float32)
  tiles = np.concatenate([image_ops.to_uint8(image_ops.to_float(copies) + tints), tiles])
  latents = image_ops.tile_features(tiles)
  centres = np.concatenate([distinct, latents[: codes - 1 - len(distinct)]])
  learned, error = _cluster_tiles(tiles, np.ones(len(tiles)), latents, centres)
  return TintedTiles(learned, sorted(set(sizes)), _error_limit(error) + TINT, TINT)


def _error_limit(error: float) -> float:
  """Returns the error that a familiar cell may have, given the worst in learning."""
  return max(_MIN_ERROR_LIMIT, 2 * error)


def _trim_margins(images: Iterable[tuple[Frame, Size]]) -> Iterator[tuple[Frame, Size]]:
  return ((image_ops.trim_margin(frame), size) for frame, size in images)


def _add_missing_cells(
  tiles: UInt8[np.ndarray, "K P P 3"],
  images: Iterable[tuple[Frame, Size]],
  tolerance: float,
  max_codes: int,
) -> tuple[UInt8[np.ndarray, "L P P 3"], bool]:
  """Returns the tiles with each uncovered cell added, and whether all fitted in `max_codes`."""
  codebook = image_ops.tile_features(tiles[BLANK + 1 :])
  for frame, size in images:
    found = image_ops.cut_cells(frame, size, tiles.shape[1:3])
    latents = image_ops.tile_features(found)
    while (errors := nearest_code(latents, codebook)[1]).max() > tolerance:
      if len(tiles) >= max_codes:
        return tiles, False
      worst = [errors.argmax()]
      tiles = np.concatenate([tiles, found[worst]])
      codebook = np.concatenate([codebook, latents[worst]])
  return tiles, True


def _cluster_tiles(
  tiles: UInt8[np.ndarray, "N P P 3"], counts: np.ndarray, latents: np.ndarray, centres: np.ndarray
) -> tuple[UInt8[np.ndarray, "K P P 3"], float]:
  """Returns the tile of each code, the blank first, and the error of the worst-served cell."""
  for _ in range(_LLOYD_ROUNDS):
    codes, _ = nearest_code(latents, centres)
    centres = _cluster_means(latents, counts, codes)
  codes, errors = nearest_code(latents, centres)
  learned = np.rint(_cluster_means(tiles, counts, codes)).astype(np.uint8)
  blank = np.full_like(learned[:1], _BLANK_GREY)
  return np.concatenate([blank, learned]), float(errors.max())


def _distinct_cells(
  images: Iterable[tuple[Frame, Size]], keeps_shape: bool = False
) -> tuple[UInt8[np.ndarray, "N P P 3"], np.ndarray, bool]:
  """Returns the distinct cells, their counts, and whether every cell spans whole pixels.

  It stops reading images once it has `_MAX_DISTINCT_CELLS` cells.
  """
  counts: dict[bytes, int] = {}
  pixels: Size = 0
  are_aligned = True
  for frame, size in images:
    (height, width), (rows, columns) = frame.shape[:2], sides(size)
    are_aligned &= height % rows == 0 and width % columns == 0
    pixels = pixels or _tile_shape(frame, size, keeps_shape)
    for cell in image_ops.cut_cells(frame, size, pixels):
      key = cell.tobytes()
      counts[key] = counts.get(key, 0) + 1
    if len(counts) >= _MAX_DISTINCT_CELLS:
      break
  tiles = np.frombuffer(b"".join(counts), np.uint8).reshape(-1, *sides(pixels), 3)
  return tiles, np.array(list(counts.values())), are_aligned


def _tile_shape(frame: Frame, size: Size, keeps_shape: bool) -> Size:
  """Returns the size in pixels at which tiles are kept: that of a frame's cells, within limits."""
  cell = np.divide(frame.shape[:2], sides(size))
  if not keeps_shape:
    return int(np.clip(cell[0], image_ops.FEATURE_PIXELS, _MAX_TILE_PIXELS))
  scale = np.clip(cell.max(), image_ops.FEATURE_PIXELS, _MAX_TILE_PIXELS) / cell.max()
  height, width = (max(1, round(length * scale)) for length in cell)
  return height, width


def _farthest_points(
  latents: Float[np.ndarray, "N D"], first: int, limit: int, same_error: float = _SAME_CELL_ERROR
) -> Float[np.ndarray, "K D"]:
  """Picks centres by adding the farthest cell until all are near one, so rare cells get a code."""
  norms = np.sum(latents**2, axis=1)
  chosen = [first]
  distances = np.full(len(latents), np.inf)
  while len(chosen) < limit:
    last = chosen[-1]
    distances = np.minimum(distances, norms - 2 * (latents @ latents[last]) + norms[last])
    if distances.max() <= same_error**2 * latents.shape[1]:
      break
    chosen.append(int(distances.argmax()))
  return latents[chosen]


def _cluster_means(values: np.ndarray, counts: np.ndarray, codes: np.ndarray) -> np.ndarray:
  """Returns the mean of the values that have each code, weighted by `counts`."""
  groups = (codes == code for code in np.unique(codes))
  means = [np.average(values[group], axis=0, weights=counts[group]) for group in groups]
  return np.array(means, np.float32)
