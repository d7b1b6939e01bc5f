"""Chameleon's VQGAN as pure functions of its tensors, which keep PyTorch's names and layout.

It computes in the tensors' dtype. In bfloat16 it rounds after each of PyTorch's operations.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import einops
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

Features = Float[Array, "B H W C"]
Tensors = Callable[[str, tuple[int, ...]], Array]  # Given a name, and the shape it must have.
CODEBOOK = "quantize.embedding.weight"
_GROUPS, _EPSILON = 32, 1e-6
_PRECISION = "highest"  # An accelerator's default rounding would change which code is nearest.


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQConfig:
  """A VQGAN's sizes, under Hugging Face's names. Its files omit these defaults, the 7B's."""

  embed_dim: int = 256
  num_embeddings: int = 8192
  latent_channels: int = 256
  resolution: int = 512
  base_channels: int = 128
  channel_multiplier: tuple[int, ...] = (1, 1, 2, 2, 4)
  num_res_blocks: int = 2
  in_channels: int = 3
  out_channels: int = 3
  double_latent: bool = False
  attn_type: str = "vanilla"
  attn_resolutions: tuple[int, ...] = ()

  @property
  def stride(self) -> int:
    """The number of pixels along a side of what one code covers."""
    return 1 << (len(self.channel_multiplier) - 1)

  @property
  def side(self) -> int:
    """The number of codes along a side of an image."""
    return self.resolution // self.stride

  def network(self, tensor: "Tensors") -> "Network":
    """Returns the network of these sizes, which gets its weights by calling `tensor`."""
    return Network(self, tensor)


