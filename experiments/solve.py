"""`mvot solve`: reasons from a picture alone."""

import dataclasses
import hashlib
from collections.abc import Sequence

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.decoding.config import DecodeConfig
from mvot_jax.environments import files, sampling
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.arguments import Arguments
from mvot_jax.experiments.model_flags import InferenceFlags, inference_settings
from mvot_jax.experiments.report.filmstrip import draw_filmstrip
from mvot_jax.options import option
from mvot_jax.reasoner import Model
from mvot_jax.tokenizers.interface import UnfamiliarPictureError

_FORMAT_VERSION = 1
_PICTURE, _RECORD = _OUTPUTS = ("trace.png", "trace.json")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Flags(InferenceFlags):
  image: str = option("", "A picture of the first state. By default, --seed draws a test problem.")
  actions: str = option("", "Such as right,up, for --image.")
  out: str = option("", "The folder for the trace. By default a new one under runs/.")


def main(argv: Sequence[str]) -> None:
  arguments = Arguments("solve", argv, Flags, DecodeConfig)
  flags, config = arguments.over(Flags()), arguments.over(DecodeConfig())
  is_given = arguments.has("image") or arguments.has("actions")
  if is_given and not (flags.image and flags.actions):
    missing = "actions" if flags.image else "image"
    raise ValueError(f"solve needs --{missing}; with neither --image nor --actions it draws both")
  given = files.read_picture(epath.Path(flags.image).expanduser()) if is_given else None
  flags.connect()
  model = flags.load_for(flags.task or flags.index().get("task", ""))
  if given is None:
    problem = _drawn_problem(model, config.seed)
    picture, actions = problem.frames[0], list(problem.actions)
  else:
    problem, picture, actions = None, given, model._read_actions(flags.actions)
  try:
    trace = model.solve_picture(picture, actions, **dataclasses.asdict(config))
  except UnfamiliarPictureError as error:
    raise ValueError(f"{flags.image or 'the drawn problem'}: {error}") from error
  if not hosts.is_first():
    return
  settings = {
    **inference_settings(model, config),
    "image": hashlib.sha256(picture.tobytes()).hexdigest()[:16],
    "actions": actions,
  }
  out = epath.Path(flags.out or f"runs/solve-{outputs.digest(settings)[:8]}").expanduser()
  outputs.claim(out, "solve", settings, _OUTPUTS)
  (out / _PICTURE).write_bytes(files.png_bytes(draw_filmstrip(picture, trace)))
  steps = [{"text": s.text, "caption": s.caption, "codes": s.codes.tolist()} for s in trace.steps]
  record = {
    "format_version": _FORMAT_VERSION,
    "steps": steps,
    "ending": trace.ending,
    "answer": trace.answer,
  }
  files.write_json(out / _RECORD, record)
  if problem:
    print(f"A {problem.size}x{problem.size} {model.task} problem: {', '.join(actions)}")
    print(f"Its true answer, which the model is not shown: {problem.answer}")
  for step in trace.steps:
    print(f"{step.text} {step.caption}".strip())
  if model.method not in ("mvot", "direct"):
    print(trace.ending)
  print(f"The trace is {out / _PICTURE}")
  if trace.answer is None:
    raise ValueError("the model reached its limit without giving an answer")
  print(f"The answer is {trace.answer}.")


def _drawn_problem(model: Model, seed: int) -> Problem:
  """One from the test split, of a size that the model knows."""
  if model.frames == "given":
    raise ValueError("this model was trained on given pictures, so it needs --image and --actions")
  return sampling.draw_split(get_task(model.task), "test", 1, seed, model._sizes())[0]
