"""The known-answer check, on an emulator that poses as hardware."""

from dataclasses import replace

import numpy as np
import pytest

import nbops
from nbops import emulator, kernels
from nbops.errors import DeviceError, NbopsWarning
from nbops.kernels.cuda import first_contact
from nbops.runtime.emulator_device import EmulatorDevice
from nbops.runtime.store import Store


@pytest.fixture
def new_gpu(monkeypatch, tmp_path):
    monkeypatch.setattr(first_contact, "VERDICTS", Store("verdicts", 1, tmp_path))

    def make():
        gpu = EmulatorDevice("sm_90")
        gpu.is_hardware = True
        # A sliver of an H100, on which a small product is already bound by the tensor cores.
        gpu.spec = replace(gpu.spec, sms=1, tensor_flops=1e12)
        return gpu

    return make


def break_instructions(monkeypatch, *names):
    """Kernels that hold one of these leave a wrong value in their last array."""
    run = emulator.run

    def run_badly(ptx, grid, block, arguments, **options):
        report = run(ptx, grid, block, arguments, **options)
        if any(name in ptx for name in names):
            [array for array in arguments if isinstance(array, np.ndarray)][-1].flat[3] += 1
        return report

    monkeypatch.setattr(emulator, "run", run_badly)


def multiply(gpu):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 256, 256)).astype(np.float16)
    with nbops.profile() as profile:
        np.testing.assert_array_equal(kernels.gemm(a, b, device=gpu), a.astype(int) @ b.astype(int))
    return profile.launches


def test_a_loop_is_checked_once_with_bounded_waits(new_gpu):
    *checks, real = multiply(new_gpu())
    assert [launch.name for launch in checks] == ["gemm", "conv2d_wgrad"]
    assert all("wgmma" in launch.ptx for launch in (*checks, real))
    for launch in checks:
        waits = [line for line in launch.ptx.splitlines() if "try_wait" in line]
        assert waits
        assert all("globaltimer" in line for line in waits)
    assert len(multiply(new_gpu())) == 1


def test_a_wrong_loop_warns_and_falls_back_in_later_processes_too(new_gpu, monkeypatch):
    break_instructions(monkeypatch, "wgmma")
    with pytest.warns(NbopsWarning, match="wgmma main loop failed.*1 of"):
        assert "mma.sync" in multiply(new_gpu())[-1].ptx
    with pytest.warns(NbopsWarning, match="wgmma main loop failed"):
        (only,) = multiply(new_gpu())
    assert "mma.sync" in only.ptx


def test_with_no_working_loop_nothing_is_computed(new_gpu, monkeypatch):
    break_instructions(monkeypatch, ".entry")
    with pytest.warns(NbopsWarning), pytest.raises(DeviceError, match="fma loop is wrong"):
        multiply(new_gpu())
