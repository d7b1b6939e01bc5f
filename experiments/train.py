"""`mvot train`: trains a model, or resumes."""

import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.api import Model, load
from mvot_jax.backbones.base import Index, ModelFiles
from mvot_jax.checkpoints import store
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.checkpoints.vq_files import load_tokenizer
from mvot_jax.data import lengths
from mvot_jax.data.batches import BatchSettings, RowSettings
from mvot_jax.data.source import Mixture, Source
from mvot_jax.environments.registry import TASK_HELP
from mvot_jax.environments.typed_actions import read_wording
from mvot_jax.experiments import inference, jobs, recipes, training_data
from mvot_jax.experiments.jobs import REQUIRED, to_path
from mvot_jax.experiments.model_flags import decoding_mesh, on_mesh
from mvot_jax.experiments.report.page import describe_parts
from mvot_jax.experiments.report.writer import render
from mvot_jax.experiments.training_data import Found, run_folder
from mvot_jax.experiments.training_flags import TrainingFlags, check_objective
from mvot_jax.io import files, hosts, outputs, plugins
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import flag_names, option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.scoring import evaluate
from mvot_jax.scoring.metrics import try_scorer
from mvot_jax.sequences import contexts
from mvot_jax.task import Problem
from mvot_jax.tokenizers.codec import ImageTokenizer
from mvot_jax.training import grpo_objective, new_model, runs
from mvot_jax.training.config import (
  AdapterConfig,
  InputConfig,
  NewModelConfig,
  SupervisedConfig,
  TileConfig,
  TrainConfig,
)
from mvot_jax.training.grpo import GRPOConfig, GRPOTrainer
from mvot_jax.training.log import Logger, WandbLogger
from mvot_jax.training.new_model import grid_sizes
from mvot_jax.training.runs import summarize
from mvot_jax.training.stepper import make_optimizer
from mvot_jax.training.trainer import MODEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainJob(TrainingFlags):
  out: Location = option(REQUIRED, "The run's folder.")


def train(job: TrainJob) -> epath.Path:
  """Trains or resumes, and returns the model's folder."""
  job.connect()
  with exclusive(out := to_path(job.out)):
    set_up(job).train(out)
  print(f"The model is in {out / MODEL}")
  return out / MODEL


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunJob(TrainingFlags, inference.ScorerFlag):
  MAIN_FLAGS = (*TrainingFlags.MAIN_FLAGS, "test_count")

  task: str = option("", f"{TASK_HELP}. By default frozenlake.")
  out: Location = option("", "The run's folder. By default runs/TASK.")
  test_count: int = option(600, "The most test problems to evaluate on.", at_least=1)


def run(job: RunJob) -> dict[str, Any]:
  """Trains and evaluates, and returns what metrics.json holds."""
  job.connect()
  job.read_scorer()  # Before training, not after it.
  setup = set_up(job, default_task="frozenlake")
  sources = setup.source.parts
  for source in sources:
    _check_before_training(job, setup, source)
  with exclusive(out := run_folder(job, (x.name for x in sources))):
    if not (out / MODEL).exists():
      inference.check_free(out)  # Before training, not after it.
    setup.train(out, functools.partial(_try_scorer, job, sources))
    config = setup.config
    del setup
    gc.collect()  # Frees the base model's memory for the trained one.
    mesh = decoding_mesh(job.mesh or "", ModelFiles(out / MODEL))
    options = {"mesh": mesh, "quantize": config.tuning.quantize, **job.replacements()}
    model = load(out / MODEL, config.tuning.weights_dtype, **options)
    model = on_mesh(model, config.loop.mesh)
    if len(sources) == 1:
      return _evaluate(job, model, sources[0], out)
    return inference.summarize_into(out, model, _evaluate_parts(job, model, sources, out))


def _evaluate(job: RunJob, model: Model, source: Source, folder: epath.Path) -> dict[str, Any]:
  chosen = evaluate.select_unseen(source.tests(job.test_count), model.data_record)
  own, frames = model.with_task(source.task), source.art
  return inference.evaluate_into(
    folder, own, chosen, frames, DecodeConfig(), job.scorer, data=job.data or source.name
  )


