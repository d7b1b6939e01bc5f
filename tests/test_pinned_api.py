"""A planner, a Gymnasium task, interleaved data, a mixture and a GRPO step, on public names alone.

No refactoring may change them. After a change that is meant to, run this file to write them anew.
"""

import json
import tempfile
import zlib
from pathlib import Path

import jax
import numpy as np
import optax
import PIL.Image
import pytest

import mvot_jax
from mvot_jax import commands

FIXTURES = Path(__file__).parent / "fixtures"
PINNED = FIXTURES / "pinned_api.json"
TINY = {"width": 16, "layers": 1, "heads": 2, "codebook_embeddings": False}


class Greys:
  """Codes a picture as 4 x 4 grey levels. Learned codes would come in a machine's own order."""

  codebook = np.linspace(-1, 1, 16)[:, None]

  def encode(self, pixels):
    pictures = (PIL.Image.fromarray(np.uint8(np.rint((x + 1) * 127.5))) for x in pixels)
    return np.stack([np.asarray(x.convert("L").resize((4, 4), 0)) // 16 for x in pictures])

  def decode(self, codes):
    return np.repeat(self.codebook[codes], 3, axis=-1)


def digest(*arrays):
  return zlib.crc32(json.dumps([np.asarray(array).tolist() for array in arrays]).encode())


def batch_and_loss(model, problems):
  batch = model.pack([model.episode(problem) for problem in problems])
  terms = jax.jit(mvot_jax.mvot_loss(model))(model, batch)
  total, count, *_ = terms["cross_entropy"]
  return {"batch": digest(batch.tokens, batch.targets, batch.weights), "loss": float(total / count)}


def planner():
  model = mvot_jax.load("frozenlake-planner")
  problems = mvot_jax.draw_problems("frozenlake-plan", 3, split="test", sizes=[4])
  traces = model.solve_all(problems)
  replays = [mvot_jax.replay(x, trace.plan) for x, trace in zip(problems, traces, strict=True)]
  return batch_and_loss(mvot_jax.load(FIXTURES / "v7/model"), problems) | {
    "plans": json.dumps([[trace.plan, trace.status] for trace in traces]),
    "frames": digest(*(step.codes for trace in traces for step in trace.steps)),
    "distances": json.dumps([replay.distances for replay in replays]),
  }


def gymnasium_task():
  problems = mvot_jax.draw_problems("gym:FrozenLake-v1:is_slippery=false", 4)
  model = mvot_jax.new_model(problems, image_tokenizer=Greys(), **TINY)
  return batch_and_loss(model, problems) | {"answers": " ".join(x.answer for x in problems)}


def interleaved_data():
  problems = mvot_jax.read_problems(FIXTURES / "original_splits/a/train.jsonl")
  return batch_and_loss(mvot_jax.new_model(problems, image_tokenizer=Greys(), **TINY), problems)


def mixture():
  data = FIXTURES / "v1"
  with tempfile.TemporaryDirectory() as out:
    job = commands.TrainJob(
      mix=f"{data / 'maze'}=2,{data / 'frozenlake'}",
      image_tokenizer=f"{__file__}:Greys",
      steps=2,
      batch_size=2,
      mesh="data=1",
      out=out,
      **TINY,
    )
    model = mvot_jax.load(commands.train(job), image_tokenizer=Greys)
  return {"tasks": " ".join(model.tasks), "loss": model.history[-1]["loss"]}


def grpo_step():
  problems = mvot_jax.draw_problems("frozenlake", 2, sizes=[3])
  model = mvot_jax.load(FIXTURES / "v1/model")

  def reward(problem, trace):
    return float(sum(np.sum(step.codes) for step in trace.steps))

  options = {"samples": 4, "rollout_parts": 2, "temperature": 2.0, "mesh": "data=1"}
  trainer = mvot_jax.GRPOTrainer(model, reward, optax.sgd(0.1), **options)
  metrics = trainer.step(problems)
  update = jax.tree.map(np.subtract, trainer.model.params, model.params)
  return {"reward": metrics["reward"], "update": float(optax.tree.norm(update))}


CASES = [planner, gymnasium_task, interleaved_data, mixture, grpo_step]


@pytest.mark.parametrize("case", CASES)
def test_it_is_as_pinned(case):
  pinned = json.loads(PINNED.read_text())[case.__name__]
  assert case() == {
    name: pytest.approx(value, rel=1e-3) if isinstance(value, float) else value
    for name, value in pinned.items()
  }


if __name__ == "__main__":
  PINNED.write_text(json.dumps({case.__name__: case() for case in CASES}, indent=1) + "\n")
