"""Launching: arguments, options, devices, the cache and bad input."""

import collections
import cProfile
import math
import pstats
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numba
import numpy as np
import pytest
from numba import cuda, float32
from numba.cuda.extending import intrinsic
from numpy.testing import assert_allclose, assert_array_equal

import nbops
from nbops.emulator import KernelFault
from nbops.errors import CompileError, DeviceError
from nbops.runtime import devices
from nbops.runtime.devices.storage import read_only
from nbops.runtime.toolchain import compiler


def scale(x, factor, y):
    i = cuda.grid(1)
    if i < y.size:
        y[i] = x[i] * factor


scaled = nbops.kernel(scale)


def launch_of(kernel, *args):
    with nbops.profile() as launched:
        kernel[1, 32](*args)
    (launch,) = launched.launches
    return launch


def test_as_a_decorator():
    @nbops.kernel(device="emulator:sm_90")
    def first(x):
        """Sets the first."""
        x[0] = 1

    launch = launch_of(first, x := np.zeros(2))
    assert (launch.name, launch.device, first.device) == ("first", *["emulator:sm_90"] * 2)
    assert (first.__doc__, list(x)) == ("Sets the first.", [1, 0])
    assert nbops.kernel(first, "emulator").device == "emulator"


def test_scalars_keep_their_types_and_bits(device):
    @nbops.kernel
    def store(out, flag, small, huge, half, single, zero, pair):
        out[0], out[1], out[2], out[3], out[4] = flag, small, huge, half, single
        out[5], out[6] = math.copysign(1.0, zero), pair.imag

    out = np.zeros(7)
    for zero, sign in ((0.0, 1), (-0.0, -1)):
        halves = np.float16(1.5), np.float32(0.1)
        store[1, 1](out, True, np.int8(-3), 2**63, *halves, zero, np.complex64(2j))
        assert list(out) == [1, -3, 2.0**63, 1.5, np.float32(0.1), sign, 2]


def test_named_tuples_records_and_arrays_of_no_axes_or_elements(device):
    @nbops.kernel
    def weigh(box, points, nothing, total):
        total[()] = box.width * points[1].x + box.height * points[1].count + nothing.size

    box = collections.namedtuple("Box", "width height")(2, 0.5)
    points = np.array([(0, 0), (3, 8)], np.dtype([("x", "f4"), ("count", "i8")], align=True))
    weigh[1, 1](box, points, np.zeros((0, 3)), total := np.zeros(()))
    assert total == 10


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_arithmetic_in_16_bits(device, dtype, rng):
    @nbops.kernel
    def square_and_add(x, y):
        i = cuda.grid(1)
        y[i] = x[i] * x[i] + y[i]

    x, y = rng.integers(-9, 9, (2, 32)).astype(dtype)
    expected = x * x + y
    assert "call" not in launch_of(square_and_add, x, y).ptx
    assert_array_equal(y, expected)


def test_reshape_and_print(capsys):
    @nbops.kernel(device="emulator")
    def corner(x):
        print("corner", x.reshape((2, 3))[1, 2])

    corner[1, 1](np.arange(6))
    assert capsys.readouterr().out == "corner 5\n"


