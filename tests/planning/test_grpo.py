import json
import math
import shutil
import signal

import jax
import jax.flatten_util
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import mvot_jax
from mvot_jax import Text
from mvot_jax.environments.registry import resolve_task
from mvot_jax.sampling import decode_loop
from mvot_jax.sequences.batch import pack_rows
from mvot_jax.training import grpo, grpo_objective
from mvot_jax.training.grpo_objective import split_into_rows

TASK = resolve_task("frozenlake-plan")
LAKE = TASK.problem(TASK.game.from_json({"size": 3, "lake": ["FFH", "FSF", "FFG"]}), 3)


@pytest.fixture(scope="module")
def model():
  """It writes a move or two at random, says that there is no path, or stops with no answer."""
  new = mvot_jax.new_model([LAKE], method="moves", width=16, layers=1, heads=2)
  texts = [*TASK.wording.actions.values(), "Go up. Go left. "]
  texts = [f"{text}The answer is the moves above." for text in texts] + ["The answer is no path."]
  texts.append("Spread. ")
  episodes = [new.episode(LAKE).with_trace([Text(text, generated=True)]) for text in texts]
  trainer = mvot_jax.Trainer(new, optimizer=optax.adam(2e-2), batch_size=7, mesh="data=1")
  return trainer.fit(episodes, 80)


def goes_down(problem, trace):
  return trace.plan == ["down"]


def weights(model):
  return np.concatenate([np.ravel(x) for x in jax.tree.leaves(model.params)])


def moved(model, scale):
  rng = np.random.default_rng(0)
  return model.with_params(
    jax.tree.map(lambda x: x + scale * rng.normal(size=x.shape), model.params)
  )


def test_the_loss_matches_a_slow_and_obvious_one(model):
  traces = model.solve_all([LAKE], samples=8, temperature=1.3)
  advantages, counts = np.linspace(-1, 1, 8), [1, 2, 1, 1, 3, 1, 0, 1]
  episodes = [
    trace.episode.with_extras(advantage=advantage, old_log_probs=trace.token_log_probs, count=count)
    for trace, advantage, count in zip(traces, advantages, counts, strict=True)
  ]
  policy, reference, vocabulary = (
    moved(model, 0.05),
    moved(model, -0.02),
    model.processor.vocabulary,
  )
  loss = mvot_jax.grpo_loss(reference, clip=0.1, kl=0.3, temperature=1.3)
  terms = loss(policy, model.pack(episodes))

  def chance(of, ids, token):
    logits = np.asarray(of.logits([ids + [0] * (64 - len(ids))]), float)[0, len(ids) - 1] / 1.3
    allowed = [
      x for x in range(vocabulary.size) if vocabulary.is_text(np.array(x)) or x == vocabulary.sep
    ]
    return math.exp(logits[token]) / sum(math.exp(logits[x]) for x in allowed)

  total = 0
  for trace, advantage, count in zip(traces, advantages, counts, strict=True):
    ids = [*model.processor.context_tokens(trace.episode.before(2)), vocabulary.sep]
    tokens = [*trace.episode.trace[0].ids, vocabulary.sep]
    for token in tokens:
      new, old, first = (chance(each, ids, token) for each in (policy, model, reference))
      gain = min(new / old * advantage, min(max(new / old, 0.9), 1.1) * advantage)
      kl = first / new - math.log(first / new) - 1
      total += count * (0.3 * kl - gain) / len(tokens) / sum(counts)
      ids.append(token)
  assert 0 < terms["clipped"][0] < terms["clipped"][1]
  assert sum(w * x / n for x, n, w in terms.values()) == pytest.approx(total, abs=1e-5)


