"""The pytest plugin, in another project's test run."""

import importlib.metadata
import os
import re
import subprocess
import sys

import pytest

UNRELATED = """
import sys, pytest

@pytest.fixture
def device():
    return "printer"

def test_own_fixture(device):
    assert device == "printer"
    assert "nbops_pytest" in sys.modules
    assert not {"nbops", "numba"} & sys.modules.keys()
"""
USER = """
import pytest

@pytest.mark.parametrize("device", ["modem"])
def test_own_parameter(device):
    assert device == "modem"

def test_kernel(device):
    import nbops

    assert nbops.kernel(lambda: None).device.startswith(device)
"""


def outcomes(folder, source, devices):
    if not importlib.metadata.entry_points(group="pytest11", name="nbops"):
        pytest.skip("nbops is not installed")
    (folder / "test_it.py").write_text(source)
    environment = os.environ | {"NBOPS_TEST_DEVICES": devices}
    command = [sys.executable, "-m", "pytest", "-v"]
    run = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout
    return dict(re.findall(r"::(\S+) ([A-Z]+)", run.stdout))


def test_an_unrelated_run_imports_nothing_and_keeps_its_fixture(tmp_path):
    assert outcomes(tmp_path, UNRELATED, "") == {"test_own_fixture": "PASSED"}


def test_the_fixture_gives_each_device(tmp_path):
    found = outcomes(tmp_path, USER, "emulator:sm_90, cuda")
    assert found.pop("test_kernel[cuda]") in ("PASSED", "SKIPPED")
    assert found == {"test_own_parameter[modem]": "PASSED", "test_kernel[emulator:sm_90]": "PASSED"}
