"""An image tokenizer as three choices: how an image is resized, quantized, and padded.

    image --resize--> --quantizer--> a grid of codes --padding--> a frame of codes

The quantizer is a set of tiles, a VQGAN, or a user's own tokenizer.
"""

import abc
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float, Int
from PIL import Image

from mvot_jax.episode import Frame, Size, sides
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.image_ops import Shape

Codes = Int[np.ndarray, "h w"]
BLANK = 0  # The code that pads a frame and shows nothing, if a quantizer has one.


class ImageTokenizer(Protocol):
  """Pixels to codebook indices and back. Any object with these three members will do."""

  @property
  def codebook(self) -> Float[np.ndarray, "K D"]:
    """[K, D]: a vector for each code. The discrepancy loss measures distances between them."""

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    """Turns pixels [B, H, W, 3] in [-1, 1] into codes [B, h, w], of one shape for any picture."""

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    """Turns codes back into such pixels."""


@dataclasses.dataclass(frozen=True)
class Resize:
  """A way to prepare an image for a quantizer. This base class leaves it as it is."""

  kind: ClassVar[str] = "none"

  def __call__(self, image: Frame) -> Frame:
    return self.reshape(image)

  def reshape(self, image: Frame) -> Frame:
    """Returns an image in the proportions in which a model draws it."""
    return image

  def without_bars(self, decoded: Frame, original: Frame) -> Frame:
    """Returns the part of a decoded image that stands for the original."""
    return decoded


@dataclasses.dataclass(frozen=True)
class Stretch(Resize):
  """A resize that stretches an image to a square, so that it is not cropped like a plot."""

  kind = "stretch"

  def reshape(self, image: Frame) -> Frame:
    side = max(image.shape[:2])
    if side == min(image.shape[:2]):
      return image
    return np.asarray(Image.fromarray(image).resize((side, side), Image.Resampling.NEAREST))


@dataclasses.dataclass(frozen=True)
class Letterbox(Resize):
  """A resize that scales an image into `shape`, with white bars and no stretching."""

  kind = "letterbox"
  shape: Shape

  def __call__(self, image: Frame) -> Frame:
    return image_ops.letterbox(image, self.shape)

  def without_bars(self, decoded: Frame, original: Frame) -> Frame:
    return image_ops.without_bars(decoded, original)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Padding:
  """Where a frame has blank codes.

  Attributes:
    to_largest: Whether every frame has the shape of the largest grid, with a smaller one at its top
      left. A cell and its neighbours then always lie the same number of tokens apart.
    end_rows: Whether a blank closes every row. Without it, the ends of neighbouring rows are
      neighbouring tokens, and a model lets the agent walk off the edge. A window needs it.
  """

  to_largest: bool = False
  end_rows: bool = False


class FoundGrid(NamedTuple):
  """A square grid in an image: its codes, the part of the image that it fills, and its size."""

  codes: Codes
  crop: Frame
  size: int


