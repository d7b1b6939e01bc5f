"""The training loop."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np
from etils import epath
from flax import nnx

from mvot_jax import hosts, outputs
from mvot_jax.api import Model
from mvot_jax.data import lengths
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.code_cache import CodeCache
from mvot_jax.data.corpus import Corpus
from mvot_jax.environments import tasks
from mvot_jax.model import lora, sharding
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.rows import Batch
from mvot_jax.tokenizers.vqgan import VQGAN
from mvot_jax.training import log
from mvot_jax.training.checkpoints import Checkpoints, has_checkpoint
from mvot_jax.training.config import TrainConfig
from mvot_jax.training.loss import codebook_distances
from mvot_jax.training.new_model import new_model
from mvot_jax.training.stepper import Figures, Stepper, means, prepare
from mvot_jax.training.summary import summarize
from mvot_jax.weights import store
from mvot_jax.weights.origin import read_origin

MODEL, _CHECKPOINTS, _CODES = "model", "checkpoints", "codes"
_OUTPUTS = (MODEL, _CHECKPOINTS, log.FILE, log.TENSORBOARD, store.INDEX)

Observer = Callable[[int, int, Model], None]  # Gets a step, the last step, and the model by then.


def train(
  corpus: Corpus,
  config: TrainConfig,
  out: epath.Path,
  base: Model | None = None,
  observe: Observer | None = None,
  on_claim: Callable[[], None] = lambda: None,
  tell: Callable[[str], None] = lambda _: None,
) -> None:
  """Trains a new model, or `base` further. The same call resumes an unfinished run.

  `out / "model"` gets the checkpoint with the lowest validation loss. `base` is used up: its
  weights are taken over, not copied. `observe` is called just before each checkpoint is saved,
  and `on_claim` once the folder is known to be this run's. `tell` gets what a user should read.
  """
  settings = {"task": corpus.task, "frames": corpus.frames, **corpus.identity, **config.identity()}
  settings |= {"base": base and base._fingerprint, "wording": dataclasses.asdict(corpus.wording)}
  outputs.check_free(out, "train", settings, _OUTPUTS)
  if store.holds_model(out / MODEL):
    if not (damage := _damage(out / MODEL)):
      return
    if not has_checkpoint(out / _CHECKPOINTS / "steps"):
      raise ValueError(f"{damage}; with no checkpoint left, delete {out / MODEL} to train again")
    tell(f"The model is damaged, and will be rebuilt from the checkpoint: {damage}")
  mesh = sharding.make_mesh(config.mesh_spec())
  start = out / _CHECKPOINTS / "start"  # A resumed run must have the very same tokenizers.
  is_new = base is None and not store.holds_model(start)
  model = (
    new_model(corpus, config) if is_new else _adapted(base or store.load(start), corpus, config)
  )
  if tasks.is_users_own(corpus.task):
    model = dataclasses.replace(
      model, _processor=lengths.with_longest_text(model._processor, corpus)
    )

  positions = model._transformer.config.max_position_embeddings
  measured = lengths.check_corpus(corpus, model._processor, positions)
  rows = RowSettings(**{f.name: getattr(config, f.name) for f in dataclasses.fields(RowSettings)})
  own_rows = sharding.own_rows(mesh, config.batch_size)
  images, folder = model.image_tokenizer, None if callable(corpus.train) else out / _CODES
  cache = CodeCache(images, mesh, folder) if isinstance(images, VQGAN) else None
  batches = Batches(corpus, model._processor, rows, config.seed, own_rows, cache, positions)
  tell(summarize(corpus, measured, model))
  if not cache:
    batches.encode_all()
  config = config.with_budget_as_steps(batches.rows_in_an_epoch, batches.tokens_in_a_row)
  validation = batches.validation(config.validation_rows) if config.steps else []
  prepare(model._transformer, model._lora, config)
  distances = np.asarray(codebook_distances(model.image_tokenizer.codebook, config.euclidean))
  vocabulary = model._processor.vocabulary

  hosts.wait_for_all("checked the folder")
  if hosts.is_first():
    outputs.claim(out, "train", settings, _OUTPUTS)
    on_claim()
  hosts.wait_for_all("claimed the folder")
  if is_new:
    store.save(model, start)
  stepper = Stepper(model._transformer, model._lora, vocabulary, distances, config, mesh)
  model = _optimized(model, stepper, batches, validation, config, out, observe)
  store.save(model, out / MODEL)
  if skipped := sum(line.get("skipped", 0) for line in model.history):
    cause = next((f", such as: {causes[0]}" for causes in batches.skipped.values() if causes), "")
    tell(f"{skipped:,} fresh problems did not fit the model and were skipped{cause}")


def _damage(folder: epath.Path) -> str | None:
  """Why a saved model does not open. Chameleon's weights are too large to load a second time."""
  try:
    if store.is_small(index := store.read_index(folder)):
      store.load(folder)
    else:
      read_origin(folder, None, index.get("vqgan"))
  except (ValueError, OSError) as error:
    return str(error)
  return None


