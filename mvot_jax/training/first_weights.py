"""A small model's first weights: random, but for two priors about pictures that speed up learning.

They are drawn with NumPy, because compiling JAX's initializers takes ten seconds of a short run.
"""

import itertools

import numpy as np

from mvot_jax.episode import Episode, Image
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.grid_positions import SPATIAL_PAIRS, GridConfig
from mvot_jax.model.transformer import rope_frequencies
from mvot_jax.sequences.processor import Processor
from mvot_jax.weights.tensors import tensor_shapes

_BRANCH_OUTPUT_SCALE = 0.1  # Blocks start near the identity.
_FAST_FREQUENCY = 0.02  # RoPE channels that turn faster than this can tell near positions apart.
_AIM_BIAS, _AIM_SCALE = 4.0, 0.3  # On those channels, position starts out outweighing content.
_NEIGHBOURS = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)]
_WINDOW_BIAS, _WINDOW_SCALE = 6.0, 0.1


def first_weights(
  config: TransformerConfig, processor: Processor, seed: int, typical: Episode
) -> dict[str, np.ndarray]:
  """`typical` shows what lies between one frame and the next."""
  rng, width = np.random.default_rng(seed), config.hidden_size
  tensors = {}
  for name, shape in tensor_shapes(config).items():
    if "norm" in name:
      tensors[name] = np.zeros(shape) if name.endswith("bias") else np.ones(shape)
    else:
      scale = _BRANCH_OUTPUT_SCALE if "o_proj" in name or "down_proj" in name else 1
      tensors[name] = rng.normal(size=shape) * scale / shape[1] ** 0.5
  embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
  vectors = _code_vectors(processor.images.codebook, width, rng) / width**0.5
  embedding[processor.vocabulary.codes] = head[processor.vocabulary.codes] = vectors
  embedding *= width**0.5
  if isinstance(config, GridConfig):
    _aim_heads_in_a_window(tensors, config, follows_lists=bool(processor.templates))
  else:
    _aim_heads(tensors, config, _useful_distances(processor, typical))
  if not processor.sees_prompt and not processor.template.plans:
    _match_like_with_like(tensors, config)
  return tensors


def _match_like_with_like(tensors: dict[str, np.ndarray], config: TransformerConfig) -> None:
  """Makes the last layers' keys their queries, so that a name starts out finding its repeats."""
  for layer in range(1, config.num_hidden_layers):
    name = f"model.layers.{layer}.self_attn"
    tensors[f"{name}.k_proj.weight"] = tensors[f"{name}.q_proj.weight"].copy()


def _code_vectors(codebook: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
  """Embeds codes by their pixels, so that cells which share a wall or a mark start out alike.

  The principal components are half whitened, or large features would drown the agent's mark.
  """
  left, strengths, _ = np.linalg.svd(codebook - codebook.mean(axis=0), full_matrices=False)
  components = (left * np.sqrt(strengths))[:, :width]
  rotation, _ = np.linalg.qr(rng.normal(size=(width, width)))
  vectors = components @ rotation[: components.shape[1]]
  return vectors / vectors.std() + 0.5 * rng.normal(size=width)


def _useful_distances(processor: Processor, typical: Episode) -> list[int]:
  """How far back lie the last token and, for a code being drawn, its cell and neighbours before."""
  columns = processor.images.shape[1]
  drawn = [i for i, part in enumerate(typical.parts) if isinstance(part, Image) and part.generated]
  seen = processor.context_tokens(typical.before(drawn[0]), processor.blank) if drawn else []
  if processor.vocabulary.begin_image not in seen:  # It reads the first frame, and its last words.
    return [1, columns, 2, 2 * columns, 3, 4]
  same = seen[::-1].index(processor.vocabulary.begin_image) + 1
  return [same, 1, same + columns, same - columns, same + 1, same - 1]


def _aim_heads(
  tensors: dict[str, np.ndarray], config: TransformerConfig, distances: list[int]
) -> None:
  """Sets the QK-norms so that the first heads' scores peak at these distances. They stay free.

  A neighbour that matters only in rare steps, such as a move into the border, is else found late.
  """
  frequencies = np.asarray(rope_frequencies(config))
  heads = itertools.product(range(config.num_hidden_layers), range(config.num_attention_heads))
  for (layer, head), distance in zip(heads, distances, strict=False):
    _aim(tensors, layer, head, frequencies, distance)


def _aim(
  tensors: dict[str, np.ndarray], layer: int, head: int, frequencies: np.ndarray, distance: int
) -> None:
  is_fast = np.tile(frequencies > _FAST_FREQUENCY, 2)
  for norm, angles in (("q_norm", -distance * frequencies), ("k_norm", 0 * frequencies)):
    name = f"model.layers.{layer}.self_attn.{norm}"
    tensors[f"{name}.bias"][head] = _AIM_BIAS * is_fast * np.r_[np.cos(angles), np.sin(angles)]
    tensors[f"{name}.weight"][head, is_fast] = _AIM_SCALE


def _aim_heads_in_a_window(
  tensors: dict[str, np.ndarray], config: GridConfig, follows_lists: bool
) -> None:
  """The first heads look at a cell and its four neighbours, or beyond the edge at the text.

  To follow a list, one before them looks at the token before, which is an action's number.
  """
  half = config.head_dim // 2
  spatial = np.r_[:SPATIAL_PAIRS, half : half + SPATIAL_PAIRS]
  # The text scores 0. That is to lie halfway between the cell and the next best one.
  offset = -(3 + np.cos(config.cell_angle)) / 2
  heads = itertools.product(range(config.num_hidden_layers), range(config.num_attention_heads))
  if follows_lists:
    frequencies = np.r_[np.zeros(SPATIAL_PAIRS), config.time_frequencies()]
    _aim(tensors, *next(heads), frequencies, distance=1)
  for (layer, head), neighbour in zip(heads, _NEIGHBOURS, strict=False):
    angles = np.array(neighbour) * config.cell_angle
    query = np.r_[np.cos(angles), offset, np.sin(angles), 0]
    for norm, direction in (("q_norm", query), ("k_norm", np.r_[1, 1, 1, 0, 0, 0])):
      name = f"model.layers.{layer}.self_attn.{norm}"
      tensors[f"{name}.bias"][head, spatial] = _WINDOW_BIAS * direction
      tensors[f"{name}.weight"][head, spatial] = _WINDOW_SCALE
