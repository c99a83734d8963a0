"""The ResNet-50 suite reports both programs, and fails a fused backward that is wrong."""

import functools
import sys

import pytest

from nbops import nn
from nbops.benchmark import pages
from nbops.benchmark.cases import Settings
from nbops.benchmark.suites import resnet50
from nbops.ops.layers import resunit

SHAPE = 4, 64, 64, 3


@pytest.fixture(autouse=True)
def narrow_network(monkeypatch):
    narrow = functools.partial(nn.ResNet, (2, 1), 10, bottleneck=True, width=4)
    monkeypatch.setattr(nn, "resnet50", narrow)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_speed_and_memory_are_reported_for_both(dtype):
    row = resnet50.run(Settings("cpu", dtype_name=dtype), SHAPE)
    assert not row.failures
    assert {"images/s", "unfused images/s"} <= row.facts.keys()
    assert 0 < row.facts["saved MB"] < row.facts["unfused saved MB"] < row.facts["unfused peak MB"]


def test_a_wrong_backward_fails(monkeypatch):
    launch = resunit._launch

    def spoiled(operation, device, given, **options):
        kept = {name: array for name, array in given.items() if name != "grad_add"}
        return launch(operation, device, kept, **options)

    monkeypatch.setattr(resunit, "_launch", spoiled)
    (failure,) = resnet50.run(Settings("cpu", timed=False), SHAPE).failures
    assert failure.startswith("nbops: error")


def test_memory_on_a_gpu_includes_a_pool_like_a_graphs(gpu, monkeypatch):
    def allocate():
        pool = gpu.xp.cuda.MemoryPool()
        kept.extend([pool, pool.malloc(1 << 20)])
        pool.malloc(2 << 20)

    monkeypatch.setattr(sys, "path", list(sys.path))
    pages.load("resnet50")
    kept, held = [], gpu.xp.get_default_memory_pool().total_bytes()
    assert sys.modules["resnet50"].reserved_by_cupy(gpu.xp, allocate) == held + (3 << 20)
    assert resnet50._peak_on_gpu(allocate) == 3 << 20
