"""A command's training run: from a source and a config to a folder, by way of a `Trainer`."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx
from tqdm.auto import tqdm

from mvot_jax.api import Model, load
from mvot_jax.backbones.base import ModelFiles
from mvot_jax.checkpoints import store
from mvot_jax.data import lengths
from mvot_jax.data.batches import Batches
from mvot_jax.data.code_cache import CodeCache
from mvot_jax.data.lengths import Length
from mvot_jax.data.source import Source, source_tasks
from mvot_jax.io import hosts, outputs, plugins
from mvot_jax.model import sharding
from mvot_jax.model.config import GridConfig
from mvot_jax.scoring.evaluate import evaluate
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import Batch
from mvot_jax.splits import spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import ImageTokenizer, codebook_digest
from mvot_jax.tokenizers.vqgan import vqgan_of
from mvot_jax.training import new_model
from mvot_jax.training.checkpoints import latest_step
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.log import Logger, record_before_training
from mvot_jax.training.loss import describe_scale, mvot_loss
from mvot_jax.training.provenance import (
  CHECKPOINTS,
  MODEL,
  OUTPUTS,
  STEPS,
  Provenance,
  StoredRun,
  settings_to_store,
  users_code,
)
from mvot_jax.training.stepper import make_optimizer
from mvot_jax.training.trainer import Trainer

_CODES, _SKIPPED = "codes", "skipped.txt"
_BATCHES_AHEAD = 16  # A step takes its rows from those of so many batches.
_NAMED_ROWS = 5  # The summary names at most this many of the rows that are too long.

Observer = Callable[[int, int, Model], None]  # Gets a step, the last step, and the model by then.


def train(
  source: Source,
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
  own = store.Replacements(*config.reasoning.resolve(), image_tokenizer)
  settings = {
    "task": source.task.name,
    "frames": source.art,
    **source.identity,
    **settings_to_store(config),
    "base": base.fingerprint if base else None,
    "wording": dataclasses.asdict(source.task.wording),
    **StoredRun.read(out).split_setting,
  }
  if image_tokenizer is not None:
    settings["image_tokenizer"] = codebook_digest(image_tokenizer)
  outputs.check_free(out, "train", settings, OUTPUTS)
  own_loss = plugins.resolve(config.supervised.loss, "loss") or None
  provenance = Provenance(out, users_code(source.task, *own) | {"loss": own_loss})
  if store.holds_model(out / MODEL) or latest_step(out / STEPS):
    provenance.check()
  if _is_finished(out, tell):
    return

  mesh = sharding.make_mesh(config.mesh_spec)
  start = out / CHECKPOINTS / "start"  # A resumed run must have the very same tokenizers.
  has_start = store.holds_model(start)
  is_new = not has_start and (base is None or not base.processor.vocabulary.num_codes)
  model = first_model(base, source, config, own, start if has_start else None)
  model = dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, source))
  if config.rows.reveal_share and isinstance(model.network.config, GridConfig):
    raise ValueError("reveal_share is for a model with no window; train one with --window=0")
  model = new_model.with_training_priors(model, config, source)
  check(model)

  processor, positions = model.processor, model.network.config.max_position_embeddings
  measured = lengths.check_source(source, processor, positions)
  cache = None
  # A small model's tokenizer is quicker on one image at a time, and so needs no cache.
  if processor.images.is_neural and model.backbone.is_pretrained:
    cache = CodeCache(processor.images, mesh, out / _CODES if source.stored else None)
  own_rows = sharding.local_rows(mesh, config.rows.batch_size)
  saves_tokens = bool(model.network.config.new_tokens)
  batches = Batches(
    source, processor, config.rows, config.seed, own_rows, cache, positions, saves_tokens
  )
  tell(summarize(source, measured, model))
  if not cache:
    batches.encode_all()
  config = config.with_budget_as_steps(batches.rows_per_epoch, batches.tokens_per_row)
  validation = batches.validation(config.supervised.validation_rows) if config.loop.steps else []

  model = _with_data_record(model, source)
  if config.loop.remat:
    model = model.with_remat(donate=True)
  loss = own_loss or mvot_loss(model, **config.supervised.paper_loss.flags())
  if scale := describe_scale(loss):
    tell(scale)
  optimizer = make_optimizer(config.optimization, config.loop.steps)
  options = trainer_options(config) | {"settings": settings, "logger": logger}
  trainer = _CommandTrainer(provenance, model, loss, optimizer, out, **options)
  if hosts.is_first():
    on_claim()
  if is_new:
    store.write(model, start)
  del model  # Otherwise its first weights would stay on the devices throughout.
  if trainer.data_log.has_gap:
    _record_earlier_rows(source, config, trainer)
  trainer.data_log.follow(source.record)

  causes = _fit(trainer, source, batches, validation, config, observe, out)
  if skipped := _count_skipped(trainer):
    example = f", such as: {causes[0]}" if causes else ""
    tell(source.describe_skips(skipped, out / _SKIPPED) + example)


def first_model(
  base: Model | None,
  source: Source,
  config: TrainConfig,
  own: store.Replacements,
  start: epath.Path | None = None,
) -> Model:
  """Returns the model that a run starts from: a new small one, or `base` made ready to train.

  `start` is where a run that learned its tokenizers stored its first model, if it has begun.
  """
  if base is None and start:
    return prepare_base(load(start, **own._asdict()), source, config)
  if base is None:
    return new_model.for_source(source, config, own)
  if base.processor.vocabulary.num_codes:
    return prepare_base(base, source, config)
  tiles = None
  if start and own.image_tokenizer is None:
    tiles = store.read_processor(ModelFiles(start), own).images
  return with_adapter(new_model.with_image_tokens(base, source, config, own, tiles), config)


def trainer_options(config: TrainConfig) -> dict[str, Any]:
  """Returns the arguments that `Trainer` and `GRPOTrainer` take from a command's settings."""
  options = config.loop.flags()
  del options["steps"], options["remat"]
  options.update(mesh=config.mesh_spec, batch_size=config.rows.batch_size, seed=config.seed)
  return options


