"""The device mesh, and the one table that maps logical axes onto it."""

import math
import re
from typing import Any, TypeVar

import jax
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

_Tree = TypeVar("_Tree")

_MESH_AXES = ("data", "fsdp", "tensor")
_RULES: dict[str | None, str | tuple[str, ...] | None] = {
  "batch": ("data", "fsdp"),
  "embed": "fsdp",
  "heads": "tensor",
  "mlp": "tensor",
  "vocab": "tensor",
  None: None,
}


def make_mesh(spec: str = "") -> Mesh:
  """Builds a mesh from text such as `fsdp=4,tensor=2`. Axes left out have one device."""
  sizes = dict.fromkeys(_MESH_AXES, 1)
  for part in filter(None, spec.replace(" ", "").split(",")):
    if not (match := re.fullmatch(rf"({'|'.join(_MESH_AXES)})=([1-9]\d*)", part)):
      raise ValueError(f"mesh {spec!r} is not like fsdp=4,tensor=2; axes: {', '.join(_MESH_AXES)}")
    sizes[match[1]] = int(match[2])
  count = math.prod(sizes.values())
  if count > jax.device_count():
    raise ValueError(f"mesh {spec!r} needs {count} devices; found {jax.device_count()}")
  auto = (AxisType.Auto,) * len(sizes)
  return jax.make_mesh(tuple(sizes.values()), _MESH_AXES, auto, devices=jax.devices()[:count])


def data_parallel(batch_size: int) -> str:
  """The mesh in which as many devices as can share a batch evenly do."""
  return f"data={math.gcd(batch_size, jax.device_count())}"


def named(mesh: Mesh, shape: tuple[int, ...], *axes: str | None) -> NamedSharding:
  return NamedSharding(mesh, _spec(mesh, shape, axes))


def place(tree: _Tree, mesh: Mesh) -> _Tree:
  """Puts each weight on the devices that its logical axes ask for, and other arrays on all."""

  def place_one(node: Any) -> Any:
    axes = node.axes if isinstance(node, nnx.Variable) else ()
    return jax.tree.map(lambda x: jax.device_put(x, named(mesh, x.shape, *axes)), node)

  return jax.tree.map(place_one, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
  """Pins an activation's layout under `jax.set_mesh`, and does nothing outside one."""
  mesh = jax.sharding.get_abstract_mesh()
  return x if mesh.empty else jax.lax.with_sharding_constraint(x, _spec(mesh, x.shape, axes))


def _spec(
  mesh: Mesh | jax.sharding.AbstractMesh, shape: tuple[int, ...], axes: tuple[str | None, ...]
) -> PartitionSpec:
  """An axis that the devices do not divide, such as an odd vocabulary, stays whole."""

  def rule(size: int, axis: str | None) -> str | tuple[str, ...] | None:
    names = _RULES[axis] or ()
    devices = math.prod(mesh.shape[name] for name in ([names] if isinstance(names, str) else names))
    return None if size % devices else _RULES[axis]

  return PartitionSpec(*map(rule, shape, axes))
