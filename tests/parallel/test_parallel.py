"""Drawing in one pass: training rows, the sampler and plain sequences must agree."""

import jax
import numpy as np
import pytest
from trees import assert_tree_matches_sequences

import mvot_jax
from mvot_jax.sampling import decode_loop, local_sampler, rollout
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sequences.rows import make_row

SMALL = {"width": 16, "heads": 2, "layers": 2, "draw": "parallel"}


def with_noise(model, scale=0.3):
  rng = np.random.default_rng(0)
  return model.with_params(
    jax.tree.map(lambda x: x + scale * rng.normal(size=x.shape).astype(x.dtype), model.params)
  )


@pytest.fixture(scope="module")
def mazes():
  drawn = mvot_jax.draw_problems("grid-plan", 20, sizes=[3, 4])
  return [next(x for x in drawn if x.size == size and len(x.executed) == 2) for size in (3, 4)]


@pytest.fixture(scope="module")
def windowed(mazes):
  return with_noise(mvot_jax.new_model(mazes, method="search", context="recent", window=1, **SMALL))


@pytest.fixture(scope="module")
def rooms():
  """MiniBehavior's frames have captions."""
  return sorted(mvot_jax.draw_problems("minibehavior", 8, sizes=[7]), key=lambda x: len(x.actions))


@pytest.fixture(scope="module")
def plain(rooms):
  return with_noise(mvot_jax.new_model(rooms, **SMALL))


def generate(model, starts, *decoding, **options):
  traces = dict(model.generate(starts, *decoding, **options))
  return [traces[index] for index in sorted(traces)]


def sampled_ids(trace):
  return [part.ids for part in trace.episode.trace]


def test_each_old_code_predicts_the_code_that_replaces_it(plain, rooms):
  episode, first = plain.episode(rooms[0]), plain.code_ids.start
  leaf = make_row(plain.processor, episode, [1]).branches[0].frame
  old, new = (plain.processor.codes(episode.trace[at]).ravel() + first for at in (1, 3))
  pairs = [
    x for x in zip(leaf.inputs, leaf.tokens[1:], strict=True) if first <= x[1] < plain.code_ids.stop
  ]
  assert pairs == list(zip(old, new, strict=True)) and (old != new).any()


@pytest.mark.parametrize("context", ["latest", "full"])
def test_no_frame_reads_its_own_codes(plain, rooms, context):
  model = plain.with_method(context=context)
  episode = model.episode(rooms[0]).before(4)
  frame = episode.parts[-1]
  other = mvot_jax.Image(
    None, frame.caption, generated=True, codes=0 * model.processor.codes(frame)
  )
  batch = model.pack([episode, episode.before(-1).then(other)])
  np.testing.assert_array_equal(*batch.tokens)
  assert (batch.targets[0] != batch.targets[1]).any()


@pytest.mark.usefixtures("all_widths")
def test_the_sampler_gives_the_log_probs_of_training(plain, rooms):
  starts = [plain.episode(x).before(3) for x in rooms[:2]]
  traces = generate(plain, starts, max_parts=1, temperature=0.7)
  batch = plain.pack([trace.episode for trace in traces])
  sampled = np.concatenate([trace.token_log_probs for trace in traces])
  np.testing.assert_allclose(plain.log_probs(batch, 0.7)[batch.weights > 0], sampled, atol=1e-3)
  one_by_one = generate(plain, starts, "plain", max_parts=1, temperature=0.7)
  assert list(map(sampled_ids, one_by_one)) == list(map(sampled_ids, traces))
  caption = len(traces[0].episode.parts[-1].ids) - plain.processor.frame_length
  assert traces[0].passes <= caption + 5  # The prompt takes a few, and the frame one.


@pytest.mark.parametrize("context", ["recent", "latest"])
def test_with_a_window_a_tree_gives_each_target_the_logits_of_its_own_sequence(
  windowed, mazes, context
):
  model = windowed.with_method(context=context)
  assert_tree_matches_sequences(model, mazes)


