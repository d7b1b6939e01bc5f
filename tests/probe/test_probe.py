"""The command against a mock endpoint, whose model knows nothing but the request in hand."""

import base64
import csv
import json
import re
import shutil

import numpy as np
import pytest
from mock_endpoint import completion

from mvot_jax.environments.mathworld.task import generate_test_stories
from mvot_jax.experiments import cli
from mvot_jax.experiments.hosted.client import Client
from mvot_jax.experiments.probe import prompts
from mvot_jax.io import image_files


def text_of(request):
  content = request["prompt"] if "prompt" in request else request["messages"][-1]["content"]
  return content if isinstance(content, str) else "".join(p.get("text", "") for p in content)


def pictures_of(request):
  urls = re.findall(r"base64,([^\"]+)", json.dumps(request))
  return [image_files.decode_picture(base64.b64decode(url)) for url in urls]


def change(sentence, agent):
  if signed := re.search(r"[+-]\d+", sentence):
    return int(signed[0])
  first, second = re.findall(r"[A-Z]\w+", sentence.replace("Then ", ""))
  receiver = first if " from " in sentence else second
  return int(re.search(r"\d+", sentence)[0]) * (1 if receiver == agent else -1)


def solve(request, spoil=lambda event, delta: delta):
  text = text_of(request)
  if "\nSentence: " in text:
    agent, _, quantity = text.partition("\nSentence: ")[2].split()[:3]
    reply = f'Here:\n```json\n{{"agent": "{agent}", "quantity": "{quantity}"}}\n```'
  elif "\nState: " in text:
    state, event = text.partition("\nState: ")[2].split("\nEvent: ")
    state = json.loads(state)
    delta = spoil(event, 0 if "picture" in event else change(event, state["agent"]))
    reply = "Hm." if delta is None else json.dumps(state | {"quantity": state["quantity"] + delta})
  else:
    opening, *events, _ = text.split(". ")
    agent, _, quantity = opening.split()[:3]
    reply = f"It makes {int(quantity) + sum(change(event, agent) for event in events)}."
  return {"choices": [{"text": reply}]} if "prompt" in request else reply


@pytest.fixture
def flags(server, tmp_path):
  server.respond = solve
  return {"model": "m", "base_url": server.url, "depths": "1,4", "count": 5, "out": tmp_path}


def lines(folder, name="results"):
  return [json.loads(line) for line in (folder / f"{name}.jsonl").read_text().splitlines()]


def table(folder, name):
  return list(csv.DictReader((folder / f"{name}.csv").read_text().splitlines()))


def test_a_solver_scores_100_on_every_text_arm_and_no_request_is_repeated(mvot, server, flags):
  mvot("probe", methods="cot,text_mm", **flags | {"count": 3})
  mvot("probe", methods="text", **flags)
  mvot("probe", methods="text", **flags)
  results = lines(flags["out"])
  assert len(results) == 7 * 10 and all(line["predicted"] == line["answer"] for line in results)
  assert len(set(map(json.dumps, server.requests))) == len(server.requests)
  assert {(r["temperature"], r["max_tokens"]) for r in server.requests} == {(0, 2048)}
  assert {row["Depth 4"] for row in table(flags["out"], "table1")} == {"1.0"}
  assert max(len(request.get("messages", ())) for request in server.requests) == 9  # +history


def test_a_stepwise_prompt_has_one_sentence_and_no_number_but_its_own(mvot, server, flags):
  server.respond = lambda request: '{"agent": "Nobody", "quantity": 777, "note": "echo"}'
  mvot("probe", methods="text_mm,text_signed,vis_mm,vis_named", **flags | {"count": 2})
  stories = [story for depth in (1, 4) for story in generate_test_stories(depth, 2, seed=0)]
  known = [sentence for story in stories for sentence in (*story.sentences, story.question)]
  for request in server.requests:
    text = text_of(request)
    assert len(request["messages"]) == 1 and "echo" not in text and "How many" not in text
    has_picture = bool(pictures_of(request))
    assert sum(sentence in text for sentence in known) <= (not has_picture)
    assert len(re.findall(r"\d+", text.replace("777", ""))) == (not has_picture)
    assert ("777" in text) != ("Sentence: " in text)


