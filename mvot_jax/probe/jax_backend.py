"""The back end for our own models: Chameleon, and small ones that were trained on mathworld."""

import math
from collections.abc import Sequence

import numpy as np

from mvot_jax.data.script import alone
from mvot_jax.decoding import decoder
from mvot_jax.decoding.config import DecodeConfig
from mvot_jax.decoding.grammar import make_grammar
from mvot_jax.environments import files
from mvot_jax.hosted.replies import Reply, RequestFailed
from mvot_jax.probe.prompts import Part, Prompt
from mvot_jax.reasoner import Model
from mvot_jax.tokenizers.interface import UnfamiliarInputError

_STATE_TOKENS = 24  # Ample for "Mira has 123."


class JaxBackend:
  def __init__(self, model: Model, temperature: float, max_tokens: int):
    self._codec = codec = model._codec
    self._is_streamed = codec.method.is_streamed
    tokens = min(max_tokens, _STATE_TOKENS) if self._is_streamed else max_tokens
    self._grammar = make_grammar(codec.vocabulary, math.prod(codec.images.shape), tokens - 1)
    config = DecodeConfig(temperature=temperature)
    self._decoder = decoder.Decoder(model._placed_for(rows=1), self._grammar, config, 1, 1)

  def reply(self, prompt: Prompt) -> Reply:
    codec, grammar = self._codec, self._grammar
    draws = self._is_streamed and codec.method.draws
    try:
      context = self._context(prompt)
    except UnfamiliarInputError as error:
      raise RequestFailed(str(error)) from error

    def writer() -> decoder.Writer[decoder.Reply]:
      places = grammar.picture if draws else grammar.words
      return (yield decoder.Request(context=context, places=places, sample=prompt.sample))

    ((_, found),) = self._decoder.run([writer()])
    if not found.passes:
      raise RequestFailed(f"a prompt of {len(context)} tokens fills the model's context")
    frame, drawing = found.tokens[: grammar.words.start * draws], None
    if draws:
      codes = np.reshape(frame[1:-1], codec.images.shape) - codec.vocabulary.first_code
      drawing = files.png_bytes(codec.images.decode_frame(codes))
    text = codec.text.decode(found.tokens[len(frame) :])
    return Reply(text, not found.has_stopped, len(context), drawing)

  def _context(self, prompt: Prompt) -> list[int]:
    """Chameleon's only template is the separator that closes each turn."""
    bos, sep = self._codec.vocabulary.bos, self._codec.vocabulary.sep
    if prompt.is_raw:
      return [bos, *self._tokens(prompt.flat)]
    turns = [*(turn for parts, reply in prompt.history for turn in (parts, [reply])), prompt.parts]
    return [bos, *(token for turn in turns for token in (*self._tokens(turn), sep))]

  def _tokens(self, parts: Sequence[Part]) -> list[int]:
    codec, tokens = self._codec, list[int]()
    for part in parts:
      if isinstance(part, str):
        tokens += codec.text.encode(alone(part) if self._is_streamed else part)
      else:
        tokens += codec.vocabulary.frame_tokens(codec.images.encode_frame(part))
    return tokens
