import os

import numpy as np
import pytest

DEVICES = os.environ.get("NBOPS_TEST_DEVICES", "cpu,emulator,emulator:sm_90").split(",")


@pytest.fixture(params=[name.strip() for name in DEVICES])
def device(request):
    return request.param


@pytest.fixture
def dtype(device):
    """The device's usual type. On a GPU device each other type costs a compile."""
    return np.dtype(np.float32 if device == "cpu" else np.float16)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
