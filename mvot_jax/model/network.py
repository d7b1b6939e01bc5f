"""A transformer as an immutable pytree, and its differentiable outputs for a batch."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from mvot_jax.io import hosts
from mvot_jax.model import hardware, kernels, lora, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.ops import ChunkTerm, Heads, map_in_chunks, sum_in_chunks, sum_where
from mvot_jax.model.packing import PackedAttention, Packing
from mvot_jax.model.transformer import Transformer, stack_layers
from mvot_jax.model.tree_mask import TreeAttention, TreeMask, tree_positions
from mvot_jax.sequences.batch import Batch, pad, round_up
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import Row, TreeShape
from mvot_jax.tokenizers.vocabulary import Vocabulary

_STATIC = {"static": True}
_CHUNK_LOGITS = 2**22  # The logits of each row that are computed at once.
_TEXT_CHUNK = 16  # The positions of each row whose text logits are computed, or skipped, at once.

OnLogits = Callable[[Float[Array, "B T V"], Int[Array, "B T"]], Any]


class Attention(NamedTuple):
  """The pair that `Model.attention` returns.

  Attributes:
    weights: [heads, T, T]. Row t is what token t attends to, and is 0 where it may not look.
    labels: The T tokens, each as its text, or as `<code 7>`, `<sep>` and so on.
  """

  weights: Float[np.ndarray, "H T T"]
  labels: list[str]


def _jit_once(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
  """Applies `jax.jit`, except inside JAX tracing, where a nested jit would retrace the model."""
  jitted = jax.jit(function, **options)

  def call(*arguments: Any) -> Any:
    is_tracing = isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)
    return (function if is_tracing else jitted)(*arguments)

  return call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Network:
  """A transformer as an immutable pytree, with its trainable `params` apart from the rest."""

  params: nnx.State
  frozen: nnx.State
  graph: nnx.GraphDef[Transformer] = dataclasses.field(metadata=_STATIC)
  config: TransformerConfig = dataclasses.field(metadata=_STATIC)
  dtype: np.dtype = dataclasses.field(metadata=_STATIC)
  adapter: LoraConfig | None = dataclasses.field(default=None, metadata=_STATIC)
  # The mesh is None until the weights are sharded.
  mesh: Mesh | None = dataclasses.field(default=None, metadata=_STATIC)
  kernel: kernels.Kernel = dataclasses.field(default=kernels.PORTABLE, metadata=_STATIC)
  # Fetches the base's own head, if the adapter trains another.
  base_head: Callable[[], Any] | None = dataclasses.field(default=None, metadata=_STATIC)

  @classmethod
  def from_transformer(
    cls, transformer: Transformer, adapter: LoraConfig | None = None, mesh: Mesh | None = None
  ) -> "Network":
    """Returns the network that holds a transformer's weights."""
    params, frozen = nnx.state(transformer, lora.trained_weights(adapter), ...)
    return cls(
      params=params,
      frozen=frozen,
      graph=nnx.graphdef(transformer),
      config=transformer.config,
      dtype=transformer.embed_tokens.embedding.dtype,
      adapter=adapter,
      mesh=mesh,
    )

  @property
  def is_quantized(self) -> bool:
    """True if the frozen layers hold integer weights."""
    return bool(nnx.filter_state(self.frozen, quantization.Steps))

  def transformer(self) -> Transformer:
    """Returns a new module that shares the arrays. Changing it leaves this network as it is."""
    return nnx.merge(self.graph, self.params, self.frozen, copy=True)

  def with_params(self, params: nnx.State) -> "Network":
    """Returns this network with other trainable weights."""
    return dataclasses.replace(self, params=params)

  def with_lora(self, adapter: LoraConfig, seed: int = 0) -> "Network":
    """Returns this network with a new adapter, and with its base frozen."""
    if self.adapter:
      raise ValueError("this model has an adapter already; call without_lora first")
    transformer = self.transformer()
    if not isinstance(transformer.layers, nnx.List):
      raise ValueError("call with_lora before with_remat")
    lora.add_lora(transformer, adapter, seed)
    return self._with_transformer(transformer, adapter)

  def with_new_tokens(
    self, embeddings: Float[np.ndarray, "N D"], head: Float[np.ndarray, "N D"]
  ) -> "Network":
    """Returns a language model's network with these rows after its pretrained ones."""
    transformer = self.transformer()
    size = self.config.vocab_size + len(embeddings)
    transformer.config = dataclasses.replace(self.config, vocab_size=size)
    transformer.set_new_rows(jnp.asarray(embeddings), jnp.asarray(head))
    return self._with_transformer(transformer, self.adapter)

  def with_base_head(self, fetch: Callable[[], Any] | None) -> "Network":
    """Returns a network that can restore its current head later, by calling `fetch`.

    If `fetch` is None, the network keeps the head in memory.
    """
    if fetch:
      return dataclasses.replace(self, base_head=fetch)
    head = self.transformer().lm_head.kernel.get_value()
    return dataclasses.replace(self, base_head=lambda: head)

  def without_lora(self, head: Any = None) -> "Network":
    """Returns the base network. `head` is the base's own head, if the adapter has another."""
    transformer = lora.without_lora(self.transformer())
    if head is not None:
      transformer.lm_head.kernel.set_value(jnp.asarray(head, self.dtype))
    return self._with_transformer(transformer, None)

  def for_training(self, remat: bool = False, donate: bool = False) -> "Network":
    """Returns this network prepared for training, with a trainable head in float32.

    `remat` stacks the layers, and `donate` deletes the arrays that are replaced.
    """
    transformer = self.transformer()
    if self.adapter and self.adapter.trains_head and transformer.lm_head.kernel.dtype != "float32":
      head = transformer.lm_head
      rounded = head.kernel.get_value()  # Small updates would vanish in bfloat16.
      head.dtype = rounded.dtype
      head.kernel.set_value(rounded.astype(jnp.float32))
      if donate:
        rounded.delete()
    if remat and isinstance(transformer.layers, nnx.List):
      stack_layers(transformer, donate)
    network = Network.from_transformer(transformer, self.adapter, self.mesh)
    return dataclasses.replace(network, kernel=self.kernel, base_head=self.base_head)

  def on_mesh(self, mesh: Mesh, attention: str = "auto") -> "Network":
    """Returns this network sharded over a mesh. It works on shapes as well as on arrays."""
    kernel = kernels.choose_kernel(attention, mesh.devices.flat[0], self.dtype)
    return dataclasses.replace(sharding.place(self, mesh), mesh=mesh, kernel=kernel)

  @functools.cached_property
  def derived(self) -> dict[Any, Any]:
    """A cache of values computed from these weights. A copy of the network starts it empty."""
    return {}

  @_jit_once
  def hidden(self, batch: Batch, key: Array | None) -> Float[Array, "B L D"]:
    """Returns the last block's states for the leaves of a batch. A `key` turns dropout on."""
    transformer, shape = self.transformer(), batch.shape
    if key is not None:
      lora.start_dropout(transformer, key)
    if batch.packed_length:
      with _mesh_context(self):
        return self._packed_hidden(transformer, batch)
    forks, stems, leaves = map(jnp.asarray, (batch.forks, batch.stem_lengths, batch.leaf_lengths))
    tokens, positions = jnp.asarray(batch.tokens), jnp.asarray(batch.positions)
    if extra := -tokens.shape[1] % hardware.current_profile().row_multiple:
      tokens, positions = (_pad_trunk(x, shape, extra) for x in (tokens, positions))
      shape = dataclasses.replace(shape, trunk=shape.trunk + extra)
    positions = tree_positions(self.config, tokens, positions, shape)
    has_window = self.config.hides_keys(shape.trunk + shape.stem + shape.leaves)
    window = (self.config, positions) if has_window else None
    attend = TreeAttention(shape, forks, stems, leaves, self.kernel, window)
    with _mesh_context(self):
      return transformer.hidden(tokens, positions, attend, shape.context, vectors=batch.vectors)

  def _packed_hidden(self, transformer: Transformer, batch: Batch) -> Float[Array, "B L D"]:
    """Returns what `hidden` does, but reads no padding, and the rows' shared opening only once."""
    shape = batch.shape
    pieces = sharding.batch_shards(self.mesh) if self.mesh else 1
    length = round_up(batch.packed_length, pieces * hardware.current_profile().row_multiple)
    packing = Packing.plan(jnp.asarray(batch.packed_tokens()), batch.opening, length, pieces)
    tokens, depths = jnp.asarray(batch.tokens), jnp.asarray(batch.positions)
    positions = packing.pack(tree_positions(self.config, tokens, depths, shape))
    has_window = self.config.hides_keys(shape.trunk + shape.stem + shape.leaves)
    tree = TreeMask(shape, *map(jnp.asarray, (batch.forks, batch.stem_lengths, batch.leaf_lengths)))
    window = (self.config, positions) if has_window else None
    attend = PackedAttention(packing.pack_mask(tree), self.kernel, window)
    tokens, vectors = packing.pack(tokens), None
    if batch.vectors is not None:
      tokens, vectors = packing.pack_vectors(tokens, batch.vectors, self.config.vocab_size)
    states = transformer.hidden(tokens, positions, attend, vectors=vectors)
    return packing.unpack(states, shape.context)

  def map_logits(self, function: OnLogits, batch: Batch, key: Array | None) -> Any:
    """Returns `function(logits, targets)` for the leaves, computed a chunk at a time."""

    @_jit_once
    def mapped(network: Network, batch: Batch, key: Array | None) -> Any:
      logits, head = _split_head(network.transformer().head())

      def chunk(states: Array, targets: Array) -> Any:
        return _check_per_token(function(logits(head, states), targets), targets)

      with _mesh_context(network):
        states = network.hidden(batch, key)
        return map_in_chunks(chunk, states, jnp.asarray(batch.targets), _logits_chunk(network))

    return mapped(self, batch, key)

  def sum_logits(
    self, function: OnLogits, batch: Batch, weights: dict[str, Any], key: Array | None
  ) -> tuple[Float[Array, ""], Any]:
    """Returns the weighted sum of `function`'s named outputs, and also the outputs themselves."""

    @_jit_once
    def summed(network: Network, batch: Batch, weights: dict[str, Array], key: Array | None) -> Any:
      chunk, head = _weighted_term(function, network.transformer().head())
      labels = jnp.asarray(batch.targets), jax.lax.stop_gradient(weights)
      with _mesh_context(network):
        states = network.hidden(batch, key)
        return sum_in_chunks(chunk, head, states, labels, _logits_chunk(network))

    return summed(self, batch, weights, key)

  def sum_allowed_logits(
    self,
    vocabulary: Vocabulary,
    on_text: OnLogits,
    on_codes: OnLogits,
    batch: Batch,
    weights: dict[str, Any],
    key: Array | None,
  ) -> tuple[Float[Array, ""], Any]:
    """Returns what `sum_logits` does, but computes no logits of text where a code must come.

    It is for a model whose codes are the last of its new tokens. `on_codes` gets the logits of the
    codes alone, and codes as targets. Both functions must give the same names, and positions with
    no target get zeros.
    """
    transformer, targets = self.transformer(), jnp.asarray(batch.targets)
    is_code, has_target = vocabulary.is_code(targets), jnp.asarray(batch.weights) != 0
    weights = jax.lax.stop_gradient(weights)

    def on_new_tokens(logits: Array, codes: Array) -> Any:
      return on_codes(logits[..., -vocabulary.num_codes :], codes)

    with _mesh_context(self):
      states = self.hidden(batch, key)
      text = sum_where(
        *_weighted_term(on_text, transformer.head()),
        states,
        (targets, weights),
        has_target & ~is_code,
        _TEXT_CHUNK,
      )
      codes = sum_where(
        *_weighted_term(on_new_tokens, transformer.new_tokens_head()),
        states,
        (targets - vocabulary.first_code, weights),
        has_target & is_code,
        _CHUNK_LOGITS // vocabulary.num_codes,
      )
    return jax.tree.map(jnp.add, text, codes)

  @functools.partial(_jit_once, static_argnums=1)
  def log_probs(
    self, vocabulary: Vocabulary, batch: Batch, temperature: float, key: Array | None
  ) -> Float[Array, "B L"]:
    """Returns each target's log probability among the tokens that the grammar allows.

    Those are the codes where the target is a code, and text elsewhere.
    """

    def target_log_probs(logits: Array, targets: Array) -> Array:
      ids = np.arange(vocabulary.size)
      logits = logits / temperature
      is_text = vocabulary.is_text(ids) | (ids == vocabulary.sep)
      allowed = jnp.where(vocabulary.is_code(targets)[..., None], vocabulary.is_code(ids), is_text)
      chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
      return chosen - jax.nn.logsumexp(jnp.where(allowed, logits, -jnp.inf), axis=-1)

    with hardware.exact_products(self.dtype):  # The sampler rounds the same way.
      return jnp.where(batch.weights != 0, self.map_logits(target_log_probs, batch, key), 0)

  def embeddings(self) -> Float[np.ndarray, "V D"]:
    """Returns the table of token embeddings on the host, in float32."""
    if "embeddings" not in self.derived:
      transformer = self.transformer()
      tables = [transformer.embed_tokens.embedding]
      if self.config.new_tokens:
        tables.append(transformer.new_embeddings)
      on_host = [hosts.gather(table.get_value()).astype(np.float32) for table in tables]
      self.derived["embeddings"] = np.concatenate(on_host)
    return self.derived["embeddings"]

  def causal_logits(self, ids: Int[np.ndarray, "B T"]) -> Float[Array, "B T V"]:
    """Returns the logits of plain causal sequences."""
    positions, size = self.config.max_position_embeddings, self.config.vocab_size
    if ids.ndim != 2 or not 0 < ids.shape[1] <= positions:
      raise ValueError(f"expected ids [B, T], T <= {positions}; got {ids.shape}")
    if ids.min() < 0 or ids.max() >= size:
      raise ValueError(f"token ids run from 0 to {size - 1}")
    with hardware.exact_products(self.dtype):
      return _causal_logits(self, ids)

  def attention_map(self, processor: Processor, row: Row, layer: int) -> Attention:
    """Returns one layer's attention over a row's tokens, in reading order."""
    layers = self.config.num_hidden_layers
    if not -layers <= layer < layers:
      raise ValueError(f"layer must be from 0 to {layers - 1}; got {layer}")
    batch = pad([row], row.shape(), processor.vocabulary)
    indices = _reading_order(row, batch.shape)
    weights = _attention_weights(self, batch, indices, layer % layers)
    labels = [_token_label(processor, token) for token in batch.tokens[0, indices].tolist()]
    return Attention(np.asarray(weights), labels)

  def _with_transformer(self, transformer: Transformer, adapter: LoraConfig | None) -> "Network":
    """Returns a network for another transformer, with this one's mesh and kernel."""
    network = Network.from_transformer(transformer, adapter, self.mesh)
    network = dataclasses.replace(network, kernel=self.kernel)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(network))
    return sharding.place(network, self.mesh) if self.mesh and not is_traced else network


