"""Stand-ins for Chameleon's weights and tokenizers, with its sequence shape and no download."""

import functools
import zlib
from typing import cast

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from mvot_jax.environments import maze, sampling
from mvot_jax.environments.protocol import Frame, Problem, Wording
from mvot_jax.experiments.bench.sizes import Sizes, random_tensor
from mvot_jax.model import lora
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import Transformer
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.interface import FrameTokenizer
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.weights import tensors
from mvot_jax.weights.tensors import LazyTensors

_WORDS = ["Walk ", "Go", "Done", "The", ". ", "."]
_WORDS += [f" {word}" for word in (*maze.WORDING.actions, "answer", "is", *"ABCD")]


class _RandomCodes:
  """As much of an image tokenizer as training needs."""

  def __init__(self, sizes: Sizes):
    self.shape = (sizes.frame_side, sizes.frame_side)
    self.codebook = random_tensor("codebook", (sizes.num_codes, 256))

  def shape_for(self, size: int | None) -> tuple[int, int]:
    return self.shape

  def encode_known_frame(self, frame: Frame, size: int | None) -> np.ndarray:
    rng = np.random.default_rng(zlib.crc32(frame.tobytes()))
    return rng.integers(len(self.codebook), size=self.shape)


def processor(sizes: Sizes, config: TransformerConfig) -> Processor:
  """Text takes a token for each word, as in a BPE."""
  vocabulary = Vocabulary.small(sizes.num_codes, config.vocab_size - sizes.num_codes - 5)
  wording = Wording(
    instruction="Walk " * sizes.instruction_tokens,
    actions=maze.WORDING.actions,
    ending="Done. ",
    before_picture="",
  )
  return Processor(
    template=Template(wording=wording, max_actions=sizes.actions, numbered=False),
    text=PieceTokenizer(_WORDS, vocabulary.codes.stop),
    images=cast(FrameTokenizer, _RandomCodes(sizes)),
    vocabulary=vocabulary,
  )


def problem(sizes: Sizes) -> Problem:
  problems = sampling.draw_split(maze, "train", 100, seed=0, sizes=[5])
  return next(problem for problem in problems if len(problem.actions) == sizes.actions)


def transformer(
  config: TransformerConfig, dtype: str, mesh: Mesh, adapter: LoraConfig | None = None
) -> Transformer:
  """The adapter is random too, so that comparing losses checks it."""
  built = tensors.without_values(config, dtype)
  if adapter:
    lora.add_lora(built, adapter)
  shapes = tensors.shapes_of(built)
  readers = {name: functools.partial(random_tensor, name, shape) for name, shape in shapes.items()}
  tensors.assign(built, LazyTensors(readers), mesh, nnx.Param)
  return built
