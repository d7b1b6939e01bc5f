"""Traces as users see them: streamed, shown and saved."""

import dataclasses
import io

import numpy as np
import pytest
from PIL import Image, ImageSequence

from mvot_jax import Step, Trace


@pytest.fixture(scope="module")
def problem(lakes):
  return next(lake for lake in lakes if len(lake.executed) >= 3)


def test_a_step_is_streamed_before_the_next_is_drawn(lake_model, problem):
  events = []
  trace = lake_model.solve(
    problem, edit=lambda steps: events.append(len(steps)), on_step=events.append
  )
  assert events[::2] == list(range(1, len(problem.executed) + 1))
  assert events[1::2] == list(trace.steps)


def holds(picture, part):
  """Whether `part` is somewhere in `picture`, at the size of a panel."""
  part = np.asarray(Image.fromarray(part).resize((192, 192), Image.Resampling.LANCZOS))
  corners = np.argwhere((picture == part[0, 0]).all(axis=-1))
  return any(np.array_equal(picture[y : y + 192, x : x + 192], part) for y, x in corners)


def test_a_trace_saves_as_its_filmstrip_and_as_an_animation(lake_model, problem, tmp_path):
  trace = lake_model.solve(problem)
  trace.save(tmp_path / "new/trace.PNG")
  trace.save(str(tmp_path / "trace.gif"))
  strip = np.asarray(Image.open(tmp_path / "new/trace.PNG"))
  np.testing.assert_array_equal(strip, Image.open(io.BytesIO(trace._repr_png_())))
  assert holds(strip, problem.frames[0]) and all(holds(strip, step.image) for step in trace.steps)
  assert len(list(ImageSequence.Iterator(Image.open(tmp_path / "trace.gif")))) > len(trace.steps)
  with pytest.raises(ValueError, match=r"saved as \.png or \.gif"):
    trace.save(tmp_path / "trace.jpg")


def test_a_filmstrip_from_generate_starts_with_the_given_picture(lake_model, problem):
  start = lake_model.prompt(problem.frames[0], problem.actions)
  ((_, trace),) = lake_model.generate([start])
  assert holds(trace.filmstrip(), problem.frames[0])
  np.testing.assert_array_equal(trace.filmstrip(), lake_model.solve(problem).filmstrip())
  np.testing.assert_array_equal(trace.given, problem.frames[0])


@pytest.mark.parametrize(
  ("samples", "problems", "cause"),
  [
    (10**9, 1, "from 1 to 65,536"),
    (0, 1, "from 1 to 65,536"),
    (2.5, 1, "a whole number"),
    (50_000, 21, "more than the 1,000,000 traces"),
  ],
)
def test_too_many_samples_are_refused_before_any_is_drawn(
  lake_model, problem, samples, problems, cause
):
  with pytest.raises(ValueError, match=cause):
    lake_model.solve_all([problem] * problems, samples=samples, temperature=1.0)
  start = lake_model.prompt(problem.frames[0], problem.actions)
  with pytest.raises(ValueError, match=cause):
    lake_model.generate([start] * problems, samples=samples, temperature=1.0)


def test_a_long_trace_has_a_sampled_filmstrip_and_a_whole_gif(tmp_path):
  def decode(codes):
    return np.full((8, 8, 3), codes.item(), np.uint8)

  steps = [Step(text="", codes=np.array([[n]]), caption="", decode=decode) for n in range(40, 140)]
  trace = Trace(steps=tuple(steps), ending="", answer="A", passes=0)
  greys, pixels = np.unique(trace.filmstrip()[..., 0], return_counts=True)
  shown = greys[(pixels >= 192**2) & (greys < 255)]
  assert len(shown) == 46 and shown[-1] == 139 and np.diff(shown).max() == 3
  steps = [dataclasses.replace(step, text=f"Step {n}") for n, step in enumerate(steps)]
  dataclasses.replace(trace, steps=tuple(steps)).save(tmp_path / "trace.gif")
  assert Image.open(tmp_path / "trace.gif").n_frames == 100