def check_batch(batch: Batch) -> Batch:
  """Returns `batch`, or raises an error that says how to make one."""
  if not isinstance(batch, Batch):
    raise ValueError(f"expected a Batch, from model.pack(episodes); got {type(batch).__name__}")
  return batch


@jax.jit
def _causal_logits(network: Network, ids: Int[Array, "B T"]) -> Float[Array, "B T V"]:
  return network.transformer()(ids)


def _pad_trunk(x: Int[Array, "B N"], shape: TreeShape, extra: int) -> Int[Array, "B M"]:
  """Appends masked padding to the trunk. Padding a row once avoids a copy in every layer."""
  trunk, branches = jnp.split(x, [shape.trunk], axis=1)
  return jnp.concatenate([jnp.pad(trunk, [(0, 0), (0, extra)]), branches], axis=1)


def _split_head(layers: nnx.Module) -> tuple[Callable[[nnx.State, Array], Array], nnx.State]:
  """Returns a function from the head's weights and hidden states to logits, and those weights."""
  graph, head = nnx.split(layers)

  def logits(head: nnx.State, states: Array) -> Array:
    return sharding.constrain(nnx.merge(graph, head)(states), "batch", None, "vocab")

  return logits, head


def _weighted_term(function: OnLogits, layers: nnx.Module) -> tuple[ChunkTerm, nnx.State]:
  """Returns the term that weights and sums `function`'s outputs, and the weights of the head.

  The term's labels are the targets and the weights of the outputs, by name.
  """
  logits, head = _split_head(layers)

  def term(head: nnx.State, states: Array, labels: Any) -> tuple[Array, Any]:
    targets, weights = labels
    outputs = _check_per_token(function(logits(head, states), targets), targets)
    total = sum((jnp.sum(outputs[name] * weights[name]) for name in weights), jnp.zeros(()))
    return total, jax.lax.stop_gradient(outputs)

  return term, head


