"""A command's training run: from a corpus and a config to a folder, by way of a `Trainer`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from etils import epath
from tqdm.auto import tqdm

from mvot_jax import hosts, outputs
from mvot_jax.api import Model, load
from mvot_jax.data import lengths
from mvot_jax.data.batches import Batches
from mvot_jax.data.code_cache import CodeCache
from mvot_jax.data.corpus import Corpus, Stream
from mvot_jax.environments import plugins
from mvot_jax.environments.sampling import spread
from mvot_jax.environments.split_rules import SplitRules
from mvot_jax.model import sharding
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import Batch
from mvot_jax.tokenizers.interface import ImageTokenizer
from mvot_jax.tokenizers.plain import PlainTokenizer
from mvot_jax.tokenizers.vqgan import VQGAN
from mvot_jax.training import priors, small_model
from mvot_jax.training.checkpoints import has_checkpoint
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.curve import Curve
from mvot_jax.training.data_log import record_before_training
from mvot_jax.training.log import Logger
from mvot_jax.training.loss import LossConfig, describe, mvot_loss
from mvot_jax.training.optimizer import make_optimizer
from mvot_jax.training.provenance import Provenance, users_code
from mvot_jax.training.summary import SKIPPED, summarize
from mvot_jax.training.trainer import CHECKPOINTS, MODEL, OUTPUTS, Trainer, WholeSettings
from mvot_jax.weights import store
from mvot_jax.weights.origin import read_origin

_CODES = "codes"
_BATCHES_AHEAD = 16  # A step takes its rows from those of so many batches.
_SPLIT_RULES = "split_rules"

Observer = Callable[[int, int, Model], None]  # Gets a step, the last step, and the model by then.


def began_before_0_3(out: epath.Path) -> bool:
  """Returns whether `out` holds a run that an earlier release began, however often it resumed."""
  settings = outputs.recorded(out, "train")
  if not settings or not any((out / name).exists() for name in OUTPUTS):
    return False
  return _SPLIT_RULES not in settings.get("settings", settings)  # GRPO's are nested.


def split_rules(out: epath.Path) -> SplitRules:
  """Returns the rules that the run in `out` began with, or those of a new run."""
  return SplitRules.ORIGINAL if began_before_0_3(out) else SplitRules.DISJOINT


def split_settings(out: epath.Path) -> dict[str, int]:
  """Returns what a run's stored settings say of its split rules. An earlier run's say nothing."""
  return {} if began_before_0_3(out) else {_SPLIT_RULES: int(SplitRules.DISJOINT)}


def train(
  corpus: Corpus,
  config: TrainConfig,
  out: epath.Path,
  base: Model | None = None,
  observe: Observer | None = None,
  on_claim: Callable[[], None] = lambda: None,
  tell: Callable[[str], None] = lambda _: None,
  image_tokenizer: ImageTokenizer | None = None,
  logger: Logger | None = None,
  check: Callable[[Model], None] = lambda _: None,
) -> None:
  """Trains a new model, or `base` further. The same call resumes an unfinished run.

  `out / "model"` gets the checkpoint with the lowest validation loss. `base` is used up: its
  weights are taken over, not copied. `observe` is called just before each checkpoint is saved,
  and `on_claim` once the folder is known to be this run's. `tell` gets what a user should read.
  `check` gets the model before the first step, and may stop the run by raising.
  """
  own = store.Replacements(*config.method_and_context(), image_tokenizer)
  settings = {"task": corpus.task, "frames": corpus.frames, **corpus.identity, **config.identity()}
  settings |= {"base": base and base.fingerprint, "wording": dataclasses.asdict(corpus.wording)}
  settings |= split_settings(out)
  if image_tokenizer is not None:
    settings["image_tokenizer"] = PlainTokenizer(image_tokenizer, (0, 0)).settings()["codebook"]
  outputs.check_free(out, "train", settings, OUTPUTS)
  own_loss = plugins.resolve(config.loss, "loss") or None
  code = Provenance(out, users_code(corpus.task, *own) | {"loss": own_loss})
  if store.holds_model(out / MODEL) or has_checkpoint(out / CHECKPOINTS / "steps"):
    code.check()
  if store.holds_model(out / MODEL):
    if not (damage := _damage(out / MODEL, own)):
      return
    if not has_checkpoint(out / CHECKPOINTS / "steps"):
      raise ValueError(f"{damage}; with no checkpoint left, delete {out / MODEL} to train again")
    tell(f"The model is damaged, and will be rebuilt from the checkpoint: {damage}")
  mesh = sharding.make_mesh(config.mesh_spec())
  start = out / CHECKPOINTS / "start"  # A resumed run must have the very same tokenizers.
  if is_new := base is None and not store.holds_model(start):
    model = small_model.for_corpus(corpus, config, own)
  else:
    model = adapted(base or load(start, **own._asdict()), corpus, config)
  model = dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, corpus))
  if model.origin or model.priors is not None:  # An older small model's are not known.
    known = priors.with_those_of_training(model.priors or (), config, model.processor, corpus)
    model = dataclasses.replace(model, priors=known)

  check(model)

  processor, positions = model.processor, model.network.config.max_position_embeddings
  measured = lengths.check_corpus(corpus, processor, positions)
  images, folder = processor.images, None if callable(corpus.train) else out / _CODES
  cache = None
  if isinstance(images, VQGAN) and model.origin:  # A small model's is quicker one by one.
    cache = CodeCache(images, mesh, folder, processor.fit)
  own_rows = sharding.local_rows(mesh, config.batch_size)
  batches = Batches(corpus, processor, config, config.seed, own_rows, cache, positions)
  tell(summarize(corpus, measured, model))
  if not cache:
    batches.encode_all()
  config = config.with_budget_as_steps(batches.rows_in_an_epoch, batches.tokens_in_a_row)
  validation = batches.validation(config.validation_rows) if config.steps else []
  shared = ("batch_size", "micro_batch", "attention", "seed", "log_every", "save_every")
  model = _with_data_record(model, corpus)
  model = model.with_remat(donate=True) if config.remat else model
  loss = own_loss or mvot_loss(model, **config.of(LossConfig))
  if scale := describe(loss):
    tell(scale)
  trainer = Trainer(
    model,
    loss,
    make_optimizer(config, config.steps),
    out,
    mesh=config.mesh_spec(),
    settings=WholeSettings(settings, code),
    logger=logger,
    **{name: getattr(config, name) for name in shared},
  )
  if hosts.is_first():
    on_claim()
  if is_new:
    store.write(model, start)
  del model  # Or its first weights would stay on the devices throughout.
  if trainer.data_log.has_gap:
    _read_again(corpus, config, trainer)
    trainer.data_log.has_gap = False
  trainer.data_log.follow(corpus.record)
  scored = [spread(source.validation, config.curve_problems) for source in corpus.sources]
  curve = Curve(list(filter(None, scored)), trainer.model.history) if any(scored) else None
  causes = _fit(trainer, batches, validation, config, observe, out, curve)
  if skipped := sum(line.get("skipped", 0) for line in trainer.model.history):
    cause = next((f", such as: {cause}" for cause in causes), "")
    if isinstance(corpus.train, Stream):
      tell(f"{skipped:,} times a row was skipped; {out / SKIPPED} has each cause{cause}")
    else:
      tell(f"{skipped:,} fresh problems did not fit the model and were skipped{cause}")


def _with_data_record(model: Model, corpus: Corpus) -> Model:
  return dataclasses.replace(model, data_record=record_before_training(model) | corpus.record())


def _read_again(corpus: Corpus, config: TrainConfig, trainer: Trainer) -> None:
  """Draws the rows of the steps that an earlier release made, so that a stream records them."""
  streams = [x.train for x in corpus.sources if isinstance(x.train, Stream)]
  if not streams:
    return
  skipped = sum(line.get("skipped", 0) for line in trainer.model.history)
  batches = trainer.steps_done * config.accumulate + _BATCHES_AHEAD
  count = batches * config.batch_size + int(skipped)
  if not corpus.parts:
    count = min(count, streams[0].rows)
  rows = itertools.islice(corpus.shuffled(np.random.default_rng(config.seed)), count)
  for _ in tqdm(rows, "recording the rows so far", count, leave=False, disable=None):
    pass


def _fit(
  trainer: Trainer,
  batches: Batches,
  validation: list[Batch],
  config: TrainConfig,
  observe: Observer | None,
  out: epath.Path,
  curve: Curve | None,
) -> list[str]:
  """Returns the different causes for which problems were skipped."""
  listed = out / SKIPPED
  causes = dict.fromkeys(listed.read_text().splitlines() if listed.exists() else ())
  logged = trainer.steps_done * config.accumulate
  stream = batches.stream(range(logged, config.steps * config.accumulate))

  def skipped(step: int) -> dict[str, float]:
    nonlocal logged
    since, logged = logged, step * config.accumulate
    new = [cause for number in range(since, logged) for cause in batches.skipped.pop(number, ())]
    known = len(causes)
    causes.update(dict.fromkeys(" ".join(cause.splitlines()) for cause in new))
    if len(causes) > known and hosts.is_first():
      listed.write_text("".join(f"{cause}\n" for cause in causes))
    return {"skipped": len(new)} if new else {}

  def source(_: int, model: Model) -> list[Batch]:
    drawn = [batch for _, batch in itertools.islice(stream, config.accumulate)]
    if curve:
      curve.count(drawn, model.processor.vocabulary.pad)
    return drawn

  def on_log(step: int, _: object) -> dict[str, float]:
    if not curve:
      return skipped(step)
    is_checkpoint = step % config.save_every == 0 or step == config.steps
    return skipped(step) | curve.cost() | (curve.score(trainer.model) if is_checkpoint else {})

  with contextlib.closing(stream):
    trainer.fit(
      source,
      config.steps,
      validation=validation,
      keep_last=config.keep_last,
      on_log=on_log,
      on_checkpoint=lambda step, model: observe and observe(step, config.steps, model),
    )
  return list(causes)


def _damage(folder: epath.Path, own: store.Replacements) -> str | None:
  """Why a saved model does not open. Chameleon's weights are too large to load a second time."""
  try:
    if store.is_small(index := store.read_index(folder)):
      store.read(folder, own=own)
    else:
      read_origin(folder, None, index.get("vqgan"))
  except (ValueError, OSError) as error:
    return str(error)
  return None


