"""The joint vocabulary: where text, image codes and the special tokens sit."""

import dataclasses
from typing import Any

import numpy as np
from jaxtyping import Bool, Int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Vocabulary:
  """Token ids. As in Chameleon, code `c` is token `first_code + c`."""

  size: int
  first_code: int
  num_codes: int
  bos: int
  pad: int
  sep: int  # Closes a context, and closes a target.
  begin_image: int
  end_image: int

  @classmethod
  def small(cls, num_codes: int, num_pieces: int) -> "Vocabulary":
    """Special tokens, then codes, then text."""
    return cls(
      size=5 + num_codes + num_pieces,
      first_code=5,
      num_codes=num_codes,
      bos=0,
      pad=1,
      sep=2,
      begin_image=3,
      end_image=4,
    )

  @property
  def codes(self) -> slice:
    return slice(self.first_code, self.first_code + self.num_codes)

  def is_code(self, ids: Any) -> Any:
    """Takes NumPy's arrays or JAX's, as do the next two."""
    return (ids >= self.codes.start) & (ids < self.codes.stop)

  def is_marker(self, ids: Any) -> Any:
    """The tokens that open and close a frame. Sampling forces them."""
    return (ids == self.begin_image) | (ids == self.end_image)

  def is_text(self, ids: Any) -> Any:
    is_special = (ids == self.bos) | (ids == self.pad) | (ids == self.sep) | (ids >= self.size)
    return ~(is_special | self.is_code(ids) | self.is_marker(ids))

  def text_mask(self) -> Bool[np.ndarray, " V"]:
    return self.is_text(np.arange(self.size))

  def frame_tokens(self, codes: Int[np.ndarray, "h w"]) -> list[int]:
    return [self.begin_image, *(codes.ravel() + self.first_code).tolist(), self.end_image]
