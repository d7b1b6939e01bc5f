"""`mvot bench`: speed beside the PyTorch peer."""

import dataclasses
import importlib.util
import os
from collections.abc import Mapping
from typing import Any

from mvot_jax import outputs
from mvot_jax.api import Model
from mvot_jax.environments import files
from mvot_jax.environments.tasks import get_task, task_name
from mvot_jax.experiments import host, launch_record, presets
from mvot_jax.experiments.bench import batches, frames, launches, scaling, traces, training
from mvot_jax.experiments.bench.comparison import Comparison, Rules
from mvot_jax.experiments.bench.sizes import PRESETS
from mvot_jax.experiments.jobs import REQUIRED, Listed, Location, read_list, to_path
from mvot_jax.experiments.model_flags import MethodFlags
from mvot_jax.experiments.report.bench_summary import summary
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option
from mvot_jax.weights import origin, store

_FORMAT_VERSION = 1
_FILE = "bench.json"
_PARTS = ("training", "traces", "frames", "batches", "scaling", "startup", "run")
_REPEATS = 5


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchJob(MethodFlags):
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
    return store.is_small(self.index())

  def dtype(self) -> str:
    return "float32" if self.is_small() else PRESETS[self.preset].dtype

  def load_for_task(self) -> Model:
    model = self.load(self.dtype())
    return model.with_task(self.task or model.task, self.wording or None)


def bench(job: BenchJob) -> dict[str, Any]:
  """Measures speed, and returns what bench.json holds.

  It starts processes, so guard a script with `__main__`.
  """
  parts = _checked_parts(job)
  with exclusive(out := to_path(job.out)):
    repeats = job.repeats or outputs.recorded(out, "bench").get("repeats", _REPEATS)
    job = dataclasses.replace(job, repeats=repeats)
    settings = dataclasses.asdict(job) | {"out": None, "parts": None, "baseline": None}
    outputs.check_free(out, "bench", settings, [_FILE])
    results: dict[str, Any] = {"format_version": _FORMAT_VERSION}
    if (out / _FILE).exists():
      results = files.read_versioned(out / _FILE, _FORMAT_VERSION)
    if "run" in parts and results.get("run", {}).get("baseline") not in (None, _baseline(job)):
      raise FileExistsError(f"{out} holds a run against another baseline; choose another --out")
    rules = Rules(repeats, host.prepare_contender)
    if "machine" not in results:
      with Comparison(rules) as comparison:
        results["machine"] = comparison.enter(
          "machine", "machine:Machine", PRESETS[job.preset].dtype
        )
    for part in parts:
      if part not in results:
        results |= _measure(part, job, rules, results["machine"])
        outputs.claim(out, "bench", settings, [_FILE])
        launch_record.record(out, job)
        files.write_json(out / _FILE, results)
      print(*summary({part: results[part]}), sep="\n", flush=True)
  print(f"The raw times are in {out / _FILE}")
  return results


def _checked_parts(job: BenchJob) -> list[str]:
  possible = [part for part in _PARTS if part != "run" or job.baseline]
  parts = read_list(str(job.parts).lower()) or (["traces"] if job.model else possible)
  if unknown := set(parts) - set(_PARTS):
    raise ValueError(f"unknown part {min(unknown)!r}; choose from {', '.join(_PARTS)}")
  if job.preset not in PRESETS:
    raise ValueError(f"unknown preset {job.preset!r}; choose from {', '.join(PRESETS)}")
  if ("run" in parts) != bool(job.baseline):
    raise ValueError("the part run and --baseline need each other")
  if job.baseline and not (to_path(job.baseline) / "mvot_jax" / "__init__.py").exists():
    raise ValueError(f"{job.baseline} is no checkout of this library: it has no mvot_jax/")
  if job.model:
    get_task(task_name(job.task or job.index().get("task", "")))
    if "traces" not in parts:
      raise ValueError("--model is for the part traces")
  elif job.task or job.data or job.wording or job.adapter or job.vqgan:
    raise ValueError("--task, --data, --wording, --adapter and --vqgan are for --model")
  has_small_traces = "traces" in parts and any(each.is_small() for each in _each_model(job))
  has_peer = all(map(importlib.util.find_spec, ("torch", "peft")))
  if ("training" in parts or has_small_traces) and not has_peer:
    raise ValueError("the peer needs PyTorch and PEFT: pip install '.[bench]' in the checkout")
  return [part for part in _PARTS if part in parts]


def _baseline(job: BenchJob) -> str:
  return os.path.realpath(to_path(job.baseline))


def _each_model(job: BenchJob) -> list[BenchJob]:
  names = [job.model] if job.model else origin.shipped_models()
  return [dataclasses.replace(job, model=name) for name in names]


def _measure(part: str, job: BenchJob, rules: Rules, machine: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the part's results under its name, beside its headline figures."""
  sizes = PRESETS[job.preset]
  if part == "training":
    recipe = presets.for_chameleon("anole-7b")
    found = training.measure(sizes, recipe, rules, machine["matmul_flops_a_second"])
    names = "speedup_padded", "speedup_unpadded", "memory_ratio"
    return {part: found, **{f"train_{name}": found[name] for name in names}}
  if part == "frames":
    found = frames.measure(sizes, rules, machine["memory_bytes_a_second"])
    return {part: found, "draft_speedup_by_change": found.get("draft_speedup_by_change")}
  if part == "batches":
    found = batches.measure(10 * sizes.dataset, rules)
    return {part: found, "batch_speedup": found["speedup"]}
  if part == "scaling":
    return {part: scaling.measure(sizes.dataset, rules)}
  if part == "startup":
    found = launches.measure_startup(sizes.started, rules)
    slowest = {
      name: max(each["timings"][name]["median_seconds"] for each in found.values())
      for name in ("first", "later")
    }
    return {part: found, "solve_seconds": slowest}
  if part == "run":
    found = launches.measure_run(_baseline(job), sizes.run_flags, rules)
    return {part: found, "run_cpu_time_ratio": found["cpu_time_ratio"]}
  models = {}
  for each in _each_model(job):
    workload = traces.Workload(
      load=each.load_for_task,
      data=str(job.data),
      traces=job.traces or sizes.traces,
      is_exact=each.dtype() == "float32",
      # transformers has no model with a window.
      faces_peer=each.is_small() and "window" not in each.index()["transformer"],
    )
    models[str(each.model)] = traces.measure(workload, rules)
  speedups = filter(None, (model["speedup_over_peer"] for model in models.values()))
  return {part: models, "decode_speedup": min(speedups, default=None)}
