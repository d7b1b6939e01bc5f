"""The loop of forward passes, as one program that stays on the device, and the weights it reads."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import einops
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int, UInt32

from mvot_jax.model import hardware, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import Transformer
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.kv_cache import FORMS, Cache, CachedAttention, CacheSpec
from mvot_jax.sampling.speculative import (
  DecodeState,
  Values,
  advance,
  best_width,
  pack_state,
  pass_widths,
  unpack_state,
)
from mvot_jax.tokenizers.vocabulary import CODE, TEXT, Grammar

_FEW_WEIGHTS = 2**20
_PANEL = 256  # In outputs. Narrower panels are slow for more than one token.


@dataclasses.dataclass(frozen=True)
class Skeleton:
  """A transformer without its weights. Equal ones share compiled programs."""

  graph: nnx.GraphDef[Transformer]
  tree: jax.tree_util.PyTreeDef

  def __hash__(self) -> int:
    return hash(self.tree.num_leaves)  # Hashing the graph takes longer than several passes.

  def with_weights(self, weights: Sequence[jax.Array]) -> Transformer:
    """Returns the transformer with this flat list of weights in it."""
    return nnx.merge(self.graph, jax.tree.unflatten(self.tree, weights))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedWeights:
  """A transformer's weights on the devices, sharded for sampling.

  The weights are a flat list, since flattening a module costs as much as many small passes.
  """

  skeleton: Skeleton
  weights: Sequence[jax.Array]
  mesh: jax.sharding.Mesh
  config: TransformerConfig
  dtype: np.dtype

  @property
  def cache_spec(self) -> CacheSpec:
    """The shape and the sharding of this model's KV cache."""
    return CacheSpec(self.config, self.mesh, self.dtype)

  @functools.cached_property
  def is_tiny(self) -> bool:
    """True if the host's work on a token takes as long as the device's."""
    return sum(x.size for x in self.weights) < _FEW_WEIGHTS


