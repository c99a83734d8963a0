"""Python on a symbolic size gives what it gives on the number, or raises."""

import fractions
import functools
import math
import operator

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import nbops
from nbops import Spec, ops, trace

N, M = Spec(("n",), "float64"), Spec(("m",), "float64")
OPERATORS = [operator.add, operator.sub, operator.mul, operator.truediv]
OPERATORS += [operator.floordiv, operator.mod]


def of_size(function):
    return lambda x: function(x.shape[0])


@pytest.mark.parametrize(
    "function",
    [
        lambda n: ops.floor(n / 49),
        lambda n: n / 49 // 1,
        lambda n: n / 49 % 1,
        lambda n: n / 49 * 49,
        lambda n: 1 / n * n,
        lambda n: (n + 0.1) - n,
        lambda n: n * 0.1 * 3,
        lambda n: n * -0.0,
        lambda n: 2 * n / 2,
        lambda n: n**-1,
        lambda n: (n**2) ** 0.5,
        lambda n: np.sqrt(n) ** 2,
        lambda n: n ** (n % 3 * 0 + n // 40),
        lambda n: (3 - n) // 2 + (3 - n) % -4 + 100 % n,
        lambda n: (np.float32(0.1) * n) // 0.1 * np.float64(1),
    ],
)
def test_arithmetic_has_pythons_bits_and_type(function):
    program = trace(of_size(function), N)
    nested = trace(lambda x: program(x[1:]), M)
    for n in (1, 2, 3, 10, 49, 98, 103):
        expected = np.asarray(function(n))
        for found in (program(np.ones(n)), nested(np.ones(n + 1))):
            assert (found.dtype, found.tobytes()) == (expected.dtype, expected.tobytes())


@pytest.mark.parametrize("seed", range(40))
def test_random_arithmetic_is_pythons(seed):
    def function(x, y):
        rng, values = np.random.default_rng(seed), [x.shape[0], y.shape[0], 3, -2, 49, 0.1]
        for _ in range(8):
            a, b = values[rng.integers(2)], values[rng.integers(len(values))]
            values.insert(0, OPERATORS[rng.integers(6)](*[a, b][:: rng.choice([1, -1])]))
        return [ops.full((), value) for value in values]

    def outcome(run):
        try:
            return [np.asarray(y).tobytes() for y in run()]
        except (ZeroDivisionError, ValueError):
            return "an error"

    for arrays in ([np.ones(n), np.ones(m)] for n, m in [(49, 7), (5, 5), (0, 3), (1, 98)]):
        traced = outcome(lambda arrays=arrays: trace(function, N, M)(*arrays))
        assert traced == outcome(functools.partial(function, *arrays))


@pytest.mark.parametrize(
    "test",
    [
        lambda n: n in {2, 4},
        lambda n: n in {2: "two"},
        lambda n: (n,) in {(2,)},
        lambda n: {2: True}.get(n, False),
        lambda n: len({n, 2}) == 1,
        lambda n: functools.cache(lambda size: size)(n),
        lambda n: n % 2,
        lambda n: n / 4 < 1,
        lambda n: math.floor(n / 2),
        lambda n: round(n / 2),
        lambda n: 2 ** int(n) + n ** (n - 3),
    ],
)
def test_what_needs_the_number_raises_while_tracing(test):
    with pytest.raises(TypeError, match=r"(?s)symbolic size .* is not known.*test_sizes.py"):
        trace(lambda x: x if test(x.shape[0]) else -x, N)


@pytest.mark.parametrize(
    "test",
    [
        lambda n: n in (2, 4),
        lambda n: n in range(3),
        lambda n: n == 2.0,
        lambda n: n == np.int64(2),
        lambda n: np.float32(2) == n,
        lambda n: n == fractions.Fraction(2),
        lambda n: n / 4 == 0.5,
        lambda n: (n == np.array([2, 4])).any(),
        lambda n: np.isin(n, [2, 4]),
        lambda n: not n != 2,  # noqa: SIM202
    ],
)
def test_a_program_refuses_a_size_that_would_take_the_other_branch(test):
    program = trace(lambda x: x if test(x.shape[0]) else -x, N)
    assert_array_equal(program(np.ones(3)), -1)
    with pytest.raises(ValueError, match="differs from"):
        program(np.ones(2))


def test_a_size_compares_with_a_tensor_from_either_side():
    program = trace(lambda x: (x.shape[0] == x, x == x.shape[0], x.shape[0] < x), N)
    assert_array_equal(program(np.array([2.0, 3])), [[True, False], [True, False], [False, True]])


@pytest.mark.parametrize("function", [lambda n: 1 / n, lambda n: n // n, lambda n: (n - 1) ** 0.5])
def test_where_python_has_no_real_answer_there_is_an_error(function):
    with pytest.raises((ZeroDivisionError, ValueError)):
        trace(of_size(function), N)(np.ones(0))


def test_a_float_argument_stays_a_python_float():
    x = np.ones(2, np.float32)
    found = nbops.to_static(lambda x, rate: x * (rate // 2 + rate % 2))(x, 4.5)
    assert_array_equal(found, x * 2.5, strict=True)


@pytest.mark.parametrize("cut", [1, 3, -1, -2])
def test_the_parts_of_a_cut_add_up_to_the_whole(cut):
    program = trace(lambda x: ops.concatenate([x[cut:], x[:cut]]), N)
    assert program.outputs[0].shape == N.shape


def test_a_long_chain_of_sizes_is_evaluated_without_recursion():
    def shorten(x):
        for _ in range(1100):
            x = x[1:]
        return x

    program = trace(shorten, N)
    for n in (1103, 5):
        assert_array_equal(program(np.arange(float(n))), np.arange(1100.0, n))