class Quantizer(abc.ABC):
  """A map between images and grids of codes. By default it takes any image, and knows no cells.

  Attributes:
    kind: The name under which a model stores it.
    codebook: A vector for each code.
    sizes: The grid sizes that it was trained on, if it has a code for each cell of a grid.
    has_blank: Whether its first code is `BLANK`.
    keeps_shape: Whether it takes an oblong image as it is.
    is_square: Whether each of its codes is a cell of a square grid.
    is_neural: Whether it is a network of ours, which runs on a device and can be tuned.
  """

  kind: ClassVar[str]
  codebook: Float[np.ndarray, "K D"]
  sizes: Sequence[Size] = ()
  has_blank = False
  keeps_shape = False
  is_square = False
  is_neural = False

  @abc.abstractmethod
  def encode_frame(self, image: Frame) -> Codes:
    """Encodes an image to reason from, or raises `UnfamiliarPictureError`."""

  @abc.abstractmethod
  def decode_frame(self, codes: Codes) -> Frame:
    """Decodes a grid of codes to an image."""

  @abc.abstractmethod
  def to_json(self) -> dict[str, Any]:
    """Returns the settings that a model's index stores."""

  def encode_grid(self, image: Frame, size: Size, exactly: bool = False) -> Codes:
    """Encodes a dataset's image, whose size is known. `exactly` refuses a cell that has no code."""
    return self.encode_frame(image)

  def encode_nearest(self, image: Frame) -> Codes:
    """Encodes an image even if it is unfamiliar."""
    return self.encode_frame(image)

  def round_trip(self, codes: Codes) -> Codes:
    """Decodes to pixels and encodes again."""
    return self.encode_frame(self.decode_frame(codes))

  def find_grid(self, image: Frame) -> FoundGrid | None:
    """Finds the square grid in a user's image, or returns None if codes are not a grid's cells."""
    return None

  def check_size(self, size: Size) -> None:  # noqa: B027
    """Raises ValueError if it cannot encode a grid of this size."""

  def for_noisy_files(self, checks_cells: bool) -> Self:
    """Returns a quantizer that accepts noisy training images, which by default is `self`.

    With `checks_cells`, it still refuses an image with an unfamiliar cell.
    """
    return self

  def with_blank(self) -> "Quantizer":
    """Returns a quantizer whose first code is `BLANK`, and whose frames need no common shape."""
    return _WithBlank(self)

  def as_image_tokenizer(self) -> ImageTokenizer | None:
    """Returns the public `ImageTokenizer` behind this quantizer, or None if there is none."""
    return None


class UserQuantizer(Quantizer):
  """A user's `ImageTokenizer`. Every image must give codes of one `shape`."""

  kind = "user"

  def __init__(self, own: ImageTokenizer, shape: Shape):
    self.own, self.shape, self.codebook = own, shape, _read_codebook(own)

  @classmethod
  def measure(cls, own: ImageTokenizer, image: Frame) -> "UserQuantizer":
    """Returns the quantizer with the shape of one image's codes."""
    count = len(_read_codebook(own))
    _, rows, columns = check_codes(own.encode(image_ops.to_float(image)[None]), count).shape
    return cls(own, (rows, columns))

  def encode_frame(self, image: Frame) -> Codes:
    codes = check_codes(self.own.encode(image_ops.to_float(image)[None]), len(self.codebook))[0]
    if codes.shape != self.shape:
      raise ValueError(f"every picture must give codes of shape {self.shape}; got {codes.shape}")
    return codes

  def decode_frame(self, codes: Codes) -> Frame:
    return image_ops.to_uint8(np.asarray(self.own.decode(codes[None]))[0])

  def to_json(self) -> dict[str, Any]:
    """Returns the name of the user's class, and a codebook digest to check it by when loading."""
    return {"name": type(self.own).__name__, "codebook": codebook_digest(self.own)}

  def as_image_tokenizer(self) -> ImageTokenizer:
    return self.own


class _NoCodes(Quantizer):
  """The quantizer of a language model that has no image tokens yet. It refuses every image."""

  kind = "none"
  codebook = np.zeros((0, 1), np.float32)
  _ADVICE = (
    "this language model has no image tokens; tune it with mvot train --model, or give it to "
    "new_model as its backbone"
  )

  def encode_frame(self, image: Frame) -> Codes:
    raise ValueError(self._ADVICE)

  def decode_frame(self, codes: Codes) -> Frame:
    raise ValueError(self._ADVICE)

  def to_json(self) -> dict[str, Any]:
    return {}


class _WithBlank(Quantizer):
  """A quantizer with one more code before its own."""

  has_blank = True

  def __init__(self, inner: Quantizer):
    self.inner = inner
    self.codebook = np.concatenate([inner.codebook.mean(axis=0, keepdims=True), inner.codebook])

  def encode_frame(self, image: Frame) -> Codes:
    return self.inner.encode_frame(image) + 1

  def decode_frame(self, codes: Codes) -> Frame:
    return self.inner.decode_frame(np.maximum(codes - 1, 0))

  def to_json(self) -> dict[str, Any]:
    return self.inner.to_json()

  def with_blank(self) -> Quantizer:
    """Returns `self`, since it has a blank code already."""
    return self