class _CommandTrainer(Trainer):
  """A `Trainer` whose folder knows the run by the command's settings and provenance alone.

  The command takes the provenance before it has a model, and before any of the user's code runs.
  """

  def __init__(self, provenance: Provenance, *arguments: Any, **options: Any):
    self._command_provenance = provenance
    super().__init__(*arguments, **options)

  def _run_settings(self, given: Mapping[str, Any], *_: object) -> Mapping[str, Any]:
    """Returns the command's settings unchanged, since they already identify the run."""
    return given

  def _make_provenance(self, *_: object) -> Provenance:
    """Returns the provenance that the command took earlier, and ignores the arguments."""
    return self._command_provenance

  def _check_data(self, data: Mapping[str, object], steps: int) -> None:
    """Does nothing, since the command's settings hold a digest of its data."""


def _is_finished(out: epath.Path, tell: Callable[[str], None]) -> bool:
  """Returns whether the folder holds a sound model. Raises if a damaged one cannot be rebuilt."""
  if not store.holds_model(out / MODEL):
    return False
  try:
    backbone, index = store.open_backbone(ModelFiles(out / MODEL))
    backbone.check_files(index)
  except (ValueError, OSError) as damage:
    if not latest_step(out / STEPS):
      advice = f"with no checkpoint left, delete {out / MODEL} to train again"
      raise ValueError(f"{damage}; {advice}") from None
    tell(f"The model is damaged, and will be rebuilt from the checkpoint: {damage}")
    return False
  return True


def _with_data_record(model: Model, source: Source) -> Model:
  return dataclasses.replace(model, data_record=record_before_training(model) | source.record())


def _count_skipped(trainer: Trainer) -> int:
  return sum(line.get("skipped", 0) for line in trainer.model.history)


def _record_earlier_rows(source: Source, config: TrainConfig, trainer: Trainer) -> None:
  """Rereads the rows that an earlier release trained on, so that a stream records them."""
  if any(part.streamed_rows for part in source.parts):
    batches = trainer.steps_done * config.supervised.accumulate + _BATCHES_AHEAD
    count = batches * config.rows.batch_size + int(_count_skipped(trainer))
    count = min(count, source.streamed_rows or count)
    rows = itertools.islice(source.read(np.random.default_rng(config.seed)), count)
    for _ in tqdm(rows, "recording the rows so far", count, leave=False, disable=None):
      pass
  trainer.data_log.has_gap = False


