"""MVoT's loss: cross-entropy plus the token discrepancy loss, L = L_C + L_D."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from mvot_jax.api import Model
from mvot_jax.model import hardware
from mvot_jax.options import Options, option
from mvot_jax.sequences.batch import Batch

Loss = Callable[[Model, Batch], Mapping[str, tuple[Any, ...]]]  # Each a (sum, count[, weight]).


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig(Options):
  """The settings of the paper's loss."""

  discrepancy_weight: float = option(1.0, "Weight of the token discrepancy loss.", at_least=0)
  raw_distances: bool = option(False, "Do not divide its matrix of distances by their mean.")
  discrepancy_sum: bool = option(False, "Sum it over a frame in raw units, as the paper writes it.")
  euclidean: bool = option(False, "Use the released code's raw, unsquared distance, not the MSE.")
  label_smoothing: float = option(
    0.0, "Of the cross-entropy; 0.1 in the released code.", at_least=0
  )

  def __post_init__(self) -> None:
    super().__post_init__()
    if self.label_smoothing >= 1:
      raise ValueError(f"label_smoothing must be below 1; got {self.label_smoothing}")

  @property
  def scales_distances(self) -> bool:
    """True if the distances are divided by their mean, so that the codebook's units drop out."""
    return not (self.raw_distances or self.discrepancy_sum or self.euclidean)


def mvot_loss(
  model: Model,
  *,
  discrepancy_weight: float = 1.0,
  raw_distances: bool = False,
  discrepancy_sum: bool = False,
  euclidean: bool = False,
  label_smoothing: float = 0.0,
) -> Loss:
  """Returns the paper's loss for a `Trainer`: cross-entropy plus the token discrepancy loss.

  The matrix of distances between codes is computed once, here, and divided by its mean. The second
  term is then about 1 for a uniform guess, whatever the codebook's units.

  Args:
    model: Gives the codebook whose distances the second term measures.
    discrepancy_weight: Scales that term.
    raw_distances: Leaves the matrix in the codebook's own units.
    discrepancy_sum: Sums the term over a frame, in raw units, as the paper writes it.
    euclidean: Uses the released code's unsquared distance, in raw units.
    label_smoothing: The smoothing of the cross-entropy; 0.1 in the released code.
  """
  config = LossConfig(
    discrepancy_weight=discrepancy_weight,
    raw_distances=raw_distances,
    discrepancy_sum=discrepancy_sum,
    euclidean=euclidean,
    label_smoothing=label_smoothing,
  )
  frame_codes = math.prod(model.processor.images.shape)
  return for_codebook(model.image_tokenizer.codebook, frame_codes, config)


def for_codebook(codebook: Any, frame_codes: int, config: LossConfig) -> Loss:
  """Returns the paper's loss for a codebook, or for a `jax.ShapeDtypeStruct` of one.

  The matrix of distances is a pytree leaf of the loss. As a compiled constant, Chameleon's matrix
  would add 256 MB to each program.
  """
  if isinstance(codebook, jax.ShapeDtypeStruct):
    shape = jax.eval_shape(codebook_distances, codebook)
    return jax.tree_util.Partial(_MVoTLoss(config, frame_codes, mean_distance=1.0), shape)
  distances = np.array(codebook_distances(np.asarray(codebook, np.float32), config.euclidean))
  mean = float(distances.mean(dtype=np.float64))
  if config.scales_distances and mean:
    distances /= mean
  return jax.tree_util.Partial(_MVoTLoss(config, frame_codes, mean), distances)


def describe_scale(loss: Loss) -> str:
  """Returns a line on the scale of the discrepancy term, or nothing for a user's own loss."""
  terms = getattr(loss, "func", None)
  if not isinstance(terms, _MVoTLoss):
    return ""
  units = "divided by" if terms.config.scales_distances else "in raw units, with"
  return (
    f"Discrepancy loss: weight {terms.config.discrepancy_weight:g}, on distances between codes "
    f"{units} their mean of {terms.mean_distance:.4g}."
  )


def restore_raw_distances(loss: Any, recorded_name: str | None) -> Loss:
  """Returns `loss` in raw units, if that is how a run from before version 0.3 recorded it."""
  terms = getattr(loss, "func", None)
  if not isinstance(terms, _MVoTLoss) or not terms.config.scales_distances:
    return loss
  raw = dataclasses.replace(terms, config=dataclasses.replace(terms.config, raw_distances=True))
  if raw.__name__ != recorded_name:
    return loss
  return jax.tree_util.Partial(raw, loss.args[0] * np.float32(terms.mean_distance))


@functools.partial(jax.jit, static_argnames="euclidean")
def codebook_distances(
  codebook: Float[ArrayLike, "K D"], euclidean: bool = False
) -> Float[Array, "K K"]:
  """Returns the mean squared error between each pair of codes (Equation 3), or their distance."""
  rows = jnp.asarray(codebook, jnp.float32)
  rows -= jnp.mean(rows, axis=0)  # A common offset would drown small distances.
  norms = jnp.sum(rows**2, axis=1)
  squared = norms[:, None] + norms - 2 * jnp.matmul(rows, rows.T, precision="highest")
  squared = jnp.where(jnp.eye(len(rows), dtype=bool), 0, jnp.maximum(squared, 0))
  return jnp.sqrt(squared) if euclidean else squared / rows.shape[1]


