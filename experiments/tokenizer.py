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
from mvot_jax.experiments import jobs
from mvot_jax.experiments.jobs import REQUIRED, Job, Listed, overrides, read_numbers, to_path
from mvot_jax.experiments.model_flags import MethodFlags, WeightFlags
from mvot_jax.io import files, image_files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.splits import SplitRules, spread
from mvot_jax.tokenizers import image_ops
from mvot_jax.tokenizers.codec import FrameCodec, UnfamiliarPictureError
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
_METRICS, _SHEET = "metrics.json", "reconstructions.png"
_OUTPUTS = (vq_files.INDEX, folders.INDEX, _METRICS, _SHEET, CHECKPOINTS, log.FILE)
_PROBLEMS = {"train": 6000, "validation": 100, "test": 600}
_SHAPED_PICTURES = 32
_SHEET_ROWS, _SHEET_COLUMNS, _SHEET_SIDE, _GAP = 2, 6, 192, 6


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerTrainJob(Job, NewOverrides, TrainOverrides):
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
  """Trains an image tokenizer or resumes, and returns its scores on unseen pictures."""
  base = _base(job)
  tuning = base and VQTrainConfig(
    picture_side=max(base.largest) * vqgan_of(base).config.stride,
    steps=1000,
    batch_size=4,
    learning_rate=2e-5,
  )
  config, sizes = job.over(tuning or VQTrainConfig()), job.over(NewVQConfig())
  if not (base or job.has("picture_side")):  # The nearest that the patches fill.
    side = sizes.patch * max(1, round(config.picture_side / sizes.patch))
    config = dataclasses.replace(config, picture_side=side)
  stored = StoredRun.read(to_path(job.out), vq_files.RUN, _OUTPUTS)
  splits = _read_pictures(job, config.seed, stored.split_rules)
  firsts = (picture.read() for picture in spread(splits["train"], _SHAPED_PICTURES))
  shape = image_ops.median_shape(
    firsts, config.picture_side, vqgan_of(base).config.stride if base else sizes.patch
  )
  start = (
    vqgan_of(base).letterboxed(shape)
    if base
    else vq_training.new_tokenizer(sizes, shape, config.seed)
  )
  with exclusive(out := to_path(job.out)):
    data = TrainingImages(splits, shape, vqgan_of(start).config.stride)
    settings = dataclasses.asdict(config) | {"log_every": None, "save_every": None}
    settings |= {"base": vqgan_digest(base)} if base else dataclasses.asdict(sizes)
    settings |= stored.split_setting
    outputs.claim(out, vq_files.RUN, settings | {"pictures": data.digest}, _OUTPUTS)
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

    trained = vq_training.train(start, base is None, data.draw, validate, config, out)
    vq_files.write(trained, out)
    return _report(trained, data.unseen["test"], splits["train"], out)


def _base(job: TokenizerTrainJob) -> FrameCodec | None:
  if not job.model:
    return None
  if given := [field.name for field in dataclasses.fields(NewVQConfig) if job.has(field.name)]:
    raise ValueError(f"--{given[0]} is for a new tokenizer; --model brings its own")
  codec = open_tokenizer(WeightFlags(model=job.model, vqgan=job.vqgan))
  if not codec.is_neural:
    raise ValueError(f"{job.model} has a code for each kind of cell, and no network to tune")
  vq = vqgan_of(codec)
  return dataclasses.replace(
    codec, quantizer=VQGAN(vq.config, vq.weights, vq.recipe, resizing=vq.resizing)
  )


def _read_pictures(
  job: TokenizerTrainJob, seed: int, rules: SplitRules
) -> dict[str, list[LazyImage]]:
  if not (job.task or job.data):
    raise ValueError("tokenizer train needs --task or --data")
  if job.data and job.sizes:
    raise ValueError("--sizes is for generated problems; --data brings its own sizes")
  problems: Mapping[str, Sequence[Any]]
  if not job.data:
    task, sizes = resolve_game_task(resolve_task(job.task).under(rules)), read_numbers(job.sizes)
    problems = {
      s: game.draw_split(task, s, n, seed, sizes, at_most=True) for s, n in _PROBLEMS.items()
    }
  elif streamed := datasets.interleaved_files(job.data, rules=rules):
    source = StreamedData(streamed, True, job.skip_broken, rules).source(seed)
    drawn = source.read(np.random.default_rng(seed))
    train = list(
      tables.drop_broken(itertools.islice(drawn, source.limit_count(_PROBLEMS["train"])))
    )
    test = source.tests(source.limit_count(_PROBLEMS["test"]))
    problems = {"train": train, "validation": source.validation, "test": test}
  elif to_path(job.data).is_dir() and not datasets.has_splits(to_path(job.data), rules):
    found = vq_images.images_in_folder(to_path(job.data), job.skip_broken, rules)
    if not any(found.values()):
      split_files.check_format(to_path(job.data))
    return _checked(found, job)
  else:
    problems = datasets.read_splits(
      job.data, task=job.task or None, skip_broken=job.skip_broken, rules=rules
    )
  return _checked(
    {split: vq_images.images_in_problems(each) for split, each in problems.items()}, job
  )


