"""`mvot tokenizer`: trains or tunes an image tokenizer, or shows what one does to an image."""

import dataclasses
import hashlib
import itertools
import typing
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.checkpoints import folders, store, vq_files
from mvot_jax.data.streams import StreamedData
from mvot_jax.environments import game
from mvot_jax.environments.formats import datasets, split_files, tables
from mvot_jax.environments.registry import TASK_HELP, resolve_game_task, resolve_task
from mvot_jax.errors import UnfamiliarPictureError
from mvot_jax.experiments import jobs
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, overrides, read_numbers, to_path
from mvot_jax.experiments.model_flags import MethodFlags, WeightFlags
from mvot_jax.io import files, image_files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import lock_folder
from mvot_jax.options import option
from mvot_jax.splits import SplitRules, spread
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.codec import FrameCodec
from mvot_jax.tokenizers.vqgan import VQGAN, vqgan_digest, vqgan_of
from mvot_jax.training import log, vq_images, vq_training
from mvot_jax.training.provenance import CHECKPOINTS, StoredRun
from mvot_jax.training.vq_images import LazyImage, TrainingImages
from mvot_jax.training.vq_training import NewVQConfig, VQTrainConfig

if typing.TYPE_CHECKING:
  NewOverrides = NewVQConfig
  TrainOverrides = VQTrainConfig
else:
  NewOverrides = overrides(NewVQConfig)
  TrainOverrides = overrides(VQTrainConfig)

_FORMAT_VERSION = 1
_METRICS, _SHEET, _ROUNDTRIP = "metrics.json", "reconstructions.png", "roundtrip.png"
_OUTPUTS = (vq_files.INDEX, folders.INDEX, _METRICS, _SHEET, CHECKPOINTS, log.FILE)
_PROBLEMS = {"train": 6000, "validation": 100, "test": 600}
_SHAPED_IMAGES = 32  # The tokenizer's shape is taken from this many images.
_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_SIDE, _GAP = 2, 6, 192, 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerTrainJob(Job, NewOverrides, TrainOverrides):
  """The flags of `mvot tokenizer train`."""

  task: str = option("", f"{TASK_HELP}.")
  data: Location = option("", "Or a folder of pictures, or any dataset that mvot train takes.")
  out: Location = option(REQUIRED, "The tokenizer's folder.")
  skip_broken: bool = option(False, "Name the rows or pictures that cannot be read, and go on.")
  sizes: Listed = option("", "Grid sizes of the task's problems, such as 3,4.")
  model: Location = option(
    "", "Chameleon weights, or a tokenizer's folder, to tune and not start anew."
  )
  vqgan: Location = option("", "Meta's vqgan.ckpt, if --model has no VQ decoder.")


def tokenizer_train(job: TokenizerTrainJob) -> dict[str, Any]:
  """Trains an image tokenizer or resumes, saves it, and returns its scores on unseen pictures."""
  out, base = to_path(job.out), _open_base(job)
  sizes = job.apply_to(NewVQConfig())
  patch = vqgan_of(base).config.stride if base else sizes.patch
  config = _training_config(job, base, patch)
  stored = StoredRun.read(out, vq_files.RUN, _OUTPUTS)
  splits = _read_images(job, config.seed, stored.split_rules)
  if not splits["train"]:
    raise ValueError(f"{job.data or job.task}: holds no pictures to train on")
  examples = (image.read() for image in spread(splits["train"], _SHAPED_IMAGES))
  shape = image_ops.median_shape(examples, config.picture_side, patch)
  settings = dataclasses.asdict(config) | {"log_every": None, "save_every": None}
  if base:
    start = vqgan_of(base).letterboxed(shape)
    settings["base"] = vqgan_digest(base)
  else:
    start = vq_training.new_tokenizer(sizes, shape, config.seed)
    settings |= dataclasses.asdict(sizes)
  with lock_folder(out):
    data = TrainingImages(splits, shape, patch)
    settings |= {**stored.split_setting, "pictures": data.digest}
    outputs.claim(out, vq_files.RUN, settings, _OUTPUTS)
    jobs.write_flag_file(out, job if base else dataclasses.replace(job, **vars(sizes)), config)
    held_out = data.unseen["validation"]
    print(
      f"Data: {data.count:,} pictures, each fitted into {shape[0]} x {shape[1]} pixels, or "
      f"{start.shape[0]} x {start.shape[1]} codes of {len(start.codebook):,}; "
      f"{len(held_out):,} more for validation.",
      flush=True,
    )

    def validate(vq: FrameCodec) -> dict[str, float]:
      return vq_images.reconstruction_metrics(vq, held_out) if held_out else {}

    trained = vq_training.train(start, base is None, data.sample_batch, validate, config, out)
    vq_files.write(trained, out)
    return _write_report(trained, data.unseen["test"], splits["train"], out)


