"""`mvot tokenizer roundtrip`: what an image tokenizer does to one picture."""

import dataclasses
import hashlib

from mvot_jax.checkpoints import store, vq_files
from mvot_jax.experiments.jobs import REQUIRED, to_path
from mvot_jax.experiments.model_flags import MethodFlags, WeightFlags
from mvot_jax.io import image_files, outputs
from mvot_jax.io.files import Location
from mvot_jax.io.outputs import exclusive
from mvot_jax.options import option
from mvot_jax.tokenizers import cells, letterbox
from mvot_jax.tokenizers.codec import FrameCodec
from mvot_jax.tokenizers.interface import UnfamiliarPictureError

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
    picture = cells.trim_margin(images.resize(picture))
  settings = {"reconstruction": hashlib.sha256(decoded.tobytes()).hexdigest()[:16]}
  with exclusive(out := to_path(job.out or f"runs/roundtrip-{outputs.digest(settings)[:8]}")):
    outputs.claim(out, _RUN, settings, [_PICTURE])
    (out / _PICTURE).write_bytes(image_files.png_bytes(decoded))
  ratio = letterbox.psnr(decoded, letterbox.resized_like(picture, decoded))
  at_full_size = letterbox.psnr(picture, letterbox.resized_like(decoded, picture))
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
  own = store.Replacements.of(*flags.replacements().values())
  return store.read_processor(flags.model_files(), own).images
