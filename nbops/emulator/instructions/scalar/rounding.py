"""Correctly rounded floating-point results, in each of PTX's rounding modes."""

import numpy as np

from nbops.emulator.ptx.types import UNITS, Array, DType

MODES = ("rn", "rz", "rm", "rp")
_SPLITTER = 2.0**27 + 1
_SMALLEST_NORMAL = np.float32(2.0**-126)


def flush(value: Array) -> Array:
    """Flush subnormal float32, bfloat16 or float64 values to zero, as .ftz does."""
    smallest = 2.0**-1022 if value.itemsize == 8 else 2.0**-126
    return np.where(np.abs(value) < smallest, value * value.dtype.type(0), value)


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded sum, and what rounding lost."""
    total = a + b
    b_part = total - a
    return total, (a - (total - b_part)) + (b - b_part)


def two_product(a: Array, b: Array) -> tuple[Array, Array]:
    """The rounded float64 product, and what rounding lost (Dekker's method)."""
    (a, a_exponent), (b, b_exponent) = np.frexp(a), np.frexp(b)  # so that splitting cannot overflow
    a_high, b_high = a * _SPLITTER - (a * _SPLITTER - a), b * _SPLITTER - (b * _SPLITTER - b)
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    return np.ldexp(product, a_exponent + b_exponent), np.ldexp(error, a_exponent + b_exponent)


def to_odd(value: Array, error: Array) -> Array:
    """Round `value + error` to the neighbour with an odd last bit; it then rounds safely again."""
    bits = value.view(f"i{value.itemsize}")
    inexact = (np.abs(error) > 0) & np.isfinite(value)
    toward_zero = inexact & ((error < 0) != (bits < 0))
    return ((bits - toward_zero) | inexact).view(value.dtype)


def direct(nearest: Array, error: Array, mode: str) -> Array:
    """From the nearest value and the sign of `exact - nearest`, the result in another mode."""
    if mode == "rn":
        return nearest
    bits = nearest.view(UNITS[nearest.itemsize])
    negative = np.signbit(nearest)
    outward = np.where(negative, error < 0, error > 0)
    inward = np.where(negative, error > 0, error < 0)
    away = {"rz": np.zeros_like(negative), "rm": negative, "rp": ~negative}[mode]
    return (bits + (outward & away) - (inward & ~away)).view(nearest.dtype)


def narrow(value: Array, dtype: DType, mode: str = "rn") -> Array:
    """Round a float to a narrower type, once."""
    if value.itemsize == 8 and dtype.name == "bfloat16":  # whose cast goes through float32
        single = value.astype(np.float32)
        value = to_odd(single, value - single)
    nearest = value.astype(dtype)
    return nearest if mode == "rn" else direct(nearest, value - nearest.astype(value.dtype), mode)


def fused_multiply_add(a: Array, b: Array, c: Array, mode: str) -> Array:
    if a.itemsize == 8:
        return _fused_float64(a, b, c, mode)
    product = a.astype(np.float64) * b.astype(np.float64)  # exact
    if mode == "rn" and a.itemsize == 4:
        total = product + c
        # Rounding twice can only go wrong from a tie, or below the normal range.
        result = total.astype(np.float32)
        tie = total.view(np.uint64) & np.uint64(2**29 - 1) == np.uint64(2**28)
        if not tie.any() and not ((np.abs(result) <= _SMALLEST_NORMAL) & (total != 0)).any():
            return result
    return narrow(to_odd(*two_sum(product, c.astype(np.float64))), a.dtype, mode)


def _fused_float64(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Boldo and Melquiond's emulation; exact unless the product overflows or underflows."""
    product, product_error = two_product(a, b)
    total, total_error = two_sum(product, c)
    result, error = two_sum(total, to_odd(*two_sum(total_error, product_error)))
    # The plain result has the right infinities, NaNs and signs of zero.
    return np.where(np.isfinite(result) & (result != 0), direct(result, error, mode), a * b + c)
