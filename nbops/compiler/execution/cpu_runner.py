"""Running a plan on the CPU: every thread goes through all of its kernels in one native call."""

import functools
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nbops.compiler import codegen
from nbops.compiler.codegen.text import Source
from nbops.compiler.execution import pool
from nbops.compiler.execution.planning import Plan
from nbops.runtime import cpu_jit, profiling, threads
from nbops.runtime.code import source_hash

_WORK_PER_THREAD = 1 << 22  # less does not repay waking one
_WORK_PER_CLAIM = 1 << 15  # less is not worth an atomic addition
_BYTES = np.dtype(np.uint8)
_LINE = 8  # counters in a cache line

# The table starts with four entries for each kernel. Its tiles are dealt out in equal shares,
# so a thread tends to meet the data that it wrote, and then it helps with the others' shares.
# It waits for tiles and never for threads, so any number of threads may turn up, however late.
_SCHEDULER = f"""\
def schedule(table, kernels, counters, workers, me, scratch):
    for k in range(kernels):
        kernel, start = table[4 * k], table[4 * k + 1]
        tiles, grain = table[4 * k + 2], table[4 * k + 3]
        done = {_LINE} * k * (workers + 1)
        for turn in range(workers):
            share = (me + turn) % workers
            claimed = done + {_LINE} * (share + 1)
            begin, end = -(-tiles * share // workers), -(-tiles * (share + 1) // workers)
            while begin + peek(counters, claimed) < end:
                first = begin + fetch_add(counters, claimed, grain)
                last = least(first + grain, end)
                if first < last:
                    run_tiles(kernel, table, start, first, last, scratch)
                    fetch_add(counters, done, last - first)
        spins = 0
        while peek(counters, done) < tiles:
            spins += 1
            if spins > 20000:
                give_way()
"""


def _load(name: str, text: str, parameters: Sequence[str]) -> Callable[..., None]:
    def define() -> Callable[..., None]:
        from nbops.compiler.codegen.cpu_dialect import binding

        return binding().function(name, text)

    return cpu_jit.load([text, source_hash(Path(codegen.__file__).parent)], parameters, define)


@functools.cache
def _scheduler() -> Callable[..., None]:
    return _load("schedule", _SCHEDULER, ["int64*", "int64", "int64*", "int64", "int64", "int64"])


@functools.cache
def _kernel(source: Source) -> tuple[int, Any]:
    """The kernel's address, and what keeps its code alive."""
    function = _load(source.name, source.text, ["int64*", "int64", "int64", "int64"])
    answer = np.zeros(1, np.int64)
    function(pool.address(answer), 0, 0, 0)
    return int(answer[0]), function


class CpuRunner:
    def __init__(self, plan: Plan, input_count: int) -> None:
        self._outputs = plan.outputs
        self._names = [task.source.name for task in plan.tasks if task.tiles]
        self._work = sum(task.work for task in plan.tasks)
        self._scratch = pool.skewed(max(task.scratch_bytes for task in plan.tasks))
        starts = [*itertools.accumulate(plan.workspace, lambda a, b: pool.skewed(a + b), initial=0)]
        self._workspace = starts.pop()
        self._count = len(plan.tasks)

        directory: list[int] = []
        tables: list[int] = []
        named = []
        for task in plan.tasks:
            start = 4 * self._count + len(tables)
            grain = max(1, _WORK_PER_CLAIM * task.tiles // max(task.work, 1))
            directory += [_kernel(task.source)[0], start, task.tiles, grain]
            tables += task.table()
            named += [(start + entry, buffer) for entry, buffer in task.buffers()]
        self._table = np.array(directory + tables, np.int64)
        self._entries, buffers = np.array(named, np.intp).T
        # All of the workspace is one more array, after the outputs.
        first = input_count + len(plan.outputs)
        self._table[self._entries + 1] += np.array([0] * first + starts, np.int64)[buffers]
        self._arrays = np.minimum(buffers, first)

    def __call__(self, inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        workers = self._work // _WORK_PER_THREAD
        workers = min(workers, threads.count()) if workers > 1 else 1
        outputs = [pool.empty(shape, dtype) for shape, dtype, _ in self._outputs]
        workspace = pool.empty((self._workspace + workers * self._scratch,), _BYTES)
        addresses = [pool.address(array) for array in (*inputs, *outputs, workspace)]

        size = len(self._table)
        state = np.zeros(size + _LINE * (self._count * (workers + 1) + 1), np.int64)
        state[:size] = self._table
        state[self._entries] = np.array(addresses, np.int64)[self._arrays]
        table, scratch = pool.address(state), addresses[-1] + self._workspace
        counters, schedule = table + 8 * (size + _LINE), _scheduler()

        def work(me: int) -> None:
            schedule(table, self._count, counters, workers, me, scratch + me * self._scratch)

        if workers == 1:
            work(0)
        else:
            threads.run(work, range(workers))
        for name in self._names:
            profiling.record_launch(name, "cpu")
        pairs = zip(outputs, self._outputs, strict=True)
        return [array if axes is None else array.transpose(axes) for array, (*_, axes) in pairs]
