"""The native batch norm and max pooling against PyTorch, on small and ragged arrays."""

import numpy as np
import pytest
import torch

import nbops
from nbops import nn, ops
from nbops.kernels.cpu import channelwise
from nbops.ops.layers import native
from nbops.runtime.cpu import host_memory


@pytest.fixture(autouse=True)
def forced(monkeypatch):
    """Several tasks for any array, and outputs that start as NaN."""
    blocks = channelwise._blocks
    monkeypatch.setattr(native, "SMALL_ELEMENTS", 1)
    monkeypatch.setattr(channelwise, "_blocks", lambda count, each, _=0: blocks(count, each, 200))
    monkeypatch.setattr(host_memory, "empty", lambda shape, dtype: np.full(shape, np.nan, dtype))


def assert_matches(ours, theirs, arrays, tolerance, device):
    with nbops.profile() as profile:
        y, pullback = nbops.vjp(ours, *(nbops.tensor(x, device=device) for x in arrays))
        g = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
        results = y, *pullback(nbops.tensor(g, device=device))
    assert device == "cpu" or len({launch.name for launch in profile.launches} - {"repack"}) >= 2
    x, *vectors = (torch.tensor(array.astype(np.float64), requires_grad=True) for array in arrays)
    wanted = theirs(x.permute(0, 3, 1, 2), *vectors).permute(0, 2, 3, 1)
    gradients = torch.autograd.grad(wanted, (x, *vectors), torch.tensor(g.astype(np.float64)))
    for found, expected, like in zip(results, (wanted, *gradients), (y, *arrays), strict=True):
        assert found.dtype == like.dtype
        np.testing.assert_allclose(found.numpy(), expected.detach(), rtol=tolerance, atol=tolerance)


def batch_norm_of_pytorch(x, gamma, beta):
    return torch.nn.functional.batch_norm(x, None, None, gamma, beta, training=True)


TYPES = [
    ("cpu", np.float32, 1e-5),
    ("cpu", np.float64, 1e-12),
    ("emulator", np.float16, 2e-3),
    ("cuda", np.float16, 2e-3),
    pytest.param("emulator", np.float32, 1e-5, marks=pytest.mark.sweep),
    pytest.param("emulator:sm_75", np.float64, 1e-12, marks=pytest.mark.sweep),
]
each_type = pytest.mark.parametrize(("device", "dtype", "tolerance"), TYPES)


@each_type
@pytest.mark.parametrize("channels", [1, 37])
def test_batch_norm(channels, device, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 15, 7, 2 * channels)).astype(dtype)[..., ::2]
    vectors = rng.standard_normal((2, channels)).astype(dtype)
    assert_matches(ops.batch_norm, batch_norm_of_pytorch, (x, *vectors), tolerance, device)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_batch_norm_loses_no_digits_to_a_large_mean(device):
    x = nbops.tensor(np.arange(20000, 20004, dtype="f")[:, None], device=device)
    y, _, var = ops.batch_norm(x, return_stats=True)
    assert var.item() == 1.25
    wanted = [-1.341635, -0.447212, 0.447212, 1.341635]
    np.testing.assert_allclose(y[:, 0].numpy(), wanted, rtol=1e-5)
    constant = nbops.tensor(np.full((707, 1), 3000001, "f"), device=device)
    np.testing.assert_array_equal(ops.batch_norm(constant).numpy(), 0)


@each_type
@pytest.mark.parametrize(
    "window", [(3, 2, 1), (2, 2, 0), ((3, 2), (1, 3), (1, 0)), (2, 3, 1), (5, 1, 2)]
)
def test_max_pool_with_ties_infinities_and_a_nan(window, device, dtype, tolerance):
    x = np.random.default_rng(0).integers(-2, 2, (3, 9, 8, 37)).astype(dtype)
    x[1, :4, :4], x[2, 3, 3] = -np.inf, np.nan
    ours, theirs = nn.MaxPool2d(*window), torch.nn.MaxPool2d(*window)
    assert_matches(ours, lambda x: theirs(x.contiguous()), [x], tolerance, device)
