"""The problems of an interleaved dataset, which bring their whole episode with them."""

import dataclasses
from collections.abc import Sequence

from mvot_jax.environments.interleaved.layouts import with_pictures
from mvot_jax.environments.interleaved.task import MAX_CHARACTERS, prompt_parts
from mvot_jax.environments.protocol import Problem
from mvot_jax.episode import Episode, Image, Text, verdict
from mvot_jax.sequences.template import Template

_USUAL_PICTURES = 2


@dataclasses.dataclass(frozen=True, kw_only=True)
class TraceTemplate(Template):
  """`max_actions` is the most pictures that a trace may have. A prompt's one action is its text."""

  is_free_form = True

  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    question = actions if isinstance(actions, str) else " ".join(actions)
    if len(question) > MAX_CHARACTERS:
      raise ValueError(
        f"the question has {len(question)} characters; the limit is {MAX_CHARACTERS}"
      )
    return [question]

  def start(self, actions: Sequence[str], *pictures: Image) -> Episode:
    given = [dataclasses.replace(picture, step=0) for picture in pictures]
    parts = prompt_parts(with_pictures(" ".join(actions), given))
    return self._instructed(Episode(tuple(parts), answer_tags=True))

  def guess(self, step: int, actions: Sequence[str]) -> str:
    return "\n" if step < _USUAL_PICTURES else verdict("", tags=True)

  def true_episode(self, problem: Problem) -> Episode:
    if problem.flaw or problem.episode is None:
      raise ValueError(problem.flaw or f"problem {problem.id} has no episode")
    return self._instructed(problem.episode)

  def _instructed(self, episode: Episode) -> Episode:
    first, *rest = episode.parts
    assert isinstance(first, Text)
    return dataclasses.replace(episode, parts=(Text(self.wording.instruction + first.text), *rest))
