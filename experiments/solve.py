"""`mvot solve`: reasons from a picture alone."""

import dataclasses
import hashlib
from collections.abc import Sequence

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.environments import files
from mvot_jax.experiments.arguments import REQUIRED, Arguments
from mvot_jax.experiments.model_flags import InferenceFlags
from mvot_jax.experiments.report.filmstrip import draw_filmstrip
from mvot_jax.options import option
from mvot_jax.tokenizers.interface import UnfamiliarPictureError

_FORMAT_VERSION = 1
_PICTURE, _RECORD = _OUTPUTS = ("trace.png", "trace.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(InferenceFlags):
  image: str = option(REQUIRED, "A picture of the first state.")
  actions: str = option(REQUIRED, "Such as right,up.")
  out: str = option("", "The folder for the trace. By default a new one under runs/.")


def main(argv: Sequence[str]) -> None:
  flags = Arguments("solve", argv, Flags).over(Flags())
  picture = files.read_picture(epath.Path(flags.image).expanduser())
  flags.connect()
  model = flags.load_for(flags.task or flags.index().get("task", ""))
  try:
    trace = model.solve_picture(picture, flags.actions)
  except UnfamiliarPictureError as error:
    raise ValueError(f"{flags.image}: {error}") from error
  if not hosts.is_first():
    return
  settings = {
    "model": model._fingerprint,
    "wording": outputs.digest(dataclasses.asdict(model._codec.script)),
    "image": hashlib.sha256(picture.tobytes()).hexdigest()[:16],
    "actions": model._read_actions(flags.actions),
  }
  out = epath.Path(flags.out or f"runs/solve-{outputs.digest(settings)[:8]}").expanduser()
  outputs.claim(out, "solve", settings, _OUTPUTS)
  (out / _PICTURE).write_bytes(files.png_bytes(draw_filmstrip(picture, trace)))
  steps = [{"text": s.text, "caption": s.caption, "codes": s.codes.tolist()} for s in trace.steps]
  record = {"format_version": _FORMAT_VERSION, "steps": steps, "answer": trace.answer}
  files.write_json(out / _RECORD, record)
  for step in trace.steps:
    print(f"{step.text} {step.caption}".strip())
  print(f"The trace is {out / _PICTURE}")
  if trace.answer is None:
    raise ValueError("the model reached its limit without giving an answer")
  print(f"The answer is {trace.answer}.")
