"""Times a tree of 256 nodes after a long prompt: by a session, and by an older `generate`.

  git worktree add ../baseline 45ada2c
  python benchmarks/tree_of_nodes.py ../baseline

The tree grows as in a best-first search: one node at a time gets a child for each of four moves.
The model is `frozenlake-small`, whose instruction is repeated to make the prompt long. It has never
met such a prompt, so any answer that it gives is dropped. Each checkout has a process of its own.
"""

import dataclasses
import json
import os
import subprocess
import sys
import time
import zlib
from pathlib import Path

import jax

import mvot_jax

_ROOT = Path(__file__).resolve().parents[1]
_NODES, _CHILDREN, _PROMPT_TOKENS = 256, 4, 1000
_MOVES = ("up", "down", "left", "right")


def long_prompt(model: mvot_jax.Model) -> mvot_jax.Episode:
  (lake,) = mvot_jax.draw_problems("frozenlake", 1, split="test", sizes=[6])
  prompt = model.prompt(lake.frames[0], ["up", "down"] * 4)
  words, frame = prompt.parts
  instruction = words.text[: words.text.index("1. ")]
  missing = _PROMPT_TOKENS - len(model.attention(prompt).labels)
  repeats = missing // len(model.processor.text.encode(instruction))
  return dataclasses.replace(
    prompt, parts=(mvot_jax.Text(instruction * repeats + words.text), frame)
  )


def grow_tree() -> None:
  model, compiled = mvot_jax.load("frozenlake-small"), []
  jax.monitoring.register_event_duration_secs_listener(
    lambda event, *_, **__: event.endswith("backend_compile_duration") and compiled.append(event)
  )
  prompt = long_prompt(model)
  if hasattr(model, "session"):
    session = model.session(rows=_CHILDREN)
    nodes = [session.root(prompt)]

    def expand(node):
      (children,) = session.imagine([node], _MOVES)
      length = len(node.episode.parts) + 2
      return [
        dataclasses.replace(x, is_terminal=False, episode=x.episode.before(length))
        for x in children
      ]

  else:
    nodes = [prompt]

    def expand(node):
      number = len(node.trace) // 2 + 1
      starts = [node.then(mvot_jax.Text(f"{number}. Go {move}. ")) for move in _MOVES]
      traces = dict(model.generate(starts, max_parts=1))
      return [traces[index].episode for index in range(_CHILDREN)]

  times, compiles = [time.perf_counter()], []
  for index in range(_NODES // _CHILDREN):
    nodes += expand(nodes[index])
    times.append(time.perf_counter())
    compiles.append(len(compiled))
  ids = [getattr(x, "episode", x).parts[-1].ids for x in nodes]
  found = {"first": times[1] - times[0], "rest": times[-1] - times[1]}
  found |= {"compiles": compiles[-1] - compiles[0], "tokens": zlib.crc32(repr(ids).encode())}
  print(json.dumps(found))


def main(baseline: Path) -> None:
  results = []
  for checkout in (baseline.resolve(), _ROOT):
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    found = json.loads(subprocess.check_output([sys.executable, __file__], env=environment))
    results.append(found)
    print(
      f"{checkout}: {found['rest']:.1f} s after a first expansion of {found['first']:.1f} s, with "
      f"{found['compiles']} more programs compiled"
    )
  theirs, ours = results
  same = "the same" if theirs["tokens"] == ours["tokens"] else "not the same"
  print(f"The session is {theirs['rest'] / ours['rest']:.1f} times as fast. The trees are {same}.")


if __name__ == "__main__":
  if sys.argv[1:]:
    main(Path(sys.argv[1]))
  else:
    grow_tree()
