"""NumPy's ``pad``: with a constant, or with the array's own elements."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import apply_unary, as_tensor, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ir.dims import Dim
from nbops.ops.creation import arange
from nbops.ops.shapes.gathering import gather
from nbops.ops.shapes.layout import concatenate
from nbops.ops.shapes.slicing import PAD


def _bounced(at: Tensor, period: Dim, turn: Dim) -> Tensor:
    return np.minimum(at % period, turn - at % period)


#: For each mode, the element that stands at a position outside an axis of ``size``.
_SOURCES = {
    "edge": lambda at, size: np.minimum(np.maximum(at, 0), size - 1),
    "wrap": lambda at, size: at % size,
    "reflect": lambda at, size: _bounced(at, dims.larger(2 * size - 2, 1), 2 * size - 2),
    "symmetric": lambda at, size: _bounced(at, 2 * size, 2 * size - 1),
}


def _extended(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    dims.require(size, "is at least", 1, f"pad: mode={mode!r} cannot extend the empty axis {axis}")
    first, last = (
        gather(x, _SOURCES[mode](arange(count, device=x._device) + start, size), axis)
        for start, count in ((-before, before), (size, after))
    )
    return concatenate([first, x, last], axis)


def pad(
    x: Any, pad_width: int | Sequence[Any], mode: str = "constant", *, constant_values: float = 0
) -> Tensor:
    """Pad ``x``, in NumPy's mode constant, edge, reflect, symmetric or wrap."""
    if mode != "constant" and mode not in _SOURCES:
        raise ValueError(f"pad: mode must be constant, {', '.join(_SOURCES)}; got {mode!r}")
    x, given = operand(x), np.asarray(pad_width)
    sizes = zip(given.shape[::-1], (2, x.ndim), strict=False)
    fits = given.ndim <= 2 and all(size in (1, target) for size, target in sizes)
    if given.dtype.kind not in "iu" or not fits or (given < 0).any():
        raise ValueError(
            f"pad: pad_width must be whole numbers, 0 or more, that broadcast to ({x.ndim}, 2); "
            f"got {pad_width!r}"
        )
    widths = tuple(map(tuple, np.broadcast_to(given, (x.ndim, 2)).tolist()))
    if mode == "constant":
        return apply_unary(PAD, x, {"widths": widths, "value": np.asarray(constant_values).item()})
    y = as_tensor(x).copy()
    for axis, (before, after) in enumerate(widths):
        y = _extended(y, axis, before, after, mode) if before or after else y
    return y
