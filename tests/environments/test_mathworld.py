import collections
import json
import re

import numpy as np
import pytest
from etils import epath

from mvot_jax.environments.mathworld import task
from mvot_jax.environments.mathworld.stories import (
  MAX_QUANTITY,
  NAMES,
  State,
  read_opening,
  read_stories,
)
from mvot_jax.experiments.probe import prompts

LINE = {
  "body": "Zoë has 9 kilograms of flour. Then Olu got 4 more kilograms of flour from Zoë. "
  "Mary Ann gave Zoë 7 kilograms of flour. Zoë lost 2 kilograms of flour.",
  "questions": ["How much flour does Zoë have?", "Unused?"],
  "answers": [10, 0],
}


def ledger(story):
  """The agent's totals, from the words alone and by the position of the names."""
  agent, _, held = story.opening.split()[:3]
  totals = [int(held)]
  for sentence in story.sentences[1:]:
    first, second = re.findall(r"[A-Z]\w+", sentence.removeprefix("Then "))
    receiver = first if " from " in sentence else second
    totals.append(
      totals[-1] + int(re.search(r"\d+", sentence)[0]) * (1 if receiver == agent else -1)
    )
  return totals


@pytest.mark.parametrize("depth", [1, 6, 32])
def test_every_state_follows_from_the_sentences(depth):
  for story in task.generate_test_stories(depth, 40, seed=3):
    totals = [state.quantity for state in story.states]
    assert totals == ledger(story) and len(totals) == depth + 1 and min(totals) >= 2
    assert read_opening(story.opening) == story.first
    problem = task.TASK.simulate(task.Holding(), story.sentences)
    assert problem.answer == str(totals[-1]) and problem.split == "test"
    assert [task.read_board(frame) for frame in problem.frames[1:3]] == [
      (story.first.agent, total) for total in totals[:2]
    ]


def test_each_form_goes_both_ways_and_a_seed_fixes_the_stories():
  stories = task.generate_test_stories(6, 200, seed=0)
  kinds = collections.Counter(
    (" from " in each.sentence, " to " in each.sentence, each.change > 0)
    for story in stories
    for each in story.transfers
  )
  assert len(kinds) == 6 and min(kinds.values()) > 0.6 * max(kinds.values())
  assert (
    task.generate_test_stories(6, 5, seed=0)
    == stories[:5]
    != task.generate_test_stories(6, 5, seed=1)
  )


def test_the_board_reads_back_and_a_mixed_up_one_does_not():
  for index, quantity in enumerate(range(0, MAX_QUANTITY + 1, 3)):
    agent = NAMES[index % len(NAMES)]
    assert task.read_board(task.draw_board(agent, quantity)) == (agent, quantity)
  assert task.read_board(np.roll(task.draw_board("Mira", 7), 32, axis=1)) is None


def test_a_step_picture_gives_no_quantity_away():
  (story,) = task.generate_test_stories(2, 1, seed=0)
  richer = State(story.first.agent, 99, *[*vars(story.first).values()][2:])
  for draw in (prompts.draw_signed_step, prompts.draw_named_step):
    pictures = [draw(first, story.transfers[0]) for first in (story.first, richer)]
    np.testing.assert_array_equal(*pictures)
    assert (pictures[0] != draw(story.first, story.transfers[1])).any()


def test_the_authors_files_as_they_are_saved(tmp_path):
  loose = LINE | {
    "body": LINE["body"].replace(". ", ".  ").replace("ë", "e\u0308"),
    "answers": ["10.0"],
  }
  path = tmp_path / "Linear_MWPs_3_trans.JSONL"
  path.write_text(
    f"\ufeff{json.dumps(LINE)}\r\n\r\n{json.dumps(loose, ensure_ascii=False)}", "utf-8"
  )
  first, second = read_stories(epath.Path(tmp_path))
  assert first.states == second.states
  assert [state.quantity for state in first.states] == [9, 5, 12, 10]
  assert first.first == State("Zoë", 9, "flour", unit="kilograms")
  assert [transfer.other for transfer in first.transfers] == ["Olu", "Mary Ann", ""]


@pytest.mark.parametrize(
  ("change", "cause"),
  [
    ({"answers": [11]}, "line 1: the answer is 11, but the sentences give 10"),
    ({"body": "Zoë has 9 cups. Olu gave Ben 2 cups."}, "no transfer between Zoë and someone else"),
    ({"body": "Zoë has 9 cups. Olu has 2 more cups than Zoë."}, "tells of a transfer"),
    ({"body": "Zoë has 9 cups."}, "1 to 32 transfers"),
  ],
)
def test_a_story_that_does_not_add_up_is_refused(tmp_path, change, cause):
  (tmp_path / "a.jsonl").write_text(json.dumps(LINE | change))
  with pytest.raises(ValueError, match=cause):
    read_stories(epath.Path(tmp_path / "a.jsonl"))
