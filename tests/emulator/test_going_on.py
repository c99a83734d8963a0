"""A launch that goes on from its faults, and what a loaded module adds to a launch."""

import numpy as np
import pytest

from nbops.emulator import KernelFault, Unsupported, run
from nbops.emulator.execution.driver import LoadedModule
from nbops.emulator.geometry import Geometry
from nbops.emulator.memory.allocations import Allocations
from nbops.runtime.toolchain.cuda_cpp import compile_cuda_cpp

SOURCE = r"""
__global__ void shifted(const int* x, int* y, int* counts) {
    __shared__ int staged[32];
    int t = threadIdx.x, i = blockIdx.x * 32 + t;
    staged[t + 1] = x[i + 2];
    __syncthreads();
    y[i - 1] = staged[t | 1] + atomicAdd(counts + t % 8, 0);
}

__device__ int total = 40;
__device__ int* pointer = &total;
__global__ void count(int* y) { y[0] = ++*pointer; }

__global__ void with_heap(int* y) {
    volatile int* own = (int*)malloc(8);
    own[0] = threadIdx.x;
    y[threadIdx.x] = own[y[threadIdx.x]];
    free((void*)own);
}

__device__ int is_odd(int n, int* deepest);
__device__ __noinline__ int is_even(int n, int* deepest) {
    int below[2] = {n, 0};
    int answer = n == 0 ? 1 : is_odd(n - 1, below + n % 2);
    *deepest = below[0] + below[1];
    return answer;
}
__device__ __noinline__ int is_odd(int n, int* deepest) { return n ? is_even(n - 1, deepest) : 0; }
__global__ void parity(int* y, int* sums) {
    y[threadIdx.x] = is_even(y[threadIdx.x], sums + threadIdx.x);
}
"""


def loaded(name):
    code = compile_cuda_cpp(SOURCE, "<tests>", name, "sm_80", [])
    return LoadedModule(code.ptx, "sm_80", Allocations(tracks_writes=True)).function(code.name)


def launch(function, blocks, threads, *arguments, **options):
    function.run(Geometry((blocks, 1, 1), (threads, 1, 1), 0), arguments, **options)


def test_accesses_out_of_bounds_are_skipped_and_read_zero():
    memory, faults = np.full(66, -7, np.int32), []
    x, y, counts = np.arange(64, dtype=np.int32), memory[1:-1], np.full(4, 100, np.int32)
    launch(loaded("shifted"), 2, 32, x, y, counts, on_fault=faults.append)
    assert [(fault.kind, fault.source[1]) for fault in faults] == [
        *[("out-of-bounds", 5)] * 2,
        *[("out-of-bounds", 7)] * 2,
    ]
    i = np.arange(1, 64)
    staged = np.where((i | 1) + 1 < 64, (i | 1) + 1, 0)
    assert memory.tolist() == [-7, *(staged + 100 * (i % 8 < 4)), -7, -7]


def test_variables_keep_their_values_in_a_module_but_not_between_runs():
    count, y = loaded("count"), np.zeros(1, np.int32)
    for expected in (41, 42):
        launch(count, 1, 1, y)
        assert y[0] == expected
        run(count.module.ptx, 1, 1, [fresh := y * 0], count.name)
        assert fresh[0] == 41


def test_the_heap_is_checked():
    with_heap = loaded("with_heap")
    launch(with_heap, 1, 5, y := np.zeros(5, np.int32))
    assert (y.tolist(), with_heap.module.memory.blocks()) == ([0, 1, 2, 3, 4], [])
    for index, kind in ((1, "unwritten"), (2, "out-of-bounds")):
        with pytest.raises(KernelFault, match=kind):
            launch(with_heap, 1, 5, np.full(5, index, np.int32))


def is_even(n):
    """With the sum that it leaves through its pointer."""
    if n < 2:
        return n == 0, n
    answer, deeper = is_even(n - 2)
    return answer, deeper + n * (n % 2)


def test_recursion_gives_each_level_its_own_variables():
    parity, numbers = loaded("parity"), np.arange(40, dtype=np.int32)
    launch(parity, 1, 40, y := numbers.copy(), sums := np.full(40, -1, np.int32))
    assert [*zip(y.tolist(), sums.tolist(), strict=True)] == [*map(is_even, range(40))]
    with pytest.raises(Unsupported, match="128 calls deep"):
        launch(parity, 1, 1, np.full(1, 999, np.int32), sums)
