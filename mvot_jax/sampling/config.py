"""The settings of decoding."""

import dataclasses
import numbers

from mvot_jax.options import Options, option

_LEAST = 1e-6  # A much lower temperature or `top_p` would give NaN logits in float32.
# Every rollout of a call is set up before the first one runs.
_MOST_SAMPLES, _MOST_TRACES = 2**16, 10**6


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecodeConfig(Options):
  """The settings of decoding: the algorithm, the sampling, the guidance and the cache's size."""

  decoding: str = option("draft", "draft, or plain: the same tokens, one in each pass.")
  temperature: float = option(0.0, "0 takes the likeliest token; more samples.", at_least=0)
  top_p: float = option(1.0, "Sample among the likeliest tokens that hold this much probability.")
  seed: int = option(0, "Seeds what is sampled.", at_least=0)
  sample: int = option(0, "Which of a seed's independent samples to draw.", at_least=0)
  cache_gib: float = option(0.0, "KV cache on each device; 0 for half of what is free.", at_least=0)
  guidance: float = option(0.0, "Push frames this far from those drawn with no text.", at_least=0)
  refine: int = option(0, "The most passes that redraw the rest of a parallel frame.", at_least=0)

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.decoding not in ("draft", "plain"):
      raise ValueError(f"unknown decoding {self.decoding!r}; choose from draft, plain")
    if not _LEAST <= self.top_p <= 1:
      raise ValueError(f"top_p must be from {_LEAST} to 1; got {self.top_p}")
    if self.temperature and not _LEAST <= self.temperature <= 1 / _LEAST:
      raise ValueError(
        f"temperature must be 0, or from {_LEAST} to {1 / _LEAST}; got {self.temperature}"
      )
    if self.guidance > 1 / _LEAST:
      raise ValueError(f"guidance must be at most {1 / _LEAST}; got {self.guidance}")
    if self.refine and self.temperature not in (0, 1):
      raise ValueError(f"refine needs a temperature of 0 or 1; got {self.temperature}")
    if self.top_p < 1 and not self.temperature:
      raise ValueError("top_p is for sampling; give a temperature above 0 too")

  def sampling(self) -> dict[str, float] | None:
    """Returns the settings that affect the output, or None if all have their defaults."""
    names = ["temperature", "top_p", "seed"] if self.temperature else []
    names += ["sample"] if self.temperature and self.sample else []
    names += [name for name in ("guidance", "refine") if getattr(self, name)]
    return {name: getattr(self, name) for name in names} or None

  def sequences(self) -> int:
    """Returns the number of sequences for each trace: 1, or 2 with classifier-free guidance."""
    return 2 if self.guidance else 1


def check_samples(samples: int, prompts: int, temperature: float) -> None:
  """Raises ValueError unless one call can generate `samples` traces for each of `prompts`."""
  if not isinstance(samples, numbers.Integral) or not 1 <= samples <= _MOST_SAMPLES:
    raise ValueError(
      f"samples must be a whole number from 1 to {_MOST_SAMPLES:,}; got {samples!r:.40}"
    )
  if samples > 1 and not temperature:
    raise ValueError(f"samples must be 1, or more with a temperature above 0; got {samples}")
  if samples > 1 and int(samples) * prompts > _MOST_TRACES:
    raise ValueError(
      f"{samples:,} samples of {prompts:,} problems are more than the {_MOST_TRACES:,} traces that "
      "one call may draw; split the problems over several calls"
    )
