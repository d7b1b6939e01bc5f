"""Everything that stands between a problem and its tokens."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from jaxtyping import Int

from mvot_jax.data.script import Script
from mvot_jax.environments.protocol import Problem
from mvot_jax.tokenizers.interface import ImageTokenizer, TextTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary


@dataclasses.dataclass(frozen=True)
class Example:
  """A problem of n steps as tokens. Lists count steps from 0."""

  prompt: Sequence[int]  # Up to the first frame and its caption.
  words: Sequence[Sequence[int]]  # n actions, then the ending.
  captions: Sequence[Sequence[int]]  # n + 1, one for each frame.
  frame: Callable[[int], Sequence[int]]  # Encodes on demand: a row may need only a few frames.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Codec:
  script: Script
  text: TextTokenizer
  images: ImageTokenizer
  vocabulary: Vocabulary

  def prompt(self, actions: Sequence[str], first_codes: Int[np.ndarray, "h w"]) -> list[int]:
    return [
      self.vocabulary.bos,
      *self.text.encode(self.script.prompt(actions)),
      *self.vocabulary.frame_tokens(first_codes),
      *self.text.encode(self.script.wording.first_caption),
    ]

  def example(self, problem: Problem) -> Example:
    known: dict[int, np.ndarray] = {}

    def codes(index: int) -> np.ndarray:
      if index not in known:
        known[index] = self.images.encode_known_frame(problem.frames[index], problem.size)
      return known[index]

    executed = problem.executed
    words = [*self.script.steps(executed), self.script.ending(len(executed), problem.answer)]
    return Example(
      prompt=self.prompt(problem.actions, codes(0)),
      words=[self.text.encode(text) for text in words],
      captions=[self.text.encode(caption) for caption in problem.captions],
      frame=lambda index: self.vocabulary.frame_tokens(codes(index)),
    )
