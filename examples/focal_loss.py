"""A new loss: focal loss (Lin et al., 2017), which spends little on tokens that are already easy.

Most codes of a frame only repeat the frame before. The paper's loss leaves them their full weight.

    python examples/focal_loss.py [STEPS]
    mvot run --loss=examples/focal_loss.py:focal_loss
"""

import sys

import jax.numpy as jnp
import optax

import mvot_jax

GAMMA = 2.0


def focal_loss(model, batch):
  """Returns named terms, each a (sum, count). A third number, 0, makes a term only a figure."""

  def of_each_token(logits, targets):
    nll = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return {"focal": (1 - jnp.exp(-nll)) ** GAMMA * nll, "nll": nll}

  found = model.map_logits(of_each_token, batch)
  weights = batch.weights + batch.marker_weights
  return {
    "focal": ((found["focal"] * weights).sum(), weights.sum()),
    "nll": ((found["nll"] * weights).sum(), weights.sum(), 0),
  }


def short_lakes(count, split):
  """A row holds every step of its episode, so short ones train sooner."""
  problems = mvot_jax.draw_problems("frozenlake", count, split=split, sizes=[3, 4])
  return [problem for problem in problems if len(problem.actions) <= 5]


def main(steps=1500, out="runs/focal", tests=400):
  problems = short_lakes(4000, "train")
  model = mvot_jax.new_model(problems)
  rate = optax.warmup_cosine_decay_schedule(0, 3e-3, warmup_steps=steps // 20, decay_steps=steps)
  optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(rate, b2=0.99))
  trainer = mvot_jax.Trainer(model, focal_loss, optimizer, out, settings={"steps": steps})
  model = trainer.fit([model.episode(problem) for problem in problems], steps)
  scores = mvot_jax.evaluate(model, short_lakes(tests, "test"))
  print(f"{scores['count']} unseen problems: accuracy {scores['accuracy']:.1%}")
  return model


if __name__ == "__main__":
  main(*map(int, sys.argv[1:]))
