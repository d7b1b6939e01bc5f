"""What a run's settings only name: the data at a path, a model's weights, the user's code.

Each digest is stored under the flag that `--ignore` knows it by, and a name of its own. Digests
that follow from the seed, such as those of generated problems, are left out.
"""

import json
import re
from collections.abc import Mapping
from typing import Any

from mvot_jax import outputs
from mvot_jax.training import provenance

Contents = dict[tuple[str, str], str]

# For each flag that names a file, the stored settings that tell what it held.
_OF_FILES = {
  "data": ("data", outputs.CONTENTS),
  "model": ("base",),
  "hold_out": ("hold_out",),
  "wording": ("wording",),
  "tokenizer": ("image_tokenizer",),
}


def of_a_command(flags: Mapping[str, str], stored: Mapping[str, Any]) -> Contents:
  """Returns the contents of the files that a command trained on."""
  stored = {**stored.get("settings", {}), **stored}  # GRPO's are nested.
  found = {(flag, x): stored.get(x) for flag, names in _OF_FILES.items() for x in names}
  if stored.get("settings") and not stored.get("full_finetune"):
    del found["model", "base"]  # Its adapter is seeded. The provenance has the frozen weights.
  found = {key: value for key, value in found.items() if flags.get(key[0])}
  for index, (_, part) in enumerate(stored.get("mix", ())):
    if "simulator" not in part:
      found |= {("mix", f"{index} {name}"): part.get(name) for name in _OF_FILES["data"]}
  return _as_texts(found)


def of_an_evaluation(
  stored: Mapping[str, Any], count: int, with_data: bool, with_model: bool
) -> Contents:
  """Returns the contents of what was evaluated. Test sets of other sizes cannot be compared."""
  found = {("model", "evaluated"): stored.get("model")} if with_model else {}
  if with_data:
    found |= {("data", f"{name} of {count} tests"): stored.get(name) for name in _OF_FILES["data"]}
  return _as_texts(found)


def of_the_provenance(record: provenance.Record, base: str | None) -> Contents:
  """Returns the fingerprints of the code, the optimizer and the episodes of a run."""
  model = record.model
  found = _as_texts({("model", "start"): model.get("start"), ("dtype", ""): model.get("dtype")})
  fingerprints = [record.parts, *(entries for _, entries in record.sources)]
  for index, entries in enumerate(fingerprints):
    for path, entry in entries.items():
      names = re.findall(r"\w+", path)
      if entry in (provenance.VARIES, base) or "seed" in names[-1].lower():
        continue
      found[names[0], f"{index} {path} {record.versions_behind(path, entry)}"] = entry
  return found


def _as_texts(found: Mapping[tuple[str, str], Any]) -> Contents:
  return {key: json.dumps(value, sort_keys=True) for key, value in found.items() if value}
