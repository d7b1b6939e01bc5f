"""A small model's first weights: random, but for the priors that are asked for.

They are sampled with NumPy, because compiling JAX's initializers takes ten seconds.
"""

import collections
import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Protocol

import numpy as np

from mvot_jax.checkpoints.tensors import tensor_shapes
from mvot_jax.episode import Episode, Image
from mvot_jax.model.canvas_config import BOX_PAIRS, BoxConfig, LocalConfig
from mvot_jax.model.config import SPATIAL_PAIRS, CoupledConfig, GridConfig, TransformerConfig
from mvot_jax.sequences import contexts
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.text import CELL, PieceTokenizer
from mvot_jax.tokenizers.vocabulary import CODE

_BRANCH_OUTPUT_SCALE = 0.1  # Blocks start near the identity.
_FAST_FREQUENCY = 0.02  # RoPE channels that turn faster than this can tell near positions apart.
_AIM_BIAS, _AIM_SCALE = 4.0, 0.3  # On those channels, position starts out outweighing content.
_NEIGHBOURS = ((0, 0), (-1, 0), (1, 0), (0, -1), (0, 1))
_WINDOW_BIAS, _WINDOW_SCALE = 6.0, 0.1
_STEP_BIAS = 6.0
_UNIT_PAIRS = ((1, 1, 0, 0), (0, 0, 1, 1), (0, 1, 0, 1))  # The pairs on which a unit's cells agree.
_MATCH_SCALE, _MATCH_OUTPUT_SCALE = 2.0, 20.0
# The slow frequency makes near cells alike, and the fast one tells them apart.
_COORDINATE_FREQUENCIES = 2 * np.pi / np.array([11, 3.7])
_CELL_CHANNELS = 4 * len(_COORDINATE_FREQUENCIES)
_COORDINATE_SCALE = 2.0

_Tensors = dict[str, np.ndarray]


class Priors(Protocol):
  """The flags that switch a prior on. docs/priors.md explains each."""

  @property
  def aimed_heads(self) -> bool: ...
  @property
  def codebook_embeddings(self) -> bool: ...
  @property
  def coordinate_tokens(self) -> bool: ...


def first_weights(
  config: TransformerConfig,
  processor: Processor,
  seed: int,
  typical: Episode,
  priors: Priors,
) -> dict[str, np.ndarray]:
  """Returns a new model's weights, given a `typical` episode that shows how its steps look.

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
    _embed_coordinates(tensors, processor, np.random.default_rng([seed, 1]))
  if priors.aimed_heads and priors.coordinate_tokens:
    _aim_at_named_cells(tensors, config, columns=processor.images.shape[1])
  elif priors.aimed_heads:
    _aim_for_method(tensors, config, processor, typical)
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


def _aim_for_method(
  tensors: _Tensors, config: TransformerConfig, processor: Processor, typical: Episode
) -> None:
  """Initializes attention heads to attend where the model's method and position scheme need."""
  if isinstance(config, CoupledConfig):
    _aim_heads_in_a_window(tensors, config, follows_lists=False)
    _aim_heads_at_steps(tensors, config)
  elif isinstance(config, BoxConfig):
    _aim_heads_at_units(tensors, config)
  elif isinstance(config, LocalConfig):  # A cell of the canvas has its own code already.
    _aim_heads_in_a_window(tensors, config, follows_lists=False, neighbours=_NEIGHBOURS[1:])
  elif isinstance(config, GridConfig):
    _aim_heads_in_a_window(tensors, config, follows_lists=len(processor.tasks) > 1)
  else:
    distances = _useful_distances(processor, typical)
    _aim_heads(tensors, _all_heads(config), distances, np.asarray(config.rope_frequencies()))
  if contexts.hides_list(processor.context, processor.task, typical):
    _copy_queries_to_keys(tensors, config)


