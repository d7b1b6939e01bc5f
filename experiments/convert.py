"""`mvot convert`: Chameleon weights in, or our models out."""

import dataclasses
from collections.abc import Sequence

from etils import epath

from mvot_jax.experiments.arguments import REQUIRED, Arguments
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.options import option
from mvot_jax.weights.export import export


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(WeightFlags):
  model: str = option(REQUIRED, "A folder, ours or Chameleon's, or a hub id.")
  out: str = option(REQUIRED, "An empty folder.")
  to: str = option("mvot", "mvot, or hf for transformers. They differ only for small models.")
  dtype: str = option("", "float32 or bfloat16. By default as stored, or float32 if merged.")


def main(argv: Sequence[str]) -> None:
  flags = Arguments("convert", argv, Flags).over(Flags())
  if flags.to not in ("mvot", "hf"):
    raise ValueError(f"--to must be mvot or hf; got {flags.to!r}")
  out = epath.Path(flags.out).expanduser()
  export(
    flags.model, flags.adapter or None, flags.vqgan or None, out, flags.to == "hf", flags.dtype
  )
  print(f"Wrote {out}")
