"""Meshes and settings for devices that are not here, with stand-ins for them."""

import dataclasses
import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import pytest

from mvot_jax.experiments import host
from mvot_jax.experiments.model_flags import InferenceFlags
from mvot_jax.model import hardware, kernels, sharding
from mvot_jax.sampling import decode_loop


@dataclasses.dataclass(frozen=True)
class Device:
  id: int = 0
  slice_index: int = 0
  process_index: int = 0
  platform: str = "gpu"
  device_kind: str = "Some GPU"
  compute_capability: str = "9.0"
  coords: tuple = ()
  core_on_chip: int = 0


def gpus(hosts, each):
  """A process for each, numbered round the hosts in turn, so that their order will not do."""
  return [Device(i, i % hosts, i) for i in range(hosts * each)]


def tpus(slices):
  kind = {"platform": "tpu", "device_kind": "TPU v5 lite"}
  chips = [(index, (x, y, 0)) for index in range(slices) for x in range(2) for y in range(4)]
  return [Device(i, index, index, coords=at, **kind) for i, (index, at) in enumerate(chips)]


@pytest.mark.parametrize("devices", [gpus(2, 8), tpus(2)], ids=["two GPU hosts", "two TPU slices"])
@pytest.mark.parametrize(
  "spec", ["fsdp=all", "data=2,fsdp=8", "tensor=4,fsdp=all", "tensor=8,data=2"]
)
def test_a_mesh_spans_slices_and_only_its_first_axis_crosses_them(devices, spec):
  with pytest.raises(ValueError, match="slice"):
    jax.make_mesh((2, 8), ("a", "b"), devices=gpus(2, 8))
  grid = sharding.make_mesh(spec, devices).devices
  assert sorted(device.id for device in grid.flat) == list(range(16))
  assert [device.slice_index for device in grid.flat] == [0] * 8 + [1] * 8


@pytest.mark.parametrize(
  ("devices", "shape"),
  [(gpus(1, 8), (1, 1, 8)), (gpus(3, 4), (3, 1, 4)), (gpus(1, 6), (3, 1, 2)), (tpus(2), (2, 1, 8))],
)
def test_decoding_splits_a_layer_within_a_slice_only(devices, shape):
  assert sharding.make_mesh(sharding.tensor_parallel(32, devices), devices).devices.shape == shape


@pytest.mark.parametrize(
  ("kind", "capability", "dtype", "fastest"),
  [
    ("NVIDIA A100-SXM4-40GB", "8.0", "bfloat16", "triton"),
    ("GRID A100D-40C", "8.0", jnp.bfloat16, "triton"),
    ("Graphics Device", "12.0", "bfloat16", "triton"),
    ("NVIDIA H100", "9.0", "float32", "blocked"),
    ("NVIDIA TITAN RTX", "7.5", "bfloat16", "blocked"),
    ("AMD Instinct MI300X", "gfx942", "bfloat16", "blocked"),
  ],
)
def test_the_kernel_follows_compute_capability_and_not_the_name(kind, capability, dtype, fastest):
  device = Device(device_kind=kind, compute_capability=capability)
  assert kernels.choose_kernel("auto", device, dtype) == kernels.KERNELS[fastest].for_long_rows()


@pytest.mark.parametrize(
  ("capability", "dtype"), [("7.5", "float16"), ("8.9", "bfloat16"), ("6.0", "bfloat16")]
)
def test_a_gpu_with_only_float16_tensor_cores_multiplies_in_float16(capability, dtype):
  profile = hardware.device_profile(Device(compute_capability=capability))
  assert (profile.operand_dtype("bfloat16"), profile.operand_dtype("float32")) == (dtype, "float32")


@pytest.mark.parametrize(
  ("devices", "spec", "shape"),
  [
    (gpus(1, 8), "fsdp=all", (1, 1, 8)),
    (gpus(1, 8), "data=2,fsdp=2,tensor=2", (2, 1, 4)),
    (gpus(2, 8), "fsdp=all", (2, 1, 8)),
    (gpus(1, 6), "fsdp=all", (3, 1, 2)),
    (gpus(1, 8), "data=4,tensor=2", (4, 1, 2)),
  ],
)
def test_a_training_mesh_samples_with_no_fsdp_on_the_same_devices(devices, spec, shape):
  mesh = sharding.make_mesh(spec, devices)
  sampling = sharding.without_fsdp(mesh, 32)
  assert sampling.devices.shape == shape and list(sampling.devices.flat) == list(mesh.devices.flat)


def test_a_command_that_only_samples_holds_the_weights_once_on_an_fsdp_mesh(chameleon):
  model = InferenceFlags(model=chameleon / "hub", mesh="fsdp=2,tensor=2").load_for_task("maze")
  assert dict(model.network.mesh.shape) == {"data": 1, "fsdp": 1, "tensor": 4}
  assert decode_loop.sampling_mesh(model.network) == model.network.mesh


@pytest.mark.parametrize(
  ("kind", "platform", "profile"),
  [
    ("NVIDIA L4", "gpu", hardware.GPU),
    ("Tesla T4", "gpu", hardware.FLOAT16_GPU),
    ("TPU v5 lite", "tpu", hardware.TPU),
  ],
)
def test_code_traced_for_a_device_that_is_not_here_gets_its_profile(kind, platform, profile):
  device = jax.sharding.AbstractDevice(device_kind=kind, num_cores=None, platform=platform)
  mesh = jax.sharding.AbstractMesh((1,), ("data",), abstract_device=device)
  with jax.sharding.use_abstract_mesh(mesh):
    assert hardware.current_profile() is profile


def test_a_config_loads_without_jax_as_the_benchmarks_peer_needs():
  code = "import sys, mvot_jax.model.config; assert 'jax' not in sys.modules"
  subprocess.run([sys.executable, "-c", code], check=True)


def test_peak_memory_is_that_of_the_fullest_device():
  def device(**stats):
    return type("Device", (), {"memory_stats": lambda _: stats})()

  devices = [device(peak_bytes_in_use=5), device(peak_bytes_in_use=4, peak_bytes_reserved=3)]
  assert hardware.peak_bytes(type("Mesh", (), {"local_devices": devices})) == 7


@pytest.mark.parametrize(
  ("given", "expected"),
  [
    ({}, {"XLA_CLIENT_MEM_FRACTION": "0.9"}),
    ({"XLA_CLIENT_MEM_FRACTION": ".5"}, {"XLA_CLIENT_MEM_FRACTION": ".5"}),
    ({"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}, {"XLA_PYTHON_CLIENT_MEM_FRACTION": ".5"}),
  ],
)
def test_a_users_share_of_the_gpu_is_kept(monkeypatch, given, expected):
  monkeypatch.setattr(os, "environ", dict(given))
  host.take_most_of_a_gpu()
  assert os.environ == expected


@pytest.mark.parametrize("is_joined", [False, True])
def test_hosts_that_work_together_use_no_compile_cache(tmp_path, is_joined):
  with socket.create_server(("127.0.0.1", 0)) as free:
    address = f"127.0.0.1:{free.getsockname()[1]}" * is_joined
  code = f"import jax, mvot_jax.io.hosts as h; h.connect({address!r}, 1, 0); jax.numpy.sin(1.0)"
  cache = {
    "JAX_COMPILATION_CACHE_DIR": str(tmp_path),
    "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
  }
  subprocess.run([sys.executable, "-c", code], env=os.environ | cache, check=True)
  assert any(tmp_path.iterdir()) != is_joined
