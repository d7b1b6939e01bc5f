"""`mvot train`, `mvot run` and `mvot show`, and the set-up that they share."""

import dataclasses
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.api import Model, load
from mvot_jax.backbones.base import Index, ModelFiles
from mvot_jax.backbones.chameleon import load_vqgan
from mvot_jax.checkpoints import store
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.checkpoints.vq_files import load_tokenizer
from mvot_jax.data import lengths
from mvot_jax.data.source import Mixture, Source
from mvot_jax.environments.registry import TASK_HELP
from mvot_jax.environments.typed_actions import read_wording
from mvot_jax.experiments import inference, jobs, recipes, training_data
from mvot_jax.experiments.jobs import REQUIRED, to_path
from mvot_jax.experiments.model_flags import decoding_mesh_spec, shard_small_model
from mvot_jax.experiments.training_data import SourceSpec, run_folder
from mvot_jax.experiments.training_flags import TrainingFlags
from mvot_jax.io import files, hosts, outputs, plugins
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option
from mvot_jax.scoring.evaluate import NoneLeftError, select_unseen
from mvot_jax.scoring.metrics import try_scorer
from mvot_jax.sequences import contexts
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import ImageTokenizer
from mvot_jax.training import grpo_objective, runs
from mvot_jax.training.config import (
  TrainConfig,
)
from mvot_jax.training.grpo import GRPOConfig, GRPOTrainer
from mvot_jax.training.log import Logger, WandbLogger
from mvot_jax.training.new_model import grid_sizes
from mvot_jax.training.provenance import MODEL, StoredRun, settings_to_store
from mvot_jax.training.stepper import make_optimizer

_DEFAULT_REWARD = "correct"
_PAGE = "report.html"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainJob(TrainingFlags):
  """The flags of `mvot train`."""

  out: Location = option(REQUIRED, "The run's folder.")


def train(job: TrainJob) -> epath.Path:
  """Trains or resumes, saves the model, and returns the model's folder."""
  job.connect()
  out = to_path(job.out)
  with lock_folder(out):
    set_up(job).train(out)
  print(f"The model is in {out / MODEL}")
  return out / MODEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunJob(TrainingFlags, inference.ScorerFlag):
  """The flags of `mvot run`."""

  MAIN_FLAGS = (*TrainingFlags.MAIN_FLAGS, "test_count")

  task: str = option("", f"{TASK_HELP}. By default frozenlake.")
  out: Location = option("", "The run's folder. By default runs/TASK.")
  test_count: int = option(600, "The most test problems to evaluate on.", at_least=1)


def run(job: RunJob) -> dict[str, Any]:
  """Trains and evaluates, and returns what metrics.json holds."""
  job.connect()
  # Whatever could make the evaluation fail is checked before training.
  scorer = inference.load_scorer(job.scorer)
  setup = set_up(job, default_task="frozenlake")
  sources, config = setup.source.parts, setup.config
  for source in sources:
    _check_test_problems(job, setup, source)

  def check_scorer(model: Model) -> None:
    if scorer:
      for source in sources:
        try_scorer(scorer, model.with_task(source.task), source.tests(job.test_count))

  out = run_folder(job, (source.name for source in sources))
  with lock_folder(out):
    if not (out / MODEL).exists():
      outputs.check_free(out, "evaluate", None, inference.EVALUATION_FILES)
    setup.train(out, check_scorer)
    del setup
    gc.collect()  # This frees the base model's memory for the trained one.
    mesh = decoding_mesh_spec(job.mesh or "", ModelFiles(out / MODEL))
    options = {"mesh": mesh, "quantize": config.tuning.quantize, **job.replacements()}
    model = load(out / MODEL, config.tuning.weights_dtype, **options)
    model = shard_small_model(model, config.loop.mesh)
    if len(sources) == 1:
      scores = _evaluate_source(job, model, sources[0], out)
    else:
      scores = _evaluate_mixture(job, model, sources, out)
    store.write_card(out / MODEL, store.read_index(out / MODEL), scores=scores)
  return scores


