"""A user's own method, context policy, image tokenizer, loss and scorer, as objects and flags."""

import json
import runpy
from pathlib import Path

import numpy as np
import optax
import pytest

import mvot_jax
from mvot_jax import Latent, Text
from mvot_jax.training import vq_training

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = {"width": 16, "layers": 1, "heads": 2}
OWN = """
import numpy as np
import mvot_jax
from mvot_jax import Image, Text


class Greys:
  codebook = np.linspace(-1, 1, 8)[:, None]

  def encode(self, pixels):
    means = pixels.reshape(len(pixels), 3, pixels.shape[1] // 3, 3, -1).mean(axis=(2, 4))
    return np.abs(means[..., None] - self.codebook[:, 0]).argmin(axis=-1)

  def decode(self, codes):
    return np.kron(self.codebook[codes], np.ones((1, 32, 32, 3)))


class Sketch(mvot_jax.Method):
  def episode(self, true):
    return true.with_trace([Text("Zut! ", generated=True), *true.trace[-2:]])

  def next_part(self, episode):
    wanted = [Text(generated=True), Image(generated=True), Text(generated=True), None]
    return wanted[len(episode.trace)]


def last_two(episode):
  return [*episode.prompt, *episode.trace[-2:]]


def nll(model, batch):
  return {"own_nll": (-(model.log_probs(batch) * batch.weights).sum(), batch.weights.sum())}


def lenient(problem, trace):
  return {"correct": True, "parts": len(trace.episode.trace)}
"""


@pytest.fixture(scope="module")
def own(tmp_path_factory):
  (path := tmp_path_factory.mktemp("own") / "own_ideas.py").write_text(OWN)
  return path


@pytest.fixture(scope="module")
def problems():
  return mvot_jax.draw_problems("frozenlake", 8, sizes=[3])


@pytest.mark.slow
def test_all_of_them_train_and_score_from_the_command_line(
  mvot, mvot_error, own, tmp_path, few_samples
):
  model = {
    "method": f"{own}:Sketch",
    "context": f"{own}:last_two",
    "image_tokenizer": f"{own}:Greys",
  }
  flags = {"loss": f"{own}:nll", "scorer": f"{own}:lenient", "sizes": 3, "test_count": 4, **TINY}
  printed = mvot("run", steps=150, broad_share=0, out=(out := tmp_path / "run"), **model, **flags)
  scores = json.loads((out / "metrics.json").read_text())
  assert (scores["method"], scores["scores"]) == ("Sketch", {"correct": 1, "parts": 3})
  assert "parts 3" in printed and "parts 3" in (out / "report.html").read_text()
  predictions = [json.loads(x) for x in (out / "predictions.jsonl").read_text().splitlines()]
  assert {tuple(each["steps"]) for each in predictions} == {("Zut!",)}
  assert "own_nll" in (out / "train.jsonl").read_text()

  data = mvot_jax.commands.generate(
    mvot_jax.commands.GenerateJob(task="frozenlake", sizes=3, count=10, out=tmp_path / "data")
  )
  for missing, name in model.items():
    others = {flag: value for flag, value in model.items() if flag != missing}
    error = mvot_error("evaluate", model=out, data=data, out=tmp_path / "scores", **others)
    assert f"--{missing}=file.py:{name.rpartition(':')[2]}" in error
    assert f"--{missing}=file.py" in mvot_error("train", model=out, out=tmp_path / "more", **others)
  mvot("evaluate", model=out, data=data, out=tmp_path / "scores", **model)
  mvot("run", flagfile=out / "run.flags")
  assert json.loads((out / "metrics.json").read_text()) == scores


