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
# PEFT names each further variant of LoRA so. Those below are read, or only start the training.
_VARIANT = re.compile(r"use_\w+|\w+_config")
_KNOWN_VARIANT = re.compile(r"use_(rslora|dora)|(runtime|eva|corda|astra|loftq|lora_ga)_config")
_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")  # The base stays.


@dataclasses.dataclass(frozen=True)
class AdapterConfig:
  """Modules go by their full names. `tied` is the base's `tie_word_embeddings`."""

  record: Mapping[str, Any]
  tied: bool = False

  def __post_init__(self) -> None:
    record = self.record
    if record["peft_type"] not in ("LORA", "TRAINABLE_TOKENS"):
      raise ValueError(f"peft_type is {record['peft_type']!r}, not 'LORA' or 'TRAINABLE_TOKENS'")
    for key in filter(record.get, record):
      if key in _UNSUPPORTED or (_VARIANT.fullmatch(key) and not _KNOWN_VARIANT.fullmatch(key)):
        raise ValueError(f"{key} is not supported")
    if (start := record.get("init_lora_weights")) not in _STARTS:
      raise ValueError(
        f"init_lora_weights={start!r} is not supported: it may alter the base; save the adapter "
        "with PEFT's path_initial_model_for_weight_conversion, or merge it"
      )

  @property
  def is_dora(self) -> bool:
    return bool(self.record.get("use_dora"))

  def rank_and_alpha(self, module: str) -> tuple[int, float] | None:
    """None if the module has no LoRA. Its update is scaled by alpha / rank, also for rsLoRA."""
    shares = module == HEAD and self.tied and self.record.get("ensure_weight_tying")
    if not (self._is_target(module) or (shares and self._is_target(EMBEDDINGS))):
      return None
    rank = self._by_pattern("rank_pattern", module, self.record["r"])
    alpha = self._by_pattern("alpha_pattern", module, self.record["lora_alpha"])
    if not isinstance(rank, int) or rank < 1:
      raise ValueError(f"LoRA needs a rank of 1 or more; {module} has {rank!r}")
    return rank, float(alpha * (rank**0.5 if self.record.get("use_rslora") else 1))

  def saves(self, name: str) -> bool:
    """Whether a module or a tensor is within one of `modules_to_save`."""
    saved = _listed(self.record.get("modules_to_save"))
    return any(f".{strip_wrappers(module)}." in f".{name}." for module in saved)

  def token_indices(self, table: str) -> list[int]:
    """The rows of the embeddings or the head that were trained on their own."""
    given = self.record.get("trainable_token_indices") or {}
    if self.record["peft_type"] == "TRAINABLE_TOKENS":
      targets = self.record.get("target_modules") or [EMBEDDINGS]
      given = {name: self.record["token_indices"] for name in TABLES if _matches(targets, name)}
    elif not isinstance(given, dict):
      given = {EMBEDDINGS: given}
    indices = next((list(rows) for name, rows in given.items() if _matches([name], table)), [])
    if not all(isinstance(index, int) and index >= 0 for index in indices):
      raise ValueError(f"trainable_token_indices must be token ids; got {indices!r:.60}")
    return indices or (self.token_indices(EMBEDDINGS) if self.tied and table == HEAD else [])

  def _is_target(self, module: str) -> bool:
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
    if not (layers := _listed(self.record.get("layers_to_transform"))):
      return True
    lists = _listed(self.record.get("layers_pattern") or "[^.]*")
    found = (re.search(rf"(?:^|\.){name}\.(?P<layer>\d+)\.", module) for name in lists)
    return any(match and int(match["layer"]) in layers for match in found)

  def _by_pattern(self, key: str, module: str, default: Any) -> Any:
    patterns = (self.record.get(key) or {}).items()
    return next((v for p, v in patterns if _matches(rf"(.*\.)?({p})", module)), default)


def read_base(folder: epath.Path) -> tuple[str, str | None]:
  """The folder or hub id of the model that it adapts, and that model's revision."""
  record = files.read_json(folder / FILE)
  with files.located(folder / FILE):
    return str(record.get("base_model_name_or_path") or ""), record.get("revision")


def write(
  folder: epath.Path, config: LoraConfig, whole: Iterable[str], base: str, revision: str | None
) -> None:
  """`whole` names the tables that it replaces. As `modules_to_save`, PEFT unties them too."""
  record = {
    "peft_type": "LORA",
    "base_model_name_or_path": base,
    "r": config.rank,
    "lora_alpha": config.alpha,
    "lora_dropout": config.dropout,
    "target_modules": sorted(config.targets),
    "modules_to_save": [table.removeprefix("model.") for table in whole] or None,
    "bias": "none",
    "inference_mode": True,
  }
  if own := {module_name(each.layer, each.target): each for each in config.by_layer}:
    record["target_modules"] = list(own)
    record["rank_pattern"] = {name: each.rank for name, each in own.items()}
    record["alpha_pattern"] = {name: each.alpha for name, each in own.items()}
  if config.head_rows:
    record["trainable_token_indices"] = {HEAD: list(config.head_rows)}
  optional = {"use_dora": config.dora, "revision": revision}
  files.write_json(folder / FILE, record | {key: v for key, v in optional.items() if v})


def _matches(given: str | Iterable[str], module: str) -> bool:
  """A text is a regular expression for the whole name, and a list holds the ends of names."""
  if not isinstance(given, str):
    return any(f".{module}".endswith(f".{strip_wrappers(end)}") for end in given)
  try:
    return bool(re.fullmatch(strip_wrappers(given), module))
  except re.error as error:
    raise ValueError(f"{given!r} is not a regular expression: {error}") from error


def _listed(value: Any) -> list[Any]:
  return [] if value is None else value if isinstance(value, list) else [value]
