"""A session against `generate`, against `log_probs`, and against the simulator."""

import dataclasses

import numpy as np
import pytest

import mvot_jax

MOVES = ["up", "down", "left", "right"]


def tokens(episode):
  return [part.ids for part in episode.trace]


@pytest.fixture(scope="module")
def walks(lakes):
  return [lake for lake in lakes if 2 < len(lake.executed) < 8][:3]


@pytest.fixture(scope="module")
def prompts(lake_model, walks):
  return [lake_model.prompt(lake.frames[0], lake.actions) for lake in walks]


def test_its_tokens_are_those_of_generate_under_eviction(lake_model, prompts):
  expected = dict(lake_model.generate(prompts))
  with lake_model.session(rows=1) as session:  # Each trace pushes the one before out of the row.
    nodes = list(map(session.root, prompts))
    while not all(node.is_terminal for node in nodes):
      nodes = [(more or [x])[0] for x, more in zip(nodes, session.expand(nodes), strict=True)]
  for index, node in enumerate(nodes):
    assert tokens(node.episode) == tokens(expected[index].episode)
    assert node.answer == expected[index].answer is not None
    assert node.log_probability == pytest.approx(expected[index].log_probability, abs=1e-3)
    assert [x.action for x in node.path[1:]] == list(prompts[index].actions[: node.depth])


def test_its_samples_are_those_of_generate(lake_model, prompts):
  sampling = {"samples": 4, "temperature": 2.0, "seed": 3}
  expected = dict(lake_model.generate(prompts[:2], max_parts=2, **sampling))
  with lake_model.session() as session:
    groups = session.expand(list(map(session.root, prompts[:2])), **sampling)
  found = [tokens(node.episode)[:2] for group in groups for node in group]
  assert found == [tokens(expected[index].episode) for index in range(8)]
  assert len(set(map(tuple, found))) > 4


def test_children_read_their_parent_once(lake_model, prompts):
  length = len(lake_model.processor.context_tokens(prompts[0]))
  with lake_model.session() as session:
    root = session.root(prompts[0])
    (rated,) = session.options([root])
    assert session.stats.read == length + 4  # Each of four requests reads its own separator.
    before = session.stats.reused
    (children,) = session.imagine([root], MOVES)
    assert session.stats.reused - before >= 2 * 4 * length  # For its words, and for its frame.
  assert max(rated, key=rated.get) == prompts[0].actions[0]
  assert [child.parent for child in children] == [root] * 4


@pytest.mark.parametrize("name", ["given moves", "planner"])
def test_given_words_have_the_probability_that_training_gives_them(name, lake_model, prompts):
  model, prompt = lake_model, prompts[0]
  if name == "planner":
    model = mvot_jax.load("frozenlake-planner")
    prompt = model.prompt(mvot_jax.draw_problems("frozenlake-plan", 1, sizes=[4])[0].frames[0])
  with model.session() as session:
    root = session.root(prompt)
    (children,), (rated,) = session.imagine([root], MOVES), session.options([root])
  batch = model.pack([child.episode for child in children])
  expected = np.asarray(model.log_probs(batch))
  np.testing.assert_allclose([x.log_probability for x in children], expected.sum(1), atol=2e-2)
  for child, move in zip(children, MOVES, strict=True):
    words = child.trace().token_log_probs[: len(child.episode.trace[0].ids) + 1]
    assert rated[move] == pytest.approx(words.sum(), abs=1e-3)
  assert min(rated.values()) < -3
  assert sum(np.exp(list(rated.values()))) == pytest.approx(1, abs=0.01)


def test_with_no_list_it_draws_what_the_simulator_does_and_ends_where_that_does(walks):
  model = mvot_jax.load("frozenlake-small")
  with model.session() as session:
    for lake in walks:
      node = session.root(model.prompt(lake.frames[0]))
      for step, action in enumerate(lake.executed, 1):
        assert not node.is_terminal
        (node,) = session.step([node], [action])
        assert np.abs(node.image.astype(int) - lake.frames[step]).max() < 8
      ending = (None, False) if lake.answer == "C" else (lake.answer, True)
      assert (node.answer, node.is_terminal) == ending
      true = model.prompt(lake.frames[0], lake.executed)
      assert (node.episode.parts[0], node.episode.actions) == (true.parts[0], true.actions)


def test_equal_frames_have_equal_keys_and_an_edit_is_read():
  model = mvot_jax.load("frozenlake-small")
  lakes = mvot_jax.draw_problems("frozenlake", 40, split="test", sizes=[4])
  lake = next(x for x in lakes if x.layout["lake"].startswith("SF"))
  with model.session() as session:
    root = session.root(model.prompt(lake.frames[0]))
    ((blocked, aside),) = session.imagine([root], ["left", "right"])
    back, again = session.step([aside, blocked], ["left", "left"])
    assert back.key == blocked.key == again.key != aside.key
    edited = session.edit(aside, blocked.codes)
    assert (edited.key, edited.parent) == (blocked.key, root)
    assert session.step([edited], ["right"])[0].key == aside.key
  with pytest.raises(dataclasses.FrozenInstanceError):
    root.depth = 1


class DrawsAtOnce(mvot_jax.MVoT):
  def next_part(self, episode):
    return None if episode.trace else mvot_jax.Image(generated=True)


def test_given_words_are_never_ignored(lake_model, prompts):
  session = lake_model.with_method(DrawsAtOnce()).session()
  with pytest.raises(ValueError, match="does not draw a frame after each given step"):
    session.imagine([session.root(prompts[0])], ["up"])


def test_it_refuses_what_it_cannot_do(lake_model, walks, prompts):
  session = lake_model.session()
  root, unlisted = session.root(prompts[0]), lake_model.prompt(walks[0].frames[0])
  foreign = mvot_jax.load("frozenlake-small").session().root(prompts[0])
  for cause, call in {
    "unknown action 'sideways'": lambda: session.imagine([root], ["sideways"]),
    "actions is a list": lambda: session.imagine([root], "up"),
    "list of nodes": lambda: session.expand(root),
    "from model.prompt": lambda: session.root(walks[0].frames[0]),
    "temperature above 0": lambda: session.expand([root], samples=2),
    "use imagine": lambda: session.expand([session.root(unlisted)]),
    "another model": lambda: session.options([foreign]),
    "no imagined frame": lambda: session.edit(root, root.codes),
    "has 0 actions": lambda: lake_model.generate([unlisted]),
    "draws none": lambda: lake_model.with_method("direct").session(),
  }.items():
    with pytest.raises(ValueError, match=cause):
      call()
