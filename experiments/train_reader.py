"""Trains the reader of other people's pictures, on generated art alone.

python experiments/train_reader.py --out=environments/reader/weights.safetensors
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from absl import app, flags

from mvot_jax.environments.grid import pick
from mvot_jax.environments.reader import network, styles
from mvot_jax.environments.reader.lattice import Lattice
from mvot_jax.environments.reader.network import Kind

Style = Callable[[np.random.Generator, int, int], styles.Example]

# Each kind's art, its grid sizes, and how far a found grid's edge may be off, in cells.
_KINDS: dict[Kind, tuple[Style, Sequence[int], float]] = {
  network.LINES: (styles.line_maze, range(3, 10), 0.13),
  network.BLOCKS: (styles.block_maze, range(4, 11), 0.08),
  network.DIGITS: (styles.sudoku, [6], 0.09),
}
_BATCH = 128
_MISPLACED_CELLS = 8  # From each picture, so many cells of a wrong grid are taught too.


def train(kind: Kind, pictures: int, steps: int, seed: int = 0) -> dict[str, np.ndarray]:
  """Returns the weights for one kind of picture."""
  rng = np.random.default_rng(seed)
  patches, labels = map(np.concatenate, zip(*_examples(kind, rng, pictures), strict=True))
  optimizer = optax.adamw(optax.warmup_cosine_decay_schedule(0, 3e-3, steps // 20, steps))

  def loss(weights: Any, patches: jax.Array, labels: jax.Array) -> jax.Array:
    logits = network.forward(weights, patches.astype(jnp.float32))
    losses = optax.sigmoid_binary_cross_entropy(logits, labels)
    # What a cell shows is known only where the grid is right.
    return jnp.mean(0.3 * losses[:, 0] + labels[:, 0] * losses[:, 1:].sum(axis=1))

  @jax.jit
  def step(weights: Any, state: Any, *batch: jax.Array) -> tuple[Any, Any]:
    updates, state = optimizer.update(jax.grad(loss)(weights, *batch), state, weights)
    return optax.apply_updates(weights, updates), state

  weights = kind.first_weights(rng)
  state = optimizer.init(weights)
  for _ in range(steps):
    chosen = rng.integers(len(labels), size=_BATCH)
    weights, state = step(weights, state, patches[chosen], labels[chosen])
  return jax.tree.map(np.asarray, weights)


def _examples(
  kind: Kind, rng: np.random.Generator, pictures: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
  """Yields patches with their labels: of each picture's grid, slightly off, and of a wrong grid."""
  style, sizes, slack = _KINDS[kind]
  for _ in range(pictures):
    size = pick(rng, sizes)
    picture, lattice, labels = style(rng, size, max(2, size**2 // 8))
    right = _moved(lattice, rng.uniform(-slack, slack, 4) * rng.random(), size)
    labels = np.column_stack([np.ones(len(labels)), labels]).astype(np.float32)
    yield kind.patches(picture, right).astype(np.float16), labels
    other = pick(rng, (size // 2 + 1, size - 1, size, size + 1, 2 * size, 2 * size + 1))
    shift = rng.uniform(0.25, 0.6, 4) * rng.choice([-1, 1], 4) * (other == size)
    wrong = kind.patches(picture, _moved(lattice, shift, other)).astype(np.float16)
    wrong = wrong[rng.permutation(len(wrong))[:_MISPLACED_CELLS]]
    yield wrong, np.zeros((len(wrong), labels.shape[1]), np.float32)


def _moved(lattice: Lattice, cells: np.ndarray, size: int) -> Lattice:
  """Returns a grid of this size, with each edge moved by so many of the lattice's cells."""
  left, top, right, bottom = np.array(lattice[:4]) + cells * lattice.pitch
  return Lattice(left, top, right, bottom, size)


def main(_: Sequence[str]) -> None:
  given, stored = flags.FLAGS, dict[str, np.ndarray]()
  for kind in _KINDS:
    weights = train(kind, given.pictures, given.steps)
    stored |= {f"{kind.name}.{name}": x.astype(np.float16) for name, x in weights.items()}
    print(f"Trained on {kind.name}.")
  safetensors.numpy.save_file(stored, given.out)


if __name__ == "__main__":
  flags.DEFINE_string("out", None, "The file for the weights.", required=True)
  flags.DEFINE_integer("pictures", 3000, "Generated pictures of each kind.", lower_bound=1)
  flags.DEFINE_integer("steps", 4000, "Optimizer steps for each kind.", lower_bound=20)
  app.run(main)
