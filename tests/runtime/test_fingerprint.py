import cmath
import contextlib
import functools
import math
import types

import numpy as np
import pytest
from numba import njit
from numba.cuda import extending
from numba.cuda import types as numba_types
from numba.cuda.typing import templates

from nbops.runtime.cache.fingerprint import callees, compiled_fingerprint, fingerprint

SOURCE = """
def helper(value):
    return value * settings.GAIN
def kernel(point):
    return helper(point.x) + TABLE[0]
"""


def made(source=SOURCE, gain=2, **changes):
    settings = types.ModuleType("settings")
    settings.GAIN = gain
    namespace = {"__name__": "__main__", "settings": settings, "TABLE": np.ones(3), **changes}
    exec(source, namespace)
    return namespace["kernel"]


@pytest.mark.parametrize(
    "change",
    [{"gain": 3}, {"gain": 2.0}, {"TABLE": np.zeros(3)}, {"source": SOURCE.replace("*", "/")}],
)
@pytest.mark.parametrize("module", ["__main__", "statistics"])
def test_whatever_is_frozen_into_the_code_counts(change, module):
    assert fingerprint(made(__name__=module, **change)) != fingerprint(made(__name__=module))


def test_a_global_named_like_an_attribute_does_not():
    assert fingerprint(made(x=np.zeros(2))) == fingerprint(made(x=np.ones(2)))


def test_callees():
    assert [function.__name__ for function in callees(made())] == ["helper"]


def adder(amount):
    return lambda x: x + amount


def repeating(choose):
    first, second = adder(1), adder(2)
    return calling((first, second, choose(first, second)))


def calling(held):
    return lambda x: held(x.real)


def reading(gain, how):
    settings = types.ModuleType("settings")
    settings.GAIN = gain

    def helper(module):
        return module.GAIN

    return {
        "handed on": lambda: helper(settings),
        "getattr": lambda: getattr(settings, "GAIN"),  # noqa: B009
    }[how]


def of_class(gain):
    class Settings:
        GAIN = gain

    return lambda: Settings.GAIN


def declared(signature):
    return calling(njit(signature)(adder(1)))


UNLIKE = {
    "a library's closure": lambda v: calling(contextlib.contextmanager(adder(v))),
    "a library's name": lambda v: calling(functools.wraps(np.mean)(adder(v))),
    "which of two": lambda v: repeating(lambda *pair: pair[v]),
    "a builtin": lambda v: calling((math.sqrt, cmath.sqrt)[v]),
    "the sign of a NaN": lambda v: adder((math.nan, -math.nan)[v]),
    "strides": lambda v: adder(np.ones((2, 2), order="CF"[v])),
    "a module handed on": lambda v: reading(v, "handed on"),
    "getattr": lambda v: reading(v, "getattr"),
    "a class": of_class,
    "a signature": lambda v: declared(("f4(f4)", "f8(f8)")[v]),
}


@pytest.mark.parametrize("make", UNLIKE.values(), ids=UNLIKE)
def test_functions_that_differ_only_in(make):
    assert fingerprint(make(0)) == fingerprint(make(0)) != fingerprint(make(1))


@pytest.mark.parametrize(
    "register", [extending.overload(math.cbrt), extending.overload_method(numba_types.Float, "up")]
)
def test_what_numba_was_taught_about_its_own_types_and_functions(register, monkeypatch):
    def taught(amount):
        with monkeypatch.context() as patch:
            for entries in ("functions", "attributes", "globals"):
                patch.setattr(templates.builtin_registry, entries, [])
            register(lambda x: lambda x: x + amount)
            return fingerprint(lambda x: math.cbrt(x).up())

    assert taught(0) == taught(0) != taught(1)


def test_a_later_overload_leaves_code_shareable_between_processes(monkeypatch):
    def kernel(x):
        x[0] = 1

    for entries in ("functions", "attributes", "globals"):
        monkeypatch.setattr(templates.builtin_registry, entries, [])
    for name in ("up", "down"):
        extending.overload_method(numba_types.Float, name)(lambda x: lambda x: x)
        assert compiled_fingerprint(kernel) == fingerprint(kernel)
