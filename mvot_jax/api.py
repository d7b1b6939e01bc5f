"""The public `Model` class, and `load`, which opens one."""

import dataclasses
import functools
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax
import numpy as np
from etils import epath
from jaxtyping import Array, ArrayLike, Float, Int

from mvot_jax.backbones.base import ModelFiles
from mvot_jax.checkpoints import store, tensors, upload
from mvot_jax.checkpoints.data_record import NOTE, problem_hashes
from mvot_jax.environments.registry import TaskLike, resolve_task
from mvot_jax.environments.typed_actions import read_wording
from mvot_jax.episode import Episode, Image, Part, Text
from mvot_jax.io import plugins
from mvot_jax.io.files import Location
from mvot_jax.model import sharding
from mvot_jax.model.canvas_config import CanvasConfig
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.network import Attention, OnLogits, check_batch
from mvot_jax.sampling import checks, decode_loop, rollout
from mvot_jax.sampling.config import DecodeConfig, check_samples
from mvot_jax.sampling.rollout import EditFrame, EditWords
from mvot_jax.sampling.session import Session
from mvot_jax.sampling.trace import Step, Trace
from mvot_jax.sequences import batch as batches
from mvot_jax.sequences import methods
from mvot_jax.sequences.batch import Batch
from mvot_jax.sequences.contexts import ContextPolicy
from mvot_jax.sequences.methods import Method
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.prompts import ImageLike, has_open_list, make_prompt
from mvot_jax.sequences.rows import make_row
from mvot_jax.task import Problem, Wording
from mvot_jax.tokenizers.codec import ImageTokenizer
from mvot_jax.tokenizers.vocabulary import image_format_named

Params = Any  # A pytree of arrays.
_ATTENTION_LAYERS = ("k_proj", "o_proj", "q_proj", "v_proj")


def load(
  source: Location,
  dtype: str = "float32",
  adapter: Location | None = None,
  *,
  vqgan: Location | None = None,
  mesh: str = "",
  vq_dtype: str = "",
  quantize: str = "",
  method: Method | str | None = None,
  context: ContextPolicy | str | None = None,
  image_tokenizer: ImageTokenizer | str | None = None,
) -> "Model":
  """Opens one of our models, Chameleon's weights, or a Llama, a Mistral, a Qwen2 or a Qwen3.

  Args:
    source: A shipped name such as "maze-small", a model's or a run's folder, a PEFT adapter that
      names its base, or a hub id.
    dtype: The type of the weights and activations: "float32" or "bfloat16".
    adapter: A PEFT adapter for a Chameleon `source`.
    vqgan: Meta's vqgan.ckpt, or another checkpoint, if `source` has no VQ decoder.
    mesh: Where pretrained weights go, such as "tensor=4". By default, over all accelerators.
    vq_dtype: The type of Chameleon's VQGAN: "bfloat16", as the authors run it, or "float32". By
      default the one that the model was trained with here, or else float32.
    quantize: "int8" or "int4" rounds the matrices of pretrained blocks as they are read. They
      are then frozen, so train such a model through an adapter.
    method: Replaces the stored method. A model that was saved with your own needs it again,
      since a folder only names your code and never imports it.
    context: Replaces the stored context policy, as `method` does the method.
    image_tokenizer: Replaces the stored image tokenizer in the same way.
  """
  replacements = store.Replacements.resolve(method, context, image_tokenizer)
  files = ModelFiles(source, adapter, vqgan, vq_dtype)
  model = Model(**vars(store.read(files, dtype, mesh, quantize, replacements)))
  if method:
    methods.check_fits_tasks(model.processor.method, model.processor.tasks.values())
  if context:
    check_context(model.network.config, model.processor)
  return model


def check_context(config: TransformerConfig, processor: Processor) -> None:
  """Refuses a context policy that a transformer's window cannot read."""
  if isinstance(config, CanvasConfig) and processor.has_separators:
    raise ValueError(
      "with a window, a model that draws in parallel needs the context recent or latest; "
      "for another, train a new model with --window=0"
    )


