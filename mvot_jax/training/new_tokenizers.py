"""A new small model's tokenizers, learned from a sample of its training problems."""

import dataclasses
import functools
import itertools
import math
import string
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from mvot_jax.data.source import Source
from mvot_jax.episode import Episode, Frame, Size, words_of
from mvot_jax.sequences import contexts, drafts
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.sequences.methods import Method
from mvot_jax.splits import spread
from mvot_jax.task import GridImage, Problem, Task
from mvot_jax.tokenizers import cells, letterbox, text
from mvot_jax.tokenizers.codec import FrameCodec, Letterbox, Resize, Stretch, UserQuantizer
from mvot_jax.tokenizers.interface import ImageTokenizer, TextTokenizer
from mvot_jax.tokenizers.tile_training import Art, learn_tiles, learn_tinted_tiles
from mvot_jax.training.config import TrainConfig

_MOSAIC_SIDE, _MOSAIC_PROBLEMS, _MOSAIC_FRAMES = 128, 200, 16
_SHAPED_PROBLEMS = 32


@dataclasses.dataclass(frozen=True)
class Sample:
  """Some problems of one source, and its task in the new model's words."""

  source: Source
  task: Task
  problems: Sequence[Problem]

  @property
  def every_problem(self) -> Sequence[Problem]:
    """All of the source's training problems if it has a list, and else the sampled ones."""
    return self.source.stored or self.problems

  def first_frames(self) -> list[Frame]:
    """Returns the first frames of a few problems, to tell the images' shape."""
    with_images = [problem for problem in self.problems if problem.frames]
    return [problem.frames[0] for problem in spread(with_images, _SHAPED_PROBLEMS)]

  def squared(self, frame: Frame) -> Frame:
    """Returns a frame as square tiles take it. A plot's margin is trimmed later."""
    return frame if self.task.has_margins else Stretch()(frame)

  def typical_episode(self, method: Method) -> Episode:
    """Returns an episode with no pixels that shows what the method asks for."""
    return drafts.typical(self.task, method, "".join(self.problems[0].executed[:1]) or "Go.")


def grid_sizes(problems: Sequence[Problem], largest_size: int) -> list[Size]:
  """Returns the sizes that a new model of these problems will take, with repeats."""
  sizes = [problem.size or 1 for problem in problems]
  largest = max((size for size in sizes if isinstance(size, int)), default=largest_size)
  return [*sizes, *range(largest + 1, largest_size + 1)]


def make_codec(
  samples: Sequence[Sample], config: TrainConfig, own: ImageTokenizer | None
) -> FrameCodec:
  """Returns a new model's image tokenizer: the one that it is given, or tiles that it learns."""
  problems = [problem for sample in samples for problem in sample.every_problem]
  shows_no_grid, side = any(problem.episode for problem in problems), config.inputs.picture_side
  if side and (isinstance(own, FrameCodec) or not (own is not None or shows_no_grid)):
    raise ValueError(
      "picture_side is for Chameleon, an --image_tokenizer, or interleaved data with no --tokenizer"
    )
  needs_squares = bool(config.new_model.window or config.tiles.lossy_codes)
  if own is not None:
    codec = own if isinstance(own, FrameCodec) else _users_codec(own, samples, side)
  elif needs_squares and not all(isinstance(problem.size, int) for problem in problems):
    raise ValueError("a window and lossy_codes are for grids with as many rows as columns")
  elif shows_no_grid:
    codec = _learn_mosaic(samples, side or _MOSAIC_SIDE, config.tiles.max_codes)
  else:
    sizes = grid_sizes(problems, config.tiles.largest_size)
    codec = _learn_cells(samples, sizes, needs_squares or _has_square_grids(samples), config)
  return codec.for_window() if config.new_model.window else codec


def _has_square_grids(samples: Sequence[Sample]) -> bool:
  """Returns whether every grid and image is square. A plot of a square grid may be oblong."""
  whole = [sample for sample in samples if not sample.task.has_margins]
  return all(isinstance(x.size, int) for sample in whole for x in sample.every_problem) and all(
    frame.shape[0] == frame.shape[1] for sample in whole for frame in sample.first_frames()
  )


def _users_codec(own: ImageTokenizer, samples: Sequence[Sample], side: int) -> FrameCodec:
  """Returns the codec of a user's tokenizer. With a `side`, images are letterboxed to it."""
  sample = next((each for each in samples if each.first_frames()), None)
  if sample is None:
    raise ValueError("the data has no picture for the image tokenizer")
  frames = sample.first_frames()
  resize = Letterbox(letterbox.usual_shape(frames, side, 1)) if side else Resize()
  quantizer = UserQuantizer.measure(own, resize(frames[0]) if side else sample.squared(frames[0]))
  return FrameCodec(quantizer, quantizer.shape, resize)