def _evaluate_parts(
  job: RunJob, model: Model, sources: Sequence[Source], out: epath.Path
) -> dict[str, dict[str, Any]]:
  """Scores each part of a mixture. In a run that an earlier release began, all tests may leak."""
  scores, refusals = {}, []
  for source in sources:
    try:
      scores[source.name] = _evaluate(job, model, source, out / source.name)
    except evaluate.NoneLeftError as error:
      refusals.append(error)
      print(f"{source.name} has no score, because the model was trained on all of its tests.")
  if not scores:
    raise refusals[0]
  return scores


def _try_scorer(job: RunJob, sources: Sequence[Source], model: Model) -> None:
  if scorer := job.read_scorer():
    for source in sources:
      try_scorer(scorer, model.with_task(source.task), source.tests(job.test_count))


def _check_before_training(job: RunJob, setup: "Setup", source: Source) -> None:
  if not (problems := source.tests(job.test_count if source.stored else 1)):
    where = job.data or job.task or source.name
    advice = "give more problems or a test file, or use mvot train"
    raise ValueError(f"{where}: no problem is in the test split; {advice}")
  if setup.base and (record := setup.base.data_record) and record.trained_on:
    evaluate.select_unseen(
      source.tests(job.test_count), record
    )  # Raises if it was trained on them all.
  if not source.stored:
    return
  sizes = set(grid_sizes(source.stored, setup.config.tiles.largest_size))
  takes_any = setup.base or setup.config.new_model.window or setup.image_tokenizer
  for problem in problems:
    if not takes_any and problem.size not in sizes:
      raise ValueError(
        f"test problem {problem.id} has size {problem.size}, and none in training has"
      )
    if source.art == "given":
      list(problem.frames)  # Reads their files.


_PAGE = "report.html"


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShowJob(TrainingFlags):
  MAIN_FLAGS = ("data", "out", "count", "task", "model", "tokenizer", "method", "picture_side")

  out: Location = option("", "The folder for the page. By default a new one under runs/.")
  count: int = option(12, "How many examples to show.", at_least=1, at_most=1000)


def show(job: ShowJob) -> epath.Path:
  """Writes a page of the first training examples, and returns its path."""
  if not (job.data or job.task or job.mix):
    raise ValueError("show needs --data, --task or --mix")
  setup = set_up(job)
  settings = dataclasses.asdict(dataclasses.replace(job, out=""))
  with exclusive(out := to_path(job.out or f"runs/show-{outputs.digest(settings)[:8]}")):
    outputs.check_free(out, "show", {}, [_PAGE])  # A page of examples may replace another.
    source, config = setup.source, setup.config
    if setup.base:
      model = runs.adapted(setup.base, source, config)
    else:
      own = Replacements(*config.reasoning.resolve(), setup.image_tokenizer)
      model = new_model.for_source(source, config, own)
    positions = model.network.config.max_position_embeddings
    measured = lengths.measure_sample(source, model.processor)
    print(summary := summarize(source, measured, model))
    names = {"method": model.method, "context": contexts.policy_name(model.processor.context)}
    page = render(
      "report/show",
      scores={"task": " and ".join(part.name for part in source.parts), **names},
      summary=summary,
      positions=positions,
      examples=[
        _example(model, problem) for problem in source.first_problems(config.seed, job.count)
      ],
    )
    outputs.claim(out, "show", {}, [_PAGE])
    (out / _PAGE).write_text(page)
  print(f"The page is {out / _PAGE}")
  return out / _PAGE


def _example(model: Model, problem: Problem) -> dict[str, Any]:
  found = {"id": problem.id or problem.task, "place": problem.place, "flaw": problem.flaw}
  if problem.flaw:
    return found | {"parts": []}
  parts = describe_parts(model.processor.episode(problem).parts, model.processor)
  return found | {
    "parts": parts,
    "needed": lengths.measure_problem(problem, model.processor).positions,
  }


_USUAL_REWARD = "correct"


