"""Training a cell as a user would, and measuring its model."""

import dataclasses
import functools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model, load
from mvot_jax.environments import sampling
from mvot_jax.environments.protocol import Problem
from mvot_jax.environments.simulation import simulate
from mvot_jax.environments.tasks import get_task
from mvot_jax.experiments.study import data, records
from mvot_jax.experiments.study.claims import design
from mvot_jax.experiments.study.claims.design import VARIANTS
from mvot_jax.experiments.study.design import Cell, Scale
from mvot_jax.experiments.study.folder import Folder, Record
from mvot_jax.experiments.tokenizer_train import TokenizerTrainJob, tokenizer_train
from mvot_jax.experiments.train import TrainJob, train
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import embeddings, metrics
from mvot_jax.scoring.evaluate import results_of
from mvot_jax.training import log

TOKENIZER = "tokenizer"
_CURVE_KEYS = ("step", "tokens", "cpu_seconds", "validation_loss", "validation_accuracy")
_NEIGHBOURS = 10
_MOST_DRAWS = 2000  # For each long list that is wanted.


@dataclasses.dataclass(frozen=True)
class _Trained:
  folder: Folder
  cell: Cell
  flags: dict[str, Any]
  model: Model
  problems: Sequence[Problem]
  probed: int

  def solved(self, problems: Sequence[Problem]) -> list[metrics.Result]:
    return results_of(self.model, problems, DecodeConfig())

  @functools.cached_property
  def test(self) -> list[metrics.Result]:
    return self.solved(self.problems)


def missing(folder: Folder, cell: Cell) -> list[str]:
  return [name for name in ("test", *VARIANTS[cell.variant].further) if not folder.read(cell, name)]


def train_tokenizer(folder: Folder, scale: Scale) -> None:
  if folder.read(TOKENIZER, "data") and folder.data(TOKENIZER).exists():
    return
  start, flags = time.process_time(), dict[str, Any](design.TOKENIZER)
  flags["steps"] = max(1, round(flags["steps"] * scale.data_share))
  scores = tokenizer_train(TokenizerTrainJob(**flags, out=folder.data(TOKENIZER)))
  folder.write(TOKENIZER, "data", scores | {"cpu_seconds": round(time.process_time() - start, 1)})


def complete(folder: Folder, scale: Scale, changes: design.Flags, cell: Cell) -> None:
  """Each record has the CPU time that it took. The test's includes the training."""
  variant, flags, run = VARIANTS[cell.variant], design.flags_of(cell), folder.run(cell)
  # Solving problems during training takes a minute, and only the methods' curves are shown.
  points = design.CHECKPOINTS if cell.variant in design.METHODS and not cell.seed else 1
  solved = scale.probed if points > 1 else 0
  flags |= {"save_every": flags["steps"] // points, "curve_problems": solved, **changes}
  if scale.tokens:
    flags |= {"steps": None, "tokens": scale.tokens}
  tokenizer = folder.data(TOKENIZER) if variant.has_learned_codes else ""
  earlier = max((line.get("cpu_seconds", 0) for line in log.whole_lines(run)), default=0)
  start = time.process_time() - earlier * ("test" in missing(folder, cell))
  model = load(train(TrainJob(**flags, tokenizer=tokenizer, out=run)))
  problems = data.read(folder, cell.task)["test"]
  problems = sampling.spread(problems, variant.tested or len(problems))
  if variant.has_learned_codes:
    problems = _like_training(cell, flags, len(problems))
  trained = _Trained(folder, cell, flags, model, problems, scale.probed)
  for name in missing(folder, cell):
    record = _MEASUREMENTS[name](trained)
    folder.write(cell, name, {**record, "cpu_seconds": round(time.process_time() - start, 1)})
    start = time.process_time()


def _like_training(cell: Cell, flags: design.Flags, count: int) -> list[Problem]:
  """The paper's test split has too few problems of these sizes and lengths."""
  drawn = sampling.draw_split(get_task(cell.task), "test", 4 * count, 0, flags["sizes"])
  return [problem for problem in drawn if len(problem.actions) <= flags["longest_list"]][:count]


def _test(trained: _Trained) -> Record:
  lines = (line for line in trained.model.history if "validation_loss" in line)
  curve = [{key: line[key] for key in _CURVE_KEYS if key in line} for line in lines]
  named = {
    "task": trained.cell.task,
    "method": trained.model.method,
    "priors": trained.model.priors,
  }
  training = {"training": {"flags": trained.flags, "curve": curve}}
  attempts = {x: records.attempts(trained.test)[x] for x in ("answers", "predicted")}
  return named | metrics.summarize(trained.test) | training | attempts


def _edits(trained: _Trained) -> Record:
  predicted = (trained.folder.read(trained.cell, "test") or {})["predicted"]
  return records.edits(trained.model, trained.problems, predicted, trained.probed)


def _embeddings(trained: _Trained) -> Record:
  learned, codebook = (
    embeddings.code_embeddings(trained.model),
    trained.model.image_tokenizer.codebook,
  )
  (overlap,) = embeddings.overlaps(learned, codebook, [_NEIGHBOURS])
  return {"neighbours": _NEIGHBOURS, "overlap": overlap, "chance": _NEIGHBOURS / (len(learned) - 1)}


def _larger(trained: _Trained) -> Record:
  task = get_task(trained.cell.task)
  size = max(task.SIZE_WEIGHTS) + 1
  problems = sampling.draw_split(task, "test", trained.probed, trained.cell.seed, [size])
  return {"size": size, **metrics.scores(trained.solved(problems))}


def _longer(trained: _Trained) -> Record:
  problems = dict[str, Problem]()
  for problem in long_lists(trained.cell.task, design.LONG_LIST, 3 * trained.probed * _MOST_DRAWS):
    if len(problems := problems | {problem.key: problem}) == 3 * trained.probed:
      break
  return {"actions": design.LONG_LIST, **metrics.scores(trained.solved(list(problems.values())))}


def long_lists(name: str, length: int, draws: int) -> Iterator[Problem]:
  """Broad problems whose episodes last for all of so many actions. Training has none so long."""
  task, rng = get_task(name), np.random.default_rng(0)
  sizes = list(task.SIZE_WEIGHTS)
  for _ in range(draws):
    state, actions = task.sample(rng, int(rng.choice(sizes)), True, None)
    if (
      len(actions) == length and len((problem := simulate(task, state, actions)).executed) == length
    ):
      yield problem


_MEASUREMENTS: dict[str, Callable[[_Trained], Record]] = {
  "test": _test,
  "causes": lambda trained: records.causes_of(trained.model, trained.test),
  "edits": _edits,
  "embeddings": _embeddings,
  "larger": _larger,
  "longer": _longer,
}
