import signal
import subprocess
import sys

import pytest

PROGRAM = """
import contextlib, gc, signal, sys, time
from mvot_jax.experiments import cli
signal.signal(signal.SIGINT, signal.default_int_handler)

def press(*_):
  signal.raise_signal(signal.SIGINT)

class Finalized:
  __del__ = press

def command():
  with cli.unwind_on_ctrl_c():
    try:
      {dropped}
      for _ in range(2000):
        time.sleep(0.01)
    finally:
      time.sleep(0.3)
      print("cleaned up")
  return 0

sys.exit(cli.run_as_console(command))
"""
DROPS = [
  "with contextlib.suppress(BaseException): press()",
  "Finalized()",
  "gc.callbacks.append(lambda *_: (gc.callbacks.pop(), press())); gc.collect()",
  "press()",
]


@pytest.mark.parametrize("dropped", DROPS)
def test_ctrl_c_stops_a_command_once_wherever_it_lands(dropped):
  command = [sys.executable, "-c", PROGRAM.format(dropped=dropped)]
  done = subprocess.run(command, capture_output=True, text=True, timeout=120)
  assert done.returncode == 128 + signal.SIGINT
  assert done.stdout == "cleaned up\n"
  assert done.stderr == "mvot: interrupted; the same command continues\n"
