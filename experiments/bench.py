"""`mvot bench`: speed beside the PyTorch peer."""

import dataclasses
import importlib.util
from collections.abc import Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax import outputs
from mvot_jax.bench import frames, scaling, traces, training
from mvot_jax.bench.race import Race, Rules
from mvot_jax.bench.sizes import PRESETS
from mvot_jax.environments import files
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments import host, presets
from mvot_jax.experiments.arguments import REQUIRED, Arguments
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.experiments.report.bench_summary import summary
from mvot_jax.options import check_bounds, option
from mvot_jax.reasoner import Model
from mvot_jax.weights import origin, store

_FORMAT_VERSION = 1
_FILE = "bench.json"
_PARTS = ("training", "traces", "frames", "scaling")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(WeightFlags):
  model: str = option("", "The model whose traces to time. By default each shipped one.")
  task: str = option("", "For a --model that was not trained here.")
  wording: str = option("", "A JSON file that replaces its wording.")
  data: str = option("", "Problems for it. By default, generated ones.")
  out: str = option(REQUIRED, "The folder for bench.json.")
  parts: str = option("", f"Some of {','.join(_PARTS)}. By default all, or traces with --model.")
  preset: str = option("cpu", "cpu, 7b (bfloat16, meant for an 80 GB GPU) or tiny (a quick trial).")
  repeats: int = option(3, "Timed runs of each contender.", at_least=1)
  traces: int = option(0, "Traces in a timed run. By default the preset's.", at_least=0)

  def is_small(self) -> bool:
    return store.is_small(self.index())

  def dtype(self) -> str:
    return "float32" if self.is_small() else PRESETS[self.preset].dtype

  def load(self) -> Model:
    model = store.load(self.model, self.dtype(), self.adapter or None, vqgan=self.vqgan or None)
    return model.with_task(self.task or model.task, self.wording or None)


def main(argv: Sequence[str]) -> None:
  flags = Arguments("bench", argv, Flags).over(Flags())
  parts, out = _checked_parts(flags), epath.Path(flags.out).expanduser()
  settings = dataclasses.asdict(flags) | {"out": None, "parts": None}
  outputs.check_free(out, "bench", settings, [_FILE])
  results: dict[str, Any] = {"format_version": _FORMAT_VERSION}
  if (out / _FILE).exists():
    results = files.read_versioned(out / _FILE, _FORMAT_VERSION)
  rules = Rules(flags.repeats, host.prepare_contender)
  for part in parts:
    if "machine" not in results:
      with Race(rules) as race:
        results["machine"] = race.enter("machine", "machine:Machine", PRESETS[flags.preset].dtype)
    if part not in results:
      results |= _measure(part, flags, rules, results["machine"])
      outputs.claim(out, "bench", settings, [_FILE])
      files.write_json(out / _FILE, results)
    print(*summary({part: results[part]}), sep="\n", flush=True)
  print(f"The raw times are in {out / _FILE}")


def _checked_parts(flags: Flags) -> list[str]:
  check_bounds(flags)
  parts = flags.parts.lower().replace(",", " ").split() or (["traces"] if flags.model else _PARTS)
  if unknown := set(parts) - set(_PARTS):
    raise ValueError(f"unknown part {min(unknown)!r}; choose from {', '.join(_PARTS)}")
  if flags.preset not in PRESETS:
    raise ValueError(f"unknown preset {flags.preset!r}; choose from {', '.join(PRESETS)}")
  if flags.model:
    get_task(flags.task or flags.index().get("task", ""))
    if "traces" not in parts:
      raise ValueError("--model is for the part traces")
  elif flags.task or flags.data or flags.wording or flags.adapter or flags.vqgan:
    raise ValueError("--task, --data, --wording, --adapter and --vqgan are for --model")
  has_small_traces = "traces" in parts and any(each.is_small() for each in _each_model(flags))
  has_peer = all(map(importlib.util.find_spec, ("torch", "peft")))
  if ("training" in parts or has_small_traces) and not has_peer:
    raise ValueError("the peer needs PyTorch and PEFT: pip install '.[bench]' in the checkout")
  return [part for part in _PARTS if part in parts]


def _each_model(flags: Flags) -> list[Flags]:
  names = [flags.model] if flags.model else origin.shipped_models()
  return [dataclasses.replace(flags, model=name) for name in names]


def _measure(part: str, flags: Flags, rules: Rules, machine: Mapping[str, Any]) -> dict[str, Any]:
  """Returns the part's results under its name, beside its headline figures."""
  sizes = PRESETS[flags.preset]
  if part == "training":
    recipe = presets.for_chameleon("anole-7b")
    found = training.measure(sizes, recipe, rules, machine["matmul_flops_a_second"])
    headlines = {f"train_{name}": found[name] for name in ("speedup_padded", "speedup_unpadded")}
    return {part: found, **headlines}
  if part == "frames":
    return {part: frames.measure(sizes, rules, machine["memory_bytes_a_second"])}
  if part == "scaling":
    return {part: scaling.measure(sizes.dataset, rules)}
  models = {}
  for each in _each_model(flags):
    workload = traces.Workload(
      load=each.load,
      data=flags.data,
      traces=flags.traces or sizes.traces,
      is_exact=each.dtype() == "float32",
      faces_peer=each.is_small(),
    )
    models[each.model] = traces.measure(workload, rules)
  speedups = filter(None, (model["speedup_over_peer"] for model in models.values()))
  return {part: models, "decode_speedup": min(speedups, default=None)}
