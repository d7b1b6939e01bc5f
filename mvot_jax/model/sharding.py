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
    match = re.fullmatch(rf"({'|'.join(_MESH_AXES)})=([1-9]\d*|all)", part)
    if not match:
      raise ValueError(f"mesh {spec!r} is not like fsdp=4,tensor=2; axes: {', '.join(_MESH_AXES)}")
    rest = max(1, len(devices) // math.prod(sizes.values()))
    sizes[match[1]] = rest if match[2] == "all" else int(match[2])
  count = math.prod(sizes.values())
  if count > len(devices) or (count < len(devices) and jax.process_count() > 1):
    raise ValueError(f"mesh {spec!r} needs {count} devices; found {len(devices)}")
  grid = _arrange_devices(devices[:count], tuple(sizes.values()))
  return Mesh(grid, _MESH_AXES, axis_types=(AxisType.Auto,) * len(sizes))


def _arrange_devices(devices: Sequence[jax.Device], shape: tuple[int, ...]) -> np.ndarray:
  """Returns the devices as a grid in which only the first axes cross between slices.

  The network between slices is slow, and the last axes communicate most.
  """
  if devices[0].platform != "tpu":
    ordered = sorted(
      devices, key=lambda device: (_slice_index(device), device.process_index, device.id)
    )
    return np.array(ordered).reshape(shape)
  slices = len(set(map(_slice_index, devices)))
  if slices == 1:
    return mesh_utils.create_device_mesh(shape, devices, allow_split_physical_axes=True)
  across: list[int] = []
  for size in shape:
    across.append(math.gcd(size, slices // math.prod(across)))
  within = [size // parts for size, parts in zip(shape, across, strict=True)]
  return mesh_utils.create_hybrid_device_mesh(
    within, across, devices, allow_split_physical_axes=True
  )


def _slice_index(device: jax.Device) -> int:
  """Returns the number that devices with fast links share: a TPU slice, or the GPUs of a host."""
  return getattr(device, "slice_index", 0)


def tensor_parallel(key_value_heads: int, devices: Sequence[jax.Device] | None = None) -> str:
  """Returns the mesh spec for decoding, which splits every layer among a slice's accelerators.

  Each slice has a whole model, since weights could not cross the network for every token.
  """
  devices = devices or jax.devices()
  if devices[0].platform == "cpu" and jax.process_count() == 1:
    return ""
  slices = collections.Counter(map(_slice_index, devices)).values()
  return f"tensor={math.gcd(key_value_heads, *slices)},data=all"


def without_fsdp(mesh: Mesh, key_value_heads: int) -> Mesh:
  """Returns the same devices as a mesh for decoding, where `fsdp` would gather for every token.

  The `fsdp` devices move to `tensor` as far as the heads and the slices allow, and the rest to
  `data`.
  """
  fsdp, tensor = mesh.shape["fsdp"], mesh.shape["tensor"]
  if fsdp == 1:
    return mesh
  slices = collections.Counter(map(_slice_index, mesh.devices.flat)).values()
  tensor *= math.gcd(fsdp, *(max(1, size // tensor) for size in (key_value_heads, *slices)))
  return Mesh(mesh.devices.reshape(-1, 1, tensor), _MESH_AXES, axis_types=mesh.axis_types)


def data_parallel(batch_size: int) -> str:
  """Returns the mesh spec with the most devices that can share a batch evenly."""
  if jax.process_count() > 1:  # Several hosts must all take part.
    return "data=all"
  return f"data={math.gcd(batch_size, jax.device_count())}"


def named_sharding(mesh: Mesh, shape: tuple[int, ...], *axes: str | None) -> NamedSharding:
  """Returns the sharding of an array with this shape and these logical axes."""
  return NamedSharding(mesh, _partition_spec(mesh, shape, axes))


def put(x: jax.Array | np.ndarray, mesh: Mesh, *axes: str | None) -> jax.Array:
  """Puts an array on the mesh, sharded by its logical axes."""
  target = named_sharding(mesh, x.shape, *axes)
  if isinstance(x, jax.Array):
    return jax.device_put(x, target)
  # device_put would first gather every host's copy, to compare them.
  return jax.make_array_from_callback(x.shape, target, x.__getitem__)


def batch_shards(mesh: Mesh) -> int:
  """Returns the number of parts that the mesh splits a batch into."""
  return mesh.shape["data"] * mesh.shape["fsdp"]


def place(tree: _Tree, mesh: Mesh) -> _Tree:
  """Puts each weight on the devices that its logical axes ask for, and other arrays on all.

  Given abstract shapes in place of arrays, it returns shapes with that sharding.
  """

  def place_array(x: Any, axes: tuple[str | None, ...]) -> Any:
    axes = (None,) * (x.ndim - len(axes)) + axes  # Stacked layers have a leading axis.
    if isinstance(x, jax.ShapeDtypeStruct):
      return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=named_sharding(mesh, x.shape, *axes))
    return put(x, mesh, *axes)

  def place_node(node: Any) -> Any:
    axes = node.axes if isinstance(node, nnx.Variable) else ()
    return jax.tree.map(lambda x: place_array(x, axes), node)

  return jax.tree.map(place_node, tree, is_leaf=lambda node: isinstance(node, nnx.Variable))


def local_rows(mesh: Mesh, count: int) -> set[int]:
  """Returns the rows of a batch that this host's devices hold."""
  shares = (
    named_sharding(mesh, (count,), "batch").addressable_devices_indices_map((count,)).values()
  )
  return {row for share in shares if share for row in range(count)[share[0]]}


def on_each_device(
  function: Callable[..., Any],
  arguments: Sequence[Any],
  axes: Sequence[tuple[str | None, ...]],
) -> Any:
  """Calls `function` on each device's shard. The result is sharded like the first argument."""
  mesh = jax.sharding.get_abstract_mesh()
  if mesh.empty:
    return function(*arguments)
  shapes = (jax.tree.leaves(x)[0].shape for x in arguments)  # A pytree's arrays are shared alike.
  specs = tuple(
    _partition_spec(mesh, shape, names) for shape, names in zip(shapes, axes, strict=True)
  )
  return jax.shard_map(function, in_specs=specs, out_specs=specs[0], check_vma=False)(*arguments)


def constrain(x: jax.Array, *axes: str | None) -> jax.Array:
  """Constrains an activation's sharding under `jax.set_mesh`, and does nothing outside a mesh."""
  mesh = jax.sharding.get_abstract_mesh()
  return (
    x if mesh.empty else jax.lax.with_sharding_constraint(x, _partition_spec(mesh, x.shape, axes))
  )


def _partition_spec(
  mesh: Mesh | jax.sharding.AbstractMesh, shape: tuple[int, ...], axes: tuple[str | None, ...]
) -> PartitionSpec:
  """Maps logical axes to the mesh's. An axis that the devices do not divide stays whole."""

  def rule(size: int, axis: str | None) -> str | tuple[str, ...] | None:
    names = _RULES[axis] or ()
    if isinstance(names, str):
      names = (names,)
    devices = math.prod(mesh.shape[name] for name in names)
    return None if size % devices else _RULES[axis]

  return PartitionSpec(*map(rule, shape, axes))
