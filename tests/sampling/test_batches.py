"""Many traces at once: independent samples, and as many rows as there is memory for."""

import dataclasses

import jax
import numpy as np
import pytest

from mvot_jax.model import sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sampling import kv_cache, rollout
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sampler import take_turns
from mvot_jax.sampling.speculative import idle_state, pack_state, unpack_state

SAMPLING = {"temperature": 2.0, "seed": 3}


def written(trace):
  return repr([[(step.text, step.codes.tolist()) for step in trace.steps], trace.ending])


@pytest.mark.usefixtures("all_widths")
def test_samples_differ_and_do_not_depend_on_the_batch(lake_model, lakes):
  first, second = [problem for problem in lakes if 2 < len(problem.executed) < 8][:2]
  found = list(map(written, lake_model.solve_all([first, second], samples=4, **SAMPLING)))
  assert len(set(found)) == 8
  assert found[0] == written(lake_model.solve(first, **SAMPLING))
  assert found[6] == written(lake_model.solve(second, sample=2, **SAMPLING))
  with pytest.raises(ValueError, match="temperature above 0"):
    lake_model.solve_all([first], samples=2)


@pytest.mark.parametrize(
  ("mesh", "free_gib", "cache_gib", "rows"),
  [("data=1", 46, 0, 11), ("tensor=4", 46, 0, 46), ("data=1", 46, 6, 3), ("data=1", None, 0, 2)],
)
def test_the_7b_cache_follows_free_memory(mesh, free_gib, cache_gib, rows):
  """One trace takes 2 GiB: 32 layers of 4,096 keys and values of 4,096 two-byte numbers."""
  config = TransformerConfig(
    vocab_size=65536,
    hidden_size=4096,
    intermediate_size=11008,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=32,
  )
  spec = kv_cache.CacheSpec(config, sharding.make_mesh(mesh), np.dtype("f2"))
  free = free_gib and free_gib * 2**30
  assert spec.traces_that_fit(DecodeConfig(cache_gib=cache_gib), free) == rows


def test_the_caches_size_changes_no_result():
  assert dataclasses.replace(DecodeConfig(), cache_gib=1.0, sample=2).sampling() is None


@pytest.mark.parametrize("width", [0, 6])
def test_rows_come_back_whole_from_one_array(width):
  rng = np.random.default_rng(width)
  rows = idle_state(3, 5)
  if width:
    rows = rows._replace(vectors=np.ones((3, 2, width), "f"), hidden=np.ones((3, width), "f"))
  rows = jax.tree.map(
    lambda x: (rng.random(x.shape) * 99 * (x.dtype != bool)).astype(x.dtype), rows
  )
  rows.is_active[1] = True
  on_device = jax.jit(lambda table, vectors: pack_state(unpack_state(table, vectors)))
  np.testing.assert_equal(
    unpack_state(np.array(on_device(pack_state(rows), rows.vectors)), rows.vectors), rows
  )


def test_samplers_that_take_turns_give_the_traces_of_one(lake_model, lakes, monkeypatch):
  problems, counts = [problem for problem in lakes if len(problem.executed) < 4][:3], []

  def counted(samplers, *others):
    counts.append(len(samplers))
    return take_turns(samplers, *others)

  monkeypatch.setattr(rollout, "take_turns", counted)
  monkeypatch.setattr(rollout, "batch_rows", lambda _: 1)
  found = lake_model.solve_all(problems, samples=2, **SAMPLING)
  expected = [lake_model.solve(x, sample=n, **SAMPLING) for x in problems for n in range(2)]
  assert set(counts) == {1, 2} and list(map(written, found)) == list(map(written, expected))
