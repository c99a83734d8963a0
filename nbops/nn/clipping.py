"""Clipping gradients by their norm."""

from collections.abc import Mapping
from typing import Any

from nbops import ops
from nbops.autodiff.dispatch import as_tensor
from nbops.autodiff.tensor import Tensor
from nbops.ops.common import narrow, widen

_MARGIN = 1e-6  # PyTorch's


def clip_grad_norm(
    grads: Mapping[str, Any], max_norm: float, norm_type: float = 2.0
) -> tuple[dict[str, Tensor], Tensor]:
    """The gradients scaled down to a norm of at most ``max_norm`` together, and the norm they had.

    It is pure. To clip ``.grad`` in a step, give the optimiser's ``step`` a ``max_grad_norm``.
    """
    if not isinstance(grads, Mapping):
        raise TypeError("grads must be a dict of gradients, as nbops.grad gives for parameters")
    if isinstance(max_norm, int | float) and not max_norm >= 0:
        raise ValueError(f"max_norm must be 0 or more, got {max_norm}")
    grads = {name: as_tensor(g) for name, g in grads.items()}
    norms = [ops.norm(widen(g).ravel(), norm_type) for g in grads.values()]
    total = ops.norm(ops.stack(norms), norm_type) if norms else as_tensor(0.0)
    factor = ops.minimum(max_norm / (total + _MARGIN), 1)
    return {name: narrow(widen(g) * factor, g.dtype) for name, g in grads.items()}, total
