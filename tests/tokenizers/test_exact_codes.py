"""A grid's every kind of cell has a code, or training stops."""

import dataclasses
import json

import numpy as np
import pytest
from PIL import Image
from sources import fresh_problems

import mvot_jax
from mvot_jax.data.batches import Batches, RowSettings
from mvot_jax.data.problems import fresh_source, listed_source
from mvot_jax.environments import registry
from mvot_jax.tokenizers import image_ops, tiles
from mvot_jax.tokenizers.tiles import Art, learn_tiles
from mvot_jax.training import new_model
from mvot_jax.training.config import TrainConfig

TINY = {"width": 8, "layers": 1, "heads": 1}


class Blink(mvot_jax.Simulator):
  """A lamp in one of four cells. It shows a mark at step 1 alone, of four steps."""

  name, instruction, actions, sizes, max_actions = "blink", "Wait.", {"on": "On."}, [2], 4
  mark_pixels = 8

  def sample(self, rng, size):
    return (int(rng.integers(4000)), 0), ["on"] * 4

  def step(self, state, action):
    return state[0], state[1] + 1

  def answer(self, state):
    return "A"

  def render(self, state):
    picture = np.full((64, 64, 3), 255, np.uint8)
    top, left = np.multiply(divmod(state[0] % 4, 2), 32)
    picture[top : top + 32, left : left + 32] = (200, 200, 0)
    if state[1] == 1:
      picture[top : top + self.mark_pixels, left : left + self.mark_pixels] = (150, 150, 0)
    return picture


class FaintBlink(Blink):
  name, mark_pixels = "faint", 2


class Shades(Blink):
  name = "shades"

  def render(self, state):
    return np.full((32, 32, 3), [state[0] % 4 * 80, state[1] * 60, 0], np.uint8)


def without_the_mark(problems):
  return [
    dataclasses.replace(x, frames=[x.frames[step] for step in (0, 0, 2, 3, 4)]) for x in problems
  ]


def tokenizer_of(corpus, count=20, **settings):
  sample = new_model.Sample(corpus, corpus.task, corpus.sample_for_tokenizers(0, count))
  return new_model.make_codec([sample], TrainConfig.from_flags(**settings), None)


def corpus_of(task):
  return fresh_source(registry.resolve_task(task), 0, [], 0, validation_count=0)


@pytest.mark.parametrize("task", [Blink, FaintBlink])
@pytest.mark.parametrize("frames", ["fresh", "drawn"])
def test_a_cell_that_shows_at_one_step_has_a_code(task, frames):
  problems = (corpus := corpus_of(task)).sample(1, 8)
  if frames == "drawn":  # Only the last of the stored problems shows it, and the sample is of one.
    splits = {"train": [*without_the_mark(problems[1:]), problems[0]], "validation": []}
    corpus = listed_source(corpus.task, splits, frames)
  images = tokenizer_of(corpus, count=1)
  for frame in (frame for problem in problems for frame in problem.frames):
    np.testing.assert_array_equal(images.decode_frame(images.encode_frame(frame)), frame)


@pytest.mark.parametrize("window", [0, 1])
def test_training_stops_on_a_cell_with_no_code_also_after_saving(window, tmp_path):
  problems = mvot_jax.draw_problems(FaintBlink, 4)
  mvot_jax.new_model(without_the_mark(problems), window=window, **TINY).save(tmp_path)
  model = mvot_jax.load(tmp_path)
  row, column = divmod(problems[0].layout[0] % 4, 2)
  with pytest.raises(ValueError, match=rf"no image code shows the cell \[{row}, {column}\].*rare_"):
    model.pack([model.episode(problems[0])])
  stored = listed_source(problems[0].definition, {"train": problems, "validation": []}, "drawn")
  rows = RowSettings(batch_size=1, branches=5)
  with pytest.raises(ValueError, match="no image code"):
    Batches(stored, model.processor, rows, seed=0).encode_all()
  with pytest.raises(ValueError, match="no image code"):
    Batches(corpus_of(FaintBlink), model.processor, rows, seed=0)[0]
  Batches(stored, model.processor.for_noisy_files(), rows, seed=0).encode_all()


