"""Context policies: what a model sees of the episode so far, when it generates the next part."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from mvot_jax.episode import Episode, Image, Part, Text


@dataclasses.dataclass(frozen=True)
class Separator:
  """In a context, the token that also opens and closes each generated part."""


Context = Sequence[Part | Separator]  # Each is tokenized on its own.
ContextPolicy = Callable[[Episode], Context]


def latest_frame(episode: Episode) -> Context:
  """The released code's context: the prompt, all the words, and of later pictures the last."""
  parts, seen, words = episode.parts, list[Part](), ""
  last = next((i for i in reversed(range(len(parts))) if type(parts[i]) is not Text), 0)
  for index, part in enumerate(parts):
    if type(part) is Text:
      words += part.text  # Joined, since a BPE's tokens depend on the words that follow.
      continue
    caption = part.caption if type(part) is Image else ""
    if index < episode.prompt_length or index == last:
      bare = dataclasses.replace(part, caption="") if type(part) is Image and caption else part
      seen, words = [*seen, Text(words), bare], ""
    words += caption
  return [*seen, Text(words)] if words else seen


def full_history(episode: Episode) -> Context:
  """Everything, just as it was generated, so that an episode is one causal sequence."""
  return [*episode.prompt, *(item for part in episode.trace for item in (Separator(), part))]


def last_state(episode: Episode) -> Context:
  """The latest action, and then the state before it. Not even the prompt is kept."""
  return episode.trace[:-3:-1]


def recent_step(episode: Episode) -> Context:
  """The last picture, the words that led to it, and what has followed it."""
  parts = episode.parts
  last = next((i for i in reversed(range(len(parts))) if type(parts[i]) is Image), 0)
  return parts[max(0, last - 1) :]


BUILT_IN: dict[str, ContextPolicy] = {
  "latest": latest_frame,
  "full": full_history,
  "step": last_state,
  "recent": recent_step,
}


def policy_name(policy: ContextPolicy) -> str:
  own = getattr(policy, "__name__", type(policy).__name__)
  return next((name for name, built_in in BUILT_IN.items() if policy is built_in), own)


def apply_policy(policy: ContextPolicy, episode: Episode) -> list[Part | Separator]:
  if not isinstance(seen := policy(episode), Iterable) or isinstance(seen, str):
    raise ValueError(f"a context policy must return a list of parts; got {seen!r:.60}")
  return list(seen)


def sees_prompt(policy: ContextPolicy, episode: Episode) -> bool:
  """Whether the last part is generated with the prompt's first words in view."""
  first, seen = episode.parts[0], apply_policy(policy, episode.before(-1))
  words = first.text if isinstance(first, Text) else ""
  return any(isinstance(item, Text) and item.text.startswith(words) for item in seen)


def is_causal(policy: ContextPolicy, episode: Episode) -> bool:
  """Whether each generated part sees the one before it, and that one's context, unchanged."""
  turns = (index for index, part in enumerate(episode.parts) if part.generated)
  contexts = ((index, apply_policy(policy, episode.before(index))) for index in turns)
  return all(
    later[: len(seen) + 2] == [*seen, Separator(), episode.parts[index]]
    for (index, seen), (_, later) in itertools.pairwise(contexts)
  )