def _open_base(job: TokenizerTrainJob) -> FrameCodec | None:
  """Returns the tokenizer that the job tunes, in float32, or None if it trains a new one."""
  if not job.model:
    return None
  if given := [field.name for field in dataclasses.fields(NewVQConfig) if job.has(field.name)]:
    raise ValueError(f"--{given[0]} is for a new tokenizer; --model brings its own")
  codec = _open_tokenizer(WeightFlags(model=job.model, vqgan=job.vqgan))
  if not codec.is_neural:
    raise ValueError(f"{job.model} has a code for each kind of cell, and no network to tune")
  vq = vqgan_of(codec)
  quantizer = VQGAN(vq.config, vq.weights, vq.recipe, resizing=vq.resizing)
  return dataclasses.replace(codec, quantizer=quantizer)


def _training_config(job: TokenizerTrainJob, base: FrameCodec | None, patch: int) -> VQTrainConfig:
  """Returns the job's settings, over the defaults for tuning `base` or for a new tokenizer."""
  if base:
    side = max(base.largest) * patch
    return job.apply_to(
      VQTrainConfig(picture_side=side, steps=1000, batch_size=4, learning_rate=2e-5)
    )
  # The default side is rounded to a whole number of patches.
  side = patch * max(1, round(VQTrainConfig.picture_side / patch))
  return job.apply_to(VQTrainConfig(picture_side=side))


def _read_images(
  job: TokenizerTrainJob, seed: int, rules: SplitRules
) -> dict[str, list[LazyImage]]:
  """Returns each split's images: of a task, of streamed files, of a folder or of a dataset."""
  if not (job.task or job.data):
    raise ValueError("tokenizer train needs --task or --data")
  if job.data and job.sizes:
    raise ValueError("--sizes is for generated problems; --data brings its own sizes")
  problems: Mapping[str, Sequence[Any]]
  if not job.data:
    task = resolve_game_task(resolve_task(job.task).under(rules))
    sizes = read_numbers(job.sizes)
    problems = {
      split: game.generate_split(task, split, count, seed, sizes, at_most=True)
      for split, count in _PROBLEMS.items()
    }
  elif streamed := datasets.interleaved_files(job.data, rules=rules):
    source = StreamedData(streamed, True, job.skip_broken, rules).source(seed)
    rows = source.read(np.random.default_rng(seed))
    train = list(tables.drop_broken(itertools.islice(rows, source.limit_count(_PROBLEMS["train"]))))
    test = source.tests(source.limit_count(_PROBLEMS["test"]))
    problems = {"train": train, "validation": source.validation, "test": test}
  elif to_path(job.data).is_dir() and not datasets.has_splits(to_path(job.data), rules):
    images = vq_images.images_in_folder(to_path(job.data), job.skip_broken, rules)
    if not any(images.values()):
      split_files.check_format(to_path(job.data))
    return images
  else:
    problems = datasets.read_splits(
      job.data, task=job.task or None, skip_broken=job.skip_broken, rules=rules
    )
  return {split: vq_images.images_in_problems(each) for split, each in problems.items()}


def _write_report(
  vq: FrameCodec, unseen: Sequence[LazyImage], train: Sequence[LazyImage], out: epath.Path
) -> dict[str, Any]:
  """Scores the tokenizer, writes its metrics and its contact sheet, and returns the metrics."""
  scored = unseen or spread(train, 100)
  kind = "unseen" if unseen else "training"
  scores = vq_images.reconstruction_metrics(vq, scored, is_full=True)
  scores = {"format_version": _FORMAT_VERSION, "pictures": kind, **scores}
  files.write_json(out / _METRICS, scores)
  (out / _SHEET).write_bytes(image_files.png_bytes(_draw_sheet(vq, scored)))
  print(
    f"{scores['count']:,} {kind} pictures: PSNR {scores['psnr']:.1f} dB, and "
    f"{scores['psnr_at_full_size']:.1f} dB at their own size. They use {scores['codes_used']:,} of "
    f"the {len(vq.codebook):,} codes, with a perplexity of {scores['perplexity']:.0f}."
  )
  if scores["readable"] is not None:
    print(f"In {scores['readable']:.1%} of the reconstructions every cell is read right.")
  print(f"The reconstructions are {out / _SHEET}\nThe tokenizer is in {out}")
  return scores


