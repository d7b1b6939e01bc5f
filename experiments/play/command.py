"""`mvot play`: serves the page on this machine alone."""

import dataclasses
import functools
import importlib.util
import socket
import sys
from collections.abc import Callable
from typing import Any

from mvot_jax.api import load
from mvot_jax.checkpoints import folders
from mvot_jax.environments.game import GameTask
from mvot_jax.environments.registry import BUILT_IN, TASK_HELP, resolve_task
from mvot_jax.experiments.jobs import to_path
from mvot_jax.experiments.model_flags import MethodFlags
from mvot_jax.experiments.play.board import Player
from mvot_jax.io.files import Location
from mvot_jax.options import option

_ADDRESS = "127.0.0.1"


@dataclasses.dataclass(frozen=True, kw_only=True)
class PlayJob(MethodFlags):
  """The flags of `mvot play`."""

  MAIN_FLAGS = ("model", "task", "port")

  model: Location = option("frozenlake-small", "The first model. The shipped ones are offered too.")
  task: str = option("", f"For its puzzles and true frames: {TASK_HELP}.")
  port: int = option(7860, f"The page is at this port of {_ADDRESS}.", at_least=1, at_most=65535)


def play(job: PlayJob) -> Any:
  """Serves the page until Ctrl-C. A notebook shows it, and gets it back to `close` it."""
  if not importlib.util.find_spec("gradio"):
    raise ValueError('the page needs Gradio; in a checkout, run pip install ".[play]"')
  try:
    socket.create_server((_ADDRESS, job.port)).close()
  except OSError as error:
    raise OSError(f"port {job.port} is not free; choose another --port") from error
  from mvot_jax.experiments.play import page

  blocks = page.Page(open_players(job)).blocks
  blocks.launch(
    server_name=_ADDRESS,
    server_port=job.port,
    share=False,
    ssr_mode=False,
    mcp_server=False,
    enable_monitoring=False,
    run_history=False,
    footer_links=[],
    max_file_size=page.MOST_UPLOAD,
    head=page.KEYS,
    css=page.STYLE,
    height=900,
    quiet=True,
    prevent_thread_lock=True,
  )
  print(f"The page is at http://{_ADDRESS}:{job.port}", flush=True)
  if not hasattr(sys, "ps1"):  # A notebook, like any interactive Python, has a prompt.
    blocks.block_thread()
  return blocks


def open_players(job: PlayJob) -> dict[str, Callable[[], Player]]:
  """Returns by name a way to get each player. The job's own comes first, and is loaded at once."""
  shipped, model = folders.shipped_models(), job.load()
  task = resolve_task(job.task) if job.task else BUILT_IN.get(model.task)
  name = to_path(job.model).name
  if name in shipped and name != str(job.model):
    name += " (yours)"
  game = task if isinstance(task, GameTask) else None
  own = Player(name, model.with_task(task) if task else model, game)
  others = {each: functools.partial(_shipped_player, each) for each in shipped if each != name}
  return {name: lambda: own, **others}


def _shipped_player(name: str) -> Player:
  model = load(name)
  return Player(name, model, BUILT_IN[model.task])
