"""A model records its data, and evaluation scores only what it was not trained on."""

import dataclasses
import itertools
import json
import shutil

import jax
import numpy as np
import pytest
from etils import epath

import mvot_jax
from mvot_jax import commands
from mvot_jax.checkpoints.data_record import DataRecord, Hashes
from mvot_jax.data.problems import fresh_source
from mvot_jax.data.streams import StreamedData
from mvot_jax.environments import game
from mvot_jax.environments.formats import benchmarks, datasets
from mvot_jax.environments.registry import resolve_task
from mvot_jax.experiments.train import set_up
from mvot_jax.scoring import evaluate
from mvot_jax.training.log import DataLog
from mvot_jax.training.provenance import StoredRun

TINY = {"width": 8, "layers": 1, "heads": 2, "batch_size": 4, "picture_side": 16, "mesh": "data=1"}


def write_sums(path, numbers, turns=1):
  def turn(number):
    question = {"role": "user", "content": f"What is {number} + 1?"}
    return [question, {"role": "assistant", "content": f"Answer: {number + 1}"}]

  chats = ([x for n in range(turns) for x in turn(number + 1000 * n)] for number in numbers)
  path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
  return path


def answers(folder):
  lines = (folder / "predictions.jsonl").read_text().splitlines()
  return {json.loads(line)["answer"] for line in lines}


def metrics(folder):
  return json.loads((folder / "metrics.json").read_text())


def record_of(**flags):
  return set_up(commands.RunJob(method="direct", **flags)).source.record()


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
  """A folder with a file of 40 rows, and a run on it."""
  folder = tmp_path_factory.mktemp("sums")
  data = write_sums(folder / "sums.jsonl", range(40))
  commands.run(commands.RunJob(data=data, steps=0, out=folder / "run", **TINY))
  return folder


def test_evaluate_scores_only_the_rows_that_the_run_held_out(mvot, sums, tmp_path):
  tests = answers(sums / "run")
  assert 0 < len(tests) < 10
  printed = mvot("evaluate", model=sums / "run", data=sums / "sums.jsonl", out=tmp_path)
  assert answers(tmp_path) == tests
  sentence = f"Scored {len(tests)} of 40 problems; the other {40 - len(tests)} are from the model"
  assert sentence in printed and sentence in (tmp_path / "report.html").read_text()
  scores = metrics(tmp_path)
  assert (scores["count"], scores["left_out"]) == (len(tests), 40 - len(tests))
  (source,) = json.loads((sums / "run/model/mvot.json").read_text())["data"]["sources"]
  assert (source["name"], source["held_out"]) == ("sums.jsonl", ["a tenth of the rows, by hash"])


def test_a_renamed_shuffled_and_extended_file_with_a_broken_row(mvot, mvot_error, sums, tmp_path):
  data = write_sums(tmp_path / "more.jsonl", [41, *range(39, -1, -1), 40])
  data.write_text(data.read_text() + '{"messages": 3}\n')
  mvot("convert", model=sums / "run", out=tmp_path / "copy")
  flags = {"model": tmp_path / "copy", "data": data, "out": tmp_path / "scores"}
  assert "--skip_broken" in mvot_error("evaluate", **flags)
  assert "Broken rows that were skipped: 1." in mvot("evaluate", **flags, skip_broken=True)
  assert answers(tmp_path / "scores") == answers(sums / "run") | {"41", "42"}
  assert metrics(tmp_path / "scores")["skipped"] == 1


@pytest.mark.slow
def test_with_no_row_left_it_refuses_and_names_the_way_out(mvot, mvot_error, sums, tmp_path):
  trained = [n for n in range(40) if str(n + 1) not in answers(sums / "run")][:3]
  flags = {"model": sums / "run", "data": write_sums(tmp_path / "a.jsonl", trained)}
  line = mvot_error("evaluate", **flags, out=tmp_path / "scores")
  assert "all 3 problems" in line and "--include_trained" in line
  with pytest.raises(ValueError, match="all 3 problems"):
    mvot_jax.evaluate(mvot_jax.load(sums / "run"), mvot_jax.read_problems(flags["data"]))
  printed = mvot("evaluate", **flags, include_trained=True, out=tmp_path / "scores")
  assert "The model was trained on 3 of the 3 scored problems." in printed
  assert metrics(tmp_path / "scores")["unseen"] is None