def _check_per_token(outputs: Any, targets: Array) -> Any:
  """Returns the outputs of a user's function, after checking that each has the targets' axes."""
  for shape in map(jnp.shape, jax.tree.leaves(outputs)):
    if shape[:2] != targets.shape:
      raise ValueError(f"a function of logits must give numbers for each token; got shape {shape}")
  return outputs


def _logits_chunk(network: Network) -> int:
  """Returns how many positions get their logits at once."""
  return max(hardware.current_profile().logits_chunk, _CHUNK_LOGITS // network.config.vocab_size)


def _mesh_context(network: Network) -> contextlib.AbstractContextManager[Any]:
  """Enters the network's mesh, so that a user's jitted step is sharded with no `jax.set_mesh`."""
  if network.mesh is None or network.mesh.size == 1 or not jax.sharding.get_abstract_mesh().empty:
    return contextlib.nullcontext()
  return jax.sharding.use_abstract_mesh(network.mesh.abstract_mesh)


@functools.partial(jax.jit, static_argnums=3)
def _attention_weights(
  network: Network, batch: Batch, indices: Int[Array, " T"], layer: int
) -> Float[Array, "H T T"]:
  """Returns a layer's attention weights between the tokens at `indices` of a batch of one row."""
  tokens, depths = jnp.asarray(batch.tokens), jnp.asarray(batch.positions)
  positions = tree_positions(network.config, tokens, depths, batch.shape)[:, indices]
  lengths = map(jnp.asarray, (batch.forks, batch.stem_lengths, batch.leaf_lengths))
  mask = TreeMask(batch.shape, *lengths).dense_mask(indices)
  window = network.config.window_mask(positions, positions)
  if window is not None:
    mask &= window
  weights = []

  def attend(_: int, q: Heads, k: Heads, v: Heads) -> Heads:
    keys = jnp.repeat(k[0], q.shape[2] // k.shape[2], axis=1)
    scores = jnp.einsum("thc,shc->hts", q[0], keys, preferred_element_type=jnp.float32)
    weights.append(jax.nn.softmax(scores * q.shape[-1] ** -0.5, where=mask))
    return kernels.PORTABLE(q, k, v, mask)

  with hardware.exact_products(network.dtype):
    transformer = network.transformer()
    transformer.hidden(tokens[:, indices], positions, attend, scan=False, vectors=batch.vectors)
  return weights[layer]


def _reading_order(row: Row, shape: TreeShape) -> Int[np.ndarray, " T"]:
  """Returns where a padded row's tokens lie: the trunk, and then each branch's stem and leaves."""
  indices = list(range(len(row.trunk)))
  for number, branch in enumerate(row.branches):
    stem = shape.trunk + number * shape.stem
    words = shape.context + number * shape.leaves
    frame = words + shape.words
    indices += range(stem, stem + len(branch.stem))
    indices += range(words, words + len(branch.words.weights))
    indices += range(frame, frame + len(branch.frame.weights))
  return np.array(indices)


def _token_label(processor: Processor, token: int) -> str:
  vocabulary = processor.vocabulary
  for name in ("bos", "sep", "begin_image", "end_image"):
    if token == getattr(vocabulary, name):
      return f"<{name}>"
  if vocabulary.is_code(token):
    return f"<code {token - vocabulary.first_code}>"
  return processor.text.decode([token]) if token < vocabulary.size else "<vector>"
