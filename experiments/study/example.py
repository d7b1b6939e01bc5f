"""Figure 10: a problem that CoT gets wrong and MVoT gets right."""

from mvot_jax.experiments.study.cell_model import CellModel
from mvot_jax.experiments.study.design import Cell, Design
from mvot_jax.experiments.study.findings import attempts
from mvot_jax.experiments.study.folder import Folder
from mvot_jax.scoring.causes import true_chain
from mvot_jax.training.trainer import MODEL
from mvot_jax.weights import store

TASK = "frozenlake"
_SHOWN_STEPS = 6


def complete(design: Design, folder: Folder) -> None:
  """Needs both models, so it waits until their cells are done."""
  cells = [Cell(TASK, variant, 0) for variant in ("cot", "mvot")]
  tests = [test for cell in cells if (test := folder.read(cell, "test"))]
  has_models = all(store.holds_model(folder.run(cell) / MODEL) for cell in cells)
  if folder.read(TASK, "example") or len(tests) < len(cells) or not has_models:
    return
  cot, mvot = (CellModel(design, folder, cell) for cell in cells)
  is_example = ~attempts(tests[0]).is_right & attempts(tests[1]).is_right
  problems = [p for p, wanted in zip(cot.splits["test"], is_example, strict=True) if wanted]
  if not problems:
    return
  problem = min(problems, key=lambda problem: abs(len(problem.executed) - _SHOWN_STEPS))
  record = {
    "id": problem.id,
    "true": true_chain(cot.model.processor.template, problem),
    "cot": cot.model.solve(problem).ending,
  }
  del cot  # Two 7B models may not fit.
  folder.write(TASK, "example", record, mvot.model.solve(problem).filmstrip())
