"""A few steps of the trainer's own stepper, and a few tokens from the decoder."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from mvot_jax.api import Model
from mvot_jax.experiments.doctor.workload import Workload
from mvot_jax.model import quantization, sharding
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import place_weights
from mvot_jax.sampling.sampler import Client, Reply, Request, Sampler
from mvot_jax.sequences.batch import Batch
from mvot_jax.tokenizers.grammar import make_grammar
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.flops import row_flops
from mvot_jax.training.footprint import stepper_of
from mvot_jax.training.stepper import means

_Result = TypeVar("_Result")
_TIMED_RUNS = 3
_CODE_CHANNELS = 16
_uncached = nnx.jit(Transformer.__call__)


class Training:
  def __init__(self, workload: Workload, config: TrainConfig, mesh: Mesh):
    self._workload, self._mesh = workload, mesh
    adapter = config.lora(workload.vocabulary.codes)
    scheme = quantization.scheme_named(config.quantize)
    transformer = workload.transformer(config.dtype, mesh, adapter, scheme)
    network = Network.from_transformer(transformer, adapter).for_training(config.remat, donate=True)
    self._params = sharding.place(network.params, mesh)
    codebook = np.random.default_rng(0).random((workload.num_codes, _CODE_CHANNELS))
    self._stepper = stepper_of(network, codebook.astype(np.float32), config, mesh)

  def gradients(self, batch: Batch) -> list[np.ndarray]:
    stepper, seeds = self._stepper, np.zeros(2, np.uint32)
    with jax.set_mesh(self._mesh):
      found, _ = stepper.gradients(
        self._params, stepper.constants, self._placed(batch), seeds, None
      )
    return jax.device_get(jax.tree.leaves(found))

  def log_prob_gradients(self, batch: Batch) -> list[np.ndarray]:
    with jax.set_mesh(self._mesh):
      found = _log_prob_gradients(self._stepper.model(self._params), self._placed(batch))
    return jax.device_get(jax.tree.leaves(found))

  def measure(self, batch: Batch) -> dict[str, Any]:
    """Every step has the same batch and the same dropout, so the loss must fall."""
    state = self._stepper.first_state(self._params)

    def step() -> float:
      nonlocal state
      state, figures = self._stepper.step(state, [(0, batch)])
      return means([figures])["loss"]

    losses, seconds = _timed(step)
    return {
      **seconds,
      "losses": losses,
      "rows": len(batch.tokens),
      "branches": batch.shape.branches,
      "tokens": batch.tokens.size,
      "model_flops": len(batch.tokens) * row_flops(self._workload.sizes, batch.shape, False),
    }

  def _placed(self, batch: Batch) -> Batch:
    return jax.tree.map(lambda x: sharding.put(x, self._mesh, "batch"), batch)


@jax.jit
def _log_prob_gradients(model: Model, batch: Batch) -> nnx.State:
  return jax.grad(lambda params: model.with_params(params).log_probs(batch).mean())(model.params)


class Decoding:
  """One sequence. Its context is read once, and then stays in the cache."""

  def __init__(
    self,
    workload: Workload,
    dtype: str,
    mesh: Mesh,
    decoding: str,
    scheme: quantization.Scheme | None = None,
  ):
    self._model = place_weights(workload.transformer(dtype, mesh, scheme=scheme), mesh)
    self._written = workload.written
    self.context = workload.codes(workload.row.trunk + workload.row.stem).tolist()
    grammar = make_grammar(workload.vocabulary, workload.row.stem, workload.row.words)
    slots = len(self.context) + workload.written
    self._sampler = Sampler(self._model, grammar, DecodeConfig(decoding=decoding), 1, slots)

  def write(self, draft: Sequence[int] = ()) -> Reply:
    def ask() -> Client[Reply]:
      return (
        yield Request(context=self.context, grammar_states=range(1, 1 + self._written), draft=draft)
      )

    ((_, reply),) = self._sampler.run([ask()])
    return reply

  def logits(self, tokens: Sequence[int]) -> np.ndarray:
    """For each of `tokens`, with no cache."""
    transformer = self._model.skeleton.with_weights(self._model.weights)
    ids = jnp.array([[*self.context, *tokens[:-1]]])
    with jax.default_matmul_precision("highest"):
      logits = _uncached(transformer, ids)
    return np.asarray(logits)[0, -len(tokens) :]

  def measure(self) -> dict[str, Any]:
    """Each token must read every weight but the embeddings, and the keys and values so far."""
    replies, seconds = _timed(self.write)
    model, tokens = self._model, len(replies[-1].tokens)
    embeddings = model.skeleton.with_weights(model.weights).embed_tokens.embedding.nbytes
    weights = sum(weight.nbytes for weight in model.weights) - embeddings
    cached = model.cache_spec.slot_bytes() * (len(self.context) + tokens // 2)
    return {
      **seconds,
      "surprises": [-reply.log_probability for reply in replies],
      "tokens": tokens,
      "bytes_read": tokens * (weights + cached),
    }


def _timed(run: Callable[[], _Result]) -> tuple[list[_Result], dict[str, float]]:
  """The first run compiles. `run` must wait for the devices."""
  results, seconds = [], []
  for _ in range(1 + _TIMED_RUNS):
    start = time.perf_counter()
    results.append(run())
    seconds.append(time.perf_counter() - start)
  return results, {"first_seconds": seconds[0], "seconds": statistics.median(seconds[1:])}
