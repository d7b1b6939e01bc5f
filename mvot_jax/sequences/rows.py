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

from mvot_jax.episode import Episode, Image, Latent, Text, last_image
from mvot_jax.sequences import contexts
from mvot_jax.sequences.processor import Encode, Processor, latent_vectors, shared_prefix_length
from mvot_jax.tokenizers.codec import Codes
from mvot_jax.tokenizers.vocabulary import Vocabulary

EncodeWithNoise = Callable[[Image, int], Codes]  # An image's codes after so many round trips.


@dataclasses.dataclass(frozen=True, kw_only=True)
class TreeShape:
  """The padded lengths of a row's parts, which lie in this order: trunk, all stems, all leaves.

  A branch is a stem (the latest frame) and two leaves side by side: the words, then the new frame.
  """

  trunk: int
  branches: int
  stem: int
  words: int
  frame: int

  @property
  def context(self) -> int:
    """The number of tokens before the leaves. They have no loss."""
    return self.trunk + self.branches * self.stem

  @property
  def leaves(self) -> int:
    """The number of tokens in the two leaves of one branch."""
    return self.words + self.frame

  @property
  def length(self) -> int:
    """The number of tokens in the whole row."""
    return self.context + self.branches * self.leaves


@dataclasses.dataclass(frozen=True)
class Leaf:
  """Tokens to predict, with the loss weight of each one after the first.

  Attributes:
    opening: What the model reads in place of the first of `tokens`, if it draws on a canvas.
  """

  tokens: Sequence[int] = ()
  weights: Sequence[float] = ()
  opening: Sequence[int] = ()

  @property
  def inputs(self) -> Sequence[int]:
    """The token that the model reads at each target."""
    return [*self.opening, *self.tokens[len(self.opening) :]][: len(self.weights)]


@dataclasses.dataclass(frozen=True)
class Branch:
  """One step of a trace. It sees the trunk's first `fork` tokens, and its leaves see its stem."""

  fork: int
  stem: Sequence[int]
  words: Leaf = Leaf()
  frame: Leaf = Leaf()


@dataclasses.dataclass(frozen=True)
class Row:
  """An episode's prefix tree, before it is padded."""

  trunk: Sequence[int]
  branches: Sequence[Branch]
  vectors: Sequence[np.ndarray] = ()  # What the ids beyond the vocabulary stand for.

  def count_tokens(self) -> int:
    """Returns how many tokens the model reads, without padding."""
    lengths = (len(b.stem) + len(b.words.weights) + len(b.frame.weights) for b in self.branches)
    return len(self.trunk) + sum(lengths)

  def count_positions(self) -> int:
    """Returns the length of the longest path from the start of the trunk to the end of a leaf."""
    return max(
      branch.fork + len(branch.stem) + max(len(branch.words.weights), len(branch.frame.weights))
      for branch in self.branches
    )

  def shape(self) -> TreeShape:
    """Returns the smallest shape that holds this row."""
    return TreeShape(
      trunk=len(self.trunk),
      branches=len(self.branches),
      stem=max(1, *(len(branch.stem) for branch in self.branches)),
      words=max(len(branch.words.weights) for branch in self.branches),
      frame=max(len(branch.frame.weights) for branch in self.branches),
    )


def make_row(
  processor: Processor,
  episode: Episode,
  steps: Sequence[int] | None = None,
  change_weight: float = 1.0,
  round_trips: Sequence[int] | None = None,
  codes: EncodeWithNoise | None = None,
  ending_weight: float = 0.0,
) -> Row:
  """Returns an episode's prefix tree, with a branch for each of `steps`.

  Args:
    processor: Turns the episode's parts into tokens.
    episode: Its generated parts are the targets.
    steps: Indices into `group_steps(episode)`. By default, all of them.
    change_weight: The loss weight of words, and of codes that differ from the previous frame's.
    round_trips: For each frame, how often it goes through the tokenizer before the model reads it.
      A frame that the model must draw is always clean.
    codes: Encodes the images, in place of `processor.codes`.
    ending_weight: The loss weight of the words that end the episode. 0 is `change_weight`.
  """
  all_steps = group_steps(episode)
  if not all_steps:
    return Row([processor.vocabulary.bos], [Branch(1, ())])
  encode = codes or processor.codes
  is_single_leaf = _is_single_leaf(processor, episode)

  def clean_codes(image: Image) -> Codes:
    return encode(image, 0)

  def noisy_codes(image: Image) -> Codes:
    # In a single leaf a target is also the next one's context, so it must stay clean.
    if not round_trips or (is_single_leaf and image.step != 0):
      return clean_codes(image)
    return encode(image, round_trips[(image.step or 0) % len(round_trips)])

  def context_before(index: int) -> list[int]:
    return processor.context_tokens(episode.before(index), noisy_codes)

  def make_leaf(index: int, prefix: Sequence[int] = ()) -> Leaf:
    before, part = episode.before(index), episode.parts[index]
    is_ending = isinstance(part, Text) and index == len(episode.parts) - 1
    weight = ending_weight if is_ending and ending_weight else change_weight
    target, weights = _weighted_target(processor, episode, index, weight, clean_codes)
    given = [*prefix, *processor.part_opening(before)]
    canvas = processor.canvas_tokens(before, part, noisy_codes) if isinstance(part, Image) else []
    opening = [*given, *canvas] if canvas else ()
    return Leaf([*given, *target], [0.0] * (len(given) - 1) + weights, opening)

  def make_branch(indices: Sequence[int]) -> Branch:
    part_contexts = [context_before(index) for index in indices]
    stem_end = shared_prefix_length(part_contexts[0], part_contexts[-1])
    fork = shared_prefix_length(trunk, part_contexts[0][:stem_end])
    leaves = {}
    for index, context in zip(indices, part_contexts, strict=True):
      name = "words" if isinstance(episode.parts[index], Text) else "frame"
      leaves[name] = make_leaf(index, context[stem_end:])
    return Branch(fork, part_contexts[0][fork:stem_end], **leaves)

  if is_single_leaf:
    first, *later = (index for step in all_steps for index in step)
    trunk = context_before(first)
    leaf = make_leaf(first)
    for index in later:  # A later part's context is the leaf so far, and perhaps some given parts.
      more = make_leaf(index, context_before(index)[len(trunk) + len(leaf.weights) :])
      leaf = Leaf([*leaf.tokens[:-1], *more.tokens], [*leaf.weights, *more.weights])
    return Row(trunk, [Branch(len(trunk), (), leaf)], latent_vectors(episode))
  chosen = all_steps if steps is None else [all_steps[step] for step in steps]
  trunk = _trunk_tokens(processor, episode.before(max(chosen)[0]), noisy_codes)
  return Row(trunk, [make_branch(step) for step in chosen], latent_vectors(episode))


