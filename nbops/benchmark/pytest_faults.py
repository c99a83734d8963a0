"""A pytest plugin for gpu-check: an xdist worker whose GPU has faulted makes way for a new one.

Otherwise it would fail every test at once, and so be handed most of those that remain.
"""

import os
import sys
from typing import Any

import pytest


@pytest.hookimpl(trylast=True)  # after the report has gone to the controller
def pytest_runtest_logreport(report: Any) -> None:
    cupy = sys.modules.get("cupy")
    if report.when != "teardown" or cupy is None or "PYTEST_XDIST_WORKER" not in os.environ:
        return
    try:
        cupy.cuda.runtime.deviceSynchronize()
    except RuntimeError:
        os._exit(1)
