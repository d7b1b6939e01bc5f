"""The back ends that run in this process, on small random weights."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import mvot_jax
from mvot_jax.data.problems import fresh_source
from mvot_jax.environments.mathworld import task as mathworld
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.experiments.probe import backends
from mvot_jax.experiments.probe.dialogue import Examiner
from mvot_jax.experiments.probe.prompts import Prompt, read_arm
from mvot_jax.experiments.probe.torch_backend import TransformersBackend
from mvot_jax.io import image_files
from mvot_jax.model import hardware
from mvot_jax.sampling.decode_loop import ShardedWeights
from mvot_jax.sequences.rows import make_row
from mvot_jax.training import new_model
from mvot_jax.training.config import TrainConfig

TEMPLATE = "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
  folder, names = tmp_path_factory.mktemp("llama"), ["<s>", "</s>", *map(chr, range(10, 127))]
  core = tokenizers.Tokenizer(tokenizers.models.BPE({n: i for i, n in enumerate(names)}, []))
  core.post_processor = tokenizers.processors.TemplateProcessing(
    "<s> $A", special_tokens=[("<s>", 0)]
  )
  core.decoder = tokenizers.decoders.Fuse()
  transformers.PreTrainedTokenizerFast(
    tokenizer_object=core, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
  ).save_pretrained(folder)
  torch.manual_seed(0)
  sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
  config = transformers.LlamaConfig(
    vocab_size=len(names), num_attention_heads=2, eos_token_id=1, **sizes
  )
  transformers.LlamaForCausalLM(config).save_pretrained(folder)
  return folder


def test_a_prompt_has_one_start_token_with_or_without_the_template(llama):
  backend = TransformersBackend(str(llama), 0.0, 3, False)
  prompts = [Prompt(["b"], [(["a"], "r")], is_raw) for is_raw in (False, True)]
  assert [
    backend._processor.decode(backend._encode_prompt(p)["input_ids"][0]) for p in prompts
  ] == [
    "<s>[user]a[assistant]r[user]b[assistant]",
    "<s>a\nr\n\nb",
  ]
  reply = backend.reply(prompts[0])
  assert reply.is_truncated and len(reply.text) == 3


@pytest.mark.parametrize(
  ("opening", "written", "said"),
  [
    ("", "[THINK]7[/THINK]12</s>", "12"),
    ("", "<|channel|>analysis<|message|>7<|end|><|channel|>final<|message|>12</s>", "12"),
    ("[THINK]\n", "7[/THINK]12</s>", "12"),
    ("[THINK]\n", "7</s>", ""),
    ("[THINK]\n[/THINK]", "12</s>", "12"),
  ],
)
def test_reasoning_that_special_tokens_mark_is_not_said(
  llama, tmp_path, monkeypatch, opening, written, said
):
  folder = shutil.copytree(llama, tmp_path / "model")
  tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
  marks = ["[THINK]", "[/THINK]", "<|channel|>", "<|message|>", "<|end|>"]
  tokenizer.add_tokens(marks, special_tokens=True)
  tokenizer.chat_template += "{{ " + json.dumps(opening) + " }}"
  tokenizer.save_pretrained(folder)
  ids = tokenizer(written, add_special_tokens=False, return_tensors="pt")["input_ids"]
  backend = TransformersBackend(str(folder), 0.0, 99, False)
  monkeypatch.setattr(
    backend._model, "generate", lambda input_ids, **_: torch.cat([input_ids, ids], 1)
  )
  assert backend.reply(Prompt(["How many?"])).visible_text == said


def test_a_local_model_writes_on_under_a_higher_limit(mvot, llama, tmp_path):
  for limit in (2, 4):
    flags = {"depths": 1, "count": 1, "max_tokens": limit, "out": tmp_path}
    assert "1 of 1 replies were cut off" in mvot("probe", model=llama, methods="cot", **flags)
    (turn,) = json.loads((tmp_path / "transcripts.jsonl").read_text())["turns"]
    assert (len(turn["reply"]), turn["error"]) == (limit, "cut_off")


@pytest.mark.slow
@pytest.mark.usefixtures("all_widths")
def test_replies_are_the_same_in_a_batch(mvot, llama, tmp_path, monkeypatch):
  monkeypatch.setattr(hardware, "CPU", dataclasses.replace(hardware.CPU, packed_weights=0))
  transcripts = []
  for is_tiny in (True, False):  # A tiny model is asked one prompt at a time.
    monkeypatch.setattr(ShardedWeights, "is_tiny", is_tiny)
    out = tmp_path / str(is_tiny)
    mvot("probe", model=llama, depths="1,2", count=12, max_tokens=40, temperature=1, out=out)
    transcripts.append((out / "transcripts.jsonl").read_text())
  assert transcripts[0] == transcripts[1] and len(transcripts[0].splitlines()) == 48
  alone = backends.ChatBackend(mvot_jax.load(llama), "llama", 0.0, 40)  # With no thread of its own.
  assert alone.reply(Prompt(["How many?"])).prompt_tokens > 0


def test_pictures_for_a_text_model_stop_the_run_after_its_text_arms(mvot_error, llama, tmp_path):
  flags = {"depths": 1, "count": 2, "max_tokens": 2, "out": tmp_path}
  assert "is text-only" in mvot_error("probe", model=llama, methods="voi,cot", **flags)
  results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
  assert [line["method"] for line in results] == ["cot", "cot"]
  weights = shutil.copytree(llama, tmp_path / "tuned") / "model.safetensors"
  weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
  assert "holds another run" in mvot_error("probe", model=weights.parent, methods="cot", **flags)


@pytest.mark.parametrize("kind", ["words", "drawn"])
def test_a_trained_model_carries_the_state_alike_in_solve_and_in_the_probe(
  mvot, fixtures, tmp_path, kind
):
  folder = fixtures / "v4" / kind
  mvot("probe", model=folder, depths=2, count=6, out=tmp_path)
  results = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
  stories, model = mathworld.generate_test_stories(2, 6, seed=0), mvot_jax.load(folder)
  empty = mathworld.TASK.render(mathworld.Holding())
  answers = [int(model.solve_picture(empty, story.sentences).answer) for story in stories]
  assert [line["predicted"] for line in results] == answers
  assert sum(answer == story.answer for answer, story in zip(answers, stories, strict=True)) >= 4


def test_a_model_that_drew_a_blank_board_reads_it_again(fixtures):
  model = mvot_jax.load(fixtures / "v4/drawn")
  images = model.processor.images
  codes = images.encode_frame(mathworld.draw_board("", 0))
  codes[0, 0] = codes[1, 1]
  prompt = Prompt(["Mira has 3 cups.", images.decode_frame(codes)])
  context = backends.JaxBackend(model, 0.0, 8)._encode_prompt(prompt)
  frame = model.processor.image_format.tokens(codes)
  assert context[-1 - len(frame) : -1] == frame


def test_chameleon_writes_its_likeliest_text_after_a_picture(hub_model):
  processor, picture = hub_model.processor, mathworld.TASK.render(mathworld.Holding("Mira", 7))
  backend = backends.JaxBackend(hub_model, 0.0, 2)
  words, frame = processor.vocabulary, processor.images.encode_frame(picture)
  ids = [
    words.bos,
    *processor.image_format.tokens(frame),
    *processor.text.encode("How many?"),
    words.sep,
  ]
  allowed, start = words.text_mask() | (np.arange(words.size) == words.sep), len(ids)
  for _ in range(2):
    logits = hub_model.logits([ids + [0] * (start + 1 - len(ids))])[0, len(ids) - 1]
    ids.append(int(np.where(allowed, logits, -np.inf).argmax()))
  assert backend.reply(Prompt([picture, "How many?"])).text == processor.text.decode(ids[start:])
  with pytest.raises(RequestFailed, match="fills the model's context"):
    backend.reply(Prompt(["a " * 5000]))


@pytest.mark.parametrize(("method", "arm"), [("mvot", "drawn_mm"), ("cot", "words_mm")])
def test_a_small_model_is_probed_in_the_very_contexts_that_it_trains_on(method, arm, monkeypatch):
  """And those hold one sentence and one state."""
  monkeypatch.setattr(new_model, "_SAMPLED_PROBLEMS", 200)
  config = TrainConfig.from_flags(
    method=method, context="step", number_steps=False, width=8, layers=1, heads=2
  )
  model = new_model.for_source(fresh_source(mathworld.TASK, 0, [3], 0), config)
  (story,), processor = mathworld.generate_test_stories(3, 1, seed=0), model.processor
  problem, contexts = mathworld.TASK.simulate(mathworld.Holding(), story.sentences), []
  backend = backends.JaxBackend(model, 0.0, 8)

  class Perfect:
    def reply(self, prompt):
      contexts.append(backend._encode_prompt(prompt))
      if method == "mvot":
        return Reply("", drawing=image_files.png_bytes(problem.frames[len(contexts)]))
      return Reply(f" {problem.captions[len(contexts)].strip()}")

  assert (
    Examiner("m", Perfect(), lambda _: "").examine(read_arm(arm), story).first_wrong_step is None
  )
  row, words = make_row(processor, processor.episode(problem), range(5)), processor.vocabulary
  assert contexts == [[*row.trunk, *branch.stem, words.sep] for branch in row.branches[:4]]
  told = processor.text.decode([token for token in contexts[3] if words.text_mask()[token]])
  state = f" {story.first.agent} has {story.states[2].quantity}." * (method == "cot")
  assert told == f" {story.sentences[3]}{state}"
  assert (
    processor.text.decode(row.branches[4].words.tokens[1:-1]) == f"The answer is {story.answer}."
  )


@pytest.mark.parametrize("kind", ["jax", "torch"])
def test_a_sample_is_repeatable_and_differs_from_the_others(kind, hub_model, llama):
  if kind == "jax":
    backend = backends.JaxBackend(hub_model, 5.0, 6)
  else:
    backend = TransformersBackend(str(llama), 5.0, 6, False)
  texts = [backend.reply(Prompt(["How many?"], sample=sample)).text for sample in (0, 1, 2, 1)]
  assert len(set(texts)) == 3 and texts[1] == texts[3]


def test_copies_of_a_story_are_sampled_apart_by_the_seed(mvot, llama, tmp_path):
  (story,) = mathworld.generate_test_stories(1, 1, seed=0)
  record = {"body": " ".join(story.sentences), "questions": story.question, "answers": story.answer}
  (data := tmp_path / "stories.jsonl").write_text(f"{json.dumps(record)}\n" * 3)

  def replies(name, **flags):
    flags |= {"data": data, "temperature": 5, "max_tokens": 6, "out": tmp_path / name}
    mvot("probe", model=llama, methods="cot", **flags)
    lines = (tmp_path / name / "transcripts.jsonl").read_text().splitlines()
    return [json.loads(line)["turns"][0]["reply"] for line in lines]

  first = replies("a")
  assert len({*first, *replies("b", seed=1)}) == 6
  assert replies("c", count=1) == first[:1] and replies("c") == first
