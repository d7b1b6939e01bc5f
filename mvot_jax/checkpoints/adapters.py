"""Adapters in PEFT's format.

LoRA on the blocks and the head's image rows stay apart from the base, and can be trained further.
All else that an adapter does, such as new tokens, LoRA on the head or a trained norm, is folded
into whole tensors that replace the base's.
"""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping

import numpy as np
from etils import epath
from jaxtyping import Float

from mvot_jax.backbones import chameleon_hub
from mvot_jax.backbones.chameleon_hub import VQ_PREFIX, Checkpoint, PictureSettings, split_vq
from mvot_jax.checkpoints import adapter_config, tensors, weight_files
from mvot_jax.checkpoints.adapter_config import EMBEDDINGS, HEAD, TABLES, AdapterConfig
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files, hosts, outputs
from mvot_jax.model import lora
from mvot_jax.model.lora import LayerLora, LoraConfig
from mvot_jax.tokenizers import vqgan_network
from mvot_jax.tokenizers.vqgan_network import VQConfig

_Weight = Float[np.ndarray, "O I"]


@dataclasses.dataclass(frozen=True)
class Factors:
  """W + scale B A. DoRA (Liu et al., 2024) then gives each row the length in `magnitude`."""

  down: Float[np.ndarray, "R I"]
  up: Float[np.ndarray, "O R"]
  scale: float
  magnitude: Float[np.ndarray, " O"] | None = None

  @classmethod
  def none(cls, size_out: int, size_in: int) -> "Factors":
    return cls(np.zeros((0, size_in), np.float32), np.zeros((size_out, 0), np.float32), 0.0)

  @classmethod
  def read(cls, stored: Mapping[str, np.ndarray], module: str, scale: float) -> "Factors":
    down, up, *magnitude = (stored[n].astype(np.float32) for n in _names(module) if n in stored)
    return cls(down, up, scale, *magnitude)

  @staticmethod
  def shapes(
    module: str, size_out: int, size_in: int, rank: int, dora: bool
  ) -> dict[str, tuple[int, ...]]:
    shapes = [(rank, size_in), (size_out, rank), *[(size_out,)] * dora]
    return dict(zip(_names(module), shapes, strict=False))

  def tensors(self, module: str) -> dict[str, np.ndarray]:
    values = zip(_names(module), (self.down, self.up, self.magnitude), strict=True)
    return {name: value for name, value in values if value is not None}

  def merged(self, weight: _Weight) -> _Weight:
    return self._added(weight) * self.gain(weight)[:, None]

  def gain(self, weight: _Weight) -> Float[np.ndarray, " O"]:
    """What DoRA multiplies each output by."""
    if self.magnitude is None:
      return np.ones(len(self.up), np.float32)
    return self.magnitude / np.linalg.norm(self._added(weight), axis=1)

  def with_gain(self, weight: _Weight, gain: Float[np.ndarray, " O"]) -> "Factors":
    return dataclasses.replace(self, magnitude=gain * np.linalg.norm(self._added(weight), axis=1))

  def _added(self, weight: _Weight) -> _Weight:
    return weight.astype(np.float32) + self.scale * (self.up @ self.down)


def _names(module: str) -> list[str]:
  factor = "lora_embedding_{}" if module == EMBEDDINGS else "lora_{}.weight"
  return [f"{module}.{name}" for name in (*map(factor.format, "AB"), "lora_magnitude_vector")]


_PREFIX = "base_model.model."
# PEFT's wrappers also save the module that they replace, and their own copy a second time.
_UNUSED = re.compile(r"\.(original_module|modules_to_save|trainable_tokens_original)\b")
_INFIXES = re.compile(r"\.(base_layer|token_adapter)\b|(?<=lora_magnitude_vector)\.weight")

_HEAD_WEIGHT, _HEAD_ROWS = f"{HEAD}.weight", f"{HEAD}.rows.weight"

