"""Keeps those of another generator's problems that no model trained here can have seen.

They are the ones whose hash puts them in the test split, each taken once.

  python benchmarks/unseen_problems.py runs/library-mazes runs/unseen-mazes
"""

import argparse

from etils import epath

from mvot_jax.environments.formats import datasets

if __name__ == "__main__":
  parser = argparse.ArgumentParser(description=__doc__)
  parser.add_argument("source", type=epath.Path)
  parser.add_argument("folder", type=epath.Path)
  arguments = parser.parse_args()
  test = datasets.read_splits(arguments.source, frames="drawn")["test"]
  unseen = list({problem.key: problem for problem in test}.values())
  arguments.folder.mkdir(parents=True)
  datasets.write_dataset(arguments.folder, {"test": unseen}, seed=0)
  print(f"{len(unseen)} problems are in {arguments.folder}")
