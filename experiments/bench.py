"""`mvot bench`: speed beside the PyTorch peer."""

import dataclasses
import importlib.util
from collections.abc import Iterator, Sequence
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
from mvot_jax.experiments.report.bench_summary import summary
from mvot_jax.options import check_bounds, option
from mvot_jax.weights import origin, store

_FORMAT_VERSION = 1
_FILE = "bench.json"
_PARTS = ("training", "traces", "frames", "scaling")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags:
  out: str = option(REQUIRED, "The folder for bench.json.")
  parts: str = option("", f"Some of {','.join(_PARTS)}. By default all, or traces with --model.")
  preset: str = option("cpu", "cpu, 7b (bfloat16, for one 80 GB GPU) or tiny (a quick trial).")
  repeats: int = option(3, "Timed runs of each contender.", at_least=1)
  model: str = option("", "The model whose traces to time. By default each shipped one.")
  task: str = option("", "For a --model that was not trained here.")
  data: str = option("", "Problems for --model. By default, generated ones.")
  traces: int = option(0, "Traces in a timed run. By default the preset's.", at_least=0)


def main(argv: Sequence[str]) -> None:
  flags = Arguments("bench", argv, Flags).over(Flags())
  parts, out = _checked_parts(flags), epath.Path(flags.out).expanduser()
  settings = dataclasses.asdict(flags) | {"out": None, "parts": parts}
  outputs.check_free(out, "bench", None, [_FILE])
  results: dict[str, Any] = {"format_version": _FORMAT_VERSION}
  for found in _measure(flags, parts):
    outputs.claim(out, "bench", settings, [_FILE])
    results |= found
    files.write_json(out / _FILE, results)  # After every part, so that an interruption keeps it.
    print(*summary(found), sep="\n", flush=True)
  print(f"The raw times are in {out / _FILE}")


def _checked_parts(flags: Flags) -> list[str]:
  check_bounds(flags)
  parts = flags.parts.lower().replace(",", " ").split() or (["traces"] if flags.model else _PARTS)
  if unknown := set(parts) - set(_PARTS):
    raise ValueError(f"unknown part {min(unknown)!r}; choose from {', '.join(_PARTS)}")
  if flags.preset not in PRESETS:
    raise ValueError(f"unknown preset {flags.preset!r}; choose from {', '.join(PRESETS)}")
  if (flags.task or flags.data) and not flags.model:
    raise ValueError("--task and --data are for --model")
  index = store.read_index(flags.model) if flags.model else {}
  if flags.model:
    get_task(flags.task or index.get("task", ""))
  faces_peer = "training" in parts or (
    "traces" in parts and (store.is_small(index) or not flags.model)
  )
  if faces_peer and not all(map(importlib.util.find_spec, ("torch", "peft"))):
    raise ValueError("the peer needs PyTorch and PEFT: pip install '.[bench]' in the checkout")
  return [part for part in _PARTS if part in parts]


def _measure(flags: Flags, parts: Sequence[str]) -> Iterator[dict[str, Any]]:
  sizes, rules = PRESETS[flags.preset], Rules(flags.repeats, host.prepare_contender)
  with Race(rules) as race:
    machine = race.enter("machine", "machine:Machine", sizes.dtype)
  if "training" in parts:
    recipe = presets.for_chameleon("anole-7b")
    found = training.measure(sizes, recipe, rules, machine["matmul_flops_a_second"])
    headlines = {f"train_{name}": found[name] for name in ("speedup_padded", "speedup_unpadded")}
    yield {"machine": machine, "training": found, **headlines}
  if "traces" in parts:
    models = {}
    for source in [flags.model] if flags.model else origin.shipped_models():
      dtype = "float32" if store.is_small(store.read_index(source)) else sizes.dtype
      workload = traces.Workload(
        source, flags.task, flags.data, dtype, flags.traces or sizes.traces
      )
      models[source] = traces.measure(workload, rules)
    speedups = filter(None, (model["speedup_over_peer"] for model in models.values()))
    yield {"machine": machine, "traces": models, "decode_speedup": min(speedups, default=None)}
  if "frames" in parts:
    yield {
      "machine": machine,
      "frames": frames.measure(sizes, rules, machine["memory_bytes_a_second"]),
    }
  if "scaling" in parts:
    yield {"machine": machine, "scaling": scaling.measure(sizes.dataset, rules)}
