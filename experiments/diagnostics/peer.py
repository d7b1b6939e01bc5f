"""The benchmark's peer: Chameleon in PyTorch's transformers, with PEFT."""

import dataclasses
import operator
import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import peft
import torch
import transformers

from mvot_jax.experiments.diagnostics.comparison import Contender
from mvot_jax.experiments.diagnostics.peer_inputs import (
  CODE_CHANNELS,
  PeerExample,
  Tokens,
  random_tensor,
)
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers.vocabulary import Grammar

_UNUSED_VQ = {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 4}
_TIMED_PADDED_ROWS = 3  # Padded rows all have one shape and one cost, so a few stand for the rest.


class _Peer(Contender):
  """A contender that holds transformers' Chameleon."""

  def __init__(self, config: TransformerConfig, dtype: str, pad: int):
    if hasattr(os, "sched_getaffinity"):  # PyTorch gets as many threads as XLA uses.
      torch.set_num_threads(len(os.sched_getaffinity(0)))
    self.platform = "gpu" if torch.cuda.is_available() else "cpu"
    self._device = torch.device("cuda" if self.platform == "gpu" else "cpu")
    # Upstream masks the logits of the image tokens in this map, so the map names none.
    chameleon = transformers.ChameleonConfig(
      **dataclasses.asdict(config), vocabulary_map={"<image>": pad}, vq_config=_UNUSED_VQ
    )
    with self._device:
      self._model = transformers.AutoModelForImageTextToText.from_config(chameleon, dtype=dtype)

  def peak_bytes(self) -> int:
    return torch.cuda.max_memory_allocated() if self.platform == "gpu" else super().peak_bytes()

  def release_memory(self) -> None:
    torch.cuda.empty_cache()

  def versions(self) -> dict[str, Any]:
    """Returns the versions of the peer's libraries, and its number of threads."""
    versions = {module.__name__: str(module.__version__) for module in (torch, transformers, peft)}
    return {**versions, "threads": torch.get_num_threads()}

  def _tensor(self, values: Any) -> torch.Tensor:
    return torch.tensor(values, device=self._device)


