"""The `Session`: a model as a world model, which grows a tree of steps on one KV cache."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from mvot_jax.environments import typed_actions
from mvot_jax.environments.game import with_space
from mvot_jax.episode import Episode, Image, Part, Text, last_image
from mvot_jax.model.network import Network
from mvot_jax.sampling import decode_loop, rollout
from mvot_jax.sampling.clients import Client
from mvot_jax.sampling.config import DecodeConfig, check_samples
from mvot_jax.sampling.node import Node
from mvot_jax.sampling.parts import PartSampler, as_given, is_cut_off, next_wanted
from mvot_jax.sampling.sampler import CacheStats, Sampler
from mvot_jax.sampling.trace import Step
from mvot_jax.sequences import methods
from mvot_jax.sequences.processor import Processor
from mvot_jax.sequences.prompts import ImageLike, has_open_list

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_MOST_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class _Branch:
  """A step to take from a node. With no `words`, the model chooses them."""

  parent: Node
  words: str = ""
  action: str = ""
  sample: int = 0


class Session:
  """Steps from any node to its children, and keeps the KV cache and the programs between calls.

  A child's tokens are those that `generate` would give. The cache has only so many rows, so a
  node that was left long ago is read again, which takes time and changes no result.

  If a model follows a list of actions and its prompt has none, the list is left open. It then
  holds the actions that lead to each node, and one more, so that the model ends a trace only where
  its frame calls for that.

  Attributes:
    stats: Has `read` and `reused`: the tokens of context that had to be read, and those that were
      in the cache. A model with a window that draws in parallel needs no cache, and counts none.
  """

  def __init__(
    self, network: Network, processor: Processor, config: DecodeConfig, rows: int, max_length: int
  ):
    if not processor.draws:
      raise ValueError(f"a session imagines frames, and a {processor.method.name} model draws none")
    if not 1 <= rows <= _MOST_ROWS:
      raise ValueError(f"rows must be from 1 to {_MOST_ROWS}; got {rows}")
    self.stats = CacheStats()
    self._processor, self._config, self._rows, self._slots = processor, config, rows, max_length
    self._weights = decode_loop.sampling_weights(network, rows)
    self._transitions = rollout.new_transitions(processor, config)
    self._grammar = rollout.build_grammar(processor)
    self._sampler: Sampler | None = None

  def __enter__(self) -> Self:
    return self

  def __exit__(self, *_: object) -> None:
    self.close()

  def close(self) -> None:
    """Frees the cache. Nodes stay as they are, and a later call makes a new cache."""
    self._sampler = None

  def root(self, prompt: Episode) -> Node:
    """Returns the node of a prompt, or of an episode that is partly done."""
    if not isinstance(prompt, Episode):
      raise ValueError(f"expected an Episode, from model.prompt; got {type(prompt).__name__}")
    episode = dataclasses.replace(prompt, parts=tuple(map(self._with_codes, prompt.parts)))
    depth = sum(isinstance(part, Image) for part in episode.trace)
    is_terminal = episode.answer is not None
    root = Node(episode=episode, depth=depth, is_terminal=is_terminal, processor=self._processor)
    self._make_room(root)
    return root

  def imagine(
    self, nodes: Sequence[Node], actions: Sequence[str], **sampling: Any
  ) -> list[list[Node]]:
    """Returns each node's child for each action. The words are given, and the model draws.

    An action is its name, or any sentence. A terminal node has no children. `sampling` may have
    `temperature`, `top_p` and `seed`, as for `Model.solve`.
    """
    if isinstance(actions, str):
      raise ValueError(f"actions is a list, such as [{actions!r:.40}]")
    return self._children(nodes, lambda x: [self._given(x, action) for action in actions], sampling)

  def expand(self, nodes: Sequence[Node], samples: int = 1, **sampling: Any) -> list[list[Node]]:
    """Returns `samples` children of each node, for which the model chooses the words too."""
    check_samples(samples, len(_check_nodes(nodes)), sampling.get("temperature", 0.0))
    if any(has_open_list(node.episode) for node in nodes):
      raise ValueError("this model follows a list, and its prompt has none; use imagine")
    return self._children(nodes, lambda x: [_Branch(x, sample=n) for n in range(samples)], sampling)

  def step(self, nodes: Sequence[Node], actions: Sequence[str], **sampling: Any) -> list[Node]:
    """Returns the child of the first node for the first action, and so on, in one batch."""
    if isinstance(actions, str) or len(actions) != len(_check_nodes(nodes)):
      raise ValueError("step takes a list of nodes, and a list with an action for each")
    if any(node.is_terminal for node in nodes):
      raise ValueError("a terminal node has no children")
    return self._grow(list(map(self._given, nodes, actions)), sampling)

  def options(self, nodes: Sequence[Node]) -> list[dict[str, float]]:
    """Returns for each node the log probability of each action, and draws nothing.

    The model's likeliest words are among them, even if they spell no action. Under an open list
    the model has no say, so all actions are equally likely. A terminal node has none.
    """
    return self._run(self._rate_options, _check_nodes(nodes), self._config)

  def edit(self, node: Node, frame: ImageLike | Step) -> Node:
    """Returns the node with another last frame: an image, or [h, w] codes.

    That frame counts as given, and the model decides anew whether the node is terminal.
    """
    parts = _check_nodes([node])[0].episode.parts
    last = last_image(node.episode.trace)
    if last is None:
      raise ValueError("this node has no imagined frame; for another picture, make a new root")
    before = node.episode.before(parts.index(last))
    episode = before.then(rollout.given_frame(self._processor, frame, last.caption))
    # What was sampled after the step's words is no longer in the episode.
    own_words = parts[len(node.parent.episode.parts) : len(before.parts)] if node.parent else ()
    kept = sum(len(x.ids or ()) + 1 for x in own_words if isinstance(x, Text) and x.generated)
    edited = dataclasses.replace(
      node, episode=episode, is_terminal=False, token_log_probs=node.token_log_probs[:kept]
    )
    return self._run(self._look_ahead, [edited], self._config)[0]

  def _given(self, node: Node, action: str) -> _Branch:
    """Returns the step from a node that an action's name, or a sentence, stands for."""
    task = self._processor.task
    try:
      name = typed_actions.read_action(action, task.wording.actions)
    except ValueError:
      if has_open_list(node.episode) or not str(action).rstrip().endswith((".", "?", "!")):
        raise
      is_ending = node.episode.then(Text(action)).answer is not None
      return _Branch(node, action if is_ending else with_space(action))
    return _Branch(node, task.step_text(node.depth, name), name)

  def _children(
    self,
    nodes: Sequence[Node],
    branches_of: Callable[[Node], list[_Branch]],
    sampling: dict[str, Any],
  ) -> list[list[Node]]:
    groups = [[] if node.is_terminal else branches_of(node) for node in _check_nodes(nodes)]
    children = iter(self._grow([branch for group in groups for branch in group], sampling))
    return [list(itertools.islice(children, len(group))) for group in groups]

  def _grow(self, branches: Sequence[_Branch], sampling: dict[str, Any]) -> list[Node]:
    """Takes each step, and then sees whether the model would end the trace there."""
    if unknown := sampling.keys() - {"temperature", "top_p", "seed"}:
      raise ValueError(f"a step takes temperature, top_p and seed; got {min(unknown)}")
    config = dataclasses.replace(self._config, **sampling)
    children = list[Node]()
    # A batch looks ahead before the next one begins, while the cache still has its steps.
    for start in range(0, len(branches), self._rows):
      drawn = self._run(self._take_step, branches[start : start + self._rows], config)
      children += self._run(self._look_ahead, drawn, self._config)
    return children

  # The clients of the sampler

  def _take_step(self, branch: _Branch, parts: PartSampler) -> Client[Node]:
    """Goes on from a node until a frame is drawn, or the trace ends."""
    processor, task, parent = self._processor, self._processor.task, branch.parent
    episode = parent.episode
    if has_open_list(episode):
      episode = task.with_list(episode, [*episode.actions, branch.action])
    listed, episode = episode.actions, self._with_spare_action(episode)
    _, max_length = methods.rollout_limits(task, processor.method, episode)
    parts.sample, words, log_probs = branch.sample, branch.words, list[float]()
    has_frame = False
    while not has_frame and len(episode.parts) < max_length:
      if (wanted := next_wanted(processor, episode)) is None:
        break
      if not wanted.generated:
        episode = episode.then(as_given(processor, wanted))
        continue
      if words and isinstance(wanted, Text):
        part, more = yield from parts.score(episode, words)
        words = ""
      else:
        part, more = yield from parts.generate(episode, wanted)
      episode = episode.then(part)
      log_probs += more
      if is_cut_off(part):
        break
      has_frame = isinstance(part, Image)
    new = episode.parts[len(parent.episode.parts) :]
    written = "".join(part.text for part in new if isinstance(part, Text))
    actions = self._moves_in(written) or [branch.action]
    if branch.words and has_frame and (branch.words.strip() not in written or len(actions) > 1):
      raise ValueError(
        f"{processor.method.name} does not draw a frame after each given step; use expand"
      )
    return Node(
      episode=task.with_list(episode, listed),
      parent=parent,
      action=actions[0],
      depth=parent.depth + 1,
      log_probability=parent.log_probability + parts.log_probability,
      is_terminal=not has_frame,
      processor=processor,
      token_log_probs=tuple(log_probs),
      passes=parts.passes,
    )

  def _look_ahead(self, node: Node, parts: PartSampler) -> Client[Node]:
    """Returns the node, made terminal if the model's likeliest next words are an answer."""
    if node.is_terminal:
      return node
    processor, episode = self._processor, self._with_spare_action(node.episode)
    wanted = next_wanted(processor, episode)
    if isinstance(wanted, Text) and wanted.generated:
      words, log_probs = yield from parts.generate(episode, wanted)
      if episode.then(words).answer is not None:
        return dataclasses.replace(
          node,
          episode=node.episode.then(words),
          log_probability=node.log_probability + parts.log_probability,
          is_terminal=True,
          token_log_probs=(*node.token_log_probs, *log_probs),
          passes=node.passes + parts.passes,
        )
    most_steps, _ = methods.rollout_limits(processor.task, processor.method, episode)
    is_full = has_open_list(episode) and len(node.episode.actions) >= processor.task.max_actions
    if wanted is None or is_full or node.depth >= most_steps:
      return dataclasses.replace(node, is_terminal=True)
    return node

  def _rate_options(self, node: Node, parts: PartSampler) -> Client[dict[str, float]]:
    task, episode = self._processor.task, node.episode
    if node.is_terminal:
      return {}
    if has_open_list(episode):
      return {action: -math.log(len(task.wording.actions)) for action in task.wording.actions}
    names = {task.step_text(node.depth, action): action for action in task.wording.actions}
    own, log_probs = yield from parts.generate(episode, Text(generated=True))
    assert isinstance(own, Text)
    options = {}
    if own.text in names or (not own.cut_off and own.text.rstrip().endswith((".", "?", "!"))):
      options[names.pop(own.text, own.text)] = sum(log_probs)
    for words, action in names.items():
      _, log_probs = yield from parts.score(episode, words)
      options[action] = sum(log_probs)
    return options

  def _with_spare_action(self, episode: Episode) -> Episode:
    """Returns an episode whose open list goes on after its last step, if there is room."""
    task, actions = self._processor.task, episode.actions
    if has_open_list(episode) and len(actions) < task.max_actions:
      return task.with_list(episode, [*actions, *actions[-1:]])
    return episode

  def _moves_in(self, words: str) -> list[str]:
    task = self._processor.task
    return task.moves_in(words) if task.wording.actions else []

  def _with_codes(self, part: Part) -> Part:
    if isinstance(part, Image) and not part.cut_off:
      return dataclasses.replace(part, codes=self._processor.codes(part))
    return part

  # The sampler

  def _make_room(self, root: Node) -> None:
    """Sizes the grammar and the cache for all the steps from a root, so that none compiles anew."""
    task, episode = self._processor.task, root.episode
    if has_open_list(episode) and task.wording.actions:
      episode = task.with_list(episode, [max(task.wording.actions, key=len)] * task.max_actions)
    longest = rollout.Rollout(self._processor, episode)
    if longest.codes_per_frame() not in self._grammar.frames:
      self._grammar, self._sampler = rollout.build_grammar(self._processor, [longest]), None
    self._slots = max(self._slots, longest.expected_cache_slots(self._grammar))

  def _run(
    self,
    client: Callable[[_Item, PartSampler], Client[_Result]],
    items: Sequence[Any],
    config: DecodeConfig,
  ) -> list[_Result]:
    """Runs a client for each node or branch, and returns their results in order."""
    nodes = [item.parent if isinstance(item, _Branch) else item for item in items]
    for node in nodes:
      if node.processor is not self._processor:
        raise ValueError("this node is from another model; pass its episode to root")
      last = last_image(node.episode.prompt) or Image()
      if math.prod(self._processor.code_shape(last)) not in self._grammar.frames:
        self._make_room(node)
    shared = self._processor, self._grammar, self._transitions
    clients = [client(item, PartSampler(*shared, refine=config.refine)) for item in items]
    episodes = [node.episode for node in nodes]
    if local := rollout.local_sampler_class(self._weights, self._processor, episodes, config):
      results = dict(local(self._weights, self._grammar, self._rows == 1).run(clients))
    else:
      sampler, self._sampler = self._sampler or self._new_sampler(), None
      sampler.configure(config)
      results = dict(sampler.run(clients))
      self._sampler = sampler  # One that was interrupted is not kept.
    return [results[index] for index in range(len(clients))]

  def _new_sampler(self) -> Sampler:
    rows, _ = rollout.rows_that_fit(self._weights, self._config, self._rows, self._slots)
    slots = max(1, self._slots)
    return Sampler(self._weights, self._grammar, self._config, rows, slots, self.stats)


def _check_nodes(nodes: Sequence[Node]) -> Sequence[Node]:
  if not isinstance(nodes, Sequence) or not all(isinstance(node, Node) for node in nodes):
    raise ValueError(f"expected a list of nodes, such as [root]; got {nodes!r:.60}")
  return nodes
