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
  Rows,
  Values,
  advance,
  best_width,
  ladder,
  packed,
  unpacked,
)
from mvot_jax.tokenizers.grammar import CODE, TEXT, Grammar

_FEW_WEIGHTS = 2**20
_PANEL = 256  # Outputs. Narrower panels are slow for more than one token.


@dataclasses.dataclass(frozen=True)
class Skeleton:
  """A transformer without its weights. Equal ones share compiled programs."""

  graph: nnx.GraphDef[Transformer]
  tree: jax.tree_util.PyTreeDef

  def __hash__(self) -> int:
    return hash(self.tree.num_leaves)  # Hashing the graph takes longer than several passes.

  def filled(self, weights: Sequence[jax.Array]) -> Transformer:
    return nnx.merge(self.graph, jax.tree.unflatten(self.tree, weights))


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShardedWeights:
  """The weights are a flat list, since taking a module apart costs as much as many small passes."""

  skeleton: Skeleton
  weights: Sequence[jax.Array]
  mesh: jax.sharding.Mesh
  config: TransformerConfig
  dtype: np.dtype

  @property
  def cache_spec(self) -> CacheSpec:
    """The size and the layout of this model's KV cache."""
    return CacheSpec(self.config, self.mesh, self.dtype)

  @functools.cached_property
  def is_tiny(self) -> bool:
    """Whether the host's work on a token is as much as the device's."""
    return sum(x.size for x in self.weights) < _FEW_WEIGHTS


