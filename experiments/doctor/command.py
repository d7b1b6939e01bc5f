"""`mvot doctor`: checks this machine's devices and kernels, and times the 7B on an accelerator."""

import collections
import dataclasses
import functools
import importlib.metadata
import math
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.extend

from mvot_jax import outputs
from mvot_jax.environments import bugs, files, maze
from mvot_jax.experiments import presets
from mvot_jax.experiments.bench import machine
from mvot_jax.experiments.doctor import stages
from mvot_jax.experiments.doctor.check import Check
from mvot_jax.experiments.doctor.workload import Workload
from mvot_jax.experiments.jobs import REQUIRED, Job, Location, to_path
from mvot_jax.folder_lock import exclusive
from mvot_jax.model import kernels
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.hardware import GIB
from mvot_jax.options import option
from mvot_jax.sequences.template import Template
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.training import footprint
from mvot_jax.training.config import TrainConfig

FORMAT_VERSION = 1
_FILE = "doctor.json"
_PLUGINS = ("jax-cuda", "jax-rocm", "nvidia-cudnn", "nvidia-nccl")
_WRITTEN_CODES = 128

_Stage = Callable[[stages.Figures], Iterator[Check]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class DoctorJob(Job):
  out: Location = option(REQUIRED, "The folder for doctor.json.")
  attention: str = option(
    "auto", "auto checks every kernel; or dense, blocked, splash, triton or cudnn."
  )
  preset: str = option("anole-7b", "The recipe to try. For small chips, anole-7b-24gb or -16gb.")
  large: bool = option(True, "On an accelerator, also train and decode at the 7B's size.")


def doctor(job: DoctorJob) -> dict[str, Any]:
  """Checks this machine's devices, and returns what doctor.json holds.

  If a check fails, it writes that file and then raises.
  """
  start, preset = time.perf_counter(), presets.for_chameleon(job.preset)
  recipe = dataclasses.replace(preset, attention=job.attention)
  kernels.choose_kernel(job.attention, jax.devices()[0], recipe.dtype)
  with exclusive(out := to_path(job.out)):
    outputs.claim(out, "doctor", {}, [_FILE])
    record = {"format_version": FORMAT_VERSION, "passed": False, **_machine(), "checks": []}
    print(*_about(record), sep="\n", flush=True)
    for name, stage in _stages(recipe, job.large).items():
      files.write_json(out / _FILE, record)  # A driver may hang or abort in the next stage.
      _run(name, stage, record)
      if failed := [check["name"] for check in record["checks"] if not check["passed"]]:
        break
    record |= {"passed": not failed, "seconds": time.perf_counter() - start}
    files.write_json(out / _FILE, record)
  if failed:
    raise ValueError(f"this machine failed: {'; '.join(failed)}. See {out / _FILE}")
  print(f"Every check passed, in {record['seconds']:.0f} s. The figures are in {out / _FILE}")
  return record


def large_workload(recipe: TrainConfig) -> Workload | None:
  """Returns None on a CPU, which would take hours over the 7B."""
  return None if jax.default_backend() == "cpu" else workload_of_7b(recipe)


def workload_of_7b(recipe: TrainConfig) -> Workload:
  """Returns the 7B with the row that `mvot memory` sizes up."""
  vq = VQConfig()
  template = Template(
    wording=maze.WORDING, max_actions=maze.MAX_ACTIONS, numbered=recipe.number_steps
  )
  row = footprint.longest_row(template, vq.side**2 + 2, recipe.branches)
  sizes = TransformerConfig()
  return Workload(sizes=sizes, num_codes=vq.num_embeddings, row=row, written=_WRITTEN_CODES)


def _stages(recipe: TrainConfig, tries_large: bool) -> dict[str, _Stage]:
  """Each relies on those before it. A peak of memory is never reset, so the largest come last."""
  found: dict[str, _Stage] = {
    "attention": lambda _: stages.check_attention(recipe.attention),
    "small_training": functools.partial(stages.check_small_training, recipe),
    "small_decoding": stages.check_small_decoding,
  }
  if tries_large and (large := large_workload(recipe)):
    found["attention_seconds"] = functools.partial(stages.time_attention, large, recipe)
    found["limits"] = functools.partial(_measure_limits, recipe.dtype)
    found["large_decoding"] = functools.partial(stages.try_large_decoding, large, recipe)
    found["large_training"] = functools.partial(stages.try_large_training, large, recipe)
  return found


def _measure_limits(dtype: str, figures: stages.Figures) -> Iterator[Check]:
  figures |= machine.limits(dtype)
  flops, speed = figures["matmul_flops_a_second"], figures["memory_bytes_a_second"]
  print(f"One device multiplies at {flops / 1e12:.3g} TFLOP/s, and reads {speed / 1e9:.0f} GB/s.")
  print("The 7B is next, with random weights. Compiling it takes minutes.", flush=True)
  return iter(())


def _run(name: str, stage: _Stage, record: dict[str, Any]) -> None:
  def note(check: Check) -> None:
    record["checks"].append(dataclasses.asdict(check))
    outcome, (detail, *_) = "ok" if check.passed else "FAILED", check.detail.splitlines()
    print(f"{outcome:7}{check.name}: {detail}", flush=True)

  figures: stages.Figures = {}
  try:
    for check in stage(figures):
      note(check)
  except Exception as error:  # Whatever a driver or a compiler raises is a finding.
    note(Check(name.replace("_", " "), False, f"raised {bugs.describe(error)}"))
    return
  if name == "attention_seconds" and figures:
    print(_attention_times(figures), flush=True)
  if name in _SUMMARIES:
    summary = _SUMMARIES[name](figures, record["limits"]) if figures["fits"] else _no_room(figures)
    print(f"7B {name.removeprefix('large_')}: {summary}", flush=True)
  if figures:
    record[name] = figures


def _attention_times(seconds: Mapping[str, float | None]) -> str:
  times = [
    f"{name} {1000 * x:.1f} ms" if x else f"{name} does not fit" for name, x in seconds.items()
  ]
  fastest = min(seconds, key=lambda name: seconds[name] or math.inf)
  advice = "" if fastest == [*seconds][-1] else f" Train with --attention={fastest}."
  return f"One layer's attention, forward and backward: {', '.join(times)}.{advice}"


def _training(figures: stages.Figures, limits: Mapping[str, float]) -> str:
  peak = figures["devices"] * limits["matmul_flops_a_second"]
  figures["utilisation"] = figures["model_flops"] / figures["seconds"] / peak
  fewer = "only with --branches=1: " if figures["branches"] == 1 else ""
  return (
    f"{fewer}{figures['tokens'] / figures['seconds']:,.0f} tokens a second,"
    f" utilisation {figures['utilisation']:.0%}{_peak(figures)}"
  )


def _decoding(figures: stages.Figures, limits: Mapping[str, float]) -> str:
  peak = figures["devices"] * limits["memory_bytes_a_second"]
  figures["bandwidth_share"] = figures["bytes_read"] / figures["seconds"] / peak
  return (
    f"{figures['tokens'] / figures['seconds']:,.0f} tokens a second,"
    f" bandwidth share {figures['bandwidth_share']:.0%}{_peak(figures)}"
  )


_SUMMARIES = {"large_training": _training, "large_decoding": _decoding}


def _peak(figures: stages.Figures) -> str:
  peak = figures["peak_bytes"]
  return f", peak memory {peak / GIB:.1f} GiB on a device" if peak else ""


def _no_room(figures: stages.Figures) -> str:
  free = "" if figures["free_bytes"] is None else f", and {figures['free_bytes'] / GIB:.1f} is free"
  least = f"{figures['least_bytes'] / GIB:.1f} GiB on each device before any working memory"
  advice = "Try --preset=anole-7b-24gb or anole-7b-16gb, or more devices."
  return f"does not fit. It needs {least}{free}. {advice}"


def _machine() -> dict[str, Any]:
  installed = {each.name or "": each for each in importlib.metadata.distributions()}
  plugins = [name for name in sorted(installed) if name.replace("_", "-").startswith(_PLUGINS)]
  devices = [
    {
      "kind": device.device_kind,
      "compute_capability": getattr(device, "compute_capability", None),
      "bytes_limit": (device.memory_stats() or {}).get("bytes_limit"),
    }
    for device in jax.local_devices()
  ]
  return {
    "platform": jax.default_backend(),
    "platform_version": jax.extend.backend.get_backend().platform_version,
    "devices": devices,
    "versions": outputs.versions() | {name: installed[name].version for name in plugins},
  }


def _about(record: Mapping[str, Any]) -> Iterator[str]:
  kinds = collections.Counter((each["kind"], each["bytes_limit"]) for each in record["devices"])
  for (kind, limit), count in kinds.items():
    room = f", of which JAX may use {limit / GIB:.1f} GiB" if limit else ""
    yield f"Devices: {count} x {kind}{room}"
  yield "Versions: " + ", ".join(map(" ".join, record["versions"].items()))
  if record["platform"] == "cpu":
    yield 'JAX sees no accelerator. If there is one, install "jax[cuda12]" or "jax[tpu]".'
