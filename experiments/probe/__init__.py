"""`mvot probe`: the mental-modelling paper's study, with the controls that it lacks."""

from mvot_jax.experiments.probe.command import ProbeJob, probe

__all__ = ["ProbeJob", "probe"]
