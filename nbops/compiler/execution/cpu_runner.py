"""Running a segment's kernels on the CPU, as one job queue for the thread pool."""

import itertools
from collections.abc import Sequence

import numpy as np

from nbops.compiler.execution.cpu_kernels import load_all
from nbops.compiler.execution.planning import SegmentPlan
from nbops.runtime import profiling
from nbops.runtime.cpu import threads
from nbops.runtime.cpu.host_memory import address, pooled, skewed
from nbops.runtime.cpu.job_queue import ParallelLoop
from nbops.runtime.cpu.scheduler import JobQueue

_WORK_PER_THREAD = 1 << 22  # less does not repay waking one
_WORK_PER_CLAIM = 1 << 15  # less is not worth an atomic addition
_BYTES = np.dtype(np.uint8)


class CpuRunner:
    def __init__(self, plan: SegmentPlan, input_count: int) -> None:
        self._outputs = plan.outputs
        self._names = [call.source.name for call in plan.calls if call.tiles]
        self._work = sum(call.work for call in plan.calls)
        # Pooled with the workspace, as it grows with a row and a thread's own is kept for good.
        self._scratch = skewed(max(call.scratch_bytes for call in plan.calls))
        ends = itertools.accumulate(plan.workspace, lambda a, b: skewed(a + b), initial=0)
        *starts, self._workspace = ends
        kernels = load_all([call.source for call in plan.calls])

        tables: list[int] = []
        loops, named = [], []
        for call, kernel in zip(plan.calls, kernels, strict=True):
            grain = max(1, _WORK_PER_CLAIM * call.tiles // max(call.work, 1))
            loops.append(ParallelLoop(kernel.address, len(tables), call.tiles, grain))
            named += [(len(tables) + entry, buffer) for entry, buffer in call.buffers()]
            tables += call.table()
        self._queue, self._table = JobQueue(loops, self._scratch), np.array(tables, np.int64)
        self._entries, buffers = np.array(named, np.intp).T
        # All of the workspace is one more array, after the outputs.
        first = input_count + len(plan.outputs)
        self._table[self._entries + 1] += np.array([0] * first + starts, np.int64)[buffers]
        self._arrays = np.minimum(buffers, first)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        workers = self._work // _WORK_PER_THREAD
        workers = min(workers, threads.count()) if workers > 1 else 1
        outputs = [pooled(shape, dtype) for shape, dtype, _ in self._outputs]
        workspace = pooled((self._workspace + workers * self._scratch,), _BYTES)
        addresses = [address(array) for array in (*inputs, *outputs, workspace)]

        tables = self._table.copy()
        tables[self._entries] = np.array(addresses, np.int64)[self._arrays]
        self._queue.run(address(tables), workers, addresses[-1] + self._workspace)
        for name in self._names:
            profiling.record_launch(name, "cpu")
        pairs = zip(outputs, self._outputs, strict=True)
        return [array if axes is None else array.transpose(axes) for array, (*_, axes) in pairs]
