"""The reader's network, and what it is shown of each kind of picture.

It maps a cell's patch to logits: first, whether the grid was found there; then what the cell shows.
Colours are measured against the picture's own floor and walls, so any palette looks the same.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from jaxtyping import Float

from mvot_jax.environments.reader.lattice import PATCH, Lattice, cut_patches, resample
from mvot_jax.episode import Frame

WEIGHTS = Path(__file__).with_name("weights.safetensors")
# Each convolution's kernel side and channels. Their stride is 2.
_CONVOLUTIONS = ((4, 24), (3, 48))
_CHANNELS, _HIDDEN = 3, 96
_MAZE_PIXELS = 16
_LEAST_CONTRAST = 0.06  # Colours that are nearer than this, in [0, 1], count as one.
_MOST_COMPARED = 256

Pixels = Float[np.ndarray, "H H 3"]
Patches = Float[np.ndarray, "N P P 3"]


@dataclasses.dataclass(frozen=True)
class Kind:
  """A kind of picture, which has a network of its own.

  Attributes:
    cell_pixels: The scale of its patches.
    outputs: The logits that say what a cell shows.
    describe: Turns the resampled grid into the network's patches.
  """

  name: str
  cell_pixels: int
  outputs: int
  describe: Callable[[Pixels, int], Patches]

  def patches(self, picture: Frame, lattice: Lattice) -> Patches:
    """Returns what the network sees of each cell."""
    pixels = resample(picture, lattice, self.cell_pixels)
    return np.clip(self.describe(pixels, self.cell_pixels), -2, 2)

  def logits(self, picture: Frame, lattice: Lattice) -> Float[np.ndarray, "N 1+outputs"]:
    """Returns the shipped network's logits for each cell."""
    return forward(_shipped_weights(self.name), self.patches(picture, lattice))

  def first_weights(self, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Returns random weights."""
    sizes, channels, side = [], _CHANNELS, PATCH
    for kernel, width in _CONVOLUTIONS:
      sizes.append((kernel**2 * channels, width))
      channels, side = width, (side - kernel) // 2 + 1
    sizes += [(side**2 * channels, _HIDDEN), (_HIDDEN, 1 + self.outputs)]
    weights = {}
    for layer, (inputs, outputs) in enumerate(sizes):
      weights[f"kernel{layer}"] = rng.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))
      weights[f"bias{layer}"] = np.zeros(outputs)
    return {name: x.astype(np.float32) for name, x in weights.items()}


def forward(weights: Mapping[str, Any], patches: Any) -> Any:
  """Returns the logits of patches. It runs in NumPy to read a picture, and in JAX to train."""
  xp = patches.__array_namespace__()

  def dense(layer: int, x: Any) -> Any:
    flat = x.reshape(-1, x.shape[-1]) @ weights[f"kernel{layer}"] + weights[f"bias{layer}"]
    return flat.reshape(*x.shape[:-1], -1)

  x = patches
  for layer, (kernel, _) in enumerate(_CONVOLUTIONS):
    reach = x.shape[1] - kernel + 1
    shifts = [x[:, i : i + reach : 2, j : j + reach : 2] for i, j in np.ndindex(kernel, kernel)]
    x = xp.maximum(dense(layer, xp.concat(shifts, axis=-1)), 0)
  hidden = xp.maximum(dense(len(_CONVOLUTIONS), x.reshape(len(x), -1)), 0)
  return dense(len(_CONVOLUTIONS) + 1, hidden)


@functools.cache
def _shipped_weights(name: str) -> dict[str, np.ndarray]:
  stored, prefix = safetensors.numpy.load_file(WEIGHTS), f"{name}."
  own = (key for key in stored if key.startswith(prefix))
  return {key.removeprefix(prefix): stored[key].astype(np.float32) for key in own}


def _describe_ink(pixels: Pixels, cell_pixels: int) -> Patches:
  """Measures each pixel from the floor: towards the lines' colour, away from it, and in all."""
  offsets = pixels - np.median(pixels[::3, ::3], axis=(0, 1))
  distances = np.linalg.norm(offsets, axis=-1)
  from_line = (np.arange(len(pixels)) - (PATCH - cell_pixels) // 2 + 1) % cell_pixels
  on_line = (from_line < 2)[:, None] | (from_line < 2)
  is_darkest = on_line & (distances >= np.quantile(distances[on_line], 0.85))
  ink = np.median(offsets[is_darkest], axis=0)
  contrast = max(float(np.linalg.norm(ink)), _LEAST_CONTRAST)
  along = offsets @ ink / contrast
  across = np.sqrt(np.maximum(distances**2 - along**2, 0))
  channels = [along / contrast, 2 * across, distances]
  return cut_patches(np.stack(channels, axis=-1), cell_pixels)


def _describe_digits(pixels: Pixels, cell_pixels: int) -> Patches:
  """Measures each pixel from its cell's own paper, since some cells may be shaded."""
  patches = cut_patches(pixels, cell_pixels)
  paper = np.median(patches[:, 2::3, 2::3], axis=(1, 2), keepdims=True)
  ink = np.linalg.norm(patches - paper, axis=-1)
  inner = PATCH // 5
  strongest = ink[:, inner:-inner, inner:-inner].max(axis=(1, 2), keepdims=True)
  usual = max(float(np.quantile(strongest, 0.9)), _LEAST_CONTRAST)
  return np.stack([ink / usual, ink / np.maximum(strongest, usual / 3), ink / 2], axis=-1)


def _describe_blocks(pixels: Pixels, cell_pixels: int) -> Patches:
  """Measures each pixel from the two commonest kinds of cell, of which the lighter is the floor."""
  patches = cut_patches(pixels, cell_pixels)
  edge = (PATCH - cell_pixels) // 2 + 2
  colours = patches[:, edge:-edge, edge:-edge].mean(axis=(1, 2))
  is_first = _commonest(colours, np.ones(len(colours), bool))
  is_apart = np.linalg.norm(colours - colours[is_first].mean(axis=0), axis=1) > 2 * _LEAST_CONTRAST
  is_second = _commonest(colours, is_apart)
  floor = np.median(patches[is_first][:_MOST_COMPARED], axis=0)
  wall = np.zeros_like(floor)
  if is_second.sum() > 1:  # One cell of a kind is a marker.
    wall = np.median(patches[is_second][:_MOST_COMPARED], axis=0)
    if colours[is_second].mean() > colours[is_first].mean():
      floor, wall = wall, floor
  from_floor, from_wall = (np.linalg.norm(patches - x, axis=-1) for x in (floor, wall))
  texture = np.linalg.norm(patches - colours[:, None, None], axis=-1)
  contrast = max(float(np.linalg.norm(wall - floor, axis=-1)[edge:-edge, edge:-edge].mean()), 0.2)
  return np.stack([from_floor, from_wall, texture], axis=-1) / contrast**0.5


def _commonest(colours: Float[np.ndarray, "N 3"], among: np.ndarray) -> np.ndarray:
  """Returns which of some cells have the colour that most of them are near."""
  if not among.any():
    return among
  centres = colours[among][:: -(-among.sum() // _MOST_COMPARED)]
  is_near = among & (np.linalg.norm(centres[:, None] - colours, axis=-1) < _LEAST_CONTRAST)
  return is_near[is_near.sum(axis=1).argmax()]


# A line maze's cell has a wall above, below, left and right, and a marker.
LINES = Kind("lines", _MAZE_PIXELS, 5, _describe_ink)
# A block maze's cell is floor, wall or marker. A marker on a wall is none of them.
BLOCKS = Kind("blocks", _MAZE_PIXELS, 3, _describe_blocks)
# A Sudoku's cell is empty, or has a digit from 1 to 9.
DIGITS = Kind("digits", PATCH, 10, _describe_digits)