def _learn_cells(
  samples: Sequence[Sample], sizes: Sequence[Size], is_square: bool, config: TrainConfig
) -> FrameCodec:
  """Learns a tile for each kind of cell."""

  def examples(sample: Sample) -> Iterator[GridImage]:
    source, task = sample.source, sample.task
    find = task.common_tile_examples if config.tiles.lossy_codes else task.tile_examples
    found = find(sample.problems, source.stored, source.validation)
    return ((sample.squared(frame) if is_square else frame, size) for frame, size in found)

  images = _in_turn([examples(sample) for sample in samples])
  if config.tiles.lossy_codes:
    tinted = learn_tinted_tiles(images, sizes, config.tiles.lossy_codes)
    return tinted.codec(config.new_model.end_rows)
  given = [sample for sample in samples if sample.source.art == "given"]
  art = Art.GIVEN if given else Art.DRAWN
  if not all(sample.task.shows_grid for sample in samples):
    art = Art.GRIDLESS
  tiles = learn_tiles(images, sizes, config.tiles.max_codes, is_square, art)
  if any(sample.task.has_margins for sample in given):
    tiles.tolerance = None  # The cells of others' plots do not end between pixels.
  return tiles.codec(config.new_model.end_rows)


def _learn_mosaic(samples: Sequence[Sample], side: int, max_codes: int) -> FrameCodec:
  """Learns tiles for images that show no grid. Any image is letterboxed, and none is refused."""
  firsts, stride = [x for sample in samples for x in sample.first_frames()], cells.FEATURE_PIXELS
  resize = Letterbox(letterbox.usual_shape(firsts, side, stride))
  size = resize.shape[0] // stride, resize.shape[1] // stride
  problems = (spread(each.problems, _MOSAIC_PROBLEMS) for each in samples)
  frames = _in_turn(
    [(x for p in each for x in spread(p.frames, _MOSAIC_FRAMES)) for each in problems]
  )
  white = letterbox.blank(
    resize.shape
  )  # The bars, and something to learn from if there is no image.
  images = ((image, size) for image in itertools.chain([white], map(resize, frames)))
  tiles = learn_tiles(images, [size], max_codes, is_square=False)
  tiles.error_limit = math.inf
  return FrameCodec(tiles, size, resize)


def _in_turn(sources: Sequence[Iterator[Any]]) -> Iterator[Any]:
  """Yields from each source in turn, since learning stops once it has seen enough."""
  return (x for turn in itertools.zip_longest(*sources) for x in turn if x is not None)


def learn_text(
  samples: Sequence[Sample], method: Method, context: ContextPolicy, joins_cells: bool
) -> tuple[int, Callable[[int], TextTokenizer]]:
  """Returns the number of text tokens, and a function from their first id to their tokenizer."""
  if any(sample.task.is_free_form for sample in samples):
    trues = (sample.task.true_episode(x) for sample in samples for x in sample.problems)
    backend = text.learn_bpe(words_of(x) for true in trues for x in method.episode(true).parts)
    return backend.get_vocab_size(), functools.partial(text.BPETokenizer, backend)
  each = (_learn_pieces(sample, method, context, joins_cells) for sample in samples)
  pieces = sorted(set().union(*each))
  return len(pieces), functools.partial(text.PieceTokenizer, pieces)


def _learn_pieces(
  sample: Sample, method: Method, context: ContextPolicy, joins_cells: bool
) -> list[str]:
  """Returns the sentences, words and characters that spell one source's texts."""
  task, problems = sample.task, [*sample.every_problem, *sample.source.validation]
  trues = map(task.true_episode, problems)
  if task.lists_actions and not contexts.sees_prompt(context, sample.typical_episode(method)):
    return text.learn_words(words_of(x) for true in trues for x in method.episode(true).trace)
  texts = task.stock_texts()
  for problem, true in zip(problems, trues, strict=True):
    texts += [words_of(true.parts[-1]), *problem.captions, *_own_words(method.episode(true), true)]
  if not task.wording.actions:  # Any sentence is an action.
    free = ([task.prompt_text(x.actions), *task.step_texts(x.executed)] for x in problems)
    words = text.learn_words([*itertools.chain.from_iterable(free), *texts])
    return [*words, *text.learn_pieces([task.prompt_text([""] * task.max_actions)])]
  pieces = text.learn_pieces(texts, splits_numbers=task.counts_in_captions)
  if joins_cells:
    pieces += text.sentences_with_cells(texts)
  if task.wording.needs_mission:
    pieces += text.learn_single_words(problem.mission for problem in problems)
  if task.counts_in_captions:
    pieces += string.printable  # The sample may lack a rare total or ending.
  return pieces


def _own_words(episode: Episode, true: Episode) -> list[str]:
  """Returns a method's one response, or those of its steps' words that are not the task's."""
  counted = "".join(map(words_of, true.trace)) if len(episode.trace) > 1 else ""
  return [words for words in map(words_of, episode.trace) if words not in counted]