def _fit(
  trainer: Trainer,
  source: Source,
  batches: Batches,
  validation: list[Batch],
  config: TrainConfig,
  observe: Observer | None,
  out: epath.Path,
) -> list[str]:
  """Trains on the batches, and returns the different causes for which problems were skipped."""
  steps, accumulate = config.loop.steps, config.supervised.accumulate
  scored = [spread(part.validation, config.supervised.curve_problems) for part in source.parts]
  curve = _Curve(list(filter(None, scored)), trainer.model.history) if any(scored) else None
  path = out / _SKIPPED
  causes = dict.fromkeys(path.read_text().splitlines() if path.exists() else ())
  logged_batches = trainer.steps_done * accumulate
  stream = batches.stream(range(logged_batches, steps * accumulate))

  def draw(_: int, model: Model) -> list[Batch]:
    drawn = [batch for _, batch in itertools.islice(stream, accumulate)]
    if curve:
      curve.count_tokens(drawn, model.processor.vocabulary.pad)
    return drawn

  def record_skips(step: int) -> dict[str, float]:
    nonlocal logged_batches
    numbers = range(logged_batches, step * accumulate)
    logged_batches = numbers.stop
    new = [cause for number in numbers for cause in batches.skipped.pop(number, ())]
    known = len(causes)
    causes.update(dict.fromkeys(" ".join(cause.splitlines()) for cause in new))
    if len(causes) > known and hosts.is_first():
      path.write_text("".join(f"{cause}\n" for cause in causes))
    return {"skipped": len(new)} if new else {}

  def on_log(step: int, _: object) -> dict[str, float]:
    metrics = record_skips(step)
    if curve:
      metrics |= curve.cost()
      if step % config.loop.save_every == 0 or step == steps:
        metrics |= curve.score(trainer.model)
    return metrics

  with contextlib.closing(stream):
    trainer.fit(
      draw,
      steps,
      validation=validation,
      keep_last=config.supervised.keep_last,
      on_log=on_log,
      on_checkpoint=lambda step, model: observe(step, steps, model) if observe else None,
    )
  return list(causes)


class _Curve:
  """Accuracy against the cost of training, which `--curve_problems` adds to the log.

  Args:
    problems: A list of validation problems for each task.
    history: The log so far. The cost is counted on from its last line.
  """

  def __init__(self, problems: Sequence[Sequence[Problem]], history: Sequence[Mapping[str, Any]]):
    last = {key: value for line in history for key, value in line.items()}
    self._problems, self._tokens = problems, last.get("tokens", 0)
    self._start = time.process_time() - last.get("cpu_seconds", 0)

  def count_tokens(self, batches: Sequence[Batch], pad: int) -> None:
    """Adds the batches' tokens to the cost, without their padding."""
    self._tokens += sum(int(np.count_nonzero(batch.tokens != pad)) for batch in batches)

  def cost(self) -> dict[str, float]:
    """Returns the tokens and the CPU time that training has taken so far."""
    return {"tokens": self._tokens, "cpu_seconds": round(time.process_time() - self._start, 2)}

  def score(self, model: Model) -> dict[str, float]:
    """Returns the mean of the tasks' accuracies. The time for this is left out of the cost."""
    before = time.process_time()
    # The curve of a model that is trained further must keep all of its validation problems.
    scores = [evaluate(model, problems, include_trained=True) for problems in self._problems]
    self._start += time.process_time() - before
    return {"validation_accuracy": float(np.mean([each["accuracy"] for each in scores]))}


