"""Noticing that a finished trace has answered another question than the one asked."""

import dataclasses
import re
from collections.abc import Sequence

from mvot_jax.environments.questions import flaw, may_end_early
from mvot_jax.episode import Image, verdict
from mvot_jax.sampling.trace import Trace
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.template import Template


def with_departure(trace: Trace, processor: Processor, task: str) -> Trace:
  doubt = departure(trace, trace.episode.actions, processor.template, task)
  return dataclasses.replace(trace, doubts=(doubt,) if doubt else ())


def with_flaw(trace: Trace, processor: Processor, task: str) -> Trace:
  """Adds what is wrong with the question itself. The model is done, and sees none of this."""
  images = processor.images
  if not (first := next((x for x in trace.episode.prompt if isinstance(x, Image)), None)):
    return trace
  assert first.codes is not None
  seen = images.decode_frame(first.codes) if images.sizes else first.pixels  # With no margin.
  sizes = [x for x in ([first.size] if first.size else images.sizes) if isinstance(x, int)]
  found = flaw(task, seen, trace.episode.actions, sizes)
  doubts = (found, *trace.doubts) if found else trace.doubts
  return dataclasses.replace(trace, doubts=doubts)


def departure(trace: Trace, actions: Sequence[str], template: Template, task: str) -> str | None:
  """Says where the written steps leave the listed actions, if actions have fixed sentences."""
  sentences = {name: text.strip() for name, text in template.wording.actions.items()}
  is_only_an_answer = not trace.steps and trace.ending.strip() == verdict(trace.answer)
  if not sentences or not all(sentences.values()) or is_only_an_answer or template.plans:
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
