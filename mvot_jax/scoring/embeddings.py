"""Do the transformer and the codebook agree on which codes are alike? (Figures 6 and 9.)"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from mvot_jax import hosts
from mvot_jax.api import Model


def code_embeddings(model: Model) -> Float[np.ndarray, "K D"]:
  table = hosts.gather(model.network.transformer().embed_tokens.embedding[...])
  return np.asarray(table[model.code_ids], np.float32)


def neighbours(vectors: Float[np.ndarray, "K D"], count: int) -> Int[np.ndarray, "K N"]:
  """The `count` other rows with the highest cosine to each row, the nearest first."""
  units = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
  cosines = units @ units.T
  np.fill_diagonal(cosines, -np.inf)
  return np.argsort(-cosines, axis=1, kind="stable")[:, :count]


def overlaps(
  a: Float[np.ndarray, "K D"], b: Float[np.ndarray, "K E"], counts: Sequence[int]
) -> list[float]:
  """For each k, the mean share of a code's k nearest neighbours that both spaces name."""
  in_a, in_b = (neighbours(vectors, max(counts)) for vectors in (a, b))
  return [float(np.mean((in_a[:, :k, None] == in_b[:, None, :k]).any(axis=2))) for k in counts]
