import io
import json
import shutil

import numpy as np
import published
import pytest
from PIL import Image

import mvot_jax
from mvot_jax.experiments import cli

TINY = {"width": 32, "layers": 2, "heads": 2, "batch_size": 4, "picture_side": 64}


@pytest.mark.slow
def test_a_small_set_is_learned_by_heart_and_written_back_in_every_layout(mvot, tmp_path):
  sets = {x: published.write_set(x, tmp_path / x).parent for x in published.LAYOUTS}
  printed = mvot("train", data=sets["zebra"], steps=150, out=tmp_path / "run", **TINY)
  assert (
    "3 rows from train-00000-of-00001.parquet, in the Zebra-CoT layout" in printed
    and "Too long: 0 of" in printed
  )
  model = mvot_jax.load(tmp_path / "run")
  for folder in sets.values():
    scores = mvot_jax.evaluate(model, mvot_jax.read_problems(folder), include_trained=True)[
      "scores"
    ]
    assert [scores[x] for x in ("correct", "same_words", "same_pictures")] == [1, 1, 1]

  mvot(
    "evaluate",
    model=tmp_path / "run",
    data=sets["inline"],
    include_trained=True,
    out=tmp_path / "scores",
  )
  page = (tmp_path / "scores/report.html").read_text()
  assert "&lt;b&gt;colour" in page and "<b>colour" not in page
  true, paths = published.examples()[1], [tmp_path / "a.png", tmp_path / "b.jpg"]
  for path, data in zip(paths, true.given, strict=True):
    path.write_bytes(data)
  question = {"image": ",".join(map(str, paths)), "actions": true.question}
  printed = mvot("solve", model=tmp_path / "run", out=tmp_path / "trace", **question)
  assert printed.endswith("The answer is yes.\n")
  drawn = model.solve_picture(paths, true.question).steps[-1].image
  assert np.abs(drawn - np.asarray(Image.open(io.BytesIO(true.drawn[-1])), int)).mean() < 2


@pytest.mark.slow
@pytest.mark.usefixtures("all_widths")
def test_chameleon_takes_smaller_pictures_and_lists_what_it_skips(mvot, chameleon, tmp_path):
  long = published.Example("Why?", [], ["because " * 2000], [], "so")
  rows = published.rows_of("inline", tmp_path, [*published.examples(), long])
  path = published.write([*rows, {"messages": 3}], tmp_path / "train.jsonl")
  flags = {"data": path, "model": chameleon / "hub", "picture_side": 8, "skip_broken": True}
  small = {"batch_size": 2, "accumulate": 1, "mesh": "data=1", "dtype": "float32", "remat": False}
  printed = mvot("train", steps=2, out=tmp_path / "run", **flags, **small)
  assert "Too long: 1 of the 4 rows" in printed and f"{path}, line 4 needs" in printed
  causes = sorted((tmp_path / "run/skipped.txt").read_text().splitlines())
  assert [x.removeprefix(f"{path}, ")[:20] for x in causes] == [
    "line 4: a row needs ",
    "line 5: the field 'm",
  ]
  model = mvot_jax.load(tmp_path / "run")
  (problem,) = mvot_jax.read_problems(path, count=1)
  assert model.network.adapter and model.solve(problem).episode.prompt[1].codes.shape == (2, 2)

  mvot("show", out=tmp_path / "page", **flags)
  page = (tmp_path / "page/report.html").read_text()
  assert "Too long: it" in page and "Broken: the field" in page and "&lt;b&gt;colour" in page


def test_a_step_may_have_thousands_of_tokens(tmp_path):
  words = " ".join(map(str, np.random.default_rng(0).integers(10**6, size=2500)))
  true = published.Example("Count.", [published.picture("red", 0)], [words], [], "done")
  problems = mvot_jax.read_problems(published.write_set("zebra", tmp_path, [true]))
  model = mvot_jax.new_model(problems, width=8, layers=1, heads=2, positions=16384)
  tokens = (model.pack([model.episode(problems[0])]).weights > 0).sum()
  assert 4096 < tokens < model.processor.max_tokens(1)


def test_a_stored_model_of_a_mixture_keeps_its_tasks_and_its_tokenizers(fixtures):
  model = mvot_jax.load(fixtures / "v8/model")
  assert model.tasks == ("frozenlake", "interleaved-data")
  assert mvot_jax.load_tokenizer(fixtures / "v8/model").codebook.shape == (8, 32)
  (problem,) = mvot_jax.read_problems(fixtures / "v1/frozenlake")
  expected = json.loads((fixtures / "v8/expected.json").read_text())
  episode = model.episode(problem)
  assert model.log_probs(model.pack([episode])).sum() == pytest.approx(
    expected["log_prob"], rel=1e-3
  )
  assert model.prompt(problem.frames[0], "up").parts[1].codes.tolist() == expected["codes"]
  assert model.with_task("interleaved-data").processor.text.encode("Ünseen ♞") == expected["ids"]


def test_a_tokenizer_is_trained_past_a_broken_row(tmp_path, capsys):
  rows = [*published.rows_of("conversations", tmp_path), {"messages": 3}]
  data = published.write(rows, tmp_path / "train.jsonl")
  sizes = ["--picture_side=8", "--patch=4", "--codes=4", "--channels=8", "--steps=0"]
  command = ["tokenizer", "train", f"--data={data}", f"--out={tmp_path / 'vq'}", *sizes]
  assert cli.main(command) == 1 and "--skip_broken" in capsys.readouterr().err
  assert cli.main([*command, "--skip_broken"]) == 0
  assert f"Skipped: {data}, line 4: " in capsys.readouterr().err


def test_a_run_resumes_on_a_copy_of_its_data_and_refuses_other_pictures(mvot, mvot_error, tmp_path):
  published.write_set("conversations", tmp_path / "set")
  flags = {"steps": 0, "width": 8, "layers": 1, "heads": 2, "out": tmp_path / "run"}
  mvot("train", data=tmp_path / "set", **flags)
  copy = shutil.copytree(tmp_path / "set", tmp_path / "copy", copy_function=shutil.copyfile)
  mvot("train", data=copy, **flags)
  (copy / "pictures/1.png").write_bytes(published.picture("gold", 1))
  assert "holds another run" in mvot_error("train", data=copy, **flags)
