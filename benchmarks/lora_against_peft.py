"""Times LoRA training of a language model here and in PyTorch with PEFT, on the same episodes.

  python benchmarks/lora_against_peft.py HuggingFaceTB/SmolLM2-135M-Instruct

Both take turns on the first batches of `mvot train --task=frozenlake`, in float32. The peer gets
each row unpadded, SDPA's causal kernel, and the logits of text only where text is the target. Its
loss must equal ours. Only the gradient is timed, after one untimed pass over every batch.
"""

import sys
import time

import jax
import numpy as np
import peft
import torch
import transformers

import mvot_jax
from mvot_jax.checkpoints.store import Replacements
from mvot_jax.data.batches import Batches
from mvot_jax.experiments import host, train
from mvot_jax.model import hardware
from mvot_jax.training import runs

BATCHES = 4


def our_gradient(model: mvot_jax.Model):
  """Returns a function from a batch to its cross-entropy, which also computes the gradient."""
  loss = mvot_jax.mvot_loss(model, discrepancy_weight=0.0)

  def mean(params, model, batch):
    total, count = loss(model.with_params(params), batch)["loss"]
    return total / count

  options = dict(hardware.current_profile().compiler_options)
  step = jax.jit(jax.value_and_grad(mean), compiler_options=options)
  return lambda batch: float(jax.block_until_ready(step(model.params, model, batch))[0])


def peers_gradient(name: str, model: mvot_jax.Model):
  """Returns the same function in PyTorch, with our model's new rows."""
  adapter, vocabulary = model.network.adapter, model.processor.vocabulary
  base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
  settings = {"r": adapter.rank, "lora_alpha": adapter.alpha, "target_modules": adapter.targets}
  peft.get_peft_model(base, peft.LoraConfig(**settings))
  embeddings, head = (
    torch.tensor(np.asarray(model.params[part][...]), requires_grad=True)
    for part in ("new_embeddings", "new_head")
  )
  first_new = base.config.vocab_size

  def row_loss(ids, targets, weights):
    old = base.model.embed_tokens(ids.clamp(max=first_new - 1))
    inputs = old.where(ids[:, None] < first_new, embeddings[(ids - first_new).clamp(min=0)])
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
  contenders = {"mvot-jax": our_gradient(model), "PEFT": peers_gradient(name, model)}
  seconds = dict.fromkeys(contenders, 0.0)
  for batch in batches:
    np.testing.assert_allclose(*(gradient(batch) for gradient in contenders.values()), rtol=1e-4)
    for contender, gradient in contenders.items():
      start = time.perf_counter()
      gradient(batch)
      seconds[contender] += time.perf_counter() - start
  tokens = sum(int(batch.forks.sum() + batch.leaf_lengths.sum()) for batch in batches)
  for contender, taken in seconds.items():
    print(f"{contender}: {taken:.1f} s, {tokens / taken:.0f} tokens a second")
  print(f"We are {seconds['PEFT'] / seconds['mvot-jax']:.2f} times as fast, on {tokens:,} tokens.")


if __name__ == "__main__":
  main(sys.argv[1])
