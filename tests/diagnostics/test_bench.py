"""What the benchmark compares must agree. No test here looks at a time."""

import concurrent.futures
import dataclasses
import json
import os

import numpy as np
import pytest

from mvot_jax.experiments.diagnostics import comparison, contenders, peer, workloads
from mvot_jax.experiments.diagnostics.bench import BenchJob, Benchmark
from mvot_jax.experiments.diagnostics.comparison import Comparison
from mvot_jax.sampling.clients import Reply

TINY = contenders.PRESETS["tiny"]
OTHER_CHECKOUT = """
import os, pathlib, sys

def main():
  if sys.argv[1:] != ["run", "--steps=2", "--out=out"]:
    return "no such flag"
  pathlib.Path(os.environ["JAX_COMPILATION_CACHE_DIR"], "program").touch(exist_ok=False)
  os.mkdir("out")
  pathlib.Path("out/metrics.json").write_text('{"accuracy": 0.25}')
"""


class InThisProcess(concurrent.futures.Executor):
  """Stands in for a contender's process, and keeps its contender apart from the others."""

  def __init__(self, *_):
    self._contender = None

  def submit(self, function, *arguments):
    comparison._contender = self._contender
    future = concurrent.futures.Future()
    future.set_result(function(*arguments))
    self._contender = comparison._contender
    return future


@pytest.fixture
def one_process(monkeypatch):
  monkeypatch.setattr(concurrent.futures, "ProcessPoolExecutor", InThisProcess)


@pytest.fixture(autouse=True)
def brief_limits(monkeypatch):
  monkeypatch.setattr(workloads, "_STREAMED_BYTES", 2**20)
  monkeypatch.setattr(workloads, "_MATMUL_TRIES", 1)


@pytest.fixture
def tiny(monkeypatch):
  monkeypatch.setitem(contenders.PRESETS, "tiny", dataclasses.replace(TINY, problems=2))
  return BenchJob(preset="tiny", out="unused")


@pytest.mark.usefixtures("all_widths")
def test_drafts_plain_decoding_and_the_peer_write_the_same_traces(mvot, one_process, tmp_path):
  printed = mvot("bench", model="frozenlake-small", preset="tiny", repeats=1, out=tmp_path)
  found = json.loads((tmp_path / "bench.json").read_text())["traces"]["frozenlake-small"]
  assert found["draft_equals_plain"] and set(found["timings"]) == {"draft", "plain", "peer"}
  assert found["fewer_passes"] > 3
  assert f"{found['fewer_passes']:.1f}x fewer passes" in printed


@pytest.mark.slow
def test_a_batch_is_held_against_every_tenth_problem_solved_alone(one_process, tiny):
  found = Benchmark(tiny, 1, {}).measure_batches()["batches"]
  assert found["problems"] == {"batched": 20, "one_by_one": 2}


def test_scaling_times_a_dataset_and_ten_times_as_much(one_process, tiny, monkeypatch):
  counts = []
  monkeypatch.setattr(
    contenders, "evaluate_problems", lambda _, problems, __: counts.append(len(problems))
  )
  Benchmark(tiny, 2, {}).measure_scaling()
  assert counts[2:] == [2, 20, 2, 20]  # The first two calls warm up.


def test_packed_rows_have_the_loss_of_the_peers_rows_padded_or_not():
  ours = contenders.LoraTraining(TINY)
  peer_example, loss = ours.peer_example(), ours.warm_up()
  unpadded, padded = (peer.PeerTraining(peer_example, is_padded) for is_padded in (False, True))
  before = unpadded.warm_up()
  assert len(before) == 2 * TINY.actions + 1
  assert sum(before) == pytest.approx(loss, abs=1e-4)
  np.testing.assert_allclose(padded.warm_up(), before[:3], atol=1e-5)
  unpadded.run()
  ours.run()
  assert sum(unpadded.warm_up()) < sum(before) and ours.warm_up() < loss


