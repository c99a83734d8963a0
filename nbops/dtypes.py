"""The table of element types, and NumPy's rules for combining them.

A new type is one row of ``TABLE``. Types that NumPy lacks load their package on first use, as
importing ml_dtypes takes longer than all the rest of start-up.
"""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    """The relative error that each kind of check allows."""

    elementwise: float  # between two correct kernels: sums in another order, or a few roundings
    known_answer: float  # of the largest value, on the search's exact scratch data
    benchmark: float  # of the norm, against float64
    training_step: float  # of the norm of a whole ResNet-50's gradient
    finite_differences: float


@dataclass(frozen=True)
class ElementType:
    name: str  # NumPy's
    size: int  # in bytes
    ptx: str  # as instructions spell it
    accumulator: str  # the type of sums, statistics and per-channel vectors
    tensor_core: str | None  # as mma and wgmma spell an operand; None if they cannot take it
    tolerance: Tolerance  # all 0 for an integer
    package: str = "numpy"
    difference_step: float | None = None  # gradcheck's; None if the type is too coarse for any

    @functools.cached_property
    def dtype(self) -> np.dtype:
        return np.dtype(getattr(importlib.import_module(self.package), self.name))

    @property
    def is_float(self) -> bool:
        return "float" in self.name


_EXACT = Tolerance(0, 0, 0, 0, 0)
_FLOAT8_SUMS = Tolerance(2e-3, 2**-9, 3e-3, 0, 0)  # tensor cores keep some 14 bits of them

# fmt: off
TABLE = {row.name: row for row in (
    ElementType("float16",  2, "f16",  "float32", "f16",  Tolerance(4e-3, 2**-8, 3e-3, 0.3, 2e-2)),
    ElementType("bfloat16", 2, "bf16", "float32", "bf16", Tolerance(3e-2, 2**-5, 2.4e-2, 0.7, 8e-2),
                package="ml_dtypes"),
    ElementType("float32",  4, "f32",  "float32", "tf32", Tolerance(1e-4, 1e-4, 1e-4, 2e-2, 1e-3),
                difference_step=2**-8),
    ElementType("float64",  8, "f64",  "float64", None, Tolerance(1e-10, 1e-11, 1e-12, 1e-8, 1e-5),
                difference_step=1e-6),
    ElementType("int8",     1, "s8",   "int32",   "s8",   _EXACT),
    ElementType("int32",    4, "s32",  "int32",   None,   _EXACT),
    ElementType("float8_e4m3fn", 1, "e4m3", "float32", "e4m3", _FLOAT8_SUMS, package="ml_dtypes"),
    ElementType("float8_e5m2",   1, "e5m2", "float32", "e5m2", _FLOAT8_SUMS, package="ml_dtypes"),
)}
# fmt: on
FLOATS = tuple(name for name, row in TABLE.items() if row.is_float and row.size > 1)
#: Only GEMM takes these, and nothing gives them.
FLOAT8S = tuple(name for name, row in TABLE.items() if row.is_float and row.size == 1)

BOOL = np.dtype(np.bool_)
INT8 = np.dtype(np.int8)
UINT8 = np.dtype(np.uint8)
INT32 = np.dtype(np.int32)
INT64 = np.dtype(np.int64)
FLOAT16 = np.dtype(np.float16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

NO_COMPLEX = "nbops has no complex numbers, so keep real and imaginary parts in two arrays"


@functools.cache
def element_type(dtype: np.dtype) -> ElementType:
    if dtype.name not in TABLE:
        raise TypeError(f"kernels compute in {', '.join(TABLE)}, not in {dtype}")
    return TABLE[dtype.name]


@functools.cache
def accumulator(dtype: np.dtype) -> np.dtype:
    return TABLE[element_type(dtype).accumulator].dtype


def name_of(given: Any) -> str:
    """Of a dtype as NumPy, PyTorch or a string gives it."""
    if isinstance(given, np.dtype) or (isinstance(given, type) and issubclass(given, np.generic)):
        return _text(np.dtype(given))
    return str(given).removeprefix("torch.")


@functools.cache  # as str takes NumPy microseconds
def _text(dtype: np.dtype) -> str:
    return next((name for name in FLOAT8S if dtype.names == (name,)), str(dtype))


@functools.cache
def for_cupy(dtype: np.dtype) -> np.dtype:
    """CuPy has no 8-bit floats. There one is a record of one byte, which bears the type's name."""
    return np.dtype([(dtype.name, UINT8)]) if dtype.name in FLOAT8S else dtype


def from_cupy(dtype: np.dtype) -> np.dtype:
    return TABLE[_text(dtype)].dtype if _text(dtype) in FLOAT8S else dtype


def is_float8(dtype: np.dtype) -> bool:
    return _text(dtype) in FLOAT8S


def as_dtype(given: Any) -> np.dtype:
    """A dtype that ops support: bool, any integer, or a float of the table."""
    dtype = TABLE[given].dtype if isinstance(given, str) and given in TABLE else np.dtype(given)
    if not (dtype.kind in "biu" or is_float(dtype)):
        advice = f"; {NO_COMPLEX}" if dtype.kind == "c" else ""
        raise TypeError(f"expected a bool, integer or floating-point dtype, got {dtype}{advice}")
    return dtype if dtype.isnative else dtype.newbyteorder("=")


@functools.cache
def is_float(dtype: np.dtype) -> bool:
    return dtype.name in FLOATS


@functools.cache
def is_bfloat16(dtype: np.dtype) -> bool:
    return dtype.name == "bfloat16"


@functools.cache
def wide(dtype: np.dtype) -> np.dtype:
    """The type to calculate in: float32 for the 16-bit floats."""
    return accumulator(dtype) if is_float(dtype) else dtype


def vector_dtype(dtype: np.dtype) -> np.dtype:
    """Of the per-channel vectors that kernels get with ``dtype`` data, and of their float work."""
    return accumulator(dtype) if is_float(dtype) else FLOAT32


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
