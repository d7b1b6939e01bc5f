"""MVoT's loss: cross-entropy plus the token discrepancy loss, L = L_C + L_D."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mvot_jax.api import Model
from mvot_jax.model.cpu import row_sums
from mvot_jax.options import Options, option
from mvot_jax.sequences.batch import Batch
from mvot_jax.training.stepper import Loss


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig(Options):
  discrepancy_weight: float = option(1.0, "Weight of the token discrepancy loss.", at_least=0)
  discrepancy_sum: bool = option(False, "Sum that loss over a frame, as the paper writes it.")
  euclidean: bool = option(False, "Use the released code's unsquared distance in it, not the MSE.")
  label_smoothing: float = option(
    0.0, "Of the cross-entropy; 0.1 in the released code.", at_least=0
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.label_smoothing >= 1:
      raise ValueError(f"label_smoothing must be below 1; got {self.label_smoothing}")


def mvot_loss(
  model: Model,
  *,
  discrepancy_weight: float = 1.0,
  discrepancy_sum: bool = False,
  euclidean: bool = False,
  label_smoothing: float = 0.0,
) -> Loss:
  """Returns the paper's loss for a `Trainer`: cross-entropy plus the token discrepancy loss.

  Args:
    model: Gives the codebook whose distances the second term measures.
    discrepancy_weight: Scales that term.
    discrepancy_sum: Sums it over a frame, as the paper writes it, and does not average it.
    euclidean: Uses the released code's unsquared distance in it, not the mean squared error.
    label_smoothing: Of the cross-entropy; 0.1 in the released code.
  """
  config = LossConfig(
    discrepancy_weight=discrepancy_weight,
    discrepancy_sum=discrepancy_sum,
    euclidean=euclidean,
    label_smoothing=label_smoothing,
  )
  codebook = np.asarray(model.image_tokenizer.codebook, np.float32)
  return with_codebook(codebook, model.processor.frame_length - 2, config)


def with_codebook(codebook: Any, frame_codes: int, config: LossConfig) -> Loss:
  """It is a leaf of the loss, and no constant. Its table of distances would take 256 MB."""
  codes_in_a_unit = frame_codes if config.discrepancy_sum else 1

  def loss(codebook: Array, model: Model, batch: Batch) -> dict[str, tuple[Any, ...]]:
    return _terms(config, codes_in_a_unit, codebook, model, batch)

  # A run's folder knows its loss by name.
  loss.__name__ = f"mvot_loss{[getattr(config, x.name) for x in dataclasses.fields(LossConfig)]}"
  return jax.tree_util.Partial(loss, codebook)


@functools.partial(jax.jit, static_argnames="euclidean")
def codebook_distances(
  codebook: Float[ArrayLike, "K D"], euclidean: bool = False
) -> Float[Array, "K K"]:
  """Returns the mean squared error between each pair of codes (Equation 3), or their distance."""
  rows = jnp.asarray(codebook, jnp.float32)
  return _distances_from(jnp.arange(len(rows)), rows, euclidean)


def _distances_from(
  codes: Int[Array, "..."], codebook: Float[Array, "K D"], euclidean: bool
) -> Float[Array, "... K"]:
  rows = codebook - jnp.mean(codebook, axis=0)  # A common offset would drown small distances.
  norms = jnp.sum(rows**2, axis=1)
  squared = norms[codes, None] + norms - 2 * jnp.matmul(rows[codes], rows.T, precision="highest")
  squared = jnp.where(codes[..., None] == jnp.arange(len(rows)), 0, jnp.maximum(squared, 0))
  return jnp.sqrt(squared) if euclidean else squared / rows.shape[1]


@jax.jit
def token_discrepancy_loss(
  image_logits: Float[Array, "... K"], codes: Int[Array, "..."], distances: Float[Array, "K K"]
) -> Float[Array, ""]:
  """Returns the expected distance from the true code (Equation 4), as a mean over tokens."""
  return jnp.mean(_expected(image_logits, jnp.asarray(distances)[codes]))


def _terms(
  config: LossConfig,
  codes_in_a_unit: int,
  codebook: Float[Array, "K D"],
  model: Model,
  batch: Batch,
) -> dict[str, tuple[Any, ...]]:
  """L_C + L_D (Equation 5). Its two parts and the teacher-forced accuracies are only logged."""
  span = model.code_ids

  def of_each_token(logits: Array, targets: Array) -> dict[str, Array]:
    nll, is_right = _cross_entropy(logits, targets)
    if config.label_smoothing:
      nll += config.label_smoothing * (-jnp.mean(jax.nn.log_softmax(logits), axis=-1) - nll)
    codes = jnp.clip(targets, span.start, span.stop - 1) - span.start
    distance = _expected(logits[..., span], _distances_from(codes, codebook, config.euclidean))
    return {"cross_entropy": nll, "discrepancy": distance, "right": is_right}

  everywhere = batch.weights + batch.marker_weights
  on_codes = batch.weights * ((batch.targets >= span.start) & (batch.targets < span.stop))
  weights = {"cross_entropy": everywhere, "discrepancy": on_codes}
  counts = {"cross_entropy": everywhere.sum(), "discrepancy": on_codes.sum() / codes_in_a_unit}
  # One sum gets its gradient in the forward pass. For that, L_D is put over L_C's count.
  totals = batch.counts or counts
  ratio = totals["cross_entropy"] / jnp.where(totals["discrepancy"] > 0, totals["discrepancy"], 1)
  scaled = weights | {"discrepancy": config.discrepancy_weight * ratio * on_codes}
  total, found = model.sum_logits(of_each_token, batch, scaled, key=batch.key)
  parts = {name: (jnp.sum(found[name] * weights[name]), counts[name], 0) for name in weights}
  accuracies = _leaf_accuracies(found["right"], jnp.asarray(everywhere > 0), batch)
  return {"loss": (total, counts["cross_entropy"]), **parts, **accuracies}


def _cross_entropy(logits: Array, targets: Array) -> tuple[Array, Bool[Array, "..."]]:
  """Also whether each target is the likeliest token. On a CPU, argmax is slower than the head."""
  own = jnp.take_along_axis(logits, targets[..., None], axis=-1)
  is_own = targets[..., None] == jnp.arange(logits.shape[-1])
  rival = jnp.where(is_own, -jnp.inf, jax.lax.stop_gradient(logits)).max(axis=-1, keepdims=True)
  peak = jax.lax.stop_gradient(jnp.maximum(own, rival))
  return (jnp.log(row_sums(jnp.exp(logits - peak))) + (peak - own))[..., 0], (own > rival)[..., 0]


def _expected(logits: Float[Array, "... K"], values: Float[Array, "... K"]) -> Float[Array, "..."]:
  logits = logits.astype(jnp.float32)
  weights = jnp.exp(logits - jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True))
  return (row_sums(weights * values) / row_sums(weights))[..., 0]


def _leaf_accuracies(
  is_right: Bool[Array, "B L"], is_target: Bool[Array, "B L"], batch: Batch
) -> dict[str, tuple[Any, ...]]:
  """The shares of word leaves and of picture leaves that have every token right."""
  counted, wrong = (x.reshape(-1, batch.shape.leaves) for x in (is_target, is_target & ~is_right))

  def share(leaf: slice) -> tuple[Any, ...]:
    has_target = counted[:, leaf].any(axis=1)
    return jnp.sum(has_target & ~wrong[:, leaf].any(axis=1)), has_target.sum(), 0

  words = {"words_right": share(slice(batch.shape.words))}
  return (
    words | {"frames_right": share(slice(batch.shape.words, None))}
    if batch.shape.picture
    else words
  )
