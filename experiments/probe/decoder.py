"""Decoding the prompts of many threads in one batch, whose rows go to them as they come free."""

import concurrent.futures
import functools

from mvot_jax.experiments.hosted.replies import RequestFailed
from mvot_jax.experiments.hosted.workers import Workers
from mvot_jax.model import hardware
from mvot_jax.model.network import Network
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.clients import Client, ClientQueue, Reply, Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.sampler import Sampler
from mvot_jax.tokenizers.vocabulary import Grammar


class Decoder:
  """A sampler that answers one request for each caller. With `is_batched` there may be many.

  Attributes:
    workers: The threads from which to call `sample`. JAX runs only in the one that started them.
  """

  def __init__(
    self, network: Network, grammar: Grammar, config: DecodeConfig, slots: int, is_batched: bool
  ):
    weights = decode_loop.sampling_weights(network, rows=1)
    rows = 1
    if is_batched and not weights.is_tiny:
      free = hardware.free_bytes(weights.mesh)
      fitting = weights.cache_spec.traces_that_fit(config, free, slots)
      rows = min(fitting, hardware.mesh_profile(weights.mesh).max_traces)
    self._sampler = Sampler(weights, grammar, config, rows, slots)
    self._queue = ClientQueue[None]()
    self.workers = Workers(2 * rows - 1)  # A prompt should wait for each row to come free.

  def sample(self, request: Request) -> Reply:
    """Returns the model's reply, or raises if the context leaves no room for one."""
    future = concurrent.futures.Future[Reply]()

    def client() -> Client[None]:
      future.set_result((yield request))

    if self.workers.is_worker():
      self.workers.call_soon(functools.partial(self._add, client()))
    else:
      list(self._sampler.run([client()]))
    reply = self.workers.wait_for(future)
    if not reply.passes:
      raise RequestFailed(f"a prompt of {len(request.context)} tokens fills the model's context")
    return reply

  def _add(self, client: Client[None]) -> None:
    """Adds a client to the batch, and starts decoding if that had stopped."""
    if not self._queue.unfinished:
      self.workers.call_soon(self._decode)
    self._queue.add(client)

  def _decode(self) -> None:
    """Decodes for one round, and then lets new clients in."""
    self._sampler.serve(self._queue)
    if self._queue.unfinished:
      self.workers.call_soon(self._decode)
