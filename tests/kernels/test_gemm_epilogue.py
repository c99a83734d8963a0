"""gemm's epilogue: a function of each element, its place and further arrays."""

import numpy as np
import pytest
import torch

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT16, FLOAT32, FLOAT64
from nbops.kernels.cuda.config import TileConfig
from tests.kernels.reference import BFLOAT16, assert_close, normal


def wide(x):
    return x.astype(np.float64)


def gated(x, row, column, gate, residual):
    return x * gate + residual + 0.25 * (row - column) if column <= row + 3 else -1.0


def by_numpy(x, gate, residual):
    row, column = np.indices(x.shape[-2:])
    return np.where(column <= row + 3, x * wide(gate) + wide(residual) + (row - column) / 4, -1)


@pytest.mark.parametrize("gate_shape", [(70, 1), pytest.param((45,), marks=pytest.mark.sweep)])
@pytest.mark.quick_on_cuda
def test_it_follows_the_bias_and_the_activation(device, dtype, rng, gate_shape):
    a, b, bias = normal(rng, (2, 70, 40), dtype), normal(rng, (40, 45), dtype), rng.random(45)
    operands = normal(rng, gate_shape, BFLOAT16), normal(rng, (2, 45, 70), FLOAT32).mT
    out = np.full((2, 70, 45), np.nan, dtype)
    options = {"activation": "relu", "epilogue": gated, "operands": operands}
    kernels.gemm(a, b, bias, out=out, device=device, **options)
    assert_close(out, by_numpy(np.maximum(wide(a) @ wide(b) + bias, 0), *operands), dtype)


@pytest.mark.quick_on("mma")
def test_an_operand_may_be_the_output(device, dtype, rng):
    a, b, c = (normal(rng, (48, 48), dtype) for _ in range(3))
    expected = by_numpy(wide(a) @ wide(b), c.T, c)
    kernels.gemm(a, b, out=c, epilogue=gated, operands=(c.T, c), device=device)
    assert_close(c, expected, dtype)


@pytest.mark.parametrize("element", [np.dtype(np.int8), FLOAT64])
@pytest.mark.quick_on()
def test_other_types(device, rng, element):
    a, b = (rng.integers(-9, 9, (33, 33)).astype(element) for _ in range(2))
    operands = rng.random(()), rng.random((33, 33))
    operands = tuple(map(np.asarray, operands))
    result = kernels.gemm(a, b, epilogue=gated, operands=operands, device=device)
    assert_close(result, by_numpy(wide(a) @ wide(b), *operands), max(element, FLOAT32))


def test_it_runs_once_after_the_parts_of_a_split_are_added(rng):
    a, b = normal(rng, (20, 512), FLOAT16), normal(rng, (512, 24), FLOAT16)
    operands = normal(rng, 24, FLOAT16), normal(rng, (20, 24), FLOAT16)
    config = TileConfig((64, 64, 32), (2, 2), 3, 4)
    with nbops.profile() as profile:
        c = kernels.gemm(a, b, epilogue=gated, operands=operands, config=config, device="emulator")
    assert_close(c, by_numpy(wide(a) @ wide(b), *operands), FLOAT16)
    assert len(profile.launches) == 2
    assert not any(".f64" in launch.ptx for launch in profile.launches)


def test_a_large_result_on_cpu_and_pytorch_tensors():
    a, b, residual = torch.randn(1100, 8), torch.randn(8, 1000), torch.randn(1100, 1000)
    c = kernels.gemm(a, b, epilogue=gated, operands=(b[0], residual))
    expected = by_numpy((a.double() @ b.double()).numpy(), b[0].numpy(), residual.numpy())
    assert_close(c.numpy(), expected, FLOAT32)


def test_an_empty_sum_is_zero_before_it(device, dtype):
    a, b = np.ones((3, 0), dtype), np.ones((0, 5), dtype)
    c = kernels.gemm(a, b, epilogue=lambda x, row, column: x + row * 5 + column, device=device)
    assert (c.ravel() == np.arange(15)).all()


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"epilogue": gated}, TypeError, "0 more for the operands"),
        ({"operands": [np.ones(4)]}, TypeError, "epilogue must be a function"),
        ({"epilogue": gated, "operands": np.ones((2, 4))}, TypeError, "tuple of arrays"),
        ({"epilogue": gated, "operands": [np.ones(4), np.ones(3)]}, ValueError, r"operands\[1\]"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        kernels.gemm(np.ones((4, 4)), np.ones((4, 4)), **options)