def test_rows_of_few_branches_have_the_gradient_of_whole_rollouts(lake_model, lakes):
  problems = [problem for problem in lakes if 3 < len(problem.executed) < 7][:2]
  loss, lake_model = mvot_jax.grpo_loss(lake_model, kl=0.3), moved(lake_model, 0.1)
  episodes = [
    lake_model.episode(problem).with_extras(advantage=advantage, count=count)
    for problem, advantage, count in zip(problems, (1.0, -0.5), (1, 3), strict=True)
  ]
  rows, extras = zip(
    *(x for each in episodes for x in split_into_rows(lake_model, each, 2)), strict=True
  )
  cut = pack_rows(rows, extras, lake_model.processor.vocabulary, 4096)

  @jax.jit
  def gradient(batch):
    def total(params):
      return sum(w * x / n for x, n, w in loss(lake_model.with_params(params), batch).values())

    return jax.flatten_util.ravel_pytree(jax.grad(total)(lake_model.params))[0]

  expected = gradient(lake_model.pack(episodes))
  assert cut.shape.branches == 2 and len(rows) >= 6 and np.abs(expected).max() > 1e-2
  np.testing.assert_allclose(gradient(cut), expected, atol=1e-4 * np.abs(expected).max())


def test_the_base_moves_to_the_samplers_mesh_only_once(model):
  trainer = mvot_jax.GRPOTrainer(model.with_lora(2), goes_down, mesh="fsdp=4")
  first, second = (trainer._on_sampling_mesh(trainer.model).network for _ in range(2))
  assert dict(first.mesh.shape) == {"data": 2, "fsdp": 1, "tensor": 2}
  sampled = decode_loop.sampling_weights(second, 1).weights

  def addresses(tree):
    return {x.addressable_shards[0].data.unsafe_buffer_pointer() for x in jax.tree.leaves(tree)}

  assert addresses(first.frozen) <= addresses(sampled)


def test_advantages_are_standard_scores():
  np.testing.assert_allclose(
    mvot_jax.group_advantages([1, 1, 1, -3]), np.array([1, 1, 1, -3]) / (3**0.5 + 1e-4)
  )
  assert mvot_jax.group_advantages([0.1] * 3).tolist() == [0, 0, 0]


@pytest.mark.parametrize(
  "group",
  [
    [0.1 + 0.2, 0.3, 0.3, 0.3],
    [0.1 + 0.2 - 0.3, 0, 0, 0],
    [np.float32(1000.1), 1000.1],
    [(0.1 + 0.2) * 1e18, 3e17],
  ],
)
def test_rewards_that_differ_by_rounding_have_no_advantage(group):
  assert not mvot_jax.group_advantages(group).any()


def test_a_small_real_difference_keeps_its_sign():
  assert mvot_jax.group_advantages([1e6, 1e6 + 1]) == pytest.approx([-1, 1], abs=1e-3)
  assert mvot_jax.group_advantages([0, 2e-6]) == pytest.approx([-1 / 101, 1 / 101])


@pytest.mark.parametrize(
  "value", [jnp.float32(1), jnp.bfloat16(1), jnp.array(True), np.array(1), np.ones(1), np.int8(1)]
)
def test_a_reward_may_be_an_array_of_one_number(value):
  found = grpo_objective.compute_reward(lambda *_: value, LAKE, None)
  assert found == 1 and type(found) is float


@pytest.mark.parametrize(
  "value", [None, "1", [1], np.ones(2), jnp.array(np.nan), 1j, 1e39, 10**400]
)
def test_other_rewards_are_refused(value):
  with pytest.raises(ValueError, match="a reward must be one finite number"):
    grpo_objective.compute_reward(lambda *_: value, LAKE, None)


def test_too_many_rollouts_are_refused_at_once(model):
  with pytest.raises(ValueError, match="a step may have 65,536 rollouts"):
    mvot_jax.GRPOTrainer(model, goes_down, batch_size=17, samples=4096)


@pytest.mark.slow
@pytest.mark.parametrize(("temperature", "dtype"), [(0.5, "float32"), (2.0, "bfloat16")])
def test_the_first_ratio_is_one_even_with_dropout(model, temperature, dtype, tmp_path):
  model.save(tmp_path)
  base = mvot_jax.load(tmp_path, dtype)
  adapted = moved(base.with_lora(2, dropout=0.5), 0.2)
  trainer = mvot_jax.GRPOTrainer(adapted, goes_down, temperature=temperature, kl=0.1, clip=0)
  figures = trainer.step([LAKE])
  assert figures["ratio"] == 1 and figures["clipped"] == 0 and abs(figures["kl"]) < 1e-6
  np.testing.assert_array_equal(weights(trainer.model.without_lora()), weights(base))


