"""The native kernels at random sizes and blocks. The tests one folder up run on them too."""

import ctypes
import mmap
import os
import subprocess
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT16, FLOAT32, FLOAT64
from nbops.kernels.cpu import blocking, native_conv
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.host import planning
from nbops.runtime.cpu import host_memory, scheduler
from tests.kernels.reference import BFLOAT16, assert_close, normal, wide
from tests.kernels.test_conv import check_all_three
from tests.kernels.test_fused_backward import MODES, Unit
from tests.kernels.test_fused_forward import check_add_relu, check_conv_bn

pytestmark = pytest.mark.skipif(os.name != "posix", reason="guard pages need mprotect")


def at_a_cliff(array, last=True):
    """A copy whose last byte, or first, borders on a page that ends the process if touched."""
    page = mmap.PAGESIZE
    room = -(-array.nbytes // page) * page
    memory = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for guard in (memory.ctypes.data, memory.ctypes.data + page + room):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(page), 0) == 0
    start = page + room - array.nbytes if last else page
    order = "C" if array.flags.c_contiguous else "F"
    copy = np.ndarray(array.shape, array.dtype, memory, start, order=order)
    copy[...] = array
    return copy


@pytest.fixture
def case(request, force_native, monkeypatch, large_pool):
    """Random blocks and thread count, with guard pages around outputs and poisoned scratch."""
    rng = np.random.default_rng(request.param)
    rows, columns, depth = (int(size) for size in rng.choice([1, 20, 50, 100, 300], 3))
    force_native(CpuConfig(["tiled", "winograd"][request.param % 2], rows, columns, depth))
    held = []

    def scratch(size):
        held.append(at_a_cliff(np.full(size, 0xFF, np.uint8)))
        return held[-1].ctypes.data

    monkeypatch.setattr(scheduler, "scratch", scratch)
    monkeypatch.setattr(native_conv, "blas_conv", None)  # which would hide a NaN of Winograd's own
    monkeypatch.setattr(
        host_memory, "empty", lambda *kind: at_a_cliff(np.full(kind[0], np.nan, kind[1]))
    )
    with nbops.flags_guard({"num_threads": int(rng.integers(1, 6))}):
        dtype = (FLOAT32, FLOAT16, FLOAT32, BFLOAT16, FLOAT64)[request.param % 5]
        yield rng, dtype, lambda array: at_a_cliff(array, last=request.param % 3 > 0)


def random_cases(count):
    return pytest.mark.parametrize("case", range(count), indirect=True)


def random_conv(rng):
    """An input shape, a filter's side and options; half of them suit Winograd."""
    padding = tuple(map(tuple, rng.integers(0, 4, (2, 2)).tolist()))
    shape = tuple(rng.integers([1, 7, 7, 1], [4, 13, 13, 70]).tolist())
    if rng.random() < 0.5:
        return shape, 3, {"padding": padding}
    stride, dilation = map(tuple, rng.integers(1, [[5], [3]], (2, 2)).tolist())
    options = {"stride": stride, "padding": padding, "dilation": dilation}
    return shape, int(rng.integers(1, 5)), options


@random_cases(40)
def test_gemm(case):
    rng, dtype, store = case
    m, n, k = rng.choice([1, 5, 6, 17, 48, 96, 131, 300], 3)
    a, b = (normal(rng, shape, dtype).copy(rng.choice(["C", "F"])) for shape in ((m, k), (k, n)))
    rows, columns, bias = (normal(rng, size, dtype) for size in (m, n, n))
    assert_close(kernels.gemm(store(a), store(b)), wide(a) @ wide(b), dtype)
    scales = {"scale_a": store(rows), "scale_b": store(columns)}
    result = kernels.gemm(store(a), store(b), store(bias), activation="gelu", **scales)
    expected = wide(a) @ wide(b) * wide(rows)[:, None] * wide(columns) + wide(bias)
    assert_close(result, torch.nn.functional.gelu(expected), dtype)