@dataclasses.dataclass(frozen=True, eq=False)
class FrameCodec:
  """A model's image tokenizer, which is also an `ImageTokenizer`.

  Attributes:
    largest: The rows and columns of the largest grid of codes in training, without padding.
  """

  quantizer: Quantizer
  largest: Shape
  resize: Resize = dataclasses.field(default_factory=Resize)
  padding: Padding = dataclasses.field(default_factory=Padding)

  @classmethod
  def from_json(cls, quantizer: Quantizer, largest: Shape, record: Mapping[str, Any]) -> Self:
    """Puts a quantizer together with the resize and the padding that `to_json` stored."""
    kind, padding = record["resize"]["kind"], Padding(**record["padding"])
    if kind == Letterbox.kind:
      height, width = record["resize"]["shape"]
      resize: Resize = Letterbox((height, width))
    else:
      resize = {each.kind: each for each in (Resize, Stretch)}[kind]()
    if padding.end_rows and not padding.to_largest:
      quantizer = quantizer.with_blank()
    return cls(quantizer, largest, resize, padding)

  def to_json(self) -> dict[str, Any]:
    """Returns the settings that a model's index stores."""
    return {
      "kind": self.base_quantizer.kind,
      **self.quantizer.to_json(),
      "shape": self.largest,
      "resize": {"kind": self.resize.kind, **vars(self.resize)},
      "padding": vars(self.padding),
    }

  @property
  def base_quantizer(self) -> Quantizer:
    """The quantizer, without any blank code that was added for padding."""
    return self.quantizer.inner if isinstance(self.quantizer, _WithBlank) else self.quantizer

  @property
  def is_neural(self) -> bool:
    """True if its quantizer is a VQGAN, which runs on a device and can be tuned."""
    return self.base_quantizer.is_neural

  @property
  def codebook(self) -> Float[np.ndarray, "K D"]:
    """A vector for each code."""
    return self.quantizer.codebook

  @property
  def sizes(self) -> Sequence[Size]:
    """The grid sizes that it was trained on; none if it takes any image."""
    return () if isinstance(self.resize, Letterbox) else self.quantizer.sizes

  @property
  def keeps_shape(self) -> bool:
    """True if an oblong image keeps its proportions."""
    return isinstance(self.resize, Letterbox) or self.quantizer.keeps_shape

  @property
  def shape(self) -> Shape:
    """The rows and columns of the largest frame in training."""
    return self.shape_for(None)

  @property
  def is_unpadded(self) -> bool:
    """True if a frame has only as many codes as its own grid needs."""
    return bool(self.sizes) and not self.padding.to_largest

  def shape_for(self, size: Size | None) -> Shape:
    """Returns the rows and columns of the frame that shows a grid of this size."""
    rows, columns = sides(size) if size and self.is_unpadded else self.largest
    return rows, (columns + 1 if self.padding.end_rows else columns)

  def with_stretching(self, stretches: bool) -> Self:
    """Returns a codec that does or does not stretch images, unless this one keeps their shape."""
    resize = Stretch() if stretches else Resize()
    if self.keeps_shape or resize == self.resize:
      return self
    return dataclasses.replace(self, resize=resize)

  def for_window(self) -> Self:
    """Returns a codec whose rows each end in one blank, by which a window finds its cells."""
    quantizer = self.quantizer.with_blank()
    return dataclasses.replace(self, quantizer=quantizer, padding=Padding(end_rows=True))

  def as_image_tokenizer(self) -> ImageTokenizer:
    """Returns what users get as a model's `image_tokenizer`."""
    own = None if isinstance(self.resize, Letterbox) else self.quantizer.as_image_tokenizer()
    return self if own is None else own

  def encode(self, pixels: Float[np.ndarray, "B H W 3"]) -> Int[np.ndarray, "B h w"]:
    """Turns pixels in [-1, 1] into codes."""
    return np.stack(
      [self.encode_frame(image) for image in image_ops.to_uint8(check_pixels(pixels))]
    )

  def decode(self, codes: Int[np.ndarray, "B h w"]) -> Float[np.ndarray, "B H W 3"]:
    """Turns codes back into such pixels."""
    grids = self._unpad(check_codes(codes, len(self.codebook)))
    return image_ops.to_float(np.stack([self.quantizer.decode_frame(grid) for grid in grids]))

  def encode_frame(self, image: Frame) -> Codes:
    """Encodes an image to reason from, or raises `UnfamiliarPictureError`."""
    return self.pad(self.quantizer.encode_frame(self.resize(image)))

  def encode_known_frame(self, image: Frame, size: Size | None, exactly: bool = False) -> Codes:
    """Encodes a dataset's image. With `exactly`, a cell that no code shows is refused."""
    if size is None or not self.sizes:
      return self.encode_frame(image)
    return self.pad(self.quantizer.encode_grid(self.resize(image), size, exactly))

  def decode_frame(self, codes: Codes) -> Frame:
    """Decodes a frame of codes to an image, without its padding."""
    return self.quantizer.decode_frame(self._unpad(codes[None])[0])

  def round_trip(self, codes: Codes) -> Codes:
    """Decodes a frame to pixels and encodes it again."""
    return self.pad(self.quantizer.round_trip(self._unpad(codes[None])[0]))

  def check_size(self, size: Size | None) -> None:
    """Raises ValueError if it cannot encode a grid of this size."""
    if size is not None and self.sizes:
      self.quantizer.check_size(size)

  def pad(self, grid: Codes) -> Codes:
    """Returns a grid of codes as a frame."""
    shape = self.shape_for(grid.shape)
    if grid.shape == shape:
      return grid.astype(np.int32)
    padded = np.full(shape, BLANK, np.int32)
    padded[: grid.shape[0], : grid.shape[1]] = grid
    return padded

  def _unpad(self, frames: Int[np.ndarray, "B h w"]) -> Int[np.ndarray, "B r c"]:
    """Returns the smallest grids that hold all but the frames' padding."""
    _, rows, columns = frames.shape
    if self.padding.end_rows:
      columns -= 1
    if self.padding.to_largest:
      used_rows, used_columns = 1 + np.argwhere(frames != BLANK)[:, 1:].max(axis=0, initial=0)
      if self.quantizer.is_square:
        used_rows = used_columns = max(used_rows, used_columns)
      rows, columns = min(rows, used_rows), min(columns, used_columns)
    return frames[:, :rows, :columns]


