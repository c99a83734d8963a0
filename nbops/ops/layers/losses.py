"""Loss functions, which are differentiated through their decompositions."""

from typing import Any

from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import INT64, is_float
from nbops.ir import Kind, Spec, dims
from nbops.ops.common import float_operand, integer_operand, narrow, spec, widen
from nbops.ops.creation import arange
from nbops.ops.elementwise.logic import where
from nbops.ops.reductions.softmax import log_softmax
from nbops.ops.shapes.gathering import refusing_negatives, take_along_axis
from nbops.runtime.devices import CPU, Array, Device


def _checked(reduction: str) -> str:
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f"reduction must be 'mean', 'sum' or 'none', got {reduction!r}")
    return reduction


def _reduced(losses: Tensor, reduction: str) -> Tensor:
    if reduction == "none":
        return losses
    return losses.mean() if reduction == "mean" else losses.sum()


def _mse_loss(x: Tensor, target: Tensor, *, reduction: str) -> Tensor:
    return narrow(_reduced((widen(x) - widen(target)) ** 2, reduction), x.dtype)


MSE_LOSS = define(
    "mse_loss",
    lambda x, target, *, reduction: spec(x.shape if reduction == "none" else (), x.dtype),
    decomposition=_mse_loss,
    promote_from=0,
    floating=True,
)


def mse_loss(x: Any, target: Any, *, reduction: str = "mean") -> Tensor:
    """The mean squared error. The shapes must match: a broadcast is nearly always a slip."""
    x, target = operand(x), operand(target)
    dims.unify_shapes(x.shape, target.shape, "mse_loss: x and target should have one shape")
    return apply(MSE_LOSS, (x, target), {"reduction": _checked(reduction)})


def _cross_entropy_spec(logits: Any, target: Any, *, reduction: str, **attrs: Any) -> Spec:
    return spec(logits.shape[:-1] if reduction == "none" else (), logits.dtype)


def _smoothed(losses: Tensor, log_p: Tensor, smoothing: float) -> Tensor:
    return (1 - smoothing) * losses - smoothing * log_p.mean(-1) if smoothing else losses


def _check_labels(device: Device, labels: Array, *, classes: int, ignore_index: int) -> Array:
    on_host = device.to_numpy(labels)
    wrong = on_host[((on_host < 0) | (on_host >= classes)) & (on_host != ignore_index)]
    if wrong.size:
        raise IndexError(f"label {wrong[0]} is out of bounds for {classes} classes")
    return labels


CHECK_LABELS = define(
    "check_labels",
    lambda labels, **attrs: Spec.of(labels),
    _check_labels,
    kind=Kind.LAYOUT,
    differentiable=False,
)


def _at_labels(log_p: Tensor, target: Tensor, ignore_index: int) -> Tensor:
    classes = log_p.shape[-1]
    if log_p._device is CPU:
        labels = refusing_negatives(where(target != ignore_index, target, 0), classes)
        return take_along_axis(log_p, labels.reshape(*labels.shape, 1)).reshape(labels.shape)
    # Indexing would wait for the GPU in mid-step, both ways. This check can come before the step.
    labels = apply(CHECK_LABELS, (target,), {"classes": classes, "ignore_index": ignore_index})
    is_label = labels.reshape(*labels.shape, 1) == arange(classes, device=log_p.device)
    return where(is_label, log_p, 0).sum(-1)


def _cross_entropy(
    logits: Tensor, target: Tensor, *, reduction: str, ignore_index: int, smoothing: float
) -> Tensor:
    log_p = log_softmax(widen(logits))
    if is_float(target.dtype):
        target = narrow(target, log_p.dtype)
        masked_out = (target == 0) & (log_p == -float("inf"))
        losses = _smoothed(-(target * where(masked_out, 0, log_p)).sum(-1), log_p, smoothing)
        return narrow(_reduced(losses, reduction), logits.dtype)

    target = narrow(target, INT64)
    counted = target != ignore_index
    picked = _at_labels(log_p, target, ignore_index)
    losses = where(counted, _smoothed(-picked, log_p, smoothing), 0)
    if reduction == "mean":
        return narrow(losses.sum() / counted.astype(losses.dtype).sum(), logits.dtype)
    return narrow(_reduced(losses, reduction), logits.dtype)


CROSS_ENTROPY = define("cross_entropy", _cross_entropy_spec, decomposition=_cross_entropy)


def cross_entropy(
    logits: Any,
    target: Any,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of ``logits [..., C]``, against labels ``[...]`` or probabilities."""
    logits, target = float_operand(logits), operand(target)
    if not logits.ndim:
        raise ValueError("cross_entropy: logits should have the shape [..., C], got ()")
    if not 0 <= float(label_smoothing) <= 1:
        raise ValueError(f"cross_entropy: label_smoothing must be in [0, 1], got {label_smoothing}")
    if is_float(target.dtype):
        reason = "cross_entropy: floating-point targets are probabilities, shaped like the logits"
        dims.unify_shapes(logits.shape, target.shape, reason)
    else:
        reason = "cross_entropy: there should be one label for each row of logits"
        dims.unify_shapes(logits.shape[:-1], integer_operand(target, "target").shape, reason)
    attrs = {
        "reduction": _checked(reduction),
        "ignore_index": int(ignore_index),
        "smoothing": float(label_smoothing),
    }
    return apply(CROSS_ENTROPY, (logits, target), attrs)
