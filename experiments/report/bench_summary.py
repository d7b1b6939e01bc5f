"""A benchmark's results as lines for the terminal."""

from collections.abc import Iterator, Mapping
from typing import Any


def summary(results: Mapping[str, Any]) -> Iterator[str]:
  if found := results.get("training"):
    rows = found["rows"]
    yield (
      f"LoRA training, one example ({rows['timed_when_padded']} of its {rows['example']} rows if "
      f"padded): {found['speedup_padded']:.1f}x the padded peer, {found['speedup_unpadded']:.1f}x "
      f"the unpadded; {found['flop_utilisation']:.0%} of the matmul peak"
    )
    if "memory_ratio" in found:
      yield f"It takes {found['memory_ratio']:.2f}x the unpadded peer's memory"
    yield from _timings(found)
  for name, found in results.get("traces", {}).items():
    peer = f", {found['speedup_over_peer']:.1f}x the peer" if found["speedup_over_peer"] else ""
    yield (
      f"{name}, {found['traces']} traces: drafts take {found['fewer_passes']:.1f}x fewer passes, "
      f"and are {found['speedup_over_plain']:.1f}x as fast as plain decoding{peer}; "
      f"{found['share_of_codes_changed_between_true_frames']:.1%} of codes change in a step"
    )
    yield from _timings(found)
  if found := results.get("frames"):
    yield (
      f"One frame, {found['parameters'] / 1e6:.0f}M random parameters: plain decoding uses "
      f"{found['plain_bandwidth_utilisation']:.0%} of the memory bandwidth"
    )
    if "draft_speedup" in found:
      yield (
        f"Synthetic drafts: {found['draft_speedup']:.1f}x as fast if 2% are wrong, "
        f"{found['worst_case_slowdown']:.2f}x the time if all are"
      )
    for share, speedup in found.get("draft_speedup_by_change", {}).items():
      yield f"With {float(share):.0%} of the codes changed: {speedup:.1f}x as fast"
    yield from _timings(found)
  if found := results.get("batches"):
    count = found["problems"]["batched"]
    yield f"{count:,} problems in batches: {found['speedup']:.1f}x as fast as one by one"
    yield from _timings(found)
  if found := results.get("scaling"):
    yield (
      f"Evaluating ten times the problems: {found['time_ratio']:.1f}x the time, "
      f"{found['memory_ratio']:.2f}x the memory"
    )
    yield from _timings(found)
  for name, found in results.get("startup", {}).items():
    yield f"mvot solve --model={name}, from start to answer"
    yield from _timings(found)
  if found := results.get("run"):
    ours, baseline = (min(found["accuracy"][name]) for name in ("ours", "baseline"))
    yield (
      f"mvot run: {found['cpu_time_ratio']:.2f}x the baseline's CPU time, with an accuracy of "
      f"{ours:.1%} against its {baseline:.1%}"
    )
    yield from _timings(found)


def _timings(found: Mapping[str, Any]) -> Iterator[str]:
  for name, timing in found["timings"].items():
    compiling = f"compiling {seconds:5.1f} s, " if (seconds := timing["compile_seconds"]) else ""
    yield (
      f"  {name:24}{timing['median_seconds']:8.2f} s, spread {timing['spread']:4.0%}, "
      f"{compiling}peak {timing['peak_bytes'] / 1e9:5.2f} GB"
    )
