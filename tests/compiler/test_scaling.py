"""Tracing, the passes and code generation do work in proportion to the program."""

import sys

import numpy as np
import pytest

import nbops
from nbops import Spec, ops

X, W = np.ones((4, 8)), np.ones((8, 8))


def lines_run(function):
    """Of Python, in any package. Unlike the time, that is the same on every machine."""
    count = 0

    def counter(frame, event, argument):
        nonlocal count
        count += 1
        return counter

    previous = sys.gettrace()
    sys.settrace(counter)
    try:
        function()
    finally:
        sys.settrace(previous)
    return count


def repeated(step):
    def function(x, w, count):
        first = x
        for _ in range(count):
            x = step(x, w, first)
        return x

    return function


def recurrent(x, w, count):
    for piece in ops.unstack(ops.broadcast_to(x, (count, *x.shape)) * 2):
        x = ops.cumsum(x + piece, 0)
    return x


def views_of_views(x, w, count):
    total = 0
    for _ in range(count):
        x = ops.flip(x, 0)
        total = ops.cumsum(total + x, 0)
    return total


def growth(function, count, specs=None, backward=False):
    """How much more each step costs in a program that is four times as long."""

    def cost(count, name):  # a name of its own, or sizes that were met before would cost nothing
        compiled = nbops.compile(function, specs and [Spec((f"{name}{count}", 8), "float64")])
        return lines_run(lambda: compiled.source(X, W, count, backward=backward)) / count

    cost(2, "warm")
    return cost(4 * count, specs) / cost(count, specs)


FIXED = {
    "residual blocks": repeated(lambda x, w, first: x + ops.softmax(x @ w)),
    "one value with many readers": repeated(lambda x, w, first: (x * first) @ w),
    "a long split": recurrent,
    "views of views": views_of_views,
}
SYMBOLIC = {
    "roll": lambda x, w, first: ops.concatenate([x[1:], x[:1]]),
    "interleave": lambda x, w, first: x + ops.concatenate([x[::2], x[1::2]]),
    "three parts": lambda x, w, first: ops.concatenate([x[2:], x[:1], x[-1:]]),
}


@pytest.mark.parametrize("name", FIXED)
@pytest.mark.parametrize("backward", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_generating_source_is_linear(name, backward):
    limit = 1.15 if "readers" in name else 1.03  # the first readers have fewer siblings to try
    assert growth(FIXED[name], 50, backward=backward) < limit


@pytest.mark.parametrize("name", SYMBOLIC)
def test_slices_of_symbolic_sizes_are_linear(name):
    assert growth(repeated(SYMBOLIC[name]), 6, specs=name) < 1.4


@pytest.mark.parametrize("function", [recurrent, views_of_views])
def test_views_that_many_kernels_read_are_right(function):
    x = np.arange(32.0).reshape(4, 8)
    np.testing.assert_array_equal(nbops.compile(function)(x, W, 12), function(x, W, 12))
