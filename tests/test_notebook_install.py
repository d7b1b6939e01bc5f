"""The notebooks' install cell, on a made-up machine: its devices, its packages and its pip."""

import importlib.metadata
import subprocess
import sys
import types
from pathlib import Path

import jax
import nbformat
import pytest
from packaging.requirements import Requirement

NOTEBOOKS = sorted((Path(__file__).parents[1] / "colab").glob("*.ipynb"))
URL = "https://example.org/lab/mvot-jax"
GPU, TPU = "dev/nvidia0", "dev/vfio/0"


def installer(path):
  cells = nbformat.read(path, as_version=4).cells
  (cell,) = (cell for cell in cells if "installer" in cell.metadata.get("tags", ()))
  return cell.source


@pytest.fixture
def machine(tmp_path, monkeypatch):
  """Returns the cell's names. Its /dev and /content lie under `tmp_path`."""

  def make(*files, packages=(), upgrades=(), status=0):
    for name in ("dev/vfio/vfio", *files):
      (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
      (tmp_path / name).touch()
    cell, versions = types.ModuleType("cell"), dict.fromkeys(packages, "0.7.2")
    exec(installer(NOTEBOOKS[0]), vars(cell))

    def pip(arguments, **_):
      cell.asked = arguments[arguments.index("install") + 1 :]
      versions.update(dict.fromkeys(upgrades, "99"))
      return subprocess.CompletedProcess(arguments, status, "", "pip's own words")

    cell.subprocess = types.SimpleNamespace(run=pip, DEVNULL=None)
    cell.installed, cell.SOURCE, cell.ALLOW_CPU = versions.copy, URL, False
    cell.Path = lambda path: tmp_path / path.lstrip("/")
    return cell

  monkeypatch.setattr(importlib.metadata, "packages_distributions", lambda: {"PIL": ["Pillow"]})
  return make


def test_every_notebook_installs_alike():
  assert len(NOTEBOOKS) == 5 and len(set(map(installer, NOTEBOOKS))) == 1


@pytest.mark.parametrize(
  ("devices", "packages", "extras"),
  [
    ([], ["jax"], []),
    ([GPU], ["jax", "jax-cuda12-plugin"], ["cuda12"]),
    ([GPU], ["jax", "jax-cuda13-plugin"], ["cuda13"]),
    ([GPU], [], ["cuda12"]),
    ([], ["jax", "jax-cuda12-plugin"], ["cuda12"]),
    ([TPU], ["jax", "libtpu"], ["tpu"]),
    (["dev/accel0"], [], ["tpu"]),
  ],
)
def test_jax_and_its_plugin_go_in_one_call_of_pip(machine, devices, packages, extras):
  cell = machine(*devices, packages=packages)
  cell.install()
  assert cell.asked == [f"git+{URL}", *(f"jax[{extra}]" for extra in extras)]


def test_jax_has_those_extras_and_they_pin_those_plugins(machine):
  needs = list(map(Requirement, importlib.metadata.requires("jax")))
  for plugin, extra in machine().PLUGINS.items():
    (need,) = (n for n in needs if n.name == plugin and n.marker.evaluate({"extra": extra}))
    assert "0.0.1" not in need.specifier and "99" not in need.specifier


@pytest.mark.parametrize(
  ("source", "wanted"),
  [
    (f" {URL}.git\n", f"git+{URL}.git"),
    (f"git+{URL}@v1", f"git+{URL}@v1"),
    (f"{URL}/tree/main/", f"git+{URL}@main"),
    ("git@example.org:lab/mvot-jax.git", "git+ssh://git@example.org/lab/mvot-jax.git"),
    ("github.com/lab/mvot-jax", "git+https://github.com/lab/mvot-jax"),
    (f"{URL}/mvot_jax-1-py3-none-any.whl?raw=1", f"{URL}/mvot_jax-1-py3-none-any.whl?raw=1"),
    ("/wheels/mvot_jax-1-py3-none-any.whl", "/wheels/mvot_jax-1-py3-none-any.whl"),
    ("/wheels", "/wheels/mvot_jax-1-py3-none-any.whl"),
  ],
)
def test_kinds_of_source(machine, tmp_path, source, wanted):
  found = machine("wheels/mvot_jax-1-py3-none-any.whl").requirement(source)
  assert found.removeprefix(str(tmp_path)) == wanted


@pytest.mark.parametrize("source", ["/content/drive/MyDrive/my code", "My Drive/my code/"])
def test_drive_is_mounted_before_its_folder_is_read(machine, tmp_path, monkeypatch, source):
  def mount(root):
    (folder := tmp_path / root.lstrip("/") / "MyDrive/my code").mkdir(parents=True)
    (folder / "setup.py").touch()

  monkeypatch.setitem(sys.modules, "google.colab.drive", types.SimpleNamespace(mount=mount))
  for _ in range(2):
    assert machine().requirement(source) == str(tmp_path / "content/drive/MyDrive/my code")


@pytest.mark.parametrize(
  ("source", "cause"),
  [
    (" ", "SOURCE is empty.*a git URL, a wheel or a folder"),
    ("..", "holds neither the project nor its wheel"),
    ("mvot-jax", "holds neither"),  # Anybody could take that name on PyPI.
    ("https://drive.google.com/drive/folders/1a2b", "Give its path"),
  ],
)
def test_what_is_no_source_never_reaches_pip(machine, source, cause):
  cell = machine()
  cell.SOURCE = source
  with pytest.raises(ValueError, match=cause):
    cell.install()
  assert not hasattr(cell, "asked")


def test_a_failed_install_and_a_replaced_package_that_is_in_use_stop_it(machine):
  with pytest.raises(RuntimeError, match="pip's own words"):
    machine(status=1).install()
  with pytest.raises(RuntimeError, match="the new pillow, restart"):
    machine(packages=["pillow", "unused"], upgrades=["pillow", "unused"]).install()


@pytest.mark.parametrize(("device", "extra"), [(GPU, "cuda12"), (TPU, "tpu")])
def test_it_stays_on_the_cpu_only_if_asked(machine, monkeypatch, capsys, device, extra):
  monkeypatch.setattr(jax, "devices", lambda: jax.local_devices(backend="cpu"))
  cell = machine(device, packages=["jax-cuda12-plugin"])
  with pytest.raises(RuntimeError, match=rf"jax-cuda12-plugin 0.7.2.*jax\[{extra}\]==.*ALLOW_CPU"):
    cell.check_device()
  cell.ALLOW_CPU = True
  cell.check_device()
  assert " x cpu" in capsys.readouterr().out
