"""The tiles of nbops.isa, against NumPy in float64."""

import math

import ml_dtypes
import numpy as np
import pytest
import scipy.special
from numba import cuda

import nbops
from nbops import isa
from nbops.emulator import KernelFault
from nbops.errors import CompileError

BFLOAT16 = ml_dtypes.bfloat16
sweep = pytest.mark.sweep
on_gpus = pytest.mark.parametrize("device", ["emulator", "cuda"])


def normal(rng, shape, dtype=np.float16):
    return rng.standard_normal(shape).astype(dtype)


def window(array, corner, shape):
    padded = np.pad(array.astype(float), 256)
    return padded[tuple(slice(256 + at, 256 + at + n) for at, n in zip(corner, shape, strict=True))]


@on_gpus
@pytest.mark.parametrize(
    "source, target, columns, threads",
    [
        (np.float16, np.float32, 16, 32),
        (np.float32, BFLOAT16, 48, 128),
        (np.int32, np.int32, 32, 96),
        pytest.param(BFLOAT16, np.float16, 128, 256, marks=sweep),
    ],
)
def test_loads_and_stores_stop_at_every_edge(rng, device, source, target, columns, threads):
    @nbops.kernel(device=device)
    def move(x, y, top, left):
        if cuda.threadIdx.x < 64 or threads != 96:
            isa.store(y, isa.load(x, (top, left), (128, columns)), (left, top))

    x = (9 * rng.standard_normal((37, 56))).astype(source)[:, 8:48]
    for top, left in ((0, 0), (-8, 16), (24, -8)):
        whole = np.full((150, 64), 7, target)
        move[1, threads](x, whole[:141, :56], top, left)
        expected = np.full((662, 576), 7, target)
        expected[256 + left :, 256 + top :][:128, :columns] = window(x, (top, left), (128, columns))
        expected = expected[256:406, 256:320]
        expected[141:] = expected[:, 56:] = 7
        assert (whole == expected).all()


@on_gpus
@pytest.mark.parametrize(
    "columns", [16, 96, *(pytest.param(n, marks=sweep) for n in (32, 64, 256))]
)
def test_shared_tiles_keep_their_elements_with_no_conflict(rng, device, columns):
    @nbops.kernel(device=device)
    def through_shared(x, doubled, transposed):
        tile = isa.shared_tile((32, columns), np.float16)
        isa.copy(tile, x)
        isa.cp_async_commit()
        isa.cp_async_wait(0)
        cuda.syncthreads()
        held = isa.load(tile)
        isa.store(transposed, isa.load(tile.T))
        cuda.syncthreads()
        isa.store(tile, held * 2)
        cuda.syncthreads()
        isa.store(doubled, tile)

    x = normal(rng, (24, columns - 8))
    results = np.full_like(x, np.nan), np.full(x.T.shape, np.nan, x.dtype)
    through_shared[1, 32](x, *results)
    assert (results[0] == 2 * x).all() and (results[1] == x.T).all()
    assert "bank conflict" not in {
        each.kind for each in through_shared.inspect(x, *results).findings
    }


