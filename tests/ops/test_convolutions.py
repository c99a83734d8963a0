"""What the generic tests of the catalogue leave out of the convolutions and ReLU6."""

import numpy as np
import pytest
import torch

import nbops
from nbops import nn, ops


@pytest.mark.parametrize("padding, sides", [("same", (1, 2)), ("valid", (0, 0)), ((3, 1), (3, 1))])
def test_conv1d_pads_as_asked(padding, sides):
    x, w = np.arange(7.0), np.array([1.0, 2, 3, 5])
    y = ops.conv1d(x[None, :, None], w[None, None], padding=padding)
    np.testing.assert_equal(y.numpy().ravel(), np.correlate(np.pad(x, sides), w))


@pytest.mark.parametrize(
    "function, shapes, options, message",
    [
        (ops.conv1d, [(1, 1, 4, 2), (2, 2, 3)], {}, r"x must be \[N, L, C\]"),
        (ops.conv2d, [(1, 4, 4, 4), (3, 2, 1, 1)], {"groups": 2}, "groups must divide"),
        (ops.conv_transpose2d, [(1, 4, 4, 2), (3, 2, 1, 1)], {}, r"w \[C, K / groups, R, S\]"),
        (ops.conv_transpose2d, [(1, 4, 4, 2), (2, 2, 1, 1)], {"output_padding": 1}, "less than"),
        (ops.conv_transpose2d, [(1, 4, 4, 2), (2, 2, 1, 1)], {"padding": 2}, "leaves nothing"),
    ],
)
def test_bad_arguments(function, shapes, options, message):
    with pytest.raises(ValueError, match=message):
        function(*map(np.ones, shapes), **options)


def test_relu6_has_no_gradient_at_its_corners():
    x = np.array([-1.0, 0, 3, 6, 7])
    assert nbops.grad(lambda x: ops.relu6(x).sum())(x).tolist() == [0, 0, 1, 0, 0]
    assert np.isnan(ops.relu6(np.array([np.nan])).item())


def test_a_grouped_layer():
    layer, x = (
        nn.Conv2d(6, 4, 3, groups=2, rng=0),
        np.random.default_rng(0).normal(size=(2, 5, 4, 6)),
    )
    theirs = torch.nn.Conv2d(6, 4, 3, groups=2).double()
    theirs.load_state_dict({k: torch.tensor(v.numpy()) for k, v in layer.state_dict().items()})
    wanted = torch.nn.ReLU6()(theirs(torch.tensor(9 * x).movedim(3, 1))).movedim(1, 3)
    np.testing.assert_allclose(nn.ReLU6()(layer(9 * x)).numpy(), wanted.detach(), atol=1e-12)
    with pytest.raises(ValueError, match="groups must divide in_channels, 6"):
        nn.Conv2d(6, 4, 3, groups=4)
