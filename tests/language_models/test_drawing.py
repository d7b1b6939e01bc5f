"""A language model with image tokens: its loss, its sampling, and the shortcuts that they take."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from jax.flatten_util import ravel_pytree

import mvot_jax
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.problems import listed_source
from mvot_jax.model import hardware, ops
from mvot_jax.sampling import decode_loop, kv_cache
from mvot_jax.sampling.config import DecodeConfig


def loss_and_gradient(model, batch):
  loss = mvot_jax.mvot_loss(model)

  def mean(params):
    total, count = loss(model.with_params(params), batch)["loss"]
    return total / count

  return jax.jit(jax.value_and_grad(mean))(model.params)


def assert_trees_close(found, expected):
  for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
    np.testing.assert_allclose(a, b, atol=2e-5, rtol=1e-3)


def test_new_tokens_leave_the_old_logits_as_they_were(llama_folder, small_lakes):
  base, ids = mvot_jax.load(llama_folder), np.arange(3, 43)[None]
  model = mvot_jax.new_model(small_lakes, backbone=base)
  np.testing.assert_allclose(model.logits(ids)[..., :384], base.logits(ids), atol=1e-5)
  assert model.priors == ()
  with pytest.raises(ValueError, match="has image tokens already"):
    mvot_jax.new_model(small_lakes, backbone=model)
  with pytest.raises(ValueError, match="window is for a small model"):
    mvot_jax.new_model(small_lakes, backbone=base, window=1)


def test_the_loss_equals_one_that_computes_every_logit(drawing_llama, small_lakes):
  model, span = drawing_llama, drawing_llama.code_ids
  batch = model.pack([model.episode(lake) for lake in small_lakes[:2]])
  distances = mvot_jax.codebook_distances(model.image_tokenizer.codebook)
  is_code = (batch.targets >= span.start) * batch.weights
  codes = np.maximum(batch.targets - span.start, 0)

  def obvious(params):
    logits = model.with_params(params).map_logits(lambda logits, _: logits, batch)
    as_text = optax.softmax_cross_entropy_with_integer_labels(logits, batch.targets)
    as_code = optax.softmax_cross_entropy_with_integer_labels(logits[..., span], codes)
    nll = jnp.sum(jnp.where(is_code, as_code, as_text) * batch.weights) / batch.weights.sum()
    expected = jnp.sum(jax.nn.softmax(logits[..., span]) * distances[codes], -1) / distances.mean()
    return nll + jnp.sum(expected * is_code) / is_code.sum()

  found = loss_and_gradient(model, batch)
  assert_trees_close(found, jax.jit(jax.value_and_grad(obvious))(model.params))
  assert set(found[1]) == {"layers", "new_embeddings", "new_head"}
  assert np.abs(found[1]["new_embeddings"][...]).max() > 0


def packed_batch(model, lakes, size):
  source = listed_source(lakes[0].definition, {"train": lakes, "validation": []}, "drawn")
  return Batches(source, model.processor, RowSettings(batch_size=size), 0, saves_tokens=True)[0]


@pytest.mark.parametrize(("context", "mesh"), [("full", "data=2"), ("latest", "data=1")])
def test_packing_changes_no_gradient(drawing_llama, small_lakes, context, mesh):
  model = drawing_llama.with_method(context=context).with_mesh(mesh)
  model = model.with_remat() if context == "full" else model
  batch = packed_batch(model, small_lakes, 4)
  assert batch.opening > len(model.processor.vocabulary.opening) + 20
  assert batch.packed_length < batch.tokens.size - 3 * batch.opening
  padded = dataclasses.replace(batch, packed_length=0, opening=0)
  assert_trees_close(loss_and_gradient(model, batch), loss_and_gradient(model, padded))


def test_every_host_packs_a_batch_alike(drawing_llama, small_lakes):
  splits = {"train": small_lakes, "validation": []}
  source = listed_source(small_lakes[0].definition, splits, "drawn")
  settings = RowSettings(batch_size=2, hide_words=0.3)
  layouts = []
  for row in (0, 1):
    batches = Batches(source, drawing_llama.processor, settings, 0, [row], saves_tokens=True)
    layouts.append([(batches[step].opening, batches[step].packed_length) for step in range(8)])
  assert layouts[0] == layouts[1] and len({opening for opening, _ in layouts[0]}) == 2


def test_packed_rows_keep_their_own_latent_vectors(drawing_llama, small_lakes):
  rng, width = np.random.default_rng(0), drawing_llama.network.config.hidden_size
  episodes = []
  for episode in map(drawing_llama.episode, small_lakes[:3]):
    thought = mvot_jax.Latent(rng.normal(size=(2, width)), generated=True)
    episodes.append(episode.with_trace([thought, episode.parts[-1]]))
  batch = drawing_llama.pack(episodes)
  found, wanted = (drawing_llama.log_probs(each) for each in (batch.packed(0), batch))
  np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_packing_keeps_a_sliding_window(save_language_model, small_lakes):
  base = mvot_jax.load(save_language_model("mistral", sliding_window=9)[0])
  model = mvot_jax.new_model(small_lakes, backbone=base)
  batch = packed_batch(model, small_lakes, 3)
  padded = dataclasses.replace(batch, packed_length=0, opening=0)
  np.testing.assert_allclose(model.log_probs(batch), model.log_probs(padded), atol=1e-4)


@pytest.mark.slow
def test_micro_batches_are_packed_each_on_its_own(drawing_llama, small_lakes):
  batch = packed_batch(drawing_llama, small_lakes, 4)
  whole, cut = (
    mvot_jax.Trainer(drawing_llama.with_mesh("data=1"), micro_batch=rows).step(batch)
    for rows in (4, 1)
  )
  assert cut == pytest.approx(whole, rel=1e-3)


@pytest.mark.slow
@pytest.mark.usefixtures("all_widths")
def test_packed_passes_write_what_plain_ones_do(save_language_model, small_lakes, monkeypatch):
  """Its frames get no logits of text, and its window hides some of the cache."""
  base = mvot_jax.load(save_language_model("mistral", sliding_window=150)[0])
  model = mvot_jax.new_model(small_lakes, backbone=base, context="full").with_mesh("data=2")
  episodes = [model.episode(lake) for lake in small_lakes[:8]]
  prompts = [each.before(-2) for each in episodes]
  found = []
  for weights in (0, np.inf):
    monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, packed_weights=weights))
    found.append(dict(model.generate(prompts, max_parts=1)))
  for index, plain in found[1].items():
    assert found[0][index].episode.parts[-1].ids == plain.episode.parts[-1].ids
    np.testing.assert_allclose(found[0][index].token_log_probs, plain.token_log_probs, atol=1e-3)
  assert [x.passes for x in found[0].values()] != [x.passes for x in found[1].values()]


def test_a_row_under_a_sliding_window_is_what_transformers_reads(save_language_model, small_lakes):
  folder, peer = save_language_model("mistral", sliding_window=9)
  model = mvot_jax.new_model(small_lakes, backbone=mvot_jax.load(folder))
  episode = model.episode(next(lake for lake in small_lakes if len(lake.executed) == 3))
  rows = torch.tensor(model.network.embeddings())
  processor, before = model.processor, episode.before(-1)
  ids = [*processor.context_tokens(before), *processor.part_opening(before)]
  expected = peer(inputs_embeds=rows[ids][None]).logits[0, -1].numpy()
  batch = model.pack([episode])
  logits = model.map_logits(lambda logits, _: logits, batch)[0]
  assert np.isfinite(logits).all()
  ending = 3 * batch.shape.leaves
  first_target = ending + np.argmax(batch.weights[0, ending:] > 0)
  np.testing.assert_allclose(logits[first_target, :384], expected, atol=1e-4)


@pytest.mark.parametrize(
  ("family", "context", "settings"),
  [("qwen2", "full", {"hidden_size": 256}), ("mistral", "latest", {"sliding_window": 9})],
)
def test_sampling_agrees_with_log_probs(
  save_language_model, small_lakes, monkeypatch, family, context, settings
):
  """Qwen2's queries have a bias, and at this width their matrix is cut into panels."""
  profile = dataclasses.replace(hardware.CPU, panelled_bytes=range(2**32))
  monkeypatch.setattr(hardware, "CPU", profile)
  base = mvot_jax.load(save_language_model(family, **settings)[0])
  model = mvot_jax.new_model(small_lakes, backbone=base, context=context)
  true = model.episode(next(lake for lake in small_lakes if len(lake.executed) == 3))
  prompts = [true.before(true.prompt_length + parts) for parts in (0, 1, 3, 4)]
  traces = [trace for _, trace in model.generate(prompts, temperature=1.0, max_parts=1)]
  batch = model.pack([trace.episode for trace in traces])
  found = np.asarray(model.log_probs(batch))[batch.weights > 0]
  np.testing.assert_allclose(found, np.concatenate([x.token_log_probs for x in traces]), atol=1e-3)
  weights = decode_loop.sampling_weights(model.network, 4)
  assert any(x.ndim == 3 for x in weights.weights) == (family == "qwen2")


