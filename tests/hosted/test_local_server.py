"""The three modes against `transformers serve`. It takes minutes, so it runs only when asked."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest
from etils import epath

from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.experiments.hosted import command, modes
from mvot_jax.experiments.hosted.client import Client, ClientConfig
from mvot_jax.experiments.hosted.replies import Reply

MODEL = os.environ.get("MVOT_LOCAL_VLM")  # A folder, or a hub id that is already downloaded.
pytestmark = pytest.mark.skipif(not MODEL, reason="MVOT_LOCAL_VLM names no vision model")


@pytest.fixture(scope="module")
def base_url():
  with socket.socket() as free:
    free.bind(("127.0.0.1", 0))
    port = free.getsockname()[1]
  command = [Path(sys.executable).with_name("transformers"), "serve", "--host", "127.0.0.1"]
  command += ["--port", str(port), "--device", "cpu", "--dtype", "float32"]
  server = subprocess.Popen(command, env=os.environ | {"HF_HUB_DISABLE_UPDATE_CHECK": "1"})
  try:
    while not is_up(port):
      assert server.poll() is None
      time.sleep(1)
    yield f"http://127.0.0.1:{port}/v1"
  finally:
    server.kill()
    server.wait()


def is_up(port):
  try:
    urllib.request.urlopen(f"http://127.0.0.1:{port}/health", timeout=5).close()
  except OSError:
    return False
  return True


@pytest.mark.parametrize("mode", ["direct", "cot", "plugin"])
def test_a_mode_completes(mvot, base_url, fixtures, tmp_path, mode):
  flags = {"data": fixtures / "v1/frozenlake", "max_tokens": 8, "timeout": 900, "out": tmp_path}
  mvot("hosted", model=MODEL, base_url=base_url, mode=mode, **flags)
  scores = json.loads((tmp_path / "metrics.json").read_text())
  assert (scores["count"], scores["failed"]) == (1, 0)
  assert json.loads((tmp_path / "predictions.jsonl").read_text())["replies"][0].strip()


def test_the_server_takes_a_drawing_in_a_later_turn(base_url, lake_model, lakes, tmp_path):
  """A small model seldom names an action, so its first turn is written for it."""
  config = ClientConfig(base_url=base_url, max_tokens=8, timeout=900)
  client, problem = Client(MODEL, config, epath.Path(tmp_path)), lakes[0]
  first = problem.actions[0]

  def ask(messages):
    return client.reply(messages) if len(messages) > 1 else Reply(f"Action: {first}")

  draw = command._start_drawing(lake_model, problem)
  found = modes.ask_for_letter("plugin", FROZENLAKE, problem, ask, draw)
  assert found.actions[0] == first and found.replies[1].text.strip()
