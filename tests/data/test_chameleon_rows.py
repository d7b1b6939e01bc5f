"""Rows under a BPE, whose tokens depend on what follows, and a tokenizer that loses detail."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from flax import nnx

from mvot_jax import codebook_distances
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.model.transformer import stack_layers
from mvot_jax.sequences.rows import make_row, pack
from mvot_jax.training import loss


@pytest.fixture(scope="module")
def processor(hub_model, tmp_path_factory):
  path = tmp_path_factory.mktemp("wording") / "wording.json"
  wording = {"instruction": "Do: ", "after_picture": "\nSo: ", "actions": {"UP": "Go north. "}}
  path.write_text(json.dumps(wording), "utf-8-sig")
  return hub_model.with_task("minibehavior", path)._processor


def test_each_path_of_the_tree_is_a_separately_tokenized_row(processor, room_corpus):
  problem = next(p for p in room_corpus.validation if "up" in p.executed)
  example, count = processor.example(problem), len(problem.frames)
  trips = [2, *(step % 3 for step in range(count - 1))]
  sentences = [processor.template.wording.actions[action] for action in problem.actions]
  assert "Go north. " in sentences

  def picture(index, round_trips):
    codes = processor.images.encode_frame(problem.frames[index])
    for _ in range(round_trips):
      codes = processor.images.round_trip(codes)
    return processor.vocabulary.frame_tokens(codes)

  def tokens(*parts):
    return [
      t for part in parts for t in (processor.text.encode(part) if isinstance(part, str) else part)
    ]

  assert picture(0, 2) != picture(0, 0)
  sep, captions = [processor.vocabulary.sep], problem.captions
  opening = tokens([0], "Do: " + "".join(sentences) + "First picture:\n", picture(0, 2))
  row, text = make_row(processor, example, range(count), round_trips=trips), captions[0] + "\nSo: "
  earlier = []
  for k, branch in enumerate(row.branches):
    path, words = [*row.trunk[: branch.fork], *branch.stem], example.words[k]
    seen = tokens(opening, "".join(earlier), picture(k, trips[k])) if k else opening
    assert [*path, *branch.words.tokens] == tokens(seen, text, sep, words, sep)
    if k < count - 1:
      target = tokens(picture(k + 1, 0), captions[k + 1], sep)
      assert [*path, *branch.picture.tokens] == tokens(seen, text + words, sep, target)
      assert sum(branch.picture.weights) == len(target)
      earlier, text = [*earlier, text, words], captions[k + 1]


def test_a_host_encodes_its_own_rows_only_and_each_frame_once(processor, room_corpus, monkeypatch):
  corpus = dataclasses.replace(room_corpus, train=room_corpus.validation[:8])
  settings = RowSettings(
    batch_size=4, branches=1, sample_branches=True, change_weight=1, round_trips=2
  )
  calls, encode = [], processor.images.encode
  monkeypatch.setattr(processor.images, "encode", lambda x: calls.append(1) or encode(x))
  whole, half = (Batches(corpus, processor, settings, 0, rows) for rows in (None, {2, 3}))
  assert not calls
  mine = half[0]
  for_half = len(calls)
  half[0]
  assert len(calls) == for_half
  np.testing.assert_array_equal(mine.tokens[2:], whole[0].tokens[2:])
  assert len(calls) - for_half > for_half


def test_chunks_and_scanned_layers_change_no_loss(hub_model, processor, room_corpus, monkeypatch):
  row = make_row(processor, processor.example(room_corpus.validation[0]), [0, 1])
  batch = pack([row], row.shape(), processor.vocabulary)
  distances = codebook_distances(processor.images.codebook)

  def loss_and_gradient(transformer):
    def measure(transformer):
      return loss.batch_loss(
        transformer, batch, distances, processor.vocabulary, loss.LossConfig()
      )[0]

    value, gradients = nnx.jit(nnx.value_and_grad(measure))(transformer)
    return value, gradients["embed_tokens"], gradients["lm_head"]

  expected = loss_and_gradient(hub_model._transformer)
  monkeypatch.setattr(loss, "_CHUNK_LOGITS", 0)
  monkeypatch.setattr(loss, "_LEAST_CHUNK", 50)
  stack_layers(stacked := nnx.clone(hub_model._transformer))
  for got, want in zip(*map(jax.tree.leaves, (loss_and_gradient(stacked), expected)), strict=True):
    np.testing.assert_allclose(got, want, atol=1e-5)