@pytest.mark.parametrize(
    "device, wgmma, dtype",
    [
        ("emulator", False, np.float16),
        ("emulator:sm_90", True, BFLOAT16),
        pytest.param("emulator", False, BFLOAT16, marks=sweep),
        pytest.param("emulator:sm_90", True, np.float16, marks=sweep),
        ("cuda", False, np.float16),
    ],
)
@pytest.mark.parametrize(
    "side", [32, pytest.param(128, marks=sweep), pytest.param(48, marks=sweep)]
)
def test_products_of_every_kind_of_operand(rng, device, wgmma, dtype, side):
    product = isa.wgmma if wgmma else isa.dot

    @nbops.kernel(device=device)
    def multiply(a, b, c):
        left, flipped = isa.shared_tile((128, side), dtype), isa.shared_tile((side, 128), dtype)
        right = isa.shared_tile((side, side), dtype)
        held = isa.load(a, (0, 0), (128, side))
        isa.store(left, held)
        isa.copy(right, b)
        isa.copy(flipped, a)
        isa.cp_async_commit()
        isa.cp_async_wait(0)
        cuda.syncthreads()
        isa.store(c[0], product(held, right))
        isa.store(c[1], product(left, right.T, isa.full((128, side), 1.0)))
        isa.store(c[2], product(flipped.T, right))

    a, b = normal(rng, (128, 128), dtype), normal(rng, (side, side), dtype)
    c = np.full((3, 128, side), np.nan, np.float32)
    multiply[1, 128](a, b, c)
    a, b = a.astype(float), b.astype(float)
    np.testing.assert_allclose(
        c, [a[:, :side] @ b, a[:, :side] @ b.T + 1, a[:side].T @ b], atol=1e-4
    )


@on_gpus
def test_arithmetic_broadcasts_as_numpy_does(rng, device):
    @nbops.kernel(device=device)
    def compute(x, by_row, by_column, number, y, totals):
        a, (i, j) = isa.load(x, (0, 0), (32, 16)), isa.indices((32, 16))
        u, v = isa.load(by_row, 0, (32, 1)), isa.load(by_column, 0, (1, 16))
        isa.store(y[0], (a + u) * v - number / (2 + abs(a)))
        isa.store(y[1], isa.where((i > j) & ~(a < 0) | (j == 3), max(a, u), -min(v, 0.5)))
        isa.store(y[2], math.exp(a) + math.exp2(u) + math.tanh(a) * math.erf(v) + math.sin(a))
        isa.store(y[3], math.log(abs(a)) + math.log2(i + 1) + math.sqrt(j) + math.cos(a))
        isa.store(y[4], (a * 4).astype(np.int32) * i + a.astype(np.float16))
        isa.store(totals[0], a.max(axis=1))
        isa.store(totals[1], a.min(axis=-1))
        isa.store(totals[2], a.sum(axis=1) + (a > 0).sum(axis=1))
        isa.store(totals[3], v)

    x, by_row, by_column = normal(rng, (32, 16), "f4"), normal(rng, 64, "f4")[::2], normal(rng, 16)
    y, totals = np.full((5, 32, 16), np.nan, np.float32), np.zeros((4, 32), np.float32)
    compute[1, 64](x, by_row, by_column, 1.5, y, totals)
    a, u, v = x.astype(float), by_row[:, None].astype(float), by_column.astype(float)
    i, j = np.indices(a.shape)
    expected = [
        (a + u) * v - 1.5 / (2 + abs(a)),
        np.where((i > j) & ~(a < 0) | (j == 3), np.maximum(a, u), -np.minimum(v, 0.5)),
        np.exp(a) + np.exp2(u) + np.tanh(a) * scipy.special.erf(v) + np.sin(a),
        np.log(abs(a)) + np.log2(i + 1) + np.sqrt(j) + np.cos(a),
        np.trunc(a * 4) * i + x.astype(np.float16),
    ]
    np.testing.assert_allclose(y, expected, rtol=1e-5, atol=1e-5)
    reduced = [a.max(1), a.min(1), a.sum(1) + (a > 0).sum(1), np.pad(v, (0, 16))]
    np.testing.assert_allclose(totals, reduced, atol=1e-5)


@pytest.mark.parametrize("columns", [16, 128])
def test_tma_copies_a_window_of_a_strided_array(rng, columns):
    @nbops.kernel(device="emulator:sm_90")
    def move(x, y):
        tile, landed = isa.shared_tile((64, columns), np.float16), isa.mbarriers(1, 1)
        if cuda.threadIdx.x == 0:
            isa.tma_load(tile, x, (1, 5, 8), landed[0])
        landed[0].wait()
        held = isa.load(tile)
        cuda.syncthreads()
        isa.store(tile, held + 1)
        isa.tma_store(y, tile, (0, 0))

    x, y = normal(rng, (3, 80, 104))[:, ::2, :91], np.zeros((70, 120), np.float16)
    move[1, 128](isa.tensor_map(x), isa.tensor_map(y))
    expected = window(window(x[1], (5, 8), (64, columns)) + 1, (0, 0), y.shape)
    assert (y == expected.astype(np.float16)).all()