@functools.partial(jax.jit, static_argnames="per_token")
def token_discrepancy_loss(
  image_logits: Float[Array, "... K"],
  codes: Int[Array, "..."],
  distances: Float[Array, "K K"],
  *,
  per_token: bool = False,
) -> Float[Array, "..."]:
  """Returns the expected distance from the true code (Equation 4), as a mean over tokens.

  With `per_token` it returns each token's own value, in the shape of `codes`.
  """
  logits = image_logits.astype(jnp.float32)
  unnormalized = jnp.exp(logits - jax.lax.stop_gradient(logits).max(axis=-1, keepdims=True))
  row_sums = hardware.current_profile().row_sums
  expected = (row_sums(unnormalized * jnp.asarray(distances)[codes]) / row_sums(unnormalized))[
    ..., 0
  ]
  return expected if per_token else jnp.mean(expected)


@dataclasses.dataclass(frozen=True)
class _MVoTLoss:
  """The loss L_C + L_D (Equation 5). Its two parts and the accuracies are only logged."""

  config: LossConfig
  frame_codes: int
  mean_distance: float = dataclasses.field(compare=False)  # In the codebook's own units.

  @property
  def __name__(self) -> str:
    """The name by which a run's folder knows this loss."""
    config = self.config
    settings = [
      config.discrepancy_weight,
      config.discrepancy_sum,
      config.euclidean,
      config.label_smoothing,
    ]
    return f"{'scaled_' if config.scales_distances else ''}mvot_loss{settings}"

  def __call__(
    self, distances: Float[Array, "K K"], model: Model, batch: Batch
  ) -> dict[str, tuple[Any, ...]]:
    config, span = self.config, model.code_ids

    def on_text(logits: Array, targets: Array) -> dict[str, Array]:
      nll, is_right = _cross_entropy(logits, targets)
      if config.label_smoothing:
        nll += config.label_smoothing * (-jnp.mean(jax.nn.log_softmax(logits), axis=-1) - nll)
      return {"cross_entropy": nll, "discrepancy": jnp.zeros_like(nll), "right": is_right}

    def on_code_logits(logits: Array, codes: Array) -> dict[str, Array]:
      distance = token_discrepancy_loss(logits, codes, distances, per_token=True)
      return on_text(logits, codes) | {"discrepancy": distance}

    def on_all_logits(logits: Array, targets: Array) -> dict[str, Array]:
      terms = on_text(logits, targets)
      codes = jnp.clip(targets, span.start, span.stop - 1) - span.start
      distance = token_discrepancy_loss(logits[..., span], codes, distances, per_token=True)
      return terms | {"discrepancy": distance}

    # Codes that were added to a language model compete only with each other, as they do in
    # sampling, and the markers that sampling forces have no loss.
    has_new_codes = bool(model.network.config.new_tokens)
    everywhere = batch.weights if has_new_codes else batch.weights + batch.marker_weights
    on_codes = batch.weights * ((batch.targets >= span.start) & (batch.targets < span.stop))
    codes_per_unit = self.frame_codes if config.discrepancy_sum else 1
    weights = {"cross_entropy": everywhere, "discrepancy": on_codes}
    counts = {"cross_entropy": everywhere.sum(), "discrepancy": on_codes.sum() / codes_per_unit}
    # Only one sum can get its gradient in the forward pass, so L_D is rescaled to L_C's count.
    totals = batch.counts or counts
    ratio = totals["cross_entropy"] / jnp.where(totals["discrepancy"] > 0, totals["discrepancy"], 1)
    scaled = weights | {"discrepancy": config.discrepancy_weight * ratio * on_codes}
    if has_new_codes:
      total, values = model.network.sum_allowed_logits(
        model.processor.vocabulary, on_text, on_code_logits, batch, scaled, batch.key
      )
    else:
      total, values = model.sum_logits(on_all_logits, batch, scaled, key=batch.key)
    parts = {name: (jnp.sum(values[name] * weights[name]), counts[name], 0) for name in weights}
    accuracies = _leaf_accuracies(values["right"], jnp.asarray(everywhere > 0), batch)
    return {"loss": (total, counts["cross_entropy"]), **parts, **accuracies}


def _cross_entropy(logits: Array, targets: Array) -> tuple[Array, Bool[Array, "..."]]:
  """Returns each target's cross-entropy, and whether the target is the likeliest token.

  It takes no argmax, which on a CPU is slower than the output head.
  """
  own = jnp.take_along_axis(logits, targets[..., None], axis=-1)
  is_own = targets[..., None] == jnp.arange(logits.shape[-1])
  rival = jnp.where(is_own, -jnp.inf, jax.lax.stop_gradient(logits)).max(axis=-1, keepdims=True)
  peak = jax.lax.stop_gradient(jnp.maximum(own, rival))
  total = hardware.current_profile().row_sums(jnp.exp(logits - peak))
  return (jnp.log(total) + (peak - own))[..., 0], (own > rival)[..., 0]


def _leaf_accuracies(
  is_right: Bool[Array, "B L"], is_target: Bool[Array, "B L"], batch: Batch
) -> dict[str, tuple[Any, ...]]:
  """Returns the shares of text leaves and of frame leaves that have every token right."""
  counted, wrong = (x.reshape(-1, batch.shape.leaves) for x in (is_target, is_target & ~is_right))

  def share(leaf: slice) -> tuple[Any, ...]:
    has_target = counted[:, leaf].any(axis=1)
    return jnp.sum(has_target & ~wrong[:, leaf].any(axis=1)), has_target.sum(), 0

  accuracies = {"words_right": share(slice(batch.shape.words))}
  if batch.shape.frame:
    accuracies["frames_right"] = share(slice(batch.shape.words, None))
  return accuracies
