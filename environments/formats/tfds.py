"""The paper-size datasets as TFDS builders, which need no TensorFlow and no network."""

import importlib.util
import json
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow_datasets as tfds
from etils import epath

from mvot_jax.environments.registry import PAPER_TASKS
from mvot_jax.io import image_files
from mvot_jax.splits import SPLITS

FORMAT_VERSION = 1


def _check_array_record() -> None:
  if importlib.util.find_spec("array_record") is None:
    raise ValueError(
      "TFDS datasets need the package array-record, which TFDS installs only on Linux; "
      "try `pip install array-record`, or write the same problems with `mvot generate --paper`"
    )


class _Builder(tfds.core.GeneratorBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
  """The base of the builders, which generates the problems of one `TASK`."""

  VERSION = tfds.core.Version(f"{FORMAT_VERSION}.0.0")
  TASK: str

  def __init__(self, *, file_format: str = "array_record", **options: Any):
    if file_format == "array_record":
      _check_array_record()
    super().__init__(file_format=file_format, **options)  # TFRecord would need TensorFlow.

  def download_and_prepare(self, **options: Any) -> None:
    """Generates the dataset, by default without looking for a prepared copy on Google Cloud."""
    options["download_config"] = options.get("download_config") or tfds.download.DownloadConfig(
      try_download_gcs=False
    )
    super().download_and_prepare(**options)

  def _info(self) -> tfds.core.DatasetInfo:
    text, many = tfds.features.Text, tfds.features.Sequence
    features = {
      "id": text(),
      "size": np.int32,
      "layout": text(doc="The first state, as JSON."),
      "actions": many(text(), doc="Every listed action, executed or not."),
      "answer": text(),
      "frames": many(tfds.features.Image(), doc="The first, and one for each executed action."),
      "captions": many(text(), doc="One for each frame."),
    }
    return tfds.core.DatasetInfo(
      builder=self,
      description=f"Generated {self.TASK} problems at the sizes of the MVoT paper's dataset.",
      features=tfds.features.FeaturesDict(features),
      homepage="https://arxiv.org/abs/2501.07542",
      metadata=tfds.core.MetadataDict(task=self.TASK, format_version=FORMAT_VERSION),
      disable_shuffling=True,
    )

  def _split_generators(self, dl_manager: Any) -> dict[str, Any]:
    return {split: self._generate_examples(split) for split in SPLITS}

  def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
    for index, problem in enumerate(PAPER_TASKS[self.TASK].generate_paper_split(split)):
      record = {name: getattr(problem, name) for name in ("id", "size", "answer")}
      record |= {"actions": list(problem.actions), "captions": list(problem.captions)}
      frames = list(map(image_files.png_bytes, problem.frames))  # An array would need TensorFlow.
      yield index, record | {"layout": json.dumps(problem.layout), "frames": frames}


class MvotMaze(_Builder):
  """The paper-size Maze dataset."""

  TASK = "maze"


class MvotMinibehavior(_Builder):
  """The paper-size MiniBehavior dataset."""

  TASK = "minibehavior"


class MvotFrozenlake(_Builder):
  """The paper-size FrozenLake dataset."""

  TASK = "frozenlake"


BUILDERS = {builder.TASK: builder for builder in (MvotMaze, MvotMinibehavior, MvotFrozenlake)}


class _SkipSequence(tfds.decode.SkipDecoding):
  """A decoder that skips a sequence. TFDS's own `SkipDecoding` needs TensorFlow for that."""

  def decode_batch_example_np(self, serialized_example: Any) -> None:
    return None


def read_records(folder: epath.Path, split: str) -> Iterator[dict[str, Any]]:
  """Yields a prepared split as the lines of our own format. Its frames are left unread."""
  _check_array_record()
  decoders = {"frames": _SkipSequence()}
  try:
    source = tfds.builder_from_directory(folder).as_data_source(split, decoders=decoders)
    for record in source:
      yield {
        "id": record["id"].decode(),
        "layout": json.loads(record["layout"]),
        "actions": [action.decode() for action in record["actions"]],
        "answer": record["answer"].decode(),
      }
  except RuntimeError as error:  # ArrayRecord raises no other kind.
    raise ValueError(f"a file is missing, truncated or damaged: {error}") from error