def sampling_weights(network: Network, rows: int) -> ShardedWeights:
  """Returns a network's weights sharded for sampling. The result is cached on the network.

  A network that has no mesh yet gets a data-parallel mesh for a batch of `rows`.
  """
  if jax.default_backend() == "cpu" and jax.process_count() == 1:
    rows = math.gcd(rows, max(1, jax.device_count() // 2))  # The rollouts need a core too.
  mesh = sampling_mesh(network) or sharding.make_mesh(sharding.data_parallel(rows))
  if mesh not in network.derived:
    network.derived[mesh] = place_weights(network.transformer(), mesh)
  return network.derived[mesh]


def sampling_mesh(network: Network) -> jax.sharding.Mesh | None:
  """Returns the network's mesh without FSDP, for decoding, or None if it has no mesh."""
  if network.mesh is None:
    return None
  return sharding.without_fsdp(network.mesh, network.config.num_key_value_heads)


def place_weights(transformer: Transformer, mesh: jax.sharding.Mesh) -> ShardedWeights:
  """Shards a transformer's weights over a mesh for sampling. It also takes abstract shapes."""
  sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(nnx.state(transformer))]
  if sum(sizes) in hardware.mesh_profile(mesh).panelled_bytes:
    transformer = _cut_into_panels(transformer)
  graph, params = nnx.split(transformer)
  dtype = transformer.embed_tokens.embedding.dtype
  if "lm_head" in params:  # It is trained in float32, and is cast here and not in every pass.
    params["lm_head"] = jax.tree.map(functools.partial(_cast, dtype), params["lm_head"])
  weights, tree = jax.tree.flatten(sharding.place(params, mesh))
  return ShardedWeights(
    skeleton=Skeleton(graph, tree),
    weights=weights,
    mesh=mesh,
    config=transformer.config,
    dtype=dtype,
  )


def _cast(dtype: np.dtype, weight: Any) -> Any:
  if isinstance(weight, jax.ShapeDtypeStruct):
    return jax.ShapeDtypeStruct(weight.shape, dtype)
  return weight if weight.dtype == dtype else weight.astype(dtype)


class _PanelLinear(nnx.Module):
  """A linear layer cut into panels of a few outputs, which a CPU reads from memory in order."""

  def __init__(self, linear: nnx.Linear):
    # Stacked layers have a leading axis, which is sliced off before a layer is called.
    cut = functools.partial(einops.rearrange, pattern="... i (n p) -> ... n i p", p=_PANEL)
    kernel = linear.kernel.get_value()
    panels = cut(kernel) if isinstance(kernel, jax.Array) else jax.eval_shape(cut, kernel)
    self.kernel = nnx.Param(panels, axes=(*linear.kernel.axes[::-1], None))
    self.bias = nnx.data(linear.bias)

  def __call__(self, x: jax.Array) -> jax.Array:
    tokens, panels = x.reshape(-1, x.shape[-1]), self.kernel[...]
    outputs = jnp.broadcast_to(tokens, (len(panels), *tokens.shape)) @ panels
    outputs = outputs.swapaxes(0, 1).reshape(*x.shape[:-1], -1)
    return outputs if self.bias is None else outputs + self.bias[...]


def _cut_into_panels(transformer: Transformer) -> Transformer:
  def cut(_: object, node: nnx.Module) -> nnx.Module:
    fits = isinstance(node, nnx.Linear) and node.kernel.shape[-1] % _PANEL == 0
    return _PanelLinear(node) if fits else node  # type: ignore[arg-type]

  return nnx.recursive_map(cut, transformer)


_WAITING_SHARE = 0.25  # The loop returns for new work once this share of its rows has finished.
_MAX_LOGIT_TOKENS = 512  # The most tokens whose logits are computed at once, over all rows.
_FEW_TOKENS = 32

_Carry = tuple[Cache, DecodeState]
_Choices = tuple[Int[Array, "B T"], Float[Array, "2 B T"]]  # Tokens, and log probabilities.
_Tables = Sequence[Array]  # A grammar's candidates and kinds, and the scale of guidance.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
  """The settings that the compiled loop depends on, other than the shapes of its arguments."""

  skeleton: Skeleton
  dtype: np.dtype
  profile: hardware.DeviceProfile
  cache_layout: jax.sharding.NamedSharding
  widths: tuple[int, ...]
  overhead: int
  stop: int
  other_stops: tuple[int, ...]
  pad: int
  drafts: bool
  temperature: float
  top_p: float
  is_guided: bool
  is_tiny: bool


def make_loop(
  model: ShardedWeights, grammar: Grammar, config: DecodeConfig, sequences: int
) -> Loop:
  """Returns the settings of the loop that decodes this many sequences at once."""
  profile = hardware.mesh_profile(model.mesh)
  drafts = config.decoding == "draft"
  is_brief = sequences == 1 and model.is_tiny
  return Loop(
    skeleton=model.skeleton,
    dtype=model.dtype,
    profile=profile,
    cache_layout=model.cache_spec.layout(sequences),
    widths=pass_widths(len(grammar.largest_frame) - len(grammar.words), drafts, is_brief),
    overhead=profile.pass_cost * sharding.batch_shards(model.mesh),
    stop=grammar.stop,
    other_stops=grammar.other_stops,
    pad=grammar.pad,
    drafts=drafts,
    temperature=config.temperature,
    top_p=config.top_p,
    is_guided=bool(config.guidance),
    is_tiny=model.is_tiny,
  )


@functools.lru_cache(maxsize=32)
def jit_loop(loop: Loop) -> jax.stages.Wrapped:
  """Returns the jitted decoding loop.

  It takes the weights, the tables, the cache, and the packed state with its vectors. It returns the
  cache and the packed state.
  """
  mesh: Any = loop.cache_layout.mesh
  replicated = sharding.named_sharding(mesh, ())
  options = dict(loop.profile.compiler_options)
  if loop.is_tiny:
    options |= loop.profile.tiny_decoding_options
  return jax.jit(
    functools.partial(_run_loop, loop),
    donate_argnums=2,
    out_shardings=(loop.cache_layout, replicated),
    compiler_options=options,
  )


def _run_loop(
  loop: Loop,
  weights: Sequence[Array],
  tables: _Tables,
  cache: Cache,
  packed_state: Array,
  vectors: Array | None = None,
) -> tuple[Cache, Values]:
  """Runs passes, each at the best width, until enough rows have finished to be given new work."""
  state = unpack_state(packed_state, vectors)
  min_active = jnp.sum(state.is_active) * (1 - _WAITING_SHARE)

  def should_continue(carry: _Carry) -> Array:
    return jnp.sum(carry[1].is_active) > min_active

  def is_best_width(width: int, carry: _Carry) -> Array:
    return should_continue(carry) & (best_width(carry[1], loop.widths, loop.overhead) == width)

  def run_each_width(carry: _Carry) -> _Carry:
    # Each width has a loop of its own, because `lax.switch` may copy the cache.
    for width in reversed(loop.widths):
      one_pass = functools.partial(_forward_pass, loop, weights, tables, width)
      carry = jax.lax.while_loop(functools.partial(is_best_width, width), one_pass, carry)
    return carry

  with hardware.exact_products(loop.dtype):  # This keeps rounding from depending on the width.
    cache, state = jax.lax.while_loop(should_continue, run_each_width, (cache, state))
  return cache, pack_state(state)


def _forward_pass(
  loop: Loop, weights: Sequence[Array], tables: _Tables, width: int, carry: _Carry
) -> _Carry:
  """Runs the model on each row's next `width` uncached tokens, and commits what it accepts."""
  cache, state = carry
  transformer = loop.skeleton.with_weights(weights)
  slots = jnp.asarray(state.cached[:, None] + jnp.arange(width))
  tokens = jnp.take_along_axis(state.tokens, slots, axis=1, mode="clip")
  positions, window = transformer.config.positions_and_window(jnp.asarray(state.tokens), slots)
  vectors = state.vectors
  if loop.is_guided:  # Each row is followed by its unconditional copy, so both are on one device.
    candidates = tables[0]
    wordless = jnp.where(candidates[TEXT, tokens] & (tokens != loop.stop), loop.pad, tokens)
    tokens = jnp.stack([tokens, wordless], axis=1).reshape(-1, width)
    shared = slots, vectors, positions, window
    slots, vectors, positions, window = jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), shared)
  attend = CachedAttention(FORMS[loop.profile.cache_form], cache, slots, window)
  hidden = transformer.hidden(tokens, positions, attend, scan=False, vectors=vectors)
  if state.hidden is not None:  # A row is active until the pass that reads its last token.
    last = jnp.clip(state.committed - 1 - state.cached, 0, width - 1)
    conditional = hidden[::2] if loop.is_guided else hidden
    latest = conditional[jnp.arange(len(last)), last].astype(jnp.float32)
    state = state._replace(hidden=jnp.where(state.is_active[:, None], latest, state.hidden))
  choose_next = functools.partial(_choose_next, loop, transformer, tables, state)
  # With few tokens, a loop over chunks would cost more than it saves.
  is_narrow = loop.drafts and len(state.cached) * width <= _FEW_TOKENS
  if loop.is_tiny or width == 1 or is_narrow:
    choices = choose_next(hidden, jnp.arange(width)[None])
  else:
    choices = _choose_in_chunks(loop, choose_next, state, hidden)
  return attend.cache, advance(state, *choices, loop.stop, loop.drafts)