def _draw_sheet(vq: FrameCodec, images: Sequence[LazyImage]) -> np.ndarray:
  """Returns a contact sheet that shows a few images, each above its reconstruction."""
  blank = image_ops.white_image(vq.largest)
  height, width = image_ops.scale_to_fit(blank, (_SHEET_SIDE, _SHEET_SIDE)).shape[:2]
  pair_height, pair_width = 2 * height + 4 * _GAP, width + _GAP
  trips = list(vq_images.round_trips(vq, spread(images, _SHEET_ROWS * _SHEET_COLUMNS)))
  rows, columns = -(-len(trips) // _SHEET_COLUMNS), min(len(trips), _SHEET_COLUMNS)
  sheet = image_ops.white_image((rows * pair_height, columns * pair_width))
  for index, trip in enumerate(trips):
    row, column = divmod(index, _SHEET_COLUMNS)
    top, left = row * pair_height, column * pair_width
    for image in (trip.original, trip.decoded):
      sheet[top : top + height, left : left + width] = image_ops.letterbox(image, (height, width))
      top += height + _GAP
  return sheet


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerRoundtripJob(MethodFlags):
  """The flags of `mvot tokenizer roundtrip`."""

  MAIN_FLAGS = ("model", "image", "out")

  model: Location = option(REQUIRED, "A model, as for mvot solve, or a tokenizer's folder.")
  image: Location = option(REQUIRED, "The picture.")
  out: Location = option("", "The folder for the reconstruction. By default a new one under runs/.")


def tokenizer_roundtrip(job: TokenizerRoundtripJob) -> float:
  """Encodes and decodes a picture, saves the reconstruction, and returns its PSNR in dB."""
  image = image_files.read_picture(to_path(job.image))
  codec = _open_tokenizer(job)
  try:
    codes = codec.encode_frame(image)
  except UnfamiliarPictureError as error:
    codes = codec.pad(codec.quantizer.encode_nearest(codec.resize(image)))
    print(f"mvot solve would refuse it: {error}.")
  decoded = codec.resize.without_bars(codec.decode_frame(codes), image)
  if codec.quantizer.is_square:
    image = image_ops.trim_margin(codec.resize(image))
  settings = {"reconstruction": hashlib.sha256(decoded.tobytes()).hexdigest()[:16]}
  out = to_path(job.out or f"runs/roundtrip-{outputs.digest(settings)[:8]}")
  with lock_folder(out):
    outputs.claim(out, "tokenizer-roundtrip", settings, [_ROUNDTRIP])
    (out / _ROUNDTRIP).write_bytes(image_files.png_bytes(decoded))
  psnr = image_ops.psnr(decoded, image_ops.resize_like(image, decoded))
  line = (
    f"PSNR {psnr:.1f} dB at the reconstruction's {decoded.shape[0]} x {decoded.shape[1]} pixels"
  )
  if image.shape != decoded.shape:
    at_full_size = image_ops.psnr(image, image_ops.resize_like(decoded, image))
    line += f", and {at_full_size:.1f} dB at the picture's own size"
  print(f"{line}. It has {codes.shape[0]} x {codes.shape[1]} codes.")
  print(f"The reconstruction is {out / _ROUNDTRIP}")
  return psnr


def _open_tokenizer(flags: WeightFlags) -> FrameCodec:
  """Returns the image tokenizer in a tokenizer's folder, or that of a model."""
  folder = to_path(flags.model)
  is_tokenizer = vq_files.holds_tokenizer(folder) and not store.holds_model(folder)
  if is_tokenizer or vq_files.is_unfinished(folder):
    return vq_files.read(folder)
  own = store.Replacements.resolve(*flags.replacements().values())
  return store.read_processor(flags.model_files(), own).images
