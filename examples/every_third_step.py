"""A new method: write every step, but draw only every third one.

python examples/every_third_step.py [STEPS]
mvot run --method=examples/every_third_step.py:EveryThirdStep
"""

import sys

import mvot_jax
from mvot_jax import Image, Text, commands


class EveryThirdStep(mvot_jax.Method):
  def episode(self, true):
    """What to train on: the true trace, without two of every three pictures."""
    return true.with_trace(
      part for part in true.trace if not isinstance(part, Image) or part.step % 3 == 0
    )

  def next_part(self, episode):
    """What to ask the model for when sampling. It must lead to the same kind of trace."""
    if episode.answer is not None:
      return None
    steps = sum(isinstance(part, Text) for part in episode.trace)
    is_due = isinstance(episode.parts[-1], Text) and steps % 3 == 0
    return Image(generated=True) if is_due else Text(generated=True)


def main(steps=8000, out="runs/every-third"):
  settings = {"sizes": [3, 4], "broad_share": 0.0, "steps": steps, "test_count": 100, "out": out}
  commands.run(commands.RunJob(method=EveryThirdStep, **settings))
  model = mvot_jax.load(out, method=EveryThirdStep())  # A folder only names your code.
  (problem,) = mvot_jax.draw_problems("frozenlake", 1, split="test", sizes=[4])
  trace = model.solve(problem)
  trace.save(f"{out}/trace.png")
  print(f"{len(problem.actions)} actions, {len(trace.steps)} pictures: {out}/trace.png")
  return model


if __name__ == "__main__":
  main(*map(int, sys.argv[1:]))
