"""How an evaluation gets a trace for each problem: in one try, or by a search, a vote or a loop."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from mvot_jax.api import Model
from mvot_jax.episode import Episode
from mvot_jax.imagining import closed_loop, searches, voting
from mvot_jax.options import Options, option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.trace import Trace
from mvot_jax.task import Problem

Traces = Iterator[tuple[int, Trace]]  # Each with the index of its problem.


@dataclasses.dataclass(frozen=True)
class Strategy:
  """A way to get traces from a model. This base class lets it reason once, by itself.

  Attributes:
    mode: The label of its scores.
    draws_own_frames: Whether a trace's frames are the model's, and so can be judged.
  """

  mode: ClassVar[str] = "free-running"
  draws_own_frames: ClassVar[bool] = True

  def settings(self) -> dict[str, Any]:
    """Returns the flag that chooses it, with its value."""
    return {}

  def describe(self) -> str:
    """Returns the sentence that says what the model saw, if that was more than in one try."""
    return ""

  def run(
    self,
    model: Model,
    problems: Sequence[Problem],
    prompts: Sequence[Episode],
    config: DecodeConfig,
  ) -> Traces:
    """Yields a trace for each prompt. Only a closed loop may look at the `problems`."""
    return model.generate(prompts, **vars(config))


@dataclasses.dataclass(frozen=True)
class Searching(Strategy):
  """A best-first search that draws at most `budget` frames."""

  budget: int
  goal: str = ""

  def settings(self) -> dict[str, Any]:
    return {"search": self.budget} | ({"goal": self.goal} if self.goal else {})

  def describe(self) -> str:
    return f"Each plan is from a search over at most {self.budget:,} imagined frames."

  def run(
    self,
    model: Model,
    problems: Sequence[Problem],
    prompts: Sequence[Episode],
    config: DecodeConfig,
  ) -> Traces:
    for name, usual in vars(DecodeConfig(seed=config.seed)).items():
      if getattr(config, name) != usual:
        raise ValueError(f"a search draws greedily, in a session of its own; leave out {name}")
    if any(prompt.actions for prompt in prompts):
      raise ValueError("a search finds the moves itself, and these are given; for those, use votes")
    for index, prompt in enumerate(prompts):
      trace = searches.search(model, prompt, self.budget, goal=self.goal)
      yield index, dataclasses.replace(trace, tree=())


@dataclasses.dataclass(frozen=True)
class Voting(Strategy):
  """The commonest answer of some `samples`."""

  samples: int

  def settings(self) -> dict[str, Any]:
    return {"votes": self.samples}

  def describe(self) -> str:
    return f"Each answer is the commonest among {self.samples:,} samples."

  def run(
    self,
    model: Model,
    problems: Sequence[Problem],
    prompts: Sequence[Episode],
    config: DecodeConfig,
  ) -> Traces:
    if not config.temperature:
      raise ValueError("votes are cast by samples; give a temperature too, such as 1")
    return voting.vote_on_each(model, prompts, self.samples, **vars(config))


@dataclasses.dataclass(frozen=True)
class ClosedLoop(Strategy):
  """Acting in the simulator."""

  mode = "closed-loop"
  draws_own_frames = False

  def settings(self) -> dict[str, Any]:
    return {"closed_loop": True}

  def describe(self) -> str:
    return "The model acted in the simulator, which stopped it at the goal."

  def run(
    self,
    model: Model,
    problems: Sequence[Problem],
    prompts: Sequence[Episode],
    config: DecodeConfig,
  ) -> Traces:
    return closed_loop.act(model, problems, prompts, **vars(config))


@dataclasses.dataclass(frozen=True, kw_only=True)
class StrategyConfig(Options):
  """The flags that choose a `Strategy` for one problem or for many."""

  search: int = option(
    0,
    "Search in imagination for a plan, drawing at most so many frames.",
    at_least=0,
    at_most=searches.MOST_FRAMES,
  )
  votes: int = option(0, "Take the commonest answer of so many samples.", at_least=0, at_most=2**16)


def choose_strategy(
  search: int = 0, votes: int = 0, closed_loop: bool = False, goal: str = ""
) -> Strategy:
  """Returns the strategy that these flags name, and refuses more than one."""
  StrategyConfig(search=search, votes=votes)  # This raises if a number is out of range.
  if goal and not search:
    raise ValueError("--goal goes with --search")
  flagged = [(Searching(search, goal), search), (Voting(votes), votes), (ClosedLoop(), closed_loop)]
  chosen = [strategy for strategy, is_given in flagged if is_given]
  if len(chosen) > 1:
    names = " and ".join(next(iter(strategy.settings())) for strategy in chosen)
    raise ValueError(f"{names} do not go together; give one of them")
  return chosen[0] if chosen else Strategy()