_Shapes = dict[str, tuple[int, ...]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter:
  config: LoraConfig | None = None  # None if it has no LoRA on the blocks.
  factors: Mapping[str, Factors] = dataclasses.field(default_factory=dict)  # By module.
  replaced: LazyTensors = dataclasses.field(default_factory=lambda: LazyTensors({}))
  head_rows: np.ndarray | None = None  # The values of the config's.
  vocab_size: int = 0
  tokenizer_json: str = ""  # Only if it has other tokens than the base.
  pictures: PictureSettings | None = None  # Likewise.
  fingerprint: str = ""

  @property
  def is_plain(self) -> bool:
    """The same LoRA in every layer, and perhaps a new head."""
    is_even = self.config is not None and not self.config.by_layer and not self.config.dora
    has_own_inputs = bool(self.tokenizer_json or self.pictures)
    has_plain_head = set(self.replaced) <= {_HEAD_WEIGHT} and self.head_rows is None
    return is_even and not has_own_inputs and has_plain_head

  def frozen(self, base: Checkpoint) -> Checkpoint:
    """What lies under the LoRA on the blocks."""
    own, vq = split_vq(self.replaced)
    return dataclasses.replace(
      base,
      config=dataclasses.replace(base.config, vocab_size=self.vocab_size or base.config.vocab_size),
      tensors=LazyTensors(base.tensors.readers | own.readers),
      vq=dataclasses.replace(base.vq, tensors=LazyTensors(base.vq.tensors.readers | vq.readers)),
      tokenizer_json=self.tokenizer_json or base.tokenizer_json,
      pictures=self.pictures or base.pictures,
    )

  def merged(self, base: Checkpoint) -> Checkpoint:
    """The adapted model's plain weights, in float32."""
    frozen = self.frozen(base)
    shapes = tensors.tensor_shapes(frozen.config)

    def read(name: str) -> np.ndarray:
      weight = tensors.check_tensor(name, frozen.tensors[name], shapes[name]).astype(np.float32)
      if name == _HEAD_WEIGHT:
        weight = self.with_head_rows(weight)
      factors = self.factors.get(name.removesuffix(".weight"))
      return factors.merged(weight) if factors else weight

    readers = {name: functools.partial(read, name) for name in frozen.tensors}
    return dataclasses.replace(frozen, tensors=LazyTensors(readers))

  def is_merged_in(self, other: Checkpoint, base: Checkpoint) -> bool:
    """Whether `other` is `base` with this adapter merged, by the first layer that it changes."""
    for module, factors in self.factors.items():
      if factors.up.any():
        before, found = (of.tensors[f"{module}.weight"].astype(np.float32) for of in (base, other))
        after = factors.merged(before)
        # Nearer, not equal: merged weights are often rounded to bfloat16.
        apart = [
          np.linalg.norm(x - y) for x, y in ((found, after), (found, before), (after, before))
        ]
        return bool(apart[0] < min(apart[1:]))
    return False

  def layer_tensors(self, frozen: Checkpoint) -> LazyTensors:
    """The values of `lora.ADAPTER_WEIGHTS`. Zeros fill up a lower rank, or a layer with none."""
    config, shapes = self.config, tensors.tensor_shapes(frozen.config)
    assert config is not None

    def read(module: str, part: str) -> np.ndarray:
      factors = self.factors.get(module) or Factors.none(*shapes[f"{module}.weight"])
      if part == "gain":
        return factors.gain(frozen.tensors[f"{module}.weight"])
      more = (0, config.rank - len(factors.down))
      is_down = part == "lora_A"
      return np.pad(factors.down, (more, (0, 0))) if is_down else np.pad(factors.up, ((0, 0), more))

    layers = range(frozen.config.num_hidden_layers)
    modules = [lora.module_name(layer, target) for layer in layers for target in config.targets]
    parts = ("lora_A", "lora_B", *["gain"] * config.dora)
    readers: dict[str, Callable[[], np.ndarray]] = {
      f"{m}.{part}.weight": functools.partial(read, m, part) for m in modules for part in parts
    }
    if (rows := self.head_rows) is not None:
      readers[_HEAD_ROWS] = lambda: rows
    return LazyTensors(readers)

  def trained(self, config: LoraConfig, values: LazyTensors, frozen: Checkpoint) -> "Adapter":
    """Takes a transformer's `layer_tensors`, and its head if that was trained."""
    factors = {}
    for each in config.layers(frozen.config.num_hidden_layers):
      module = lora.module_name(each.layer, each.target)
      down, up = (values[f"{module}.lora_{part}.weight"] for part in "AB")
      factors[module] = Factors(down[: each.rank], up[:, : each.rank], each.alpha / each.rank)
      if config.dora:
        weight, gain = frozen.tensors[f"{module}.weight"], values[f"{module}.gain.weight"]
        factors[module] = factors[module].with_gain(weight, gain)
    head = {name: read for name, read in values.readers.items() if name == _HEAD_WEIGHT}
    replaced, rows = LazyTensors(self.replaced.readers | head), values.get(_HEAD_ROWS)
    made = dataclasses.replace(
      self, config=config, factors=factors, replaced=replaced, head_rows=rows
    )
    if rows is None or not (frozen.tied or set(replaced) & {f"{x}.weight" for x in TABLES}):
      return made
    # PEFT cannot keep the rows apart from a head that is tied or replaced, so it gets all of it.
    whole = made.with_head_rows(frozen.tensors[_HEAD_WEIGHT].astype(np.float32))
    return dataclasses.replace(
      made,
      config=dataclasses.replace(config, head_rows=range(0), trains_head=True),
      replaced=LazyTensors(replaced.readers | {_HEAD_WEIGHT: lambda: whole}),
      head_rows=None,
    )

  def with_head_rows(self, head: np.ndarray) -> np.ndarray:
    """Writes its rows, if it has any, into `head`, and returns that."""
    if self.config and self.head_rows is not None:
      head[self.config.head_rows] = self.head_rows
    return head


def read(folder: epath.Path, base: Checkpoint) -> Adapter:
  """Checks that the tensors are exactly those that the config and the base call for."""
  record = files.read_json(folder / adapter_config.FILE)
  with files.located(folder / adapter_config.FILE):
    settings = AdapterConfig(record, base.tied)
  raw = weight_files.read(folder, weight_files.ADAPTER).readers
  raw = {name.removeprefix(_PREFIX): reader for name, reader in raw.items()}
  tokenizer_json = chameleon_hub.read_tokenizer(folder, base.tokenizer_json)
  with files.located(folder):
    ids = chameleon_hub.token_ids(tokenizer_json)
    is_new = ids != chameleon_hub.token_ids(base.tokenizer_json)
    stored = LazyTensors({_INFIXES.sub("", n): r for n, r in raw.items() if not _UNUSED.search(n)})
    adapter = _fitted(stored, settings, base, max(ids.values()) + 1 if is_new else 0)
  pictures = chameleon_hub.read_image_settings(folder, base.vq.config)
  adapter = dataclasses.replace(
    adapter,
    tokenizer_json=tokenizer_json if is_new else "",
    pictures=None if pictures == base.pictures else pictures,
  )
  fingerprint = tensors.fingerprint(LazyTensors(raw))
  if not adapter.is_plain:  # A plain one must keep the fingerprint that stored runs know it by.
    fingerprint += outputs.digest(record, adapter.tokenizer_json, repr(adapter.pictures))[:8]
  return dataclasses.replace(adapter, fingerprint=fingerprint)


def write(
  adapter: Adapter, folder: epath.Path, base: str, revision: str | None, vq: VQConfig
) -> None:
  """PEFT loads it too, into a base that is resized to the adapter's vocabulary."""
  assert adapter.config is not None
  stored = {}
  for name in adapter.replaced:
    module = name.removesuffix(".weight")
    is_wrapped = module in adapter.factors
    stored[f"{module}.base_layer.weight" if is_wrapped else name] = adapter.replaced[name]
  for module, factors in adapter.factors.items():
    stored |= factors.tensors(module)
  if adapter.head_rows is not None:
    stored[ROWS.format(f"{HEAD}.token_adapter")] = adapter.head_rows
  folder.mkdir(parents=True, exist_ok=True)
  path = folder / weight_files.ADAPTER[0]
  weight_files.write_safetensors(path, {_PREFIX + name: tensor for name, tensor in stored.items()})
  if hosts.is_first():
    whole = [table for table in TABLES if f"{table}.weight" in stored]
    adapter_config.write(folder, adapter.config, whole, base, revision)
    if adapter.tokenizer_json:
      chameleon_hub.write_tokenizer(adapter.tokenizer_json, folder)
    if adapter.pictures:
      chameleon_hub.write_image_settings(folder, adapter.pictures, vq)


def _fitted(
  stored: LazyTensors, settings: AdapterConfig, base: Checkpoint, num_tokens: int
) -> Adapter:
  size = _adapted_vocab_size(stored, settings, base, num_tokens)
  shapes = tensors.tensor_shapes(dataclasses.replace(base.config, vocab_size=size))
  layers = [
    LayerLora(layer, target, *found)
    for layer in range(base.config.num_hidden_layers)
    for target in sorted(lora.TARGETS)
    if (found := settings.rank_and_alpha(lora.module_name(layer, target)))
  ]
  blocks = {lora.module_name(each.layer, each.target): each for each in layers}
  if any(name.startswith(VQ_PREFIX) for name in stored):
    vq_shapes = vqgan_network.tensor_shapes(base.vq.config)
    shapes |= {VQ_PREFIX + name: shape for name, shape in vq_shapes.items()}
  _check(stored, settings, shapes, [*blocks, *TABLES])
  replaced: dict[str, Callable[[], np.ndarray]] = {
    name: reader for name, reader in stored.readers.items() if name in shapes
  }
  replaced |= _fold_tables(stored, settings, base, size)
  config, head_rows = None, None
  if layers:
    if tokens := _image_token_rows(stored, settings, base):
      head_rows = stored[ROWS.format(HEAD)].astype(np.float32)
      del replaced[_HEAD_WEIGHT]
    dropout, count = float(settings.record.get("lora_dropout") or 0), base.config.num_hidden_layers
    config = LoraConfig.from_layers(
      layers, count, dropout, _HEAD_WEIGHT in replaced, settings.is_dora
    )
    config = dataclasses.replace(config, head_rows=tokens)
  return Adapter(
    config=config,
    factors={m: Factors.read(stored, m, each.alpha / each.rank) for m, each in blocks.items()},
    replaced=LazyTensors(replaced),
    head_rows=head_rows,
    vocab_size=size,
  )


def _check(
  stored: LazyTensors, settings: AdapterConfig, shapes: _Shapes, modules: list[str]
) -> None:
  wanted = {
    name: shape
    for name, shape in shapes.items()
    if name in stored or (settings.saves(name) and not name.startswith(VQ_PREFIX))
  }
  for module in modules:
    if found := settings.rank_and_alpha(module):
      shape = shapes[f"{module}.weight"]
      size_out, size_in = shape[::-1] if module == EMBEDDINGS else shape
      wanted |= Factors.shapes(module, size_out, size_in, found[0], settings.is_dora)
  wanted |= _token_row_shapes(stored, settings, shapes[f"{HEAD}.weight"][1])
  if vq := [name for name in stored if name.startswith(VQ_PREFIX) and ".lora_" in name]:
    raise ValueError(f"LoRA on the VQGAN is not supported, and it has the tensor {min(vq)}")
  if dora := [name for name in wanted if "magnitude" in name and name not in stored]:
    raise ValueError(f"use_dora is set, but the tensor {min(dora)} is missing")
  tensors.check_names(wanted, stored)
  if not wanted:
    raise ValueError("the adapter has no tensors, and its target_modules match no layer")
  for name, shape in wanted.items():
    tensors.check_tensor(name, stored[name], shape)


_Reader = Callable[[], np.ndarray]
ROWS = "{}.trainable_tokens_delta"  # Despite the name, they replace the table's rows.
_TOKEN_AXES = {f"{EMBEDDINGS}.lora_embedding_A": -1, f"{HEAD}.lora_B.weight": 0}


def _adapted_vocab_size(
  stored: LazyTensors, settings: AdapterConfig, base: Checkpoint, num_tokens: int
) -> int:
  """PEFT does not record a resize, so the tensors tell. Each row must be stored somewhere."""
  own = {table: _own_table(table, stored, settings, base) for table in TABLES}
  rows = {table: len(read()) if read else base.config.vocab_size for table, read in own.items()}
  indices = {table: settings.token_indices(table) for table in TABLES}
  size = max(
    num_tokens,
    *rows.values(),
    *(index + 1 for table in TABLES for index in indices[table]),
    *(stored[name].shape[axis] for name, axis in _TOKEN_AXES.items() if name in stored),
  )
  for table in TABLES:
    trained = set(indices[table])
    if (lost := next((i for i in range(rows[table], size) if i not in trained), None)) is not None:
      raise ValueError(
        f"the adapter is for {size} tokens, but neither it nor its base has row {lost} of "
        f"{table}.weight; give the resized base as --model, or save the adapter with "
        "embed_tokens and lm_head in modules_to_save"
      )
  return size


def _token_row_shapes(
  stored: LazyTensors, settings: AdapterConfig, width: int
) -> dict[str, tuple[int, ...]]:
  """Of the rows that were trained on their own."""
  shapes: dict[str, tuple[int, ...]] = {}
  for table in filter(settings.token_indices, TABLES):
    if settings.rank_and_alpha(table) or settings.saves(table):
      raise ValueError(
        f"trainable_token_indices is not supported together with LoRA or modules_to_save on {table}"
      )
    shapes[_rows_name(table, stored, settings)] = (len(settings.token_indices(table)), width)
  return shapes


def _image_token_rows(stored: LazyTensors, settings: AdapterConfig, base: Checkpoint) -> range:
  """Returns the tokens whose rows of the head it trains, if they are a run of one for each code.

  Such rows stay apart from the base's head, so that they can be trained further on their own.
  """
  indices = settings.token_indices(HEAD)
  tokens = range(first := min(indices, default=0), first + base.vq.config.num_embeddings)
  has_more = settings.token_indices(EMBEDDINGS) or _own_table(HEAD, stored, settings, base)
  if indices != list(tokens) or tokens.stop > base.config.vocab_size or has_more:
    return range(0)
  return tokens


def _fold_tables(
  stored: LazyTensors, settings: AdapterConfig, base: Checkpoint, size: int
) -> dict[str, _Reader]:
  """The tables that the adapter changes, whole."""

  def read(table: str, start: _Reader) -> np.ndarray:
    weight = start()
    if indices := settings.token_indices(table):
      weight = np.pad(weight.astype(np.float32), ((0, size - len(weight)), (0, 0)))
      weight[indices] = stored[_rows_name(table, stored, settings)]
    if found := settings.rank_and_alpha(table):
      factors = Factors.read(stored, table, found[1] / found[0])
      return factors.merged(weight.T).T if table == EMBEDDINGS else factors.merged(weight)
    return weight

  readers: dict[str, _Reader] = {}
  for table in TABLES:
    name, own = f"{table}.weight", _own_table(table, stored, settings, base)
    if own or settings.token_indices(table) or settings.rank_and_alpha(table):
      readers[name] = functools.partial(read, table, own or base.tensors.readers[name])
  return readers


def _own_table(
  table: str, stored: LazyTensors, settings: AdapterConfig, base: Checkpoint
) -> _Reader | None:
  """Tied tables are one tensor, except that each of `modules_to_save` is a copy."""
  other = HEAD if table == EMBEDDINGS else EMBEDDINGS
  if f"{table}.weight" in stored or settings.saves(other) or f"{other}.weight" not in stored:
    return stored.readers.get(f"{table}.weight")
  is_one = base.tied and np.array_equal(
    base.tensors[f"{table}.weight"], base.tensors[f"{other}.weight"]
  )
  return stored.readers[f"{other}.weight"] if is_one else None


def _rows_name(table: str, stored: LazyTensors, settings: AdapterConfig) -> str:
  """A tied head shares the embeddings' rows, and PEFT does not always save them twice."""
  is_shared = settings.tied and settings.token_indices(table) == settings.token_indices(EMBEDDINGS)
  return ROWS.format(EMBEDDINGS if is_shared and ROWS.format(table) not in stored else table)
