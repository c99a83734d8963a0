"""numba-cuda's own tests pass under ``nbops emulate``, compiling and then from the cache."""

import pytest

from nbops.emulation.suppressions import read_suppressions
from tests.emulation import numba_suite


@pytest.mark.sweep
def test_every_failure_and_fault_is_explained(tmp_path):
    for _ in ("compiling", "from the cache"):
        finished = numba_suite.run(numba_suite.modules(), FLAGS_cache_dir=str(tmp_path))
        failed = set(map(numba_suite.short_name, finished.having("failed")))
        assert failed == numba_suite.KNOWN_FAILURES.keys()
        assert len(finished.having("passed")) >= 1285
        assert [fault for fault in finished.faults if not fault["suppressed"]] == []
        places = [(fault["kind"], fault["file"], fault["line"]) for fault in finished.faults]
        for rule in read_suppressions(numba_suite.KNOWN_FAULTS):
            assert any(rule.covers(*place) for place in places), f"{rule} is not found any more"
