"""An episode as a prefix tree: the paper's 2n + 1 training rows, with each shared prefix once.

trunk       prompt frame0 caption0  words1 caption1  words2 caption2 ...
branch k    frame(k-1) caption(k-1)            sees the trunk up to words(k-1); empty for k = 1
  leaf      SEP words(k) SEP                   after the last frame, the answer
  leaf      words(k) SEP frame(k) caption(k) SEP

That is the tree of MVoT with the latest frame in view. Any other follows from the contexts that
`Processor.context_tokens` gives. A token's position continues from its parent's, so a target has
the context and the position that it had when it was sampled. A causal episode is a single leaf.
"""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from mvot_jax.episode import Episode, Image, Latent, Text
from mvot_jax.sequences import contexts
from mvot_jax.sequences.processor import Encode, Processor, latent_vectors, shared_prefix_length
from mvot_jax.tokenizers.codec import Codes
from mvot_jax.tokenizers.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeShape:
  """The padded parts of a row, which lie in this order: the trunk, every stem, all leaves.

  A branch is a stem (the latest frame) and two leaves side by side: the words, then the picture.
  """

  trunk: int
  branches: int
  stem: int
  words: int
  picture: int

  @property
  def context(self) -> int:
    """The tokens before the leaves. They have no loss."""
    return self.trunk + self.branches * self.stem

  @property
  def leaves(self) -> int:
    return self.words + self.picture

  @property
  def length(self) -> int:
    return self.context + self.branches * self.leaves


@dataclasses.dataclass(frozen=True)
class Leaf:
  tokens: Sequence[int] = ()
  weights: Sequence[float] = ()  # Of predicting each token after the first.


@dataclasses.dataclass(frozen=True)
class Branch:
  fork: int
  stem: Sequence[int]
  words: Leaf = Leaf()
  picture: Leaf = Leaf()


@dataclasses.dataclass(frozen=True)
class Row:
  trunk: Sequence[int]
  branches: Sequence[Branch]
  vectors: Sequence[np.ndarray] = ()  # What the ids beyond the vocabulary stand for.

  def count_tokens(self) -> int:
    """How many the model reads, without padding."""
    parts = ((b.stem, b.words.weights, b.picture.weights) for b in self.branches)
    return len(self.trunk) + sum(len(part) for branch in parts for part in branch)

  def count_positions(self) -> int:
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


def group_steps(episode: Episode) -> list[list[int]]:
  """The indices of the generated parts, grouped as branches: words with the picture after them."""
  steps, parts = list[list[int]](), episode.parts
  for index, part in enumerate(parts):
    if not part.generated or (not isinstance(part, Latent) and part.cut_off and not part.ids):
      continue
    follows_words = steps[-1:] == [[index - 1]] and isinstance(parts[index - 1], Text)
    if follows_words and not isinstance(part, Text):
      steps[-1].append(index)
    else:
      steps.append([index])
  return steps


