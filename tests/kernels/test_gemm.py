import math

import numpy as np
import pytest
import torch

import nbops
from nbops import kernels
from nbops.dtypes import FLOAT16, FLOAT32, FLOAT64, INT32
from nbops.kernels.cpu import tiled_gemm
from nbops.kernels.cuda.config import TileConfig
from nbops.runtime.devices import CPU
from tests.kernels.reference import BFLOAT16, ON_MMA, assert_close, each_float, normal, placed, wide


def operands(rng, m, n, k, dtype):
    return normal(rng, (m, k), dtype), normal(rng, (k, n), dtype)


def int8_operands(rng, m, n, k):
    return rng.integers(-128, 128, (m, k), np.int8), rng.integers(-128, 128, (n, k), np.int8).T


@pytest.mark.parametrize(
    "m, n, k", [(1, 1, 1), (3, 5, 7), (64, 64, 64), (131, 70, 45), (2, 9, 1100)]
)
@pytest.mark.quick_on_cuda
def test_sizes(device, dtype, rng, m, n, k):
    a, b = operands(rng, m, n, k, dtype)
    out = np.full((m, n), np.nan, dtype)
    assert kernels.gemm(a, b, out=out, device=device) is out
    assert_close(out, wide(a) @ wide(b), dtype)


@each_float
def test_dtypes(device, rng, element):
    a, b = operands(rng, 37, 24, 40, element)
    assert_close(kernels.gemm(a, b, device=device), wide(a) @ wide(b), element)


@pytest.mark.parametrize("order_a, order_b", ["CF", "FC", "FF"])
@pytest.mark.quick_on_cuda
def test_transposed_operands(device, dtype, rng, order_a, order_b):
    a, b = operands(rng, 40, 24, 56, dtype)
    result = kernels.gemm(a.copy(order_a), b.copy(order_b), device=device)
    assert_close(result, wide(a) @ wide(b), dtype)


@pytest.mark.quick_on_cuda
def test_awkward_storage(device, dtype, rng, store):
    a, b = operands(rng, 16, 24, 32, dtype)
    bias = normal(rng, 24, FLOAT32)
    result = kernels.gemm(store(a), store(b), store(bias), device=device)
    assert_close(result, wide(a) @ wide(b) + wide(bias), dtype)


@pytest.mark.parametrize(
    "batch_a, batch_b", [((3,), (3,)), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((1,), (2, 1, 2))]
)
@pytest.mark.quick_on_cuda
def test_batches_broadcast(device, dtype, rng, batch_a, batch_b):
    a, b = normal(rng, (*batch_a, 5, 16), dtype), normal(rng, (*batch_b, 16, 8), dtype)
    assert_close(kernels.gemm(a, b, device=device), wide(a) @ wide(b), dtype)


def leaky(x):
    return x if x > 0 else math.expm1(x)


@pytest.mark.parametrize(
    "activation, expected",
    [("relu", torch.relu), ("gelu", torch.nn.functional.gelu), (leaky, torch.nn.functional.elu)],
)
def test_bias_and_activation(device, dtype, rng, activation, expected):
    a, b = operands(rng, 19, 24, 8, dtype)
    bias = normal(rng, 24, dtype)
    result = kernels.gemm(a, b, bias, activation=activation, device=device)
    assert_close(result, expected(wide(a) @ wide(b) + wide(bias)), dtype)


def test_relu_keeps_nan(device, dtype):
    a = np.array([[np.nan], [-2], [0], [3]], dtype)
    result = kernels.gemm(a, np.ones((1, 1), dtype), activation="relu", device=device)
    np.testing.assert_array_equal(result[:, 0], [np.nan, 0, 0, 3])


def test_halves_accumulate_in_float32(device):
    ones = np.ones((1, 4104), BFLOAT16)
    assert kernels.gemm(ones, ones.T, out_dtype="float32", device=device).item() == 4104


@pytest.mark.quick_on_cuda
def test_int8_is_exact(device, rng):
    a, b = int8_operands(rng, 9, 20, 2100)
    a[0], b[:, 0] = 127, 127
    b[0, 0] = 126  # an odd sum past 2**24, which float32 cannot hold
    result = kernels.gemm(a, b, device=device)
    assert result.dtype == INT32
    np.testing.assert_array_equal(result, a.astype(np.int64) @ b.astype(np.int64))


@pytest.mark.parametrize("asked, out_dtype", [(None, FLOAT32), (np.float16, FLOAT16)])
def test_int8_is_dequantised_by_scales(device, rng, asked, out_dtype):
    a, b = int8_operands(rng, 9, 20, 50)
    rows, columns, bias = (normal(rng, size, FLOAT32) / 64 for size in (9, 20, 20))
    result = kernels.gemm(a, b, bias, scale_a=rows, scale_b=columns, out_dtype=asked, device=device)
    expected = wide(a) @ wide(b) * wide(rows)[:, None] * wide(columns) + wide(bias)
    assert_close(result, expected, out_dtype)


@ON_MMA
def test_tf32_is_at_least_as_good_as_float16(device, rng):
    a, b = operands(rng, 20, 24, 40, FLOAT32)
    result = kernels.gemm(a, b, tf32=True, device=device)
    assert_close(result, wide(a) @ wide(b), FLOAT32, precision=FLOAT16)


