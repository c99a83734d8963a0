"""Runs numba-cuda's own tests, from its installed package, on the emulator or on its simulator."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

KNOWN_FAULTS = Path(__file__).with_suffix(".txt")
_CUPY = "It makes an array with CuPy, which gets no GPU"
KNOWN_FAILURES = {
    "cuda_array_interface.test_fortran_contiguous": _CUPY,
    "cupy_bfloat16_interop.test_cupy_bfloat16_kernel_interop": _CUPY,
    "datetime.test_datetime_cupy_inputs": _CUPY,
    "intrinsics.test_issue_9229": "It launches 22 million blocks; the limit is 2 million",
}
# These launch nothing, or need several processes or GPUs.
_LEFT_OUT = {
    *("analysis", "byteflow", "compiler", "copy_propagate", "debuginfo", "debuginfo_types"),
    *("flow_control", "gufunc_scheduling", "inspect", "ir", "ir_utils", "lineinfo", "tracing"),
    *("typeconv", "typeinfer", "caching", "ipc", "multigpu", "multiprocessing", "multithreads"),
}
# The package has its tests, but not the conftest.py of its repository.
_CONFTEST = """
import pytest

@pytest.fixture(scope="class")
def initialize_from_pytest_config(request):
    request.cls._dump_failed_filechecks = False
"""


class Outcome(NamedTuple):
    verdict: str  # "passed", "failed" or "skipped", which includes the failures that Numba expects
    seconds: float


class Finished(NamedTuple):
    tests: dict[str, Outcome]  # by pytest's id
    faults: list[dict]

    def having(self, verdict):
        return {name for name, outcome in self.tests.items() if outcome.verdict == verdict}


def modules():
    (package,) = importlib.util.find_spec("numba_cuda").submodule_search_locations
    files = Path(package, "numba", "cuda", "tests", "cudapy").glob("test_*.py")
    return sorted({file.stem.removeprefix("test_") for file in files} - _LEFT_OUT)


def short_name(test):
    return f"{test.partition('.py')[0].removeprefix('test_')}.{test.rpartition('::')[2]}"


def run(names, simulate=False, **environment):
    """Run these modules in one process."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "conftest.py").write_text(_CONFTEST)
        for module in names:  # by its own path, pytest would import it under a wrong name
            (folder / f"test_{module}.py").write_text(
                f"from numba.cuda.tests.cudapy.test_{module} import *"
            )
        command = [sys.executable, "-m", "pytest", "-q", "--junitxml=tests.xml"]
        if simulate:
            environment["NUMBA_ENABLE_CUDASIM"] = "1"
        else:
            options = "--keep-going", "--suppress", KNOWN_FAULTS, "--json", "faults.json"
            command = [sys.executable, "-m", "nbops", "emulate", *options, *command]
        variables = os.environ | environment
        output = subprocess.run(command, cwd=folder, env=variables, capture_output=True)
        assert (folder / "tests.xml").exists(), output.stderr.decode(errors="replace")
        faults = [] if simulate else json.loads((folder / "faults.json").read_text())["faults"]
        cases = ElementTree.parse(folder / "tests.xml").iter("testcase")
        return Finished(dict(map(_outcome, cases)), faults)


def _outcome(case):
    module, *classes = case.get("classname").split(".")
    tags = {child.tag for child in case}
    verdict = (
        "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
    )
    name = "::".join([f"{module}.py", *classes, case.get("name")])
    return name, Outcome(verdict, float(case.get("time")))