def test_the_cache_is_sized_by_the_task_and_not_by_the_models_positions(drawing_llama):
  spec = decode_loop.sampling_weights(drawing_llama.network, 1).cache_spec
  assert isinstance(spec, kv_cache.CacheSpec)
  gib = 16 * 1024 * spec.slot_bytes() / 2**30
  assert spec.traces_that_fit(DecodeConfig(cache_gib=gib), None, slots=512) == 16
  assert spec.traces_that_fit(DecodeConfig(cache_gib=gib), None) == 1


def test_grpo_scores_the_tokens_that_it_sampled(drawing_llama, small_lakes):
  def reward(problem, trace):
    return len(trace.episode.parts[-1].text or "") % 3

  trainer = mvot_jax.GRPOTrainer(drawing_llama, reward, samples=2, kl=0.1, rollout_parts=1)
  assert trainer.step(small_lakes[:1])["ratio"] == pytest.approx(1, abs=1e-3)


def test_rounded_products_give_nearly_the_exact_gradient(drawing_llama, small_lakes, monkeypatch):
  monkeypatch.setattr(ops, "_ROUNDED_SIDE", 8)  # Then the new head's rows are rounded too.
  batch = drawing_llama.pack([drawing_llama.episode(lake) for lake in small_lakes[:2]])
  exact, _ = ravel_pytree(loss_and_gradient(drawing_llama, batch)[1])
  with jax.default_matmul_precision("bfloat16"):
    rounded, _ = ravel_pytree(loss_and_gradient(drawing_llama, batch)[1])
  assert 1e-4 < np.linalg.norm(rounded - exact) / np.linalg.norm(exact) < 0.05
