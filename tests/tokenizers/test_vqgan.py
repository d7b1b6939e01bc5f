import json

import jax
import numpy as np
import pytest
import torch
from transformers.models.chameleon import modeling_chameleon

import mvot_jax
from mvot_jax.tokenizers.chameleon_text import code_name
from mvot_jax.tokenizers.vqgan import preprocess
from mvot_jax.tokenizers.vqgan_network import Network, VQConfig, tensor_shapes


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
  pixels = preprocess(expected["image_rgba"], 32, recipe).transpose(2, 0, 1)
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
  text, vocabulary = hub_model._codec.text, hub_model._codec.vocabulary
  for ids, prompt, answer, codes in zip(
    *(expected[name] for name in ("input_ids", "prompts", "answers", "codes")), strict=True
  ):
    row = [vocabulary.bos]
    for turn in (str(prompt), str(answer)):
      before, has_picture, after = turn.partition("<image>")
      picture = vocabulary.frame_tokens(codes) if has_picture else []
      row += [*text.encode(before), *picture, *text.encode(after), vocabulary.sep]
    assert row == ids.tolist()
  assert code_name(127) == "IMGIMGBCHZ"
