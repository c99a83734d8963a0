"""Kernels on the threads that PyTorch's OpenMP lends."""

import threading

import numpy as np
import pytest
import torch

import nbops
from nbops import kernels
from nbops.runtime.cpu import openmp, threads


@pytest.fixture
def lent(large_pool):
    with openmp.lending(torch._C.__file__, 4), nbops.flags_guard({"num_threads": 3}):
        if openmp.borrowed(3) is None:
            pytest.skip("this PyTorch has no OpenMP")
        yield
    assert openmp.borrowed(3) is None


def test_work_is_shared_without_our_pool(lent):
    together, seen = threading.Barrier(3, timeout=30), set()
    threads.run(lambda _: (together.wait(), seen.add(threading.get_ident())), range(3))
    assert len(seen) == 3
    a, b = np.random.default_rng(0).standard_normal((2, 400, 400), np.float32)
    np.testing.assert_allclose(kernels.gemm(a, b), a.astype(float) @ b, atol=1e-3)
    assert threads.pool.last_woken == -float("inf")


@pytest.mark.parametrize("on_the_caller", [False, True])
def test_an_error_comes_back_and_the_threads_go_home(lent, on_the_caller):
    together, caller = threading.Barrier(3, timeout=30), threading.get_ident()

    def work(_):
        together.wait()
        if (threading.get_ident() == caller) == on_the_caller:
            raise KeyError("lost")

    for _ in range(2):
        with pytest.raises(KeyError, match="lost"):
            threads.run(work, range(3))


def test_too_few_threads_are_not_borrowed(lent):
    assert openmp.borrowed(5) is None
