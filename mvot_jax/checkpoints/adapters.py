"""Adapters in PEFT's format.

LoRA on the blocks and the head's image rows stay apart from the base, and can be trained further.
All else that an adapter does, such as new tokens, LoRA on the head or a trained norm, is folded
into whole tensors that replace the base's.
"""

import dataclasses
import functools
import itertools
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

_PREFIX = "base_model.model."
# PEFT's wrappers also save the module that they replace, and their own copy a second time.
_UNUSED = re.compile(r"\.(original_module|modules_to_save|trainable_tokens_original)\b")
_INFIXES = re.compile(r"\.(base_layer|token_adapter)\b|(?<=lora_magnitude_vector)\.weight")
_HEAD_WEIGHT, _HEAD_ROWS = f"{HEAD}.weight", f"{HEAD}.rows.weight"
_TOKEN_ROWS = "{}.trainable_tokens_delta"  # Despite the name, they replace the table's rows.
_TOKEN_AXES = {f"{EMBEDDINGS}.lora_embedding_A": -1, f"{HEAD}.lora_B.weight": 0}

_Weight = Float[np.ndarray, "O I"]


@dataclasses.dataclass(frozen=True)
class Factors:
  """One module's LoRA, which makes its weight W + scale B A, in PyTorch's (out, in) layout.

  DoRA (Liu et al., 2024) then gives each row the length in `magnitude`.
  """

  down: Float[np.ndarray, "R I"]
  up: Float[np.ndarray, "O R"]
  scale: float
  magnitude: Float[np.ndarray, " O"] | None = None

  def merge_into(self, weight: _Weight) -> _Weight:
    """Returns the adapted weight, in float32."""
    return self._add_update(weight) * self.gain(weight)[:, None]

  def gain(self, weight: _Weight) -> Float[np.ndarray, " O"]:
    """Returns the factor by which DoRA multiplies each output."""
    if self.magnitude is None:
      return np.ones(len(self.up), np.float32)
    return self.magnitude / np.linalg.norm(self._add_update(weight), axis=1)

  def with_gain(self, weight: _Weight, gain: Float[np.ndarray, " O"]) -> "Factors":
    """Returns a copy with the DoRA magnitudes that give this gain."""
    lengths = np.linalg.norm(self._add_update(weight), axis=1)
    return dataclasses.replace(self, magnitude=gain * lengths)

  def _add_update(self, weight: _Weight) -> _Weight:
    return weight.astype(np.float32) + self.scale * (self.up @ self.down)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Adapter:
  """All that a PEFT adapter changes in its base, held on the host."""

  config: LoraConfig | None = None  # None if it has no LoRA on the blocks.
  factors: Mapping[str, Factors] = dataclasses.field(default_factory=dict)  # By module.
  replaced: LazyTensors = dataclasses.field(default_factory=lambda: LazyTensors({}))
  head_rows: np.ndarray | None = None  # The values of the rows that `config.head_rows` names.
  vocab_size: int = 0
  tokenizer_json: str = ""  # Empty if its tokens are the base's.
  image_settings: PictureSettings | None = None  # None if they are the base's.
  fingerprint: str = ""

  @property
  def is_plain(self) -> bool:
    """True if it is only the same LoRA in every layer, and perhaps a new head."""
    is_uniform = self.config is not None and not self.config.by_layer and not self.config.dora
    has_own_inputs = bool(self.tokenizer_json or self.image_settings)
    has_plain_head = set(self.replaced) <= {_HEAD_WEIGHT} and self.head_rows is None
    return is_uniform and not has_own_inputs and has_plain_head

  def frozen_checkpoint(self, base: Checkpoint) -> Checkpoint:
    """Returns the base with all that the adapter replaces, but without its LoRA on the blocks."""
    own, vq = split_vq(self.replaced)
    return dataclasses.replace(
      base,
      config=dataclasses.replace(base.config, vocab_size=self.vocab_size or base.config.vocab_size),
      tensors=base.tensors | own,
      vq=dataclasses.replace(base.vq, tensors=base.vq.tensors | vq),
      tokenizer_json=self.tokenizer_json or base.tokenizer_json,
      image_settings=self.image_settings or base.image_settings,
    )

  def merge_into(self, base: Checkpoint) -> Checkpoint:
    """Returns the adapted model as plain weights, in float32."""
    frozen = self.frozen_checkpoint(base)
    shapes = tensors.tensor_shapes(frozen.config)

    def read(name: str) -> np.ndarray:
      weight = tensors.check_tensor(name, frozen.tensors[name], shapes[name]).astype(np.float32)
      if name == _HEAD_WEIGHT and self.config and self.head_rows is not None:
        weight[self.config.head_rows] = self.head_rows
      factors = self.factors.get(name.removesuffix(".weight"))
      return factors.merge_into(weight) if factors else weight

    return dataclasses.replace(frozen, tensors=LazyTensors.from_function(read, frozen.tensors))

  def is_merged_in(self, other: Checkpoint, base: Checkpoint) -> bool:
    """Returns whether `other` is `base` with this adapter merged, judging by one changed layer."""
    for module, factors in self.factors.items():
      if factors.up.any():
        before = base.tensors[f"{module}.weight"].astype(np.float32)
        found = other.tensors[f"{module}.weight"].astype(np.float32)
        after, norm = factors.merge_into(before), np.linalg.norm
        # Merged weights are often rounded to bfloat16, so they are only near to ours.
        return bool(norm(found - after) < min(norm(found - before), norm(after - before)))
    return False

  def layer_tensors(self, frozen: Checkpoint) -> LazyTensors:
    """Returns the values of `lora.ADAPTER_WEIGHTS`. Zeros pad a layer of lower rank, or of none."""
    config, shapes = self.config, tensors.tensor_shapes(frozen.config)
    assert config is not None

    def read(name: str) -> np.ndarray:
      if name == _HEAD_ROWS and self.head_rows is not None:
        return self.head_rows
      module, part, _ = name.rsplit(".", 2)
      size_out, size_in = shapes[f"{module}.weight"]
      empty = Factors(np.zeros((0, size_in), np.float32), np.zeros((size_out, 0), np.float32), 0.0)
      factors = self.factors.get(module, empty)
      padding = (0, config.rank - len(factors.down))
      if part == "lora_A":
        return np.pad(factors.down, (padding, (0, 0)))
      if part == "lora_B":
        return np.pad(factors.up, ((0, 0), padding))
      return factors.gain(frozen.tensors[f"{module}.weight"])

    layers = range(frozen.config.num_hidden_layers)
    modules = [lora.module_name(layer, target) for layer in layers for target in config.targets]
    parts = ("lora_A", "lora_B", "gain") if config.dora else ("lora_A", "lora_B")
    names = [f"{module}.{part}.weight" for module in modules for part in parts]
    if self.head_rows is not None:
      names.append(_HEAD_ROWS)
    return LazyTensors.from_function(read, names)

  def with_values(self, config: LoraConfig, values: LazyTensors, frozen: Checkpoint) -> "Adapter":
    """Returns a copy that holds a transformer's `layer_tensors`, and its head if it has trained."""
    factors = {}
    for each in config.layers(frozen.config.num_hidden_layers):
      module = lora.module_name(each.layer, each.target)
      down, up = values[f"{module}.lora_A.weight"], values[f"{module}.lora_B.weight"]
      factors[module] = Factors(down[: each.rank], up[:, : each.rank], each.alpha / each.rank)
      if config.dora:
        weight, gain = frozen.tensors[f"{module}.weight"], values[f"{module}.gain.weight"]
        factors[module] = factors[module].with_gain(weight, gain)
    replaced = dict(self.replaced.readers)
    if _HEAD_WEIGHT in values:
      replaced[_HEAD_WEIGHT] = values.readers[_HEAD_WEIGHT]
    rows = values.get(_HEAD_ROWS)
    if rows is not None and (frozen.tied or any(f"{x}.weight" in replaced for x in TABLES)):
      # PEFT cannot keep the rows apart from a head that is tied or replaced, so it gets all of it.
      head = frozen.tensors[_HEAD_WEIGHT].astype(np.float32)
      head[config.head_rows] = rows
      replaced[_HEAD_WEIGHT] = lambda: head
      config = dataclasses.replace(config, head_rows=range(0), trains_head=True)
      rows = None
    return dataclasses.replace(
      self, config=config, factors=factors, replaced=LazyTensors(replaced), head_rows=rows
    )


