"""NumPy's own functions on Tensors: ``__array_ufunc__`` and ``__array_function__``.

Those listed here become ops. Any other runs in NumPy, unless that would lose a gradient.
"""

import functools
import inspect
import math
import operator
from typing import Any

import numpy as np

from nbops.autodiff import views
from nbops.autodiff.dispatch import operand
from nbops.autodiff.tensor import Tensor, api
from nbops.ir import trees
from nbops.ops import creation
from nbops.ops.common import Function, float_operand, narrow, some_axes, widen
from nbops.ops.elementwise import elementary, logic
from nbops.ops.reductions import softmax
from nbops.ops.shapes import gathering, layout
from nbops.runtime.devices.storage import read_only

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative square maximum minimum matmul
    exp expm1 log log1p sqrt sin cos tanh sign floor equal not_equal less less_equal greater
    greater_equal bitwise_and bitwise_or bitwise_xor invert where clip dot sum prod max min any all
    argmax argmin cumsum cumprod mean var std norm reshape ravel transpose swapaxes squeeze
    expand_dims broadcast_to concatenate stack unstack split flip pad take_along_axis
    zeros_like ones_like full_like erf
"""
_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "power": "pow",
    "astype": "cast",
    "empty_like": "zeros_like",
    "amax": "max",
    "amin": "min",
    "expit": "sigmoid",
}


def _logical(operation: Function) -> Function:
    return lambda a, b: operation(logic.as_bool(a), logic.as_bool(b))


def _at_least(ndim: int, x: Any) -> Any:
    """With leading axes of size 1. An array stays one, so it goes to the device of the others."""
    x = operand(x)
    return x if x.ndim >= ndim else x.reshape((1,) * (ndim - x.ndim) + x.shape)


def _take(x: Any, indices: Any, axis: int | None = None) -> Tensor:
    return gathering.gather(
        layout.ravel(x) if axis is None else _at_least(1, x), indices, axis or 0
    )


def _moveaxis(x: Tensor, source: Any, destination: Any) -> Tensor:
    order = np.moveaxis(np.empty(range(x.ndim)), source, destination).shape
    return layout.transpose(x, order)


def _hstack(parts: Any) -> Tensor:
    parts = [_at_least(1, part) for part in parts]
    return layout.concatenate(parts, 0 if parts[0].ndim == 1 else 1)


def _tan(x: Tensor) -> Tensor:
    x = float_operand(x)
    wide = widen(x)
    return narrow(elementary.sin(wide) / elementary.cos(wide), x.dtype)


def _diff(x: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    for _ in range(n):
        x = api.slice(x, 1, axis=axis) - api.slice(x, None, -1, axis=axis)
    return x


def _size(x: Tensor, axis: int | None = None) -> Any:
    return math.prod(x.shape[position] for position in some_axes(axis, x.ndim))


_COMPOSED: dict[str, Function] = {
    "copy": operator.pos,
    "positive": operator.pos,
    "reciprocal": lambda x: x**-1,
    "ceil": lambda x: -elementary.floor(-x),
    "tan": _tan,
    "sinh": elementary.sinh,
    "cosh": elementary.cosh,
    "exp2": lambda x: 2.0**x,
    "log2": elementary.log2,
    "log10": elementary.log10,
    "isnan": lambda x: x != x,
    "isinf": lambda x: abs(x) == math.inf,
    "isfinite": lambda x: abs(x) < math.inf,
    "logical_not": lambda x: logic.invert(logic.as_bool(x)),
    "logical_and": _logical(logic.bitwise_and),
    "logical_or": _logical(logic.bitwise_or),
    "logical_xor": _logical(logic.bitwise_xor),
    "outer": lambda a, b: api.multiply(operand(a).reshape(-1, 1), operand(b).reshape(-1)),
    "matrix_transpose": lambda x: x.mT,
    "hstack": _hstack,
    "vstack": lambda parts: layout.concatenate([_at_least(2, part) for part in parts]),
    "logaddexp": softmax.logaddexp,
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
    arrays = [read_only(tensor._device.to_numpy(read(tensor, use))) for tensor in tensors]
    args, kwargs = tree.build(arrays)
    return function(*args, **kwargs)
