"""The one decoder, for Chameleon and for language models, with Hugging Face's names of modules.

Shapes: B batch, T tokens, D width, H heads, C channels of a head, V vocabulary. Each weight names
its logical `axes`; `sharding.py` alone maps them to devices.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from mvot_jax.model import flash_attention, hardware, kernels, ops, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.ops import Heads

Hidden = Float[Array, "B T D"]
Rotation = tuple[Float[Array, "B T 1 C/2"], ...]  # The queries' cosines and sines, then the keys'.
# (layer, q, k, v) -> output. Where q is shorter than k, it holds the last tokens.
Attend = Callable[[int, Heads, Heads, Heads], Heads]

_QK_NORM_EPS = 1e-5  # Fixed in Chameleon, whatever `rms_norm_eps` says.
_LONG_ROW = 4096  # In tokens.
_PRODUCT = "projection"


class _Chunking(NamedTuple):
  """The steps of a block that go a chunk of tokens at a time."""

  before_attention: bool = False
  after_attention: bool = False


class NewRows(nnx.Param):
  """The embeddings, or the head's rows, of the tokens that were added to a pretrained model.

  They lie apart from its tables and in float32, so they train beside an adapter, and are not tied.
  """


class Transformer(nnx.Module):
  """A decoder-only transformer. The caller supplies attention, so it can be cached or masked."""

  def __init__(self, config: TransformerConfig, *, rngs: nnx.Rngs, dtype: DTypeLike = jnp.float32):
    self.config = config
    rows = config.vocab_size - config.new_tokens
    self.embed_tokens = nnx.Embed(
      rows,
      config.hidden_size,
      embedding_init=nnx.initializers.normal(1.0),
      embedding_metadata={"axes": ("vocab", "embed")},
      param_dtype=dtype,
      rngs=rngs,
    )
    self.layers = nnx.List([_Block(config, rngs, dtype) for _ in range(config.num_hidden_layers)])
    self.norm = _RMSNorm(config, dtype)
    if not config.family.is_tied:
      self.lm_head = _linear(rngs, dtype, embed=config.hidden_size, vocab=rows)
    if config.new_tokens:
      self.set_new_rows(*jnp.zeros((2, config.new_tokens, config.hidden_size)))

  def set_new_rows(self, embeddings: Float[Array, "N D"], head: Float[Array, "N D"]) -> None:
    """Sets the rows of the config's new tokens."""
    self.new_embeddings = NewRows(embeddings, axes=(None, "embed"))
    self.new_head = NewRows(head, axes=(None, "embed"))

  def __call__(self, tokens: Int[Array, "B T"]) -> Float[Array, "B T V"]:
    """Returns the logits of causal sequences, with none masked."""
    positions = self.config.positions(tokens)
    window = self.config.window_mask(positions, positions)

    def attend(layer: int, q: Heads, k: Heads, v: Heads) -> Heads:
      return kernels.PORTABLE.causal(q, k, v, window)

    return self.logits(self.hidden(tokens, positions, attend))

  def hidden(
    self,
    tokens: Int[Array, "B T"],
    positions: Array,
    attend: Attend,
    skip: int = 0,
    scan: bool = True,
    vectors: Float[Array | np.ndarray, "B M D"] | None = None,
  ) -> Float[Array, "B T-skip D"]:
    """Runs the blocks. The first `skip` tokens are context, and get no output.

    Stacked layers are scanned, which calls `attend` once for them all. An `attend` that keeps
    something for each layer, such as a cache, needs `scan=False`. The token `vocab_size + n`
    stands for the nth of a row's `vectors`.
    """
    x = sharding.constrain(self._embed(tokens, vectors), "batch", None, None)
    rotation = hardware.current_profile().materialize(self.config.rotation(positions))
    is_scanned = scan and isinstance(self.layers, _Block)
    keeps_products = _product_bytes(self.config, x) <= self.config.family.kept_bytes
    chunking = _Chunking()
    if scan and not keeps_products:
      chunking = _choose_chunking(x.shape[1], is_scanned)
    if isinstance(self.layers, _Block) and scan:
      return _scan_layers(self.layers, x, rotation, attend, chunking, keeps_products)[:, skip:]
    for index in range(self.config.num_hidden_layers):
      layer = self._get_layer(index, x)
      is_last = index == self.config.num_hidden_layers - 1
      x = layer(x, rotation, functools.partial(attend, index), skip if is_last else 0, chunking)
      x = sharding.constrain(x, "batch", None, None)
    return x

  def _embed(
    self, tokens: Int[Array, "B T"], vectors: Float[Array | np.ndarray, "B M D"] | None
  ) -> Hidden:
    """Returns the tokens' embeddings, or for ids beyond the vocabulary, their `vectors`."""
    if vectors is None:
      return self._look_up(tokens)
    width = self.config.hidden_size
    if vectors.shape[-1] != width:
      raise ValueError(f"latent vectors must be {width} wide; got {vectors.shape[-1]}")
    at = (tokens - self.config.vocab_size)[..., None]
    x = self._look_up(jnp.minimum(tokens, self.config.vocab_size - 1))
    return jnp.where(at < 0, x, jnp.take_along_axis(vectors, at, 1, "clip").astype(x.dtype))

  def _look_up(self, tokens: Int[Array, "B T"]) -> Hidden:
    """Returns the tokens' embeddings, from the pretrained table or from the new rows."""
    if not self.config.new_tokens:
      return self.embed_tokens(tokens)
    first_new = self.embed_tokens.num_embeddings
    old = self.embed_tokens(jnp.minimum(tokens, first_new - 1))
    new = self.new_embeddings[...][jnp.maximum(tokens - first_new, 0)]
    return jnp.where((tokens < first_new)[..., None], old, new.astype(old.dtype))

  def _get_layer(self, index: int, x: Hidden) -> "_Block":
    if not isinstance(self.layers, _Block):
      return self.layers[index]
    # The index is made to depend on `x`. Otherwise XLA could slice out all the layers at once,
    # which would double the model's memory.
    at, _ = jax.lax.optimization_barrier((jnp.uint32(index), x))
    graph, stacked = nnx.split(self.layers)
    return nnx.merge(graph, jax.tree.map(lambda weights: weights[at], stacked))

  def logits(self, hidden: Float[Array, "... D"]) -> Float[Array, "... V"]:
    """Returns the float32 logits of the last block's hidden states."""
    return self.head()(hidden)

  def head(self) -> nnx.Sequential:
    """Returns the layers from hidden states to logits, as a module that shares their weights."""
    output: Any = _Rows(self.embed_tokens.embedding) if self.config.family.is_tied else self.lm_head
    if self.config.new_tokens:
      output = _Joined(output, _Rows(self.new_head))
    return nnx.Sequential(self.norm, output, _to_float32)

  def new_tokens_head(self) -> nnx.Sequential:
    """Returns the layers from hidden states to the logits of the new tokens alone."""
    return nnx.Sequential(self.norm, _Rows(self.new_head), _to_float32)


