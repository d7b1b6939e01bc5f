"""An untrained small model, with tokenizers learned from its corpus."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mvot_jax.data.codec import Codec
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.script import Script
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.model.transformer import Transformer
from mvot_jax.reasoner import Model
from mvot_jax.tokenizers.patch_vq_training import train_patch_vq
from mvot_jax.tokenizers.text import PieceTokenizer, learn_pieces
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.config import TrainConfig
from mvot_jax.weights.tensors import from_tensors, tensor_shapes

_SAMPLED_PROBLEMS = 4000
_BRANCH_OUTPUT_SCALE = 0.1  # Blocks start near the identity, which speeds up the first steps.


def new_model(corpus: Corpus, config: TrainConfig) -> Model:
  rng = np.random.default_rng(config.seed)
  problems = list(itertools.islice(corpus.shuffled(rng), _SAMPLED_PROBLEMS))
  every_problem = problems if callable(corpus.train) else corpus.train
  sizes = [problem.size or 1 for problem in every_problem]
  images = train_patch_vq(_pictures(problems), sizes, config.max_codes, config.end_rows)
  script = Script(
    wording=corpus.wording, max_actions=corpus.max_actions, numbered=config.number_steps
  )
  pieces = learn_pieces(_texts(script, [*every_problem, *corpus.validation]))
  vocabulary = Vocabulary.small(len(images.codebook), len(pieces))
  text = PieceTokenizer(pieces, vocabulary.codes.stop)
  return Model(
    task=corpus.task,
    frames=corpus.frames,
    _transformer=_new_transformer(config, vocabulary, images.codebook),
    _codec=Codec(script=script, text=text, images=images, vocabulary=vocabulary),
  )


def _pictures(problems: Sequence[Problem]) -> Iterator[tuple[Frame, int]]:
  """First and last frames hold the rare cells: the agent on its start, in a hole, on the goal."""
  for problem in problems:
    last = len(problem.frames) - 1
    for index in sorted({0, (last + 1) // 2, last}):
      yield problem.frames[index], problem.size or 1


def _texts(script: Script, problems: Sequence[Problem]) -> Iterator[str]:
  for action in script.wording.actions:
    yield script.prompt([action] * script.max_actions)
  for problem in problems:
    yield script.ending(len(problem.executed), problem.answer)
    yield from problem.captions


def _new_transformer(
  config: TrainConfig, vocabulary: Vocabulary, codebook: np.ndarray
) -> Transformer:
  """Draws the weights with NumPy: compiling JAX's initializers takes ten seconds of a short run."""
  rng, sizes = np.random.default_rng(config.seed), config.transformer(vocabulary.size)
  tensors = {}
  for name, shape in tensor_shapes(sizes).items():
    if "norm" in name:
      tensors[name] = np.zeros(shape) if name.endswith("bias") else np.ones(shape)
    else:
      scale = _BRANCH_OUTPUT_SCALE if "o_proj" in name or "down_proj" in name else 1
      tensors[name] = rng.normal(size=shape) * scale / shape[1] ** 0.5
  embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
  vectors = _code_vectors(codebook, config.width, rng) / config.width**0.5
  embedding[vocabulary.codes] = head[vocabulary.codes] = vectors
  embedding *= config.width**0.5
  return from_tensors(sizes, tensors)


def _code_vectors(codebook: np.ndarray, width: int, rng: np.random.Generator) -> np.ndarray:
  """Embeds codes by their pixels, so that cells which share a wall or a mark start out alike.

  The principal components are half whitened, or large features would drown the agent's mark.
  """
  left, strengths, _ = np.linalg.svd(codebook - codebook.mean(axis=0), full_matrices=False)
  components = (left * np.sqrt(strengths))[:, :width]
  rotation, _ = np.linalg.qr(rng.normal(size=(width, width)))
  vectors = components @ rotation[: components.shape[1]]
  return vectors / vectors.std() + 0.5 * rng.normal(size=width)
