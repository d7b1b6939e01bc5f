"""How like its true trace a generated one is, where pictures show no grid to judge them by."""

import statistics

import numpy as np

from mvot_jax.episode import Episode, Image, Text
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers import letterbox


def likeness(processor: Processor, true: Episode, made: Episode) -> dict[str, float]:
  """Pictures are paired in order. `picture_psnr` is left out if there is no pair."""
  (words, pictures), (own_words, own_pictures) = _generated(true), _generated(made)
  scores = {"same_words": float(words == own_words)}
  if not processor.draws:
    return scores
  pairs = list(zip(pictures, own_pictures, strict=False))
  are_same = (np.array_equal(processor.codes(a), processor.codes(b)) for a, b in pairs)
  scores["same_pictures"] = float(len(pictures) == len(own_pictures) and all(are_same))
  ratios = [_psnr(processor, a.pixels, b.pixels) for a, b in pairs]
  return scores | ({"picture_psnr": statistics.fmean(ratios)} if ratios else {})


def _generated(episode: Episode) -> tuple[list[str], list[Image]]:
  parts = [part for part in episode.trace if part.generated]
  pictures = [part for part in parts if isinstance(part, Image) and not part.cut_off]
  return [part.text for part in parts if isinstance(part, Text)], pictures


def _psnr(processor: Processor, true: np.ndarray, drawn: np.ndarray) -> float:
  drawn = processor.without_bars(drawn, true)
  return letterbox.psnr(drawn, letterbox.resized_like(true, drawn))