def test_an_error_at_step_two_is_reported_there(mvot, server, flags):
  second = [story.sentences[2] for story in generate_test_stories(4, 5, seed=0)]
  server.respond = lambda r: solve(r, lambda event, delta: -delta if event in second else delta)
  mvot("probe", methods="text_mm,text_mm+true_state,text_signed", **flags | {"depths": 4})
  free, forced, signed = (lines(flags["out"])[start : start + 5] for start in (0, 5, 10))
  assert {(line["first_wrong_step"], line["first_error"]) for line in free + forced} == {
    (2, "sign")
  }
  right = [
    sum(line["predicted"] == line["answer"] for line in arm) for arm in (free, forced, signed)
  ]
  assert right == [0, 5, 5]
  assert [row["First wrong here"] for row in table(flags["out"], "steps")[:5]] == list("00500")
  assert [(row["sign"], row["carried"]) for row in table(flags["out"], "errors")[:2]] == [
    ("5", "10"),
    ("5", "0"),
  ]
  assert {(row["Only B"], row["p"]) for row in table(flags["out"], "paired")} == {("5", "0.0625")}
  mvot("probe", **flags | {"methods": "text_mm+true_state", "depths": 1})
  predicted = [float(row["Predicted"]) for row in table(flags["out"], "compounding")]
  assert predicted == pytest.approx([1, 0.75**4], 1e-3)


def test_pictures_blanks_and_the_oracle(mvot, server, flags):
  stories = generate_test_stories(2, 4, seed=0)
  seen = {
    prompts.draw_signed_step(story.first, transfer).tobytes(): transfer.change
    for story in stories[1:3]
    for transfer in story.transfers
  }

  def respond(request):
    def spoil(event, delta):
      if pictures := pictures_of(request):
        return seen.get(pictures[0].tobytes(), 1000)
      return delta if any(event in story.sentences for story in stories[:2]) else None

    return solve(request, spoil)

  server.respond = respond
  mvot("probe", methods="oracle,vis_mm+blank", **flags | {"depths": 2, "count": 4})
  right = {}
  for line in lines(flags["out"]):
    right[line["method"]] = (
      right.get(line["method"], "") + "01"[line["predicted"] == line["answer"]]
    )
  assert right == {"text_mm": "1100", "vis_mm": "0110", "vis_mm+blank": "0000", "oracle": "1110"}
  counts = [
    [row[k] for k in ("Right", "Wrong", "Unparseable")] for row in table(flags["out"], "outcomes")
  ]
  assert counts == [list("202"), list("040"), list("220")]
  switches = [(row["Method"][:8], row["Depth 2"]) for row in table(flags["out"], "table1")[-2:]]
  assert switches == [("oracle (", "0.75"), ("fallback", "0.75")]
  turn = lines(flags["out"], "transcripts")[4]["turns"][1]
  assert np.ptp(image_files.decode_picture((flags["out"] / turn["pictures"][0]).read_bytes())) == 0
  assert (flags["out"] / "figure3.png").exists()


def test_model_text_stays_text(mvot, server, flags):
  server.respond = lambda _: "</pre><script>alert(1)</script> {{ 7 * 7 }} \ud800"
  mvot("probe", methods="cot", **flags | {"model": "=$x^$<b>", "count": 1})
  page = (flags["out"] / "report.html").read_text()
  assert "&lt;script&gt;alert(1)&lt;/script&gt; {{ 7 * 7 }}" in page
  assert "<script" not in page and "$<b>" not in page
  assert table(flags["out"], "table1")[0]["Model"] == "'=$x^$<b>"


def test_an_interrupted_run_goes_on_where_it_was(mvot, server, flags, monkeypatch):
  ask = Client._ask

  def interrupted(*arguments):
    if len(server.requests) == 9:
      raise KeyboardInterrupt
    return ask(*arguments)

  with monkeypatch.context() as patch:
    patch.setattr(Client, "_ask", interrupted)
    given = [f"--{name}={value}" for name, value in flags.items()]
    assert cli.main(["probe", "--methods=text_mm", "--concurrency=1", *given]) == 130
  assert len(lines(flags["out"], "transcripts")) == 4
  mvot("probe", methods="text_mm", **flags)
  assert len(set(map(json.dumps, server.requests))) == len(server.requests) > 30
  assert len(lines(flags["out"])) == 10