def adapted(base: Model, corpus: Corpus, config: TrainConfig) -> Model:
  """Checks that `base` suits the corpus, and gives it the corpus's task and an adapter."""
  base = _with_data_record(base, corpus)
  if base.origin is None:
    return _continued(base, corpus, config)
  if base.task:
    for source in corpus.sources:
      base.with_task(source.task)  # Raises if it is for another.
  processor = base.with_method(*config.method_and_context()).processor
  templates = {**processor.templates, **small_model.templates_of(corpus, config.number_steps)}
  images, is_free = processor.images, any(each.is_free_form for each in templates.values())
  if isinstance(images, VQGAN) and (config.picture_side or (is_free and not images.keeps_shape)):
    images = images.fitted_to((side := config.picture_side or images.resizing.crop, side))
  processor = dataclasses.replace(
    processor,
    task=corpus.task,
    template=templates[corpus.task],
    templates=templates if len(templates) > 1 else {},
    images=images,
  )
  model = dataclasses.replace(base, task=corpus.task, frames=corpus.frames, processor=processor)
  if model.network.adapter and config.full_finetune:
    raise ValueError("to fine-tune an adapted model in full, merge it first with mvot convert")
  return with_adapter(model, config)


def _continued(base: Model, corpus: Corpus, config: TrainConfig) -> Model:
  """A small model keeps its tokenizers, which may not take the corpus's pictures."""
  model = base
  for source in corpus.sources[::-1]:
    for frame in (frame for problem in source.sample(0, 1) for frame in problem.frames[:1]):
      base.processor.images.encode_frame(base.processor.fit(frame))
    model = model.with_task(source.task, source.wording)
  if any(source.frames == "given" for source in corpus.sources):
    model = dataclasses.replace(model, processor=model.processor.with_inexact_codes())
  model = model.with_method(*config.method_and_context())
  methods.check_can_learn(*((x.processor.method, x.processor.context) for x in (base, model)))
  return dataclasses.replace(model, frames="" if base.processor.templates else corpus.frames)


def with_adapter(model: Model, config: TrainConfig) -> Model:
  adapter = model.network.adapter
  if adapter and adapter.trains_head and config.image_rows_only:
    raise ValueError(
      "this model's adapter trains the whole head, so it cannot go on with only the image rows. "
      "Merge it first with mvot convert, or give --preset=anole-7b"
    )
  if adapter or config.full_finetune:
    return model
  return model.with_lora(
    config.lora_rank,
    alpha=config.lora_alpha,
    dropout=config.lora_dropout,
    targets=config.lora_targets,
    train_head="images" if config.train_head and config.image_rows_only else config.train_head,
    seed=config.seed,
  )