@dataclasses.dataclass(frozen=True)
class _StaticFields:
  """A model's fields other than its network. A change in a compared field makes JAX recompile."""

  frames: str
  processor: Any
  backbone: Any
  history: Any = dataclasses.field(compare=False, repr=False)
  priors: Any = dataclasses.field(compare=False, repr=False)
  data_record: Any = dataclasses.field(compare=False, repr=False)


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Model(store.Contents):
  """A transformer with its tokenizers, wording and method. `load` and `new_model` make one.

  It is immutable, and a pytree whose leaves are its weights: pass it into `jax.jit` as an argument.

  Attributes:
    frames: The art that it was trained on: "drawn" or "given"; empty for a mixture.
    history: Its training log.
    priors: The names of the priors that it was given; None if its files do not say.
    data_record: What it was trained on, which `evaluate` goes by; None if nothing is recorded.
  """

  def tree_flatten_with_keys(self) -> tuple[list[Any], _StaticFields]:
    names = (field.name for field in dataclasses.fields(_StaticFields))
    static = _StaticFields(*(getattr(self, name) for name in names))
    return [(jax.tree_util.GetAttrKey("network"), self.network)], static

  @classmethod
  def tree_unflatten(cls, static: _StaticFields, children: Sequence[Any]) -> "Model":
    return cls(network=children[0], **vars(static))

  def __repr__(self) -> str:
    return f"Model(task={self.task!r}, frames={self.frames!r})"

  @property
  def task(self) -> str:
    """The name of the task that it is set up for; empty for weights from elsewhere."""
    return self.processor.task_name

  @property
  def method(self) -> str:
    """The name of its method, such as "mvot" or "cot"."""
    return self.processor.method.name

  @property
  def draw(self) -> str:
    """How it draws a frame: "sequential" is code by code, and "parallel" is in one pass."""
    return self.processor.draw

  @property
  def tasks(self) -> tuple[str, ...]:
    """The names of all the tasks that it was trained on."""
    return tuple(self.processor.tasks)

  @property
  def image_tokenizer(self) -> ImageTokenizer:
    """The tokenizer that turns its images into codes."""
    return self.processor.images.as_image_tokenizer()

  @property
  def code_ids(self) -> slice:
    """The token ids of the image codes: code c is the token `code_ids.start + c`."""
    return self.processor.vocabulary.codes

  @functools.cached_property
  def fingerprint(self) -> str:
    """A short digest that changes with the weights. Use it as the key of anything you cache."""
    weights = tensors.to_tensors(self.network.transformer())
    return self.loaded_as or f"{tensors.fingerprint(weights)} {self.network.dtype}"

  # Weights

  @property
  def params(self) -> Params:
    """A pytree of the trainable arrays: all of the weights, or only the adapter's."""
    return jax.tree.map(lambda x: x, self.network.params)

  def with_params(self, params: Params) -> "Model":
    """Returns a model with other values for `params`. It works under `jax.grad`."""
    wanted, found = (jax.tree.map(np.shape, x) for x in (self.network.params, params))
    if jax.tree.flatten(found) != jax.tree.flatten(wanted):
      raise ValueError("params must have the structure and the shapes of this model's params")
    network = self.network.with_params(jax.tree.map(lambda x: x, params))
    return dataclasses.replace(self, network=network, loaded_as="")

  def with_lora(
    self,
    rank: int = 8,
    *,
    alpha: float | None = None,
    dropout: float = 0.0,
    targets: Sequence[str] = _ATTENTION_LAYERS,
    train_head: bool | Literal["images"] = False,
    seed: int = 0,
  ) -> "Model":
    """Returns the model with a new LoRA adapter, which alone is trainable and starts as a no-op.

    Args:
      rank: The rank of each update.
      alpha: An update is scaled by alpha / rank. By default it is twice the rank.
      dropout: The rate of dropout on the adapter's input, when a `key` is given.
      targets: The layers that it adapts. The MLP's are gate_proj, up_proj and down_proj.
      train_head: Whether the whole output head is trained beside it. With "images", only its rows
        of image codes are trained, which is an eighth of the 7B's head. A language model always
        trains the rows of its new tokens, and no others.
      seed: Seeds its first values.
    """
    names = targets.replace(",", " ").split() if isinstance(targets, str) else targets
    if train_head not in (False, True, "images"):
      raise ValueError(f'train_head must be True, False or "images"; got {train_head!r:.40}')
    head_rows = self.backbone.trained_head_rows(train_head, self.code_ids)
    adapter = LoraConfig(
      rank=rank,
      alpha=2.0 * rank if alpha is None else alpha,
      dropout=dropout,
      targets=tuple(sorted(set(names))),
      trains_head=train_head not in (False, "images"),
      head_rows=head_rows,
    )
    network = self.network.with_lora(adapter, seed)
    if adapter.trains_head:
      network = network.with_base_head(self.backbone.base_head() if self.loaded_as else None)
    return dataclasses.replace(self, network=network, loaded_as="")

  def without_lora(self) -> "Model":
    """Returns the base model, which shares this model's memory: the reference for a KL term.

    If the adapter trains the head, the base's head must be fetched, so call this outside `jax.jit`.
    """
    if not self.network.adapter:
      return self
    backbone = self.backbone.without_adapter()
    read_head = self.network.base_head if backbone is self.backbone else backbone.base_head()
    head = read_head() if read_head and self.network.adapter.trains_head else None
    network = self.network.without_lora(head)
    return dataclasses.replace(self, network=network, backbone=backbone, loaded_as="")

  def with_mesh(self, mesh: str, attention: str = "auto") -> "Model":
    """Returns the model sharded over a mesh such as "fsdp=4,tensor=2". `attention` is a kernel."""
    network = self.network.on_mesh(sharding.make_mesh(mesh), attention)
    return dataclasses.replace(self, network=network)

  def with_remat(self, donate: bool = False) -> "Model":
    """Returns the model with stacked, rematerialized layers, as training a large model needs.

    Stacking copies the weights. With `donate` the old weights are deleted as they are copied, so
    that the model is never in memory twice. No model that shared them can be used afterwards.
    """
    return dataclasses.replace(self, network=self.network.for_training(True, donate))

  def save(self, folder: str | os.PathLike[str]) -> None:
    """Writes a folder that `load` opens. For a tuned model, it holds only what was trained.

    It may overwrite a saved model of the same kind. Given a training run's folder, it writes to the
    run's `model` subfolder.
    """
    path = epath.Path(folder).expanduser()
    if (path / "train.settings.json").exists():
      path /= "model"
    store.check_free(self, path)
    store.write(self, path)

  def push_to_hub(
    self,
    repo_id: str,
    *,
    private: bool = True,
    replace: bool = False,
    license: str = "",
    scores: Mapping[str, Any] | None = None,
    token: str | None = None,
  ) -> str:
    """Uploads what `save` writes to the Hugging Face hub, and returns the repository's address.

    Args:
      repo_id: Its name, as owner/model. `load` then takes that name.
      private: Whether only you may see it. If so, a public repository of that name is refused.
      replace: Whether to replace all that the repository holds. If not, it must be new or empty.
      license: The hub's name of a licence for the card, such as "apache-2.0".
      scores: What `evaluate` returned, for the card.
      token: By default, the one that you logged in with.
    """
    return upload.push_to_hub(self, repo_id, private, replace, license, scores, token)

  # Episodes

  def with_task(self, task: TaskLike, wording: Location | Wording | None = None) -> "Model":
    """Returns the model set up for a task. A `wording` or its JSON file overrides the task's."""
    is_own = isinstance(task, str) and task in self.tasks
    given = self.processor.tasks[str(task)] if is_own else resolve_task(task)
    if self.task and given.name not in self.tasks:
      raise ValueError(f"the model is for {' and '.join(self.tasks)}, but the task is {given.name}")
    if given.name == self.task and wording is None:
      return self
    if self.task:
      processor = self.processor.for_task(given.name)
    else:
      methods.check_fits_tasks(self.processor.method, [given])
      processor = self.processor.with_tasks([given])
    if wording is not None:
      if not isinstance(wording, Wording):
        wording = read_wording(epath.Path(wording).expanduser(), processor.task.wording)
      processor = processor.with_tasks([processor.task.with_words(wording=wording)])
    return dataclasses.replace(self, processor=processor)

  def with_method(
    self, method: Method | str | None = None, context: ContextPolicy | str | None = None
  ) -> "Model":
    """Returns the same weights with another method, another context policy, or both."""
    method, context = methods.resolve(
      plugins.resolve(method, "method") or self.processor.method,
      plugins.resolve(context, "context") or self.processor.context,
    )
    if method.name != self.method:
      methods.check_fits_tasks(method, self.processor.tasks.values())
    processor = dataclasses.replace(self.processor, method=method, context=context)
    check_context(self.network.config, processor)
    return dataclasses.replace(self, processor=processor)

  def with_draw(self, draw: str) -> "Model":
    """Returns a pretrained model that is to be tuned to draw in the "parallel" way, or in sequence.

    A small model keeps the way that `new_model` gave it.
    """
    image_format_named(draw)
    if draw != self.draw and not self.backbone.is_pretrained:
      raise ValueError(f"a small model keeps its way to draw, which is {self.draw}")
    return dataclasses.replace(self, processor=dataclasses.replace(self.processor, draw=draw))

  def episode(self, problem: Problem) -> Episode:
    """Returns the problem's true trace, as the model's method trains on it."""
    processor = self._for_problem(problem).with_task(problem.definition).processor
    episode = processor.episode(problem.with_frames(self.frames))
    notes = {**episode.notes, NOTE: problem_hashes(problem)}  # A `Trainer` records these.
    return dataclasses.replace(episode, notes=notes)

  def prompt(
    self,
    picture: ImageLike | Sequence[ImageLike],
    actions: str | Sequence[str] = (),
    *,
    mission: str = "",
    start: str = "",
  ) -> Episode:
    """Returns the episode that `generate` starts from, for an image and a list of actions.

    A model of interleaved data takes a list of any number of images, and a question. Each
    `<image>` in the question places an image, and those that are left follow it.
    A task whose problems each have a `mission`, as BabyAI's do, needs that too. For a maze in other
    people's art, `start` names the marker to start from: by its colour, its cell such as "0,2", or
    its side, such as "top". A prompt for a `session` needs no actions.
    """
    if not self.task:
      raise ValueError("these weights name no task; call with_task first")
    positions = self.network.config.max_position_embeddings
    return make_prompt(self.processor, picture, actions, positions, mission, start, self.frames)

  def embed(self, image: Image) -> Float[np.ndarray, "h w D"]:
    """Returns the vectors that the model reads for an image, one for each of its codes."""
    if not isinstance(image, Image):
      raise ValueError(f"expected an Image, a part of an episode; got {type(image).__name__}")
    return self.network.embeddings()[self.code_ids][self.processor.codes(image)]

  def pack(self, episodes: Sequence[Episode]) -> Batch:
    """Returns a batch of arrays with one episode in each row."""
    return batches.pack(self.processor, episodes, self.network.config.max_position_embeddings)

  # Differentiable outputs. They apply dropout only if they are given a random `key`.

  def log_probs(
    self, batch: Batch, temperature: float = 1.0, *, key: Array | None = None
  ) -> Float[Array, "B L"]:
    """Returns each target's log probability among the tokens that sampling allows there.

    The result has the shape of `batch.weights`, and is 0 wherever the weight is 0.
    """
    if not isinstance(temperature, jax.Array) and not temperature > 0:
      raise ValueError(f"temperature must be above 0; got {temperature}")
    return self.network.log_probs(self.processor.vocabulary, check_batch(batch), temperature, key)

  def hidden(self, batch: Batch, *, key: Array | None = None) -> Float[Array, "B L D"]:
    """Returns the last layer's state at each position that has a target, before the last norm."""
    return self.network.hidden(check_batch(batch), key)

  def map_logits(self, fn: OnLogits, batch: Batch, *, key: Array | None = None) -> Any:
    """Returns `fn(logits, targets)`: an array or a pytree, with numbers for each token.

    `fn` gets the whole vocabulary for a chunk of positions, as [B, T, V] and [B, T], so that all
    of the logits are never in memory at once.
    """
    return self.network.map_logits(fn, check_batch(batch), key)

  def sum_logits(
    self, fn: OnLogits, batch: Batch, weights: Mapping[str, ArrayLike], *, key: Array | None = None
  ) -> tuple[Float[Array, ""], dict[str, Array]]:
    """Returns a weighted sum of what `fn(logits, targets)` gives, faster than `map_logits` can.

    `fn` returns named numbers. This returns the sum of `numbers[name] * weights[name]` over the
    names in `weights`, and the numbers themselves, which have no gradient. No chunk of logits is
    computed twice.
    """
    return self.network.sum_logits(fn, check_batch(batch), dict(weights), key)

  def logits(self, input_ids: Int[ArrayLike, "B T"]) -> Float[Array, "B T V"]:
    """Returns causal logits [B, T, V] for token ids [B, T]. Image codes are not masked out."""
    return self.network.causal_logits(np.asarray(input_ids))

  def attention(self, episode: Episode, layer: int = 0) -> Attention:
    """Returns one layer's attention over the episode, [heads, T, T], and the tokens' labels."""
    if not isinstance(episode, Episode):
      raise ValueError(f"expected an Episode; got {type(episode).__name__}")
    if not episode.parts[-1].generated:  # A row ends with what is generated.
      episode = episode.then(Text(generated=True))
    row = make_row(self.processor, episode)
    return self.network.attention_map(self.processor, row, layer)

  # Sampling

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
    refine: int = 0,
    edit: EditFrame | None = None,
    edit_words: EditWords | None = None,
    on_step: Callable[[Step], object] | None = None,
    check: bool = True,
  ) -> Trace:
    """Reasons from the problem's first frame and its actions, and reads nothing else of it.

    Once the model is done, its trace is checked, and what is wrong with it is put in `doubts`.

    Args:
      problem: A problem from `read_problems` or `draw_problems`.
      decoding: "draft" is speculative decoding; "plain" writes the same tokens, one in each pass.
      temperature: 0 takes the likeliest token; more samples.
      top_p: Samples only among the likeliest tokens that hold this much probability.
      seed: Seeds the sampling.
      sample: Which of that seed's independent samples to generate.
      guidance: Classifier-free guidance for frames, away from those drawn with no text; 0 for none.
      refine: The most passes that redraw a parallel frame, each given more of its own codes.
      edit: Called with the steps so far, after each frame is drawn. It may return an image,
        codes or another step, to replace that frame in the trace and in what the model reads.
      edit_words: Called with the episode so far, after each text. It may return other words.
      on_step: Called with each step as soon as it is drawn, and edited: a way to stream them.
      check: Whether a plan or a Sudoku with doubts raises `PlanError`. An edited one never does.
    """
    trace = self._for_problem(problem).solve_picture(
      problem.with_frames(self.frames).given_images,
      problem.actions,
      decoding,
      mission=problem.mission,
      start=problem.start,
      temperature=temperature,
      top_p=top_p,
      seed=seed,
      sample=sample,
      guidance=guidance,
      refine=refine,
      edit=edit,
      edit_words=edit_words,
      on_step=on_step,
      check=check,
    )
    if not (edit or edit_words):
      trace = checks.check_against_puzzle(trace, problem)
      if check and trace.plan is not None and trace.doubts:
        raise checks.PlanError(trace)
    return trace

  def solve_picture(
    self,
    picture: ImageLike | Sequence[ImageLike],
    actions: str | Sequence[str] = (),
    decoding: str = "draft",
    *,
    mission: str = "",
    start: str = "",
    edit: EditFrame | None = None,
    edit_words: EditWords | None = None,
    on_step: Callable[[Step], object] | None = None,
    check: bool = True,
    **sampling: Any,
  ) -> Trace:
    """Reasons as `solve` does, but from an image and from actions such as "right,up".

    The image is a path, a PIL image or a uint8 array. A planner takes no actions. `prompt` says
    what a model of interleaved data takes, and what `mission` and `start` are.
    """
    prompt = self.prompt(picture, actions, mission=mission, start=start)
    if edit and not self.processor.draws:
      raise ValueError(f"a {self.method} model draws no frame to edit")
    hooks = rollout.Hooks(self.processor, edit, edit_words, on_step)
    ((_, trace),) = self.generate([prompt], decoding, edit=lambda _, x: hooks(x), **sampling)
    if len(hooks.steps) == len(trace.steps):  # They differ if the method inserted frames.
      trace = dataclasses.replace(trace, steps=tuple(hooks.steps))
    trace = checks.check_against_image(trace, self.processor, self.frames, hooks.has_edited)
    if check and self.processor.task.raises_doubts and trace.doubts and not hooks.has_edited:
      raise checks.PlanError(trace)
    return trace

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
    refine: int = 0,
    cache_gib: float = 0.0,
  ) -> list[Trace]:
    """Solves in batches, and returns the first problem's `samples` traces, then the second's.

    A problem's trace n is that of `solve` with `sample=n`, whatever else is in the batch.
    `cache_gib` limits the KV cache on each device, which by default takes half of what is free.
    `samples` has the limits of `generate`. A plan that fails only has `doubts` here.
    """
    if isinstance(problems, Problem):
      raise ValueError("solve_all takes a list of problems; for one, call solve")
    problems = list(problems)
    check_samples(samples, len(problems), temperature)
    # A model with no task takes the first problem's task for all of the problems.
    first = self._for_problem(problems[0]) if problems else self
    tasks = [self._for_problem(x).task if self.task else first.task for x in problems]
    traces = dict[int, Trace]()
    for model in map(first.with_task, dict.fromkeys(tasks)):
      indices = [index for index, task in enumerate(tasks) if task == model.task]
      group = (problems[index].with_frames(self.frames) for index in indices)
      sampled = model.generate(
        [model.prompt(x.given_images, x.actions, mission=x.mission, start=x.start) for x in group],
        decoding,
        samples=samples,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        guidance=guidance,
        refine=refine,
        cache_gib=cache_gib,
      )
      for number, trace in sampled:
        index, sample = indices[number // samples], number % samples
        trace = checks.check_against_image(trace, model.processor, model.frames)
        traces[index * samples + sample] = checks.check_against_puzzle(trace, problems[index])
    return [traces[index] for index in range(len(traces))]

  def generate(
    self,
    episodes: Sequence[Episode],
    decoding: str = "draft",
    *,
    samples: int = 1,
    edit: Callable[[int, Episode], Part | None] | None = None,
    max_parts: int | None = None,
    **sampling: Any,
  ) -> Iterator[tuple[int, Trace]]:
    """Continues episodes from wherever they stand, and yields each trace as soon as it ends.

    Each comes with its index: the first episode's `samples`, then the second's, and so on.

    Args:
      episodes: Prompts, or episodes that are partly done. All of their parts count as given.
      decoding: "draft" or "plain", as for `solve`.
      samples: How many traces to sample for each episode: at most 65,536, and a million in all.
      edit: Called with a trace's index and its episode, after each generated part. It may return
        a part to be given in that one's place.
      max_parts: If set, each trace stops after this many generated parts.
      sampling: `temperature`, `top_p`, `seed`, `sample`, `guidance`, `refine` and `cache_gib`.
    """
    config = self._decode_config(decoding=decoding, **sampling)
    check_samples(samples, len(episodes), config.temperature)
    if any(has_open_list(episode) and not episode.actions for episode in episodes):
      self.processor.task.read_actions(())  # This raises: only a session does without a list.
    if episodes and not self.task:
      raise ValueError("these weights name no task; call with_task first")
    is_greedy = not config.temperature
    rollouts = list[rollout.Rollout]()
    for episode, sample in itertools.product(episodes, range(samples)):
      own_edit = functools.partial(edit, len(rollouts)) if edit else None
      rollouts.append(
        rollout.Rollout(
          self.processor, episode, sample, own_edit, max_parts, is_greedy, config.refine
        )
      )
    weights = decode_loop.sampling_weights(self.network, rollout.batch_rows(len(rollouts) or 1))
    traces = rollout.run_all(weights, rollouts, config) if rollouts else ()
    return ((index, checks.check_follows_actions(trace, self.processor)) for index, trace in traces)

  def session(
    self,
    decoding: str = "draft",
    *,
    rows: int = 8,
    max_length: int = 0,
    guidance: float = 0.0,
    refine: int = 0,
    cache_gib: float = 0.0,
  ) -> Session:
    """Returns a `Session`, which imagines steps from any node. Use it in a `with` statement.

    Args:
      decoding: As for `solve`, and so are `guidance` and `refine`.
      rows: How many steps are drawn at once, and how many paths the cache holds.
      max_length: The tokens that a row has room for at first, if they are more than a trace from
        the root is expected to need. A longer context makes the cache grow, and compiles anew.
      cache_gib: As for `solve_all`. It may lower `rows`.
    """
    if not self.task:
      raise ValueError("these weights name no task; call with_task first")
    options = {"guidance": guidance, "refine": refine, "cache_gib": cache_gib}
    config = self._decode_config(decoding=decoding, **options)
    return Session(self.network, self.processor, config, rows, max_length)

  def _decode_config(self, **settings: Any) -> DecodeConfig:
    """Returns the settings of decoding, or refuses those that this model has no use for."""
    config = DecodeConfig(**settings)
    if config.guidance and not self.processor.draws:
      raise ValueError(f"guidance is for frames, and a {self.method} model draws none")
    if config.refine and "reveal_share" not in (self.priors or ()):
      raise ValueError("refine needs a model that was trained with --draw=parallel --reveal_share")
    return config

  def _for_problem(self, problem: Problem) -> "Model":
    """Returns the model set up for a problem's task, or unchanged if it has only other tasks."""
    if not isinstance(problem, Problem):
      raise ValueError(f"expected a Problem; got {type(problem).__name__}")
    if self.task and problem.task not in self.tasks:
      return self
    return self.with_task(problem.definition)
