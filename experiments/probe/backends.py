"""Opening the model that `--model` names, behind the probe's protocol."""

import contextlib
import dataclasses
import hashlib
import importlib.util
from collections.abc import Sequence

from etils import epath

from mvot_jax.checkpoints import folders, store
from mvot_jax.experiments.hosted.client import KEY_VARIABLE, Client, ClientConfig
from mvot_jax.experiments.hosted.replies import Reply, ReplyCache
from mvot_jax.experiments.hosted.token_limit import TokenLimit
from mvot_jax.experiments.jobs import REQUIRED
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.experiments.probe import arms
from mvot_jax.experiments.probe.arms import Arm
from mvot_jax.experiments.probe.dialogue import Backend
from mvot_jax.experiments.probe.endpoint import Endpoint, chat_messages
from mvot_jax.experiments.probe.jax_backend import JaxBackend
from mvot_jax.experiments.probe.prompts import Prompt
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.options import option

_TEXT_METHODS = ("cot", "text_mm")
_SAMPLES, _SAMPLE_BYTES = 512, 4096


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendFlags(WeightFlags):
  model: Location = option(REQUIRED, "A server's name for it, a hub id, or a folder.")
  quantize: str = option("", "int8 or int4, for the matrices of Chameleon's blocks.")
  base_url: str = option("", f"An OpenAI-compatible endpoint. Its key is read from {KEY_VARIABLE}.")
  temperature: float = option(0.0, "0 takes the likeliest token.", at_least=0)
  max_tokens: int = option(2048, "The most tokens in one reply, reasoning included.", at_least=1)
  timeout: float = option(600.0, "Seconds to wait for a server's reply.", at_least=0.001)
  retries: int = option(4, "Further tries after a rate limit or a server error.", at_least=0)
  concurrency: int = option(4, "A server's requests under way at once.", at_least=1)
  split_pictures: bool = option(False, "Let a local model tile pictures, at many times the cost.")


@dataclasses.dataclass(frozen=True)
class ProbedModel:
  backend: Backend
  identity: str  # Tells it from another model in the same folder.
  default_methods: Sequence[str]
  concurrency: int = 1

  def check(self, arm: Arm) -> None:
    own = self.default_methods[0]
    if own in arms.TRAINED and arm.method != own:
      raise ValueError(f"this small model reads no instructions, so its only method is {own}")
    if own not in arms.TRAINED and arm.method in arms.TRAINED:
      raise ValueError(f"{arm.method} is for a model from mvot train --task=mathworld")
    if isinstance(self.backend, Endpoint) and arm.shows_pictures and "raw" in arm.controls:
      raise ValueError(f"{arm} needs a local model: a server takes pictures only in a chat")


def open_model(
  flags: BackendFlags, cache: epath.Path, limit: TokenLimit, stack: contextlib.ExitStack
) -> ProbedModel:
  """A server if there is a `base_url`; else JAX for our models and Chameleon, or PyTorch."""
  if flags.base_url:
    client = Client(str(flags.model), flags.over(ClientConfig()), cache, limit)
    stack.callback(client.close)
    return ProbedModel(Endpoint(client), f"served {flags.model}", _TEXT_METHODS, flags.concurrency)
  try:
    folder = folders.find_folder(flags.model)
  except FileNotFoundError as error:
    raise FileNotFoundError(f"{error}. A hosted model needs --base_url") from error
  probed = _ours(flags) if _is_ours(folder) else _from_transformers(flags, folder)
  backend = _Remembered(probed.backend, ReplyCache(cache, limit))
  return dataclasses.replace(probed, backend=backend)


@dataclasses.dataclass(frozen=True)
class _Remembered:
  """The folder belongs to one model and its settings, so the prompt alone names a reply."""

  backend: Backend
  cache: ReplyCache

  def reply(self, prompt: Prompt) -> Reply:
    request = {"messages": chat_messages(prompt), "is_raw": prompt.is_raw}
    return self.cache.get(request, lambda: self.backend.reply(prompt), prompt.sample)


def _is_ours(folder: epath.Path) -> bool:
  if store.holds_model(folder) or not (folder / "config.json").exists():
    return True
  with files.located(folder / "config.json"):
    return files.read_json(folder / "config.json").get("model_type") == "chameleon"


def _ours(flags: BackendFlags) -> ProbedModel:
  model, methods = flags.load(quantize=flags.quantize), [*_TEXT_METHODS, "vis_mm", "voi"]
  if not model.processor.sees_prompt:
    methods = ["drawn_mm" if model.processor.draws else "words_mm"]
  elif not model.backbone.is_pretrained:
    raise ValueError(
      f"{flags.model} is a small model that cannot take a story one sentence at a time; "
      "train one with mvot train --task=mathworld"
    )
  backend = JaxBackend(model, flags.temperature, flags.max_tokens)
  return ProbedModel(backend, model.fingerprint, methods)


def _from_transformers(flags: BackendFlags, folder: epath.Path) -> ProbedModel:
  if flags.adapter or flags.vqgan or flags.quantize:
    raise ValueError("--quantize, --adapter and --vqgan are for Chameleon weights")
  if not importlib.util.find_spec("torch"):
    raise ValueError(f"{flags.model} needs PyTorch: install the extra `probe`, or give --base_url")
  from mvot_jax.experiments.probe.torch_backend import TransformersBackend

  name = str(folder if epath.Path(flags.model).expanduser().exists() else flags.model)
  try:
    backend = TransformersBackend(name, flags.temperature, flags.max_tokens, flags.split_pictures)
  except ImportError as error:
    raise ValueError(f"{flags.model}: {' '.join(str(error).split())}") from error
  identity = outputs.digest(*map(_sampled, sorted(files.glob(folder, "*.safetensors"))))
  return ProbedModel(backend, identity, ["paper"] if backend.sees else _TEXT_METHODS)


def _sampled(weights: epath.Path) -> str:
  """Tells retrained weights apart without reading gigabytes."""
  digest, length = hashlib.sha256(), weights.stat().length
  with weights.open("rb") as file:
    for sample in range(_SAMPLES):
      file.seek(sample * length // _SAMPLES)
      digest.update(file.read(_SAMPLE_BYTES))
  return digest.hexdigest()
