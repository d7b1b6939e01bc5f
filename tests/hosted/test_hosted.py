"""Against a mock endpoint on this machine."""

import base64
import io
import json
import re
import threading

import numpy as np
import pytest
from etils import epath
from PIL import Image

from mvot_jax.environments import datasets
from mvot_jax.hosted.modes import parse_action, parse_answer


@pytest.fixture
def flags(server, lakes, tmp_path):
  datasets.write_dataset(epath.Path(tmp_path / "data"), {"test": lakes[:6]}, seed=0)
  return {"model": "m", "base_url": server.url, "data": tmp_path / "data", "out": tmp_path / "out"}


def results(flags):
  lines = (flags["out"] / "predictions.jsonl").read_text().splitlines()
  return json.loads((flags["out"] / "metrics.json").read_text()), list(map(json.loads, lines))


def pictures(request):
  urls = re.findall(r"base64,([^\"]+)", json.dumps(request))
  return [np.asarray(Image.open(io.BytesIO(base64.b64decode(url)))) for url in urls]


@pytest.mark.parametrize("mode", ["direct", "cot"])
def test_the_model_gets_the_first_picture_and_is_asked_once(mvot, server, flags, lakes, mode):
  mvot("hosted", mode=mode, concurrency=1, **flags)
  mvot("hosted", mode=mode, **flags)
  for problem, request in zip(lakes[:6], server.requests, strict=True):
    np.testing.assert_array_equal(pictures(request), [problem.frames[0]])
    assert ("step by step" in json.dumps(request)) == (mode == "cot")
  assert results(flags)[0]["accuracy"] == np.mean([p.answer == "A" for p in lakes[:6]])


def test_the_plugin_shows_our_models_drawing_of_the_chosen_action(
  mvot, server, flags, lakes, fixtures
):
  by_picture = {problem.frames[0].tobytes(): problem for problem in lakes[:6]}

  def follow_the_list(request):
    first, *drawn = pictures(request)
    problem = by_picture[first.tobytes()]
    if len(drawn) < len(problem.executed):
      return f"Next.\n**Action {len(drawn) + 1}:** Go {problem.actions[len(drawn)]}."
    return (
      f"The answer is {problem.answer if np.array_equal(drawn, list(problem.frames[1:])) else 'D'}."
    )

  server.respond = follow_the_list
  mvot("hosted", mode="plugin", drawer=fixtures / "v1/model", count=3, **flags)
  scores, predictions = results(flags)
  assert (scores["count"], scores["accuracy"]) == (3, 1)
  assert [line["actions"] for line in predictions] == [list(p.executed) for p in lakes[:6:2]]


def test_failures_are_not_scored_and_are_asked_again(mvot, mvot_error, server, flags, lakes):
  """A rate limit that passes, then one that stays, a time-out, two bad replies, and no answer."""
  right = f"<ANSWER>{lakes[0].answer}</ANSWER>"
  script = iter([429, right, 429, 429, None, None, " ", b"{cut", "I wonder."])
  server.respond = lambda _: next(script)
  assert "4 of 6 problems are not scored" in mvot_error(
    "hosted", retries=1, timeout=2, concurrency=1, **flags
  )
  scores, predictions = results(flags)
  assert [scores[key] for key in ("count", "accuracy", "unanswered", "failed")] == [2, 0.5, 1, 4]
  for line, cause in zip(
    predictions[1:], ["429", "no reply within", "empty", "not a chat"], strict=False
  ):
    assert cause in line["failure"]

  server.requests.clear()
  server.respond = lambda _: "B"
  mvot("hosted", **flags)
  assert len(server.requests) == 4 and results(flags)[0]["count"] == 6


def test_no_more_requests_are_under_way_than_allowed(mvot, server, flags):
  together, slots, counts = threading.Barrier(2, timeout=60), [], []

  def respond(_):
    slots.append(1)
    counts.append(len(slots))
    together.wait()
    slots.pop()
    return "A"

  server.respond = respond
  mvot("hosted", concurrency=2, **flags)
  assert max(counts) == 2


def test_a_wrong_key_stops_at_once_and_reaches_no_file(mvot_error, server, flags, monkeypatch):
  monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-and-secret")
  line = mvot_error("hosted", concurrency=1, **flags)
  assert "401" in line and len(server.requests) == 1
  written = [path.read_text() for path in flags["out"].rglob("*") if path.is_file()]
  assert written and not any("secret" in text for text in [line, *written])
  assert "401" in mvot_error("hosted", **flags | {"model": "mended"})
  assert "must be like" in mvot_error("hosted", **flags | {"base_url": "http://127.0.0.1:1v1"})
  with_key = flags | {"base_url": flags["base_url"].replace("//", "//:secret@")}
  assert "secret" not in mvot_error("hosted", **with_key)


def test_a_server_that_has_gone(mvot_error, server, flags):
  server.shutdown()
  server.server_close()
  assert "cannot reach http://127.0.0.1" in mvot_error("hosted", retries=0, **flags)


@pytest.mark.parametrize(
  ("reply", "answer"),
  [
    ("<ANSWER>B</ANSWER>", "B"),
    ("First <ANSWER>A</ANSWER>, no: <answer> **c** </ANSWER >", "C"),
    ("<ANSWER>B. The drop fails.</ANSWER>", "B"),
    ("<ANSWER>The answer is D</ANSWER>", "D"),
    ("So the answer is **C**.", "C"),
    ("Answer: B", "B"),
    (" Answer A", "A"),
    ("A.", "A"),
    ("The answer is B because the walker falls in.", "B"),
    ("<ANSWER>B for a hole</ANSWER>", "B"),
    ("<ANSWER>Letter C</ANSWER>", "C"),
    (r"The final answer is $\boxed{B}$", "B"),
    ("The answer is A or B.", None),
    ("<ANSWER>a hole</ANSWER>", None),
    ("A walker stands on the ice.", None),
    ("The answer is a hole.", None),
    ("<ANSWER>A or B</ANSWER>", None),
    ("between <ANSWER> and </ANSWER>", None),
  ],
)
def test_answers_as_models_write_them(reply, answer):
  assert parse_answer(reply) == answer


@pytest.mark.parametrize(
  ("reply", "action"),
  [
    ("The first action: the agent moves.\nAction: right", "right"),
    ("Previous action: up\nAction: right", "right"),
    ("**Action:**\nGo right - one cell", "right"),
    ("Action 2: `pick_up` the printer", "pick up"),
    ("If it is a hole the answer is B.\nAction: Move up.", "up"),
    ("Action: up\nI would see ice.\nAction: right", "up"),
    ("So I take this action: right", "right"),
    ("Action: upset", None),
    ("Action: right\n<ANSWER>A</ANSWER>", None),
  ],
)
def test_actions_as_models_write_them(reply, action):
  assert parse_action(reply, ["up", "right", "pick up"]) == action
