"""Functions that repeat, move, join and cut arrays. Each gives a view where NumPy's does."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from nbops.autodiff.dispatch import as_tensor, common_device, operand
from nbops.autodiff.tensor import Tensor
from nbops.ir import dims
from nbops.ir.dims import Dim
from nbops.ops.common import Function, as_shape, one_axis, replaced, some_axes
from nbops.ops.creation import arange, filled
from nbops.ops.elementwise.logic import where
from nbops.ops.shapes import gathering, layout, slicing, sorting
from nbops.ops.shapes.diagonals import above_diagonal, diagonal


def _at_least(ndim: int, x: Any) -> Any:
    """With leading axes of size 1. An array stays one, so it goes to the device of the others."""
    x = operand(x)
    return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def _as_volume(x: Any) -> Any:
    x = _at_least(2, x)
    return x if x.ndim > 2 else x[..., None]


def _as_columns(x: Any) -> Any:
    return x if (x := operand(x)).ndim > 1 else _at_least(2, x).T


def _for_each(function: Function) -> Function:
    return lambda *arys: function(arys[0]) if len(arys) == 1 else tuple(map(function, arys))


def _hstack(tup: Any) -> Tensor:
    parts = [_at_least(1, part) for part in tup]
    return layout.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def _vstack(tup: Any, *, casting: str = "same_kind") -> Tensor:
    parts = [_at_least(2, part) for part in tup]
    y = layout.concatenate(parts)
    if not all(np.can_cast(part.dtype, y.dtype, casting) for part in parts):  # type: ignore[arg-type]
        raise TypeError(f"vstack: casting={casting!r} forbids joining these dtypes as {y.dtype}")
    return y


def _splitter(name: str, axis: int, ndim: int) -> Function:
    def split(ary: Tensor, indices_or_sections: Any) -> list[Tensor]:
        if ary.ndim < ndim:
            raise ValueError(f"{name} needs {ndim} or more dimensions, got shape {ary.shape}")
        return layout.split(ary, indices_or_sections, min(axis, ary.ndim - 1))

    return split


def _array_split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    cuts, length = indices_or_sections, ary.shape[one_axis(axis, ary.ndim)]
    if isinstance(cuts, int | np.integer):
        dims.require(int(cuts), "is at least", 1, "array_split needs a section")
        cuts = [n * (length // cuts) + dims.smaller(n, length % cuts) for n in range(1, cuts)]
    bounds = itertools.pairwise([None, *as_shape(cuts), None])
    return [slicing.slice(ary, start, stop, axis=axis) for start, stop in bounds]


def _repeated(x: Tensor, axis: int, count: Dim, *, whole: bool) -> Tensor:
    """Each element of an axis so many times, or the whole axis."""
    size = x.shape[axis]
    dims.require(count, "is at least", 0, "a number of repeats cannot be negative")
    one, many = (replaced(x.shape, axis, *[size, n][:: -1 if whole else 1]) for n in (1, count))
    spread = layout.broadcast_to(x.reshape(one), many)
    return spread.reshape(replaced(x.shape, axis, size * count))


def _repeat(a: Any, repeats: Any, axis: int | None = None) -> Tensor:
    x = as_tensor(layout.ravel(a) if axis is None else _at_least(1, a))
    axis = one_axis(axis or 0, x.ndim)
    if not isinstance(repeats, dims.Sym) and np.size(repeats := np.asarray(repeats)) != 1:
        reason = f"repeat: there should be a count for each element of axis {axis} of {x.shape}"
        dims.require(x.shape[axis], "equals", len(repeats), reason)
        return gathering.gather(x, np.repeat(np.arange(len(repeats)), repeats), axis)
    count = repeats if isinstance(repeats, dims.Sym) else int(repeats.item())
    return _repeated(x, axis, count, whole=False).copy()


def _tile(A: Any, reps: Any) -> Tensor:
    counts = as_shape(reps)
    x = as_tensor(_at_least(len(counts), A))
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = _repeated(x, axis, count, whole=True)
    return x.copy()


def _rolled(x: Tensor, shift: Any, axis: int) -> Tensor:
    size = x.shape[axis]
    if type(size) is not int or not isinstance(shift, int | np.integer):
        return gathering.gather(x, (arange(size, device=x._device) - shift) % size, axis)
    return layout.concatenate(layout.split(x, [-shift % max(size, 1)], axis)[::-1], axis)


def _roll(a: Any, shift: Any, axis: Any = None) -> Tensor:
    x = as_tensor(a)
    if axis is None:
        return _roll(x.reshape(x.size), shift, 0).reshape(x.shape).copy()
    shifts = list(shift) if isinstance(shift, Sequence) or np.ndim(shift) else [shift]
    axes = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    for which, along in np.broadcast(np.arange(len(shifts)), axes):
        x = _rolled(x, shifts[which], int(along))
    return x.copy()


def moveaxis(a: Tensor, source: Any, destination: Any) -> Tensor:
    return a.transpose(np.moveaxis(np.empty(range(a.ndim)), source, destination).shape)


def _rollaxis(a: Tensor, axis: int, start: int = 0) -> Tensor:
    return a.transpose(np.rollaxis(np.empty(range(a.ndim)), axis, start).shape)


def _rot90(m: Tensor, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tensor:
    first, second = normalize_axis_tuple(tuple(axes), m.ndim)
    flipped = slicing.flip(m, ([], [second], [first, second], [first])[k % 4])
    return flipped.swapaxes(first, second) if k % 2 else flipped


def _meshgrid(*xi: Any, indexing: str = "xy") -> tuple[Tensor, ...]:
    if indexing not in ("xy", "ij"):
        raise ValueError(f"meshgrid: indexing must be 'xy' or 'ij', got {indexing!r}")
    device = common_device("meshgrid", list(map(operand, xi)))
    axes = [1, 0, *range(2, len(xi))] if indexing == "xy" and len(xi) > 1 else range(len(xi))
    lines = [as_tensor(x, device).ravel() for x in xi]
    shape = [lines[axis].size for axis in axes]
    return tuple(
        layout.broadcast_to(x.reshape(replaced((1,) * len(xi), axis, x.size)), shape).copy()
        for x, axis in zip(lines, axes, strict=True)
    )


def _triangle(is_kept: Function) -> Function:
    def triangle(m: Tensor, k: int = 0) -> Tensor:
        if not m.ndim:
            raise ValueError("an array of no dimensions has no triangle")
        rows, columns = (m.shape * 2)[-2:]  # NumPy repeats a vector down the rows
        return where(is_kept(above_diagonal(rows, columns, m._device), k), m, filled(m, (), 0))

    return triangle


def _diag(v: Tensor, k: int = 0) -> Tensor:
    if v.ndim == 2:
        return diagonal(v, k)
    if v.ndim != 1:
        raise ValueError(f"diag takes a vector or a matrix, got shape {v.shape}")
    columns = layout.concatenate([filled(v, (max(k, 0),), 0), v, filled(v, (max(-k, 0),), 0)])
    is_on = above_diagonal(columns.size, columns.size, v._device) == k
    return where(is_on, columns, filled(v, (), 0))


def _take(a: Any, indices: Any, axis: int | None = None) -> Tensor:
    x = layout.ravel(a) if axis is None else _at_least(1, a)
    return gathering.gather(x, indices, axis or 0)


def _sort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return sorting.sort(a, axis)


def _argsort(a: Tensor, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> Tensor:
    return sorting.order_of(a, axis, kind or ("stable" if stable else "quicksort"))


def _size(a: Tensor, axis: int | None = None) -> Any:
    return math.prod(a.shape[position] for position in some_axes(axis, a.ndim))


FUNCTIONS: dict[str, Function] = {
    "copy": lambda a: +a,
    "positive": lambda x: +x,
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": _size,
    "atleast_1d": _for_each(functools.partial(_at_least, 1)),
    "atleast_2d": _for_each(functools.partial(_at_least, 2)),
    "atleast_3d": _for_each(_as_volume),
    "hstack": _hstack,
    "vstack": _vstack,
    "dstack": lambda tup: layout.concatenate(list(map(_as_volume, tup)), 2),
    "column_stack": lambda tup: layout.concatenate(list(map(_as_columns, tup)), 1),
    "append": lambda arr, values, axis=None: layout.concatenate([arr, values], axis),
    "array_split": _array_split,
    "vsplit": _splitter("vsplit", 0, 2),
    "hsplit": _splitter("hsplit", 1, 1),
    "dsplit": _splitter("dsplit", 2, 3),
    "repeat": _repeat,
    "tile": _tile,
    "roll": _roll,
    "meshgrid": _meshgrid,
    "moveaxis": moveaxis,
    "rollaxis": _rollaxis,
    "matrix_transpose": lambda x: x.mT,
    "flipud": lambda m: m[::-1, ...],
    "fliplr": lambda m: m[:, ::-1],
    "rot90": _rot90,
    "tril": _triangle(np.less_equal),
    "triu": _triangle(np.greater_equal),
    "diag": _diag,
    "diagonal": diagonal,
    "take": _take,
    "sort": _sort,
    "argsort": _argsort,
}
