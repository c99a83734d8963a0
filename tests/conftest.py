import gc
import os
import tempfile
from dataclasses import replace

import pytest

# Set before nbops reads its flags, and inherited by subprocesses: tests leave the user's cache
# alone. Name a folder yourself to keep compiled kernels from one run to the next.
if not os.environ.get("FLAGS_cache_dir"):  # noqa: SIM112
    _cache = tempfile.TemporaryDirectory(prefix="nbops-tests-")
    os.environ["FLAGS_cache_dir"] = _cache.name  # noqa: SIM112
os.environ.setdefault("CUPY_CACHE_DIR", os.path.join(os.environ["FLAGS_cache_dir"], "cupy"))  # noqa: SIM112
# Triton keys its cache on source text, so an entry from another checkout names that one's files.
os.environ.setdefault("TRITON_CACHE_DIR", os.path.join(os.environ["FLAGS_cache_dir"], "triton"))  # noqa: SIM112

pytest_plugins = ["tests.gpu"]


def pytest_collection_finish():
    """Numba makes many objects, and each full collection would walk all of PyTorch's too."""
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports its frozen objects as leaked


@pytest.fixture
def large_pool(monkeypatch):
    """A new thread pool, with as many threads as a machine of six cores would get."""
    from nbops.runtime.cpu import threads

    with monkeypatch.context() as patch:
        patch.setattr(os, "cpu_count", lambda: 6)
        state = threads.ThreadPool()
    monkeypatch.setattr(threads, "pool", state)
    yield
    state.executor.shutdown()


@pytest.fixture
def share_kernels(request, monkeypatch):
    """Leave the planner one small tile for each main loop, as every other costs a compile.

    A sweep keeps the whole space, and test_space.py runs its tiles.
    """
    from nbops.kernels import dispatch
    from nbops.kernels.cuda.host import space

    if not request.node.get_closest_marker("sweep"):
        for loop in ("mma", "fma", "wgmma"):
            shape = ((128, 64), (4, 1)) if loop == "wgmma" else ((32, 64), (2, 2))
            monkeypatch.setitem(space._SHAPES, loop, [shape])
            monkeypatch.setitem(space._CLUSTERS, loop, [1])
            monkeypatch.setitem(space._STAGES, loop, [4 if loop == "wgmma" else 3])
            monkeypatch.setitem(space._DEPTH_BYTES, loop, [64 if loop == "mma" else 128])
    dispatch.forget_plans()
    yield
    dispatch.forget_plans()


@pytest.fixture
def prefer_wgmma(monkeypatch, share_kernels):
    """Give a GPU device's small problems the main loop of large ones: on Hopper, wgmma."""

    def prefer(gpu):
        banned = ("mma",) if gpu.spec.capability == 90 else ()
        # So few multiprocessors that each persistent block takes several tiles.
        monkeypatch.setattr(gpu, "spec", replace(gpu.spec, sms=3, failed=banned))

    return prefer
