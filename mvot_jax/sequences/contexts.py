"""Context policies: what a model sees of the episode so far, when it generates the next part."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence

from mvot_jax.episode import Episode, Image, Part, Text
from mvot_jax.task import Task


@dataclasses.dataclass(frozen=True)
class Separator:
  """The token that opens and closes each generated part, as an item of a context."""


Context = Sequence[Part | Separator]  # Each item is tokenized on its own.
ContextPolicy = Callable[[Episode], Context]


def latest_frame(episode: Episode) -> Context:
  """Returns the prompt, all the words, and only the last frame, as the released code does."""
  parts = episode.parts
  last = next((i for i in reversed(range(len(parts))) if type(parts[i]) is not Text), 0)
  context = list[Part]()
  words = ""  # Texts are joined, since a BPE's tokens depend on the words that follow.
  for index, part in enumerate(parts):
    if type(part) is Text:
      words += part.text
      continue
    caption = part.caption if type(part) is Image else ""
    if index < episode.prompt_length or index == last:
      bare = dataclasses.replace(part, caption="") if type(part) is Image and caption else part
      context += [Text(words), bare]
      words = ""
    words += caption
  return [*context, Text(words)] if words else context


def full_history(episode: Episode) -> Context:
  """Returns everything, just as it was generated, so that an episode is one causal sequence."""
  return [*episode.prompt, *(item for part in episode.trace for item in (Separator(), part))]


def last_state(episode: Episode) -> Context:
  """Returns the latest action, and then the state before it. Not even the prompt is kept."""
  return episode.trace[:-3:-1]


def recent_step(episode: Episode) -> Context:
  """Returns the last frame, the words that led to it, and what has followed it."""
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
  """Returns the name that flags and saved models give a policy."""
  own = getattr(policy, "__name__", type(policy).__name__)
  return next((name for name, built_in in BUILT_IN.items() if policy is built_in), own)


def apply_policy(policy: ContextPolicy, episode: Episode) -> list[Part | Separator]:
  """Returns the context that a policy gives for an episode, and refuses one that is no list."""
  context = policy(episode)
  if not isinstance(context, Iterable) or isinstance(context, str):
    raise ValueError(f"a context policy must return a list of parts; got {context!r:.60}")
  return list(context)


def sees_prompt(policy: ContextPolicy, episode: Episode) -> bool:
  """Returns whether the last part is generated with the prompt's first words in view."""
  first = episode.parts[0]
  words = first.text if isinstance(first, Text) else ""
  context = apply_policy(policy, episode.before(-1))
  return any(isinstance(item, Text) and item.text.startswith(words) for item in context)


def hides_list(policy: ContextPolicy, task: Task, episode: Episode) -> bool:
  """Returns whether the prompt lists the actions, and that list goes out of view in the trace."""
  return task.lists_actions and not sees_prompt(policy, episode)


def is_causal(policy: ContextPolicy, episode: Episode) -> bool:
  """Returns whether each generated part sees the one before, and that one's context, unchanged."""
  generated = (index for index, part in enumerate(episode.parts) if part.generated)
  contexts = ((index, apply_policy(policy, episode.before(index))) for index in generated)
  return all(
    later[: len(context) + 2] == [*context, Separator(), episode.parts[index]]
    for (index, context), (_, later) in itertools.pairwise(contexts)
  )
