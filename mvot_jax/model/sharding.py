"""The device mesh, and the one table that maps logical axes onto it."""

import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from flax import nnx
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from mvot_jax.options import check_numbers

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


def make_mesh(spec: str = "", devices: Sequence[jax.Device] | None = None) -> Mesh:
  """Builds a mesh from text such as `fsdp=4,tensor=2`, or `fsdp=all` for the devices left over."""
  check_numbers("mesh", spec)
  devices = devices or jax.devices()
  sizes = dict.fromkeys(_MESH_AXES, 1)
  for part in sorted(filter(None, spec.replace(" ", "").split(",")), key=lambda p: "all" in p):
    if not (match := re.fullmatch(rf"({'|'.join(_MESH_AXES)})=([1-9]\d*|all)", part)):
      raise ValueError(f"mesh {spec!r} is not like fsdp=4,tensor=2; axes: {', '.join(_MESH_AXES)}")
    rest = max(1, len(devices) // math.prod(sizes.values()))
    sizes[match[1]] = rest if match[2] == "all" else int(match[2])
  count = math.prod(sizes.values())
  if count > len(devices) or (count < len(devices) and jax.process_count() > 1):
    raise ValueError(f"mesh {spec!r} needs {count} devices; found {len(devices)}")
  grid = _arranged(devices[:count], tuple(sizes.values()))
  return Mesh(grid, _MESH_AXES, axis_types=(AxisType.Auto,) * len(sizes))


def _arranged(devices: Sequence[jax.Device], shape: tuple[int, ...]) -> np.ndarray:
  """The first axes cross the slow network between slices. The last, which talk most, do not."""
  if devices[0].platform != "tpu":
    ordered = sorted(devices, key=lambda device: (_slice(device), device.process_index, device.id))
    return np.array(ordered).reshape(shape)
  slices = len(set(map(_slice, devices)))
  if slices == 1:
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
  across: list[int] = []
  for size in shape:
    across.append(math.gcd(size, slices // math.prod(across)))
  within = [size // parts for size, parts in zip(shape, across, strict=True)]
  return mesh_utils.create_hybrid_device_mesh(
    within, across, devices, allow_split_physical_axes=True
  )


def _slice(device: jax.Device) -> int:
  """Devices with fast links between them share a number: a TPU slice, or the GPUs of a host."""
  return getattr(device, "slice_index", 0)


def tensor_parallel(key_value_heads: int, devices: Sequence[jax.Device] | None = None) -> str:
  """The mesh for decoding a large model: each accelerator of a slice takes a share of every layer.

  Each slice has a whole model, since weights could not cross the network for every token.
  """
  devices = devices or jax.devices()
  if devices[0].platform == "cpu" and jax.process_count() == 1:
    return ""
  slices = collections.Counter(map(_slice, devices)).values()
  return f"tensor={math.gcd(key_value_heads, *slices)},data=all"


def without_fsdp(mesh: Mesh, key_value_heads: int) -> Mesh:
  """Returns the same devices as a mesh for decoding, where `fsdp` would gather for every token.

  Its devices go to `tensor` as far as the heads and the slices allow, and the rest to `data`.
  """
  fsdp, tensor = mesh.shape["fsdp"], mesh.shape["tensor"]
  if fsdp == 1:
    return mesh
  slices = collections.Counter(map(_slice, mesh.devices.flat)).values()
  tensor *= math.gcd(fsdp, *(max(1, size // tensor) for size in (key_value_heads, *slices)))
  return Mesh(mesh.devices.reshape(-1, 1, tensor), _MESH_AXES, axis_types=mesh.axis_types)


def data_parallel(batch_size: int) -> str:
  """The mesh in which as many devices as can share a batch evenly do."""
  is_alone = jax.process_count() == 1  # Several hosts must all take part.
  return f"data={math.gcd(batch_size, jax.device_count()) if is_alone else 'all'}"


def named(mesh: Mesh, shape: tuple[int, ...], *axes: str | None) -> NamedSharding:
  return NamedSharding(mesh, _spec(mesh, shape, axes))


def put(x: jax.Array | np.ndarray, mesh: Mesh, *axes: str | None) -> jax.Array:
  layout = named(mesh, x.shape, *axes)
  if isinstance(x, jax.Array):
    return jax.device_put(x, layout)
  # device_put would first gather every host's copy, to compare them.
  return jax.make_array_from_callback(x.shape, layout, x.__getitem__)


def batch_shards(mesh: Mesh) -> int:
  return mesh.shape["data"] * mesh.shape["fsdp"]


def place(tree: _Tree, mesh: Mesh) -> _Tree:
  """Puts each weight on the devices that its logical axes ask for, and other arrays on all.

  Given shapes in place of arrays, it returns shapes with that layout.
  """

  def place_array(x: Any, axes: tuple[str | None, ...]) -> Any:
    axes = (None,) * (x.ndim - len(axes)) + axes  # Stacked layers have a leading axis.
    if isinstance(x, jax.ShapeDtypeStruct):
      return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named(mesh, x.shape, *axes))
    return put(x, mesh, *axes)

  def place_node(node: Any) -> Any:
    axes = node.axes if isinstance(node, nnx.Variable) else ()
    return jax.tree.map(lambda x: place_array(x, axes), node)

  return jax.tree.map(place_node, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def own_rows(mesh: Mesh, count: int) -> set[int]:
  """The rows of a batch that this host's devices hold."""
  shares = named(mesh, (count,), "batch").addressable_devices_indices_map((count,)).values()
  return {row for share in shares if share for row in range(count)[share[0]]}


def on_each_device(
  function: Callable[..., Any],
  arguments: Sequence[Any],
  axes: Sequence[tuple[str | None, ...]],
) -> Any:
  """Calls `function` on each device's share. Its result is laid out as its first argument."""
  mesh = jax.sharding.get_abstract_mesh()
  if mesh.empty:
    return function(*arguments)
  shapes = (jax.tree.leaves(x)[0].shape for x in arguments)  # A pytree's arrays are shared alike.
  specs = tuple(_spec(mesh, shape, names) for shape, names in zip(shapes, axes, strict=True))
  return jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)(*arguments)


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
