"""A model as users hold it: a transformer with its tokenizers and wording."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int
from PIL import Image

from mvot_jax.data.codec import Codec
from mvot_jax.decoding.reasoning import Question, reason
from mvot_jax.decoding.trace import Trace
from mvot_jax.environments import files, tasks
from mvot_jax.environments.protocol import Frame, Problem
from mvot_jax.model import sharding
from mvot_jax.model.transformer import Transformer
from mvot_jax.tokenizers.interface import ImageTokenizer

Picture = Frame | Image.Image | str | os.PathLike[str]


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
  """Made by `load` and by training, not by hand.

  Attributes:
    task: The name of the task that it was trained on.
    frames: The pictures that it was trained on: "drawn" or "given".
    history: Its training log.
  """

  task: str
  frames: str
  history: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), repr=False)
  _transformer: Transformer = dataclasses.field(repr=False)
  _codec: Codec = dataclasses.field(repr=False)

  @property
  def image_tokenizer(self) -> ImageTokenizer:
    return self._codec.images

  def logits(self, input_ids: Int[ArrayLike, "B T"]) -> Float[Array, "B T V"]:
    """Causal logits. Those of image tokens are not masked."""
    ids, config = np.asarray(input_ids), self._transformer.config
    if ids.ndim != 2 or not 0 < ids.shape[1] <= config.max_position_embeddings:
      raise ValueError(
        f"expected ids [B, T], T <= {config.max_position_embeddings}; got {ids.shape}"
      )
    if ids.min() < 0 or ids.max() >= config.vocab_size:
      raise ValueError(f"token ids run from 0 to {config.vocab_size - 1}")
    return _logits(self._transformer, jax.numpy.asarray(ids))

  def solve(self, problem: Problem, decoding: str = "plain") -> Trace:
    """Reasons from the problem's first frame and its actions, and reads nothing else of it."""
    return self.solve_picture(self._frames_of(problem)[0], problem.actions, decoding)

  def solve_picture(
    self, picture: Picture, actions: str | Sequence[str], decoding: str = "plain"
  ) -> Trace:
    """Reasons from a picture (a path, PIL image or uint8 array) and actions such as "right,up"."""
    if decoding != "plain":
      raise ValueError(f"unknown decoding {decoding!r}; choose from plain")
    return self._reason([self._question(picture, actions)], sharding.make_mesh())[0]

  def _frames_of(self, problem: Problem) -> Sequence[Frame]:
    return (
      problem.drawn_frames if self.frames == "drawn" and problem.drawn_frames else problem.frames
    )

  def _read_actions(self, actions: str | Sequence[str]) -> list[str]:
    known = self._codec.script.wording.actions
    if isinstance(actions, str):
      return tasks.read_actions(actions, known)
    return [tasks.read_action(action, known) for action in actions]

  def _question(self, picture: Picture, actions: str | Sequence[str]) -> Question:
    names = self._read_actions(actions)
    self._codec.script.check_length(names)
    codes = self.image_tokenizer.encode_frame(_to_frame(picture))
    return Question(self._codec.prompt(names, codes), len(names))

  def _reason(self, questions: Sequence[Question], mesh: jax.sharding.Mesh) -> list[Trace]:
    return reason(self._transformer, self._codec, questions, mesh)


@nnx.jit
def _logits(transformer: Transformer, ids: Int[Array, "B T"]) -> Float[Array, "B T V"]:
  return transformer(ids)


def _to_frame(picture: Picture) -> Frame:
  if isinstance(picture, str | os.PathLike):
    return files.read_picture(epath.Path(picture).expanduser())
  if isinstance(picture, Image.Image):
    return files.to_frame(picture)
  pixels = np.asarray(picture)
  if pixels.dtype != np.uint8 or pixels.ndim != 3 or pixels.shape[-1] not in (3, 4):
    raise ValueError(f"expected a uint8 picture [H, W, 3 or 4]; got {pixels.dtype}{pixels.shape}")
  return files.to_frame(Image.fromarray(pixels))
