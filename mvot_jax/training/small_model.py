"""An untrained small model, with tokenizers learned from its corpus."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from mvot_jax.api import Model
from mvot_jax.data import lengths
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.mixture import mixture
from mvot_jax.data.sources import stored_corpus
from mvot_jax.environments import datasets, tasks
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Episode
from mvot_jax.model.network import Network
from mvot_jax.sequences import contexts, drafts, methods
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template
from mvot_jax.sequences.templates import template_for
from mvot_jax.tokenizers.bpe import BPETokenizer, learn_bpe
from mvot_jax.tokenizers.interface import ImageTokenizer, TextTokenizer
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training import new_tokenizers, priors
from mvot_jax.training.config import NewModelConfig
from mvot_jax.training.first_weights import first_weights
from mvot_jax.training.new_tokenizers import Sample
from mvot_jax.weights.store import Replacements
from mvot_jax.weights.tensors import from_tensors

_SAMPLED_PROBLEMS = 4000


def new_model(
  problems: Sequence[Problem],
  *,
  method: Method | str = "mvot",
  context: ContextPolicy | str = "latest",
  image_tokenizer: ImageTokenizer | str | None = None,
  **settings: Any,
) -> Model:
  """Returns an untrained small model, whose tokenizers are learned from these problems.

  Args:
    problems: Training problems, of one task or of several.
    method: A built-in one's name, or your own.
    context: Likewise, the context policy.
    image_tokenizer: Your own, or one from `load_tokenizer`. By default, one is learned that has a
      code for each kind of cell.
    settings: As the flags of `mvot train`: `width`, `layers`, `heads`, `seed`, `number_steps`,
      `max_codes`, `lossy_codes`, `largest_size`, `end_rows`, `window`, `positions`,
      `picture_side`, `aimed_heads`, `codebook_embeddings`, `coordinate_tokens` and
      `coupled_steps`.
  """
  if not (problems := list(problems)):
    raise ValueError("new_model needs one or more problems")
  parts = []
  for task in dict.fromkeys(problem.task for problem in problems):
    splits = {"train": (train := [x for x in problems if x.task == task]), "validation": []}
    parts.append(stored_corpus(tasks.get_text(task), splits, datasets.default_frames(train)))
  corpus = mixture(parts, [1] * len(parts)) if len(parts) > 1 else parts[0]
  own = Replacements.of(method, context, image_tokenizer)
  model = for_corpus(corpus, NewModelConfig(**settings), own)
  return dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, corpus))


def for_corpus(
  corpus: Corpus,
  config: NewModelConfig,
  own: Replacements = Replacements(),
) -> Model:
  samples = [Sample.of(each, config.seed, _SAMPLED_PROBLEMS) for each in corpus.sources]
  method, context = config.method_and_context()
  method, context = methods.resolve(own.method or method, own.context or context)
  templates = templates_of(corpus, config.number_steps)
  methods.check_fits_tasks(method.name, templates)

  def typical(sample: Sample) -> Episode:
    action = "".join(sample.problems[0].executed[:1]) or "Go."
    return drafts.typical(templates[sample.corpus.task], method, action)

  def pieces(sample: Sample) -> list[str]:
    sees_prompt = contexts.sees_prompt(context, typical(sample))
    problems = [*sample.every_problem, *sample.corpus.validation]
    template, joins_cells = templates[sample.corpus.task], config.coordinate_tokens
    return new_tokenizers.pieces(template, method, sees_prompt, problems, joins_cells)

  text: Callable[[int], TextTokenizer]
  if any(template.is_free_form for template in templates.values()):
    backend = learn_bpe(new_tokenizers.all_texts(samples, templates, method))
    count, text = backend.get_vocab_size(), functools.partial(BPETokenizer, backend)
  else:
    learned = sorted({piece for sample in samples for piece in pieces(sample)})
    count, text = len(learned), functools.partial(PieceTokenizer, learned)
  images = new_tokenizers.image_tokenizer(samples, config, own.image_tokenizer)
  vocabulary = Vocabulary.small(len(images.codebook), count)
  processor = Processor(
    task=corpus.task,
    template=templates[corpus.task],
    templates=templates if len(templates) > 1 else {},
    text=text(vocabulary.codes.stop),
    images=images,
    vocabulary=vocabulary,
    method=method,
    context=context,
  )
  steps = _step_tokens(templates.values(), processor.text) if config.coupled_steps else ()
  shape = config.transformer(vocabulary, steps)
  weights = first_weights(shape, processor, config.seed, typical(samples[0]), config)
  return Model(
    task=corpus.task,
    frames=corpus.frames,
    priors=priors.of_a_new_model(config, shape, processor),
    network=Network.from_transformer(from_tensors(shape, weights)),
    processor=processor,
  )


def _step_tokens(templates: Iterable[Template], text: TextTokenizer) -> list[int]:
  tokens = set[int]()
  for template in templates:
    actions = [text.encode(words) for words in template.wording.actions.values()]
    if template.plans or not actions or any(len(ids) != 1 for ids in actions):
      raise ValueError("coupled_steps is for lists of set actions, each worded as one sentence")
    tokens.update(*actions, text.encode(template.wording.before_picture)[:1])
  return sorted(tokens)


def templates_of(corpus: Corpus, numbered: bool) -> dict[str, Template]:
  """Two sources of one task share the template that takes the longer lists."""
  ordered = sorted(corpus.sources, key=lambda source: source.max_actions)
  found = {x.task: template_for(x.task, x.wording, x.max_actions, numbered) for x in ordered}
  return {source.task: found[source.task] for source in corpus.sources}
