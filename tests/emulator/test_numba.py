"""Ordinary Numba kernels give right results and no false alarm."""

import math

import numpy as np
import pytest
import scipy.special
from numba import cuda, float32, int32

from nbops.emulator.execution import launch as launch_module
from tests.emulator.numba_kernels import launch

FULL = 0xFFFFFFFF
TABLE = np.arange(10, 20, dtype="float32")


@pytest.fixture(autouse=True, params=["blocks together", "block by block"])
def batching(request, monkeypatch):
    if request.param == "block by block":
        monkeypatch.setattr(launch_module, "BATCH_THREADS", 1)


@pytest.fixture
def random():
    return np.random.default_rng(0)


def tiled_matmul(a, b, c):
    left = cuda.shared.array((16, 16), float32)
    right = cuda.shared.array((16, 16), float32)
    column, row = cuda.grid(2)
    x, y = cuda.threadIdx.x, cuda.threadIdx.y
    total = float32(0)
    for start in range(0, a.shape[1], 16):
        left[y, x] = 0
        right[y, x] = 0
        if row < a.shape[0] and start + x < a.shape[1]:
            left[y, x] = a[row, start + x]
        if column < b.shape[1] and start + y < b.shape[0]:
            right[y, x] = b[start + y, column]
        cuda.syncthreads()
        for k in range(16):
            total += left[y, k] * right[k, x]
        cuda.syncthreads()
    if row < c.shape[0] and column < c.shape[1]:
        c[row, column] = total


def test_tiled_matmul_on_ragged_reversed_views(random):
    a = random.normal(size=(37, 100)).astype("float32")[::-1, ::2]
    b = random.normal(size=(50, 21)).astype("float32")
    c = np.full((37, 21), np.nan, "float32")
    launch(tiled_matmul, (2, 3), (16, 16), a, b, c)
    np.testing.assert_allclose(c, a.astype("float64") @ b, atol=1e-5)


def last_block_sums(x, partial, counter, out):
    sums = cuda.shared.array(96, int32)
    is_last = cuda.shared.array(1, int32)
    t = cuda.threadIdx.x
    sums[t] = 0
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        sums[t] += x[i]
    width = 64
    while width:
        cuda.syncthreads()
        if t < width and t + width < 96:
            sums[t] += sums[t + width]
        width //= 2
    if t == 0:
        partial[cuda.blockIdx.x] = sums[0]
        cuda.threadfence()
        is_last[0] = cuda.atomic.add(counter, 0, 1) == cuda.gridDim.x - 1
    cuda.syncthreads()
    if is_last[0] and t < cuda.gridDim.x:
        cuda.atomic.add(out, 0, partial[t])


def test_last_block_finishes_a_reduction(random):
    x = random.integers(-99, 99, 5000, "int32")
    partial, counter, out = (np.zeros(size, "int32") for size in (40, 1, 1))
    launch(last_block_sums, 40, 96, x, partial, counter, out)
    assert out[0] == x.sum()


def chained_scan(x, flags, totals):
    """Each block spins until the one before it has published its running total."""
    block = cuda.blockIdx.x
    if cuda.threadIdx.x == 0:
        while block > 0 and cuda.atomic.add(flags, block - 1, 0) == 0:
            pass
        totals[block] = x[block] + (totals[block - 1] if block else 0)
        cuda.threadfence()
        cuda.atomic.exch(flags, block, 1)


def test_blocks_wait_for_one_another():
    x, flags, totals = np.arange(6, dtype="int32"), np.zeros(6, "int32"), np.zeros(6, "int32")
    launch(chained_scan, 6, 32, x, flags, totals)
    np.testing.assert_array_equal(totals, x.cumsum())


def locked_increment(lock, total):
    while cuda.atomic.cas(lock, 0, 0, 1) != 0:
        pass
    total[0] += 1
    cuda.threadfence()
    cuda.atomic.exch(lock, 0, 0)


def test_a_lock_orders_lanes_warps_and_blocks():
    lock, total = np.zeros(1, "int32"), np.zeros(1, "int32")
    launch(locked_increment, 2, 40, lock, total)
    assert total[0] == 80


def histogram(x, bins, largest):
    local = cuda.shared.array(16, int32)
    t = cuda.threadIdx.x
    if t < 16:
        local[t] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        cuda.atomic.add(local, int(x[i] * 16), 1)
        cuda.atomic.max(largest, 0, x[i])
    cuda.syncthreads()
    if t < 16:
        cuda.atomic.add(bins, t, local[t])


def test_histogram(random):
    x, bins, largest = random.random(700), np.zeros(16, "float32"), np.zeros(1)
    launch(histogram, 3, 50, x, bins, largest)
    np.testing.assert_array_equal(bins, np.histogram(x, 16, (0, 1))[0])
    assert largest[0] == x.max()


def warp_primitives(x, out):
    i, lane = cuda.grid(1), cuda.laneid
    value = x[i]
    for distance in (1, 2, 4, 8, 16):
        below = cuda.shfl_up_sync(FULL, value, distance)
        if lane >= distance:
            value += below
    out[0, i] = value
    out[1, i] = cuda.shfl_sync(FULL, x[i], 3) + cuda.shfl_xor_sync(FULL, x[i], 5)
    out[2, i] = cuda.shfl_down_sync(FULL, x[i], 2)
    out[3, i] = cuda.popc(cuda.ballot_sync(FULL, x[i] > 4))
    out[4, i] = cuda.popc(cuda.match_any_sync(FULL, x[i]))
    out[5, i] = cuda.syncthreads_count(int32(x[i] > 4))
    if lane % 2:
        out[6, i] = cuda.all_sync(0xAAAAAAAA, lane % 2) + 2 * cuda.any_sync(0xAAAAAAAA, lane == 2)


