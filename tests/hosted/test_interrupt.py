"""Ctrl-C, as a real signal to a real process, while a server keeps its requests waiting."""

import itertools
import signal
import subprocess
import sys
import threading

import pytest
from etils import epath

from mvot_jax.environments.formats import datasets
from mvot_jax.experiments.hosted.workers import Workers

# A shell starts its background jobs with SIGINT ignored, and Python would inherit that.
MAIN = """
import signal, sys
from mvot_jax.experiments import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
sys.exit(cli.main())
"""


@pytest.mark.parametrize("command", ["hosted", "probe"])
@pytest.mark.slow
def test_it_stops_and_keeps_the_finished_replies(mvot, server, lakes, tmp_path, command):
  flags = {"model": "m", "base_url": server.url, "out": tmp_path / "out", "timeout": 9999}
  if command == "hosted":
    datasets.write_dataset(epath.Path(tmp_path / "data"), {"test": lakes[:8]}, seed=0)
  flags |= {"data": tmp_path / "data"} if command == "hosted" else {"methods": "cot", "depths": 1}
  flags |= {"count": 8, "concurrency": 2}
  numbers, both_wait = itertools.count(1), threading.Event()

  def respond(_):
    if (number := next(numbers)) == 5:
      both_wait.set()
    return "A" if number <= 3 else None

  server.respond = respond
  arguments = [sys.executable, "-c", MAIN, command, *(f"--{k}={v}" for k, v in flags.items())]
  with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
    try:
      assert both_wait.wait(300)
      process.send_signal(signal.SIGINT)
      _, errors = process.communicate(timeout=300)  # The server never lets go.
    finally:
      process.kill()
  assert process.returncode == 130 and len(errors.splitlines()) == 1, errors
  assert len(server.requests) == 5
  server.respond = lambda _: "A"
  mvot(command, **flags)
  assert len(server.requests) == 5 + (8 - 3)


def test_a_drawing_runs_where_ctrl_c_reaches_it_and_leaves_no_worker_behind():
  workers, threads = Workers(2), set()

  def draw(number):
    assert threading.current_thread() is threading.main_thread()
    if number == 3:
      raise KeyboardInterrupt

  def work(number):
    threads.add(threading.current_thread())
    workers.run_in_caller(draw, number)

  with pytest.raises(KeyboardInterrupt):
    workers.map(work, range(9), lambda: None)
  for thread in threads:
    thread.join(300)
    assert not thread.is_alive()