def test_the_record_carries_over_into_further_training(mvot, mvot_error, sums, tmp_path):
  more = write_sums(tmp_path / "more.jsonl", range(100, 110))
  mvot("train", model=sums / "run", data=more, steps=0, out=tmp_path / "run")
  jax.tree.map(lambda x: x, mvot_jax.load(tmp_path / "run")).save(tmp_path / "saved")
  problems = mvot_jax.read_problems(write_sums(tmp_path / "all.jsonl", [*range(40), 100, 109]))
  chosen = evaluate.select_unseen(problems, mvot_jax.load(tmp_path / "saved").data_record)
  assert {problem.answer for problem in chosen.problems} == answers(sums / "run")
  assert (
    len(evaluate.select_unseen(problems, mvot_jax.load(sums / "run").data_record, 2).problems) == 2
  )

  write_sums(tmp_path / "train.jsonl", [200])
  write_sums(tmp_path / "test.jsonl", [100])
  line = mvot_error("run", model=tmp_path / "saved", data=tmp_path / ".", out=tmp_path / "again")
  assert "all 1 problems" in line and not (tmp_path / "again").exists()


@pytest.mark.slow
def test_an_adapter_keeps_its_record_when_it_is_merged(mvot, chameleon, tmp_path):
  data = write_sums(tmp_path / "sums.jsonl", range(3))
  mvot("train", model=chameleon / "hub", data=data, steps=0, out=tmp_path / "run")
  mvot("convert", model=tmp_path / "run", to="hf", out=tmp_path / "merged")
  record = mvot_jax.load(tmp_path / "merged").data_record
  assert all(map(record.was_trained_on, mvot_jax.read_problems(data)))


def test_a_streams_record_has_every_turn_of_the_rows_that_were_drawn_and_no_more(
  tmp_path, monkeypatch
):
  monkeypatch.setattr("mvot_jax.data.streams._HELD_ROWS", (8, 8))
  data = write_sums(tmp_path / "chats.jsonl", range(300), turns=2)
  corpus = StreamedData({"train": [epath.Path(data)]}).source(seed=0)
  drawn = {x.place for x in itertools.islice(corpus.read(np.random.default_rng(0)), 20)}
  record = corpus.record()
  met = [x.place for x in mvot_jax.read_problems(data) if record.was_trained_on(x)]
  assert sorted(met) == sorted([*drawn] * 2)
  assert len(json.dumps(record.to_json())) < 1000


def test_of_its_own_large_file_only_the_tests_are_left_however_few_rows_were_drawn(
  tmp_path, monkeypatch
):
  monkeypatch.setattr("mvot_jax.data.streams._HELD_ROWS", (8, 8))
  data = epath.Path(write_sums(tmp_path / "sums.jsonl", range(300)))
  corpus = StreamedData({"train": [data]}, needs_tests=True).source(seed=0)
  record = DataRecord.from_json(corpus.record().to_json())
  copy = epath.Path(shutil.copy(data, tmp_path / "copy.jsonl"))
  is_training_row = evaluate.training_row_check([copy], record)
  chosen = evaluate.select_unseen(mvot_jax.read_problems(copy), record, 0, is_training_row)
  assert {x.answer for x in chosen.problems} == {x.answer for x in corpus.tests(300)}
  assert len(record.trained_on) == 8


def test_a_row_that_a_small_train_file_shares_with_the_tests_is_still_scored(tmp_path):
  train = epath.Path(write_sums(tmp_path / "train.jsonl", range(5)))
  write_sums(tmp_path / "test.jsonl", [3, 9])
  record = record_of(data=tmp_path, out=tmp_path / "run")
  chosen = evaluate.select_unseen(
    mvot_jax.read_problems(train), record, 0, evaluate.training_row_check([train], record)
  )
  assert [problem.answer for problem in chosen.problems] == ["4"]


