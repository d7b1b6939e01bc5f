"""A researcher's own program, on public names alone: for a small model, and for Chameleon."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.special

import mvot_jax
from mvot_jax import Episode, Image, Text


@pytest.fixture(scope="module")
def problems():
  found = mvot_jax.draw_problems("frozenlake", 40, split="test", sizes=[3])
  return [problem for problem in found if len(problem.actions) == 2][:2]


def shaken(model, scale=0.05):
  rng = np.random.default_rng(0)
  noise = jax.tree.map(lambda x: scale * rng.normal(size=x.shape).astype("f"), model.params)
  return model.with_params(optax.apply_updates(model.params, noise))


@pytest.fixture(
  scope="module",
  params=["small", pytest.param("small with LoRA", marks=pytest.mark.slow), "Chameleon with LoRA"],
)
def model(request, lake_model, hub_model):
  if request.param == "small":
    return lake_model
  base = lake_model if "small" in request.param else hub_model.with_task("frozenlake")
  return shaken(base.with_lora(rank=2))


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_log_probs_are_the_samplers_own(model, problems, temperature):
  traces = model.solve_all(problems, samples=2, temperature=temperature, seed=3)
  batch = model.pack([trace.episode for trace in traces])
  tempered, plain = (np.asarray(model.log_probs(batch, t)) for t in (temperature, 1.0))
  errors = []
  for index, trace in enumerate(traces):
    own = (batch.episode_index == index) & (batch.weights > 0)
    errors.append(np.abs(tempered[own] - trace.token_log_probs).max())
    assert plain[own].sum() == pytest.approx(trace.log_probability, abs=1e-2)
  print(f"largest difference for a token: {max(errors):.1e}")
  assert max(errors) < 1e-3
  assert not plain[batch.weights == 0].any()


@pytest.mark.slow
@pytest.mark.parametrize(
  ("method", "context"),
  [("mvot", "full"), ("interleaved", "latest"), ("interleaved", "full"), ("direct", "latest")],
)
def test_they_are_for_any_method_and_context(lake_model, problems, method, context):
  """Its weights never learned these, so it writes odd tokens and runs on."""
  model = lake_model.with_method(method, context)
  traces = model.solve_all(problems, samples=2, temperature=3.0)
  batch = model.pack([trace.episode for trace in traces])
  wanted = np.concatenate([trace.token_log_probs for trace in traces])
  np.testing.assert_allclose(model.log_probs(batch, 3.0)[batch.weights > 0], wanted, atol=1e-3)


def test_they_are_for_a_model_that_is_told_one_action_at_a_time(fixtures):
  model = mvot_jax.load(fixtures / "v4/drawn")
  (trace,) = model.solve_all(mvot_jax.draw_problems("mathworld", 1, sizes=[2]), temperature=1.0)
  batch = model.pack([trace.episode])
  assert len(trace.steps) == len(trace.episode.actions)
  np.testing.assert_allclose(
    model.log_probs(batch)[batch.weights > 0], trace.token_log_probs, atol=1e-3
  )


def test_sample_weigh_take_gradients_save_and_load(model, problems, tmp_path):
  traces = model.solve_all(problems, samples=2, temperature=1.0, seed=3)
  batch = model.pack([t.episode.with_extras(advantage=i - 1.5) for i, t in enumerate(traces)])

  def objective(params, model, batch):
    log_probs = model.with_params(params).log_probs(batch)
    return (log_probs * batch.weights * batch.extras["advantage"]).sum()

  step = jax.jit(jax.value_and_grad(objective))
  before, gradient = step(model.params, model, batch)
  rate = 1e-3 / optax.tree.norm(gradient)
  better = model.with_params(optax.tree.add_scale(model.params, rate, gradient))
  gain = float(step(better.params, better, batch)[0] - before)
  assert gain == pytest.approx(1e-3 * float(optax.tree.norm(gradient)), rel=0.2)
  assert step._cache_size() == 1 and better.fingerprint != model.fingerprint
  better.save(tmp_path)
  loaded = mvot_jax.load(tmp_path)
  assert jax.tree.structure(loaded.params) == jax.tree.structure(better.params)
  np.testing.assert_allclose(loaded.log_probs(batch), better.log_probs(batch), atol=1e-5)
  assert loaded.task == "frozenlake"


@pytest.mark.parametrize("train_head", [False, True])
@pytest.mark.parametrize("name", ["lake_model", "hub_model"])
def test_the_base_is_untouched_and_shares_its_memory(request, name, train_head):
  base, ids = request.getfixturevalue(name), [range(12)]
  fresh = base.with_lora(rank=2, train_head=train_head)
  np.testing.assert_allclose(fresh.logits(ids), base.logits(ids), atol=1e-5)
  trained = shaken(fresh)
  assert np.abs(trained.logits(ids) - base.logits(ids)).max() > 0.01
  np.testing.assert_array_equal(trained.without_lora().logits(ids), base.logits(ids))
  own, theirs = (
    {x.unsafe_buffer_pointer() for x in jax.tree.leaves(m)} for m in (trained.without_lora(), base)
  )
  assert len(own - theirs) <= train_head
  assert optax.tree.size(fresh.params) < optax.tree.size(base.params) / 2


def test_a_stored_adapter_gives_back_its_base(fixtures, hub_model):
  adapted = mvot_jax.load(fixtures / "chameleon/hub", adapter=fixtures / "v1/adapter")
  ids = [range(12)]
  np.testing.assert_allclose(adapted.without_lora().logits(ids), hub_model.logits(ids), atol=1e-5)
  with pytest.raises(ValueError, match="also replaces"):
    mvot_jax.load(fixtures / "chameleon/hub", adapter=fixtures / "v5/adapter").without_lora()


def test_an_adapter_on_changed_weights_is_saved_with_them(hub_model, tmp_path):
  model = shaken(shaken(hub_model).with_lora(rank=2))
  scaled, ids = jax.tree.map(lambda x: 0.9 * x, hub_model.with_lora(rank=2)), [range(12)]
  for name, each in {"trained": model, "scaled": scaled}.items():
    each.save(tmp_path / "first")
    moved = mvot_jax.load((tmp_path / "first").rename(tmp_path / name))
    np.testing.assert_allclose(moved.logits(ids), each.logits(ids), atol=1e-5)
  unchanged = jax.device_put(hub_model.with_lora().without_lora()).with_lora(train_head=True)
  shaken(unchanged.with_remat()).save(tmp_path / "adapter")
  assert not (tmp_path / "adapter/base").exists()


def test_a_change_in_a_later_layer_is_noticed(hub_model, tmp_path):
  def scaled(factor):
    def scale(path, x):
      return x * factor if "[1]['mlp']" in jax.tree_util.keystr(path) else x

    hub_model.with_params(jax.tree.map_with_path(scale, hub_model.params)).save(tmp_path / "tuned")
    return mvot_jax.load(tmp_path / "tuned")

  first = scaled(2)
  first.with_lora().save(tmp_path / "adapter")
  assert first.fingerprint == scaled(2).fingerprint
  mvot_jax.load(tmp_path / "adapter")
  assert first.fingerprint != scaled(3).fingerprint
  with pytest.raises(ValueError, match="has been overwritten"):
    mvot_jax.load(tmp_path / "adapter")


def test_the_commands_take_a_chameleon_that_was_saved_from_python(
  mvot, hub_model, fixtures, tmp_path
):
  for name, model in {"a": hub_model, "b": hub_model.with_task("frozenlake")}.items():
    model.with_lora(2).save(tmp_path / name)
    data, out = fixtures / "v1/frozenlake", tmp_path / name / "out"
    assert "1 problems" in mvot("evaluate", model=tmp_path / name, data=data, out=out)


def test_a_whole_model_takes_gradients_and_numpy_arrays(lake_model, problems, tmp_path):
  model = shaken(lake_model.with_lora(2))
  batch = model.pack([model.episode(problems[0])])
  whole = jax.grad(lambda model: model.log_probs(batch).sum())(model)
  own = jax.grad(lambda params: model.with_params(params).log_probs(batch).sum())(model.params)
  np.testing.assert_allclose(*map(optax.tree.norm, (whole.params, own)), rtol=1e-5)
  model.with_params(jax.device_get(model.params)).save(tmp_path)
  assert mvot_jax.load(tmp_path).fingerprint == model.fingerprint


def test_plausible_mistakes_are_named(lake_model, problems):
  episode, (maze,) = lake_model.episode(problems[0]), mvot_jax.draw_problems("maze", 1)
  for call, cause in [
    (lambda: lake_model.log_probs([episode]), r"from model.pack"),
    (lambda: lake_model.solve_all(problems[0]), "for one, call solve"),
    (lambda: lake_model.attention(problems[0]), "expected an Episode"),
    (lambda: lake_model.episode(maze), "the model is for frozenlake"),
    (lambda: episode.with_extras(reward=None), "reward is not a number"),
    (lambda: lake_model.with_method(context=lambda _: None).pack([episode]), "a list of parts"),
    (lambda: lake_model.with_method(context=lambda _: ["x"]).pack([episode]), "and separators"),
    (lambda: mvot_jax.Trainer(lake_model, mvot_jax.mvot_loss), r"such as mvot_loss\(model\)"),
    (lambda: mvot_jax.Trainer(lake_model, None, optax.adam), "an optax transformation"),
  ]:
    with pytest.raises(ValueError, match=cause):
      call()


def test_saving_replaces_its_own_kind_only(lake_model, hub_model, chameleon, tmp_path):
  lake_model.save(tmp_path)
  (other := shaken(lake_model)).save(tmp_path)
  assert mvot_jax.load(tmp_path).fingerprint == other.fingerprint != lake_model.fingerprint
  with pytest.raises(FileExistsError, match="another kind"):
    hub_model.save(tmp_path)
  with pytest.raises(FileExistsError, match="was loaded from"):
    hub_model.with_lora().save(chameleon / "hub")


def test_new_weights_reach_the_sampler_and_the_fingerprint(lake_model, problems):
  before = lake_model.solve(problems[0])
  for model in (shaken(lake_model), jax.tree.map(lambda x: 0.9 * x, lake_model)):
    assert model.solve(problems[0]).log_probability != before.log_probability
    assert model.fingerprint != lake_model.fingerprint
  assert jax.tree.map(lambda x: x, lake_model).fingerprint == lake_model.fingerprint
  with pytest.raises(ValueError, match="structure and the shapes"):
    lake_model.with_params(lake_model.with_lora().params)


def test_dropout_needs_a_key(lake_model, problems):
  model = shaken(lake_model.with_lora(dropout=0.5))
  batch = model.pack([model.episode(problems[0])])
  plain, first, second = (model.hidden(batch, key=k) for k in (None, *map(jax.random.key, (0, 1))))
  np.testing.assert_array_equal(model.hidden(batch), plain)
  assert not np.allclose(first, plain) and not np.allclose(first, second)


def test_map_logits_reaches_the_whole_vocabulary_and_the_markers(lake_model, problems):
  model = lake_model.with_method(context="full")
  batch = model.pack([episode := model.episode(problems[0])])
  logits = model.map_logits(lambda logits, _: logits, batch)[0]
  count = np.count_nonzero(batch.weights + batch.marker_weights)
  pictures = sum(isinstance(part, Image) for part in episode.trace)
  assert np.count_nonzero(batch.marker_weights) == 2 * pictures
  real = batch.tokens[0][batch.tokens[0] != batch.targets[0, -1]]  # Without the padding.
  np.testing.assert_allclose(logits[:count], model.logits([real])[0, -count:], atol=1e-4)
  with pytest.raises(ValueError, match="numbers for each token"):
    model.map_logits(lambda logits, _: logits.sum(), batch)


def test_extras_lie_beside_their_tokens(lake_model, problems):
  traces = lake_model.solve_all(problems, temperature=1.0)
  episodes = [t.episode.with_extras(old=t.token_log_probs, reward=i) for i, t in enumerate(traces)]
  batch = lake_model.pack(episodes)
  np.testing.assert_allclose(batch.extras["old"], lake_model.log_probs(batch), atol=1e-3)
  np.testing.assert_array_equal(batch.extras["reward"], batch.episode_index)
  assert not traces[0].episode.extras
  for bad, cause in [
    ([episodes[0], traces[1].episode], "episode 1 lacks the extra"),
    ([traces[0].episode.with_extras(old=[1, 2])], "one for each of its"),
    (traces, "give model.episode"),
    ([], "one or more"),
  ]:
    with pytest.raises(ValueError, match=cause):
      lake_model.pack(bad)


def test_an_episode_cannot_be_changed(lake_model, problems):
  episode = lake_model.solve(problems[0]).episode
  assert [type(part) for part in episode.parts] == [Text, Image] * 3 + [Text]
  assert [part.generated for part in episode.parts] == [False] * 2 + [True] * 5
  with pytest.raises(dataclasses.FrozenInstanceError):
    episode.parts[2].text = ""
  with pytest.raises(ValueError, match="read-only"):
    episode.parts[3].codes[0] = 0
  with pytest.raises(ValueError, match="a part is a Text"):
    Episode(["words"])


def test_a_sampled_episode_keeps_its_tokens_until_its_words_change(hub_model, problems):
  model = hub_model.with_task("frozenlake")
  episode = model.solve(problems[0], temperature=1.0).episode
  sampled = episode.trace[0]
  closed = dataclasses.replace(sampled, cut_off=False)

  def targets(part):
    batch = model.pack([episode.with_trace([part])])
    return batch.targets[batch.weights > 0].tolist()[:-1]

  assert targets(closed) == list(sampled.ids) != targets(Text(sampled.text, generated=True))
  reworded = dataclasses.replace(closed, text="Go up. ")
  assert targets(reworded) == targets(Text("Go up. ", generated=True))


def test_the_model_reasons_on_from_edited_words(lake_model, problems):
  problem = next(p for p in problems if len(p.executed) == 2)
  other = next(way for way in ("up", "down", "left") if way != problem.actions[0])
  turned = lake_model.solve_picture(problem.frames[0], [other, problem.actions[1]])
  trace = lake_model.solve(
    problem, edit_words=lambda e: turned.episode.trace[0].text if len(e.trace) == 1 else None
  )
  np.testing.assert_array_equal(trace.steps[0].codes, turned.steps[0].codes)
  assert not np.array_equal(trace.steps[0].image, problem.frames[1])
  assert [part.generated for part in trace.episode.trace[:2]] == [False, True]
  batch = lake_model.pack([trace.episode])
  found = lake_model.log_probs(batch)[batch.weights > 0]
  np.testing.assert_allclose(found, trace.token_log_probs, atol=1e-3)


def test_generate_goes_on_from_the_middle_of_an_episode(lake_model, problems):
  whole = lake_model.solve(problems[0])
  ((_, rest),) = lake_model.generate([whole.episode.before(4)])
  assert rest.answer == whole.answer
  count = len(rest.token_log_probs)
  assert 0 < count < len(whole.token_log_probs)
  np.testing.assert_allclose(rest.token_log_probs, whole.token_log_probs[-count:], atol=1e-4)
  ((_, one),) = lake_model.generate([whole.episode.before(3)], max_parts=1)
  assert len(one.episode.parts) == 4 and one.answer is None


def test_attention_is_that_of_transformers(hub_model, chameleon, problems):
  import torch
  import transformers

  model = hub_model.with_task("frozenlake").with_method("direct")
  batch = model.pack([episode := model.episode(problems[0])])
  weights, labels = model.attention(episode, layer=1)
  ids = batch.tokens[0][batch.tokens[0] != batch.targets[0, -1]]
  peer = transformers.ChameleonForConditionalGeneration.from_pretrained(
    chameleon / "hub", dtype=torch.float32, attn_implementation="eager"
  )
  wanted = peer.model(torch.tensor(ids[None]).long(), output_attentions=True).attentions[1][0]
  np.testing.assert_allclose(weights, wanted.detach().numpy(), atol=1e-4)
  assert labels[0] == "<bos>" and len(labels) == len(ids)
  assert "".join(labels).endswith(f"<sep>The answer is {problems[0].answer}.")


def test_attention_hides_every_frame_but_the_first_and_the_latest(lake_model, problems):
  problem = next(p for p in problems if len(p.executed) == 2)
  weights, labels = lake_model.attention(lake_model.episode(problem), layer=0)
  np.testing.assert_allclose(weights.sum(axis=-1), 1, atol=1e-5)
  seen = [label for label, w in zip(labels, weights[:, -1].max(axis=0), strict=True) if w > 0]
  assert (labels.count("<begin_image>"), seen.count("<begin_image>")) == (5, 2)
  _, of_the_prompt = lake_model.attention(lake_model.prompt(problem.frames[0], problem.actions))
  assert of_the_prompt == [*labels[: labels.index("<end_image>") + 1], "<sep>"]


def test_evaluate_takes_a_scorer(lake_model, problems):
  def scorer(problem, trace):
    return {
      "correct": problem is problems[0] and trace.answer is not None,
      "steps": len(trace.steps),
    }

  scores = mvot_jax.evaluate(lake_model, problems, scorer=scorer)
  steps = np.mean([len(problem.executed) for problem in problems])
  assert (scores["accuracy"], scores["scores"]) == (0.5, {"correct": 0.5, "steps": steps})
  assert mvot_jax.evaluate(lake_model, problems)["accuracy"] == 1
  json.dumps(scores)
  for bad in (lambda *_: 1.0, lambda *_: {"x": "good"}, lambda *_: {"correct": 0.5}):
    with pytest.raises(ValueError, match="score"):
      mvot_jax.evaluate(lake_model, problems, scorer=bad)


def test_mvots_loss_is_what_a_user_would_write(lake_model, problems):
  model = shaken(lake_model)
  batch = model.pack([model.episode(problem) for problem in problems])
  settings = {"label_smoothing": 0.1, "discrepancy_weight": 0.5, "discrepancy_sum": True}
  terms = mvot_jax.mvot_loss(model, **settings)(model, batch)
  logits = np.asarray(model.map_logits(lambda logits, _: logits, batch), float)
  is_target, codebook = batch.weights + batch.marker_weights > 0, model.image_tokenizer.codebook
  cross_entropy, discrepancy = [], 0
  for row, target in zip(logits[is_target], batch.targets[is_target], strict=True):
    log_probs = scipy.special.log_softmax(row)
    cross_entropy.append(-0.9 * log_probs[target] - 0.1 * log_probs.mean())
    if 0 <= (code := target - model.code_ids.start) < len(codebook):
      errors = np.mean((codebook - codebook[code]) ** 2, axis=1)
      discrepancy += scipy.special.softmax(row[model.code_ids]) @ errors
  frames = sum(len(problem.executed) for problem in problems)
  wanted = np.mean(cross_entropy) + 0.5 * discrepancy / frames
  assert float(jnp.divide(*terms["loss"])) == pytest.approx(wanted, rel=1e-4)
