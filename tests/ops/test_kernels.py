"""Matrix products and convolutions, and their gradients, run the device's own kernels."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import nbops
from nbops import ops


@pytest.mark.parametrize("device", ["emulator", "cuda"])
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (ops.linear, [(2, 3, 5), (4, 5), (4,)]),
        (lambda x, w: ops.conv2d(x, w, 2, 1), [(1, 4, 5, 3), (2, 3, 3, 2)]),
    ],
)
def test_second_order_gradients_on_the_gpu_kernels(f, shapes, device, share_kernels):
    def penalty(inputs):
        gradients = nbops.grad(lambda inputs: ops.sin(f(*inputs)).sum())(inputs)
        return sum((g * g).sum() for g in gradients)

    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(shape) for shape in shapes]
    with nbops.profile() as profile:
        found = nbops.grad(penalty)([nbops.tensor(x, device=device) for x in arrays])
    for ours, on_cpu in zip(found, nbops.grad(penalty)(arrays), strict=True):
        assert_allclose(ours.numpy(), on_cpu, rtol=1e-10)
    # One forward product, two for its gradient, and two more for each of those three.
    assert len(profile.launches) >= 9
    assert all(launch.ptx for launch in profile.launches)


def test_large_and_integer_products_on_the_cpu():
    a = np.random.default_rng(0).integers(-128, 128, (70, 70))
    assert_allclose(ops.matmul(a.astype(float), a.T), a @ a.T)
    assert ops.matmul(a, a).dtype == np.int64
    small = a.astype(np.int8)
    np.testing.assert_array_equal(ops.matmul(small, small), (a @ a).astype(np.int32), strict=True)
