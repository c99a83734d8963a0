import math
import subprocess
import sys

import numpy as np
import pytest

from nbops import flags_guard
from nbops.errors import CompileError
from nbops.runtime.cpu import cpu_jit

PARAMETERS = ("float64*", "int64", "float32")


@pytest.fixture(autouse=True)
def cache(tmp_path):
    with flags_guard({"cache_dir": tmp_path}):
        yield tmp_path / "cpu"


def scaled_erf(values, count, scale):
    for i in range(count):
        values[i] = scale * math.erf(values[i])


def check(kernel):
    values = np.array([0.5, -2.0, 7.0])
    kernel(values.ctypes.data, 2, 3.0)
    np.testing.assert_allclose(values, [3 * math.erf(0.5), 3 * math.erf(-2), 7], rtol=1e-15)


def test_code_is_compiled_once_for_each_source_and_again_after_damage(cache):
    compiles = []

    def define():
        compiles.append(1)
        return scaled_erf

    for source, expected in (("one", 1), ("one", 1), ("two", 2)):
        check(cpu_jit.load(source, PARAMETERS, define))
        assert len(compiles) == expected
    for file in cache.iterdir():
        file.write_bytes(file.read_bytes().replace(b"AAAA", b"AAAB"))
    check(cpu_jit.load("one", PARAMETERS, define))
    assert len(compiles) == 3


def test_another_process_finds_the_helpers_that_numba_supplies(cache):
    def gamma(values):
        values[0] = math.gamma(values[0])

    cpu_jit.load("gamma", ["float64*"], lambda: gamma)
    script = """
import sys, numpy, nbops.runtime.cpu.cpu_jit
nbops.set_flags({"cache_dir": sys.argv[1]})
values = numpy.array([5.0])
nbops.runtime.cpu.cpu_jit.load("gamma", ["float64*"], None)(values.ctypes.data)
assert values[0] == 24
"""
    subprocess.run([sys.executable, "-c", script, cache.parent], check=True)


def test_a_failure_to_compile_or_to_run_is_reported():
    def uncompilable(number):
        open(number)  # noqa: SIM115

    def picky(number):
        if number < 0:
            raise ValueError

    with pytest.raises(CompileError, match="cannot compile uncompilable"):
        cpu_jit.load("uncompilable", ["int64"], lambda: uncompilable)
    kernel = cpu_jit.load("picky", ["int64"], lambda: picky)
    kernel(1)
    with pytest.raises(RuntimeError, match="raised an exception"):
        kernel(-1)
