"""Each `mvot` command as one call. A job's fields are the command's flags.

    from mvot_jax import commands

    scores = commands.run(commands.RunJob(task="maze", steps=3000, out="runs/maze"))

A call prints what its command prints, and raises ValueError or OSError where that would fail.
"""

from mvot_jax.experiments.bench import BenchJob, bench
from mvot_jax.experiments.convert import ConvertJob, convert
from mvot_jax.experiments.evaluate import EvaluateJob, evaluate
from mvot_jax.experiments.generate import GenerateJob, generate
from mvot_jax.experiments.hosted import HostedJob, hosted
from mvot_jax.experiments.plan import PlanJob, plan
from mvot_jax.experiments.probe import ProbeJob, probe
from mvot_jax.experiments.run import RunJob, run
from mvot_jax.experiments.solve import SolveJob, solve
from mvot_jax.experiments.study import StudyJob, study
from mvot_jax.experiments.train import TrainJob, train

__all__ = [
  "BenchJob",
  "ConvertJob",
  "EvaluateJob",
  "GenerateJob",
  "HostedJob",
  "PlanJob",
  "ProbeJob",
  "RunJob",
  "SolveJob",
  "StudyJob",
  "TrainJob",
  "bench",
  "convert",
  "evaluate",
  "generate",
  "hosted",
  "plan",
  "probe",
  "run",
  "solve",
  "study",
  "train",
]
