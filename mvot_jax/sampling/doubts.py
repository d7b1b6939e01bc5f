"""Noticing that a finished trace has answered another question than the one asked."""

import re
from collections.abc import Sequence

from mvot_jax.environments.questions import may_end_early
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences.processor import Processor


def departure(trace: Trace, actions: Sequence[str], processor: Processor, task: str) -> str | None:
  """Says where the written steps leave the listed actions, if actions have fixed sentences."""
  sentences = {name: text.strip() for name, text in processor.template.wording.actions.items()}
  if not sentences or not all(sentences.values()) or processor.method.name == "direct":
    return None
  find = re.compile("|".join(map(re.escape, sorted(sentences.values(), key=len)[::-1]))).findall
  written = [text for step in trace.steps for text in find(step.text) or [step.text]]
  written += find(trace.ending)
  for number, (own, action) in enumerate(zip(written, actions, strict=False), 1):
    if own != sentences[action]:
      return f"step {number} says {own!r}, but the list says {sentences[action]!r}"
  is_short = len(written) < len(actions) and not may_end_early(task, trace.answer)
  if len(written) > len(actions) or (is_short and trace.answer is not None):
    return f"the trace has {len(written)} steps, but the list has {len(actions)}"
  return None
