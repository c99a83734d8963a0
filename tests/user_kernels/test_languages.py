"""Triton and CUDA C++ kernels under ``nbops.kernel``."""

import cupy
import numpy as np
import pytest
import torch
import triton
import triton.language as tl

import nbops
from nbops.emulator import KernelFault
from nbops.errors import CompileError
from tests.user_kernels.sources import line_of

DEVICES = ["emulator", "emulator:sm_90", "cuda"]


@triton.jit
def softmax(x, y, columns, stride, scale, bias, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    inside = places < columns
    row = tl.load(x + tl.program_id(0) * stride + places, inside, -float("inf"))
    if bias is not None:
        row += tl.load(bias + places, inside, 0)
    weights = tl.exp(scale * (row - tl.max(row, 0)))
    tl.store(y + tl.program_id(0) * columns + places, weights / tl.sum(weights, 0), inside)


@triton.jit
def column_sums(x, sums, old, BLOCK: tl.constexpr):
    places = tl.arange(0, BLOCK)
    row = tl.program_id(0) * BLOCK + places
    terms = tl.load(x + row, row >= 0, 0)  # fault
    tl.store(old + row, tl.atomic_add(sums + places, terms))


@triton.jit
def racing_sum(x, total):
    tl.store(total, tl.load(total) + tl.load(x + tl.program_id(0)))  # fault


@pytest.mark.parametrize("device", DEVICES)
def test_triton_on_ragged_and_misaligned_rows(device, rng):
    kernel = nbops.kernel(softmax, device)
    x, y = rng.standard_normal((5, 101), np.float32)[:, 1:], np.full((5, 100), np.nan, np.float32)
    kernel[lambda meta: (meta["x"].shape[0],)](x, y, 100, 101, 0.5, None, BLOCK=128, num_warps=2)
    expected = torch.softmax(0.5 * torch.tensor(x, dtype=torch.float64), 1)
    np.testing.assert_allclose(y, expected, rtol=1e-5)
    kernel[(0,)](x, y := np.zeros_like(y), 100, 101, 0.5, None, BLOCK=128)
    assert not y.any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_tritons_vector_atomics(dtype, rng):
    x = torch.tensor(rng.integers(-9, 9, (3, 1024))).to(dtype)
    sums, old = torch.ones(1024, dtype=dtype), torch.full_like(x, torch.nan)
    with nbops.profile() as launched:
        nbops.kernel(column_sums, "emulator:sm_90")[(3,)](x, sums, old=old, BLOCK=1024)
    counted = launched.launches[0].report.instructions
    assert any(name.startswith("atom") and ".v" in name for name in counted)
    assert torch.equal(sums, 1 + x.sum(0))
    assert torch.equal(old, 1 + x.cumsum(0) - x)


def test_a_triton_fault_names_its_line_and_array():
    x = np.ones((2, 100), np.float32)
    with pytest.raises(KernelFault, match=r"out-of-bounds: .* of x") as raised:
        nbops.kernel(column_sums, "emulator")[(2,)](x, np.zeros(128, "f"), np.zeros(256, "f"), 128)
    assert raised.value.source == line_of(column_sums.fn, "fault")
    with pytest.raises(KernelFault, match=r"race: .* total\[0\]") as raised:
        nbops.kernel(racing_sum, "emulator")[(2,)](x, np.zeros(1, np.float32))
    assert raised.value.source == line_of(racing_sum.fn, "fault")


REVERSE = r"""
#include <cuda_fp16.h>
struct Affine { float scale; int shift; };
extern "C" __global__ void reverse(const __half* x, float* __restrict__ y /* out */, int n,
                                   float factor, Affine affine) {
    __shared__ float staged[64];
    int t = threadIdx.x;
    staged[t] = __half2float(x[t]);
#ifndef FORGET
    __syncthreads();
#endif
    if (t < n) y[t] = factor * staged[63 - t] * affine.scale + affine.shift;
}
template <typename T> __global__ void fill(T* y, T value) { y[threadIdx.x] = value; }
"""
AFFINE = np.array([(4.0, 1)], [("scale", np.float32), ("shift", np.int32)])[0]
HALVES = np.arange(64, dtype=np.float16)


@pytest.mark.parametrize("device", DEVICES)
def test_a_raw_kernel(device):
    y = np.full(64, np.nan, np.float32)
    nbops.kernel(cupy.RawKernel(REVERSE, "reverse"), device)[1, 64](HALVES, y, 64, 0.5, AFFINE)
    assert y.tolist() == (2 * HALVES[::-1] + 1).tolist()
    nbops.kernel(cupy.RawKernel(REVERSE, "fill<float>"), device)[1, 64](y, np.float32(3))
    assert (y == 3).all()


def test_a_raw_kernels_fault_quotes_its_source():
    forgetful = nbops.kernel(cupy.RawKernel(REVERSE, "reverse", ("-DFORGET",)), "emulator")
    with pytest.raises(KernelFault, match="race") as raised:
        forgetful[1, 64](HALVES, np.zeros(64, np.float32), 64, 1, AFFINE)
    assert raised.value.source == ("<reverse>", 12)
    for words in ("the shared array staged,", "<reverse>:8: staged[t] = __half2float(x[t]);"):
        assert words in str(raised.value)
    with pytest.raises(KernelFault, match="at byte 252 of y, which has 252"):
        nbops.kernel(cupy.RawKernel(REVERSE, "fill<float>"))[1, 64](np.zeros(63, "f"), 1)


def test_inspect_takes_both():
    x = np.ones((2, 128), np.float32)
    found = nbops.kernel(softmax)[(2,)].inspect(x, x.copy(), 128, 128, 1.0, None, BLOCK=128)
    assert (found.block, found.findings) == ((128,), [])
    raw = nbops.kernel(cupy.RawKernel(REVERSE, "reverse"))
    assert raw[1, 64].inspect(HALVES, x, 64, 1, AFFINE).shared_bytes == 256


def reverse(*arguments):
    nbops.kernel(cupy.RawKernel(REVERSE, "reverse"), "emulator")[1, 64](HALVES, *arguments)


Y = np.zeros(64, np.float32)
SOFTMAX = nbops.kernel(softmax, "emulator")[(1,)]


@pytest.mark.parametrize(
    ("attempt", "error", "words"),
    [
        (lambda: reverse(Y), TypeError, "takes 5 arguments, got 2"),
        (lambda: reverse(Y, 2.5, 1, AFFINE), TypeError, "n is a float64, but .* an integer"),
        (lambda: reverse(Y, 2**40, 1, AFFINE), TypeError, "n is 1099511627776, but .* 4 bytes"),
        (lambda: reverse(Y, 1, np.int32(1), AFFINE), TypeError, "factor is .* takes a float"),
        (lambda: reverse(Y, Y, 1, AFFINE), TypeError, "n is an array"),
        (lambda: nbops.kernel(cupy.RawKernel("a b", "k"))[1, 1](), CompileError, r"<k>\(1\)"),
        (lambda: SOFTMAX(Y, Y, 64, 64, 1.0, None), TypeError, "kernel softmax .* 'BLOCK'"),
        (lambda: SOFTMAX(Y, Y, 64, 64, 1.0, None, BLOCK=64, BLOK=1), TypeError, "BLOK"),
        (lambda: SOFTMAX(Y, Y, 64, 64, 1.0, None, BLOCK=63), CompileError, "power of 2"),
        (lambda: nbops.kernel(triton.heuristics({})(softmax)), TypeError, "pass its .fn"),
    ],
)
def test_bad_input(attempt, error, words):
    with pytest.raises(error, match=words):
        attempt()
