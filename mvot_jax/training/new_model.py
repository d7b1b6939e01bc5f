"""An untrained small model, with tokenizers that are learned from its training problems."""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

from mvot_jax.api import Model
from mvot_jax.backbones.scratch_weights import first_weights
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.checkpoints.tensors import from_tensors
from mvot_jax.data import lengths
from mvot_jax.data.problems import listed_source
from mvot_jax.data.source import Mixture, Source, tasks_of
from mvot_jax.model.network import Network
from mvot_jax.options import flag_names
from mvot_jax.sequences import methods
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor
from mvot_jax.task import Problem, Task
from mvot_jax.tokenizers.interface import ImageTokenizer, TextTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.training.config import InputConfig, NewModelConfig, TileConfig, TrainConfig
from mvot_jax.training.new_tokenizers import Sample, learn_text, make_codec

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
  if unknown := settings.keys() - {"seed", *flag_names(InputConfig, NewModelConfig, TileConfig)}:
    raise TypeError(f"new_model() got an unexpected keyword argument {min(unknown)!r}")
  parts = []
  for name in dict.fromkeys(problem.task for problem in problems):
    train = [problem for problem in problems if problem.task == name]
    parts.append(
      listed_source(train[0].definition, {"train": train, "validation": []}, train[0].art)
    )
  source = Mixture.of(parts, [1] * len(parts)) if len(parts) > 1 else parts[0]
  own = Replacements.of(method, context, image_tokenizer)
  model = for_source(source, TrainConfig.from_flags(**settings), own)
  return dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, source))


def for_source(source: Source, config: TrainConfig, own: Replacements = Replacements()) -> Model:
  """Returns an untrained model for a source. A user's `own` objects go before the config's."""
  method, context = config.reasoning.resolve()
  method, context = methods.resolve(own.method or method, own.context or context)
  tasks = {task.name: task for task in tasks_of(source, config.inputs.number_steps)}
  methods.check_fits_tasks(method, tasks.values())
  samples = []
  for part in source.parts:
    part.task.check()  # A stored dataset may be older than the trials of its simulator.
    problems = part.sample_for_tokenizers(config.seed, _SAMPLED_PROBLEMS)
    samples.append(Sample(part, tasks[part.task.name], problems))
  options = config.new_model
  text_tokens, make_text = learn_text(samples, method, context, options.coordinate_tokens)
  images = make_codec(samples, config, own.image_tokenizer)
  vocabulary = Vocabulary.small(len(images.codebook), text_tokens)
  text = make_text(vocabulary.codes.stop)
  processor = Processor(
    text=text, images=images, vocabulary=vocabulary, method=method, context=context
  ).with_tasks(list(tasks.values()))
  step_tokens = _step_tokens(tasks.values(), text) if options.coupled_steps else ()
  sizes = options.transformer(vocabulary, step_tokens)
  weights = first_weights(
    sizes, processor, config.seed, samples[0].typical_episode(method), options
  )
  priors = _with_priors(
    (),
    aimed_heads=options.aimed_heads,
    codebook_embeddings=options.codebook_embeddings,
    coordinate_tokens=options.coordinate_tokens,
    coupled_steps=options.coupled_steps,
    window=bool(options.window),
    end_rows=images.padding.end_rows,
    number_steps=processor.task.numbered,
  )
  network = Network.from_transformer(from_tensors(sizes, weights))
  return Model(frames=source.art, priors=priors, network=network, processor=processor)


def with_training_priors(model: Model, config: TrainConfig, source: Source) -> Model:
  """Returns the model with the names of the priors that this training adds to its own."""
  if model.priors is None and not model.backbone.is_pretrained:
    return model  # An older small model's priors are not known.
  processor, rows = model.processor, config.rows
  # A method that draws nothing has one weight for all of its tokens, and mostly one branch.
  priors = _with_priors(
    model.priors or (),
    number_steps=processor.task.numbered,
    swap_first_frame=bool(rows.swap_first_frame),
    curriculum=source.at_row(0) is not source,
    change_weight=rows.change_weight != 1 and processor.draws,
    ending_share=bool(rows.ending_share) and rows.sample_branches and not processor.is_causal,
  )
  return dataclasses.replace(model, priors=priors)


def _with_priors(known: tuple[str, ...], **more: bool) -> tuple[str, ...]:
  """Adds the name of each prior that is on, which is also the name of its flag."""
  return tuple(sorted({*known, *(name for name, is_on in more.items() if is_on)}))


def _step_tokens(tasks: Iterable[Task], text: TextTokenizer) -> list[int]:
  """Returns the tokens that open a step: each action's, and the one that ends the list."""
  tokens = set[int]()
  for task in tasks:
    task.check_has_lists("coupled_steps")
    actions = [text.encode(words) for words in task.wording.actions.values()]
    if not actions or any(len(ids) != 1 for ids in actions):
      raise ValueError("coupled_steps is for lists of set actions, each worded as one sentence")
    tokens.update(*actions, text.encode(task.wording.before_picture)[:1])
  return sorted(tokens)
