"""Packaging. Three top-level folders install inside `mvot_jax`; docs/development.md says why."""

from pathlib import Path

from setuptools import find_namespace_packages, setup

FOLDERS = ("environments", "experiments", "tokenizers")
GRADIO = "gradio>=6.34,<7"
GYMNASIUM = "gymnasium[toy-text]>=1.0,<1.4"  # VSP's pictures are in its art, which 1.4 redrew.


def packages_in(folder: str) -> list[str]:
  """Returns the names of the packages in a top-level folder."""
  return find_namespace_packages(include=[folder, f"{folder}.*"], exclude=["*__pycache__"])


mapped = [f"mvot_jax.{name}" for folder in FOLDERS for name in packages_in(folder)]

setup(
  name="mvot-jax",
  version="0.3.0",
  description="Multimodal Visualization-of-Thought in JAX and Flax",
  long_description=Path("README.md").read_text(encoding="utf-8"),
  long_description_content_type="text/markdown",
  license="Apache-2.0",
  python_requires=">=3.11",
  classifiers=[f"Programming Language :: Python :: 3.{minor}" for minor in (11, 12, 13)],
  packages=sorted({*packages_in("mvot_jax"), *mapped}),
  package_dir={"mvot_jax": "mvot_jax", **{f"mvot_jax.{folder}": folder for folder in FOLDERS}},
  package_data={
    "mvot_jax": ["py.typed", "shipped/*/*"],
    "mvot_jax.environments.reader": ["*.safetensors"],
    "mvot_jax.experiments": ["*/*.jinja", "table2/*.flags"],
  },
  entry_points={"console_scripts": ["mvot = mvot_jax.experiments.cli:main"]},
  install_requires=[
    "absl-py>=2.1",
    "einops>=0.8",
    "etils[epath-gcs]>=1.13",
    "filelock>=4.2",
    "flax>=0.12.8,<0.13",
    "grain>=0.2.19",
    "gymnasium>=1.0",
    "huggingface-hub>=1",
    "importlib-resources",  # TFDS imports it without asking for it.
    "jax>=0.10.2,<0.13",
    "jaxtyping>=0.3",
    "jinja2>=3.1",
    "matplotlib>=3.9",
    "ml-dtypes>=0.5",
    "numpy>=2",
    "openai>=2",
    "optax>=0.2.9",
    "orbax-checkpoint>=0.12",
    "pyyaml>=6",
    "pillow>=11",
    "pyarrow>=15",
    "safetensors>=0.5",
    "scipy>=1.13",
    "tensorboardX>=2.6",
    "tensorflow-datasets>=4.9.10",
    "tokenizers>=0.22",
    "tqdm>=4.66",
    "transformers>=5",
  ],
  extras_require={
    "bench": ["peft", "torch>=2.6"],
    # XLA's GPU compiler and the assembler that it calls, with none of CUDA's libraries.
    "compile": [
      f"{x}; sys_platform == 'linux'" for x in ("jax[cuda12-local]", "nvidia-cuda-nvcc-cu12")
    ],
    "gymnasium": [GYMNASIUM],
    "play": [GRADIO],
    "probe": ["torch>=2.6"],
    "test": [
      "build",
      "fsspec",
      GRADIO,
      GYMNASIUM,
      "ipykernel",
      "minigrid",
      "mypy",
      "nbclient",
      "nbformat",
      "peft",
      "pytest",
      "pytest-xdist",
      "qwix",
      "ruff",
      "setuptools>=70.1",
      # The tests run on a CPU. These are the releases that come without CUDA's several GB.
      "torch==2.13.0; python_version < '3.13'",
      "torch==2.14.1; python_version >= '3.13'",
    ],
    "wandb": ["wandb>=0.19.10"],
  },
)
