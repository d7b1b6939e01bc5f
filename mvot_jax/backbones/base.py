"""A `Backbone` says how one family of transformer weights is read, written and tuned."""

import abc
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from etils import epath

from mvot_jax.io.files import Location
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.network import Network
from mvot_jax.sequences.processor import Processor
from mvot_jax.tokenizers.codec import FrameCodec
from mvot_jax.tokenizers.text import TextTokenizer
from mvot_jax.tokenizers.vocabulary import Vocabulary

Index = Mapping[str, Any]  # The contents of `mvot.json`, in the newest format.


class ModelFiles(NamedTuple):
  """Where a user says that a model is. `load` explains each field."""

  source: Location
  adapter: Location | None = None
  vqgan: Location | None = None
  vq_dtype: str = ""


class Tokenizers(NamedTuple):
  """A model's stored tokenizers. `images` is None if the image tokenizer was a user's own."""

  text: TextTokenizer
  images: FrameCodec | None
  vocabulary: Vocabulary


class Weights(NamedTuple):
  """A network as it was read, its fingerprint, and the backbone that knows where it came from."""

  network: Network
  fingerprint: str
  backbone: "Backbone"


class Backbone(abc.ABC):
  """A model's family of weights, with the locations of the files that the model came from.

  Attributes:
    name: What a model's index calls the family.
    is_pretrained: Whether the weights come from elsewhere. Such a model is large, is sharded as it
      is read, and is tuned through an adapter. Otherwise it is small, and all of it is trained.
  """

  name: ClassVar[str]
  is_pretrained: ClassVar[bool]

  @classmethod
  @abc.abstractmethod
  def open(cls, where: ModelFiles, index: Index) -> Self:
    """Finds and checks a model's files, and reads no weights."""

  @abc.abstractmethod
  def read_config(self, index: Index) -> TransformerConfig:
    """Returns the transformer's sizes."""

  @abc.abstractmethod
  def read_tokenizers(self, index: Index) -> Tokenizers:
    """Returns the tokenizers that the files hold."""

  @abc.abstractmethod
  def read_weights(self, index: Index, dtype: str, mesh: str, quantize: str) -> Weights:
    """Reads the transformer, with any adapter."""

  @abc.abstractmethod
  def check_files(self, index: Index) -> None:
    """Raises if the files are damaged, as far as that is quick to tell."""

  @abc.abstractmethod
  def write(
    self,
    network: Network,
    processor: Processor,
    folder: epath.Path,
    write_base: Callable[[epath.Path], None],
  ) -> dict[str, Any]:
    """Writes the weights and the tokenizers, and returns the backbone's own fields of the index.

    `write_base` saves the model without its adapter, for an adapter whose base has changed.
    """

  @abc.abstractmethod
  def export(
    self,
    index: Index,
    folder: epath.Path,
    dtype: str,
    to: str,
    read_processor: Callable[[], Processor],
  ) -> dict[str, Any]:
    """Writes the files again for "mvot", "hf" or "peft", and returns the new folder's index."""

  @abc.abstractmethod
  def trained_head_rows(self, train_head: bool | str, codes: slice) -> range:
    """Returns the head's rows that train alone under `with_lora`, or refuses its `train_head`."""

  def saves_only_adapter(self, network: Network) -> bool:
    """Returns whether `write` leaves the base's weights where they are."""
    return False

  def check_can_write(self, folder: epath.Path) -> None:  # noqa: B027
    """Raises FileExistsError if the model still reads its weights from this folder."""

  def base_head(self) -> Callable[[], np.ndarray] | None:
    """Returns a function that reads the output head from disk again, or None if it cannot."""
    return None

  def without_adapter(self) -> Self:
    """Returns the backbone of the base model, or `self` if it was loaded with no adapter."""
    return self
