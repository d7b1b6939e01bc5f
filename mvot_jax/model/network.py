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

from mvot_jax import hosts
from mvot_jax.model import hardware, kernels, lora, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.ops import Heads, mapped_in_chunks, summed_in_chunks
from mvot_jax.model.transformer import Transformer, stack_layers
from mvot_jax.model.tree_mask import TreeAttention, TreeMask, tree_positions
from mvot_jax.sequences.batch import Batch, pad
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.rows import Row, TreeShape
from mvot_jax.tokenizers.vocabulary import Vocabulary

_STATIC = {"static": True}
_CHUNK_LOGITS = 2**22  # Of each row.

OnLogits = Callable[[Float[Array, "B T V"], Int[Array, "B T"]], Any]


class Attention(NamedTuple):
  """The pair that `Model.attention` returns.

  Attributes:
    weights: [heads, T, T]. Row t is what token t attends to, and is 0 where it may not look.
    labels: The T tokens, each as its text, or as `<code 7>`, `<sep>` and so on.
  """

  weights: Float[np.ndarray, "H T T"]
  labels: list[str]


def _compiled(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
  """`jax.jit`, unless the caller is under it already: each level would trace the model again."""
  jitted = jax.jit(function, **options)

  def call(*arguments: Any) -> Any:
    is_staged = isinstance(jax.lax.iota(jnp.int32, 1), jax.core.Tracer)
    return (function if is_staged else jitted)(*arguments)

  return call


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Network:
  params: nnx.State
  frozen: nnx.State
  graph: nnx.GraphDef[Transformer] = dataclasses.field(metadata=_STATIC)
  config: TransformerConfig = dataclasses.field(metadata=_STATIC)
  dtype: np.dtype = dataclasses.field(metadata=_STATIC)
  adapter: LoraConfig | None = dataclasses.field(default=None, metadata=_STATIC)
  mesh: Mesh | None = dataclasses.field(
    default=None, metadata=_STATIC
  )  # None until its weights are laid out.
  kernel: kernels.Kernel = dataclasses.field(default=kernels.PORTABLE, metadata=_STATIC)
  # Fetches the base's own head, if the adapter trains another.
  base_head: Callable[[], Any] | None = dataclasses.field(default=None, metadata=_STATIC)

  @classmethod
  def of(
    cls, transformer: Transformer, adapter: LoraConfig | None = None, mesh: Mesh | None = None
  ) -> "Network":
    graph = nnx.graphdef(transformer)
    params, frozen = nnx.state(transformer, lora.trained_weights(adapter), ...)
    sizes, dtype = transformer.config, transformer.embed_tokens.embedding.dtype
    return cls(
      params=params,
      frozen=frozen,
      graph=graph,
      config=sizes,
      dtype=dtype,
      adapter=adapter,
      mesh=mesh,
    )

  @property
  def is_quantized(self) -> bool:
    return bool(nnx.filter_state(self.frozen, quantization.Steps))

  def transformer(self) -> Transformer:
    """A new module that shares the arrays. Changing it leaves this network as it is."""
    return nnx.merge(self.graph, self.params, self.frozen, copy=True)

  def with_params(self, params: nnx.State) -> "Network":
    return dataclasses.replace(self, params=params)

  def with_lora(self, adapter: LoraConfig, seed: int = 0) -> "Network":
    if self.adapter:
      raise ValueError("this model has an adapter already; call without_lora first")
    if not isinstance((transformer := self.transformer()).layers, nnx.List):
      raise ValueError("call with_lora before with_remat")
    lora.add_lora(transformer, adapter, seed)
    return self._of(transformer, adapter)

  def remembering_head(self, fetch: Callable[[], Any] | None) -> "Network":
    """With no way to fetch it again, the head stays in memory."""
    head = None if fetch else self.transformer().lm_head.kernel.get_value()
    return dataclasses.replace(self, base_head=fetch or (lambda: head))

  def without_lora(self, head: Any = None) -> "Network":
    """`head` is the base's own, if the adapter has another."""
    transformer = lora.without_lora(self.transformer())
    if head is not None:
      transformer.lm_head.kernel.set_value(jnp.asarray(head, self.dtype))
    return self._of(transformer, None)

  def for_training(self, remat: bool = False, donate: bool = False) -> "Network":
    """With `donate`, the arrays that it replaces are deleted."""
    transformer = self.transformer()
    head = transformer.lm_head
    if self.adapter and self.adapter.trains_head and head.kernel.dtype != jnp.float32:
      rounded = head.kernel.get_value()  # Small updates would vanish in bfloat16.
      head.dtype = rounded.dtype
      head.kernel.set_value(rounded.astype(jnp.float32))
      if donate:
        rounded.delete()
    if remat and isinstance(transformer.layers, nnx.List):
      stack_layers(transformer, donate)
    made = Network.of(transformer, self.adapter, self.mesh)
    return dataclasses.replace(made, kernel=self.kernel, base_head=self.base_head)

  def on(self, mesh: Mesh, attention: str = "auto") -> "Network":
    """Works on shapes as well as on arrays."""
    kernel = kernels.for_training(attention, mesh.devices.flat[0], self.dtype)
    return dataclasses.replace(sharding.place(self, mesh), mesh=mesh, kernel=kernel)

  @functools.cached_property
  def derived(self) -> dict[Any, Any]:
    """What others have computed from these weights. A network with other weights starts anew."""
    return {}

  @_compiled
  def hidden(self, batch: Batch, key: Array | None) -> Float[Array, "B L D"]:
    transformer, shape = self.transformer(), batch.shape
    if key is not None:
      lora.start_dropout(transformer, key)
    forks, stems, leaves = map(jnp.asarray, (batch.forks, batch.stem_lengths, batch.leaf_lengths))
    tokens, positions = jnp.asarray(batch.tokens), jnp.asarray(batch.positions)
    if extra := -tokens.shape[1] % hardware.current_profile().row_multiple:
      tokens, positions = (_with_longer_trunk(x, shape, extra) for x in (tokens, positions))
      shape = dataclasses.replace(shape, trunk=shape.trunk + extra)
    positions = tree_positions(self.config, tokens, positions, shape)
    window = (self.config, positions) if self.config.has_window else None
    attend = TreeAttention(shape, forks, stems, leaves, self.kernel, window)
    with _on_its_mesh(self):
      return transformer.hidden(tokens, positions, attend, shape.context, vectors=batch.vectors)

  def map_logits(self, function: OnLogits, batch: Batch, key: Array | None) -> Any:
    @_compiled
    def mapped(network: Network, batch: Batch, key: Array | None) -> Any:
      logits, head = _head(network)

      def chunk(states: Array, targets: Array) -> Any:
        return _for_each_token(function(logits(head, states), targets), targets)

      with _on_its_mesh(network):
        return mapped_in_chunks(
          chunk, network.hidden(batch, key), jnp.asarray(batch.targets), _chunk(network)
        )

    return mapped(self, batch, key)

  def sum_logits(
    self, function: OnLogits, batch: Batch, weights: dict[str, Any], key: Array | None
  ) -> tuple[Float[Array, ""], Any]:
    @_compiled
    def summed(network: Network, batch: Batch, weights: dict[str, Array], key: Array | None) -> Any:
      logits, head = _head(network)

      def chunk(head: nnx.State, states: Array, labels: Any) -> tuple[Array, Any]:
        targets, weights = labels
        found = _for_each_token(function(logits(head, states), targets), targets)
        total = sum((jnp.sum(found[name] * weights[name]) for name in weights), jnp.zeros(()))
        return total, jax.lax.stop_gradient(found)

      labels = jnp.asarray(batch.targets), jax.lax.stop_gradient(weights)
      with _on_its_mesh(network):
        return summed_in_chunks(chunk, head, network.hidden(batch, key), labels, _chunk(network))

    return summed(self, batch, weights, key)

  @functools.partial(_compiled, static_argnums=1)
  def log_probs(
    self, vocabulary: Vocabulary, batch: Batch, temperature: float, key: Array | None
  ) -> Float[Array, "B L"]:
    """Among the tokens that the grammar allows: codes where the target is one, and else text."""

    def of_targets(logits: Array, targets: Array) -> Array:
      ids, logits = jnp.arange(vocabulary.size), logits / temperature
      is_text = vocabulary.is_text(ids) | (ids == vocabulary.sep)
      allowed = jnp.where(vocabulary.is_code(targets)[..., None], vocabulary.is_code(ids), is_text)
      chosen = jnp.take_along_axis(logits, targets[..., None], axis=-1)[..., 0]
      return chosen - jax.nn.logsumexp(jnp.where(allowed, logits, -jnp.inf), axis=-1)

    with hardware.exact_products(self.dtype):  # As the sampler has it.
      return jnp.where(batch.weights != 0, self.map_logits(of_targets, batch, key), 0)

  def embeddings(self) -> Float[np.ndarray, "V D"]:
    if "embeddings" not in self.derived:
      table = self.transformer().embed_tokens.embedding.get_value()
      self.derived["embeddings"] = hosts.gather(table).astype(np.float32)
    return self.derived["embeddings"]

  def causal_logits(self, ids: Int[np.ndarray, "B T"]) -> Float[Array, "B T V"]:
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
    labels = [_label(processor, token) for token in batch.tokens[0, indices].tolist()]
    return Attention(np.asarray(weights), labels)

  def _of(self, transformer: Transformer, adapter: LoraConfig | None) -> "Network":
    made = dataclasses.replace(Network.of(transformer, adapter, self.mesh), kernel=self.kernel)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(made))
    return sharding.place(made, self.mesh) if self.mesh and not is_traced else made