class PeerTraining(_Peer):
  """LoRA training with one row at a time, and one optimizer step for the example."""

  def __init__(self, example: PeerExample, is_padded: bool, compiles: bool = False):
    super().__init__(example.sizes, example.dtype, example.pad)
    self._example = example
    self._is_padded = is_padded
    self._timed_rows = example.rows[:_TIMED_PADDED_ROWS] if is_padded else example.rows
    # Text rows and frame rows compile separately, so the warm-up must include both.
    self._warm_up_rows = example.rows[: 4 if compiles else 1]
    self._loss = torch.compile(self._mvot_loss, dynamic=True) if compiles else self._mvot_loss
    self._model = peft.get_peft_model(self._model, peft.LoraConfig(**example.lora))
    for name, weight in self._model.named_parameters():
      for wrapper in ("base_model.model.", ".base_layer", ".modules_to_save", ".default"):
        name = name.replace(wrapper, "", 1)
      weight.data.copy_(torch.from_numpy(random_tensor(name, tuple(weight.shape))))
    trained = [weight for weight in self._model.parameters() if weight.requires_grad]
    self._optimizer = torch.optim.AdamW(trained, example.learning_rate, weight_decay=0)
    first, stop = example.codes.start, example.codes.stop
    self._codebook = self._tensor(random_tensor("codebook", (stop - first, CODE_CHANNELS)))
    # This is the mean of the squared distances between all pairs of codes.
    self._mean_distance = 2 * self._codebook.var(0, correction=0).sum()
    targets = np.concatenate([target for _, target in example.rows])
    self._num_targets = len(targets)
    self._num_code_targets = int(np.sum((targets >= first) & (targets < stop)))

  def warm_up(self) -> list[float]:
    """Returns each timed row's share of the loss with no dropout, and takes a warm-up step."""
    self._model.eval()
    with torch.no_grad():
      losses = [self._row_loss(*row).item() for row in self._timed_rows]
    self._train_step(self._warm_up_rows)
    return losses

  def run(self) -> None:
    self._train_step(self._timed_rows)

  def _train_step(self, rows: Sequence[tuple[Tokens, Tokens]]) -> None:
    self._model.train()
    for row in rows:
      self._row_loss(*row).backward()
    norm = torch.nn.utils.clip_grad_norm_(self._optimizer.param_groups[0]["params"], 1.0)
    self._optimizer.step()
    self._optimizer.zero_grad()
    norm.item()  # This waits for a GPU.

  def _row_loss(self, context: Tokens, target: Tokens) -> torch.Tensor:
    """Makes tensors of one row, and returns its share of the example's loss."""
    pad, codes = self._example.pad, self._example.codes
    left, right = 0, 0
    if self._is_padded:
      left = self._example.padded_lengths[0] - len(context)
      right = self._example.padded_lengths[1] - len(target)
    ids = self._tensor([[*[pad] * left, *context, *target, *[pad] * right]])
    if self._is_padded:  # The released code computes logits for every position.
      mask = ids != pad
      options = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    else:  # With no mask, SDPA takes its causal kernel.
      options = {"logits_to_keep": len(target) + 1}
    labels = self._tensor(target)
    code_positions = torch.nonzero((labels >= codes.start) & (labels < codes.stop))[:, 0]
    return self._loss(ids, labels, code_positions, right, options)

  def _mvot_loss(
    self,
    ids: torch.Tensor,
    labels: torch.Tensor,
    code_positions: torch.Tensor,
    right_padding: int,
    options: Mapping[str, Any],
  ) -> torch.Tensor:
    """Returns a row's cross-entropy plus its token discrepancy loss."""
    codes = self._example.codes
    output = self._model(input_ids=ids, use_cache=False, **options)
    logits = output.logits[0, -(len(labels) + right_padding + 1) : -(right_padding + 1)].float()
    # Only the targets' distances are computed, so the peer holds no 256 MB table of them all.
    true = self._codebook[labels[code_positions] - codes.start]
    distances = torch.cdist(true, self._codebook).square_().div_(self._mean_distance)
    discrepancy = torch.sum(logits[:, codes][code_positions].softmax(-1) * distances)
    nll = torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
    return nll / self._num_targets + discrepancy / self._num_code_targets


class PeerDecoding(_Peer):
  """A call of `generate` for each step's words and frame, with a KV cache of the shared prefix."""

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
    self._grammar = grammar
    self._requests = requests
    self._forbidden = self._tensor(~grammar.candidates)

  def run(self) -> list[Tokens]:
    self._cache = transformers.DynamicCache()
    self._cached_tokens: list[int] = []
    return [self._generate(*request) for request in self._requests]

  def _generate(self, context: Tokens, positions: range) -> Tokens:
    """Continues a context through some positions of the grammar, and returns the new tokens."""

    def follow_grammar(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
      kind = self._grammar.kinds[positions[ids.shape[1] - len(context)]]
      return scores.masked_fill(self._forbidden[kind], -torch.inf)

    ids, stop = self._tensor([context]), self._grammar.stop
    shared = [*map(operator.eq, self._cached_tokens, context[:-1]), False].index(False)
    if surplus := len(self._cached_tokens) - shared:
      self._cache.crop(-surplus)
    output = self._model.generate(
      input_ids=ids,
      past_key_values=self._cache,
      attention_mask=torch.ones_like(ids),
      logits_processor=transformers.LogitsProcessorList([follow_grammar]),
      max_new_tokens=len(positions),
      do_sample=False,
      eos_token_id=stop,
      pad_token_id=stop,
    )
    self._cached_tokens = output[0, :-1].tolist()
    return [token for token in output[0, len(context) :].tolist() if token != stop]
