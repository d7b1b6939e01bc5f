"""Sources of listed and of generated problems, and the digests by which a run knows them."""

import concurrent.futures
import dataclasses
import functools
import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np

from mvot_jax.checkpoints.data_record import FRESH, LISTED, DataRecord, DataSource, Hashes
from mvot_jax.data.source import Generated, Listed, Source
from mvot_jax.environments import grid
from mvot_jax.environments.formats import datasets
from mvot_jax.environments.game import GameTask, Variety, check_has_unusual, generate_split
from mvot_jax.episode import Frame, size_name
from mvot_jax.io import outputs
from mvot_jax.splits import spread
from mvot_jax.task import Problem, Task
from mvot_jax.tokenizers.codec import Stretch

_VALIDATION_PROBLEMS = 200
_MAX_DRAWS = 1000


def fresh_source(
  task: GameTask,
  seed: int,
  sizes: Sequence[int],
  broad_share: float,
  held_out: Sequence[Problem] = (),
  broad_answers: Mapping[str, float] | None = None,
  unusual_share: float = 0.0,
  validation_count: int = _VALIDATION_PROBLEMS,
) -> Generated:
  """Returns a source that generates new problems for every step, and never one of `held_out`."""
  if not 0 <= broad_share <= 1:
    raise ValueError(f"broad_share must be from 0 to 1; got {broad_share}")
  if unusual_share:
    check_has_unusual(task)
    if broad_share + unusual_share > 1:
      raise ValueError("broad_share and unusual_share add up to more than 1")
  keys = {problem.key for problem in held_out}
  weights = task.size_weights(sizes)

  def generate(rng: np.random.Generator) -> Problem:
    size = grid.pick_weighted(rng, weights)
    roll = rng.random()
    broad, unusual = roll < broad_share, roll >= 1 - unusual_share
    variety = Variety(broad=broad, unusual=unusual, answers=broad_answers if broad else None)
    return task.generate_for_training(rng, size, variety, keys)

  validation = generate_split(task, "validation", validation_count, seed, sizes, at_most=True)
  origin = DataSource(
    task=task.name,
    kind=FRESH,
    held_out=("the validation and test splits, by hash", *_describe_held_out({}, keys)),
    sizes=tuple(map(size_name, weights)) if validation and task.has_grid_sizes else (),
    split_anchors=tuple(task.split_anchors(weights).items()),
    spared=Hashes.from_problems(x for x in held_out if x.task == task.name and x.split == "train"),
  )
  return Generated(
    task=task,
    generate_problem=generate,
    validation=[problem for problem in validation if problem.key not in keys],
    identity={
      "data": None,
      "simulator": _digest_behaviour(task, validation),
      "sizes": sorted(sizes),
      "broad_share": broad_share,
      "broad_answers": broad_answers,
      "unusual_share": unusual_share,
      "hold_out": outputs.digest(*sorted(keys)) if keys else None,
    },
    record=lambda: DataRecord((origin,)),
  )


def listed_source(
  task: Task,
  splits: Mapping[str, Sequence[Problem]],
  art: str = "drawn",
  held_out: Sequence[Problem] = (),
  name: str = "",
) -> Listed:
  """Returns a source of the train split, less `held_out`. `name` is for the model's record."""
  keys = {problem.key for problem in held_out}
  train = [x for x in splits["train"] if not keys or keys.isdisjoint(x.shown_keys)]
  if not train:
    raise ValueError("no problem of the data is in the train split; give more problems")
  sizes = {problem.size for problem in train}
  validation = [p for p in splits["validation"] if p.key not in keys and p.size in sizes]
  longest = max(max(len(p.actions), len(p.executed)) for split in splits.values() for p in split)
  origin = DataSource(
    task=task.name,
    kind=LISTED,
    name=name,
    digest=digest_problems(train),
    rows=len(train),
    held_out=_describe_held_out(splits, keys),
  )
  return Listed(
    task=task.with_words(max_actions=max(task.max_actions, longest)),
    art=art,
    stored=train,
    validation=validation,
    identity={"data": origin.digest, outputs.CONTENTS: digest_contents([*train, *validation], art)},
    record=functools.cache(lambda: DataRecord((origin,), Hashes.from_problems(train))),
  )


def fixed_source(
  task: GameTask, count: int, seed: int, sizes: Sequence[int], held_out: Sequence[Problem] = ()
) -> Source:
  """Returns a source of up to `count` problems in the paper's mix, for training by epochs."""
  counts = {"train": count, "validation": _VALIDATION_PROBLEMS}
  splits = {s: generate_split(task, s, n, seed, sizes, at_most=True) for s, n in counts.items()}
  source = listed_source(task, splits, "drawn", held_out)
  return source.with_identity(simulator=_digest_behaviour(task, splits["train"]))


def with_art(source: Source, art: str) -> Source:
  """Returns a source of the same problems in another art."""
  validation = datasets.with_art(source.validation, art)
  stored = datasets.with_art(source.stored, art)
  source = dataclasses.replace(source, art=art, validation=validation, stored=stored)
  if not isinstance(source, Generated):
    return source
  generate = source.generate_problem
  return dataclasses.replace(source, generate_problem=lambda rng: generate(rng).with_frames(art))


