"""Chameleon's weights, such as Anole's: a checkpoint, and perhaps an adapter and another VQGAN."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from etils import epath

from mvot_jax.backbones import chameleon_hub, chameleon_meta
from mvot_jax.backbones.base import Backbone, Index, ModelFiles, Tokenizers, Weights
from mvot_jax.backbones.chameleon_hub import Checkpoint, VQWeights
from mvot_jax.checkpoints import adapter_config, adapters, tensors, vq_files
from mvot_jax.checkpoints.adapters import Adapter
from mvot_jax.checkpoints.folders import (
  INDEX,
  absolute_name,
  find_downloaded,
  find_folder,
  find_model,
)
from mvot_jax.checkpoints.tensors import LazyTensors
from mvot_jax.io import files, outputs
from mvot_jax.io.files import Location
from mvot_jax.model import lora, quantization, sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.codec import FrameCodec, Letterbox
from mvot_jax.tokenizers.text import ChameleonText
from mvot_jax.tokenizers.vqgan import VQGAN, Resizing

OWN_BASE = "base"  # The folder beside an adapter whose base no other folder holds.
_HEAD = f"{adapter_config.HEAD}.weight"


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Chameleon(Backbone):
  """Where a Chameleon model's weights are. `base` and `vqgan` are absolute paths or hub ids."""

  name = "chameleon"
  is_pretrained = True
  checkpoint: Checkpoint  # The base, unchanged by the adapter.
  adapter: Adapter | None
  base: str
  vqgan: str | None
  revision: str | None = None  # The base's revision on the hub.
  digest: str = ""  # Covers all the base's weights, if it was saved here.
  checksums: Mapping[str, int] = dataclasses.field(default_factory=dict)  # Taken when loading.

  @classmethod
  def open(cls, where: ModelFiles, index: Index) -> "Chameleon":
    found = _find_files(where.source, where.adapter, where.vqgan or index.get("vqgan"))
    if not where.adapter and index.get("base_digest", found.digest) != found.digest:
      raise ValueError(
        f"{found.base} has been overwritten since this adapter was saved; "
        f"to use them together all the same, give --model={found.base} --adapter={where.source}"
      )
    return found

  def frozen_checkpoint(self) -> Checkpoint:
    """Returns the checkpoint with whatever the adapter replaces in it."""
    return self.adapter.frozen_checkpoint(self.checkpoint) if self.adapter else self.checkpoint

  def fingerprint(self) -> str:
    """Returns a digest of the files' weights."""
    base = self.checkpoint.fingerprint() + self.digest
    return base + (self.adapter.fingerprint if self.adapter else "")

  def read_config(self, index: Index) -> TransformerConfig:
    """Returns the base checkpoint's sizes, which come from its own files and not from `index`."""
    return self.checkpoint.config

  def read_tokenizers(self, index: Index) -> Tokenizers:
    checkpoint, record = self.frozen_checkpoint(), index["images"]
    text = _text_tokenizer(checkpoint)
    vq, (recipe, resizing) = checkpoint.vq, checkpoint.image_settings
    resizing = resizing or Resizing.to(vq.config.resolution)
    vqgan = VQGAN(vq.config, vq.read(), recipe, record.get("dtype", "float32"), resizing)
    if record["resize"]["kind"] == Letterbox.kind:
      height, width = record["resize"]["shape"]
      images = vqgan.letterboxed((height, width))
    else:
      images = FrameCodec.from_json(vqgan, vqgan.codec().largest, record)
    return Tokenizers(text, images, text.vocabulary(vq.config.num_embeddings))

  def read_weights(self, index: Index, dtype: str, mesh: str, quantize: str) -> Weights:
    checkpoint, adapter = self.frozen_checkpoint(), self.adapter
    config, scheme = checkpoint.config, quantization.scheme_named(quantize)
    devices = sharding.make_mesh(mesh or sharding.tensor_parallel(config.num_key_value_heads))
    transformer = tensors.from_tensors(config, checkpoint.tensors, dtype, devices, scheme)
    if adapter and adapter.config:
      lora.add_lora(transformer, adapter.config)
      tensors.assign(transformer, adapter.layer_tensors(checkpoint), devices, lora.ADAPTER_WEIGHTS)
    network = Network.from_transformer(transformer, adapter.config if adapter else None)
    fingerprint = f"{self.fingerprint()} {dtype}"
    if (vq_dtype := index["images"].get("dtype", "float32")) != "float32":
      fingerprint += f", VQGAN in {vq_dtype}"
    if quantize:
      fingerprint += f", quantized to {quantize}"
    backbone = dataclasses.replace(self, checksums=tensors.checksums(transformer))
    return Weights(network.on_mesh(devices), fingerprint, backbone)

  def check_files(self, index: Index) -> None:
    """Checks nothing beyond what `open` has, since the weights are too large to load twice."""

  def write(
    self,
    network: Network,
    processor: Processor,
    folder: epath.Path,
    write_base: Callable[[epath.Path], None],
  ) -> dict[str, Any]:
    """Writes an adapter in PEFT's format, or a model with no adapter in Hugging Face's.

    If the base's weights have changed since loading, they are saved beside the adapter.
    """
    frozen, transformer = self.frozen_checkpoint(), network.transformer()
    checksums = tensors.checksums(transformer)
    if not network.adapter:
      weights = tensors.to_tensors(transformer)
      chameleon_hub.write(dataclasses.replace(frozen, tensors=weights), folder)
      # A checkpoint's fingerprint skips most layers, so the index gets a digest of all the weights.
      return {"digest": outputs.digest(sorted(checksums.items()))[:8]}
    changed = {name for name, value in checksums.items() if self.checksums.get(name) != value}
    if network.adapter.trains_head:
      changed.discard(_HEAD)
    base = self
    if changed:
      write_base(folder / OWN_BASE)
      base = _find_files(folder / OWN_BASE, None, None)
    values = tensors.to_tensors(transformer, (lora.trained_weights(network.adapter), lora.Gain))
    adapter = (base.adapter or Adapter()).with_values(network.adapter, values, frozen)
    adapters.write(adapter, folder, base.base, base.revision, frozen.vq.config)
    index = {"vqgan": base.vqgan}
    if base.digest:
      index["base_digest"] = base.digest
    return index

  def export(
    self,
    index: Index,
    folder: epath.Path,
    dtype: str,
    to: str,
    read_processor: Callable[[], Processor],
  ) -> dict[str, Any]:
    """Writes a Hugging Face checkpoint with any adapter merged in, tensor by tensor on the host.

    Both transformers and this package read the result.
    """
    if to == "peft":
      raise ValueError("an adapter for Chameleon is saved in PEFT's format already")
    checkpoint = self.adapter.merge_into(self.checkpoint) if self.adapter else self.checkpoint
    weights = _weights_to_export(checkpoint, dtype)
    chameleon_hub.write(dataclasses.replace(checkpoint, tensors=weights), folder)
    exported = {key: value for key, value in index.items() if key not in ("vqgan", "base_digest")}
    if "base_digest" in index or self.digest:
      exported["digest"] = outputs.digest(self.fingerprint())[:8]
    return exported

  def trained_head_rows(self, train_head: bool | str, codes: slice) -> range:
    return range(codes.start, codes.stop) if train_head == "images" else range(0)

  def saves_only_adapter(self, network: Network) -> bool:
    return network.adapter is not None

  def check_can_write(self, folder: epath.Path) -> None:
    if str(files.absolute_path(folder)) == self.base:
      raise FileExistsError(f"{folder} holds the weights that this model was loaded from")

  def base_head(self) -> Callable[[], np.ndarray]:
    return self._read_head

  def without_adapter(self) -> "Chameleon":
    if not (self.adapter and self.adapter.config):
      return self
    replaced = set(self.adapter.replaced)
    if others := replaced - {_HEAD}:
      raise ValueError(f"this adapter also replaces {min(others)}; load its base, {self.base}")
    kept = {name: value for name, value in self.checksums.items() if name not in replaced}
    return dataclasses.replace(self, adapter=None, checksums=kept)

  def _read_head(self) -> np.ndarray:
    """Reads the output head, as [width, vocabulary]."""
    return self.frozen_checkpoint().tensors[_HEAD].T


