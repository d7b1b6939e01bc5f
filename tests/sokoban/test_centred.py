"""A centred model's fast passes, its sampler and its plain forward pass must agree."""

import jax
import numpy as np
import pytest
from trees import assert_tree_matches_sequences

import mvot_jax
from mvot_jax.environments.sokoban import art, generator, solver
from mvot_jax.environments.sokoban.rules import Kind, Level
from mvot_jax.environments.sokoban.task import TASK
from mvot_jax.episode import Image, Text
from mvot_jax.experiments import sokoban_examples, train_sokoban
from mvot_jax.experiments.sokoban_examples import MOVES, NO_MOVE
from mvot_jax.sampling import centred_passes

ROOM = Level.from_rows(["######", "#@$ .#", "# $ .#", "#    #", "######"])


@pytest.fixture(scope="module")
def noisy():
  model, rng = train_sokoban.untrained_model(width=24, heads=2, layers=2), np.random.default_rng(0)
  return model.with_params(
    jax.tree.map(lambda x: x + 0.3 * rng.normal(size=x.shape).astype(x.dtype), model.params)
  )


def plain_logits(model, level, words_before="", words_after="", reply=()):
  """Returns the logits over a reply from the whole causal sequence."""
  processor, frame = model.processor, Image(art.render(level), size=10)
  episode = processor.task.prompt((), frame)
  if words_before:
    episode = episode.then(Text(words_before), frame)
  context = processor.context_tokens(episode.then(Text(words_after)))
  tokens = [*context, processor.vocabulary.sep, *reply]
  return model.network.causal_logits(np.array([tokens]))[0, len(context) :]


def fast_logits(model, cells, replies):
  def run(network):
    transformer = network.transformer()
    tables = centred_passes.make_tables(transformer, network.config, cells)
    return centred_passes.reply_logits(transformer, network.config, tables, replies)

  return jax.jit(run)(model.network)


def test_the_sampler_gives_the_plain_samplers_tokens(noisy):
  found = []
  for decoding in ("draft", "plain"):
    with noisy.session(decoding=decoding) as session:
      root = session.root(noisy.prompt(art.render(ROOM)))
      found += session.imagine([root], ["right", "up"])
  for ours, theirs in zip(*found, strict=True):
    assert [x.ids for x in ours.episode.trace] == [x.ids for x in theirs.episode.trace]
    np.testing.assert_allclose(ours.token_log_probs, theirs.token_log_probs, atol=1e-3)


def test_training_rows_match_plain_sequences(noisy):
  level = Level.from_rows(["######", "#@$ .#", "######"])
  assert_tree_matches_sequences(noisy, [TASK.problem(level, 10)])


def test_words_see_where_things_lie_from_the_keeper(noisy):
  first = plain_logits(noisy, ROOM)
  board = ROOM.board()
  board[2, 2:4] = Kind.FLOOR, Kind.CRATE  # The same cells, in other places.
  assert np.abs(plain_logits(noisy, Level.from_board(board)) - first).max() > 1e-2
  teacher = sokoban_examples.Teacher(noisy, np.random.default_rng(0), boards=1)
  replies, _ = teacher.moves(sokoban_examples.states_along([(ROOM, ())]), np.array([0]))
  moved = fast_logits(noisy, teacher.frame_cells + 3, replies._replace(place=replies.place + 3))
  np.testing.assert_allclose(moved[0], first, atol=1e-3)


def test_the_recipe_teaches_what_the_plain_model_reads(noisy):
  teacher = sokoban_examples.Teacher(noisy, np.random.default_rng(0), boards=1)
  plan, encode = solver.solve(ROOM).plan, noisy.processor.text.encode
  replies, targets = teacher.moves(sokoban_examples.states_along([(ROOM, plan)]), np.array([1]))
  expected = plain_logits(noisy, ROOM.after(plan[0]), words_before=f"Go {plan[0]}. ")
  np.testing.assert_allclose(
    fast_logits(noisy, teacher.frame_cells, replies)[0], expected, atol=1e-3
  )
  assert tuple(targets[0]) == encode(f"Go {plan[1]}. ")


def test_turned_plans_still_solve_their_levels():
  level = generator.random_level(np.random.default_rng(0))
  boards, before, after = sokoban_examples.states_along([(level, solver.solve(level).plan)])
  levels = [Level.from_board(board) for board in boards]
  assert len({levels[n] for n in np.flatnonzero(before == NO_MOVE)}) == 8
  for n, state in enumerate(levels):
    assert state.is_solved == (after[n] == NO_MOVE)
    if not state.is_solved:
      assert state.after(MOVES[after[n]]) == levels[n + 1] and before[n + 1] == after[n]


def test_a_saved_model_keeps_its_centre(noisy, tmp_path):
  noisy.save(tmp_path)
  again = mvot_jax.load(tmp_path)
  assert again.network.config == noisy.network.config and "centred" in again.priors


def test_centred_is_refused_where_no_cell_is_the_agents():
  problems = mvot_jax.draw_problems("grid-plan", 2, sizes=[3])
  with pytest.raises(ValueError, match="centred is for sokoban-plan"):
    mvot_jax.new_model(problems, centred=True, window=1, draw="parallel", context="recent")
  with pytest.raises(ValueError, match="centred needs a window"):
    mvot_jax.new_model(problems, centred=True)
