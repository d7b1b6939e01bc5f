"""Checks a real language model on our decoder: against transformers, and with an int8 base.

  python benchmarks/language_model_numerics.py HuggingFaceTB/SmolLM2-135M-Instruct

The text is the prose of Python's own reference, which every installation has.
"""

import sys
from pydoc_data.topics import topics

import numpy as np
import optax
import torch
import transformers

import mvot_jax
from mvot_jax.experiments.probe.jax_backends import ChatBackend
from mvot_jax.experiments.probe.prompts import Prompt

TEXT = " ".join(" ".join(topics[name] for name in ("objects", "execmodel", "exceptions")).split())
ROWS, LENGTH, REPLY_TOKENS = 8, 256, 48
QUESTIONS = ("Why is the sky blue?", "Mira has 3 pears and buys 4. How many has she?", "Say hello.")


def perplexity(logits: np.ndarray, ids: np.ndarray) -> float:
  nll = optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], ids[:, 1:])
  return float(np.exp(nll.mean()))


def main(name: str) -> None:
  tokenizer = transformers.AutoTokenizer.from_pretrained(name)
  peer = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
  model = mvot_jax.load(name)
  ids = np.reshape(tokenizer.encode(TEXT)[: ROWS * LENGTH], (ROWS, LENGTH))
  logits = np.asarray(model.logits(ids))
  with torch.no_grad():
    difference = np.abs(logits - peer(torch.tensor(ids)).logits.numpy()).max()
  print(f"Largest difference of a logit, over {ids.size} tokens: {difference:.1e}")

  chat, same = ChatBackend(model, name, 0.0, REPLY_TOKENS), 0
  for question in QUESTIONS:
    turns = [{"role": "user", "content": question}]
    inputs = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
    written = peer.generate(**inputs, max_new_tokens=REPLY_TOKENS, do_sample=False)
    theirs = tokenizer.decode(written[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True)
    same += chat.reply(Prompt([question])).text == theirs
  print(f"The same greedy reply: {same} of {len(QUESTIONS)}")

  exact = perplexity(logits, ids)
  rounded = perplexity(np.asarray(mvot_jax.load(name, quantize="int8").logits(ids)), ids)
  print(f"Perplexity: {exact:.3f} in float32, {rounded:.3f} in int8 ({rounded / exact - 1:+.1%})")


if __name__ == "__main__":
  main(sys.argv[1])
