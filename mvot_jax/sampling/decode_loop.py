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
from mvot_jax.sampling import packed_pass
from mvot_jax.sampling.choice import FREE, chosen_log_probs, sample_tokens
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.kv_cache import Cache, CachedAttention, CacheSpec, form_for_pass
from mvot_jax.sampling.speculative import (
  DecodeState,
  Values,
  advance,
  best_width,
  keep_drawn,
  pack_state,
  pass_widths,
  unpack_state,
)
from mvot_jax.tokenizers.vocabulary import CODE, TEXT, Grammar

_FEW_WEIGHTS = 2**20
_LEAST_PACKED_SEQUENCES = 8  # With fewer, a plain pass is as good as a packed one.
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
  # What a sampler has computed from the weights, for the next one of its class.
  derived: dict[type, Any] = dataclasses.field(default_factory=dict, init=False, compare=False)

  @property
  def cache_spec(self) -> CacheSpec:
    """The shape and the sharding of this model's KV cache."""
    return CacheSpec(self.config, self.mesh, self.dtype)

  @functools.cached_property
  def is_tiny(self) -> bool:
    """True if the host's work on a token takes as long as the device's."""
    return sum(x.size for x in self.weights) < _FEW_WEIGHTS

  def packs_passes(self, config: DecodeConfig, sequences: int) -> bool:
    """Returns whether so many sequences are decoded in packed passes, and not in plain ones."""
    is_large = _is_worth_packing(self.mesh, self.weights)
    is_whole = sharding.batch_shards(self.mesh) == 1 and not config.guidance
    return is_large and is_whole and sequences >= _LEAST_PACKED_SEQUENCES


