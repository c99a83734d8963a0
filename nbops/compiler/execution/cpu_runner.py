"""Running a plan on the CPU: every thread goes through all of its kernels in one native call."""

import functools
import itertools
from collections.abc import Callable, Sequence

import numpy as np

from nbops.compiler.codegen.text import KernelSource
from nbops.compiler.execution.planning import SegmentPlan
from nbops.runtime import profiling
from nbops.runtime.cpu import cpu_jit, host_memory, threads

_WORK_PER_THREAD = 1 << 22  # less does not repay waking one
_WORK_PER_CLAIM = 1 << 15  # less is not worth an atomic addition
_BYTES = np.dtype(np.uint8)

# A run's state is a header, four words for each kernel, the kernels' own tables, and counters.
KERNELS, WORKERS, COUNTERS, SCRATCH, SCRATCH_BYTES, HEADER = range(6)
LINE = 8  # counters in a cache line


@functools.cache
def _kernel(source: KernelSource) -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.compiler.codegen.cpu_dialect import binding

        return binding().function(source.name, source.text)

    key = source.text
    return cpu_jit.load(key, ["int64*", "int64", "int64", "int64"], define)


@functools.cache
def _scheduler() -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.compiler.execution.cpu_scheduler import schedule

        return schedule

    return cpu_jit.load("schedule", ["int64"] * 3, define)


class CpuRunner:
    def __init__(self, plan: SegmentPlan, input_count: int) -> None:
        self._outputs = plan.outputs
        self._names = [call.source.name for call in plan.calls if call.tiles]
        self._work = sum(call.work for call in plan.calls)
        # Pooled with the workspace, as it grows with a row and a thread's own is kept for good.
        self._scratch = host_memory.skewed(max(call.scratch_bytes for call in plan.calls))
        starts = [
            *itertools.accumulate(plan.workspace, lambda a, b: host_memory.skewed(a + b), initial=0)
        ]
        self._workspace = starts.pop()
        self._count = len(plan.calls)
        # Held, as they own the code: when threads race to load one, the cache keeps just one copy.
        self._kernels = [_kernel(call.source) for call in plan.calls]

        directory: list[int] = []
        tables: list[int] = []
        named = []
        for call, kernel in zip(plan.calls, self._kernels, strict=True):
            start = HEADER + 4 * self._count + len(tables)
            grain = max(1, _WORK_PER_CLAIM * call.tiles // max(call.work, 1))
            directory += [kernel.address, start, call.tiles, grain]
            tables += call.table()
            named += [(start + entry, buffer) for entry, buffer in call.buffers()]
        self._table = np.array([0] * HEADER + directory + tables, np.int64)
        self._entries, buffers = np.array(named, np.intp).T
        # All of the workspace is one more array, after the outputs.
        first = input_count + len(plan.outputs)
        self._table[self._entries + 1] += np.array([0] * first + starts, np.int64)[buffers]
        self._arrays = np.minimum(buffers, first)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        workers = self._work // _WORK_PER_THREAD
        workers = min(workers, threads.count()) if workers > 1 else 1
        outputs = [host_memory.pooled(shape, dtype) for shape, dtype, _ in self._outputs]
        workspace = host_memory.pooled((self._workspace + workers * self._scratch,), _BYTES)
        addresses = [host_memory.address(array) for array in (*inputs, *outputs, workspace)]

        size = len(self._table)
        state = np.zeros(size + LINE * (self._count * (workers + 1) + 1), np.int64)
        state[:size] = self._table
        state[self._entries] = np.array(addresses, np.int64)[self._arrays]
        state[KERNELS], state[WORKERS], state[COUNTERS] = self._count, workers, size + LINE
        state[SCRATCH], state[SCRATCH_BYTES] = addresses[-1] + self._workspace, self._scratch
        threads.run_native(_scheduler(), host_memory.address(state), workers, 0)
        for name in self._names:
            profiling.record_launch(name, "cpu")
        pairs = zip(outputs, self._outputs, strict=True)
        return [array if axes is None else array.transpose(axes) for array, (*_, axes) in pairs]