def read(folder: epath.Path, base: Checkpoint) -> Adapter:
  """Reads an adapter, whose tensors must be exactly those that its config and its base call for."""
  record = files.read_json(folder / adapter_config.FILE)
  with files.record_errors_at(folder / adapter_config.FILE):
    settings = AdapterConfig(record, base.tied)
  raw = weight_files.read(folder, weight_files.ADAPTER).readers
  raw = {name.removeprefix(_PREFIX): reader for name, reader in raw.items()}
  tokenizer_json = chameleon_hub.read_tokenizer(folder, base.tokenizer_json)
  with files.record_errors_at(folder):
    ids = chameleon_hub.token_ids(tokenizer_json)
    has_new_tokens = ids != chameleon_hub.token_ids(base.tokenizer_json)
    stored = LazyTensors({_INFIXES.sub("", n): r for n, r in raw.items() if not _UNUSED.search(n)})
    num_tokens = max(ids.values()) + 1 if has_new_tokens else 0
    adapter = _AdapterBuilder(stored, settings, base).build(num_tokens)
  image_settings = chameleon_hub.read_image_settings(folder, base.vq.config)
  adapter = dataclasses.replace(
    adapter,
    tokenizer_json=tokenizer_json if has_new_tokens else "",
    image_settings=None if image_settings == base.image_settings else image_settings,
  )
  fingerprint = tensors.fingerprint(LazyTensors(raw))
  if not adapter.is_plain:  # A plain adapter must keep the fingerprint that stored runs recorded.
    fingerprint += outputs.digest(record, adapter.tokenizer_json, repr(adapter.image_settings))[:8]
  return dataclasses.replace(adapter, fingerprint=fingerprint)


