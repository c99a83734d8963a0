"""What is fused, and that fused kernels agree with independent references."""

import numpy as np
import pytest
import scipy.special
import torch

import nbops
from nbops import ops
from tests.compiler.programs import assert_close, check, on

DEVICES = pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
rng = np.random.default_rng(0)


def normal(device, *shapes, dtype="float32"):
    return on(device, *(rng.standard_normal(shape).astype(dtype) for shape in shapes))


@DEVICES
@pytest.mark.parametrize(
    ("name", "shape", "dtype"),
    [
        ("gelu", (7, 333), "float32"),
        ("softmax", (9, 1100), "float32"),
        ("softmax", (37, 5), "float16"),
        ("softmax_of_columns", (3, 6, 21), "float64"),
        ("layer_norm", (11, 264), "bfloat16"),
    ],
)
def test_a_composite_comes_back_as_one_kernel(device, name, shape, dtype):
    def function(lib, x, w, b):
        if name == "layer_norm":
            return lib.layer_norm(x, shape[-1:], w, b)
        return lib.gelu(x) if name == "gelu" else lib.softmax(x, 1)

    inputs = normal(device, shape, shape[-1], shape[-1], dtype=nbops.Spec((), dtype).dtype)
    with nbops.profile() as recorded:
        y = nbops.compile(lambda *inputs: function(ops, *inputs))(*inputs)
    twins = [torch.tensor(x.numpy().astype(np.float64)) for x in inputs]
    assert_close(y, function(torch.nn.functional, *twins).numpy().astype(y.dtype))
    assert len(recorded.launches) == 1


@DEVICES
def test_backward_recomputes_and_sums_parameter_gradients_in_the_same_kernel(device):
    def function(x, w, b):
        return ops.layer_norm(ops.gelu(x), w, b)

    arrays = [rng.standard_normal(shape) for shape in ((150, 40), 40, 40)]
    upstream = rng.standard_normal((150, 40))
    leaves = [nbops.tensor(x, device=device, requires_grad=True) for x in arrays]
    compiled = nbops.compile(function)
    compiled(*leaves).backward(upstream)
    for leaf, expected in zip(leaves, nbops.vjp(function, *arrays)[1](upstream), strict=True):
        assert_close(leaf.grad, expected)
    backward = compiled.program(*leaves, backward=True)
    assert backward.op_names().count("fused") == 1
    assert [value.shape for value in backward.inputs].count((150, 40)) == 2  # x and the cotangent


@DEVICES
@pytest.mark.parametrize("axis", [0, 2, (0, 1), (0, 2), None])
def test_reductions_that_span_tiles(device, axis):
    x, y = normal(device, (3, 70, 9001 if device == "cpu" and axis == 2 else 131), (70, 1))
    names = check(lambda x, y: ((x * y).sum(axis), (x - y).max(axis)), x, y)
    assert len(names) <= 3


