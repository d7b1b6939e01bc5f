"""A new small model's tokenizers, learned from a sample of its corpus."""

import dataclasses
import itertools
import string
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import files, tasks
from mvot_jax.environments.planning.task import NO_PATH
from mvot_jax.environments.protocol import MISSION, Frame, Problem
from mvot_jax.environments.sampling import spread
from mvot_jax.environments.waiting import with_progress
from mvot_jax.episode import Episode, Size
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.plan_template import SPREAD
from mvot_jax.sequences.processor import words_of
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers import cells, letterbox
from mvot_jax.tokenizers.interface import FrameTokenizer, ImageTokenizer
from mvot_jax.tokenizers.oblong_vq import MosaicVQ, OblongVQ
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.tokenizers.patch_vq_training import Art, train_lossy_vq, train_patch_vq
from mvot_jax.tokenizers.plain import PlainTokenizer
from mvot_jax.tokenizers.text import (
  learn_pieces,
  learn_single_words,
  learn_words,
  sentences_with_cells,
)
from mvot_jax.tokenizers.unpadded_vq import UnpaddedVQ
from mvot_jax.tokenizers.vqgan import FittedVQGAN
from mvot_jax.training import tile_pictures
from mvot_jax.training.config import NewModelConfig

_MOSAIC_SIDE, _MOSAIC_PROBLEMS, _MOSAIC_FRAMES = 128, 200, 16
_SHAPED_PROBLEMS = 32
_FEW_PROBLEMS = 300  # If more would show no more cells, or never all. They may be slow to draw.


@dataclasses.dataclass(frozen=True)
class Sample:
  corpus: Corpus
  problems: Sequence[Problem]

  @classmethod
  def of(cls, corpus: Corpus, seed: int, most: int) -> "Sample":
    """Draws the problems that a new model learns its tokenizers from."""
    if tasks.is_simulated(corpus.task):  # A stored dataset of it may be from before such trials.
      tasks.get_task(corpus.task).check()
    if not (tasks.is_simulated(corpus.task) and callable(corpus.train)):
      return cls(corpus, corpus.sample(seed, most))
    needs_many = tasks.shows_grid(corpus.task) and not tasks.lists_all_cells(corpus.task)
    count = most if needs_many else min(most, _FEW_PROBLEMS)
    drawn = itertools.islice(corpus.shuffled(np.random.default_rng(seed)), count)
    return cls(corpus, list(with_progress(drawn, "drawing problems", count)))

  @property
  def every_problem(self) -> Sequence[Problem]:
    return self.problems if callable(self.corpus.train) else self.corpus.train

  def first_frames(self) -> list[Frame]:
    with_pictures = [problem for problem in self.problems if problem.frames]
    return [problem.frames[0] for problem in spread(with_pictures, _SHAPED_PROBLEMS)]


def grid_sizes(problems: Sequence[Problem], config: NewModelConfig) -> list[Size]:
  """The sizes that a new model of these problems will take, with repeats."""
  sizes = [problem.size or 1 for problem in problems]
  largest = max((size for size in sizes if isinstance(size, int)), default=config.largest_size)
  return [*sizes, *range(largest + 1, config.largest_size + 1)]


def has_square_grids(samples: Sequence[Sample]) -> bool:
  """The plots of the built-in tasks' given data are oblong, and their grids are not."""
  own = [sample for sample in samples if tasks.is_users_own(sample.corpus.task)]
  return all(isinstance(x.size, int) for sample in own for x in sample.every_problem) and all(
    frame.shape[0] == frame.shape[1] for sample in own for frame in sample.first_frames()
  )


def image_tokenizer(
  samples: Sequence[Sample], config: NewModelConfig, own: ImageTokenizer | None
) -> FrameTokenizer:
  problems = [problem for sample in samples for problem in sample.every_problem]
  shows_no_grid = any(problem.episode for problem in problems)
  if config.picture_side and (own is not None or not shows_no_grid):
    raise ValueError("picture_side is for Chameleon, or for interleaved data with no --tokenizer")
  if own is not None:
    if config.window:
      raise ValueError(
        "a window needs our own tokenizer, which marks the ends of rows; set window=0"
      )
    return own if isinstance(own, FittedVQGAN) else _plain(own, samples)
  stretches = bool(config.window or config.lossy_codes)
  if stretches and not all(isinstance(problem.size, int) for problem in problems):
    raise ValueError("a window and lossy_codes are for grids with as many rows as columns")
  if shows_no_grid:
    return _mosaic(samples, config)
  sizes, stretches = grid_sizes(problems, config), stretches or has_square_grids(samples)
  pictures = _in_turn([_pictures(x, stretches, bool(config.lossy_codes)) for x in samples])
  if config.lossy_codes:
    return train_lossy_vq(pictures, sizes, config.lossy_codes, config.end_rows)
  kind = PatchVQ if stretches else OblongVQ
  images = train_patch_vq(pictures, sizes, config.max_codes, config.end_rows, kind, _art(samples))
  if any(x.corpus.frames == "given" and not tasks.is_users_own(x.corpus.task) for x in samples):
    images.tolerance = None  # The cells of others' plots do not end between pixels.
  if not config.window:
    return images
  unpadded = UnpaddedVQ(images.tiles, **images.settings())
  unpadded.tolerance = images.tolerance
  return unpadded


