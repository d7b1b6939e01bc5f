"""The few shapes that rows are padded to. Each compiles once."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from mvot_jax.sequences.batch import round_up
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import TreeShape, covering_shape

_QUANTILES = (0.7, 1.0)
_FRAME_QUANTILES = (0.3, 0.6, 1.0)  # Where frames differ in size, which is most of a row.
_ROUNDING = 8
_LEAST_TEXT = 64


class Padding(Protocol):
  usual: TreeShape  # What every batch has, in the parts that do not vary.

  def lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the length that each varying part of a row needs. Rows are grouped by these."""

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the lengths of a batch whose rows all fit `shape`."""


def padding_for(processor: Processor, surveyed: Sequence[TreeShape]) -> Padding:
  if processor.has_free_form:
    return _ByDoubling(processor, surveyed)
  if processor.images.is_unpadded:
    return _ByNestedQuantiles(processor, surveyed)
  return _ByQuantiles(processor, surveyed)


class _ByQuantiles:
  def __init__(self, processor: Processor, surveyed: Sequence[TreeShape]):
    varying = ["words", "trunk"] if processor.is_causal else ["trunk"]
    varying += ["stem", "picture"] * processor.images.is_unpadded
    quantiles = _FRAME_QUANTILES if processor.images.is_unpadded else _QUANTILES
    self.usual = dataclasses.replace(covering_shape(surveyed), **dict.fromkeys(varying, 0))
    self._lengths = {
      part: np.quantile([getattr(shape, part) for shape in surveyed], quantiles) for part in varying
    }

  def lengths(self, shape: TreeShape) -> dict[str, int]:
    def padded(needed: int, lengths: np.ndarray) -> int:
      offered = (round_up(int(length), _ROUNDING) for length in lengths)
      return next((n for n in offered if n >= needed), round_up(needed, 8 * _ROUNDING))

    return {part: padded(getattr(shape, part), lengths) for part, lengths in self._lengths.items()}

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    return self.lengths(shape)


class _ByNestedQuantiles(_ByQuantiles):
  """For frames of several sizes. All the parts of a batch take the same quantile.

  That makes three shapes in place of nine. Compiling the others costs more than their padding.
  """

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    needed = self.lengths(shape)
    for quantile in zip(*self._lengths.values(), strict=True):
      rounded = (round_up(int(length), _ROUNDING) for length in quantile)
      offered = dict(zip(needed, rounded, strict=True))
      if all(needed[part] <= offered[part] for part in needed):
        return offered
    return {part: max(needed[part], offered[part]) for part in needed}


class _ByDoubling:
  """For free text, where one step may be a hundred times as long as another."""

  def __init__(self, processor: Processor, surveyed: Sequence[TreeShape]):
    most = covering_shape(surveyed)
    self.usual = TreeShape(trunk=0, branches=most.branches, stem=0, words=0, picture=0)
    self._frame = round_up(processor.frame_length + 2, _ROUNDING)
    self._has_stems, self._has_pictures = most.stem > 1, most.picture > 0

  def lengths(self, shape: TreeShape) -> dict[str, int]:
    # A picture's leaf starts with the words before it.
    words = _doubled(max(shape.words, shape.picture - self._frame), _LEAST_TEXT)
    stem = self._frame + _doubled(shape.stem - self._frame, _ROUNDING)
    return {
      "words": words,
      "trunk": _doubled(shape.trunk, _LEAST_TEXT + self._frame),
      "stem": stem if self._has_stems or shape.stem > 1 else 1,
      "picture": words + self._frame if self._has_pictures or shape.picture else 0,
    }

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    return self.lengths(shape)


def _doubled(needed: int, least: int) -> int:
  return least << (max(needed - 1, 0) // least).bit_length()
