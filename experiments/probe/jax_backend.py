"""The back end for our own models: Chameleon, and small ones that were trained on mathworld."""

import math
from collections.abc import Sequence

import numpy as np

from mvot_jax.api import Model
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.experiments.probe.prompts import Part, Prompt
from mvot_jax.io import image_files
from mvot_jax.sampling import decode_loop, sampler
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sequences.methods import alone
from mvot_jax.tokenizers.interface import UnfamiliarInputError
from mvot_jax.tokenizers.vocabulary import make_grammar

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
      places = grammar.picture if draws else grammar.words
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
        tokens += processor.text.encode(alone(part) if self._is_streamed else part)
      else:
        tokens += processor.image_format.tokens(processor.images.encode_frame(part))
    return tokens
