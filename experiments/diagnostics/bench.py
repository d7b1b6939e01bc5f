"""`mvot bench`: measures speed, beside PyTorch's transformers and PEFT."""

import dataclasses
import importlib.util
import os
import shutil
import statistics
from collections.abc import Iterator
from typing import Any

import numpy as np

import mvot_jax
from mvot_jax.checkpoints import folders, store
from mvot_jax.environments.registry import resolve_game_task
from mvot_jax.experiments import jobs
from mvot_jax.experiments.diagnostics.comparison import Comparison, require
from mvot_jax.experiments.diagnostics.contenders import PRESETS
from mvot_jax.experiments.jobs import REQUIRED, Listed, read_list, to_path
from mvot_jax.experiments.model_flags import MethodFlags
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option

_FORMAT_VERSION = 1
_FILE = "bench.json"
_PARTS = ("training", "traces", "frames", "batches", "scaling", "startup", "run")
_REPEATS = 5
_DATASET_MODEL = "frozenlake-small"
# The serial contender solves every tenth problem. Its problems are timed independently, so a sample
# is representative.
_STRIDE = 10
# The shares of codes that one move changes under a real VQGAN, on FrozenLake and on MiniBehavior.
_REAL_CHANGES = {"draft_25_percent_wrong": 0.25, "draft_46_percent_wrong": 0.46}
_WRONG_SHARES = {"draft_2_percent_wrong": 0.02, **_REAL_CHANGES, "draft_all_wrong": 1.0}

_Json = dict[str, Any]


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchJob(MethodFlags):
  """The flags of `mvot bench`."""

  model: Location = option("", "The model whose traces to time. By default each shipped one.")
  task: str = option("", "For a --model that was not trained here.")
  wording: Location = option("", "A JSON file that replaces its wording.")
  data: Location = option("", "Problems for it. By default, generated ones.")
  out: Location = option(REQUIRED, "The folder for bench.json.")
  parts: Listed = option("", f"Some of {','.join(_PARTS)}. By default all, or traces with --model.")
  baseline: Location = option("", "Another checkout of this library. The part run needs it.")
  preset: str = option("cpu", "cpu, 7b (bfloat16, meant for an 80 GB GPU) or tiny (a quick trial).")
  repeats: int | None = option(None, "Timed runs of each: 5, or as --out began.", at_least=1)
  traces: int = option(0, "Traces in a timed run. By default the preset's.", at_least=0)

  def is_small(self) -> bool:
    """Returns whether --model is a small model, and not Chameleon."""
    return bool(self.model) and not store.is_pretrained(self.read_index())

  def dtype(self) -> str:
    """Returns the type that --model runs in."""
    return "float32" if self.is_small() else PRESETS[self.preset].dtype

  def load_for_task(self) -> mvot_jax.Model:
    """Returns --model, set up for its task and wording."""
    model = self.load(self.dtype())
    return model.with_task(self.task or model.task, self.wording or None)


def bench(job: BenchJob) -> dict[str, Any]:
  """Measures speed, prints a summary, writes bench.json, and returns its contents.

  It starts processes, so guard a script with `__main__`.
  """
  parts = _choose_parts(job)
  out = to_path(job.out)
  with lock_folder(out):
    repeats = job.repeats or outputs.recorded_settings(out, "bench").get("repeats", _REPEATS)
    job = dataclasses.replace(job, repeats=repeats)
    settings = dataclasses.asdict(job) | {"out": None, "parts": None, "baseline": None}
    outputs.check_free(out, "bench", settings, [_FILE])
    results: _Json = {"format_version": _FORMAT_VERSION}
    if (out / _FILE).exists():
      results = files.read_versioned(out / _FILE, _FORMAT_VERSION)
    if "run" in parts and "run" in results and results["run"]["baseline"] != _baseline_path(job):
      raise FileExistsError(f"{out} holds a run against another baseline; choose another --out")
    if "machine" not in results:
      with Comparison(repeats) as comparison:
        dtype = PRESETS[job.preset].dtype
        results["machine"] = comparison.add("machine", "contenders:MachineLimits", dtype)
    benchmark = Benchmark(job, repeats, results["machine"])
    for part in parts:
      if part not in results:
        results |= getattr(benchmark, f"measure_{part}")()
        outputs.claim(out, "bench", settings, [_FILE])
        jobs.write_flag_file(out, job)
        files.write_json(out / _FILE, results)
      print(*_summarize(part, results[part]), sep="\n", flush=True)
  print(f"The raw times are in {out / _FILE}")
  return results


