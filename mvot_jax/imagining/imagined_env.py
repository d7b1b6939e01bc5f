"""A Gymnasium environment that has no simulator: a model draws every observation."""

from typing import Any, ClassVar

import gymnasium
import numpy as np

from mvot_jax.api import Model
from mvot_jax.episode import Episode, Frame
from mvot_jax.imagining.searches import goal_test
from mvot_jax.sampling.node import Node
from mvot_jax.sequences.prompts import ImageLike, has_open_list

_SEEDS = 2**31


class ImaginedEnv(gymnasium.Env):
  """A `gymnasium.Env` that starts from a picture, and whose observations the model draws.

  An episode terminates when the model gives an answer, and the reward is 1 if that says that the
  goal is reached. It is truncated at the longest trace that the model may write. `info` has the
  model's `answer` once there is one.

  Args:
    model: Any model that draws. It knows only the moves that it was taught: a planner that follows
      arrows has never seen a move against them.
    picture: The first frame, or a prompt from `Model.prompt` with no actions.
    goal: As for `search`. A task with no goal gives no reward.
    temperature: Above 0, frames are sampled, as a task with chance needs. `reset` seeds them.
    render_mode: "rgb_array", or None.

  Attributes:
    actions: The name of each action, by its number.
    node: The current `Node`.
  """

  metadata: ClassVar[dict[str, Any]] = {"render_modes": ["rgb_array"], "render_fps": 4}  # type: ignore[misc]

  def __init__(
    self,
    model: Model,
    picture: ImageLike | Episode,
    *,
    goal: str = "",
    temperature: float = 0.0,
    render_mode: str | None = None,
  ):
    if render_mode not in (None, "rgb_array"):
      raise ValueError(f'render_mode must be "rgb_array" or None; got {render_mode!r:.40}')
    self._session, task = model.session(rows=1), model.processor.task
    if not task.wording.actions:
      raise ValueError(f"an environment needs a set of actions, and {task.name} has none")
    prompt = picture if isinstance(picture, Episode) else model.prompt(picture)
    if task.lists_actions and not has_open_list(prompt):
      raise ValueError("the agent chooses the actions, so the prompt must list none")
    self._is_goal, self._temperature = goal_test(model, prompt, goal), temperature
    self._root = self._session.root(prompt)
    self._longest_list = task.max_actions if task.lists_actions else None
    self.node: Node = self._root
    self.actions, self.render_mode = tuple(task.wording.actions), render_mode
    self.action_space = gymnasium.spaces.Discrete(len(self.actions))
    self.observation_space = gymnasium.spaces.Box(0, 255, self._root.image.shape, np.uint8)

  def reset(
    self, *, seed: int | None = None, options: dict[str, Any] | None = None
  ) -> tuple[Frame, dict[str, Any]]:
    """Goes back to the picture."""
    super().reset(seed=seed)
    self.node = self._root
    return np.array(self.node.image), {}

  def step(self, action: int) -> tuple[Frame, float, bool, bool, dict[str, Any]]:
    """Has the model draw what an action leads to. After the end, nothing changes."""
    if not self.action_space.contains(action):
      raise ValueError(f"an action is a number from 0 to {len(self.actions) - 1}; got {action!r}")
    reward = 0.0
    if not self.node.is_terminal:
      sampling = {"temperature": self._temperature, "seed": int(self.np_random.integers(_SEEDS))}
      (self.node,) = self._session.step([self.node], [self.actions[action]], **sampling)
      reward = float(self._is_goal(self.node))
    node = self.node
    # At the end of a full list the model must answer, whatever the state.
    is_limit = node.answer is None or (node.depth == self._longest_list and not self._is_goal(node))
    info = {} if node.answer is None else {"answer": node.answer}
    has_ended = node.is_terminal
    return np.array(node.image), reward, has_ended and not is_limit, has_ended and is_limit, info

  def render(self) -> Any:
    """Returns the current frame, if `render_mode` is set."""
    return np.array(self.node.image) if self.render_mode else None

  def close(self) -> None:
    """Frees the KV cache."""
    self._session.close()
