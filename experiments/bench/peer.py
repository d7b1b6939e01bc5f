"""The peer: Chameleon in PyTorch's transformers, with PEFT."""

import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import peft
import torch
import transformers

from mvot_jax.experiments.bench.peer_example import PeerExample, Tokens
from mvot_jax.experiments.bench.sizes import Sizes, random_tensor
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers.grammar import Grammar

_UNUSED_VQ = {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 4}
_SAMPLED_PADDED_ROWS = 3


class _Peer:
  compile_seconds = 0.0

  def __init__(self, config: TransformerConfig, dtype: str, pad: int):
    if hasattr(os, "sched_getaffinity"):  # As many threads as XLA takes.
      torch.set_num_threads(len(os.sched_getaffinity(0)))
    self._device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    # Upstream masks the logits of the image tokens in this map, so the map names none.
    described = transformers.ChameleonConfig(
      **dataclasses.asdict(config), vocabulary_map={"<image>": pad}, vq_config=_UNUSED_VQ
    )
    with self._device:
      self._model: Any = transformers.AutoModelForImageTextToText.from_config(
        described, dtype=dtype
      )

  def device_peak_bytes(self) -> int | None:
    return torch.cuda.max_memory_allocated() if self._device.type == "cuda" else None

  def rest(self) -> None:
    torch.cuda.empty_cache()

  def platform(self) -> str:
    return "gpu" if self._device.type == "cuda" else "cpu"

  def versions(self) -> dict[str, Any]:
    modules = (torch, transformers, peft)
    versions = {module.__name__: str(module.__version__) for module in modules}
    return {**versions, "threads": torch.get_num_threads()}

  def _tensor(self, values: Any) -> torch.Tensor:
    return torch.tensor(values, device=self._device)


