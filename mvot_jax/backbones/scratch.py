"""Small models that are trained here from scratch. `mvot.json` holds their sizes and their text."""

import dataclasses
import json
from collections.abc import Callable
from typing import Any, Self

from etils import epath

from mvot_jax.backbones import chameleon_hub
from mvot_jax.backbones.base import Backbone, Index, ModelFiles, Tokenizers, Weights
from mvot_jax.checkpoints import folders, tensors, vq_files, weight_files
from mvot_jax.io import files
from mvot_jax.model import lora
from mvot_jax.model.canvas_config import BoxConfig, LocalConfig
from mvot_jax.model.centred_config import CentredConfig
from mvot_jax.model.config import CoupledConfig, GridConfig, TransformerConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.text import (
  BPETokenizer,
  PieceTokenizer,
  TextTokenizer,
  parse_tokenizer,
  token_names,
)
from mvot_jax.tokenizers.vocabulary import Vocabulary
from mvot_jax.tokenizers.vqgan_network import VQConfig

WEIGHTS = "model.safetensors"
_CONFIGS = {
  "rope": TransformerConfig,
  "window": GridConfig,
  "coupled": CoupledConfig,
  "local": LocalConfig,
  "boxes": BoxConfig,
  "centred": CentredConfig,
}


@dataclasses.dataclass(frozen=True)
class Scratch(Backbone):
  """The backbone of a small model. A new one has no `folder`."""

  name = "scratch"
  is_pretrained = False
  folder: epath.Path = dataclasses.field(default_factory=epath.Path, compare=False)

  @classmethod
  def open(cls, where: ModelFiles, index: Index) -> Self:
    if where.adapter or where.vqgan or where.vq_dtype:
      raise ValueError(f"{where.source} is a small model, which takes no adapter and no VQGAN")
    return cls(folders.find_folder(where.source))

  def read_config(self, index: Index) -> TransformerConfig:
    return _CONFIGS[index["positions"]](**index["transformer"])

  def read_tokenizers(self, index: Index) -> Tokenizers:
    vocabulary, stored = Vocabulary(**index["vocabulary"]), index["text"]
    text: TextTokenizer
    if stored["kind"] == "bpe":
      text = BPETokenizer(parse_tokenizer(json.dumps(stored["bpe"])), vocabulary.codes.stop)
    else:
      text = PieceTokenizer(stored["pieces"], vocabulary.codes.stop)
    return Tokenizers(text, vq_files.read_codec(self.folder, index["images"]), vocabulary)

  def read_weights(self, index: Index, dtype: str, mesh: str, quantize: str) -> Weights:
    """Reads the transformer and any adapter. It ignores `mesh`, and refuses `quantize`."""
    if quantize:
      raise ValueError("it is a small model; quantize is for pretrained weights")
    weights = weight_files.read_safetensors(self.folder / WEIGHTS)
    transformer = tensors.abstract_transformer(self.read_config(index), dtype)
    adapter = None
    if stored := index.get("lora"):
      adapter = LoraConfig.from_json(stored)
      lora.add_lora(transformer, adapter)
    tensors.assign(transformer, weights, None)
    network = Network.from_transformer(transformer, adapter)
    return Weights(network, f"{tensors.fingerprint(weights)} {dtype}", self)

  def check_files(self, index: Index) -> None:
    """Loads the whole model, which is quick at this size, and so raises if a file is damaged."""
    with files.record_errors_at(self.folder):
      self.read_tokenizers(index)
      self.read_weights(index, "float32", "", "")

  def write(
    self,
    network: Network,
    processor: Processor,
    folder: epath.Path,
    write_base: Callable[[epath.Path], None],
  ) -> dict[str, Any]:
    """Writes all the weights, with any adapter's, and so never needs `write_base`."""
    weight_files.write_safetensors(folder / WEIGHTS, tensors.to_tensors(network.transformer()))
    vq_files.write_codec(processor.images, folder)
    text = processor.text
    index: dict[str, Any] = {
      "positions": next(name for name, kind in _CONFIGS.items() if type(network.config) is kind),
      "transformer": dataclasses.asdict(network.config),
      "vocabulary": dataclasses.asdict(processor.vocabulary),
    }
    if network.adapter:
      index["lora"] = network.adapter.to_json()
    if isinstance(text, BPETokenizer):
      return index | {"text": {"kind": "bpe", "bpe": json.loads(text.backend.to_str())}}
    assert isinstance(text, PieceTokenizer)
    return index | {"text": {"kind": "pieces", "pieces": text.pieces}}

  def export(
    self,
    index: Index,
    folder: epath.Path,
    dtype: str,
    to: str,
    read_processor: Callable[[], Processor],
  ) -> dict[str, Any]:
    if to == "peft":
      raise ValueError("it is a small model; --to=peft is for a tuned language model")
    processor, for_transformers = read_processor(), to == "hf"
    network = self.read_weights(index, dtype or "float32", "", "").network
    if for_transformers and network.adapter:
      raise ValueError("it is a small model with an adapter, which transformers cannot read")
    if for_transformers and network.config.has_window:
      raise ValueError(
        "it has a window and 2D positions, which transformers cannot run; "
        "train it with --preset=plain"
      )
    folder.mkdir(parents=True, exist_ok=True)
    own = self.write(network, processor, folder, lambda _: None)
    if for_transformers:
      _write_hub_config(network, processor.vocabulary, folder)
    return {**index, **own, "images": processor.images.to_json()}

  def trained_head_rows(self, train_head: bool | str, codes: slice) -> range:
    if train_head == "images":
      raise ValueError("a small model trains its whole head or none of it, not its image rows")
    return range(0)


def _write_hub_config(network: Network, vocabulary: Vocabulary, folder: epath.Path) -> None:
  """Adds a config.json. transformers has no tile codes, so it makes a tiny unused VQGAN instead."""
  unused = VQConfig(
    num_embeddings=vocabulary.num_codes, base_channels=32, channel_multiplier=(1,), num_res_blocks=1
  )
  names = token_names(vocabulary) | {"<image>": vocabulary.pad}
  chameleon_hub.write_config(folder, network.config, unused, names, network.dtype.name)
