"""Finding the public benchmarks' files at a path."""

from etils import epath

from mvot_jax.environments.planning import vprl, vsp
from mvot_jax.environments.protocol import Problem


def read(path: epath.Path, task: str | None, frames: str | None) -> list[Problem]:
  """All of `task` that is there, or else all that is there. Empty if it is no benchmark."""
  levels, files = vsp.levels(path), vprl.test_files(path)
  of_task = (
    [x for x in levels if vsp.task_of(x) == task],
    [x for x in files if vprl.task_of(x) == task],
  )
  levels, files = of_task if any(of_task) else (levels, files)
  if files and frames == "given":
    raise ValueError(f"{files[0]}: VPRL has no pictures; its layouts need --frames=drawn")
  problems = [each for level in levels for each in vsp.read(level, frames not in (None, "given"))]
  return problems + [each for file in files for each in vprl.read(file)]