def _checked(
  splits: dict[str, list[LazyImage]], job: TokenizerTrainJob
) -> dict[str, list[LazyImage]]:
  if not splits["train"]:
    raise ValueError(f"{job.data or job.task}: holds no pictures to train on")
  return splits


def _report(
  vq: FrameCodec, unseen: Sequence[LazyImage], train: Sequence[LazyImage], out: epath.Path
) -> dict[str, Any]:
  scored, kind = (unseen, "unseen") if unseen else (spread(train, 100), "training")
  scores = vq_images.reconstruction_metrics(vq, scored, is_full=True)
  scores = {"format_version": _FORMAT_VERSION, "pictures": kind, **scores}
  files.write_json(out / _METRICS, scores)
  (out / _SHEET).write_bytes(image_files.png_bytes(_sheet(vq, scored)))
  print(
    f"{scores['count']:,} {kind} pictures: PSNR {scores['psnr']:.1f} dB, and "
    f"{scores['psnr_at_full_size']:.1f} dB at their own size. They use {scores['codes_used']:,} of "
    f"the {len(vq.codebook):,} codes, with a perplexity of {scores['perplexity']:.0f}."
  )
  if scores["readable"] is not None:
    print(f"In {scores['readable']:.1%} of the reconstructions every cell is read right.")
  print(f"The reconstructions are {out / _SHEET}\nThe tokenizer is in {out}")
  return scores


def _sheet(vq: FrameCodec, shown: Sequence[LazyImage]) -> np.ndarray:
  """Each picture, above what its codes decode to."""
  height, width = image_ops.scale_to_fit(
    image_ops.white_image(vq.largest), (_SHEET_SIDE,) * 2
  ).shape[:2]
  down, across = height + _GAP, width + _GAP
  trips = list(vq_images.round_trips(vq, spread(shown, _SHEET_ROWS * _SHEET_COLUMNS)))
  rows = -(-len(trips) // _SHEET_COLUMNS)
  sheet = image_ops.white_image(
    (rows * (2 * down + 2 * _GAP), min(len(trips), _SHEET_COLUMNS) * across)
  )
  for (index, trip), below in itertools.product(enumerate(trips), (0, 1)):
    row, column = divmod(index, _SHEET_COLUMNS)
    top, left = row * (2 * down + 2 * _GAP) + below * down, column * across
    frame = trip.decoded if below else trip.original
    sheet[top : top + height, left : left + width] = image_ops.letterbox(frame, (height, width))
  return sheet


_PICTURE = "roundtrip.png"
_RUN = "tokenizer-roundtrip"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TokenizerRoundtripJob(MethodFlags):
  MAIN_FLAGS = ("model", "image", "out")

  model: Location = option(REQUIRED, "A model, as for mvot solve, or a tokenizer's folder.")
  image: Location = option(REQUIRED, "The picture.")
  out: Location = option("", "The folder for the reconstruction. By default a new one under runs/.")


def tokenizer_roundtrip(job: TokenizerRoundtripJob) -> float:
  """Encodes and decodes a picture, saves the reconstruction, and returns its PSNR in dB."""
  picture = image_files.read_picture(to_path(job.image))
  images = open_tokenizer(job)
  try:
    codes = images.encode_frame(picture)
  except UnfamiliarPictureError as error:
    codes = images.pad(images.quantizer.encode_nearest(images.resize(picture)))
    print(f"mvot solve would refuse it: {error}.")
  decoded = images.resize.without_bars(images.decode_frame(codes), picture)
  if images.quantizer.is_square:
    picture = image_ops.trim_margin(images.resize(picture))
  settings = {"reconstruction": hashlib.sha256(decoded.tobytes()).hexdigest()[:16]}
  with exclusive(out := to_path(job.out or f"runs/roundtrip-{outputs.digest(settings)[:8]}")):
    outputs.claim(out, _RUN, settings, [_PICTURE])
    (out / _PICTURE).write_bytes(image_files.png_bytes(decoded))
  ratio = image_ops.psnr(decoded, image_ops.resize_like(picture, decoded))
  at_full_size = image_ops.psnr(picture, image_ops.resize_like(decoded, picture))
  line = (
    f"PSNR {ratio:.1f} dB at the reconstruction's {decoded.shape[0]} x {decoded.shape[1]} pixels"
  )
  if picture.shape != decoded.shape:
    line += f", and {at_full_size:.1f} dB at the picture's own size"
  print(f"{line}. It has {codes.shape[0]} x {codes.shape[1]} codes.")
  print(f"The reconstruction is {out / _PICTURE}")
  return ratio


def open_tokenizer(flags: WeightFlags) -> FrameCodec:
  """Returns the image tokenizer in a tokenizer's folder, or that of a model."""
  folder = to_path(flags.model)
  is_tokenizer = vq_files.holds_tokenizer(folder) and not store.holds_model(folder)
  if is_tokenizer or vq_files.is_unfinished(folder):
    return vq_files.read(folder)
  own = store.Replacements.resolve(*flags.replacements().values())
  return store.read_processor(flags.model_files(), own).images
