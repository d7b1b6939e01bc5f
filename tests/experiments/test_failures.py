"""What a command says of a bug, a number past its limit, a full device and Ctrl-C."""

import dataclasses
import re
import signal
import subprocess
import sys

import jax
import pytest

from mvot_jax import commands
from mvot_jax.environments.maze.rules import TASK as MAZE
from mvot_jax.experiments import cli
from mvot_jax.experiments.jobs import REQUIRED, flag_type, parse

JOBS = [getattr(commands, name) for name in commands.__all__ if name.endswith("Job")]
each_job = pytest.mark.parametrize("kind", JOBS, ids=lambda kind: kind.command())


def required(kind):
  return [f"--{field.name}=x" for field in dataclasses.fields(kind) if field.default == REQUIRED]


@each_job
@pytest.mark.parametrize("number", ["9" * 400, "9" * 5000, "1e999", "nan"], ids=len)
def test_every_number_has_a_limit_that_its_error_names(kind, number, capsys):
  for field in dataclasses.fields(kind):
    if flag_type(field) in (int, float):
      assert cli.main([kind.command(), *required(kind), f"--{field.name}={number}"]) == 1
      (line,) = capsys.readouterr().err.splitlines()
      assert re.search(rf"{field.name}.* (at most|to) \d", line) and len(line) < 300, line


@pytest.mark.parametrize("flag", ["sizes", "mesh"])
def test_a_number_within_a_text_has_a_limit_too(mvot_error, tmp_path, flag):
  value = {"sizes": "3,", "mesh": "data="}[flag] + "9" * 5000
  line = mvot_error("train", task="maze", out=tmp_path, **{flag: value})
  assert flag in line and "at most" in line


@pytest.mark.parametrize("flag", ["width", "layers", "batch_size", "accumulate", "branches"])
def test_a_size_that_no_machine_holds_is_refused_at_once(mvot_error, tmp_path, flag):
  assert f"{flag} must be at most" in mvot_error(
    "train", task="maze", out=tmp_path, **{flag: 10**8}
  )


@pytest.mark.slow
def test_the_largest_seed_and_a_checkpoint_that_never_comes_work(mvot, tmp_path, few_samples):
  tiny = {"sizes": 3, "width": 16, "layers": 1, "heads": 1, "validation_rows": 2, "steps": 1}
  never = {"save_every": sys.maxsize, "log_every": sys.maxsize, "max_codes": sys.maxsize}
  mvot("train", task="frozenlake", seed=2**128, out=tmp_path, **tiny, **never)
  assert "The answer" in mvot("solve", model="maze-small", seed=2**128, temperature=1, out=tmp_path)


def test_a_bug_met_while_reading_is_not_called_bad_data(fixtures, monkeypatch, capsys, tmp_path):
  def step(state, action):
    return state.no_such_part

  monkeypatch.setattr(MAZE.game, "step", step)
  line = ["evaluate", "--model=maze-small", f"--data={fixtures}/v1/maze", f"--out={tmp_path}"]
  assert cli.main(line) == 70
  (message,) = capsys.readouterr().err.splitlines()
  place = f"{__file__}, line {step.__code__.co_firstlineno + 1}"
  assert message.startswith(f"mvot: a bug ({place}): AttributeError") and "--traceback" in message
  assert cli.main([*line, "--traceback"]) == 70
  assert "Traceback" in (printed := capsys.readouterr().err) and "state.no_such_part" in printed


@each_job
def test_advice_on_a_full_device_names_only_the_commands_own_flags(kind):
  error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes")
  status, message = cli.explain_error(error, parse(kind, required(kind)))
  named = set(re.findall(r"--(\w+)", message))
  assert status == 1 and "out of device memory" in message
  assert named <= {field.name for field in dataclasses.fields(kind)}
  assert {"evaluate": {"cache_gib"}, "train": {"micro_batch"}}.get(kind.command(), set()) <= named


# A shell starts its background jobs with SIGINT ignored, and Python would inherit that.
INTERRUPTED = """
import os, signal, sys, threading
from mvot_jax.scoring import evaluate
from mvot_jax.experiments import cli
signal.signal(signal.SIGINT, signal.default_int_handler)
run = evaluate.evaluate_problems

def interrupted(*arguments):
  threading.Timer({seconds}, os.kill, [os.getpid(), signal.SIGINT]).start()
  while True:
    run(*arguments[:3])

evaluate.evaluate_problems = interrupted
sys.exit(cli.main())
"""


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [0.3, 3])
def test_ctrl_c_ends_an_evaluation_cleanly(mvot, fixtures, tmp_path, seconds):
  """With no compile cache, so that it comes while XLA's threads are at work."""
  flags = {"model": fixtures / "v1/model", "data": fixtures / "v1/frozenlake", "out": tmp_path}
  code = "import jax; jax.config.update('jax_enable_compilation_cache', False)"
  command = [sys.executable, "-c", code + INTERRUPTED.format(seconds=seconds), "evaluate"]
  done = subprocess.run(
    [*command, *(f"--{name}={value}" for name, value in flags.items())],
    capture_output=True,
    text=True,
    timeout=300,
  )
  assert done.returncode == 128 + signal.SIGINT
  assert done.stderr.splitlines()[-1:] == ["mvot: interrupted; the same command continues"]
  assert "Traceback" not in done.stderr
  assert "100.0%" in mvot("evaluate", **flags)