def _check_test_problems(job: RunJob, setup: "Setup", source: Source) -> None:
  """Raises if the trained model could not be scored on the source's test problems."""
  problems = source.tests(job.test_count if source.stored else 1)
  if not problems:
    where = job.data or job.task or source.name
    advice = "give more problems or a test file, or use mvot train"
    raise ValueError(f"{where}: no problem is in the test split; {advice}")
  record = setup.base.data_record if setup.base else None
  if record and record.trained_on:
    select_unseen(source.tests(job.test_count), record)  # It raises if none is left.
  if not source.stored:
    return
  sizes = set(grid_sizes(source.stored, setup.config.tiles.largest_size))
  has_codes = setup.base and setup.base.processor.vocabulary.num_codes
  takes_any_size = has_codes or setup.config.new_model.window or setup.image_tokenizer
  for problem in problems:
    if not takes_any_size and problem.size not in sizes:
      raise ValueError(
        f"test problem {problem.id} has size {problem.size}, and none in training has"
      )
    if source.art == "given":
      list(problem.frames)  # This raises if a frame's file cannot be read.


def _evaluate_source(job: RunJob, model: Model, source: Source, out: epath.Path) -> dict[str, Any]:
  """Scores the model on a source's test problems, and writes the results to `out`."""
  selection = select_unseen(source.tests(job.test_count), model.data_record)
  model, data = model.with_task(source.task), job.data or source.name
  return inference.evaluate_and_save(out, model, selection, source.art, job.scorer, data)


def _evaluate_mixture(
  job: RunJob, model: Model, sources: Sequence[Source], out: epath.Path
) -> dict[str, Any]:
  """Scores each part of a mixture in a folder of its own, and writes their summary to `out`."""
  by_task, errors = {}, []
  for source in sources:
    try:
      by_task[source.name] = _evaluate_source(job, model, source, out / source.name)
    # A run from before version 0.3 may have trained on all of its tests.
    except NoneLeftError as error:
      errors.append(error)
      print(f"{source.name} has no score, because the model was trained on all of its tests.")
  if not by_task:
    raise errors[0]
  return inference.save_mixture_summary(out, model, by_task)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowJob(TrainingFlags):
  """The flags of `mvot show`."""

  MAIN_FLAGS = ("data", "out", "count", "task", "model", "tokenizer", "method", "picture_side")

  out: Location = option("", "The folder for the page. By default a new one under runs/.")
  count: int = option(12, "How many examples to show.", at_least=1, at_most=1000)


def show(job: ShowJob) -> epath.Path:
  """Writes a page of the first training examples, and returns its path."""
  from mvot_jax.experiments.report import page, writer  # `mvot train` needs no Matplotlib.

  if not (job.data or job.task or job.mix):
    raise ValueError("show needs --data, --task or --mix")
  setup = set_up(job)
  source, config = setup.source, setup.config
  settings = dataclasses.asdict(dataclasses.replace(job, out=""))
  out = to_path(job.out or f"runs/show-{outputs.digest(settings)[:8]}")
  with lock_folder(out):
    outputs.check_free(out, "show", {}, [_PAGE])  # A page of examples may replace another.
    own = Replacements(image_tokenizer=setup.image_tokenizer)
    model = runs.first_model(setup.base, source, config, own)
    processor = model.processor
    summary = runs.summarize(source, lengths.measure_sample(source, processor), model)
    print(summary)
    examples = []
    for problem in source.first_problems(config.seed, job.count):
      example: dict[str, Any] = {"id": problem.id or problem.task, "parts": []}
      if not problem.flaw:
        example["parts"] = page.describe_parts(processor.episode(problem).parts, processor)
        example["needed"] = lengths.measure_problem(problem, processor).positions
      examples.append(example | {"place": problem.place, "flaw": problem.flaw})
    names = {"method": model.method, "context": contexts.policy_name(processor.context)}
    html = writer.render(
      "report/show",
      scores={"task": " and ".join(part.name for part in source.parts), **names},
      summary=summary,
      positions=model.network.config.max_position_embeddings,
      examples=examples,
    )
    outputs.claim(out, "show", {}, [_PAGE])
    (out / _PAGE).write_text(html)
  print(f"The page is {out / _PAGE}")
  return out / _PAGE


