"""A dataset's statistics beside the paper's Tables 1 and 5 to 7."""

import collections
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence

from mvot_jax.environments import paper
from mvot_jax.environments.protocol import Problem


def beside_the_paper(splits: Mapping[str, Sequence[Problem]]) -> Iterator[tuple[str, str, str]]:
  """Yields rows of a name, our figures and the paper's."""
  problems = [*splits["train"], *splits["test"]]
  theirs, sizes = paper.STATISTICS[problems[0].task], sorted({p.size or 0 for p in problems})
  for split in ("train", "test"):
    own = splits[split]
    yield f"{split} problems", str(len(own)), str(sum(theirs.by_size[split]))
    yield (
      f"  of sizes {_listed(sizes)}",
      _counts(p.size for p in own),
      _listed(theirs.by_size[split]),
    )
    yield "  by answer, A first", _counts(p.answer for p in own), _listed(theirs.by_answer[split])
  for name, lists in (("listed", "actions"), ("executed", "executed")):
    mean = statistics.mean(len(getattr(problem, lists)) for problem in problems)
    yield f"mean actions {name}", f"{mean:.2f}", str(theirs.mean_actions)
  entities = (statistics.mean(paper.entities(p) for p in problems if p.size == n) for n in sizes)
  yield (
    "mean entities by size",
    _listed(round(n, 2) for n in entities),
    _listed(theirs.mean_entities),
  )


def _counts(values: Iterable[object]) -> str:
  return _listed(count for _, count in sorted(collections.Counter(values).items()))


def _listed(values: Iterable[object]) -> str:
  return ", ".join(map(str, values))
