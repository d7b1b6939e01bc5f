"""The probe's backend for `transformers` models. It lies apart because it imports PyTorch."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from PIL import Image
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from mvot_jax.experiments.hosted.parsing import find_open_mark, is_reasoning_mark
from mvot_jax.experiments.hosted.replies import Reply, RequestFailed
from mvot_jax.experiments.probe.dialogue import Backend
from mvot_jax.experiments.probe.prompts import Part, Prompt

_MARK_TOKENS = 32  # This is ample for a mark of reasoning that a chat template ends with.


class TransformersBackend(Backend):
  """A text or vision model that runs in this process."""

  def __init__(self, name: str, temperature: float, max_tokens: int, split_pictures: bool):
    self._name, self._temperature, self._max_tokens = name, temperature, max_tokens
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    self.takes_images = config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    model_class: Any
    self._processor: Any
    if self.takes_images:
      model_class = transformers.AutoModelForImageTextToText
      self._processor = transformers.AutoProcessor.from_pretrained(name, trust_remote_code=False)
      tokenizer = self._processor.tokenizer
      if hasattr(self._processor.image_processor, "do_image_splitting"):
        self._processor.image_processor.do_image_splitting = split_pictures
    else:
      model_class = transformers.AutoModelForCausalLM
      self._processor = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
      tokenizer = self._processor
    self._tokenizer = tokenizer
    added = tokenizer.added_tokens_decoder
    special = {*tokenizer.all_special_ids, *(id_ for id_, token in added.items() if token.special)}
    self._skipped_ids = {id_ for id_ in special if not is_reasoning_mark(tokenizer.decode([id_]))}
    has_gpu = torch.cuda.is_available()
    dtype = "auto" if has_gpu else torch.float32
    model = model_class.from_pretrained(name, dtype=dtype, use_safetensors=True)
    self._model = model.to("cuda" if has_gpu else "cpu")
    self._max_positions = getattr(config.get_text_config(), "max_position_embeddings", None)

  def reply(self, prompt: Prompt) -> Reply:
    if prompt.images and not self.takes_images:
      raise RequestFailed(f"{self._name} is text-only, and cannot take pictures", is_fatal=True)
    inputs = self._encode_prompt(prompt).to(self._model.device)
    length = inputs["input_ids"].shape[1]
    limit = self._max_tokens
    if self._max_positions:
      limit = min(limit, self._max_positions - length)
    if limit < 1:
      raise RequestFailed(f"a prompt of {length} tokens fills {self._name}'s context")
    # The model's own defaults, such as a repetition penalty, would differ from model to model.
    settings: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
    if self._temperature:
      torch.manual_seed(zlib.crc32(prompt.text.encode(), prompt.sample))
      settings |= {"do_sample": True, "temperature": self._temperature, "top_k": 0, "top_p": 1.0}
    written = self._model.generate(**inputs, max_new_tokens=limit, **settings)[0, length:].tolist()
    stops = torch.tensor(self._model.generation_config.eos_token_id or []).reshape(-1).tolist()
    is_truncated = len(written) == limit and written[-1] not in stops
    open_mark = find_open_mark(self._tokenizer.decode(inputs["input_ids"][0, -_MARK_TOKENS:]))
    text = self._tokenizer.decode([token for token in written if token not in self._skipped_ids])
    return Reply(open_mark + text, is_truncated, length)

  def _encode_prompt(self, prompt: Prompt) -> Any:
    """Returns the model's inputs. A chat template writes the start token, so it gets no other."""
    if prompt.is_raw:
      marker = getattr(self._processor, "image_token", "")
      text = "".join(part if isinstance(part, str) else marker for part in prompt.all_parts)
    elif self._processor.chat_template:
      messages = [self._chat_message(role, parts) for role, parts in prompt.turns]
      text = self._processor.apply_chat_template(
        messages, add_generation_prompt=True, tokenize=False
      )
    else:
      cause = f"{self._name} has no chat template; add +raw to each method"
      raise RequestFailed(cause, is_fatal=True)
    images = {"images": list(map(Image.fromarray, prompt.images))} if prompt.images else {}
    return self._processor(
      text=text, **images, add_special_tokens=prompt.is_raw, return_tensors="pt"
    )

  def _chat_message(self, role: str, parts: Sequence[Part]) -> dict[str, Any]:
    typed = [
      {"type": "text", "text": p} if isinstance(p, str) else {"type": "image"} for p in parts
    ]
    return {"role": role, "content": typed if self.takes_images else Prompt(parts).text}
