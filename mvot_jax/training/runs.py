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
from mvot_jax.data.lengths import SHORTENING_ADVICE, Length
from mvot_jax.data.source import Source, source_tasks
from mvot_jax.io import hosts, outputs, plugins
from mvot_jax.model import sharding
from mvot_jax.scoring.evaluate import evaluate
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import Batch
from mvot_jax.splits import SplitRules, spread
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import ImageTokenizer, codebook_digest
from mvot_jax.tokenizers.vqgan import vqgan_of
from mvot_jax.training import new_model
from mvot_jax.training.checkpoints import has_checkpoint
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.log import Logger, record_before_training
from mvot_jax.training.loss import describe, mvot_loss
from mvot_jax.training.provenance import Provenance, users_code
from mvot_jax.training.stepper import make_optimizer
from mvot_jax.training.trainer import CHECKPOINTS, MODEL, OUTPUTS, Trainer, WholeSettings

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
    **config.identity(),
  }
  settings |= {
    "base": base and base.fingerprint,
    "wording": dataclasses.asdict(source.task.wording),
  }
  settings |= split_settings(out)
  if image_tokenizer is not None:
    settings["image_tokenizer"] = codebook_digest(image_tokenizer)
  outputs.check_free(out, "train", settings, OUTPUTS)
  own_loss = plugins.resolve(config.supervised.loss, "loss") or None
  code = Provenance(out, users_code(source.task, *own) | {"loss": own_loss})
  if store.holds_model(out / MODEL) or has_checkpoint(out / CHECKPOINTS / "steps"):
    code.check()
  if store.holds_model(out / MODEL):
    if not (damage := _damage(out / MODEL)):
      return
    if not has_checkpoint(out / CHECKPOINTS / "steps"):
      raise ValueError(f"{damage}; with no checkpoint left, delete {out / MODEL} to train again")
    tell(f"The model is damaged, and will be rebuilt from the checkpoint: {damage}")
  mesh = sharding.make_mesh(config.mesh_spec)
  start = out / CHECKPOINTS / "start"  # A resumed run must have the very same tokenizers.
  if is_new := base is None and not store.holds_model(start):
    model = new_model.for_source(source, config, own)
  else:
    model = adapted(base or load(start, **own._asdict()), source, config)
  model = dataclasses.replace(model, processor=lengths.with_longest_text(model.processor, source))
  model = new_model.with_training_priors(model, config, source)

  check(model)

  processor, positions = model.processor, model.network.config.max_position_embeddings
  measured = lengths.check_source(source, processor, positions)
  cache = None
  # A small model's is quicker one by one.
  if processor.images.is_neural and model.backbone.is_pretrained:
    cache = CodeCache(processor.images, mesh, out / _CODES if source.stored else None)
  own_rows = sharding.local_rows(mesh, config.rows.batch_size)
  batches = Batches(source, processor, config.rows, config.seed, own_rows, cache, positions)
  tell(summarize(source, measured, model))
  if not cache:
    batches.encode_all()
  config = config.with_budget_as_steps(batches.rows_per_epoch, batches.tokens_per_row)
  validation = batches.validation(config.supervised.validation_rows) if config.loop.steps else []
  model = _with_data_record(model, source)
  model = model.with_remat(donate=True) if config.loop.remat else model
  loss = own_loss or mvot_loss(model, **config.supervised.paper_loss.flags())
  if scale := describe(loss):
    tell(scale)
  trainer = Trainer(
    model,
    loss,
    make_optimizer(config.optimization, config.loop.steps),
    out,
    settings=WholeSettings(settings, code),
    logger=logger,
    **trainer_options(config),
  )
  if hosts.is_first():
    on_claim()
  if is_new:
    store.write(model, start)
  del model  # Or its first weights would stay on the devices throughout.
  if trainer.data_log.has_gap:
    _read_again(source, config, trainer)
    trainer.data_log.has_gap = False
  trainer.data_log.follow(source.record)
  scored = [spread(part.validation, config.supervised.curve_problems) for part in source.parts]
  curve = Curve(list(filter(None, scored)), trainer.model.history) if any(scored) else None
  causes = _fit(trainer, batches, validation, config, observe, out, curve)
  if skipped := sum(line.get("skipped", 0) for line in trainer.model.history):
    cause = next((f", such as: {cause}" for cause in causes), "")
    tell(source.describe_skips(skipped, out / SKIPPED) + cause)


