import threading

import pytest

from mvot_jax.data.batches import Batches, RowSettings


def test_batches_are_made_ahead_and_an_error_waits_its_turn(room_corpus, room_model, monkeypatch):
  failed = threading.Event()

  def make(_, number):
    if number == 5:
      failed.set()
      raise ValueError("bad picture")
    return -number

  monkeypatch.setattr(Batches, "__getitem__", make)
  stream = Batches(room_corpus, room_model.processor, RowSettings(), 0).stream(range(2, 100))
  assert next(stream) == (2, -2)
  assert failed.wait(timeout=60)
  assert [next(stream), next(stream)] == [(3, -3), (4, -4)]
  with pytest.raises(ValueError, match="bad picture"):
    next(stream)
