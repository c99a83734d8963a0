"""The element types, and how they combine."""

import functools
from typing import Any

import numpy as np

BOOL = np.dtype(np.bool_)
INT64 = np.dtype(np.int64)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)


def as_dtype(given: Any) -> np.dtype:
    """A dtype that ops support: bool, an integer, or a float of 16 to 64 bits."""
    if isinstance(given, str) and given == "bfloat16":
        import ml_dtypes

        given = ml_dtypes.bfloat16
    dtype = np.dtype(given)
    if not _is_supported(dtype):
        raise TypeError(f"expected a bool, integer or floating-point dtype, got {dtype}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@functools.cache
def _is_supported(dtype: np.dtype) -> bool:
    return dtype.kind in "biu" or is_float(dtype)


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.name in ("float16", "bfloat16", "float32", "float64")


def wide(dtype: np.dtype) -> np.dtype:
    """The type to calculate in: float32 for the 16-bit floats."""
    return FLOAT32 if dtype.itemsize == 2 and is_float(dtype) else dtype


def floating(dtype: np.dtype) -> np.dtype:
    """The type of a result that cannot be whole, such as a quotient."""
    return dtype if is_float(dtype) else FLOAT64


@functools.cache
def promote(a: np.dtype, b: np.dtype) -> np.dtype:
    """NumPy's promotion, by way of float32 where NumPy has no rule for bfloat16."""
    try:
        return np.promote_types(a, b)
    except TypeError:
        return np.promote_types(wide(a), wide(b))


def promote_weak(dtype: np.dtype | None, number: np.dtype) -> np.dtype:
    """A Python number takes an array's dtype, unless it is of a higher kind."""
    if dtype is None or _rank(number) > _rank(dtype):
        return number
    return dtype


def _rank(dtype: np.dtype) -> int:
    return 2 if is_float(dtype) else int(dtype != BOOL)