def _choose_next(
  loop: Loop,
  transformer: Transformer,
  tables: _Tables,
  state: DecodeState,
  hidden: Float[Array, "sequences T D"],
  offsets: Int[Array, "#B T"],
) -> _Choices:
  """Chooses the tokens that follow those at `offsets` in the pass, whose states are `hidden`."""
  candidates, kinds, guidance = tables
  grammar_states = offsets + 1 + (state.cached + state.grammar_offset)[:, None]
  grammar_states = jnp.clip(grammar_states, 0, len(kinds) - 1)
  logits = transformer.logits(hidden)
  if loop.is_guided:
    conditional, unconditional = logits.reshape(-1, 2, *logits.shape[1:]).swapaxes(0, 1)
    scale = guidance * (kinds[grammar_states] == CODE)[..., None]
    logits = conditional + scale * (conditional - unconditional)
  logits = loop.profile.materialize(jnp.where(candidates[kinds[grammar_states]], logits, -jnp.inf))
  keys = jnp.asarray(state.keys)
  chosen = sample_tokens(logits, keys, grammar_states, loop.temperature, loop.top_p)
  plain = tempered = chosen_log_probs(chosen, logits)
  if loop.temperature not in (0, 1):
    tempered = chosen_log_probs(chosen, logits / loop.temperature)
  for other in loop.other_stops:
    chosen = jnp.where(chosen == other, loop.stop, chosen)
  return chosen, jnp.stack([plain, tempered])


