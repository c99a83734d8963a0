import re

import pytest

import nbops
from nbops import kernels
from nbops.cli import doctor, main
from nbops.errors import DeviceError, MissingExtra


def states(capsys):
    return dict(re.findall(r"^(\S+) +(ok|absent|BROKEN) ", capsys.readouterr().out, re.MULTILINE))


def test_a_sound_installation_passes(capsys):
    assert main(["doctor"]) == 0
    found = states(capsys)
    assert found["cpu"] == found["emulator"] == found["cache"] == "ok"


def test_a_wrong_kernel_and_an_unusable_cache_are_found(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(kernels, "gemm", lambda a, b, **_: a + b)
    (tmp_path / "file").touch()
    with nbops.flags_guard({"cache_dir": tmp_path / "file" / "cache"}):
        assert main(["doctor"]) == 1
    found = states(capsys)
    assert found["cpu"] == found["emulator"] == found["cache"] == "BROKEN"


@pytest.mark.parametrize(
    "smi, error, state, words",
    [
        (None, DeviceError("no driver"), "absent", "no NVIDIA driver"),
        ("nvidia-smi", MissingExtra("run pip install"), "absent", "run pip install"),
        ("nvidia-smi", DeviceError("driver is insufficient"), "BROKEN", "cu12"),
    ],
)
def test_the_advice_fits_the_reason_that_there_is_no_gpu(monkeypatch, smi, error, state, words):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(doctor.shutil, "which", lambda _: smi)
    finding = doctor._no_gpu(error)
    assert finding.state == state
    assert words in finding.detail
