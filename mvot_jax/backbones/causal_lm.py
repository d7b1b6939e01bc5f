"""A pretrained language model, with new tokens for images and perhaps an adapter.

A saved model names its base, and holds only what training changed: the adapter, the new tokens'
rows, and the image tokenizer.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath
from flax import nnx

from mvot_jax.backbones import causal_lm_hub
from mvot_jax.backbones.base import Backbone, Index, ModelFiles, Tokenizers, Weights
from mvot_jax.backbones.causal_lm_hub import EMBEDDINGS, HEAD, Checkpoint
from mvot_jax.backbones.chameleon_hub import CONFIG
from mvot_jax.checkpoints import adapter_config, adapters, folders, tensors, vq_files, weight_files
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files, hosts
from mvot_jax.model import lora, quantization, sharding
from mvot_jax.model.config import CausalLMConfig
from mvot_jax.model.lora import LoraConfig
from mvot_jax.model.network import Network
from mvot_jax.model.transformer import NewRows
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.vocabulary import ChatVocabulary

TUNED = "tuned.safetensors"
_OWN_BASE, _HERE = "base", "."  # The index's names for a base that lies in the model's own folder.
_OURS = "trained_here"  # This empty file marks a base that a later save may replace.
_NEW_EMBEDDINGS, _NEW_HEAD = "model.new_embeddings.weight", "model.new_head.weight"
_HEAD_NOISE = 0.1  # The new rows of the head start this close to the mean, in standard deviations.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class CausalLM(Backbone):
  """Where a language model's weights are.

  Attributes:
    checkpoint: The base, with no new tokens.
    base: Its absolute path or its hub id.
    digest: The base's, as it was opened.
    has_trained_base: Whether the base was trained here, and so goes wherever the model is saved.
    folder: The folder that was opened, which holds whatever was trained here.
    checksums: Those of the base's weights, as they were loaded.
  """

  name = "causal_lm"
  is_pretrained = True
  checkpoint: Checkpoint
  base: str
  digest: str
  has_trained_base: bool
  folder: epath.Path
  checksums: Mapping[str, int] = dataclasses.field(default_factory=dict)

  @classmethod
  def open(cls, where: ModelFiles, index: Index) -> "CausalLM":
    folder = folders.find_model(where.source)
    source = index.get("base", where.source)
    if source in (_OWN_BASE, _HERE) and "base" in index:
      source = folder / source
    try:
      checkpoint = causal_lm_hub.read(folders.find_model(source))
    except FileNotFoundError as error:
      if "base" not in index:
        raise
      advice = f"if it has moved, change `base` in {folder / folders.INDEX}"
      raise FileNotFoundError(f"base model {error}; {advice}") from error
    if where.adapter:
      raise ValueError("--adapter is for Chameleon; give a tuned language model itself as --model")
    if where.vq_dtype:
      raise ValueError("--vq_dtype is for Chameleon; a language model's VQGAN computes in float32")
    if where.vqgan:
      raise ValueError("a language model takes a VQGAN only when it is first trained to draw")
    with files.record_errors_at(folder / folders.INDEX):
      checkpoint = checkpoint.with_first_rows(index.get("text_rows", checkpoint.config.text_rows))
      digest = checkpoint.digest()
      if index.get("base_digest", digest) != digest:
        raise ValueError(f"its base, {source}, has changed since this model was saved")
    return cls(
      checkpoint=checkpoint,
      base=folders.absolute_name(source),
      digest=digest,
      has_trained_base=index.get("base") == _OWN_BASE,
      folder=folder,
    )

  def read_config(self, index: Index) -> CausalLMConfig:
    config = self.checkpoint.config
    return dataclasses.replace(config, vocab_size=config.text_rows + index.get("new_tokens", 0))

  def read_tokenizers(self, index: Index) -> Tokenizers:
    text = self.checkpoint.text_tokenizer()
    vocabulary = text.vocabulary()
    if index.get("num_codes"):
      vocabulary = vocabulary.with_codes(index["num_codes"])
    return Tokenizers(text, vq_files.read_codec(self.folder, index["images"]), vocabulary)

  def read_weights(self, index: Index, dtype: str, mesh: str, quantize: str) -> Weights:
    config, tuned = self.read_config(index), self._read_tuned(index)
    devices = sharding.make_mesh(mesh or sharding.tensor_parallel(config.num_key_value_heads))
    transformer = tensors.abstract_transformer(config, dtype, quantization.scheme_named(quantize))
    adapter = LoraConfig.from_json(index["lora"]) if "lora" in index else None
    if adapter:
      lora.add_lora(transformer, adapter)
    tensors.assign(transformer, self.checkpoint.tensors | tuned, devices)
    fingerprint = f"{self.digest}{tensors.fingerprint(tuned) if tuned else ''} {dtype}"
    if quantize:
      fingerprint += f", quantized to {quantize}"
    network = Network.from_transformer(transformer, adapter)
    backbone = dataclasses.replace(self, checksums=self._base_checksums(network))
    return Weights(network.on_mesh(devices), fingerprint, backbone)

  def check_files(self, index: Index) -> None:
    """Reads the image tokenizer and the trained tensors, but none of the base's weights."""
    with files.record_errors_at(self.folder):
      vq_files.read_codec(self.folder, index["images"])
      self._read_tuned(index)

  def write(
    self,
    network: Network,
    processor: Processor,
    folder: epath.Path,
    write_base: Callable[[epath.Path], None],
  ) -> dict[str, Any]:
    """Writes what was trained. If the base's weights were trained too, they go in a subfolder."""
    transformer, base = network.transformer(), self._write_base(network, folder / _OWN_BASE)
    trained = tensors.to_tensors(transformer, (nnx.LoRAParam, NewRows))
    weight_files.write_safetensors(folder / TUNED, trained)
    vq_files.write_codec(processor.images, folder)
    index = {
      **base,
      "new_tokens": network.config.new_tokens,
      "num_codes": processor.vocabulary.num_codes,
    }
    if network.adapter:
      index["lora"] = network.adapter.to_json()
    return index

  def export(
    self,
    index: Index,
    folder: epath.Path,
    dtype: str,
    to: str,
    read_processor: Callable[[], Processor],
  ) -> dict[str, Any]:
    """Writes a checkpoint with everything merged in, or for "peft" an adapter with both tables.

    Either way the new tokens follow the base's, in untied tables and in the tokenizer.
    """
    processor, tuned = read_processor(), self._read_tuned(index)
    adapter = LoraConfig.from_json(index["lora"]) if "lora" in index else None
    if to == "peft" and not adapter:
      raise ValueError("it has no adapter to give to PEFT; use --to=hf")
    assert isinstance(processor.vocabulary, ChatVocabulary)
    tokenizer_json = self.checkpoint.text_tokenizer().with_new_tokens(processor.vocabulary)
    checkpoint = dataclasses.replace(self.checkpoint, tokenizer_json=tokenizer_json)
    tables = _joined_tables(checkpoint, tuned)
    new_rows = {name: tuned[name] for name in (_NEW_EMBEDDINGS, _NEW_HEAD) if name in tuned}
    folder.mkdir(parents=True, exist_ok=True)
    vq_files.write_codec(processor.images, folder)
    if to == "peft":
      assert adapter is not None
      factors = {name: tuned[name] for name in tuned if name not in new_rows}
      stored = {**factors, **_cast(tables, dtype or "float32")}
      adapters.write_tensors(stored, folder)
      weight_files.write_safetensors(folder / TUNED, tuned)
      if hosts.is_first():
        whole = [name.removesuffix(".weight") for name in tables]
        adapter_config.write(folder, adapter, whole, self.base, None, "CAUSAL_LM")
        causal_lm_hub.write_tokenizer(checkpoint, folder)
      return {**index, "base": self.base}
    merged = _merge(checkpoint.tensors | tables, tuned, adapter)
    merged = _cast(merged, dtype or ("float32" if tuned else ""))
    causal_lm_hub.write(dataclasses.replace(checkpoint, tensors=merged), folder)
    weight_files.write_safetensors(folder / TUNED, new_rows)
    hosts.wait_for_all("exported a language model")
    written = causal_lm_hub.read(folder).with_first_rows(checkpoint.config.text_rows)
    exported = {key: value for key, value in index.items() if key != "lora"}
    return (
      exported
      | _describe_base(written, _HERE, written.digest())
      | {"images": processor.images.to_json()}
    )

  def check_can_write(self, folder: epath.Path) -> None:
    if (folder / CONFIG).exists():
      raise FileExistsError(f"{folder} holds a checkpoint for transformers; choose another folder")

  def trained_head_rows(self, train_head: bool | str, codes: slice) -> range:
    """Returns no rows, since a language model's codes have new rows, which always train."""
    if train_head is True:
      raise ValueError(
        "a language model's own head stays frozen under an adapter; its new rows always train"
      )
    return range(0)

  def first_new_rows(self, count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the embeddings and the head's rows that new tokens start with.

    Each is its table's mean plus noise. The embeddings spread as widely as the table's, so that the
    model can tell them apart from the first step.
    """
    rng = np.random.default_rng(seed)

    def sample_rows(table: np.ndarray, noise: float) -> np.ndarray:
      table = table.astype(np.float32)
      spread = noise * table.std(axis=0) * rng.standard_normal((count, table.shape[1]), np.float32)
      return table.mean(axis=0) + spread

    checkpoint = self.checkpoint
    embeddings = sample_rows(checkpoint.tensors[EMBEDDINGS], noise=1)
    return embeddings, sample_rows(checkpoint.head(), _HEAD_NOISE)

  def _write_base(self, network: Network, folder: epath.Path) -> dict[str, Any]:
    """Writes the base if it was trained and is not there yet, and returns its index fields."""
    if self._base_checksums(network) == self.checksums:
      if not self.has_trained_base:
        return _describe_base(self.checkpoint, self.base, self.digest)
      is_in_place = self.base == str(files.absolute_path(folder)) and (folder / CONFIG).exists()
      if is_in_place and causal_lm_hub.read(folder).digest() == self.digest:
        return _describe_base(self.checkpoint, _OWN_BASE, self.digest)
    if folder.exists() and not (folder / _OURS).exists():
      raise FileExistsError(f"{folder} is in the way of the trained weights; choose another folder")
    hosts.wait_for_all("checked the base's folder")
    if hosts.is_first():
      folder.mkdir(parents=True, exist_ok=True)
      (folder / _OURS).write_text("")
    weights = tensors.to_tensors(network.transformer())
    trained = LazyTensors.from_function(weights.__getitem__, self.checkpoint.tensors)
    checkpoint = dataclasses.replace(self.checkpoint, tensors=trained)
    causal_lm_hub.write(checkpoint, folder)
    return _describe_base(checkpoint, _OWN_BASE, checkpoint.digest())

  def _read_tuned(self, index: Index) -> LazyTensors:
    """Returns the adapter's tensors and the new rows. A model from elsewhere has none."""
    return (
      weight_files.read_safetensors(self.folder / TUNED) if "base" in index else LazyTensors({})
    )

  def _base_checksums(self, network: Network) -> dict[str, int]:
    checksums = tensors.checksums(network.transformer())
    return {name: checksums[name] for name in self.checkpoint.tensors}


def _describe_base(checkpoint: Checkpoint, name: str, digest: str) -> dict[str, Any]:
  """Returns the fields by which an index finds its base, and notices if that has changed."""
  return {"base": name, "base_digest": digest, "text_rows": checkpoint.config.text_rows}


def _joined_tables(checkpoint: Checkpoint, tuned: LazyTensors) -> LazyTensors:
  """Returns the embeddings and the head with the new rows after them, or nothing if it has none."""
  if _NEW_HEAD not in tuned:
    return LazyTensors({})

  def join(table: np.ndarray, name: str) -> np.ndarray:
    return np.concatenate([table.astype(np.float32), tuned[name]])

  return LazyTensors(
    {
      EMBEDDINGS: lambda: join(checkpoint.tensors[EMBEDDINGS], _NEW_EMBEDDINGS),
      HEAD: lambda: join(checkpoint.head(), _NEW_HEAD),
    }
  )


def _merge(weights: LazyTensors, tuned: LazyTensors, adapter: LoraConfig | None) -> LazyTensors:
  """Returns the weights with the adapter's updates added to them."""

  def read(name: str) -> np.ndarray:
    down, up = (name.replace(".weight", f".lora_{part}.weight") for part in "AB")
    if adapter is None or not name.endswith(".weight") or down not in tuned:
      return weights[name]
    factors = adapters.Factors(tuned[down], tuned[up], adapter.alpha / adapter.rank)
    return factors.merge_into(weights[name])

  return LazyTensors.from_function(read, weights)


def _cast(weights: LazyTensors, dtype: str) -> LazyTensors:
  """Returns the weights in `dtype`, or as they are if that is empty."""
  if not dtype:
    return weights
  return LazyTensors.from_function(lambda name: weights[name].astype(dtype), weights)
