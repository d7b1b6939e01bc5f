"""Each `mvot` command as one call. A job's fields are the command's flags.

    from mvot_jax import commands

    scores = commands.run(commands.RunJob(task="maze", steps=3000, out="runs/maze"))

A call prints what its command prints, and raises ValueError or OSError where that would fail.
Each loads on first use, and so needs only its own libraries.
"""

from etils import epy

with epy.lazy_api_imports(globals()):
  from mvot_jax.experiments.compare.command import CompareJob, compare
  from mvot_jax.experiments.convert import ConvertJob, convert
  from mvot_jax.experiments.diagnostics.bench import BenchJob, bench
  from mvot_jax.experiments.diagnostics.doctor import DoctorJob, doctor
  from mvot_jax.experiments.diagnostics.memory import MemoryJob, memory
  from mvot_jax.experiments.generate import GenerateJob, generate
  from mvot_jax.experiments.hosted.command import HostedJob, hosted
  from mvot_jax.experiments.inference import EvaluateJob, SolveJob, evaluate, solve
  from mvot_jax.experiments.play.command import PlayJob, play
  from mvot_jax.experiments.probe.command import ProbeJob, probe
  from mvot_jax.experiments.study.command import StudyJob, study
  from mvot_jax.experiments.tokenizer import (
    TokenizerRoundtripJob,
    TokenizerTrainJob,
    tokenizer_roundtrip,
    tokenizer_train,
  )
  from mvot_jax.experiments.train import RunJob, ShowJob, TrainJob, run, show, train

__all__ = sorted(name for name in __dir__() if name != "epy" and not name.startswith("_"))  # type: ignore[name-defined]
