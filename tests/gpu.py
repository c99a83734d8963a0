"""A pytest plugin: tests on ``cuda`` get the machine's GPU, or else an emulated one.

A test is on ``cuda`` if it asks for the ``gpu`` fixture, or its ``device`` parameter starts with
that. The latter kind is a sweep, unless it is marked ``quick_on_cuda``. None may be skipped.
"""

import contextlib
import functools
import importlib
import os

import pytest

from tests import emulated_gpu


@functools.cache
def emulated_machine():
    """None if there is a real GPU."""
    from nbops.runtime.devices import has_gpu

    if arch := os.environ.get(emulated_gpu.ARCH_VARIABLE):
        return emulated_gpu.install(arch)
    if has_gpu():
        return None
    machine = emulated_gpu.install("sm_90")
    machine.plugged_in = False  # other tests are of a machine with no GPU
    return machine


@contextlib.contextmanager
def plugged_in(machine):
    from nbops.kernels.search import self_test

    gemm_config = importlib.import_module("nbops.kernels.gemm_config")
    placement = importlib.import_module("nbops.user_kernels.placement")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "plugged_in", True)
        for module, name in ((gemm_config, "_has_gpu"), (placement, "_best_device")):
            patch.setattr(module, name, functools.cache(getattr(module, name).__wrapped__))
        if emulated_gpu.ARCH_VARIABLE not in os.environ:  # it is slow, and has tests of its own
            patch.setattr(self_test, "_verdict", lambda device, check: None)
        yield


@pytest.fixture
def gpu():
    """The ``cuda`` device. Work that the test left queued must finish without a fault."""
    from nbops.runtime.devices import get_device

    machine = emulated_machine()
    with plugged_in(machine) if machine else contextlib.nullcontext():
        device = get_device("cuda")
        yield device
        device.xp.cuda.runtime.deviceSynchronize()


@pytest.fixture
def machine():
    """The emulated machine, for what only it can show: it has two GPUs, and counts launches."""
    if (found := emulated_machine()) is None:
        pytest.skip("CuPy has a real GPU")
    with plugged_in(found):
        yield found


@pytest.fixture(autouse=True)
def gpu_if_named(request):
    if _names_cuda(request.node):
        request.getfixturevalue("gpu")


def pytest_itemcollected(item):
    if _names_cuda(item) or "gpu" in item.fixturenames:
        item.add_marker("cuda")
    if _names_cuda(item) and not item.get_closest_marker("quick_on_cuda"):
        item.add_marker("sweep")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.get_closest_marker("cuda"):
        report.outcome, report.longrepr = "failed", f"a test on cuda was skipped: {report.longrepr}"
    return report


def _names_cuda(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return str(parameters.get("device")).startswith("cuda")
