"""Our side of each part of the benchmark, and the sizes that it runs at."""

import dataclasses
import itertools
import math
import time
import zlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import mvot_jax
from mvot_jax.checkpoints import tensors
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.problems import listed_source
from mvot_jax.experiments import host, recipes
from mvot_jax.experiments.diagnostics import workloads
from mvot_jax.experiments.diagnostics.comparison import Contender
from mvot_jax.experiments.diagnostics.peer_inputs import CODE_CHANNELS, PeerExample, random_tensor
from mvot_jax.experiments.diagnostics.workloads import DecodingTrial, TrainingTrial, Workload
from mvot_jax.model import sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.sampling.clients import Client, Reply, Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import sampling_weights
from mvot_jax.sampling.rollout import Rollout, build_grammar
from mvot_jax.sampling.sampler import Sampler
from mvot_jax.scoring.evaluate import evaluate_problems
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import make_row
from mvot_jax.splits import spread
from mvot_jax.task import Wording
from mvot_jax.tokenizers.codec import FrameCodec, Quantizer
from mvot_jax.tokenizers.text import PieceTokenizer
from mvot_jax.training.log import row_flops

_TIMED_BATCHES = 32  # This many batches are built to time the input pipeline alone.
_WARM_UP_PROBLEMS = 16


@dataclasses.dataclass(frozen=True, kw_only=True)
class BenchPreset:
  """The sizes of everything that the benchmark runs. The defaults follow the paper's sequences."""

  trained: Workload
  decoded: Workload
  dtype: str = "float32"
  remat: bool = False
  actions: int = 9  # The paper's mean maze.
  instruction_tokens: int = 100  # With the actions, about the length of the paper's prompt.
  branches: int = 5
  padded_lengths: tuple[int, int] = (2600, 1299)  # The released code's context and target.
  traces: int = 8  # For each model.
  problems: int = 200  # In the smaller dataset. The larger has ten times as many.
  compiles_peer: bool = True  # Adds a contender with `torch.compile`.
  startup_models: tuple[str, ...] = ("maze-small", "minibehavior-small", "frozenlake-small")
  run_flags: tuple[str, ...] = ()


def _workload(width: int, inner: int, layers: int, heads: int, vocab: int, **rest: Any) -> Workload:
  sizes = TransformerConfig(
    vocab_size=vocab,
    hidden_size=width,
    intermediate_size=inner,
    num_hidden_layers=layers,
    num_attention_heads=heads,
    num_key_value_heads=heads,
  )
  return Workload(sizes=sizes, matches_peer=True, **rest)


_7B = Workload(matches_peer=True)
_TINY = _workload(16, 32, 1, 2, 256, frame_side=5, num_codes=64)
PRESETS = {
  "cpu": BenchPreset(
    trained=_workload(256, 688, 4, 4, 16384), decoded=_workload(768, 2048, 11, 12, 16384)
  ),
  "7b": BenchPreset(trained=_7B, decoded=_7B, dtype="bfloat16", remat=True),
  "tiny": BenchPreset(
    trained=_TINY,
    decoded=_TINY,
    actions=3,
    instruction_tokens=5,
    branches=2,
    padded_lengths=(100, 40),
    traces=1,
    problems=3,
    compiles_peer=False,
    startup_models=("frozenlake-small",),
    run_flags=("--steps=2", "--sizes=3", "--test_count=2"),
  ),
}


class _RandomCodes(Quantizer):
  """A stand-in for Chameleon's VQGAN, whose random codes depend only on the image's pixels."""

  def __init__(self, workload: Workload):
    self.shape = (workload.frame_side, workload.frame_side)
    self.codebook = random_tensor("codebook", (workload.num_codes, CODE_CHANNELS))

  def encode_frame(self, image: np.ndarray) -> np.ndarray:
    rng = np.random.default_rng(zlib.crc32(image.tobytes()))
    return rng.integers(len(self.codebook), size=self.shape)

  def decode_frame(self, codes: np.ndarray) -> np.ndarray:
    """Always raises, because random codes cannot be decoded."""
    raise ValueError("random codes show nothing")

  def to_json(self) -> dict[str, Any]:
    return {}


def _make_maze(preset: BenchPreset, workload: Workload) -> tuple[mvot_jax.Problem, Processor]:
  """Returns a maze, and stand-ins for Chameleon's tokenizers that give a token for each word."""
  problems = mvot_jax.draw_problems("maze", 100, sizes=[5])
  problem = next(each for each in problems if len(each.actions) == preset.actions)
  actions, instruction = problem.definition.wording.actions, "Walk " * preset.instruction_tokens
  wording = Wording(instruction=instruction, actions=actions, ending="Done. ", before_picture="")
  pieces = ["Walk ", "Go", "Done", "The", ". ", "."]
  pieces += [f" {word}" for word in (*actions, "answer", "is", *"ABCD")]
  codes = _RandomCodes(workload)
  return problem, Processor(
    tasks={"maze": problem.definition.with_words(wording=wording, max_actions=preset.actions)},
    task_name="maze",
    text=PieceTokenizer(pieces, workload.vocabulary.codes.stop),
    images=FrameCodec(codes, codes.shape),
    vocabulary=workload.vocabulary,
  )


