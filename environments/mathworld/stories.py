"""A transfer story, and the true state after each of its sentences."""

import dataclasses
import itertools

MAX_DEPTH = 32


@dataclasses.dataclass(frozen=True)
class State:
  """The mental-modelling paper's JSON object, with its keys in their order."""

  agent: str
  quantity: int
  entity: str
  attribute: str = ""
  unit: str = ""

  @property
  def things(self) -> str:
    """Such as "cups", "red cups" or "litres of milk"."""
    return " ".join(filter(None, [self.unit and f"{self.unit} of", self.attribute, self.entity]))


@dataclasses.dataclass(frozen=True)
class Transfer:
  sentence: str
  other: str  # The second person; empty if the sentence names none.
  change: int  # In what the story's agent holds.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Story:
  id: str
  opening: str
  first: State
  transfers: tuple[Transfer, ...]
  question: str

  @property
  def depth(self) -> int:
    return len(self.transfers)

  @property
  def sentences(self) -> list[str]:
    """One for each step, from 0 to `depth`. The question is none of them."""
    return [self.opening, *(transfer.sentence for transfer in self.transfers)]

  @property
  def states(self) -> list[State]:
    changes = (transfer.change for transfer in self.transfers)
    totals = itertools.accumulate(changes, initial=self.first.quantity)
    return [dataclasses.replace(self.first, quantity=total) for total in totals]

  @property
  def answer(self) -> int:
    return self.states[-1].quantity
