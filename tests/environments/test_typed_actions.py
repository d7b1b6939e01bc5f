import numpy as np
import pytest

from mvot_jax.environments.registry import resolve_task
from mvot_jax.environments.typed_actions import read_actions

MOVES, ROOM = (resolve_task(name).wording.actions for name in ("maze", "minibehavior"))


@pytest.mark.parametrize(
  "text",
  [
    "right right up",
    "Go right. Go right. Go up.",
    "right → up",
    "→→↑",
    "➡️ right, ⬆️",
    "→ right ↑",
    "Go right (→), → (right), go up (↑)",
    "RRU",
    "r r u",
    "> > ^",
    "right x2, up",
    "move right twice and then go north",
    "1. right\r\n2. right\r\n3. up",
    "['right', 'right', 'up']",
    "right -> right -> up",
  ],
)
def test_a_list_is_read_in_full(text):
  assert read_actions(text, MOVES) == ["right", "right", "up"]


def test_an_action_of_two_words_is_not_a_move():
  assert read_actions("up pick up up drop", ROOM) == ["up", "pick up", "up", "drop"]


@pytest.mark.parametrize(
  ("text", "cause"),
  [
    ("right ↗ up", "unknown action '↗'"),
    ("right jump", "unknown action 'jump'"),
    ("right 2", "to repeat one"),
    ("do not go up", "unknown action 'do'"),
    ("(right up) x2", "cannot tell what"),
    ("right → up → left", "write commas instead"),
    ("Go right. → Go up. → Go left.", "write commas instead"),
    ("1. right ⇒ 2. up ⇒ 3. left", "write commas instead"),
    ("RRU x2", "cannot tell what"),
    ("up x1001", "1 to 1000 actions"),
    ("up " * 10**5, "the limit is"),
  ],
  ids=lambda value: value[:20],
)
def test_nothing_is_dropped_in_silence(text, cause):
  with pytest.raises(ValueError, match=cause):
    read_actions(text, MOVES)


def test_any_mix_of_spellings_gives_the_list_back():
  rng, arrows = np.random.default_rng(0), dict(up="↑", down="↓", left="⬅", right="➡")
  for _ in range(300):
    moves, text = rng.choice(list(arrows), rng.integers(1, 12)).tolist(), ""
    for move in moves:
      text += rng.choice([move, move.upper(), f"Go {move}", arrows[move], f"{move}-1"])
      text += rng.choice([" ", ", ", ". ", "\n", " then ", ";"])
    # One other arrow shows that those to the right are moves too, and do not join the list.
    assert read_actions(text + "↑", MOVES) == [*moves, "up"], text