def load_vqgan(source: Location) -> VQGAN:
  """Returns the VQGAN of Meta's vqgan.ckpt or of a checkpoint, to give to another model."""
  vq = _read_vq(source)
  return VQGAN(vq.config, vq.read(), "meta")


def _text_tokenizer(checkpoint: Checkpoint) -> ChameleonText:
  return ChameleonText(checkpoint.tokenizer_json, checkpoint.config.vocab_size)


def _find_files(source: Location, adapter: Location | None, vqgan: Location | None) -> Chameleon:
  """Finds the checkpoint. If `source` is an adapter, its base is beside it or is named by it."""
  folder, revision = find_model(source), None
  adapter_folder = find_model(adapter) if adapter else None
  if (folder / adapter_config.FILE).exists():
    adapter_folder = adapter_folder or folder
    has_base = chameleon_hub.holds_checkpoint(folder) or chameleon_meta.find(folder)
    if adapter and not has_base:
      raise ValueError(f"{source} is an adapter already; give its base model with --adapter")
    if not has_base or (not adapter and _holds_merged_copy(folder)):
      source, revision = adapter_config.read_base(folder)
      if epath.Path(source).name == OWN_BASE and (folder / OWN_BASE / INDEX).exists():
        source = folder / OWN_BASE  # The two may have been moved together.
      folder = _find_base(str(source), revision, folder)
  checkpoint = _read_checkpoint(folder)
  if vqgan:
    checkpoint = checkpoint.with_vq(_read_vq(vqgan))
  with files.record_errors_at(source):
    tensors.check_names(tensors.tensor_shapes(checkpoint.config), checkpoint.tensors)
  return Chameleon(
    checkpoint=checkpoint,
    adapter=adapters.read(adapter_folder, checkpoint) if adapter_folder else None,
    base=absolute_name(source),
    vqgan=absolute_name(vqgan) if vqgan else None,
    revision=revision,
    digest=_stored_digest(folder),
  )


