"""Refining passes for a frame that is drawn in parallel, where its codes depend on each other.

A pass keeps its codes up to the first that later ones may depend on: one that changes the frame, or
that the model was unsure of. The next pass sees those on its canvas, and draws the rest again.
Whether a code is kept never depends on a later code, so each is still a fair sample given the codes
before it.

Being unsure would not be enough. The loss's weight on changes makes a model nearly sure of each
change that is possible, though only one of them can happen.
"""

import dataclasses
import math

from mvot_jax.sampling.clients import Client, Reply, Request
from mvot_jax.sequences.revealing import revealed_canvas

_SURE = math.log(0.95)
_MARKERS = 2  # A reply on a canvas starts with both of them.


def draw_and_refine(request: Request, most_passes: int, pad: int) -> Client[Reply]:
  """Answers a request that has a canvas, and draws it again at most so many times.

  The reply's `log_probability` is the sum of its tokens', so it holds at a temperature of 0 or 1.
  """
  reply = yield request
  settled = _MARKERS
  for _ in range(most_passes):
    drawn = range(settled, min(len(request.canvas), len(reply.tokens)))
    choice = next((index for index in drawn if _is_choice(request, reply, index)), None)
    if choice is None:
      break
    settled = choice + 1
    canvas = revealed_canvas(request.canvas, reply.tokens[_MARKERS:settled], pad)
    again = yield dataclasses.replace(request, canvas=canvas)
    log_probs = [*reply.token_log_probs[:settled], *again.token_log_probs[settled:]]
    reply = Reply(
      tokens=[*reply.tokens[:settled], *again.tokens[settled:]],
      has_stopped=again.has_stopped,
      passes=reply.passes + again.passes,
      log_probability=sum(log_probs),
      token_log_probs=log_probs,
    )
  return reply


def _is_choice(request: Request, reply: Reply, index: int) -> bool:
  """Returns whether a reply's code differs from the one that it replaces, or was unsure."""
  return reply.tokens[index] != request.canvas[index - 1] or reply.token_log_probs[index] < _SURE