@dataclasses.dataclass(frozen=True)
class Setup:
  """Everything that a training command has read and checked before it claims its folder."""

  job: TrainingFlags
  source: Source
  config: TrainConfig
  base: Model | None
  image_tokenizer: ImageTokenizer | None
  grpo: GRPOConfig | None = None

  def train(
    self,
    out: epath.Path,
    check: Callable[[Model], None] = lambda _: None,
    observe: runs.Observer | None = None,
  ) -> None:
    """Trains or resumes. `check` gets the model before the first step, and may raise."""
    if self.grpo and self.base:
      check(self.base)
      self._train_by_grpo(self.base, self.grpo, out)
      return
    runs.train(
      self.source,
      self.config,
      out,
      self.base,
      observe,
      on_claim=lambda: self._write_flag_file(out),
      tell=hosts.print_on_first,
      image_tokenizer=self.image_tokenizer,
      logger=self._make_logger(out),
      check=check,
    )

  def _train_by_grpo(self, base: Model, grpo: GRPOConfig, out: epath.Path) -> None:
    """Runs a `GRPOTrainer`. `out / "model"` gets the last step's weights."""
    source, config = self.source, self.config
    model = runs.with_adapter(runs.prepare_base(base, source, config), config)
    for problem in source.validation:  # A bad size must be refused before the folder is claimed.
      model.processor.images.check_size(problem.size)
    settings = {"frames": source.art, **source.identity, **settings_to_store(config)}
    # Here `branches` changes no gradient, so a run may resume with another value.
    recorded = outputs.recorded_settings(out, "train").get("settings", {})
    settings["branches"] = recorded.get("branches", config.rows.branches)
    trainer = GRPOTrainer(
      model.with_remat(donate=True) if config.loop.remat else model,
      self.job.reward or _DEFAULT_REWARD,
      make_optimizer(config.optimization, config.loop.steps),
      out,
      logger=self._make_logger(out),
      settings=settings | StoredRun.read(out).split_setting,
      branches=config.rows.branches,
      **runs.trainer_options(config),
      **grpo.flags(),
    )
    self._write_flag_file(out)

    # Stored provenance holds this function's name, so renaming it would stop runs from resuming.
    def draw_problems(step: int) -> list[Problem]:
      count = config.rows.batch_size
      drawn = source.read(np.random.default_rng([config.seed, 2, step]), step * count)
      return list(itertools.islice((problem for problem in drawn if not problem.flaw), count))

    if trainer.steps_done < config.loop.steps:
      trainer.fit(draw_problems, config.loop.steps)
    elif not store.holds_model(out / MODEL):
      trainer.save()

  def _write_flag_file(self, out: epath.Path) -> None:
    """Writes the flag file, without the flags that `set_up` would refuse or misread on a rerun."""
    unused = ["mesh", *self.job.unused_flags(self.job.read_index(), self.base)]
    if self.config.supervised.tokens:
      unused += ["steps", "epochs"]
    elif self.config.supervised.epochs:
      unused.append("steps")
    jobs.write_flag_file(out, self.job, self.config, unused)

  def _make_logger(self, out: epath.Path) -> Logger | None:
    """Returns the logger that `--logger` names, if any."""
    if self.job.logger == "wandb":
      settings = {**dataclasses.asdict(self.job), **self.config.flags()}
      folder = str(files.absolute_path(out))
      run_id = outputs.digest(folder, self.source.identity, settings_to_store(self.config))
      return WandbLogger(name=out.name, config=settings, id=run_id, resume="allow")
    logger = plugins.resolve(self.job.logger, "logger")
    if logger and not callable(logger):
      raise ValueError(f"a logger is wandb, or a function as file.py:name; got {self.job.logger!r}")
    return logger or None


def set_up(job: TrainingFlags, default_task: str = "") -> Setup:
  """Reads the data and the base model that the flags name, and resolves every setting."""
  # Neither a misspelt preset nor bad data may start a download, so the index is read first.
  needs_chameleon = job.preset not in recipes.FROM_SCRATCH
  if needs_chameleon:
    recipes.for_chameleon(job.preset)
  index = job.read_index()
  if needs_chameleon and not job.model:
    job = dataclasses.replace(job, model=recipes.ANOLE)
  if "," in job.task and not job.mix and not to_path(job.task.rpartition(":")[0] or ",").exists():
    job = dataclasses.replace(job, task="", mix=job.task)
  job.check_objective_flags()
  job.refuse_unused_flags(index)
  if job.objective == "grpo" and store.lacks_image_tokens(index):
    raise ValueError("grpo needs a model that knows the task; first tune this one with mvot train")
  if recipes.is_language_model(index) and job.broad_share is None:
    job = dataclasses.replace(job, broad_share=0.0)  # Broad problems are a prior, and are long.
  images = _load_image_tokenizer(job, index)
  if job.mix:
    return _set_up_mixture(job, index, images)
  spec = training_data.find_source(job, index, default_task)
  config = recipes.resolve_config(spec.job, {spec.task.name: spec}, index)
  job = dataclasses.replace(spec.job, **recipes.rare_problem_shares(spec, config, index))
  grpo = None
  if job.objective == "grpo":
    job, grpo = _resolve_grpo(job, spec, config)
  if not (job.data or job.sizes):
    sizes = spec.task.fine_tuning_sizes(_trained_sizes(index), job.objective)
    job = dataclasses.replace(job, sizes=list(sizes) or job.sizes)
  source = training_data.read_source(dataclasses.replace(spec, job=job), config)
  base = _load_base(job, config)
  source = _with_base_wording(source, base)
  if job.wording:
    wording = read_wording(to_path(job.wording), source.task.wording)
    source = dataclasses.replace(source, task=source.task.with_words(wording=wording))
  return Setup(job, source, config, base, images, grpo)


