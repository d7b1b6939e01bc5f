"""Times LoRA training of a language model here and in PyTorch with PEFT, on the same episodes.

  python benchmarks/lora_against_peft.py HuggingFaceTB/SmolLM2-135M-Instruct

Both take turns on the first batches of `mvot train --task=frozenlake`, in float32, and also with
bfloat16 products if the CPU has units for them. The peer gets each row unpadded, SDPA's causal
kernel, and the logits of text only where text is the target. All losses must agree. Only the
gradient is timed, after one untimed pass over every batch.
"""

import sys
import time
from pathlib import Path

import jax
import numpy as np
import peft
import torch
import transformers

import mvot_jax
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.data.batches import Batches
from mvot_jax.experiments import host, train
from mvot_jax.training import runs

BATCHES = 4
TOLERANCES = {"float32": 1e-4, "bfloat16": 2e-2}


def has_bfloat16_units() -> bool:
  """Returns whether this CPU multiplies bfloat16 faster than float32, as Zen 4 and AMX do."""
  features = Path("/proc/cpuinfo")
  return features.exists() and "avx512_bf16" in features.read_text()


def our_gradient(model: mvot_jax.Model, precision: str):
  """Returns a function from a batch to its cross-entropy, which also computes the gradient."""
  loss = mvot_jax.mvot_loss(model, discrepancy_weight=0.0)

  def mean(params, model, batch):
    total, count = loss(model.with_params(params), batch)["loss"]
    return total / count

  options = dict(hardware.current_profile().compiler_options)
  gradient = jax.default_matmul_precision(precision)(jax.value_and_grad(mean))
  step = jax.jit(gradient, compiler_options=options)
  return lambda batch: float(jax.block_until_ready(step(model.params, model, batch))[0])


def peers_gradient(name: str, model: mvot_jax.Model, precision: str):
  """Returns the same function in PyTorch, with our model's new rows and a base in that type."""
  adapter, vocabulary = model.network.adapter, model.processor.vocabulary
  base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=precision)
  settings = {"r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": adapter.targets}
  peft.get_peft_model(base, peft.LoraConfig(**settings))
  embeddings, head = (
    torch.tensor(np.asarray(model.params[part][...]), requires_grad=True)
    for part in ("new_embeddings", "new_head")
  )
  first_new = base.config.vocab_size

  def row_loss(ids, targets, weights):
    old = base.model.embed_tokens(ids.clamp(max=first_new - 1))
    new = embeddings[(ids - first_new).clamp(min=0)].to(old.dtype)
    inputs = old.where(ids[:, None] < first_new, new)
    states = base.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0]
    states = states[-len(targets) :]
    is_code = vocabulary.is_code(targets)
    is_text = ~is_code & (weights > 0)
    of_text = torch.cat([base.lm_head(states[is_text]), states[is_text] @ head.T], dim=1)
    of_codes = states[is_code] @ head[-vocabulary.num_codes :].T
    nll = torch.nn.CrossEntropyLoss(reduction="none")
    codes = targets[is_code] - vocabulary.first_code
    return (
      nll(of_text, targets[is_text]) @ weights[is_text] + nll(of_codes, codes) @ weights[is_code]
    )

  def gradient(batch):
    total = 0.0
    for row, ((trunk,), (leaf,)) in enumerate(zip(batch.forks, batch.leaf_lengths, strict=True)):
      ids = np.r_[batch.tokens[row, :trunk], batch.tokens[row, batch.shape.context :][:leaf]]
      labels = batch.targets[row, :leaf].astype(int), batch.weights[row, :leaf]
      with torch.autocast("cpu", enabled=precision == "bfloat16"):
        loss = row_loss(*map(torch.tensor, (ids, *labels))) / float(batch.weights.sum())
      loss.backward()
      total += loss.item()
    return total

  return gradient


def main(name: str) -> None:
  host.prepare()  # This tunes the allocator, for both contenders.
  jax.config.update("jax_num_cpu_devices", min(2, len(host.cores())))
  setup = train.set_up(train.TrainJob(model=name, task="frozenlake", out="unused", dtype="float32"))
  model = runs.first_model(setup.base, setup.source, setup.config, Replacements())
  model = model.with_remat().with_mesh(setup.config.mesh_spec)
  source = Batches(setup.source, model.processor, setup.config.rows, 0, saves_tokens=True)
  batches = [source[index] for index in range(BATCHES)]
  contenders = {}
  for precision in ["float32", "bfloat16"][: 1 + has_bfloat16_units()]:
    contenders["mvot-jax", precision] = our_gradient(model, precision)
    contenders["PEFT", precision] = peers_gradient(name, model, precision)
  seconds = dict.fromkeys(contenders, 0.0)
  for batch in batches:
    losses = {contender: gradient(batch) for contender, gradient in contenders.items()}
    for contender, gradient in contenders.items():
      tolerance = TOLERANCES[contender[1]]
      np.testing.assert_allclose(losses[contender], losses["PEFT", "float32"], rtol=tolerance)
      start = time.perf_counter()
      gradient(batch)
      seconds[contender] += time.perf_counter() - start
  tokens = sum(int(batch.forks.sum() + batch.leaf_lengths.sum()) for batch in batches)
  for (library, precision), taken in seconds.items():
    print(f"{library} in {precision}: {taken:.1f} s, {tokens / taken:.0f} tokens a second")
  ours, peers = (min(x for key, x in seconds.items() if key[0] == n) for n in ("mvot-jax", "PEFT"))
  print(f"At the best of each, we are {peers / ours:.2f} times as fast, on {tokens:,} tokens.")


if __name__ == "__main__":
  main(sys.argv[1])