def test_training_on_files_takes_noise_and_stops_on_a_new_kind_of_cell(tmp_path):
  lines = []
  for name, colour in {"known": (200, 200, 0), "noisy": (190, 210, 10), "new": (0, 0, 200)}.items():
    picture = np.full((32, 32, 3), 255, np.uint8)
    picture[:16, 16:] = colour
    Image.fromarray(picture).save(tmp_path / f"{name}.png")
    steps = [{"text": "Go.", "image": f"{name}.png"}]
    lines.append({"prompt": "Go.", "image": "known.png", "steps": steps, "answer": "A", "size": 2})
  (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, lines)))
  known, noisy, new = mvot_jax.read_problems(tmp_path / "rows.jsonl")
  model = mvot_jax.new_model([known], **TINY)
  for processor in (model.processor, model.processor.for_noisy_files()):
    processor.training_codes(model.episode(noisy).trace[1])
    with pytest.raises(ValueError, match=r"no image code shows the cell \[0, 1\]"):
      processor.training_codes(model.episode(new).trace[1])
  splits = {"train": [known], "validation": [new]}
  images = tokenizer_of(listed_source(known.definition, splits, "given"))
  np.testing.assert_array_equal(
    images.decode_frame(images.encode_frame(new.frames[1])), new.frames[1]
  )


class ListedBlink(Blink):
  name = "listed"

  def rare_cells(self):
    return [self.render((0, 1))[:32, :32]]


def test_a_simulator_may_list_its_rare_cells():
  problems = mvot_jax.draw_problems(ListedBlink, 4)
  model = mvot_jax.new_model(without_the_mark(problems), **TINY)
  image = model.episode(problems[0]).trace[1]
  decoded = model.image_tokenizer.decode_frame(model.processor.training_codes(image))
  np.testing.assert_array_equal(decoded, problems[0].frames[1])


class RoughShades(Shades):
  name, shows_grid = "rough", False


def test_too_few_codes_are_refused_unless_they_are_meant_to_be_rough():
  with pytest.raises(ValueError, match=r"more kinds of cell than 8 .* raise --max_codes"):
    tokenizer_of(corpus_of(Shades), max_codes=8)
  photographs = dataclasses.replace(corpus_of(Shades), art="given")
  for images in [
    tokenizer_of(corpus_of(RoughShades), max_codes=8),
    tokenizer_of(corpus_of(Shades), lossy_codes=8),
    tokenizer_of(photographs, max_codes=8),
  ]:
    assert len(images.codebook) <= 8
    images.encode_known_frame(np.full((32, 32, 3), 255, np.uint8), 2, exactly=True)


def test_a_cell_that_comes_late_among_noisy_pictures_has_a_code(monkeypatch):
  monkeypatch.setattr(tiles, "_MAX_DISTINCT_CELLS", 20)
  frames = list(np.random.default_rng(0).integers(100, 104, (30, 32, 32, 3), np.uint8))
  frames[-1][:16, :16] = 255
  images = learn_tiles([(frame, 2) for frame in frames], [2], art=Art.GIVEN).codec()
  decoded = images.decode_frame(images.encode_known_frame(frames[-1], 2))
  assert len(images.codebook) == 3 and (decoded[:16, :16] == 255).all()


@pytest.mark.parametrize(
  ("name", "count"), [("maze", 357), ("frozenlake", 17), ("minibehavior", 10)]
)
def test_a_built_in_task_lists_every_cell_that_it_draws(name, count):
  task = registry.resolve_task(name)
  listed = {cell.tobytes() for cell in task.listed_cells("drawn")}
  unusual = 0.3 if task.has_unusual else 0
  for x in fresh_problems(task, 60, broad_share=0.3, unusual_share=unusual):
    assert {
      c.tobytes() for frame in x.frames for c in image_ops.cut_cells(frame, x.size, 32)
    } <= listed
  assert len(listed) == count
  images = tokenizer_of(fresh_source(task, 0, [], 0.3, validation_count=0), count=1)
  assert {tile.tobytes() for tile in images.quantizer.tiles[1:]} == listed
