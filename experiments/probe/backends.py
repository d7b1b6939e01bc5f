"""The models that the probe can ask: a server's, one of ours in JAX, or one in PyTorch."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import threading
from collections.abc import Sequence

from etils import epath

from mvot_jax.backbones import causal_lm_hub
from mvot_jax.backbones.causal_lm import CausalLM
from mvot_jax.checkpoints import folders, store
from mvot_jax.experiments.hosted.client import (
  KEY_VARIABLE,
  Client,
  ClientConfig,
  Message,
  user_message,
)
from mvot_jax.experiments.hosted.replies import Reply, ReplyCache, RequestFailed, TokenLimit
from mvot_jax.experiments.hosted.workers import Workers
from mvot_jax.experiments.jobs import REQUIRED
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.experiments.probe.dialogue import Backend
from mvot_jax.experiments.probe.jax_backends import ChatBackend, JaxBackend
from mvot_jax.experiments.probe.prompts import TRAINED, Arm, Prompt
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.options import option

_TEXT_METHODS = ("cot", "text_mm")
_HASHED_BLOCKS, _BLOCK_BYTES = 512, 4096
_MAX_CHARACTERS_PER_TOKEN = 8


@dataclasses.dataclass(frozen=True, kw_only=True)
class BackendFlags(WeightFlags):
  """The flags that name the probed model, and say how it decodes."""

  model: Location = option(REQUIRED, "A server's name for it, a hub id, or a folder.")
  quantize: str = option("", "int8 or int4, for the matrices of a pretrained model's blocks.")
  base_url: str = option("", f"An OpenAI-compatible endpoint. Its key is read from {KEY_VARIABLE}.")
  temperature: float = option(0.0, "0 takes the likeliest token.", at_least=0)
  max_tokens: int = option(2048, "The most tokens in one reply, reasoning included.", at_least=1)
  timeout: float = option(600.0, "Seconds to wait for a server's reply.", at_least=0.001)
  retries: int = option(4, "Further tries after a rate limit or a server error.", at_least=0)
  concurrency: int = option(4, "A server's requests under way at once.", at_least=1)
  split_pictures: bool = option(False, "Let a local model tile pictures, at many times the cost.")


@dataclasses.dataclass(frozen=True)
class ProbedModel:
  """An open model, with what the command must know about it."""

  backend: Backend
  identity: str  # It is stored, so that a folder cannot mix the replies of two models.
  default_methods: Sequence[str]
  workers: Workers = dataclasses.field(default_factory=lambda: Workers(1))

  def check_arm(self, arm: Arm) -> None:
    """Raises ValueError if the model cannot be asked in this arm."""
    own = self.default_methods[0]
    if own in TRAINED and arm.method != own:
      raise ValueError(f"this small model reads no instructions, so its only method is {own}")
    if own not in TRAINED and arm.method in TRAINED:
      raise ValueError(f"{arm.method} is for a model from mvot train --task=mathworld")
    if isinstance(self.backend, ServerBackend) and arm.shows_images and arm.is_raw:
      raise ValueError(f"{arm} needs a local model: a server takes pictures only in a chat")


def open_model(
  flags: BackendFlags, cache: epath.Path, limit: TokenLimit, stack: contextlib.ExitStack
) -> ProbedModel:
  """Opens the model that the flags name, with its replies cached. `stack` closes any connection."""
  if flags.base_url:
    client = Client(str(flags.model), flags.apply_to(ClientConfig()), cache, limit)
    stack.callback(client.close)
    identity = f"served {flags.model}"
    return ProbedModel(ServerBackend(client), identity, _TEXT_METHODS, Workers(flags.concurrency))
  try:
    folder = folders.find_folder(flags.model)
  except FileNotFoundError as error:
    raise FileNotFoundError(f"{error}. A hosted model needs --base_url") from error
  probed = _open_in_jax(flags, folder) if _runs_in_jax(folder) else _open_in_torch(flags, folder)
  backend = _CachedBackend(probed.backend, ReplyCache(cache, limit))
  return dataclasses.replace(probed, backend=backend)


def _runs_in_jax(folder: epath.Path) -> bool:
  """Returns False only for a `transformers` model that our decoder cannot compute."""
  if store.holds_model(folder) or not (folder / "config.json").exists():
    return True
  if causal_lm_hub.model_type(folder) == "chameleon":
    return True
  try:
    causal_lm_hub.read_config(folder)
  except ValueError:
    return False
  return (folder / "tokenizer.json").exists()


def _open_in_jax(flags: BackendFlags, folder: epath.Path) -> ProbedModel:
  model = flags.load(quantize=flags.quantize)
  if isinstance(model.backbone, CausalLM) and model.processor.sees_prompt:
    chat = ChatBackend(model, str(flags.model), flags.temperature, flags.max_tokens)
    is_as_published = not (flags.quantize or store.holds_model(folder))
    identity = _files_identity(folder) if is_as_published else model.fingerprint
    return ProbedModel(chat, identity, _TEXT_METHODS, chat.decoder.workers)
  if not model.processor.sees_prompt:
    methods = ["drawn_mm" if model.processor.draws else "words_mm"]
  elif model.backbone.is_pretrained:
    methods = [*_TEXT_METHODS, "vis_mm", "voi"]
  else:
    raise ValueError(
      f"{flags.model} is a small model that cannot take a story one sentence at a time; "
      "train one with mvot train --task=mathworld"
    )
  backend = JaxBackend(model, flags.temperature, flags.max_tokens)
  return ProbedModel(backend, model.fingerprint, methods, backend.decoder.workers)


def _open_in_torch(flags: BackendFlags, folder: epath.Path) -> ProbedModel:
  if flags.adapter or flags.vqgan or flags.quantize:
    raise ValueError("--quantize, --adapter and --vqgan are for models that run in JAX")
  if not importlib.util.find_spec("torch"):
    raise ValueError(f"{flags.model} needs PyTorch: install the extra `probe`, or give --base_url")
  from mvot_jax.experiments.probe.torch_backend import TransformersBackend

  name = str(folder if epath.Path(flags.model).expanduser().exists() else flags.model)
  try:
    backend = TransformersBackend(name, flags.temperature, flags.max_tokens, flags.split_pictures)
  except ImportError as error:
    raise ValueError(f"{flags.model}: {' '.join(str(error).split())}") from error
  methods = ["paper"] if backend.takes_images else _TEXT_METHODS
  return ProbedModel(backend, _files_identity(folder), methods)


def _files_identity(folder: epath.Path) -> str:
  """Returns a digest of the weights in a folder that transformers saved."""
  return outputs.digest(*map(_hash_sparsely, sorted(files.glob(folder, "*.safetensors"))))


def _hash_sparsely(weights: epath.Path) -> str:
  """Hashes evenly spaced blocks of a file, to tell weights apart without reading gigabytes."""
  digest = hashlib.sha256()
  length = weights.stat().length
  with weights.open("rb") as file:
    for block in range(_HASHED_BLOCKS):
      file.seek(block * length // _HASHED_BLOCKS)
      digest.update(file.read(_BLOCK_BYTES))
  return digest.hexdigest()


@dataclasses.dataclass(frozen=True)
class _CachedBackend:
  """A local model with a cache. A folder belongs to one model, so the prompt alone is the key."""

  backend: Backend
  cache: ReplyCache

  def reply(self, prompt: Prompt) -> Reply:
    request = {"messages": _chat_messages(prompt), "is_raw": prompt.is_raw}
    return self.cache.get(request, lambda: self.backend.reply(prompt), prompt.sample)


class ServerBackend(Backend):
  """A model behind an OpenAI-compatible server, which must prove once that it sees images."""

  def __init__(self, client: Client):
    self._client = client
    self._sees_images = False  # It turns true at the first reply that passes the check.
    self._check_lock = threading.Lock()

  def reply(self, prompt: Prompt) -> Reply:
    if prompt.is_raw:
      return self._client.reply(prompt.text, prompt.sample, allow_empty=True)
    messages = _chat_messages(prompt)
    try:
      reply = self._client.reply(messages, prompt.sample, allow_empty=True)
    except RequestFailed as error:
      if not prompt.images or not error.is_refusal or self._sees_images:
        raise
      cause = f"a request with a picture failed, so {self._client.model} may be text-only: {error}"
      raise RequestFailed(cause) from None
    if prompt.images:
      with self._check_lock:
        if not self._sees_images and self._has_dropped_images(prompt, reply):
          self._client.forget(messages, prompt.sample)
          cause = f"the server drops pictures unseen, so {self._client.model} must be text-only"
          raise RequestFailed(cause, is_fatal=True)
        if not reply.is_refusal:
          self._sees_images = True
    return reply

  def _has_dropped_images(self, prompt: Prompt, reply: Reply) -> bool:
    """Returns whether the server ignored the images, judging by its token count without them."""
    if (reply.prompt_tokens or 0) * _MAX_CHARACTERS_PER_TOKEN < len(prompt.text):
      return False  # This server does not count tokens.

    def count_text_tokens(suffix: str) -> int | None:
      history = [([Prompt(parts).text], said) for parts, said in prompt.history]
      messages = _chat_messages(Prompt([Prompt(prompt.parts).text + suffix], history))
      return self._client.reply(messages, max_tokens=1, allow_empty=True).prompt_tokens

    try:
      # The longer text rules out a server that gives the same count for every prompt.
      return count_text_tokens("") == reply.prompt_tokens != count_text_tokens(" Be brief, please.")
    except RequestFailed as error:
      if not error.is_refusal:
        raise
      return False  # Some reasoning models reject a limit of one token.


def _chat_messages(prompt: Prompt) -> list[Message]:
  """Returns a prompt as chat messages. Text alone is a string, as text-only servers require."""
  messages = []
  for role, parts in prompt.turns:
    turn = Prompt(parts)
    messages.append(user_message(*parts) if turn.images else {"role": role, "content": turn.text})
  return messages
