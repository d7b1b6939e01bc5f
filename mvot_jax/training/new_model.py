"""A new model for some training problems: a small one, or a language model with image tokens."""

import dataclasses
import functools
import itertools
import math
import string
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mvot_jax.api import Model, check_context
from mvot_jax.backbones.causal_lm import CausalLM
from mvot_jax.backbones.scratch_weights import first_weights
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.checkpoints.tensors import from_tensors
from mvot_jax.data import lengths
from mvot_jax.data.problems import listed_source
from mvot_jax.data.source import Mixture, Source, source_tasks
from mvot_jax.episode import Episode, Frame, Size, words_of
from mvot_jax.model.canvas_config import BOX
from mvot_jax.model.network import Network
from mvot_jax.options import flag_names
from mvot_jax.sampling import checks
from mvot_jax.sequences import contexts, methods
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor
from mvot_jax.splits import spread
from mvot_jax.task import GridImage, Problem, Task
from mvot_jax.tokenizers import image_ops, text
from mvot_jax.tokenizers.codec import (
  FrameCodec,
  ImageTokenizer,
  Letterbox,
  Resize,
  Stretch,
  UserQuantizer,
)
from mvot_jax.tokenizers.text import TextTokenizer
from mvot_jax.tokenizers.tiles import Art, learn_tiles, learn_tinted_tiles
from mvot_jax.tokenizers.vocabulary import ChatVocabulary, Vocabulary
from mvot_jax.tokenizers.vqgan import VQGAN
from mvot_jax.training.config import InputConfig, NewModelConfig, TileConfig, TrainConfig

# A language model takes the other settings of a new model, which are those of its image tokenizer.
SMALL_MODEL_FLAGS = tuple(name for name in flag_names(NewModelConfig) if name != "end_rows")
_SAMPLED_PROBLEMS = 4000  # The tokenizers learn from this many problems of each source.
_SHAPED_PROBLEMS = 32  # The images' shape is taken from this many of them.
# Images that show no grid get this side, and tiles from so many problems and frames of each.
_MOSAIC_SIDE, _MOSAIC_PROBLEMS, _MOSAIC_FRAMES = 128, 200, 16


def new_model(
  problems: Sequence[Problem],
  *,
  method: Method | str = "mvot",
  context: ContextPolicy | str = "latest",
  image_tokenizer: ImageTokenizer | str | None = None,
  backbone: Model | None = None,
  draw: str = "sequential",
  **settings: Any,
) -> Model:
  """Returns an untrained model, whose tokenizers are learned from these problems.

  Args:
    problems: Training problems, of one task or of several.
    method: A built-in method's name, or your own.
    context: A built-in context policy's name, or your own.
    image_tokenizer: Your own, or one from `load_tokenizer`. By default, one is learned that has a
      code for each kind of cell.
    backbone: A language model from `load`. It keeps its weights and its text tokenizer, and gets
      new tokens for images. Of the `settings` it takes `seed`, `max_codes`, `lossy_codes`,
      `largest_size` and `picture_side`, and `number_steps` and `end_rows`, which are off for it.
      By default the model is a small one, with random weights.
    draw: "sequential" draws a frame code by code, as the paper does; "parallel", in one pass.
    settings: These flags of `mvot train`: `width`, `layers`, `heads`, `seed`, `number_steps`,
      `max_codes`, `lossy_codes`, `largest_size`, `end_rows`, `window`, `positions`,
      `picture_side`, `aimed_heads`, `codebook_embeddings`, `coordinate_tokens`,
      `coupled_steps`, `boxes` and `centred`.
  """
  problems = list(problems)
  if not problems:
    raise ValueError("new_model needs one or more problems")
  if unknown := settings.keys() - {"seed", *flag_names(InputConfig, NewModelConfig, TileConfig)}:
    raise TypeError(f"new_model() got an unexpected keyword argument {min(unknown)!r}")
  settings["draw"] = draw
  parts = []
  for name in dict.fromkeys(problem.task for problem in problems):
    train = [problem for problem in problems if problem.task == name]
    splits = {"train": train, "validation": []}
    parts.append(listed_source(train[0].definition, splits, train[0].art))
  source = Mixture.from_weights(parts, [1] * len(parts)) if len(parts) > 1 else parts[0]
  own = Replacements.resolve(method, context, image_tokenizer)
  if backbone is None:
    model = for_source(source, TrainConfig.from_flags(**settings), own)
  else:
    if unused := settings.keys() & set(SMALL_MODEL_FLAGS):
      raise ValueError(f"{min(unused)} is for a small model; the backbone brings its own")
    config = TrainConfig.from_flags(**{"number_steps": False, "end_rows": False, **settings})
    model = with_image_tokens(backbone, source, config, own)
  return dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, source))