def test_rollouts_are_the_same_however_many_a_call_samples(model, monkeypatch):
  def sampled():
    trainer = mvot_jax.GRPOTrainer(model, goes_down, samples=32)
    batches = trainer._sample_batches(model, [LAKE, LAKE], 0)
    return jax.tree.leaves(batches)

  whole = sampled()
  monkeypatch.setattr(grpo, "_ROLLOUTS_IN_A_CALL", 16)
  assert all(np.array_equal(a, b) for a, b in zip(whole, sampled(), strict=True))


def test_equal_rewards_change_nothing_and_are_counted(model, tmp_path, capsys, monkeypatch):
  monkeypatch.setattr(grpo, "_QUIET_SECONDS", 0)
  trainer = mvot_jax.GRPOTrainer(model, lambda *_: 0.0, out=tmp_path, batch_size=3, mesh="data=1")
  np.testing.assert_array_equal(weights(trainer.fit([LAKE], 1)), weights(model))
  line = json.loads((tmp_path / "train.jsonl").read_text())
  assert (line["equal_groups"], line["gradient_norm"]) == (pytest.approx(3), 0)
  assert line["ratio"] == 1
  shown = capsys.readouterr().err
  assert "reward=0.0000" in shown and "rollouts:" in shown and "loss=" not in shown
  with pytest.raises(FileExistsError, match="its reward has changed"):
    mvot_jax.GRPOTrainer(model, lambda *_: 1.0, out=tmp_path, batch_size=3)


@pytest.mark.parametrize("reward", [1.0, -2.0])
def test_a_rollout_that_is_cut_off_earns_nothing(model, reward):
  def judge(problem, trace):
    assert trace.status != "cut_off"
    return reward

  trainer = mvot_jax.GRPOTrainer(model, judge, samples=64, mesh="data=1")
  figures = trainer.step([LAKE])
  assert 0 < figures["cut_off"] < 1
  finished = 1 - figures["cut_off"]
  assert figures["reward"] == pytest.approx(finished if reward > 0 else reward, abs=1e-5)


@pytest.mark.slow
def test_it_learns_and_resumes_exactly(model, tmp_path):
  def trainer(out):
    settings = {"batch_size": 2, "updates": 2, "save_every": 3, "log_every": 1, "mesh": "data=1"}
    return mvot_jax.GRPOTrainer(model, goes_down, optax.adam(1e-2), tmp_path / out, **settings)

  def stop(step, _):
    if step == 7:
      raise KeyboardInterrupt

  whole = trainer("whole").fit([LAKE], 20)
  earned = [line["reward"] for line in whole.history]
  assert (
    earned[0] < 0.5 and earned[-1] > 0.8 and any(line["clipped"] for line in whole.history[1::2])
  )
  with pytest.raises(KeyboardInterrupt):
    trainer("broken").fit([LAKE], 20, on_log=stop)
  resumed = trainer("broken")
  assert resumed.steps_done == 4
  np.testing.assert_array_equal(weights(resumed.fit([LAKE], 20)), weights(whole))


