"""`Trainer` with a user's loss, optimizer and source."""

import json

import jax
import numpy as np
import optax
import pytest

import mvot_jax
from mvot_jax import Trainer
from mvot_jax.training import provenance


@pytest.fixture(scope="module")
def problems():
  found = mvot_jax.draw_problems("frozenlake", 200, sizes=[3])
  return [problem for problem in found if len(problem.actions) == 2][:6]


@pytest.fixture(scope="module")
def model(problems):
  return mvot_jax.new_model(problems, width=16, layers=1, heads=2)


@pytest.fixture(scope="module")
def episodes(model, problems):
  return [model.episode(p).with_extras(advantage=i % 3) for i, p in enumerate(problems)]


def two_terms(model, batch):
  """Their counts differ from each other, and from row to row."""
  nll, favoured = -model.log_probs(batch), batch.weights * batch.extras["advantage"]
  return {
    "nll": ((nll * batch.weights).sum(), batch.weights.sum()),
    "squared": ((nll**2 * favoured).sum(), favoured.sum(), 0.1),
    "only_logged": (1e3 * nll.sum(), 1, 0),
  }


def flat(tree):
  return np.concatenate([np.ravel(x) for x in jax.tree.leaves(tree)])


@pytest.mark.parametrize(
  "options", [{"mesh": "data=1"}, {"mesh": "fsdp=2,tensor=2", "micro_batch": 1}], ids=str
)
def test_a_step_is_that_of_one_large_batch(model, episodes, options):
  def by_hand(params, batch):
    (a, n), (b, m, _), _ = two_terms(model.with_params(params), batch).values()
    return a / n + 0.1 * b / m

  loss, gradient = jax.jit(jax.value_and_grad(by_hand))(model.params, model.pack(episodes[:5]))
  trainer = Trainer(model, two_terms, optax.sgd(1.0), **options)
  metrics = trainer.step(episodes[:5])
  assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
  assert metrics["loss"] == pytest.approx(metrics["nll"] + 0.1 * metrics["squared"], rel=1e-5)
  moved = flat(model.params) - flat(trainer.model.params)
  np.testing.assert_allclose(moved, flat(gradient), atol=1e-5)
  assert trainer.steps_done == 1


@pytest.mark.slow
def test_a_loss_that_compares_episodes_keeps_its_pairs(model, episodes):
  def preference(model, batch):
    rows, index = len(batch.weights), batch.episode_index
    scores = jax.ops.segment_sum(model.log_probs(batch).ravel(), index.ravel(), rows)
    is_pair = index[::2, 0] >= 0
    margins = jax.nn.softplus(scores[1::2] - scores[::2])
    return {"dpo": ((margins * is_pair).sum(), is_pair.sum())}

  whole = Trainer(model, preference, mesh="data=1").step(episodes)
  cut = Trainer(model, preference, mesh="data=2", micro_batch=2, group_size=2).step(episodes)
  assert cut == pytest.approx(whole, rel=1e-3)


def test_training_rounded_weights_is_warned_of():
  with pytest.warns(UserWarning, match="vanish in bfloat16"):
    Trainer(mvot_jax.load("maze-small", "bfloat16"))


@pytest.mark.slow
def test_a_run_that_samples_its_own_data_resumes_exactly(lake_model, problems, tmp_path):
  asked = []

  def source(step, model):
    asked.append(step)
    if asked == [0, 1, 2, 3, 0, 1, 2, 3]:
      raise KeyboardInterrupt
    traces = model.solve_all(problems[:1], samples=2, temperature=1.0, seed=step)
    return [trace.episode.with_extras(advantage=i) for i, trace in enumerate(traces)]

  def run(name):
    model, options = lake_model.with_lora(2), {"mesh": "data=1", "save_every": 2, "log_every": 1}
    return Trainer(model, two_terms, optax.adam(1e-2), tmp_path / name, **options).fit(source, 4)

  unbroken = run("unbroken")
  with pytest.raises(KeyboardInterrupt):
    run("broken")
  resumed = run("broken")
  assert asked[8:] == [2, 3]
  np.testing.assert_array_equal(flat(resumed.params), flat(unbroken.params))
  assert resumed.history == unbroken.history and len(resumed.history) == 4
  assert mvot_jax.load(tmp_path / "broken").fingerprint == resumed.fingerprint
  assert resumed.fingerprint != lake_model.with_lora(2).fingerprint


def test_single_steps_are_logged_saved_and_resumed(model, episodes, tmp_path):
  def make(**changes):
    return Trainer(
      model, out=tmp_path, **{"mesh": "data=1", "log_every": 2, "save_every": 3} | changes
    )

  trainer = make()
  losses = [trainer.step(episodes[:2])["loss"] for _ in range(4)]
  lines = [json.loads(line) for line in (tmp_path / "train.jsonl").read_text().splitlines()]
  assert [line["step"] for line in lines] == [2, 3, 4]
  assert lines[0]["loss"] == pytest.approx(np.mean(losses[:2]))
  again = make()
  assert again.steps_done == 3 and again.step(episodes[:2])["loss"] == losses[3] < losses[0]
  again.save()
  assert make().steps_done == 4 and mvot_jax.load(tmp_path).fingerprint == again.model.fingerprint
  with pytest.warns(UserWarning, match="has 4 steps already"):
    make().fit(episodes, 4)
  model.save(tmp_path)
  assert mvot_jax.load(tmp_path).fingerprint == model.fingerprint and make().steps_done == 4
  with pytest.raises(FileExistsError, match="its loss is"):
    make(loss=mvot_jax.mvot_loss(model, label_smoothing=0.1))
  for changes in (
    {"seed": 1},
    {"optimizer": optax.sgd(0.1)},
    {"settings": {"base": 0.1}},
    {"loss": jax.tree_util.Partial(two_terms)},
  ):
    with pytest.raises(FileExistsError, match="holds another run"):
      make(**changes)
  with pytest.raises(FileExistsError, match="its method is"):
    Trainer(model.with_method(context="full"), out=tmp_path)
  with pytest.raises(FileExistsError, match="its base is"):
    Trainer(jax.tree.map(lambda x: 2 * x, model), out=tmp_path)


