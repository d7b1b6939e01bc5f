"""Which models test the paper's claims. Each is the flags of one `mvot train`."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from mvot_jax.experiments.study.design import TASKS, Cell

Flags = Mapping[str, Any]

CHECKPOINTS = 4
SHORT_LIST, LONG_LIST = 10, 20
# Each cell names its own priors, so it starts from none of the default recipe's.
_SHARED = {"preset": "plain", "raw_distances": True, "keep_last": True, "validation_rows": 16}
# The smallest tokenizer that we found to keep the state readable. Its 5 x 5 codes fit no cell.
TOKENIZER = {
  "task": "frozenlake",
  "sizes": (3, 4),
  "picture_side": 50,
  "codes": 512,
  "channels": 64,
  "steps": 600,
}


@dataclasses.dataclass(frozen=True)
class Variant:
  """A way to train.

  Attributes:
    label: Its name in tables.
    flags: For each task that it runs on.
    seeds: How many it runs with.
    tested: How many of the test problems it is scored on; 0 for all.
    further: What else is measured.
    has_learned_codes: Whether it takes the study's trained tokenizer.
  """

  label: str
  flags: Mapping[str, Flags]
  seeds: int = 1
  tested: int = 0
  further: tuple[str, ...] = ()
  has_learned_codes: bool = False


def _each(shared: Flags, **by_task: Flags) -> dict[str, dict[str, Any]]:
  return {task: {**shared, **own} for task, own in by_task.items()}


def _changed(flags: Mapping[str, Flags], *tasks: str, **changes: Any) -> dict[str, dict[str, Any]]:
  return {task: {**flags[task], **changes} for task in tasks or flags}


_WINDOWED = {"window": 1, "end_rows": True, "coupled_steps": True, "number_steps": False}
_MVOT = _each(
  _WINDOWED,
  maze={"steps": 1200, "ending_share": 0.5},
  minibehavior={
    "steps": 1400,
    "ending_share": 0.4,
    "unusual_share": 0.2,
    "swap_first_frame": 0.5,
    "restart_share": 0.25,
  },
  frozenlake={"steps": 1200, "ending_share": 0.4},
)
_COT = _each(
  {"method": "cot", "coordinate_tokens": True, "broad_share": 0.0},
  maze={"steps": 2000},
  minibehavior={"steps": 2400},
  frozenlake={"steps": 2400},
)
_DIRECT = _each(
  {"method": "direct", "number_steps": False, "broad_share": 0.0, "learning_rate": 0.004},
  maze={"steps": 2400, "batch_size": 32, "curriculum": 500},
  minibehavior={"steps": 2400, "batch_size": 16, "curriculum": 500},
  frozenlake={"steps": 2400, "batch_size": 32, "curriculum": 500},
)
# These two must also find a cell in the picture from the answer alone, so they train as Direct.
_FINDING = _each(
  {"broad_share": 0.0, "learning_rate": 0.004, "batch_size": 16},
  maze={"steps": 2800, "curriculum": 800},
  minibehavior={"steps": 1600, "curriculum": 400},
  frozenlake={"steps": 2000, "curriculum": 400},
)
# No ending share where an episode may end early: a model that cannot tell would stop too soon.
_INTERLEAVED = _changed(_FINDING, method="interleaved", branches=4, batch_size=8, hide_frames=0.8)
# With MVoT's priors it learns from the true frames how to read a letter. But no word sees a place.
_INTERLEAVED["maze"] |= _WINDOWED | {
  "branches": 1,
  "batch_size": 16,
  "ending_share": 0.9,
  "steps": 1600,
  "curriculum": 0,
  "hide_frames": 0.6,
  "learning_rate": 0.009,
}
_NO_LAYOUT = _changed(_FINDING, method="cot_no_layout", coordinate_tokens=True)
_LEARNED = _each(
  {"sizes": (4,), "longest_list": 4, "broad_share": 0.0, "codebook_embeddings": False},
  frozenlake={"steps": 1200},
)
_UNCOUPLED = {"coupled_steps": False}
_NO_WINDOW = {**_UNCOUPLED, "window": 0, "end_rows": False}
_NO_PRIORS = {
  "aimed_heads": False,
  "codebook_embeddings": False,
  "change_weight": 1.0,
  "ending_share": 0.0,
}


def _ablation(label: str, **changes: Any) -> Variant:
  return Variant(label, _changed(_MVOT, "maze", **changes), tested=300)


METHODS = {
  "mvot": Variant("MVoT", _MVOT, seeds=3, tested=600, further=("edits", "larger")),
  "cot": Variant("CoT", _COT, further=("causes",)),
  "cot_no_layout": Variant("CoT without layout", _NO_LAYOUT),
  "direct": Variant("Direct", _DIRECT),
  "interleaved": Variant("Interleaved", _INTERLEAVED),
}
PRIORS = {
  "unaimed": _ablation("No aimed heads", aimed_heads=False),
  "random_codes": _ablation("Random code embeddings", codebook_embeddings=False),
  "even_weights": _ablation("No extra weight on changes", change_weight=1.0),
  "numbered": _ablation("Step numbers, no coupled steps", **_UNCOUPLED, number_steps=True),
  "unnumbered": _ablation("Neither of those two", **_UNCOUPLED),
  "no_priors": _ablation("No priors", **_NO_WINDOW, **_NO_PRIORS),
}
_SHORT = _changed(_MVOT, "maze", "frozenlake", longest_list=SHORT_LIST)
LISTS = {
  "short": Variant("Latest frame", _SHORT, tested=300, further=("longer",)),
  "short_full": Variant(
    "Every frame",
    _changed(_SHORT, "frozenlake", context="full", steps=600),
    tested=300,
    further=("longer",),
  ),
}
EDITS = {
  "unrestarted": Variant(
    "No restarts",
    _changed(_MVOT, "minibehavior", restart_share=0.0),
    tested=600,
    further=("edits",),
  )
}


def _paired(label: str, **loss: Any) -> Variant:
  return Variant(label, _changed(_LEARNED, **loss), 8, 400, ("embeddings",), True)


# The first is what each of the others is compared with, seed by seed.
DISCREPANCY = {
  "learned_no_ld": _paired("Without L_D", discrepancy_weight=0.0),
  "learned_tenth": _paired("Weight 0.1", discrepancy_weight=0.1, raw_distances=False),
  "learned_scaled": _paired("Weight 1", discrepancy_weight=1.0, raw_distances=False),
  "learned": _paired("Weight 1, raw distances", discrepancy_weight=1.0),
}
VARIANTS = METHODS | PRIORS | LISTS | EDITS | DISCREPANCY
CELLS = [
  Cell(task, name, seed)
  for name, variant in VARIANTS.items()
  for task in TASKS
  if task in variant.flags
  for seed in range(variant.seeds)
]


def flags_of(cell: Cell) -> dict[str, Any]:
  """The model is the last checkpoint, so nothing is chosen by its scores."""
  own = VARIANTS[cell.variant].flags[cell.task]
  return {"task": cell.task, "seed": cell.seed, **_SHARED, **own}