def test_a_saved_model_names_them_and_never_imports_them(own, problems, tmp_path):
  names = runpy.run_path(str(own))
  given = {
    "method": names["Sketch"](),
    "context": names["last_two"],
    "image_tokenizer": names["Greys"](),
  }
  model = mvot_jax.new_model(problems, **given, **TINY)
  model.save(tmp_path)
  with pytest.raises(ValueError, match=r"method Sketch.*context last_two.*image tokenizer Greys"):
    mvot_jax.load(tmp_path)
  loaded = mvot_jax.load(tmp_path, **given)
  assert loaded.image_tokenizer is given["image_tokenizer"] and loaded.method == "Sketch"
  first, second = (each.pack([each.episode(problems[0])]) for each in (model, loaded))
  np.testing.assert_array_equal(loaded.log_probs(second), model.log_probs(first))

  given["image_tokenizer"].codebook = given["image_tokenizer"].codebook[::-1]
  with pytest.raises(ValueError, match="another codebook"):
    mvot_jax.load(tmp_path, **given)
  index = json.loads((tmp_path / "mvot.json").read_text())
  (tmp_path / "trap.py").write_text("raise SystemExit")
  index["method"]["name"] = f"{tmp_path}/trap.py:X"
  (tmp_path / "mvot.json").write_text(json.dumps(index))
  with pytest.raises(ValueError, match="no method's name"):
    mvot_jax.load(tmp_path)


@pytest.mark.parametrize(
  ("kind", "settings", "shape", "side"),
  [
    ("user's", {"window": 1}, (3, 4), 96),
    ("user's", {"picture_side": 48}, (3, 3), 96),
    ("user's", {"picture_side": 48, "window": 1}, (3, 4), 96),
    ("trained", {"window": 1}, (4, 5), 16),
  ],
  ids=str,
)
def test_another_image_tokenizer_trains_and_loads_with_a_window_or_a_side(
  own, problems, tmp_path, kind, settings, shape, side
):
  if kind == "trained":
    sizes = vq_training.NewVQConfig(patch=4, codes=8, channels=8)
    tokenizer, given = vq_training.new_tokenizer(sizes, (16, 16), 0), {}
  else:
    tokenizer = runpy.run_path(str(own))["Greys"]()
    given = {"image_tokenizer": tokenizer}
  new = mvot_jax.new_model(problems, image_tokenizer=tokenizer, **settings, **TINY)
  episodes = [new.episode(problems[0])]
  trained = mvot_jax.Trainer(new, batch_size=1).fit(episodes, 1)
  assert trained.fingerprint != new.fingerprint
  trained.save(tmp_path)
  loaded = mvot_jax.load(tmp_path, **given)
  assert loaded.network.config.has_window == ("window" in settings)
  found, wanted = (x.log_probs(x.pack([x.episode(problems[0])])) for x in (loaded, trained))
  np.testing.assert_array_equal(found, wanted)

  frame, images = problems[0].frames[0], loaded.processor.images
  codes = loaded.prompt(frame, "up").parts[1].codes
  assert codes.shape == shape
  if "picture_side" in settings:
    assert images.resize(frame).shape == (48, 48, 3)
  pixels = images.resize(frame)[None] / 127.5 - 1
  copy = (tokenizer.decode(tokenizer.encode(pixels))[0].clip(-1, 1) + 1) * 127.5
  assert copy.shape == (side, side, 3)
  np.testing.assert_allclose(images.decode_frame(codes), copy, atol=1)


def test_a_users_context_is_the_same_in_training_and_in_sampling(lake_model, own, problems):
  model = lake_model.with_method(context=f"{own}:last_two")
  traces = model.solve_all(problems[:2], temperature=1.0)
  batch = model.pack([trace.episode for trace in traces])
  wanted = np.concatenate([trace.token_log_probs for trace in traces])
  np.testing.assert_allclose(model.log_probs(batch)[batch.weights > 0], wanted, atol=1e-3)
  usual = lake_model.pack([trace.episode for trace in traces])
  assert np.abs(lake_model.log_probs(usual)[usual.weights > 0] - wanted).max() > 0.1


