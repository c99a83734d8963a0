import os

import numpy as np
import pytest

from nbops.kernels.cpu import config
from nbops.runtime.cpu import host_memory
from nbops.runtime.devices import get_device
from tests.kernels.reference import STORAGES, placed

# Small inputs take NumPy's path on cpu and mostly the mma.sync loop on sm_90. What follows a dash
# runs each test again on the kernels that large inputs take.
EVERY_PATH = [
    "cpu",
    "cpu-tiled",
    "cpu-winograd",
    "emulator",
    "emulator:sm_90-wgmma",
    pytest.param("emulator:sm_90", marks=pytest.mark.sweep),
    "cuda-wgmma",
    pytest.param("cuda", marks=pytest.mark.sweep),
]
CHOSEN = os.environ.get("NBOPS_TEST_DEVICES")


def pytest_itemcollected(item):
    """Each variant of a kernel costs a compile, so `make test` runs some on one GPU path only."""
    device = item.callspec.params.get("device", "cpu") if hasattr(item, "callspec") else "cpu"
    for mark in item.iter_markers("quick_on"):
        if (
            not device.startswith("cpu")
            and ("wgmma" if "wgmma" in device else "mma") not in mark.args
        ):
            item.add_marker("sweep")


@pytest.fixture(params=CHOSEN.split(",") if CHOSEN else EVERY_PATH)
def device(request, force_native, prefer_wgmma, share_kernels):
    name, _, path = request.param.partition("-")
    if path == "wgmma":
        prefer_wgmma(get_device(name))
    elif path:
        force_native(config.CpuConfig(path, rows=30, columns=32, depth=32))
    return name


@pytest.fixture(params=STORAGES, ids=lambda storage: storage.__name__)
def store(request, device):
    """Each awkward way to store an array, in the memory that the kernels will read."""
    return lambda array: placed(request.param(array), device)


@pytest.fixture
def force_native(monkeypatch):
    """Use a config's blocks for any problem that the native kernels take, on poisoned outputs."""
    allocate = host_memory.empty

    def poisoned(shape, dtype):
        array = allocate(shape, dtype)
        array[...] = np.iinfo(dtype).min if dtype.kind == "i" else np.nan
        return array

    def force(wanted):
        def choose(problem):
            possible = config.algorithms(problem)
            algorithm = wanted.algorithm if wanted.algorithm in possible else possible[-1]
            return config.CpuConfig(algorithm, wanted.rows, wanted.columns, wanted.depth)

        monkeypatch.setattr(config, "default", choose)
        monkeypatch.setattr(config, "SMALL_ELEMENTS", 0)
        monkeypatch.setattr(host_memory, "empty", poisoned)

    return force


@pytest.fixture
def dtype(device):
    """The device's usual type. On a GPU device each other type costs a compile."""
    return np.dtype(np.float32 if device == "cpu" else np.float16)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
