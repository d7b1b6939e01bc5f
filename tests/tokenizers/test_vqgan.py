import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from transformers.models.chameleon import modeling_chameleon

import mvot_jax
from mvot_jax.model import sharding
from mvot_jax.tokenizers.text import code_name
from mvot_jax.tokenizers.vocabulary import CodeByCode
from mvot_jax.tokenizers.vqgan import VQGAN, Resizing, encode_pixels, preprocess
from mvot_jax.tokenizers.vqgan_network import Network, VQConfig, nearest_codes, tensor_shapes


@pytest.fixture(scope="module")
def expected(chameleon):
  return np.load(chameleon / "hub/expected.npz")


@pytest.mark.parametrize("layout", ["hub", "native"])
def test_codes_and_pixels_match_the_reference(chameleon, expected, layout):
  tokenizer = mvot_jax.load(chameleon / layout).image_tokenizer
  codes = tokenizer.encode(expected["pixel_values"].transpose(0, 2, 3, 1))
  np.testing.assert_array_equal(codes, expected["codes"].reshape(2, 8, 8))
  decoded = tokenizer.decode(codes).transpose(0, 3, 1, 2)
  np.testing.assert_allclose(decoded, expected["decoded"], atol=1e-4)


@pytest.mark.parametrize("recipe", ["hf", "meta"])
def test_preprocessing_matches_the_reference(expected, recipe):
  pixels = preprocess(expected["image_rgba"], Resizing.to(32), recipe).transpose(2, 0, 1)
  np.testing.assert_allclose(pixels, expected[f"image_{recipe}"], atol=1e-6)


def test_an_encoder_with_attention_in_its_levels_matches_transformers():
  config = VQConfig(
    embed_dim=4,
    num_embeddings=9,
    latent_channels=5,
    resolution=8,
    base_channels=32,
    channel_multiplier=(1, 2),
    attn_resolutions=(4,),
  )
  torch.manual_seed(0)
  peer_config = modeling_chameleon.ChameleonVQVAEConfig(**json.loads(json.dumps(vars(config))))
  peer = modeling_chameleon.ChameleonVQVAE(peer_config).eval()
  tensors = {name: tensor.numpy() for name, tensor in peer.state_dict().items()}
  assert {n: s for n, s in tensor_shapes(config).items() if not n.startswith("decoder")} == {
    name: tensor.shape for name, tensor in tensors.items()
  }
  pixels = torch.rand(1, 3, 8, 8) * 2 - 1
  latents = peer.quant_conv(peer.encoder(pixels)).detach().permute(0, 2, 3, 1)
  network = Network(config, lambda name, _: tensors[name])
  ours = jax.jit(network.latents)(pixels.permute(0, 2, 3, 1).numpy())
  np.testing.assert_allclose(ours, latents, atol=1e-5)


def test_rows_are_encoded_as_the_reference_encodes_them(hub_model, expected):
  text, vocabulary = hub_model.processor.text, hub_model.processor.vocabulary
  for ids, prompt, answer, codes in zip(
    *(expected[name] for name in ("input_ids", "prompts", "answers", "codes")), strict=True
  ):
    row = [vocabulary.bos]
    for turn in (str(prompt), str(answer)):
      before, has_picture, after = turn.partition("<image>")
      picture = CodeByCode(vocabulary).tokens(codes) if has_picture else []
      row += [*text.encode(before), *picture, *text.encode(after), vocabulary.sep]
    assert row == ids.tolist()
  assert code_name(127) == "IMGIMGBCHZ"


def rebuilt(model, recipe="hf", dtype="float32", **tensors):
  vq = model.backbone.checkpoint.vq
  return VQGAN(vq.config, vq.read() | tensors, recipe, dtype)


def test_the_digest_follows_weights_settings_and_dtype(hub_model):
  other = {"decoder.conv_out.bias": np.ones(3, "f")}
  changes = [{}, {"recipe": "meta"}, {"dtype": "bfloat16"}, other]
  digests = [rebuilt(hub_model, **change).digest for change in changes]
  assert len(set(digests)) == 4 and digests[0] == hub_model.image_tokenizer.digest


def test_a_sharded_batch_gets_the_references_codes(hub_model, expected):
  images, mesh = hub_model.image_tokenizer, sharding.make_mesh("data=2")
  pixels = sharding.put(expected["pixel_values"].transpose(0, 2, 3, 1), mesh, "batch")
  codes = encode_pixels(images.config, sharding.place(images.weights, mesh), pixels)
  assert codes.addressable_shards[0].data.shape == (1, 8, 8)
  np.testing.assert_array_equal(codes, expected["codes"].reshape(2, 8, 8))


def test_bfloat16_follows_transformers_in_bfloat16(hub_model):
  vq = hub_model.backbone.checkpoint.vq
  config = modeling_chameleon.ChameleonVQVAEConfig(**json.loads(json.dumps(vars(vq.config))))
  peer = modeling_chameleon.ChameleonVQVAE(config).eval()
  peer.load_state_dict({name: torch.tensor(vq.tensors[name]) for name in peer.state_dict()})
  pixels = np.random.default_rng(0).uniform(-1, 1, (16, 32, 32, 3)).astype("f")
  with torch.no_grad():
    peer.bfloat16()
    latents = peer.quant_conv(peer.encoder(torch.tensor(pixels).permute(0, 3, 1, 2).bfloat16()))
    theirs = peer.quantize(latents)[2].reshape(16, 8, 8).numpy()
  low = rebuilt(hub_model, dtype="bfloat16")
  given = jnp.asarray(latents.permute(0, 2, 3, 1).float().numpy(), jnp.bfloat16)
  found = jax.jit(nearest_codes)(given, low.weights["quantize.embedding.weight"])
  np.testing.assert_array_equal(found, theirs)
  # Sums are taken in another order, so a rounding falls the other way now and then.
  wrong = [np.sum(images.encode(pixels) != theirs) for images in (low, hub_model.image_tokenizer)]
  assert wrong[0] < wrong[1]
  assert low.decode_frame(theirs[0]).shape == (32, 32, 3)
