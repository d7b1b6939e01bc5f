import dataclasses

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from scipy import special

from mvot_jax.experiments.diagnostics.workloads import Workload
from mvot_jax.model import hardware, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import stack_layers
from mvot_jax.sampling import decode_loop, kv_cache, speculative
from mvot_jax.sampling.choice import chosen_log_probs, sample_tokens
from mvot_jax.sampling.clients import Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sampler import CacheStats, Sampler
from mvot_jax.sampling.speculative import FIRST_HITS, Transitions, advance, idle_state
from mvot_jax.tokenizers.vocabulary import CODE, CodeByCode, Vocabulary, make_grammar

VOCABULARY = Vocabulary.small(num_codes=12, num_pieces=3)
GRAMMAR = make_grammar(CodeByCode(VOCABULARY), frame_codes=20, text_tokens=4)
CONFIG = TransformerConfig(
  vocab_size=VOCABULARY.size,
  hidden_size=16,
  intermediate_size=32,
  num_hidden_layers=2,
  num_attention_heads=4,
  num_key_value_heads=2,
  max_position_embeddings=256,
)
ADAPTER = LoraConfig(rank=2, alpha=2, dropout=0, targets=("q_proj", "up_proj"), trains_head=False)
PACKING = dataclasses.replace(hardware.CPU, packed_weights=0)


@pytest.fixture(scope="module")
def transformer():
  workload = Workload(sizes=CONFIG, matches_peer=True)
  return workload.random_transformer("float32", sharding.make_mesh(), ADAPTER)


def continue_slowly(forward, context, places, guidance, forced=()):
  """Greedy decoding with no cache: the whole context is read again for each token."""
  tokens, scores = list(context), []
  for place in places[: max(0, CONFIG.max_position_embeddings - len(tokens))]:
    ids = np.array([tokens + [0] * (256 - len(tokens))])
    logits = np.asarray(forward(ids))[0, len(tokens) - 1]
    if guidance and GRAMMAR.kinds[place] == CODE:
      wordless = np.where(VOCABULARY.text_mask()[ids], VOCABULARY.pad, ids)
      unconditional = np.asarray(forward(wordless))[0, len(tokens) - 1]
      logits = unconditional + (1 + guidance) * (logits - unconditional)
    logits = np.where(GRAMMAR.candidates[GRAMMAR.kinds[place]], logits, -np.inf)
    tokens.append(forced[len(scores)] if forced else int(np.argmax(logits)))
    scores.append(special.log_softmax(logits)[tokens[-1]])
    if tokens[-1] == GRAMMAR.stop:
      return tokens[len(context) : -1], True, scores
  return tokens[len(context) :], False, scores