def _aim_at_named_cells(tensors: _Tensors, config: TransformerConfig, columns: int) -> None:
  """Aims the heads for a method whose words name cells, given `_embed_coordinates`.

  The first layers' last heads find the tokens that name the same cell. The other heads look at the
  last few tokens, and so carry what those found to where the answer is written.
  """
  first_layers = range(min(2, config.num_hidden_layers))
  matching = [(layer, config.num_attention_heads - 1) for layer in first_layers]
  others = (head for head in _all_heads(config) if head not in matching)
  _aim_heads(tensors, others, [1, columns, 2, 2, 3, 4, 2], np.asarray(config.rope_frequencies()))
  size, half, pairs = config.head_dim, config.head_dim // 2, _CELL_CHANNELS // 2
  slow = np.r_[half - pairs : half, size - pairs : size]  # RoPE hardly turns these channels.
  pick_coordinates = np.eye(_CELL_CHANNELS, config.hidden_size)
  for layer, head in matching:
    name = f"model.layers.{layer}.self_attn"
    tensors[f"{name}.o_proj.weight"][:, head * size : (head + 1) * size] *= _MATCH_OUTPUT_SCALE
    for part in "qk":
      tensors[f"{name}.{part}_proj.weight"][head * size + slow] = pick_coordinates
      tensors[f"{name}.{part}_norm.weight"][head] = _AIM_SCALE
      tensors[f"{name}.{part}_norm.weight"][head, slow] = _MATCH_SCALE


def _all_heads(config: TransformerConfig) -> Iterator[tuple[int, int]]:
  """Yields the layer and the index of every attention head."""
  return itertools.product(range(config.num_hidden_layers), range(config.num_attention_heads))


def _copy_queries_to_keys(tensors: _Tensors, config: TransformerConfig) -> None:
  """Copies query weights to the keys after layer 0, so that equal tokens attend to each other."""
  for layer in range(1, config.num_hidden_layers):
    name = f"model.layers.{layer}.self_attn"
    tensors[f"{name}.k_proj.weight"] = tensors[f"{name}.q_proj.weight"].copy()


def _useful_distances(processor: Processor, typical: Episode) -> list[int]:
  """Returns the distances, in tokens, that attention heads should start out looking back.

  They reach the previous token, and the same cell and its four neighbours in the previous frame.
  With no frame in the context, they reach the last few tokens and one or two rows back.
  """
  columns = processor.images.shape[1]
  drawn = [i for i, part in enumerate(typical.parts) if isinstance(part, Image) and part.generated]
  seen = processor.context_tokens(typical.before(drawn[0]), processor.blank_codes) if drawn else []
  if processor.vocabulary.begin_image not in seen:  # It sees only the first frame and its words.
    return [1, columns, 2, 2 * columns, 3, 4]
  markers = processor.image_format.slots(1).index(CODE)  # These are drawn before the first code.
  same_cell = seen[::-1].index(processor.vocabulary.begin_image) + markers
  return [same_cell, 1, same_cell + columns, same_cell - columns, same_cell + 1, same_cell - 1]


def _aim_heads(
  tensors: _Tensors,
  heads: Iterator[tuple[int, int]],
  distances: list[int],
  frequencies: np.ndarray,
  bias: float = _AIM_BIAS,
) -> None:
  """Sets the QK-norms of one head for each distance, so that its scores peak that far back.

  Without this prior, the model is slow to find a neighbour that matters only in rare steps, such as
  a move into the border.
  """
  is_fast = np.tile(frequencies > _FAST_FREQUENCY, 2)
  for distance, (layer, head) in zip(distances, heads, strict=False):
    for norm, angles in (("q_norm", -distance * frequencies), ("k_norm", 0 * frequencies)):
      name = f"model.layers.{layer}.self_attn.{norm}"
      tensors[f"{name}.bias"][head] += bias * is_fast * np.r_[np.cos(angles), np.sin(angles)]
      tensors[f"{name}.weight"][head, is_fast] = _AIM_SCALE


