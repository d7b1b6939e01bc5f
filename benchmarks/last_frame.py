"""A baseline for Sudoku that is taught final answers alone: it draws the solution in one step.

  mvot train --task=sudoku --method=benchmarks/last_frame.py:LastFrame ...

`docs/results/planning.md` has the whole command.
"""

import mvot_jax

_STEP, _ENDING = "Mark. ", "The answer is the last picture."


class LastFrame(mvot_jax.MVoT):
  """Draws only the last frame of the true trace. Its words are given, so no loss is spent there."""

  def episode(self, true: mvot_jax.Episode) -> mvot_jax.Episode:
    return true.with_trace([mvot_jax.Text(_STEP), true.parts[-2], mvot_jax.Text(_ENDING)])

  def next_part(self, episode: mvot_jax.Episode) -> mvot_jax.Text | mvot_jax.Image | None:
    parts = mvot_jax.Text(_STEP), mvot_jax.Image(generated=True), mvot_jax.Text(_ENDING), None
    return parts[len(episode.trace)]
