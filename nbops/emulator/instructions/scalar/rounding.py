"""Correctly rounded floating-point results, in each of PTX's rounding modes."""

import numpy as np

from nbops.emulator.ptx.types import UNITS, Array, DType

MODES = ("rn", "rz", "rm", "rp")
_SPLITTER = np.array(2.0**27 + 1)
_SMALLEST_NORMAL = np.float32(2.0**-126)
_PAST_FLOAT32, _HALF = np.array(3, np.uint32), np.array(1 << 31, np.uint32)  # its last 29 bits
_SMALLEST_EXACT_PRODUCT = np.array(2.0**-960)
_LOW_BITS = np.array((1 << 50) - 1, np.uint64)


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
    """The rounded float64 product, and what rounding lost (Dekker's method). Not near overflow."""
    a_scaled, b_scaled = a * _SPLITTER, b * _SPLITTER
    a_high, b_high = a_scaled - (a_scaled - a), b_scaled - (b_scaled - b)
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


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
        quick = _fused_float64_if_usual(a, b, c) if mode == "rn" else None
        return _fused_float64(a, b, c, mode) if quick is None else quick
    product = np.multiply(a, b, dtype=np.float64)  # exact
    if mode == "rn" and a.itemsize == 4:
        # Rounding twice can only go wrong from a tie, or below the normal range.
        result = (total := product + c).astype(np.float32)
        ties = total.view(np.uint64).astype(np.uint32) << _PAST_FLOAT32 == _HALF
        is_tiny = np.abs(result) <= _SMALLEST_NORMAL
        if not np.count_nonzero(ties) and not (np.count_nonzero(is_tiny) and total[is_tiny].any()):
            return result
    return narrow(to_odd(*two_sum(product, c.astype(np.float64))), a.dtype, mode)


def _fused_float64_if_usual(a: Array, b: Array, c: Array) -> Array | None:
    """Adding the two errors plainly goes wrong only if their sum is rounded to 1 or 2 bits."""
    product, product_error = two_product(a, b)
    total, total_error = two_sum(product, c)
    correction = total_error + product_error
    is_short = np.logical_not(correction.view(np.uint64) & _LOW_BITS)
    may_tie = np.logical_and(np.logical_and(product_error, total_error), is_short)
    is_tiny = np.logical_and(np.abs(product) < _SMALLEST_EXACT_PRODUCT, product)
    if np.count_nonzero(may_tie | is_tiny | ~np.isfinite(correction)):
        return None
    return total - (0.0 - correction)  # which keeps the sign of a zero total


def _fused_float64(a: Array, b: Array, c: Array, mode: str) -> Array:
    """Boldo and Melquiond's emulation; exact unless the product overflows or underflows."""
    (a_part, a_exponent), (b_part, b_exponent) = np.frexp(a), np.frexp(b)
    exponent = a_exponent + b_exponent
    product, product_error = (np.ldexp(x, exponent) for x in two_product(a_part, b_part))
    total, total_error = two_sum(product, c)
    result, error = two_sum(total, to_odd(*two_sum(total_error, product_error)))
    # The plain result has the right infinities, NaNs and signs of zero.
    return np.where(np.isfinite(result) & (result != 0), direct(result, error, mode), a * b + c)
