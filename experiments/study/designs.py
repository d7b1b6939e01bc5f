"""What a study trains and measures. A design is plain data, and each cell is one `mvot train`.

To add a design, add an entry to `DESIGNS`. The runner and the report need no change.
"""

import dataclasses
import fnmatch
import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from mvot_jax.experiments import recipes
from mvot_jax.experiments.report.published import ACCURACY, TASKS
from mvot_jax.options import Options, option

Flags = Mapping[str, Any]
Data = Literal["fresh", "paper", "narrow"]

LONG_LIST = 20  # The number of actions in each problem of the measurement "longer".
_CURVE_POINTS = 4
# The smallest tokenizer that we found to keep the state readable. Its 5 x 5 codes do not align with
# the cells.
TOKENIZER_FLAGS = {
  "task": "frozenlake",
  "sizes": (3, 4),
  "picture_side": 50,
  "codes": 512,
  "channels": 64,
  "steps": 600,
}


@dataclasses.dataclass(frozen=True, order=True)
class Cell:
  """One training run of a study, named like "maze/cot-0"."""

  task: str
  variant: str
  seed: int

  def __str__(self) -> str:
    return f"{self.task}/{self.variant}-{self.seed}"

  def matches(self, patterns: str) -> bool:
    """Returns whether its name matches any of some patterns, such as "maze/*,*/cot-0"."""
    return any(fnmatch.fnmatch(str(self), each) for each in patterns.split(","))


@dataclasses.dataclass(frozen=True)
class Variant:
  """A way to train.

  Attributes:
    label: Its name in tables.
    flags: The flags of `mvot train`, for each task that it runs on.
    seeds: How many seeds it runs with.
    test_count: How many of the test problems it is scored on; 0 for all.
    token_share: Its share of the study's budget of tokens, if there is one.
    data: What it trains on: "fresh" problems, the "paper"-size dataset, or that dataset made
      "narrow" by leaving out the largest grids and the longest fifth of the lists.
    has_learned_codes: Whether it takes the tokenizer that `TOKENIZER_FLAGS` trains.
    continues: The variant whose trained model it starts from, if any.
  """

  label: str
  flags: Mapping[str, Flags]
  seeds: int = 1
  test_count: int = 0
  token_share: float = 1.0
  data: Data = "fresh"
  has_learned_codes: bool = False
  continues: str = ""

  def tokens(self, scale: "Scale") -> int:
    """Returns how many tokens it trains on, or 0 if the study has no such budget."""
    return math.ceil(scale.tokens * self.token_share)


