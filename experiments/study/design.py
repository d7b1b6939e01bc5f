"""Which models a study trains, and on what budget."""

import dataclasses
import fnmatch
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from mvot_jax.experiments import presets
from mvot_jax.options import check_bounds, option
from mvot_jax.sequences import methods
from mvot_jax.training.config import TrainConfig

TASKS = {"maze": "Maze", "minibehavior": "MiniBehavior", "frozenlake": "FrozenLake"}
# On a short budget the frames are learned long before the answer, unless the ending comes up more.
_ENDING_SHARES = {"maze": 0.8, "minibehavior": 0.4, "frozenlake": 0.4}


@dataclasses.dataclass(frozen=True)
class Variant:
  """A way to train.

  Attributes:
    label: Its name in tables.
    changes: To the task's `TrainConfig`.
    share: Of the study's budget of tokens. Variants that are compared have the same.
    is_narrow: It trains without the largest grids and the longest lists, to be tested on them.
  """

  label: str
  changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  share: float = 1.0
  is_narrow: bool = False


_NO_LD = {"discrepancy_weight": 0.0}
_LOSSY = {"lossy_codes": 256}
VARIANTS = {
  "direct": Variant("Direct", {"method": "direct"}),
  "cot": Variant("CoT", {"method": "cot"}),
  "cot_no_layout": Variant("CoT without layout", {"method": "cot_no_layout"}),
  "interleaved": Variant("Interleaved", {"method": "interleaved"}),
  "mvot": Variant("MVoT"),
  "mvot_no_ld": Variant("MVoT without L_D", _NO_LD),
  "no_round_trips": Variant("MVoT without round trips", {"round_trips": 0}),
  "lossy": Variant("Lossy MVoT", _LOSSY, 0.5),
  "lossy_no_ld": Variant("Lossy MVoT without L_D", _LOSSY | _NO_LD, 0.5),
  "lossy_round_trips": Variant("Lossy MVoT with round trips", _LOSSY | {"round_trips": 10}, 0.5),
  "guided": Variant("MVoT trained for guidance", {"hide_words": 0.1}, 0.5),
  "narrow_mvot": Variant("MVoT", {}, 0.5, is_narrow=True),
  "narrow_cot": Variant("CoT", {"method": "cot"}, 0.5, is_narrow=True),
}
BASELINES = ("direct", "cot", "cot_no_layout", "interleaved")
ABLATED = ("mvot", "mvot_no_ld")
LOSSY = ("lossy", "lossy_no_ld", "lossy_round_trips")
NARROW = ("narrow_mvot", "narrow_cot")
PICTURED = (*ABLATED, "lossy", "lossy_no_ld")  # Their frames and embeddings are compared.


@dataclasses.dataclass(frozen=True, order=True)
class Cell:
  """One training run, and what is measured of it."""

  task: str
  variant: str
  seed: int

  def __str__(self) -> str:
    return f"{self.task}/{self.variant}-{self.seed}"


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale:
  model: str = option("", "Chameleon weights to tune. Else small models train from scratch.")
  tokens: int = option(0, "That each cell trains on. 0 is the paper's 40 epochs.", at_least=0)
  data_share: float = option(1.0, "The part of the paper-size datasets to use.", at_least=0.005)
  probed: int = option(200, "Problems in each measurement other than the test.", at_least=1)

  def __post_init__(self) -> None:
    check_bounds(self)
    if self.data_share > 1:
      raise ValueError(f"data_share must be at most 1; got {self.data_share}")


@dataclasses.dataclass(frozen=True)
class Design:
  cells: Sequence[Cell]  # In the order that they run.
  scale: Scale
  batching: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Fields of `TrainConfig`.

  def config(self, cell: Cell) -> TrainConfig:
    variant = VARIANTS[cell.variant]
    config = dataclasses.replace(
      self._preset(cell), seed=cell.seed, **variant.changes, **self.batching
    )
    if self.scale.tokens:
      return dataclasses.replace(config, tokens=math.ceil(self.scale.tokens * variant.share))
    return dataclasses.replace(config, epochs=presets.EPOCHS)

  def _preset(self, cell: Cell) -> TrainConfig:
    if self.scale.model:
      config = presets.for_chameleon("anole-7b")
      takes_steps = methods.takes_steps(VARIANTS[cell.variant].changes.get("method", config.method))
      return config if takes_steps else dataclasses.replace(config, round_trips=0)
    config = presets.for_small(cell.task, has_data=True)
    if share := methods.hidden_frames(cell.variant):
      config = dataclasses.replace(config, method=cell.variant, hide_frames=share)
    return dataclasses.replace(config, ending_share=_ENDING_SHARES[cell.task], raw_distances=True)

  def matching(self, patterns: str) -> list[Cell]:
    """The cells that match any of some patterns, such as "maze/*,*/cot-0"."""
    found: dict[Cell, None] = {}
    for pattern in patterns.replace(",", " ").split():
      if not (cells := [cell for cell in self.cells if fnmatch.fnmatch(str(cell), pattern)]):
        raise ValueError(f"no cell matches {pattern!r}; they are named like {self.cells[0]}")
      found |= dict.fromkeys(cells)
    return list(found)


def _cells(
  tasks: Sequence[str], variants: Sequence[str], seeds: Sequence[int] = (0,)
) -> list[Cell]:
  return [Cell(t, v, seed) for seed, t, v in itertools.product(seeds, tasks, variants)]


_ALL = list(TASKS)
_TABLE_2 = _cells(_ALL, [*BASELINES, *ABLATED])
_MORE_SEEDS = _cells(_ALL, ABLATED, [1, 2])
_OPEN_QUESTIONS = _cells(["frozenlake"], [*LOSSY, "guided", *NARROW])
_PRESETS = {
  "quick": Design([*_TABLE_2, *_OPEN_QUESTIONS], Scale(tokens=250_000, data_share=0.06, probed=16)),
  "small": Design([*_TABLE_2, *_OPEN_QUESTIONS, *_MORE_SEEDS], Scale(tokens=4_000_000)),
  # The VQGAN is lossy already, and the paper's recipe has round trips.
  "anole-7b": Design(
    [*_TABLE_2, *_cells(_ALL, ["no_round_trips", "guided", *NARROW])],
    Scale(model=presets.ANOLE, probed=800),
  ),
}


def preset(name: str) -> Design:
  if name not in _PRESETS:
    raise ValueError(f"unknown preset {name!r}; choose from claims, {', '.join(_PRESETS)}")
  return _PRESETS[name]
