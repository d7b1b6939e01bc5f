"""The text tokenizer's files, as transformers saves them."""

import json
from typing import Any

from etils import epath

from mvot_jax.io import files

_TOKENIZER, _CONFIG, _ADDED = FILES = "tokenizer.json", "tokenizer_config.json", "added_tokens.json"
_PLAIN_TOKEN = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)


def read(folder: epath.Path, default: str = "") -> str:
  """Returns its tokenizer.json, or else `default`, with the tokens that its other files add."""
  path = folder / _TOKENIZER
  text = default if default and not path.exists() else files.read_text(path)
  listed = _listed_tokens(folder)
  with files.located(path):
    count = max(token_ids(text).values()) + 1
  if not (added := sorted(index for index in listed if index >= count)):
    return text
  if added != list(range(count, count + len(added))):
    raise ValueError(f"{folder}: the ids of its added tokens do not follow on from {count - 1}")
  record = json.loads(text)
  record["added_tokens"] += [_PLAIN_TOKEN | listed[index] | {"id": index} for index in added]
  return json.dumps(record)


def write(tokenizer_json: str, folder: epath.Path) -> None:
  (folder / _TOKENIZER).write_text(tokenizer_json)
  special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
  special |= {"sep_token": "<reserved08706>", "tokenizer_class": "PreTrainedTokenizerFast"}
  files.write_json(folder / _CONFIG, special)


def token_ids(tokenizer_json: str) -> dict[str, int]:
  record = json.loads(tokenizer_json)
  return record["model"]["vocab"] | {t["content"]: t["id"] for t in record["added_tokens"]}


def _listed_tokens(folder: epath.Path) -> dict[int, dict[str, Any]]:
  """A slow tokenizer keeps its added tokens only here."""
  added = files.read_optional_json(folder / _ADDED)
  config = files.read_optional_json(folder / _CONFIG)
  with files.located(folder / _ADDED):
    tokens = {int(index): {"content": name} for name, index in added.items()}
  with files.located(folder / _CONFIG):
    return tokens | {int(i): dict(t) for i, t in config.get("added_tokens_decoder", {}).items()}