def make_rows(
  processor: Processor, episode: Episode, branches: int, codes: EncodeWithNoise
) -> list[Row]:
  """Returns rows of at most so many branches, which together have each target of the episode."""
  count = len(group_steps(episode))
  if count <= branches or _is_single_leaf(processor, episode):
    return [make_row(processor, episode, codes=codes)]
  groups = split_steps(count, branches)
  return [make_row(processor, episode, steps, codes=codes) for steps in groups]


def group_steps(episode: Episode) -> list[list[int]]:
  """Returns the indices of the generated parts by branch: a text with the frame that follows it."""
  steps = list[list[int]]()
  for index, part in enumerate(episode.parts):
    is_empty = not isinstance(part, Latent) and part.cut_off and not part.ids
    if is_empty or not part.generated:
      continue
    follows_text = steps and steps[-1] == [index - 1] and isinstance(episode.parts[index - 1], Text)
    if follows_text and not isinstance(part, Text):
      steps[-1].append(index)
    else:
      steps.append([index])
  return steps


def split_steps(count: int, max_branches: int) -> list[range]:
  """Shares `count` steps out evenly among the fewest rows that have at most so many branches."""
  rows = -(-count // max_branches)
  return [range(row * count // rows, (row + 1) * count // rows) for row in range(rows)]


def without_words(row: Row, vocabulary: Vocabulary) -> Row:
  """Returns the row with padding in place of its text: the unconditional context of guidance."""

  def mask(tokens: Sequence[int]) -> list[int]:
    return np.where(vocabulary.is_text(np.array(tokens)), vocabulary.pad, tokens).tolist()

  def mask_leaf(leaf: Leaf) -> Leaf:
    weights = np.where(vocabulary.is_text(np.array(leaf.tokens[1:])), 0.0, leaf.weights)
    return Leaf(mask(leaf.tokens), weights.tolist(), mask(leaf.opening))

  branches = [
    Branch(b.fork, mask(b.stem), mask_leaf(b.words), mask_leaf(b.frame)) for b in row.branches
  ]
  return Row(mask(row.trunk), branches, row.vectors)


def covering_shape(shapes: Sequence[TreeShape]) -> TreeShape:
  """Returns the smallest shape that holds each of `shapes`."""
  parts = (field.name for field in dataclasses.fields(TreeShape))
  return TreeShape(**{part: max(getattr(shape, part) for shape in shapes) for part in parts})


def _is_single_leaf(processor: Processor, episode: Episode) -> bool:
  """Returns whether the episode is one causal sequence, which needs no branches."""
  return processor.is_one_sequence and contexts.is_causal(processor.context, episode)


def _trunk_tokens(processor: Processor, episode: Episode, encode: Encode) -> list[int]:
  """Returns the context that follows `episode`, up to the first frame that is not the prompt's."""
  context = contexts.apply_policy(processor.context, episode) if processor.sees_prompt else ()
  frame_indices = [index for index, item in enumerate(context) if isinstance(item, Image | Latent)]
  in_prompt = sum(not isinstance(part, Text) for part in episode.prompt)
  end = frame_indices[in_prompt] if in_prompt < len(frame_indices) else len(context)
  return [*processor.vocabulary.opening, *processor.tokens(context[:end], episode, encode)]


def _weighted_target(
  processor: Processor, episode: Episode, index: int, change_weight: float, encode: Encode
) -> tuple[list[int], list[float]]:
  """Returns a generated part's tokens with their closing separator, and the weight of each."""
  part, sep = episode.parts[index], processor.vocabulary.sep
  tokens = processor.tokens([part], episode, encode)
  if isinstance(part, Latent):  # Its length is fixed, so the model does not choose to close it.
    return [*tokens, sep], [1.0] * len(tokens) + [0.0]
  if isinstance(part, Image) and not part.cut_off:
    frame = processor.image_format.drawn(encode(part))
    tokens[: len(frame)] = frame
  weights = [change_weight] * len(tokens)
  previous = last_image(episode.parts[:index])
  if isinstance(part, Image) and previous and change_weight != 1:
    pairs = zip(processor.image_format.drawn(encode(previous)), tokens, strict=False)
    frame_weights = [1.0 if before == after else change_weight for before, after in pairs]
    weights[: len(frame_weights)] = frame_weights
  if part.cut_off:
    return tokens, weights
  return [*tokens, sep], [*weights, change_weight if isinstance(part, Text) else 1.0]
