"""The time to the first training step on a large parquet set, and the memory that a run takes.

    python benchmarks/large_parquet.py FOLDER [GB] [STEPS]

It writes made-up rows in Zebra-CoT's layout, with three noisy JPEGs of about 100 kB each, and a set
under a tenth as large. On each it then runs `mvot train`, from an empty cache of compiled programs.
"""

import io
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

ROWS_IN_A_GROUP, GROUPS_IN_A_FILE = 100, 16  # About as Hugging Face writes pictures.
WORDS = ("the", "a", "block", "turns", "left", "right", "above", "red", "blue", "so", "it", "moves")


def write(folder, gigabytes):
  rng, noise = np.random.default_rng(0), []
  for _ in range(32):
    pixels = rng.integers(256, size=(4, 4, 3)).repeat(120, 0).repeat(160, 1)
    pixels = np.clip(pixels + rng.normal(0, 18, pixels.shape), 0, 255).astype(np.uint8)
    Image.fromarray(pixels).save(buffer := io.BytesIO(), "JPEG", quality=80)
    noise.append(buffer.getvalue())

  def words(count):
    return " ".join(rng.choice(WORDS, count))

  def row():
    marks = [f"<image_start>[reasoning_image_{n}]<image_end>" for n in (1, 2)]
    names = ("problem_image_1", "reasoning_image_1", "reasoning_image_2")
    return {
      "Question": f"{words(30)} <image_start>[problem_image_1]<image_end>",
      "Text Reasoning Trace": " ".join([words(60), marks[0], words(60), marks[1], words(20)]),
      "Final Answer": words(2),
      # Bytes after a JPEG's end make each different, so that parquet stores them all.
      **{x: {"bytes": noise[rng.integers(32)] + rng.bytes(8), "path": None} for x in names},
    }

  folder.mkdir(parents=True)
  rows = 0
  while sum(path.stat().st_size for path in folder.iterdir()) < gigabytes * 1e9:
    table = pa.Table.from_pylist([row() for _ in range(ROWS_IN_A_GROUP * GROUPS_IN_A_FILE)])
    pq.write_table(table, folder / f"train-{rows:08}.parquet", ROWS_IN_A_GROUP)
    rows += len(table)


def measure(data, steps):
  with tempfile.TemporaryDirectory() as out:
    flags = [f"--data={data}", f"--steps={steps}", "--log_every=1", f"--out={out}/run"]
    start, first, log = time.monotonic(), None, Path(out, "run/train.jsonl")
    process = subprocess.Popen(
      [Path(sys.executable).with_name("mvot"), "train", *flags],
      env=os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{out}/compiled"},
      stderr=subprocess.DEVNULL,
    )
    while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
      if first is None and log.exists() and log.stat().st_size:
        first = time.monotonic() - start
      time.sleep(0.1)
  if ended[1]:
    sys.exit("mvot train failed")
  size = sum(path.stat().st_size for path in data.iterdir()) / 1e9
  peak = ended[2].ru_maxrss * 1024 / 1e9
  print(f"{size:.1f} GB: first step done after {first:.0f} s; peak memory {peak:.2f} GB")


def main(folder, gigabytes=5, steps=100):
  sets = {Path(folder, name): float(gigabytes) * x for name, x in (("tenth", 0.07), ("whole", 1))}
  for data, size in sets.items():
    if not data.exists():  # In a process of its own, or the run would start with this one's peak.
      subprocess.run([sys.executable, __file__, "--write", data, str(size)], check=True)
    measure(data, steps)


if __name__ == "__main__":
  if sys.argv[1] == "--write":
    write(Path(sys.argv[2]), float(sys.argv[3]))
  else:
    main(*sys.argv[1:])
