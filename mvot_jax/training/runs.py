"""A command's training run: from a corpus and a config to a folder, by way of a `Trainer`."""

import contextlib
import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.api import Model, load
from mvot_jax.data import lengths
from mvot_jax.data.batches import Batches
from mvot_jax.data.code_cache import CodeCache
from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import plugins
from mvot_jax.model import sharding
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import Batch
from mvot_jax.tokenizers.interface import ImageTokenizer
from mvot_jax.tokenizers.plain import PlainTokenizer
from mvot_jax.tokenizers.vqgan import VQGAN
from mvot_jax.training import small_model
from mvot_jax.training.checkpoints import has_checkpoint
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.loss import LossConfig, mvot_loss
from mvot_jax.training.optimizer import make_optimizer
from mvot_jax.training.summary import summarize
from mvot_jax.training.trainer import CHECKPOINTS, MODEL, OUTPUTS, Trainer, WholeSettings
from mvot_jax.weights import store
from mvot_jax.weights.origin import read_origin

_CODES = "codes"

Observer = Callable[[int, int, Model], None]  # Gets a step, the last step, and the model by then.


def train(
  corpus: Corpus,
  config: TrainConfig,
  out: epath.Path,
  base: Model | None = None,
  observe: Observer | None = None,
  on_claim: Callable[[], None] = lambda: None,
  tell: Callable[[str], None] = lambda _: None,
  image_tokenizer: ImageTokenizer | None = None,
) -> None:
  """Trains a new model, or `base` further. The same call resumes an unfinished run.

  `out / "model"` gets the checkpoint with the lowest validation loss. `base` is used up: its
  weights are taken over, not copied. `observe` is called just before each checkpoint is saved,
  and `on_claim` once the folder is known to be this run's. `tell` gets what a user should read.
  """
  own = store.Replacements(*config.method_and_context(), image_tokenizer)
  settings = {"task": corpus.task, "frames": corpus.frames, **corpus.identity, **config.identity()}
  settings |= {"base": base and base.fingerprint, "wording": dataclasses.asdict(corpus.wording)}
  if image_tokenizer is not None:
    settings["image_tokenizer"] = PlainTokenizer(image_tokenizer, (0, 0)).settings()["codebook"]
  outputs.check_free(out, "train", settings, OUTPUTS)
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

  processor, positions = model.processor, model.network.config.max_position_embeddings
  measured = lengths.check_corpus(corpus, processor, positions)
  images, folder = processor.images, None if callable(corpus.train) else out / _CODES
  cache = CodeCache(images, mesh, folder) if isinstance(images, VQGAN) else None
  own_rows = sharding.own_rows(mesh, config.batch_size)
  batches = Batches(corpus, processor, config, config.seed, own_rows, cache, positions)
  tell(summarize(corpus, measured, model))
  if not cache:
    batches.encode_all()
  config = config.with_budget_as_steps(batches.rows_in_an_epoch, batches.tokens_in_a_row)
  validation = batches.validation(config.validation_rows) if config.steps else []
  shared = ("batch_size", "micro_batch", "attention", "seed", "log_every", "save_every")
  trainer = Trainer(
    model := model.with_remat(donate=True) if config.remat else model,
    plugins.resolve(config.loss, "loss") or mvot_loss(model, **config.of(LossConfig)),
    make_optimizer(config, config.steps),
    out,
    mesh=config.mesh_spec(),
    settings=WholeSettings(settings),
    **{name: getattr(config, name) for name in shared},
  )
  if hosts.is_first():
    on_claim()
  if is_new:
    store.write(model, start)
  model = _fit(trainer, batches, validation, config, observe)
  if skipped := sum(line.get("skipped", 0) for line in model.history):
    cause = next((f", such as: {causes[0]}" for causes in batches.skipped.values() if causes), "")
    tell(f"{skipped:,} fresh problems did not fit the model and were skipped{cause}")


def _fit(
  trainer: Trainer,
  batches: Batches,
  validation: list[Batch],
  config: TrainConfig,
  observe: Observer | None,
) -> Model:
  logged = trainer.steps_done * config.accumulate
  stream = batches.stream(range(logged, config.steps * config.accumulate))

  def skipped(step: int, _: object) -> dict[str, float]:
    nonlocal logged
    since, logged = logged, step * config.accumulate
    count = sum(len(batches.skipped.get(number, ())) for number in range(since, logged))
    return {"skipped": count} if count else {}

  with contextlib.closing(stream):
    return trainer.fit(
      lambda *_: [batch for _, batch in itertools.islice(stream, config.accumulate)],
      config.steps,
      validation=validation,
      on_log=skipped,
      on_checkpoint=lambda step, model: observe and observe(step, config.steps, model),
    )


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
  if base.origin is None:  # A VQGAN takes any picture.
    base.processor.images.encode_frame(next(corpus.shuffled(np.random.default_rng(0))).frames[0])
  base = dataclasses.replace(base.with_task(corpus.task, corpus.wording), frames=corpus.frames)
  model = base.with_method(*config.method_and_context())
  if base.origin is None:
    methods.check_can_learn(*((x.processor.method, x.processor.context) for x in (base, model)))
    return model
  template = dataclasses.replace(
    model.processor.template, numbered=config.number_steps, max_actions=corpus.max_actions
  )
  processor = dataclasses.replace(model.processor, template=template)
  model = dataclasses.replace(model, processor=processor)
  if model.network.adapter and config.full_finetune:
    raise ValueError("to fine-tune an adapted model in full, merge it first with mvot convert")
  return with_adapter(model, config)


def with_adapter(model: Model, config: TrainConfig) -> Model:
  if model.network.adapter or config.full_finetune:
    return model
  return model.with_lora(
    config.lora_rank,
    alpha=config.lora_alpha,
    dropout=config.lora_dropout,
    targets=config.lora_targets,
    train_head=config.train_head,
    seed=config.seed,
  )
