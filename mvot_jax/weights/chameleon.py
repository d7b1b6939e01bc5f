"""A Chameleon checkpoint, whichever layout it came in."""

import dataclasses

import numpy as np

from mvot_jax import outputs
from mvot_jax.model.config import TransformerConfig
from mvot_jax.tokenizers import vqgan_network
from mvot_jax.tokenizers.vqgan_network import VQConfig
from mvot_jax.weights import tensors
from mvot_jax.weights.picture_settings import PictureSettings
from mvot_jax.weights.tensors import LazyTensors

VQ_PREFIX = "model.vqmodel."


@dataclasses.dataclass(frozen=True, kw_only=True)
class VQWeights:
  config: VQConfig
  tensors: LazyTensors  # Without `VQ_PREFIX`.

  def read(self) -> dict[str, np.ndarray]:
    if not any(name.startswith("decoder.") for name in self.tensors):
      raise ValueError(
        "the checkpoint has no VQ decoder, so it cannot draw; give --vqgan Meta's vqgan.ckpt, "
        "or a checkpoint that has one"
      )
    shapes = vqgan_network.tensor_shapes(self.config)
    tensors.check_names(*({VQ_PREFIX + name: 0 for name in of} for of in (shapes, self.tensors)))
    return {n: tensors.checked(VQ_PREFIX + n, self.tensors[n], s) for n, s in shapes.items()}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Checkpoint:
  """Tensors have Hugging Face's names and channel order, and are read on demand."""

  config: TransformerConfig
  tensors: LazyTensors
  vq: VQWeights
  tokenizer_json: str
  pictures: PictureSettings
  tied: bool = False  # Its `tie_word_embeddings`. `tensors` has the head all the same.

  def with_vq(self, other: VQWeights) -> "Checkpoint":
    """Takes another VQGAN, which must give the codes that the transformer knows."""
    name = "quantize.embedding.weight"
    if name in self.vq.tensors and name in other.tensors:
      own, theirs = (vq.tensors[name].astype(np.float32) for vq in (self.vq, other))
      if own.shape != theirs.shape or not np.allclose(own, theirs, rtol=0.01, atol=1e-4):
        raise ValueError("--vqgan has another codebook than the model's, so its pictures differ")
    return dataclasses.replace(self, vq=other)

  def fingerprint(self) -> str:
    """Leaves out most of the blocks, which are slow to read. Anole differs only in its head."""
    names = [name for name in self.tensors if ".layers." not in name or ".layers.0." in name]
    weights = tensors.fingerprint(self.tensors, names) + tensors.fingerprint(self.vq.tensors)
    resizing = self.pictures.resizing
    return weights + (outputs.digest(vars(resizing))[:8] if resizing else "")


def split_vq(stored: LazyTensors) -> tuple[LazyTensors, LazyTensors]:
  """The transformer's tensors, and the VQGAN's without their prefix."""
  rest = dict(stored.readers)
  vq = {n.removeprefix(VQ_PREFIX): rest.pop(n) for n in stored if n.startswith(VQ_PREFIX)}
  return LazyTensors(rest), LazyTensors(vq)