NO_IMAGES = FrameCodec(_NoCodes(), (1, 1))


def codebook_digest(own: ImageTokenizer) -> str:
  """Returns a short digest of an image tokenizer's codebook."""
  return hashlib.sha256(_read_codebook(own).tobytes()).hexdigest()[:16]


def _read_codebook(own: ImageTokenizer) -> Float[np.ndarray, "K D"]:
  """Returns a user's codebook, or raises ValueError if their object is no image tokenizer."""
  if missing := [name for name in ("encode", "decode", "codebook") if not hasattr(own, name)]:
    raise ValueError(f"the image tokenizer {type(own).__name__} lacks {', '.join(missing)}")
  codebook = np.asarray(own.codebook, np.float32)
  if codebook.ndim != 2:
    raise ValueError(f"a codebook has shape [K, D]; got {codebook.shape}")
  return codebook


def check_pixels(pixels: Float[np.ndarray, "B H W 3"]) -> Float[np.ndarray, "B H W 3"]:
  """Returns a batch of images as float32, or raises ValueError if it is not one."""
  pixels = np.asarray(pixels)
  if pixels.ndim != 4 or pixels.shape[-1] != 3 or np.issubdtype(pixels.dtype, np.integer):
    raise ValueError(f"expected floats [B, H, W, 3] in [-1, 1]; got {pixels.dtype}{pixels.shape}")
  return pixels.astype(np.float32)


def check_codes(codes: Int[np.ndarray, "B h w"], count: int) -> Int[np.ndarray, "B h w"]:
  """Returns a batch of codes as an array, or raises ValueError unless all are below `count`."""
  codes = np.asarray(codes)
  if codes.ndim != 3 or not np.issubdtype(codes.dtype, np.integer):
    raise ValueError(f"expected integer codes [B, h, w]; got {codes.dtype}{codes.shape}")
  if codes.min() < 0 or codes.max() >= count:
    raise ValueError(f"codes run from 0 to {count - 1}; got {codes.min()} to {codes.max()}")
  return codes
