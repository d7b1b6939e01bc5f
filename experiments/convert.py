"""`mvot convert`: rewrites a model's weights, for this package or for transformers."""

import dataclasses

from etils import epath

from mvot_jax.checkpoints.store import Replacements, export
from mvot_jax.experiments import jobs
from mvot_jax.experiments.jobs import REQUIRED, to_path
from mvot_jax.experiments.model_flags import MethodFlags
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option


@dataclasses.dataclass(frozen=True, kw_only=True)
class ConvertJob(MethodFlags):
  """The flags of `mvot convert`."""

  model: Location = option(REQUIRED, "A folder, ours or Hugging Face's, or a hub id.")
  out: Location = option(REQUIRED, "An empty folder.")
  to: str = option("mvot", "mvot; hf for transformers; or peft, a language model's adapter.")
  dtype: str = option("", "float32 or bfloat16. By default as stored, or float32 if merged.")


def convert(job: ConvertJob) -> epath.Path:
  """Writes the weights in Hugging Face's layout, and returns their folder."""
  if job.to not in ("mvot", "hf", "peft"):
    raise ValueError(f"--to must be mvot, hf or peft; got {job.to!r}")
  out = to_path(job.out)
  with lock_folder(out):
    own = Replacements.resolve(*job.replacements().values())
    export(job.model_files(), out, job.to, job.dtype, own)
    jobs.write_flag_file(out, job)
  print(f"Wrote {out}")
  return out
