"""An untrained small model, with tokenizers learned from its corpus."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model
from mvot_jax.data import lengths
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.sources import stored_corpus
from mvot_jax.environments import datasets, tasks
from mvot_jax.environments.planning.task import NO_PATH
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.episode import Episode
from mvot_jax.model.network import Network
from mvot_jax.sequences import contexts, drafts, methods
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.plan_template import SPREAD, template_kind
from mvot_jax.sequences.processor import Processor, words_of
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.interface import FrameTokenizer, ImageTokenizer
from mvot_jax.tokenizers.patch_vq_training import train_lossy_vq, train_patch_vq
from mvot_jax.tokenizers.plain import PlainTokenizer
from mvot_jax.tokenizers.text import PieceTokenizer, learn_pieces, learn_words
from mvot_jax.tokenizers.unpadded_vq import UnpaddedVQ
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.config import NewModelConfig
from mvot_jax.training.first_weights import first_weights
from mvot_jax.weights.store import Replacements
from mvot_jax.weights.tensors import from_tensors

_SAMPLED_PROBLEMS = 4000


def new_model(
  problems: Sequence[Problem],
  *,
  method: Method | str = "mvot",
  context: ContextPolicy | str = "latest",
  image_tokenizer: ImageTokenizer | str | None = None,
  **settings: Any,
) -> Model:
  """Returns an untrained small model, whose tokenizers are learned from these problems.

  Args:
    problems: Training problems of one task.
    method: A built-in one's name, or your own.
    context: Likewise, the context policy.
    image_tokenizer: Your own. By default, one is learned that has a code for each kind of cell.
    settings: As the flags of `mvot train`: `width`, `layers`, `heads`, `seed`, `number_steps`,
      `max_codes`, `lossy_codes`, `largest_size`, `end_rows` and `window`.
  """
  if not (task := datasets.only_task(problems := list(problems))):
    raise ValueError("new_model needs one or more problems")
  splits = {"train": problems, "validation": []}
  corpus = stored_corpus(tasks.get_text(task), splits, datasets.default_frames(problems))
  own = Replacements.of(method, context, image_tokenizer)
  model = for_corpus(corpus, NewModelConfig(**settings), own)
  return dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, corpus))


def for_corpus(
  corpus: Corpus,
  config: NewModelConfig,
  own: Replacements = Replacements(),
) -> Model:
  rng = np.random.default_rng(config.seed)
  problems = list(itertools.islice(corpus.shuffled(rng), _SAMPLED_PROBLEMS))
  every_problem = problems if callable(corpus.train) else corpus.train
  method, context = config.method_and_context()
  method, context = methods.resolve(own.method or method, own.context or context)
  if plans := tasks.is_planning(corpus.task):
    methods.check_can_plan(method.name)
  template = template_kind(plans)(
    wording=corpus.wording, max_actions=corpus.max_actions, numbered=config.number_steps
  )
  typical = drafts.typical(template, method, "".join(problems[0].executed[:1]) or "Go.")
  pieces = _pieces(
    template, method, contexts.sees_prompt(context, typical), [*every_problem, *corpus.validation]
  )
  if own.image_tokenizer is None:
    images = _learned_tokenizer(_pictures(problems, corpus), every_problem, config)
  elif config.window:
    raise ValueError("a window needs our own tokenizer, which marks the ends of rows; set window=0")
  else:
    images = PlainTokenizer.of(own.image_tokenizer, problems[0].frames[0])
  vocabulary = Vocabulary.small(len(images.codebook), len(pieces))
  processor = Processor(
    template=template,
    text=PieceTokenizer(pieces, vocabulary.codes.stop),
    images=images,
    vocabulary=vocabulary,
    method=method,
    context=context,
  )
  shape = config.transformer(vocabulary)
  network = Network.of(from_tensors(shape, first_weights(shape, processor, config.seed, typical)))
  return Model(task=corpus.task, frames=corpus.frames, network=network, processor=processor)


def grid_sizes(problems: Sequence[Problem], config: NewModelConfig) -> list[int]:
  """The sizes that a new model of these problems will take, with repeats."""
  sizes = [problem.size or 1 for problem in problems]
  return [*sizes, *range(max(sizes) + 1, config.largest_size + 1)]


def _learned_tokenizer(
  pictures: Iterator[tuple[Frame, int]], problems: Sequence[Problem], config: NewModelConfig
) -> FrameTokenizer:
  learn, sizes = (
    train_lossy_vq if config.lossy_codes else train_patch_vq,
    grid_sizes(problems, config),
  )
  images = learn(pictures, sizes, config.lossy_codes or config.max_codes, config.end_rows)
  return UnpaddedVQ(images.tiles, **images.settings()) if config.window else images


def _pictures(problems: Sequence[Problem], corpus: Corpus) -> Iterator[tuple[Frame, int]]:
  """First and last frames hold the rare cells: the agent on its start, in a hole, on the goal."""
  if tasks.is_planning(corpus.task):
    yield from ((cell, 1) for cell in tasks.get_task(corpus.task).cells(corpus.frames))
    return
  for problem in problems:
    last = len(problem.frames) - 1
    for index in sorted({0, (last + 1) // 2, last}):
      yield problem.frames[index], problem.size or 1


def _pieces(
  template: Template, method: Method, sees_prompt: bool, problems: Sequence[Problem]
) -> list[str]:
  trues = map(template.true_episode, problems)
  if not sees_prompt and not template.plans:
    traces = (method.episode(true).trace for true in trues)
    return learn_words(words_of(part) for trace in traces for part in trace)
  texts = [template.prompt([action] * template.max_actions) for action in template.wording.actions]
  if template.plans:  # The same tokens for every method and corpus, so one can go on as another.
    texts += [SPREAD, *template.wording.actions.values(), template.ending(0, NO_PATH)]
    texts.append(template.ending(0, ""))
  for problem, true in zip(problems, trues, strict=True):
    texts += [words_of(true.parts[-1]), *problem.captions, *_own_words(method.episode(true), true)]
  if not template.is_open:
    return learn_pieces(texts)
  free = ([template.prompt(p.actions), *template.steps(p.executed)] for p in problems)
  words = learn_words([*itertools.chain.from_iterable(free), *texts])
  return sorted({*words, *learn_pieces([template.prompt([""] * template.max_actions)])})


def _own_words(episode: Episode, true: Episode) -> list[str]:
  """A method's one response, or those of its steps that are not the task's, which are counted."""
  counted = "".join(map(words_of, true.trace)) if len(episode.trace) > 1 else ""
  return [words for words in map(words_of, episode.trace) if words not in counted]
