"""The page's logic and its server. `benchmarks/play_in_browser.py` uses it in a real browser."""

import json
import socket
import sys
import urllib.request

import numpy as np
import pytest

from mvot_jax import commands
from mvot_jax.environments.frozenlake.rules import TASK as FROZENLAKE
from mvot_jax.environments.frozenlake.rules import State
from mvot_jax.experiments.play import tree
from mvot_jax.experiments.play.command import open_players
from mvot_jax.io.image_files import png_bytes

LAKE = State(3, "SFGFHFFFF", (0, 0))
ICE, HOLE = 0, 1  # The commonest kinds of cell.


def is_close(a, b):
  return np.abs(a.astype(int) - b).max() < 8


def pixel(row, column):
  return 32 * column + 5, 32 * row + 5


@pytest.fixture(scope="module")
def player():
  return open_players(commands.PlayJob())["frozenlake-small"]()


@pytest.fixture
def board(player):
  return player.upload(png_bytes(FROZENLAKE.render(LAKE)))


def test_a_painted_puzzle_is_the_simulators_too(player, board):
  board = player.paint_puzzle(board, *pixel(0, 1), HOLE)
  gift = player.palette.codes.index(board.codes[0, 2])
  board = player.paint_puzzle(board, *pixel(2, 2), gift)
  assert board.state.lake == "SHFFHFFFG"  # The gift has moved.
  erased = player.paint_puzzle(board, *pixel(0, 0), ICE)
  assert "agent" in erased.message and player.true_frame(erased) is None
  with pytest.raises(ValueError, match="cell of the grid"):
    player.paint_puzzle(board, *pixel(0, 3), ICE)


def test_thinking_editing_and_steering_go_on_from_each_other(player, board):
  *_, thought = player.think(board, "down, down, right")
  assert thought.message.endswith("The answer is C.") and len(thought.path) == 4
  steered = player.steer(thought, "up")  # The list had ended, but the walk had not.
  assert steered.message.endswith("The answer is B.")
  assert is_close(steered.node.image, player.true_frame(steered))
  with pytest.raises(ValueError, match="has ended"):
    player.steer(steered, "up")

  edited = player.paint_frame(thought.with_path(thought.path[:2]), *pixel(2, 0), HOLE)
  *_, fallen = player.go_on(edited)
  assert fallen.message.endswith("The answer is B.")
  assert not is_close(fallen.node.image, player.true_frame(fallen))


def test_a_search_is_shown_as_a_tree_whose_nodes_can_be_picked(player, board):
  found = player.search(board, 100)
  assert [node.action for node in found.path[1:]] == ["right", "right"]
  picture = tree.draw_tree(found.tree, found.path)
  for node, (x, y) in tree._lay_out(found.tree).items():
    assert tree.node_at(found.tree, x, y) is node
    is_green = picture[round(y), round(x)].tolist() == [0x1A, 0x98, 0x50]
    assert is_green == (node in found.path)


@pytest.mark.parametrize("data", [b"", b"text", png_bytes(np.zeros((1, 5000, 3), np.uint8))])
def test_a_wrong_upload_is_refused(player, data):
  with pytest.raises(ValueError, match=r"not a picture|over the limit"):
    player.upload(data)


def test_a_port_that_is_taken_is_refused(mvot_error):
  with socket.create_server(("127.0.0.1", 0)) as taken:
    assert "is not free" in mvot_error("play", port=taken.getsockname()[1])


@pytest.mark.slow
def test_a_notebook_gets_a_page_on_this_machine_alone(monkeypatch):
  monkeypatch.setenv("GRADIO_SERVER_NAME", "127.0.0.2")
  monkeypatch.setattr(sys, "ps1", "In : ", raising=False)
  with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
  page = commands.play(commands.PlayJob(port=port))
  try:
    assert (page.server.config.host, page.share, page.share_url) == ("127.0.0.1", False, None)
    config = json.load(urllib.request.urlopen(f"http://127.0.0.1:{port}/config"))
    assert config["analytics_enabled"] is False and config["max_file_size"] == 20 * 2**20
  finally:
    page.close()
