"""2D positions and the window: the tree, the sampler and a plain sequence must agree."""

import jax
import numpy as np
import pytest
from trees import assert_tree_matches_sequences

import mvot_jax


@pytest.fixture(scope="module")
def problems():
  drawn = mvot_jax.draw_problems("frozenlake-plan", 20, sizes=[3, 4])
  return [next(x for x in drawn if x.size == size and len(x.executed) == 2) for size in (3, 4)]


@pytest.fixture(scope="module")
def model(problems):
  sizes = {"width": 16, "heads": 2, "layers": 2, "window": 1}
  new, rng = (
    mvot_jax.new_model(problems[:1], method="search", context="recent", **sizes),
    np.random.default_rng(0),
  )
  noisy = jax.tree.map(lambda x: x + 0.3 * rng.normal(size=x.shape).astype(x.dtype), new.params)
  return new.with_params(noisy)


def test_coordinates_match_a_slow_walk_over_the_tokens(model, problems):
  processor, config = model.with_method(context="full").processor, model.network.config
  tokens, expected, time, place = processor.context_tokens(model.episode(problems[1])), [], 0, None
  for index, token in enumerate(tokens):
    is_code = processor.vocabulary.is_code(token)
    own = place if is_code else (-1, -1)
    if is_code:
      place = (own[0], own[1] + 1) if own[1] < 4 else (own[0] + 1, 0)
    else:
      time, place = time + 1, (0, 0) if token == config.begin_image else (-1, -1)
    expected.append([index, time, *own, *place, 0])
  np.testing.assert_array_equal(config.positions(np.array(tokens)), expected)


@pytest.mark.parametrize("context", ["recent", "latest"])
def test_a_tree_gives_each_target_the_logits_of_its_own_sequence(model, problems, context):
  model = model.with_method(context=context)
  assert_tree_matches_sequences(model, problems)


@pytest.mark.slow
def test_the_sampler_agrees_and_a_sample_does_not_depend_on_larger_grids(model, problems):
  starts = [model.prompt(x.frames[0]).then(mvot_jax.Text("Spread. ")) for x in problems]
  sampling = {"max_parts": 1, "temperature": 0.7}
  traces = [trace for _, trace in sorted(dict(model.generate(starts, **sampling)).items())]
  ends = [x.episode.trace[1].ids.index(model.processor.vocabulary.end_image) for x in traces]
  assert ends == [1 + 3 * 4, 1 + 4 * 5]
  batch = model.pack([trace.episode for trace in traces])
  sampled = np.concatenate([trace.token_log_probs for trace in traces])
  np.testing.assert_allclose(model.log_probs(batch, 0.7)[batch.weights > 0], sampled, atol=1e-3)
  ((_, alone),) = model.generate(starts[:1], **sampling)
  assert alone.episode.trace[1].ids == traces[0].episode.trace[1].ids


def test_a_cell_sees_only_its_neighbours_in_the_frame_before(model, problems):
  episode = model.episode(problems[1])
  weights, labels = model.attention(episode.before(4))
  first, second = (index for index, label in enumerate(labels) if label == "<begin_image>")
  seen = np.flatnonzero(weights[:, second + 2 * 5 + 1].sum(axis=0))  # It draws the cell [2, 1].
  cells = [divmod(x - first - 1, 5) for x in seen if labels[x].startswith("<code")]
  assert cells == [(row, column) for row in (1, 2, 3) for column in (0, 1, 2)]


def test_no_frame_is_larger_than_its_own_grid(model):
  for size in (3, 11):
    (problem,) = mvot_jax.draw_problems("frozenlake-plan", 1, sizes=[size])
    assert model.prompt(problem.frames[0]).parts[1].codes.shape == (size, size + 1)


def test_transformers_cannot_be_given_a_window(model, mvot_error, tmp_path):
  model.save(tmp_path / "model")
  assert "window" in mvot_error("convert", model=tmp_path / "model", to="hf", out=tmp_path / "hf")