@random_cases(60)
def test_convolutions(case):
    rng, dtype, store = case
    shape, taps, options = random_conv(rng)
    weight_shape = (int(rng.integers(1, 70)), shape[-1], taps, taps)
    check_all_three(rng, (shape, weight_shape, options), dtype, "cpu", store)


@random_cases(40)
def test_fused_kernels(case):
    rng, dtype, store = case
    shape, taps, options = random_conv(rng)
    mode = rng.choice(MODES)
    unit = Unit(rng, dtype, mode, rng.random() < 0.5, shape, taps, **options)
    unit.check(unit.run("cpu", store))
    check_add_relu(rng, dtype, "cpu", shape, mode, store)
    check_conv_bn(rng, dtype, "cpu", (2, *shape[1:]), taps, ("scale", "bias"), store, **options)


@pytest.mark.parametrize("order", ["C", "F"])
def test_threads_that_share_a_task_change_no_bit(rng, large_pool, monkeypatch, order):
    """Two tasks of many steps, so most threads can only help."""
    a, b = normal(rng, (701, 650), FLOAT32).copy(order), normal(rng, (650, 300), FLOAT32)
    bias, out = normal(rng, 300, FLOAT32), np.empty((701, 300), FLOAT32)
    plan = planning.plan
    monkeypatch.setattr(planning, "plan", lambda *problem: plan(*problem[:-1], 1))

    def multiply(threads):
        out[...] = np.nan
        with nbops.flags_guard({"num_threads": threads}):
            return kernels.gemm(a, b, bias, activation="relu", out=out, config=CpuConfig(depth=64))

    alone = multiply(1).copy()
    assert_close(alone, (wide(a) @ wide(b) + wide(bias)).relu(), FLOAT32)
    for threads in [3, 6] * 10:
        np.testing.assert_array_equal(multiply(threads), alone)


def test_a_kept_launch_reads_each_calls_own_arrays(rng):
    config, square = CpuConfig(), normal(rng, (20, 20), FLOAT32)
    assert_close(kernels.gemm(square, square, config=config), wide(square) @ wide(square), FLOAT32)
    for _ in range(2):
        a, b = normal(rng, (2, 20, 20), FLOAT32)
        vector = normal(rng, 40, FLOAT32)[::2]
        product = wide(a) @ wide(b)
        for options, expected in [
            ({}, product),
            ({"bias": vector}, product + wide(vector)),
            ({"scale_a": vector}, product * wide(vector)[:, None]),
            ({"scale_b": vector}, product * wide(vector)),
        ]:
            assert_close(kernels.gemm(a, b, config=config, **options), expected, FLOAT32)
        assert_close(
            kernels.gemm(a.T, b[::-1], config=config), wide(a).T @ wide(b).flip(0), FLOAT32
        )


@pytest.mark.parametrize("config", [None, CpuConfig()], ids=str)
def test_a_plan_keeps_no_array_and_heeds_alignment(rng, config):
    a, b, out = (normal(rng, (2, 20, 20), FLOAT32) for _ in range(3))
    expected = wide(a) @ wide(b)
    for _ in range(2):
        kernels.gemm(a, b, out=out, config=config)
    shifted = np.ndarray(out.shape, FLOAT32, np.zeros(out.nbytes + 1, np.uint8), 1)
    assert_close(kernels.gemm(a, b, out=shifted, config=config), expected, FLOAT32)
    for _ in range(2):
        assert_close(kernels.gemm(a.mT, b, config=config), wide(a).mT @ wide(b), FLOAT32)
    unaligned = np.ndarray(a.shape, FLOAT32, np.zeros(a.nbytes + 1, np.uint8), 1)
    unaligned[...] = a
    assert_close(kernels.gemm(unaligned.mT, b, config=config), wide(a).mT @ wide(b), FLOAT32)
    references = list(map(weakref.ref, (a, b, out)))
    del a, b, out
    assert not any(reference() is not None for reference in references)


