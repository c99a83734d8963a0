"""PTX types as NumPy types. A register holds the unsigned integer of its width."""

from typing import Any

import ml_dtypes
import numpy as np

Array = np.ndarray[Any, Any]
DType = np.dtype[Any]

TYPES: dict[str, DType] = {
    "pred": np.dtype(bool),
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "f16x2": np.dtype("u4"),
    "bf16x2": np.dtype("u4"),
    "tf32": np.dtype("u4"),
}
FLOATS = ("f16", "bf16", "f32", "f64", "f16x2", "bf16x2")

# What one thread moves in one access, by size in bytes.
UNITS: dict[int, DType] = {size: np.dtype(f"u{size}") for size in (1, 2, 4, 8)}
UNITS[16] = np.dtype("V16")


def storage(type_name: str) -> DType:
    """The dtype in which a register of this PTX type is kept."""
    dtype = TYPES[type_name]
    return dtype if type_name == "pred" else UNITS[dtype.itemsize]


def literal_bits(text: str, type_name: str) -> int:
    """The bit pattern of a PTX literal that is used as the given type."""
    dtype = TYPES[type_name]
    prefix = text[:2].lower()
    if prefix in ("0f", "0d"):
        size = 4 if prefix == "0f" else 8
        bits = int(text[2:], 16)
        if size == dtype.itemsize:
            return bits
        value = float(np.array(bits, f"u{size}").view(f"f{size}"))
    elif "." in text or (type_name in ("f32", "f64") and prefix != "0x"):
        value = float(text)
    else:
        return integer_literal(text) % (1 << 8 * dtype.itemsize)
    as_float = dtype if type_name in FLOATS else np.dtype(f"f{dtype.itemsize}")
    return int(np.array(value, as_float).view(storage(type_name)))


def integer_literal(text: str) -> int:
    digits = text.rstrip("U")
    is_octal = digits.lstrip("-").startswith("0") and digits.lstrip("-").isdigit()
    return int(digits, 8 if is_octal else 0)
