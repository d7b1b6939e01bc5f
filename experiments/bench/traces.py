"""Whole traces of a trained model at batch 1: drafts, plain decoding and the peer."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np

from mvot_jax.api import Model
from mvot_jax.environments import datasets, sampling
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.bench.comparison import Comparison, Rules, require
from mvot_jax.experiments.bench.ours import Ours
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import sampling_weights
from mvot_jax.sampling.rollout import Rollout, grammar_of
from mvot_jax.sampling.sampler import Client, Reply, Request, Sampler
from mvot_jax.sampling.trace import Trace
from mvot_jax.weights import tensors


@dataclasses.dataclass(frozen=True, kw_only=True)
class Workload:
  load: Callable[[], Model]  # Called in each contender's process.
  data: str  # Empty for generated problems.
  traces: int
  is_exact: bool
  faces_peer: bool


def measure(workload: Workload, rules: Rules) -> dict[str, Any]:
  """A timed run makes all of the traces."""
  count = workload.traces
  with Comparison(rules) as comparison:
    written = {
      way: comparison.enter(way, "traces:Traces", workload, way) for way in ("draft", "plain")
    }
    is_equal = written["draft"] == written["plain"]
    require(is_equal or not workload.is_exact, "other traces from drafts than from plain decoding")
    if workload.faces_peer:
      for_peer, replies = comparison.ask("draft", "transcript")
      require(
        comparison.enter("peer", "peer:Decoding", *for_peer) == replies,
        "other tokens from the peer",
      )
    timings = comparison.time()
    passes = {way: comparison.ask(way, "passes") / count for way in written}
    changed = comparison.ask("draft", "changed_share")
  seconds = {name: timing.median / count for name, timing in timings.items()}
  return {
    "traces": count,
    "draft_equals_plain": is_equal,
    "share_of_codes_changed_between_true_frames": changed,
    "passes_a_trace": passes,
    "seconds_a_trace": seconds,
    "timings": {name: timing.record() for name, timing in timings.items()},
    "fewer_passes": passes["plain"] / passes["draft"],
    "speedup_over_plain": seconds["plain"] / seconds["draft"],
    "speedup_over_peer": seconds["peer"] / seconds["draft"] if workload.faces_peer else None,
  }


class Traces(Ours):
  """`Model.solve` on test problems, from pixels to answer."""

  def __init__(self, workload: Workload, decoding: str):
    super().__init__()
    model, count = workload.load(), workload.traces
    self._model, self._decoding = model, decoding
    if workload.data:
      problems = datasets.read_problems(workload.data, frames=model.frames or None, task=model.task)
      self._problems = (sampling.spread(problems, count) * count)[:count]
    else:
      task, sizes = get_task(model.task), model.processor.images.sizes
      self._problems = sampling.draw_split(task, "test", count, 0, sizes)

  def check(self) -> list[Any]:
    self.run()
    return [
      ([(step.text, step.codes.tolist(), step.caption) for step in trace.steps], trace.ending)
      for trace in self._traces
    ]

  def run(self) -> None:
    self._traces = [
      self._model.solve(problem, self._decoding, check=False) for problem in self._problems
    ]

  def passes(self) -> int:
    return sum(trace.passes for trace in self._traces)

  def changed_share(self) -> float:
    """It bounds the gain from drafts, and needs the tokenizer alone."""
    encode, shares = self._model.processor.images.encode_known_frame, []
    for problem in self._problems:
      codes = [encode(frame, problem.size) for frame in problem.frames]
      shares += [np.mean(a != b) for a, b in itertools.pairwise(codes)]
    return float(np.mean(shares))

  def transcript(self) -> tuple[tuple[Any, ...], list[list[int]]]:
    """Returns the arguments of `peer.Decoding`, and our reply to each request among them."""
    model, log = self._model, list[tuple[Request, Reply]]()
    grammar = grammar_of(model.processor)

    def overheard(client: Client[Trace]) -> Client[None]:
      try:
        request = next(client)
        while True:
          log.append((request, (yield request)))
          request = client.send(log[-1][1])
      except StopIteration:
        return

    prompts = (model.prompt(problem.frames[0], problem.actions) for problem in self._problems)
    sampler = Sampler(sampling_weights(model.network, rows=1), grammar, DecodeConfig(), 1, slots=1)
    list(sampler.run(overheard(Rollout(model.processor, each).run(grammar)) for each in prompts))
    weights = dict(tensors.to_tensors(model.network.transformer()))
    requests = [(request.context, request.grammar_states) for request, _ in log]
    return (model.network.config, weights, grammar, requests), [r.tokens for _, r in log]