class Training(_Peer):
  """One row at a time, and one optimizer step for the example."""

  def __init__(
    self, sizes: Sizes, peer_example: PeerExample, is_padded: bool, compiles: bool = False
  ):
    super().__init__(sizes.trained, sizes.dtype, peer_example.pad)
    self._sizes, self._lesson, self._is_padded = sizes, peer_example, is_padded
    self._model = peft.get_peft_model(self._model, peft.LoraConfig(**peer_example.lora))
    for name, weight in self._model.named_parameters():
      for wrapper in ("base_model.model.", ".base_layer", ".modules_to_save", ".default"):
        name = name.replace(wrapper, "", 1)
      weight.data.copy_(torch.from_numpy(random_tensor(name, tuple(weight.shape))))
    trained = [weight for weight in self._model.parameters() if weight.requires_grad]
    self._optimizer = torch.optim.AdamW(trained, peer_example.learning_rate, weight_decay=0)
    self._codebook = self._tensor(random_tensor("codebook", (sizes.num_codes, 256)))
    # The mean of the squared distances between all pairs of codes.
    self._mean_distance = 2 * self._codebook.var(0, correction=0).sum()
    targets = np.concatenate([target for _, target in peer_example.rows])
    self._targets = len(targets)
    self._compiles = compiles
    self._row_loss = torch.compile(self._of_tensors, dynamic=True) if compiles else self._of_tensors
    self._codes = int(
      np.sum((targets >= peer_example.codes.start) & (targets < peer_example.codes.stop))
    )

  def timed_rows(self) -> int:
    """Padded rows all have one shape and one cost, so a few stand for the rest."""
    return _SAMPLED_PADDED_ROWS if self._is_padded else len(self._lesson.rows)

  def check(self) -> list[float]:
    """Each timed row's share of the example's loss, with no dropout."""
    self._model.eval()
    with torch.no_grad():
      losses = [self._loss(*row).item() for row in self._lesson.rows[: self.timed_rows()]]
    # Warms up the backward pass and the optimizer. Rows of words and of pictures compile apart.
    self._learn(self._lesson.rows[: 4 if self._compiles else 1])
    return losses

  def run(self) -> None:
    self._learn(self._lesson.rows[: self.timed_rows()])

  def _learn(self, rows: Sequence[tuple[Tokens, Tokens]]) -> None:
    self._model.train()
    for row in rows:
      self._loss(*row).backward()
    norm = torch.nn.utils.clip_grad_norm_(self._optimizer.param_groups[0]["params"], 1.0)
    self._optimizer.step()
    self._optimizer.zero_grad()
    norm.item()  # Waits for a GPU.

  def _loss(self, context: Tokens, target: Tokens) -> torch.Tensor:
    left = self._sizes.padded_context - len(context) if self._is_padded else 0
    right = self._sizes.padded_target - len(target) if self._is_padded else 0
    pad, codes = self._lesson.pad, self._lesson.codes
    ids = self._tensor([[*[pad] * left, *context, *target, *[pad] * right]])
    if self._is_padded:  # As released, with logits for every position.
      mask = ids != pad
      options: dict[str, Any] = {
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
      }
    else:  # With no mask, SDPA takes its causal kernel.
      options = {"logits_to_keep": len(target) + 1}
    labels = self._tensor(target)
    at_codes = torch.nonzero((labels >= codes.start) & (labels < codes.stop))[:, 0]
    return self._row_loss(ids, labels, at_codes, right, options)

  def _of_tensors(
    self,
    ids: torch.Tensor,
    labels: torch.Tensor,
    at_codes: torch.Tensor,
    right: int,
    options: Mapping[str, Any],
  ) -> torch.Tensor:
    codes, output = self._lesson.codes, self._model(input_ids=ids, use_cache=False, **options)
    logits = output.logits[0, -(len(labels) + right + 1) : -(right + 1)].float()
    # Only the rows that the targets need, so the peer holds no 256 MB table of all distances.
    true = self._codebook[labels[at_codes] - codes.start]
    distances = torch.cdist(true, self._codebook).square_().div_(self._mean_distance)
    discrepancy = torch.sum(logits[:, codes][at_codes].softmax(-1) * distances)
    nll = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return nll / self._targets + discrepancy / self._codes


class Decoding(_Peer):
  """Calls `generate` for each step's words and picture, with a KV cache of what still holds."""

  def __init__(
    self,
    config: TransformerConfig,
    weights: Mapping[str, np.ndarray],
    grammar: Grammar,
    requests: Sequence[tuple[Tokens, range]],
  ):
    super().__init__(config, "float32", pad=1)
    self._model.load_state_dict({n: torch.tensor(w) for n, w in weights.items()}, strict=False)
    self._model.eval()
    self._grammar, self._requests = grammar, requests
    self._forbidden = self._tensor(~grammar.candidates)

  def check(self) -> list[Tokens]:
    self._cache, self._cached = transformers.DynamicCache(), list[int]()
    return [self._generate(*request) for request in self._requests]

  def run(self) -> None:
    self.check()

  def _generate(self, context: Tokens, places: range) -> Tokens:
    def follow_grammar(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
      kind = self._grammar.kinds[places[ids.shape[1] - len(context)]]
      return scores.masked_fill(self._forbidden[kind], -torch.inf)

    ids, stop = self._tensor([context]), self._grammar.stop
    kept = int(np.argmin([*map(operator.eq, self._cached, context[:-1]), False]))
    if surplus := len(self._cached) - kept:
      self._cache.crop(-surplus)
    written = self._model.generate(
      input_ids=ids,
      past_key_values=self._cache,
      attention_mask=torch.ones_like(ids),
      logits_processor=transformers.LogitsProcessorList([follow_grammar]),
      max_new_tokens=len(places),
      do_sample=False,
      eos_token_id=stop,
      pad_token_id=stop,
    )
    self._cached = written[0, :-1].tolist()
    return [token for token in written[0, len(context) :].tolist() if token != stop]
