import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from sources import listed

from mvot_jax import codebook_distances, mvot_loss
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.sequences.batch import pad
from mvot_jax.sequences.rows import covering_shape, group_steps, make_row
from mvot_jax.tokenizers.vocabulary import CodeByCode


def separate_rows(processor, problem):
  """The authors' 2n + 1 rows, as (context, target), built from text and pictures the slow way."""
  text, vocabulary, task = processor.text.encode, processor.vocabulary, processor.task

  def picture(k):
    return CodeByCode(vocabulary).tokens(processor.images.encode_frame(problem.frames[k]))

  n = len(problem.executed)
  words = [*task.step_texts(problem.executed), task.ending_text(n, problem.answer)]
  for k in range(n + 1):
    context = [vocabulary.bos, *text(task.prompt_text(problem.actions))]
    for seen in range(k + 1):
      context += text(words[seen - 1]) if seen else []
      context += picture(seen) if seen in (0, k) else []
      context += text(problem.captions[seen])
    yield context, text(words[k])
    if k < n:
      yield [*context, *text(words[k])], [*picture(k + 1), *text(problem.captions[k + 1])]


@pytest.mark.parametrize("branches", [3, 12])
def test_packed_rows_have_the_loss_and_gradients_of_separate_rows(
  room_model, room_corpus, branches
):
  processor, problems = room_model.processor, room_corpus.validation[:2]
  vocabulary, (graph, params) = processor.vocabulary, nnx.split(room_model.network.transformer())
  rng = np.random.default_rng(0)
  params = jax.tree.map(lambda x: x + rng.normal(0, 0.2, x.shape).astype("f"), params)
  distances = codebook_distances(processor.images.codebook)
  distances /= distances.mean()

  pairs = [pair for problem in problems for pair in separate_rows(processor, problem)]
  assert len(pairs) == sum(2 * len(problem.executed) + 1 for problem in problems)
  tokens = np.full((len(pairs), 256), vocabulary.pad)
  counted = np.zeros(tokens.shape, bool)
  for index, (context, target) in enumerate(pairs):
    row = [*context, vocabulary.sep, *target, vocabulary.sep]
    tokens[index, : len(row)] = row
    counted[index, len(context) + 1 : len(row)] = True
  targets = tokens[counted]
  is_code = (targets >= vocabulary.codes.start) & (targets < vocabulary.codes.stop)

  def separate(params):
    logits = nnx.merge(graph, params)(tokens)[:, :-1][counted[:, 1:]]
    nll = -jax.nn.log_softmax(logits)[np.arange(len(targets)), targets]
    chances = jax.nn.softmax(logits[is_code][:, vocabulary.codes])
    rows = distances[targets[is_code] - vocabulary.first_code]
    return nll.mean() + jnp.sum(chances * rows, axis=1).mean()

  rows = []
  for problem in problems:
    steps = list(range(len(problem.frames)))
    for start in steps[::branches]:
      rows.append(make_row(processor, processor.episode(problem), steps[start : start + branches]))
  tight = covering_shape([row.shape() for row in rows])
  padded = dataclasses.replace(tight, trunk=tight.trunk + 5, stem=tight.stem + 2)
  batch = pad(rows, padded, vocabulary, len(rows) + 1)

  loss = mvot_loss(room_model)

  def packed(params):
    return jnp.divide(*loss(room_model.with_params(params), batch)["loss"])

  expected, actual = (jax.jit(jax.value_and_grad(f))(params) for f in (separate, packed))
  for want, got in zip(jax.tree.leaves(expected), jax.tree.leaves(actual), strict=True):
    assert np.abs(want).max() > 1e-5
    np.testing.assert_allclose(got, want, atol=1e-5, rtol=1e-4)


def test_words_and_changed_codes_get_the_weight(lake_model, lakes):
  processor = lake_model.processor
  problem = next(p for p in lakes if p.focus[0].agent != p.focus[1].agent)
  row = make_row(processor, processor.episode(problem), [0], change_weight=7)
  (branch,) = row.branches
  assert set(branch.words.weights) == {7}
  heavy = np.flatnonzero(np.array(branch.frame.weights) == 7) - 3  # After the words and a mark.
  assert {divmod(index, processor.images.shape[1]) for index in heavy} == {
    focus.agent for focus in problem.focus[:2]
  }


def test_a_batch_depends_on_its_step_alone(room_model, room_corpus):
  settings = RowSettings(batch_size=2, branches=2, sample_branches=True, change_weight=1)
  first, second = (Batches(room_corpus, room_model.processor, settings, seed=3) for _ in range(2))
  in_order = [first[step].tokens for step in range(20)]
  np.testing.assert_array_equal(second[19].tokens, in_order[19])
  assert len({tokens.tobytes() for tokens in in_order}) == 20


def test_without_sampling_an_epoch_teaches_every_step_once(room_model, room_corpus):
  problems = room_corpus.validation[:5]
  corpus = listed(room_corpus, problems)
  settings = RowSettings(batch_size=1, branches=3, sample_branches=False, change_weight=1)
  processor, epoch = (
    room_model.processor,
    sum(-(-len(problem.frames) // 3) for problem in problems),
  )
  batches = Batches(corpus, processor, settings, seed=0)
  taught = [
    token for plan in batches._plan_rows(0, epoch) for token in _targets(batches._build_row(plan))
  ]
  wanted = [t for p in problems for _, target in separate_rows(processor, p) for t in target]
  assert sorted(t for t in taught if t != processor.vocabulary.sep) == sorted(wanted)


def _targets(row):
  leaves = [leaf for branch in row.branches for leaf in (branch.words, branch.frame)]
  return [t for leaf in leaves for t, w in zip(leaf.tokens[1:], leaf.weights, strict=True) if w]


def test_few_branches_are_padding_and_shapes_are_few(room_model, room_corpus):
  corpus = listed(room_corpus, room_corpus.validation)
  settings = RowSettings(batch_size=8, branches=4, sample_branches=False, change_weight=1)
  batches = Batches(corpus, room_model.processor, settings, seed=0)
  pool = [batches[number] for number in range(16)]
  used = [b.weights.reshape(-1, b.shape.leaves).any(axis=1) for b in pool]
  assert np.concatenate(used).mean() > 0.93
  assert len({batch.shape for batch in pool}) <= 4


def test_ending_share_puts_the_ending_in_rows(room_model, room_corpus):
  def share_with_ending(share):
    settings = RowSettings(
      batch_size=1, branches=2, sample_branches=True, change_weight=1, ending_share=share
    )
    plans = Batches(room_corpus, room_model.processor, settings, seed=0)._plan_rows(0, 100)
    assert all(len(set(plan.steps)) == 2 for plan in plans)
    return np.mean([len(group_steps(plan.episode)) - 1 in plan.steps for plan in plans])

  assert share_with_ending(0) < 0.5 and share_with_ending(1) == 1
