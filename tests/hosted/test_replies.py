"""Replies and objections as servers really send them."""

import json

import pytest
from etils import epath
from mock_endpoint import KEY, completion

from mvot_jax.experiments.hosted import parsing
from mvot_jax.experiments.hosted.client import Client, ClientConfig
from mvot_jax.experiments.hosted.parsing import final_text
from mvot_jax.experiments.hosted.replies import RequestFailed

HARMONY = "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
MARKS = [
  *((f"<{name}>", f"</{name}>") for name in ("think", "thinking", "reasoning", "thought")),
  ("<THINK>", "</Think>"),
  ("<think>", "</thinking>"),
  ('<thinking mode="long">', "</thinking >"),
  ("<seed:think>", "</seed:think>"),
  ("[THINK]", "[/THINK]"),
  ("◁think▷", "◁/think▷"),
  ("<|begin_of_thought|>", "<|end_of_thought|>"),
  ("<|START_THINKING|>", "<|END_THINKING|>"),
  ("<|channel>thought\n", "<channel|>"),
  ("<unused94>thought\n", "<unused95>"),
  ("<thought_process>", "</thought_process>"),
  ("<inner_monologue>", "</inner_monologue>"),
  ("<\uff5cbegin\u2581of\u2581thinking\uff5c>", "<\uff5cend\u2581of\u2581thinking\uff5c>"),
  HARMONY,
]


@pytest.mark.parametrize(("opening", "closing"), MARKS)
def test_only_what_follows_the_reasoning_is_said(opening, closing):
  block = f"{opening}draft{closing}"
  assert final_text(f"{block}\n\nsaid") == "said"
  assert final_text(f"draft{closing}said") == "said"
  assert final_text(f"{block}early{block}said") == "said"
  assert final_text(f"{block}said{block}\n") == "said"
  assert final_text(f"{opening}draft{opening}draft{closing}said") == "said"
  assert final_text(f"{opening}draft") == final_text(block) == ""


@pytest.mark.parametrize(
  ("reply", "said"),
  [
    ("<think><reasoning>a</reasoning> draft", ""),
    ("<think>a<reflection>b</reflection> draft</think>said", "said"),
    ("<|channel|>final<|message|>said<|return|>", "said"),
    ("<|start|>assistant<|channel|>analysis<|message|>draft<|end|>", ""),
    ("analysisWe draft.assistantfinalsaid", "said"),
    ("analysisWe draft.", ""),
    ("Thinking...\ndraft\n...done thinking.\n\nsaid", "said"),
    ("```thinking\ndraft\n```\n```json\nsaid\n```", "```json\nsaid\n```"),
    ('<details type="reasoning" done="true">draft</details>said', "said"),
    ('<details type="reasoning" done="false">draft', ""),
    ("Here is my thought process: draft. Here is my response: said", "said"),
    (" I think, by analysis, that 3 < 4.\n", " I think, by analysis, that 3 < 4.\n"),
    ("[Reasoning] in the open", "[Reasoning] in the open"),
  ],
)
def test_other_marks_and_none(reply, said):
  assert final_text(reply) == said


def test_an_answer_outside_the_reasoning_is_not_lost_to_a_closing_remark():
  def reply(answer, remark="Let me know if you need 1 more."):
    return f"{answer}\n<reasoning>The answer is A, or 7.</reasoning>\n{remark}"

  assert parsing.parse_answer(reply("<ANSWER>B</ANSWER>")) == "B"
  assert parsing.parse_answer(reply("The answer is C.", "No, I erred. It is B.")) == "B"
  assert parsing.parse_action(reply("Action: up"), ["up"]) == "up"
  assert parsing.parse_number(reply("Answer: 12")) == 12
  assert parsing.parse_state(reply('{"agent": "Al", "quantity": 12}'))["quantity"] == 12


@pytest.mark.parametrize(
  ("reply", "number"),
  [
    ("<answer>After 3 transfers, Mira has 12 apples</answer>", 12),
    ("<answer>Mira has 1,200 cups</answer> That took 3 steps.", 1200),
    ("<answer>-4</answer> in 3 steps", -4),
  ],
)
def test_a_tagged_number(reply, number):
  assert parsing.parse_number(reply) == number


@pytest.fixture
def ask(server, tmp_path):
  def ask(*questions, **config):
    client = Client("m", ClientConfig(base_url=server.url, **config), epath.Path(tmp_path))
    return [client.reply([{"role": "user", "content": text}]) for text in questions or "?"][-1]

  return ask


def test_a_reply_that_version_1_kept_serves_every_sample(server, tmp_path):
  client = Client("m", ClientConfig(base_url=server.url), epath.Path(tmp_path))
  client.reply([])
  (path,) = tmp_path.iterdir()
  path.write_text(json.dumps({"format_version": 1, "text": "<think>A</think>B"}))
  assert client.reply([], sample=7).visible_text == "B" and len(server.requests) == 1