def _choose_parts(job: BenchJob) -> list[str]:
  """Checks the flags, and returns the parts to run, in order."""
  parts = read_list(str(job.parts).lower())
  if not parts and job.model:
    parts = ["traces"]
  elif not parts:
    parts = [part for part in _PARTS if part != "run" or job.baseline]
  if unknown := set(parts) - set(_PARTS):
    raise ValueError(f"unknown part {min(unknown)!r}; choose from {', '.join(_PARTS)}")
  if job.preset not in PRESETS:
    raise ValueError(f"unknown preset {job.preset!r}; choose from {', '.join(PRESETS)}")
  if ("run" in parts) != bool(job.baseline):
    raise ValueError("the part run and --baseline need each other")
  if job.baseline and not (to_path(job.baseline) / "mvot_jax" / "__init__.py").exists():
    raise ValueError(f"{job.baseline} is no checkout of this library: it has no mvot_jax/")
  if job.model:
    resolve_game_task(job.task or job.read_index().get("task", ""))
    if "traces" not in parts:
      raise ValueError("--model is for the part traces")
  elif job.task or job.data or job.wording or job.adapter or job.vqgan:
    raise ValueError("--task, --data, --wording, --adapter and --vqgan are for --model")
  has_small_traces = "traces" in parts and any(each.is_small() for each in _jobs_by_model(job))
  has_peer = all(map(importlib.util.find_spec, ("torch", "peft")))
  if ("training" in parts or has_small_traces) and not has_peer:
    raise ValueError("the peer needs PyTorch and PEFT: pip install '.[bench]' in the checkout")
  return [part for part in _PARTS if part in parts]


def _baseline_path(job: BenchJob) -> str:
  return os.path.realpath(to_path(job.baseline))


def _jobs_by_model(job: BenchJob) -> list[BenchJob]:
  """Returns a copy of the job for each model whose traces are timed."""
  names = [job.model] if job.model else folders.shipped_models()
  return [dataclasses.replace(job, model=name) for name in names]


