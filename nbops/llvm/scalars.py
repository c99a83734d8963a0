"""LLVM's scalar types, their constants, and how NumPy's dtypes map to them."""

from typing import Any

import numpy as np
from llvmlite import ir

from nbops.dtypes import FLOAT32, FLOAT64

BIT, BYTE, HALF_WORD, WORD, LONG = map(ir.IntType, (1, 8, 16, 32, 64))
HALF, SINGLE, DOUBLE = ir.HalfType(), ir.FloatType(), ir.DoubleType()


def scalar_type(dtype: np.dtype) -> ir.Type:
    """Return LLVM's type for an element in memory. A narrow float is just its bits."""
    return {FLOAT32: SINGLE, FLOAT64: DOUBLE}.get(dtype) or ir.IntType(8 * dtype.itemsize)


def word(value: Any) -> ir.Value:
    """Make a Python integer a 32-bit constant. An LLVM value stays as it is."""
    return WORD(int(value)) if isinstance(value, int) else value


def long(value: Any) -> ir.Value:
    """Make a Python integer a 64-bit constant. An LLVM value stays as it is."""
    return LONG(value) if isinstance(value, int) else value


def is_float(kind: ir.Type) -> bool:
    return not isinstance(getattr(kind, "element", kind), ir.IntType)


def suffix(kind: ir.VectorType) -> str:
    """Spell a vector type as the names of intrinsics do: ``v8f32``."""
    return f"v{kind.count}{kind.element.intrinsic_name}"
