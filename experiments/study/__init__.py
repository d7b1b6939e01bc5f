"""`mvot study`: the MVoT paper's experiments, and those that it left open."""

from mvot_jax.experiments.study.command import main

__all__ = ["main"]
