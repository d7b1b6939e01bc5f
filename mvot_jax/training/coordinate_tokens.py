"""The prior that embeds a token which names a cell by that cell's row and column.

To find which letter is at `[2, 3]`, a model must otherwise learn, for each cell apart, that two
tokens mean the same place. Only the answer would teach it that, and that is one token in a hundred.
"""

import collections
import json

import numpy as np
from jaxtyping import Float, Int

from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.text import CELL, PieceTokenizer

# A slow turn, by which near cells are alike, and a fast one, by which they differ.
_ANGLES = 2 * np.pi / np.array([11, 3.7])
CHANNELS = 4 * len(_ANGLES)
_SCALE = 2.0


def embed(tensors: dict[str, np.ndarray], processor: Processor, rng: np.random.Generator) -> None:
  """The first `CHANNELS` hold the cell, and the others a vector for the rest of its sentence."""
  embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
  width, text = embedding.shape[1], processor.text
  pieces = text.pieces if isinstance(text, PieceTokenizer) else ()
  if not (named := [piece for piece in pieces if CELL.search(piece)]):
    raise ValueError("coordinate_tokens is for methods that write cells, such as cot")
  embedding[:, :CHANNELS] = 0
  rests = collections.defaultdict[str, np.ndarray](lambda: rng.normal(size=width - CHANNELS))
  for piece in named:
    (token,), cells = text.encode(piece), np.array(list(map(json.loads, CELL.findall(piece))))
    embedding[token] = np.r_[_SCALE * _features(cells), rests[CELL.sub("", piece)]]
    head[token] = embedding[token] / width**0.5


def _features(cells: Int[np.ndarray, "N 2"]) -> Float[np.ndarray, " C"]:
  """Of several cells, as a table has, those of their middle."""
  angles = np.outer(cells.mean(axis=0), _ANGLES).ravel()
  return np.r_[np.cos(angles), np.sin(angles)]