def for_source(source: Source, config: TrainConfig, own: Replacements = Replacements()) -> Model:
  """Returns an untrained model for a source. A user's `own` objects override the config's."""
  method, context = _choose_method(config, own)
  samples = _sample_sources(source, config, method)
  tasks = {sample.task.name: sample.task for sample in samples}
  options = config.new_model
  text_tokens, make_text = learn_text(samples, method, context, options.coordinate_tokens)
  images = make_codec(samples, config, own.image_tokenizer)
  if options.boxes and tuple(images.sizes) != (BOX**2,):
    raise ValueError("boxes is for grids of 9 x 9 cells, with one code for each")
  vocabulary = Vocabulary.small(len(images.codebook), text_tokens)
  text = make_text(vocabulary.codes.stop)
  processor = Processor(
    text=text,
    images=images,
    vocabulary=vocabulary,
    method=method,
    context=context,
    draw=config.reasoning.draw,
  ).with_tasks(list(tasks.values()))
  step_tokens = _find_step_tokens(tasks.values(), text) if options.coupled_steps else ()
  agent_codes = _find_agent_codes(tasks.values(), images) if options.centred else ()
  sizes = options.transformer(vocabulary, step_tokens, config.reasoning.has_canvas, agent_codes)
  episode = samples[0].typical_episode(method)
  if options.centred:  # Its heads need no aim.
    options = dataclasses.replace(options, aimed_heads=False)
  weights = first_weights(sizes, processor, config.seed, episode, options)
  priors = _with_priors(
    (),
    aimed_heads=options.aimed_heads,
    codebook_embeddings=options.codebook_embeddings,
    coordinate_tokens=options.coordinate_tokens,
    coupled_steps=options.coupled_steps,
    boxes=options.boxes,
    centred=options.centred,
    window=bool(options.window),
    end_rows=images.padding.end_rows,
    number_steps=processor.task.numbered,
  )
  network = Network.from_transformer(from_tensors(sizes, weights))
  check_context(sizes, processor)
  return Model(frames=source.art, priors=priors, network=network, processor=processor)


def with_image_tokens(
  base: Model,
  source: Source,
  config: TrainConfig,
  own: Replacements = Replacements(),
  images: FrameCodec | None = None,
) -> Model:
  """Returns a language model with an image tokenizer for a source, and new tokens for its codes.

  `images` are the tiles that a resumed run learned when it began.
  """
  if not isinstance(base, Model) or not isinstance(base.backbone, CausalLM):
    raise ValueError("a backbone is a language model from load, such as a Llama or a Qwen3")
  text_alone = base.processor.vocabulary
  assert isinstance(text_alone, ChatVocabulary)
  if text_alone.num_codes:
    raise ValueError("this language model has image tokens already; train it as it is")
  method, context = _choose_method(config, own)
  samples = _sample_sources(source, config, method)
  if isinstance(vqgan := own.image_tokenizer, VQGAN):
    images = vqgan.letterboxed((config.inputs.picture_side or vqgan.side,) * 2)
  elif images is None:
    images = make_codec(samples, config, own.image_tokenizer)
  vocabulary = text_alone.with_codes(len(images.codebook))
  processor = Processor(
    text=base.processor.text,
    images=images,
    vocabulary=vocabulary,
    method=method,
    context=context,
    draw=config.reasoning.draw,
  ).with_tasks([sample.task for sample in samples])
  rows = base.backbone.first_new_rows(vocabulary.size - text_alone.size, config.seed)
  return dataclasses.replace(
    base,
    frames=source.art,
    priors=_with_priors((), end_rows=images.padding.end_rows, number_steps=processor.task.numbered),
    network=base.network.with_new_tokens(*rows),
    processor=processor,
    loaded_as="",
  )


