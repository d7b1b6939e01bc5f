"""A model as users hold it: a transformer with its tokenizers and wording."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int
from PIL import Image

from mvot_jax.data import lengths
from mvot_jax.environments import files, questions, tasks
from mvot_jax.environments.protocol import Frame, Problem, Wording
from mvot_jax.model import sharding
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.doubts import departure
from mvot_jax.sampling.rollout import Question, batch_rows, drawing, reason
from mvot_jax.sampling.sharded import ShardedWeights, place
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template, read_wording
from mvot_jax.tokenizers.interface import ImageTokenizer, checked_codes
from mvot_jax.weights.origin import Origin

Picture = Frame | Image.Image | str | os.PathLike[str]
EditHook = Callable[[Sequence[Step]], Picture | Step | None]  # An array of two axes is codes.

# Models that differ only in their task or wording share these.
_PLACED = weakref.WeakKeyDictionary[Transformer, dict[jax.sharding.Mesh, ShardedWeights]]()


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Model:
  """Made by `load` and by training, not by hand.

  Attributes:
    task: The name of the task that it was trained on; empty for weights from elsewhere.
    frames: The pictures that it was trained on: "drawn" or "given".
    history: Its training log.
  """

  task: str
  frames: str
  history: Sequence[Mapping[str, Any]] = dataclasses.field(default=(), repr=False)
  _transformer: Transformer = dataclasses.field(repr=False)
  _processor: Processor = dataclasses.field(repr=False)
  _fingerprint: str = dataclasses.field(default="", repr=False)  # Of its weights as loaded.
  # For Chameleon's weights only: where they came from, their adapter, and where they lie.
  _origin: Origin | None = dataclasses.field(default=None, repr=False)
  _lora: LoraConfig | None = dataclasses.field(default=None, repr=False)
  _mesh: jax.sharding.Mesh | None = dataclasses.field(default=None, repr=False)

  @property
  def image_tokenizer(self) -> ImageTokenizer:
    return self._processor.images

  @property
  def method(self) -> str:
    """What it learned to write: "mvot", "direct", "cot", "cot_no_layout" or "interleaved"."""
    return self._processor.method.name

  def logits(self, input_ids: Int[ArrayLike, "B T"]) -> Float[Array, "B T V"]:
    """Causal logits. Those of image tokens are not masked."""
    ids, config = np.asarray(input_ids), self._transformer.config
    if ids.ndim != 2 or not 0 < ids.shape[1] <= config.max_position_embeddings:
      raise ValueError(
        f"expected ids [B, T], T <= {config.max_position_embeddings}; got {ids.shape}"
      )
    if ids.min() < 0 or ids.max() >= config.vocab_size:
      raise ValueError(f"token ids run from 0 to {config.vocab_size - 1}")
    with jax.default_matmul_precision("highest"):  # Else accelerators round float32 down.
      return _logits(self._transformer, jax.numpy.asarray(ids))

  def solve(
    self,
    problem: Problem,
    decoding: str = "draft",
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    sample: int = 0,
    guidance: float = 0.0,
    edit: EditHook | None = None,
    on_step: Callable[[Step], object] | None = None,
  ) -> Trace:
    """Reasons from the problem's first frame and its actions, and reads nothing else of it.

    Args:
      problem: From `read_problems`.
      decoding: "draft" checks many tokens in a pass; "plain" writes the same ones, one at a time.
      temperature: 0 takes the likeliest token; more samples.
      top_p: Samples only among the likeliest tokens that hold this much probability.
      seed: Seeds the sampling.
      sample: Which of that seed's independent samples to draw.
      guidance: Classifier-free guidance for frames, away from those drawn with no text; 0 for none.
      edit: Called with the steps so far, after each frame is drawn. It may return a picture,
        codes or another step, to replace that frame in the trace and in what the model reads.
      on_step: Called with each step as soon as it is drawn, and edited: a way to stream them.
    """
    model = self if self.task else self._for_task(problem.task)
    picture = self._frames_of(problem)[0]
    config = DecodeConfig(
      decoding=decoding,
      temperature=temperature,
      top_p=top_p,
      seed=seed,
      sample=sample,
      guidance=guidance,
    )
    return model._solve(picture, problem.actions, config, edit, on_step)

  def solve_all(
    self,
    problems: Sequence[Problem],
    decoding: str = "draft",
    *,
    samples: int = 1,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    guidance: float = 0.0,
    cache_gib: float = 0.0,
  ) -> list[Trace]:
    """Solves in batches, and returns the first problem's `samples` traces, then the second's.

    A problem's trace n is that of `solve` with `sample=n`, whatever else is in the batch.
    `cache_gib` limits the KV cache on each device, which by default takes half of what is free.
    """
    config = DecodeConfig(
      decoding=decoding,
      temperature=temperature,
      top_p=top_p,
      seed=seed,
      guidance=guidance,
      cache_gib=cache_gib,
    )
    if samples < 1 or (samples > 1 and not temperature):
      raise ValueError(f"samples must be 1, or more with a temperature above 0; got {samples}")
    if not problems:
      return []
    model = self if self.task else self._for_task(problems[0].task)
    pictures = [self._frames_of(problem)[0] for problem in problems]
    each = (
      model._question(x, problem.actions) for x, problem in zip(pictures, problems, strict=True)
    )
    asked = [dataclasses.replace(question, sample=n) for question in each for n in range(samples)]
    traces = dict(model._reason(asked, config))
    return [model._checked(traces[i], q, pictures[i // samples]) for i, q in enumerate(asked)]

  def solve_picture(
    self,
    picture: Picture,
    actions: str | Sequence[str],
    decoding: str = "draft",
    *,
    temperature: float = 0.0,
    top_p: float = 1.0,
    seed: int = 0,
    sample: int = 0,
    guidance: float = 0.0,
    edit: EditHook | None = None,
    on_step: Callable[[Step], object] | None = None,
  ) -> Trace:
    """Reasons from a picture (a path, PIL image or uint8 array) and actions such as "right,up"."""
    config = DecodeConfig(
      decoding=decoding,
      temperature=temperature,
      top_p=top_p,
      seed=seed,
      sample=sample,
      guidance=guidance,
    )
    return self._solve(picture, actions, config, edit, on_step)

  def with_task(self, task: str, wording: str | os.PathLike[str] | None = None) -> "Model":
    """Returns the model set up for a task, with the fields of a JSON file over its wording."""
    model = self._for_task(task if task == self.task != "" else tasks.task_name(task))
    if wording is None:
      return model
    own = model._processor.template.wording
    return model._for_task(model.task, read_wording(epath.Path(wording).expanduser(), own))

  def _solve(
    self,
    picture: Picture,
    actions: str | Sequence[str],
    config: DecodeConfig,
    edit: EditHook | None,
    on_step: Callable[[Step], object] | None,
  ) -> Trace:
    if not self.task:
      raise ValueError("these weights name no task; call with_task first")
    given = _to_frame(picture)
    question = dataclasses.replace(self._question(given, actions, edit), on_step=on_step)
    ((_, trace),) = self._reason([question], config)
    return self._checked(trace, question, given)

  def _checked(self, trace: Trace, question: Question, given: Frame) -> Trace:
    """Adds what is wrong with the question itself. The model is done, and sees none of this."""
    images = self.image_tokenizer
    seen = images.decode_frame(question.codes) if images.sizes else given  # With no margin.
    flaw = questions.flaw(self.task, seen, question.actions, images.sizes)
    doubts = (flaw, *trace.doubts) if flaw else trace.doubts
    return dataclasses.replace(trace, doubts=doubts, _given=given)

  def _for_task(self, name: str, wording: Wording | None = None) -> "Model":
    template = self._processor.template
    if self.task not in ("", name):
      raise ValueError(f"the model is for {self.task}, but the task is {name}")
    if not self.task:
      task = tasks.get_text(name)
      template = Template(wording=task.WORDING, max_actions=task.MAX_ACTIONS, numbered=False)
    processor = dataclasses.replace(
      self._processor, template=dataclasses.replace(template, wording=wording or template.wording)
    )
    return dataclasses.replace(self, task=name, _processor=processor)

  def _frames_of(self, problem: Problem) -> Sequence[Frame]:
    return (
      problem.drawn_frames if self.frames == "drawn" and problem.drawn_frames else problem.frames
    )

  def _read_actions(self, actions: str | Sequence[str]) -> list[str]:
    known = self._processor.template.wording.actions
    if isinstance(actions, str):
      return tasks.read_actions(actions, known)
    return [tasks.read_action(action, known) for action in actions]

  def _question(
    self, picture: Picture, actions: str | Sequence[str], edit: EditHook | None = None
  ) -> Question:
    if edit and not self._processor.method.draws:
      raise ValueError(f"a {self.method} model draws no frame to edit")
    names = self._read_actions(actions)
    lengths.check_prompt(names, self._processor, self._transformer.config.max_position_embeddings)
    codes = self.image_tokenizer.encode_frame(self._fitted(picture))
    return Question(names, codes, functools.partial(self._edited, edit) if edit else None)

  def _fitted(self, picture: Picture) -> Frame:
    frame = _to_frame(picture)
    return files.squared(frame) if tasks.is_users_own(self.task) else frame

  def _edited(self, edit: EditHook, steps: Sequence[Step]) -> Step:
    images, given, last = self.image_tokenizer, edit(steps), steps[-1]
    if given is None:
      return last
    if isinstance(given, Step):
      last, given = dataclasses.replace(last, caption=given.caption), given.codes
    if isinstance(given, str | os.PathLike | Image.Image) or np.ndim(given) != 2:
      return dataclasses.replace(last, codes=images.encode_frame(self._fitted(given)))
    if np.shape(given) != images.shape:
      raise ValueError(f"edited codes must have shape {images.shape}; got {np.shape(given)}")
    codes = checked_codes(np.asarray(given)[None], len(images.codebook))[0]
    return dataclasses.replace(last, codes=codes.astype(int))

  def _reason(
    self, asked: Sequence[Question], config: DecodeConfig, spec: str = ""
  ) -> Iterator[tuple[int, Trace]]:
    placed = self._placed_for(batch_rows(len(asked)), spec)
    for index, trace in reason(placed, self._processor, asked, config):
      doubt = departure(trace, asked[index].actions, self._processor, self.task)
      yield index, dataclasses.replace(trace, doubts=(doubt,) if doubt else ())

  def _drawing(self, picture: Picture, actions: Sequence[str]) -> Callable[[str], Step | None]:
    return drawing(self._placed_for(rows=1), self._processor, self._question(picture, actions))

  def _placed_for(self, rows: int, spec: str = "") -> ShardedWeights:
    """Small models go to the mesh of `spec`, by default one that shares out the batch."""
    mesh = self._mesh or sharding.make_mesh(spec or sharding.data_parallel(rows))
    placed = _PLACED.setdefault(self._transformer, {})
    if mesh not in placed:
      placed[mesh] = place(self._transformer, mesh)
    return placed[mesh]


@nnx.jit
def _logits(transformer: Transformer, ids: Int[Array, "B T"]) -> Float[Array, "B T V"]:
  return transformer(ids)


def _to_frame(picture: Picture) -> Frame:
  if isinstance(picture, str | os.PathLike):
    return files.read_picture(epath.Path(picture).expanduser())
  return files.as_frame(picture)
