"""A small model's first weights: random, but for the priors that are asked for.

They are drawn with NumPy, because compiling JAX's initializers takes ten seconds of a short run.
"""

import numpy as np

from mvot_jax.episode import Episode
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sequences.processor import Processor
from mvot_jax.training import aimed_heads, coordinate_tokens
from mvot_jax.training.config import PriorConfig
from mvot_jax.weights.tensors import tensor_shapes

_BRANCH_OUTPUT_SCALE = 0.1  # Blocks start near the identity.


def first_weights(
  config: TransformerConfig,
  processor: Processor,
  seed: int,
  typical: Episode,
  priors: PriorConfig,
) -> dict[str, np.ndarray]:
  """`typical` shows what lies between one frame and the next.

  A prior that is left out changes none of the other weights, so runs of one seed make a pair.
  """
  rng, width = np.random.default_rng(seed), config.hidden_size
  tensors = {}
  for name, shape in tensor_shapes(config).items():
    if "norm" in name:
      tensors[name] = np.zeros(shape) if name.endswith("bias") else np.ones(shape)
    else:
      scale = _BRANCH_OUTPUT_SCALE if "o_proj" in name or "down_proj" in name else 1
      tensors[name] = rng.normal(size=shape) * scale / shape[1] ** 0.5
  embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
  if priors.codebook_embeddings:
    vectors = _code_vectors(processor.images.codebook, width, rng) / width**0.5
    embedding[processor.vocabulary.codes] = head[processor.vocabulary.codes] = vectors
  embedding *= width**0.5
  if priors.coordinate_tokens:
    coordinate_tokens.embed(tensors, processor, np.random.default_rng([seed, 1]))
  if priors.aimed_heads and priors.coordinate_tokens:
    columns = processor.images.shape[1]
    aimed_heads.aim_at_named_cells(tensors, config, columns, coordinate_tokens.CHANNELS)
  elif priors.aimed_heads:
    aimed_heads.aim(tensors, config, processor, typical)
  return tensors


def _code_vectors(codebook: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
  """Embeds codes by their pixels, so that cells which share a wall or a mark start out alike.

  The principal components are half whitened, or large features would drown the agent's mark.
  """
  left, strengths, _ = np.linalg.svd(codebook - codebook.mean(axis=0), full_matrices=False)
  components = (left * np.sqrt(strengths))[:, :width]
  rotation, _ = np.linalg.qr(rng.normal(size=(width, width)))
  vectors = components @ rotation[: components.shape[1]]
  return vectors / vectors.std() + 0.5 * rng.normal(size=width)
