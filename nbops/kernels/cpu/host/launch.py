"""Launching a native kernel: packing its matmuls and tasks into a table for the scheduler."""

import array
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbops.dtypes import vector_dtype
from nbops.kernels.cpu.descriptors import (
    CLOSED,
    COUNT,
    MATMUL,
    SUMMING_EPILOGUES,
    SUMS,
    TASK,
    LaunchArgument,
    Matmul,
    fields,
)
from nbops.kernels.cpu.host.planning import TaskPlan
from nbops.llvm import host
from nbops.llvm.dot_products import DotProduct
from nbops.runtime.cpu import cpu_jit
from nbops.runtime.cpu.host_memory import address
from nbops.runtime.cpu.job_queue import LINE_WORDS, ParallelLoop
from nbops.runtime.cpu.scheduler import JobQueue

Work = Sequence[tuple[Matmul, TaskPlan, np.ndarray | None]]  # each with its epilogue's sums

_POINTERS = np.ndarray, LaunchArgument  # and None, which is a null one


class NativeKernel(NamedTuple):
    """What is compiled: all else about a launch is data."""

    algorithm: str
    dtype: np.dtype  # of the operands
    result: np.dtype  # that its epilogues write
    dot: DotProduct | None = None

    @property
    def wide(self) -> np.dtype:
        """The type of its scratch memory and its vectors."""
        return vector_dtype(self.dtype)


class CpuLaunch:
    """The tasks of some matmuls, packed once for any number of runs on ``workers`` threads."""

    def __init__(self, kernel: NativeKernel, work: Work, workers: int) -> None:
        self._entry, self._work = _compiled(kernel), work  # the words point into the work
        count = sum(len(plan.tasks) for _, plan, _ in work)
        self._workers = workers if count > 1 else 1
        # A thread that finds no task left gets one of the extra numbers, and helps with another's.
        loop = ParallelLoop(self._entry.address, 0, count + self._workers - 1, in_order=True)
        scratch = max(plan.scratch for _, plan, _ in work)
        self._queue = JobQueue([loop], scratch * kernel.wide.itemsize)
        self._arguments: list[tuple[int, LaunchArgument]] = []
        words = [0] * LINE_WORDS * (count + 1)
        words[COUNT], line = count, 0
        for matmul, plan, sums in work:
            is_shared = kernel.algorithm == "tiled"
            is_shared &= matmul.output.epilogue not in SUMMING_EPILOGUES
            sums_address = 0 if sums is None else address(sums)
            for task in plan.tasks:
                line += LINE_WORDS
                words[line + MATMUL], words[line + TASK] = len(words), task.buffer_info()[0]
                words[line + SUMS], words[line + CLOSED] = sums_address, not is_shared
            words += [
                self._pointer(field, place) if isinstance(field, _POINTERS) else field or 0
                for place, field in enumerate(fields(matmul), len(words))
            ]
        self._words = array.array("q", words)

    def run(self, *arrays: np.ndarray) -> None:
        """Run all tasks, with ``arrays`` in place of the ``LaunchArgument`` fields."""
        words = self._words[:]
        for place, (position, skipped) in self._arguments:
            words[place] = address(arrays[position]) + skipped
        self._queue.run(words.buffer_info()[0], self._workers)

    def _pointer(self, field: np.ndarray | LaunchArgument, place: int) -> int:
        """A ``LaunchArgument`` is a null pointer until the launch runs."""
        if isinstance(field, LaunchArgument):
            self._arguments.append((place, field))
            return 0
        return address(field)


@functools.cache
def _compiled(kernel: NativeKernel) -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.kernels.cpu.native import entries

        return entries.define(*kernel)

    source = [kernel.algorithm, kernel.dtype.name, kernel.result.name, kernel.dot, host.registers()]
    return cpu_jit.load(source, ["int64"] * 4, define)
