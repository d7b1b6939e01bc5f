"""Decoding the Arrow type `arrow.json`, in which `datasets` stores values of mixed kinds."""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from mvot_jax.io import files

_JSON = "arrow.json"

Decoder = Callable[[Any], Any]


def decoder(struct: Iterable[Any]) -> Decoder | None:
  """Returns what decodes the JSON at any depth of a schema's rows, or None if they have none."""
  found = {field.name: decode for field in struct if (decode := _field_decoder(field))}
  return functools.partial(_decode_fields, found) if found else None


def _field_decoder(field: Any) -> Decoder | None:
  import pyarrow  # Slow to import.

  # A pyarrow that does not know the type keeps its name among the field's metadata.
  unknown = (field.metadata or {}).get(b"ARROW:extension:name", b"").decode(errors="replace")
  if getattr(field.type, "extension_name", unknown) == _JSON:
    return _decode_value
  if pyarrow.types.is_struct(field.type):
    return decoder(field.type)
  if hasattr(field.type, "value_field") and (decode := _field_decoder(field.type.value_field)):
    return lambda items: items and [decode(item) for item in items]
  return None


def _decode_fields(decoders: Mapping[str, Decoder], record: dict[str, Any] | None) -> Any:
  if record is None:
    return None
  return record | {name: decode(record[name]) for name, decode in decoders.items()}


def _decode_value(text: str | None) -> Any:
  """A number keeps its spelling, so that the answer 4.50 does not become 4.5."""
  value = None if text is None else files.parse_json(text)
  return text.strip() if text and isinstance(value, int | float) else value
