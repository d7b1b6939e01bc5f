"""A corpus from a task's generator, or from files."""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from mvot_jax import outputs
from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import datasets, grid, sampling, tasks
from mvot_jax.environments.protocol import Problem, Task, TaskText
from mvot_jax.environments.simulation import simulate
from mvot_jax.episode import size_name
from mvot_jax.weights.data_record import FRESH, LISTED, DataRecord, DataSource, Hashes

_VALIDATION_PROBLEMS = 200
_PATIENCE = 1000


def fresh_corpus(
  task: Task,
  seed: int,
  sizes: Sequence[int],
  broad_share: float,
  held_out: Sequence[Problem] = (),
  broad_answers: Mapping[str, float] | None = None,
  unusual_share: float = 0.0,
  validation_count: int = _VALIDATION_PROBLEMS,
) -> Corpus:
  """Draws new problems for every step, a share of them broad, and never one of `held_out`."""
  if not 0 <= broad_share <= 1:
    raise ValueError(f"broad_share must be from 0 to 1; got {broad_share}")
  if unusual_share:
    sampling.check_has_unusual(task)
    if broad_share + unusual_share > 1:
      raise ValueError("broad_share and unusual_share add up to more than 1")
  keys = {problem.key for problem in held_out}
  weights = sampling.size_weights(task, sizes)
  draw = functools.partial(
    sampling.draw_for_training,
    task,
    weights=weights,
    broad_share=broad_share,
    held_out=keys,
    broad_answers=broad_answers,
    unusual_share=unusual_share,
  )
  validation = sampling.draw_split(task, "validation", validation_count, seed, sizes, at_most=True)
  spared = [x for x in held_out if x.task == task.NAME and sampling.split_of(x) == "train"]
  # MathWorld's sizes are depths, which its problems do not state.
  are_grid_sizes = bool(validation) and all(problem.size in weights for problem in validation)
  source = DataSource(
    task=task.NAME,
    kind=FRESH,
    held_out=("the validation and test splits, by hash", *_in_words({}, keys)),
    sizes=tuple(map(size_name, weights)) if are_grid_sizes else (),
    spared=Hashes.of(spared),
  )
  return Corpus(
    task=task.NAME,
    wording=task.WORDING,
    max_actions=task.MAX_ACTIONS,
    frames="drawn",
    train=draw,
    validation=[problem for problem in validation if problem.key not in keys],
    identity={
      "data": None,
      "simulator": _behaviour(task, validation),
      "sizes": sorted(sizes),
      "broad_share": broad_share,
      "broad_answers": broad_answers,
      "unusual_share": unusual_share,
      "hold_out": outputs.digest(*sorted(keys)) if keys else None,
    },
    record=lambda: DataRecord((source,)),
  )


def stored_corpus(
  task: TaskText,
  splits: Mapping[str, Sequence[Problem]],
  frames: str,
  held_out: Sequence[Problem] = (),
  name: str = "",
) -> Corpus:
  """Returns a corpus of the train split, less `held_out`. `name` is for the model's record."""
  keys = {problem.key for problem in held_out}
  train = [problem for problem in splits["train"] if problem.key not in keys]
  if not train:
    raise ValueError("no problem of the data is in the train split; give more problems")
  sizes = {problem.size for problem in train}
  validation = [p for p in splits["validation"] if p.key not in keys and p.size in sizes]
  longest = max(max(len(p.actions), len(p.executed)) for split in splits.values() for p in split)
  source = DataSource(
    task=task.NAME,
    kind=LISTED,
    name=name,
    digest=outputs.digest_problems(train),
    rows=len(train),
    held_out=_in_words(splits, keys),
  )
  return Corpus(
    task=task.NAME,
    wording=task.WORDING,
    max_actions=max(task.MAX_ACTIONS, longest),
    frames=frames,
    train=train,
    validation=validation,
    identity={
      "data": source.digest,
      outputs.CONTENTS: outputs.digest_contents([*train, *validation], frames),
    },
    record=functools.cache(lambda: DataRecord((source,), Hashes.of(train))),
  )


