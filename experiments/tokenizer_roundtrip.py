"""`mvot tokenizer roundtrip`: what an image tokenizer does to one picture."""

import dataclasses
import hashlib
from collections.abc import Callable

from mvot_jax import outputs
from mvot_jax.environments import files
from mvot_jax.environments.protocol import Frame
from mvot_jax.experiments.jobs import REQUIRED, Location, to_path
from mvot_jax.experiments.model_flags import MethodFlags, WeightFlags
from mvot_jax.folder_lock import exclusive
from mvot_jax.options import option
from mvot_jax.tokenizers import cells, letterbox
from mvot_jax.tokenizers.interface import FrameTokenizer, UnfamiliarPictureError
from mvot_jax.tokenizers.patch_vq import PatchVQ
from mvot_jax.weights import store, vq_files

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
  picture = files.read_picture(to_path(job.image))
  images, fit = open_tokenizer(job)
  try:
    codes = images.encode_frame(fit(picture))
  except UnfamiliarPictureError as error:
    assert isinstance(images, PatchVQ)
    codes = images.encode_unfamiliar(fit(picture))
    print(f"mvot solve would refuse it: {error}.")
  decoded = images.decode_frame(codes)
  if hasattr(images, "picture_shape"):
    decoded = letterbox.without_bars(decoded, picture)
  elif images.sizes and not images.keeps_shape:
    picture = cells.trim_margin(fit(picture))
  settings = {"reconstruction": hashlib.sha256(decoded.tobytes()).hexdigest()[:16]}
  with exclusive(out := to_path(job.out or f"runs/roundtrip-{outputs.digest(settings)[:8]}")):
    outputs.claim(out, _RUN, settings, [_PICTURE])
    (out / _PICTURE).write_bytes(files.png_bytes(decoded))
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


def open_tokenizer(flags: WeightFlags) -> tuple[FrameTokenizer, Callable[[Frame], Frame]]:
  """A tokenizer's or a model's, and what is done to a picture before it."""
  folder = to_path(flags.model)
  is_tokenizer = vq_files.holds_tokenizer(folder) and not store.holds_model(folder)
  if is_tokenizer or vq_files.is_unfinished(folder):
    return vq_files.read(folder), lambda frame: frame
  own = store.Replacements.of(*flags.replacements().values())
  sources = flags.model, flags.adapter or None, flags.vqgan or None
  processor = store.read_processor(*sources, flags.vq_dtype, own)
  return processor.images, processor.fit
