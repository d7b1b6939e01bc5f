"""The probe's backends for models that run on our own decoder."""

import math
from collections.abc import Sequence

import numpy as np

from mvot_jax.api import Model
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.errors import UnfamiliarInputError
from mvot_jax.experiments.hosted.parsing import find_open_mark, is_reasoning_mark
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.experiments.probe.decoder import Decoder
from mvot_jax.experiments.probe.dialogue import Backend
from mvot_jax.experiments.probe.prompts import Part, Prompt
from mvot_jax.io import image_files
from mvot_jax.sampling.clients import Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sequences.methods import streamed_sentence
from mvot_jax.tokenizers.chat_text import ChatText
from mvot_jax.tokenizers.tiles import Tiles
from mvot_jax.tokenizers.vocabulary import make_grammar

_MAX_STATE_TOKENS = 24  # This is ample for "Mira has 123."
_MARK_TOKENS = 32  # This is ample for a mark of reasoning that a chat template ends with.
_PROMPT_TOKENS = 1024  # The cache starts with room for such a prompt, as growing compiles again.
_STATE_SLOTS = 128  # This holds a sentence and two states.
_WIDEST_PASS = 120  # A prompt is read about this many tokens at a time.


class ChatBackend(Backend):
  """A language model, which is asked in its own chat template and takes only text."""

  def __init__(self, model: Model, name: str, temperature: float, max_tokens: int):
    processor = model.processor
    assert isinstance(processor.text, ChatText)
    self._name, self._text, self._vocabulary = name, processor.text, processor.vocabulary
    grammar = make_grammar(processor.image_format, _WIDEST_PASS, max_tokens - 1)
    self._grammar = grammar.for_free_replies(self._text.stops)
    config = DecodeConfig(decoding="plain", temperature=temperature)
    slots = _PROMPT_TOKENS + max_tokens
    self.decoder = Decoder(model.network, self._grammar, config, slots, is_batched=True)

  def reply(self, prompt: Prompt) -> Reply:
    context, states = self._encode_prompt(prompt), self._grammar.words
    request = Request(context=context, grammar_states=states, sample=prompt.sample)
    sampled = self.decoder.sample(request)
    text = self._text
    kept = [
      token
      for token in sampled.tokens
      if self._vocabulary.is_text(token) or is_reasoning_mark(text.decode([token]))
    ]
    open_mark = find_open_mark(text.decode(context[-_MARK_TOKENS:]))
    return Reply(open_mark + text.decode(kept), not sampled.has_stopped, len(context))

  def _encode_prompt(self, prompt: Prompt) -> list[int]:
    if prompt.images:
      raise RequestFailed(f"{self._name} is text-only, and cannot take pictures", is_fatal=True)
    if prompt.is_raw:
      return self._text.encode_document(prompt.text)
    if not self._text.has_template:
      cause = f"{self._name} has no chat template; add +raw to each method"
      raise RequestFailed(cause, is_fatal=True)
    messages = [{"role": role, "content": Prompt(parts).text} for role, parts in prompt.turns]
    return self._text.encode_chat(messages)


class JaxBackend(Backend):
  """One of our own models: Chameleon, or any model that was trained on mathworld."""

  def __init__(self, model: Model, temperature: float, max_tokens: int):
    self._processor = processor = model.processor
    if not processor.sees_prompt:
      max_tokens = min(max_tokens, _MAX_STATE_TOKENS)
    codes = math.prod(processor.images.shape)
    self._grammar = make_grammar(processor.image_format, codes, max_tokens - 1)
    config = DecodeConfig(temperature=temperature)
    # Each thread encodes its own pictures, which only our tiles are sure to do with no JAX.
    is_batched = isinstance(processor.images.base_quantizer, Tiles)
    self.decoder = Decoder(model.network, self._grammar, config, _STATE_SLOTS, is_batched)

  def reply(self, prompt: Prompt) -> Reply:
    processor, grammar = self._processor, self._grammar
    draws = processor.draws and not processor.sees_prompt
    try:
      context = self._encode_prompt(prompt)
    except UnfamiliarInputError as error:
      raise RequestFailed(str(error)) from error
    states = grammar.largest_frame if draws else grammar.words
    canvas = self._last_frame(context) if draws and grammar.has_canvas else ()
    request = Request(context=context, grammar_states=states, canvas=canvas, sample=prompt.sample)
    sampled = self.decoder.sample(request)
    words, drawing = sampled.tokens, None
    if draws:
      frame, words = words[: grammar.words.start], words[grammar.words.start :]
      codes = processor.image_format.codes(frame, processor.images.shape)
      drawing = image_files.png_bytes(processor.images.decode_frame(codes))
    return Reply(processor.text.decode(words), not sampled.has_stopped, len(context), drawing)

  def _last_frame(self, context: list[int]) -> list[int]:
    """Returns the tokens of a context's last frame, or of an empty one if it has none."""
    processor = self._processor
    if processor.vocabulary.begin_image not in context:
      return processor.image_format.tokens(np.zeros(processor.images.shape, int))
    start = len(context) - 1 - context[::-1].index(processor.vocabulary.begin_image)
    return context[start : start + processor.frame_length]

  def _encode_prompt(self, prompt: Prompt) -> list[int]:
    """Returns a prompt's tokens. Chameleon's only template is the separator after each turn."""
    vocabulary = self._processor.vocabulary
    if prompt.is_raw:
      return [*vocabulary.opening, *self._encode_parts(prompt.all_parts)]
    tokens = list(vocabulary.opening)
    for _, parts in prompt.turns:
      tokens += [*self._encode_parts(parts), *vocabulary.handover]
    return tokens

  def _encode_parts(self, parts: Sequence[Part]) -> list[int]:
    processor = self._processor
    # A model that carries a state reads only its own board, which is never refused, even if blank.
    size = None if processor.sees_prompt else mathworld.Holding().size
    tokens: list[int] = []
    for part in parts:
      if isinstance(part, str):
        tokens += processor.text.encode(part if processor.sees_prompt else streamed_sentence(part))
      else:
        tokens += processor.image_format.tokens(processor.images.encode_known_frame(part, size))
    return tokens