@pytest.mark.quick_on_cuda
def test_a_strided_out_keeps_its_gaps(device, dtype, rng):
    a, b = (placed(x, device) for x in operands(rng, 9, 8, 16, dtype))
    whole = placed(np.full((18, 16), np.nan, dtype), device)
    out = kernels.gemm(a, b, out=whole[::2, ::2], device=device)
    assert_close(out, wide(a) @ wide(b), dtype)
    assert np.isnan(CPU.to_numpy(whole)).sum() == whole.size - out.size


@pytest.mark.quick_on_cuda
def test_awkward_storage_of_out(device, dtype, rng, store):
    a, b = (placed(x, device) for x in operands(rng, 9, 8, 16, dtype))
    out = store(np.full((9, 8), np.nan, dtype))
    if isinstance(out, np.ndarray) and not out.flags.writeable:
        with pytest.raises(ValueError, match="out must be writable"):
            kernels.gemm(a, b, out=out, device=device)
    else:
        assert kernels.gemm(a, b, out=out, device=device) is out
        assert_close(out, wide(a) @ wide(b), dtype)


@pytest.mark.quick_on_cuda
def test_out_may_be_an_input(device, dtype, rng):
    a, b = (placed(x, device) for x in operands(rng, 72, 72, 72, dtype))
    kernels.gemm(a, b, out=np.empty_like(a), device=device)  # the same layout, without overlap
    expected = wide(a) @ wide(b)
    assert_close(kernels.gemm(a, b, out=a, device=device), expected, dtype)


@pytest.mark.parametrize(
    "shape_a, shape_b", [((0, 3), (3, 2)), ((2, 3), (3, 0)), ((0, 2, 3), (3, 2))]
)
def test_an_empty_result_needs_no_launch(device, dtype, shape_a, shape_b):
    a, b = np.ones(shape_a, dtype), np.ones(shape_b, dtype)
    with nbops.profile() as profile:
        assert kernels.gemm(a, b, device=device).shape == (a @ b).shape
    assert not profile.launches


@pytest.mark.quick_on_cuda
def test_an_empty_sum_still_gets_its_epilogue(device, dtype):
    a, b, bias = np.ones((2, 0), dtype), np.ones((0, 2), dtype), np.array([-1.0, 3.0])
    result = kernels.gemm(a, b, bias, activation="relu", device=device)
    np.testing.assert_array_equal(result, [[0, 3], [0, 3]])


@pytest.mark.quick_on_cuda
def test_a_repeated_call_sees_new_values_and_runs_on_its_device(device, dtype, rng):
    for _ in range(2):
        a, b = operands(rng, 8, 8, 8, dtype)
        with nbops.profile() as profile:
            assert_close(kernels.gemm(a, b, device=device), wide(a) @ wide(b), dtype)
        kinds = {launch.device.split(":")[0] for launch in profile.launches}
        assert kinds == {device.split(":")[0]}


@pytest.mark.parametrize("element", [torch.bfloat16, torch.float64])
def test_torch_tensors_come_back_as_torch_tensors(element):
    a, b = torch.tensor([[2, 3]], dtype=element), torch.tensor([[4], [5]], dtype=element)
    result = kernels.gemm(a, b, out_dtype=element)
    assert (result.dtype, result.tolist()) == (element, [[23]])
    out = torch.full((1, 1), torch.nan, dtype=element)
    assert kernels.gemm(a, b, out=out) is out
    assert out.item() == 23


def test_mixed_precision_results(rng):
    a, b = operands(rng, 5, 6, 7, FLOAT64)
    assert_close(kernels.gemm(a, b, out_dtype=FLOAT16), wide(a) @ wide(b), FLOAT16)


@pytest.mark.parametrize("device", ["cpu-tiled"], indirect=True)
def test_the_device_fixture_really_forces_the_native_kernel(device, monkeypatch):
    monkeypatch.setattr(tiled_gemm, "plan", lambda *_: lambda arrays: arrays["a"] + 7)
    assert kernels.gemm(*np.zeros((2, 1, 1), FLOAT32), device=device).item() == 7


def test_a_valid_call_does_not_vouch_for_an_equal_but_invalid_one():
    a = np.ones((2, 2), FLOAT32)
    kernels.gemm(a, a, tf32=True)
    with pytest.raises(TypeError, match="tf32"):
        kernels.gemm(a, a, tf32=1)


@pytest.mark.quick_on_cuda
def test_calls_that_differ_only_in_alignment_do_not_share_a_plan(device, dtype, rng):
    a, b = operands(rng, 16, 24, 32, dtype)
    for offset in (0, dtype.itemsize, 1, 0):
        memory = placed(np.concatenate([np.zeros(offset, "u1"), a.ravel().view("u1")]), device)
        shifted = memory[offset:].view(dtype).reshape(a.shape)
        result = kernels.gemm(shifted, placed(b, device), device=device)
        assert_close(result, wide(a) @ wide(b), dtype)


def test_a_block_of_one_warp_loads_half_a_swizzle_pattern_at_a_time(rng):
    a, b = operands(rng, 40, 72, 136, FLOAT16)
    result = kernels.gemm(a, b, config=TileConfig((32, 64, 64), (1, 1), 2), device="emulator")
    assert_close(result, wide(a) @ wide(b), FLOAT16)
