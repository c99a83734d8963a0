import pytest

import nbops


@pytest.fixture(autouse=True)
def cache(tmp_path):
    with nbops.flags_guard({"cache_dir": tmp_path / "cache"}):
        yield tmp_path / "cache"
