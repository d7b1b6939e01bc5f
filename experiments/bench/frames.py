"""One long frame from a model of random weights, with drafts that are wrong by design."""

import math
from typing import Any

import numpy as np

from mvot_jax.experiments.bench import synthetic
from mvot_jax.experiments.bench.comparison import Comparison, Rules, require
from mvot_jax.experiments.bench.ours import Ours
from mvot_jax.experiments.bench.sizes import Sizes
from mvot_jax.model import sharding
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import place_weights
from mvot_jax.sampling.rollout import grammar_of
from mvot_jax.sampling.sampler import Client, Reply, Request, Sampler
from mvot_jax.weights.tensors import tensor_shapes

# A real VQGAN changes so many of the codes in a move on FrozenLake, and on MiniBehavior.
_REAL_CHANGES = {"draft_25_percent_wrong": 0.25, "draft_46_percent_wrong": 0.46}
_WRONG_SHARES = {"draft_2_percent_wrong": 0.02, **_REAL_CHANGES, "draft_all_wrong": 1.0}


def measure(sizes: Sizes, rules: Rules, bandwidth: float) -> dict[str, Any]:
  """Synthetic: a draft is plain decoding's own frame, with a share of its codes replaced."""
  with Comparison(rules) as comparison:
    plain: Reply = comparison.enter("plain", "frames:Frame", sizes, None, 0.0)
    for name, share in _WRONG_SHARES.items() if sizes.is_exact else ():
      drafted = comparison.enter(name, "frames:Frame", sizes, plain.tokens, share)
      require(drafted.tokens == plain.tokens, f"other tokens from {name} than from plain decoding")
    timings = comparison.time()
    passes = {name: comparison.ask(name, "passes") for name in timings}
    facts = comparison.ask("plain", "facts")
  seconds = {name: timing.median for name, timing in timings.items()}
  found = {
    "synthetic": True,
    **facts,
    "distinct_codes": len(set(plain.tokens[1:])),
    "passes": passes,
    "timings": {name: timing.record() for name, timing in timings.items()},
    "plain_bandwidth_utilisation": facts["bytes_a_frame"] / seconds["plain"] / bandwidth,
  }
  if sizes.is_exact:
    found["draft_speedup"] = seconds["plain"] / seconds["draft_2_percent_wrong"]
    found["worst_case_slowdown"] = seconds["draft_all_wrong"] / seconds["plain"]
    found["draft_speedup_by_change"] = {
      str(share): seconds["plain"] / seconds[name] for name, share in _REAL_CHANGES.items()
    }
  return found


class Frame(Ours):
  """The context has a prompt and two frames. It is read in `check`, and then stays in the cache."""

  def __init__(self, sizes: Sizes, true: list[int] | None, wrong_share: float):
    super().__init__()
    self._sizes, rng = sizes, np.random.default_rng(0)
    processor, problem = synthetic.processor(sizes, sizes.decoded), synthetic.problem(sizes)
    episode, vocabulary = processor.episode(problem), processor.vocabulary
    context = processor.context_tokens(episode.before(episode.prompt_length + 3))
    codes, draft = sizes.frame_side**2, np.array(true or [], int)
    if true:
      wrong = 1 + rng.permutation(codes)[: math.ceil(wrong_share * codes)]
      others = draft[wrong] - vocabulary.first_code + rng.integers(1, sizes.num_codes, len(wrong))
      draft[wrong] = vocabulary.first_code + others % sizes.num_codes
    self._request = Request(
      context=[*context, vocabulary.sep],
      grammar_states=range(1 + codes),
      draft=draft.tolist(),
    )
    mesh = sharding.make_mesh()
    model = place_weights(synthetic.transformer(sizes.decoded, sizes.dtype, mesh), mesh)
    config = DecodeConfig(decoding="draft" if true else "plain")
    slots = len(self._request.context) + len(self._request.grammar_states)
    self._sampler = Sampler(model, grammar_of(processor), config, 1, slots)

  def check(self) -> Reply:
    def ask() -> Client[Reply]:
      return (yield self._request)

    ((_, self._reply),) = self._sampler.run([ask()])
    return self._reply

  def run(self) -> None:
    self.check()

  def passes(self) -> int:
    return self._reply.passes

  def facts(self) -> dict[str, int]:
    """Each token must read every weight but the embeddings, and the keys and values so far."""
    config, tokens = self._sizes.decoded, len(self._request.grammar_states)
    counts = {name: math.prod(shape) for name, shape in tensor_shapes(config).items()}
    weights = sum(count for name, count in counts.items() if "embed" not in name)
    slot = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim
    values = tokens * (weights + slot * (len(self._request.context) + tokens // 2))
    size = np.dtype(self._sizes.dtype).itemsize
    return {"parameters": sum(counts.values()), "bytes_a_frame": values * size}
