import ast
import graphlib
import importlib.metadata
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import mvot_jax
from mvot_jax.sequences import methods

ROOT = Path(__file__).parents[1]


def python(*arguments, cwd):
  done = subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)
  assert done.returncode == 0, done.stderr
  return done.stdout


def test_hugging_faces_tokenizers_is_not_shadowed_in_the_repository_root():
  code = "import tokenizers, transformers; print(tokenizers.Tokenizer, transformers.AutoTokenizer)"
  assert "tokenizers.Tokenizer" in python("-c", code, cwd=ROOT)


def test_environments_and_tokenizers_import_neither_jax_nor_each_other(tmp_path):
  for module, other in [
    ("environments.formats.datasets", "tokenizers"),
    ("tokenizers.tiles", "environments"),
  ]:
    loaded = python(
      "-c", f"import sys, mvot_jax.{module}; print(*sys.modules)", cwd=tmp_path
    ).split()
    assert not {"jax", f"mvot_jax.{other}", "mvot_jax.model"} & set(loaded)


def imports():
  """For each module of ours, those that it names anywhere, as lists of parts below `mvot_jax`."""
  folders = ("mvot_jax", "environments", "experiments", "tokenizers")
  paths = [path for folder in folders for path in (ROOT / folder).rglob("*.py")]
  modules = {}
  for path in paths:
    parts = path.resolve().relative_to(ROOT.resolve()).with_suffix("").parts
    modules[tuple(part for part in parts if part not in ("mvot_jax", "__init__"))] = path
  found = {}
  for module, path in modules.items():
    found[module] = set()
    for node in ast.walk(ast.parse(path.read_text())):
      if isinstance(node, ast.ImportFrom) and node.module.startswith("mvot_jax"):
        source = tuple(node.module.split(".")[1:])
        named = ((*source, each.name) for each in node.names)
        found[module] |= {name if name in modules else source for name in named}
  return found


LAYERS = [
  *(
    "episode errors options splits intervals",
    "io",
    "task",
    "environments tokenizers",
    "sequences",
  ),
  *("model", "sampling", "checkpoints backbones", "data", "api", "imagining", "scoring"),
  "training",
  "experiments commands",
]
# These import each other's modules, though in no circle.
PAIRS = [{"checkpoints", "backbones"}, {"experiments", "commands"}]


def test_imports_run_one_way():
  level = {name: index for index, names in enumerate(LAYERS) for name in names.split()}
  graph = imports()
  assert len(graph) > 100
  for module, used in graph.items():
    for other in used if module else ():
      is_beside = module[0] == other[0] or {module[0], other[0]} in PAIRS
      assert is_beside or level[module[0]] > level[other[0]], (module, other)
  graphlib.TopologicalSorter(graph).prepare()  # Raises if modules import each other in a circle.


def test_no_other_file_tells_the_methods_apart():
  """The study and the probe name methods as the rows of their tables, and hosted has its modes."""
  names = {*methods.BUILT_IN, *(kind.__name__ for kind in methods.BUILT_IN.values())}
  paths = {
    path.resolve() for top in ("mvot_jax", "experiments") for path in (ROOT / top).rglob("*.py")
  }
  found = []
  for path in (x for x in paths if not {"study", "probe", "hosted"} & set(x.parts[-3:-1])):
    for node in ast.walk(ast.parse(path.read_text())):
      is_type_test = isinstance(node, ast.Call) and getattr(node.func, "id", "") == "isinstance"
      # A style is a trait that any method declares, though two are spelled as methods' names.
      if isinstance(node, ast.Compare) and getattr(node.left, "attr", "") == "style":
        continue
      if is_type_test or isinstance(node, ast.Compare | ast.Match):
        found += [path.name] * bool(names & set(re.findall(r"\w+", ast.unparse(node))))
  assert set(found) == {"methods.py", "convert.py"}  # There, "mvot" is a format: --to=mvot.


def test_every_package_that_we_import_is_declared():
  def normal(name):
    return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

  wanted = importlib.metadata.requires("mvot-jax")
  declared = {normal(each) for each in wanted if '"test"' not in each}
  folders = ("mvot_jax", "environments", "experiments", "tokenizers")
  trees = (ast.parse(x.read_text()) for folder in folders for x in (ROOT / folder).rglob("*.py"))
  names = set()
  for node in (node for tree in trees for node in ast.walk(tree)):
    names |= {node.module} if isinstance(node, ast.ImportFrom) else set()
    names |= {each.name for each in node.names} if isinstance(node, ast.Import) else set()
  modules = {name.partition(".")[0] for name in names} - {"mvot_jax", *sys.stdlib_module_names}
  owners = importlib.metadata.packages_distributions()
  assert "ml_dtypes" in modules
  assert [name for name in modules if not declared & set(map(normal, owners[name]))] == []


def test_importing_starts_no_device_and_defines_no_flag(tmp_path):
  code = """
import sys, mvot_jax
assert not {"jax", "absl"} & set(sys.modules)
from absl import flags
from jax._src import xla_bridge
from mvot_jax import *
from mvot_jax.commands import *
print(xla_bridge.backends_are_initialized())
print(*flags.FLAGS.flags_by_module_dict())
"""
  started, definers = python("-c", code, cwd=tmp_path).splitlines()
  assert started == "False" and "mvot" not in definers


def test_every_public_name_loads():
  assert [getattr(mvot_jax, name).__name__ for name in mvot_jax.__all__] == mvot_jax.__all__


@pytest.mark.slow
def test_a_wheel_holds_one_package_and_runs_from_another_folder(tmp_path):
  skipped = shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "__pycache__")
  shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=skipped)
  python("-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=tmp_path / "source")
  site = tmp_path / "site"
  zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
  assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["mvot_jax"]
  assert len([*site.glob("mvot_jax/shipped/*/*")]) == 36
  assert (site / "mvot_jax/environments/reader/weights.safetensors").exists()
  assert len([*site.glob("mvot_jax/experiments/table2/*.flags")]) == 8
  code = """
import sys
from mvot_jax.experiments import cli
status = cli.main("run --steps=0 --sizes=3 --test_count=2 --out=out".split())
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("mvot_jax")))
sys.exit(status)
"""
  loaded = python("-c", code, cwd=site).splitlines()[-1].split()
  assert all(file == "None" or file.startswith(str(site)) for file in loaded)
  assert (site / "out/report.html").exists()