def prepare_base(base: Model, source: Source, config: TrainConfig) -> Model:
  """Checks that `base` suits the source, and gives it the source's tasks and an adapter."""
  base = _with_data_record(base, source).with_draw(config.reasoning.draw)
  if not base.backbone.is_pretrained:
    return _prepare_small_base(base, source, config)
  if base.task:
    for part in source.parts:
      base.with_task(part.task)  # This raises if the model is for another task.
  processor = base.with_method(*config.reasoning.resolve()).processor
  processor = processor.with_tasks(source_tasks(source, config.inputs.number_steps))
  images, side = processor.images, config.inputs.picture_side
  if images.is_neural and (side or (processor.has_free_form and not images.keeps_shape)):
    vqgan = vqgan_of(images)
    processor = dataclasses.replace(processor, images=vqgan.letterboxed((side or vqgan.side,) * 2))
  model = dataclasses.replace(base, frames=source.art, processor=processor)
  if model.network.adapter and config.tuning.full_finetune:
    raise ValueError("to fine-tune an adapted model in full, merge it first with mvot convert")
  return with_adapter(model, config)


def _prepare_small_base(base: Model, source: Source, config: TrainConfig) -> Model:
  """Sets a small model up for more training. Its tokenizers stay, and must take the new images."""
  model = base
  for part in source.parts[::-1]:
    for problem in part.sample(0, 1):
      if problem.frames:
        base.processor.images.encode_frame(problem.frames[0])  # This raises if it is unfamiliar.
    model = model.with_task(part.task, part.task.wording)
  if any(part.art == "given" for part in source.parts):
    model = dataclasses.replace(model, processor=model.processor.for_noisy_files())
  model = model.with_method(*config.reasoning.resolve())
  old, new = base.processor, model.processor
  methods.check_can_learn((old.method, old.context), (new.method, new.context))
  return dataclasses.replace(model, frames="" if len(base.tasks) > 1 else source.art)


def with_adapter(model: Model, config: TrainConfig) -> Model:
  """Returns the model with a new adapter, unless it has one or is to be trained in full."""
  adapter, new = model.network.adapter, config.adapter
  if adapter and adapter.trains_head and new.image_rows_only:
    raise ValueError(
      "this model's adapter trains the whole head, so it cannot go on with only the image rows. "
      "Merge it first with mvot convert, or give --preset=anole-7b"
    )
  if adapter or config.tuning.full_finetune:
    return model
  return model.with_lora(
    new.lora_rank,
    alpha=new.lora_alpha,
    dropout=new.lora_dropout,
    targets=new.lora_targets,
    train_head="images" if new.train_head and new.image_rows_only else new.train_head,
    seed=config.seed,
  )


def summarize(source: Source, measured: Sequence[Length], model: Model) -> str:
  """Returns a few lines on the data and the weights that a run is about to train.

  `measured` has the lengths of the training examples, or of a sample of fresh ones.
  """
  steps = [length.steps for length in measured]
  images = sum(length.images for length in measured)
  data = source.describe(
    f"{len(measured):,} examples with {sum(steps):,} steps and {images:,} pictures"
  )
  needed = _describe_range([length.positions for length in measured])
  positions = model.network.config.max_position_embeddings
  trained = _count_weights(model.params)
  weights = _count_weights(nnx.state(model.network.transformer(), nnx.Param))
  lines = [
    source.report,
    f"Data: {data}; {len(source.validation):,} more examples for validation.",
    f"Lengths: {_describe_range(steps)} steps; {needed} tokens in the longest context, of the "
    f"model's {positions:,} positions.",
    *_describe_long_rows(measured, positions),
    f"Weights: {trained:,} trainable of {weights:,} ({trained / weights:.1%}).",
  ]
  return "\n".join(line for line in lines if line)


def _describe_long_rows(measured: Sequence[Length], positions: int) -> list[str]:
  """Returns lines on the rows of a file that need more positions than the model has."""
  rows = [length for length in measured if length.place]
  if not rows:
    return []
  too_long = [f"  {x.place} needs {x.positions:,}" for x in rows if x.positions > positions]
  count = f"Too long: {len(too_long):,} of the {len(rows):,} rows measured."
  advice = f"Any step that does not fit is skipped, and its row is listed in {_SKIPPED}"
  if too_long:
    advice += f"; {lengths.SHORTENING_ADVICE}"
  return [f"{count} {advice}.", *too_long[:_NAMED_ROWS]]


def _describe_range(values: Sequence[int]) -> str:
  return f"{min(values):,} to {max(values):,} (median {np.median(values):,.0f})"


def _count_weights(state: nnx.State) -> int:
  return sum(weight.size for weight in jax.tree.leaves(state))
