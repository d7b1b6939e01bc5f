"""The names of the priors that a model was given, which every result of it repeats."""

from mvot_jax.data.corpus import Corpus
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sequences.processor import Processor
from mvot_jax.training.config import NewModelConfig, TrainConfig


def of_a_new_model(
  config: NewModelConfig, shape: TransformerConfig, processor: Processor
) -> tuple[str, ...]:
  """Each is the name of its flag."""
  given = {
    "aimed_heads": config.aimed_heads,
    "codebook_embeddings": config.codebook_embeddings,
    "coordinate_tokens": config.coordinate_tokens,
    "coupled_steps": shape.has_coupled_steps,
    "window": shape.has_window,
    "end_rows": getattr(processor.images, "end_rows", False),
  }
  return with_those_of_words(tuple(name for name, is_on in given.items() if is_on), processor)


def with_those_of_words(known: tuple[str, ...], processor: Processor) -> tuple[str, ...]:
  return _with(known, number_steps=processor.template.numbered)


def with_those_of_training(
  known: tuple[str, ...], config: TrainConfig, processor: Processor, corpus: Corpus
) -> tuple[str, ...]:
  """A method that draws nothing has one weight for all of its tokens, and mostly one branch."""
  return _with(
    with_those_of_words(known, processor),
    swap_first_frame=bool(config.swap_first_frame),
    curriculum=bool(corpus.curriculum),
    change_weight=config.change_weight != 1 and processor.draws,
    ending_share=bool(config.ending_share) and config.sample_branches and not processor.is_causal,
  )


def _with(known: tuple[str, ...], **more: bool) -> tuple[str, ...]:
  return tuple(sorted({*known, *(name for name, is_on in more.items() if is_on)}))
