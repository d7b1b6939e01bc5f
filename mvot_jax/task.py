"""A `Task` says what its problems mean: their prompt, their true trace, and how a trace is scored.

The rest of the library knows a task only through this interface. A model holds the tasks that it
was trained on, in its own wording. A problem holds the task that made it, with its simulator.
Names stand for tasks only in flags and in files.
"""

import abc
import copy
import dataclasses
import functools
import re
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import numpy as np

from mvot_jax.episode import (
  Cell,
  Episode,
  Frame,
  Image,
  LazyFrames,
  Part,
  Size,
  Text,
  format_answer,
  words_of,
)
from mvot_jax.io.plugins import with_progress
from mvot_jax.splits import SplitRules, split_of_key

MISSION = "{mission}"  # In an instruction, stands for each problem's own mission.
MAX_ACTIONS = 1000  # Bounds the work that a file can ask for; models support far fewer.

GridImage = tuple[Frame, Size]  # An image, with the size of the grid that it shows.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Wording:
  """The words of a task's prompts and traces."""

  instruction: str
  actions: Mapping[str, str]  # Action name -> its sentence. If empty, any sentence is an action.
  ending: str  # Precedes the answer.
  first_caption: str = ""
  before_picture: str = "First picture:\n"  # After the list of actions.
  after_picture: str = ""  # After the first frame and its caption.

  @property
  def needs_mission(self) -> bool:
    """True if each problem brings words of its own for the instruction."""
    return MISSION in self.instruction

  def with_mission(self, mission: str) -> "Wording":
    """Returns the wording of one problem. An instruction that takes no mission stays as it is."""
    if not self.needs_mission:
      return self
    if not mission.strip():
      raise ValueError("each problem of this task has a mission; give it as --mission or mission=")
    instruction = self.instruction.replace(MISSION, " ".join(mission.split()))
    return dataclasses.replace(self, instruction=instruction)


@dataclasses.dataclass(frozen=True)
class Focus:
  """The cells in which a frame's step shows, by which the visual metrics judge it."""

  agent: Cell
  trail: tuple[Cell, ...] = ()  # Other cells that are meant to carry the agent's marks.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
  """A first frame and a list of actions, with the true trace and answer.

  Attributes:
    id: Names the problem in results.
    task: The task's name.
    definition: The task itself, with its simulator if it has one.
    key: Equal for problems that count as the same.
    actions: Every action in the prompt. Those after the end of the episode have no frame.
    answer: Any string.
    frames: The first frame, then one for each executed action. Rendered or read when indexed.
    captions: One for each frame; empty strings where the task has none.
    size: Cells along a side, for grid tasks; rows and columns if they differ.
    focus: One for each frame, for grid tasks.
    layout: The first state as JSON, for simulated tasks. For your own, it is what `to_json` gives.
    mission: What a Gymnasium environment asks of its agent in words, which the prompt holds.
    start: Which of the two markers in a given image is the start, if it is in other people's art.
    description: The first state in words. Models never see it.
    step_words: The words of each step, where they are not the prompt's actions again. In a
      planning problem, which lists no actions, they are the solver's plan.
    art: Where `frames` come from: "drawn" by the simulator, "given" in files, or "gymnasium".
    other_art: The same frames in each further art. A model takes the art that it was trained on.
    episode: In an interleaved dataset, its prompt and true trace. `frames` are then all of its
      images, and `actions` holds the question.
    place: The file and the row that such a problem comes from.
    flaw: What is wrong with that row, if broken rows are to be skipped.
  """

  id: str
  task: str = dataclasses.field(init=False)
  definition: "Task" = dataclasses.field(repr=False, compare=False)
  key: str = dataclasses.field(repr=False)
  actions: tuple[str, ...]
  answer: str
  frames: Sequence[Frame] = dataclasses.field(repr=False, compare=False)
  captions: tuple[str, ...] = dataclasses.field(repr=False)
  size: Size | None = None
  focus: tuple[Focus, ...] | None = dataclasses.field(default=None, repr=False)
  layout: Any = dataclasses.field(default=None, repr=False)
  mission: str = dataclasses.field(default="", repr=False)
  start: str = dataclasses.field(default="", repr=False)
  description: str = dataclasses.field(default="", repr=False)
  step_words: tuple[str, ...] | None = dataclasses.field(default=None, repr=False)
  art: str = dataclasses.field(default="drawn", repr=False, compare=False)
  other_art: Mapping[str, Sequence[Frame]] = dataclasses.field(
    default_factory=dict, repr=False, compare=False
  )
  episode: Episode | None = dataclasses.field(default=None, repr=False, compare=False)
  place: str = dataclasses.field(default="", repr=False, compare=False)
  flaw: str = dataclasses.field(default="", repr=False)

  def __post_init__(self) -> None:
    object.__setattr__(self, "task", self.definition.name)

  @property
  def executed(self) -> tuple[str, ...]:
    """The actions that ran before the episode ended."""
    return self.actions[: len(self.frames) - 1] if self.step_words is None else self.step_words

  @property
  def given_images(self) -> Any:
    """The prompt's image, or its list of images, each as a function that returns the pixels."""
    return self.definition.given_images(self)

  @property
  def benchmark(self) -> str:
    """The public benchmark that it comes from and whose rule scores it, such as "VSP", or ""."""
    return self.definition.benchmark

  @property
  def thoughts(self) -> Sequence[str]:
    """In a planning problem, the words of each step that comes before the first move."""
    return ()

  @property
  def can_show_search(self) -> bool:
    """True if `search_frames` is not None. Checking this does not run the search."""
    return False

  @property
  def search_frames(self) -> Sequence[Frame] | None:
    """The frames of a planning problem's thoughts and then its moves, or None with no search."""
    return None

  @property
  def split(self) -> str:
    """The split that the hash of its key gives it, for any seed. A file's name overrides it."""
    return split_of_key(self.key)

  @property
  def prompt_key(self) -> str:
    """The key under which a model's data record lists this problem's prompt."""
    return self.key

  @property
  def shown_keys(self) -> frozenset[str]:
    """The key of every prompt that training on this problem shows to a model."""
    return frozenset([self.key])

  def with_frames(self, art: str) -> Self:
    """Returns the problem with its frames in that art, or unchanged if it lacks that art."""
    if art not in self.other_art:
      return self
    return dataclasses.replace(self, frames=self.other_art[art], art=art)