def _adapted(base: Model, corpus: Corpus, config: TrainConfig) -> Model:
  """Checks that `base` suits the corpus, and gives it the corpus's task and an adapter."""
  if base._origin is None:  # A VQGAN takes any picture.
    base.image_tokenizer.encode_frame(next(corpus.shuffled(np.random.default_rng(0))).frames[0])
  base = dataclasses.replace(base._for_task(corpus.task, corpus.wording), frames=corpus.frames)
  method = Method(config.method, config.context)
  if base._origin is None:
    if method != (own := base._processor.method):
      raise ValueError(f"a small model keeps its method, {own.name} with context {own.context}")
    return base
  template = dataclasses.replace(
    base._processor.template, numbered=config.number_steps, max_actions=corpus.max_actions
  )
  base = dataclasses.replace(
    base, _processor=dataclasses.replace(base._processor, template=template, method=method)
  )
  if base._lora and config.full_finetune:
    raise ValueError("to fine-tune an adapted model in full, merge it first with mvot convert")
  if base._lora or config.full_finetune:
    return base
  lora.add_lora(base._transformer, config.lora(), config.seed)
  return dataclasses.replace(base, _lora=config.lora())


def _optimized(
  model: Model,
  stepper: Stepper,
  batches: Batches,
  validation: Sequence[Batch],
  config: TrainConfig,
  out: epath.Path,
  observe: Observer | None,
) -> Model:
  def with_weights(params: nnx.State) -> Model:
    transformer = stepper.transformer(params)
    return dataclasses.replace(model, _transformer=transformer, history=run_log.lines)

  with Checkpoints(out / _CHECKPOINTS / "steps") as checkpoints:
    done, state = checkpoints.restore(stepper.first_state())
    numbers = range(done * config.accumulate, config.steps * config.accumulate)
    stream, logged = batches.stream(numbers), numbers.start
    with log.Log(out, done, config.steps) as run_log, contextlib.closing(stream):
      pending: list[Figures] = []  # Left on the device, so that the host can run ahead.
      for step in range(done + 1, config.steps + 1):
        state, figures = stepper.step(state, itertools.islice(stream, config.accumulate))
        pending += figures
        validates = step % config.save_every == 0 or step == config.steps
        must_stop = checkpoints.must_stop(step)
        if not (validates or must_stop) and step % config.log_every:
          continue
        line, pending = means(pending), []
        since, logged = logged, step * config.accumulate
        if skipped := sum(len(batches.skipped.get(n, ())) for n in range(since, logged)):
          line["skipped"] = skipped
        if validates:
          scores = stepper.validate(state, validation) if validation else {}
          line |= {f"validation_{name}": value for name, value in scores.items()}
          state = stepper.with_best(state, scores.get("loss", 0.0))
        if not math.isfinite(sum(line.values())):
          raise FloatingPointError(
            f"the loss or its gradient is not finite by step {step}; the last checkpoint is intact"
          )
        run_log.write(step, line)
        if validates and observe:
          observe(step, config.steps, with_weights(state.params))
        if validates or must_stop:
          checkpoints.save(step, state)
        if must_stop and step < config.steps:
          raise InterruptedError(f"SIGTERM: saved step {step}; the same command continues")
  return with_weights(state.best_params)