def with_random_walks(source: Source, held_out: Sequence[Problem] = ()) -> Source:
  """Returns a source in which random legal moves replace the solver's plans."""
  task = source.task
  keys = {problem.key for problem in held_out}

  def walks(problems: Iterable[Problem], rng: np.random.Generator) -> Iterator[Problem]:
    return filter(None, (task.random_walk(problem, rng, keys) for problem in problems))

  validation = list(walks(source.validation, np.random.default_rng(0)))
  walking = _with_generator(source, lambda rng: next(walks(source.read(rng), rng)), validation)
  return walking.with_identity(random_walks=True)


def with_short_lists(source: Source, max_actions: int) -> Source:
  """Returns a source of problems with at most `max_actions` actions. The task keeps its limit."""
  task = source.task
  task.check_has_lists("longest_list")

  def generate(rng: np.random.Generator) -> Problem:
    for problem in itertools.islice(source.read(rng), _MAX_DRAWS):
      if len(problem.actions) <= max_actions:
        return problem
    raise ValueError(f"next to no {task.name} problem has a list of {max_actions} actions or fewer")

  validation = [problem for problem in source.validation if len(problem.actions) <= max_actions]
  return _with_generator(source, generate, validation).with_identity(longest_list=max_actions)


def with_restarts(source: Source, share: float, held_out: Sequence[Problem]) -> Source:
  """Returns a source in which a share of the problems start where an episode ended."""
  task = source.task
  keys = {problem.key for problem in held_out}
  task.check_has_lists("restart_share")

  def generate(rng: np.random.Generator) -> Problem:
    problem = next(source.read(rng))
    restarted = task.restart(problem, rng) if rng.random() < share else None
    if restarted and restarted.split == "train" and restarted.key not in keys:
      return restarted
    return problem

  return _with_generator(source, generate, source.validation).with_identity(restart_share=share)


def _with_generator(
  source: Source, generate: Callable[[np.random.Generator], Problem], validation: Sequence[Problem]
) -> Generated:
  """Returns a copy of a generated source with another function to generate its problems."""
  assert isinstance(source, Generated)
  return dataclasses.replace(source, generate_problem=generate, validation=validation)


def _describe_held_out(splits: Mapping[str, Sequence[Problem]], keys: set[str]) -> tuple[str, ...]:
  """Says what was kept out of training."""
  words = [f"{len(each)} {split} problems" for split, each in splits.items() if split != "train"]
  if keys:
    words.append(f"{len(keys)} problems of other data")
  return tuple(words)


def _digest_behaviour(task: Task, problems: Sequence[Problem]) -> str | None:
  """Returns a digest of a user's simulator's output, or None if the task has no user code.

  A resumed run compares it, to notice that the simulator was edited.
  """
  if not task.users_code():
    return None
  ends = [dataclasses.replace(problem, frames=problem.frames[-1:]) for problem in problems]
  texts = [[problem.answer, problem.captions, problem.description] for problem in problems]
  return outputs.digest(digest_problems(ends), texts, task.max_actions)


def digest_problems(problems: Sequence[Problem]) -> str:
  """Returns a digest of every problem, and of enough frames to tell one art from another."""
  firsts = (_pixels_to_digest(p, frame) for p in spread(problems, 32) for frame in p.frames[:1])
  images = [hashlib.sha256(frame.tobytes()).hexdigest() for frame in firsts]
  return outputs.digest(
    images,
    *([p.id, p.definition.stored_layout(p) or _trace_contents(p), p.actions] for p in problems),
  )


def digest_contents(problems: Sequence[Problem], frames: str) -> str:
  """Returns a digest of every text, and of every pixel that was "given".

  Rendered frames follow from a problem's first state, so most are left out. A user may edit how
  their simulator renders, so the digest covers the frames of a sample of that simulator's problems.
  """
  sampled = {p.id for p in spread(problems, 32) if p.definition.users_code()}

  def digest_problem(problem: Problem) -> str:
    covered = problem.frames if frames == "given" or problem.id in sampled else ()
    images = (_pixels_to_digest(problem, frame) for frame in covered)
    pixels = [[frame.shape, hashlib.sha256(frame.tobytes()).hexdigest()] for frame in images]
    return outputs.digest(problem.actions, _trace_contents(problem), pixels)

  with concurrent.futures.ThreadPoolExecutor() as pool:  # Pillow decodes in parallel.
    return outputs.digest(*pool.map(digest_problem, problems))


def _pixels_to_digest(problem: Problem, frame: Frame) -> Frame:
  """Returns the pixels to hash. A user's oblong frame is stretched, as stored digests expect."""
  return frame if problem.definition.has_margins or problem.episode else Stretch()(frame)


def _trace_contents(problem: Problem) -> list[object]:
  """Returns all that decides the trace of a problem with no layout."""
  return [problem.key, problem.step_words, problem.captions, problem.answer, problem.size]