def _choose_method(config: TrainConfig, own: Replacements) -> tuple[Method, ContextPolicy]:
  """Returns the user's own method and context policy, or else the config's."""
  method, context = config.reasoning.resolve()
  return methods.resolve(own.method or method, own.context or context)


def _sample_sources(source: Source, config: TrainConfig, method: Method) -> list["Sample"]:
  """Checks the source's tasks, and returns the problems that each part gives the tokenizers."""
  tasks = {task.name: task for task in source_tasks(source, config.inputs.number_steps)}
  methods.check_fits_tasks(method, tasks.values())
  samples = []
  for part in source.parts:
    part.task.check()  # A stored dataset may be older than the trials of its simulator.
    problems = part.sample_for_tokenizers(config.seed, _SAMPLED_PROBLEMS)
    samples.append(Sample(part, tasks[part.task.name], problems))
  return samples


def with_training_priors(model: Model, config: TrainConfig, source: Source) -> Model:
  """Returns the model with the names of the priors that this training adds to its own."""
  if model.priors is None and not model.backbone.is_pretrained:
    return model  # An older small model's priors are not known.
  processor, rows = model.processor, config.rows
  is_whole = processor.is_one_sequence
  # A method that draws nothing has one weight for all of its tokens, and mostly one branch.
  priors = _with_priors(
    model.priors or (),
    number_steps=processor.task.numbered,
    swap_first_frame=bool(rows.swap_first_frame),
    curriculum=source.stage_at_row(0) is not source,
    change_weight=rows.change_weight != 1 and processor.draws,
    reveal_share=bool(rows.reveal_share),
    ending_weight=rows.ending_weight not in (0, rows.change_weight),
    ending_share=bool(rows.ending_share) and rows.sample_branches and not is_whole,
  )
  return dataclasses.replace(model, priors=priors)


def _with_priors(known: tuple[str, ...], **more: bool) -> tuple[str, ...]:
  """Adds the name of each prior that is on, which is also the name of its flag."""
  return tuple(sorted({*known, *(name for name, is_on in more.items() if is_on)}))


def _find_step_tokens(tasks: Iterable[Task], text: TextTokenizer) -> list[int]:
  """Returns the tokens that open a step: each action's, and the one that ends the list."""
  tokens = set[int]()
  for task in tasks:
    task.check_has_lists("coupled_steps")
    actions = [text.encode(words) for words in task.wording.actions.values()]
    if not actions or any(len(ids) != 1 for ids in actions):
      raise ValueError("coupled_steps is for lists of set actions, each worded as one sentence")
    tokens.update(*actions, text.encode(task.wording.before_picture)[:1])
  return sorted(tokens)


def _find_agent_codes(tasks: Iterable[Task], images: FrameCodec) -> list[int]:
  """Returns the codes whose cells show the agent, from which a centred model sees a frame."""
  codes = set[int]()
  for task in tasks:
    found = np.flatnonzero(checks.codes_with_agent(task, images.quantizer)).tolist()
    if task.lists_actions or not found:
      raise ValueError(
        f"centred is for sokoban-plan with a code for each cell, not for {task.name}"
      )
    codes.update(found)
  return sorted(codes)


@dataclasses.dataclass(frozen=True)
class Sample:
  """A sample of one source's problems, with its task in the new model's wording."""

  source: Source
  task: Task
  problems: Sequence[Problem]

  @property
  def every_problem(self) -> Sequence[Problem]:
    """All of the source's training problems if it has a list, and else the sampled ones."""
    return self.source.stored or self.problems

  def first_frames(self) -> list[Frame]:
    """Returns the first frames of a few problems, to tell the images' shape."""
    with_images = [problem for problem in self.problems if problem.frames]
    return [problem.frames[0] for problem in spread(with_images, _SHAPED_PROBLEMS)]

  def stretch_to_square(self, frame: Frame) -> Frame:
    """Returns a frame as square tiles take it. A plot's margin is trimmed later."""
    return frame if self.task.has_margins else Stretch()(frame)

  def typical_episode(self, method: Method) -> Episode:
    """Returns an episode with no pixels that shows what the method asks for."""
    action = "".join(self.problems[0].executed[:1]) or "Go."
    return methods.typical_episode(self.task, method, action)