@dataclasses.dataclass(frozen=True)
class Setup:
  """All that a training command has read and checked before it takes its folder."""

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
      on_claim=lambda: self._record_flags(out),
      tell=lambda text: print(text, flush=True) if hosts.is_first() else None,
      image_tokenizer=self.image_tokenizer,
      logger=self._logger(out),
      check=check,
    )

  def _train_by_grpo(self, base: Model, grpo: GRPOConfig, out: epath.Path) -> None:
    """Runs a `GRPOTrainer`. `out / "model"` gets the last step's weights."""
    source, config, size = self.source, self.config, self.config.rows.batch_size
    model = runs.with_adapter(runs.adapted(base, source, config), config)
    for problem in source.validation:  # This comes before the folder is taken.
      model.processor.images.check_size(problem.size)
    settings = {"frames": source.art, **source.identity, **config.identity()}
    # Here `branches` changes no gradient, so a run may resume with another value.
    begun = outputs.recorded(out, "train").get("settings", {})
    settings["branches"] = begun.get("branches", config.rows.branches)
    trainer = GRPOTrainer(
      model.with_remat(donate=True) if config.loop.remat else model,
      self.job.reward or _USUAL_REWARD,
      make_optimizer(config.optimization, config.loop.steps),
      out,
      logger=self._logger(out),
      settings=settings | runs.split_settings(out),
      branches=config.rows.branches,
      **runs.trainer_options(config),
      **grpo.flags(),
    )
    self._record_flags(out)

    def problems(step: int) -> list[Problem]:
      drawn = source.read(np.random.default_rng([config.seed, 2, step]), step * size)
      return list(itertools.islice((problem for problem in drawn if not problem.flaw), size))

    if trainer.steps_done < config.loop.steps:
      trainer.fit(problems, config.loop.steps)
    elif not store.holds_model(out / MODEL):
      trainer.save()

  def _record_flags(self, out: epath.Path) -> None:
    """Writes the flag file, without what `set_up` would refuse or misread if it were given."""
    unused, budget = (
      ["mesh", *_unused_flags(self.job, self.job.index(), self.base)],
      self.config.supervised,
    )
    if budget.tokens:
      unused += ["steps", "epochs"]
    elif budget.epochs:
      unused.append("steps")
    jobs.write_flag_file(out, self.job, self.config, unused)

  def _logger(self, out: epath.Path) -> Logger | None:
    if self.job.logger == "wandb":
      settings = {**dataclasses.asdict(self.job), **self.config.flags()}
      same_run = outputs.digest(
        str(files.absolute(out)), self.source.identity, self.config.identity()
      )
      return WandbLogger(name=out.name, config=settings, id=same_run, resume="allow")
    if (logger := plugins.resolve(self.job.logger, "logger")) and not callable(logger):
      raise ValueError(f"a logger is wandb, or a function as file.py:name; got {self.job.logger!r}")
    return logger or None


def set_up(job: TrainingFlags, default_task: str = "") -> Setup:
  """Reads the data and the base model that the flags name, and settles every setting."""
  if job.preset not in recipes.FROM_SCRATCH:
    recipes.for_chameleon(job.preset)  # A misspelt name must not start a download.
  index = job.index()  # Bad data must not start one either, so Anole is named only after this.
  if job.preset not in recipes.FROM_SCRATCH and not job.model:
    job = dataclasses.replace(job, model=recipes.ANOLE)
  if "," in job.task and not job.mix and not to_path(job.task.rpartition(":")[0] or ",").exists():
    job = dataclasses.replace(job, task="", mix=job.task)
  _check_objective(job)
  _refuse(job, _unused_flags(job, index))
  images = _image_tokenizer(job)
  if job.mix:
    return _set_up_mixture(job, index, images)
  found = training_data.find(job, index, default_task)
  config = recipes.read_config(found.job, {found.task.name: found}, index)
  job = dataclasses.replace(found.job, **recipes.rare_problem_shares(found, config, index))
  grpo = None
  if job.objective == "grpo":
    job, grpo = _with_grpo(job, found, config)
  if not (job.data or job.sizes):
    sizes = found.task.sizes_to_go_on_with(_known_sizes(index), job.objective)
    job = dataclasses.replace(job, sizes=list(sizes) or job.sizes)
  source = training_data.read_source(found.task.name, dataclasses.replace(found, job=job), config)
  base = _load_base(job, config)
  source = _in_the_words_of(base, source)
  if job.wording:
    wording = read_wording(to_path(job.wording), source.task.wording)
    source = dataclasses.replace(source, task=source.task.with_words(wording=wording))
  return Setup(job, source, config, base, images, grpo)