class Outcome(NamedTuple):
  """The answer, the plan and the status of a trace. `Trace` has these fields, and explains them."""

  answer: str | None
  plan: list[str] | None = None
  status: str | None = None


class Reference(NamedTuple):
  """The true frames that a trace's drawn frames are judged against.

  Attributes:
    steps: The number of each drawn frame's step, from 1.
    frames: The first frame, and then one for each of `steps`.
    focus: One for each of `frames`, if the task has an agent.
  """

  steps: Sequence[int]
  frames: Sequence[Frame]
  focus: tuple[Focus, ...] | None = None


class Reasoning(Protocol):
  """What a task needs to know of a `Method`."""

  name: str
  style: str

  def episode(self, true: Episode) -> Episode: ...


@dataclasses.dataclass(frozen=True, kw_only=True)
class Defaults:
  """The settings that a command starts from when it trains a new small model on a task.

  Attributes:
    method: The name of the method.
    context: The name of the context policy, for the methods that can use it.
    draw: The name of the way to draw a frame.
    broad_share: The share of fresh problems that are long or odd.
    flags: Training flags, by name.
    search_flags: Further flags for a method that draws a search.
    window_flags: If not None, these take the place of `flags` wherever a window can be used.
    unusual_share: With those flags, the share of fresh problems that are unusual.
    restart_share: With those flags, the share that start where an episode ended.
  """

  method: str = "mvot"
  context: str = "latest"
  draw: str = "sequential"
  broad_share: float = 0.3
  flags: Mapping[str, Any] = dataclasses.field(
    default_factory=lambda: {"steps": 6000, "ending_share": 0.4}
  )
  search_flags: Mapping[str, Any] = dataclasses.field(default_factory=dict)
  window_flags: Mapping[str, Any] | None = None
  unusual_share: float = 0.0
  restart_share: float = 0.0


