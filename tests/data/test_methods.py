import dataclasses
import json
import shutil

import numpy as np
import pytest
from sources import listed

import mvot_jax
from mvot_jax.data import batches as batching
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.source import Listed
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.sampling import rollout
from mvot_jax.sampling.clients import Reply
from mvot_jax.sequences import methods
from mvot_jax.sequences.rows import make_row, without_words
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training import new_model
from mvot_jax.training.config import TrainConfig

METHODS = [
  *((name, "latest") for name in ("direct", "cot", "cot_no_layout", "interleaved", "mvot")),
  *(("interleaved", "full"), ("mvot", "full")),
]


def processor_for(method, model, problems):
  """With the words that this method writes."""
  processor = model.with_method(*method).processor
  task = processor.task
  sample = new_model.Sample(Listed(task=task, stored=problems), task, problems)
  count, make_text = new_model.learn_text([sample], processor.method, processor.context, False)
  vocabulary = Vocabulary.small(processor.vocabulary.num_codes, count)
  text = make_text(vocabulary.codes.stop)
  return dataclasses.replace(processor, text=text, vocabulary=vocabulary)


def targets(row):
  """Each token that has loss, under all that the model sees before it."""
  for branch in row.branches:
    for leaf in (branch.words, branch.frame):
      for index in np.flatnonzero(leaf.weights):
        seen = (*row.trunk[: branch.fork], *branch.stem, *leaf.tokens[: index + 1])
        yield seen, leaf.tokens[index + 1]


def test_the_responses_of_the_papers_example_lake():
  start = FROZENLAKE.game.from_json({"size": 3, "lake": "FHFHFGFSF"})
  problem = FROZENLAKE.simulate(start, ["right", "up"])
  walk = (
    "The agent is at [2, 1]. Go right. The agent is at [2, 2]. Go up. The agent is at [1, 2]. "
    "Action sequence stopped. The answer is A."
  )

  def response(method):
    (only,) = method.episode(FROZENLAKE.true_episode(problem)).trace
    return only.text

  assert response(methods.Direct()) == "The answer is A."
  assert response(methods.CoTNoLayout()) == walk
  assert response(methods.CoT()) == "Gift: [[1, 2]]. Holes: [[0, 1], [1, 0]]. " + walk


@pytest.fixture(params=["captions", "no captions", "a BPE"])
def processor_and_problems(request, method, room_model, room_corpus, lake_model, lakes, hub_model):
  if request.param == "captions":
    return processor_for(method, room_model, room_corpus.validation), room_corpus.validation[:5]
  if request.param == "no captions":
    return processor_for(method, lake_model, lakes), lakes[:5]
  model = hub_model.with_task("minibehavior").with_method(*method)
  return model.processor, room_corpus.validation[:1]


@pytest.mark.parametrize("method", METHODS, ids=str)
def test_decoding_meets_only_contexts_that_training_taught(processor_and_problems, method):
  """A stand-in that has learned the rows by heart must get through the whole trace."""
  processor, problems = processor_and_problems
  for problem in problems:
    episode = batching._without_given_frames(processor.episode(problem))
    lessons = list(targets(make_row(processor, episode)))
    taught = dict(lessons)
    assert len(taught) == len(lessons)
    client = rollout.Rollout(processor, episode.with_trace(())).run(
      rollout.build_grammar(processor)
    )
    with pytest.raises(StopIteration) as finished:
      request = next(client)
      while True:
        tokens = []
        while (token := taught.pop((*request.context, *tokens))) != processor.vocabulary.sep:
          tokens.append(token)
        assert len(tokens) < len(request.grammar_states)
        request = client.send(Reply(tokens, True, 1))
    trace = finished.value.value
    assert trace.answer == problem.answer and not taught
    assert len(trace.steps) == (method[0] == "mvot") * len(problem.executed)
    assert (processor.task.step_texts(problem.actions)[0] in trace.ending) == (
      method[0] not in ("direct", "mvot")
    )