class Benchmark:
  """The parts of the benchmark. Each returns its entry of bench.json, and its headline metrics."""

  def __init__(self, job: BenchJob, repeats: int, machine: _Json):
    self._job = job
    self._preset = PRESETS[job.preset]
    self._repeats = repeats
    self._machine = machine
    # In bfloat16, rounding decides between close tokens, and two programs may differ.
    self._is_exact = self._preset.dtype == "float32"

  def measure_training(self) -> _Json:
    """Times one example and its LoRA step: our packed rows against the peer's separate ones."""
    tolerance = 1e-4 if self._is_exact else 2e-2
    with Comparison(self._repeats) as comparison:
      loss = comparison.add("ours", "contenders:LoraTraining", self._preset)
      example = comparison.call("ours", "peer_example")
      work = comparison.call("ours", "count_work")
      unpadded = comparison.add("peer_unpadded", "peer:PeerTraining", example, False)
      padded = comparison.add("peer_padded", "peer:PeerTraining", example, True)
      require(abs(loss - sum(unpadded)) <= tolerance, f"losses of {loss} and {sum(unpadded)}")
      require(np.allclose(padded, unpadded[: len(padded)], 0, tolerance), "other losses if padded")
      if self._preset.compiles_peer and shutil.which("c++"):  # `torch.compile` needs a compiler.
        compiled = comparison.add("peer_compiled", "peer:PeerTraining", example, False, True)
        require(np.allclose(compiled, unpadded, 0, tolerance), "other losses if compiled")
      timings = comparison.time()
      versions = comparison.call("peer_padded", "versions")
    seconds = _medians(timings)
    rivals = timings.keys() - {"ours", "peer_padded"}  # Each ratio uses the peer's best variant.
    padded_seconds = seconds["peer_padded"] * len(unpadded) / len(padded)
    ratios = {
      "speedup_padded": padded_seconds / seconds["ours"],
      "speedup_unpadded": min(seconds[name] for name in rivals) / seconds["ours"],
      "memory_ratio": timings["ours"]["peak_bytes"] / min(timings[x]["peak_bytes"] for x in rivals),
    }
    flops_per_second = work["model_flops"] / seconds["ours"]
    result = {
      **work,
      "peer": versions,
      "loss": {"ours": loss, "peer": sum(unpadded)},
      "rows": {"example": len(unpadded), "timed_when_padded": len(padded)},
      "timings": timings,
      "peer_padded_example_seconds": padded_seconds,
      **ratios,
      "flop_utilisation": flops_per_second / self._machine["matmul_flops_a_second"],
      "input_share_of_a_step": work["input_seconds"] / seconds["ours"],
    }
    return {"training": result, **{f"train_{name}": ratio for name, ratio in ratios.items()}}

  def measure_traces(self) -> _Json:
    """Times whole traces of trained models at batch 1: drafts, plain decoding and the peer."""
    results = {str(job.model): self._measure_model(job) for job in _jobs_by_model(self._job)}
    speedups = filter(None, (result["speedup_over_peer"] for result in results.values()))
    return {"traces": results, "decode_speedup": min(speedups, default=None)}

  def _measure_model(self, job: BenchJob) -> _Json:
    """Times the traces of one model. Each timed run decodes all of the traces."""
    count = job.traces or self._preset.traces
    # transformers has no model with a window.
    has_peer = job.is_small() and "window" not in job.read_index()["transformer"]
    with Comparison(self._repeats) as comparison:
      arguments = job.load_for_task, str(job.data), count
      drafted = comparison.add("draft", "contenders:TraceDecoding", *arguments, "draft")
      plain = comparison.add("plain", "contenders:TraceDecoding", *arguments, "plain")
      if job.dtype() == "float32":
        require(drafted == plain, "other traces from drafts than from plain decoding")
      if has_peer:
        peer_arguments, replies = comparison.call("draft", "record_requests")
        peer_replies = comparison.add("peer", "peer:PeerDecoding", *peer_arguments)
        require(peer_replies == replies, "other tokens from the peer")
      timings = comparison.time()
      passes = {name: comparison.get(name, "passes") / count for name in ("draft", "plain")}
      changed = comparison.call("draft", "changed_share")
    seconds = {name: median / count for name, median in _medians(timings).items()}
    return {
      "traces": count,
      "draft_equals_plain": drafted == plain,
      "share_of_codes_changed_between_true_frames": changed,
      "passes_a_trace": passes,
      "seconds_a_trace": seconds,
      "timings": timings,
      "fewer_passes": passes["plain"] / passes["draft"],
      "speedup_over_plain": seconds["plain"] / seconds["draft"],
      "speedup_over_peer": seconds["peer"] / seconds["draft"] if has_peer else None,
    }

  def measure_frames(self) -> _Json:
    """Times one long frame of a random model, with drafts that are wrong in known shares."""
    with Comparison(self._repeats) as comparison:
      plain = comparison.add("plain", "contenders:FrameDecoding", self._preset, [], 0.0)
      for name, share in _WRONG_SHARES.items() if self._is_exact else ():
        reply = comparison.add(name, "contenders:FrameDecoding", self._preset, plain.tokens, share)
        require(reply.tokens == plain.tokens, f"other tokens from {name} than from plain decoding")
      timings = comparison.time()
      passes = {name: comparison.get(name, "passes") for name in timings}
      work = comparison.call("plain", "count_work")
    seconds = _medians(timings)
    bytes_per_second = work["bytes_a_frame"] / seconds["plain"]
    result = {
      "synthetic": True,
      **work,
      "distinct_codes": len(set(plain.tokens[1:])),
      "passes": passes,
      "timings": timings,
      "plain_bandwidth_utilisation": bytes_per_second / self._machine["memory_bytes_a_second"],
    }
    if self._is_exact:
      result["draft_speedup"] = seconds["plain"] / seconds["draft_2_percent_wrong"]
      result["worst_case_slowdown"] = seconds["draft_all_wrong"] / seconds["plain"]
      result["draft_speedup_by_change"] = {
        str(share): seconds["plain"] / seconds[name] for name, share in _REAL_CHANGES.items()
      }
    return {"frames": result, "draft_speedup_by_change": result.get("draft_speedup_by_change")}

  def measure_batches(self) -> _Json:
    """Times many problems in batches, against one call for each of them."""
    dataset = _DATASET_MODEL, 10 * self._preset.problems
    with Comparison(self._repeats) as comparison:
      batched = comparison.add("batched", "contenders:BatchedSolving", *dataset)
      serial = comparison.add("one_by_one", "contenders:SerialSolving", *dataset, _STRIDE)
      require(batched[::_STRIDE] == serial, "other traces in batches than one by one")
      timings = comparison.time()
    problems = {"batched": len(batched), "one_by_one": len(serial)}
    seconds = {name: median / problems[name] for name, median in _medians(timings).items()}
    result = {
      "model": _DATASET_MODEL,
      "problems": problems,
      "seconds_a_problem": seconds,
      "timings": timings,
      "speedup": seconds["one_by_one"] / seconds["batched"],
    }
    return {"batches": result, "batch_speedup": result["speedup"]}

  def measure_scaling(self) -> _Json:
    """Measures how evaluation's time and memory grow with ten times the problems."""
    count = self._preset.problems
    with Comparison(self._repeats) as comparison:
      comparison.add("small", "contenders:DatasetEvaluation", _DATASET_MODEL, count)
      comparison.add("tenfold", "contenders:DatasetEvaluation", _DATASET_MODEL, 10 * count)
      timings = comparison.time()
    small, tenfold = timings.values()
    result = {
      "model": _DATASET_MODEL,
      "problems": [count, 10 * count],
      "timings": timings,
      "time_ratio": tenfold["median_seconds"] / small["median_seconds"],
      "memory_ratio": tenfold["peak_bytes"] / small["peak_bytes"],
    }
    return {"scaling": result}

  def measure_startup(self) -> _Json:
    """Times `mvot solve` from start to answer, with no compiled programs and then with them."""
    results = {}
    for model in self._preset.startup_models:
      with Comparison(self._repeats) as comparison:
        comparison.add("first", "comparison:SolveCommand", dict(os.environ), model, False)
        comparison.add("later", "comparison:SolveCommand", dict(os.environ), model, True)
        results[model] = {"timings": comparison.time()}
    medians = [_medians(result["timings"]) for result in results.values()]
    slowest = {name: max(seconds[name] for seconds in medians) for name in ("first", "later")}
    return {"startup": results, "solve_seconds": slowest}

  def measure_run(self) -> _Json:
    """Times `mvot run` beside the same command from another checkout."""
    baseline, flags = _baseline_path(self._job), self._preset.run_flags
    ours = dict(os.environ)
    with Comparison(self._repeats) as comparison:
      comparison.add("ours", "comparison:RunCommand", ours, flags)
      comparison.add("baseline", "comparison:RunCommand", ours | {"PYTHONPATH": baseline}, flags)
      timings = comparison.time()
      cpu = {name: comparison.get(name, "cpu_seconds") for name in timings}
      accuracy = {name: comparison.get(name, "accuracy") for name in timings}
    result = {
      "baseline": baseline,
      "cpu_seconds": cpu,
      "accuracy": accuracy,
      "timings": timings,
      "cpu_time_ratio": statistics.median(cpu["ours"]) / statistics.median(cpu["baseline"]),
    }
    return {"run": result, "run_cpu_time_ratio": result["cpu_time_ratio"]}


