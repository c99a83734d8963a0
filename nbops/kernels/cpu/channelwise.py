"""Batch norm and max pooling of float32 and float64 channels-last arrays, on the thread pool.

The loops are in ``channel_loops``. Tasks depend on the shapes alone, so results do not change with
the number of threads.
"""

import functools
from collections.abc import Callable

import numpy as np

from nbops.dtypes import FLOAT64
from nbops.kernels.cpu.host.matrices import dense
from nbops.kernels.cpu.host.planning import ELEMENTS_PER_TASK
from nbops.kernels.cpu.native import channel_loops
from nbops.kernels.cpu.native_conv import NativeConv
from nbops.kernels.cpu.operands import ChannelMoments, norm_gradients
from nbops.kernels.geometry import Padding, Shape4
from nbops.runtime.cpu import cpu_jit, host_memory, threads

Pair = tuple[int, int]

_ELEMENTS_IN_CACHE = 1 << 16  # for a task that reads its rows twice


def statistics(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The mean and the biased variance of each column."""
    x = dense(x)
    blocks = _blocks(len(x), x.shape[1], _ELEMENTS_IN_CACHE)
    parts = np.zeros((len(blocks), 2, x.shape[1]), FLOAT64)
    _run("moments", [(x[rows], parts[i], *x[rows].shape) for i, rows in enumerate(blocks)])
    sizes = np.array([rows.stop - rows.start for rows in blocks])
    _, mean, squared_deviations = ChannelMoments.merged(sizes, parts[:, 0], parts[:, 1])
    return mean.astype(x.dtype), (squared_deviations / len(x)).astype(x.dtype)


def normalise(x: np.ndarray, mean: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
    """Compute ``(x - mean) * scale + bias``."""
    x, y = dense(x), host_memory.empty(x.shape, x.dtype)
    vectors = np.array([mean, scale, bias], x.dtype)
    _run("normalise", [(x[rows], vectors, y[rows], *x[rows].shape) for rows in _blocks(*x.shape)])
    return y


def batch_norm_backward(
    dy: np.ndarray, x: np.ndarray, mean: np.ndarray, inv_std: np.ndarray, gamma: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """dx, dgamma and dbeta in training mode."""
    dy, x, mean, blocks = dense(dy), dense(x), dense(mean), _blocks(*x.shape)
    parts = np.zeros((len(blocks), 2, x.shape[1]), FLOAT64)
    calls = [(dy[rows], x[rows], mean, parts[i], *x[rows].shape) for i, rows in enumerate(blocks)]
    _run("gradient_sums", calls)
    dx, dgamma, dbeta = norm_gradients(dy, x, mean, inv_std, gamma * inv_std, parts.sum(0))
    return NativeConv.evaluate(dx, None), dgamma, dbeta


def max_pool(
    x: np.ndarray, shape: Shape4, size: Pair, stride: Pair, padding: Padding
) -> list[np.ndarray]:
    """Return the maxima, of the given shape, and the tap of the window that each came from."""
    x, y, won = dense(x), host_memory.empty(shape, x.dtype), np.empty(shape, np.uint8)
    _pool("max_pool", x, y, won, size, stride, padding)
    return [y, won]


def max_unpool(
    dy: np.ndarray, won: np.ndarray, shape: Shape4, size: Pair, stride: Pair, padding: Padding
) -> np.ndarray:
    dx = host_memory.empty(shape, dy.dtype)
    _pool("max_unpool", dx, dense(dy), dense(won), size, stride, padding)
    return dx


def _pool(
    name: str,
    large: np.ndarray,
    small: np.ndarray,
    won: np.ndarray,
    size: Pair,
    stride: Pair,
    padding: Padding,
) -> None:
    (top, _), (left, _) = padding
    sizes = np.array([*large.shape[1:], *small.shape[1:3], *size, *stride, top, left], np.int64)
    blocks = _blocks(len(large), large[0].size)
    _run(name, [(large[at], small[at], won[at], sizes, at.stop - at.start) for at in blocks])


def _blocks(count: int, elements_each: int, elements: int = ELEMENTS_PER_TASK) -> list[slice]:
    step = max(elements // max(elements_each, 1), 1)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def _run(name: str, calls: list[tuple[np.ndarray | int, ...]]) -> None:
    """Call a loop with each tuple of dense arrays and whole numbers."""
    types = tuple("int64" if isinstance(x, int) else f"{x.dtype}*" for x in calls[0])
    loop = _compiled(name, types)
    addressed = [
        [x if isinstance(x, int) else host_memory.address(x) for x in call] for call in calls
    ]
    threads.run(lambda arguments: loop(*arguments), addressed)


@functools.cache
def _compiled(name: str, types: tuple[str, ...]) -> Callable[..., None]:
    return cpu_jit.load(["channelwise", name], types, lambda: getattr(channel_loops, name))
