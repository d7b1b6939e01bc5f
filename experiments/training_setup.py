"""From the flags of `train` and `run` to a corpus, a config and a base model."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from etils import epath

from mvot_jax import hosts, outputs
from mvot_jax.api import Model
from mvot_jax.data.corpus import Corpus
from mvot_jax.data.mixture import mixture
from mvot_jax.environments import files, paper, plugins
from mvot_jax.environments.tasks import is_planning
from mvot_jax.experiments import launch_record, presets, recipes, reinforcement, training_data
from mvot_jax.experiments.jobs import to_path
from mvot_jax.experiments.training_data import Source
from mvot_jax.experiments.training_flags import TrainingFlags, check_objective
from mvot_jax.sequences import methods
from mvot_jax.sequences.template import read_wording
from mvot_jax.tokenizers.interface import ImageTokenizer
from mvot_jax.training import rewards, runs
from mvot_jax.training.config import PriorConfig, TrainConfig
from mvot_jax.training.grpo import GRPOConfig
from mvot_jax.training.log import Logger
from mvot_jax.training.wandb_logger import WandbLogger
from mvot_jax.weights import store
from mvot_jax.weights.vq_files import load_tokenizer

_OF_A_NEW_MODEL = (
  "width",
  "layers",
  "heads",
  "max_codes",
  "lossy_codes",
  "largest_size",
  "end_rows",
  "window",
  "positions",
  *(field.name for field in dataclasses.fields(PriorConfig)),
)
_OF_A_NEW_ADAPTER = (
  *("lora_rank", "lora_alpha", "lora_dropout", "lora_targets"),
  *("train_head", "image_rows_only"),
)
_NOT_WITH_A_TOKENIZER = ("max_codes", "lossy_codes", "largest_size")
_USUAL_REWARD = "correct"


@dataclasses.dataclass(frozen=True)
class Setup:
  job: TrainingFlags
  corpus: Corpus
  config: TrainConfig
  base: Model | None
  sources: Sequence[Source]
  image_tokenizer: ImageTokenizer | None
  grpo: GRPOConfig | None = None

  def train(self, out: epath.Path, check: Callable[[Model], None] = lambda _: None) -> None:
    """Trains or resumes. `check` gets the model before the first step, and may raise."""
    # The record leaves out what `set_up` would refuse or misread if it were given.
    unused = ["mesh", *_fixed_by_the_model(self.job), *_fixed_by_the_adapter(self.base)]
    unused += ["steps", "epochs"] if self.config.tokens else ["steps"] * bool(self.config.epochs)
    unused += _not_for_grpo() if self.grpo else []
    unused += _NOT_WITH_A_TOKENIZER if self.job.tokenizer else []
    record = functools.partial(launch_record.record, out, self.job, self.config, unused)
    logger = self._logger(out)
    if self.grpo and self.base:
      check(self.base)
      reward = self.job.reward or _USUAL_REWARD
      reinforcement.train(
        self.corpus, self.config, self.grpo, reward, out, self.base, record, logger
      )
      return
    runs.train(
      self.corpus,
      self.config,
      out,
      self.base,
      on_claim=record,
      tell=lambda text: print(text, flush=True) if hosts.is_first() else None,
      image_tokenizer=self.image_tokenizer,
      logger=logger,
      check=check,
    )

  def _logger(self, out: epath.Path) -> Logger | None:
    if self.job.logger == "wandb":
      settings = {**dataclasses.asdict(self.job), **dataclasses.asdict(self.config)}
      same_run = outputs.digest(
        str(files.absolute(out)), self.corpus.identity, self.config.identity()
      )
      return WandbLogger(name=out.name, config=settings, id=same_run, resume="allow")
    if (logger := plugins.resolve(self.job.logger, "logger")) and not callable(logger):
      raise ValueError(f"a logger is wandb, or a function as file.py:name; got {self.job.logger!r}")
    return logger or None


def set_up(job: TrainingFlags, default_task: str = "") -> Setup:
  is_anole = job.preset not in presets.FROM_SCRATCH
  if is_anole:
    presets.for_chameleon(job.preset)  # A misspelt name must not start a download.
  if is_anole and not job.model:
    job = dataclasses.replace(job, model=presets.ANOLE)
    index = {}  # Nor may bad data.
  else:
    index = job.index()
  images = _image_tokenizer(job)
  if "," in job.task and not job.mix and not to_path(job.task.rpartition(":")[0] or ",").exists():
    job = dataclasses.replace(job, task="", mix=job.task)
  if job.mix:
    shares: dict[str, Any] = {
      name: getattr(job, name) or 0.0 for name in ("unusual_share", "restart_share")
    }
    return _set_up_mixture(dataclasses.replace(job, **shares), index, images)
  found = training_data.find(job, index, default_task)
  config = recipes.read_config(found.job, {found.task: found}, index)
  job, task = recipes.with_rare_problems(found, config), found.task
  if grpo := _read_grpo(job, task, config.method):
    is_stepwise = grpo.rollout_parts and methods.draws_each_move(config.method)
    walks = bool(is_stepwise and is_planning(task) and not job.data)
    job = dataclasses.replace(job, random_walks=job.random_walks or walks, **vars(grpo))
  if (is_planning(task) or (grpo and task in paper.STATISTICS)) and not job.data:
    known = () if "tasks" in index else index.get("patch_vq", {}).get("sizes")
    job = dataclasses.replace(job, sizes=job.sizes or known or "")
  source = training_data.read_source(task, dataclasses.replace(found, job=job), config)
  base = _base(job, config)
  corpus = _in_the_words_of(base, source.corpus)
  if job.wording:
    corpus = dataclasses.replace(corpus, wording=read_wording(to_path(job.wording), corpus.wording))
  return Setup(job, corpus, config, base, [source], images, grpo)


def _set_up_mixture(
  job: TrainingFlags, index: Mapping[str, Any], images: ImageTokenizer | None
) -> Setup:
  if job.objective == "grpo":
    raise ValueError("grpo takes one task at a time; name it with --task")
  _read_grpo(job, "", "")  # Refuses its flags.
  found, weights = training_data.find_parts(job)
  config = recipes.read_config(job, found, index)
  if config.epochs:
    raise ValueError("a mixture has no epochs; give --steps or --tokens")
  sources = training_data.read_parts(found, config)
  base = _base(job, config)
  parts = [_in_the_words_of(base, source.corpus) for source in sources]
  corpus = mixture(parts, weights)
  return Setup(job, corpus, config, base, sources, images)


def _image_tokenizer(job: TrainingFlags) -> ImageTokenizer | None:
  if not job.tokenizer:
    return plugins.resolve(job.image_tokenizer, "image tokenizer") or None
  if job.model:
    raise ValueError("--tokenizer is for a new model; Chameleon takes a tuned one as --vqgan")
  if job.image_tokenizer:
    raise ValueError("choose one of --tokenizer and --image_tokenizer")
  _refuse(job, _NOT_WITH_A_TOKENIZER, "has no effect with --tokenizer")
  return load_tokenizer(job.tokenizer)


def _base(job: TrainingFlags, config: TrainConfig) -> Model | None:
  _refuse(job, _fixed_by_the_model(job), "is for a new model; --model brings its own")
  base = None
  if job.model:
    base = job.load(config.weights_dtype(), config.mesh_spec(), config.quantize)
  _refuse(job, _fixed_by_the_adapter(base), "is for a new adapter; this model has one")
  return base


def _in_the_words_of(base: Model | None, corpus: Corpus) -> Corpus:
  if not (base and base.task):
    return corpus
  return dataclasses.replace(corpus, wording=base.processor.for_task(corpus.task).template.wording)


def _read_grpo(job: TrainingFlags, task: str, method: str) -> GRPOConfig | None:
  check_objective(job.objective, job.has)
  if job.objective != "grpo":
    if job.reward:
      raise ValueError("--reward is for --objective=grpo")
    return None
  if job.curriculum:
    raise ValueError("--curriculum has no effect with --objective=grpo")
  if not job.model:
    raise ValueError("grpo needs a --model to start from, such as one trained with --random_walks")
  _refuse(job, _not_for_grpo(), "has no effect with --objective=grpo")
  if rewards.resolve(job.reward or _USUAL_REWARD) is rewards.progress and not is_planning(task):
    raise ValueError(f"the progress reward is for planning tasks, not for {task}")
  return job.over(presets.grpo_for(job.reward, method))


def _not_for_grpo() -> list[str]:
  return [x.name for x in dataclasses.fields(TrainConfig) if x.name not in reinforcement.FLAGS]


def _fixed_by_the_model(job: TrainingFlags) -> Sequence[str]:
  if not job.model:
    return ()
  of_a_small_one = ("number_steps", "picture_side") if store.is_small(job.index()) else ()
  return (*_OF_A_NEW_MODEL, *of_a_small_one)


def _fixed_by_the_adapter(base: Model | None) -> Sequence[str]:
  return _OF_A_NEW_ADAPTER if base and base.network.adapter else ()


def _refuse(job: TrainingFlags, names: Sequence[str], cause: str) -> None:
  if given := [name for name in names if job.has(name)]:
    raise ValueError(f"--{given[0]} {cause}")