def grid_sizes(problems: Sequence[Problem], largest_size: int) -> list[Size]:
  """Returns the sizes that a new model of these problems will take, with repeats."""
  sizes = [problem.size or 1 for problem in problems]
  largest = max((size for size in sizes if isinstance(size, int)), default=largest_size)
  return [*sizes, *range(largest + 1, largest_size + 1)]


def make_codec(
  samples: Sequence[Sample], config: TrainConfig, own: ImageTokenizer | None
) -> FrameCodec:
  """Returns a new model's image tokenizer: the one that it is given, or tiles that it learns."""
  problems = [problem for sample in samples for problem in sample.every_problem]
  shows_no_grid = any(problem.episode for problem in problems)
  can_choose_side = shows_no_grid if own is None else not isinstance(own, FrameCodec)
  side = config.inputs.picture_side
  if side and not can_choose_side:
    raise ValueError(
      "picture_side is for Chameleon, an --image_tokenizer, or interleaved data with no --tokenizer"
    )
  needs_squares = bool(config.new_model.window or config.tiles.lossy_codes)
  if own is not None:
    codec = own if isinstance(own, FrameCodec) else _wrap_users_tokenizer(own, samples, side)
  elif needs_squares and not all(isinstance(problem.size, int) for problem in problems):
    raise ValueError("a window and lossy_codes are for grids with as many rows as columns")
  elif shows_no_grid:
    codec = _learn_mosaic(samples, side or _MOSAIC_SIDE, config.tiles.max_codes)
  else:
    sizes = grid_sizes(problems, config.tiles.largest_size)
    codec = _learn_cells(samples, sizes, needs_squares or _has_square_grids(samples), config)
  return codec.for_window() if config.new_model.window else codec


def _has_square_grids(samples: Sequence[Sample]) -> bool:
  """Returns whether every grid and image is square. A plot of a square grid may be oblong."""
  whole = [sample for sample in samples if not sample.task.has_margins]
  if not all(isinstance(x.size, int) for sample in whole for x in sample.every_problem):
    return False
  return all(x.shape[0] == x.shape[1] for sample in whole for x in sample.first_frames())


def _wrap_users_tokenizer(own: ImageTokenizer, samples: Sequence[Sample], side: int) -> FrameCodec:
  """Returns the codec of a user's tokenizer. With a `side`, images are letterboxed to it."""
  sample = next((each for each in samples if each.first_frames()), None)
  if sample is None:
    raise ValueError("the data has no picture for the image tokenizer")
  frames = sample.first_frames()
  resize = Letterbox(image_ops.median_shape(frames, side, 1)) if side else Resize()
  example = resize(frames[0]) if side else sample.stretch_to_square(frames[0])
  quantizer = UserQuantizer.measure(own, example)
  return FrameCodec(quantizer, quantizer.shape, resize)


def _learn_cells(
  samples: Sequence[Sample], sizes: Sequence[Size], is_square: bool, config: TrainConfig
) -> FrameCodec:
  """Returns a codec with one learned tile for each kind of cell."""

  def examples(sample: Sample) -> Iterator[GridImage]:
    source, task = sample.source, sample.task
    find = task.common_tile_examples if config.tiles.lossy_codes else task.tile_examples
    found = find(sample.problems, source.stored, source.validation)
    return ((sample.stretch_to_square(x) if is_square else x, size) for x, size in found)

  images = _round_robin([examples(sample) for sample in samples])
  if config.tiles.lossy_codes:
    tinted = learn_tinted_tiles(images, sizes, config.tiles.lossy_codes)
    return tinted.codec(config.new_model.end_rows)
  given = [sample for sample in samples if sample.source.art == "given"]
  art = Art.GIVEN if given else Art.DRAWN
  if not all(sample.task.shows_grid for sample in samples):
    art = Art.GRIDLESS
  tiles = learn_tiles(images, sizes, config.tiles.max_codes, is_square, art)
  if any(sample.task.has_margins for sample in given):
    tiles.tolerance = None  # In other people's plots, a cell's edge may fall within a pixel.
  return tiles.codec(config.new_model.end_rows)