def trainer_options(config: TrainConfig) -> dict[str, Any]:
  """Returns the arguments that `Trainer` and `GRPOTrainer` take from a command's settings."""
  loop = config.loop.flags()
  del loop["steps"], loop["remat"]
  return loop | {
    "mesh": config.mesh_spec,
    "batch_size": config.rows.batch_size,
    "seed": config.seed,
  }


def _with_data_record(model: Model, source: Source) -> Model:
  return dataclasses.replace(model, data_record=record_before_training(model) | source.record())


def _read_again(source: Source, config: TrainConfig, trainer: Trainer) -> None:
  """Draws the rows of the steps that an earlier release made, so that a stream records them."""
  if not any(part.streamed_rows for part in source.parts):
    return
  skipped = sum(line.get("skipped", 0) for line in trainer.model.history)
  batches = trainer.steps_done * config.supervised.accumulate + _BATCHES_AHEAD
  count = batches * config.rows.batch_size + int(skipped)
  count = min(count, source.streamed_rows or count)
  rows = itertools.islice(source.read(np.random.default_rng(config.seed)), count)
  for _ in tqdm(rows, "recording the rows so far", count, leave=False, disable=None):
    pass


def _fit(
  trainer: Trainer,
  batches: Batches,
  validation: list[Batch],
  config: TrainConfig,
  observe: Observer | None,
  out: epath.Path,
  curve: "Curve | None",
) -> list[str]:
  """Returns the different causes for which problems were skipped."""
  listed = out / SKIPPED
  causes = dict.fromkeys(listed.read_text().splitlines() if listed.exists() else ())
  logged = trainer.steps_done * config.supervised.accumulate
  stream = batches.stream(range(logged, config.loop.steps * config.supervised.accumulate))

  def skipped(step: int) -> dict[str, float]:
    nonlocal logged
    since, logged = logged, step * config.supervised.accumulate
    new = [cause for number in range(since, logged) for cause in batches.skipped.pop(number, ())]
    known = len(causes)
    causes.update(dict.fromkeys(" ".join(cause.splitlines()) for cause in new))
    if len(causes) > known and hosts.is_first():
      listed.write_text("".join(f"{cause}\n" for cause in causes))
    return {"skipped": len(new)} if new else {}

  def draw(_: int, model: Model) -> list[Batch]:
    drawn = [batch for _, batch in itertools.islice(stream, config.supervised.accumulate)]
    if curve:
      curve.count(drawn, model.processor.vocabulary.pad)
    return drawn

  def on_log(step: int, _: object) -> dict[str, float]:
    if not curve:
      return skipped(step)
    is_checkpoint = step % config.loop.save_every == 0 or step == config.loop.steps
    return skipped(step) | curve.cost() | (curve.score(trainer.model) if is_checkpoint else {})

  with contextlib.closing(stream):
    trainer.fit(
      draw,
      config.loop.steps,
      validation=validation,
      keep_last=config.supervised.keep_last,
      on_log=on_log,
      on_checkpoint=lambda step, model: observe and observe(step, config.loop.steps, model),
    )
  return list(causes)


def _damage(folder: epath.Path) -> str | None:
  """Says why a saved model does not open, or returns None if it does."""
  try:
    backbone, index = store.open_backbone(ModelFiles(folder))
    backbone.check_files(index)
  except (ValueError, OSError) as error:
    return str(error)
  return None


