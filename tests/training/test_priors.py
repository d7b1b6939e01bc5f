"""Each prior can be left out, does what its name says, and is named in the results."""

import json

import jax
import numpy as np
import pytest

import mvot_jax
from mvot_jax import commands
from mvot_jax.checkpoints import tensors
from mvot_jax.data.batches import Batches
from mvot_jax.experiments.train import set_up
from mvot_jax.sequences.rows import make_row
from mvot_jax.tokenizers.vocabulary import CodeByCode
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.provenance import settings_to_store

pytestmark = pytest.mark.usefixtures("few_samples")
COUPLED = {"window": 1, "coupled_steps": True, "number_steps": False}
TINY = {"task": "frozenlake", "sizes": 3, "width": 8, "layers": 1, "heads": 2, "batch_size": 1}


@pytest.fixture(scope="module")
def mazes():
  return mvot_jax.draw_problems("maze", 300, sizes=[4])


@pytest.fixture(scope="module")
def coupled(fixtures):
  return mvot_jax.load(fixtures / "v9/model")


def weights(model):
  return dict(tensors.to_tensors(model.network.transformer()))


@pytest.mark.parametrize(
  ("prior", "parts"),
  [("aimed_heads", {"q_norm", "k_norm"}), ("codebook_embeddings", {"embed_tokens", "lm_head"})],
)
def test_leaving_a_prior_out_changes_only_its_own_weights(lakes, prior, parts):
  usual, without = mvot_jax.new_model(lakes), mvot_jax.new_model(lakes, **{prior: False})
  ours, theirs = weights(usual), weights(without)
  assert {x.split(".")[-2] for x in ours if not np.array_equal(ours[x], theirs[x])} == parts
  assert set(usual.priors) - set(without.priors) == {prior}
  if prior == "aimed_heads":
    assert not any(value.any() for name, value in theirs.items() if name.endswith("bias"))
  else:  # Random vectors are nearly at right angles, where those of like cells are not.
    codes = theirs["model.embed_tokens.weight"][without.code_ids]
    assert np.abs(np.triu(np.corrcoef(codes), 1)).max() < 0.6


def test_steps_match_a_slow_count(coupled, lakes):
  problem = max(lakes, key=lambda each: len(each.executed) * (each.size == 3))
  processor = coupled.with_method(context="full").processor
  tokens = processor.context_tokens(processor.episode(problem))
  step, expected, has_begun = 0, [], False
  for token in tokens:
    words = processor.text.decode([token]) if processor.vocabulary.text_mask()[token] else ""
    step += words.startswith(("Go ", "First picture"))
    if token == processor.vocabulary.begin_image and not has_begun:
      step, has_begun = 0, True
    expected.append(step)
  found = coupled.network.config.positions(np.array(tokens))[:, -1]
  np.testing.assert_array_equal(found, expected)
  assert (max(expected), expected[-1]) == (len(problem.actions) + 1, len(problem.executed))


def test_a_stored_coupled_model_gives_the_same_in_a_tree_a_sequence_and_the_sampler(
  coupled, fixtures
):
  problem = mvot_jax.draw_problems("frozenlake", 3, sizes=[3])[2]
  batch = coupled.pack([episode := coupled.episode(problem)])
  expected = json.loads((fixtures / "v9/expected.json").read_text())
  assert coupled.log_probs(batch).sum() == pytest.approx(expected["log_prob"], rel=1e-4)
  assert list(coupled.priors) == expected["priors"]
  row = make_row(coupled.processor, episode)
  last = row.branches[-2]
  path = row.trunk[: last.fork] + last.stem + last.frame.tokens[:-1]
  count, in_tree = len(last.frame.weights), coupled.map_logits(lambda x, _: x, batch)[0]
  start = (len(row.branches) - 2) * batch.shape.leaves + batch.shape.words
  np.testing.assert_allclose(
    in_tree[start : start + count], coupled.logits([path])[0, -count:], atol=2e-4
  )
  prompt = coupled.prompt(problem.frames[0], problem.actions).then(mvot_jax.Text("Go up. "))
  ((_, trace),) = coupled.generate([prompt], max_parts=1, temperature=1.0)
  sampled = coupled.pack([trace.episode])
  found = coupled.log_probs(sampled)[sampled.weights > 0]
  np.testing.assert_allclose(found, trace.token_log_probs, atol=1e-3)


def test_an_untrained_head_finds_the_next_action_however_long_the_list(lakes):
  model = mvot_jax.new_model(lakes, layers=2, **COUPLED)
  actions = ["left"] * 25 + ["up"] + ["left"] * 4
  done = mvot_jax.Text("Go left. " * 25)
  episode = (
    model.prompt(lakes[0].frames[0], actions)
    .then(done)
    .then(mvot_jax.Text("Go up. ", generated=True))
  )
  scores, labels = model.attention(episode, layer=1)
  query = max(index for index, label in enumerate(labels) if "up" in label) - 1
  assert scores[2, query].argmax() == next(i for i, x in enumerate(labels) if "Go up" in x)


def test_coordinate_tokens_spell_the_same_text_and_point_at_the_same_cell(mazes):
  plain, joined = (
    mvot_jax.new_model(mazes, method="cot", coordinate_tokens=x) for x in (False, True)
  )
  episode, text = joined.episode(mazes[0]), joined.processor.text
  words = episode.trace[0].text
  assert words == plain.episode(mazes[0]).trace[0].text == text.decode(text.encode(words))
  assert len(text.encode(words)) == 5 + 3 * len(mazes[0].actions) + 3
  scores, labels = joined.attention(episode, layer=0)
  query = max(index for index, label in enumerate(labels) if "The agent is" in label)
  letters = {
    x.strip("'\" ")[0]: scores[-1, query, i]
    for i, x in enumerate(labels)
    if " is at" in x and "agent" not in x
  }
  assert max(letters, key=letters.get) == mazes[0].answer


