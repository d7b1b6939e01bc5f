"""Each family of language models against transformers, and the configs that are refused."""

import json
import shutil

import huggingface_hub
import jax
import numpy as np
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers

import mvot_jax
from mvot_jax.tokenizers.chat_text import ChatText

IDS = np.random.default_rng(0).integers(0, 384, (2, 40))
LLAMA3 = {
  "rope_type": "llama3",
  "rope_theta": 500.0,
  "factor": 8.0,
  "low_freq_factor": 1.0,
  "high_freq_factor": 4.0,
  "original_max_position_embeddings": 64,
}
SLIDING = {"use_sliding_window": True, "sliding_window": 7}


def with_config(folder, tmp_path, drop=(), **changes):
  copy = shutil.copytree(folder, tmp_path / "model")
  record = json.loads((copy / "config.json").read_text())
  kept = {key: value for key, value in record.items() if key not in drop}
  (copy / "config.json").write_text(json.dumps(kept | changes))
  return copy


@pytest.mark.parametrize(
  ("family", "settings"),
  [
    ("llama", {"tie_word_embeddings": True, "rope_parameters": LLAMA3, "head_dim": 16}),
    ("llama", {"attention_bias": True, "mlp_bias": True}),
    ("mistral", {"sliding_window": 7}),
    ("qwen2", {"tie_word_embeddings": True, **SLIDING, "max_window_layers": 0}),
    ("qwen2", {**SLIDING, "max_window_layers": 2}),
    ("qwen3", {"head_dim": 12, "rms_norm_eps": 1e-2}),
  ],
)
def test_logits_are_those_of_transformers(save_language_model, family, settings):
  folder, peer = save_language_model(family, **settings)
  expected = peer(torch.tensor(IDS)).logits.numpy()
  np.testing.assert_allclose(mvot_jax.load(folder).logits(IDS), expected, atol=1e-4)


def test_a_config_from_transformers_4_means_the_same(save_language_model, tmp_path):
  folder, peer = save_language_model(rope_parameters=LLAMA3)
  scaling = {key: value for key, value in LLAMA3.items() if key != "rope_theta"}
  old = with_config(
    folder, tmp_path, ["rope_parameters", "head_dim"], rope_theta=500, rope_scaling=scaling
  )
  expected = peer(torch.tensor(IDS)).logits.numpy()
  np.testing.assert_allclose(mvot_jax.load(old).logits(IDS), expected, atol=1e-4)


def test_tied_tables_are_held_once_unless_they_were_stored_apart(llama_folder, tmp_path):
  assert "lm_head" not in mvot_jax.load(llama_folder).params
  folder = shutil.copytree(llama_folder, tmp_path / "model")
  weights = safetensors.torch.load((folder / "model.safetensors").read_bytes())
  weights["lm_head.weight"] = -weights["model.embed_tokens.weight"]
  safetensors.torch.save_file(weights, folder / "model.safetensors", {"format": "pt"})
  peer = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
  expected = peer(torch.tensor(IDS)).logits.numpy()
  np.testing.assert_allclose(mvot_jax.load(folder).logits(IDS), expected, atol=1e-4)


def test_a_quantized_or_sharded_model_keeps_its_biases(llama_folder):
  exact = mvot_jax.load(llama_folder).logits(IDS)
  sharded = mvot_jax.load(llama_folder, mesh="fsdp=2,tensor=2").logits(IDS)
  np.testing.assert_allclose(sharded, exact, atol=1e-4)
  assert 0 < np.abs(mvot_jax.load(llama_folder, quantize="int8").logits(IDS) - exact).max() < 0.15


@pytest.mark.parametrize(
  ("changes", "name"),
  [
    ({"model_type": "gpt2"}, "model_type is 'gpt2'"),
    ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
    ({"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}, "'yarn'"),
    ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ({"quantization_config": {"bits": 4}}, "quantization_config"),
    ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "auto_map"),
    ({"model_type": "qwen2", **SLIDING, "max_window_layers": 1}, "only some layers"),
    ({"hidden_size": "wide"}, "hidden_size"),
  ],
)
def test_what_we_cannot_compute_is_refused_before_its_weights_download(
  llama_folder, tmp_path, monkeypatch, changes, name
):
  folder, asked = with_config(llama_folder, tmp_path, **changes), []

  def download(_, *, revision, allow_patterns):
    asked.extend(allow_patterns)
    return str(folder)

  monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
  for source in ("someone/model", folder):
    with pytest.raises(ValueError, match=name):
      mvot_jax.load(source)
  assert asked == ["config.json"]


def test_a_first_part_is_asked_for_in_the_models_own_chat_template(drawing_llama, llama_folder):
  processor, asked = drawing_llama.processor, mvot_jax.Episode((mvot_jax.Text("Go left."),))
  peer = transformers.AutoTokenizer.from_pretrained(llama_folder)
  chat = [{"role": "user", "content": "Go left."}]
  expected = peer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
  assert [*processor.context_tokens(asked), *processor.part_opening(asked)] == expected
  assert processor.text.encode_chat(chat) == expected
  assert processor.vocabulary.sep == peer.convert_tokens_to_ids("<|end|>")


def test_a_sentencepiece_model_gets_the_tokens_of_its_template_whatever_the_date():
  backend = tokenizers.Tokenizer(tokenizers.models.BPE())
  backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
  trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<s>", "</s>"], show_progress=False)
  backend.train_from_iterator(["26 Jul 2024 [INST] Go left. [/INST]\n"], trainer)
  template = '<s>{{ strftime_now("%d %b %Y") }} [INST] {{ messages[0].content }} [/INST]'
  text = ChatText(backend.to_str(), {"eos_token": "</s>", "chat_template": template}, [], 100)
  vocabulary = text.vocabulary()
  expected = backend.encode("<s>26 Jul 2024 [INST] Go left. [/INST]").ids
  assert [*vocabulary.opening, *text.encode("Go left."), *vocabulary.handover] == expected


def test_a_users_text_stays_text_and_no_other_token_is_text(drawing_llama, llama_folder):
  text, vocabulary = drawing_llama.processor.text, drawing_llama.processor.vocabulary
  ids = text.encode("a<|end|>b")
  assert jax.jit(vocabulary.is_text)(np.array(ids)).all()
  assert text.decode(ids) == "a<|end|>b"
  tokens = len(transformers.AutoTokenizer.from_pretrained(llama_folder))
  assert np.flatnonzero(vocabulary.text_mask()).tolist() == list(range(3, tokens))


def test_a_model_with_no_template_and_no_start_token_opens_with_its_stop(save_language_model):
  vocabulary = mvot_jax.load(save_language_model("qwen2", template=None)[0]).processor.vocabulary
  assert (vocabulary.opening, vocabulary.sep) == ((0,), 0)


def test_a_model_with_no_image_tokens_says_how_to_get_them(llama_folder, mvot_error, tmp_path):
  line = mvot_error("solve", model=llama_folder, task="maze", out=tmp_path)
  assert "has no image tokens; tune it" in line
