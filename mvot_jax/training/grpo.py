"""Reinforcement learning by GRPO: a `Trainer` whose source is the model's own rollouts."""

import collections
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from flax import nnx
from tqdm.auto import tqdm

from mvot_jax.api import Model
from mvot_jax.episode import Episode, Latent, Text
from mvot_jax.io import hosts
from mvot_jax.model import sharding
from mvot_jax.options import Options, option
from mvot_jax.sampling import decode_loop
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences.batch import Batch, pack_rows
from mvot_jax.task import Problem
from mvot_jax.training import grpo_objective
from mvot_jax.training.grpo_objective import Reward, as_rows, group_advantages, grpo_loss
from mvot_jax.training.trainer import OnLog, StepAbandoned, Trainer

_ROWS = 16  # In each batch of a step, so that any number of rollouts shares one program.
_MOST_ROLLOUTS = 2**16  # In a step, whose batches are all in memory at once.
_ROLLOUTS_IN_A_CALL = 1024  # Sampling sets all of a call's rollouts up before it yields the first.
_LEARNING_RATE = 1e-4


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOConfig(Options):
  samples: int = option(8, "For grpo: rollouts in each problem's group.", at_least=2, at_most=2**12)
  temperature: float = option(1.0, "For grpo: of the rollouts.", at_least=1e-6)
  clip: float = option(0.2, "For grpo: how far from 1 the importance ratio counts.", at_least=0)
  kl: float = option(0.0, "For grpo: weight of the divergence from the first model.", at_least=0)
  updates: int = option(1, "For grpo: steps that learn from the same rollouts.", at_least=1)
  rollout_parts: int = option(
    0, "For grpo: texts and frames to sample, from anywhere in a trace; 0 for all.", at_least=0
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    DecodeConfig(temperature=self.temperature)


class GRPOTrainer:
  """Samples a group of rollouts for each problem, and makes those with more reward likelier.

  A rollout that is cut off is not shown to `reward`. It gets the lowest reward of its group, and at
  most 0. Equal rollouts of a group are computed once.

  Args:
    model: Where training starts, and the reference of the KL term. It may have an adapter.
    reward: `(problem, trace) -> number`, or "correct" or "progress".
    optimizer: Any optax transformation. By default, AdamW at a rate of 1e-4.
    out: A folder to log, save and resume in, as for `Trainer`.
    batch_size: How many problems a step takes from a list.
    samples: Rollouts in a group: at most 4,096, and at most 65,536 in all of a step's groups.
    temperature: Of the rollouts, and of the policy in the loss.
    clip: The importance ratio gives no gain beyond this distance from 1.
    kl: The weight of the KL term; 0 leaves it out.
    updates: How many steps of `fit` learn from the same rollouts. With 1, nothing is clipped.
    rollout_parts: With 0 a rollout is a whole trace. Otherwise it starts before a random text of
      the problem's own trace, and has this many generated parts: 2 are a move and its frame.
    branches: The most steps of a rollout in one training row. It bounds the memory that a row
      needs, and does not change the gradient.
    seed: Seeds the order of a list, and the rollouts.
    options: For the `Trainer`: `mesh`, `micro_batch`, `attention`, `log_every`, `save_every`,
      `settings`, `logger` and `accept_changes`.
  """

  def __init__(
    self,
    model: Model,
    reward: Reward | str,
    optimizer: optax.GradientTransformation | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    batch_size: int = 8,
    samples: int = 8,
    temperature: float = 1.0,
    clip: float = 0.2,
    kl: float = 0.0,
    updates: int = 1,
    rollout_parts: int = 0,
    branches: int = 4,
    seed: int = 0,
    **options: Any,
  ):
    self._config = GRPOConfig(
      samples=samples,
      temperature=temperature,
      clip=clip,
      kl=kl,
      updates=updates,
      rollout_parts=rollout_parts,
    )
    self._check_size(batch_size)
    if branches < 1:
      raise ValueError(f"branches must be 1 or more; got {branches}")
    self._branches = branches
    self._sampling_base: nnx.State | None = None  # The frozen weights, laid out for sampling.
    self._reward, self._batch_size, self._seed = (
      grpo_objective.resolve_reward(reward),
      batch_size,
      seed,
    )
    draws_search = model.processor.method.style == "search"
    if self._reward is grpo_objective.progress and rollout_parts and draws_search:
      raise ValueError("progress rewards moves, and a ring of a search is none; use whole rollouts")
    name = getattr(self._reward, "__name__", type(self._reward).__name__)
    options["settings"] = {**(options.get("settings") or {}), **vars(self._config), "reward": name}
    # From a checkpoint between two sets of rollouts, none has to be sampled again.
    options["save_every"] = -(-options.get("save_every", 500) // updates) * updates
    loss = grpo_loss(model, clip=clip, kl=kl, temperature=temperature)
    optimizer = optimizer or optax.adamw(_LEARNING_RATE, weight_decay=0)
    options |= {"reward": self._reward, "updates": updates, "temperature": temperature}
    self._trainer = OnPolicyTrainer(
      model, loss, optimizer, out, batch_size=batch_size, seed=seed, **options
    )

  @property
  def model(self) -> Model:
    """The model with the current weights."""
    return self._trainer.model

  @property
  def steps_done(self) -> int:
    """How many updates have been made, those before a resume included."""
    return self._trainer.steps_done

  def step(self, problems: Sequence[Problem]) -> dict[str, float]:
    """Makes one update from new rollouts, and returns the figures that the log would have."""
    return self._trainer.step(self._rollouts(self.model, problems, self.steps_done))

  def save(self) -> None:
    """Writes a checkpoint and the model to `out`."""
    self._trainer.save()

  def fit(
    self,
    problems: Sequence[Problem] | Callable[[int], Sequence[Problem]],
    steps: int,
    *,
    on_log: OnLog | None = None,
    on_checkpoint: Callable[[int, Model], object] | None = None,
  ) -> Model:
    """Trains until `steps_done` is `steps`, and returns the last model.

    Args:
      problems: A list to draw from, or a function of the step that returns that step's.
      steps: The number of updates in all.
      on_log: As for `Trainer.fit`.
      on_checkpoint: Likewise.
    """
    if not callable(problems) and not (problems := list(problems)):
      raise ValueError("fit needs one or more problems")
    if not callable(problems):
      self._trainer.data_log.report(problems)

    def sample(step: int, model: Model) -> list[Batch]:
      chosen = problems(step) if callable(problems) else self._some_of(problems, step)
      return self._rollouts(model, chosen, step)

    return self._trainer.fit_rollouts(sample, problems, steps, on_log, on_checkpoint)

  def _check_size(self, groups: int) -> None:
    if groups * self._config.samples > _MOST_ROLLOUTS:
      raise ValueError(
        f"a step may have {_MOST_ROLLOUTS:,} rollouts, and {groups:,} problems with "
        f"{self._config.samples:,} samples each are more; lower batch_size or samples"
      )

  def _some_of(self, problems: Sequence[Problem], step: int) -> list[Problem]:
    rng, count = np.random.default_rng([self._seed, 0, step]), self._batch_size
    return [problems[i] for i in rng.choice(len(problems), count, replace=count > len(problems))]

  def _rollouts(self, model: Model, problems: Sequence[Problem], step: int) -> list[Batch]:
    if isinstance(problems, Problem) or not problems:
      raise ValueError("a step needs a list of one or more problems")
    self._check_size(len(problems))
    self._trainer.data_log.report(problems)
    rng, samples = np.random.default_rng([self._seed, 1, step]), self._config.samples
    model = model if model.task else model.with_task(problems[0].definition)
    progress = self._trainer.progress
    starts = [self._start(model, x, rng) for x in progress(problems, len(problems), "prompts")]
    traces = self._sampled(self._for_sampling(model), starts, seed=int(rng.integers(2**32)))
    groups, scored = collections.defaultdict[int, dict[int, Trace]](dict), {}
    for index, sample, trace in progress(traces, len(problems) * samples, "rollouts"):
      groups[index][sample] = trace
      if len(groups[index]) == samples:
        group = [trace for _, trace in sorted(groups.pop(index).items())]
        scored[index] = self._scored(problems[index], group, len(problems))
    episodes = [episode for index in sorted(scored) for episode in scored[index]]
    rows = [row for episode in episodes for row in as_rows(model, episode, self._branches)]
    # Like rows go together, so that a batch has little padding.
    rows.sort(key=lambda row: (len(row[0].branches), len(row[0].trunk)))
    size = rows_in_a_batch(jax.device_count())
    rows += [(rows[-1][0], rows[-1][1] | {"count": np.zeros(())})] * (-len(rows) % size)
    parts = [rows[start : start + size] for start in range(0, len(rows), size)]
    vocabulary, positions = model.processor.vocabulary, model.network.config.max_position_embeddings
    return [
      pack_rows([row for row, _ in part], [extras for _, extras in part], vocabulary, positions)
      for part in progress(parts, len(parts), "batches")
    ]

  def _for_sampling(self, model: Model) -> Model:
    """Returns the model on its mesh for sampling. Its frozen weights move there only once."""
    network, mesh = model.network, decode_loop.sampling_mesh(model.network)
    if mesh is None or mesh == network.mesh:
      return model
    if self._sampling_base is None:
      self._sampling_base = sharding.place(network.frozen, mesh)
    params = sharding.place(network.params, mesh)
    moved = dataclasses.replace(network, params=params, frozen=self._sampling_base, mesh=mesh)
    return dataclasses.replace(model, network=moved)

  def _sampled(
    self, model: Model, starts: Sequence[Episode], seed: int
  ) -> Iterator[tuple[int, int, Trace]]:
    """Yields each trace as it ends, after the index of its start and the number of its sample."""
    config = self._config
    most_samples = min(config.samples, _ROLLOUTS_IN_A_CALL)
    most_starts = _ROLLOUTS_IN_A_CALL // most_samples
    for first in range(0, len(starts), most_starts):
      for done in range(0, config.samples, most_samples):
        samples = min(most_samples, config.samples - done)
        traces = model.generate(
          starts[first : first + most_starts],
          samples=samples,
          sample=done,
          edit=self._trainer.heartbeat,  # It edits nothing, but is called after every part.
          max_parts=config.rollout_parts or None,
          temperature=config.temperature,
          seed=seed,
        )
        for index, trace in traces:
          yield first + index // samples, done + index % samples, trace

  def _start(self, model: Model, problem: Problem, rng: np.random.Generator) -> Episode:
    episode = model.episode(problem)
    texts = [i for i, part in enumerate(episode.parts) if isinstance(part, Text) and part.generated]
    is_whole = not (self._config.rollout_parts and texts)
    start = episode.before(episode.prompt_length if is_whole else rng.choice(texts))
    # The true trace's notes hold what sampling must not know.
    notes = {name: value for name, value in start.notes.items() if name == "question"}
    return dataclasses.replace(start, notes=notes)

  def _scored(self, problem: Problem, group: Sequence[Trace], groups: int) -> list[Episode]:
    """One episode for each different rollout, with the extras of the loss."""
    keys = [_tokens(trace) for trace in group]
    different = dict(zip(keys, group, strict=True))
    earned = {
      key: grpo_objective.compute_reward(self._reward, problem, trace)
      for key, trace in self._trainer.progress(different.items(), len(different), "rewards")
      if not self._is_cut_off(trace)
    }
    lowest, counts = min([0.0, *earned.values()]), collections.Counter(keys)
    values = [earned.get(key, lowest) for key in keys]
    advantages = dict(zip(keys, group_advantages(values), strict=True))
    is_equal = not any(advantages.values())
    return [
      trace.episode.with_extras(
        advantage=advantages[key],
        count=counts[key],
        reward=earned.get(key, lowest),
        cut_off=key not in earned,
        equal_groups=groups * is_equal,  # Its mean is their number in the step.
      )
      for key, trace in different.items()
    ]

  def _is_cut_off(self, trace: Trace) -> bool:
    generated = [part for part in trace.episode.trace if part.generated]
    if any(getattr(part, "cut_off", False) for part in generated):
      return True
    return trace.answer is None and not 0 < self._config.rollout_parts <= len(generated)


def rows_in_a_batch(devices: int) -> int:
  return _ROWS + -_ROWS % devices


def _tokens(trace: Trace) -> Hashable:
  parts = (part for part in trace.episode.trace if part.generated)
  return tuple(part.vectors.tobytes() if isinstance(part, Latent) else part.ids for part in parts)


_Item = TypeVar("_Item")
_QUIET_SECONDS = 5  # A loop within a step gets a progress bar once it has taken this long.


class OnPolicyTrainer(Trainer):
  """A `Trainer` that can stop within a step, and resume within a set of updates.

  Rollouts follow from a step and the weights that sampled them. So a checkpoint holds those
  weights, and a run that resumes within a set samples the very same rollouts again. They take the
  place of the state's `best_params`, and their step that of its `best_loss`.

  Args:
    reward: Part of what the run is known by.
    updates: How many steps learn from the same rollouts.
    temperature: Of the rollouts.
  """

  def __init__(self, *given: Any, reward: Reward, updates: int, temperature: float, **options: Any):
    self._reward, self._updates, self._temperature = reward, updates, temperature
    self._bar: tqdm | None = None  # The latest of a loop within a step.
    super().__init__(*given, **options)

  def fit_rollouts(
    self,
    sample: Callable[[int, Model], list[Batch]],
    problems: object,
    steps: int,
    on_log: OnLog | None,
    on_checkpoint: Callable[[int, Model], object] | None,
  ) -> Model:
    """Trains as `fit` does. `sample` rolls a step's share of `problems` out with a model."""
    batches = list[Batch]()

    def source(step: int, model: Model) -> list[Batch]:
      if batches and step % self._updates:
        if "old_log_probs" not in batches[0].extras:
          batches[:] = self._with_old_log_probs(batches)
        return batches
      sampled_at = self._keep_sampler(step)
      if sampled_at == step:
        batches[:] = sample(step, model)
      else:
        again = sample(sampled_at, self._with(self._stepper.best_params(self._state)))
        batches[:] = self._with_old_log_probs(again)
      return batches

    self._begin({"problems": problems}, steps)
    return self._fit(source, steps, (), True, on_log, on_checkpoint)

  def heartbeat(self, *_: object) -> None:
    """Gives a sign of life from within a step, and gives the step up if SIGTERM has come."""
    if self._bar is not None:
      self._bar.update(0)
    if self._open_checkpoints and self._open_checkpoints.is_signalled:
      raise StepAbandoned

  def progress(self, items: Iterable[_Item], total: int, name: str) -> Iterator[_Item]:
    """Yields the items, heeds SIGTERM between them, and shows a bar if they take long."""
    options = {"delay": _QUIET_SECONDS, "mininterval": 2, "disable": not hosts.is_first()}
    with tqdm(desc=name, total=total, leave=False, miniters=0, **options) as bar:
      self._bar = bar
      for item in items:
        self.heartbeat()
        yield item
        self._bar = bar
        bar.update()

  def _watched(self, parts: Sequence[Any]) -> Iterable[Any]:
    return self.progress(parts, len(parts), "learning")

  def _further_parts(self) -> dict[str, object]:
    return {"reward": self._reward}

  def _keep_sampler(self, step: int) -> int:
    """Returns the step whose weights sample for this one: an earlier one of its set, or itself."""
    kept = float(np.asarray(self._state.best_loss))
    if step - step % self._updates <= kept < step:
      return int(kept)
    if self._updates > 1:
      number = sharding.put(np.array(step, np.float32), self._stepper.mesh)
      params = self._state.params
      self._state = dataclasses.replace(self._state, best_params=params, best_loss=number)
    return step

  def _with_old_log_probs(self, batches: Sequence[Batch]) -> list[Batch]:
    """Adds the training pass's own values at the weights that sampled, and not the sampler's."""
    found, sampler = [], self._stepper.best_params(self._state)
    for batch in self._watched(batches):
      old = self._stepper.log_probs(sampler, batch, self._temperature)
      found.append(dataclasses.replace(batch, extras={**batch.extras, "old_log_probs": old}))
    return found
