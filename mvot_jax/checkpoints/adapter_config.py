"""PEFT's adapter_config.json: what an adapter does to each module, and what is refused."""

import dataclasses
import re
from collections.abc import Iterable, Mapping
from typing import Any

from etils import epath

from mvot_jax.checkpoints.weight_files import strip_wrappers
from mvot_jax.io import files
from mvot_jax.model.lora import LoraConfig, module_name

FILE = "adapter_config.json"
TABLES = EMBEDDINGS, HEAD = "model.embed_tokens", "lm_head"

_UNSUPPORTED = ("layer_replication", "lora_bias", "alora_invocation_tokens", "target_parameters")
# Each variant of LoRA has such a key. The known ones are read here, or only affect initialization.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_KNOWN_VARIANT = re.compile(r"use_(rslora|dora)|(runtime|eva|corda|astra|loftq|lora_ga)_config")
# These values of `init_lora_weights` leave the base unchanged.
_SAFE_INITS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
  """The contents of an adapter_config.json. `tied` is the base's `tie_word_embeddings`."""

  record: Mapping[str, Any]
  tied: bool = False

  def __post_init__(self) -> None:
    record = self.record
    if record["peft_type"] not in ("LORA", "TRAINABLE_TOKENS"):
      raise ValueError(f"peft_type is {record['peft_type']!r}, not 'LORA' or 'TRAINABLE_TOKENS'")
    for key in filter(record.get, record):
      if key in _UNSUPPORTED or (_VARIANT.fullmatch(key) and not _KNOWN_VARIANT.fullmatch(key)):
        raise ValueError(f"{key} is not supported")
    if (start := record.get("init_lora_weights")) not in _SAFE_INITS:
      raise ValueError(
        f"init_lora_weights={start!r} is not supported: it may alter the base; save the adapter "
        "with PEFT's path_initial_model_for_weight_conversion, or merge it"
      )

  @property
  def is_dora(self) -> bool:
    """True if the adapter is a DoRA, which also trains the length of each row."""
    return bool(self.record.get("use_dora"))

  def rank_and_alpha(self, module: str) -> tuple[int, float] | None:
    """Returns a module's LoRA rank and alpha, or None if the module has no LoRA.

    For rsLoRA the alpha is adjusted, so that the scale is always alpha / rank.
    """
    is_tied = module == HEAD and self.tied and self.record.get("ensure_weight_tying")
    if not (self._is_target(module) or (is_tied and self._is_target(EMBEDDINGS))):
      return None
    rank = self._setting_for_module("rank_pattern", module, self.record["r"])
    alpha = self._setting_for_module("alpha_pattern", module, self.record["lora_alpha"])
    if not isinstance(rank, int) or rank < 1:
      raise ValueError(f"LoRA needs a rank of 1 or more; {module} has {rank!r}")
    if self.record.get("use_rslora"):
      alpha *= rank**0.5
    return rank, float(alpha)

  def saves(self, name: str) -> bool:
    """Returns whether a module or a tensor is within one of `modules_to_save`."""
    saved = _as_list(self.record.get("modules_to_save"))
    return any(f".{strip_wrappers(module)}." in f".{name}." for module in saved)

  def token_indices(self, table: str) -> list[int]:
    """Returns the rows of the embeddings or the head that were trained on their own."""
    given = self.record.get("trainable_token_indices") or {}
    if self.record["peft_type"] == "TRAINABLE_TOKENS":
      targets = self.record.get("target_modules") or [EMBEDDINGS]
      given = {name: self.record["token_indices"] for name in TABLES if _matches(targets, name)}
    elif not isinstance(given, dict):
      given = {EMBEDDINGS: given}
    indices = next((list(rows) for name, rows in given.items() if _matches([name], table)), [])
    if not all(isinstance(index, int) and index >= 0 for index in indices):
      raise ValueError(f"trainable_token_indices must be token ids; got {indices!r:.60}")
    if not indices and self.tied and table == HEAD:
      return self.token_indices(EMBEDDINGS)
    return indices

  def _is_target(self, module: str) -> bool:
    """Returns whether PEFT would put LoRA on the module with this full name."""
    record = self.record
    if record["peft_type"] != "LORA" or self.saves(module):
      return False
    targets = record["target_modules"] or []
    if _matches(record.get("exclude_modules") or [], module):
      return False
    if isinstance(targets, str):
      is_all = targets.lower() == "all-linear"
      return module not in TABLES if is_all else _matches(targets, module)
    # A full name counts whatever layers_to_transform says.
    return module in map(strip_wrappers, targets) or (
      _matches(targets, module) and self._is_in_layers(module)
    )

  def _is_in_layers(self, module: str) -> bool:
    """Returns whether `layers_to_transform` includes a module's layer."""
    if not (layers := _as_list(self.record.get("layers_to_transform"))):
      return True
    lists = _as_list(self.record.get("layers_pattern") or "[^.]*")
    found = (re.search(rf"(?:^|\.){name}\.(?P<layer>\d+)\.", module) for name in lists)
    return any(match and int(match["layer"]) in layers for match in found)

  def _setting_for_module(self, key: str, module: str, default: Any) -> Any:
    patterns = (self.record.get(key) or {}).items()
    return next((v for p, v in patterns if _matches(rf"(.*\.)?({p})", module)), default)


def read_base(folder: epath.Path) -> tuple[str, str | None]:
  """Returns the folder or hub id of the model that an adapter is for, and its revision."""
  record = files.read_json(folder / FILE)
  with files.record_errors_at(folder / FILE):
    return str(record.get("base_model_name_or_path") or ""), record.get("revision")


def write(
  folder: epath.Path,
  config: LoraConfig,
  whole_tables: Iterable[str],
  base: str,
  revision: str | None,
  task_type: str = "",
) -> None:
  """Writes an adapter_config.json. `whole_tables` go in `modules_to_save`, which unties them."""
  record = {
    "peft_type": "LORA",
    "base_model_name_or_path": base,
    "r": config.rank,
    "lora_alpha": config.alpha,
    "lora_dropout": config.dropout,
    "target_modules": sorted(config.targets),
    "modules_to_save": [table.removeprefix("model.") for table in whole_tables] or None,
    "bias": "none",
    "inference_mode": True,
  }
  if own := {module_name(each.layer, each.target): each for each in config.by_layer}:
    record["target_modules"] = list(own)
    record["rank_pattern"] = {name: each.rank for name, each in own.items()}
    record["alpha_pattern"] = {name: each.alpha for name, each in own.items()}
  if config.head_rows:
    record["trainable_token_indices"] = {HEAD: list(config.head_rows)}
  optional = {"use_dora": config.dora, "revision": revision, "task_type": task_type}
  files.write_json(folder / FILE, record | {key: v for key, v in optional.items() if v})


def _matches(given: str | Iterable[str], module: str) -> bool:
  """Returns whether a module's name matches a regular expression, or one of a list of suffixes."""
  if not isinstance(given, str):
    return any(f".{module}".endswith(f".{strip_wrappers(end)}") for end in given)
  try:
    return bool(re.fullmatch(strip_wrappers(given), module))
  except re.error as error:
    raise ValueError(f"{given!r} is not a regular expression: {error}") from error


def _as_list(value: Any) -> list[Any]:
  if value is None:
    return []
  return value if isinstance(value, list) else [value]
