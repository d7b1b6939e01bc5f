"""What the benchmark compares must agree. No test here looks at a time."""

import concurrent.futures
import dataclasses
import json
import os

import numpy as np
import pytest

from mvot_jax.experiments import presets
from mvot_jax.experiments.bench import (
  batches,
  command,
  comparison,
  frames,
  launches,
  machine,
  peer,
  scaling,
  training,
)
from mvot_jax.experiments.bench.comparison import Comparison, Rules
from mvot_jax.experiments.bench.sizes import PRESETS

TINY = PRESETS["tiny"]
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
  monkeypatch.setattr(machine, "_STREAMED_BYTES", 2**20)
  monkeypatch.setattr(machine, "_TRIES", 1)


def test_drafts_plain_decoding_and_the_peer_write_the_same_traces(mvot, one_process, tmp_path):
  printed = mvot("bench", model="frozenlake-small", preset="tiny", repeats=1, out=tmp_path)
  found = json.loads((tmp_path / "bench.json").read_text())["traces"]["frozenlake-small"]
  assert found["draft_equals_plain"] and set(found["timings"]) == {"draft", "plain", "peer"}
  assert found["fewer_passes"] > 3
  assert f"{found['fewer_passes']:.1f}x fewer passes" in printed


def test_a_batch_is_held_against_every_tenth_problem_solved_alone(one_process):
  found = batches.measure(2, Rules(1, print))
  assert found["problems"] == {"batched": 2, "one_by_one": 1}


def test_scaling_times_a_dataset_and_ten_times_as_much(one_process, monkeypatch):
  counts = []
  monkeypatch.setattr(scaling, "results_of", lambda _, problems, __: counts.append(len(problems)))
  scaling.measure(2, Rules(2, print))
  assert counts[2:] == [2, 20, 2, 20]  # The first two calls warm up.


def test_packed_rows_have_the_loss_of_the_peers_rows_padded_or_not():
  ours = training.Training(TINY, presets.for_chameleon("anole-7b"))
  peer_example, loss = ours.peer_example(), ours.check()
  unpadded, padded = (peer.Training(TINY, peer_example, is_padded) for is_padded in (False, True))
  before = unpadded.check()
  assert len(before) == 2 * TINY.actions + 1
  assert sum(before) == pytest.approx(loss, abs=1e-4)
  np.testing.assert_allclose(padded.check(), before[:3], atol=1e-5)
  unpadded.run()
  ours.run()
  assert sum(unpadded.check()) < sum(before) and ours.check() < loss


@pytest.mark.slow
def test_the_command_times_traces_beside_the_peer(mvot, mvot_error, tmp_path, monkeypatch):
  enter = Comparison.enter

  def with_the_machine_measured_here(self, name, kind, *arguments):
    """A process of its own would multiply a GiB, eight times over."""
    if kind == "machine:Machine":
      return machine.Machine(*arguments).check()
    return enter(self, name, kind, *arguments)

  monkeypatch.setattr(Comparison, "enter", with_the_machine_measured_here)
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
  run = launches.Run({**os.environ, "PYTHONPATH": str(tmp_path)}, ["--steps=2"])
  for _ in range(2):
    run.run()
  assert run.accuracy() == [0.25, 0.25] and len(run.cpu_seconds()) == 2
  with pytest.raises(OSError, match="mvot run ended with status 1: no such flag"):
    run.check()


def test_contenders_that_disagree_are_not_timed(monkeypatch):
  replies = iter([[3, 7], [3, 8]])
  monkeypatch.setattr(Comparison, "enter", lambda *_: frames.Reply(next(replies), False, 1))
  with pytest.raises(FloatingPointError, match="other tokens from draft_2_percent_wrong"):
    frames.measure(TINY, Rules(1, print), bandwidth=1)


def test_a_synthetic_draft_is_wrong_in_the_stated_share_of_codes():
  sizes = dataclasses.replace(TINY, frame_side=32)
  true = [3, *np.random.default_rng(0).integers(5, 5 + sizes.num_codes, 1024).tolist()]
  drafts = [frames.Frame(sizes, true, share)._request.draft for share in (0.02, 1.0)]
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
  monkeypatch.setattr(Comparison, "enter", lambda *_: {})
  monkeypatch.setattr(command, "summary", lambda _: [])
  monkeypatch.setattr(command.scaling, "measure", lambda *_: {})
  monkeypatch.setattr(launches, "measure_run", lambda x, *_: {"baseline": x, "cpu_time_ratio": 1})
  for name in "ab":
    (tmp_path / name / "mvot_jax").mkdir(parents=True)
    (tmp_path / name / "mvot_jax/__init__.py").touch()
  out = tmp_path / "out"
  mvot("bench", parts="scaling", out=out)
  mvot("bench", parts="run", baseline=tmp_path / "a", out=out)
  assert {"scaling", "run"} <= json.loads((out / "bench.json").read_text()).keys()
  assert "another baseline" in mvot_error("bench", parts="run", baseline=tmp_path / "b", out=out)
