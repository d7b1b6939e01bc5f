"""Tokens a second, and the share of the devices' arithmetic that training puts to use."""

import functools
import time
import timeit
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mvot_jax.api import Model
from mvot_jax.model import hardware
from mvot_jax.sequences.batch import Batch
from mvot_jax.training.flops import row_flops

_TRIES = 5


class Meter:
  """Padding counts for nothing. The time is the clock's, so it has data, compiling and saving."""

  def __init__(self, model: Model):
    self._sizes, self._pad = model.network.config, model.processor.vocabulary.pad
    self._trains_blocks, mesh = not model.network.adapter, model.network.mesh
    assert mesh is not None
    device = mesh.local_devices[0]
    # CPU devices share their host's cores, and each can use them all.
    count = jax.process_count() if device.platform == "cpu" else mesh.size
    self._peak = count * matmul_peak(device, model.network.dtype)
    self._counted = list[tuple[Any, float]]()
    self._start = time.perf_counter()

  def count(self, batches: Sequence[Batch]) -> None:
    for batch in batches:
      flops = row_flops(self._sizes, batch.shape, self._trains_blocks) / batch.tokens.shape[1]
      self._counted.append(((batch.tokens != self._pad).sum(), flops))

  def read(self) -> dict[str, float]:
    """Since the last reading. Call it once the devices have finished."""
    tokens, flops = np.array(jax.device_get(self._counted), float).reshape(-1, 2).T
    start, self._start, self._counted = self._start, time.perf_counter(), []
    seconds = self._start - start
    return {
      "tokens_a_second": float(tokens.sum() / seconds),
      "flop_utilisation": float(tokens @ flops / seconds / self._peak),
    }


@functools.cache
def matmul_peak(device: jax.Device, dtype: np.dtype) -> float:
  """FLOPs a second in one large product, at best."""
  profile = hardware.device_profile(device)
  side = profile.matmul_side
  x = jax.device_put(np.ones((side, side), profile.operand_dtype(dtype)), device)
  times = timeit.repeat(lambda: jnp.matmul(x, x).block_until_ready(), number=1, repeat=_TRIES)
  return 2 * side**3 / min(times)
