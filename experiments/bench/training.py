"""LoRA training at the paper's sequence shape: our packed rows against the peer's separate ones."""

import dataclasses
import shutil
import time
from typing import Any

import jax
import numpy as np

from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.sources import stored_corpus
from mvot_jax.environments import maze
from mvot_jax.experiments import host
from mvot_jax.experiments.bench import synthetic
from mvot_jax.experiments.bench.comparison import Comparison, Rules, require
from mvot_jax.experiments.bench.ours import Ours, all_cores_or_one_accelerator
from mvot_jax.experiments.bench.peer_example import PeerExample
from mvot_jax.experiments.bench.sizes import Sizes
from mvot_jax.model import sharding
from mvot_jax.model.network import Network
from mvot_jax.sequences.rows import make_row
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.flops import row_flops
from mvot_jax.training.footprint import stepper_of

_MADE_BATCHES = 32  # To time the input pipeline alone.
_COMPILED = "peer_compiled"


def measure(sizes: Sizes, recipe: TrainConfig, rules: Rules, matmul_peak: float) -> dict[str, Any]:
  """Times are for one example and its optimizer step. Each ratio takes the peer at its best."""
  with Comparison(rules) as comparison:
    loss = comparison.enter("ours", "training:Training", sizes, recipe)
    peer_example, facts = comparison.ask("ours", "peer_example"), comparison.ask("ours", "facts")
    unpadded = comparison.enter("peer_unpadded", "peer:Training", sizes, peer_example, False)
    padded = comparison.enter("peer_padded", "peer:Training", sizes, peer_example, True)
    tolerance = 1e-4 if sizes.is_exact else 2e-2
    require(abs(loss - sum(unpadded)) <= tolerance, f"losses of {loss} and {sum(unpadded)}")
    require(np.allclose(padded, unpadded[: len(padded)], 0, tolerance), "other losses if padded")
    if sizes.compiles_peer and shutil.which("c++"):  # `torch.compile` needs one.
      compiled = comparison.enter(_COMPILED, "peer:Training", sizes, peer_example, False, True)
      require(np.allclose(compiled, unpadded, 0, tolerance), "other losses if compiled")
    timings = comparison.time()
    peer = comparison.ask("peer_padded", "versions")
  ours = timings["ours"]
  rivals = [timings[name] for name in ("peer_unpadded", _COMPILED) if name in timings]
  padded_seconds = timings["peer_padded"].median * len(unpadded) / len(padded)
  return {
    **facts,
    "peer": peer,
    "loss": {"ours": loss, "peer": sum(unpadded)},
    "rows": {"example": len(unpadded), "timed_when_padded": len(padded)},
    "timings": {name: timing.record() for name, timing in timings.items()},
    "peer_padded_example_seconds": padded_seconds,
    "speedup_padded": padded_seconds / ours.median,
    "speedup_unpadded": min(rival.median for rival in rivals) / ours.median,
    "memory_ratio": ours.peak_bytes / min(rival.peak_bytes for rival in rivals),
    "flop_utilisation": facts["model_flops"] / ours.median / matmul_peak,
    "input_share_of_a_step": facts["input_seconds"] / ours.median,
  }


class Training(Ours):
  """The trainer's own pipeline and step. A batch is one example's rows."""

  def __init__(self, sizes: Sizes, recipe: TrainConfig):
    super().__init__()
    host.free_memory_after_compiling()  # As `mvot train` does.
    host.return_freed_memory()
    self._sizes, self._processor = sizes, synthetic.processor(sizes, sizes.trained)
    self._problem, rows = synthetic.problem(sizes), -(-(sizes.actions + 1) // sizes.branches)
    self._config = dataclasses.replace(recipe, steps=1000, dtype=sizes.dtype, remat=sizes.remat)
    mesh, adapter = all_cores_or_one_accelerator(rows), self._config.lora()
    transformer = synthetic.transformer(sizes.trained, sizes.dtype, mesh, adapter)
    network = Network.from_transformer(transformer, adapter).for_training(sizes.remat, donate=True)
    self._stepper = stepper_of(network, self._processor.images.codebook, self._config, mesh)
    self._state = self._stepper.first_state(sharding.place(network.params, mesh))
    corpus = stored_corpus(maze, {"train": [self._problem], "validation": []}, "drawn")
    settings = RowSettings(
      batch_size=rows, branches=sizes.branches, sample_branches=False, change_weight=1
    )
    batches = Batches(corpus, self._processor, settings, seed=0)
    start, made = time.perf_counter(), [batches[number] for number in range(_MADE_BATCHES)]
    self._first, self._input_seconds = made[0], (time.perf_counter() - start) / len(made)

  def check(self) -> float:
    """The loss with no dropout."""
    loss = self._stepper.validate(self._state, [self._first])["loss"]
    jax.block_until_ready(self._stepper.step(self._state, [(0, self._first)]))
    return loss

  def run(self) -> None:
    self._state, _ = jax.block_until_ready(self._stepper.step(self._state, [(1, self._first)]))

  def peer_example(self) -> PeerExample:
    vocabulary, adapter = self._processor.vocabulary, self._config.lora()
    row = make_row(self._processor, self._processor.episode(self._problem))
    rows = []
    for branch in row.branches:
      for leaf in (branch.words.tokens, branch.picture.tokens):
        if leaf:
          cut = leaf.index(vocabulary.sep) + 1
          rows.append(([*row.trunk[: branch.fork], *branch.stem, *leaf[:cut]], leaf[cut:]))
    lora = {
      "r": adapter.rank,
      "lora_alpha": adapter.alpha,
      "lora_dropout": adapter.dropout,
      "target_modules": list(adapter.targets),
      "modules_to_save": ["lm_head"],
    }
    rate = self._config.learning_rate
    return PeerExample(
      rows=rows, pad=vocabulary.pad, codes=vocabulary.codes, lora=lora, learning_rate=rate
    )

  def facts(self) -> dict[str, Any]:
    """Model FLOPs leave out padding: the first step has no stem, and the ending no picture."""
    shape, sizes, rows = self._first.shape, self._sizes, self.peer_example().rows
    whole = dataclasses.replace(shape, branches=sizes.actions)
    return {
      "tokens": {
        "ours": self._first.tokens.size,
        "peer_unpadded": sum(len(context) + len(target) for context, target in rows),
        "peer_padded": len(rows) * (sizes.padded_context + sizes.padded_target),
      },
      "input_seconds": self._input_seconds,
      "model_flops": row_flops(sizes.trained, whole, trains_blocks=False),
    }
