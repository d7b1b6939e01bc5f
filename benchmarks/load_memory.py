"""Measures peak host memory while a 7B-shaped checkpoint of random weights loads on the CPU.

It needs 15 GB of disk and of memory. Run it from the repository root:

  python benchmarks/load_memory.py runs/random-7b [int8 | int4]
"""

import dataclasses
import functools
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
from etils import epath

from mvot_jax.backbones import chameleon_hub
from mvot_jax.checkpoints import tensors
from mvot_jax.model.config import TransformerConfig

_LOAD = """
import sys, mvot_jax
from mvot_jax.model.hardware import bytes_on_a_device
model = mvot_jax.load(sys.argv[1], "bfloat16", quantize=sys.argv[2])
peak = next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1]
print(bytes_on_a_device(model), int(peak) * 1024)
"""


def write_checkpoint(folder: epath.Path) -> None:
  config, noise = TransformerConfig(), np.random.default_rng(0).normal(0, 0.02, 2**20 + 7)
  draw = functools.partial(np.resize, noise.astype(ml_dtypes.bfloat16))
  shapes = tensors.tensor_shapes(config)
  weights = tensors.LazyTensors({name: functools.partial(draw, s) for name, s in shapes.items()})
  small = chameleon_hub.read(epath.Path("tests/fixtures/chameleon/hub"))  # Lends its tokenizers.
  chameleon_hub.write(dataclasses.replace(small, config=config, tensors=weights), folder)


def main(folder: str, quantize: str = "") -> None:
  if not chameleon_hub.holds_checkpoint(epath.Path(folder)):
    write_checkpoint(epath.Path(folder))
  printed = subprocess.check_output([sys.executable, "-c", _LOAD, folder, quantize])
  size, peak = (round(int(figure) / 1e9, 2) for figure in printed.split())
  print(json.dumps({"model_gb": size, "peak_gb": peak}))


if __name__ == "__main__":
  main(*sys.argv[1:])
