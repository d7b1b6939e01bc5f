"""An untrained small model, with tokenizers learned from its corpus."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mvot_jax.data.codec import Codec, streamed_texts
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.method import Method
from mvot_jax.data.script import Script
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.reasoner import Model
from mvot_jax.tokenizers.patch_vq_training import train_lossy_vq, train_patch_vq
from mvot_jax.tokenizers.text import PieceTokenizer, learn_pieces, learn_words
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.first_weights import first_weights
from mvot_jax.weights.tensors import from_tensors

_SAMPLED_PROBLEMS = 4000


def new_model(corpus: Corpus, config: TrainConfig) -> Model:
  rng = np.random.default_rng(config.seed)
  problems = list(itertools.islice(corpus.shuffled(rng), _SAMPLED_PROBLEMS))
  every_problem = problems if callable(corpus.train) else corpus.train
  sizes = grid_sizes(every_problem, config)
  learn = train_lossy_vq if config.lossy_codes else train_patch_vq
  images = learn(
    _pictures(problems), sizes, config.lossy_codes or config.max_codes, config.end_rows
  )
  script = Script(
    wording=corpus.wording, max_actions=corpus.max_actions, numbered=config.number_steps
  )
  method = Method(config.method, config.context)
  pieces = _pieces(script, method, [*every_problem, *corpus.validation])
  vocabulary = Vocabulary.small(len(images.codebook), len(pieces))
  text = PieceTokenizer(pieces, vocabulary.codes.stop)
  codec = Codec(script=script, text=text, images=images, vocabulary=vocabulary, method=method)
  shape = config.transformer(vocabulary.size)
  words = script.steps([*script.wording.actions, *problems[0].executed][:1])
  between = script.wording.first_caption + "".join(words)
  transformer = from_tensors(shape, first_weights(shape, codec, config.seed, between))
  return Model(task=corpus.task, frames=corpus.frames, _transformer=transformer, _codec=codec)


def grid_sizes(problems: Sequence[Problem], config: TrainConfig) -> list[int]:
  """The sizes that a new model of these problems will take, with repeats."""
  sizes = [problem.size or 1 for problem in problems]
  return [*sizes, *range(max(sizes) + 1, config.largest_size + 1)]


def _pictures(problems: Sequence[Problem]) -> Iterator[tuple[Frame, int]]:
  """First and last frames hold the rare cells: the agent on its start, in a hole, on the goal."""
  for problem in problems:
    last = len(problem.frames) - 1
    for index in sorted({0, (last + 1) // 2, last}):
      yield problem.frames[index], problem.size or 1


def _pieces(script: Script, method: Method, problems: Sequence[Problem]) -> list[str]:
  if method.is_streamed:
    texts = (part for problem in problems for part in streamed_texts(script, method, problem))
    return learn_words(itertools.chain.from_iterable(texts))
  if not script.is_open:
    return learn_pieces(_texts(script, method, problems))
  free = ([script.prompt(p.actions), *script.steps(p.executed)] for p in problems)
  words = learn_words([*itertools.chain.from_iterable(free), *_texts(script, method, problems)])
  return sorted({*words, *learn_pieces([script.prompt([""] * script.max_actions)])})


def _texts(script: Script, method: Method, problems: Sequence[Problem]) -> Iterator[str]:
  for action in script.wording.actions:
    yield script.prompt([action] * script.max_actions)
  for problem in problems:
    yield script.ending(len(problem.executed), problem.answer)
    yield from problem.captions
    if not method.takes_steps:
      yield script.response(method, problem)