def for_sampling(network: Network, rows: int) -> ShardedWeights:
  """A network that has no mesh yet goes to the one that shares out a batch of `rows`."""
  if jax.default_backend() == "cpu" and jax.process_count() == 1:
    rows = math.gcd(rows, max(1, jax.device_count() // 2))  # The rollouts need a core too.
  mesh = sampling_mesh(network) or sharding.make_mesh(sharding.data_parallel(rows))
  if mesh not in network.derived:
    network.derived[mesh] = place(network.transformer(), mesh)
  return network.derived[mesh]


def sampling_mesh(network: Network) -> jax.sharding.Mesh | None:
  """Returns the network's devices, arranged so that a pass need not gather any weight."""
  return network.mesh and sharding.without_fsdp(network.mesh, network.config.num_key_value_heads)


def place(transformer: Transformer, mesh: jax.sharding.Mesh) -> ShardedWeights:
  """Works on shapes as well as on arrays, to compile for devices that are not here."""
  sizes = [x.size * x.dtype.itemsize for x in jax.tree.leaves(nnx.state(transformer))]
  if sum(sizes) in hardware.mesh_profile(mesh).panelled_bytes:
    transformer = _in_panels(transformer)
  graph, params = nnx.split(transformer)
  dtype = transformer.embed_tokens.embedding.dtype
  # A head trains in float32, and each pass would round all of it again.
  params["lm_head"] = jax.tree.map(functools.partial(_rounded, dtype), params["lm_head"])
  weights, tree = jax.tree.flatten(sharding.place(params, mesh))
  return ShardedWeights(
    skeleton=Skeleton(graph, tree),
    weights=weights,
    mesh=mesh,
    config=transformer.config,
    dtype=dtype,
  )


def _rounded(dtype: np.dtype, weight: Any) -> Any:
  if isinstance(weight, jax.ShapeDtypeStruct):
    return jax.ShapeDtypeStruct(weight.shape, dtype)
  return weight if weight.dtype == dtype else weight.astype(dtype)


class _PanelLinear(nnx.Module):
  """Cut into panels of a few outputs, which the CPU's matmul reads from memory in order."""

  def __init__(self, linear: nnx.Linear):
    cut = functools.partial(einops.rearrange, pattern="i (n p) -> n i p", p=_PANEL)
    kernel = linear.kernel.get_value()
    panels = cut(kernel) if isinstance(kernel, jax.Array) else jax.eval_shape(cut, kernel)
    self.kernel = nnx.Param(panels, axes=(*linear.kernel.axes[::-1], None))

  def __call__(self, x: jax.Array) -> jax.Array:
    tokens, panels = x.reshape(-1, x.shape[-1]), self.kernel[...]
    each = jnp.broadcast_to(tokens, (len(panels), *tokens.shape)) @ panels
    return each.swapaxes(0, 1).reshape(*x.shape[:-1], -1)


def _in_panels(transformer: Transformer) -> Transformer:
  def cut(_: object, node: nnx.Module) -> nnx.Module:
    fits = isinstance(node, nnx.Linear) and node.kernel.shape[-1] % _PANEL == 0
    return _PanelLinear(node) if fits else node  # type: ignore[arg-type]

  return nnx.recursive_map(cut, transformer)


# The loop.


_WAITING_SHARE = 0.25  # The loop returns for new work once this share of its rows has finished.
_CHOSEN_TOKENS = 512  # The most whose logits are computed at once, over all rows.
_FEW_TOKENS = 32

_Carry = tuple[Cache, Rows]
_Choices = tuple[Int[Array, "B T"], Float[Array, "2 B T"]]  # As `advance` takes them.
_Tables = Sequence[Array]  # A grammar's candidates and kinds, and the scale of guidance.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loop:
  """All that the compiled program depends on, other than the shapes of its arguments."""

  skeleton: Skeleton
  dtype: np.dtype
  profile: hardware.DeviceProfile
  cache_layout: jax.sharding.NamedSharding
  widths: tuple[int, ...]
  overhead: int
  stop: int
  pad: int
  drafts: bool
  temperature: float
  top_p: float
  is_guided: bool
  is_tiny: bool


def loop_for(model: ShardedWeights, grammar: Grammar, config: DecodeConfig, sequences: int) -> Loop:
  mesh, drafts = model.mesh, config.decoding == "draft"
  is_brief, profile = sequences == 1 and model.is_tiny, hardware.mesh_profile(mesh)
  return Loop(
    skeleton=model.skeleton,
    dtype=model.dtype,
    profile=profile,
    cache_layout=model.cache_spec.layout(sequences),
    widths=ladder(len(grammar.picture) - len(grammar.words), drafts, is_brief),
    overhead=profile.pass_cost * sharding.batch_shards(mesh),
    stop=grammar.stop,
    pad=grammar.pad,
    drafts=drafts,
    temperature=config.temperature,
    top_p=config.top_p,
    is_guided=bool(config.guidance),
    is_tiny=model.is_tiny,
  )


@functools.lru_cache(maxsize=32)
def compiled(loop: Loop) -> jax.stages.Wrapped:
  """It takes the weights, the tables, the cache, and the packed rows with their vectors.

  It returns the cache and the packed rows.
  """
  mesh: Any = loop.cache_layout.mesh
  everywhere, options = sharding.named(mesh, ()), dict(loop.profile.compiler_options)
  if loop.is_tiny:
    options |= loop.profile.tiny_decoding_options
  return jax.jit(
    functools.partial(_run, loop),
    donate_argnums=2,
    out_shardings=(loop.cache_layout, everywhere),
    compiler_options=options,
  )


def _run(
  loop: Loop,
  weights: Sequence[Array],
  tables: _Tables,
  cache: Cache,
  table: Array,
  vectors: Array | None = None,
) -> tuple[Cache, Values]:
  rows = unpacked(table, vectors)
  busy = jnp.sum(rows.is_active) * (1 - _WAITING_SHARE)

  def goes_on(carry: _Carry) -> Array:
    return jnp.sum(carry[1].is_active) > busy

  def suits(width: int, carry: _Carry) -> Array:
    return goes_on(carry) & (best_width(carry[1], loop.widths, loop.overhead) == width)

  def each_width(carry: _Carry) -> _Carry:
    for width in reversed(loop.widths):  # Loops, not a switch, which may copy the cache.
      one_pass = functools.partial(_pass, loop, weights, tables, width)
      carry = jax.lax.while_loop(functools.partial(suits, width), one_pass, carry)
    return carry

  with hardware.exact_products(loop.dtype):  # Or the rounding would depend on the width.
    cache, rows = jax.lax.while_loop(goes_on, each_width, (cache, rows))
  return cache, packed(rows)


def _pass(
  loop: Loop, weights: Sequence[Array], tables: _Tables, width: int, carry: _Carry
) -> _Carry:
  (cache, rows), candidates = carry, tables[0]
  transformer = loop.skeleton.filled(weights)
  positions = jnp.asarray(rows.read[:, None] + jnp.arange(width))
  tokens = jnp.take_along_axis(rows.tokens, positions, axis=1, mode="clip")
  vectors, (at, window) = (
    rows.vectors,
    transformer.config.positions_and_window(jnp.asarray(rows.tokens), positions),
  )
  if loop.is_guided:  # Each row is followed by its twin with no text, so that they share a device.
    wordless = jnp.where(candidates[TEXT, tokens] & (tokens != loop.stop), loop.pad, tokens)
    tokens = jnp.stack([tokens, wordless], axis=1).reshape(-1, width)
    shared = positions, vectors, at, window
    positions, vectors, at, window = jax.tree.map(lambda x: jnp.repeat(x, 2, axis=0), shared)
  attend = CachedAttention(FORMS[loop.profile.cache_form], cache, positions, window)
  hidden = transformer.hidden(tokens, at, attend, scan=False, vectors=vectors)
  if rows.hidden is not None:  # A row is active until the pass that reads its last token.
    last = jnp.clip(rows.settled - 1 - rows.read, 0, width - 1)
    found = hidden[:: 1 + loop.is_guided][jnp.arange(len(last)), last].astype(jnp.float32)
    rows = rows._replace(hidden=jnp.where(rows.is_active[:, None], found, rows.hidden))
  decide = functools.partial(_decide, loop, transformer, tables, rows)
  is_narrow = loop.drafts and len(rows.read) * width <= _FEW_TOKENS  # A loop would cost more.
  if loop.is_tiny or width == 1 or is_narrow:
    choices = decide(hidden, jnp.arange(width)[None])
  else:
    choices = _where_needed(loop, decide, rows, hidden)
  return attend.cache, advance(rows, *choices, loop.stop, loop.drafts)


def _decide(
  loop: Loop,
  transformer: Transformer,
  tables: _Tables,
  rows: Rows,
  hidden: Float[Array, "sequences T D"],
  offsets: Int[Array, "#B T"],
) -> _Choices:
  """Chooses the tokens that follow those at `offsets` in the pass, whose states are `hidden`."""
  candidates, kinds, guidance = tables
  places = jnp.clip(offsets + 1 + (rows.read + rows.place_offset)[:, None], 0, len(kinds) - 1)
  logits = transformer.logits(hidden)
  if loop.is_guided:
    conditional, unconditional = logits.reshape(-1, 2, *logits.shape[1:]).swapaxes(0, 1)
    scale = guidance * (kinds[places] == CODE)[..., None]
    logits = conditional + scale * (conditional - unconditional)
  logits = loop.profile.materialize(jnp.where(candidates[kinds[places]], logits, -jnp.inf))
  chosen = choose(logits, jnp.asarray(rows.keys), places, loop.temperature, loop.top_p)
  plain = tempered = log_probs_of(chosen, logits)
  if loop.temperature not in (0, 1):
    tempered = log_probs_of(chosen, logits / loop.temperature)
  return chosen, jnp.stack([plain, tempered])


def _where_needed(
  loop: Loop,
  decide: Callable[[Array, Array], _Choices],
  rows: Rows,
  hidden: Float[Array, "sequences T D"],
) -> _Choices:
  """Decides from each row's last settled token on, a chunk at a time. A prefill needs no logits."""
  count, width = len(rows.read), hidden.shape[1]
  first = rows.settled - 1 - rows.read
  most = jnp.minimum(width - first, rows.limit - rows.settled if loop.drafts else 1)
  needed = jnp.max(most * rows.is_active)
  size = min(width, max(1, _CHOSEN_TOKENS // count)) if loop.drafts else 1

  def add_chunk(number: Array, found: _Choices) -> _Choices:
    offsets = first[:, None] + number * size + jnp.arange(size)
    at = jnp.repeat(offsets, len(hidden) // count, axis=0)[..., None]
    chosen, log_probs = decide(jnp.take_along_axis(hidden, at, axis=1, mode="clip"), offsets)
    each = jnp.arange(count)[:, None]
    return (
      found[0].at[each, offsets].set(chosen, mode="drop"),
      found[1].at[:, each, offsets].set(log_probs, mode="drop"),
    )

  nothing = jnp.zeros((count, width), jnp.int32), jnp.zeros((2, count, width), jnp.float32)
  return jax.lax.fori_loop(0, -(-needed // size), add_chunk, nothing)


# From logits to tokens.


def choose(
  logits: Float[Array, "B T V"],
  keys: UInt32[Array, "B 2"],
  places: Int[Array, "B T"],
  temperature: float,
  top_p: float,
) -> Int[Array, "B T"]:
  """Each place has its own random key, so a token does not depend on the pass that chose it."""
  if not temperature:
    return hardware.current_profile().argmax(logits)
  logits = (logits - logits.max(axis=-1, keepdims=True)) / temperature
  if top_p < 1:
    logits = _nucleus(logits, top_p)

  def draw(key: Array, place: Array, logits: Array) -> Array:
    key = jax.random.wrap_key_data(key, impl="threefry2x32")
    return jax.random.categorical(jax.random.fold_in(key, place), logits)

  return jax.vmap(jax.vmap(draw, (None, 0, 0)))(keys, places, logits)


def log_probs_of(chosen: Int[Array, "B T"], logits: Float[Array, "B T V"]) -> Float[Array, "B T"]:
  device = hardware.current_profile()
  below_peak = logits - device.materialize(logits.max(axis=-1, keepdims=True))
  total = device.row_sums(jnp.exp(below_peak))
  return (jnp.take_along_axis(below_peak, chosen[..., None], axis=-1) - jnp.log(total))[..., 0]


def _nucleus(logits: Float[Array, "... V"], top_p: float) -> Float[Array, "... V"]:
  """Keeps the fewest tokens that together have probability `top_p` (Holtzman et al., 2020)."""
  ranked = jnp.sort(logits, descending=True)
  chances = jax.nn.softmax(ranked)
  is_kept = jnp.cumsum(chances, axis=-1) - chances < top_p
  least = jnp.min(ranked, axis=-1, where=is_kept, initial=jnp.inf, keepdims=True)
  return jnp.where(logits >= least, logits, -jnp.inf)
