"""The flags that say which model to open, and on which hosts."""

import dataclasses
from typing import Any

import jax

from mvot_jax.api import Model, load
from mvot_jax.backbones.base import ModelFiles
from mvot_jax.checkpoints import store
from mvot_jax.environments.registry import TASK_HELP, TaskLike, resolve_task, stored_task
from mvot_jax.experiments.jobs import REQUIRED, Job
from mvot_jax.io import hosts
from mvot_jax.io.files import Location
from mvot_jax.model import sharding
from mvot_jax.options import option
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class WeightFlags(Job):
  """The flags that say where a model's weights are."""

  model: Location = option(
    "", "A shipped name, a folder (ours, Hugging Face's or Meta's) or a hub id."
  )
  adapter: Location = option("", "A PEFT adapter for a Chameleon --model.")
  vqgan: Location = option(
    "", "Meta's vqgan.ckpt, if --model has no VQ decoder, or is a language model."
  )
  vq_dtype: str = option(
    "", "The VQGAN's: float32, or bfloat16 as the authors run it. By default as in training."
  )
  image_tokenizer: str = option(
    "", "Your own, as file.py:Name, if the model has or is to have one."
  )

  def replacements(self) -> dict[str, Any]:
    """Returns the names of the user's objects to open the model with, by their flags."""
    return {name: getattr(self, name, None) or None for name in store.Replacements._fields}

  def model_files(self) -> ModelFiles:
    """Returns where the flags say that the model is."""
    return ModelFiles(self.model, self.adapter or None, self.vqgan or None, self.vq_dtype)

  def read_index(self) -> dict[str, Any]:
    """Returns the model's index, which says what it was trained on, or {} if it has none."""
    return store.read_index(self.model, self.adapter or None) if self.model else {}

  def load(self, dtype: str = "", mesh: str = "", quantize: str = "") -> Model:
    """Loads the model. A pretrained one defaults to bfloat16 on an accelerator, else float32."""
    if not dtype:
      is_exact = jax.default_backend() == "cpu" or not store.is_pretrained(self.read_index())
      dtype = "float32" if is_exact else "bfloat16"
    options = {"vqgan": self.vqgan or None, "vq_dtype": self.vq_dtype, **self.replacements()}
    return load(self.model, dtype, self.adapter or None, mesh=mesh, quantize=quantize, **options)


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelFlags(WeightFlags):
  """The flags of a model, its task, and the hosts that it runs on."""

  task: str = option("", f"{TASK_HELP}. By default the model's or the data's.")
  wording: Location = option("", "A JSON file that replaces the prompt's wording.")
  coordinator: str = option("", "For several hosts: auto (a TPU pod or Slurm), or HOST:PORT.")
  num_processes: int = option(1, "With HOST:PORT, how many processes take part.")
  process_id: int = option(0, "With HOST:PORT, which of them this is.")

  def connect(self) -> None:
    """Joins the other hosts, if there are any."""
    hosts.connect(self.coordinator, self.num_processes, self.process_id)

  def named_task(self) -> Task:
    """Returns the task that is given, or else the model's own."""
    index = self.read_index()
    if self.task or not index.get("task"):
      return resolve_task(self.task)
    return stored_task(index["task"], index["tasks"][index["task"]])


@dataclasses.dataclass(frozen=True, kw_only=True)
class MethodFlags(WeightFlags):
  """The flags of a model that may have been trained with a user's own method or context."""

  method: str = option("", "Your own, as file.py:Name, if the model was trained with one.")
  context: str = option("", "Likewise, your own context policy.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class InferenceFlags(ModelFlags, MethodFlags, DecodeConfig):
  """The flags of a model that is to reason, and of its sampling."""

  model: Location = option(REQUIRED, "A shipped name such as maze-small, a folder, or a hub id.")
  dtype: str = option(
    "", "float32, or bfloat16: the default for a pretrained model on an accelerator."
  )
  quantize: str = option("", "int8 or int4, for the matrices of a pretrained model's blocks.")
  mesh: str = option("", "Devices, such as data=2,tensor=4. By default all of them.")

  def load_for_task(self, task: TaskLike) -> Model:
    """Loads the model for sampling, and sets it to a task."""
    mesh = decoding_mesh_spec(self.mesh, self.model_files())
    model = self.load(self.dtype, mesh, self.quantize)
    return model.with_task(task, self.wording or None)


def decoding_mesh_spec(spec: str, where: ModelFiles) -> str:
  """Returns the mesh that a model on `spec` would sample on, so that it is loaded only once."""
  if "fsdp" not in spec or not store.is_pretrained(store.read_index(where.source, where.adapter)):
    return spec
  sizes = store.read_config(where)
  mesh = sharding.without_fsdp(sharding.make_mesh(spec), sizes.num_key_value_heads)
  return ",".join(f"{axis}={size}" for axis, size in mesh.shape.items())


def shard_small_model(model: Model, spec: str) -> Model:
  """Puts a small model on a mesh. A pretrained model is unchanged, as loading sharded it."""
  return model.with_mesh(spec) if spec and not model.backbone.is_pretrained else model