def split_steps(count: int, most: int) -> list[range]:
  """Shares `count` steps out evenly among the fewest rows that have at most `most` branches."""
  rows = -(-count // most)
  return [range(row * count // rows, (row + 1) * count // rows) for row in range(rows)]


def make_rows(
  processor: Processor, episode: Episode, branches: int, codes: Callable[[Image, int], Codes]
) -> list[Row]:
  """Returns rows of at most so many branches, which together have each of its targets once."""
  count = len(group_steps(episode))
  if count <= branches or _is_one_leaf(processor, episode):
    return [make_row(processor, episode, codes=codes)]
  return [
    make_row(processor, episode, steps, codes=codes) for steps in split_steps(count, branches)
  ]


def make_row(
  processor: Processor,
  episode: Episode,
  steps: Sequence[int] | None = None,
  change_weight: float = 1.0,
  round_trips: Sequence[int] | None = None,
  codes: Callable[[Image, int], Codes] | None = None,
) -> Row:
  """Builds the branches of `steps`, which count from 0; by default, of all.

  Words, and codes that differ from the previous frame's, have weight `change_weight`. A frame that
  the model reads has made its `round_trips` through the tokenizer; one that it must draw is clean.
  """
  turns, sep, encode = group_steps(episode), processor.vocabulary.sep, codes or processor.codes
  is_causal = _is_one_leaf(processor, episode)
  if not turns:
    return Row([processor.vocabulary.bos], [Branch(1, ())])

  def clean(image: Image) -> Codes:
    return encode(image, 0)

  def worn(image: Image) -> Codes:
    # In a causal row a target is also the next one's context, so it must stay clean.
    if not round_trips or (is_causal and image.step != 0):
      return clean(image)
    return encode(image, round_trips[(image.step or 0) % len(round_trips)])

  def context(index: int) -> list[int]:
    return processor.context_tokens(episode.before(index), worn)

  def leaf(index: int, before: Sequence[int] = ()) -> Leaf:
    target, weights = _target(processor, episode, index, change_weight, clean)
    return Leaf([*before, sep, *target], [*[0.0] * len(before), *weights])

  def branch(indices: Sequence[int]) -> Branch:
    seen = list(map(context, indices))
    shared = shared_prefix_length(seen[0], seen[-1])
    fork, leaves = shared_prefix_length(trunk, seen[0][:shared]), {}
    for index, tokens in zip(indices, seen, strict=True):
      name = "words" if isinstance(episode.parts[index], Text) else "picture"
      leaves[name] = leaf(index, tokens[shared:])
    return Branch(fork, seen[0][fork:shared], **leaves)

  if is_causal:
    first, *later = (index for step in turns for index in step)
    trunk, chain = context(first), leaf(first)
    for index in later:  # Its context is the chain so far, and perhaps some given parts.
      more = leaf(index, context(index)[len(trunk) + len(chain.weights) :])
      chain = Leaf([*chain.tokens[:-1], *more.tokens], [*chain.weights, *more.weights])
    return Row(trunk, [Branch(len(trunk), (), chain)], latent_vectors(episode))
  chosen = turns if steps is None else [turns[step] for step in steps]
  trunk = _trunk(processor, episode.before(max(chosen)[0]), worn)
  return Row(trunk, list(map(branch, chosen)), latent_vectors(episode))


def _is_one_leaf(processor: Processor, episode: Episode) -> bool:
  return processor.is_causal and contexts.is_causal(processor.context, episode)


def _trunk(processor: Processor, episode: Episode, encode: Encode) -> list[int]:
  """What earlier steps may share with the next one: its context, up to the first later picture."""
  seen = contexts.apply_policy(processor.context, episode) if processor.sees_prompt else ()
  pictures = [index for index, item in enumerate(seen) if isinstance(item, Image | Latent)]
  given = sum(not isinstance(part, Text) for part in episode.prompt)
  end = next(iter(pictures[given:]), len(seen))
  return [processor.vocabulary.bos, *processor.tokens(seen[:end], episode, encode)]


def _target(
  processor: Processor, episode: Episode, index: int, change_weight: float, encode: Encode
) -> tuple[list[int], list[float]]:
  """A generated part's tokens with their closing separator, and the weight of each."""
  part, sep = episode.parts[index], processor.vocabulary.sep
  tokens = processor.tokens([part], episode, encode)
  if isinstance(part, Latent):  # Its length is fixed, so the model does not choose to close it.
    return [*tokens, sep], [*[1.0] * len(tokens), 0.0]
  weights = [change_weight] * len(tokens)
  earlier = (each for each in episode.parts[:index][::-1] if isinstance(each, Image))
  if isinstance(part, Image) and change_weight != 1 and (last := next(earlier, None)):
    pairs = zip(processor.image_format.tokens(encode(last)), tokens, strict=False)
    frame = [1.0 if before == after else change_weight for before, after in pairs]
    weights[: len(frame)] = frame
  if part.cut_off:
    return tokens, weights
  return [*tokens, sep], [*weights, change_weight if isinstance(part, Text) else 1.0]


def without_words(row: Row, vocabulary: Vocabulary) -> Row:
  """Pads out the text, which is then no target either: guidance's unconditional context."""

  def blanked(tokens: Sequence[int]) -> list[int]:
    return np.where(vocabulary.is_text(np.array(tokens)), vocabulary.pad, tokens).tolist()

  def leaf(old: Leaf) -> Leaf:
    weights = np.where(vocabulary.is_text(np.array(old.tokens[1:])), 0.0, old.weights)
    return Leaf(blanked(old.tokens), weights.tolist())

  branches = [Branch(b.fork, blanked(b.stem), leaf(b.words), leaf(b.picture)) for b in row.branches]
  return Row(blanked(row.trunk), branches, row.vectors)


def covering_shape(shapes: Sequence[TreeShape]) -> TreeShape:
  parts = (field.name for field in dataclasses.fields(TreeShape))
  return TreeShape(**{part: max(getattr(shape, part) for shape in shapes) for part in parts})
