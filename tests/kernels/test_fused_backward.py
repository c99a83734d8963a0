import numpy as np
import pytest
import torch

from nbops import kernels
from nbops.dtypes import FLOAT16, FLOAT32, FLOAT64, accumulator
from nbops.kernels.geometry import ConvGeometry
from tests.kernels import reference
from tests.kernels.reference import (
    ON_MMA,
    ON_WGMMA,
    assert_close,
    each_float,
    normal,
    random_batch_norm,
    wide,
)

MODES = ["plain", "shortcut", "dual"]


class Unit:
    """Random inputs of one batch norm, ReLU and convolution, with PyTorch's gradients."""

    def __init__(
        self, rng, dtype, mode="plain", add=False, shape=(2, 6, 5, 16), taps=3, filters=24, **conv
    ):
        self.dtype, self.activation = np.dtype(dtype), conv.pop("activation", "relu")
        self.conv = conv or {"padding": taps // 2}
        self.weight = normal(rng, (filters, shape[-1] // conv.get("groups", 1), taps, taps), dtype)
        output_shape = ConvGeometry.parse(shape, self.weight.shape, **self.conv).output_shape
        self.grad_output = normal(rng, output_shape, dtype)
        self.bn = random_batch_norm(rng, shape, dtype)
        if self.activation == "relu6":  # so that many values pass 6
            self.bn = self.bn._replace(gamma=4 * self.bn.gamma, beta=self.bn.beta + 3)
        self.options = {}
        if mode == "shortcut":
            self.options["residual"] = normal(rng, shape, dtype)
        if mode == "dual":
            self.options["bn2"] = random_batch_norm(rng, shape, dtype)
        if add:
            self.options["grad_add"] = normal(rng, shape, dtype)

    def forward(self):
        """The ReLU's output, and the leaves by the names of their gradients."""
        leaves, z = {"weight": wide(self.weight, True)}, 0
        for suffix, bn in (("", self.bn), ("2", self.options.get("bn2"))):
            if bn is not None:
                own = {name + suffix: wide(getattr(bn, name), True) for name in self.LEAVES}
                z = z + reference.batch_norm(*own.values())
                leaves |= own
        if "residual" in self.options:
            leaves["residual"] = wide(self.options["residual"], True)
            z = z + leaves["residual"]
        return getattr(torch.nn.functional, self.activation)(z), leaves

    LEAVES = ("input", "gamma", "beta")

    def expected(self):
        activation, leaves = self.forward()
        y = reference.conv2d(activation, leaves["weight"], **self.conv)
        loss = (y * wide(self.grad_output)).sum()
        loss = loss + (activation * wide(self.options.get("grad_add", 0))).sum()
        return dict(zip(leaves, torch.autograd.grad(loss, list(leaves.values())), strict=True))

    def run(self, device, store=np.asarray, **extra):
        def stored(value):
            return type(value)(*map(store, value)) if isinstance(value, tuple) else store(value)

        arrays = map(stored, (self.grad_output, self.weight, self.bn))
        options = {name: stored(value) for name, value in self.options.items()}
        return kernels.fused_dconv_drelu_dbn(
            *arrays, **options, **self.conv, **extra, activation=self.activation, device=device
        )

    def check(self, gradients):
        expected = self.expected()
        for name, actual in gradients._asdict().items():
            if name in expected:
                dtype = accumulator(self.dtype) if actual.ndim == 1 else self.dtype
                assert_close(actual, expected[name], dtype, precision=self.dtype)
            else:
                assert actual is None


def resolve(pending):
    scale, average, mean, slope = pending.coefficients
    masked, x = (array.astype(scale.dtype) for array in pending[:2])
    return (scale * ((masked - average) - (x - mean) * slope)).astype(pending.masked.dtype)


@pytest.mark.parametrize(
    "mode, add, saved",
    [
        pytest.param(mode, add, saved, marks=ON_WGMMA if (add + saved + turn) % 2 else ON_MMA)
        for turn, mode in enumerate(MODES)
        for add in (False, True)
        for saved in (False, True)
    ],
)
@pytest.mark.quick_on_cuda
def test_modes(device, dtype, rng, mode, add, saved):
    unit = Unit(rng, dtype, mode, add, taps=3 if add == saved else 1)
    if saved:
        unit.options["conv_input"] = unit.forward()[0].detach().numpy().astype(dtype)
    unit.check(unit.run(device))


@pytest.mark.parametrize(
    "shape, taps, conv",
    [
        ((2, 7, 8, 8), 3, {"stride": 2, "padding": 1}),
        ((2, 6, 7, 8), 1, {"stride": 2}),
        ((1, 7, 7, 8), 3, {"dilation": 2, "padding": 2}),
        ((3, 5, 4, 5), 2, {"stride": (1, 3), "padding": ((2, 0), (0, 1))}),
        ((2, 13, 11, 72), 3, {"padding": 1}),
    ],
)
def test_geometries(device, dtype, rng, shape, taps, conv):
    unit = Unit(rng, dtype, "shortcut", True, shape, taps, **conv)
    unit.check(unit.run(device))


@pytest.mark.parametrize("steps", [(2, 2), (3, 1)])
@pytest.mark.quick_on_cuda
def test_grad_add_from_a_strided_consumer(device, dtype, rng, steps):
    unit = Unit(rng, dtype, "shortcut", False, (2, 7, 6, 16), taps=1)
    spread = np.zeros_like(unit.bn.input)
    touched = spread[:, :: steps[0], :: steps[1]]
    touched[...] = normal(rng, touched.shape, dtype)
    gradients = unit.run(device, grad_add=touched.copy(), grad_add_stride=steps)
    unit.options["grad_add"] = spread
    unit.check(gradients)
    with pytest.raises(ValueError, match="grad_add"):
        unit.run(device, grad_add_stride=steps)


@each_float
def test_dtypes(device, rng, element):
    unit = Unit(rng, element)
    unit.check(unit.run(device))


@pytest.mark.quick_on_cuda
def test_awkward_storage(device, dtype, rng, store):
    unit = Unit(rng, dtype, "dual", True, (2, 3, 4, 8), taps=1)
    unit.check(unit.run(device, store))


def test_inputs_are_untouched_and_results_repeat(device, dtype, rng):
    unit = Unit(rng, dtype, "shortcut", True)
    inputs = [unit.grad_output, unit.weight, *unit.bn, *unit.options.values()]
    before = [array.copy() for array in inputs]
    np.testing.assert_equal(unit.run(device), unit.run(device))
    np.testing.assert_equal(inputs, before)


@pytest.mark.parametrize("mode", MODES)
@ON_MMA
def test_deferred_gradients_stand_for_the_real_ones(device, dtype, rng, mode):
    unit = Unit(rng, dtype, mode)
    gradients = unit.run(device, defer=True)
    second = resolve(gradients.input2) if mode == "dual" else None
    unit.check(gradients._replace(input=resolve(gradients.input), input2=second))


@pytest.mark.parametrize(
    "conv",
    [
        pytest.param({"padding": 1}, marks=ON_WGMMA),
        pytest.param({"padding": 1, "stride": 2}, marks=ON_MMA),
    ],
)
def test_a_pending_gradient_serves_as_grad_output(device, dtype, rng, conv):
    unit = Unit(rng, dtype, **conv)
    shape = unit.grad_output.shape
    coefficients = normal(rng, (4, shape[-1]), accumulator(dtype))
    pending = kernels.PendingGradient(unit.grad_output, normal(rng, shape, dtype), coefficients)
    unit.grad_output = resolve(pending)
    x, weight, options = unit.bn.input, unit.weight, {**conv, "device": device}
    unit.check(kernels.fused_dconv_drelu_dbn(pending, weight, unit.bn, **options))

    exact = wide(x, True), wide(weight, True)
    dx, dw = torch.autograd.grad(reference.conv2d(*exact, **conv), exact, wide(unit.grad_output))
    assert_close(kernels.conv2d_dgrad(pending, weight, x.shape, **options), dx, dtype)
    assert_close(kernels.conv2d_wgrad(x, pending, weight.shape, **options), dw, dtype)


@pytest.mark.quick_on()
def test_a_pending_gradient_in_float64(device, rng):
    """A GPU forms it by a launch of its own."""
    test_a_pending_gradient_serves_as_grad_output(device, FLOAT64, rng, {"padding": 1})


def identity_backward(x, grad_output, device, gamma=1, beta=0):
    channels = x.shape[-1]
    bn = reference.saved_batch_norm(x, np.full(channels, gamma), np.full(channels, beta))
    weight = np.eye(channels, dtype=x.dtype)[:, :, None, None]
    return kernels.fused_dconv_drelu_dbn(grad_output, weight, bn, device=device)


def test_the_relu_gradient_is_zero_at_zero_even_for_an_infinite_gradient(device, dtype):
    x = np.array([-1, 0, 1], dtype).reshape(1, 1, 3, 1)
    dy = np.array([np.inf, 5, 2], dtype).reshape(x.shape)
    assert identity_backward(x, dy, device).beta.tolist() == [2]


@ON_MMA
def test_a_large_constant_channel_is_centred(device):
    x = np.full((1, 1, 7, 1), 3000001, FLOAT32)
    dy = np.arange(-3, 4, dtype=FLOAT32).reshape(x.shape) + 1
    gradients = identity_backward(x, dy, device, beta=0.5)
    assert (gradients.gamma.item(), gradients.beta.item(), gradients.weight.item()) == (0, 7, 3.5)
    assert_close(gradients.input, (dy - 1) / np.sqrt(reference.EPS), FLOAT32)


def test_float16_sums_do_not_overflow(device):
    x = np.tile(np.array([0, 1], FLOAT16)[:, None], (2, 8, 4, 8))
    gradients = identity_backward(x, np.full_like(x, 1024), device, beta=2)
    np.testing.assert_array_equal(gradients.beta, 131072)
    np.testing.assert_array_equal(gradients.gamma, 0)
    np.testing.assert_array_equal(gradients.input, 0)


@pytest.mark.parametrize("defer", [False, True])
@pytest.mark.quick_on_cuda
def test_an_empty_batch_has_zero_gradients(device, dtype, defer):
    x, ones = np.ones((0, 4, 4, 3), dtype), np.ones(3)
    bn = kernels.SavedBatchNorm(x, ones, ones, ones, ones)
    weight = np.ones((3, 3, 1, 1), dtype)
    gradients = kernels.fused_dconv_drelu_dbn(x, weight, bn, bn2=bn, defer=defer, device=device)
    assert (resolve(gradients.input2) if defer else gradients.input2).shape == x.shape
    np.testing.assert_array_equal(gradients.weight, np.zeros_like(weight), strict=True)
    assert gradients.gamma.tolist() == gradients.beta2.tolist() == [0, 0, 0]


def test_grad_add_flows_past_a_convolution_with_no_filters(device, dtype, rng):
    unit = Unit(rng, dtype, add=True)
    unit.weight[...] = 0
    expected = unit.expected()
    unit.weight, unit.grad_output = unit.weight[:0], unit.grad_output[..., :0]
    gradients = unit.run(device)
    assert gradients.weight.shape == unit.weight.shape
    assert_close(gradients.input, expected["input"], dtype)