def part(kind, value):
  return {"type": kind, kind: value}


@pytest.mark.parametrize(
  ("body", "said", "fault", "kept"),
  [
    (completion("B", reasoning_content="A", reasoning="A"), "B", None, "AB"),
    (completion(None, reasoning="A"), "", None, "A"),
    (completion("", reasoning_details=[{"type": "reasoning.text", "text": "A"}]), "", None, "A"),
    (
      completion([part("text", "B"), "C", {"type": "output_text", "text": "D"}]),
      "BCD",
      None,
      "BCD",
    ),
    (completion([part("thinking", [part("text", "A")]), part("text", "B")]), "B", None, "AB"),
    (completion([part("text", "A"), part("thinking", "?"), part("text", "B")]), "B", None, "A?B"),
    (completion([{"type": "reasoning", "text": "A"}]), "", None, "A"),
    (completion([{"text": "A", "thought": True}, {"text": "B"}]), "B", None, "AB"),
    (completion([part("image_url", {"url": "x"}), part("text", "B")]), "B", None, "B"),
    (completion([part("refusal", "No")]), "", "refused", "No"),
    (completion("B", refusal=""), "B", None, "B"),
    (completion(None, "content_filter"), "", "refused", ""),
    (completion("B", "SAFETY"), "", "refused", "B"),
    (completion("B", "MAX_TOKENS"), "", "cut_off", "B"),
    (completion("B", "model_length"), "", "cut_off", "B"),
    (completion("", "length"), "", "cut_off", ""),
    (completion("B", None) | {"usage": {"completion_tokens": 800}}, "", "cut_off", "B"),
    (completion("B") | {"usage": {"completion_tokens": 800}}, "B", None, "B"),
    (completion(None, reasoning=f"\ud800 {KEY}"), "", None, "? [key]"),
  ],
)
def test_shapes_of_a_reply(server, ask, body, said, fault, kept):
  server.respond = lambda _: body
  reply = ask()
  assert (reply.visible_text, reply.fault, reply.reasoning + reply.text) == (said, fault, kept)
  assert ask() == reply and len(server.requests) == 1


@pytest.mark.parametrize(
  ("error", "fault"),
  [
    ({"code": "content_filter", "message": "The prompt was filtered."}, "refused"),
    ({"message": "Could not finish: max_tokens or model output limit was reached."}, "cut_off"),
  ],
)
def test_errors_that_are_the_models_reply(server, ask, error, fault):
  server.respond = lambda _: (400, {"error": error})
  assert ask().fault == fault


@pytest.mark.parametrize(
  ("body", "cause"),
  [
    ({"choices": []}, "no choices"),
    ({"choices": None, "error": {"message": f"Overloaded for {KEY}"}}, r"Overloaded for \[key\]"),
    ({"choices": [{"message": None}]}, "was empty"),
    (completion([]), "was empty"),
    ({"choices": ["B"]}, "not a chat completion"),
    (b"[]", "not a chat completion"),
  ],
)
def test_what_is_no_reply_is_not_kept(server, ask, tmp_path, body, cause):
  server.respond = lambda _: body
  with pytest.raises(RequestFailed, match=cause):
    ask()
  assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rejected", ["max_tokens", "temperature", "temperature max_tokens"])
@pytest.mark.parametrize(
  ("status", "words"),
  [
    (400, lambda name: {"error": {"message": f"Unsupported parameter: '{name}'."}}),
    (400, lambda name: {"error": {"message": "Invalid request.", "param": name}}),
    (400, lambda name: {"message": f"`{name}` is deprecated; a maximum is set otherwise."}),
    (422, lambda name: {"detail": [{"type": "extra_forbidden", "loc": ["body", name]}]}),
    (500, lambda name: f"UnsupportedParamsError: {name.upper()}".encode()),
  ],
)
def test_a_rejected_parameter_is_sent_no_more(server, ask, rejected, status, words):
  def respond(request):
    return next(((status, words(name)) for name in rejected.split() if name in request), "B")

  server.respond = respond
  assert ask("a", "b", retries=0).has_default_temperature == ("temperature" in rejected)
  assert len(server.requests) == 2 + len(rejected.split())
  wanted = {"max_completion_tokens" if "max" in rejected else "max_tokens": 800}
  wanted |= {} if "temperature" in rejected else {"temperature": 0}
  assert {k: v for k, v in server.requests[-1].items() if k not in ("model", "messages")} == wanted


@pytest.mark.parametrize(
  "message",
  [
    "'max_tokens' or 'max_completion_tokens' is too large: 800",
    "Invalid 'temperature': decimal above maximum value. Expected a value <= 2",
  ],
)
def test_a_value_out_of_range_is_not_dropped(server, ask, message):
  server.respond = lambda _: (400, {"error": {"message": message}})
  with pytest.raises(RequestFailed, match=message[:20]):
    ask(temperature=5)
  assert len(server.requests) == 1