def test_long_float32_sums_stay_accurate():
    x = np.full((64, 100_000), 0.1, np.float32)
    sums = nbops.compile(lambda x: (x.sum(), x.sum(1), x.reshape(-1, 4).sum(0), ops.softmax(x)))(x)
    for actual, expected in zip(sums, (640_000, 10_000, 160_000, 1e-5), strict=True):
        np.testing.assert_allclose(actual.numpy(), expected, rtol=5e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_cpus_elementary_functions_are_accurate_everywhere(dtype):
    references = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh")}
    references |= {"erf": scipy.special.erf}
    info = np.finfo(dtype)
    sizes = np.exp(rng.uniform(np.log(info.smallest_subnormal), np.log(info.max) - 1, 20_000))
    special = [0, np.inf, np.nan, 1, info.max, info.tiny, np.log(info.max) - 1e-3]
    x = np.concatenate([sizes, special, rng.uniform(0, 7, 50_000), rng.uniform(0, 800, 20_000)])
    x = np.concatenate([x, -x]).astype(dtype)
    results = nbops.compile(lambda x: [getattr(ops, name)(x) for name in references])(x)
    for (name, reference), result in zip(references.items(), results, strict=True):
        with np.errstate(all="ignore"):
            expected = reference(x.astype(np.float64)).astype(dtype)
        bounds = {"rtol": 4 * info.eps, "atol": 2 * info.smallest_subnormal}
        np.testing.assert_allclose(result.numpy(), expected, **bounds, err_msg=name)


@DEVICES
def test_float32_sine_and_cosine_of_any_size(device):
    near_zeros = np.arange(1, 50_000, 97) * np.pi / 2
    sizes = [np.exp(rng.uniform(-30, 88, 3000)), near_zeros, [0, np.inf, np.nan, 65536]]
    x = np.concatenate([*sizes, *map(np.negative, sizes)]).astype(np.float32)
    with nbops.profile() as recorded:
        results = nbops.compile(lambda x: (ops.sin(x), ops.cos(x)))(*on(device, x))
    for result, reference in zip(results, (np.sin, np.cos), strict=True):
        with np.errstate(invalid="ignore"):
            expected = reference(x.astype(np.float64))
        np.testing.assert_allclose(result.numpy(), expected, rtol=4 * np.finfo(np.float32).eps)
    assert ".f64" not in (recorded.launches[0].ptx or "")


@DEVICES
def test_half_precision_parameter_gradients_are_rounded_as_they_are_stored(device):
    inputs = normal(device, (40, 64), (40, 64), 64, 64, dtype="float16")
    names = check(lambda g, *inputs: nbops.vjp(ops.layer_norm, *inputs)[1](g), *inputs)
    assert len(names) == 3  # the gradients, and the sum of the tiles' parts for each parameter


@DEVICES
def test_nan_survives_relu_maximum_and_max(device):
    (x,) = on(device, np.array([np.nan, -2, 0, 3], np.float32))
    compiled = nbops.compile(lambda x: (ops.relu(x), ops.minimum(1, x), x.max()))
    expected = [np.nan, 0, 0, 3], [np.nan, -2, 0, 1], np.nan
    for actual, wanted in zip(compiled(x), expected, strict=True):
        np.testing.assert_array_equal(actual.numpy(), wanted)


@DEVICES
def test_fusion_keeps_ties(device):
    (x,) = on(device, np.array([1, 2, 2], np.float16))
    gradient = nbops.compile(nbops.grad(lambda x: ops.max(x / 3)))(x)
    np.testing.assert_allclose(gradient.numpy(), [0, 1 / 6, 1 / 6], rtol=1e-3)


@DEVICES
def test_a_product_is_never_contracted_with_a_subtraction(device):
    (x,) = on(device, np.array([[3.3e30, 1e30]], np.float32))
    np.testing.assert_array_equal(
        nbops.compile(lambda x: ops.softmax(x * 1.7))(x).numpy(), [[1, 0]]
    )


@DEVICES
def test_batch_norm_of_large_and_constant_channels(device):
    (x,) = on(device, np.array([[20000 + k, 3000001] for k in range(4)], np.float32))
    expected = [[y, 0] for y in (-1.341635, -0.447212, 0.447212, 1.341635)]
    np.testing.assert_allclose(nbops.compile(ops.batch_norm)(x).numpy(), expected, atol=1e-5)


@DEVICES
def test_integers_bools_and_types_that_are_left_to_the_array_library(device):
    def function(x, n, small):
        odd = (n & 1) == 1
        picked = ops.where(odd ^ (x > 0), n * n - 3, -abs(n))
        return odd, picked, picked.sum(0), (x * 9).astype("int32").min(1), small + small, n // 2

    n = rng.integers(-(2**30), 2**30, (6, 11))
    check(function, *normal(device, (6, 11)), *on(device, n, n.astype(np.uint8)))


@DEVICES
def test_rows_of_several_axes_with_uneven_operands(device):
    x, w = normal(device, (5, 6, 4), (4, 1))
    check(lambda x, w: ops.softmax(x.transpose(0, 2, 1) * w, (1, 2)), x, w)


@DEVICES
def test_layout_ops_cost_no_kernel(device):
    def function(x, y):
        left, right = ops.split(x.reshape(6, 20), 2, axis=1)
        return ops.tanh(left[::-1].T) * right.T + y[1, ::2, None]

    assert len(check(function, *normal(device, (3, 40), (2, 20)))) == 1


@pytest.mark.parametrize(
    ("device", "activation"),
    [("cpu", ops.gelu), ("cpu", ops.tanh), ("emulator", ops.relu), ("emulator", ops.sigmoid)],
)
def test_bias_and_activation_go_into_the_epilogue(device, activation):
    x, w, b = normal(device, (20, 32), (24, 32), 24)
    names = check(lambda x, w, b: activation(ops.linear(x, w, b)), x, w, b)
    assert names == ["gemm"]


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 1, 7, 300), (5, 300, 19)),
        ((2, 101, 5), (5, 270)),
        ((13, 2500), (2500, 3)),
        ((4, 0), (0, 3)),
        ((9, 1), (1, 9)),
        ((9, 30), (30, 1)),
        pytest.param((260, 270), (270, 280), marks=pytest.mark.sweep),
    ],
)
def test_products_on_the_cpu(a, b):
    left, right = rng.standard_normal(a), rng.standard_normal(b)
    compiled = nbops.compile(ops.matmul)
    assert_close(compiled(left, right), left @ right)
    assert_close(compiled(left.mT.copy().mT, right.mT.copy().mT), left @ right)


def test_gpu_kernels_use_wide_accesses_shuffles_and_no_float64():
    x, w = normal("emulator", (16, 1024), 1024, dtype="float16")
    with nbops.profile() as recorded:
        nbops.compile(lambda x, w: ops.softmax(ops.gelu(x * w) / 3))(x, w)
    (launch,) = recorded.launches
    assert "ld.global.v4" in launch.ptx and "st.global.v4" in launch.ptx
    assert "shfl.sync" in launch.ptx and ".f64" not in launch.ptx
    assert launch.report.footprint_bytes == 2 * x.numpy().nbytes + w.numpy().nbytes
    assert launch.report.bank_conflicts == launch.code.resources.stack_bytes == 0
