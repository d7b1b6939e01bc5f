"""Against a mock endpoint on this machine."""

import base64
import io
import json
import re
import threading

import numpy as np
import pytest
from etils import epath
from mock_endpoint import completion
from PIL import Image

from mvot_jax.environments.formats import datasets
from mvot_jax.experiments.hosted.parsing import parse_action, parse_answer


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


def test_each_kind_of_reply_is_counted_as_what_it_is(mvot, server, flags, lakes):
  right = [f"<ANSWER>{problem.answer}</ANSWER>" for problem in lakes]
  script = [
    completion(right[0], "length"),
    completion(None, "length", reasoning_content=right[1]),
    completion(None, reasoning=right[2]),
    completion(None, refusal="I must decline."),
    completion(right[4], "content_filter"),
    completion([{"type": "text", "text": right[5]}, {"type": "thinking", "thinking": "Answer: D"}]),
  ]
  server.respond = lambda _: script[len(server.requests) - 1]
  for _ in range(2):  # The second time from the kept replies.
    printed = mvot("hosted", concurrency=1, **flags)
    scores, lines = results(flags)
    counts = [scores[key] for key in ("count", "cut_off", "unanswered", "refused", "failed")]
    assert counts == [6, 2, 5, 2, 0] and scores["accuracy"] == 1 / 6
    assert "2 of those were cut off" in printed and "--max_tokens from 800" in printed
    assert "2 of those were refused" in printed
    assert [line["predicted"] for line in lines] == [None] * 5 + [lakes[5].answer]
    assert lines[1]["cut_off"] and lines[2]["reasoning"] == [right[2]]
    assert lines[3]["refused"] and lines[3]["replies"] == ["I must decline."]
  assert len(server.requests) == 6


def test_a_higher_limit_asks_only_what_was_cut_off(mvot, mvot_error, server, flags, lakes):
  needs = {p.frames[0].tobytes(): n for p, n in zip(lakes, [1, 1, 1, 15, 15, 25], strict=False)}

  def respond(request):
    if request["max_tokens"] > 100:
      return 400, {"error": {"message": "max_tokens is too large: this model supports at most 100"}}
    fits = needs[pictures(request)[0].tobytes()] <= request["max_tokens"]
    return completion("Answer: A", "stop" if fits else "length")

  def asked_and_cut_off(max_tokens):
    server.requests.clear()
    mvot("hosted", max_tokens=max_tokens, **flags)
    return len(server.requests), results(flags)[0]["cut_off"]

  server.respond = respond
  assert [asked_and_cut_off(limit) for limit in (10, 10, 20)] == [(6, 3), (0, 3), (3, 1)]
  assert "its max_tokens is 20, not 10" in mvot_error("hosted", max_tokens=10, **flags)
  assert "too large" in mvot_error("hosted", max_tokens=200, **flags)
  assert [asked_and_cut_off(limit) for limit in (30, 40)] == [(1, 0), (0, 0)]


def test_the_plugin_neither_follows_nor_repeats_reasoning(mvot, server, flags, fixtures):
  script = iter(
    [
      "<think>\nAction: left\nOr just <ANSWER>D</ANSWER></think>\nAction: right",
      completion("Action: down", reasoning_content="Action: left"),
      completion("Action: up", "length"),
    ]
  )
  server.respond = lambda _: next(script)
  mvot("hosted", mode="plugin", drawer=fixtures / "v1/model", count=1, **flags)
  scores, (line,) = results(flags)
  assert line["actions"] == ["right", "down"] and scores["cut_off"] == 1
  repeated = [message["content"] for message in server.requests[-1]["messages"][1::2]]
  assert repeated == ["Action: right", "Action: down"]


@pytest.mark.parametrize(("temperature", "requests"), [(0, 1), (1, 3)])
def test_copies_of_a_problem_are_sampled_apart(mvot, server, flags, lakes, temperature, requests):
  datasets.write_dataset(epath.Path(flags["data"]), {"test": lakes[:1] * 3}, seed=0)
  server.respond = lambda _: "ABC"[len(server.requests) - 1]
  for _ in range(2):
    mvot("hosted", temperature=temperature, concurrency=1, **flags)
    assert len({line["predicted"] for line in results(flags)[1]}) == requests
  assert len(server.requests) == requests