@pytest.mark.parametrize("context", ["recent", "latest"])
def test_local_passes_give_the_log_probs_of_whole_frames(windowed, mazes, context):
  """An untrained model puts row ends anywhere, so its later frames are ragged."""
  model = windowed.with_method(context=context)
  stop = model.processor.vocabulary.sep
  params = model.params
  head = params["lm_head"]["kernel"]
  head.set_value(head[...].at[:, stop].multiply(6))  # It then closes some of its parts.
  model, rng = model.with_params(params), np.random.default_rng(0)
  starts = []
  for maze in mazes:
    episode = model.episode(maze)
    ragged = rng.integers(3, size=(maze.size, maze.size + 1))
    odd = episode.before(3).then(mvot_jax.Image(codes=ragged))
    starts += [
      episode.before(2),
      episode.before(3),
      episode.before(5),
      odd,
      odd.then(episode.parts[2]),
    ]
  traces = generate(model, starts, max_parts=1)
  batch = model.pack([trace.episode for trace in traces])
  sampled = np.concatenate([trace.token_log_probs for trace in traces])
  np.testing.assert_allclose(model.log_probs(batch)[batch.weights > 0], sampled, atol=1e-3)
  largest = model.map_logits(lambda x, _: x[..., model.code_ids].argmax(axis=-1), batch)
  is_code = model.processor.vocabulary.is_code(batch.targets)
  np.testing.assert_array_equal(largest[is_code] + model.code_ids.start, batch.targets[is_code])


def test_with_a_window_the_context_may_have_no_separators(windowed):
  with pytest.raises(ValueError, match="needs the context recent or latest"):
    windowed.with_method(context="full")


def test_a_saved_model_keeps_its_way_to_draw(windowed, mazes, tmp_path):
  windowed.save(tmp_path)
  again = mvot_jax.load(tmp_path)
  assert (again.draw, again.network.config) == ("parallel", windowed.network.config)
  with pytest.raises(ValueError, match="a small model keeps its way to draw"):
    again.with_draw("sequential")
  with pytest.raises(ValueError, match="draw must be sequential or parallel; got 'both'"):
    mvot_jax.new_model(mazes, draw="both")


def test_skipping_unchanged_cells_changes_no_token(monkeypatch):
  model = mvot_jax.load("grid-planner")
  mazes = mvot_jax.draw_problems("grid-plan", 3, split="test", sizes=[6], seed=2)
  computed, choose = [], local_sampler.LocalSampler._choose_codes

  def counting(self, queries, size):
    computed.extend(len(query.cells) for query in queries.values())
    return choose(self, queries, size)

  monkeypatch.setattr(local_sampler.LocalSampler, "_choose_codes", counting)
  local, whole = model.solve_all(mazes), model.solve_all(mazes, "plain")
  assert [trace.answer for trace in local] == [maze.answer for maze in mazes]
  for ours, theirs in zip(local, whole, strict=True):
    assert sampled_ids(ours) == sampled_ids(theirs)
    np.testing.assert_allclose(ours.token_log_probs, theirs.token_log_probs, atol=1e-4)
  assert 0 < sum(computed) < 0.8 * sum(step.codes.size for x in local for step in x.steps)


def test_a_window_on_learned_codes_does_not_attend_to_the_whole_codebook(
  hub_model, windowed, mazes
):
  learned = {"image_tokenizer": hub_model.image_tokenizer, "window": 1, "context": "recent"}
  for model, expected in [
    (mvot_jax.new_model(mazes, **learned, **SMALL), None),
    (windowed, local_sampler.LocalSampler),
  ]:
    weights = decode_loop.sampling_weights(model.network, 1)
    assert rollout.local_sampler_class(weights, model.processor, [], DecodeConfig()) is expected


def test_an_edited_frame_is_the_next_canvas():
  model = mvot_jax.load("grid-planner")
  drawn = mvot_jax.draw_problems("grid-plan", 12, split="test", sizes=[6], seed=2)
  first, other = sorted(drawn, key=lambda maze: -len(maze.executed))[:2]
  ring = other.search_frames[0]
  trace = model.solve(first, edit=lambda steps: ring if len(steps) == 2 else None)
  assert trace.answer == other.answer != first.answer


@pytest.mark.slow
def test_chameleon_is_tuned_to_draw_in_parallel(mvot, chameleon, tmp_path):
  flags = {"task": "frozenlake", "sizes": 3, "steps": 1, "batch_size": 1, "accumulate": 1}
  flags |= {"mesh": "data=1", "branches": 1}
  tuned = tmp_path / "tuned"
  supervised = {"sample_branches": True, "round_trips": 0, "validation_rows": 1}
  mvot("train", model=chameleon / "hub", draw="parallel", out=tuned, **flags, **supervised)
  model = mvot_jax.load(tuned)
  assert model.draw == "parallel" and model.network.adapter
  (lake,) = mvot_jax.draw_problems("frozenlake", 1, sizes=[3])
  (trace,) = generate(model, [model.episode(lake).before(3)], max_parts=1, temperature=1.0)
  batch = model.pack([trace.episode])
  found = model.log_probs(batch)[batch.weights > 0]
  np.testing.assert_allclose(found, trace.token_log_probs, atol=1e-3)
