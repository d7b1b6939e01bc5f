"""The MVoT paper's results, for Anole-7B and GPT-4o (Li et al., 2025, arXiv:2501.07542).

Tasks come in the order Maze, MiniBehavior, FrozenLake, and grid sizes smallest first.
"""

import collections
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mvot_jax.environments.registry import PAPER_TASKS
from mvot_jax.task import Problem

TASKS = {"maze": "Maze", "minibehavior": "MiniBehavior", "frozenlake": "FrozenLake"}
SIZES = {"maze": (3, 4, 5, 6), "minibehavior": (7, 8, 9, 10), "frozenlake": (3, 4, 5, 6)}

# Table 2.
ACCURACY = {
  "direct": (0.7171, 0.7250, 0.7788),
  "cot": (0.9792, 0.9812, 0.6148),
  "cot_no_layout": (0.7023, 0.6000, 0.5974),
  "interleaved": (0.8678, 0.8406, 0.6460),
  "mvot": (0.9295, 0.9514, 0.8560),
  "mvot_no_ld": (0.7468, 0.7228, 0.7260),
}
HOSTED = {
  "GPT-4o Direct": (0.7100, 0.4576, 0.4976),
  "GPT-4o CoT": (0.7386, 0.4676, 0.4664),
  "GPT-4o with visual thought": (0.8556, 0.6440, 0.8021),
}
MAJORITY_CLASS = (0.260, 0.520, 0.442)  # From Table 5.
UPPER_BOUND = (0.9984, 1.0, 0.9246)  # Table 4.
HOLE_ERRORS = 0.908  # Section 4.2: the share of CoT's errors on FrozenLake.

# Table 3: V-Acc, V-Red, V-Steps and V-Ratio.
VISUAL = {
  ("maze", "mvot"): (0.9339, 0.1010, 8.4439, 0.9449),
  ("maze", "mvot_no_ld"): (0.6391, 0.4931, 5.6563, 0.6930),
  ("minibehavior", "mvot"): (0.9681, 0.0419, 6.7532, 0.9618),
  ("minibehavior", "mvot_no_ld"): (0.7939, 0.2633, 5.2333, 0.7793),
}

# Tables 15 and 16.
ACCURACY_BY_SIZE = {
  ("maze", "direct"): (0.5385, 0.7528, 0.7457, 0.7067),
  ("maze", "cot"): (1.0, 0.9926, 0.9800, 0.9690),
  ("maze", "interleaved"): (0.9487, 0.9188, 0.8857, 0.8197),
  ("maze", "mvot"): (0.9103, 0.9668, 0.9257, 0.9162),
  ("maze", "mvot_no_ld"): (0.7949, 0.7970, 0.7657, 0.7031),
  ("minibehavior", "direct"): (0.6733, 0.7207, 0.7758, 0.7307),
  ("minibehavior", "cot"): (0.9800, 0.9825, 0.9723, 0.9900),
  ("minibehavior", "interleaved"): (0.8279, 0.8329, 0.8615, 0.8404),
  ("minibehavior", "mvot"): (0.9651, 0.9676, 0.9528, 0.9202),
  ("minibehavior", "mvot_no_ld"): (0.7606, 0.7980, 0.6850, 0.6425),
  ("frozenlake", "direct"): (0.8263, 0.8038, 0.7468, 0.7533),
  ("frozenlake", "cot"): (0.9401, 0.7225, 0.5000, 0.3911),
  ("frozenlake", "interleaved"): (0.7305, 0.6818, 0.6017, 0.5956),
  ("frozenlake", "mvot"): (0.8623, 0.8397, 0.8377, 0.8876),
}
HOSTED_BY_SIZE = {
  ("maze", "GPT-4o Direct"): (0.6667, 0.7196, 0.7457, 0.6888),
  ("maze", "GPT-4o CoT"): (0.9103, 0.7639, 0.7457, 0.6978),
  ("minibehavior", "GPT-4o Direct"): (0.3965, 0.4389, 0.4838, 0.5112),
  ("minibehavior", "GPT-4o CoT"): (0.4663, 0.4439, 0.4788, 0.4813),
  ("frozenlake", "GPT-4o Direct"): (0.6916, 0.5215, 0.4372, 0.3933),
  ("frozenlake", "GPT-4o CoT"): (0.6018, 0.5000, 0.4113, 0.3911),
}
VISUAL_BY_SIZE = {
  ("maze", "mvot"): (
    (0.9654, 0.0769, 4.6538, 0.9489),
    (0.9719, 0.0553, 6.8930, 0.9677),
    (0.9549, 0.0829, 7.9771, 0.9545),
    (0.9094, 0.1275, 10.0346, 0.9264),
  ),
  ("maze", "mvot_no_ld"): (
    (0.8447, 0.1923, 4.0513, 0.8314),
    (0.7858, 0.3284, 5.4576, 0.7897),
    (0.6786, 0.4200, 5.5943, 0.7195),
    (0.5609, 0.5993, 6.0219, 0.6087),
  ),
  ("minibehavior", "mvot"): (
    (0.9781, 0.0349, 5.6708, 0.9693),
    (0.9694, 0.0399, 6.1147, 0.9608),
    (0.9791, 0.0367, 7.6640, 0.9786),
    (0.9479, 0.0898, 8.6259, 0.9313),
  ),
  ("minibehavior", "mvot_no_ld"): (
    (0.7960, 0.2668, 4.3666, 0.7791),
    (0.8525, 0.1696, 5.0374, 0.8350),
    (0.7928, 0.2651, 5.6089, 0.7752),
    (0.7497, 0.3290, 5.9663, 0.7258),
  ),
}
OVERLAP = {10: 0.1, 50: 0.2}  # Section 5.2, roughly: shared neighbours among the nearest k.


def dataset_statistics(splits: Mapping[str, Sequence[Problem]]) -> Iterator[tuple[str, str, str]]:
  """Yields each statistic of Tables 1 and 5 to 7: its name, our value and the paper's."""
  problems = [*splits["train"], *splits["test"]]
  task = PAPER_TASKS[problems[0].task]
  theirs = task.statistics
  sizes = sorted({p.size or 0 for p in problems})
  for split in ("train", "test"):
    own = splits[split]
    yield f"{split} problems", str(len(own)), str(sum(theirs.by_size[split]))
    yield (
      f"  of sizes {_join(sizes)}",
      _join_counts(p.size for p in own),
      _join(theirs.by_size[split]),
    )
    yield (
      "  by answer, A first",
      _join_counts(p.answer for p in own),
      _join(theirs.by_answer[split]),
    )
  for name, lists in (("listed", "actions"), ("executed", "executed")):
    mean = statistics.mean(len(getattr(problem, lists)) for problem in problems)
    yield f"mean actions {name}", f"{mean:.2f}", str(theirs.mean_actions)
  entities = (
    statistics.mean(task.count_entities(p) for p in problems if p.size == n) for n in sizes
  )
  yield (
    "mean entities by size",
    _join(round(n, 2) for n in entities),
    _join(theirs.mean_entities),
  )


def _join_counts(values: Iterable[object]) -> str:
  return _join(count for _, count in sorted(collections.Counter(values).items()))


def _join(values: Iterable[object]) -> str:
  return ", ".join(map(str, values))
