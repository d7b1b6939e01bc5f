"""Tiny language models that transformers makes and saves, with random weights."""

import functools

import pytest
import tokenizers
import torch
import transformers

import mvot_jax

TEMPLATE = (
  "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
  "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
  "vocab_size": 384,  # More rows than the tokenizer has tokens, as in Qwen.
  "hidden_size": 32,
  "intermediate_size": 64,
  "num_hidden_layers": 2,
  "num_attention_heads": 4,
  "num_key_value_heads": 2,
  "max_position_embeddings": 32768,
  "bos_token_id": None,
  "eos_token_id": [0, 2],
}


def make_tokenizer(template):
  backend = tokenizers.Tokenizer(tokenizers.models.BPE())
  backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
  backend.decoder = tokenizers.decoders.ByteLevel()
  trainer = tokenizers.trainers.BpeTrainer(
    vocab_size=370,
    special_tokens=["<|stop|>", "<|start|>", "<|end|>"],
    initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
    show_progress=False,
  )
  lakes = mvot_jax.draw_problems("frozenlake", 20)
  parts = (part for lake in lakes for part in lake.definition.true_episode(lake).parts)
  backend.train_from_iterator((getattr(part, "text", "") for part in parts), trainer)
  return transformers.PreTrainedTokenizerFast(
    tokenizer_object=backend, eos_token="<|stop|>", chat_template=template
  )


@pytest.fixture(scope="session")
def save_language_model(tmp_path_factory):
  """Returns a function from a family and its settings to a folder, and transformers' own model."""
  tokenizer = functools.cache(make_tokenizer)

  def save(family="llama", template=TEMPLATE, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | settings)
    peer = transformers.AutoModelForCausalLM.from_config(config).eval()
    for name, weight in peer.named_parameters():  # No norm or bias keeps its first value.
      scale = 0.3 if weight.ndim == 1 else weight.shape[-1] ** -0.5
      weight.data = scale * torch.randn_like(weight) + ("norm" in name)
    folder = tmp_path_factory.mktemp(family)
    peer.save_pretrained(folder)
    tokenizer(template).save_pretrained(folder)
    return folder, peer.requires_grad_(False)

  return save


@pytest.fixture(scope="session")
def llama_folder(save_language_model):
  return save_language_model(tie_word_embeddings=True, attention_bias=True)[0]


@pytest.fixture(scope="session")
def small_lakes():
  return mvot_jax.draw_problems("frozenlake", 60, sizes=[3])


@pytest.fixture(scope="session")
def drawing_llama(llama_folder, small_lakes):
  """It has image tokens and an adapter that is no longer zero, and sees all of its frames."""
  model = mvot_jax.new_model(small_lakes, backbone=mvot_jax.load(llama_folder), context="full")
  trainer = mvot_jax.Trainer(model.with_lora(4, targets=["q_proj", "v_proj", "down_proj"]))
  for _ in range(3):
    trainer.step([model.episode(small_lakes[0])])
  return trainer.model