@pytest.mark.slow
def test_the_command_times_traces_beside_the_peer(mvot, mvot_error, tmp_path, monkeypatch):
  add = Comparison.add

  def with_the_machine_measured_here(self, name, kind, *arguments):
    """A process of its own would multiply a GiB, eight times over."""
    if kind == "contenders:MachineLimits":
      return contenders.MachineLimits(*arguments).run()
    return add(self, name, kind, *arguments)

  monkeypatch.setattr(Comparison, "add", with_the_machine_measured_here)
  flags = {"model": "frozenlake-small", "preset": "tiny", "repeats": 2, "out": tmp_path}
  assert "x the peer" in mvot("bench", **flags)
  results = json.loads((tmp_path / "bench.json").read_text())
  timings = results["traces"]["frozenlake-small"]["timings"]
  assert results["decode_speedup"] == pytest.approx(
    sum(timings["peer"]["seconds"]) / sum(timings["draft"]["seconds"])
  )
  mvot("bench", **flags)
  assert json.loads((tmp_path / "bench.json").read_text()) == results
  mvot("bench", **{name: flags[name] for name in flags.keys() - {"repeats"}})
  assert "its repeats is 2, not 5" in mvot_error("bench", **flags | {"repeats": 5})


def test_the_baseline_runs_its_own_code_with_no_compiled_programs(tmp_path):
  (package := tmp_path / "mvot_jax/experiments").mkdir(parents=True)
  for folder in package, package.parent:
    (folder / "__init__.py").touch()
  (package / "cli.py").write_text(OTHER_CHECKOUT)
  run = comparison.RunCommand({**os.environ, "PYTHONPATH": str(tmp_path)}, ["--steps=2"])
  for _ in range(2):
    run.run()
  assert run.accuracy == [0.25, 0.25] and len(run.cpu_seconds) == 2
  with pytest.raises(OSError, match="mvot run ended with status 1: no such flag"):
    run.warm_up()


def test_contenders_that_disagree_are_not_timed(tiny, monkeypatch):
  replies = iter([[3, 7], [3, 8]])
  monkeypatch.setattr(Comparison, "add", lambda *_: Reply(next(replies), False, 1))
  with pytest.raises(FloatingPointError, match="other tokens from draft_2_percent_wrong"):
    Benchmark(tiny, 1, {}).measure_frames()


def test_a_synthetic_draft_is_wrong_in_the_stated_share_of_codes():
  preset = dataclasses.replace(TINY, decoded=dataclasses.replace(TINY.decoded, frame_side=32))
  true = [3, *np.random.default_rng(0).integers(5, 5 + TINY.decoded.num_codes, 1024).tolist()]
  drafts = [contenders.FrameDecoding(preset, true, x)._trial.request.draft for x in (0.02, 1.0)]
  assert [np.count_nonzero(np.subtract(draft, true)) for draft in drafts] == [21, 1024]


@pytest.mark.parametrize(
  ("flags", "cause"),
  [
    ({"parts": "speed"}, "unknown part 'speed'"),
    ({"preset": "huge"}, "unknown preset"),
    ({"repeats": 0}, "repeats must be at least 1"),
    ({"parts": "run"}, "need each other"),
    ({"baseline": "absent"}, "absent is no checkout"),
    ({"data": "x"}, "are for --model"),
    ({"model": "maze-small", "parts": "frames"}, "is for the part traces"),
    ({"model": "absent"}, "no such model folder"),
  ],
)
def test_bad_flags(mvot_error, tmp_path, flags, cause):
  assert cause in mvot_error("bench", out=tmp_path / "out", **flags)
  assert not (tmp_path / "out").exists()


def test_a_baseline_may_join_a_folder_but_not_replace_another(
  mvot, mvot_error, tmp_path, monkeypatch
):
  monkeypatch.setattr(Comparison, "add", lambda *_: {})
  timing = {"median_seconds": 1, "spread": 0, "compile_seconds": 0, "peak_bytes": 1}
  monkeypatch.setattr(Comparison, "time", lambda _: {"ours": timing, "baseline": timing})
  monkeypatch.setattr(Comparison, "get", lambda *_: [1.0])
  for name in "ab":
    (tmp_path / name / "mvot_jax").mkdir(parents=True)
    (tmp_path / name / "mvot_jax/__init__.py").touch()
  out = tmp_path / "out"
  mvot("bench", parts="scaling", out=out)
  mvot("bench", parts="run", baseline=tmp_path / "a", out=out)
  assert {"scaling", "run"} <= json.loads((out / "bench.json").read_text()).keys()
  assert "another baseline" in mvot_error("bench", parts="run", baseline=tmp_path / "b", out=out)
