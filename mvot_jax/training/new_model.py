"""An untrained small model, with tokenizers learned from its corpus."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from mvot_jax.api import Model
from mvot_jax.data.corpus import Corpus
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor, streamed_texts
from mvot_jax.sequences.template import Template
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
  template = Template(
    wording=corpus.wording, max_actions=corpus.max_actions, numbered=config.number_steps
  )
  method = Method(config.method, config.context)
  pieces = _pieces(template, method, [*every_problem, *corpus.validation])
  vocabulary = Vocabulary.small(len(images.codebook), len(pieces))
  text = PieceTokenizer(pieces, vocabulary.codes.stop)
  processor = Processor(
    template=template, text=text, images=images, vocabulary=vocabulary, method=method
  )
  shape = config.transformer(vocabulary.size)
  words = template.steps([*template.wording.actions, *problems[0].executed][:1])
  between = template.wording.first_caption + "".join(words)
  transformer = from_tensors(shape, first_weights(shape, processor, config.seed, between))
  return Model(
    task=corpus.task, frames=corpus.frames, _transformer=transformer, _processor=processor
  )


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


def _pieces(template: Template, method: Method, problems: Sequence[Problem]) -> list[str]:
  if method.is_streamed:
    texts = (part for problem in problems for part in streamed_texts(template, method, problem))
    return learn_words(itertools.chain.from_iterable(texts))
  if not template.is_open:
    return learn_pieces(_texts(template, method, problems))
  free = ([template.prompt(p.actions), *template.steps(p.executed)] for p in problems)
  words = learn_words([*itertools.chain.from_iterable(free), *_texts(template, method, problems)])
  return sorted({*words, *learn_pieces([template.prompt([""] * template.max_actions)])})


def _texts(template: Template, method: Method, problems: Sequence[Problem]) -> Iterator[str]:
  for action in template.wording.actions:
    yield template.prompt([action] * template.max_actions)
  for problem in problems:
    yield template.ending(len(problem.executed), problem.answer)
    yield from problem.captions
    if not method.takes_steps:
      yield template.response(method, problem)
