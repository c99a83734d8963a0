"""Applying a GEMM's activation or a user's epilogue with NumPy, when the native kernel cannot."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from nbops.kernels.cpu.blocking import blocks
from nbops.runtime.devices import CPU

_WORTH_COMPILING = 1 << 20  # calls of a user's function: a fraction of a second in Python


def activate(result: np.ndarray, activation: str | Callable[[Any], Any] | None) -> None:
    """Apply the activation in place, to float32 or float64."""
    if activation == "relu":
        np.maximum(result, 0, out=result)
    elif activation is not None:
        function = _on_arrays(activation, result.size, "f8") if callable(activation) else _gelu
        for index in blocks(result.shape):
            result[index] = function(result[index])


def finish(
    sums: np.ndarray, epilogue: Callable[..., Any], operands: Sequence[np.ndarray], out: np.ndarray
) -> np.ndarray:
    """Apply a user's epilogue, from ``sums`` to ``out``, which may be the same array."""
    function = _on_arrays(epilogue, sums.size, "f8, i8, i8" + ", f8" * len(operands))
    places = np.indices(sums.shape[-2:], sparse=True)
    arrays = np.broadcast_arrays(sums, *places, *operands)
    for index in blocks(sums.shape):
        x, row, column, *elements = (array[index] for array in arrays)
        elements = [each.astype(sums.dtype) for each in elements]
        out[index] = function(x, row, column, *elements).astype(sums.dtype)
    return out


def _on_arrays(function: Callable[..., Any], calls: int, types: str) -> Callable[..., np.ndarray]:
    is_worth_it = calls >= _WORTH_COMPILING and isinstance(function, Hashable)
    compiled = _compiled(function, types) if is_worth_it else None
    return compiled or np.frompyfunc(function, len(types.split(",")), 1)


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * CPU.special.ndtr(x)


@functools.lru_cache(maxsize=64)
def _compiled(function: Callable[..., Any], types: str) -> np.ufunc | None:
    """Compile a user's function as a float64 ufunc, or return None if Numba cannot."""
    import numba

    try:
        return numba.vectorize([f"f8({types})"])(function)
    except (numba.core.errors.NumbaError, TypeError):
        return None
