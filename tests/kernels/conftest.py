import os

import numpy as np
import pytest

from nbops.kernels.cpu import config, launch

DEVICES = os.environ.get("NBOPS_TEST_DEVICES", "cpu,emulator,emulator:sm_90").split(",")
# Small inputs take NumPy's path on cpu, so these run each test again on the native kernels.
FORCED = ["cpu-tiled", "cpu-winograd"] if "cpu" in DEVICES else []


@pytest.fixture(params=DEVICES + FORCED)
def device(request, force_native):
    name, _, algorithm = request.param.partition("-")
    if algorithm:
        force_native(config.CpuConfig(algorithm, rows=30, columns=32, depth=32))
    return name


@pytest.fixture
def force_native(monkeypatch):
    """Use a config's blocks for any problem that the native kernels take, on poisoned outputs."""
    allocate = launch.empty

    def poisoned(shape, dtype):
        array = allocate(shape, dtype)
        array[...] = np.nan
        return array

    def force(wanted):
        def choose(problem):
            possible = config.algorithms(problem)
            algorithm = wanted.algorithm if wanted.algorithm in possible else possible[-1]
            return config.CpuConfig(algorithm, wanted.rows, wanted.columns, wanted.depth)

        monkeypatch.setattr(config, "default", choose)
        monkeypatch.setattr(config, "SMALL_ELEMENTS", 0)
        monkeypatch.setattr(launch, "empty", poisoned)

    return force


@pytest.fixture
def dtype(device):
    """The device's usual type. On a GPU device each other type costs a compile."""
    return np.dtype(np.float32 if device == "cpu" else np.float16)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
