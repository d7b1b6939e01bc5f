"""`mvot study`: the MVoT paper's experiments, and those that it left open."""

from mvot_jax.experiments.study.command import StudyJob, study

__all__ = ["StudyJob", "study"]
