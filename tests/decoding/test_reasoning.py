import dataclasses

import numpy as np
import pytest

from mvot_jax.data.rows import make_row
from mvot_jax.decoding import reasoning
from mvot_jax.decoding.decoder import Decoder
from mvot_jax.model import sharding


def continue_slowly(model, context, allowed):
  """Greedy decoding with no cache: the whole context is read again for each token."""
  sep, tokens = model._codec.vocabulary.sep, list(context)
  for candidates in allowed:
    logits = model.logits([tokens + [0] * (256 - len(tokens))])[0, len(tokens) - 1]
    tokens.append(int(np.argmax(np.where(candidates, logits, -np.inf))))
    if tokens[-1] == sep:
      return tokens[len(context) : -1]
  return None


def test_cached_batches_match_decoding_without_a_cache(room_model):
  """Random contexts that share prefixes, fork, shrink and sit out a call."""
  rng, vocabulary = np.random.default_rng(0), room_model._codec.vocabulary
  allowed = np.ones((5, vocabulary.size), bool)
  allowed[-1] = np.arange(vocabulary.size) == vocabulary.sep
  mesh = sharding.make_mesh("data=2")
  decoder = Decoder(room_model._transformer, mesh, rows=4, chunk=16, stop=vocabulary.sep)
  contexts = {row: [] for row in range(4)}
  for _ in range(6):
    for row, old in contexts.items():
      new = rng.integers(vocabulary.size, size=rng.integers(1, 60)).tolist()
      contexts[row] = old[: rng.integers(len(old) // 2, len(old) + 1)] + new
    asked = {row: contexts[row] for row in rng.permutation(4)[:3].tolist()}
    expected = {row: continue_slowly(room_model, c, allowed) for row, c in asked.items()}
    assert decoder.continue_(asked, allowed) == expected


def test_the_loop_shows_the_model_its_own_words_and_latest_frame(
  room_model, room_corpus, monkeypatch
):
  """A stand-in that knows only the training rows can finish a trace only from the same contexts."""
  codec, problem = room_model._codec, room_corpus.validation[0]
  sep, replies = codec.vocabulary.sep, {}
  row = make_row(codec, codec.example(problem), range(len(problem.frames)))
  for branch in row.branches:
    for leaf in (branch.words.tokens, branch.picture.tokens):
      if leaf:
        cut = leaf.index(sep) + 1
        replies[(*row.trunk[: branch.fork], *branch.stem, *leaf[:cut])] = list(leaf[cut:-1])
  monkeypatch.setattr(Decoder, "continue_", lambda _, asked, __: {0: replies[tuple(asked[0])]})
  trace = room_model.solve(problem)
  assert trace.answer == problem.answer
  assert [step.caption + " " for step in trace.steps] == list(problem.captions[1:])
  np.testing.assert_array_equal([step.image for step in trace.steps], list(problem.frames[1:]))


def test_a_trained_model_draws_the_true_frames_alone_and_in_a_batch(lake_model, lakes):
  questions = [lake_model._question(p.frames[0], p.actions) for p in lakes[:4]]
  batched = lake_model._reason(questions, "data=2,tensor=2")
  for problem, together in zip(lakes, batched, strict=False):
    alone = lake_model.solve(problem)
    assert alone.answer == together.answer == problem.answer
    for trace in (alone, together):
      np.testing.assert_array_equal([step.image for step in trace.steps], list(problem.frames[1:]))
    assert alone.passes == together.passes > 38 * len(alone.steps)


def test_solving_reads_nothing_but_the_first_frame_and_the_actions(lake_model, lakes):
  problem, other = lakes[:2]
  blind = dataclasses.replace(
    other, actions=problem.actions, frames=[problem.frames[0], *other.frames[1:]], answer="?"
  )
  honest, swapped = lake_model.solve(problem), lake_model.solve(blind)
  assert swapped.answer == honest.answer
  np.testing.assert_array_equal([s.codes for s in swapped.steps], [s.codes for s in honest.steps])


def test_a_trace_that_never_ends_stops_without_an_answer(lake_model, lakes, monkeypatch):
  words, pictures = reasoning._grammars(lake_model._codec)
  answers = [lake_model._codec.text.encode(f"The answer is {letter}.")[0] for letter in "ABC"]
  words[:, answers] = False
  words[2] = np.arange(words.shape[1]) == lake_model._codec.vocabulary.sep
  monkeypatch.setattr(reasoning, "_grammars", lambda _: (words, pictures))
  trace = lake_model.solve(lakes[0])
  assert (trace.answer, len(trace.steps)) == (None, len(lakes[0].actions) + 2)


def test_bad_arguments(lake_model, lakes):
  with pytest.raises(ValueError, match="unknown decoding"):
    lake_model.solve(lakes[0], decoding="beam")
  with pytest.raises(ValueError, match="expected a uint8 picture"):
    lake_model.solve_picture(lakes[0].frames[0] / 255, "up")
  with pytest.raises(ValueError, match="token ids run from"):
    lake_model.logits([[10**6]])
