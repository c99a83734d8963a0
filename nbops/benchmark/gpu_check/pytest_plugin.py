"""gpu-check's pytest plugin. It logs each outcome as it comes, so a stopped run loses nothing."""

import json
import os
import sys
from collections import Counter
from collections.abc import Generator
from typing import Any

import pytest

from nbops.benchmark import main_loops
from nbops.runtime.profiling import profile

_DETAIL_CHARACTERS = 4000


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--outcomes", help="a file to add a line of JSON to for each test")
    parser.addoption("--every", type=int, default=1, help="run only every so many tests")


def pytest_configure(config: Any) -> None:
    if not hasattr(config, "workerinput"):  # xdist's workers report to their controller
        config.pluginmanager.register(_Log(config.getoption("outcomes")))


@pytest.hookimpl(trylast=True)  # after the selection by marks
def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    items[:] = items[:: config.getoption("every")]
    per_file = Counter(item.path for item in items)
    for item in items:
        item.user_properties.append(("in_file", per_file[item.path]))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    with profile() as recorded:
        yield
    on_gpu = (launch for launch in recorded.launches if launch.device.startswith("cuda"))
    item.user_properties.append(("loops", dict(main_loops.count(on_gpu))))


@pytest.hookimpl(trylast=True)  # after the report has gone to the controller
def pytest_runtest_logreport(report: Any) -> None:
    """End an xdist worker whose GPU has faulted, so that a new one replaces it.

    Otherwise it would fail every test at once, and so be handed most of those that remain.
    """
    cupy = sys.modules.get("cupy")
    if report.when != "teardown" or cupy is None or "PYTEST_XDIST_WORKER" not in os.environ:
        return
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except RuntimeError:
        os._exit(1)


class _Log:
    def __init__(self, path: str) -> None:
        self._path = path

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self._write(report, dict(report.user_properties))

    def pytest_collectreport(self, report: Any) -> None:
        if not report.passed:
            self._write(report, {"in_file": 1})

    def _write(self, report: Any, properties: dict[str, Any]) -> None:
        detail = None if report.passed else report.longreprtext[-_DETAIL_CHARACTERS:]
        with open(self._path, "a") as file:
            print(json.dumps({"test": report.nodeid, "failure": detail, **properties}), file=file)