@dataclasses.dataclass(frozen=True)
class Ablation:
  """Variants that the report sets side by side. The first is subtracted from the others."""

  title: str
  note: str
  variants: Sequence[str]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scale(Options):
  """The settings of a design that the flags of `mvot study` may replace."""

  model: str = option("", "Pretrained weights to tune. Else small models train from scratch.")
  tokens: int = option(0, "That each cell trains on. 0 is the paper's 40 epochs.", at_least=0)
  data_share: float = option(1.0, "The part of the paper-size datasets to use.", at_least=0.005)
  probed: int = option(200, "Problems in each measurement other than the test.", at_least=1)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.data_share > 1:
      raise ValueError(f"data_share must be at most 1; got {self.data_share}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Design:
  """The cells of a study, what is measured of each, and how the report sets them side by side.

  Attributes:
    about: The report's first paragraph.
    shared_flags: The flags of every cell, unless its variant has others.
    task_flags: Further such flags, for the cells of one task.
    variants: Each variant by name. Those named as in `published.ACCURACY` make Table 2.
    measurements: For each measurement beside "test", patterns of the cells that take it.
    ablations: Each ablation by the name of its table.
    user_flags: The flags that the user gave for every cell.
  """

  about: str
  scale: Scale
  shared_flags: Flags
  task_flags: Mapping[str, Flags] = dataclasses.field(default_factory=dict)
  variants: Mapping[str, Variant]
  measurements: Mapping[str, str]
  ablations: Mapping[str, Ablation]
  user_flags: Flags = dataclasses.field(default_factory=dict)

  @property
  def cells(self) -> list[Cell]:
    """All cells in the order in which they run: all of seed 0, then all of seed 1, and so on."""
    cells = [
      Cell(task, name, seed)
      for name, variant in self.variants.items()
      for task in variant.flags
      for seed in range(variant.seeds)
    ]
    return sorted(cells, key=lambda cell: cell.seed)

  def select_cells(self, patterns: str) -> list[Cell]:
    """Returns the cells that match, and raises if a pattern matches none."""
    selected: list[Cell] = []
    for pattern in patterns.replace(",", " ").split():
      if not (cells := [cell for cell in self.cells if cell.matches(pattern)]):
        raise ValueError(f"no cell matches {pattern!r}; they are named like {self.cells[0]}")
      selected += cells
    return list(dict.fromkeys(selected))

  def earlier_stages(self, cell: Cell) -> list[Cell]:
    """Returns the cells that train the model which this one starts from, in their order."""
    if not (variant := self.variants[cell.variant].continues):
      return []
    previous = dataclasses.replace(cell, variant=variant)
    return [*self.earlier_stages(previous), previous]

  def measurement_names(self, cell: Cell) -> list[str]:
    """Returns the measurements that a cell takes, in order."""
    return ["test", *(name for name, cells in self.measurements.items() if cell.matches(cells))]

  def train_flags(self, cell: Cell) -> dict[str, Any]:
    """Returns a cell's flags for `mvot train`, other than the paths in the study's folder."""
    variant = self.variants[cell.variant]
    # Every cell keeps its last checkpoint, so that no validation score selects the model.
    flags: dict[str, Any] = {"task": cell.task, "seed": cell.seed, "keep_last": True}
    flags |= {**self.shared_flags, **self.task_flags.get(cell.task, {})}
    flags |= {**variant.flags[cell.task], **self.user_flags}
    if self.scale.model:
      flags["model"] = self.scale.model
    if steps := flags.get("steps"):
      flags |= {"save_every": steps, "curve_problems": 0}
      # Solving problems during training takes a minute, and only the methods' curves are shown.
      if cell.variant in ACCURACY and cell.seed == 0:
        flags |= {"save_every": steps // _CURVE_POINTS, "curve_problems": self.scale.probed}
    if self.scale.tokens:
      flags |= {"steps": None, "epochs": None, "tokens": variant.tokens(self.scale)}
    return flags


def _per_task(shared: Flags, **by_task: Flags) -> dict[str, dict[str, Any]]:
  """Returns each task's flags, with the shared ones added."""
  return {task: {**shared, **own} for task, own in by_task.items()}


def _override(flags: Mapping[str, Flags], *tasks: str, **changes: Any) -> dict[str, dict[str, Any]]:
  """Returns the flags of some tasks, or of all, with changes."""
  return {task: {**flags[task], **changes} for task in tasks or flags}


# The design "claims" gives each method the priors and the budget that suit it. Its settings came
# from short trials, judged on validation problems.
_WINDOWED = {
  "window": 1,
  "end_rows": True,
  "coupled_steps": True,
  "number_steps": False,
  # The plain preset refuses a window, and the default one brings shares that a cell must ask for.
  "preset": "small",
  "unusual_share": 0.0,
  "restart_share": 0.0,
  "swap_first_frame": 0.0,
}
_MVOT = _per_task(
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
_COT = _per_task(
  {"method": "cot", "coordinate_tokens": True, "broad_share": 0.0},
  maze={"steps": 2000},
  minibehavior={"steps": 2400},
  frozenlake={"steps": 2400},
)
_DIRECT = _per_task(
  {"method": "direct", "number_steps": False, "broad_share": 0.0, "learning_rate": 0.004},
  maze={"steps": 2400, "batch_size": 32, "curriculum": 500},
  minibehavior={"steps": 2400, "batch_size": 16, "curriculum": 500},
  frozenlake={"steps": 2400, "batch_size": 32, "curriculum": 500},
)
# Interleaved and CoT without layout must also find cells in the image, so they train like Direct.
_LIKE_DIRECT = _per_task(
  {"broad_share": 0.0, "learning_rate": 0.004, "batch_size": 16},
  maze={"steps": 2800, "curriculum": 800},
  minibehavior={"steps": 1600, "curriculum": 400},
  frozenlake={"steps": 2000, "curriculum": 400},
)
# Where an episode may end early, an ending share would teach this model to stop too soon.
_INTERLEAVED = _override(
  _LIKE_DIRECT, method="interleaved", branches=4, batch_size=8, hide_frames=0.8
)
# On Maze, MVoT's priors let it learn from the true frames how to read a cell's letter.
_INTERLEAVED["maze"] |= _WINDOWED | {
  "branches": 1,
  "batch_size": 16,
  "ending_share": 0.9,
  "steps": 1600,
  "curriculum": 0,
  "hide_frames": 0.6,
  "learning_rate": 0.009,
}
_NO_LAYOUT = _override(_LIKE_DIRECT, method="cot_no_layout", coordinate_tokens=True)
_LEARNED = _per_task(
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


_SHORT = _override(_MVOT, "maze", "frozenlake", longest_list=10)


def _maze_ablation(label: str, **changes: Any) -> Variant:
  return Variant(label, _override(_MVOT, "maze", **changes), test_count=300)


def _loss_ablation(label: str, **loss: Any) -> Variant:
  flags = _override(_LEARNED, **loss)
  return Variant(label, flags, seeds=8, test_count=400, has_learned_codes=True)


_PRIORS = {
  "unaimed": _maze_ablation("No aimed heads", aimed_heads=False),
  "random_codes": _maze_ablation("Random code embeddings", codebook_embeddings=False),
  "even_weights": _maze_ablation("No extra weight on changes", change_weight=1.0),
  "numbered": _maze_ablation("Step numbers, no coupled steps", **_UNCOUPLED, number_steps=True),
  "unnumbered": _maze_ablation("Neither of those two", **_UNCOUPLED),
  "no_priors": _maze_ablation("No priors", **_NO_WINDOW, **_NO_PRIORS),
}
_LOSSES = {
  "learned_no_ld": _loss_ablation("Without L_D", discrepancy_weight=0.0),
  "learned_tenth": _loss_ablation("Weight 0.1", discrepancy_weight=0.1, raw_distances=False),
  "learned_scaled": _loss_ablation("Weight 1", discrepancy_weight=1.0, raw_distances=False),
  "learned": _loss_ablation("Weight 1, raw distances", discrepancy_weight=1.0),
}
_CLAIMS = Design(
  about="Small models train from scratch on fresh problems, each method with priors and a budget "
  "of its own, and are scored on the paper-size test sets or a sample of them.",
  scale=Scale(probed=100),
  # Each cell names its own priors, so it starts from none of the default recipe's.
  shared_flags={"preset": "plain", "raw_distances": True, "validation_rows": 16},
  variants={
    "mvot": Variant("MVoT", _MVOT, seeds=3, test_count=600),
    "cot": Variant("CoT", _COT),
    "cot_no_layout": Variant("CoT without layout", _NO_LAYOUT),
    "direct": Variant("Direct", _DIRECT),
    "interleaved": Variant("Interleaved", _INTERLEAVED),
    **_PRIORS,
    "short": Variant("Short lists, latest frame", _SHORT, test_count=300),
    "short_full": Variant(
      "Short lists, every frame",
      _override(_SHORT, "frozenlake", context="full", steps=600),
      test_count=300,
    ),
    "unrestarted": Variant(
      "No restarts", _override(_MVOT, "minibehavior", restart_share=0.0), test_count=600
    ),
    **_LOSSES,
  },
  measurements={
    "causes": "*/cot-*",
    "edits": "*/mvot-*,*/unrestarted-*",
    "larger": "*/mvot-*",
    "longer": "*/short*",
    "embeddings": "*/learned*",
  },
  ablations={
    "priors": Ablation(
      "MVoT without its priors",
      "Each row differs from the first only as it says. No priors also means no window, row ends "
      "or ending share.",
      ["mvot", *_PRIORS],
    ),
    "discrepancy": Ablation(
      "The discrepancy loss",
      "On learned codes with random embeddings. Distances are divided by their mean, unless raw.",
      list(_LOSSES),
    ),
  },
)


# The other designs give every method the same model, data, optimizer and budget.
def _equal_variant(
  label: str,
  tasks: Sequence[str] = tuple(TASKS),
  share: float = 1.0,
  data: Data = "paper",
  **flags: Any,
) -> Variant:
  """Returns a variant that has the same flags on each task, and trains on a stored dataset."""
  return Variant(label, dict.fromkeys(tasks, flags), token_share=share, data=data)


# Round trips are for frames, which the first three methods do not have.
_TABLE_2 = {
  "direct": _equal_variant("Direct", method="direct", round_trips=0),
  "cot": _equal_variant("CoT", method="cot", round_trips=0),
  "cot_no_layout": _equal_variant("CoT without layout", method="cot_no_layout", round_trips=0),
  "interleaved": _equal_variant("Interleaved", method="interleaved"),
  "mvot": _equal_variant("MVoT"),
  "mvot_no_ld": _equal_variant("MVoT without L_D", discrepancy_weight=0.0),
}
_PAPER_MEASUREMENTS = {
  "validation": "*/mvot-0,*/cot-0",
  "causes": "*/cot-0",
  "frames": "*/mvot*-0,*/lossy-0,*/lossy_no_ld-0",
  "embeddings": "*/mvot*-0,*/lossy-0,*/lossy_no_ld-0",
  "edits": "*/mvot-0",
  "guidance": "*/mvot-0,*/guided-0",
  "curve": "maze/mvot*-0",
}
_DISCREPANCY = Ablation(
  "The discrepancy loss",
  "A seed gives both models the same first weights and batches.",
  ["mvot_no_ld", "mvot"],
)
# The VQGAN is lossy already, and the paper's recipe has round trips.
_ANOLE_7B = Design(
  about="Every method tunes the same pretrained model by the paper's recipe.",
  scale=Scale(model=recipes.ANOLE, probed=800),
  shared_flags={"preset": "anole-7b", "epochs": recipes.EPOCHS},
  variants={
    **_TABLE_2,
    "no_round_trips": _equal_variant("MVoT without round trips", round_trips=0),
    "guided": _equal_variant("MVoT trained for guidance", share=0.5, hide_words=0.1),
    "narrow_mvot": _equal_variant("Narrow MVoT", share=0.5, data="narrow"),
    "narrow_cot": _equal_variant(
      "Narrow CoT", share=0.5, data="narrow", method="cot", round_trips=0
    ),
  },
  measurements=_PAPER_MEASUREMENTS,
  ablations={
    "discrepancy": _DISCREPANCY,
    "tokenizers": Ablation("Round trips", "One seed.", ["mvot", "no_round_trips"]),
  },
)
_LAKE: dict[str, Any] = {"tasks": ["frozenlake"], "share": 0.5}
_LOSSY = {**_LAKE, "lossy_codes": 256}
_NARROW = {**_LAKE, "data": "narrow", "largest_size": 6}
_QUICK = Design(
  about="This is a trial of the whole pipeline, whose small models have barely begun to learn.",
  scale=Scale(tokens=250_000, data_share=0.06, probed=16),
  shared_flags={"preset": "plain", "raw_distances": True, "epochs": recipes.EPOCHS},
  # On a short budget, frames are learned long before the answer unless the ending comes up more.
  task_flags={task: {"ending_share": 0.8 if task == "maze" else 0.4} for task in TASKS},
  variants={
    **_TABLE_2,
    "lossy": _equal_variant("Lossy MVoT", **_LOSSY),
    "lossy_no_ld": _equal_variant("Lossy MVoT without L_D", **_LOSSY, discrepancy_weight=0.0),
    "lossy_round_trips": _equal_variant("Lossy MVoT with round trips", **_LOSSY, round_trips=10),
    "guided": _equal_variant("MVoT trained for guidance", **_LAKE, hide_words=0.1),
    "narrow_mvot": _equal_variant("Narrow MVoT", **_NARROW),
    "narrow_cot": _equal_variant("Narrow CoT", **_NARROW, method="cot"),
  },
  measurements=_PAPER_MEASUREMENTS | {"guidance": "frozenlake/mvot-0,*/guided-0"},
  ablations={
    "discrepancy": _DISCREPANCY,
    "tokenizers": Ablation(
      "A lossy tokenizer, and round trips",
      "One seed, on 256 near-duplicate codes. Under the default tokenizer round trips do nothing.",
      ["lossy", "lossy_no_ld", "lossy_round_trips"],
    ),
  },
)
_SMALL = dataclasses.replace(
  _QUICK,
  about="Small models train from scratch, with no window and with raw distances in L_D.",
  scale=Scale(tokens=4_000_000),
  variants={
    **_QUICK.variants,
    **{name: dataclasses.replace(_TABLE_2[name], seeds=3) for name in _DISCREPANCY.variants},
  },
)


def _tuned_variant(
  label: str, batch_size: int, tasks: Sequence[str] = ("frozenlake",), **flags: Any
) -> Variant:
  """Returns a variant that tunes a language model on fresh problems."""
  flags["batch_size"] = batch_size
  return Variant(label, dict.fromkeys(tasks, flags), test_count=300)


def _longer_variant(
  label: str, task: str, token_share: float, continues: str = "", **flags: Any
) -> Variant:
  """Returns a variant that tunes a language model beyond the equal budget, in a way of its own."""
  return Variant(label, {task: flags}, test_count=300, token_share=token_share, continues=continues)


# A method's batch size gives it about 800 tokens a step, and so about as many steps as the others.
_EQUALLY_TUNED = {
  "mvot": _tuned_variant("MVoT", 2, ("frozenlake", "maze")),
  "cot": _tuned_variant("CoT", 3, method="cot"),
  "direct": _tuned_variant("Direct", 6, method="direct"),
  "interleaved": _tuned_variant("Interleaved", 3, method="interleaved"),
  "mvot_no_ld": _tuned_variant("MVoT without L_D", 2, discrepancy_weight=0.0),
}
# A row with only an answer to learn is a weak signal, so it gets a large batch and a low rate.
_GENTLE: dict[str, Any] = {"batch_size": 12, "learning_rate": 4e-4}
_LATE_MAZE: dict[str, Any] = {"learning_rate": 5e-4, "ending_weight": 30.0}
# A later stage has a seed of its own, which gives it new problems.
_TUNED_LONGER = {
  "cot_longer": _longer_variant(
    "CoT, second stage", "frozenlake", 1, "cot", method="cot", batch_size=3, seed=1
  ),
  "direct_longer": _longer_variant(
    "Direct, at a lower rate", "frozenlake", 2, method="direct", **_GENTLE
  ),
  "interleaved_longer": _longer_variant(
    "Interleaved, second stage",
    "frozenlake",
    2,
    "interleaved",
    method="interleaved",
    hide_frames=0.9,
    branches=2,
    ending_share=1.0,
    seed=1,
    **_GENTLE,
  ),
  # That ending share teaches the model to stop too soon, so this stage has none.
  "interleaved_third": _longer_variant(
    "Interleaved, third stage",
    "frozenlake",
    0.75,
    "interleaved_longer",
    method="interleaved",
    hide_frames=1.0,
    branches=8,
    seed=2,
    **_GENTLE,
  ),
  "second_stage": _longer_variant(
    "MVoT, second stage", "maze", 33 / 52, "mvot", batch_size=2, ending_weight=30.0, seed=1
  ),
  # A short list has as much to teach about the answer as a long one, in a quarter of the tokens.
  "third_stage": _longer_variant(
    "MVoT, third stage",
    "maze",
    70 / 52,
    "second_stage",
    longest_list=4,
    batch_size=4,
    seed=2,
    **_LATE_MAZE,
  ),
  "fourth_stage": _longer_variant(
    "MVoT, fourth stage", "maze", 1, "third_stage", batch_size=2, seed=3, **_LATE_MAZE
  ),
}
_LANGUAGE_MODEL = Design(
  about="In Table 2 every method tunes the same language model on fresh problems, with the same "
  "optimizer and about as many tokens in a step. There are no priors but the weights of the loss, "
  "and Interleaved practises on half of its rows with no frames. The three baselines, and "
  "MVoT on Maze, also have cells with more tokens and settings of their own.",
  scale=Scale(model="HuggingFaceTB/SmolLM2-135M-Instruct", tokens=520_000, probed=50),
  shared_flags={"save_every": 160},
  variants={**_EQUALLY_TUNED, **_TUNED_LONGER},
  measurements={"causes": "*/cot*", "edits": "*/mvot-*,*/fourth_stage-*"},
  ablations={"discrepancy": _DISCREPANCY},
)
DESIGNS = {
  "language-model": _LANGUAGE_MODEL,
  "claims": _CLAIMS,
  "quick": _QUICK,
  "small": _SMALL,
  "anole-7b": _ANOLE_7B,
}
