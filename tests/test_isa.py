"""The public building blocks, from plain numba.cuda kernels."""

import math

import ml_dtypes
import numpy as np
import pytest
from numba import cuda, float32
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops import isa
from nbops.errors import CompileError


@cuda.jit(device=True)
def twice(number):
    return 2 * number


def counting(loop):
    def count(x, out):
        held = cuda.local.array((3, 4), np.float64)
        weights = (1.0, 10.0, 100.0)
        for i in loop(3):
            for j in loop(3, -1, -1):
                held[i, j] = x[i - 2] * weights[i] + math.sqrt(j) + (j - 2) // 2 + i / 4 + 2**j
        for k in loop(1, 12, 2):
            if k == 3:
                continue
            out[k] = held[k // 4, k % 4] + twice(k) + max(k, 4.5) + float32(-k) + x[k:].size
            if k > 8:
                break
        for k in loop(x.size - 10):
            out[0] += k

    return count


def test_the_counter_of_static_range_is_an_ordinary_integer(device):
    x, found, expected = np.arange(14.0), np.zeros(12), np.zeros(12)
    nbops.kernel(counting(isa.static_range))[1, 1](x, found)
    nbops.kernel(counting(range))[1, 1](x, expected)
    assert np.count_nonzero(expected) == 5
    assert_allclose(found, expected, rtol=1e-15)


def test_static_range_unrolls_what_range_does_not():
    def series(loop):
        def add_up(x):
            terms = cuda.local.array(96, float32)
            for i in loop(96):
                terms[i] = math.erf(x[i]) / math.log(x[i])
            for i in loop(96):
                x[i] = terms[95 - i]

        return nbops.kernel(add_up)[1, 1].inspect(np.full(96, 2, np.float32)).ptx

    assert "st.local" in series(range)
    assert "st.local" not in series(isa.static_range)


def tile_product(element, total):
    """One warp's 16 x 16 piece of a @ b.T, over any depth, with rows past the end as zeros."""
    chunk = 16 // np.dtype(element).itemsize
    depth = 2 * chunk
    stored = np.uint16 if element is ml_dtypes.bfloat16 else element  # Numba shares no bfloat16

    @nbops.kernel
    def product(a, b, c):
        tiles = cuda.shared.array((2, 16, depth), stored, alignment=16)
        sums = cuda.local.array((2, 4), total)
        for i in isa.static_range(8):
            sums[i // 4, i % 4] = 0
        lane = cuda.laneid
        row, column = lane % 16, lane // 16 * chunk
        for start in range(0, a.shape[1], depth):
            isa.cp_async(tiles, (0, row, column), a, (row, start + column), valid=row < len(a))
            isa.cp_async(tiles[1], (row, column), b, (row, start + column))
            isa.cp_async_commit()
            isa.cp_async_wait(0)
            cuda.syncwarp()
            left = isa.ldmatrix(tiles, (0, row, column))
            right = isa.ldmatrix(tiles[1], (row, column))
            for half in isa.static_range(2):
                isa.mma(sums[half], left, (right[half], right[half + 2]), a.dtype)
            cuda.syncwarp()
        for half in isa.static_range(2):
            for i in isa.static_range(4):
                c[lane // 4 + i // 2 * 8, half * 8 + lane % 4 * 2 + i % 2] = sums[half, i]

    return product


@pytest.mark.parametrize("element", [np.float16, ml_dtypes.bfloat16, np.float32, np.int8])
def test_a_tensor_core_product(device, element):
    total = np.int32 if element is np.int8 else np.float32
    a, b = np.random.default_rng(0).integers(-9, 9, (2, 16, 96))
    c = np.full((16, 16), -1, total)
    product = tile_product(element, total)
    arrays = a[:13].astype(element), b.astype(element), c
    product[1, 32](*arrays)
    a[13:] = 0
    assert_array_equal(c, a @ b.T)
    assert product.inspect(*arrays).local_bytes == 0


def test_a_transposing_load(device):
    @nbops.kernel
    def load(x, words):
        tile = cuda.shared.array((32, 8), np.uint16, alignment=16)
        for i in range(8):
            tile[cuda.laneid, i] = x[cuda.laneid, i]
        cuda.syncwarp()
        for j, word in enumerate(isa.ldmatrix(tile, (cuda.laneid, 0), transpose=True)):
            words[j, cuda.laneid] = word

    x, words = np.arange(256, dtype=np.uint16).reshape(32, 8), np.zeros((4, 32), np.uint32)
    load[1, 32](x, words)
    assert_array_equal(words.view(np.uint16).reshape(4, 8, 8), x.reshape(4, 8, 8).swapaxes(1, 2))


WORDS = (np.uint32(0),) * 4
MISTAKES = {
    "an integer for each axis": lambda x: isa.cp_async(x, (0, 0), x, 0),
    "known at compile time": lambda x: isa.cp_async_wait(x.size),
    "only 16-bit": lambda x: isa.ldmatrix(x, 0, True),
    "b as a tuple of 2": lambda x: isa.mma(x, WORDS, WORDS, np.float16),
    "array of 4 int32": lambda x: isa.mma(x, WORDS, WORDS[:2], np.int8),
    "dtype is float16": lambda x: isa.mma(x, WORDS, WORDS[:2], np.float64),
}


@pytest.mark.parametrize("words", MISTAKES)
def test_a_misused_instruction_says_why(words):
    with pytest.raises(CompileError, match=words):
        nbops.kernel(MISTAKES[words], "emulator")[1, 32](np.zeros(4, np.float32))