def write(
  adapter: Adapter, folder: epath.Path, base: str, revision: str | None, vq: VQConfig
) -> None:
  """Writes an adapter that PEFT loads too, into a base resized to the adapter's vocabulary."""
  assert adapter.config is not None
  stored = {}
  for name in adapter.replaced:
    module = name.removesuffix(".weight")
    is_wrapped = module in adapter.factors
    stored[f"{module}.base_layer.weight" if is_wrapped else name] = adapter.replaced[name]
  for module, factors in adapter.factors.items():
    down, up, magnitude = _factor_names(module)
    stored |= {down: factors.down, up: factors.up}
    if factors.magnitude is not None:
      stored[magnitude] = factors.magnitude
  if adapter.head_rows is not None:
    stored[_TOKEN_ROWS.format(f"{HEAD}.token_adapter")] = adapter.head_rows
  write_tensors(stored, folder)
  if hosts.is_first():
    whole_tables = [table for table in TABLES if f"{table}.weight" in stored]
    adapter_config.write(folder, adapter.config, whole_tables, base, revision)
    if adapter.tokenizer_json:
      chameleon_hub.write_tokenizer(adapter.tokenizer_json, folder)
    if adapter.image_settings:
      chameleon_hub.write_image_settings(folder, adapter.image_settings, vq)


def write_tensors(stored: Mapping[str, np.ndarray], folder: epath.Path) -> None:
  """Writes an adapter's tensors, under the names that PEFT gives them."""
  folder.mkdir(parents=True, exist_ok=True)
  path = folder / weight_files.ADAPTER[0]
  weight_files.write_safetensors(path, {_PREFIX + name: tensor for name, tensor in stored.items()})