def sampling_weights(network: Network, rows: int) -> ShardedWeights:
  """Returns a network's weights sharded for sampling. The result is cached on the network.

  A network that has no mesh yet gets a data-parallel mesh for a batch of `rows`.
  """
  if jax.default_backend() == "cpu" and jax.process_count() == 1:
    rows = math.gcd(rows, max(1, jax.device_count() // 2))  # The rollouts need a core too.
  mesh = sampling_mesh(network) or sharding.make_mesh(sharding.data_parallel(rows))
  if mesh.size == sharding.batch_shards(mesh) and _is_worth_packing(mesh, network):
    mesh = sharding.make_mesh("data=1")  # A CPU gains more from packed passes than from shards.
  if mesh not in network.derived:
    network.derived[mesh] = place_weights(network.transformer(), mesh)
  return network.derived[mesh]


def _is_worth_packing(mesh: jax.sharding.Mesh, weights: Any) -> bool:
  """Returns whether a pytree of weights is large enough to gain from packed passes on a mesh."""
  count = sum(x.size for x in jax.tree.leaves(weights))
  return count >= hardware.mesh_profile(mesh).packed_weights and jax.process_count() == 1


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
_PACKED_LOGIT_TOKENS = 32  # The same, for a packed pass, in which few tokens need all the logits.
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
  has_canvas: bool
  temperature: float
  top_p: float
  is_guided: bool
  is_tiny: bool
  is_packed: bool


def make_loop(
  model: ShardedWeights, grammar: Grammar, config: DecodeConfig, sequences: int
) -> Loop:
  """Returns the settings of the loop that decodes this many sequences at once."""
  profile = hardware.mesh_profile(model.mesh)
  drafts = config.decoding == "draft" or grammar.has_canvas  # Either makes many choices in a pass.
  is_brief = sequences == 1 and model.is_tiny and not grammar.has_canvas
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
    has_canvas=grammar.has_canvas,
    temperature=config.temperature,
    top_p=config.top_p,
    is_guided=bool(config.guidance),
    is_tiny=model.is_tiny,
    is_packed=model.packs_passes(config, sequences),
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
  """Runs passes, each of the best shape, until enough rows have finished to be given new work."""
  state = unpack_state(packed_state, vectors)
  min_active = jnp.sum(state.is_active) * (1 - _WAITING_SHARE)

  def should_continue(carry: _Carry) -> Array:
    return jnp.sum(carry[1].is_active) > min_active

  passes: dict[int, Callable[[_Carry], _Carry]]
  arguments = loop, weights, tables
  if loop.is_packed:
    shapes = packed_pass.pass_shapes(len(state.cached), loop.widths[-1])
    passes = dict(enumerate(functools.partial(_packed_pass, *arguments, x) for x in shapes))
    choose_pass = functools.partial(packed_pass.best_shape, shapes=shapes)
  else:
    passes = {width: functools.partial(_plain_pass, *arguments, width) for width in loop.widths}
    choose_pass = functools.partial(best_width, widths=loop.widths, overhead=loop.overhead)

  def is_best(name: int, carry: _Carry) -> Array:
    return should_continue(carry) & (choose_pass(carry[1]) == name)

  def run_each_shape(carry: _Carry) -> _Carry:
    # Each shape has a loop of its own, because `lax.switch` may copy the cache.
    for name in reversed(passes):
      carry = jax.lax.while_loop(functools.partial(is_best, name), passes[name], carry)
    return carry

  with hardware.exact_products(loop.dtype):  # This keeps rounding from depending on the width.
    cache, state = jax.lax.while_loop(should_continue, run_each_shape, (cache, state))
  return cache, pack_state(state)


def _plain_pass(
  loop: Loop, weights: Sequence[Array], tables: _Tables, width: int, carry: _Carry
) -> _Carry:
  """Runs the model on each row's next `width` uncached tokens, and commits what it accepts."""
  cache, state = carry
  transformer = loop.skeleton.with_weights(weights)
  slots = jnp.asarray(state.cached[:, None] + jnp.arange(width))
  tokens = jnp.take_along_axis(state.tokens, slots, axis=1, mode="clip")
  positions, window = transformer.config.positions_and_window(jnp.asarray(state.tokens), slots)
  vectors, is_active = state.vectors, jnp.asarray(state.is_active)
  if loop.is_guided:  # Each row is followed by its unconditional copy, so both are on one device.
    candidates = tables[0]
    wordless = jnp.where(candidates[TEXT, tokens] & (tokens != loop.stop), loop.pad, tokens)
    tokens = jnp.stack([tokens, wordless], axis=1).reshape(-1, width)
    shared = slots, vectors, positions, window, is_active
    slots, vectors, positions, window, is_active = jax.tree.map(lambda x: x.repeat(2, 0), shared)
  form = form_for_pass(loop.profile.cache_form, is_active, state.tokens.shape[1])
  attend = CachedAttention(form, cache, slots, window)
  hidden = transformer.hidden(tokens, positions, attend, scan=False, vectors=vectors)
  state = _with_latest_hidden(state, hidden[::2] if loop.is_guided else hidden)
  choose_next = functools.partial(_choose_next, loop, transformer, tables, state)
  # With few tokens, a loop over chunks would cost more than it saves.
  is_narrow = loop.drafts and len(state.cached) * width <= _FEW_TOKENS
  if loop.is_tiny or width == 1 or is_narrow:
    choices = choose_next(hidden, jnp.arange(width)[None])
  else:
    choices = _choose_in_chunks(loop, choose_next, state, hidden)
  return attend.cache, _commit(loop, state, choices)


def _packed_pass(
  loop: Loop, weights: Sequence[Array], tables: _Tables, shape: packed_pass.PassShape, carry: _Carry
) -> _Carry:
  """Runs the model on the tokens that gain the most, and commits what it accepts."""
  cache, state = carry
  transformer = loop.skeleton.with_weights(weights)
  cache, hidden, reach = packed_pass.read_tokens(transformer, cache, state, shape)
  state = _with_latest_hidden(state, hidden)
  if not loop.drafts:  # Only the first new choice will be committed.
    reach = jnp.minimum(reach, state.committed - state.cached)
  reach = jnp.minimum(reach, jnp.maximum(state.draft_end - 1, state.committed) - state.cached)
  choices = _choose_where_needed(loop, transformer, tables, state, hidden, reach)
  return cache, _commit(loop, state, choices, reach)


def _commit(
  loop: Loop, state: DecodeState, choices: _Choices, reach: Int[Array, " B"] | None = None
) -> DecodeState:
  """Returns the state after a pass that made these choices."""
  after = advance(state, *choices, loop.stop, loop.drafts, reach)
  return keep_drawn(state, after, choices[0]) if loop.has_canvas else after


def _with_latest_hidden(state: DecodeState, hidden: Float[Array, "B T D"]) -> DecodeState:
  """Returns the state with each row's hidden state at its last committed token, if it keeps any."""
  if state.hidden is None:
    return state
  # A row is active until the pass that reads its last token.
  last = jnp.clip(state.committed - 1 - state.cached, 0, hidden.shape[1] - 1)
  latest = hidden[jnp.arange(len(last)), last].astype(jnp.float32)
  return state._replace(hidden=jnp.where(state.is_active[:, None], latest, state.hidden))


def _choose_next(
  loop: Loop,
  transformer: Transformer,
  tables: _Tables,
  state: DecodeState,
  hidden: Float[Array, "sequences T D"],
  offsets: Int[Array, "#B T"],
) -> _Choices:
  """Chooses the tokens that follow those at `offsets` in the pass, whose states are `hidden`."""
  _, kinds, guidance = tables
  grammar_states = _grammar_states(state, offsets, len(kinds))
  logits = transformer.logits(hidden)
  if loop.is_guided:
    conditional, unconditional = logits.reshape(-1, 2, *logits.shape[1:]).swapaxes(0, 1)
    scale = guidance * (kinds[grammar_states] == CODE)[..., None]
    logits = conditional + scale * (conditional - unconditional)
  keys, forced = jnp.asarray(state.keys), _forced_tokens(state, offsets)
  return _choose_allowed(loop, tables, logits, keys, grammar_states, forced)


def _forced_tokens(state: DecodeState, offsets: Int[Array, "#B T"]) -> Int[Array, "B T"]:
  """Returns the token that must follow each offset in a pass, or `FREE` where any may."""
  positions = offsets + 1 + state.cached[:, None]
  given = jnp.take_along_axis(state.first_draft, positions, axis=1, mode="clip")
  return jnp.where(positions < state.forced_end[:, None], given, FREE)


def _grammar_states(state: DecodeState, offsets: Int[Array, "#B T"], count: int) -> Array:
  """Returns the grammar's state for the token after each offset in a pass, among `count` states."""
  return jnp.clip(offsets + 1 + (state.cached + state.grammar_offset)[:, None], 0, count - 1)


def _choose_allowed(
  loop: Loop,
  tables: _Tables,
  logits: Float[Array, "B T N"],
  keys: UInt32[Array, "B 2"],
  grammar_states: Int[Array, "B T"],
  forced: Int[Array, "B T"] | None = None,
) -> _Choices:
  """Chooses among the tokens that the grammar allows, given the logits of the last N tokens."""
  candidates, kinds, _ = tables
  first = candidates.shape[1] - logits.shape[-1]
  is_allowed = candidates[:, first:][kinds[grammar_states]]
  logits = loop.profile.materialize(jnp.where(is_allowed, logits, -jnp.inf))
  chosen = sample_tokens(logits, keys, grammar_states, loop.temperature, loop.top_p)
  if forced is not None:
    chosen = jnp.where(forced == FREE, chosen, forced - first)
  plain = tempered = chosen_log_probs(chosen, logits)
  if loop.temperature not in (0, 1):
    tempered = chosen_log_probs(chosen, logits / loop.temperature)
  chosen += first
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
    return _set_choices(choices, jnp.arange(count)[:, None], offsets, chosen, log_probs)

  empty = jnp.zeros((count, width), jnp.int32), jnp.zeros((2, count, width), jnp.float32)
  return jax.lax.fori_loop(0, -(-needed // size), add_chunk, empty)


def _choose_where_needed(
  loop: Loop,
  transformer: Transformer,
  tables: _Tables,
  state: DecodeState,
  hidden: Float[Array, "B T D"],
  reach: Int[Array, " B"],
) -> _Choices:
  """Chooses tokens from each row's last committed token up to its `reach`, gathered into chunks.

  A language model's frames are spelled in its new tokens, so those need no logits of text. They
  still get them at a temperature, where the random choice depends on the number of logits.
  """
  (count, width, _), kinds, keys = hidden.shape, tables[1], jnp.asarray(state.keys)
  offsets = jnp.arange(width)[None]
  grammar_states, forced = (
    _grammar_states(state, offsets, len(kinds)),
    _forced_tokens(state, offsets),
  )
  is_needed = (offsets >= (state.committed - 1 - state.cached)[:, None]) & (
    offsets < reach[:, None]
  )
  choices = jnp.zeros((count, width), jnp.int32), jnp.zeros((2, count, width), jnp.float32)
  if transformer.config.new_tokens and not loop.temperature:
    new_logits = transformer.new_tokens_head()(hidden)
    choices = _choose_allowed(loop, tables, new_logits, keys, grammar_states)
    is_needed &= kinds[grammar_states] == TEXT
  size = min(_PACKED_LOGIT_TOKENS, count * width)
  padded = count * width + -(count * width) % size
  rows, columns = jnp.nonzero(is_needed, size=padded, fill_value=(count, 0))

  def add_chunk(number: Array, choices: _Choices) -> _Choices:
    row, at = (jax.lax.dynamic_slice_in_dim(x, number * size, size) for x in (rows, columns))
    logits = transformer.logits(hidden[row, at])[:, None]
    chosen, log_probs = _choose_allowed(
      loop, tables, logits, keys[row], grammar_states[row, at, None], forced[row, at, None]
    )
    return _set_choices(choices, row, at, chosen[:, 0], log_probs[..., 0])

  return jax.lax.fori_loop(0, -(-is_needed.sum() // size), add_chunk, choices)


def _set_choices(
  choices: _Choices, rows: Array, offsets: Array, chosen: Array, log_probs: Array
) -> _Choices:
  """Returns a pass's choices with some filled in. Those at places outside the pass are dropped."""
  return (
    choices[0].at[rows, offsets].set(chosen, mode="drop"),
    choices[1].at[:, rows, offsets].set(log_probs, mode="drop"),
  )
