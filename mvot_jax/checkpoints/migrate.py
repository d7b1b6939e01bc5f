"""Upgrading the `mvot.json` of any earlier release, so that the rest reads only the newest format.

Version 2 added `method`; 3, tinted tiles; 4, free text; 5, `vq_dtype` and any PEFT adapter; 6, a
user's own objects and a small model's LoRA; 7, planners and windows; 8, trained tokenizers, oblong
images, interleaved data and mixtures; 9, coupled steps; and 10, the record of its data. In all of
those the keys that are present tell what kind of model it is. Version 11 names every kind.
"""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 11
_PLANNING = ("frozenlake-plan", "maze-plan", "minibehavior-plan")
_BUILT_IN = ("frozenlake", "maze", "minibehavior", "mathworld", *_PLANNING)
_TASK_KINDS = {"interleaved-data": "trace", **dict.fromkeys(_PLANNING, "plan")}
_KEPT = (
  *("priors", "data", "longest_text", "transformer", "vocabulary", "lora"),
  *("vqgan", "digest", "base_digest"),
)


def upgrade(index: Mapping[str, Any]) -> dict[str, Any]:
  """Returns an index in the newest format. An empty one stands for weights from elsewhere."""
  if index.get("format_version") == FORMAT_VERSION:
    return dict(index)
  is_small = not index.keys().isdisjoint(("pieces", "bpe", "patch_vq"))
  task = index["task"] if is_small else index.get("task", "")
  words = index.get("tasks") or ({task: index["script"]} if task else {})
  upgraded = {
    "format_version": FORMAT_VERSION,
    "backbone": "scratch" if is_small else "chameleon",
    "task": task,
    "tasks": {name: {"kind": _TASK_KINDS.get(name, "list"), **x} for name, x in words.items()},
    "frames": index.get("frames", ""),
    "history": index.get("history", []),
    "method": {"name": "mvot", "context": "latest"} | index.get("method", {}),
    "images": _upgrade_images(index, stretches=not set(words) <= set(_BUILT_IN)),
    **{key: index[key] for key in _KEPT if key in index},
  }
  if is_small:
    sizes, text = index["transformer"], "bpe" if "bpe" in index else "pieces"
    upgraded["text"] = {"kind": text, text: index[text]}
    upgraded["positions"] = "rope"
    if "window" in sizes:
      upgraded["positions"] = "coupled" if "step_tokens" in sizes else "window"
  return upgraded


def _upgrade_images(index: Mapping[str, Any], stretches: bool) -> dict[str, Any]:
  """Returns the record of the image tokenizer, which was one of eight classes."""
  resize: dict[str, Any] = {"kind": "stretch" if stretches else "none"}
  padding = {"to_largest": False, "end_rows": False}
  if "image_tokenizer" in index:
    quantizer = {"kind": "user", **index["image_tokenizer"]}
  elif "patch_vq" in index:
    old = index["patch_vq"]
    quantizer = {
      "kind": "tiles",
      "sizes": old["sizes"],
      "error_limit": None if old.get("mosaic") else old["error_limit"],
      "is_square": not (old.get("oblong") or old.get("mosaic")),
      "tolerance": index.get("cell_tolerance"),
      **({"tint": old["tint"]} if "tint" in old else {}),
    }
    is_padded = not (old.get("unpadded") or old.get("mosaic"))
    padding = {"to_largest": is_padded, "end_rows": old["end_rows"]}
    if old.get("oblong"):
      resize = {"kind": "none"}
    if old.get("mosaic"):
      ((rows, columns),) = old["sizes"]
      resize = {"kind": "letterbox", "shape": [16 * rows, 16 * columns]}  # Its tiles' pixels.
  else:
    quantizer = {"kind": "vqgan", "dtype": index.get("vq_dtype", "float32")}
    if "picture_shape" in index:
      resize = {"kind": "letterbox", "shape": index["picture_shape"]}
  return quantizer | {"resize": resize, "padding": padding}
