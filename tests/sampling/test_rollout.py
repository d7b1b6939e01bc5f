import dataclasses

import numpy as np
import pytest

from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.sampling import rollout
from mvot_jax.sampling.clients import Reply
from mvot_jax.sequences.rows import make_row


def drive(model, problem, answer):
  """Runs the loop of thought with `answer(request)` in place of a transformer."""
  prompt = model.prompt(problem.frames[0], problem.actions)
  client = rollout.Rollout(model.processor, prompt).run(rollout.build_grammar(model.processor))
  try:
    request = next(client)
    while True:
      request = client.send(Reply(answer(request), True, 1))
  except StopIteration as finished:
    return finished.value


def written(trace):
  return [(step.text, step.codes.tolist(), step.caption) for step in trace.steps], trace.ending


def test_the_loop_shows_the_model_its_own_words_and_latest_frame(room_model, room_corpus):
  """A stand-in that knows only the training rows can finish a trace only from the same contexts."""
  processor, problem = room_model.processor, room_corpus.validation[0]
  sep, replies = processor.vocabulary.sep, {}
  row = make_row(processor, processor.episode(problem), range(len(problem.frames)))
  for branch in row.branches:
    for leaf in (branch.words.tokens, branch.frame.tokens):
      if leaf:
        cut = leaf.index(sep) + 1
        replies[(*row.trunk[: branch.fork], *branch.stem, *leaf[:cut])] = list(leaf[cut:-1])
  trace = drive(room_model, problem, lambda request: replies[tuple(request.context)])
  assert trace.answer == problem.answer
  assert [step.caption + " " for step in trace.steps] == list(problem.captions[1:])
  np.testing.assert_array_equal([step.image for step in trace.steps], list(problem.frames[1:]))


@pytest.mark.usefixtures("all_widths")
def test_drafts_give_plain_decodings_traces_in_far_fewer_passes(lake_model, lakes):
  drafted, plain = ([lake_model.solve(p, way) for p in lakes[:4]] for way in ("draft", "plain"))
  for problem, fast, slow in zip(lakes, drafted, plain, strict=False):
    assert written(fast) == written(slow) and fast.answer == problem.answer
    np.testing.assert_array_equal([step.image for step in fast.steps], list(problem.frames[1:]))
    assert slow.passes > 45 * len(slow.steps)
    assert 5 * fast.passes < slow.passes


@pytest.mark.slow
@pytest.mark.usefixtures("all_widths")
def test_a_sampled_trace_depends_on_its_seed_and_not_on_drafts_or_the_batch(lake_model, lakes):
  """There are more problems than rows, so rows are handed on, and the mesh is a real one."""
  sampling = {"temperature": 2.0, "top_p": 0.99, "seed": 7}
  batched = lake_model.with_mesh("data=2,tensor=2").solve_all(lakes[:18], **sampling)
  alone = [written(lake_model.solve(p, "plain", **sampling)) for p in lakes[:18]]
  assert [written(batched[index]) for index in range(18)] == alone
  assert [
    written(lake_model.solve(p, "plain", **sampling | {"seed": 8})) for p in lakes[:4]
  ] != alone[:4]


def test_solving_reads_nothing_but_the_first_frame_and_the_actions(lake_model, lakes):
  problem, other = lakes[:2]
  blind = dataclasses.replace(
    other, actions=problem.actions, frames=[problem.frames[0], *other.frames[1:]], answer="?"
  )
  honest, swapped = lake_model.solve(problem), lake_model.solve(blind)
  assert swapped.answer == honest.answer
  np.testing.assert_array_equal([s.codes for s in swapped.steps], [s.codes for s in honest.steps])


def test_a_trace_that_never_ends_stops_without_an_answer(lake_model, lakes):
  words = lake_model.processor.text.encode("Go up. ")
  trace = drive(lake_model, lakes[0], lambda r: words if r.grammar_states.start else r.draft[:-1])
  assert (trace.answer, len(trace.steps)) == (None, len(lakes[0].actions) + 2)


def test_bad_arguments(lake_model, lakes):
  with pytest.raises(ValueError, match="unknown decoding"):
    lake_model.solve(lakes[0], decoding="beam")
  for bad in (
    {"temperature": -1},
    {"temperature": np.nan},
    {"temperature": 1e39},
    {"top_p": 1e-39},
    {"top_p": 0.5},
    {"guidance": -1},
  ):
    with pytest.raises(ValueError, match=next(iter(bad))):
      lake_model.solve(lakes[0], **bad)
  with pytest.raises(ValueError, match="expected a uint8 picture"):
    lake_model.solve_picture(lakes[0].frames[0] / 255, "up")
  with pytest.raises(ValueError, match="token ids run from"):
    lake_model.logits([[10**6]])


def test_the_model_reasons_on_from_an_edited_frame(lake_model):
  """On this lake, two moves right reach the gift; from the row below, they end in the hole."""
  start = FROZENLAKE.game.from_json({"size": 3, "lake": "SFGFFHFFF"})
  problem = FROZENLAKE.simulate(start, ["right", "right"])
  lower = FROZENLAKE.simulate(start, ["down", "right", "right"])
  assert lake_model.solve(problem, edit=lambda _: None).answer == "A"
  moved = lake_model.solve(problem, edit=lambda steps: lower.frames[2] if len(steps) == 1 else None)
  assert moved.answer == "B"
  np.testing.assert_array_equal([step.image for step in moved.steps], list(lower.frames[2:]))
  assert lake_model.solve(problem, edit=lambda steps: steps[0]).answer == "C"
  for codes, cause in [
    (np.zeros((2, 2), int), "must have shape"),
    (np.full((6, 7), 999), "run from"),
  ]:
    with pytest.raises(ValueError, match=cause):
      lake_model.solve(problem, edit=lambda _, codes=codes: codes)
