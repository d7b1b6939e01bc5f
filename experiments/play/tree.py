"""A picture of a search's tree, in which depth runs to the right."""

import collections
import math
from collections.abc import Sequence

import numpy as np
from PIL import Image, ImageDraw

from mvot_jax.episode import Frame
from mvot_jax.sampling.node import Node

_WIDTH, _HEIGHT, _MARGIN = 1100, 300, 16  # In pixels.
_GREY, _BLUE, _GREEN, _RED = "#b4b9c2", "#4a6fa5", "#1a9850", "#d6604d"


def draw_tree(tree: Sequence[Node], path: Sequence[Node]) -> Frame:
  """Draws a dot for each node, with `path` in green.

  A node where the model ended the trace is red, and one whose frame was drawn before is hollow.
  """
  places, on_path = _lay_out(tree), set(path)
  image = Image.new("RGB", (_WIDTH, _HEIGHT), "white")
  draw = ImageDraw.Draw(image)
  radius = float(np.clip(60 / math.sqrt(len(places)), 2, 6))
  for node in sorted(tree, key=on_path.__contains__):
    assert node.parent
    colour, width = (_GREEN, 3) if node in on_path else (_GREY, 1)
    draw.line([places[node.parent], places[node]], colour, width)
  seen = set()
  for node in (tree[0].path[0], *tree):
    colour = _GREEN if node in on_path else _RED if node.is_terminal else _BLUE
    draw.circle(places[node], radius, "white" if node.key in seen else colour, colour)
    seen.add(node.key)
  return np.asarray(image)


def node_at(tree: Sequence[Node], x: float, y: float) -> Node:
  """Returns the node that `draw_tree` draws nearest to a pixel."""
  places = _lay_out(tree)
  return min(places, key=lambda node: math.dist(places[node], (x, y)))


def _lay_out(tree: Sequence[Node]) -> dict[Node, tuple[float, float]]:
  """Returns each node's pixel. Leaves are evenly spaced, and a parent lies among its children."""
  children = collections.defaultdict[Node | None, list[Node]](list)
  for node in tree:
    children[node.parent].append(node)
  stack, order = [tree[0].path[0]], []
  while stack:
    order.append(node := stack.pop())
    stack += children[node][::-1]
  leaves = [node for node in order if not children[node]]
  heights = {leaf: (number + 0.5) / len(leaves) for number, leaf in enumerate(leaves)}
  for node in reversed(order):
    if children[node]:
      heights[node] = (heights[children[node][0]] + heights[children[node][-1]]) / 2
  deepest, width, height = max(x.depth for x in tree), _WIDTH - 2 * _MARGIN, _HEIGHT - 2 * _MARGIN
  return {x: (_MARGIN + width * x.depth / deepest, _MARGIN + height * heights[x]) for x in order}