class _Rows(nnx.Module):
  """An output layer whose weights are a table with a row for each token."""

  def __init__(self, rows: nnx.Param):
    self.rows = rows

  def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... V"]:
    return hardware.linear(x, self.rows[...].T.astype(x.dtype))


class _Joined(nnx.Module):
  """Two output layers side by side."""

  def __init__(self, first: Any, second: Any):
    self.first, self.second = first, second

  def __call__(self, x: Float[Array, "... D"]) -> Float[Array, "... V"]:
    return jnp.concatenate([self.first(x), self.second(x)], axis=-1)


def _to_float32(x: Array) -> Array:
  return x.astype(jnp.float32)


def stack_layers(transformer: Transformer, donate: bool = False) -> None:
  """Makes the layers one block with a leading axis, for training a deep model.

  That block compiles once, and keeps only its input for the backward pass. With `donate` each
  weight is deleted as it is stacked, so the model is never in memory twice.
  """
  first = transformer.layers[0]
  states = [nnx.to_flat_state(nnx.state(layer)) for layer in transformer.layers]
  for entries in zip(*states, strict=True):
    weights = [weight for _, weight in entries]
    stacked = _stack([weight.get_value() for weight in weights])
    if donate:
      for weight in weights:
        weight.get_value().delete()
    weights[0].set_value(stacked)
  transformer.layers = first  # type: ignore[assignment]