@pytest.mark.parametrize(
  ("settings", "cause"),
  [
    ({"coupled_steps": True}, "needs a window"),
    ({**COUPLED, "heads": 8}, "heads of 14 channels"),
    ({"coordinate_tokens": True}, "methods that write cells"),
  ],
)
def test_errors(lakes, settings, cause):
  with pytest.raises(ValueError, match=cause):
    mvot_jax.new_model(lakes, **settings)


def test_a_planner_has_no_list_to_couple():
  with pytest.raises(ValueError, match="lists of set actions"):
    mvot_jax.new_model(mvot_jax.draw_problems("maze-plan", 2, sizes=[3]), **COUPLED)


def test_a_curriculum_adds_sizes_and_no_list_is_longer_than_asked(monkeypatch):
  job = commands.TrainJob(
    task="frozenlake", sizes="3,4,5", curriculum=16, batch_size=2, longest_list=3, out="unused"
  )
  setup, seen = set_up(job), []
  processor = mvot_jax.new_model(setup.source.sample(0, 60), width=8, layers=1, heads=2).processor
  batches = Batches(setup.source, processor, setup.config.rows, 0)
  episode = type(processor).episode
  monkeypatch.setattr(
    type(processor), "episode", lambda own, x: (seen.append(x), episode(own, x))[1]
  )
  for step, sizes in ((0, {3}), (16, {3, 4}), (32, {3, 4, 5})):
    seen.clear()
    batches[step]
    assert {problem.size for problem in seen} == sizes
    assert max(len(problem.actions) for problem in seen) == 3


def test_a_swapped_first_frame_changes_no_target_and_never_the_first_step(room_corpus, room_model):
  def rows(share):
    settings = TrainConfig.from_flags(swap_first_frame=share, branches=1, batch_size=1).rows
    batches, vocabulary = (
      Batches(room_corpus, room_model.processor, settings, 0),
      room_model.processor.vocabulary,
    )
    for plan in batches._plan_rows(0, 40, []):
      true = [part for part in plan.episode.parts if isinstance(part, mvot_jax.Image)]
      is_given = true[0].source.args == (0,)
      start = plan.row.trunk.index(vocabulary.begin_image)
      frames = [
        CodeByCode(vocabulary).tokens(room_model.processor.codes(each)) for each in true[1:]
      ]
      yield plan.steps == [0], is_given, plan.row.trunk[start:][: len(frames[0])] in frames

  assert all(is_given for _, is_given, _ in rows(0.0))
  swapped = list(rows(1.0))
  assert {(is_first, is_given) for is_first, is_given, _ in swapped} == {
    (True, True),
    (False, False),
  }
  assert all(is_later for is_first, _, is_later in swapped if not is_first)
  with pytest.raises(ValueError, match="sees only the latest"):
    Batches(
      room_corpus,
      room_model.with_method(context="full").processor,
      TrainConfig.from_flags(swap_first_frame=0.5).rows,
      0,
    )


def test_restarts_reach_a_printer_on_the_table_and_stay_in_the_train_split():
  job = commands.TrainJob(task="minibehavior", sizes="7", restart_share=1.0, out="unused")
  problems = set_up(job).source.sample(0, 100)
  late = [
    x
    for x in problems
    if x.layout["printer"]
    and x.layout["table"]
    and str(x.layout["printer"]) in x.description.split("Table")[1]
  ]
  assert sum(problem.answer == "C" for problem in late) >= 5
  assert {problem.split for problem in problems} == {"train"}


@pytest.mark.slow
def test_a_run_names_its_priors_logs_its_cost_and_calls_a_logger(mvot, mvot_error, tmp_path):
  (tmp_path / "lines.py").write_text(
    "SEEN = []\ndef note(step, figures):\n  SEEN.append({'step': step, **figures})"
  )
  flags = {
    **TINY,
    "steps": 2,
    "log_every": 1,
    "validation_rows": 1,
    "curve_problems": 1,
    "test_count": 1,
  }
  flags |= {
    "preset": "plain",
    "aimed_heads": False,
    "change_weight": 1,
    "logger": f"{tmp_path}/lines.py:note",
    "out": tmp_path / "run",
  }
  mvot("run", **flags)
  priors = ["codebook_embeddings", "end_rows", "number_steps"]
  assert json.loads((tmp_path / "run/metrics.json").read_text())["priors"] == priors
  assert ", ".join(priors) in (tmp_path / "run/report.html").read_text()
  model = mvot_jax.load(tmp_path / "run")
  assert jax.tree.map(lambda x: x, model).priors == tuple(priors)
  first, second = model.history
  lines = (tmp_path / "run/train.jsonl").read_text().splitlines()
  assert list(map(json.loads, lines)) == __import__("lines").SEEN
  assert (
    2 * 14 < first["tokens"] < second["tokens"] and first["cpu_seconds"] < second["cpu_seconds"]
  )
  assert "validation_accuracy" in second and "validation_accuracy" not in first
  assert "noaimed_heads is True" in mvot_error("run", **flags | {"aimed_heads": True})
  assert "a logger is wandb" in mvot_error("run", **flags | {"logger": "tensorboard"})


def test_a_newer_setting_at_its_default_leaves_a_stored_run_resumable():
  newer = {
    "aimed_heads",
    "codebook_embeddings",
    "coordinate_tokens",
    "coupled_steps",
    "curve_problems",
  }
  identity = settings_to_store(TrainConfig())
  assert newer < set(TrainConfig().flags())
  assert not any(identity.get(name) or identity.get(f"no{name}") for name in newer)
