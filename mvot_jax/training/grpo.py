"""Reinforcement learning by GRPO: a `Trainer` whose source is the model's own rollouts."""

import collections
import dataclasses
import os
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
import optax
from etils import epath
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
from mvot_jax.training.grpo_objective import Reward, group_advantages, grpo_loss, split_into_rows
from mvot_jax.training.provenance import Provenance
from mvot_jax.training.trainer import OnCheckpoint, OnLog, Trainer

_BATCH_ROWS = 16  # All batches have this many, so that any number of rollouts shares one program.
_MOST_ROLLOUTS = 2**16  # A step has at most this many, since all of its batches are in memory.
_ROLLOUTS_IN_A_CALL = 1024  # Sampling sets all of a call's rollouts up before it yields the first.
_QUIET_SECONDS = 5  # A loop within a step gets a progress bar once it has taken this long.
_LEARNING_RATE = 1e-4

_Item = TypeVar("_Item")


@dataclasses.dataclass(frozen=True, kw_only=True)
class GRPOConfig(Options):
  """The settings of GRPO that are also flags."""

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
    DecodeConfig(temperature=self.temperature)  # This raises if the sampler would refuse it.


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
    temperature: The temperature of the rollouts, and of the policy in the loss.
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
    self._check_rollout_count(batch_size)
    if branches < 1:
      raise ValueError(f"branches must be 1 or more; got {branches}")
    self._branches, self._batch_size, self._seed = branches, batch_size, seed
    self._sampling_base: nnx.State | None = None  # The frozen weights, sharded for sampling.
    self._reward = grpo_objective.resolve_reward(reward)
    draws_search = model.processor.method.style == "search"
    if self._reward is grpo_objective.progress and rollout_parts and draws_search:
      raise ValueError("progress rewards moves, and a ring of a search is none; use whole rollouts")
    name = getattr(self._reward, "__name__", type(self._reward).__name__)
    options["settings"] = {**(options.get("settings") or {}), **vars(self._config), "reward": name}
    # Checkpoints fall between sets of updates, so that a resumed run need not resample rollouts.
    options["save_every"] = -(-options.get("save_every", 500) // updates) * updates
    options.update(batch_size=batch_size, seed=seed)
    loss = grpo_loss(model, clip=clip, kl=kl, temperature=temperature)
    optimizer = optimizer or optax.adamw(_LEARNING_RATE, weight_decay=0)
    self._trainer = _OnPolicyTrainer(
      self._reward, self._config, model, loss, optimizer, out, **options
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
    """Makes one update from new rollouts, and returns the metrics that the log would have."""
    return self._trainer.step(self._sample_batches(self.model, problems, self.steps_done))

  def save(self) -> None:
    """Writes a checkpoint and the model to `out`."""
    self._trainer.save()

  def fit(
    self,
    problems: Sequence[Problem] | Callable[[int], Sequence[Problem]],
    steps: int,
    *,
    on_log: OnLog | None = None,
    on_checkpoint: OnCheckpoint | None = None,
  ) -> Model:
    """Trains until `steps_done` is `steps`, and returns the last model.

    Args:
      problems: A list to sample from, or a function that returns the problems for a step.
      steps: The number of updates in all.
      on_log: As for `Trainer.fit`.
      on_checkpoint: As for `Trainer.fit`.
    """
    if not callable(problems):
      problems = list(problems)
      if not problems:
        raise ValueError("fit needs one or more problems")
      self._trainer.data_log.report(problems)

    def sample(step: int, model: Model) -> list[Batch]:
      chosen = problems(step) if callable(problems) else self._choose_problems(problems, step)
      return self._sample_batches(model, chosen, step)

    return self._trainer.fit_rollouts(sample, problems, steps, on_log, on_checkpoint)

  def _check_rollout_count(self, groups: int) -> None:
    if groups * self._config.samples > _MOST_ROLLOUTS:
      raise ValueError(
        f"a step may have {_MOST_ROLLOUTS:,} rollouts, and {groups:,} problems with "
        f"{self._config.samples:,} samples each are more; lower batch_size or samples"
      )

  def _choose_problems(self, problems: Sequence[Problem], step: int) -> list[Problem]:
    rng, count = np.random.default_rng([self._seed, 0, step]), self._batch_size
    return [problems[i] for i in rng.choice(len(problems), count, replace=count > len(problems))]

  def _sample_batches(self, model: Model, problems: Sequence[Problem], step: int) -> list[Batch]:
    """Samples and scores a group of rollouts for each problem, and packs them for the loss."""
    if isinstance(problems, Problem) or not problems:
      raise ValueError("a step needs a list of one or more problems")
    self._check_rollout_count(len(problems))
    self._trainer.data_log.report(problems)
    if not model.task:
      model = model.with_task(problems[0].definition)
    rng = np.random.default_rng([self._seed, 1, step])
    samples, track = self._config.samples, self._trainer.track_progress
    starts = [self._choose_start(model, x, rng) for x in track(problems, len(problems), "prompts")]
    traces = self._sample_traces(self._on_sampling_mesh(model), starts, int(rng.integers(2**32)))
    groups = collections.defaultdict[int, dict[int, Trace]](dict)
    scored = {}
    for index, sample, trace in track(traces, len(problems) * samples, "rollouts"):
      groups[index][sample] = trace
      if len(groups[index]) == samples:
        group = [trace for _, trace in sorted(groups.pop(index).items())]
        scored[index] = self._score_group(problems[index], group, len(problems))
    return self._pack(model, [episode for index in sorted(scored) for episode in scored[index]])

  def _pack(self, model: Model, episodes: Sequence[Episode]) -> list[Batch]:
    """Packs scored rollouts into batches that all have the same number of rows."""
    rows = [row for episode in episodes for row in split_into_rows(model, episode, self._branches)]
    # Rows of a similar shape go together, so that a batch has little padding.
    rows.sort(key=lambda row: (len(row[0].branches), len(row[0].trunk)))
    size = rows_in_a_batch(jax.device_count())
    last_row, last_extras = rows[-1]
    rows += [(last_row, last_extras | {"count": np.zeros(())})] * (-len(rows) % size)
    parts = [rows[start : start + size] for start in range(0, len(rows), size)]
    vocabulary, positions = model.processor.vocabulary, model.network.config.max_position_embeddings
    return [
      pack_rows([row for row, _ in part], [extras for _, extras in part], vocabulary, positions)
      for part in self._trainer.track_progress(parts, len(parts), "batches")
    ]

  def _on_sampling_mesh(self, model: Model) -> Model:
    """Returns the model on its mesh for sampling. Its frozen weights move there only once."""
    network, mesh = model.network, decode_loop.sampling_mesh(model.network)
    if mesh is None or mesh == network.mesh:
      return model
    if self._sampling_base is None:
      self._sampling_base = sharding.place(network.frozen, mesh)
    params = sharding.place(network.params, mesh)
    moved = dataclasses.replace(network, params=params, frozen=self._sampling_base, mesh=mesh)
    return dataclasses.replace(model, network=moved)

  def _sample_traces(
    self, model: Model, starts: Sequence[Episode], seed: int
  ) -> Iterator[tuple[int, int, Trace]]:
    """Yields (index in `starts`, sample number, trace) for each rollout as it ends."""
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

  def _choose_start(self, model: Model, problem: Problem, rng: np.random.Generator) -> Episode:
    """Returns the prompt, or with `rollout_parts` the true trace up to a random text."""
    episode = model.episode(problem)
    texts = [i for i, part in enumerate(episode.parts) if isinstance(part, Text) and part.generated]
    starts_midway = self._config.rollout_parts and texts
    start = episode.before(rng.choice(texts) if starts_midway else episode.prompt_length)
    # The true trace's other notes would leak the solution into sampling.
    notes = {name: value for name, value in start.notes.items() if name == "question"}
    return dataclasses.replace(start, notes=notes)

  def _score_group(self, problem: Problem, group: Sequence[Trace], groups: int) -> list[Episode]:
    """Returns one episode for each distinct rollout of a group, with the extras of the loss."""
    keys = [_generated_tokens(trace) for trace in group]
    distinct = dict(zip(keys, group, strict=True))
    rewards = {
      key: grpo_objective.compute_reward(self._reward, problem, trace)
      for key, trace in self._trainer.track_progress(distinct.items(), len(distinct), "rewards")
      if not self._is_cut_off(trace)
    }
    lowest = min([0.0, *rewards.values()])
    values = [rewards.get(key, lowest) for key in keys]
    advantages = dict(zip(keys, group_advantages(values), strict=True))
    counts = collections.Counter(keys)
    # The log averages this over the groups, which gives the number of groups whose rewards all tie.
    equal_groups = 0 if any(advantages.values()) else groups
    return [
      trace.episode.with_extras(
        advantage=advantages[key],
        count=counts[key],
        reward=rewards.get(key, lowest),
        cut_off=key not in rewards,
        equal_groups=equal_groups,
      )
      for key, trace in distinct.items()
    ]

  def _is_cut_off(self, trace: Trace) -> bool:
    generated = [part for part in trace.episode.trace if part.generated]
    if any(getattr(part, "cut_off", False) for part in generated):
      return True
    has_all_parts = 0 < self._config.rollout_parts <= len(generated)
    return trace.answer is None and not has_all_parts


class _OnPolicyTrainer(Trainer):
  """A `Trainer` that can stop within a step, and resume within a set of updates.

  Rollouts are determined by a step and by the old policy, which is the weights that sampled them. A
  checkpoint therefore holds the old policy, so that a run which resumes within a set of updates
  samples the same rollouts again. The state's `best_params` holds the old policy, and its
  `best_loss` holds that policy's step.
  """

  def __init__(self, reward: Reward, config: GRPOConfig, *arguments: Any, **options: Any):
    self._reward, self._config = reward, config
    self._bar: tqdm | None = None  # The progress bar of the innermost loop within a step.
    super().__init__(*arguments, **options)

  def fit_rollouts(
    self,
    sample: Callable[[int, Model], list[Batch]],
    problems: object,
    steps: int,
    on_log: OnLog | None,
    on_checkpoint: OnCheckpoint | None,
  ) -> Model:
    """Trains as `fit` does. `sample(step, model)` returns a step's rollouts as batches."""
    batches = list[Batch]()

    def sample_data(step: int, model: Model) -> list[Batch]:
      nonlocal batches
      if batches and step % self._config.updates:
        if "old_log_probs" not in batches[0].extras:
          batches = self._with_old_log_probs(batches)
        return batches
      sampled_at = self._choose_sampling_step(step)
      if sampled_at == step:
        batches = sample(step, model)
      else:
        sampler = self._model_with(self._stepper.best_params(self._loop.state))
        batches = self._with_old_log_probs(sample(sampled_at, sampler))
      return batches

    self._check_data({"problems": problems}, steps)
    return self._train(sample_data, steps, (), True, on_log, on_checkpoint)

  def heartbeat(self, *_: object) -> None:
    """Refreshes the progress bar within a step, and raises `StepAbandoned` after SIGTERM."""
    if self._bar is not None:
      self._bar.update(0)
    self._loop.abandon_if_signalled()

  def track_progress(self, items: Iterable[_Item], total: int, name: str) -> Iterator[_Item]:
    """Yields the items, heeds SIGTERM between them, and shows a bar if they take long."""
    options = {"delay": _QUIET_SECONDS, "mininterval": 2, "disable": not hosts.is_first()}
    with tqdm(desc=name, total=total, leave=False, miniters=0, **options) as bar:
      self._bar = bar
      for item in items:
        self.heartbeat()
        yield item
        self._bar = bar  # An inner loop may have replaced it.
        bar.update()

  def _watch(self, parts: Sequence[Any]) -> Iterable[Any]:
    """Yields the parts with a progress bar, and checks for SIGTERM between them."""
    return self.track_progress(parts, len(parts), "learning")

  def _make_provenance(
    self, out: epath.Path, model: Model, parts: Mapping[str, object], accept_changes: bool
  ) -> Provenance:
    """Returns the provenance of a `Trainer`, with the reward function as one more part."""
    return super()._make_provenance(out, model, {**parts, "reward": self._reward}, accept_changes)

  def _choose_sampling_step(self, step: int) -> int:
    """Returns the step of the old policy. If it is this step, its weights are put in the state."""
    state, updates = self._loop.state, self._config.updates
    kept_step = float(np.asarray(state.best_loss))
    if step - step % updates <= kept_step < step:
      return int(kept_step)
    if updates > 1:
      number = sharding.put(np.array(step, np.float32), self._stepper.mesh)
      self._loop.state = dataclasses.replace(state, best_params=state.params, best_loss=number)
    return step

  def _with_old_log_probs(self, batches: Sequence[Batch]) -> list[Batch]:
    """Adds the old policy's log probabilities to each batch, computed as in the training pass."""
    params, completed = self._stepper.best_params(self._loop.state), []
    for batch in self._watch(batches):
      old = self._stepper.log_probs(params, batch, self._config.temperature)
      completed.append(dataclasses.replace(batch, extras={**batch.extras, "old_log_probs": old}))
    return completed


def rows_in_a_batch(devices: int) -> int:
  """Returns the number of rows in each batch of rollouts, which the devices share evenly."""
  return _BATCH_ROWS + -_BATCH_ROWS % devices


def _generated_tokens(trace: Trace) -> Hashable:
  """Returns what a trace generated, as a key that equal rollouts share."""
  parts = (part for part in trace.episode.trace if part.generated)
  return tuple(part.vectors.tobytes() if isinstance(part, Latent) else part.ids for part in parts)