@dataclasses.dataclass(frozen=True)
class _AdapterBuilder:
  """The tensors and the config in an adapter's folder, and the base that they must fit.

  A table is the embeddings or the head: a matrix with a row for each token.
  """

  stored: LazyTensors
  settings: AdapterConfig
  base: Checkpoint

  def build(self, num_tokens: int) -> Adapter:
    """Checks the tensors, and returns the adapter for a vocabulary of `num_tokens` or more."""
    stored, settings, base = self.stored, self.settings, self.base
    size, num_layers = self._vocab_size(num_tokens), base.config.num_hidden_layers
    shapes = tensors.tensor_shapes(dataclasses.replace(base.config, vocab_size=size))
    layers = {}
    for layer, target in itertools.product(range(num_layers), sorted(lora.TARGETS)):
      module = lora.module_name(layer, target)
      if rank_and_alpha := settings.rank_and_alpha(module):
        layers[module] = LayerLora(layer, target, *rank_and_alpha)
    if any(name.startswith(VQ_PREFIX) for name in stored):
      vq_shapes = vqgan_network.tensor_shapes(base.vq.config)
      shapes |= {VQ_PREFIX + name: shape for name, shape in vq_shapes.items()}
    self._check_tensors(shapes, [*layers, *TABLES])

    replaced = {name: reader for name, reader in stored.readers.items() if name in shapes}
    for table in TABLES:
      if self._own_table(table) or settings.token_indices(table) or settings.rank_and_alpha(table):
        replaced[f"{table}.weight"] = functools.partial(self._read_adapted_table, table, size)
    config = head_rows = None
    if layers:
      if image_tokens := self._trained_image_tokens():
        head_rows = stored[_TOKEN_ROWS.format(HEAD)].astype(np.float32)
        del replaced[_HEAD_WEIGHT]
      dropout = float(settings.record.get("lora_dropout") or 0)
      config = LoraConfig.from_layers(
        list(layers.values()), num_layers, dropout, _HEAD_WEIGHT in replaced, settings.is_dora
      )
      config = dataclasses.replace(config, head_rows=image_tokens)
    return Adapter(
      config=config,
      factors={module: self._read_factors(module, x.rank, x.alpha) for module, x in layers.items()},
      replaced=LazyTensors(replaced),
      head_rows=head_rows,
      vocab_size=size,
    )

  def _vocab_size(self, num_tokens: int) -> int:
    """Infers the vocabulary's size from the tensors, since PEFT does not record a resize."""
    rows = {}
    for table in TABLES:
      read_table = self._own_table(table)
      rows[table] = len(read_table()) if read_table else self.base.config.vocab_size
    trained = {table: set(self.settings.token_indices(table)) for table in TABLES}
    size = max(
      num_tokens,
      *rows.values(),
      *(index + 1 for table in TABLES for index in trained[table]),
      *(self.stored[name].shape[axis] for name, axis in _TOKEN_AXES.items() if name in self.stored),
    )
    for table in TABLES:
      for row in range(rows[table], size):
        if row not in trained[table]:
          raise ValueError(
            f"the adapter is for {size} tokens, but neither it nor its base has row {row} of "
            f"{table}.weight; give the resized base as --model, or save the adapter with "
            "embed_tokens and lm_head in modules_to_save"
          )
    return size

  def _check_tensors(self, shapes: Mapping[str, tuple[int, ...]], modules: list[str]) -> None:
    """Raises unless the stored tensors have the names and the shapes that the config calls for."""
    stored, settings = self.stored, self.settings
    wanted = {
      name: shape
      for name, shape in shapes.items()
      if name in stored or (settings.saves(name) and not name.startswith(VQ_PREFIX))
    }
    for module in modules:
      if rank_and_alpha := settings.rank_and_alpha(module):
        rank, shape = rank_and_alpha[0], shapes[f"{module}.weight"]
        size_out, size_in = shape[::-1] if module == EMBEDDINGS else shape
        down, up, magnitude = _factor_names(module)
        wanted |= {down: (rank, size_in), up: (size_out, rank)}
        if settings.is_dora:
          wanted[magnitude] = (size_out,)
    for table in filter(settings.token_indices, TABLES):
      if settings.rank_and_alpha(table) or settings.saves(table):
        raise ValueError(
          "trainable_token_indices is not supported together with LoRA or modules_to_save "
          f"on {table}"
        )
      num_rows = len(settings.token_indices(table))
      wanted[self._token_rows_name(table)] = (num_rows, self.base.config.hidden_size)
    if vq := [name for name in stored if name.startswith(VQ_PREFIX) and ".lora_" in name]:
      raise ValueError(f"LoRA on the VQGAN is not supported, and it has the tensor {min(vq)}")
    if dora := [name for name in wanted if "magnitude" in name and name not in stored]:
      raise ValueError(f"use_dora is set, but the tensor {min(dora)} is missing")
    tensors.check_names(wanted, stored)
    if not wanted:
      raise ValueError("the adapter has no tensors, and its target_modules match no layer")
    for name, shape in wanted.items():
      tensors.check_tensor(name, stored[name], shape)

  def _read_factors(self, module: str, rank: int, alpha: float) -> Factors:
    names = [name for name in _factor_names(module) if name in self.stored]
    down, up, *magnitude = (self.stored[name].astype(np.float32) for name in names)
    return Factors(down, up, alpha / rank, *magnitude)

  def _trained_image_tokens(self) -> range:
    """Returns the image tokens if the adapter trains just their head rows, or else an empty range.

    Such rows stay apart from the base's head, so that they can be trained further on their own.
    """
    indices = self.settings.token_indices(HEAD)
    first = min(indices, default=0)
    tokens = range(first, first + self.base.vq.config.num_embeddings)
    has_more = self.settings.token_indices(EMBEDDINGS) or self._own_table(HEAD)
    if indices != list(tokens) or tokens.stop > self.base.config.vocab_size or has_more:
      return range(0)
    return tokens

  def _read_adapted_table(self, table: str, vocab_size: int) -> np.ndarray:
    """Returns a whole table, with the adapter's token rows or its LoRA folded in."""
    read_table = self._own_table(table) or self.base.tensors.readers[f"{table}.weight"]
    weight = read_table()
    if indices := self.settings.token_indices(table):
      weight = np.pad(weight.astype(np.float32), ((0, vocab_size - len(weight)), (0, 0)))
      weight[indices] = self.stored[self._token_rows_name(table)]
    if rank_and_alpha := self.settings.rank_and_alpha(table):
      factors = self._read_factors(table, *rank_and_alpha)
      return factors.merge_into(weight.T).T if table == EMBEDDINGS else factors.merge_into(weight)
    return weight

  def _own_table(self, table: str) -> Callable[[], np.ndarray] | None:
    """Returns the reader of the adapter's own copy of a table, or None if it has no copy."""
    stored, base = self.stored, self.base
    other = HEAD if table == EMBEDDINGS else EMBEDDINGS
    name, other_name = f"{table}.weight", f"{other}.weight"
    # Tied tables are stored as one tensor, except that each of `modules_to_save` is a copy.
    if name in stored or self.settings.saves(other) or other_name not in stored:
      return stored.readers.get(name)
    is_shared = base.tied and np.array_equal(base.tensors[name], base.tensors[other_name])
    return stored.readers[other_name] if is_shared else None

  def _token_rows_name(self, table: str) -> str:
    """Returns the name of the tensor that holds the separately trained rows of a table."""
    settings, name = self.settings, _TOKEN_ROWS.format(table)
    # A tied head shares the embeddings' rows, and PEFT does not always save them twice.
    has_same_rows = settings.token_indices(table) == settings.token_indices(EMBEDDINGS)
    if settings.tied and has_same_rows and name not in self.stored:
      return _TOKEN_ROWS.format(EMBEDDINGS)
    return name


def _factor_names(module: str) -> tuple[str, str, str]:
  """Returns PEFT's names for a module's two LoRA factors, and for its DoRA magnitudes."""
  magnitude = f"{module}.lora_magnitude_vector"
  if module == EMBEDDINGS:
    return f"{module}.lora_embedding_A", f"{module}.lora_embedding_B", magnitude
  return f"{module}.lora_A.weight", f"{module}.lora_B.weight", magnitude
