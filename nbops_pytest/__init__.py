"""nbops's pytest plugin: a ``device`` fixture.

pytest loads it in every run, so it lies outside the ``nbops`` package and imports that only for a
test that uses the fixture. A project's own ``device`` fixture or parameter takes its place.
"""

import os
from collections.abc import Iterator

import pytest

_DEVICES = os.environ.get("NBOPS_TEST_DEVICES") or "emulator,cuda"


@pytest.fixture(params=[name.strip() for name in _DEVICES.split(",")])
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """The name of each device in turn. Kernels that name no device run on it."""
    from nbops.runtime.devices import get_device, has_gpu

    if request.param.startswith("cuda") and not has_gpu():
        pytest.skip("there is no GPU")
    with get_device(request.param).activate():
        yield request.param