def test_a_stored_datasets_record_lists_its_train_split(mvot, tmp_path):
  mvot("generate", task="frozenlake", sizes=3, count=30, out=(data := tmp_path / "lakes"))
  record = record_of(data=data, out=tmp_path / "run")
  met = {s: set(map(record.may_have_trained_on, x)) for s, x in datasets.read_splits(data).items()}
  assert met == {"train": {True}, "validation": {False}, "test": {False}}


def test_of_the_authors_layout_the_train_split_is_left_out(authors_samples, tmp_path):
  data = authors_samples / "frozenlake"
  chosen = evaluate.select_unseen(mvot_jax.read_problems(data), record_of(data=data, out=tmp_path))
  trained = datasets.read_splits(data)["train"]
  assert chosen.left_out == len(trained) == 12 - len(chosen.problems) > 0
  assert {x.id for x in chosen.problems}.isdisjoint(x.id for x in trained)


def test_after_fresh_problems_every_problem_is_scored_with_the_unseen_figure_beside(lake_model):
  lake = resolve_task("frozenlake")
  held, possible = game.generate_split(lake, "train", 2, seed=0, sizes=[3])
  (larger,) = game.generate_split(lake, "train", 1, seed=0, sizes=[4])
  (test,) = game.generate_split(lake, "test", 1, seed=0, sizes=[3])
  record = fresh_source(lake, 0, [3], 0.0, [held], validation_count=2).record()
  record = DataRecord.from_json(json.loads(json.dumps(record.to_json())))
  problems = [held, possible, larger, test]
  assert [record.may_have_trained_on(problem) for problem in problems] == [
    False,
    True,
    False,
    False,
  ]

  def scorer(problem, _):
    return {"correct": problem.key != test.key}

  model = dataclasses.replace(lake_model, data_record=record)
  scores = mvot_jax.evaluate(model, problems, scorer=scorer)
  assert (scores["count"], scores["accuracy"], scores["maybe_trained_on"]) == (4, 3 / 4, 1)
  assert (scores["unseen"]["count"], scores["unseen"]["accuracy"]) == (3, 2 / 3)
  assert "Certainly unseen, 3 problems: accuracy 66.7%" in evaluate.describe_unseen(scores)[-1]
  # The stored model has no record, so only the hash can clear a problem.
  assert mvot_jax.evaluate(lake_model, problems)["maybe_trained_on"] == 3


def test_a_selection_of_nothing_is_refused(lakes):
  with pytest.raises(ValueError, match=r"all 24 problems.*--include_trained"):
    evaluate.select_unseen(lakes, DataRecord(trained_on=Hashes.from_problems(lakes)))


def test_a_public_benchmark_stays_whole(lakes):
  record = DataRecord(trained_on=Hashes.from_problems(lakes[:5]))
  assert evaluate.select_unseen(lakes, record).problems == lakes[5:]
  public = [dataclasses.replace(problem, definition=benchmarks._VSP_SAFETY) for problem in lakes]
  assert evaluate.select_unseen(public, record) == (public, 0, [])


def test_sets_of_hashes_join_as_sets_do(lakes):
  rng = np.random.default_rng(0)
  for _ in range(20):
    a, b = (set(rng.choice(len(lakes), rng.integers(12)).tolist()) for _ in range(2))
    joined = Hashes.from_problems(lakes[n] for n in a) | Hashes.from_problems(lakes[n] for n in b)
    assert {n for n, problem in enumerate(lakes) if problem in joined} == a | b
    assert len(joined) == len(a | b)