_stack = jax.jit(jnp.stack)


def _scan_layers(
  layers: "_Block",
  x: Hidden,
  rotation: Rotation,
  attend: Attend,
  chunking: _Chunking,
  keeps_products: bool,
) -> Hidden:
  """Runs stacked layers in a scan. The backward pass computes each block again.

  With `keeps_products` it does not repeat the projections, which are nearly all of the work.
  """
  graph, stacked = nnx.split(layers)
  kept = jax.checkpoint_policies.save_only_these_names(_PRODUCT, flash_attention.OUTPUTS)

  @functools.partial(jax.checkpoint, policy=kept if keeps_products else None)
  def block(x: Hidden, weights: nnx.State) -> tuple[Hidden, None]:
    x = nnx.merge(graph, weights)(x, rotation, functools.partial(attend, 0), 0, chunking)
    return sharding.constrain(x, "batch", None, None), None

  return jax.lax.scan(block, x, stacked)[0]


def _product_bytes(config: TransformerConfig, x: Hidden) -> int:
  """Returns the bytes that the outputs of all the layers' projections take, for these tokens."""
  heads = config.num_attention_heads + 2 * config.num_key_value_heads
  channels = heads * config.head_dim + config.hidden_size + 2 * config.intermediate_size
  return math.prod(x.shape[:2]) * config.num_hidden_layers * channels * x.dtype.itemsize


def _project(layer: Callable[[Array], Array], x: Array) -> Array:
  """Returns `layer(x)`, marked as a product that the backward pass may keep."""
  return checkpoint_name(layer(x), _PRODUCT)


class _Block(nnx.Module):
  def __init__(self, config: TransformerConfig, rngs: nnx.Rngs, dtype: DTypeLike):
    self.swin_norm = config.swin_norm
    self.input_layernorm = _RMSNorm(config, dtype)
    self.self_attn = _Attention(config, rngs, dtype)
    self.post_attention_layernorm = _RMSNorm(config, dtype)
    self.mlp = _Mlp(config, rngs, dtype)

  def __call__(
    self,
    x: Hidden,
    rotation: Rotation,
    attend: Callable[..., Heads],
    skip: int,
    chunking: _Chunking,
  ) -> Hidden:
    # Computing the queries, keys and values again going backward saves a third of the memory.
    policy = jax.checkpoint_policies.save_only_these_names(flash_attention.OUTPUTS)

    @functools.partial(jax.checkpoint, policy=policy)
    def attend_in_chunks(x: Hidden) -> Heads:
      q, k, v = _apply_in_chunks(_Block._before_attention, self, x, rotation)
      return attend(q[:, skip:], k, v)

    if chunking.before_attention:
      heads = attend_in_chunks(x)
    else:
      heads = attend(*self._before_attention(x, rotation, skip))
    if self.self_attn.turns_values:
      cos, sin, *_ = rotation
      heads = rotate(heads, cos[:, skip:], -sin[:, skip:])
    if chunking.after_attention:
      return _apply_in_chunks(_Block._after_attention, self, x[:, skip:], heads)
    return self._after_attention(x[:, skip:], heads)

  def _before_attention(
    self, x: Hidden, rotation: Rotation, skip: int = 0
  ) -> tuple[Heads, Heads, Heads]:
    """Returns the queries, keys and values of the block's input."""
    return self.self_attn.qkv(x if self.swin_norm else self.input_layernorm(x), rotation, skip)

  def _after_attention(self, x: Hidden, heads: Heads) -> Hidden:
    """Adds attention's output and then the MLP's to the residual stream."""
    attended = _project(self.self_attn.o_proj, heads.reshape(*x.shape[:2], -1))
    if self.swin_norm:
      x += self.input_layernorm(attended)
      return x + self.post_attention_layernorm(self.mlp(x))
    x += attended
    return x + self.mlp(self.post_attention_layernorm(x))


