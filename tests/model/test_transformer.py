import dataclasses
import json

import jax
import ml_dtypes  # noqa: F401  Lets safetensors read bfloat16.
import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers
from flax import nnx

from mvot_jax.checkpoints.tensors import from_tensors, tensor_shapes, to_tensors
from mvot_jax.model import sharding
from mvot_jax.model.config import TransformerConfig
from mvot_jax.model.transformer import Transformer, stack_layers
from mvot_jax.sampling.clients import Request
from mvot_jax.sampling.config import DecodeConfig
from mvot_jax.sampling.decode_loop import place_weights
from mvot_jax.sampling.sampler import Sampler
from mvot_jax.tokenizers.vocabulary import CodeByCode, Vocabulary, make_grammar

FIELDS = [field.name for field in dataclasses.fields(TransformerConfig)]
forward = nnx.jit(Transformer.__call__)


@pytest.fixture(scope="module")
def hub(fixtures):
  folder = fixtures / "chameleon/hub"
  config = json.loads((folder / "config.json").read_text())
  tensors = {
    name: tensor
    for shard in folder.glob("*.safetensors")
    for name, tensor in safetensors.numpy.load_file(shard).items()
    if "vqmodel" not in name
  }
  config = TransformerConfig(**{name: config[name] for name in FIELDS})
  return config, tensors, np.load(folder / "expected.npz")


def test_logits_match_the_reference_checkpoint(hub):
  config, tensors, expected = hub
  logits = forward(from_tensors(config, tensors), expected["input_ids"])
  np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)


def test_sharded_logits_match_the_reference_checkpoint(hub):
  config, tensors, expected = hub
  graph, params = nnx.split(from_tensors(config, tensors))
  mesh = sharding.make_mesh("fsdp=2,tensor=2")
  transformer = nnx.merge(graph, sharding.place(params, mesh))
  assert transformer.layers[0].mlp.up_proj.kernel[...].addressable_shards[0].data.shape == (32, 96)
  with jax.set_mesh(mesh):
    logits = forward(transformer, expected["input_ids"])
  np.testing.assert_allclose(logits, expected["logits"], atol=1e-4)


@pytest.mark.parametrize("swin_norm", [False, True])
def test_grouped_queries_and_swin_norm_match_transformers(swin_norm):
  config = TransformerConfig(
    vocab_size=40,
    hidden_size=32,
    intermediate_size=48,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    rms_norm_eps=1e-3,
    swin_norm=swin_norm,
  )
  rng = np.random.default_rng(0)
  tensors = {n: rng.normal(0, 0.4, s).astype("f") for n, s in tensor_shapes(config).items()}
  tiny_vq = {"base_channels": 32, "channel_multiplier": [1], "num_embeddings": 4}
  peer = transformers.ChameleonForConditionalGeneration(
    transformers.ChameleonConfig(
      **dataclasses.asdict(config), vocabulary_map={"<image>": 39}, vq_config=tiny_vq
    )
  )
  missing, extra = peer.load_state_dict({n: torch.tensor(t) for n, t in tensors.items()}, False)
  assert not extra and all("vqmodel" in name for name in missing)
  ids = rng.integers(39, size=(2, 17))
  with torch.no_grad():
    expected = peer.lm_head(peer.model(torch.tensor(ids)).last_hidden_state)
  np.testing.assert_allclose(forward(from_tensors(config, tensors), ids), expected, atol=1e-4)


def test_the_default_config_has_the_size_of_the_7b():
  total, vqgan = 7_082_385_283, 68_718_467
  assert sum(map(np.prod, tensor_shapes(TransformerConfig()).values())) == total - vqgan


def test_tensors_round_trip_and_faults_name_the_tensor(hub):
  config, tensors, _ = hub
  exported = dict(to_tensors(from_tensors(config, tensors)))
  np.testing.assert_equal(exported, {name: t.astype("f") for name, t in tensors.items()})
  head = exported.pop("lm_head.weight")
  for changes in ({}, {"lm_head.weight": head.T}, {"lm_head.weight": head, "lm_head.bias": head}):
    with pytest.raises(ValueError, match="tensor lm_head"):
      from_tensors(config, exported | changes)


def test_stacked_layers_decode_what_the_separate_ones_predict(hub):
  config, tensors, expected = hub
  transformer, (ids, *_) = from_tensors(config, tensors), expected["input_ids"]
  stack_layers(transformer)
  vocabulary = dataclasses.replace(Vocabulary.small(32, 0), size=config.vocab_size)
  model, grammar = (
    place_weights(transformer, sharding.make_mesh()),
    make_grammar(CodeByCode(vocabulary), 6, 1),
  )

  def ask():
    return (yield Request(context=ids.tolist(), grammar_states=range(1, 7)))

  ((_, reply),) = Sampler(model, grammar, DecodeConfig(decoding="plain"), 1, 64).run([ask()])
  logits = forward(from_tensors(config, tensors), np.array([[*ids, *reply.tokens]]))
  scores = jax.nn.log_softmax(logits[0, -7:-1, vocabulary.codes])
  assert reply.tokens == (scores.argmax(axis=-1) + vocabulary.first_code).tolist()
  assert reply.log_probability == pytest.approx(float(scores.max(axis=-1).sum()), abs=1e-4)
