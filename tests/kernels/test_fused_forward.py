import numpy as np
import pytest
import torch

from nbops import kernels
from nbops.dtypes import FLOAT16, FLOAT32, accumulator
from nbops.runtime.devices import CPU
from tests.kernels import reference
from tests.kernels.reference import EPS, ON_MMA, assert_close, each_float, normal, wide


def check_conv_bn(rng, dtype, device, shape, taps, prologue, store=np.asarray, filters=24, **conv):
    sums, name = accumulator(dtype), conv.pop("activation", "relu")
    x = normal(rng, shape, dtype)
    weight = normal(rng, (filters, shape[-1] // conv.get("groups", 1), taps, taps), dtype)
    gamma, beta, running_mean = normal(rng, (3, filters), sums)
    running_var = rng.uniform(1, 2, filters).astype(sums)
    spread = 4 if name == "relu6" else 1  # so that many values pass 6
    vectors = {each: spread * normal(rng, shape[-1], sums) for each in prologue}
    running = wide(running_mean), wide(running_var)

    result = kernels.fused_scale_bias_relu_conv_bn(
        *map(store, (x, weight, gamma, beta, running_mean, running_var)),
        **{name: store(vector) for name, vector in vectors.items()},
        **conv,
        activation=name,
        momentum=0.25,
        device=device,
    )

    result = type(result)(*map(CPU.to_numpy, result))
    np.testing.assert_equal([running_mean, running_var], [v.numpy() for v in running])
    activation = wide(x)
    if prologue:
        centred = activation - wide(vectors.get("mean", 0))
        z = centred * wide(vectors["scale"]) + wide(vectors["bias"])
        activation = getattr(torch.nn.functional, name)(z)
    assert_close(result.output, reference.conv2d(activation, wide(weight), **conv), dtype)
    y = wide(result.output)
    normalised = reference.batch_norm(y, wide(gamma), wide(beta), running, momentum=0.25)
    var = y.var((0, 1, 2), correction=0)
    expected = [y.mean((0, 1, 2)), var, (var + EPS) ** -0.5, wide(gamma) * (var + EPS) ** -0.5]
    for actual, exact in zip(result[1:], [*expected, *running], strict=True):
        assert_close(actual, exact, sums)
    assert_close((result.output - result.mean) * result.scale + beta, normalised, sums)


@pytest.mark.parametrize("prologue", [(), ("scale", "bias"), ("mean", "scale", "bias")], ids=len)
@pytest.mark.parametrize(
    "shape, taps, conv",
    [
        ((2, 5, 7, 16), 1, {}),
        ((3, 9, 11, 8), 3, {"padding": 1}),
        ((1, 9, 8, 3), 5, {"stride": 2, "padding": ((2, 1), (0, 3))}),
    ],
)
def test_conv_bn(device, dtype, rng, shape, taps, conv, prologue):
    check_conv_bn(rng, dtype, device, shape, taps, prologue, **conv)


@each_float
def test_conv_bn_dtypes(device, rng, element):
    check_conv_bn(rng, element, device, (2, 4, 4, 8), 3, ("scale", "bias"), padding=1)


@pytest.mark.quick_on_cuda
def test_conv_bn_awkward_storage(device, dtype, rng, store):
    check_conv_bn(rng, dtype, device, (2, 3, 4, 8), 1, ("mean", "scale", "bias"), store)


def statistics(values, dtype, device):
    """Of one channel, through a convolution that copies it, and the normalised values."""
    x = np.array(values, dtype).reshape(1, 1, -1, 1)
    one, zero = np.ones(1), np.zeros(1)
    weight = np.ones((1, 1, 1, 1), dtype)
    result = kernels.fused_scale_bias_relu_conv_bn(x, weight, one, zero, zero, one, device=device)
    return result, ((result.output - result.mean) * result.scale).ravel()


@ON_MMA
def test_the_variance_survives_a_large_mean(device):
    result, y = statistics([20000, 20001, 20002, 20003], FLOAT32, device)
    assert result.var.item() == pytest.approx(1.25, rel=1e-6)
    np.testing.assert_allclose(y, [-1.341635, -0.447212, 0.447212, 1.341635], atol=1e-6)


@pytest.mark.parametrize("count", [7, 333])
@ON_MMA
def test_a_large_constant_channel_normalises_to_zero(device, count):
    result, y = statistics([3000001] * count, FLOAT32, device)
    assert result.var.item() == 0
    np.testing.assert_array_equal(y, 0)


def test_float16_is_widened_before_it_is_squared(device):
    result, y = statistics([-400, 400, -400, 400], FLOAT16, device)
    assert result.var.item() == 160000
    np.testing.assert_allclose(y, [-1, 1, -1, 1], atol=1e-6)


@pytest.mark.quick_on_cuda
def test_the_running_variance_is_unbiased(device, dtype):
    result, _ = statistics([1, 5], dtype, device)
    assert result.running_var.item() == pytest.approx(1.7)


def test_one_value_has_no_batch_statistics(device, dtype):
    with pytest.raises(ValueError, match="more than one value per channel"):
        statistics([7], dtype, device)


@pytest.mark.parametrize("n, c, running", [(0, 3, 2), (2, 0, 1.8)])
def test_conv_bn_of_empty_arrays(device, dtype, n, c, running):
    x, weight = np.ones((n, 3, 3, c), dtype), np.ones((8, c, 1, 1), dtype)
    result = kernels.fused_scale_bias_relu_conv_bn(x, weight, *np.full((4, 8), 2.0), device=device)
    np.testing.assert_array_equal(result.output, np.zeros((n, 3, 3, 8), dtype), strict=True)
    np.testing.assert_allclose([result.running_mean, result.running_var], running, rtol=1e-6)


def check_add_relu(rng, dtype, device, shape, mode, store=np.asarray):
    x1, x2 = normal(rng, (2, *shape), dtype)
    mean1, scale1, bias1, mean2, scale2, bias2 = normal(rng, (6, shape[-1]), accumulator(dtype))
    z = (wide(x1) - wide(mean1)) * wide(scale1) + wide(bias1)
    given = {"x1": x1, "scale1": scale1, "bias1": bias1, "mean1": mean1}
    if mode == "shortcut":
        z += wide(x2)
        given |= {"x2": x2}
    if mode == "dual":
        z += (wide(x2) - wide(mean2)) * wide(scale2) + wide(bias2)
        given |= {"x2": x2, "scale2": scale2, "bias2": bias2, "mean2": mean2}
    given = {name: store(array) for name, array in given.items()}
    assert_close(kernels.fused_scale_bias_add_relu(**given, device=device), z.relu(), dtype)


@pytest.mark.parametrize("mode", ["plain", "shortcut", "dual"])
@pytest.mark.parametrize("shape", [(2, 5, 3, 24), (7, 5), (3,), (0, 8)], ids=str)
def test_add_relu(device, dtype, rng, shape, mode):
    check_add_relu(rng, dtype, device, shape, mode)


@each_float
def test_add_relu_dtypes(device, rng, element):
    check_add_relu(rng, element, device, (2, 3, 3, 8), "dual")


@pytest.mark.quick_on_cuda
def test_add_relu_awkward_storage(device, dtype, rng, store):
    check_add_relu(rng, dtype, device, (2, 3, 3, 8), "dual", store)


def test_relu_keeps_nan(device, dtype):
    x = np.array([np.nan, -2, 0, 3], dtype).reshape(1, 1, 4, 1)
    one, zero = np.ones(1), np.zeros(1)
    added = kernels.fused_scale_bias_add_relu(x, one, zero, device=device)
    convolved = kernels.fused_scale_bias_relu_conv_bn(
        x, np.ones((1, 1, 1, 1), dtype), one, zero, zero, one, scale=one, bias=zero, device=device
    )
    for result in (added, convolved.output):
        np.testing.assert_array_equal(result.ravel(), [np.nan, 0, 0, 3])


@ON_MMA
def test_add_relu_is_centred(device):
    x = np.full((7, 1), 3000001, FLOAT32)
    scale, bias = np.array([316.22775]), np.array([0.5])
    result = kernels.fused_scale_bias_add_relu(x, scale, bias, mean1=x[0], device=device)
    np.testing.assert_array_equal(result, 0.5)


def test_a_repeated_call_gives_each_array_its_own_place(device, dtype, rng):
    """The second skips validation and planning, though its arrays differ."""
    for _ in range(2):
        check_conv_bn(rng, dtype, device, (2, 5, 7, 16), 1, ("mean", "scale", "bias"))
        check_add_relu(rng, dtype, device, (2, 3, 3, 8), "dual")
