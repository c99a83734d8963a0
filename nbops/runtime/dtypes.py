"""The element types that kernels handle, and the types they accumulate in."""

import ml_dtypes
import numpy as np

FLOAT16 = np.dtype(np.float16)
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)
INT8 = np.dtype(np.int8)
INT32 = np.dtype(np.int32)

HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)


def accumulator(dtype: np.dtype) -> np.dtype:
    """The type of sums, statistics and per-channel vectors over ``dtype`` data."""
    if dtype in HALVES:
        return FLOAT32
    return INT32 if dtype == INT8 else dtype
