"""The native batch norm and max pooling against PyTorch, on small and ragged arrays."""

import numpy as np
import pytest
import torch

import nbops
from nbops import ops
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


def assert_matches(ours, theirs, arrays, tolerance):
    y, pullback = nbops.vjp(ours, *arrays)
    g = np.random.default_rng(1).standard_normal(y.shape).astype(y.dtype)
    x, *vectors = (torch.tensor(array.astype(np.float64), requires_grad=True) for array in arrays)
    wanted = theirs(x.permute(0, 3, 1, 2), *vectors).permute(0, 2, 3, 1)
    gradients = torch.autograd.grad(wanted, (x, *vectors), torch.tensor(g).double())
    for found, expected in zip((y, *pullback(g)), (wanted, *gradients), strict=True):
        assert found.dtype == arrays[0].dtype
        np.testing.assert_allclose(found, expected.detach(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("channels", [1, 37])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-5), (np.float64, 1e-12)])
def test_batch_norm(channels, dtype, tolerance):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((3, 5, 7, 2 * channels)).astype(dtype)[..., ::2]
    vectors = rng.standard_normal((2, channels)).astype(dtype)

    def theirs(x, gamma, beta):
        return torch.nn.functional.batch_norm(x, None, None, gamma, beta, training=True)

    assert_matches(ops.batch_norm, theirs, (x, *vectors), tolerance)


def test_batch_norm_loses_no_digits_to_a_large_mean():
    y, _, var = ops.batch_norm(np.arange(20000, 20004, dtype="f")[:, None], return_stats=True)
    assert var.item() == 1.25
    np.testing.assert_allclose(y[:, 0], [-1.341635, -0.447212, 0.447212, 1.341635], rtol=1e-5)
    np.testing.assert_array_equal(ops.batch_norm(np.full((707, 1), 3000001, "f")), 0)


@pytest.mark.parametrize(
    "window", [(3, 2, 1), (2, 2, 0), ((3, 2), (1, 3), (1, 0)), (2, 3, 1), (5, 1, 2)]
)
def test_max_pool_with_ties_infinities_and_a_nan(window):
    x = np.random.default_rng(0).integers(-2, 2, (3, 9, 8, 37)).astype(np.float32)
    x[1, :4, :4], x[2, 3, 3] = -np.inf, np.nan
    theirs = torch.nn.MaxPool2d(*window)
    assert_matches(
        lambda x: ops.max_pool2d(x, *window), lambda x: theirs(x.contiguous()), [x], 1e-5
    )
