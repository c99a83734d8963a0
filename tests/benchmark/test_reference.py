import numpy as np
import pytest
import torch

from nbops.benchmark.suites import reference
from nbops.kernels.geometry import ConvGeometry
from tests.kernels import reference as pytorch

GEOMETRY = ConvGeometry(2, 9, 8, 3, 4, 3, 2, (2, 1), ((1, 0), (2, 1)), (1, 2))


def convolve(x, weight):
    return pytorch.conv2d(x, weight, GEOMETRY.stride, GEOMETRY.padding, GEOMETRY.dilation)


def assert_equal(actual, expected):
    assert reference.relative_error(actual, expected.detach().numpy()) < 1e-12


def test_the_convolution_is_that_of_pytorch():
    rng = np.random.default_rng(0)
    x, weight = rng.normal(size=GEOMETRY.input_shape), rng.normal(size=GEOMETRY.weight_shape)
    assert_equal(reference.conv(GEOMETRY, x, weight), convolve(*map(torch.tensor, (x, weight))))


@pytest.mark.parametrize("mode", ["plain", "shortcut", "dual"])
def test_the_fused_backward_is_that_of_pytorch(mode):
    rng = np.random.default_rng(0)
    shape = GEOMETRY.input_shape
    norms = [pytorch.random_batch_norm(rng, shape, np.float64) for _ in range(1 + (mode == "dual"))]
    weight, dy = rng.normal(size=GEOMETRY.weight_shape), rng.normal(size=GEOMETRY.output_shape)
    residual = rng.normal(size=shape) if mode == "shortcut" else None
    grad_add = rng.normal(size=shape)
    leaves = {"weight": weight, "residual": residual}
    for suffix, bn in zip(("", "2"), norms, strict=False):
        leaves |= {f"{name}{suffix}": getattr(bn, name) for name in ("input", "gamma", "beta")}
    t = {name: pytorch.wide(value, True) for name, value in leaves.items() if value is not None}
    z = pytorch.batch_norm(t["input"], t["gamma"], t["beta"]) + t.get("residual", 0)
    if mode == "dual":
        z = z + pytorch.batch_norm(t["input2"], t["gamma2"], t["beta2"])
    outputs = convolve(z.relu(), t["weight"]), z.relu()
    torch.autograd.backward(outputs, (torch.tensor(dy), torch.tensor(grad_add)))

    gradients = reference.fused_backward(GEOMETRY, dy, weight, norms, residual, grad_add)._asdict()
    assert {name for name, value in gradients.items() if value is not None} == set(t)
    for name, leaf in t.items():
        assert_equal(gradients[name], leaf.grad)