def test_a_trainers_notes_survive_a_resume_and_admit_what_they_do_not_know(
  lake_model, lakes, tmp_path
):
  model, folder = dataclasses.replace(lake_model, history=()), epath.Path(tmp_path)
  (other,) = mvot_jax.draw_problems("frozenlake", 1)
  log = DataLog(model, folder, steps_done=0)
  log.note([model.episode(lakes[0])])
  assert DataLog(model, folder, steps_done=1).record.may_have_trained_on(
    other
  )  # Nothing is saved yet.
  log.save()
  log = DataLog(model, folder, steps_done=1)
  assert [log.record.may_have_trained_on(x) for x in (lakes[0], lakes[1], other)] == [
    True,
    False,
    False,
  ]
  log.note(model.pack([model.episode(lakes[1])]))
  assert log.record.may_have_trained_on(other)


@pytest.mark.slow
def test_trainers_record_their_problems(lakes, tmp_path):
  model = mvot_jax.new_model(lakes, method="direct", width=8, layers=1, heads=2)
  episodes = [model.episode(problem) for problem in lakes]
  trainer = mvot_jax.Trainer(model, out=tmp_path, batch_size=2)
  trainer.fit(episodes[:4], 1, validation=episodes[4:6])
  tuned = mvot_jax.GRPOTrainer(mvot_jax.load(tmp_path), "correct", batch_size=1, samples=2)
  record = tuned.fit(lakes[6:8], 1).data_record
  assert [n for n, problem in enumerate(lakes) if record.may_have_trained_on(problem)] == [
    0,
    1,
    2,
    3,
    6,
    7,
  ]


def test_a_damaged_record_is_refused(fixtures, tmp_path):
  folder = shutil.copytree(fixtures / "v10/model", tmp_path / "model")
  index = json.loads((folder / "mvot.json").read_text())
  for data in (3, {}, index["data"] | {"trained_on": "AAAA"}, index["data"] | {"sources": [{}]}):
    (folder / "mvot.json").write_text(json.dumps(index | {"data": data}))
    with pytest.raises(ValueError, match="the field 'data'"):
      mvot_jax.load(folder)


@pytest.mark.slow
def test_a_half_done_run_of_0_2_resumes_on_its_rows_and_its_leaked_tests_are_left_out(
  mvot, fixtures, tmp_path
):
  """Of a's tests, 5 is in b's train file, and 6 opens a chat of a's own."""
  stored = fixtures / "original_splits"
  out = shutil.copytree(stored / "run", tmp_path / "run")
  mvot("run", mix=f"{stored}/a,{stored}/b", steps=4, save_every=2, log_every=1, out=out, **TINY)
  history = mvot_jax.load(out).history
  # As the release that began the run logged them, when it was not interrupted.
  assert [x["loss"] for x in history[2:]] == pytest.approx([6.741254, 6.659710], rel=1e-4)
  assert StoredRun.read(epath.Path(out)).began_before_0_3
  assert answers(out / "a") == {"8"} and metrics(out / "a")["left_out"] == 2


@pytest.mark.slow
def test_a_model_of_0_2_evaluates_again_into_its_old_folder(mvot, fixtures, tmp_path):
  stored = fixtures / "original_splits"
  out = shutil.copytree(stored / "scores", tmp_path / "scores")
  for _ in range(2):
    printed = mvot("evaluate", model=stored / "model", data=stored / "a/train.jsonl", out=out)
  assert answers(out) == answers(stored / "scores")
  assert "Training may have met 4 of the 4 scored problems." in printed
  assert metrics(out)["unseen"] is None


@pytest.mark.parametrize(
  ("settings", "is_old"),
  [
    ({"task": "maze"}, True),
    ({"task": "maze", "split_rules": 2}, False),
    ({"base": "x", "settings": {"steps": 1}}, True),
    ({"base": "x", "settings": {"split_rules": 2}}, False),
  ],
)
def test_a_run_began_before_0_3_if_its_settings_name_no_rules(tmp_path, settings, is_old):
  record = {"format_version": 1, "settings": settings}
  (tmp_path / "train.settings.json").write_text(json.dumps(record))
  assert not StoredRun.read(epath.Path(tmp_path)).began_before_0_3  # Its outputs have been deleted.
  (tmp_path / "checkpoints").mkdir()
  assert StoredRun.read(epath.Path(tmp_path)).began_before_0_3 == is_old
