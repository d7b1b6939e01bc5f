"""Our logits against PEFT's, for each kind of adapter that PEFT saves for the small checkpoint.

Run it from the repository root:

  python benchmarks/adapter_logits.py
"""

import dataclasses
import shutil
import tempfile
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import peft
import torch
import transformers

import mvot_jax

HUB = Path(__file__).parents[1] / "tests/fixtures/chameleon/hub"
NEW_TOKENS = ["<latent>", "<sketch>", "zigzag"]
_TABLES, _NEW_ROWS = ["embed_tokens", "lm_head"], [448, 449, 450]


@dataclasses.dataclass(frozen=True)
class Kind:
  settings: Mapping[str, Any]  # Of `peft.LoraConfig`; with `token_indices`, of trainable tokens.
  tied: bool = False
  adds_tokens: bool = False
  pad_to: int | None = None
  compiled: bool = False
  safetensors: bool = True


KINDS = {
  "plain": Kind({}),
  "adapter_model.bin": Kind({}, safetensors=False),
  "compiled base": Kind({}, compiled=True),
  "all-linear": Kind({"target_modules": "all-linear"}),
  "regular expression": Kind({"target_modules": r".*\.1\.self_attn\.[qv]_proj|.*\.0\..*up_proj"}),
  "layers_to_transform": Kind({"layers_to_transform": [1], "layers_pattern": "layers"}),
  "layers_to_transform=0": Kind({"layers_to_transform": 0}),
  "exclude_modules": Kind({"exclude_modules": ["layers.0.self_attn.v_proj"]}),
  "rank_pattern": Kind({"rank_pattern": {"v_proj": 2, r"layers\.1\..*q_proj": 7}}),
  "alpha_pattern": Kind({"alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20}}),
  "rsLoRA": Kind({"use_rslora": True, "rank_pattern": {"v_proj": 9}}),
  "DoRA": Kind({"use_dora": True, "layers_to_transform": [1]}),
  "DoRA on the tables": Kind({"use_dora": True, "target_modules": ["o_proj", *_TABLES]}),
  "bias=all": Kind({"bias": "all"}),
  "bias=lora_only": Kind({"bias": "lora_only"}),
  "saved tables": Kind({"modules_to_save": _TABLES}),
  "saved embeddings": Kind({"modules_to_save": ["embed_tokens"]}),
  "saved norms and MLP": Kind({"modules_to_save": ["norm", "q_norm", "layers.1.mlp"]}),
  "LoRA on the tables": Kind({"target_modules": ["q_proj", *_TABLES]}),
  "LoRA on the head alone": Kind({"target_modules": ["lm_head"]}),
  "resized": Kind({}, adds_tokens=True),
  "resized, saved tables": Kind({"modules_to_save": _TABLES}, adds_tokens=True),
  "resized and padded": Kind({"modules_to_save": _TABLES}, adds_tokens=True, pad_to=64),
  "resized, LoRA on the tables": Kind({"target_modules": ["q_proj", *_TABLES]}, adds_tokens=True),
  "resized, LoRA on the embeddings": Kind(
    {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}, adds_tokens=True
  ),
  "trainable tokens": Kind({"trainable_token_indices": [200, 7, 150]}),
  "trainable tokens by table": Kind(
    {"trainable_token_indices": {"embed_tokens": [9, 5], "lm_head": [300]}}
  ),
  "trainable tokens, resized": Kind({"trainable_token_indices": _NEW_ROWS}, adds_tokens=True),
  "trainable tokens alone": Kind({"token_indices": [200, 7]}),
  "tied": Kind({}, tied=True),
  "tied, resized": Kind({}, tied=True, adds_tokens=True),
  "tied, saved embeddings": Kind({"modules_to_save": ["embed_tokens"]}, tied=True),
  "tied, saved head": Kind({"modules_to_save": ["lm_head"]}, tied=True),
  "tied, saved and kept tied": Kind(
    {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, tied=True
  ),
  "tied, LoRA on the embeddings": Kind({"target_modules": ["q_proj", "embed_tokens"]}, tied=True),
  "tied, LoRA kept tied": Kind(
    {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True}, tied=True
  ),
  "tied, trainable tokens": Kind({"trainable_token_indices": [200, 7]}, tied=True),
  "tied, trainable tokens, resized": Kind(
    {"trainable_token_indices": _NEW_ROWS}, tied=True, adds_tokens=True
  ),
}


def open_peer(folder: Path) -> Any:
  kind = transformers.ChameleonForConditionalGeneration
  return kind.from_pretrained(folder, dtype=torch.float32)


def logits_of(peer: Any, ids: np.ndarray) -> np.ndarray:
  """Applies the head by hand, because transformers masks the logits of image tokens."""
  peer = peer.get_base_model() if isinstance(peer, peft.PeftModel) else peer
  with torch.no_grad():
    return peer.lm_head(peer.model(torch.tensor(ids)).last_hidden_state).numpy()


def every_token(size: int) -> np.ndarray:
  return np.resize(np.random.default_rng(0).permutation(size), (8, 64))


def save_peer(peer: Any, folder: Path, **saving: Any) -> Path:
  """transformers has no VQ decoder, so this loads only with `vqgan=HUB`."""
  peer.save_pretrained(folder, **saving)
  for name in ("tokenizer.json", "preprocessor_config.json"):
    shutil.copyfile(HUB / name, folder / name)
  return folder


def save_tied(folder: Path) -> Path:
  peer = open_peer(HUB)
  peer.config.tie_word_embeddings = True
  peer.model.embed_tokens.weight.data *= 0.2  # Keeps the logits at their usual size.
  peer.lm_head.weight = peer.model.embed_tokens.weight
  return save_peer(peer, folder)


def save_adapter(kind: Kind, base: Path, folder: Path, **saving: Any) -> Any:
  """Returns PEFT's model, in which all that it would train has moved."""
  torch.manual_seed(0)
  peer = open_peer(base)
  if kind.adds_tokens:
    tokenizer = transformers.AutoTokenizer.from_pretrained(HUB)
    tokenizer.add_tokens(NEW_TOKENS[:2], special_tokens=True)
    tokenizer.add_tokens(NEW_TOKENS[2:])
    tokenizer.save_pretrained(folder)
    peer.resize_token_embeddings(len(tokenizer), kind.pad_to, mean_resizing=False)
  if kind.compiled:
    peer = torch.compile(peer, backend="eager")
  if "token_indices" in kind.settings:
    config = peft.TrainableTokensConfig(**kind.settings)
  else:
    usual = {"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]}
    config = peft.LoraConfig(**usual | dict(kind.settings))
  with warnings.catch_warnings(action="ignore"):
    peer = peft.get_peft_model(peer, config)
    for weight in peer.parameters():
      if weight.requires_grad:
        weight.data += 0.05 * torch.randn_like(weight)
    peer.save_pretrained(folder, safe_serialization=kind.safetensors, **saving)
  return peer


def difference(kind: Kind, base: Path, folder: Path) -> float:
  peer = save_adapter(kind, base, folder)
  ids = every_token(peer.config.vocab_size)
  ours = mvot_jax.load(base, adapter=folder, vqgan=HUB if kind.tied else None).logits(ids)
  return float(np.abs(ours - logits_of(peer, ids)).max())


def main() -> None:
  transformers.logging.set_verbosity_error()
  transformers.logging.disable_progress_bar()
  with tempfile.TemporaryDirectory() as scratch:
    tied = save_tied(Path(scratch, "tied"))
    for index, (name, kind) in enumerate(KINDS.items()):
      found = difference(kind, tied if kind.tied else HUB, Path(scratch, str(index)))
      print(f"{name:34}{found:.1e}", flush=True)


if __name__ == "__main__":
  main()
