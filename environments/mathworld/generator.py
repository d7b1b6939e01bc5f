"""Drawing stories. Numbers run from 2 to 20 and totals stay at 2 or more, as in MathGAP."""

from collections.abc import Sequence

import numpy as np

from mvot_jax.environments.grid import pick
from mvot_jax.environments.mathworld.stories import State, Story, Transfer

# No two share an initial, so that a letter can stand for a person in a picture.
NAMES = (
  *("Asha", "Ben", "Chen", "Dara", "Emil", "Farah", "Goran", "Hana"),
  *("Ivo", "Jun", "Kofi", "Lena", "Mira", "Nils", "Olu", "Priya"),
)
MOST_HELD = 150  # All that the board can show.

_LEAST, _MOST = 2, 20
_COUNTED = ("cups", "books", "shells", "pencils", "stamps", "kites", "spoons", "marbles")
_ATTRIBUTES = ("red", "green", "old", "small")
_MEASURED = (("litres", "milk"), ("bags", "rice"), ("metres", "rope"), ("jars", "honey"))
GIVING = (
  "{sender} {gave} {amount} {things} to {receiver}.",
  "{sender} {gave} {receiver} {amount} {things}.",
)
_FORMS = ("{receiver} {got} {amount} more {things} from {sender}.", *GIVING)
_VERBS = {"got": ("got", "received"), "gave": ("gave", "handed", "passed")}


def draw_story(
  rng: np.random.Generator, depth: int, cast: Sequence[str] = NAMES, forms: Sequence[str] = _FORMS
) -> Story:
  """Direction and form are drawn apart, so that no verb tells a gain from a loss."""
  agent, held = pick(rng, cast), pick(rng, range(_LEAST, _MOST + 1))
  unit, substance = pick(rng, _MEASURED)
  kinds = [(pick(rng, _COUNTED),), (pick(rng, _COUNTED), pick(rng, _ATTRIBUTES))]
  first = State(agent, held, *pick(rng, [*kinds, (substance, "", unit)]))
  transfers = []
  for _ in range(depth):
    gains = range(_LEAST, min(_MOST, MOST_HELD - held) + 1)
    losses = range(-min(_MOST, held - _LEAST), 1 - _LEAST)
    change = pick(rng, pick(rng, [changes for changes in (gains, losses) if changes]))
    transfers.append(_transfer(rng, first, change, cast, forms))
    held += change
  return Story(
    id="",
    opening=f"{agent} has {first.quantity} {first.things}.",
    first=first,
    transfers=tuple(transfers),
    question=f"How many {first.things} does {agent} have now?",
  )


def _transfer(
  rng: np.random.Generator, first: State, change: int, cast: Sequence[str], forms: Sequence[str]
) -> Transfer:
  other = pick(rng, [name for name in cast if name != first.agent])
  sender, receiver = (other, first.agent) if change > 0 else (first.agent, other)
  verbs = {slot: pick(rng, options) for slot, options in _VERBS.items()}
  sentence = pick(rng, forms).format(
    sender=sender, receiver=receiver, amount=abs(change), things=first.things, **verbs
  )
  return Transfer(pick(rng, ["", "Then "]) + sentence, other, change)