def counted(request):
  """A server that drops pictures, and counts the tokens that are left."""
  message = {"role": "assistant", "content": '{"quantity": 1}'}
  return {
    "choices": [{"message": message}],
    "usage": {"prompt_tokens": len(text_of(request).split())},
  }


@pytest.mark.parametrize("fault", ["refuses", "drops", "key", "gone"])
def test_a_failure_keeps_what_is_finished_and_is_not_scored(
  mvot, mvot_error, server, flags, monkeypatch, fault
):
  mvot("probe", methods="cot", **flags)
  finished = lines(flags["out"])
  server.respond = counted if fault == "drops" else lambda r: 400 if pictures_of(r) else solve(r)
  if fault == "key":
    monkeypatch.setenv("OPENAI_API_KEY", "sk-wrong-and-secret")
  if fault == "gone":
    server.shutdown()
    server.server_close()
  line = mvot_error("probe", methods="vis_mm,cot", retries=0, **flags)
  assert {"key": "refused the key", "gone": "cannot reach"}.get(fault, "text-only") in line
  assert "10 of 10 problems are not scored" in line and "secret" not in line
  assert lines(flags["out"]) == finished


def test_a_blind_reply_is_forgotten_and_a_seeing_one_is_scored(mvot, mvot_error, server, flags):
  server.respond = counted
  assert "drops pictures" in mvot_error("probe", methods="voi", **flags)

  def seeing(request):
    tokens = len(text_of(request).split()) + 64 * len(pictures_of(request))
    return {"choices": [{"message": {"content": "777"}}], "usage": {"prompt_tokens": tokens}}

  server.respond = seeing
  mvot("probe", methods="voi", **flags)
  assert [line["predicted"] for line in lines(flags["out"])] == [777] * 10


def test_a_reply_that_was_broken_off_is_not_scored(mvot, mvot_error, server, flags):
  choice = {"message": {"content": "She starts with 999 and"}, "finish_reason": "abort"}
  server.respond = lambda _: {"choices": [choice]}
  assert "broke off" in mvot_error("probe", methods="cot", **flags)
  server.respond = solve
  mvot("probe", methods="cot", **flags)
  assert all(line["predicted"] == line["answer"] for line in lines(flags["out"]))


def test_reasoning_is_neither_scored_nor_shown_again(mvot, server, flags):
  draft = r'Secret: {"quantity": 999} \boxed{999}'
  shapes = [
    lambda text: f"<thinking>{draft}</thinking>{text}",
    lambda text: f"{draft}[/THINK]\n{text}",
    lambda text: completion(text, reasoning_content=draft),
    lambda text: completion([{"type": "thinking", "thinking": draft}, {"text": text}]),
  ]
  server.respond = lambda request: shapes[len(server.requests) % 4](solve(request))
  mvot("probe", methods="cot,text_mm+history", concurrency=1, **flags)
  assert all(line["predicted"] == line["answer"] for line in lines(flags["out"]))
  assert "Secret" not in json.dumps(server.requests)
  turns = [turn for line in lines(flags["out"], "transcripts") for turn in line["turns"]]
  assert all(draft in turn["reply"] + turn["reasoning"] for turn in turns)


def test_a_cut_off_reply_is_no_answer_until_the_limit_is_raised(mvot, server, flags):
  late = generate_test_stories(1, 5, seed=0)[0].sentences[1]

  def respond(request):
    is_cut_off = late in text_of(request) and request["max_tokens"] < 50
    return completion(solve(request), "length" if is_cut_off else "stop")

  server.respond, flags = respond, flags | {"methods": "cot,text_mm", "depths": 1}
  printed = mvot("probe", max_tokens=10, **flags)
  assert "2 of 15 replies were cut off" in printed and "--max_tokens from 10" in printed
  assert "--max_tokens from 10" in (flags["out"] / "report.html").read_text()
  cut_off = [line for line in lines(flags["out"]) if line["truncated"]]
  assert [(line["predicted"], line["first_error"]) for line in cut_off] == [(None, "cut_off")] * 2
  kinds = ("Right", "Wrong", "Unparseable", "Cut off")
  assert {"".join(map(row.get, kinds)) for row in table(flags["out"], "outcomes")} == {"4001"}
  server.requests.clear()
  assert "cut off" not in mvot("probe", max_tokens=50, **flags)
  assert len(server.requests) == 2
  assert [line["predicted"] == line["answer"] for line in lines(flags["out"])] == [True] * 10


