"""Rows under a BPE, whose tokens depend on what follows, and a tokenizer that loses detail."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sources import listed

import mvot_jax
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.rows import make_row


@pytest.fixture(scope="module")
def processor(hub_model, tmp_path_factory):
  path = tmp_path_factory.mktemp("wording") / "wording.json"
  wording = {"instruction": "Do: ", "after_picture": "\nSo: ", "actions": {"UP": "Go north. "}}
  path.write_text(json.dumps(wording), "utf-8-sig")
  return hub_model.with_task("minibehavior", path).processor


def test_each_path_of_the_tree_is_a_separately_tokenized_row(processor, room_corpus):
  problem = next(p for p in room_corpus.validation if "up" in p.executed)
  episode, count = processor.episode(problem), len(problem.frames)
  trips = [2, *(step % 3 for step in range(count - 1))]
  sentences = [processor.task.wording.actions[action] for action in problem.actions]
  assert "Go north. " in sentences

  def picture(index, round_trips):
    codes = processor.images.encode_frame(problem.frames[index])
    for _ in range(round_trips):
      codes = processor.images.round_trip(codes)
    return processor.image_format.tokens(codes)

  def tokens(*parts):
    return [
      t for part in parts for t in (processor.text.encode(part) if isinstance(part, str) else part)
    ]

  assert picture(0, 2) != picture(0, 0)
  sep, captions = [processor.vocabulary.sep], problem.captions
  opening = tokens([0], "Do: " + "".join(sentences) + "First picture:\n", picture(0, 2))
  row, text = make_row(processor, episode, range(count), round_trips=trips), captions[0] + "\nSo: "
  earlier = []
  for k, branch in enumerate(row.branches):
    path, words = [*row.trunk[: branch.fork], *branch.stem], episode.trace[2 * k].text
    seen = tokens(opening, "".join(earlier), picture(k, trips[k])) if k else opening
    assert [*path, *branch.words.tokens] == tokens(seen, text, sep, words, sep)
    if k < count - 1:
      target = tokens(picture(k + 1, 0), captions[k + 1], sep)
      assert [*path, *branch.frame.tokens] == tokens(seen, text + words, sep, target)
      assert sum(branch.frame.weights) == len(target)
      earlier, text = [*earlier, text, words], captions[k + 1]


def test_a_host_encodes_its_own_rows_only_and_each_frame_once(processor, room_corpus, monkeypatch):
  corpus = listed(room_corpus, room_corpus.validation[:8])
  settings = RowSettings(
    batch_size=4, branches=1, sample_branches=True, change_weight=1, round_trips=2
  )
  calls, encode = [], processor.images.quantizer.encode
  monkeypatch.setattr(processor.images.quantizer, "encode", lambda x: calls.append(1) or encode(x))
  whole, half = (Batches(corpus, processor, settings, 0, rows) for rows in (None, {2, 3}))
  assert not calls
  mine = half[0]
  for_half = len(calls)
  half[0]
  assert len(calls) == for_half
  np.testing.assert_array_equal(mine.tokens[2:], whole[0].tokens[2:])
  assert len(calls) - for_half > for_half


@pytest.mark.parametrize("way", ["sum_logits", "map_logits"])
def test_chunks_and_scanned_layers_change_no_loss(
  hub_model, processor, room_corpus, monkeypatch, way
):
  row = make_row(processor, processor.episode(room_corpus.validation[0]), [0, 1])
  batch, mvots = pad([row], row.shape(), processor.vocabulary), mvot_jax.mvot_loss(hub_model)

  def loss(model, mvots):
    if way == "sum_logits":
      return jnp.divide(*mvots(model, batch)["loss"])
    found = model.map_logits(optax.softmax_cross_entropy_with_integer_labels, batch)
    return jnp.mean(jnp.sqrt(found) * batch.weights)

  def loss_and_gradient(model):
    step = jax.jit(jax.value_and_grad(lambda x, bound: loss(model.with_params(x), bound)))
    value, gradients = step(model.params, mvots)  # As a trainer passes it: its arrays are traced.
    return value, gradients["embed_tokens"], gradients["lm_head"]

  expected = loss_and_gradient(hub_model)
  monkeypatch.setattr("mvot_jax.model.network._logits_chunk", lambda _: 20)
  assert batch.targets.shape[1] > 40
  found = loss_and_gradient(hub_model.with_remat())
  for got, want in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
    np.testing.assert_allclose(got, want, atol=1e-5)
