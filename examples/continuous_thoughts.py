"""A new method: continuous thoughts, after Mirage (arXiv:2506.17218), beside drawn frames.

In place of a frame, a step has a few hidden vectors. They are trained towards the frame's
embeddings, and in sampling each is fed back as it is, with no quantising.

    python examples/continuous_thoughts.py [STEPS]
"""

import sys

import numpy as np
import optax

import mvot_jax
from mvot_jax import Image, Latent, Text

VECTORS = 4


class ContinuousThoughts(mvot_jax.Method):
  """`embed` gives a picture's embeddings, [h, w, D]. Only training needs it."""

  def __init__(self, width=64, embed=None):
    self.width, self.embed = width, embed

  def episode(self, true):
    first = self.embed(true.prompt[-1])
    return true.with_trace(
      Latent(pooled(self.embed(part), first), generated=True) if isinstance(part, Image) else part
      for part in true.trace
    )

  def next_part(self, episode):
    if not isinstance(episode.parts[-1], Text):
      return Text(generated=True)
    thought = Latent(np.zeros((VECTORS, self.width)), generated=True)
    return thought if episode.answer is None else None


def pooled(frame, first):
  """The mean of each quarter of a frame, plus what has changed there since the first frame.

  A mean alone would not say where the agent is, since embeddings have no positions in them. So
  each place flips the signs of its change in a way of its own.
  """
  signs = np.random.default_rng(0).choice([-1, 1], frame.shape)
  cells, changes = (x.reshape(-1, x.shape[-1]) for x in (frame, signs * (frame - first)))
  quarters = np.array_split(np.arange(len(cells)), VECTORS)
  return np.array([cells[each].mean(axis=0) + changes[each].sum(axis=0) for each in quarters])


def words_and_vectors(model, batch):
  """The squared error, and no cosine: a vector that is fed back needs its length too."""
  errors = ((model.hidden(batch) - batch.target_vectors) ** 2).mean(axis=-1)
  return {
    "words": (-(model.log_probs(batch) * batch.weights).sum(), batch.weights.sum()),
    "vectors": ((errors * batch.vector_weights).sum(), batch.vector_weights.sum()),
  }


def short_lakes(count, split):
  problems = mvot_jax.draw_problems("frozenlake", count, split=split, sizes=[3, 4])
  return [problem for problem in problems if len(problem.actions) <= 5]


def trained(model, loss, problems, steps, out):
  rate = optax.warmup_cosine_decay_schedule(0, 3e-3, warmup_steps=steps // 20, decay_steps=steps)
  optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.99))
  trainer = mvot_jax.Trainer(model, loss, optimizer, out, settings={"steps": steps})
  return trainer.fit([model.episode(problem) for problem in problems], steps)


def main(steps=1200, out="runs/thoughts", tests=1000, count=12000):
  problems, unseen = short_lakes(count, "train"), short_lakes(tests, "test")
  drawer = mvot_jax.new_model(problems)
  # The targets are the untrained model's embeddings, which stay as they are.
  thinker = drawer.with_method(ContinuousThoughts(embed=drawer.embed))
  ways = {"vectors": (thinker, words_and_vectors), "frames": (drawer, None)}
  scores = {}
  for name, (model, loss) in ways.items():
    found = scores[name] = mvot_jax.evaluate(
      trained(model, loss, problems, steps, f"{out}/{name}"), unseen
    )
    low, high = found["accuracy_interval"]
    print(f"{name}: {found['accuracy']:.1%} of {found['count']} unseen ({low:.1%} to {high:.1%})")
  print(f"the commonest answer: {found['majority_class_accuracy']:.1%}")
  return scores


if __name__ == "__main__":
  main(*map(int, sys.argv[1:]))