@pytest.mark.parametrize(
  ("decoding", "profile", "guidance", "is_tiny"),
  [
    ("draft", dataclasses.replace(hardware.CPU, panelled_bytes=range(2**40)), 0, True),
    ("plain", hardware.CPU, 0, False),
    ("draft", PACKING, 0, False),
    pytest.param("draft", hardware.CPU, 2, False, marks=pytest.mark.slow),
    pytest.param("draft", hardware.PLAIN, 0, False, marks=pytest.mark.slow),
  ],
  ids=[
    "drafts and panels",
    "plain",
    "packed",
    "guided",
    "an accelerator's forms",
  ],
)
@pytest.mark.usefixtures("all_widths")
def test_any_draft_gives_the_tokens_of_decoding_without_a_cache(
  transformer, monkeypatch, decoding, profile, guidance, is_tiny
):
  """Contexts share an opening, fork, shrink, outgrow the cache and then the model's positions."""
  monkeypatch.setattr(hardware, "CPU", profile)
  monkeypatch.setattr(decode_loop.ShardedWeights, "is_tiny", is_tiny)
  monkeypatch.setattr(decode_loop, "_MAX_LOGIT_TOKENS", 20)
  monkeypatch.setattr(kv_cache, "_BLOCK", 96)
  monkeypatch.setattr(kv_cache, "_LONG_ROW", 256)
  monkeypatch.setattr(decode_loop, "_PANEL", 8)
  monkeypatch.setattr(decode_loop, "_LEAST_PACKED_SEQUENCES", 4)
  forward, lengths = jax.jit(lambda ids: transformer(ids)), []
  opening = np.random.default_rng(0).integers(VOCABULARY.size, size=60).tolist()

  def client(seed):
    rng, context = np.random.default_rng(seed), list(opening)
    for _ in range(3 * seed % 11):
      new = rng.integers(VOCABULARY.size, size=rng.integers(1, 100)).tolist()
      context = context[: rng.integers(2 * len(context) // 3, len(context) + 1)] + new
      places = GRAMMAR.largest_frame if rng.random() < 0.7 else GRAMMAR.words
      forced = []
      if places == GRAMMAR.words and seed % 2:
        forced = [*rng.choice(np.flatnonzero(VOCABULARY.text_mask()), 3).tolist(), GRAMMAR.stop]
      *expected, scores = continue_slowly(forward, context, places, guidance, forced)
      draft = np.array([*expected[0], GRAMMAR.stop, 5, 6])[: rng.integers(40)]
      noise = rng.integers(VOCABULARY.size, size=len(draft))
      draft = np.where(rng.random(len(draft)) < rng.choice([0, 0.1, 1]), noise, draft)
      reply = yield Request(
        context=context, grammar_states=places, draft=draft.tolist(), forced=forced
      )
      assert list(reply[:2]) == expected
      assert reply.log_probability == pytest.approx(sum(scores), abs=1e-3)
      np.testing.assert_allclose(reply.token_log_probs, scores, atol=1e-3)
      lengths.append(len(context))
    return seed

  model = decode_loop.place_weights(
    transformer, sharding.make_mesh("data=1" if profile is PACKING else "data=2")
  )
  assert model.packs_passes(DecodeConfig(), 4) == (profile is PACKING)
  assert isinstance(transformer.lm_head, nnx.Linear)
  sampler = Sampler(
    model,
    GRAMMAR,
    DecodeConfig(decoding=decoding, guidance=guidance),
    count=4,
    slots=256 if guidance else 1,
  )
  assert sorted(sampler.run(map(client, range(11)))) == [(seed, seed) for seed in range(11)]
  assert len(lengths) == 55 and max(lengths) > 230


def test_stacked_layers_are_cut_into_panels(transformer, monkeypatch):
  profile = dataclasses.replace(hardware.CPU, panelled_bytes=range(2**40))
  monkeypatch.setattr(hardware, "CPU", profile)
  monkeypatch.setattr(decode_loop, "_PANEL", 8)
  stack_layers(stacked := nnx.clone(transformer))
  placed = decode_loop.place_weights(stacked, sharding.make_mesh())
  panelled = placed.skeleton.with_weights(placed.weights)
  assert panelled.layers.mlp.gate_proj.kernel.shape == (2, 4, 16, 8)
  ids = np.arange(12)[None]
  found, wanted = (nnx.jit(lambda x: x(ids))(each) for each in (panelled, transformer))
  np.testing.assert_allclose(found, wanted, atol=1e-4)


def test_a_layer_in_panels_keeps_its_bias(monkeypatch):
  monkeypatch.setattr(decode_loop, "_PANEL", 8)
  axes = {"axes": ("embed", "mlp")}
  bias = nnx.initializers.normal(1.0)
  linear = nnx.Linear(4, 16, bias_init=bias, kernel_metadata=axes, rngs=nnx.Rngs(0))
  x = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
  np.testing.assert_allclose(decode_loop._PanelLinear(linear)(x), linear(x), atol=1e-5)


@pytest.mark.parametrize("width", [1, 40])
@pytest.mark.parametrize(
  ("form", "has_window"),
  [(kv_cache.SlicedCache(), True), (kv_cache.TritonCache(interpret=True), False)],
  ids=["sliced", "triton interpreted"],
)
def test_an_accelerators_cache_equals_a_cpus_and_reads_no_unfilled_block(
  monkeypatch, form, has_window, width
):
  monkeypatch.setattr(kv_cache, "_BLOCK", 128)
  rng, slots = np.random.default_rng(width), 384

  def random(*shape):
    return rng.normal(size=shape).astype(jax.numpy.bfloat16)

  keys, values = random(2, 2, 2, slots + kv_cache.WIDEST_PASS, 16)
  new = random(2, width, 4, 16), *random(2, 2, width, 2, 16)
  positions = np.array([[3], [slots - 20]]) + np.arange(width)  # The second runs past the end.
  is_within = positions < slots
  window = (rng.random((2, width, slots)) < 0.5) | (np.arange(slots) == 0) if has_window else None
  cpus = keys[:, :, :slots].mT, values[:, :, :slots]
  cpus, expected = jax.jit(kv_cache.ScatteredCache().attend)(cpus, *new, positions, window)
  keys[:, :, 512:] = values[:, :, 512:] = np.nan
  with jax.set_mesh(sharding.make_mesh("data=2,tensor=2")):
    written, found = jax.jit(form.attend)((keys, values), *new, positions, window)
  np.testing.assert_array_equal(np.asarray(written[0])[:, :, :slots].mT, cpus[0])
  np.testing.assert_array_equal(np.asarray(written[1])[:, :, :slots], cpus[1])
  np.testing.assert_allclose(*(np.asarray(x, "f")[is_within] for x in (found, expected)), atol=0.02)


@pytest.mark.parametrize("mesh", ["data=1", "data=2,tensor=2"])
def test_a_long_cache_read_by_rows_equals_one_read_whole(mesh):
  rng, is_active = np.random.default_rng(0), np.array([False, True, True, True])
  layer = tuple(rng.normal(size=(4, 2, *last)).astype("f") for last in [(8, 128), (128, 8)])
  new = [rng.normal(size=(4, 5, heads, 8)).astype("f") for heads in (4, 2, 2)]
  positions = np.array([[3], [100], [0], [50]]) + np.arange(5)
  _, expected = jax.jit(kv_cache.ScatteredCache().attend)(layer, *new, positions, None)
  with jax.set_mesh(sharding.make_mesh(mesh)):
    _, found = jax.jit(kv_cache.RowwiseCache(is_active).attend)(layer, *new, positions, None)
  np.testing.assert_allclose(
    np.asarray(found), expected * is_active[:, None, None, None], atol=1e-5
  )


@pytest.mark.parametrize("profile", ["CPU", "PLAIN"])
def test_a_copy_takes_only_the_blocks_of_its_slots(lake_model, monkeypatch, profile):
  monkeypatch.setattr(hardware, "CPU", getattr(hardware, profile))
  spec = kv_cache.CacheSpec(lake_model.network.config, sharding.make_mesh("data=2"), np.dtype("f"))
  rng, shapes = np.random.default_rng(0), spec.shapes(4, 512)
  before = jax.tree.map(lambda x: rng.normal(size=x.shape).astype("f"), shapes)
  after = spec.copy_row(jax.device_put(before, spec.layout(4)), 4, 3, 2, range(130, 300))
  for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
    expected = old.copy()
    by_slot = expected.mT if old.shape[3] >= 512 else expected
    by_slot[2, :, 128:384] = by_slot[3, :, 128:384]
    np.testing.assert_array_equal(new, expected)


def drafted(draft, **changes):
  rows = idle_state(1, 2048)
  rows.tokens[0, 1 : 1 + len(draft)] = rows.first_draft[0, 1 : 1 + len(draft)] = draft
  values = {"committed": 1, "draft_end": 1 + len(draft), "limit": 2000, "is_active": True}
  for name, value in (values | {"hits": FIRST_HITS} | changes).items():
    getattr(rows, name)[0] = value
  return rows


def test_one_pass_redrafts_scattered_changes_but_not_the_noise_after_them():
  rows, chosen = drafted([5] * 8), np.array([[5, 6, 9, 5, 7, 8, 5, 5]])
  scores = np.stack([np.where(chosen == 8, -0.1, -1.0)] * 2)
  after = advance(rows, chosen, scores, stop=2, drafts=True)
  assert (after.committed, after.cached) == (3, 2)
  assert after.tokens[0, 1:9].tolist() == [5, 6, 5, 5, 7, 8, 5, 5]
  assert advance(rows, chosen, scores, stop=2, drafts=False).committed == 2


def test_greedy_choices_and_their_scores_equal_numpys_with_ties_and_masks():
  rng = np.random.default_rng(0)
  logits = rng.integers(-3, 3, (3, 20, 70)).astype(np.float32)
  logits[rng.random(logits.shape) < 0.5] = -np.inf
  logits[0, 0, 9] = np.nan
  chosen = jax.jit(lambda x: sample_tokens(x, None, None, 0, 1))(logits)
  np.testing.assert_array_equal(chosen, logits.argmax(axis=-1))
  expected = logits.max(axis=-1) - np.log(np.exp(logits).sum(axis=-1))
  np.testing.assert_allclose(chosen_log_probs(chosen, logits), expected, atol=1e-5)


def test_a_new_draft_is_that_of_a_walk_from_token_to_token():
  rng, one_pass = np.random.default_rng(0), jax.jit(advance, static_argnums=(3, 4))
  for _ in range(200):
    first, before, chosen = rng.integers(5, 8, (3, 12))
    rows, is_sure = drafted(first), rng.random(12) < 0.2
    rows.tokens[0, 1:13] = before
    expected, stays = [], True
    for at in range(12):
      expected.append(chosen[at] if stays or is_sure[at] else first[at])
      stays = expected[-1] == before[at]
    scores = np.stack([np.where(is_sure, -0.1, -1.0)[None]] * 2)
    assert one_pass(rows, chosen[None], scores, 2, True).tokens[0, 1:13].tolist() == expected


@pytest.mark.parametrize("width", [32, 256])
def test_wide_passes_do_not_spoil_a_draft(width):
  """The model goes by the token before, and sometimes by whether all the earlier ones are right."""
  rng, one_pass = np.random.default_rng(0), jax.jit(advance, static_argnums=(3, 4))
  true, is_swayed = rng.integers(3, 5000, 2048), rng.random(2048) < 0.05
  true[0] = 0
  rows = drafted(np.where(rng.random(1024) < 0.25, 5001, true[1:1025]), limit=1025)
  while rows.is_active[0]:
    at = int(rows.cached[0]) + np.arange(width)
    read = np.asarray(rows.tokens)[0, at]
    is_off = (read != true[at]) | (is_swayed[at] & (np.cumsum(read != true[at]) > 0))
    chosen = np.where(is_off, 5002 + (31 * read + at) % 5000, true[at + 1])[None]
    rows = one_pass(rows, chosen, np.full((2, 1, width), -5.0), 2, True)
  assert rows.tokens[0, :1025].tolist() == true[:1025].tolist()
  assert rows.passes[0] < 160  # Checking the first draft alone takes one for each of 256 errors.


def test_passes_narrow_while_a_draft_is_wrong_and_widen_when_it_is_right_again():
  ladder, rows, taken = speculative.pass_widths(1026, True), drafted([5] * 1024), []
  one_pass = jax.jit(advance, static_argnums=(3, 4))
  for token in [6] * 40 + [5] * 20:
    taken.append(int(speculative.best_width(rows, ladder, hardware.CPU.pass_cost)))
    chosen = np.full((1, taken[-1]), token)
    rows = one_pass(
      rows._replace(tokens=drafted([5] * 1024).tokens),
      chosen,
      -1.0 * np.stack([chosen] * 2),
      2,
      True,
    )
  assert (taken[0], taken[-1]) == (32, 256) and set(taken[25:40]) == {1}


def test_samples_follow_the_distribution_that_transformers_gives():
  logits = np.random.default_rng(0).normal(size=(1, 12)).astype("f")
  warpers = [transformers.TemperatureLogitsWarper(0.7), transformers.TopPLogitsWarper(0.8)]
  expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)).softmax(-1)[0]
  places, keys = np.arange(20_000)[None], np.ones((1, 2), np.uint32)
  tokens = jax.jit(sample_tokens, static_argnums=(3, 4))(
    logits[None, places[0] * 0], keys, places, 0.7, 0.8
  )
  shares = np.bincount(tokens[0], minlength=12) / places.size
  np.testing.assert_array_equal(shares > 0, expected > 0)
  np.testing.assert_allclose(shares, expected, atol=0.015)