def adapted(base: Model, source: Source, config: TrainConfig) -> Model:
  """Checks that `base` suits the source, and gives it the source's tasks and an adapter."""
  base = _with_data_record(base, source)
  if not base.backbone.is_pretrained:
    return _continued(base, source, config)
  if base.task:
    for part in source.parts:
      base.with_task(part.task)  # Raises if it is for another.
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


def _continued(base: Model, source: Source, config: TrainConfig) -> Model:
  """Sets a small model up for more training. Its tokenizers stay, and must take the new images."""
  model = base
  for part in source.parts[::-1]:
    for frame in (frame for problem in part.sample(0, 1) for frame in problem.frames[:1]):
      base.processor.images.encode_frame(frame)
    model = model.with_task(part.task, part.task.wording)
  if any(part.art == "given" for part in source.parts):
    model = dataclasses.replace(model, processor=model.processor.for_noisy_files())
  model = model.with_method(*config.reasoning.resolve())
  methods.check_can_learn(*((x.processor.method, x.processor.context) for x in (base, model)))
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


class Curve:
  """Counts what training costs, from where `history` ends. The scoring itself is left out."""

  def __init__(self, problems: Sequence[Sequence[Problem]], history: Sequence[Mapping[str, Any]]):
    """`problems` has a list for each task."""
    last = {key: value for line in history for key, value in line.items()}
    self._problems, self._tokens = problems, last.get("tokens", 0)
    self._start = time.process_time() - last.get("cpu_seconds", 0)

  def count(self, batches: Sequence[Batch], pad: int) -> None:
    self._tokens += sum(int(np.count_nonzero(batch.tokens != pad)) for batch in batches)

  def cost(self) -> dict[str, float]:
    return {"tokens": self._tokens, "cpu_seconds": round(time.process_time() - self._start, 2)}

  def score(self, model: Model) -> dict[str, float]:
    before = time.process_time()
    # The curve of a model that is trained further must keep all of its validation problems.
    scores = [evaluate(model, problems, include_trained=True) for problems in self._problems]
    accuracy = np.mean([each["accuracy"] for each in scores])
    self._start += time.process_time() - before
    return {"validation_accuracy": float(accuracy)}


SKIPPED = "skipped.txt"
_NAMED_ROWS = 5


def summarize(source: Source, lengths: Sequence[Length], model: Model) -> str:
  """`lengths` are those of the training examples, or of the first fresh ones."""
  steps, network = [length.steps for length in lengths], model.network
  pictures = sum(length.images for length in lengths)
  counts = f"{len(lengths):,} examples with {sum(steps):,} steps and {pictures:,} pictures"
  data = source.describe(counts)
  positions = _range([length.positions for length in lengths])
  too_long = _too_long(lengths, network.config.max_position_embeddings)
  report = f"{source.report}\n" if source.report else ""
  trained = _count(model.params)
  weights = _count(nnx.state(network.transformer(), nnx.Param))
  return (
    f"{report}Data: {data}; {len(source.validation):,} more examples for validation.\n"
    f"Lengths: {_range(steps)} steps; {positions} tokens in the longest context, of the "
    f"model's {network.config.max_position_embeddings:,} positions.\n{too_long}"
    f"Weights: {trained:,} trainable of {weights:,} ({trained / weights:.1%})."
  )


def _too_long(lengths: Sequence[Length], positions: int) -> str:
  if not (rows := [length for length in lengths if length.place]):
    return ""
  over = [f"  {x.place} needs {x.positions:,}\n" for x in rows if x.positions > positions]
  found = f"Too long: {len(over):,} of the {len(rows):,} rows measured."
  fate = f"Any step that does not fit is skipped, and its row is listed in {SKIPPED}"
  return f"{found} {fate}{f'; {SHORTENING_ADVICE}' * bool(over)}.\n{''.join(over[:_NAMED_ROWS])}"


def _range(values: Sequence[int]) -> str:
  return f"{min(values):,} to {max(values):,} (median {np.median(values):,.0f})"


def _count(state: nnx.State) -> int:
  return sum(weight.size for weight in jax.tree.leaves(state))
