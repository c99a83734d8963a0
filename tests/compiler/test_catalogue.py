"""Every op compiles, with its gradients and with symbolic sizes."""

import numpy as np
import pytest

import nbops
from tests.compiler.programs import on
from tests.ops.catalogue import CASES
from tests.ops.test_catalogue import assert_all_close, expected


@pytest.mark.sweep
@pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_value_and_gradients_match_pytorch(case, device):
    arrays = case.arrays()
    upstream, wanted = expected(case, arrays)
    leaves = [nbops.tensor(x, device=device, requires_grad=True) for x in arrays]
    y = nbops.compile(case.function, [nbops.Spec(shape, np.float64) for shape in case.shapes])(
        *leaves
    )
    y.backward(*on(device, upstream))
    assert_all_close([y.numpy(), *(leaf.grad.numpy() for leaf in leaves)], wanted)
