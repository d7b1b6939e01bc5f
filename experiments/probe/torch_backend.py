"""The back end for `transformers` text and vision models in this process. It needs PyTorch."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from mvot_jax.experiments.hosted import parsing
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.experiments.probe.prompts import Part, Prompt

_MARK_TOKENS = 32  # Ample for a mark of reasoning that a chat template ends with.


class TransformersBackend:
  def __init__(self, name: str, temperature: float, max_tokens: int, split_pictures: bool):
    self._name, self._temperature, self._max_tokens = name, temperature, max_tokens
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    self.sees = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    reader, kind = (
      (transformers.AutoProcessor, transformers.AutoModelForImageTextToText)
      if self.sees
      else (transformers.AutoTokenizer, transformers.AutoModelForCausalLM)
    )
    self._processor: Any = reader.from_pretrained(name, trust_remote_code=False)
    if self.sees and hasattr(self._processor.image_processor, "do_image_splitting"):
      self._processor.image_processor.do_image_splitting = split_pictures
    self._tokenizer = tokenizer = self._processor.tokenizer if self.sees else self._processor
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}
    self._skipped = {id_ for id_ in special if not parsing.is_mark(tokenizer.decode([id_]))}
    has_gpu = torch.cuda.is_available()
    dtype = "auto" if has_gpu else torch.float32
    model: Any = kind.from_pretrained(name, dtype=dtype, use_safetensors=True)
    self._model = model.to("cuda" if has_gpu else "cpu")
    self._positions = getattr(config.get_text_config(), "max_position_embeddings", None)

  def reply(self, prompt: Prompt) -> Reply:
    if prompt.pictures and not self.sees:
      raise RequestFailed(f"{self._name} is text-only, and cannot take pictures", is_fatal=True)
    inputs = self._inputs(prompt).to(self._model.device)
    length = inputs["input_ids"].shape[1]
    room = min(self._max_tokens, (self._positions or length + self._max_tokens) - length)
    if room < 1:
      raise RequestFailed(f"a prompt of {length} tokens fills {self._name}'s context")
    # The model's own defaults, such as a repetition penalty, would differ from model to model.
    settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
    if self._temperature:
      torch.manual_seed(zlib.crc32(prompt.text.encode(), prompt.sample))
      settings |= {"do_sample": True, "temperature": self._temperature, "top_k": 0, "top_p": 1.0}
    written = self._model.generate(**inputs, max_new_tokens=room, **settings)[0, length:].tolist()
    stops = torch.tensor(self._model.generation_config.eos_token_id or []).reshape(-1).tolist()
    is_truncated = len(written) == room and written[-1] not in stops
    opened = parsing.left_open(self._tokenizer.decode(inputs["input_ids"][0, -_MARK_TOKENS:]))
    text = self._tokenizer.decode([token for token in written if token not in self._skipped])
    return Reply(opened + text, is_truncated, length)

  def _inputs(self, prompt: Prompt) -> Any:
    """A chat template writes the start token itself, so none is added to it."""
    if prompt.is_raw:
      marker = getattr(self._processor, "image_token", "")
      text = "".join(part if isinstance(part, str) else marker for part in prompt.flat)
    elif self._processor.chat_template:
      messages = []
      for parts, reply in prompt.history:
        messages += [self._message("user", parts), self._message("assistant", [reply])]
      messages.append(self._message("user", prompt.parts))
      text = self._processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
      )
    else:
      raise RequestFailed(f"{self._name} has no chat template; add +raw to each method", True)
    pictures = {"images": list(map(Image.fromarray, prompt.pictures))} if prompt.pictures else {}
    return self._processor(
      text=text, **pictures, add_special_tokens=prompt.is_raw, return_tensors="pt"
    )

  def _message(self, role: str, parts: Sequence[Part]) -> dict[str, Any]:
    typed = [
      {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    return {"role": role, "content": typed if self.sees else Prompt(parts).text}