class _JaxContender(Contender):
  """A contender that counts the time that JAX spends compiling."""

  def __init__(self) -> None:
    self.platform = jax.default_backend()
    jax.monitoring.register_event_duration_secs_listener(self._count_compile_time)

  def peak_bytes(self) -> int:
    on_device = (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    return on_device or super().peak_bytes()

  def _count_compile_time(self, event: str, duration_secs: float, **_: object) -> None:
    if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
      self.compile_seconds += duration_secs


class MachineLimits(Contender):
  """The machine's peak speeds, measured with the settings that the other contenders get."""

  def __init__(self, dtype: str):
    self._dtype = dtype

  def run(self) -> dict[str, Any]:
    limits = workloads.measure_limits(self._dtype)
    return {"device": jax.devices()[0].device_kind, "jax": jax.__version__, **limits}


class LoraTraining(_JaxContender):
  """The trainer's own input pipeline and step. A batch holds one example's rows."""

  def __init__(self, preset: BenchPreset):
    super().__init__()
    host.free_memory_after_compiling()  # `mvot train` makes these two calls too.
    host.return_freed_memory()
    self._preset = preset
    self._problem, self._processor = _make_maze(preset, preset.trained)
    recipe = recipes.for_chameleon("anole-7b")
    self._recipe = recipe.with_flags(steps=1000, dtype=preset.dtype, remat=preset.remat)
    rows = math.ceil((preset.actions + 1) / preset.branches)
    self._trial = TrainingTrial(preset.trained, self._recipe, workloads.peer_mesh(rows))
    source = listed_source(
      self._problem.definition, {"train": [self._problem], "validation": []}, "drawn"
    )
    settings = RowSettings(
      batch_size=rows, branches=preset.branches, sample_branches=False, change_weight=1
    )
    batches = Batches(source, self._processor, settings, seed=0)
    start = time.perf_counter()
    self._batch, *_ = [batches[number] for number in range(_TIMED_BATCHES)]
    self._input_seconds = (time.perf_counter() - start) / _TIMED_BATCHES

  def warm_up(self) -> float:
    """Takes one step to compile it, and returns the loss before that step, with no dropout."""
    loss = self._trial.stepper.validate(self._trial.state, [self._batch])["loss"]
    self.run()
    return loss

  def run(self) -> None:
    self._trial.step(self._batch)

  def peer_example(self) -> PeerExample:
    """Returns the same example and recipe in the form that the peer trains on.

    Our packed row is a tree: each branch sees the shared trunk up to its fork, and then its own
    stem. The peer gets each leaf of a branch as a separate (context, target) row.
    """
    vocabulary, adapter = self._processor.vocabulary, self._recipe.adapter.lora()
    row = make_row(self._processor, self._processor.episode(self._problem))
    rows = []
    for branch in row.branches:
      for leaf in (branch.words.tokens, branch.frame.tokens):
        if leaf:
          cut = leaf.index(vocabulary.sep) + 1
          rows.append(([*row.trunk[: branch.fork], *branch.stem, *leaf[:cut]], leaf[cut:]))
    return PeerExample(
      rows=rows,
      padded_lengths=self._preset.padded_lengths,
      pad=vocabulary.pad,
      codes=vocabulary.codes,
      sizes=self._preset.trained.sizes,
      dtype=self._preset.dtype,
      lora={
        "r": adapter.rank,
        "lora_alpha": adapter.alpha,
        "lora_dropout": adapter.dropout,
        "target_modules": list(adapter.targets),
        "modules_to_save": ["lm_head"],
      },
      learning_rate=self._recipe.optimization.learning_rate,
    )

  def count_work(self) -> dict[str, Any]:
    """Returns each side's tokens for the example, its FLOPs, and the time to make its batch."""
    rows = self.peer_example().rows
    # The FLOPs leave out padding: the first step has no stem, and the ending no frame.
    unpadded = dataclasses.replace(self._batch.shape, branches=self._preset.actions)
    return {
      "tokens": {
        "ours": self._batch.tokens.size,
        "peer_unpadded": sum(len(context) + len(target) for context, target in rows),
        "peer_padded": len(rows) * sum(self._preset.padded_lengths),
      },
      "input_seconds": self._input_seconds,
      "model_flops": row_flops(self._preset.trained.sizes, unpadded, trains_blocks=False),
    }


class FrameDecoding(_JaxContender):
  """Decoding one long frame after a prompt and two frames, plainly or from a synthetic draft.

  The draft is `true_tokens` with `wrong_share` of its codes replaced.
  """

  def __init__(self, preset: BenchPreset, true_tokens: list[int], wrong_share: float):
    super().__init__()
    workload = preset.decoded
    problem, processor = _make_maze(preset, workload)
    episode, vocabulary = processor.episode(problem), processor.vocabulary
    # The three parts after the prompt are a step's words, its frame, and the next step's words.
    context = [*processor.context_tokens(episode.before(episode.prompt_length + 3)), vocabulary.sep]
    codes = workload.frame_side**2
    draft = np.array(true_tokens, int)
    rng = np.random.default_rng(0)
    wrong = 1 + rng.permutation(codes)[: math.ceil(wrong_share * codes)]
    shifted = draft[wrong] - vocabulary.first_code + rng.integers(1, workload.num_codes, len(wrong))
    draft[wrong] = vocabulary.first_code + shifted % workload.num_codes
    request = Request(context=context, grammar_states=range(1 + codes), draft=draft.tolist())
    mesh = sharding.make_mesh()
    transformer = workload.random_transformer(preset.dtype, mesh)
    decoding = "draft" if true_tokens else "plain"
    self._trial = DecodingTrial(transformer, mesh, build_grammar(processor), request, decoding)

  def run(self) -> Reply:
    reply = self._trial.decode()
    self.passes = reply.passes
    return reply

  def count_work(self) -> dict[str, int]:
    """Returns the model's parameters, and the bytes that plain decoding reads for the frame."""
    parameters = sum(weight.size for weight in self._trial.model.weights)
    return {"parameters": parameters, "bytes_a_frame": self._trial.bytes_read()}


class TraceDecoding(_JaxContender):
  """`Model.solve` on one test problem at a time, from pixels to answer."""

  def __init__(self, load: Callable[[], mvot_jax.Model], data: str, count: int, decoding: str):
    super().__init__()
    self._model = model = load()
    self._decoding = decoding
    if data:
      problems = mvot_jax.read_problems(data, frames=model.frames or None, task=model.task)
      self._problems = (spread(problems, count) * count)[:count]
    else:
      sizes: Any = model.processor.images.sizes
      self._problems = mvot_jax.draw_problems(model.task, count, split="test", sizes=sizes)

  def warm_up(self) -> list[Any]:
    """Solves the problems once, and returns each trace's steps and ending for comparison."""
    self.run()
    return [
      ([(step.text, step.codes.tolist(), step.caption) for step in trace.steps], trace.ending)
      for trace in self._traces
    ]

  def run(self) -> None:
    self._traces = [self._model.solve(each, self._decoding, check=False) for each in self._problems]

  @property
  def passes(self) -> int:
    """The forward passes of the last run."""
    return sum(trace.passes for trace in self._traces)

  def changed_share(self) -> float:
    """Returns the share of codes that change between true frames, which bounds a draft's gain."""
    encode = self._model.processor.images.encode_known_frame
    shares = []
    for problem in self._problems:
      codes = [encode(frame, problem.size) for frame in problem.frames]
      shares += [np.mean(before != after) for before, after in itertools.pairwise(codes)]
    return float(np.mean(shares))

  def record_requests(self) -> tuple[tuple[Any, ...], list[list[int]]]:
    """Solves the problems while recording each request to the sampler, for the peer to repeat.

    Returns the arguments of `PeerDecoding`, which include the requests, and the tokens that our
    sampler gave for each request.
    """
    model, grammar = self._model, build_grammar(self._model.processor)
    requests, replies = [], []

    def record(client: Client[mvot_jax.Trace]) -> Client[None]:
      try:
        request = next(client)
        while True:
          reply = yield request
          requests.append((request.context, request.grammar_states))
          replies.append(reply.tokens)
          request = client.send(reply)
      except StopIteration:
        return

    prompts = (model.prompt(problem.frames[0], problem.actions) for problem in self._problems)
    sampler = Sampler(sampling_weights(model.network, rows=1), grammar, DecodeConfig(), 1, slots=1)
    list(sampler.run(record(Rollout(model.processor, each).run(grammar)) for each in prompts))
    weights = dict(tensors.to_tensors(model.network.transformer()))
    return (model.network.config, weights, grammar, requests), replies


class _DatasetContender(_JaxContender):
  """A contender that holds a trained model, and every `stride`th of `count` test problems."""

  def __init__(self, model: str, count: int, stride: int = 1):
    super().__init__()
    self._model = mvot_jax.load(model)
    self._problems = mvot_jax.draw_problems(self._model.task, count, split="test")[::stride]


class BatchedSolving(_DatasetContender):
  """`Model.solve_all`, with no scoring."""

  def warm_up(self) -> list[dict[str, Any]]:
    """Solves the problems once, and returns each trace's record for comparison."""
    self.run()
    return [trace.record() for trace in self._traces]

  def run(self) -> None:
    self._traces = self._model.solve_all(self._problems)


class SerialSolving(BatchedSolving):
  """`Model.solve` on one problem after another, with no scoring."""

  def run(self) -> None:
    self._traces = [self._model.solve(problem) for problem in self._problems]


class DatasetEvaluation(_DatasetContender):
  """Free-running evaluation, which scores each trace."""

  def warm_up(self) -> None:
    """Evaluates a few problems, including one of each length, to compile every program."""
    by_length = {len(problem.actions): problem for problem in self._problems}
    problems = [*by_length.values(), *self._problems[:_WARM_UP_PROBLEMS]]
    evaluate_problems(self._model, problems, DecodeConfig())

  def run(self) -> None:
    evaluate_problems(self._model, self._problems, DecodeConfig())
