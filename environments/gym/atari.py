"""Quick resets for Atari, whose own reset loads the game anew for each seed."""

from typing import Any

from mvot_jax.environments.gym import traits


def with_quick_resets(env: Any) -> Any:
  """Returns an Atari game with no chance in it as a `SavedStart`, and anything else as it is."""
  settings = env.spec.kwargs
  is_firm = (
    settings.get("repeat_action_probability") == 0 and type(settings.get("frameskip")) is int
  )
  has_other_state = env.spec.max_episode_steps or not traits.is_unaltered(env)  # In a wrapper.
  if is_firm and hasattr(env.unwrapped, "clone_state") and not has_other_state:
    return SavedStart(env)
  return env


class SavedStart:
  """A game that starts alike from every seed, so that a reset can restore one saved state."""

  def __init__(self, env: Any):
    self.env, self._first = env, env.reset(seed=0)
    self._first_picture = env.render()
    self._saved = env.unwrapped.clone_state(include_rng=True)
    self._has_moved = False

  def __getattr__(self, name: str) -> Any:
    return getattr(self.env, name)

  def reset(self, *, seed: int) -> Any:
    self.env.unwrapped.restore_state(self._saved)
    self._has_moved = False
    return self._first

  def step(self, action: int) -> Any:
    self._has_moved = True
    return self.env.step(action)

  def render(self) -> Any:
    """The emulator does not restore its screen, which shows the last game until the next move."""
    return self.env.render() if self._has_moved else self._first_picture
