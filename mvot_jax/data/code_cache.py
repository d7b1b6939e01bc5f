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
IMAGES_PER_DEVICE = 4  # Each takes about 1 GiB in Chameleon's VQGAN.


class CodeCache:
  """A map from an image to its codes, and from codes to those after a round trip, by content.

  Every host must ask for the same images in the same order, from the thread that trains: then all
  of them run the same programs. With no folder, only the latest request is kept.
  """

  def __init__(self, codec: FrameCodec, mesh: Mesh, folder: epath.Path | None):
    self._vqgan = vqgan = vqgan_of(codec)
    self._resize = codec.resize
    self._batch_size = IMAGES_PER_DEVICE * mesh.size
    self._sharding = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    # With several hosts, only arrays in host memory can be sharded. One host needs no copy.
    weights = jax.device_get(vqgan.weights) if jax.process_count() > 1 else vqgan.weights
    self._weights = {name: sharding.put(weight, mesh) for name, weight in weights.items()}
    self._folder = folder / f"v{_FORMAT_VERSION}-{vqgan_digest(codec)}" if folder else None
    self._codes = dict(_read_codes(self._folder)) if self._folder else {}
    self._image_keys = weakref.WeakKeyDictionary[Any, bytes]()

  def codes(self, image: Image, round_trips: int = 0) -> Codes:
    """Returns an image's own codes if it has any, and else those that `encode` has cached."""
    if image.codes is not None:
      return image.codes
    codes = self._codes[self._image_key(image)]
    for _ in range(round_trips):
      codes = self._codes[_array_key(codes)]
    return codes.astype(np.int32)

  def encode(self, requests: Iterable[tuple[Image, int]]) -> None:
    """Caches the codes for each (image, round trips) pair, and saves new ones to any folder."""
    if not self._folder:
      self._codes.clear()
    old_count = len(self._codes)
    images, trips = dict[bytes, Image](), dict[bytes, int]()
    for image, round_trips in requests:
      if image.codes is None:
        key = self._image_key(image)
        images[key] = image
        trips[key] = max(round_trips, trips.get(key, 0))

    def read_pixels(keys: Sequence[bytes]) -> jax.Array:
      prepare = self._vqgan.frame_pixels
      return self._make_sharded_batch(lambda row: prepare(self._resize(images[keys[row]].pixels)))

    self._encode_missing(list(trips), read_pixels)
    while trips:
      trips = self._cache_round_trip(trips)
    if self._folder and len(self._codes) > old_count and hosts.is_first():
      _write_codes(self._folder, dict(itertools.islice(self._codes.items(), old_count, None)))

  def _image_key(self, image: Image) -> bytes:
    if image.source is None or image.source not in self._image_keys:
      self._image_keys[image.source] = _array_key(self._resize.reshape(image.pixels))
    return self._image_keys[image.source]

  def _cache_round_trip(self, trips: dict[bytes, int]) -> dict[bytes, int]:
    """Caches one more round trip of each key that has trips left, and returns the trips left."""
    trips_left, codes = dict[bytes, int](), dict[bytes, Codes]()
    for key, count in trips.items():
      if count:
        next_key = _array_key(self._codes[key])
        codes[next_key] = self._codes[key]
        trips_left[next_key] = max(count - 1, trips_left.get(next_key, 0))
    self._encode_missing(list(trips_left), lambda keys: self._decode([codes[key] for key in keys]))
    return trips_left

  def _encode_missing(
    self, keys: list[bytes], make_pixels: Callable[[Sequence[bytes]], jax.Array]
  ) -> None:
    """Encodes, batch by batch, the pixels of the keys that are not cached yet."""
    missing = [key for key in keys if key not in self._codes]
    dtype = np.min_scalar_type(len(self._vqgan.codebook))
    for start in range(0, len(missing), self._batch_size):
      batch = missing[start : start + self._batch_size]
      padded = batch + batch[:1] * (self._batch_size - len(batch))  # One shape compiles once.
      codes = hosts.gather(encode_pixels(self._vqgan.config, self._weights, make_pixels(padded)))
      self._codes.update(zip(batch, codes.astype(dtype), strict=False))

  def _decode(self, codes: Sequence[Codes]) -> jax.Array:
    """Decodes a batch of codes to frames, and returns those as the encoder takes them."""
    batch = self._make_sharded_batch(lambda row: codes[row].astype(np.int32))
    decoded = jax.device_put(decode_codes(self._vqgan.config, self._weights, batch), self._sharding)
    frames = dict[int, np.ndarray]()
    for shard in decoded.addressable_shards:
      first_row = shard.index[0].start or 0
      frames.update(enumerate(self._vqgan.to_frames(np.asarray(shard.data)), first_row))
    return self._make_sharded_batch(lambda row: self._vqgan.picture_pixels(frames[row]))

  def _make_sharded_batch(self, make_row: Callable[[int], np.ndarray]) -> jax.Array:
    """Returns a batch of which each host makes only the rows that its devices hold."""
    rows = range(self._batch_size)
    indices = self._sharding.addressable_devices_indices_map((self._batch_size,))
    shards = [
      jax.device_put(np.stack([make_row(row) for row in rows[index[0]]]), device)
      for device, index in indices.items()
      if index is not None
    ]
    shape = (self._batch_size, *shards[0].shape[1:])
    return jax.make_array_from_single_device_arrays(shape, self._sharding, shards)


def _array_key(array: np.ndarray) -> bytes:
  """Returns a hash of an array. It covers the shape, so an image's never equals that of codes."""
  return hashlib.sha256(repr(array.shape).encode() + array.tobytes()).digest()[:16]


def _read_codes(folder: epath.Path) -> Iterator[tuple[bytes, Codes]]:
  for path in files.glob(folder, "*.safetensors"):
    try:
      stored = safetensors.numpy.load(path.read_bytes())
    except safetensors.SafetensorError:  # The file is truncated, so its images are encoded again.
      continue
    yield from zip(map(bytes, stored["keys"]), stored["codes"], strict=True)


def _write_codes(folder: epath.Path, codes: dict[bytes, Codes]) -> None:
  keys = np.frombuffer(b"".join(codes), np.uint8).reshape(len(codes), -1)
  folder.mkdir(parents=True, exist_ok=True)
  data = safetensors.numpy.save({"keys": keys, "codes": np.stack(list(codes.values()))})
  (folder / f"{_array_key(keys).hex()}.safetensors").write_bytes(data)
