"""Multimodal Visualization-of-Thought in JAX.

The names here and in `mvot_jax.commands` are the public API; other submodules are private. They
load on first use, so that `mvot_jax.environments` imports without JAX.
"""

import importlib
import typing

if typing.TYPE_CHECKING:
  from mvot_jax.api import Model
  from mvot_jax.environments.datasets import read_problems
  from mvot_jax.environments.protocol import Problem
  from mvot_jax.environments.simulator import Simulator
  from mvot_jax.sampling.trace import Step, Trace
  from mvot_jax.training.loss import codebook_distances, token_discrepancy_loss
  from mvot_jax.weights.store import load

__all__ = [
  "Model",
  "Problem",
  "Simulator",
  "Step",
  "Trace",
  "codebook_distances",
  "load",
  "read_problems",
  "token_discrepancy_loss",
]
_MODULES = {
  "Model": "api",
  "Problem": "environments.protocol",
  "Simulator": "environments.simulator",
  "Step": "sampling.trace",
  "Trace": "sampling.trace",
  "codebook_distances": "training.loss",
  "load": "weights.store",
  "read_problems": "environments.datasets",
  "token_discrepancy_loss": "training.loss",
}


def __getattr__(name: str) -> typing.Any:
  if name not in _MODULES:
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
  return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
  return __all__
