"""The batch of each training step. It depends on the seed and the step alone, so runs resume."""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Generator, Iterable, Sequence

import numpy as np
from tqdm.auto import tqdm

from mvot_jax.data.code_cache import CodeCache
from mvot_jax.data.source import Source
from mvot_jax.episode import Episode, Image, Text
from mvot_jax.options import Options, option
from mvot_jax.sequences.batch import Batch, double_until, pad, round_up
from mvot_jax.sequences.processor import Processor, shared_prefix_length
from mvot_jax.sequences.revealing import with_revealed_codes
from mvot_jax.sequences.rows import (
  EncodeWithNoise,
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

_POOL_BATCHES = 16  # Rows are sampled for this many batches at once, and grouped by shape.
_SURVEYED_ROWS = 512  # The padded lengths are chosen from this many rows.
_QUANTILES = (0.7, 1.0)
# Frames are most of a row, so data with frames of several sizes gets one more padded length.
_FRAME_QUANTILES = (0.3, 0.6, 1.0)
_MAX_PACKED = 2**13  # Tokens in a usual batch. Every device reads all the keys of a packed one.
# Most refining passes begin just after a changed code, which a cut at random seldom does.
_REVEALS_TO_A_CHANGE = 0.7
_ROUNDING = 8
_MIN_TEXT_TOKENS = 64


@dataclasses.dataclass(frozen=True, kw_only=True)
class BatchSettings(Options):
  """The size of a batch, for any objective."""

  batch_size: int = option(8, "Rows (trunks) in a batch.", at_least=1, at_most=2**20)
  branches: int = option(2, "Steps of the trace that a row teaches.", at_least=1, at_most=10**4)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowSettings(BatchSettings):
  """The settings by which supervised training makes a row of an episode."""

  sample_branches: bool = option(True, "Pick a row's branches at random; else use all of --data's.")
  ending_share: float = option(0.0, "Chance that one such pick is made the ending.", at_least=0)
  hide_frames: float = option(0.0, "For interleaved: share of rows with no frames.", at_least=0)
  hide_words: float = option(0.0, "Share of rows with no text, to learn --guidance.", at_least=0)
  reveal_share: float = option(
    0.0, "Share of rows with new codes on the canvas, to learn --refine.", at_least=0, at_most=1
  )
  swap_first_frame: float = option(
    0.0, "Share of rows that get a later frame as their first.", at_least=0
  )
  change_weight: float = option(10.0, "Loss weight of words and of codes that change.", at_least=0)
  ending_weight: float = option(0.0, "That of the last words, if it is not the same.", at_least=0)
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
class _RowPlan:
  """The random choices for one row. They are made before the costly encoding of its frames."""

  episode: Episode
  steps: Sequence[int]
  round_trips: Sequence[int] | None  # One count for each frame.
  shows_words: bool
  revealed: tuple[float, bool] | None  # The arguments of `with_revealed_codes`.
  row: Row  # Its frames are blank unless `is_encoded`.
  is_encoded: bool


class _ImageError(ValueError):
  """An error in rendering or encoding an image. It stops the run, and is never skipped."""


class Batches:
  """A source's training batches, indexed by step.

  Every host plans whole batches, but encodes only the frames of `own_rows`, through `cache` if
  there is one. A fresh problem is skipped if it needs more than `positions` positions, or if its
  text cannot be tokenized. With `saves_tokens`, for a model on which a token takes long, small
  batches are packed: they have about as many tokens each, and are read end to end.

  Attributes:
    tokens_per_row: The mean number of tokens in a row, without padding.
    skipped: The causes of the skips in each pool, under the index of the pool's first batch.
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
    saves_tokens: bool = False,
  ):
    if not source.stored and not settings.sample_branches:
      raise ValueError("fresh, mixed and streamed problems need sample_branches")
    if settings.swap_first_frame:
      for task in processor.tasks.values():
        task.check_frames_are_states("swap_first_frame")
      if processor.is_causal or not processor.draws:
        raise ValueError(
          "swap_first_frame is for a method that draws states, and sees only the latest"
        )
    self._source, self._processor, self._settings, self._seed = source, processor, settings, seed
    self._cache, self._positions = cache, positions
    self._own_rows = range(settings.batch_size) if own_rows is None else own_rows
    # If this host encodes every frame of a pool anyway, each row need be built only once.
    self._encodes_pools = not cache and len(self._own_rows) == settings.batch_size
    self._episodes = [processor.episode(problem) for problem in source.stored]
    self._epoch_rows = [(x, steps) for x in self._episodes for steps in self._steps_per_row(x)]
    self._pool = functools.lru_cache(1)(self._make_pool)
    self._epoch_order = functools.lru_cache(2)(
      lambda epoch: np.random.default_rng([seed, 1, epoch]).permutation(len(self._epoch_rows))
    )
    surveyed = [plan.row for plan in self._plan_rows(0, source.limit_count(_SURVEYED_ROWS))]
    self.tokens_per_row = float(np.mean([row.count_tokens() for row in surveyed]))
    self._packs = (
      saves_tokens
      and self.tokens_per_row * settings.batch_size <= _MAX_PACKED
      and not processor.has_free_form
    )
    self._padding = choose_padding(processor, [row.shape() for row in surveyed], self._packs)
    self._opening = _shared_opening(surveyed, processor) if self._packs else []
    self.skipped = dict[int, list[str]]()

  @property
  def rows_per_epoch(self) -> int:
    """The number of rows in an epoch, which is 0 for fresh problems."""
    return self._source.streamed_rows or len(self._epoch_rows)

  def __getitem__(self, index: int) -> Batch:
    plans = self._batch_plans(index)
    return self._make_batch(plans, self._padded_shape(plans))

  def stream(self, indices: range) -> Generator[tuple[int, Batch], None, None]:
    """Yields each index with its prefetched batch. An error is raised when its batch is due."""
    if self._cache:  # No thread is used, as hosts must start their programs in the same order.
      for _, group in itertools.groupby(indices, lambda index: index // _POOL_BATCHES):
        in_pool = list(group)
        self._fill_cache(plan for index in in_pool for plan in self._batch_plans(index))
        yield from ((index, self[index]) for index in in_pool)
      return
    import grain  # Only a command's run needs it.

    dataset = grain.MapDataset.source(indices).map(lambda index: (index, self[index]))
    options = grain.ReadOptions(num_threads=1, prefetch_buffer_size=_POOL_BATCHES)
    with contextlib.closing(iter(dataset.to_iter_dataset(options))) as batches:
      yield from batches

  def encode_all(self) -> None:
    """Reads every stored frame now, so that a bad file stops the run before it starts."""
    for episode in tqdm(self._episodes, "encoding", leave=False, disable=None):
      for part in episode.parts:
        if isinstance(part, Image):
          self._processor.training_codes(part)

  def validation(self, max_rows: int) -> list[Batch]:
    """Returns batches of the validation problems, with clean frames and all of one shape."""
    rng = np.random.default_rng(0)
    plans = []
    for problem in spread(self._source.validation, max_rows):
      # Only a fresh problem can fail here, since stored ones have been checked.
      with contextlib.suppress(ValueError):
        plans.append(self._plan_row(self._processor.episode(problem), None, rng, max_round_trips=0))
    if not plans:  # Small data may have none. The last checkpoint is then the model.
      return []
    self._fill_cache(plans)
    shape, size = self._padded_shape(plans), self._settings.batch_size
    return [self._make_batch(plans[i : i + size], shape) for i in range(0, len(plans), size)]

  # Planning rows

  def _steps_per_row(self, episode: Episode) -> Sequence[range | None]:
    """Returns the steps of each row that an episode makes in an epoch; None picks at random."""
    if self._settings.sample_branches or self._processor.is_one_sequence:
      return [None]
    return split_steps(len(group_steps(episode)), self._settings.branches)

  def _batch_plans(self, index: int) -> list[_RowPlan]:
    """Returns the plans of the rows in one batch."""
    return self._pool(index // _POOL_BATCHES)[index % _POOL_BATCHES]

  def _make_pool(self, pool: int) -> list[list[_RowPlan]]:
    """Plans a pool's rows, and returns them as batches in random order.

    A padded batch gets rows of similar shape. Packed ones get long and short rows together.
    """
    size = self._settings.batch_size
    skipped = self.skipped[pool * _POOL_BATCHES] = []
    plans = self._plan_rows(pool * _POOL_BATCHES * size, _POOL_BATCHES * size, skipped)
    order = np.random.default_rng([self._seed, 2, pool]).permutation(_POOL_BATCHES)
    if self._packs:
      plans.sort(key=lambda plan: -plan.row.count_tokens())
      # The rows are dealt to the batches forward, then backward, and so on.
      turns = np.arange(len(plans)).reshape(size, _POOL_BATCHES)
      turns[1::2] = turns[1::2, ::-1]
      return [[plans[row] for row in turns[:, index]] for index in order]
    lengths = self._padding.row_lengths
    plans.sort(key=lambda plan: (self._padded_branches(plan), *lengths(plan.row.shape()).values()))
    return [plans[index * size : (index + 1) * size] for index in order]

  def _plan_rows(self, first: int, count: int, skipped: list[str] | None = None) -> list[_RowPlan]:
    """Plans `count` training rows from row `first` on, and adds the causes of skips to `skipped`.

    If `skipped` is None, the rows are the sample that chooses the padding before step 1. Then too
    many skips raise ValueError.
    """
    is_survey = skipped is None
    rng = np.random.default_rng([self._seed, 0, first])
    plan_row = functools.partial(
      self._plan_row,
      rng=rng,
      max_round_trips=self._settings.round_trips,
      encode=self._encodes_pools and not is_survey,
    )
    plans = list[_RowPlan]()
    if self._source.stored:
      for row in range(first, first + count):
        epoch, index = divmod(row, len(self._epoch_rows))
        plans.append(plan_row(*self._epoch_rows[self._epoch_order(epoch)[index]]))
      return plans
    source = self._source if is_survey else self._source.stage_at_row(first)
    problems = source.read(rng, first)
    causes = [] if skipped is None else skipped
    while len(plans) < count:
      problem = next(problems)
      try:
        plans.append(plan_row(self._processor.episode(problem), None))
      except _ImageError:
        raise
      except ValueError as error:
        causes.append(f"{problem.place}: {error}" if problem.place else str(error))
        if is_survey and len(causes) > count * source.max_skips_per_row:
          raise ValueError(f"most problems cannot be trained on: {causes[-1]}") from error
    return plans

  def _plan_row(
    self,
    episode: Episode,
    steps: Sequence[int] | None,
    rng: np.random.Generator,
    max_round_trips: int,
    encode: bool = False,
  ) -> _RowPlan:
    """Makes one row's random choices, and refuses a row that is too long for the model."""
    processor, settings = self._processor, self._settings
    count = len(group_steps(episode))
    if not count:
      raise ValueError(f"{processor.method.name} generates nothing, so has nothing to learn")
    steps = steps or self._sample_steps(count, rng)
    trips = rng.integers(max_round_trips + 1, size=count).tolist() if max_round_trips else None
    if _flip_coin(settings.hide_frames, rng):
      episode = _without_given_frames(episode)
    if _flip_coin(settings.swap_first_frame, rng) and 0 not in steps:
      episode = _swap_first_frame(episode, rng)
    shows_words = not _flip_coin(settings.hide_words, rng)
    revealed = None
    if _flip_coin(settings.reveal_share, rng):
      revealed = rng.random(), _flip_coin(_REVEALS_TO_A_CHANGE, rng)
    if encode:
      row = self._weighted_row(episode, steps, trips, self._encode_image)
    else:
      row = make_row(processor, episode, steps, 1, trips, processor.blank_codes)
    if (needed := row.count_positions()) > self._positions:
      raise ValueError(f"a row needs {needed} positions; the model has {self._positions}")
    return _RowPlan(episode, steps, trips, shows_words, revealed, row, encode)

  def _sample_steps(self, count: int, rng: np.random.Generator) -> list[int]:
    """Picks at random which of an episode's `count` steps become branches."""
    steps = rng.permutation(count)[: self._settings.branches]
    if _flip_coin(self._settings.ending_share, rng) and count - 1 not in steps:
      steps[0] = count - 1
    return steps.tolist()

  # Building the planned rows

  def _make_batch(self, plans: Sequence[_RowPlan], shape: TreeShape) -> Batch:
    rows = [self._build_row(x) if i in self._own_rows else x.row for i, x in enumerate(plans)]
    batch = pad(rows, shape, self._processor.vocabulary, self._settings.batch_size)
    if not self._packs:
      return batch
    # The plans decide this, as they are the same on every host and the rows are not.
    length = len(self._opening)
    is_shared = all(x.shows_words and x.row.trunk[:length] == self._opening for x in plans)
    return batch.packed(length if is_shared else 0)

  def _build_row(self, plan: _RowPlan, encode: EncodeWithNoise | None = None) -> Row:
    """Returns a plan's row with its frames encoded."""
    row = plan.row
    if not plan.is_encoded:
      encode = encode or self._encode_image
      row = self._weighted_row(plan.episode, plan.steps, plan.round_trips, encode)
    if plan.revealed:
      row = with_revealed_codes(row, self._processor.vocabulary, *plan.revealed)
    return row if plan.shows_words else without_words(row, self._processor.vocabulary)

  def _weighted_row(
    self,
    episode: Episode,
    steps: Sequence[int],
    round_trips: Sequence[int] | None,
    encode: EncodeWithNoise,
  ) -> Row:
    """Returns an episode's row with the run's loss weights."""
    change, ending = self._settings.change_weight, self._settings.ending_weight
    return make_row(self._processor, episode, steps, change, round_trips, encode, ending)

  def _encode_image(self, image: Image, round_trips: int) -> Codes:
    encode = self._cache.codes if self._cache else self._processor.training_codes
    try:
      return encode(image, round_trips)
    except ValueError as error:
      raise _ImageError(str(error)) from error

  def _fill_cache(self, plans: Iterable[_RowPlan]) -> None:
    """Makes the cache, if there is one, encode the frames that these rows will ask for."""
    if not self._cache:
      return
    requests = list[tuple[Image, int]]()

    def record_request(image: Image, round_trips: int) -> Codes:
      requests.append((image, round_trips))
      return self._processor.blank_codes(image)

    for plan in plans:
      self._build_row(plan, record_request)
    self._cache.encode(requests)

  def _padded_shape(self, plans: Sequence[_RowPlan]) -> TreeShape:
    """Returns the shape of the batch that holds these rows."""
    shape = covering_shape([self._padding.min_shape, *(plan.row.shape() for plan in plans)])
    branches = max(map(self._padded_branches, plans))
    return dataclasses.replace(shape, **self._padding.batch_lengths(shape), branches=branches)

  def _padded_branches(self, plan: _RowPlan) -> int:
    """Returns the number of branches that a row is padded to."""
    usual, own = self._padding.min_shape.branches, len(plan.row.branches)
    if own < usual and not self._settings.sample_branches:
      return usual - 1  # Episodes are split evenly, so nearly every short row has one fewer.
    return max(usual, own)


def _shared_opening(rows: Sequence[Row], processor: Processor) -> list[int]:
  """Returns the tokens that all the rows start with, up to a frame or a latent vector.

  A frame may not be encoded yet, and the same latent id stands for another vector in each row.
  """
  first = rows[0].trunk
  length = min(shared_prefix_length(first, row.trunk) for row in rows)
  begin, size = processor.vocabulary.begin_image, processor.vocabulary.size
  return list(itertools.takewhile(lambda token: token != begin and token < size, first[:length]))


def _without_given_frames(episode: Episode) -> Episode:
  """Returns the episode with a caption in place of each given frame, as it is when sampling."""
  return episode.with_trace(
    Text(part.caption) if isinstance(part, Image) and not part.generated else part
    for part in episode.trace
  )


def _swap_first_frame(episode: Episode, rng: np.random.Generator) -> Episode:
  """Returns the episode with a random later frame in its prompt.

  This stops a model from copying objects that have not moved from the prompt, so that it has to
  read its own latest frame.
  """
  *words, first = episode.prompt
  later = [part for part in episode.trace if isinstance(part, Image)]
  if not (later and isinstance(first, Image)):
    return episode
  other = later[rng.integers(len(later))]
  swapped = dataclasses.replace(first, source=other.source, codes=other.codes)
  return dataclasses.replace(episode, parts=(*words, swapped, *episode.trace))


def _flip_coin(probability: float, rng: np.random.Generator) -> bool:
  """Returns True with that probability. At 0 it leaves the state of `rng` unchanged."""
  return probability > 0 and rng.random() < probability


def choose_padding(
  processor: Processor, surveyed: Sequence[TreeShape], is_packed: bool = False
) -> "_QuantilePadding | _DoublingPadding":
  """Returns a rule that pads rows like the surveyed ones to few shapes, as each compiles once."""
  if processor.has_free_form:
    return _DoublingPadding(processor, surveyed)
  if is_packed:  # The model skips nearly all of its padding.
    return _QuantilePadding(processor, surveyed, [1.0], is_joint=True)
  if processor.images.is_unpadded:
    return _QuantilePadding(processor, surveyed, _FRAME_QUANTILES, is_joint=True)
  return _QuantilePadding(processor, surveyed, _QUANTILES, is_joint=False)


class _QuantilePadding:
  """A rule that pads each varying part of a row to a quantile of its surveyed lengths.

  With `is_joint`, all the parts of a batch take the same quantile. That makes far fewer shapes, and
  compiling the others would cost more than their padding does.

  Attributes:
    min_shape: The lengths that every batch has in the parts that do not vary, and 0 in the others.
  """

  def __init__(
    self,
    processor: Processor,
    surveyed: Sequence[TreeShape],
    quantiles: Sequence[float],
    is_joint: bool,
  ):
    self._is_joint = is_joint
    varying = ["words", "trunk"] if processor.is_one_sequence else ["trunk"]
    if processor.images.is_unpadded:
      varying += ["stem", "frame"]
    self.min_shape = dataclasses.replace(covering_shape(surveyed), **dict.fromkeys(varying, 0))
    self._choices = dict[str, list[int]]()
    for part in varying:
      lengths = np.quantile([getattr(shape, part) for shape in surveyed], quantiles)
      self._choices[part] = [round_up(int(length), _ROUNDING) for length in lengths]

  def row_lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the padded length of each varying part of a row. Rows are grouped by these."""
    lengths = {}
    for part, choices in self._choices.items():
      needed = getattr(shape, part)
      lengths[part] = next((n for n in choices if n >= needed), round_up(needed, 8 * _ROUNDING))
    return lengths

  def batch_lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the padded length of each varying part of a batch whose rows all fit `shape`."""
    needed = self.row_lengths(shape)
    if not self._is_joint:
      return needed
    for at_quantile in zip(*self._choices.values(), strict=True):
      lengths = dict(zip(self._choices, at_quantile, strict=True))
      if all(needed[part] <= lengths[part] for part in needed):
        return lengths
    return {part: max(needed[part], choices[-1]) for part, choices in self._choices.items()}


class _DoublingPadding:
  """A rule that pads to doubling lengths, for free text whose steps vary a hundredfold."""

  def __init__(self, processor: Processor, surveyed: Sequence[TreeShape]):
    self._largest = covering_shape(surveyed)
    self._frame_length = round_up(processor.frame_length + 2, _ROUNDING)
    self.min_shape = TreeShape(trunk=0, branches=self._largest.branches, stem=0, words=0, frame=0)

  def row_lengths(self, shape: TreeShape) -> dict[str, int]:
    """Returns the padded length of each part of a row: a least length, doubled until it fits."""
    # A frame's leaf starts with the words before it.
    words = double_until(max(shape.words, shape.frame - self._frame_length), _MIN_TEXT_TOKENS)
    stem = self._frame_length + double_until(shape.stem - self._frame_length, _ROUNDING)
    return {
      "words": words,
      "trunk": double_until(shape.trunk, _MIN_TEXT_TOKENS + self._frame_length),
      "stem": stem if self._largest.stem > 1 or shape.stem > 1 else 1,
      "frame": words + self._frame_length if self._largest.frame or shape.frame else 0,
    }

  batch_lengths = row_lengths
