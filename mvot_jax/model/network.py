"""A transformer as an immutable pytree, with its trainable weights apart from the rest."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from mvot_jax.model import kernels, lora, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.transformer import Transformer, stack_layers

_STATIC = {"static": True}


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

  def _of(self, transformer: Transformer, adapter: LoraConfig | None) -> "Network":
    made = dataclasses.replace(Network.of(transformer, adapter, self.mesh), kernel=self.kernel)
    is_traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(made))
    return sharding.place(made, self.mesh) if self.mesh and not is_traced else made
