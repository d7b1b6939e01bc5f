"""The batch of each training step. It depends on the seed and the step alone, so runs resume."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Generator, Iterable, Sequence
from typing import Protocol

import numpy as np
from tqdm.auto import tqdm

from mvot_jax.data.code_cache import CodeCache
from mvot_jax.data.source import Source
from mvot_jax.episode import Episode, Image, Text
from mvot_jax.options import Options, option
from mvot_jax.sequences.batch import Batch, pad, round_up
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import (
  Row,
  TreeShape,
  covering_shape,
  group_steps,
  make_row,
  split_steps,
  without_words,
)
from mvot_jax.splits import spread
from mvot_jax.tokenizers.codec import Codes

_POOL_BATCHES = 16  # Rows are drawn for this many batches at once, and grouped by shape.
_SURVEYED_ROWS = 512


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings(Options):
  """The size of a batch, for any objective."""

  batch_size: int = option(8, "Rows (trunks) in a batch.", at_least=1, at_most=2**20)
  branches: int = option(2, "Steps of the trace that a row teaches.", at_least=1, at_most=10**4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowSettings(BatchSettings):
  """How supervised training makes a row of an episode."""

  sample_branches: bool = option(True, "Pick a row's branches at random; else use all of --data's.")
  ending_share: float = option(0.0, "Chance that one such pick is made the ending.", at_least=0)
  hide_frames: float = option(0.0, "For interleaved: share of rows with no frames.", at_least=0)
  hide_words: float = option(0.0, "Share of rows with no text, to learn --guidance.", at_least=0)
  swap_first_frame: float = option(
    0.0, "Share of rows that get a later frame as their first.", at_least=0
  )
  change_weight: float = option(10.0, "Loss weight of words and of codes that change.", at_least=0)
  round_trips: int = option(
    0, "The most tokenizer round trips of an input frame.", at_least=0, at_most=10**4
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    if max(self.hide_frames, self.hide_words, self.ending_share) > 1:
      raise ValueError("hide_frames, hide_words and ending_share are shares, of at most 1")
    if self.swap_first_frame > 1:
      raise ValueError("swap_first_frame is a share, of at most 1")


@dataclasses.dataclass(frozen=True)
class _Plan:
  """A row before its frames are encoded, which is the costly part."""

  episode: Episode
  steps: Sequence[int]
  round_trips: Sequence[int] | None  # For each frame.
  shows_words: bool
  sketch: Row  # It has the real row's shape, and blank frames unless it is that row.
  is_encoded: bool


class _PictureError(ValueError):
  """A picture that cannot be drawn or encoded is a fault, and no reason to skip its problem."""


class Batches:
  """Every host plans whole batches, but fills in the frames of `own_rows` only.

  Frames are encoded through `cache`, or else one by one. A fresh problem that has over `positions`
  tokens, or that the tokenizers cannot spell, is skipped.

  Attributes:
    skipped: For the first batch of a pool, the causes of what was skipped while drawing the pool.
  """

  def __init__(
    self,
    source: Source,
    processor: Processor,
    settings: RowSettings,
    seed: int,
    own_rows: Collection[int] | None = None,
    cache: CodeCache | None = None,
    positions: float = math.inf,
  ):
    self._cache, self._positions, self.skipped = cache, positions, dict[int, list[str]]()
    self._source, self._processor, self._settings, self._seed = source, processor, settings, seed
    self._own_rows = range(settings.batch_size) if own_rows is None else own_rows
    # If every frame of a pool is encoded here anyway, each row need be built only once.
    self._encodes_pools = not cache and len(self._own_rows) == settings.batch_size
    if not source.stored and not settings.sample_branches:
      raise ValueError("fresh, mixed and streamed problems need sample_branches")
    if settings.swap_first_frame:
      for task in processor.tasks.values():
        task.check_frames_are_states("swap_first_frame")
      if processor.is_causal or not processor.draws:
        raise ValueError(
          "swap_first_frame is for a method that draws states, and sees only the latest"
        )
    self._episodes = list(map(processor.episode, source.stored))
    self._parts = [(episode, steps) for episode in self._episodes for steps in self._split(episode)]
    self._pool = functools.lru_cache(1)(self._make_pool)
    self._epoch_order = functools.lru_cache(2)(
      lambda epoch: np.random.default_rng([seed, 1, epoch]).permutation(len(self._parts))
    )
    surveyed = [plan.sketch for plan in self._plans(0, source.limit_count(_SURVEYED_ROWS))]
    self.tokens_per_row = float(np.mean([row.count_tokens() for row in surveyed]))
    self._padding = padding_for(processor, [row.shape() for row in surveyed])

  @property
  def rows_per_epoch(self) -> int:
    """Zero for fresh problems."""
    return self._source.streamed_rows or len(self._parts)

  def __getitem__(self, index: int) -> Batch:
    pool, place = divmod(index, _POOL_BATCHES)
    plans = self._pool(pool)[place]
    return self._batch(plans, self._shape_for(plans))

  def stream(self, numbers: range) -> Generator[tuple[int, Batch], None, None]:
    """Yields each number with its batch, made ahead of its turn. An error waits for its own."""
    if not self._cache:
      import grain  # Only a command's run needs it.

      made = grain.MapDataset.source(numbers).map(lambda number: (number, self[number]))
      ahead = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_POOL_BATCHES)
      with contextlib.closing(iter(made.to_iter_dataset(ahead))) as batches:
        yield from batches
      return
    # No thread: hosts must start their devices' programs in the same order.
    for pool, group in itertools.groupby(numbers, lambda number: number // _POOL_BATCHES):
      coming = list(group)
      self._encode(plan for n in coming for plan in self._pool(pool)[n % _POOL_BATCHES])
      yield from ((number, self[number]) for number in coming)

  def encode_all(self) -> None:
    """Reads every stored frame now, so that a bad file stops the run before it starts."""
    for episode in tqdm(self._episodes, "encoding", leave=False, disable=None):
      for part in episode.parts:
        if isinstance(part, Image):
          self._processor.training_codes(part)

  def validation(self, max_rows: int) -> list[Batch]:
    """Rows of the validation problems, with clean frames, in batches of one shape."""
    rng, size = np.random.default_rng(0), self._settings.batch_size
    plans = []
    for problem in spread(self._source.validation, max_rows):
      with contextlib.suppress(ValueError):  # A fresh one. Stored ones have been checked.
        plans.append(self._plan(self._processor.episode(problem), None, rng, max_round_trips=0))
    if not plans:  # Small data may have none. The last checkpoint is then the model.
      return []
    self._encode(plans)
    shape = self._shape_for(plans)
    return [self._batch(plans[start : start + size], shape) for start in range(0, len(plans), size)]

  def _encode(self, plans: Iterable[_Plan]) -> None:
    """Has the cache encode the frames that these rows will ask for."""
    if not self._cache:
      return
    wanted: list[tuple[Image, int]] = []

    def note(image: Image, round_trips: int) -> Codes:
      wanted.append((image, round_trips))
      return self._processor.blank_codes(image)

    for plan in plans:
      weight = self._settings.change_weight
      make_row(self._processor, plan.episode, plan.steps, weight, plan.round_trips, note)
    self._cache.encode(wanted)

  def _split(self, episode: Episode) -> Sequence[range | None]:
    """The steps of each row that an episode makes in an epoch; None for a random choice."""
    if self._settings.sample_branches or self._processor.is_causal:
      return [None]
    return split_steps(len(group_steps(episode)), self._settings.branches)

  def _plans(self, first: int, count: int, skipped: list[str] | None = None) -> list[_Plan]:
    rng, trips = np.random.default_rng([self._seed, 0, first]), self._settings.round_trips
    encodes = self._encodes_pools and skipped is not None
    if not self._source.stored:
      return self._fresh_plans(first, count, rng, skipped, encodes)
    places = (divmod(index, len(self._parts)) for index in range(first, first + count))
    parts = (self._parts[self._epoch_order(epoch)[at]] for epoch, at in places)
    return [self._plan(episode, steps, rng, trips, encodes) for episode, steps in parts]

  def _fresh_plans(
    self, first: int, count: int, rng: np.random.Generator, skipped: list[str] | None, encodes: bool
  ) -> list[_Plan]:
    """With no list for what is skipped, as in the survey before step 1, it may give up."""
    plans: list[_Plan] = []
    source = self._source if skipped is None else self._source.stage_at_row(first)
    problems, causes = source.read(rng, first), [] if skipped is None else skipped
    most = count * self._source.max_skips_per_row
    while len(plans) < count:
      problem = next(problems)
      try:
        plans.append(
          self._plan(
            self._processor.episode(problem), None, rng, self._settings.round_trips, encodes
          )
        )
      except _PictureError:
        raise
      except ValueError as error:
        causes.append(f"{problem.place}: {error}" if problem.place else str(error))
        if skipped is None and len(causes) > most:
          raise ValueError(f"most problems cannot be trained on: {causes[-1]}") from error
    return plans

  def _plan(
    self,
    episode: Episode,
    steps: Sequence[int] | None,
    rng: np.random.Generator,
    max_round_trips: int,
    encodes: bool = False,
  ) -> _Plan:
    if not (count := len(group_steps(episode))):
      raise ValueError(f"{self._processor.method.name} generates nothing, so has nothing to learn")
    steps = steps or self._sampled_steps(count, rng)
    trips = rng.integers(max_round_trips + 1, size=count).tolist() if max_round_trips else None
    if _happens(self._settings.hide_frames, rng):
      episode = _without_given_frames(episode)
    if _happens(self._settings.swap_first_frame, rng) and 0 not in steps:
      episode = _with_another_first_frame(episode, rng)
    shows_words = not _happens(self._settings.hide_words, rng)
    weight, codes = (
      (self._settings.change_weight, self._codes) if encodes else (1, self._processor.blank_codes)
    )
    sketch = make_row(self._processor, episode, steps, weight, trips, codes)
    if (needed := sketch.count_positions()) > self._positions:
      raise ValueError(f"a row needs {needed} positions; the model has {self._positions}")
    return _Plan(episode, steps, trips, shows_words, sketch, encodes)

  def _codes(self, image: Image, round_trips: int) -> Codes:
    try:
      encode = self._cache.codes if self._cache else self._processor.training_codes
      return encode(image, round_trips)
    except ValueError as error:
      raise _PictureError(str(error)) from error

  def _sampled_steps(self, count: int, rng: np.random.Generator) -> list[int]:
    steps = rng.permutation(count)[: self._settings.branches]
    if _happens(self._settings.ending_share, rng) and count - 1 not in steps:
      steps[0] = count - 1
    return steps.tolist()

  def _make_pool(self, pool: int) -> list[list[_Plan]]:
    size = self._settings.batch_size
    skipped = self.skipped[pool * _POOL_BATCHES] = []
    plans = self._plans(pool * _POOL_BATCHES * size, _POOL_BATCHES * size, skipped)
    lengths = self._padding.lengths
    plans.sort(key=lambda plan: (self._branches(plan), *lengths(plan.sketch.shape()).values()))
    order = np.random.default_rng([self._seed, 2, pool]).permutation(_POOL_BATCHES)
    return [plans[index * size : (index + 1) * size] for index in order]

  def _batch(self, plans: Sequence[_Plan], shape: TreeShape) -> Batch:
    rows = [self._row(plan) if i in self._own_rows else plan.sketch for i, plan in enumerate(plans)]
    return pad(rows, shape, self._processor.vocabulary, self._settings.batch_size)

  def _row(self, plan: _Plan) -> Row:
    row, weight = plan.sketch, self._settings.change_weight
    if not plan.is_encoded:
      row = make_row(
        self._processor, plan.episode, plan.steps, weight, plan.round_trips, self._codes
      )
    return row if plan.shows_words else without_words(row, self._processor.vocabulary)

  def _shape_for(self, plans: Sequence[_Plan]) -> TreeShape:
    shape = covering_shape([self._padding.usual, *(plan.sketch.shape() for plan in plans)])
    branches = max(map(self._branches, plans))
    return dataclasses.replace(shape, **self._padding.batch_lengths(shape), branches=branches)

  def _branches(self, plan: _Plan) -> int:
    """Rows are split evenly, so nearly all have the most branches or one fewer: two shapes."""
    most, own = self._padding.usual.branches, len(plan.sketch.branches)
    is_short = own < most and not self._settings.sample_branches
    return most - 1 if is_short else max(most, own)


def _without_given_frames(episode: Episode) -> Episode:
  """Each leaves an empty part, as it does when sampling."""
  return episode.with_trace(
    Text(part.caption) if isinstance(part, Image) and not part.generated else part
    for part in episode.trace
  )


def _with_another_first_frame(episode: Episode, rng: np.random.Generator) -> Episode:
  """Or a model reads what has not moved yet from the prompt, and ignores its own drawing of it."""
  *words, first = episode.prompt
  later = [part for part in episode.trace if isinstance(part, Image)]
  if not (later and isinstance(first, Image)):
    return episode
  other = later[rng.integers(len(later))]
  swapped = dataclasses.replace(first, source=other.source, codes=other.codes)
  return dataclasses.replace(episode, parts=(*words, swapped, *episode.trace))


def _happens(chance: float, rng: np.random.Generator) -> bool:
  """A setting that is off draws nothing, so that it leaves the other draws as they were."""
  return bool(chance) and rng.random() < chance


_QUANTILES = (0.7, 1.0)
_FRAME_QUANTILES = (0.3, 0.6, 1.0)  # Where frames differ in size, which is most of a row.
_ROUNDING = 8
_LEAST_TEXT = 64


class Padding(Protocol):
  usual: TreeShape  # What every batch has, in the parts that do not vary.

  def lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the length that each varying part of a row needs. Rows are grouped by these."""

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the lengths of a batch whose rows all fit `shape`."""


def padding_for(processor: Processor, surveyed: Sequence[TreeShape]) -> Padding:
  if processor.has_free_form:
    return _ByDoubling(processor, surveyed)
  if processor.images.is_unpadded:
    return _ByNestedQuantiles(processor, surveyed)
  return _ByQuantiles(processor, surveyed)


class _ByQuantiles:
  def __init__(self, processor: Processor, surveyed: Sequence[TreeShape]):
    varying = ["words", "trunk"] if processor.is_causal else ["trunk"]
    varying += ["stem", "picture"] * processor.images.is_unpadded
    quantiles = _FRAME_QUANTILES if processor.images.is_unpadded else _QUANTILES
    self.usual = dataclasses.replace(covering_shape(surveyed), **dict.fromkeys(varying, 0))
    self._lengths = {
      part: np.quantile([getattr(shape, part) for shape in surveyed], quantiles) for part in varying
    }

  def lengths(self, shape: TreeShape) -> dict[str, int]:
    def padded(needed: int, lengths: np.ndarray) -> int:
      offered = (round_up(int(length), _ROUNDING) for length in lengths)
      return next((n for n in offered if n >= needed), round_up(needed, 8 * _ROUNDING))

    return {part: padded(getattr(shape, part), lengths) for part, lengths in self._lengths.items()}

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    return self.lengths(shape)


class _ByNestedQuantiles(_ByQuantiles):
  """For frames of several sizes. All the parts of a batch take the same quantile.

  That makes three shapes in place of nine. Compiling the others costs more than their padding.
  """

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    needed = self.lengths(shape)
    for quantile in zip(*self._lengths.values(), strict=True):
      rounded = (round_up(int(length), _ROUNDING) for length in quantile)
      offered = dict(zip(needed, rounded, strict=True))
      if all(needed[part] <= offered[part] for part in needed):
        return offered
    return {part: max(needed[part], offered[part]) for part in needed}


class _ByDoubling:
  """For free text, where one step may be a hundred times as long as another."""

  def __init__(self, processor: Processor, surveyed: Sequence[TreeShape]):
    most = covering_shape(surveyed)
    self.usual = TreeShape(trunk=0, branches=most.branches, stem=0, words=0, picture=0)
    self._frame = round_up(processor.frame_length + 2, _ROUNDING)
    self._has_stems, self._has_pictures = most.stem > 1, most.picture > 0

  def lengths(self, shape: TreeShape) -> dict[str, int]:
    # A picture's leaf starts with the words before it.
    words = _doubled(max(shape.words, shape.picture - self._frame), _LEAST_TEXT)
    stem = self._frame + _doubled(shape.stem - self._frame, _ROUNDING)
    return {
      "words": words,
      "trunk": _doubled(shape.trunk, _LEAST_TEXT + self._frame),
      "stem": stem if self._has_stems or shape.stem > 1 else 1,
      "picture": words + self._frame if self._has_pictures or shape.picture else 0,
    }

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    return self.lengths(shape)


def _doubled(needed: int, least: int) -> int:
  return least << (max(needed - 1, 0) // least).bit_length()