def _in_words(splits: Mapping[str, Sequence[Problem]], held_out: set[str]) -> tuple[str, ...]:
  """Says what was kept out of training."""
  words = [f"{len(each)} {split} problems" for split, each in splits.items() if split != "train"]
  if held_out:
    words.append(f"{len(held_out)} problems of other data")
  return tuple(words)


def generated_corpus(
  task: Task, count: int, seed: int, sizes: Sequence[int], held_out: Sequence[Problem] = ()
) -> Corpus:
  """A fixed set of up to `count` problems in the paper's mix, for training by epochs."""
  counts = {"train": count, "validation": _VALIDATION_PROBLEMS}
  splits = {
    s: sampling.draw_split(task, s, n, seed, sizes, at_most=True) for s, n in counts.items()
  }
  corpus = stored_corpus(task, splits, "drawn", held_out)
  identity = {**corpus.identity, "simulator": _behaviour(task, splits["train"])}
  return dataclasses.replace(corpus, identity=identity)


def in_art(corpus: Corpus, art: str) -> Corpus:
  train = corpus.train

  def draw(rng: np.random.Generator) -> Problem:
    return next(corpus.shuffled(rng)).with_frames(art)

  return dataclasses.replace(
    corpus,
    frames=art,
    train=draw if callable(train) else datasets.in_art(train, art),
    validation=datasets.in_art(corpus.validation, art),
  )


def with_random_walks(corpus: Corpus) -> Corpus:
  """A planning corpus in which legal moves at random take the place of the solver's plans."""
  task = tasks.get_task(corpus.task)

  def walks(problems: Iterable[Problem], rng: np.random.Generator) -> Iterator[Problem]:
    return filter(None, (task.random_walk(task.from_layout(x.layout), rng) for x in problems))

  return dataclasses.replace(
    corpus,
    train=lambda rng: next(walks(corpus.shuffled(rng), rng)),
    validation=list(walks(corpus.validation, np.random.default_rng(0))),
    identity={**corpus.identity, "random_walks": True},
  )


def with_short_lists(corpus: Corpus, most: int) -> Corpus:
  """Fresh problems with at most so many actions. The model still takes longer lists."""

  def draw(rng: np.random.Generator) -> Problem:
    for problem in itertools.islice(corpus.shuffled(rng), _PATIENCE):
      if len(problem.actions) <= most:
        return problem
    raise ValueError(f"next to no {corpus.task} problem has a list of {most} actions or fewer")

  return dataclasses.replace(
    corpus,
    train=draw,
    validation=[problem for problem in corpus.validation if len(problem.actions) <= most],
    identity={**corpus.identity, "longest_list": most},
  )


def with_restarts(corpus: Corpus, task: Task, share: float, held_out: Sequence[Problem]) -> Corpus:
  """A share of the problems start where an episode ended, and go through part of its list again.

  A generator's lists follow a plan, so most actions never meet the states that come late in it.
  """
  keys = {problem.key for problem in held_out}

  def draw(rng: np.random.Generator) -> Problem:
    problem = next(corpus.shuffled(rng))
    if rng.random() >= share:
      return problem
    first = task.from_layout(problem.stored_layout)
    states = itertools.accumulate(problem.executed, task.step, initial=first)
    starts = [x for x in states if not task.is_over(x) and task.caption(x) == problem.captions[0]]
    actions = problem.actions[rng.integers(len(problem.actions)) :]
    try:
      again = simulate(task, grid.pick(rng, starts[-2:]), actions)
    except ValueError:  # The rules forbid an action, or no answer fits.
      return problem
    return again if sampling.split_of(again) == "train" and again.key not in keys else problem

  identity = {**corpus.identity, "restart_share": share}
  return dataclasses.replace(corpus, train=draw, identity=identity)


def _behaviour(task: Task, problems: Sequence[Problem]) -> str | None:
  """Keeps a simulator that has been edited from passing for the one that a run was trained on."""
  if not tasks.is_users_own(task.NAME):
    return None
  ends = [dataclasses.replace(problem, frames=problem.frames[-1:]) for problem in problems]
  texts = [[problem.answer, problem.captions, problem.description] for problem in problems]
  return outputs.digest(outputs.digest_problems(ends), texts, task.MAX_ACTIONS)
