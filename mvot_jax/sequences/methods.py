"""What a model writes before its answer: MVoT, or one of the paper's baselines."""

import dataclasses

NAMES = ("mvot", "direct", "cot", "cot_no_layout", "interleaved")
_CONTEXTS = ("latest", "full", "step")


@dataclasses.dataclass(frozen=True)
class Method:
  """A way to reason.

  Attributes:
    name: "mvot" writes each step and draws it. "interleaved" trains on the same data with no loss
      on the frames, and so writes the steps alone. "cot" gives the layout and then the agent's cell
      after each step, and "cot_no_layout" only the cells. "direct" gives the answer at once.
    context: Which of the later frames a step sees: only the "latest", or the "full" history. With
      "step" there is no prompt: a step sees its own action and the last state, which "mvot" draws
      and every other method writes.
  """

  name: str = "mvot"
  context: str = "latest"

  def __post_init__(self) -> None:
    if self.name not in NAMES:
      raise ValueError(f"unknown method {self.name!r}; choose from {', '.join(NAMES)}")
    if self.context not in _CONTEXTS:
      raise ValueError(f"unknown context {self.context!r}; choose from {', '.join(_CONTEXTS)}")
    if self.context == "step" and self.name == "direct":
      raise ValueError("direct keeps no state, so it must see all the actions: --context=latest")
    if self.context == "full" and not self.takes_steps:
      raise ValueError(
        f"{self.name} has no frames to keep in view; context is for mvot and interleaved"
      )

  @property
  def draws(self) -> bool:
    return self.name == "mvot"

  @property
  def takes_steps(self) -> bool:
    """Whether its words come step by step between frames, and not as one response."""
    return self.name in ("mvot", "interleaved") or self.is_streamed

  @property
  def is_streamed(self) -> bool:
    """Whether the actions arrive one at a time, and are forgotten."""
    return self.context == "step"

  @property
  def gives_cells(self) -> bool:
    return self.name in ("cot", "cot_no_layout")

  @property
  def gives_layout(self) -> bool:
    return self.name == "cot"

  @property
  def has_branches(self) -> bool:
    """If not, a trace is one plain causal sequence."""
    return self.takes_steps and self.context != "full"