def _choose_in_chunks(
  loop: Loop,
  choose_next: Callable[[Array, Array], _Choices],
  state: DecodeState,
  hidden: Float[Array, "sequences T D"],
) -> _Choices:
  """Chooses tokens in chunks from each row's last committed token on, skipping the prefill."""
  count, width = len(state.cached), hidden.shape[1]
  first = state.committed - 1 - state.cached
  wanted = jnp.minimum(width - first, state.limit - state.committed if loop.drafts else 1)
  needed = jnp.max(wanted * state.is_active)
  size = min(width, max(1, _MAX_LOGIT_TOKENS // count)) if loop.drafts else 1

  def add_chunk(number: Array, choices: _Choices) -> _Choices:
    offsets = first[:, None] + number * size + jnp.arange(size)
    at = jnp.repeat(offsets, len(hidden) // count, axis=0)[..., None]
    chosen, log_probs = choose_next(jnp.take_along_axis(hidden, at, axis=1, mode="clip"), offsets)
    row = jnp.arange(count)[:, None]
    return (
      choices[0].at[row, offsets].set(chosen, mode="drop"),
      choices[1].at[:, row, offsets].set(log_probs, mode="drop"),
    )

  empty = jnp.zeros((count, width), jnp.int32), jnp.zeros((2, count, width), jnp.float32)
  return jax.lax.fori_loop(0, -(-needed // size), add_chunk, empty)


# From logits to tokens.


def sample_tokens(
  logits: Float[Array, "B T V"],
  keys: UInt32[Array, "B 2"],
  counters: Int[Array, "B T"],
  temperature: float,
  top_p: float,
) -> Int[Array, "B T"]:
  """Chooses a token from each row of logits: the likeliest at temperature 0, or else at random.

  Each counter gives its own random key, so a token does not depend on the pass that chose it.
  """
  if not temperature:
    return hardware.current_profile().argmax(logits)
  logits = (logits - logits.max(axis=-1, keepdims=True)) / temperature
  if top_p < 1:
    logits = _keep_nucleus(logits, top_p)

  def sample_token(key: Array, counter: Array, logits: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.categorical(jax.random.fold_in(key, counter), logits)

  return jax.vmap(jax.vmap(sample_token, (None, 0, 0)))(keys, counters, logits)


def chosen_log_probs(
  chosen: Int[Array, "B T"], logits: Float[Array, "B T V"]
) -> Float[Array, "B T"]:
  """Returns the log probability of each chosen token."""
  profile = hardware.current_profile()
  shifted = logits - profile.materialize(logits.max(axis=-1, keepdims=True))
  total = profile.row_sums(jnp.exp(shifted))
  return (jnp.take_along_axis(shifted, chosen[..., None], axis=-1) - jnp.log(total))[..., 0]


def _keep_nucleus(logits: Float[Array, "... V"], top_p: float) -> Float[Array, "... V"]:
  """Keeps the fewest tokens that together have probability `top_p` (Holtzman et al., 2020)."""
  ranked = jnp.sort(logits, descending=True)
  probabilities = jax.nn.softmax(ranked)
  is_kept = jnp.cumsum(probabilities, axis=-1) - probabilities < top_p
  threshold = jnp.min(ranked, axis=-1, where=is_kept, initial=jnp.inf, keepdims=True)
  return jnp.where(logits >= threshold, logits, -jnp.inf)
