"""TPU slices as the compiler describes them, with no TPU at hand."""

import importlib.util
import re
from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.experimental import topologies

from mvot_jax.model.memory import GIB

_CHIP_MEMORY = {"v4": 32 * GIB, "v5e": 16 * GIB, "v5p": 95 * GIB, "v6e": 32 * GIB}
_RESERVED = GIB // 4  # The runtime keeps this much of a v5e chip for itself.
# One chip, as Colab lends, is taken from the smallest slice that the compiler describes.
_FLAT_SLICES = {
  1: "2x2",
  4: "2x2",
  8: "2x4",
  16: "4x4",
  32: "4x8",
  64: "8x8",
  128: "8x16",
  256: "16x16",
}
# These go by their cores, of which a chip has two.
_SOLID_SLICES = {8: "2x2x1", 16: "2x2x2", 32: "2x2x4", 64: "2x4x4", 128: "4x4x4"}


class Chips(NamedTuple):
  devices: Sequence[jax.Device]
  capacity: int  # Bytes on each.


def tpu_slice(topology: str) -> Chips:
  match = re.fullmatch(rf"({'|'.join(_CHIP_MEMORY)})-(\d+)", topology.replace("litepod", "e"))
  slices = _FLAT_SLICES if match and match[1].endswith("e") else _SOLID_SLICES
  if not match or int(match[2]) not in slices:
    raise ValueError(
      f"unknown topology {topology!r}; name one such as v5e-8, v6e-16, v4-32 or v5p-8"
    )
  if not importlib.util.find_spec("libtpu"):
    raise ValueError("planning needs the TPU compiler: pip install 'jax[tpu]'")
  shape = slices[count := int(match[2])]
  devices = topologies.get_topology_desc(f"{match[1]}:{shape}", "tpu").devices
  return Chips(devices[:count], _CHIP_MEMORY[match[1]] - _RESERVED)
