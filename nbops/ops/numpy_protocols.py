"""NumPy's and SciPy's own functions on Tensors: ``__array_ufunc__`` and ``__array_function__``.

Those listed here or in ``numpy_functions`` become ops. Any other runs in NumPy, unless that would
lose a gradient.
"""

import functools
import inspect
import sys
from typing import Any

import numpy as np

from nbops.autodiff import views
from nbops.autodiff.state import MODE
from nbops.autodiff.tensor import Tensor, api
from nbops.dtypes import NO_COMPLEX, is_float
from nbops.ir import trees
from nbops.ops import creation
from nbops.ops.common import Function
from nbops.runtime.devices.storage import read_only

_SAME_NAME = """
    add subtract multiply divide floor_divide remainder negative square maximum minimum matmul
    exp expm1 log log1p sqrt sin cos tanh sign floor equal not_equal less less_equal greater
    greater_equal bitwise_and bitwise_or bitwise_xor invert where clip dot sum prod max min any all
    argmax argmin cumsum cumprod mean var std reshape ravel transpose swapaxes squeeze
    expand_dims broadcast_to concatenate stack unstack split flip pad take_along_axis
    zeros_like ones_like full_like einsum
"""
_RENAMED = {
    "absolute": "abs",
    "fabs": "abs",
    "power": "pow",
    "astype": "cast",
    "empty_like": "zeros_like",
    "amax": "max",
    "amin": "min",
}
#: The names in ``nbops.ops`` of NumPy's functions.
IN_OPS = {f"numpy.{name}": _RENAMED.get(name, name) for name in (*_SAME_NAME.split(), *_RENAMED)}
_REDUCTIONS = {"add": "sum", "multiply": "prod", "maximum": "max", "minimum": "min"}
#: Their results hold no gradient, so they may look at a Tensor that has one, and give arrays.
QUERIES = """
    allclose isclose array_equal argsort argpartition nonzero argwhere flatnonzero count_nonzero
    searchsorted signbit result_type iscomplex isreal iscomplexobj isrealobj
"""
_WITH_A_DTYPE = (Tensor, np.ndarray, np.generic, complex)
_MAKE_COMPLEX = ("numpy.fft.", "numpy.linalg.eig", "numpy.lib.scimath.")


@functools.cache
def _full_name(function: Any) -> str:
    """As a user would write it. A ufunc may not know its module."""
    name = function.__name__
    if not isinstance(function, np.ufunc):
        return f"{function.__module__}.{name}"
    homes = [
        x for x in ("numpy", "scipy.special") if getattr(sys.modules.get(x), name, 0) is function
    ]
    return f"{homes[0]}.{name}" if homes else f"the ufunc {name}"


@functools.cache
def _translation(function: Any) -> tuple[Function, inspect.Signature] | None:
    name = _full_name(function)
    if name in IN_OPS:
        found = getattr(api, IN_OPS[name])
    else:
        from nbops.ops.numpy_functions import table  # late, to keep start-up short

        found = table.FUNCTIONS.get(name)
    return found and (found, inspect.signature(found))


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
    name = _full_name(function)
    if function is np.argsort and MODE.get().tracer is None:  # only a trace needs the op
        return _in_numpy(function, name, args, kwargs)
    given = {
        _KEYWORDS.get(key, key): value
        for key, value in kwargs.items()
        if not (key in ("out", "dtype") and value is None)
    }
    out = given.get("out")
    out = out[0] if type(out) is tuple and len(out) == 1 else out
    if type(out) is Tensor:
        del given["out"]
    op = _accepts(function, len(args), tuple(given))
    if op is None:
        if _translation(function) is not None:
            name += f" with {'these arguments' if not given else ', '.join(given)}"
        return _in_numpy(function, name, args, kwargs)
    try:
        result = op(*args, **given)
    except TypeError as error:
        return _with_other_dtypes(error, function, args, kwargs)
    if type(out) is not Tensor:
        return result
    spreads = isinstance(function, np.ufunc) and result.shape != out.shape
    return views.write(out, creation.full_like(out, result, result.dtype) if spreads else result)


def numpy_ufunc(ufunc: Any, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if method == "__call__":
        op = None if kwargs else _accepts(ufunc, len(args), ())
        try:
            return op(*args) if op else numpy_function(ufunc, args, kwargs)
        except TypeError as error:
            return _with_other_dtypes(error, ufunc, args, kwargs)
    name = f"{_full_name(ufunc)}.{method}"
    plain = kwargs.keys() <= {"axis", "keepdims"}
    if method == "reduce" and ufunc.__name__ in _REDUCTIONS and plain:
        return getattr(api, _REDUCTIONS[ufunc.__name__])(*args, **{"axis": 0, **kwargs})
    if method == "at" and type(args[0]) is Tensor:  # it would write even to a read-only array
        if ufunc is not np.add:
            raise TypeError(f"{name} cannot write to a Tensor; use numpy.add.at or ops.index_put")
        views.write(args[0], api.index_put(*args, accumulate=True))
        return None
    return _in_numpy(getattr(ufunc, method), name, args, kwargs)


def _with_other_dtypes(error: TypeError, function: Any, args: Any, kwargs: Any) -> Any:
    """NumPy can still join a Tensor with complex numbers, where no gradient is at stake."""
    leaves, _ = trees.flatten((args, kwargs), lambda leaf: isinstance(leaf, _WITH_A_DTYPE))
    dtypes = [np.result_type(leaf) for leaf in leaves if type(leaf) is not Tensor]
    is_followed = MODE.get().tracer or any(x._levels() for x in leaves if type(x) is Tensor)
    if is_followed or all(dtype.kind in "biu" or is_float(dtype) for dtype in dtypes):
        raise error
    return _in_numpy(function, _full_name(function), args, kwargs)


def _in_numpy(function: Any, use: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    tensors, tree = trees.flatten((args, kwargs), lambda leaf: type(leaf) is Tensor)
    read = Tensor._concrete if function.__name__ in QUERIES.split() else Tensor._unfollowed
    use += ", which is not an nbops op" + f" ({NO_COMPLEX})" * use.startswith(_MAKE_COMPLEX) + ","
    arrays = [read_only(tensor._device.to_numpy(read(tensor, use))) for tensor in tensors]
    args, kwargs = tree.build(arrays)
    return function(*args, **kwargs)