def _learn_mosaic(samples: Sequence[Sample], side: int, max_codes: int) -> FrameCodec:
  """Learns tiles for images that show no grid. Any image is letterboxed, and none is refused."""
  first_frames = [frame for sample in samples for frame in sample.first_frames()]
  stride = image_ops.FEATURE_PIXELS
  resize = Letterbox(image_ops.median_shape(first_frames, side, stride))
  size = resize.shape[0] // stride, resize.shape[1] // stride
  problems = (spread(each.problems, _MOSAIC_PROBLEMS) for each in samples)
  frames = _round_robin(
    [(x for p in each for x in spread(p.frames, _MOSAIC_FRAMES)) for each in problems]
  )
  # A white image gives the letterbox's bars a code, and ensures that there is at least one image.
  white = image_ops.white_image(resize.shape)
  images = ((image, size) for image in itertools.chain([white], map(resize, frames)))
  tiles = learn_tiles(images, [size], max_codes, is_square=False)
  tiles.error_limit = math.inf
  return FrameCodec(tiles, size, resize)


def _round_robin(sources: Sequence[Iterator[Any]]) -> Iterator[Any]:
  """Yields from each source in turn, since learning stops once it has seen enough."""
  return (x for turn in itertools.zip_longest(*sources) for x in turn if x is not None)


def learn_text(
  samples: Sequence[Sample], method: Method, context: ContextPolicy, joins_cells: bool
) -> tuple[int, Callable[[int], TextTokenizer]]:
  """Returns the number of text tokens, and a function from their first id to their tokenizer."""
  if any(sample.task.is_free_form for sample in samples):
    true_episodes = (sample.task.true_episode(x) for sample in samples for x in sample.problems)
    backend = text.learn_bpe(
      words_of(x) for true in true_episodes for x in method.episode(true).parts
    )
    return backend.get_vocab_size(), functools.partial(text.BPETokenizer, backend)
  each = (_learn_pieces(sample, method, context, joins_cells) for sample in samples)
  pieces = sorted(set().union(*each))
  return len(pieces), functools.partial(text.PieceTokenizer, pieces)


def _learn_pieces(
  sample: Sample, method: Method, context: ContextPolicy, joins_cells: bool
) -> list[str]:
  """Returns the sentences, words and characters that spell one source's texts."""
  task, problems = sample.task, [*sample.every_problem, *sample.source.validation]
  true_episodes = map(task.true_episode, problems)
  if contexts.hides_list(context, task, sample.typical_episode(method)):
    return text.learn_words(
      words_of(x) for true in true_episodes for x in method.episode(true).trace
    )
  texts = task.stock_texts()
  for problem, true in zip(problems, true_episodes, strict=True):
    texts += [
      words_of(true.parts[-1]),
      *problem.captions,
      *_method_texts(method.episode(true), true),
    ]
  if not task.wording.actions:  # Any sentence is an action.
    free = ([task.prompt_text(x.actions), *task.step_texts(x.executed)] for x in problems)
    words = text.learn_words([*itertools.chain.from_iterable(free), *texts])
    return [*words, *text.learn_pieces([task.prompt_text([""] * task.max_actions)])]
  pieces = text.learn_pieces(texts, splits_numbers=task.counts_in_captions)
  if joins_cells:
    pieces += text.sentences_with_cells(texts)
  if task.wording.needs_mission:
    pieces += text.learn_single_words(problem.mission for problem in problems)
  if task.counts_in_captions:
    pieces += string.printable  # The sample may lack a rare total or ending.
  return pieces


def _method_texts(episode: Episode, true: Episode) -> list[str]:
  """Returns the texts that a method writes: its one response, or what it adds to the task's."""
  task_text = "".join(map(words_of, true.trace)) if len(episode.trace) > 1 else ""
  return [words for words in map(words_of, episode.trace) if words not in task_text]
