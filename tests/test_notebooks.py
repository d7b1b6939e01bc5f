"""Each notebook runs top to bottom in a real kernel, with small settings after its own."""

import json
import sys
import types
from pathlib import Path

import nbclient
import nbformat
import pytest

COLAB = Path(__file__).parents[1] / "colab"
TINY = {"steps": 1, "test_count": 1, "validation_rows": 1, "batch_size": 1, "mesh": "data=1"}
NEW = TINY | {"width": 16, "layers": 1, "heads": 1, "sizes": [3]}


@pytest.fixture
def run(tmp_path):
  """Returns what the notebook printed, and the kinds of all that it showed."""

  def execute(name, **settings):
    notebook = nbformat.read(COLAB / f"{name}.ipynb", as_version=4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    assert first.source.startswith("SOURCE = ")
    for key, value in (settings | {"OUT": "out", "ALLOW_CPU": True}).items():
      assert f"\n{key} = " in first.source
      first.source += f"\n{key} = {value!r}"
    nbclient.execute(notebook, cwd=tmp_path, timeout=None)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    kinds = [kind for output in outputs for kind in output.get("data", ()) if kind != "text/plain"]
    return "".join(output.get("text", "") for output in outputs), kinds

  return execute


@pytest.mark.slow
def test_watch_and_train(run, tmp_path):
  printed, shown = run("watch_and_train", TRAINING=NEW)
  assert "The answer was A, and is now" in printed and "is now A" not in printed
  assert shown == ["image/png", "image/gif", "image/png", "text/html"]
  assert (tmp_path / "out/run/model/mvot.json").exists()


@pytest.mark.slow
def test_teach_a_language_model(run, fixtures):
  base = str(fixtures / "v11/language_model/base")
  printed, shown = run("teach_a_language_model", MODEL=base, TRAINING=TINY)
  assert "frozenlake, free-running" in printed and "the true answer is" in printed
  assert shown.count("image/png") == 2


@pytest.mark.slow
def test_anole_lora_tpu(run, chameleon, tmp_path):
  settings = {"MODEL": str(chameleon / "hub"), "DATA": {"count": 10, "sizes": [3]}}
  with pytest.raises(nbclient.exceptions.CellExecutionError, match="has no TPU"):
    run("anole_lora_tpu", **settings)
  training = TINY | {"accumulate": 1, "branches": 1, "round_trips": 0}
  training["preset"] = "anole-7b-16gb"
  printed, shown = run("anole_lora_tpu", TRAINING=training, NEEDS_TPU=False, **settings)
  assert json.loads((tmp_path / "out/model/adapter_config.json").read_text())["r"] == 8
  assert shown == ["image/png"] and "rounded to int8" in printed


@pytest.mark.parametrize(
  ("platform", "gib", "chips", "preset", "branches"),
  [
    ("gpu", 13.1, 1, "anole-7b-16gb", 2),
    ("tpu", 15.75, 1, "anole-7b-16gb", 2),
    ("gpu", 19.8, 1, "anole-7b-24gb", 4),
    ("gpu", 35.4, 1, "anole-7b", 4),
    ("tpu", 31.2, 1, "anole-7b", 4),
    ("tpu", 15.75, 8, "anole-7b", 4),
  ],
  ids=["T4", "v5e-1", "L4", "A100", "v6e-1", "v5e-8"],
)
def test_the_anole_notebook_picks_a_setting_for_its_runtime(
  monkeypatch, capsys, tmp_path, platform, gib, chips, preset, branches
):
  cells = nbformat.read(COLAB / "anole_lora_tpu.ipynb", as_version=4).cells
  (source,) = (cell.source for cell in cells if "def choose(" in cell.source)
  device = types.SimpleNamespace(
    platform=platform, device_kind="chip", memory_stats=lambda: {"bytes_limit": gib * 2**30}
  )
  runtime = types.SimpleNamespace(device_count=lambda: chips, devices=lambda: [device])

  def setting():
    with monkeypatch.context() as patch:
      patch.setitem(sys.modules, "jax", runtime)
      exec(source, names := {"NEEDS_TPU": True, "TRAINING": {}, "OUT": tmp_path})
    return names["setting"]

  found = setting()
  assert (found["preset"], found["branches"]) == (preset, branches)
  assert found["branches"] * found["batch_size"] * found["accumulate"] == 128
  assert ("in: nothing." in capsys.readouterr().out) == (preset == "anole-7b")
  begun = {"branches": 1, "batch_size": 2, "accumulate": 3}  # On another chip.
  stored = {"settings": begun | {"image_rows_only": True, "quantize": ""}}
  (tmp_path / "train.settings.json").write_text(json.dumps(stored))
  assert setting() == begun | {"preset": "anole-7b-24gb"}


@pytest.mark.slow
def test_own_task_and_probe(run, server):
  probe = {"model": "mock", "base_url": server.url, "depths": [1], "count": 1}
  printed, shown = run("own_task_and_probe", TRAINING=NEW, PROBE=probe)
  assert "puzzle, free-running" in printed and "| text_mm |" in printed
  assert shown[-2:] == ["image/png", "text/html"]


@pytest.mark.slow
def test_plan_in_pictures(run):
  rewarded = {"steps": 1, "test_count": 1, "batch_size": 1, "samples": 2, "sizes": [3]}
  printed, shown = run("plan_in_pictures", SIZE=4, WALKS=NEW, GRPO=rewarded)
  assert "A shortest path: True" in printed and "After the edit: no_path" in printed
  assert "before GRPO" in printed and shown == ["image/png", "image/gif", "image/png"]


@pytest.mark.parametrize("path", sorted(COLAB.glob("*.ipynb")), ids=lambda path: path.stem)
def test_it_can_be_read_without_running(path):
  """If not, run `python colab/execute.py`."""
  cells = [cell for cell in nbformat.read(path, as_version=4).cells if cell.cell_type == "code"]
  outputs = [output for cell in cells for output in cell.outputs]
  assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
  assert any("image/png" in output.get("data", ()) for output in outputs)
  assert "error" not in {output.output_type for output in outputs}
