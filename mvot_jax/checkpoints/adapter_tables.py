"""What a PEFT adapter does to the two tables with a row for each token: embeddings and head."""

import functools
from collections.abc import Callable

import numpy as np

from mvot_jax.backbones.chameleon_checkpoint import Checkpoint
from mvot_jax.checkpoints.adapter_config import EMBEDDINGS, HEAD, TABLES, AdapterConfig
from mvot_jax.checkpoints.lora_math import Factors
from mvot_jax.checkpoints.tensors import LazyTensors

_Reader = Callable[[], np.ndarray]
ROWS = "{}.trainable_tokens_delta"  # Despite the name, they replace the table's rows.
_TOKEN_AXES = {f"{EMBEDDINGS}.lora_embedding_A": -1, f"{HEAD}.lora_B.weight": 0}


def vocab_size(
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


def row_shapes(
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


def image_rows(stored: LazyTensors, settings: AdapterConfig, base: Checkpoint) -> range:
  """Returns the tokens whose rows of the head it trains, if they are a run of one for each code.

  Such rows stay apart from the base's head, so that they can be trained further on their own.
  """
  indices = settings.token_indices(HEAD)
  tokens = range(first := min(indices, default=0), first + base.vq.config.num_embeddings)
  has_more = settings.token_indices(EMBEDDINGS) or _own_table(HEAD, stored, settings, base)
  if indices != list(tokens) or tokens.stop > base.config.vocab_size or has_more:
    return range(0)
  return tokens


def folded(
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
