"""The VQGAN made small enough to train on a CPU: one level, which works on patches of pixels.

With `encoder_kernel` 1 a code depends on its own patch alone, so it stays the same wherever the
picture does. The decoder always sees the codes around, and mends what one code cannot say.
"""

import dataclasses
import itertools

import einops
import jax
import jax.numpy as jnp

from mvot_jax.tokenizers.vqgan_network import Features, Network, Tensors, VQConfig

_PATCHES = "b (h y) (w x) c", "b h w (y x c)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PatchVQConfig(VQConfig):
  patch: int
  encoder_kernel: int

  @classmethod
  def of(cls, patch: int, codes: int, channels: int, encoder_kernel: int) -> "PatchVQConfig":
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
  config: PatchVQConfig

  def latents(self, pixels: Features) -> Features:
    patch = self.config.patch
    return super().latents(einops.rearrange(pixels, " -> ".join(_PATCHES), y=patch, x=patch))

  def pixels(self, latents: Features) -> Features:
    patch, patches = self.config.patch, super().pixels(latents)
    return einops.rearrange(patches, " -> ".join(_PATCHES[::-1]), y=patch, x=patch)

  def _norm(self, name: str, x: Features) -> Features:
    """Over one place's channels. A group norm lets every pixel move every code."""
    scale, bias = (self.tensor(f"{name}.{part}", x.shape[-1:]) for part in ("weight", "bias"))
    return jax.nn.standardize(x) * scale + bias

  def _conv(self, name: str, x: Features, width: int, size: int, halve: bool = False) -> Features:
    """As one product, since on a CPU the gradient of a convolution is several times slower."""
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
