"""REINFORCE on the final answer: sample traces, and make those that end right more likely.

At temperature 2.5 the shipped model often loses its way. An adapter learns to keep to it.

    python examples/reinforce.py [STEPS]
"""

import sys

import numpy as np
import optax

import mvot_jax

TEMPERATURE, PROBLEMS, SAMPLES = 2.5, 4, 4


def rollouts(step, model):
  """Depends on the step and the model alone, so that a run resumes exactly."""
  problems = mvot_jax.draw_problems("frozenlake", PROBLEMS, seed=step)
  traces = model.solve_all(problems, samples=SAMPLES, temperature=TEMPERATURE, seed=step)
  is_right = [trace.answer == problems[i // SAMPLES].answer for i, trace in enumerate(traces)]
  rewards = np.reshape(is_right, (PROBLEMS, SAMPLES)).astype(float)
  advantages = rewards - rewards.mean(axis=1, keepdims=True)  # Against the problem's other samples.
  return [
    trace.episode.with_extras(reward=reward, advantage=advantage)
    for trace, reward, advantage in zip(traces, rewards.flat, advantages.flat, strict=True)
  ]


def reinforce(model, batch):
  log_probs = model.log_probs(batch, temperature=TEMPERATURE)
  is_episode = batch.episode_index[:, 0] >= 0  # A row is an episode, or else padding.
  return {
    "policy": (-(batch.extras["advantage"] * log_probs * batch.weights).sum(), is_episode.sum()),
    "reward": (batch.extras["reward"][:, 0].sum(), is_episode.sum(), 0),  # Only logged.
  }


def main(steps=60, out="runs/reinforce", tests=200):
  model = mvot_jax.load("frozenlake-small").with_lora(rank=8, train_head=True)
  optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-3))
  trainer = mvot_jax.Trainer(model, reinforce, optimizer, out, log_every=10)
  trained = trainer.fit(rollouts, steps)
  problems = mvot_jax.draw_problems("frozenlake", tests, split="test")
  for name, each in {"Before": model, "After": trained}.items():
    sampled, greedy = (mvot_jax.evaluate(each, problems, temperature=t) for t in (TEMPERATURE, 0))
    print(f"{name}: {sampled['accuracy']:.1%} when sampling, {greedy['accuracy']:.1%} greedy")
  return trained


if __name__ == "__main__":
  main(*map(int, sys.argv[1:]))