def _aim_heads_in_a_window(
  tensors: _Tensors,
  config: GridConfig,
  follows_lists: bool,
  neighbours: Sequence[tuple[int, int]] = _NEIGHBOURS,
) -> None:
  """Aims the first heads at a cell and its four neighbours, or beyond the edge at the text.

  With `follows_lists`, one head before them looks at the last token, which is an action's number.
  """
  half = config.head_dim // 2
  spatial = np.r_[:SPATIAL_PAIRS, half : half + SPATIAL_PAIRS]
  # The text scores 0, and this offset puts that halfway between the best cell and the next best.
  offset = -(3 + np.cos(config.cell_angle)) / 2
  heads = _all_heads(config)
  if follows_lists:
    frequencies = np.r_[np.zeros(SPATIAL_PAIRS), config.time_frequencies()]
    _aim_heads(tensors, heads, [1], frequencies)  # This takes the first of `heads`.
  for (layer, head), neighbour in zip(heads, neighbours, strict=False):
    angles = np.array(neighbour) * config.cell_angle
    query = np.r_[np.cos(angles), offset, np.sin(angles), 0]
    for norm, direction in (("q_norm", query), ("k_norm", np.r_[1, 1, 1, 0, 0, 0])):
      name = f"model.layers.{layer}.self_attn.{norm}"
      tensors[f"{name}.bias"][head, spatial] = _WINDOW_BIAS * direction
      tensors[f"{name}.weight"][head, spatial] = _WINDOW_SCALE


def _aim_heads_at_units(tensors: _Tensors, config: BoxConfig) -> None:
  """Aims three heads of each of the first layers at a cell's row, column and box in the frame."""
  half = config.head_dim // 2
  spatial = np.r_[:BOX_PAIRS, half : half + BOX_PAIRS]
  for layer in range(min(2, config.num_hidden_layers)):
    for head, pairs in zip(range(config.num_attention_heads), _UNIT_PAIRS, strict=False):
      for norm, on_canvas in (("q_norm", -1), ("k_norm", 1)):
        name = f"model.layers.{layer}.self_attn.{norm}"
        tensors[f"{name}.bias"][head, :BOX_PAIRS] = _WINDOW_BIAS * np.r_[pairs, on_canvas]
        tensors[f"{name}.weight"][head, spatial] = _WINDOW_SCALE


def _aim_heads_at_steps(tensors: _Tensors, config: CoupledConfig) -> None:
  """Aims the heads for cells one step back, and three more at this step and the next action."""
  frequencies = np.r_[np.zeros(SPATIAL_PAIRS), config.step_frequencies()]
  steps_back = [1] * len(_NEIGHBOURS) + [0, -1, 0]
  _aim_heads(tensors, _all_heads(config), steps_back, frequencies, _STEP_BIAS)


def _embed_coordinates(tensors: _Tensors, processor: Processor, rng: np.random.Generator) -> None:
  """Embeds a token that names a cell by its row and column, in the first few channels.

  To find which letter is at `[2, 3]`, a model must otherwise learn, for each cell apart, that two
  tokens mean the same cell. Only the answer, one token in a hundred, would teach it that.
  """
  embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
  width, text = embedding.shape[1], processor.text
  pieces = text.pieces if isinstance(text, PieceTokenizer) else ()
  cell_pieces = [piece for piece in pieces if CELL.search(piece)]
  if not cell_pieces:
    raise ValueError("coordinate_tokens is for methods that write cells, such as cot")
  embedding[:, :_CELL_CHANNELS] = 0
  # Pieces that differ only in their cells share all the other channels.
  shared = collections.defaultdict[str, np.ndarray](lambda: rng.normal(size=width - _CELL_CHANNELS))
  for piece in cell_pieces:
    (token,) = text.encode(piece)
    # A piece that names several cells, as for a table, stands for their centre.
    centre = np.mean([json.loads(cell) for cell in CELL.findall(piece)], axis=0)
    angles = np.outer(centre, _COORDINATE_FREQUENCIES).ravel()
    coordinates = _COORDINATE_SCALE * np.r_[np.cos(angles), np.sin(angles)]
    embedding[token] = np.r_[coordinates, shared[CELL.sub("", piece)]]
    head[token] = embedding[token] / width**0.5