def _set_up_mixture(job: TrainingFlags, index: Index, images: ImageTokenizer | None) -> Setup:
  job = dataclasses.replace(
    job, unusual_share=job.unusual_share or 0.0, restart_share=job.restart_share or 0.0
  )
  found, weights = training_data.find_parts(job)
  config = recipes.read_config(job, found, index)
  if config.supervised.epochs:
    raise ValueError("a mixture has no epochs; give --steps or --tokens")
  parts = training_data.read_parts(found, config)
  base = _load_base(job, config)
  source = Mixture.from_weights([_in_the_words_of(base, part) for part in parts], weights)
  return Setup(job, source, config, base, images)


def _unused_flags(job: TrainingFlags, index: Index, base: Model | None = None) -> dict[str, str]:
  """Returns the flags of each section of settings that this run does not use, with the reason."""
  unused: dict[str, str] = {}
  if job.objective == "grpo":
    supervised = set(flag_names(SupervisedConfig, RowSettings, InputConfig))
    names = sorted(supervised - set(flag_names(BatchSettings)))
    unused |= dict.fromkeys(names, "has no effect with --objective=grpo")
  if job.tokenizer:
    unused |= dict.fromkeys(flag_names(TileConfig), "has no effect with --tokenizer")
  if job.model:
    sections: list[type] = [NewModelConfig, TileConfig]
    if index and not store.is_pretrained(index):
      sections.append(InputConfig)
    unused |= dict.fromkeys(flag_names(*sections), "is for a new model; --model brings its own")
  if base and base.network.adapter:
    unused |= dict.fromkeys(flag_names(AdapterConfig), "is for a new adapter; this model has one")
  return unused


def _refuse(job: TrainingFlags, unused: dict[str, str]) -> None:
  """Refuses the first of these flags that the job gives."""
  for name, reason in unused.items():
    if job.has(name):
      raise ValueError(f"--{name} {reason}")


def _image_tokenizer(job: TrainingFlags) -> ImageTokenizer | None:
  """Returns the image tokenizer that the flags give a new model, if any."""
  if not job.tokenizer:
    return plugins.resolve(job.image_tokenizer, "image tokenizer") or None
  if job.model:
    raise ValueError("--tokenizer is for a new model; Chameleon takes a tuned one as --vqgan")
  if job.image_tokenizer:
    raise ValueError("choose one of --tokenizer and --image_tokenizer")
  return load_tokenizer(job.tokenizer)


def _load_base(job: TrainingFlags, config: TrainConfig) -> Model | None:
  if not job.model:
    return None
  base = job.load(config.tuning.weights_dtype, config.mesh_spec, config.tuning.quantize)
  _refuse(job, _unused_flags(job, job.index(), base))
  return base


def _in_the_words_of(base: Model | None, source: Source) -> Source:
  """Returns the source in the wording that the base model has for its task."""
  if not (base and base.task):
    return source
  wording = base.processor.for_task(source.task.name).task.wording
  return dataclasses.replace(source, task=source.task.with_words(wording=wording))


def _known_sizes(index: Index) -> list[int]:
  """Returns the square grid sizes that a model of one task was trained on, if it has tile codes."""
  sizes = index["images"].get("sizes", []) if store.only_task_name(index) else []
  return sizes if all(isinstance(size, int) for size in sizes) else []


def _check_objective(job: TrainingFlags) -> None:
  """Refuses flags that belong to another objective than the job's."""
  check_objective(job.objective, job.has)
  if job.objective != "grpo":
    if job.reward:
      raise ValueError("--reward is for --objective=grpo")
  elif job.curriculum:
    raise ValueError("--curriculum has no effect with --objective=grpo")
  elif job.mix:
    raise ValueError("grpo takes one task at a time; name it with --task")
  elif not job.model:
    raise ValueError("grpo needs a --model to start from, such as one trained with --random_walks")


def _with_grpo(
  job: TrainingFlags, found: Found, config: TrainConfig
) -> tuple[TrainingFlags, GRPOConfig]:
  """Returns GRPO's settings, and the job with them. Single moves start from random walks."""
  task, (method, _) = found.task, config.reasoning.resolve()
  reward = grpo_objective.resolve_reward(job.reward or _USUAL_REWARD)
  grpo, walks = job.over(recipes.grpo_for(job.reward, method)), False
  if task.has_progress:
    walks = bool(grpo.rollout_parts) and method.draws_each_move and not job.data
  elif reward is grpo_objective.progress:
    raise ValueError(f"the progress reward is for planning tasks, not for {task.name}")
  return dataclasses.replace(job, random_walks=job.random_walks or walks, **grpo.flags()), grpo
