"""A VQGAN's codes for training: made in batches on all devices, and kept on disk."""

import hashlib
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from mvot_jax.episode import Image
from mvot_jax.io import files, hosts
from mvot_jax.model import sharding
from mvot_jax.tokenizers.codec import Codes, FrameCodec
from mvot_jax.tokenizers.vqgan import decode_codes, encode_pixels, vqgan_digest, vqgan_of

_FORMAT_VERSION = 1
PICTURES_ON_A_DEVICE = 4  # Each takes about 1 GiB in Chameleon's VQGAN.


class CodeCache:
  """Maps a picture to its codes, and codes to those after a round trip, by their contents.

  Every host must ask for the same pictures in the same order, from the thread that trains: then
  all of them run the same programs. With no folder, only the latest request is kept.
  """

  def __init__(self, codec: FrameCodec, mesh: Mesh, folder: epath.Path | None):
    self._vqgan = vqgan = vqgan_of(codec)
    self._resize, self._count = codec.resize, PICTURES_ON_A_DEVICE * mesh.size
    self._layout = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    # Hosts can share out only what is on the host. A single one keeps the copy that it has.
    weights = jax.device_get(vqgan.weights) if jax.process_count() > 1 else vqgan.weights
    self._weights = {name: sharding.put(weight, mesh) for name, weight in weights.items()}
    self._folder = folder / f"v{_FORMAT_VERSION}-{vqgan_digest(codec)}" if folder else None
    self._known = dict(_read(self._folder)) if self._folder else {}
    self._keys = weakref.WeakKeyDictionary[Any, bytes]()

  def codes(self, image: Image, round_trips: int = 0) -> Codes:
    """Of a picture that `encode` has been given. One that has codes keeps them."""
    if image.codes is not None:
      return image.codes
    codes = self._known[self._key_of(image)]
    for _ in range(round_trips):
      codes = self._known[_key(codes)]
    return codes.astype(np.int32)

  def encode(self, wanted: Iterable[tuple[Image, int]]) -> None:
    """Makes each picture available after up to so many round trips."""
    if not self._folder:
      self._known.clear()
    before, trips, images = len(self._known), dict[bytes, int](), dict[bytes, Image]()
    for image, round_trips in (pair for pair in wanted if pair[0].codes is None):
      key = self._key_of(image)
      trips[key], images[key] = max(round_trips, trips.get(key, 0)), image

    def pixels(key: bytes) -> np.ndarray:
      return self._vqgan.frame_pixels(self._resize(images[key].pixels))

    self._add(list(trips), lambda keys: self._spread(lambda row: pixels(keys[row])))
    while trips:
      trips = self._after_a_round_trip(trips)
    if self._folder and len(self._known) > before and hosts.is_first():
      _write(self._folder, dict(itertools.islice(self._known.items(), before, None)))

  def _key_of(self, image: Image) -> bytes:
    if image.source is None or image.source not in self._keys:
      self._keys[image.source] = _key(self._resize.reshape(image.pixels))
    return self._keys[image.source]

  def _after_a_round_trip(self, trips: dict[bytes, int]) -> dict[bytes, int]:
    """From known keys and the trips that they have left, to the same one trip on."""
    left, codes = dict[bytes, int](), {}
    for key, count in trips.items():
      if count:
        following = _key(self._known[key])
        left[following], codes[following] = max(count - 1, left.get(following, 0)), self._known[key]
    self._add(list(left), lambda keys: self._redrawn([codes[key] for key in keys]))
    return left

  def _add(self, keys: list[bytes], pixels: Callable[[Sequence[bytes]], jax.Array]) -> None:
    missing = [key for key in keys if key not in self._known]
    for start in range(0, len(missing), self._count):
      batch = missing[start : start + self._count]
      padded = batch + batch[:1] * (self._count - len(batch))  # One shape compiles once.
      codes = hosts.gather(encode_pixels(self._vqgan.config, self._weights, pixels(padded)))
      smallest = np.min_scalar_type(len(self._vqgan.codebook))
      self._known.update(zip(batch, codes.astype(smallest), strict=False))

  def _redrawn(self, codes: Sequence[Codes]) -> jax.Array:
    vqgan, placed = self._vqgan, self._spread(lambda row: codes[row].astype(np.int32))
    drawn = jax.device_put(decode_codes(vqgan.config, self._weights, placed), self._layout)
    own = {
      row: frame
      for shard in drawn.addressable_shards
      for row, frame in enumerate(
        vqgan.to_frames(np.asarray(shard.data)), shard.index[0].start or 0
      )
    }
    return self._spread(lambda row: vqgan.picture_pixels(own[row]))

  def _spread(self, make: Callable[[int], np.ndarray]) -> jax.Array:
    """A batch, of which each host makes the rows that its devices hold."""
    shares = self._layout.addressable_devices_indices_map((self._count,))
    parts = [
      jax.device_put(np.stack([make(row) for row in range(self._count)[index[0]]]), device)
      for device, index in shares.items()
      if index is not None
    ]
    shape = (self._count, *parts[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, self._layout, parts)


def _key(array: np.ndarray) -> bytes:
  """A picture has three axes and codes have two, so their keys never meet."""
  return hashlib.sha256(repr(array.shape).encode() + array.tobytes()).digest()[:16]


def _read(folder: epath.Path) -> Iterator[tuple[bytes, Codes]]:
  for path in files.glob(folder, "*.safetensors"):
    try:
      stored = safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError:  # A kill cut it short. Its pictures are encoded again.
      continue
    yield from zip(map(bytes, stored["keys"]), stored["codes"], strict=True)


def _write(folder: epath.Path, codes: dict[bytes, Codes]) -> None:
  keys = np.frombuffer(b"".join(codes), np.uint8).reshape(len(codes), -1)
  folder.mkdir(parents=True, exist_ok=True)
  data = safetensors.numpy.save({"keys": keys, "codes": np.stack(list(codes.values()))})
  (folder / f"{_key(keys).hex()}.safetensors").write_bytes(data)
