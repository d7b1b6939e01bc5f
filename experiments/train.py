"""`mvot train`: trains a model, or resumes."""

import dataclasses

from etils import epath

from mvot_jax.experiments.jobs import REQUIRED, to_path
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.experiments.training_setup import set_up
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.training.trainer import MODEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainJob(TrainingFlags):
  out: Location = option(REQUIRED, "The run's folder.")


def train(job: TrainJob) -> epath.Path:
  """Trains or resumes, and returns the model's folder."""
  job.connect()
  with exclusive(out := to_path(job.out)):
    set_up(job).train(out)
  print(f"The model is in {out / MODEL}")
  return out / MODEL