def test_a_refusal_is_counted_and_leaves_no_empty_turn(mvot, server, flags):
  server.respond = lambda _: completion(None, refusal="Not these 38.")
  printed = mvot("probe", methods="cot,text_mm+history", **flags | {"depths": 1, "count": 1})
  assert "3 of 3 replies were refused" in printed
  assert [(line["predicted"], line["refused"]) for line in lines(flags["out"])] == [
    (None, 1),
    (None, 2),
  ]
  assert all(message["content"] for r in server.requests for message in r["messages"])


def test_a_reasoning_model_that_takes_no_tiny_limit_is_not_taken_for_blind(mvot, server, flags):
  def respond(request):
    if "max_tokens" in request or "temperature" in request:
      return 400, {"error": {"message": f"Unsupported parameter: {list(request)[2]}"}}
    if request["max_completion_tokens"] < 16:
      return 400, {"error": {"message": "integer below minimum value"}}
    return completion("777") | {"usage": {"prompt_tokens": 500}}

  server.respond = respond
  assert "rejected --temperature" in mvot("probe", methods="voi", **flags | {"count": 1})
  assert [line["predicted"] for line in lines(flags["out"])] == [777] * 2


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_stored_reasoning_and_cut_offs_resume(mvot, server, fixtures, tmp_path, version):
  """Version 1 took 38 from a reply that was cut off, and 999 from a <thinking> block."""
  out = shutil.copytree(fixtures / version / "probe_reasoning", tmp_path / "out")
  flags = {"model": "mock", "base_url": server.url, "depths": 2, "out": out}
  server.respond = solve
  printed = mvot("probe", methods="cot", count=1, **flags)
  assert ("1 stories are from a release" in printed) == (version == "v1")
  assert "are from a release" not in mvot("probe", methods="cot", count=2, **flags)
  first, second = lines(out)
  assert first["predicted"] is None and second["predicted"] == second["answer"]
  assert not server.requests
  mvot("probe", methods="cot", count=2, max_tokens=4096, **flags)
  assert len(server.requests) == 1 and lines(out)[0]["predicted"] == 38


def test_stories_that_overflow_the_context_hold_up_no_others(mvot_error, server, flags):
  server.respond = lambda r: 400 if len(r.get("messages", ())) > 3 else solve(r)
  mvot_error("probe", methods="text_mm+history,cot+raw", **flags | {"count": 12})
  rows = table(flags["out"], "table1")
  assert [(row["Depth 1"], row["Depth 4"]) for row in rows] == [("1.0", ""), ("1.0", "1.0")]


def test_another_models_results_join_the_tables(mvot, mvot_error, server, flags, tmp_path):
  mvot("probe", methods="cot", **flags | {"out": tmp_path / "a"})
  server.respond = lambda _: "0"
  other = flags | {"model": "n", "methods": "cot"}
  assert "holds another run" in mvot_error("probe", **other | {"out": tmp_path / "a"})
  printed = mvot(
    "probe", max_tokens=9, **other | {"out": tmp_path / "b", "compare": tmp_path / "a"}
  )
  assert "its max_tokens is 2048, not 9" in printed
  (row,) = table(tmp_path / "b", "paired")
  assert (row["A"], row["B"], row["Only B"]) == ("n: cot", "m: cot", "10")
  assert float(row["p"]) == pytest.approx(2**-9)


@pytest.mark.parametrize(
  ("change", "cause"),
  [
    ({"methods": "magic"}, "unknown method 'magic'"),
    ({"methods": "cot+history"}, "+history is for text_mm"),
    ({"methods": "voi+raw"}, "needs a local model"),
    ({"methods": "drawn_mm"}, "--task=mathworld"),
    ({"depths": "0,1"}, "depths run from 1 to 32"),
    ({"count": 10**9}, "count to 10000"),
    ({"base_url": ""}, "needs --base_url"),
    ({"base_url": "", "model": "maze-small"}, "one sentence at a time"),
  ],
)
def test_bad_flags_leave_nothing_behind(mvot_error, flags, tmp_path, change, cause):
  assert cause in mvot_error("probe", **flags | change | {"out": tmp_path / "out"})
  assert not (tmp_path / "out").exists()
