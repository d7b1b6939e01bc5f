"""Opening the model that `--model` names, behind the probe's protocol."""

import contextlib
import dataclasses
import hashlib
import importlib.util
import math
import threading
from collections.abc import Sequence

import numpy as np
from etils import epath

from mvot_jax.api import Model
from mvot_jax.checkpoints import folders, store
from mvot_jax.experiments.hosted.client import (
  KEY_VARIABLE,
  Client,
  ClientConfig,
  Message,
  user_message,
)
from mvot_jax.experiments.hosted.replies import Reply, ReplyCache, RequestFailed, TokenLimit
from mvot_jax.experiments.jobs import REQUIRED
from mvot_jax.experiments.model_flags import WeightFlags
from mvot_jax.experiments.probe import prompts
from mvot_jax.experiments.probe.dialogue import Backend
from mvot_jax.experiments.probe.prompts import Arm, Part, Prompt
from mvot_jax.io import files, image_files, outputs
from mvot_jax.io.files import Location
from mvot_jax.options import option
from mvot_jax.sampling import decode_loop, sampler
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sequences.methods import streamed_sentence
from mvot_jax.tokenizers.text import UnfamiliarInputError
from mvot_jax.tokenizers.vocabulary import make_grammar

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
    if own in prompts.TRAINED and arm.method != own:
      raise ValueError(f"this small model reads no instructions, so its only method is {own}")
    if own not in prompts.TRAINED and arm.method in prompts.TRAINED:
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


_MOST_CHARACTERS_A_TOKEN = 8


class Endpoint:
  def __init__(self, client: Client):
    self._client, self._checking, self._is_checked = client, threading.Lock(), False

  def reply(self, prompt: Prompt) -> Reply:
    if prompt.is_raw:
      return self._client.complete(prompt.text, prompt.sample)
    if not prompt.pictures:
      return self._client.chat(chat_messages(prompt), sample=prompt.sample)
    try:
      reply = self._client.chat(chat_messages(prompt), sample=prompt.sample)
    except RequestFailed as error:
      if not error.is_refusal or self._is_checked:
        raise
      cause = f"a request with a picture failed, so {self._client.model} may be text-only: {error}"
      raise RequestFailed(cause) from None
    with self._checking:
      if not self._is_checked and self._was_blind(prompt, reply):
        self._client.forget(chat_messages(prompt), prompt.sample)
        cause = f"the server drops pictures unseen, so {self._client.model} must be text-only"
        raise RequestFailed(cause, is_fatal=True)
      self._is_checked |= not reply.is_refusal
    return reply

  def _was_blind(self, prompt: Prompt, reply: Reply) -> bool:
    """Some servers drop pictures in silence. Then the prompt has as many tokens without them."""
    if (reply.prompt_tokens or 0) * _MOST_CHARACTERS_A_TOKEN < len(prompt.text):
      return False  # This server does not count.

    def count(suffix: str) -> int | None:
      history = [([Prompt(parts).text], said) for parts, said in prompt.history]
      text_only = Prompt([Prompt(prompt.parts).text + suffix], history)
      return self._client.chat(chat_messages(text_only), max_tokens=1).prompt_tokens

    try:
      return count("") == reply.prompt_tokens != count(" Be brief, please.")
    except RequestFailed as error:
      if not error.is_refusal:
        raise
      return False  # Some reasoning models take no limit as low as one token.


def chat_messages(prompt: Prompt) -> list[Message]:
  messages: list[Message] = []
  for parts, reply in prompt.history:
    messages += [_message(parts), {"role": "assistant", "content": reply}]
  return [*messages, _message(prompt.parts)]


def _message(parts: Sequence[Part]) -> Message:
  """Text-only servers may take nothing but a string."""
  prompt = Prompt(parts)
  return user_message(*parts) if prompt.pictures else {"role": "user", "content": prompt.text}


_STATE_TOKENS = 24  # Ample for "Mira has 123."


class JaxBackend:
  def __init__(self, model: Model, temperature: float, max_tokens: int):
    self._processor = processor = model.processor
    self._is_streamed = not processor.sees_prompt
    tokens = min(max_tokens, _STATE_TOKENS) if self._is_streamed else max_tokens
    self._grammar = make_grammar(
      model.processor.image_format, math.prod(processor.images.shape), tokens - 1
    )
    config = DecodeConfig(temperature=temperature)
    self._sampler = sampler.Sampler(
      decode_loop.sampling_weights(model.network, rows=1), self._grammar, config, 1, 1
    )

  def reply(self, prompt: Prompt) -> Reply:
    processor, grammar = self._processor, self._grammar
    draws = self._is_streamed and processor.draws
    try:
      context = self._context(prompt)
    except UnfamiliarInputError as error:
      raise RequestFailed(str(error)) from error

    def client() -> sampler.Client[sampler.Reply]:
      places = grammar.largest_frame if draws else grammar.words
      return (yield sampler.Request(context=context, grammar_states=places, sample=prompt.sample))

    ((_, found),) = self._sampler.run([client()])
    if not found.passes:
      raise RequestFailed(f"a prompt of {len(context)} tokens fills the model's context")
    frame, drawing = found.tokens[: grammar.words.start * draws], None
    if draws:
      codes = np.reshape(frame[1:-1], processor.images.shape) - processor.vocabulary.first_code
      drawing = image_files.png_bytes(processor.images.decode_frame(codes))
    text = processor.text.decode(found.tokens[len(frame) :])
    return Reply(text, not found.has_stopped, len(context), drawing)

  def _context(self, prompt: Prompt) -> list[int]:
    """Chameleon's only template is the separator that closes each turn."""
    bos, sep = self._processor.vocabulary.bos, self._processor.vocabulary.sep
    if prompt.is_raw:
      return [bos, *self._tokens(prompt.flat)]
    turns = [*(turn for parts, reply in prompt.history for turn in (parts, [reply])), prompt.parts]
    return [bos, *(token for turn in turns for token in (*self._tokens(turn), sep))]

  def _tokens(self, parts: Sequence[Part]) -> list[int]:
    processor, tokens = self._processor, list[int]()
    for part in parts:
      if isinstance(part, str):
        tokens += processor.text.encode(streamed_sentence(part) if self._is_streamed else part)
      else:
        tokens += processor.image_format.tokens(processor.images.encode_frame(part))
    return tokens