def test_gelu_is_right_everywhere():
    x = np.append(np.linspace(-9, 9, 2001), [-800, 800, 1e30, np.nan]).astype(FLOAT32)[:, None]
    result = kernels.gemm(x, np.ones((1, 1), FLOAT32), activation="gelu", config=CpuConfig())
    np.testing.assert_allclose(result, torch.nn.functional.gelu(wide(x)), rtol=2e-7, atol=1e-6)


def test_a_users_activation_on_a_large_result(rng):
    a, b = normal(rng, (1024, 1), FLOAT32), normal(rng, (1, 1024), FLOAT32)
    expected = torch.nn.functional.leaky_relu(wide(a) @ wide(b), 0.25)
    assert_close(kernels.gemm(a, b, activation=lambda x: max(x, x / 4)), expected, FLOAT32)
    slopes = {True: 1, False: 0.25}  # which Numba cannot compile
    assert_close(kernels.gemm(a, b, activation=lambda x: x * slopes[x > 0]), expected, FLOAT32)
    unhashable = type("Leaky", (), {"__call__": lambda _, x: max(x, x / 4), "__hash__": None})()
    assert_close(kernels.gemm(a, b, activation=unhashable), expected, FLOAT32)


@pytest.mark.parametrize("taps", [1, 3])
def test_default_blocks_from_several_threads_at_once(rng, taps):
    unit = Unit(rng, FLOAT32, "shortcut", True, (9, 20, 20, 200), taps)
    with nbops.flags_guard({"num_threads": 2}), ThreadPoolExecutor(3) as callers:
        first, *others = callers.map(unit.run, ["cpu"] * 4)
    unit.check(first)
    np.testing.assert_equal(others, [first] * 3)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_numpy_works_in_blocks(rng, monkeypatch, dtype):
    monkeypatch.setattr(blocking, "BLOCK_ELEMENTS", 500)
    unit = Unit(rng, dtype, "dual", True, (3, 7, 9, 8), 3, stride=(1, 2), padding=1)
    unit.check(unit.run("cpu"))
    check_conv_bn(rng, dtype, "cpu", (3, 7, 9, 8), 3, ("scale", "bias"), padding=2)
    a, b = normal(rng, (2, 1, 30, 1100), dtype), normal(rng, (3, 1100, 4), dtype)
    assert_close(kernels.gemm(a, b, activation="relu"), (wide(a) @ wide(b)).relu(), dtype)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_no_window_matrix_is_built(dtype):
    x, weight = np.ones((32, 40, 40, 16), dtype), np.ones((4, 16, 5, 5), dtype)
    kernels.conv2d(x[:16], weight)  # loads the code
    tracemalloc.start()
    kernels.conv2d(x, weight)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 25 * x.nbytes / 4


def test_a_warm_process_loads_no_numba_and_survives_a_fork():
    script = """
import os, sys
import numpy as np
from nbops import kernels, set_flags
set_flags({"num_threads": 2})
a = np.ones((300, 300), "float32")
assert (kernels.gemm(a, a) == 300).all()
assert "llvmlite" in sys.modules and "numba" not in sys.modules
if os.fork() == 0:
    os._exit(int(not (kernels.gemm(a, a) == 300).all()))
assert os.wait()[1] == 0
"""
    with nbops.flags_guard({"num_threads": 2}):
        kernels.gemm(*np.ones((2, 300, 300), FLOAT32))
    subprocess.run([sys.executable, "-c", script], check=True, timeout=100)


@pytest.mark.sweep
@pytest.mark.parametrize("name", ["AVX512", "AVX2", "NEON", "SSE"])
def test_the_tiles_of_other_processors(name):
    """LLVM splits or joins the vectors to suit this one, so all the indexing is the other's."""
    groups = Path(__file__).parents[1] / "test_groups.py"
    script = f"""
import sys, pytest
from nbops.llvm import host
host.registers = lambda: host.{name}
chosen = "test_gemm or convolutions or fused_kernels or (test_groups and cpu-tiled)"
sys.exit(pytest.main(["-q", "-k", chosen, *sys.argv[1:]]))
"""
    subprocess.run([sys.executable, "-c", script, __file__, groups], check=True)
