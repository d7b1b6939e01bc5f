"""Patch VQ: one code for each cell of a picture, from a codebook of cell pictures.

Every frame has the same shape of codes, that of the largest grid, so that a cell and its neighbours
always lie the same number of tokens apart. Smaller grids sit at the top left, padded with `BLANK`.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import einops
import numpy as np
from jaxtyping import Float, Int, UInt8

from mvot_jax.episode import Size, sides, size_name
from mvot_jax.tokenizers import cells, screenshots
from mvot_jax.tokenizers.interface import (
  Frame,
  UnfamiliarPictureError,
  checked_codes,
  checked_pixels,
)

BLANK = 0
GRID_SIZES = range(2, 33)
EXACT_ERROR = 0.01  # Below it, a picture is made of the very tiles.
_MAX_REMEMBERED_CELLS = 4096
_CROP = "crop it to the whole grid and nothing else"


class MissingCodeError(ValueError):
  """A frame to train on has a cell that tile codes were meant to show exactly, and cannot."""


def nearest_code(
  latents: Float[np.ndarray, "N D"], codebook: Float[np.ndarray, "K D"]
) -> tuple[Int[np.ndarray, " N"], Float[np.ndarray, " N"]]:
  """Returns the closest row of `codebook` for each latent, and the RMS difference from it."""
  codes = np.argmax(2 * latents @ codebook.T - np.sum(codebook**2, axis=1), axis=1)
  return codes, np.sqrt(np.mean((latents - codebook[codes]) ** 2, axis=1))


class PatchVQ:
  """An `ImageTokenizer` for pictures of square grids. It finds a grid's size from the pixels.

  Attributes:
    tiles: The picture of each code.
    sizes: The grid sizes that it was trained on.
    error_limit: The largest RMS error that a cell of a familiar picture may have.
    end_rows: Whether a blank closes every row of codes. Without it, the ends of neighbouring rows
      of the largest grid are neighbouring tokens, and a model lets the agent walk off the edge.
    tolerance: The largest RMS error that a cell may have in training, if every kind of cell was
      given a code. None if not, or if its files do not say.
  """

  blank, keeps_shape = BLANK, False
  tolerance: float | None = None

  def __init__(
    self,
    tiles: UInt8[np.ndarray, "K P P 3"],
    sizes: Sequence[Any],
    error_limit: float,
    end_rows: bool,
  ):
    self.tiles, self.sizes = tiles, tuple(sizes)
    self.error_limit, self.end_rows = error_limit, end_rows
    self.codebook = cells.tile_features(tiles)
    rows, columns = map(max, zip(*map(sides, sizes), strict=True))
    self.shape = (rows, columns + end_rows)
    self._remembered: dict[bytes, int] = {}

  def settings(self) -> dict[str, Any]:
    """Its arguments other than `tiles`, to store as JSON."""
    return {"sizes": self.sizes, "error_limit": self.error_limit, "end_rows": self.end_rows}

  def shape_for(self, size: Size | None) -> tuple[int, int]:
    return self.shape

  @property
  def supported_sizes(self) -> Sequence[int]:
    return self.sizes

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    return np.stack([self.encode_frame(frame) for frame in cells.to_uint8(checked_pixels(pixels))])

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    return cells.to_float(self._draw(checked_codes(codes, len(self.codebook))))

  def decode_frame(self, codes: Int[np.ndarray, "h w"]) -> Frame:
    return self._draw(codes[None])[0]

  def encode_frame(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    return self.find_grid(frame)[0]

  def find_grid(self, frame: Frame) -> tuple[Int[np.ndarray, "h w"], Frame, int]:
    """Returns the codes of a square grid, the part of the picture that it fills, and its size."""
    errors: list[float] = []
    for crop, sizes in self._crops(frame):
      size, codes, error = self._best_grid(crop, sizes)
      if not errors and error > EXACT_ERROR:
        self._check_not_too_large(frame)
      errors.append(error)
      if error > self.error_limit:
        continue
      if len(set(codes)) == 1:
        raise UnfamiliarPictureError("the picture is blank: all of its cells look the same")
      if not screenshots.has_margin(crop, size, self.codebook[codes]):
        return self._padded(codes, size), crop, size
    raise UnfamiliarPictureError(self._diagnose(cells.trim_margin(frame), min(errors)))

  def encode_known_frame(
    self, frame: Frame, size: Size | None, exactly: bool = False
  ) -> Int[np.ndarray, "h w"]:
    """With `exactly`, a cell that is further than `tolerance` from every code is refused."""
    if size is None:
      return self.encode_frame(frame)
    self.check_size(size)
    frame = frame if self.keeps_shape else cells.trim_margin(frame)
    return self._padded(self._known_codes(frame, size, exactly), size)

  def encode_unfamiliar(self, frame: Frame) -> Int[np.ndarray, "h w"]:
    """The nearest codes for a picture that `encode_frame` refuses."""
    size, codes, _ = self._best_grid(frame, self.sizes)
    return self._padded(codes, size)

  def round_trip(self, codes: Int[np.ndarray, "h w"]) -> Int[np.ndarray, "h w"]:
    return codes  # Each tile is its own nearest code.

  def check_size(self, size: Size | None) -> None:
    if size is not None and size not in self.supported_sizes:
      raise ValueError(self._unsupported(size))

  def _crops(self, frame: Frame) -> Iterator[tuple[Frame, Sequence[int]]]:
    """Where the grid may be, with the sizes that it may have there. The search comes last."""
    yield cells.trim_margin(frame), self.sizes
    yield cells.without_margin(frame), self.sizes
    for crop, size in screenshots.grids(frame, self.sizes, self.codebook[BLANK + 1 :]):
      yield crop, [size]

  def _check_not_too_large(self, frame: Frame) -> None:
    """Names the size of a grid beyond `GRID_SIZES`, whose cells could blur into fewer ones."""
    inner = cells.without_margin(frame)
    for crop in [frame] if inner is frame else [frame, inner]:
      size = screenshots.likely_size_above(crop, GRID_SIZES[-1], self.codebook[BLANK + 1 :])
      if size is None:
        continue
      codes, errors = self._quantize(crop, size)
      if errors.max() <= self.error_limit and len(set(codes)) > 1:
        raise UnfamiliarPictureError(self._unsupported(size))

  def _unsupported(self, size: Size) -> str:
    known = ", ".join(size_name(x) if isinstance(x, tuple) else str(x) for x in self.sizes)
    return f"the grid is {size_name(size)}; this model supports sizes {known}"

  def _known_codes(self, frame: Frame, size: Any, exactly: bool) -> np.ndarray:
    """Training meets the same few cells again and again; looking them up is ten times faster."""
    (height, width), extra = np.divmod(frame.shape[:2], sides(size))
    keys = [] if extra.any() else [x.tobytes() for x in cells.cut(frame, size, (height, width))]
    if keys:
      with contextlib.suppress(KeyError):
        return np.array([self._remembered[key] for key in keys])
    codes, missing = self._quantize(frame, size)[0], self._cell_without_code(frame, size)
    if missing and exactly:
      raise MissingCodeError(
        f"no image code shows the cell {missing} of a frame, so the model would learn wrong "
        "pictures; train a new model on a dataset that has such frames, as from mvot generate, "
        "list the cell in your simulator's `rare_cells`, or give a --tokenizer"
      )
    if keys and not missing and len(self._remembered) < _MAX_REMEMBERED_CELLS:
      self._remembered.update(zip(keys, codes.tolist(), strict=True))
    return codes

  def _cell_without_code(self, frame: Frame, size: Any) -> list[int] | None:
    """Returns the row and column of a cell that the codes were meant to show, and do not."""
    if self.tolerance is None:
      return None
    tiles = cells.cut(frame, size, self.tiles.shape[1:3])  # As they were scaled for learning.
    _, errors = nearest_code(cells.tile_features(tiles), self.codebook[BLANK + 1 :])
    if errors.max() <= self.tolerance:
      return None
    return list(divmod(int(errors.argmax()), sides(size)[1]))

  def _quantize(self, frame: Frame, size: Any) -> tuple[np.ndarray, np.ndarray]:
    codes, errors = nearest_code(cells.features(frame, size), self.codebook[BLANK + 1 :])
    return codes + BLANK + 1, errors

  def _best_grid(self, frame: Frame, sizes: Sequence[int]) -> tuple[int, np.ndarray, float]:
    """Returns the size whose worst cell is reconstructed best, its codes, and that cell's error."""
    fits = {}
    for size in sorted(sizes, key=lambda size: sides(size)[0] * self.tiles.shape[1] != len(frame)):
      fits[size] = self._quantize(frame, size)
      if not fits[size][1].any():  # None can fit better.
        break
    size = min(fits, key=lambda size: fits[size][1].max())
    return size, fits[size][0], float(fits[size][1].max())

  def _diagnose(self, frame: Frame, error: float) -> str:
    if error <= self.error_limit:
      return f"the picture has a margin that could be taken for cells; {_CROP}"
    size, codes, best_error = self._best_grid(frame, GRID_SIZES)
    has_margin = screenshots.has_margin(frame, size, self.codebook[codes])
    if best_error <= self.error_limit and not has_margin:
      return self._unsupported(size)
    return (
      f"the picture is unlike this model's training pictures (reconstruction error {error:.2f}, "
      f"limit {self.error_limit:.2f}); if it is a screenshot, {_CROP}; "
      "or else use a model trained on this task and art"
    )

  def _padded(self, codes: np.ndarray, size: Size) -> Int[np.ndarray, "h w"]:
    padded = np.full(self.shape_for(size), BLANK, np.int32)
    rows, columns = sides(size)
    padded[:rows, :columns] = codes.reshape(rows, columns)
    return padded

  def _size_of(self, codes: Int[np.ndarray, "B h w"]) -> Any:
    """The side of the smallest square that holds all but padding."""
    return min(self.shape[0], 1 + np.argwhere(codes != BLANK)[:, 1:].max(initial=0))

  def _draw(self, codes: Int[np.ndarray, "B h w"]) -> UInt8[np.ndarray, "B H W 3"]:
    rows, columns = sides(self._size_of(codes))
    tiles = self.tiles[codes[:, :rows, :columns]]
    return einops.rearrange(tiles, "b h w y x c -> b (h y) (w x) c")