def test_warp_primitives(random):
    x, out = random.integers(0, 9, 128, "int32"), np.zeros((7, 128), "int32")
    launch(warp_primitives, 2, 64, x, out)
    warps, lane = x.reshape(4, 32), np.arange(32)
    expected = [
        warps.cumsum(axis=1),
        warps[:, [3]] + warps[:, lane ^ 5],
        warps[:, np.where(lane < 30, lane + 2, lane)],
        (warps > 4).sum(axis=1).repeat(32),
        (warps[:, :, None] == warps[:, None]).sum(axis=2),
        (x > 4).reshape(2, 64).sum(axis=1).repeat(64),
        np.tile(lane % 2, 4),
    ]
    np.testing.assert_array_equal(out, [row.ravel() for row in expected])


def half_warp_exchange(x):
    staged = cuda.shared.array(0, int32)
    t = cuda.threadIdx.x
    if t % 32 < 16:
        staged[t] = x[cuda.grid(1)]
        cuda.syncwarp(0xFFFF)
        x[cuda.grid(1)] = staged[t ^ 1]


def test_part_of_a_warp_can_synchronise():
    x = np.arange(128, dtype="int32")
    expected = np.where(x % 32 < 16, x ^ 1, x)
    launch(half_warp_exchange, 2, 64, x, shared_bytes=256)
    np.testing.assert_array_equal(x, expected)


def same_value_everywhere(x, found):
    scale = cuda.shared.array(1, float32)
    scale[0] = 2
    i = cuda.grid(1)
    if i >= len(x):
        return
    x[i] *= scale[0]
    cuda.syncthreads()
    found[0] = 1


def test_equal_writes_and_early_exits_are_no_fault():
    x, found = np.ones(150, "float32"), np.zeros(1, "int32")
    launch(same_value_everywhere, 2, 128, x, found)
    assert (x == 2).all() and found[0] == 1


def sort_rows(x, out):
    table = cuda.const.array_like(TABLE)
    row = cuda.local.array(7, float32)
    i, j, k = cuda.grid(3)
    for n in range(7):
        value, place = x[i, j, k, n], n
        while place > 0 and row[place - 1] > value:
            row[place] = row[place - 1]
            place -= 1
        row[place] = value
    for n in range(7):
        out[i, j, k, n] = row[n] + table[i + j + k]


def test_local_and_constant_arrays_on_a_3d_grid(random):
    x = random.normal(size=(4, 3, 4, 7)).astype("float32")
    out = np.empty_like(x)
    launch(sort_rows, (2, 1, 2), (2, 3, 2), x, out)
    np.testing.assert_array_equal(out, np.sort(x) + TABLE[np.indices(x.shape[:3]).sum(0), None])


def library_calls(x, out):
    i = cuda.grid(1)
    v = x[i]
    out[0, i], out[1, i], out[2, i] = math.exp(v), math.log(abs(v)), math.sin(v * v * v * v * v * v)
    out[3, i], out[4, i], out[5, i] = math.tanh(v), math.erf(v), math.pow(abs(v), v)
    out[6, i], out[7, i], out[8, i] = (
        math.atan2(v, x[0]),
        math.sqrt(abs(v)),
        math.lgamma(abs(v) + 3),
    )
    out[9, i], out[10, i], out[11, i] = math.fmod(v, x[0]), math.floor(v), math.log1p(v * v)
    out[12, i], out[13, i], out[14, i] = math.cos(v), math.expm1(v), math.hypot(v, x[0])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_libdevice_is_as_accurate_as_on_a_gpu(random, dtype):
    """libdevice needs fused multiply-adds and directed rounding to keep to a few last places."""
    given = random.uniform(-20, 20, 64).astype(dtype)
    out = np.empty((15, 64), dtype)
    launch(library_calls, 2, 32, given, out)
    x, power = given.astype("float64"), given * given * given * given * given * given
    expected = [
        *(np.exp(x), np.log(abs(x)), np.sin(power.astype("float64"))),
        *(np.tanh(x), scipy.special.erf(x), abs(x) ** x),
        *(np.arctan2(x, x[0]), np.sqrt(abs(x)), scipy.special.gammaln(abs(x) + 3)),
        *(np.fmod(x, x[0]), np.floor(x), np.log1p(x * x)),
        *(np.cos(x), np.expm1(x), np.hypot(x, x[0])),
    ]
    np.testing.assert_allclose(out, expected, rtol=6 * np.finfo(dtype).eps)


def collatz(x, steps):
    i = cuda.grid(1)
    n, count = x[i], 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        count += 1
    steps[i] = count


def test_each_thread_leaves_a_loop_in_its_own_time():
    x = np.array([1, 2, 3, 6, 7, 27, 97, 871] * 6)
    steps = np.zeros_like(x)
    launch(collatz, 2, 24, x, steps)
    np.testing.assert_array_equal(steps, [0, 1, 7, 8, 16, 111, 118, 178] * 6)


def greet(x):
    if cuda.grid(1) % 32 == 1:
        print("thread", cuda.grid(1), x[0])


def test_print(capsys):
    launch(greet, 2, 32, np.array([1.5]))
    assert capsys.readouterr().out == "thread 1 1.500000\nthread 33 1.500000\n"
