"""Runs notebooks and keeps their outputs in them, so that they can be read without running.

python colab/execute.py [NAME ...]
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import nbclient
import nbformat

HERE = Path(__file__).parent
_ONE_STEP = {"steps": 1, "test_count": 1, "validation_rows": 1, "batch_size": 1, "accumulate": 1}
_SHORT = {"sizes": [3, 4], "test_count": 200}
# What differs from a notebook's first cell, where a CPU would take too long.
SETTINGS = {
  "teach_a_language_model": {"TRAINING": {"sizes": [3], "steps": 280, "test_count": 100}},
  "watch_and_train": {},
  "own_task_and_probe": {},
  "plan_in_pictures": {"WALKS": _SHORT | {"steps": 700}, "GRPO": _SHORT | {"steps": 150}},
  "anole_lora_tpu": {
    "MODEL": "tiny-random-chameleon",
    "OUT": "runs/anole",
    "DATA": {"count": 10, "sizes": [3]},
    "TRAINING": _ONE_STEP | {"branches": 1, "round_trips": 0},
    "NEEDS_TPU": False,
  },
}
_LARGEST_PAGE = 100_000  # In characters. A run's report holds hundreds of pictures.


def execute(name: str) -> None:
  notebook = nbformat.read(path := HERE / f"{name}.ipynb", as_version=4)
  first, *_ = cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
  source, changed = first.source, "".join(f"\n{k} = {v!r}" for k, v in SETTINGS[name].items())
  first.source += changed
  with tempfile.TemporaryDirectory() as folder:
    shutil.copytree(
      HERE.parent / "tests/fixtures/chameleon/hub", Path(folder, "tiny-random-chameleon")
    )
    nbclient.NotebookClient(
      notebook, timeout=None, record_timing=False, coalesce_streams=True
    ).execute(cwd=folder)
    for cell in cells:
      outputs = json.dumps([_short(x) for x in cell.outputs if x.get("name") != "stderr"])
      cell.outputs = nbformat.from_dict(json.loads(outputs.replace(f"{folder}/", "")))
  note = "The stored outputs were made on a CPU" + (f", with:{changed}" if changed else ".")
  first.source, first.outputs = source, [_printed(note)]
  notebook.metadata.pop("widgets", None)
  nbformat.write(notebook, path)


def _short(output: nbformat.NotebookNode) -> nbformat.NotebookNode:
  is_long = len(output.get("data", {}).get("text/html", "")) > _LARGEST_PAGE
  return _printed("This page is too large to store. Run the cell to see it.") if is_long else output


def _printed(text: str) -> nbformat.NotebookNode:
  return nbformat.v4.new_output("stream", name="stdout", text=f"{text}\n")


if __name__ == "__main__":
  for each in sys.argv[1:] or SETTINGS:
    execute(each)
