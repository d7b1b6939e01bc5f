"""An episode's parts, as a page shows them."""

import io
from collections.abc import Sequence
from typing import Any

import PIL.Image

from mvot_jax.episode import Frame, Image, Latent, Part
from mvot_jax.experiments.report.html import data_url
from mvot_jax.sequences.processor import Processor, words_of

_THUMBNAIL_PIXELS = 192


def shown_parts(parts: Sequence[Part], processor: Processor | None = None) -> list[dict[str, Any]]:
  """With a processor, each has its number of tokens, and a picture what its codes decode to."""

  def shown(part: Part) -> dict[str, Any]:
    found = {
      "generated": part.generated,
      "words": words_of(part).strip(),
      "pictures": [],
      "note": "",
    }
    if isinstance(part, Latent):
      return found | {"note": f"{len(part.vectors)} vectors"}
    notes = ["cut off"] * part.cut_off
    frames = [part.pixels] if isinstance(part, Image) and part.source else []
    if processor and isinstance(part, Image):
      frames.append(processor.images.decode_frame(codes := processor.codes(part)))
      notes.append("as stored, and as its {} x {} codes decode".format(*codes.shape))
    if processor and (count := len(processor.text.encode(words_of(part)))):
      notes.append(f"{count:,} token{'s' * (count > 1)} of text")
    return found | {"pictures": list(map(thumbnail, frames)), "note": "; ".join(notes)}

  return list(map(shown, parts))


def thumbnail(frame: Frame) -> str:
  image, buffer = PIL.Image.fromarray(frame), io.BytesIO()
  image.thumbnail((2 * _THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
  image.save(buffer, "WEBP", quality=85)
  return data_url("image/webp", buffer.getvalue())