def test_another_rate_optimizer_or_list_resumes_only_if_that_is_meant(model, episodes, tmp_path):
  def make(optimizer, **options):
    return Trainer(model, two_terms, optimizer, tmp_path, batch_size=2, **options)

  make(optax.adamw(1e-3), settings={"note": 1}).fit(episodes, 1)
  with pytest.raises(FileExistsError, match=r"step_size was -0\.001, and is -0\.01"):
    make(optax.adamw(1e-2), settings={"note": 1})
  with pytest.raises(FileExistsError, match="its optimizer has changed"):
    make(optax.lamb(1e-3), settings={"note": 1})
  same = make(optax.adamw(1e-3), settings={"note": 1})
  with pytest.raises(FileExistsError, match="its episodes have changed"):
    same.fit(episodes[1:], 2)
  assert same.steps_done == 1
  with pytest.raises(FileExistsError, match="its optimizer is"):  # It could not take the state.
    make(optax.sgd(1e-3), accept_changes=True)
  make(optax.adamw(1e-2), accept_changes=True).fit(episodes[1:], 2)
  with pytest.warns(UserWarning, match="has 2 steps already"):
    make(optax.adamw(1e-2)).fit(episodes[1:], 2)


def test_a_run_from_before_the_distances_were_scaled_keeps_its_loss(model, episodes, tmp_path):
  raw = mvot_jax.mvot_loss(model, raw_distances=True)
  Trainer(model, raw, out=tmp_path).save()
  with pytest.raises(FileExistsError, match="its loss is"):
    Trainer(model, out=tmp_path)
  record = json.loads((path := tmp_path / "train.settings.json").read_text())
  del record["settings"][provenance.REVISION]  # As 0.2 wrote it, with no provenance.
  path.write_text(json.dumps(record))
  (tmp_path / provenance.FILE).unlink()
  for loss in (None, mvot_jax.mvot_loss(model), raw):
    trainer = Trainer(model, loss, out=tmp_path)
    trainer.save()
    _, used = trainer._stepper.constants
    assert used.func == raw.func
    np.testing.assert_allclose(used.args[0], raw.args[0], rtol=1e-6)


def test_a_list_is_gone_through_once_in_each_epoch(model, episodes):
  numbered = [episode.with_extras(mark=10**i) for i, episode in enumerate(episodes[:5])]

  def marks(model, batch):
    return {"marks": (batch.extras["mark"][:, 0].sum(), 1, 0)}

  trainer = Trainer(model, marks, batch_size=2, mesh="data=1", log_every=1)
  seen = [line["marks"] for line in trainer.fit(numbered, steps=5).history]
  assert sum(seen) == 22222 and seen[:2] != [11, 1100]


def test_validation_chooses_the_model(model, episodes):
  """The rate is far too high from the third step on."""
  rate, kept = optax.piecewise_constant_schedule(0.1, {2: 3000}), {}
  trainer = Trainer(model, two_terms, optax.sgd(rate), batch_size=2, mesh="data=1", save_every=1)
  best = trainer.fit(episodes[:4], 3, validation=episodes[4:], on_checkpoint=kept.__setitem__)
  losses = {line["step"]: line["validation_loss"] for line in best.history}
  assert min(losses, key=losses.get) < 3
  assert best.fingerprint == kept[min(losses, key=losses.get)].fingerprint
  assert trainer.model.fingerprint == kept[3].fingerprint


def test_a_reference_model_is_bound_to_a_loss_as_a_pytree(model, episodes):
  def drift(reference, model, batch):
    gap = model.log_probs(batch) - reference.log_probs(batch)
    return {"drift": ((gap**2).sum(), batch.weights.sum())}

  loss = jax.tree_util.Partial(drift, jax.tree.map(lambda x: 1.1 * x, model))
  trainer = Trainer(model, loss, optax.adam(3e-3), mesh="fsdp=2")
  first, *_, last = (trainer.step(episodes[:2])["drift"] for _ in range(8))
  assert 0 < last < first / 2


def test_bad_losses_and_sources_are_named(model, episodes, problems):
  for loss, cause in [
    (lambda m, b: m.log_probs(b).sum(), "must return named terms"),
    (lambda m, b: {"nll": m.log_probs(b).sum()}, "'nll' must be a pair"),
    (lambda m, b: {"nll": (m.log_probs(b), 1)}, "'nll' must be a pair"),
  ]:
    with pytest.raises(ValueError, match=cause):
      Trainer(model, loss, mesh="data=1").step(episodes[:1])
  trainer = Trainer(model, lambda m, b: {"x": (m.hidden(b).sum() * np.nan, 1)}, mesh="data=1")
  with pytest.raises(FloatingPointError, match="not finite by step 1"):
    trainer.step(episodes[:1])
  assert trainer.model.fingerprint == model.fingerprint
  for source, cause in [([], "one or more episodes"), (problems, r"model.episode\(problem\)")]:
    with pytest.raises(ValueError, match=cause):
      trainer.fit(source, 1)