class Task(abc.ABC):
  """What a problem means. The base class has the words; a subclass may add a simulator.

  Attributes:
    name: What flags, datasets and models call it.
    wording: Its sentences.
    max_actions: The most actions that a prompt may list, or that a plan usually has.
    numbered: Whether the steps are numbered, in the prompt and in the trace. A small model learns
      much sooner to find its step by number than by counting.
    kind: The name under which a model stores the class that has these words.
    defaults: Its training settings.
    rules: What a model that was not trained on the task must be told of its art and rules.
    benchmark: The name of the public benchmark whose rule it scores by, if any.
    art_advice: What to tell a user whose model cannot read its images.
    arts: The arts that its problems come in, the usual one first.
    goal_answer: The answer of a list of actions that reaches a goal, which ends the episode.
    is_built_in: Whether its rules, art and texts are ours, and so never change between runs.
    lists_actions: Whether a prompt lists the actions that the trace has to follow.
    is_free_form: Whether a prompt and a trace are any words with any number of images.
    shows_grid: Whether its images are made of a few kinds of cell.
    reads_own_art: Whether a user's image is first matched to the model's tiles, before any reader.
    takes_start: Whether its reader must be told which of two markers is the start.
    raises_doubts: Whether `solve` raises for a trace that fails its check, as a plan may.
    unanswered: What to tell a user whose trace ends with no answer.
    has_margins: Whether its given images are plots with a margin round a square grid. Otherwise the
      cells tile the whole image.
    counts_in_captions: Whether its texts hold running totals, to be spelled digit by digit.
    has_progress: Whether it can tell how far a state is from a goal, as the progress reward needs.
    epoch_size: How many problems are generated for a run that trains in epochs.
  """

  kind: ClassVar[str]
  defaults = Defaults()
  rules = ""
  benchmark = ""
  art_advice = ""
  arts: Sequence[str] = ("given",)
  goal_answer = ""
  is_built_in = False
  lists_actions = True
  is_free_form = False
  shows_grid = True
  reads_own_art = True
  takes_start = False
  raises_doubts = False
  unanswered = "the model reached its limit without giving an answer"
  has_margins = False
  counts_in_captions = False
  has_progress = False
  epoch_size = 5000

  def __init__(self, name: str, wording: Wording, max_actions: int, numbered: bool = False):
    self.name, self.wording, self.max_actions, self.numbered = name, wording, max_actions, numbered

  def __repr__(self) -> str:
    return f"<task {self.name}>"

  def with_words(self, **words: Any) -> Self:
    """Returns a copy with another `wording`, `max_actions` or `numbered`."""
    other = copy.copy(self)
    vars(other).update(words)
    return other

  def with_words_of(self, other: "Task") -> Self:
    """Returns a copy that words its prompts and traces as `other` does."""
    return self.with_words(
      wording=other.wording, max_actions=other.max_actions, numbered=other.numbered
    )

  def with_mission(self, mission: str) -> Self:
    """Returns the task as one problem words it, if each problem has its own mission."""
    if not self.wording.needs_mission:
      return self
    return self.with_words(wording=self.wording.with_mission(mission))

  def words_to_json(self) -> dict[str, Any]:
    """Returns all that a model stores of the task, beside its name and kind."""
    wording = dataclasses.asdict(self.wording)
    return {"wording": wording, "max_actions": self.max_actions, "numbered": self.numbered}

  def under(self, rules: SplitRules) -> "Task":
    """Returns the task that draws the problems of a run which began under these rules."""
    return self

  # Prompts and traces

  @abc.abstractmethod
  def read_actions(self, actions: str | Sequence[str]) -> list[str]:
    """Returns the prompt's actions from what a user typed, or raises ValueError."""

  def image_paths(self, image: str, actions: str) -> list[str]:
    """Returns the files that `--image` names, or refuses flags that ask no whole question."""
    if bool(image) != bool(actions):
      missing = "actions" if image else "image"
      raise ValueError(f"solve needs --{missing}; with neither --image nor --actions it draws both")
    return [image] if image else []

  def given_images(self, problem: Problem) -> Any:
    """Returns the image of a problem's prompt, or a list of its images, as functions."""
    return functools.partial(problem.frames.__getitem__, 0)

  @abc.abstractmethod
  def max_steps(self, episode: Episode) -> int:
    """Returns the most steps that a trace from this prompt may need."""

  @abc.abstractmethod
  def draft_text(self, step: int, actions: Sequence[str]) -> str:
    """Guesses the words of a step from the prompt alone, for speculative decoding."""

  def steps_in_a_response(self, episode: Episode) -> int:
    """Returns how many steps a method may have to write as one text."""
    return len(episode.actions)

  def most_frames(self, stored: Sequence[Problem]) -> int:
    """Returns the frames of the longest stored episode, or else of the longest possible one."""
    return 1 + max((len(problem.executed) for problem in stored), default=self.max_actions)

  def check_method(self, method: Reasoning) -> None:
    """Refuses a built-in method that is made for another kind of task."""
    if method.style == "search":
      raise ValueError(f"search is for planning tasks, such as maze-plan; {self.name} is none")

  def check_has_lists(self, flag: str) -> None:  # noqa: B027
    """Refuses a flag that works on a prompt's list of actions, if the prompts have none."""

  def check_frames_are_states(self, flag: str) -> None:  # noqa: B027
    """Refuses a flag that uses a later frame as a first one, if frames do not show whole states."""

  def is_stuck(self, context: Callable[[], Hashable], earlier: set[Hashable]) -> bool:
    """Returns whether greedy decoding has entered an endless loop. By default it never has.

    `context` returns a hash of the current context. An override may record it in `earlier`.
    """
    return False

  def prompt_text(self, actions: Sequence[str]) -> str:
    """Returns the text before the first frame."""
    return self.wording.instruction + self._list_text(actions)

  def with_list(self, episode: Episode, actions: Sequence[str]) -> Episode:
    """Returns an episode whose prompt lists other actions. The rest stays as it is."""
    if tuple(actions) == episode.actions:
      return episode
    opening = words_of(episode.parts[0]).removesuffix(self._list_text(episode.actions))
    parts = Text(opening + self._list_text(actions)), *episode.parts[1:]
    return dataclasses.replace(episode, parts=parts, actions=tuple(actions))

  def _list_text(self, actions: Sequence[str]) -> str:
    end = self._number(len(actions)) + self.wording.before_picture
    return "".join(self.step_texts(actions)) + end

  def step_texts(self, actions: Sequence[str]) -> list[str]:
    """Returns the words of each action in a list."""
    return [self.step_text(index, action) for index, action in enumerate(actions)]

  def step_text(self, index: int, action: str) -> str:
    """Returns the words of the action at that index of a list."""
    sentences = self.wording.actions
    return self._number(index) + (sentences[action] if sentences else f"{action} ")

  def ending_text(self, steps_taken: int, answer: str) -> str:
    """Returns a trace's last words."""
    return self._number(steps_taken) + self.wording.ending + format_answer(answer)

  def stock_texts(self) -> list[str]:
    """Returns texts that a new model's tokenizer must cover, whichever problems it learns from."""
    prompts = (self.prompt_text([action] * self.max_actions) for action in self.wording.actions)
    return [part for prompt in prompts for part in prompt.partition(MISSION) if part]

  def prompt(self, actions: Sequence[str], *images: Image) -> Episode:
    """Returns the prompt, which is all that a model gets to see of a problem."""
    (image,) = images
    caption = self.wording.first_caption + self.wording.after_picture
    parts = Text(self.prompt_text(actions)), dataclasses.replace(image, caption=caption, step=0)
    return Episode(parts, actions=tuple(actions), notes={"question": self.wording.ending})

  def true_episode(self, problem: Problem) -> Episode:
    """Returns the prompt, every step with its frame, and the answer. Frames are rendered lazily."""

    def image(step: int) -> Image:
      source, caption = functools.partial(problem.frames.__getitem__, step), problem.captions[step]
      return Image(source, caption, generated=step > 0, step=step, size=problem.size)

    prompt = self.with_mission(problem.mission).prompt(problem.actions, image(0))
    executed, trace = problem.executed, list[Part]()
    for step, words in enumerate(self.step_texts(executed), 1):
      trace += [Text(words, generated=True), image(step)]
    trace.append(Text(self.ending_text(len(executed), problem.answer), generated=True))
    notes = {**prompt.notes, "description": problem.description}
    notes["captions_are_states"] = not self.wording.actions and problem.step_words is None
    if problem.focus is not None:
      notes["cells"] = tuple(focus.agent for focus in problem.focus)
    return dataclasses.replace(prompt, parts=(*prompt.parts, *trace), notes=notes)

  def parse(self, episode: Episode) -> Outcome:
    """Reads the answer, and any plan, from a trace."""
    return Outcome(episode.answer)

  def moves_in(self, text: str) -> list[str]:
    """Returns the actions whose sentences a text holds, in order."""
    names = {sentence.strip(): name for name, sentence in self.wording.actions.items()}
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return [names[sentence] for sentence in re.findall(pattern, text)]

  def outcome_of(self, answer: str | None) -> Outcome:
    """Returns the outcome of an answer that is spelled as `Problem.answer` is, with no trace."""
    return Outcome(answer)

  def _number(self, index: int) -> str:
    return f"{index + 1}. " if self.numbered else ""

  # Scoring, after the model is done

  def benchmark_outcome(self, outcome: Outcome) -> Outcome:
    """Translates a model's outcome into an answer to the question that a benchmark asks."""
    return outcome

  def score(self, problem: Problem, outcome: Outcome) -> dict[str, float]:
    """Returns a trace's scores by name. `correct` is 0 or 1."""
    return {"correct": float(outcome.answer == problem.answer)}

  def progress_reward(self, problem: Problem, outcome: Outcome, episode: Episode) -> float:
    """Returns the reward for the sampled moves of `episode`, by how near they lead to the goal."""
    raise ValueError(f"the progress reward is for planning tasks, not for {self.name}")

  def mean_scores(self, scores: Sequence[Mapping[str, float]]) -> dict[str, Any]:
    """Returns the task's own metrics of any group of scored traces."""
    return {}

  def summarize(
    self, problems: Sequence[Problem], scores: Sequence[Mapping[str, float]]
  ) -> dict[str, Any]:
    """Returns the task's own metrics of a whole evaluation, such as its baselines."""
    return {}

  @property
  def scoring_rule(self) -> str:
    """The sentence that says which answers are right."""
    return "Only the true answer is right."

  def describe_metrics(self, metrics: Mapping[str, Any]) -> list[str]:
    """Returns the sentences that put an evaluation's accuracy in context."""
    return [f"Always giving the commonest answer scores {metrics['majority_class_accuracy']:.1%}."]

  def expected_frames(
    self, problem: Problem, sampled: Episode, method: Reasoning
  ) -> Reference | None:
    """Returns the true frames for those that a method draws. None means that none can be judged."""
    parts = method.episode(self.true_episode(problem)).parts
    steps = [part.step or 0 for part in parts if isinstance(part, Image) and part.generated]
    if not steps or not all(steps):  # The method draws images that are no frames of the problem.
      return None
    focus = problem.focus and tuple(problem.focus[step] for step in (0, *steps))
    return Reference(steps, [problem.frames[step] for step in (0, *steps)], focus)

  def find_departure(
    self, actions: Sequence[str], steps: Sequence[str], ending: str, answer: str | None, skips: bool
  ) -> str | None:
    """Says where the written `steps` deviate from the listed actions, or returns None if nowhere.

    With `skips`, the steps may omit actions. The base class checks nothing.
    """
    return None

  def read_problem(
    self, image: Frame, actions: Sequence[str], sizes: Sequence[int], art: str
  ) -> Problem | None:
    """Returns the problem that an image shows, or None if the task cannot read that art.

    Raises ValueError if the rules have no answer for it. `sizes` are given for an image that is
    known to be a grid of whole cells.
    """
    return None

  def find_fault(
    self, problem: Problem, outcome: Outcome, agents: Sequence[Sequence[Cell]] | None
  ) -> str | None:
    """Says why an outcome is wrong, or returns None if it is right.

    `agents` lists the cells that show an agent in each generated frame, if those are known.
    """
    if outcome.answer == problem.answer:
      return None
    return f"the list does not lead to {outcome.answer} on the cells of the picture"

  def shows_agent(self, tile: Frame) -> bool:
    """Returns whether the image of one cell is known to have the agent on it."""
    return False

  def redraw(self, crop: Frame, decoded: Frame, size: int) -> Frame | None:
    """Returns a user's grid rendered as in training, or None to leave the grid as it is.

    `crop` is the grid in the user's image, and `decoded` is what its codes show.
    """
    return None

  def read_foreign(self, image: Frame, start: str) -> Iterator[Frame]:
    """Reads an image in other people's art, and yields its first frame in each of the task's arts.

    `start` says which marker is the start. A task with no reader yields nothing.
    """
    return iter(())

  # Learning a new model's tile codes

  def tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    """Yields images that between them show every cell that training will meet.

    `stored` holds all the training problems, or is empty if training generates fresh ones. In that
    case the images cover only the cells of the `sampled` and `validation` problems, and those of
    `listed_cells`.
    """
    train = stored or sampled
    # Noisy files soon fill the codebook, so a few frames of many problems come first.
    if sampled[0].art == "given":
      yield from ends_and_middles(sampled)
      yield from _distinct_frames([*train, *(() if self.is_built_in else validation)])
    else:
      yield from _distinct_frames([*train, *validation])
      yield from ((cell, 1) for cell in self.listed_cells(sampled[0].art))

  def common_tile_examples(
    self, sampled: Sequence[Problem], stored: Sequence[Problem], validation: Sequence[Problem]
  ) -> Iterator[GridImage]:
    """Yields the images that lossy codes are learned from, which may leave out the rare cells."""
    return self.tile_examples(sampled, stored, validation)

  def listed_cells(self, art: str) -> Iterable[Frame]:
    """Returns images of single cells that a sample of problems may lack."""
    return ()

  def problems_to_survey(self, most: int) -> int:
    """Returns how many fresh problems a new model should learn its tokenizers from."""
    return most

  # Where problems come from. A `GameTask` can also generate them.

  def check(self) -> None:  # noqa: B027
    """Raises ValueError if the task's simulator is not deterministic."""

  def users_code(self) -> dict[str, object]:
    """Returns, by name, the user's own objects that generate this task's problems."""
    return {}

  def fine_tuning_sizes(self, trained: Sequence[int], objective: str) -> Sequence[int]:
    """Returns the grid sizes on which a trained model goes on. Empty means the task's own mix."""
    return ()

  def random_walk(
    self, problem: Problem, rng: np.random.Generator, held_out: Collection[str]
  ) -> Problem | None:
    """Returns a problem with the same start, whose random legal moves avoid `held_out` keys."""
    raise ValueError("--random_walks is for fresh problems of a planning task")

  def restart(self, problem: Problem, rng: np.random.Generator) -> Problem | None:
    """Returns a problem that starts where this one ended, or None if there can be none."""
    return None

  def splits_by_hash(self, rules: SplitRules = SplitRules.DISJOINT) -> bool:
    """Returns whether hashes decide the splits, so that training sees only the train split."""
    return False

  def split_anchors(self, sizes: Iterable[Size]) -> dict[str, int]:
    """Returns, by each size's name, the number that its splits depend on beside the hash.

    A model records these, since another instance of its task may split its problems differently.
    """
    return {}

  def split_under(self, problem: Problem, anchors: Mapping[str, int]) -> str:
    """Returns the split that a problem had for a task with these `split_anchors`."""
    return problem.split

  def stored_layout(self, problem: Problem) -> Mapping[str, Any]:
    """Returns a problem's first state and size as a dataset stores them, or {} with no state."""
    return {}


def checked_answer(answer: object) -> str:
  """Returns an answer as text that can stand in `The answer is X.`, or raises ValueError."""
  text = str(answer).strip()
  if not re.fullmatch(r"(?:(?!\.\s).)+", text):
    raise ValueError(f"an answer is one line, with no full stop between words; got {text!r:.60}")
  return text


def ends_and_middles(problems: Sequence[Problem]) -> Iterator[GridImage]:
  """Yields the first, the middle and the last frame of each problem."""
  for problem in problems:
    last = len(problem.frames) - 1
    for step in sorted({0, (last + 1) // 2, last}):
      yield problem.frames[step], problem.size or 1


def _distinct_frames(problems: Sequence[Problem]) -> Iterator[GridImage]:
  """Yields every frame of the problems, except those that are known to repeat an earlier one."""
  seen = set[Hashable]()
  for problem in with_progress(problems, "learning the cells", len(problems)):
    for frames in (problem.frames, (problem.search_frames or ())[: len(problem.thoughts)]):
      for frame in frames.skip_seen(seen) if isinstance(frames, LazyFrames) else frames:
        yield frame, problem.size or 1
