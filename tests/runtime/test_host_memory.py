import weakref

import numpy as np
import pytest
import torch

import nbops
from nbops.dtypes import FLOAT32
from nbops.runtime.cpu import host_memory

HUGE = (1 << 23,)


@pytest.fixture(autouse=True)
def new_pool(monkeypatch):
    monkeypatch.setattr(host_memory, "_pool", host_memory._BlockPool())


def test_addresses_are_numpys():
    array = np.zeros((5, 7))
    for view in (
        array,
        array[2:, ::-1],
        np.broadcast_to(array[1], (3, 7)),
        array.view(np.recarray),
    ):
        assert host_memory.address(view) == view.ctypes.data


@pytest.mark.parametrize("shape", [(), (3, 5), (1000, 1000), HUGE])
def test_arrays_start_on_a_cache_line(shape):
    array = host_memory.empty(shape, FLOAT32)
    assert (array.shape, array.dtype, array.ctypes.data % 64) == (shape, FLOAT32, 0)


@pytest.mark.parametrize("hold", [lambda x: x[5:], memoryview, torch.from_numpy, torch.from_dlpack])
def test_memory_is_used_again_only_when_nothing_holds_it(hold):
    first = host_memory.empty(HUGE, FLOAT32)
    block, holder = weakref.ref(first.base), hold(first)
    del first
    assert host_memory.empty(HUGE, FLOAT32).base is not block()
    del holder
    assert host_memory.empty(HUGE, FLOAT32).base is block()


@pytest.mark.parametrize("elements", [1 << 22, 1 << 24], ids=["smaller", "larger"])
def test_unused_blocks_go_once_the_program_has_moved_on(elements):
    used = host_memory.empty(HUGE, FLOAT32)
    unused = weakref.ref(host_memory.empty(HUGE, FLOAT32).base)
    others = [host_memory.empty((elements,), FLOAT32) for _ in range((1 << 25) // elements)]
    assert unused() is not None
    others += [host_memory.empty((elements,), FLOAT32) for _ in others]
    assert unused() is None
    assert not np.shares_memory(host_memory.empty(HUGE, FLOAT32), used)


def test_free_memory_drops_unused_blocks_and_keeps_those_in_use():
    kept, dropped = (host_memory.pooled((1 << 16,), np.dtype(np.int32)) for _ in range(2))
    kept[...], block = 7, weakref.ref(dropped.base)
    del dropped
    assert block() is not None
    nbops.free_memory()
    assert block() is None
    a = np.ones((300, 300), np.float32)
    assert (nbops.kernels.gemm(a, a) == 300).all() and (kept == 7).all()


def test_free_memory_empties_the_gpus_pool(gpu):
    pool = gpu.xp.get_default_memory_pool()
    gpu.xp.empty(1 << 20)
    before = pool.total_bytes()
    nbops.free_memory()
    assert pool.total_bytes() <= before - (8 << 20)