MISTAKES = {
    "cannot be multiplied": lambda x, s: isa.dot(isa.load(x, (0, 0), (32, 16)), s),
    "float32.* cannot be multiplied": lambda x, s: isa.dot(isa.full((32, 32), 0.0), s),
    "sums are a": lambda x, s: isa.dot(s, s, isa.full((32, 16), 0.0)),
    "do not broadcast": lambda x, s: isa.full((32, 16), 0.0) + isa.full((32, 32), 0.0),
    "multiple of 32": lambda x, s: isa.full((48, 16), 0.0),
    "positive constants": lambda x, s: isa.full((x.shape[0], 16), 0.0),
    "only along its rows": lambda x, s: isa.load(s).sum(axis=0),
    "needs a 2-D array": lambda x, s: isa.copy(s, x[0]),
    "cannot convert": lambda x, s: isa.copy(isa.shared_tile((16, 16), BFLOAT16), x),
    "float16 or bfloat16": lambda x, s: isa.shared_tile((16, 16), np.float32),
    "only a ring": lambda x, s: s[0],
    "needs sm_90": lambda x, s: isa.wgmma(s, s),
    "missing a required argument": lambda x, s: isa.dot(s),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_an_error_at_its_line(message):
    mistake = cuda.jit(MISTAKES[message], device=True)

    @nbops.kernel(device="emulator")
    def wrong(x):
        mistake(x, isa.shared_tile((32, 32), np.float16))

    with pytest.raises(CompileError, match=message) as raised:
        wrong[1, 64](np.zeros((32, 32), np.float16))
    assert f"test_tiles.py:{MISTAKES[message].__code__.co_firstlineno}" in str(raised.value)


@nbops.kernel(device="emulator")
def doubled(x, left):
    isa.store(x, isa.load(x, (0, left), (16, 16)) * 2, (0, 0))


@pytest.mark.parametrize("view", [np.s_[:, 1:17], np.s_[:, :12], np.s_[:, ::2]])
def test_a_misaligned_array_is_a_fault_that_says_so(view):
    with pytest.raises(KernelFault, match="multiples of 16 bytes") as raised:
        doubled[1, 32](np.zeros((16, 32), np.float16)[view], 0)
    assert "isa.store(x, isa.load" in str(raised.value)


def test_a_misaligned_corner_is_a_fault():
    with pytest.raises(KernelFault, match="align"):
        doubled[1, 32](np.zeros((16, 32), np.float16), 3)


def test_a_block_of_two_axes_is_refused():
    with pytest.raises(CompileError, match="1-D block"):
        doubled[1, (32, 2)](np.zeros((16, 32), np.float16), 0)


def test_a_missing_barrier_is_a_race():
    @nbops.kernel(device="emulator")
    def racy(x):
        tile = isa.shared_tile((32, 32), np.float16)
        isa.store(tile, isa.load(x, (0, 0), (32, 32)))
        isa.store(x, isa.load(tile.T))

    with pytest.raises(KernelFault, match=r"race|uninit"):
        racy[1, 64](np.zeros((32, 32), np.float16))


def test_mma_refuses_an_array_of_two_sums():
    @nbops.kernel(device="emulator")
    def short(y):
        sums, word = cuda.local.array(2, np.float32), np.int32(0)
        sums[0] = sums[1] = 0
        isa.mma(sums, (word, word, word, word), (word, word), np.float16)
        y[0] = sums[0]

    with pytest.raises(KernelFault, match="4"):
        short[1, 32](np.zeros(1, np.float32))