@pytest.mark.slow
def test_sigterm_within_a_set_or_a_step_changes_no_weight(model, tmp_path, monkeypatch):
  def trainer(out):
    settings = {"batch_size": 2, "samples": 32, "updates": 3, "log_every": 1}
    return mvot_jax.GRPOTrainer(model, goes_down, optax.adam(1e-2), tmp_path / out, **settings)

  def terminate_after(last):
    return lambda step, _: signal.raise_signal(signal.SIGTERM) if step == last else None

  whole = trainer("whole").fit([LAKE], 7)
  has_moved = [abs(line["ratio"] - 1) > 1e-5 for line in whole.history]
  assert has_moved == [False, True, True] * 2 + [False]
  trainer("broken").fit([LAKE], 1)
  for last in (3, 5):
    with pytest.raises(InterruptedError, match=f"saved step {last};"):
      trainer("broken").fit([LAKE], 7, on_log=terminate_after(last))
  judged = []
  with monkeypatch.context() as patch, pytest.raises(InterruptedError, match="saved step 5;"):
    patch.setattr(
      grpo_objective,
      "compute_reward",
      lambda *_: judged.append(signal.raise_signal(signal.SIGTERM)),
    )
    trainer("broken").fit([LAKE], 7)
  resumed = trainer("broken").fit([LAKE], 7)
  assert len(judged) == 1 and resumed.history == whole.history
  np.testing.assert_array_equal(weights(resumed), weights(whole))


@pytest.mark.slow
def test_a_mesh_makes_the_same_step(model):
  trainers = [
    mvot_jax.GRPOTrainer(model, goes_down, optax.sgd(0.1), kl=0.1, samples=24, **options)
    for options in ({"mesh": "data=1"}, {"mesh": "fsdp=2,tensor=2", "micro_batch": 4})
  ]
  assert all(trainer.step([LAKE])["gradient_norm"] > 0.01 for trainer in trainers)
  np.testing.assert_allclose(*(weights(trainer.model) for trainer in trainers), atol=1e-5)


@pytest.mark.parametrize(
  ("given", "sampled", "reward"),
  [
    ("", "right", 1),
    ("", "up", 0),
    ("up", "up", -5),
    ("up", "right", -5),
    ("left", "right", 1),
    ("", "up down right down end", 4 / 5),
    ("right down", "end", 1),
    ("right down", "up", -5),
    ("right", "end", -5),
    ("", "none", -5),
  ],
)
def test_the_progress_reward(model, given, sampled, reward):
  words = TASK.wording.actions | {
    "end": "The answer is the moves above.",
    "none": "The answer is no path.",
  }
  parts = [Text(words[x]) for x in given.split()] + [
    Text(words[x], generated=True) for x in sampled.split()
  ]
  episode = model.episode(LAKE).with_trace(parts)
  plan = model.processor.task.parse(episode)._asdict()
  trace = mvot_jax.Trace(steps=(), ending="", passes=0, episode=episode, **plan)
  assert grpo_objective.progress(LAKE, trace) == pytest.approx(reward)


@pytest.mark.slow
def test_the_recipe_runs_and_repeats_from_its_flags(mvot, mvot_error, tmp_path, few_samples):
  new = {"task": "frozenlake-plan", "width": 8, "layers": 1, "heads": 1, "validation_rows": 2}
  mvot("train", random_walks=True, steps=1, sizes=3, out=tmp_path / "walker", **new)
  flags = {"model": tmp_path / "walker", "objective": "grpo", "steps": 1, "samples": 2}
  flags |= {"batch_size": 1, "full_finetune": False, "optimizer": "adamw", "out": tmp_path / "a"}
  mvot("train", reward="progress", **flags)
  shutil.rmtree(tmp_path / "a/model")
  mvot("train", reward="progress", branches=3, **flags)
  mvot("train", flagfile=tmp_path / "a/train.flags", out=tmp_path / "b")
  first, second = (mvot_jax.load(tmp_path / name) for name in "ab")
  assert first.history == second.history and "kl" in first.history[0] and first.network.adapter
  assert "its setting kl is 0.15, not 0.2" in mvot_error(
    "train", reward="progress", kl=0.2, **flags
  )
  assert "supports sizes 3" in mvot_error("train", sizes=4, **flags | {"out": tmp_path / "c"})
  assert not (tmp_path / "c/train.settings.json").exists()


@pytest.mark.slow
def test_chameleon_makes_a_step_through_an_adapter(hub_model, lakes):
  model = hub_model.with_lora(2).with_method("direct")
  trainer = mvot_jax.GRPOTrainer(model, "correct", samples=2, kl=0.1, mesh="data=1")
  figures = trainer.step(lakes[:1])
  assert figures["ratio"] == 1 and figures["reward"] == 0