class Exported:
    """An array of a library that nbops knows nothing of."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_arrays_of_other_libraries_are_updated_in_place(device):
    import torch

    y = torch.zeros(4, 2, dtype=torch.float64)
    scaled[1, 32](Exported(np.arange(4.0)), 2.0, y[:, 1])
    assert y.tolist() == [[0, 0], [0, 2], [0, 4], [0, 6]]
    with pytest.raises(ValueError, match="x requires a gradient"):
        scaled[1, 32](y[:, 0].requires_grad_(), 2.0, np.zeros(4))


def test_a_launch_cannot_lose_a_gradient():
    def f(x):
        scaled[1, 32](x, 2.0, np.zeros(4))

    with pytest.raises(Exception, match="raw kernel launch"):
        nbops.grad(f)(np.ones(4))


def test_in_an_op_a_kernel_runs_on_the_tensors_device():
    def times(x, factor):
        scaled[1, 32](x, factor, y := nbops.empty_like(x))
        return y

    op = nbops.define_op(
        "triple", lambda x: times(x, 3.0), grad_kernel=lambda g, y, x: times(g, 3.0)
    )
    x = nbops.tensor(np.arange(4.0), device="emulator:sm_90", requires_grad=True)
    with nbops.profile() as launched:
        op(x).sum().backward()
    assert [launch.device for launch in launched.launches] == ["emulator:sm_90"] * 2
    assert_array_equal(x.grad.numpy(), [3] * 4)
    assert launch_of(scaled, x.detach(), 1.0, np.zeros(4)).device == "emulator:sm_90"
    assert scaled.device != "emulator:sm_90"


def test_the_options_of_cuda_jit():
    def divide(x):
        x[cuda.grid(1)] = x[cuda.grid(1)] / float32(3)

    x = np.ones(64, np.float32)
    assert "div.rn" in launch_of(nbops.kernel(cuda.jit(divide), "emulator"), x).ptx
    fast = nbops.kernel(cuda.jit(fastmath=True, max_registers=24)(divide), "emulator")
    assert "div.rn" not in launch_of(fast, x).ptx
    assert ".maxnreg 24" in fast.inspect(x).ptx
    with pytest.raises(KernelFault, match="this kernel allows 32"):
        nbops.kernel(cuda.jit(launch_bounds=32)(divide), "emulator")[1, 64](x)


def test_a_signature_gives_numbers_their_types():
    declared = cuda.jit(scale)  # with a signature, cuda.jit itself would need a GPU
    vector = numba.float32[:]
    declared.overloads[vector, numba.float32, vector] = SimpleNamespace(entry_point=None)
    declared._can_compile = False
    x = np.ones(4, np.float32)
    assert ".f64" not in launch_of(nbops.kernel(declared, "emulator"), x, 0.1, x).ptx
    declared.overloads.clear()


def test_linked_cuda_source(tmp_path):
    source = tmp_path / "add.cu"
    add = cuda.declare_device("add_some", "float32(float32)")

    @cuda.jit(link=[str(source)])
    def call(x):
        x[0] = add(x[0])

    for amount in (1, 2):
        body = f"*result = x + {amount}; return 0;"
        source.write_text(f'extern "C" __device__ int add_some(float *result, float x) {{{body}}}')
        nbops.kernel(call, "emulator")[1, 1](x := np.zeros(1, np.float32))
        assert x[0] == amount
    with pytest.raises(CompileError, match="add_some"):
        nbops.kernel(call.py_func, "emulator")[1, 1](x)


PROGRAM = """
import sys, numpy as np, nbops
from numba import cuda, njit
from numba.cuda.extending import overload
STEP = {}
@cuda.jit(device=True)
def jitted():
    return STEP
@njit
def shared_with_the_cpu():
    return STEP
def overloaded(): pass
@overload(overloaded)
def _():
    return lambda: {}
def store(x):
    x[0], x[1], x[2] = jitted(), shared_with_the_cpu(), overloaded()
for STEP in {}:
    nbops.kernel(store, "emulator")[1, 1](x := np.zeros(3, int))
print(x)
"""


def test_the_cache_never_gives_another_process_stale_code():
    def run(*blanks):
        command = [sys.executable, "-c", PROGRAM.format(*blanks)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert run(1, 7, [1, 2]).startswith("[2 ")
    assert run(2, 7, [2]) == "[2 2 7]\n"
    assert run(2, 8, [2]) == "[2 2 8]\n"


def test_code_comes_from_the_cache(monkeypatch):
    x = np.ones(4)
    nbops.kernel(scale, "emulator")[1, 32](x, 2.0, x)
    monkeypatch.setattr(compiler, "require_toolchain", None)  # which every compile calls
    nbops.kernel(scale, "emulator")[1, 32](x, 3.0, x)
    assert_array_equal(x, [6] * 4)


def test_numpy_arrays_travel_with_their_strides_and_overlaps(gpu, rng):
    def in_turn(first, second, constant):
        for i in range(first.size):
            first[i] += constant[i]
            second[i] += first[i]

    whole = rng.standard_normal(30)
    expected, constant = whole.copy(), np.broadcast_to(np.float64(2), 8)
    in_turn(expected[20:4:-2], expected[9:17], constant)
    nbops.kernel(in_turn, "cuda")[1, 1](whole[20:4:-2], whole[9:17], constant)
    assert_allclose(whole, expected)


def test_linked_code_and_every_scalar_take_the_path_of_a_gpu(gpu):
    @cuda.jit(debug=True, opt=False, launch_bounds=32)
    def _2d(out, half, flag, pair, nested):
        out[0] = half * half + flag + pair.real + nested[1][0]

    nbops.kernel(_2d, "cuda")[1, 1](out := np.zeros(1), np.float16(3), True, 2 + 1j, (1, (0.5, 7)))
    assert out[0] == 12.5


def calls_of_a_repeated_launch(monkeypatch, device):
    """All but those of the device's own launcher."""
    monkeypatch.setattr(device, "prepare", lambda launch: len)
    monkeypatch.setattr("nbops.user_kernels.launcher._emulate", lambda *_: None)
    kernel, x = nbops.kernel(scale, device.name), device.asarray(np.ones(4))
    kernel[1, 32](x, 2.0, x)
    with cProfile.Profile() as counted:
        kernel[1, 32](x, 2.0, x)
    return pstats.Stats(counted).total_calls


