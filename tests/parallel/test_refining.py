"""Refining passes: training and sampling must reveal codes alike, and samples must be fair."""

import collections
import dataclasses
import math

import jax
import numpy as np
import pytest

import mvot_jax
from mvot_jax.sampling.clients import Reply, Request
from mvot_jax.sampling.refining import draw_and_refine
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.revealing import with_revealed_codes
from mvot_jax.sequences.rows import make_row

PAD, BEGIN, END, EMPTY, WALKER = range(5)
CHANCES = [0.2, 0.0, 0.5, 0.3]  # That the one walker comes to each cell.


def ideal_reply(canvas, rng):
  """Draws each cell on its own, with its true chance given what the canvas reveals."""
  settled = [x for x in canvas[1:-1] if x != EMPTY]
  left = 0.0 if WALKER in settled else sum(CHANCES[len(settled) :])
  chances = [min(1, x / left) if left else 0.0 for x in CHANCES]
  codes = [WALKER if rng.random() < x else EMPTY for x in chances]
  log_probs = [math.log(x if c == WALKER else 1 - x) for c, x in zip(codes, chances, strict=True)]
  return Reply([BEGIN, END, *codes], True, 1, sum(log_probs), [0.0, 0.0, *log_probs, 0.0])


def draw(passes, rng):
  request = Request(context=[], grammar_states=range(7), canvas=[BEGIN, *[EMPTY] * 4, END])
  client, reply = draw_and_refine(request, passes, PAD), None
  try:
    while True:
      reply = ideal_reply(client.send(reply).canvas, rng)
  except StopIteration as ended:
    return ended.value


def test_an_ideal_model_draws_one_walker_with_its_true_chances():
  rng = np.random.default_rng(0)
  unrefined = [draw(0, rng).tokens.count(WALKER) for _ in range(2000)]
  assert unrefined.count(1) / 2000 == pytest.approx(0.47, abs=0.04)
  replies = [draw(2, rng) for _ in range(2000)]
  assert {reply.tokens.count(WALKER) for reply in replies} == {1}
  cells = [reply.tokens.index(WALKER) - 2 for reply in replies]
  counts = collections.Counter(cells)
  assert [counts[cell] / 2000 for cell in range(4)] == pytest.approx(CHANCES, abs=0.04)
  found = np.exp([reply.log_probability for reply in replies])
  np.testing.assert_allclose(found, np.take(CHANCES, cells))


@pytest.fixture(scope="module")
def lakes_of_3():
  return mvot_jax.draw_problems("frozenlake", 8, sizes=[3])


@pytest.fixture(scope="module")
def model(lakes_of_3):
  new = mvot_jax.new_model(lakes_of_3, width=16, heads=2, layers=2, draw="parallel")
  rng = np.random.default_rng(0)
  noisy = jax.tree.map(lambda x: x + 0.3 * rng.normal(size=x.shape).astype(x.dtype), new.params)
  return dataclasses.replace(new.with_params(noisy), priors=("reveal_share",))


def test_a_refining_pass_reads_what_a_training_row_does(model, lakes_of_3):
  """An untrained model is unsure of every code, so each pass settles one."""
  start = model.episode(lakes_of_3[0]).before(3)
  ((_, trace),) = model.generate([start], max_parts=1, temperature=1.0, refine=3)
  vocabulary, cells = model.processor.vocabulary, model.processor.frame_length - 2
  row = make_row(model.processor, trace.episode)
  rows = [with_revealed_codes(row, vocabulary, count / cells) for count in range(4)]
  batch = pad(rows, row.shape(), vocabulary)
  found = [x[w > 0] for x, w in zip(np.array(model.log_probs(batch)), batch.weights, strict=True)]
  expected = [found[0][0], found[1][0], found[2][0], *found[3]]
  np.testing.assert_allclose(trace.token_log_probs, expected, atol=1e-3)
  assert not np.allclose(trace.token_log_probs, found[0], atol=1e-2)


def test_codes_can_be_revealed_up_to_a_change(model, lakes_of_3):
  episode, vocabulary = model.episode(lakes_of_3[0]).before(4), model.processor.vocabulary
  old, new = (model.processor.codes(episode.parts[index]).ravel() for index in (1, 3))
  first, last = np.flatnonzero(old != new)
  for share, end in ((0.2, first), (0.9, last)):
    row = with_revealed_codes(make_row(model.processor, episode), vocabulary, share, True)
    canvas = np.array(row.branches[0].frame.opening[-1 - len(old) : -1]) - vocabulary.first_code
    assert canvas[end] == new[end] and np.array_equal(canvas[end + 1 :], old[end + 1 :])


def test_refining_is_refused_where_it_would_be_wrong(model, lakes_of_3):
  with pytest.raises(ValueError, match="trained with --draw=parallel --reveal_share"):
    dataclasses.replace(model, priors=()).solve(lakes_of_3[0], refine=2)
  with pytest.raises(ValueError, match="refine needs a temperature of 0 or 1"):
    model.solve_all(lakes_of_3, refine=2, temperature=0.5)


def test_revealing_needs_a_canvas(mvot_error, tmp_path):
  flags = {"task": "frozenlake", "reveal_share": 0.5, "out": tmp_path / "run"}
  assert "reveal_share is for --draw=parallel" in mvot_error("train", **flags)
