import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import mvot_jax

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
    ("environments.datasets", "tokenizers"),
    ("tokenizers.patch_vq_training", "environments"),
  ]:
    loaded = python(
      "-c", f"import sys, mvot_jax.{module}; print(*sys.modules)", cwd=tmp_path
    ).split()
    assert not {"jax", f"mvot_jax.{other}", "mvot_jax.model"} & set(loaded)


def test_every_public_name_loads():
  assert [getattr(mvot_jax, name).__name__ for name in mvot_jax.__all__] == mvot_jax.__all__


def test_a_wheel_holds_one_package_and_runs_from_another_folder(tmp_path):
  skipped = shutil.ignore_patterns(".*", "runs", "tests", "build", "*.egg-info", "__pycache__")
  shutil.copytree(ROOT, tmp_path / "source", symlinks=True, ignore=skipped)
  python("-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, cwd=tmp_path / "source")
  site = tmp_path / "site"
  zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
  assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["mvot_jax"]
  assert len([*site.glob("mvot_jax/shipped/*-small/*")]) == 12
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
