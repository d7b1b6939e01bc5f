"""The batch of each training step. It depends on the seed and the step alone, so runs resume."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence

import numpy as np
from tqdm.auto import tqdm

from mvot_jax.data.codec import Codec, Example
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.rows import Batch, Row, covering_shape, make_row, pack
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.sampling import spread
from mvot_jax.model.attention import TreeShape

_POOL_BATCHES = 16  # Rows are drawn for this many batches at once, and grouped by trunk length.
_SURVEYED_ROWS = 512
_TRUNK_QUANTILES = (0.7, 1.0)  # Each trunk length compiles once, and cuts padding.
_ROUNDING = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowSettings:
  batch_size: int
  branches: int
  sample_branches: bool
  change_weight: float


class Batches:
  def __init__(self, corpus: Corpus, codec: Codec, settings: RowSettings, seed: int):
    self._corpus, self._codec, self._settings, self._seed = corpus, codec, settings, seed
    self._parts: list[tuple[Example, range | None]] = []
    if not callable(corpus.train):
      self._parts = self._encode(corpus.train, sample=settings.sample_branches)
    elif not settings.sample_branches:
      raise ValueError("fresh problems need sample_branches; give --data to use every branch")
    self._pool = functools.lru_cache(1)(self._make_pool)
    self._epoch_order = functools.lru_cache(2)(
      lambda epoch: np.random.default_rng([seed, 1, epoch]).permutation(len(self._parts))
    )
    shapes = [row.shape() for row in self._rows(0, _SURVEYED_ROWS)]
    self._usual = dataclasses.replace(covering_shape(shapes), branches=settings.branches)
    lengths = np.quantile([shape.trunk for shape in shapes], _TRUNK_QUANTILES)
    self._trunk_lengths = [_rounded_up(int(length), _ROUNDING) for length in lengths]

  def __getitem__(self, step: int) -> Batch:
    pool, index = divmod(step, _POOL_BATCHES)
    return self._pool(pool)[index]

  def validation(self, max_rows: int) -> list[Batch]:
    """Rows of the validation problems, in batches of one shape."""
    rng, size = np.random.default_rng(0), self._settings.batch_size
    examples = map(self._codec.example, spread(self._corpus.validation, max_rows))
    rows = [self._row(example, None, rng) for example in examples]
    shape = self._shape_for(rows)
    groups = (rows[start : start + size] for start in range(0, len(rows), size))
    return [pack(group, shape, self._codec.vocabulary, size) for group in groups]

  def _encode(
    self, problems: Sequence[Problem], sample: bool
  ) -> list[tuple[Example, range | None]]:
    """Reads every frame now, so that a bad file stops the run before it starts."""
    parts: list[tuple[Example, range | None]] = []
    for problem in tqdm(problems, "encoding", leave=False, disable=None):
      example, count = self._codec.example(problem), len(problem.frames)
      for index in range(count):
        example.frame(index)
      starts = range(0, count, self._settings.branches)
      chunks = [range(start, min(start + starts.step, count)) for start in starts]
      parts += [(example, None)] if sample else [(example, chunk) for chunk in chunks]
    return parts

  def _rows(self, first: int, count: int) -> list[Row]:
    rng = np.random.default_rng([self._seed, 0, first])
    if callable(self._corpus.train):
      problems = itertools.islice(self._corpus.shuffled(rng), count)
      return [self._row(self._codec.example(problem), None, rng) for problem in problems]
    places = (divmod(index, len(self._parts)) for index in range(first, first + count))
    parts = (self._parts[self._epoch_order(epoch)[at]] for epoch, at in places)
    return [self._row(example, steps, rng) for example, steps in parts]

  def _row(self, example: Example, steps: Sequence[int] | None, rng: np.random.Generator) -> Row:
    steps = steps or rng.permutation(len(example.words))[: self._settings.branches].tolist()
    return make_row(example, steps, self._codec.vocabulary.sep, self._settings.change_weight)

  def _make_pool(self, pool: int) -> list[Batch]:
    size = self._settings.batch_size
    rows = self._rows(pool * _POOL_BATCHES * size, _POOL_BATCHES * size)
    rows.sort(key=lambda row: self._trunk_length(len(row.trunk)))
    order = np.random.default_rng([self._seed, 2, pool]).permutation(_POOL_BATCHES)
    groups = (rows[index * size : (index + 1) * size] for index in order)
    return [pack(group, self._shape_for(group), self._codec.vocabulary) for group in groups]

  def _shape_for(self, rows: Sequence[Row]) -> TreeShape:
    shapes = [dataclasses.replace(self._usual, trunk=0), *(row.shape() for row in rows)]
    shape = covering_shape(shapes)
    return dataclasses.replace(shape, trunk=self._trunk_length(shape.trunk))

  def _trunk_length(self, needed: int) -> int:
    fitting = (length for length in self._trunk_lengths if length >= needed)
    return next(fitting, _rounded_up(needed, 8 * _ROUNDING))


def _rounded_up(value: int, multiple: int) -> int:
  return -(-value // multiple) * multiple
