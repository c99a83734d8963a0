"""An optimiser's step on a GPU device takes many tensors in each launch."""

import numpy as np
import pytest
import torch

import nbops
from nbops import nn, ops

SHAPES = [(), (1,), (7, 3), (5, 4, 3, 3), (16385,), (0, 2), *[(3,)] * 62]
each_device = pytest.mark.parametrize("device", ["emulator", "cuda"])


def named(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    arrays = [np.asarray(rng.standard_normal(shape), dtype) for shape in SHAPES]
    if seed != 1:  # so that the gradients are laid out unlike the rest
        arrays[3] = np.ascontiguousarray(arrays[3].transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)
    return {f"p{i}": array for i, array in enumerate(arrays)}


def on(device, arrays):
    return {name: nbops.tensor(array, device=device) for name, array in arrays.items()}


def step(params, grads, velocity, scale):
    grads, finite = scale.unscaled(grads)
    options = {"momentum": 0.9, "weight_decay": 0.01, "where": finite}
    return *nn.sgd_update(params, grads, velocity, 0.5, **options), finite


def step_of_pytorch(params, grads, velocity):
    leaves = [torch.tensor(array).double() for array in params.values()]
    optimiser = torch.optim.SGD(leaves, 0.5, 0.9, weight_decay=0.01)
    for leaf, grad, old in zip(leaves, grads.values(), velocity.values(), strict=True):
        leaf.grad = torch.tensor(grad).double() / 3
        optimiser.state[leaf]["momentum_buffer"] = torch.tensor(old).double()
    optimiser.step()
    return leaves, [optimiser.state[leaf]["momentum_buffer"] for leaf in leaves]


@each_device
@pytest.mark.parametrize(
    ("dtype", "tolerance"),
    [
        (np.float32, 1e-6),
        pytest.param(np.float16, 3e-3, marks=pytest.mark.sweep),
        pytest.param(np.float64, 1e-14, marks=pytest.mark.sweep),
    ],
)
def test_a_step_is_pytorchs_in_few_launches(device, dtype, tolerance):
    given = [named(seed, dtype) for seed in range(3)]
    with nbops.profile() as profile:
        *found, finite = step(*(on(device, each) for each in given), nn.LossScale(np.float32(3)))
    assert finite.item()
    assert len(profile.launches) == 5
    for ours, theirs in zip(found, step_of_pytorch(*given), strict=True):
        assert list(ours) == list(given[0])
        assert ours["p3"].numpy().transpose(0, 2, 3, 1).flags.c_contiguous
        for tensor, expected in zip(ours.values(), theirs, strict=True):
            assert tensor.dtype == dtype
            np.testing.assert_allclose(tensor.numpy(), expected, tolerance, tolerance)


@each_device
@pytest.mark.parametrize(("name", "value"), [("p4", np.inf), ("p67", np.nan), ("p0", 3e38)])
def test_one_overflow_anywhere_stops_the_step(device, name, value):
    params, grads, velocity = map(named, range(3))
    grads[name].flat[-1] = value
    given = [on(device, each) for each in (params, grads, velocity)]
    *found, finite = step(*given, nn.LossScale(np.float32(0.5)))
    assert not finite.item()
    for ours, before in zip(found, (params, velocity), strict=True):
        for tensor, array in zip(ours.values(), before.values(), strict=True):
            np.testing.assert_array_equal(tensor.numpy(), array)


def test_a_step_can_be_differentiated():
    def total(grads, device):
        params, _, _ = step(on(device, few), grads, on(device, few), nn.LossScale(np.float32(4)))
        return sum(ops.sum(param) for param in params.values())

    few = dict(list(named(0).items())[:5])
    for slope in nbops.grad(total)(on("emulator", few), "emulator").values():
        np.testing.assert_array_equal(slope.numpy(), -0.5 / 4)