class _Attention(nnx.Module):
  def __init__(self, config: TransformerConfig, rngs: nnx.Rngs, dtype: DTypeLike):
    self.head_dim, self.turns_values = config.head_dim, config.turns_values
    width, biased = config.hidden_size, config.family.biased
    queries = config.num_attention_heads * config.head_dim
    keys = config.num_key_value_heads * config.head_dim
    self.q_proj = _linear(rngs, dtype, "q_proj" in biased, embed=width, heads=queries)
    self.k_proj = _linear(rngs, dtype, "k_proj" in biased, embed=width, heads=keys)
    self.v_proj = _linear(rngs, dtype, "v_proj" in biased, embed=width, heads=keys)
    self.o_proj = _linear(rngs, dtype, "o_proj" in biased, heads=queries, embed=width)
    self.q_norm = _qk_norm(config, config.num_attention_heads, dtype)
    self.k_norm = _qk_norm(config, config.num_key_value_heads, dtype)

  def qkv(self, x: Hidden, rotation: Rotation, skip: int) -> tuple[Heads, Heads, Heads]:
    """Returns the queries, keys and values. The first `skip` tokens get no query."""

    def split(y: Hidden) -> Heads:
      return y.reshape(*y.shape[:2], -1, self.head_dim)

    cos, sin, *key_rotation = rotation
    q, k = split(_project(self.q_proj, x[:, skip:])), split(_project(self.k_proj, x))
    q = rotate(self.q_norm(q), cos[:, skip:], sin[:, skip:])
    k, v = rotate(self.k_norm(k), *key_rotation), split(_project(self.v_proj, x))
    return q, k, rotate(v, *key_rotation) if self.turns_values else v


def _qk_norm(config: TransformerConfig, heads: int, dtype: DTypeLike) -> Callable[[Heads], Heads]:
  """Returns the family's norm for the queries, or the keys, of so many heads."""
  if config.family.qk_norm == "layer":
    return _HeadNorm(heads, config.head_dim, dtype)
  if config.family.qk_norm == "rms":
    return _RMSNorm(config, dtype, config.head_dim)
  return nnx.identity


class _HeadNorm(nnx.Module):
  """LayerNorm over each head's channels, with a scale and a bias for every head."""

  def __init__(self, heads: int, head_dim: int, dtype: DTypeLike):
    self.scale = nnx.Param(jnp.ones((heads, head_dim), dtype), axes=("heads", None))
    self.bias = nnx.Param(jnp.zeros((heads, head_dim), dtype), axes=("heads", None))

  def __call__(self, x: Heads) -> Heads:
    wide = x.astype(jnp.float32)
    centred = wide - hardware.current_profile().spread(_row_means(wide), wide)
    normed = _rms_normalize(centred, _QK_NORM_EPS).astype(x.dtype)
    return normed * self.scale[...] + self.bias[...]


class _RMSNorm(nnx.Module):
  def __init__(self, config: TransformerConfig, dtype: DTypeLike, channels: int = 0):
    self.epsilon = config.rms_norm_eps
    self.scale = nnx.Param(jnp.ones(channels or config.hidden_size, dtype), axes=(None,))

  def __call__(self, x: Hidden) -> Hidden:
    normed = _rms_normalize(x.astype(jnp.float32), self.epsilon) * self.scale[...]
    return normed.astype(jnp.result_type(x, self.scale[...]))


def _rms_normalize(x: Array, epsilon: float) -> Array:
  return x * hardware.current_profile().spread(jax.lax.rsqrt(_row_means(x * x) + epsilon), x)


def _row_means(x: Array) -> Array:
  return hardware.current_profile().row_sums(x) / x.shape[-1]


