"""NumPy's own functions on Tensors.

Those listed here become ops. Any other runs in NumPy, unless that would lose a gradient.
"""

import functools
import inspect
import math
from typing import Any

import numpy as np

from nbops.autodiff import ownership, views
from nbops.autodiff.tensor import Tensor, api
from nbops.ir import trees
from nbops.ops import creation, functions, gathering, layout, logic
from nbops.ops.common import Function, some_axes

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative square maximum minimum matmul
    exp expm1 log log1p sqrt sin cos tanh sign floor equal not_equal less less_equal greater
    greater_equal bitwise_and bitwise_or bitwise_xor invert where clip dot sum prod max min any all
    argmax argmin cumsum cumprod mean var std norm reshape ravel transpose swapaxes squeeze
    expand_dims broadcast_to concatenate stack unstack split flip pad take_along_axis
    zeros_like ones_like full_like erf copy
"""
_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "power": "pow",
    "positive": "copy",
    "astype": "cast",
    "empty_like": "zeros_like",
    "amax": "max",
    "amin": "min",
    "expit": "sigmoid",
}


def _logical(operation: Function) -> Function:
    return lambda a, b: operation(logic.as_bool(a), logic.as_bool(b))


def _take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    return gathering.gather(layout.ravel(x) if axis is None else x, indices, axis or 0)


def _moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    order = np.moveaxis(np.empty(range(x.ndim)), source, destination).shape
    return layout.transpose(x, order)


def _as_rows(x: Any) -> Any:
    return x if np.ndim(x) > 1 else layout.reshape(x, (1, -1))


def _logaddexp(a: Any, b: Any) -> Tensor:
    both = layout.stack([logic.where(True, a, b), logic.where(False, a, b)])  # broadcast, promoted
    return api.logsumexp(both, 0)


def _diff(x: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    for _ in range(n):
        x = api.slice(x, 1, axis=axis) - api.slice(x, None, -1, axis=axis)
    return x


def _size(x: Tensor, axis: int | None = None) -> Any:
    return math.prod(x.shape[position] for position in some_axes(axis, x.ndim))


_COMPOSED: dict[str, Function] = {
    "reciprocal": lambda x: x**-1,
    "ceil": lambda x: -functions.floor(-x),
    "tan": lambda x: functions.sin(x) / functions.cos(x),
    "sinh": lambda x: (functions.expm1(x) - functions.expm1(-x)) / 2,
    "cosh": lambda x: (functions.exp(x) + functions.exp(-x)) / 2,
    "exp2": lambda x: 2.0**x,
    "log2": lambda x: functions.log(x) / math.log(2),
    "log10": lambda x: functions.log(x) / math.log(10),
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": lambda x: logic.invert(logic.as_bool(x)),
    "logical_and": _logical(logic.bitwise_and),
    "logical_or": _logical(logic.bitwise_or),
    "logical_xor": _logical(logic.bitwise_xor),
    "outer": lambda a, b: layout.reshape(a, (-1, 1)) * layout.ravel(b),
    "matrix_transpose": lambda x: x.mT,
    "hstack": lambda parts: layout.concatenate(parts, min(np.ndim(parts[0]) - 1, 1)),
    "vstack": lambda parts: layout.concatenate([_as_rows(part) for part in parts]),
    "logaddexp": _logaddexp,
    "take": _take,
    "moveaxis": _moveaxis,
    "diff": _diff,
    "shape": lambda x: x.shape,
    "ndim": lambda x: x.ndim,
    "size": _size,
}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
# Their results hold no gradient, so they may look at a Tensor that has one.
_QUERIES = """
    allclose isclose array_equal argsort nonzero argwhere flatnonzero count_nonzero searchsorted
    signbit result_type iscomplexobj isrealobj
"""


@functools.cache
def _translation(function: Any) -> tuple[Function, inspect.Signature] | None:
    name, module = function.__name__, getattr(function, "__module__", None) or "numpy"
    if module not in ("numpy", "numpy.linalg") and not isinstance(function, np.ufunc):
        return None
    if name in _COMPOSED:
        found = _COMPOSED[name]
    elif name in _RENAMED or name in _SAME_NAME.split():
        found = getattr(api, _RENAMED.get(name, name))
    else:
        return None
    return found, inspect.signature(found)


@functools.cache
def _accepts(function: Any, count: int, keywords: tuple[str, ...]) -> Function | None:
    """The op for a NumPy function, if there is one that takes such a call."""
    translation = _translation(function)
    if translation is None:
        return None
    try:
        translation[1].bind(*[None] * count, **dict.fromkeys(keywords))
    except TypeError:
        return None
    return translation[0]


_KEYWORDS = {"a_min": "min", "a_max": "max", "newshape": "shape"}


def numpy_function(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    given = {
        _KEYWORDS.get(name, name): value
        for name, value in kwargs.items()
        if not (name in ("out", "dtype") and value is None)
    }
    out = given.get("out")
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    if type(out) is Tensor:
        del given["out"]
    op = _accepts(function, len(args), tuple(given))
    if op is not None and type(out) is Tensor:
        result = op(*args, **given)
        spreads = isinstance(function, np.ufunc) and result.shape != out.shape
        return views.write(
            out, creation.full_like(out, result, result.dtype) if spreads else result
        )
    if op is not None:
        return op(*args, **given)
    use = f"numpy.{function.__name__}"
    if _translation(function) is not None:
        use += f" with {'these arguments' if not given else ', '.join(given)}"
    return _in_numpy(function, use, args, kwargs)


def numpy_ufunc(ufunc: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if method == "__call__":
        op = None if kwargs else _accepts(ufunc, len(args), ())
        return op(*args) if op else numpy_function(ufunc, args, kwargs)
    plain = kwargs.keys() <= {"axis", "keepdims"}
    if method == "reduce" and ufunc.__name__ in _REDUCTIONS and plain:
        return getattr(api, _REDUCTIONS[ufunc.__name__])(*args, **{"axis": 0, **kwargs})
    if method == "at" and type(args[0]) is Tensor:  # it would write even to a read-only array
        raise TypeError(f"numpy.{ufunc.__name__}.at cannot write to a Tensor; use ops.index_add")
    return _in_numpy(getattr(ufunc, method), f"numpy.{ufunc.__name__}.{method}", args, kwargs)


def _in_numpy(function: Any, use: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors, tree = trees.flatten((args, kwargs), lambda leaf: type(leaf) is Tensor)
    read = Tensor._concrete if function.__name__ in _QUERIES.split() else Tensor._unfollowed
    use += ", which is not an nbops op,"
    arrays = [ownership.read_only(tensor._device.to_numpy(read(tensor, use))) for tensor in tensors]
    args, kwargs = tree.build(arrays)
    return function(*args, **kwargs)