def _medians(timings: _Json) -> dict[str, float]:
  """Returns each contender's median seconds."""
  return {name: timing["median_seconds"] for name, timing in timings.items()}


def _summarize(part: str, results: _Json) -> Iterator[str]:
  """Yields the lines that the terminal shows for one part."""
  by_model = results if part in ("traces", "startup") else {"": results}
  for model, result in by_model.items():
    yield from _headlines(part, model, result)
    for name, timing in result["timings"].items():
      compile_seconds = timing["compile_seconds"]
      compiling = f"compiling {compile_seconds:5.1f} s, " if compile_seconds else ""
      yield (
        f"  {name:24}{timing['median_seconds']:8.2f} s, spread {timing['spread']:4.0%}, "
        f"{compiling}peak {timing['peak_bytes'] / 1e9:5.2f} GB"
      )


def _headlines(part: str, model: str, result: _Json) -> Iterator[str]:
  """Yields the sentences that state a part's main metrics."""
  if part == "training":
    rows = result["rows"]
    yield (
      f"LoRA training, one example ({rows['timed_when_padded']} of its {rows['example']} rows if "
      f"padded): {result['speedup_padded']:.1f}x the padded peer, {result['speedup_unpadded']:.1f}x"
      f" the unpadded; {result['flop_utilisation']:.0%} of the matmul peak"
    )
    if "memory_ratio" in result:
      yield f"It takes {result['memory_ratio']:.2f}x the unpadded peer's memory"
  elif part == "traces":
    peer = f", {result['speedup_over_peer']:.1f}x the peer" if result["speedup_over_peer"] else ""
    yield (
      f"{model}, {result['traces']} traces: drafts take {result['fewer_passes']:.1f}x fewer passes,"
      f" and are {result['speedup_over_plain']:.1f}x as fast as plain decoding{peer}; "
      f"{result['share_of_codes_changed_between_true_frames']:.1%} of codes change in a step"
    )
  elif part == "frames":
    yield (
      f"One frame, {result['parameters'] / 1e6:.0f}M random parameters: plain decoding uses "
      f"{result['plain_bandwidth_utilisation']:.0%} of the memory bandwidth"
    )
    if "draft_speedup" in result:
      yield (
        f"Synthetic drafts: {result['draft_speedup']:.1f}x as fast if 2% are wrong, "
        f"{result['worst_case_slowdown']:.2f}x the time if all are"
      )
    for share, speedup in result.get("draft_speedup_by_change", {}).items():
      yield f"With {float(share):.0%} of the codes changed: {speedup:.1f}x as fast"
  elif part == "batches":
    count = result["problems"]["batched"]
    yield f"{count:,} problems in batches: {result['speedup']:.1f}x as fast as one by one"
  elif part == "scaling":
    yield (
      f"Evaluating ten times the problems: {result['time_ratio']:.1f}x the time, "
      f"{result['memory_ratio']:.2f}x the memory"
    )
  elif part == "startup":
    yield f"mvot solve --model={model}, from start to answer"
  elif part == "run":
    ours, baseline = (min(result["accuracy"][name]) for name in ("ours", "baseline"))
    yield (
      f"mvot run: {result['cpu_time_ratio']:.2f}x the baseline's CPU time, with an accuracy of "
      f"{ours:.1%} against its {baseline:.1%}"
    )
