"""Trunk-and-branch rows: the paper's 2n + 1 rows of an example, with each shared prefix once.

trunk       prompt frame0 caption0  words1 caption1  words2 caption2 ...
branch k    frame(k-1) caption(k-1)            sees the trunk up to words(k-1); empty for k = 1
  leaf      SEP words(k) SEP                   after the last frame, the answer
  leaf      words(k) SEP frame(k) caption(k) SEP

A token's position continues from its parent's, so a target has the context and the position that
it has in a row of its own. A trace with no frames, or with all of them in view, is a single leaf.
A streamed trace shares nothing: each branch is an action and the last state, with one leaf.
"""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from jaxtyping import Float, Int

from mvot_jax.model.attention import TreeShape
from mvot_jax.sequences.processor import Example, LastState, Processor, shared_prefix
from mvot_jax.tokenizers.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class _Leaf:
  tokens: Sequence[int] = ()
  weights: Sequence[float] = ()  # Of predicting each token after the first.


@dataclasses.dataclass(frozen=True)
class _Branch:
  fork: int
  stem: Sequence[int]
  words: _Leaf
  picture: _Leaf


@dataclasses.dataclass(frozen=True)
class Row:
  trunk: Sequence[int]
  branches: Sequence[_Branch]

  def tokens(self) -> int:
    """How many the model reads, without padding."""
    parts = ((b.stem, b.words.weights, b.picture.weights) for b in self.branches)
    return len(self.trunk) + sum(len(part) for branch in parts for part in branch)

  def positions(self) -> int:
    """The length of its longest path from the start of the trunk to the end of a leaf."""
    return max(
      branch.fork + len(branch.stem) + max(len(branch.words.weights), len(branch.picture.weights))
      for branch in self.branches
    )

  def shape(self) -> TreeShape:
    """The smallest shape that holds this row."""
    return TreeShape(
      trunk=len(self.trunk),
      branches=len(self.branches),
      stem=max(1, *(len(branch.stem) for branch in self.branches)),
      words=max(len(branch.words.weights) for branch in self.branches),
      picture=max(len(branch.picture.weights) for branch in self.branches),
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class Batch:
  """Padded rows. N counts a row's tokens, and L those of its leaves."""

  shape: TreeShape = dataclasses.field(metadata={"static": True})
  tokens: Int[np.ndarray, "B N"]
  positions: Int[np.ndarray, "B N"]
  forks: Int[np.ndarray, "B R"]
  stem_lengths: Int[np.ndarray, "B R"]
  targets: Int[np.ndarray, "B L"]
  weights: Float[np.ndarray, "B L"]  # Zero where there is no target.


def make_row(
  processor: Processor,
  example: Example,
  steps: Sequence[int],
  change_weight: float = 1.0,
  round_trips: Sequence[int] | None = None,
) -> Row:
  """Builds the branches of `steps`, which count from 0; the last of an example is its ending.

  Words, and codes that differ from the previous frame's, have weight `change_weight`. A frame that
  the model reads has made its `round_trips` through the tokenizer; one that it must draw is clean.
  """
  text, sep, trips = (
    processor.text,
    processor.vocabulary.sep,
    round_trips or [0] * len(example.words),
  )

  def frame(index: int, trips: int = 0) -> list[int]:
    is_shown = example.shows_frames or not index
    return processor.vocabulary.frame_tokens(example.codes(index, trips)) if is_shown else []

  def picture(step: int) -> tuple[list[int], list[float]]:
    """The frame and caption that follow a step's words, and their weights with the closing SEP."""
    after, caption = frame(step + 1), text.encode(example.captions[step + 1])
    if not processor.method.draws:
      return after, [0.0] * (len(after) + 1)
    weights = [1.0 if a == b else change_weight for a, b in zip(frame(step), after, strict=True)]
    return [*after, *caption], [*weights, *[change_weight] * len(caption), 1.0]

  def streamed(step: int) -> _Branch:
    seen = frame(step, trips[step]) if processor.method.draws else []
    last = LastState(processor.vocabulary.bos, seen, example.captions[step])
    stem = last.tokens(text, example.words[step])[1:]
    if processor.method.draws and step < len(example.words) - 1:
      target, weights = picture(step)
      return _Branch(1, stem, _Leaf(), _Leaf([sep, *target, sep], weights))
    words = text.encode(example.captions[step + 1])
    return _Branch(1, stem, _Leaf([sep, *words, sep], [change_weight] * (len(words) + 1)), _Leaf())

  if processor.method.is_streamed:
    return Row([processor.vocabulary.bos], [streamed(step) for step in steps])
  contexts = [processor.first_context(example.actions, example.codes(0, trips[0]))]
  if processor.method.context == "full":
    targets = []
    for step, words in enumerate(map(text.encode, example.words)):
      targets.append((words, [change_weight] * (len(words) + 1)))
      targets += [picture(step)] if step < len(example.words) - 1 else []
    return _causal_row(contexts[0].tokens(text), targets, sep)
  for step in range(1, max(steps) + 1):
    seen = frame(step, trips[step]) if step in steps else ()
    contexts.append(contexts[-1].after(example.words[step - 1], seen, example.captions[step]))
  last = contexts[-1]
  trunk = [*last.opening, *text.encode(last.earlier_text if max(steps) else last.later_text)]

  def branch(step: int) -> _Branch:
    words = text.encode(example.words[step])
    has_picture = processor.method.draws and step < len(example.words) - 1
    before_words = contexts[step].tokens(text)
    before_picture = contexts[step].tokens(text, example.words[step] if has_picture else "")
    shared = shared_prefix(before_words, before_picture)
    fork = shared_prefix(trunk, before_words[:shared])

    def leaf(context: Sequence[int], target: Sequence[int], weights: Sequence[float]) -> _Leaf:
      return _Leaf(
        [*context[shared:], sep, *target, sep], [*[0.0] * len(context[shared:]), *weights]
      )

    words_leaf = leaf(before_words, words, [change_weight] * (len(words) + 1))
    picture_leaf = leaf(before_picture, *picture(step)) if has_picture else _Leaf()
    return _Branch(fork, before_words[fork:shared], words_leaf, picture_leaf)

  return Row(trunk, [branch(step) for step in steps])


def _causal_row(
  trunk: Sequence[int], targets: Sequence[tuple[Sequence[int], Sequence[float]]], sep: int
) -> Row:
  """One leaf. Each target is also context for the next, so later frames make no round trips."""
  tokens = [sep, *(token for target, _ in targets for token in (*target, sep))]
  leaf = _Leaf(tokens, [weight for _, weights in targets for weight in weights])
  return Row(trunk, [_Branch(len(trunk), (), leaf, _Leaf())])


def without_words(row: Row, vocabulary: Vocabulary) -> Row:
  """Pads out the text, which is then no target either: the context that guidance steers from."""
  is_text = vocabulary.text_mask()

  def blanked(tokens: Sequence[int]) -> list[int]:
    return [vocabulary.pad if is_text[token] else token for token in tokens]

  def leaf(old: _Leaf) -> _Leaf:
    pairs = zip(old.tokens[1:], old.weights, strict=True)
    return _Leaf(
      blanked(old.tokens), [0.0 if is_text[token] else weight for token, weight in pairs]
    )

  branches = [
    _Branch(b.fork, blanked(b.stem), leaf(b.words), leaf(b.picture)) for b in row.branches
  ]
  return Row(blanked(row.trunk), branches)


def covering_shape(shapes: Sequence[TreeShape]) -> TreeShape:
  parts = (field.name for field in dataclasses.fields(TreeShape))
  return TreeShape(**{part: max(getattr(shape, part) for shape in shapes) for part in parts})


def pack(rows: Sequence[Row], shape: TreeShape, vocabulary: Vocabulary, count: int = 0) -> Batch:
  """Pads each row to `shape`, and adds empty rows up to `count`."""
  count, pad = max(count, len(rows)), vocabulary.pad
  trunks = np.full((count, shape.trunk), pad, np.int32)
  stems = np.full((count, shape.branches, shape.stem), pad, np.int32)
  leaves, targets = np.full((2, count, shape.branches, shape.leaves), pad, np.int32)
  weights = np.zeros(leaves.shape, np.float32)
  forks = np.ones((count, shape.branches), np.int32)  # Even an unused branch must see something.
  stem_lengths = np.zeros_like(forks)
  for b, row in enumerate(rows):
    trunks[b, : len(row.trunk)] = row.trunk
    for r, branch in enumerate(row.branches):
      forks[b, r], stem_lengths[b, r] = branch.fork, len(branch.stem)
      stems[b, r, : len(branch.stem)] = branch.stem
      for start, leaf in ((0, branch.words), (shape.words, branch.picture)):
        span = b, r, slice(start, start + len(leaf.weights))
        leaves[span], targets[span], weights[span] = leaf.tokens[:-1], leaf.tokens[1:], leaf.weights
  within_leaf = np.concatenate([np.arange(shape.words), np.arange(shape.picture)])

  def flat(*parts: np.ndarray) -> np.ndarray:
    return np.concatenate([part.reshape(count, -1) for part in parts], axis=1)

  return Batch(
    shape=shape,
    tokens=flat(trunks, stems, leaves),
    positions=flat(
      np.broadcast_to(np.arange(shape.trunk), trunks.shape),
      forks[..., None] + np.arange(shape.stem),
      (forks + stem_lengths)[..., None] + within_leaf,
    ).astype(np.int32),
    forks=forks,
    stem_lengths=stem_lengths,
    targets=flat(targets),
    weights=flat(weights),
  )