def _plain(own: ImageTokenizer, samples: Sequence[Sample]) -> PlainTokenizer:
  for sample in samples:
    for frame in sample.first_frames():
      return PlainTokenizer.of(own, _stretched(frame, sample.corpus))
  raise ValueError("the data has no picture for the image tokenizer")


def _mosaic(samples: Sequence[Sample], config: NewModelConfig) -> FrameTokenizer:
  firsts, stride = [x for sample in samples for x in sample.first_frames()], cells.FEATURE_PIXELS
  shape = letterbox.usual_shape(firsts, config.picture_side or _MOSAIC_SIDE, stride)
  size = shape[0] // stride, shape[1] // stride
  problems = (spread(each.problems, _MOSAIC_PROBLEMS) for each in samples)
  frames = _in_turn(
    [(x for p in each for x in spread(p.frames, _MOSAIC_FRAMES)) for each in problems]
  )
  white = letterbox.blank(shape)  # The bars, and something to learn from if there is no picture.
  fitted = itertools.chain([white], (letterbox.fitted(frame, shape) for frame in frames))
  return train_patch_vq(((x, size) for x in fitted), [size], config.max_codes, False, MosaicVQ)


def _art(samples: Sequence[Sample]) -> Art:
  if not all(tasks.shows_grid(sample.corpus.task) for sample in samples):
    return Art.GRIDLESS
  return Art.GIVEN if any(sample.corpus.frames == "given" for sample in samples) else Art.DRAWN


def _pictures(sample: Sample, stretches: bool, is_lossy: bool) -> Iterator[tuple[Frame, Size]]:
  corpus = sample.corpus
  if is_lossy and not (tasks.is_users_own(corpus.task) or tasks.is_planning(corpus.task)):
    pictures = tile_pictures.ends_and_middles(sample.problems)
  else:
    pictures = tile_pictures.every_kind_of_cell(corpus, sample.problems)
  return ((_stretched(frame, corpus) if stretches else frame, size) for frame, size in pictures)


def _stretched(frame: Frame, corpus: Corpus) -> Frame:
  return files.squared(frame) if tasks.is_users_own(corpus.task) else frame


def _in_turn(sources: Sequence[Iterator[Any]]) -> Iterator[Any]:
  """Learning stops once it has seen enough, so no source may come after another."""
  return (x for turn in itertools.zip_longest(*sources) for x in turn if x is not None)


def all_texts(
  samples: Sequence[Sample], templates: Mapping[str, Template], method: Method
) -> Iterator[str]:
  for sample in samples:
    for true in map(templates[sample.corpus.task].true_episode, sample.problems):
      yield from map(words_of, method.episode(true).parts)


def pieces(
  template: Template,
  method: Method,
  sees_prompt: bool,
  problems: Sequence[Problem],
  joins_cells: bool = False,
) -> list[str]:
  trues = map(template.true_episode, problems)
  if not sees_prompt and not template.plans:
    traces = (method.episode(true).trace for true in trues)
    return learn_words(words_of(part) for trace in traces for part in trace)
  texts = [template.prompt([action] * template.max_actions) for action in template.wording.actions]
  texts = [part for text in texts for part in text.partition(MISSION) if part]
  if template.plans:  # The same tokens for every method and corpus, so one can go on as another.
    texts += [SPREAD, *template.wording.actions.values(), template.ending(0, NO_PATH)]
    texts.append(template.ending(0, ""))
  for problem, true in zip(problems, trues, strict=True):
    texts += [words_of(true.parts[-1]), *problem.captions, *_own_words(method.episode(true), true)]
  if not template.is_open:
    whole = sentences_with_cells(texts) if joins_cells else []
    if template.wording.needs_mission:
      whole += learn_single_words(problem.mission for problem in problems)
    if keeps_a_total := tasks.keeps_a_total(problems[0].task):
      whole += string.printable  # The sample may lack a rare total or ending.
    return learn_pieces(texts, splits_numbers=keeps_a_total) + whole
  free = ([template.prompt(p.actions), *template.steps(p.executed)] for p in problems)
  words = learn_words([*itertools.chain.from_iterable(free), *texts])
  return sorted({*words, *learn_pieces([template.prompt([""] * template.max_actions)])})


def _own_words(episode: Episode, true: Episode) -> list[str]:
  """A method's one response, or those of its steps that are not the task's, which are counted."""
  counted = "".join(map(words_of, true.trace)) if len(episode.trace) > 1 else ""
  return [words for words in map(words_of, episode.trace) if words not in counted]