class _Mlp(nnx.Module):
  def __init__(self, config: TransformerConfig, rngs: nnx.Rngs, dtype: DTypeLike):
    width, inner = config.hidden_size, config.intermediate_size
    biased = config.family.biased
    self.gate_proj = _linear(rngs, dtype, "gate_proj" in biased, embed=width, mlp=inner)
    self.up_proj = _linear(rngs, dtype, "up_proj" in biased, embed=width, mlp=inner)
    self.down_proj = _linear(rngs, dtype, "down_proj" in biased, mlp=inner, embed=width)

  def __call__(self, x: Hidden) -> Hidden:
    return self.down_proj(jax.nn.silu(_project(self.gate_proj, x)) * _project(self.up_proj, x))


def rotate(x: Heads, cos: Array, sin: Array) -> Heads:
  """Applies RoPE in Hugging Face's order, which pairs channel i with channel i + C/2."""
  first, second = jnp.split(x, 2, axis=-1)
  rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
  return rotated.astype(x.dtype)


def _linear(rngs: nnx.Rngs, dtype: DTypeLike, has_bias: bool = False, **sizes: int) -> nnx.Linear:
  """Returns a linear layer, given the input's logical axis and size and then the output's."""
  size_in, size_out = sizes.values()
  return nnx.Linear(
    size_in,
    size_out,
    use_bias=has_bias,
    dot_general=hardware.linear,
    kernel_metadata={"axes": tuple(sizes)},
    bias_metadata={"axes": tuple(sizes)[1:]},
    param_dtype=dtype,
    rngs=rngs,
  )


# The steps of a block that treat each token alone can go a chunk at a time (Liu and Abbeel, 2023).
# The backward pass computes each chunk again. On a CPU, that is faster than keeping its results.


def _choose_chunking(length: int, is_rematerialized: bool) -> _Chunking:
  """Returns the steps of a block that should be chunked for a row of this length.

  A block that is computed again anyway saves most of its MLP's memory at no further cost.
  """
  profile = hardware.current_profile()
  if length > profile.long_row:
    return _Chunking(before_attention=True, after_attention=True)
  # Chunks need whole weights, and the `tensor` axis divides the MLP's memory already.
  is_split = jax.sharding.get_abstract_mesh().shape.get("tensor", 1) > 1
  return _Chunking(after_attention=is_rematerialized and length > _LONG_ROW and not is_split)


def _apply_in_chunks(method: Callable[..., Any], module: nnx.Module, *inputs: Any) -> Any:
  """Returns `method(module, *inputs)`, a chunk of tokens at a time. Arrays start with [B, T]."""
  rows, length = inputs[0].shape[:2]
  fewest = math.ceil(length / hardware.current_profile().token_chunk)
  count = next((n for n in range(fewest, 2 * fewest) if length % n == 0), fewest)
  graph, weights = nnx.split(module)

  def cut(x: jax.Array) -> jax.Array:
    padded = jnp.pad(x, [(0, 0), (0, -length % count), *[(0, 0)] * (x.ndim - 2)])
    return padded.reshape(len(x) * count, 1, -1, *x.shape[2:])

  def join(x: jax.Array) -> jax.Array:
    return x.reshape(len(x) // count, -1, *x.shape[3:])[:, :length]

  def on_local_rows(inputs: Any, numbers: jax.Array, weights: nnx.State) -> Any:
    @jax.checkpoint
    def chunk(pair: Any) -> Any:
      arguments, number = pair
      return method(ops.fold_in_dropout(nnx.merge(graph, weights), number), *arguments)

    return jax.tree.map(join, jax.lax.map(chunk, (jax.tree.map(cut, inputs), numbers.ravel())))

  # Each device works alone, so that the weights' gradients are not summed after every chunk.
  numbers = jnp.arange(rows * count, dtype=jnp.uint32).reshape(rows, count)
  return sharding.on_each_device(
    on_local_rows, (inputs, numbers, weights), [("batch",), ("batch",), ()]
  )
