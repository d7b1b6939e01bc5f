"""Measures peak host memory while a 7B-shaped checkpoint of random weights loads on the CPU.

It needs 15 GB of disk and of memory. Run it from the repository root:

  python benchmarks/load_memory.py runs/random-7b
"""

import dataclasses
import functools
import json
import subprocess
import sys

import ml_dtypes
import numpy as np
from etils import epath

from mvot_jax.model.config import TransformerConfig
from mvot_jax.weights import hub_layout, tensors

_LOAD = """
import sys, mvot_jax
model = mvot_jax.load(sys.argv[1], "bfloat16")
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def main(folder: epath.Path) -> None:
  config, noise = TransformerConfig(), np.random.default_rng(0).normal(0, 0.02, 2**20 + 7)
  draw = functools.partial(np.resize, noise.astype(ml_dtypes.bfloat16))
  shapes = tensors.tensor_shapes(config)
  weights = tensors.LazyTensors({name: functools.partial(draw, s) for name, s in shapes.items()})
  small = hub_layout.read(epath.Path("tests/fixtures/chameleon/hub"))  # Lends its tokenizers.
  hub_layout.write(dataclasses.replace(small, config=config, tensors=weights), folder)
  peak = int(subprocess.check_output([sys.executable, "-c", _LOAD, folder])) * 1024
  size = 2 * sum(int(np.prod(shape)) for shape in shapes.values())
  print(json.dumps({"model_gb": round(size / 1e9, 2), "peak_gb": round(peak / 1e9, 2)}))


if __name__ == "__main__":
  main(epath.Path(sys.argv[1]))