def check_batch(batch: Batch) -> Batch:
  if not isinstance(batch, Batch):
    raise ValueError(f"expected a Batch, from model.pack(episodes); got {type(batch).__name__}")
  return batch


@jax.jit
def _causal_logits(network: Network, ids: Int[Array, "B T"]) -> Float[Array, "B T V"]:
  return network.transformer()(ids)


def _with_longer_trunk(x: Int[Array, "B N"], shape: TreeShape, extra: int) -> Int[Array, "B M"]:
  """No branch sees the added places. Padding a row once spares every layer its own copies."""
  trunk, branches = jnp.split(x, [shape.trunk], axis=1)
  return jnp.concatenate([jnp.pad(trunk, [(0, 0), (0, extra)]), branches], axis=1)


def _head(network: Network) -> tuple[Callable[[nnx.State, Array], Array], nnx.State]:
  graph, head = nnx.split(network.transformer().head())

  def logits(head: nnx.State, states: Array) -> Array:
    return sharding.constrain(nnx.merge(graph, head)(states), "batch", None, "vocab")

  return logits, head


def _for_each_token(found: Any, targets: Array) -> Any:
  if odd := [jnp.shape(x) for x in jax.tree.leaves(found) if jnp.shape(x)[:2] != targets.shape]:
    raise ValueError(f"a function of logits must give numbers for each token; got shape {odd[0]}")
  return found


def _chunk(network: Network) -> int:
  return max(hardware.current_profile().logits_chunk, _CHUNK_LOGITS // network.config.vocab_size)


def _on_its_mesh(network: Network) -> contextlib.AbstractContextManager[Any]:
  """So that a user's own jitted step is sharded as ours is, with no `jax.set_mesh`."""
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
    indices += range(frame, frame + len(branch.picture.weights))
  return np.array(indices)


def _label(processor: Processor, token: int) -> str:
  vocabulary = processor.vocabulary
  for name in ("bos", "sep", "begin_image", "end_image"):
    if token == getattr(vocabulary, name):
      return f"<{name}>"
  if vocabulary.is_code(token):
    return f"<code {token - vocabulary.first_code}>"
  return processor.text.decode([token]) if token < vocabulary.size else "<vector>"
