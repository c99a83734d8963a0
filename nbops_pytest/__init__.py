"""nbops's pytest plugin: a ``device`` fixture, and ``--emulate``.

pytest loads it in every run, so it lies outside the ``nbops`` package and imports that only when
one of the two is used. A project's own ``device`` fixture or parameter takes the fixture's place.
"""

import os
from collections.abc import Iterator
from typing import Any

import pytest

_RUN = pytest.StashKey[Any]()
_DEVICES = os.environ.get("NBOPS_TEST_DEVICES") or "emulator,cuda"


@pytest.fixture(params=[name.strip() for name in _DEVICES.split(",")])
def device(request: pytest.FixtureRequest) -> Iterator[str]:
    """The name of each device in turn. Kernels that name no device run on it."""
    from nbops.runtime.devices import get_device, has_gpu

    if request.param.startswith("cuda") and not has_gpu():
        pytest.skip("there is no GPU")
    with get_device(request.param).activate():
        yield request.param


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("nbops", "numba.cuda with no GPU; each implies the first").addoption
    add("--emulate", action="store_true", help="give numba.cuda an emulated GPU, with checks")
    add("--emulate-arch", metavar="ARCH", help="sm_75, sm_80 (the default), sm_86, sm_89 or sm_90")
    add("--emulate-keep-going", action="store_true", help="list the faults at the end, then fail")
    add("--emulate-suppress", metavar="FILE", help="faults to ignore, as in: race kernels.py:12")
    add("--emulate-json", metavar="FILE", help="save the faults there")
    add("--emulate-cpu-tensors", action="store_true", help="PyTorch's pass for device arrays")


@pytest.hookimpl(tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> None:
    """Before any conftest.py, which may ask whether there is a GPU."""
    given = early_config.known_args_namespace
    wanted = [
        getattr(given, f"emulate_{x}") for x in ("arch", "keep_going", "suppress", "cpu_tensors")
    ]
    if not (given.emulate or given.emulate_json or any(wanted)):
        return
    from nbops.emulation import runs, session
    from nbops.errors import NbopsError

    try:
        early_config.stash[_RUN] = run = session.start(runs.settings_of(*wanted))
        _save(run, early_config)  # so that no long run is lost to a path that cannot be written
    except (NbopsError, ValueError, OSError) as error:
        raise pytest.UsageError(f"--emulate: {error}") from None


def pytest_sessionfinish(session: pytest.Session) -> None:
    if run := session.config.stash.get(_RUN, None):
        _save(run, session.config)
        if run.is_own and run.has_failed() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if (run := config.stash.get(_RUN, None)) and run.is_own:
        terminalreporter.section("emulated GPU", red=run.has_failed())
        terminalreporter.line(run.report())


def _save(run: Any, config: pytest.Config) -> None:
    if (path := config.known_args_namespace.emulate_json) and not hasattr(config, "workerinput"):
        run.save(config.invocation_params.dir / path)
