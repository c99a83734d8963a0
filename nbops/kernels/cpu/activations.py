"""Applying a GEMM's activation with NumPy, when the epilogue cannot."""

import functools
from collections.abc import Callable, Hashable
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
        function: Callable[[np.ndarray], np.ndarray] = _gelu
        if callable(activation):
            is_worth_it = result.size >= _WORTH_COMPILING and isinstance(activation, Hashable)
            compiled = _compiled(activation) if is_worth_it else None
            function = compiled or np.frompyfunc(activation, 1, 1)
        for index in blocks(result.shape):
            result[index] = function(result[index])


def _gelu(x: np.ndarray) -> np.ndarray:
    return x * CPU.special.ndtr(x)


@functools.lru_cache(maxsize=64)
def _compiled(function: Callable[[Any], Any]) -> np.ufunc | None:
    """Compile a user's function as a float64 ufunc, or return None if Numba cannot."""
    import numba

    try:
        return numba.vectorize(["float64(float64)"])(function)
    except (numba.core.errors.NumbaError, TypeError):
        return None
