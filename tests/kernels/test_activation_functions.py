"""A Python function as ``gemm``'s activation on a GPU device."""

import functools
import math
import re

import numpy as np
import pytest
from numba import cuda, float32, njit
from numba.cuda.extending import register_jitable

import nbops
from nbops import kernels
from nbops.errors import CompileError
from nbops.kernels.isa.single_precision import in_single_precision
from tests.emulator.numba_kernels import _compile, launch

SLOPE = np.sqrt(2 / np.pi)
X = np.linspace(-3, 3, 32)
# None of these lines can be parsed alone.
# fmt: off
PLACES = {
    "in a dict": lambda x: x if x > 0 else 0.1 * x,
    "closing a list": [None,
        lambda x: x * x][1],
    "in a call": functools.reduce(max, [],
        lambda x: x +
            1),
    "typed at the prompt": eval("lambda x: -x", {}),
}
# fmt: on


@njit
def jitted(x, slope=0.1):
    return max(x, slope * x)


@register_jitable
def jitable(x):
    return jitted(x, slope=0.3) / 3 + jitted(x)


@njit
def loops(x):
    total = 0
    for power, coefficient in enumerate((0.5, 0.25, 0.125)):
        total += coefficient * x**power / (power + 1)
    return total


FORMULAS = [
    lambda x: 0.5 * x * (1 + math.tanh(SLOPE * (x + 0.044715 * x**3))),
    lambda x: min(max(x, 0), 2) + (x if x > 1 else 0) + 2**x + abs(x) ** 0.5 + x // 2 + x % 2,
    lambda x: np.tanh(0.5 * x) + np.maximum(x, 0) + math.sqrt(2 / math.pi) + math.pow(x, 2),
    lambda x: jitable(x) + loops(x) + float(x) * (x > 0) + int(x) * 0.5,
]


def through_gemm(activation, dtype):
    """The result, and whether the kernel has an instruction on float64."""
    a, b = X[:, None].astype(dtype), np.ones((1, 1), dtype)
    with nbops.profile() as profile:
        result = kernels.gemm(a, b, activation=activation, device="emulator")
    return result[:, 0], any(".f64" in launch.ptx for launch in profile.launches)


def test_a_lambda_in_a_dict_stays_in_float32():
    result, has_float64 = through_gemm(PLACES["in a dict"], np.float32)
    np.testing.assert_allclose(result, np.where(X > 0, X, 0.1 * X), rtol=1e-6)
    assert not has_float64


@pytest.mark.sweep
def test_float64_data_keeps_its_digits():
    result, _ = through_gemm(FORMULAS[0], np.float64)
    np.testing.assert_allclose(result, list(map(FORMULAS[0], X)), rtol=1e-12)


@pytest.mark.sweep
def test_callables_that_are_not_python_functions():
    np.testing.assert_allclose(through_gemm(math.tanh, np.float32)[0], np.tanh(X), rtol=1e-6)
    np.testing.assert_allclose(through_gemm(np.sin, np.float32)[0], np.sin(X), rtol=1e-6)
    with pytest.raises(CompileError, match="partial"):
        through_gemm(functools.partial(max, 0), np.float32)


def mapped(function):
    """As a kernel of its own, which compiles in a fraction of a GEMM's time."""
    on_device = cuda.jit(function, device=True, lineinfo=True)

    def apply(x):
        x[cuda.threadIdx.x] = on_device(x[cuda.threadIdx.x])

    x, signature = X.astype(np.float32), (float32[::1],)
    launch(apply, 1, len(x), x)
    return x, _compile(apply, signature)


@pytest.mark.parametrize("function", PLACES.values(), ids=PLACES)
def test_a_lambda_may_be_written_anywhere(function):
    np.testing.assert_allclose(mapped(function)[0], list(map(function, X)), rtol=1e-5)


@pytest.mark.parametrize("function", FORMULAS)
def test_pythons_numbers_do_not_widen_float32(function):
    result, ptx = mapped(in_single_precision(function))
    np.testing.assert_allclose(result, list(map(function, X)), rtol=1e-5, atol=1e-6)
    assert set(re.findall(r"(\w+)[\w.]*\.f64", ptx)) <= {"mov", "ld", "cvt"}  # a tuple's members


def test_a_ufunc_that_numba_lacks_is_named():
    with pytest.raises(CompileError, match=r"lacks np\.exp"):
        mapped(lambda x: np.exp(x))


def test_float64_can_be_asked_for():
    result, _ = mapped(in_single_precision(lambda x: (np.float64(x) + 1e6) - 1e6))
    np.testing.assert_allclose(result, X, rtol=1e-6)
