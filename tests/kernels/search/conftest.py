import pytest

import nbops
from nbops.runtime.cache.store import Store
from nbops.tuning import results, workers


@pytest.fixture(autouse=True)
def no_results(tmp_path, monkeypatch):
    """Results start empty, while compiled kernels stay shared between tests."""
    monkeypatch.setattr(results, "_STORE", Store(results.FOLDER, 1, tmp_path))
    monkeypatch.setattr(workers, "spare_cores", lambda: 0)
    results.announce_change()
    with nbops.flags_guard(nbops.get_flags()):
        yield


@pytest.fixture
def use_file(tmp_path):
    def use(text, **flags):
        path = tmp_path / "best.csv"
        path.write_text(text)
        settings = {"enable_blaslt_global_search": True, "cublaslt_device_best_config": path}
        nbops.set_flags(settings | flags)
        results.announce_change()
        return path

    return use
