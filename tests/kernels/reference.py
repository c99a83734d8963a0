"""PyTorch in float64, on NHWC NumPy arrays, and awkward ways to store an array."""

import numpy as np
import pytest
import torch
from torch.nn import functional

from nbops.dtypes import FLOAT16, FLOAT32, FLOAT64, accumulator, as_dtype
from nbops.kernels import SavedBatchNorm
from nbops.runtime.devices import CPU, get_device

EPS = 1e-5
BFLOAT16 = as_dtype("bfloat16")
FLOATS = (FLOAT16, BFLOAT16, FLOAT32, FLOAT64)
# Of the largest error, as a share of the largest value: a few roundings of the type.
TOLERANCE = {FLOAT16: 2e-3, BFLOAT16: 1.6e-2, FLOAT32: 1e-5, FLOAT64: 1e-13}

# Both GPU paths have the same loop for float32 and float64, and float16 is tested on both.
ON_MMA, ON_WGMMA = pytest.mark.quick_on("mma"), pytest.mark.quick_on("wgmma")
each_float = pytest.mark.parametrize(
    "element",
    [
        pytest.param(BFLOAT16, marks=ON_WGMMA),
        *(pytest.param(dtype, marks=ON_MMA) for dtype in (FLOAT16, FLOAT32, FLOAT64)),
    ],
    ids=str,
)


def normal(rng, shape, dtype):
    return rng.standard_normal(shape).astype(dtype)


def wide(array, requires_grad=False):
    return torch.tensor(CPU.to_numpy(array).astype(np.float64), requires_grad=requires_grad)


def assert_close(actual, expected, dtype, precision=None):
    """``actual`` has ``dtype``, and is as right as arithmetic on ``precision`` data can be."""
    expected = expected.detach().numpy() if torch.is_tensor(expected) else np.asarray(expected)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    bound = TOLERANCE[np.dtype(dtype if precision is None else precision)]
    bound *= np.abs(expected[np.isfinite(expected)]).max(initial=0)
    found = CPU.to_numpy(actual).astype(np.float64)
    np.testing.assert_allclose(found, expected, rtol=0, atol=bound)


def conv2d(x, weight, stride=1, padding=0, dilation=1, groups=1):
    (top, bottom), (left, right) = ((padding,) * 2,) * 2 if isinstance(padding, int) else padding
    padded = functional.pad(x.permute(0, 3, 1, 2), (left, right, top, bottom))
    return functional.conv2d(padded, weight, None, stride, 0, dilation, groups).permute(0, 2, 3, 1)


def batch_norm(x, gamma, beta, running=(None, None), momentum=0.1):
    y = functional.batch_norm(x.permute(0, 3, 1, 2), *running, gamma, beta, True, momentum, EPS)
    return y.permute(0, 2, 3, 1)


def saved_batch_norm(x, gamma, beta):
    exact = x.astype(np.float64)
    mean, inv_std = exact.mean((0, 1, 2)), (exact.var((0, 1, 2)) + EPS) ** -0.5
    vectors = (np.asarray(v, accumulator(x.dtype)) for v in (mean, inv_std, gamma, beta))
    return SavedBatchNorm(x, *vectors)


def random_batch_norm(rng, shape, dtype):
    """Channels of unlike means and spreads; about half of the gammas are negative."""
    channels = shape[-1]
    x = rng.standard_normal(shape) * rng.uniform(0.5, 2, channels) + rng.normal(size=channels)
    return saved_batch_norm(x.astype(dtype), *rng.standard_normal((2, channels)))


def _poison(shape, dtype):
    return np.full(shape, 77 if dtype.kind == "i" else np.nan, dtype)


def fenced(array):
    """Dense, but one element off any alignment, with NaN just before and just after."""
    view = _poison(array.size + 33, array.dtype)[1:-32].reshape(array.shape)
    view[...] = array
    return view


def gapped(array):
    """Every second element on each axis, with NaN between."""
    view = _poison([2 * size for size in array.shape], array.dtype)[(np.s_[::2],) * array.ndim]
    view[...] = array
    return view


def reversed_strides(array):
    return np.flip(np.flip(array).copy())


def read_only(array):
    return np.frombuffer(array.tobytes(), array.dtype).reshape(array.shape)


def misaligned(array):
    """At an odd address."""
    memory = bytearray(b"\0" + array.tobytes())
    return np.frombuffer(memory, array.dtype, offset=1).reshape(array.shape)


STORAGES = [fenced, gapped, reversed_strides, read_only, misaligned, np.asfortranarray]


def placed(array, device):
    """On a GPU, a view with the same strides and alignment, among the same neighbours.

    A kernel that is handed the NumPy array would get a dense, aligned copy.
    """
    if not device.startswith("cuda"):
        return array
    cupy, whole = get_device(device).xp, array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    memory = cupy.empty(whole.nbytes + 16, np.uint8)[whole.ctypes.data % 16 :][: whole.nbytes]
    memory.set(whole.ravel("K").view(np.uint8))
    first = memory.data + (array.ctypes.data - whole.ctypes.data)
    return cupy.ndarray(array.shape, array.dtype, first, array.strides)