def test_an_edited_picture_is_another_run(mvot, mvot_error, flags, tmp_path):
  """Of more problems than `digest_problems` looks at."""
  level = tmp_path / "given/frozenlake/level3"
  lake = {"env_desc": [list("SFF"), list("FFF"), list("FFG")], "data_id": list(range(40))}
  route = {"actions": [2], "additional_actions": [], "states": [0, 1], "exec_states": "truncated"}
  for number in lake["data_id"]:
    (level / str(number)).mkdir(parents=True)
    for name in ("0.png", "1.png"):
      Image.new("RGB", (6, 6)).save(level / str(number) / name)
  (level / "data.json").write_text(
    json.dumps({"0": lake | {k: [v] * 40 for k, v in route.items()}})
  )
  flags["data"] = tmp_path / "given"
  mvot("hosted", **flags)
  for number in range(6):
    Image.new("RGB", (6, 6), "red").save(picture := level / f"{number}/0.png")
    assert "holds another run" in mvot_error("hosted", **flags)
    Image.new("RGB", (6, 6)).save(picture)
  mvot("hosted", **flags)


def test_a_temperature_that_the_server_rejects_is_reported(mvot, server, flags):
  rejection = 400, {"error": {"message": "Unsupported parameter: 'temperature'"}}
  server.respond = lambda request: rejection if "temperature" in request else "A"
  for _ in range(2):
    assert "rejected --temperature" in mvot("hosted", **flags)
    assert results(flags)[0]["default_temperature"]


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
    (r"\boxed{B}", "B"),
    (r"So we get \[ \boxed{\text{B}} \] in the end.", "B"),
    (r"$$\boxed{\textbf{(C)}}$$", "C"),
    (r"Thus \(\boxed{\mathrm{\mathbf{d}}}\).", "D"),
    (r"\fbox{\text{B. A hole}}", "B"),
    (r"\boxed{\text{Option C}}", "C"),
    (r"The answer is A. No: \boxed{B}", "B"),
    (r"\boxed{A}. No, the answer is \textbf{B}", "B"),
    (r"<ANSWER>$\boxed{\text{B}}$</ANSWER>", "B"),
    (r"\boxed{\text{<ANSWER>B</ANSWER>}}", "B"),
    (r"\<ANSWER\>B\</ANSWER\> as asked", "B"),
    ("I get <|begin_of_box|>C<|end_of_box|> here.", "C"),
    ("The answer is __C__.", "C"),
    ("Answer: <b>C</b>", "C"),
    ("```text\nC\n```", "C"),
    ('```json\n{"answer": "C"}\n```', "C"),
    ("### Final Answer\n**C**", "C"),
    ("The walker falls in.\n\n**B**", "B"),
    ("The walker falls in. So it's B.", "B"),
    ("<think>The answer is A. No, wait.</think> It is B.", "B"),
    ("<reasoning>Answer: A</reasoning><output>B</output>", "B"),
    ("<|START_RESPONSE|>B<|END_RESPONSE|>", "B"),
    ("The correct choice is **B**.", "B"),
    ("It is B, since the walker falls.", "B"),
    ("**B)** The walker falls in.", "B"),
    ("A. The gift\nB. A hole\nI cannot tell.", None),
    ("I doubt that it is B.", None),
    ("To find the answer\nA walker must move.", None),
    (r"\boxed{A} or \boxed{B}", None),
    (r"\boxed{\text{Down}}", None),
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
    (r"Action: $\boxed{\text{right}}$", "right"),
    ("[THINK]\nAction: up\n<ANSWER>A</ANSWER>[/THINK]Action: right", "right"),
    ("<think>\nAction: up", None),
    ("Action: upset", None),
    ("Action: right\n<ANSWER>A</ANSWER>", None),
  ],
)
def test_actions_as_models_write_them(reply, action):
  assert parse_action(reply, ["up", "right", "pick up"]) == action
