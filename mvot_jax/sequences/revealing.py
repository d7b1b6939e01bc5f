"""A canvas that shows the codes which are settled, so that later codes can depend on them.

old frame   a  b  c  d
drawn       a  x  .  .     two codes are settled
canvas     PAD x  c  d     padding stands for a code that stays as it was
"""

import dataclasses
from collections.abc import Sequence

from mvot_jax.sequences.rows import Leaf, Row
from mvot_jax.tokenizers.vocabulary import Vocabulary


def revealed_canvas(canvas: Sequence[int], settled: Sequence[int], pad: int) -> list[int]:
  """Returns a canvas, with its markers, whose first cells show the settled codes' tokens."""
  begin, *rest = canvas
  shown = [pad if new == old else new for old, new in zip(rest, settled, strict=False)]
  return [begin, *shown, *rest[len(settled) :]]


def with_revealed_codes(
  row: Row, vocabulary: Vocabulary, share: float, of_changes: bool = False
) -> Row:
  """Returns the row with that share of each frame's codes on its canvas, and out of the loss.

  With `of_changes`, they end at the code by which that share of the frame's changes is made.
  """

  def reveal(leaf: Leaf) -> Leaf:
    if not leaf.opening:
      return leaf
    opening, weights = list(leaf.opening), list(leaf.weights)
    begin = len(opening) - 1 - opening[::-1].index(vocabulary.begin_image)
    # The token that a cell draws comes one place after the token that it reads.
    old, new = opening[begin + 1 : -1], leaf.tokens[begin + 2 :]
    changes = [index for index, code in enumerate(old) if code != new[index]]
    count = round(share * len(old))
    if of_changes and changes:
      count = 1 + changes[int(share * len(changes))]
    opening[begin:] = revealed_canvas(opening[begin:], new[:count], vocabulary.pad)
    weights[begin + 1 : begin + 1 + count] = [0.0] * count
    return Leaf(leaf.tokens, weights, opening)

  branches = [dataclasses.replace(branch, frame=reveal(branch.frame)) for branch in row.branches]
  return dataclasses.replace(row, branches=branches)