def _set_up_mixture(job: TrainingFlags, index: Index, images: ImageTokenizer | None) -> Setup:
  job = dataclasses.replace(
    job, unusual_share=job.unusual_share or 0.0, restart_share=job.restart_share or 0.0
  )
  specs, weights = training_data.find_parts(job)
  config = recipes.resolve_config(job, specs, index, sample_branches=True, epochs=0.0)
  if config.supervised.epochs:
    raise ValueError("a mixture has no epochs; give --steps or --tokens")
  parts = training_data.read_parts(specs, config)
  base = _load_base(job, config)
  source = Mixture.from_weights([_with_base_wording(part, base) for part in parts], weights)
  return Setup(job, source, config, base, images)


def _load_image_tokenizer(job: TrainingFlags, index: Index) -> ImageTokenizer | None:
  """Returns the image tokenizer that the flags give a new model or a language model, if any."""
  lacks_codes = store.lacks_image_tokens(index)
  if lacks_codes and job.vqgan:
    if job.tokenizer or job.image_tokenizer:
      raise ValueError("choose one of --vqgan, --tokenizer and --image_tokenizer")
    return load_vqgan(job.vqgan)
  if not job.tokenizer:
    return plugins.resolve(job.image_tokenizer, "image tokenizer") or None
  if job.model and not lacks_codes:
    raise ValueError("--tokenizer is for a new model; Chameleon takes a tuned one as --vqgan")
  if job.image_tokenizer:
    raise ValueError("choose one of --tokenizer and --image_tokenizer")
  return load_tokenizer(job.tokenizer)


def _load_base(job: TrainingFlags, config: TrainConfig) -> Model | None:
  """Loads the model that training starts from, if there is one."""
  if not job.model:
    return None
  base = job.for_base().load(config.tuning.weights_dtype, config.mesh_spec, config.tuning.quantize)
  job.refuse_unused_flags(job.read_index(), base)
  return base


def _with_base_wording(source: Source, base: Model | None) -> Source:
  """Returns the source in the wording that the base model has for its task."""
  if not (base and base.task):
    return source
  wording = base.processor.for_task(source.task.name).task.wording
  return dataclasses.replace(source, task=source.task.with_words(wording=wording))


def _trained_sizes(index: Index) -> list[int]:
  """Returns the square grid sizes that a model of one task was trained on, if it has tile codes."""
  sizes = index["images"].get("sizes", []) if store.only_task_name(index) else []
  return sizes if all(isinstance(size, int) for size in sizes) else []


def _resolve_grpo(
  job: TrainingFlags, spec: SourceSpec, config: TrainConfig
) -> tuple[TrainingFlags, GRPOConfig]:
  """Returns the job with all of GRPO's flags filled in, and GRPO's settings."""
  method, _ = config.reasoning.resolve()
  reward = grpo_objective.resolve_reward(job.reward or _DEFAULT_REWARD)
  grpo = job.apply_to(recipes.default_grpo_config(job.reward, method))
  if not spec.task.has_progress:
    if reward is grpo_objective.progress:
      raise ValueError(f"the progress reward is for planning tasks, not for {spec.task.name}")
  elif grpo.rollout_parts and method.draws_each_move and not job.data:
    job = dataclasses.replace(job, random_walks=True)  # Rollouts of one move start from a walk.
  return dataclasses.replace(job, **grpo.flags()), grpo
