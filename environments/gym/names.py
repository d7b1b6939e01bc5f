"""An environment with its options, as users type it and as a task's stored name holds it.

```text
typed:   gym:FrozenLake-v1:is_slippery=false:desc=SFF/FHG
stored:  gym-FrozenLake-v1--desc-SFF-FHG--is_slippery-false
```

Neither form has a comma, a space or a character that a shell reads. The stored one is also a
folder's name. It can spell only numbers and plain words, and so no path and no module to import.
"""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

PREFIX = "gym"
_CONSTANTS = {"true": True, "false": False, "none": None}
_NUMBER = re.compile(r"-?\d{1,18}(\.\d{1,18})?")
_STORED_NUMBER = re.compile(r"m?\d+(p\d+)?")  # With m for minus, and p for the point.
_LONGEST_NAME = 200


def read_typed(text: str) -> tuple[str, dict[str, Any]]:
  """Returns the id and the options of what follows `gym:`."""
  env_id, *items = re.split(r":(?=[^:]*=)", text)
  if re.search(r"[=?&,\s]", env_id):
    raise ValueError(
      f"cannot read {text!r:.80}; write options as in gym:FrozenLake-v1:is_slippery=false"
    )
  options = {}
  for item in items:
    option, _, value = item.partition("=")
    if not option.isidentifier() or option in options:
      raise ValueError(f"write each option of {env_id} once, as :name=value; got {item!r:.60}")
    values = [_read_value(word) for word in value.split("/")]
    options[option] = values if len(values) > 1 else values[0]
  return env_id, options


def typed(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns what a user types as the task."""
  items = (f"{option}={'/'.join(_words(value))}" for option, value in options.items())
  return ":".join([PREFIX, env_id, *items])


def stored(env_id: str, options: Mapping[str, Any]) -> str:
  """Returns the name that models and datasets remember."""
  name = f"{PREFIX}-" + re.sub(r"[^\w-]", "_", env_id.rpartition(":")[2])
  for option, value in sorted(options.items()):
    item = "-".join([option, *map(_stored_word, _words(value))])
    name += f"--{item}"
    if not re.fullmatch(r"\w+(-\w+)+", item) or _words(read_stored(item)[option]) != _words(value):
      raise ValueError(
        f"the option {option} must be true, false, none, a number, a plain word, or a list of them "
        "such as SFF/FHG; for any other, derive a class from GymSimulator and set its `options`"
      )
  if len(name) > _LONGEST_NAME:
    raise ValueError(
      f"a task's name has at most {_LONGEST_NAME} characters; for so many options, derive a class "
      "from GymSimulator and set its `options`"
    )
  return name


def read_stored(text: str) -> dict[str, Any]:
  """Returns the options in a stored name, from what follows the id and its two hyphens."""
  options = {}
  for item in filter(None, text.split("--")):
    option, *words = item.split("-")
    values = [_read_value(_typed_word(word)) for word in words]
    options[option] = values[0] if len(values) == 1 else values
  return options


def _read_value(word: str) -> Any:
  if word.lower() in _CONSTANTS:
    return _CONSTANTS[word.lower()]
  if _NUMBER.fullmatch(word):
    return float(word) if "." in word else int(word)
  return word


def _words(value: Any) -> list[str]:
  return [_word(each) for each in value] if isinstance(value, list | tuple) else [_word(value)]


def _word(value: Any) -> str:
  if isinstance(value, float):
    return np.format_float_positional(value, trim="0")
  return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _stored_word(word: str) -> str:
  return word.replace("-", "m").replace(".", "p") if _NUMBER.fullmatch(word) else word


def _typed_word(word: str) -> str:
  return word.replace("m", "-").replace("p", ".") if _STORED_NUMBER.fullmatch(word) else word