@pytest.mark.parametrize("context", ["latest", "full"])
def test_interleaved_has_mvots_loss_on_words_and_none_on_frames(lake_model, lakes, context):
  problem, found = lakes[0], {}
  for name in ("mvot", "interleaved"):
    processor = lake_model.with_method(name, context).processor
    found[name] = dict(
      targets(make_row(processor, processor.episode(problem), range(len(problem.frames))))
    )
  vocabulary = processor.vocabulary
  assert found["interleaved"] == {
    seen: token
    for seen, token in found["mvot"].items()
    if vocabulary.text_mask()[token] or vocabulary.text_mask()[seen[-1]]
  }
  frames = max(seen.count(vocabulary.end_image) for seen in found["interleaved"])
  assert frames == (len(problem.frames) if context == "full" else 2) and len(problem.frames) > 2


def test_rows_without_words_teach_the_same_codes_in_the_contexts_that_guidance_asks_about(
  room_model, room_corpus
):
  processor, problem = room_model.processor, room_corpus.validation[0]
  vocabulary, row = processor.vocabulary, make_row(processor, processor.episode(problem), [0, 2])
  is_text = vocabulary.text_mask()
  assert list(targets(without_words(row, vocabulary))) == [
    (tuple(np.where(is_text[list(seen)], vocabulary.pad, seen)), token)
    for seen, token in targets(row)
    if not is_text[token]
  ]


@pytest.mark.parametrize("method", [("mvot", "latest"), ("direct", "latest")], ids=str)
def test_a_budget_of_tokens_is_the_same_for_every_method(room_model, room_corpus, method):
  processor = processor_for(method, room_model, room_corpus.validation)
  settings = RowSettings(batch_size=8, branches=2, sample_branches=True, change_weight=1)
  corpus = listed(room_corpus, room_corpus.validation)
  batches = Batches(corpus, processor, settings, 0)
  steps = (
    TrainConfig.from_flags(tokens=60_000).with_budget_as_steps(0, batches.tokens_per_row).loop.steps
  )
  read = sum(np.sum(batches[step].tokens != processor.vocabulary.pad) for step in range(steps))
  assert read == pytest.approx(60_000, rel=0.06)


def test_whole_traces_are_padded_to_a_few_lengths(room_model, room_corpus):
  processor = processor_for(("mvot", "full"), room_model, room_corpus.validation)
  settings = RowSettings(batch_size=4, branches=2, sample_branches=True, change_weight=1)
  batches = Batches(listed(room_corpus, room_corpus.validation), processor, settings, 0)
  pool = [batches[number] for number in range(16)]
  assert len({batch.shape for batch in pool}) <= 4
  assert np.concatenate([batch.weights.ravel() > 0 for batch in pool]).mean() > 0.55


@pytest.mark.usefixtures("few_samples")
@pytest.mark.slow
def test_a_baseline_trains_and_is_scored_without_frames(mvot, mvot_error, tmp_path):
  sizes = {"sizes": 3, "width": 32, "layers": 1, "heads": 2, "broad_share": 0, "mesh": "data=1"}
  mvot("run", method="direct", steps=60, test_count=16, out=tmp_path, **sizes)
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert (scores["method"], scores["unanswered"], scores["v_acc"]) == ("direct", 0, None)
  assert "It wrote: <q>The answer is" in (tmp_path / "report.html").read_text()
  assert mvot_jax.load(tmp_path).method == "direct"
  assert "keeps its method" in mvot_error(
    "train", model=tmp_path, method="cot", sizes=3, out=tmp_path / "more"
  )


def test_a_history_that_cannot_fit_is_refused_at_once(mvot_error, chameleon, tmp_path):
  config = shutil.copytree(chameleon / "hub", tmp_path / "short") / "config.json"
  config.write_text(json.dumps(json.loads(config.read_text()) | {"max_position_embeddings": 999}))
  flags = {"task": "maze", "sample_branches": True, "steps": 1, "out": tmp_path / "out"}
  assert "use --context=latest" in mvot_error("train", model=config.parent, context="full", **flags)
  assert "no frames to keep" in mvot_error("train", method="cot", context="full", **flags)
  assert not (tmp_path / "out").exists()