@pytest.mark.parametrize(("mesh", "readers"), [("data=1", 1), ("data=2", 2)])
def test_a_shared_prefix_is_read_once_on_each_shard(transformer, mesh, readers):
  rng, stats, states = np.random.default_rng(0), CacheStats(), GRAMMAR.largest_frame[:6]
  prompt, *tails = (rng.integers(VOCABULARY.size, size=n).tolist() for n in [200] + [5] * 10)
  forward = jax.jit(lambda ids: transformer(ids))

  def client(number):
    context = [*prompt, number, *tails[number]]
    reply = yield Request(context=context, grammar_states=states)
    *expected, scores = continue_slowly(forward, context, states, 0)
    np.testing.assert_allclose(reply.token_log_probs, scores, atol=1e-3)
    return list(reply[:2]) == expected

  model = decode_loop.place_weights(transformer, sharding.make_mesh(mesh))
  sampler = Sampler(model, GRAMMAR, DecodeConfig(), count=4, slots=256, stats=stats)
  assert sorted(sampler.run(map(client, range(10)))) == [(n, True) for n in range(10)]
  assert (stats.read, stats.reused) == (readers * 200 + 10 * 6, 10 * 200)


def test_a_frame_is_drafted_by_the_like_change_after_the_same_words():
  transitions, frame = Transitions(), lambda *codes: np.array([codes])
  transitions.add("1. Go right.", frame(9, 1, 1, 1), frame(1, 9, 1, 1))
  transitions.add("2. Go right.", frame(1, 9, 1, 1), frame(1, 1, 9, 1))
  assert transitions.draft("7. Go right.", frame(9, 1, 2, 3)).tolist() == [[1, 9, 2, 3]]
  assert transitions.draft("7. Go right.", frame(3, 9, 1, 2)).tolist() == [[3, 1, 9, 2]]
  for words, last in [("7. Go left.", frame(9, 1, 1, 1)), ("7. Go right.", frame(2, 2, 2, 9))]:
    assert transitions.draft(words, last) is last
