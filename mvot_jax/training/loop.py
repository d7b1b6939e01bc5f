"""The training loop, which models and image tokenizers share.

A trainer says how to make one update. The loop counts the steps, writes the log and the
checkpoints, resumes from the last checkpoint, and stops cleanly on SIGTERM.
"""

import contextlib
from collections.abc import Callable, Iterator

from etils import epath
from tqdm.auto import tqdm

from mvot_jax.io import hosts
from mvot_jax.training.checkpoints import Checkpoints, TrainState
from mvot_jax.training.config import LoopConfig
from mvot_jax.training.log import Log, Logger
from mvot_jax.training.stepper import Metrics, mean_metrics

Line = dict[str, float]  # The metrics of one line of the log.


class StepAbandoned(Exception):
  """Raised within a step after SIGTERM, so that the loop saves the step before and stops."""


class Loop:
  """A run in progress. A new one resumes from its folder's last checkpoint, if there is one.

  Args:
    state: Where a new run starts. A restored state is sharded as this one is.
    config: Gives `log_every` and `save_every`.
    out: The run's folder, or None to write nothing.
    checkpoint_folder: The path of the checkpoints within `out`.
    logger: Called with the step and the metrics of each line of the log.

  Attributes:
    steps_done: How many updates have been made, those before a resume included.
    state: The state after those updates.
    log: The lines that have been logged so far.
  """

  def __init__(
    self,
    state: TrainState,
    config: LoopConfig,
    out: epath.Path | None,
    checkpoint_folder: str,
    logger: Logger | None = None,
  ):
    self.config = config
    self.steps_done, self.state = 0, state
    self._folder = out / checkpoint_folder if out else None
    if self._folder:
      with Checkpoints(self._folder) as checkpoints:
        self.steps_done, self.state = checkpoints.restore(state)
    self.log = Log(out, self.steps_done, logger)
    self._saved_step = self.steps_done
    self._checkpoints: Checkpoints | None = None  # They are open only during `run` and `save`.
    self._unlogged: list[Metrics] = []  # They stay on the device, so that the host can run ahead.

  def run(
    self,
    steps: int,
    update: Callable[[int], tuple[TrainState, Metrics]],
    complete_line: Callable[[Line, bool], Line],
    headline: Callable[[Line], dict[str, str]],
    on_checkpoint: Callable[[int], object] = lambda _: None,
    before_save: Callable[[], None] = lambda: None,
  ) -> None:
    """Trains until `steps_done` is `steps`. After SIGTERM it saves and raises InterruptedError.

    Args:
      steps: The number of updates in all.
      update: Takes `steps_done`, and returns the next state and the metrics of that step.
      complete_line: Takes the mean metrics since the last line, and whether to validate. It returns
        the line to log, or raises if training has diverged.
      headline: Returns what the progress bar shows of a line.
      on_checkpoint: Called with the step every `save_every` steps and at the end, before saving.
      before_save: Writes whatever must be stored no later than a checkpoint.
    """
    first_step, is_quiet = self.steps_done + 1, not hosts.is_first()
    bar = tqdm(
      desc="training", initial=self.steps_done, total=steps, mininterval=2, disable=is_quiet
    )

    def write_line(validates: bool) -> None:
      if line := self.write_line(lambda means: complete_line(means, validates)):
        bar.set_postfix(headline(line), refresh=False)

    with self._open_checkpoints() as checkpoints, contextlib.closing(self.log), bar:
      for step in range(first_step, steps + 1):
        try:
          self.advance(*update(step - 1))
        except StepAbandoned:
          write_line(validates=False)
          self.save(before_save)
          raise _interrupted(self.steps_done) from None
        validates = step % self.config.save_every == 0 or step == steps
        must_stop = checkpoints is not None and checkpoints.must_stop(step)
        if validates or must_stop or step % self.config.log_every == 0:
          write_line(validates)
        elif step == first_step:  # The bar should not have to wait for the log's first line.
          bar.set_postfix(headline(mean_metrics(self._unlogged)), refresh=False)
        bar.update()
        if validates:
          on_checkpoint(step)
        if validates or must_stop:
          self.save(before_save)
        if must_stop and step < steps:
          raise _interrupted(step)

  def advance(self, state: TrainState, metrics: Metrics) -> None:
    """Counts one update, and keeps its metrics for the log's next line."""
    if self._checkpoints:  # Later steps need the room that a saved state takes.
      self._checkpoints.finish_writing()
    self.state = state
    self.steps_done += 1
    self._unlogged.append(metrics)

  def write_line(self, complete: Callable[[Line], Line]) -> Line | None:
    """Logs and returns `complete(means)` of the unlogged steps, or None if there are none."""
    if not self._unlogged:
      return None
    unlogged, self._unlogged = self._unlogged, []
    line = complete(mean_metrics(unlogged))
    self.log.write(self.steps_done, line)
    return line

  def save(self, before_save: Callable[[], None]) -> None:
    """Writes a checkpoint, unless this step has one already or the run has no folder."""
    with self._open_checkpoints() as checkpoints:
      if checkpoints and self._saved_step != self.steps_done:
        before_save()
        checkpoints.save(self.steps_done, self.state)
        self._saved_step = self.steps_done

  def abandon_if_signalled(self) -> None:
    """Raises StepAbandoned if SIGTERM has come during `run`. A long step calls it now and then."""
    if self._checkpoints and self._checkpoints.is_signalled:
      raise StepAbandoned

  @contextlib.contextmanager
  def _open_checkpoints(self) -> Iterator[Checkpoints | None]:
    """Opens the checkpoints for a block, unless they are open or the run has no folder."""
    if self._checkpoints or not self._folder:
      yield self._checkpoints
      return
    try:
      with Checkpoints(self._folder) as self._checkpoints:
        yield self._checkpoints
    finally:
      self._checkpoints = None


def _interrupted(step: int) -> InterruptedError:
  return InterruptedError(f"SIGTERM: saved step {step}; the same command continues")
