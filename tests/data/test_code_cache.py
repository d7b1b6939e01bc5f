import dataclasses

import numpy as np
import pytest
from etils import epath
from sources import listed

from mvot_jax.data import code_cache
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.model import sharding
from mvot_jax.tokenizers.vqgan import VQGAN

SETTINGS = RowSettings(
  batch_size=4, branches=1, sample_branches=True, change_weight=1, round_trips=2
)


@pytest.fixture(autouse=True)
def small_pools(monkeypatch):
  """A pool's frames are encoded together. Batches 15 and 16 still lie in different pools."""
  monkeypatch.setattr("mvot_jax.data.batches._POOL_BATCHES", 2)


@pytest.fixture(scope="module")
def processor(hub_model):
  return hub_model.with_task("minibehavior").processor


@pytest.fixture(scope="module")
def corpus(room_corpus):
  return listed(room_corpus, room_corpus.validation[:6])


@pytest.fixture
def encoded(monkeypatch):
  """Each batch of pixels that goes to the encoder."""
  seen, encode = [], code_cache.encode_pixels
  monkeypatch.setattr(code_cache, "encode_pixels", lambda *x: seen.append(x[2]) or encode(*x))
  return seen


def tokens(corpus, processor, folder, mesh="fsdp=2,tensor=2"):
  cache = code_cache.CodeCache(
    processor.images, sharding.make_mesh(mesh), folder and epath.Path(folder)
  )
  batches = Batches(corpus, processor, SETTINGS, 0, cache=cache)
  return [batch.tokens for _, batch in batches.stream(range(15, 17))]


def assert_same(found, wanted):
  for one, other in zip(found, wanted, strict=True):
    np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("is_fresh", [False, True])
def test_batches_on_all_devices_give_the_codes_of_one_picture_at_a_time(
  corpus, room_corpus, processor, encoded, tmp_path, is_fresh
):
  corpus, folder = (room_corpus, None) if is_fresh else (corpus, tmp_path)
  plain = Batches(corpus, processor, SETTINGS, 0)
  for found, wanted in zip(tokens(corpus, processor, folder), (plain[15], plain[16]), strict=True):
    # On some CPUs a batch rounds a pixel of a round trip the other way, which can break a near tie.
    assert np.count_nonzero(found != wanted.tokens) <= 1
  assert {tuple(len(s.data) for s in x.addressable_shards) for x in encoded} == {(4, 4, 4, 4)}


def test_codes_are_reused_for_the_same_picture_and_tokenizer_only(
  corpus, processor, encoded, tmp_path
):
  def encodes(corpus=corpus, processor=processor):
    encoded.clear()
    return tokens(corpus, processor, tmp_path), len(encoded)

  first, at_first = encodes()
  again, calls = encodes()
  assert at_first and not calls
  assert_same(again, first)

  for path in tmp_path.glob("*/*"):  # As a kill leaves them.
    path.write_bytes(path.read_bytes()[:-9])
  again, calls = encodes()
  assert calls == at_first
  assert_same(again, first)

  flipped = [dataclasses.replace(p, frames=[x[::-1] for x in p.frames]) for p in corpus.stored]
  assert encodes(corpus=listed(corpus, flipped))[1]
  vqgan = processor.images.quantizer
  other = VQGAN(vqgan.config, vqgan.weights, "meta", resizing=vqgan.resizing).codec()
  assert encodes(processor=dataclasses.replace(processor, images=other))[1]