def test_a_repeated_launch_makes_few_calls(monkeypatch):
    assert calls_of_a_repeated_launch(monkeypatch, devices.get_device("emulator")) < 100


def test_a_repeated_launch_on_cupy_arrays_makes_few_calls(monkeypatch, gpu):
    monkeypatch.setattr(
        gpu.xp.cuda.runtime, "getDevice", lambda: gpu.index
    )  # one call, as on a GPU
    assert calls_of_a_repeated_launch(monkeypatch, gpu) < 100


def test_a_launch_is_guarded_by_the_arrays_that_it_gets(gpu):
    kernel, x = nbops.kernel(scale)[1, 32], gpu.asarray(np.ones(4))
    kernel(x, 2.0, x)
    with pytest.raises(KernelFault, match="a write to y, which is read-only"):
        kernel(x, 2.0, read_only(x))
    kernel(read_only(x), 2.0, on_host := np.zeros(4))
    assert (x.tolist(), on_host.tolist()) == ([2] * 4, [4] * 4)


@pytest.mark.parametrize("named", [lambda stream: stream, lambda stream: stream.ptr])
def test_a_launch_goes_to_the_stream_that_it_names(machine, named):
    import cupy

    x, stream = cupy.asarray(np.ones(4)), cupy.cuda.Stream(non_blocking=True)
    scaled[1, 32, named(stream)](x, 2.0, x)
    assert x.tolist() == [1] * 4  # an emulated stream runs only when it is waited for
    stream.synchronize()
    assert x.tolist() == [2] * 4
    nbops.kernel(scale, "emulator")[1, 32, named(stream)](y := np.ones(4), 2.0, y)
    assert y.tolist() == [2] * 4


X = np.ones(4)


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: scaled(X, 2.0, X), TypeError, r"scale\[grid, block\]"),
        (lambda: scaled[4], ValueError, r"\[grid, block\]"),
        (lambda: scaled[4 / 2, 32], TypeError, "grid must be an integer"),
        (lambda: scaled[0, 32], ValueError, "grid must be one to three positive"),
        (lambda: scaled[1, (1, 1, 1, 1)], ValueError, "block must be one to three"),
        (lambda: scaled[1, 1, 0, -4], ValueError, "shared_bytes"),
        (lambda: scaled[1, 1, "default"](X, 2.0, X), TypeError, "stream must be"),
        (lambda: scaled[1, 1](X, 2.0), TypeError, "missing a required argument: 'y'"),
        (lambda: scaled[1, 1]([1.0], 2.0, X), TypeError, "x must be a NumPy"),
        (lambda: scaled[1, 1](X, "2", X), TypeError, "factor must be"),
        (lambda: scaled[1, 1](X, 2**64, X), ValueError, "factor is .* 64 bits"),
        (lambda: scaled[1, 1](X.astype(object), 2.0, X), TypeError, "x has dtype object"),
        (lambda: scaled[1, 1](X.astype(">f8"), 2.0, X), TypeError, "x has dtype >f8"),
        (lambda: scaled[1, 1](X, X, X), CompileError, "kernel scale does not compile"),
        (lambda: nbops.kernel(lambda x: x[0])[1, 1](X), TypeError, "void"),
        (lambda: nbops.kernel(scale, "cpu"), ValueError, "'cuda' or 'emulator'"),
        (lambda: nbops.kernel("scale"), TypeError, "takes a Python or a cuda.jit function"),
        (lambda: nbops.kernel(cuda.jit(device=True)(scale)), TypeError, "device function"),
        (lambda: nbops.kernel(lambda *x: None), TypeError, "positional"),
    ],
)
def test_bad_input(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()


def test_the_emulator_never_stands_in_for_a_gpu():
    if devices.has_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(DeviceError, match="needs an NVIDIA GPU"):
        nbops.kernel(scale, "cuda")[1, 1](X, 1.0, X)


def test_a_failure_in_nvvm_comes_with_its_log():
    @intrinsic
    def unheard_of(typing):
        return numba.void(), lambda context, builder, *_: builder.fence("seq_cst") and None

    with pytest.raises(CompileError, match=r"(?s)ERROR_.*fence"):
        nbops.kernel(lambda: unheard_of(), "emulator")[1, 1]()