def _stored_digest(folder: epath.Path) -> str:
  """Returns the digest of all the weights that we saved in a folder, or "" if we saved none."""
  with files.record_errors_at(folder / INDEX):
    return str(files.read_optional_json(folder / INDEX).get("digest", ""))


def _holds_merged_copy(folder: epath.Path) -> bool:
  """Returns whether the weights in an adapter's folder already have the adapter merged in.

  Applying the adapter to such weights would apply it twice. The check needs the base model that the
  adapter names. If that base is not on this machine, the result is False.
  """
  name, revision = adapter_config.read_base(folder)
  try:
    base, own = _read_checkpoint(find_downloaded(name, revision)), _read_checkpoint(folder)
    return adapters.read(folder, own).is_merged_in(own, base)
  except (OSError, ValueError, KeyError):  # It is gone, or is a model of another shape.
    return False


def _find_base(base: str, revision: str | None, adapter: epath.Path) -> epath.Path:
  """Returns the folder of the base model that an adapter names."""
  advice = f"use --model=BASE --adapter={adapter}"
  if not base:
    raise ValueError(f"{adapter} names no base model; {advice}")
  try:
    return find_folder(base, revision)
  except FileNotFoundError as error:
    raise FileNotFoundError(f"base model {error}; {advice}") from error


def _read_checkpoint(folder: epath.Path) -> Checkpoint:
  """Opens a checkpoint in Hugging Face's layout or in Meta's."""
  may_be_meta_layout = folder.is_dir() and not chameleon_hub.holds_checkpoint(folder)
  if may_be_meta_layout and (found := chameleon_meta.find(folder)):
    return chameleon_meta.read(found)
  if (folder / chameleon_hub.CONFIG).exists():
    return chameleon_hub.read(folder)
  raise FileNotFoundError(f"{folder}: not a model folder: no mvot.json, config.json or params.json")


def _read_vq(source: Location) -> VQWeights:
  """Opens the VQGAN of a trained tokenizer, of Meta's vqgan.ckpt, or of another checkpoint."""
  path = find_folder(source)
  if vq_files.holds_tokenizer(path):
    return vq_files.read_weights(path)
  if not path.is_dir():
    return chameleon_meta.read_vq(path)
  found = [*files.glob(path, "vqgan.ckpt"), *files.glob(path, "tokenizer/vqgan.ckpt")]
  return chameleon_meta.read_vq(found[0]) if found else _read_checkpoint(path).vq


def _weights_to_export(checkpoint: Checkpoint, dtype: str) -> LazyTensors:
  """Returns lazy weights in `dtype`. The VQGAN and the tokenizer are checked before any write."""
  shapes, weights = tensors.tensor_shapes(checkpoint.config), checkpoint.tensors
  checkpoint.vq.read()
  _text_tokenizer(checkpoint).vocabulary(checkpoint.vq.config.num_embeddings)

  def read(name: str) -> np.ndarray:
    tensor = tensors.check_tensor(name, weights[name], shapes[name])
    return tensor.astype(dtype) if dtype else tensor

  return LazyTensors.from_function(read, shapes)