@pytest.mark.parametrize(
  ("flag", "name", "cause"),
  [
    ("method", "Absent", "has no method named 'Absent'"),
    ("method", "Greys", "instance of mvot_jax.Method"),
    ("context", "Greys", "a context policy is a function"),
    ("image_tokenizer", "Sketch", "lacks encode, decode, codebook"),
    ("loss", "Greys", "a loss is a function"),
    ("scorer", "Greys", "a scorer is a function"),
  ],
)
def test_the_wrong_object_is_refused_before_training(mvot_error, own, tmp_path, flag, name, cause):
  assert cause in mvot_error("run", out=tmp_path / "out", **{flag: f"{own}:{name}"})
  assert not (tmp_path / "out").exists()


def test_a_method_that_never_ends_is_stopped(lake_model, problems):
  class Stutter(mvot_jax.MVoT):
    def next_part(self, episode):
      return Text()

  assert lake_model.with_method(Stutter).solve(problems[0]).answer is None
  with pytest.raises(ValueError, match="name of a built-in method"):
    lake_model.with_method(type("Mine", (mvot_jax.MVoT,), {"name": "mvot"}))


def test_a_trace_that_sampling_would_cut_off_is_refused(lake_model, problems):
  class Twice(mvot_jax.MVoT):
    def episode(self, true):
      return true.with_trace([*true.trace[:1] * 50, true.parts[-1]])

  class Wordy(mvot_jax.Direct):
    def episode(self, true):
      return true.with_trace([Text("Go up. " * self.count, generated=True)])

  with pytest.raises(ValueError, match=r"Twice.max_texts allows \d+, but an episode needs 51"):
    lake_model.with_method(Twice).episode(problems[0])
  Wordy.count = 500
  assert len(lake_model.with_method(Wordy).episode(problems[0]).trace) == 1
  Wordy.count = 600
  with pytest.raises(ValueError, match=r"Wordy.max_tokens allows 512"):
    lake_model.with_method(Wordy).episode(problems[0])


class Ponder(mvot_jax.Method):
  """Two continuous thoughts of two vectors each, and then the answer."""

  def episode(self, true):
    thought = Latent(np.ones((2, 16)), generated=True)
    return true.with_trace([thought, Latent(-thought.vectors, generated=True), true.parts[-1]])

  def next_part(self, episode):
    wanted = [*[Latent(np.zeros((2, 16)), generated=True)] * 2, Text(generated=True), None]
    return wanted[len(episode.trace)]


@pytest.mark.parametrize("context", ["latest", "full"])
def test_sampled_vectors_are_the_hidden_states_that_training_sees(problems, context):
  """There are more traces than rows, so a row's vectors are replaced while their ids stay."""
  model = mvot_jax.new_model(problems, method=Ponder(), context=context, **TINY)
  traces = model.solve_all(problems[:6], samples=3, temperature=1.0)
  batch = model.pack([trace.episode for trace in traces])
  is_vector = batch.vector_weights > 0
  assert is_vector.sum() == 4 * len(traces)
  found = np.asarray(model.hidden(batch))[is_vector]
  np.testing.assert_allclose(found, batch.target_vectors[is_vector], atol=1e-4)
  wanted = np.concatenate([trace.token_log_probs for trace in traces])
  np.testing.assert_allclose(model.log_probs(batch)[batch.weights > 0], wanted, atol=1e-3)


def test_a_loss_on_vectors_trains(problems):
  def regression(model, batch):
    errors = ((model.hidden(batch) - batch.target_vectors) ** 2).mean(axis=-1)
    return {"mse": ((errors * batch.vector_weights).sum(), batch.vector_weights.sum())}

  model = mvot_jax.new_model(problems, method=Ponder(), context="full", **TINY)
  trainer = mvot_jax.Trainer(model, regression, optax.adam(3e-2), mesh="data=1")
  first, *_, last = (trainer.step([model.episode(problems[0])])["mse"] for _ in range(30))
  assert last < first / 4
  with pytest.raises(ValueError, match="must be 16 wide"):
    episode = model.episode(problems[0]).with_trace([Latent(np.ones((1, 5)), generated=True)])
    model.hidden(model.pack([episode]))