@dataclasses.dataclass(frozen=True)
class Network:
  """Chameleon's VQGAN: a convolutional encoder, a codebook and a decoder."""

  config: VQConfig
  tensor: Tensors

  def latents(self, pixels: Features) -> Features:
    """Runs the encoder, and returns a vector for each position of the grid of codes."""
    config, levels = self.config, len(self.config.channel_multiplier)
    x = pixels.astype(self._codebook().dtype)
    x = self._conv("encoder.conv_in", x, config.base_channels, 3)
    for level in range(levels):
      x = self._level(f"encoder.down.{level}", x, level, config.num_res_blocks)
      if level < levels - 1:
        x = self._conv(f"encoder.down.{level}.downsample.conv", x, x.shape[-1], 3, halve=True)
    x = self._middle("encoder.mid", x)
    x = _swish(self._norm("encoder.norm_out", x))
    width = 2 * config.latent_channels if config.double_latent else config.latent_channels
    x = self._conv("encoder.conv_out", x, width, 3)
    return self._conv("quant_conv", x, config.embed_dim, 1)

  def encode(self, pixels: Features) -> Int[Array, "B h w"]:
    """Returns the codes nearest to the images' latents."""
    return nearest_codes(self.latents(pixels), self._codebook())

  def decode(self, codes: Int[Array, "B h w"]) -> Features:
    """Returns the images that codes stand for."""
    return self.pixels(self._codebook()[codes])

  def pixels(self, latents: Features) -> Features:
    """Runs the decoder on latents, and returns images in float32."""
    config = self.config
    x = self._conv("post_quant_conv", latents, config.latent_channels, 1)
    x = self._conv("decoder.conv_in", x, config.base_channels * config.channel_multiplier[-1], 3)
    x = self._middle("decoder.mid", x)
    for level in reversed(range(len(config.channel_multiplier))):
      x = self._level(f"decoder.up.{level}", x, level, config.num_res_blocks + 1)
      if level:
        x = x.repeat(2, axis=1).repeat(2, axis=2)
        x = self._conv(f"decoder.up.{level}.upsample.conv", x, x.shape[-1], 3)
    x = _swish(self._norm("decoder.norm_out", x))
    return self._conv("decoder.conv_out", x, config.out_channels, 3).astype(jnp.float32)

  def _codebook(self) -> Float[Array, "K D"]:
    shape = self.config.num_embeddings, self.config.embed_dim
    return self.tensor(CODEBOOK, shape)

  def _level(self, name: str, x: Features, level: int, blocks: int) -> Features:
    """Applies the residual blocks of one resolution, with attention where the config has it."""
    config = self.config
    for index in range(blocks):
      width = config.base_channels * config.channel_multiplier[level]
      x = self._residual(f"{name}.block.{index}", x, width)
      if config.resolution >> level in config.attn_resolutions:
        x = self._attention(f"{name}.attn.{index}", x)
    return x

  def _middle(self, name: str, x: Features) -> Features:
    """Applies the blocks at the lowest resolution: residual, attention, and residual."""
    x = self._attention(f"{name}.attn_1", self._residual(f"{name}.block_1", x, x.shape[-1]))
    return self._residual(f"{name}.block_2", x, x.shape[-1])

  def _residual(self, name: str, x: Features, width: int) -> Features:
    y = self._conv(f"{name}.conv1", _swish(self._norm(f"{name}.norm1", x)), width, 3)
    y = self._conv(f"{name}.conv2", _swish(self._norm(f"{name}.norm2", y)), width, 3)
    skip = x if x.shape[-1] == width else self._conv(f"{name}.nin_shortcut", x, width, 1)
    return _round_to(y + skip, x.dtype)

  def _attention(self, name: str, x: Features) -> Features:
    if self.config.attn_type != "vanilla":
      return x
    normed, width = self._norm(f"{name}.norm", x), x.shape[-1]
    q, k, v = (
      self._conv(f"{name}.{p}", normed, width, 1).reshape(len(x), -1, width) for p in "qkv"
    )
    scores = _round_to(_matmul(q, k.mT).astype(jnp.float32) * width**-0.5, x.dtype)
    mixed = _matmul(_round_to(jax.nn.softmax(scores.astype(jnp.float32)), x.dtype), v)
    return _round_to(x + self._conv(f"{name}.proj_out", mixed.reshape(x.shape), width, 1), x.dtype)

  def _norm(self, name: str, x: Features) -> Features:
    """Applies a group norm."""
    groups = x.astype(jnp.float32).reshape(len(x), -1, _GROUPS, x.shape[-1] // _GROUPS)
    normed = jax.nn.standardize(
      groups, (1, 3), variance=groups.var((1, 3), keepdims=True), epsilon=_EPSILON
    )
    scale, bias = (self.tensor(f"{name}.{part}", x.shape[-1:]) for part in ("weight", "bias"))
    return _round_to(normed.reshape(x.shape) * scale + bias, x.dtype)

  def _conv(self, name: str, x: Features, width: int, size: int, halve: bool = False) -> Features:
    """Applies a `size` x `size` convolution with `width` outputs, at stride 2 if `halve`."""
    y = jax.lax.conv_general_dilated(
      x,
      self.tensor(f"{name}.weight", (width, x.shape[-1], size, size)),
      window_strides=(2, 2) if halve else (1, 1),
      padding=[(0, 1), (0, 1)] if halve else "SAME",
      dimension_numbers=("NHWC", "OIHW", "NHWC"),
      precision=_PRECISION,
      preferred_element_type=jnp.float32,
    )
    return _round_to(y + self.tensor(f"{name}.bias", (width,)), x.dtype)


def nearest_codes(latents: Features, codebook: Float[Array, "K D"]) -> Int[Array, "B h w"]:
  """Returns the index of each latent's closest code, with ties in bfloat16 broken as in PyTorch."""
  products = _matmul(latents, codebook.T)
  if codebook.dtype == jnp.float32:
    return jnp.argmax(2 * products - jnp.sum(codebook**2, axis=1), axis=-1)

  # A latent's own length is the same for every code, but it decides how coarsely the distances
  # are rounded, and so which of them tie.
  def narrow(x: Array) -> Array:
    return _round_to(x, codebook.dtype)

  latent_norms, code_norms = (narrow(jnp.sum(narrow(x**2), axis=-1)) for x in (latents, codebook))
  return jnp.argmin(narrow(narrow(latent_norms[..., None] + code_norms) - 2 * products), axis=-1)


def _matmul(a: Array, b: Array) -> Array:
  exact = jnp.matmul(a, b, precision=_PRECISION, preferred_element_type=jnp.float32)
  return _round_to(exact, a.dtype)


def _swish(x: Features) -> Features:
  return _round_to(x * _round_to(jax.nn.sigmoid(x.astype(jnp.float32)), x.dtype), x.dtype)


def _round_to(x: Array, dtype: jnp.dtype) -> Array:
  """Rounds to `dtype` explicitly. XLA may skip a plain cast, and keep more bits than PyTorch."""
  bits = jnp.finfo(dtype)
  return jax.lax.reduce_precision(x.astype(jnp.float32), bits.nexp, bits.nmant).astype(dtype)


def tensor_shapes(config: VQConfig) -> dict[str, tuple[int, ...]]:
  """Returns the name and shape of every tensor that the network reads, from `jax.eval_shape`."""
  return dict(_traced_shapes(config))


@functools.lru_cache(maxsize=32)
def _traced_shapes(config: VQConfig) -> dict[str, tuple[int, ...]]:
  shapes: dict[str, tuple[int, ...]] = {}
  network = config.network(lambda name, shape: jnp.zeros(shapes.setdefault(name, shape)))
  image_shape = (1, config.resolution, config.resolution, 3)
  jax.eval_shape(lambda: network.decode(network.encode(jnp.zeros(image_shape))))
  return shapes


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchVQConfig(VQConfig):
  """The sizes of a VQGAN that is small enough to train on a CPU: one level, on patches of pixels.

  With `encoder_kernel` 1 a code depends on its own patch alone, so it stays the same wherever the
  image does. The decoder always sees the codes around, and mends what one code cannot say.
  """

  patch: int
  encoder_kernel: int

  @classmethod
  def create(cls, patch: int, codes: int, channels: int, encoder_kernel: int) -> "PatchVQConfig":
    """Returns the config with these sizes, from which the others follow."""
    return cls(
      patch=patch,
      encoder_kernel=encoder_kernel,
      embed_dim=32,
      latent_channels=32,
      num_embeddings=codes,
      resolution=patch,
      base_channels=channels,
      channel_multiplier=(1,),
      num_res_blocks=0,
      out_channels=3 * patch**2,
      attn_type="none",
    )

  @property
  def stride(self) -> int:
    return self.patch

  def network(self, tensor: Tensors) -> Network:
    return _PatchNetwork(self, tensor)


@dataclasses.dataclass(frozen=True)
class _PatchNetwork(Network):
  """The network of a `PatchVQConfig`."""

  config: PatchVQConfig

  def latents(self, pixels: Features) -> Features:
    patch = self.config.patch
    patches = einops.rearrange(pixels, "b (h y) (w x) c -> b h w (y x c)", y=patch, x=patch)
    return super().latents(patches)

  def pixels(self, latents: Features) -> Features:
    patch, patches = self.config.patch, super().pixels(latents)
    return einops.rearrange(patches, "b h w (y x c) -> b (h y) (w x) c", y=patch, x=patch)

  def _norm(self, name: str, x: Features) -> Features:
    """Normalizes each position's channels. A group norm would let every pixel move every code."""
    scale, bias = (self.tensor(f"{name}.{part}", x.shape[-1:]) for part in ("weight", "bias"))
    return jax.nn.standardize(x) * scale + bias

  def _conv(self, name: str, x: Features, width: int, size: int, halve: bool = False) -> Features:
    """Applies a convolution as one matmul, whose gradient is several times faster on a CPU.

    Most layers use a 1 x 1 kernel, whatever `size` is. No layer halves the resolution.
    """
    if not name.endswith(("conv1", "decoder.conv_in")):
      size = 1
    elif name.startswith("encoder"):
      size = self.config.encoder_kernel
    kernel = self.tensor(f"{name}.weight", (width, x.shape[-1], size, size))
    _, rows, columns, _ = x.shape
    padded = jnp.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)])
    shifts = itertools.product(range(size), repeat=2)
    around = jnp.concatenate([padded[:, i : i + rows, j : j + columns] for i, j in shifts], axis=-1)
    flat = einops.rearrange(kernel, "o i y x -> (y x i) o")
    return jnp.matmul(around, flat, precision="highest") + self.tensor(f"{name}.bias", (width,))
