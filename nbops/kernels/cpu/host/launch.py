"""Running matmuls: their compiled kernel, and the table of tasks that its threads share out."""

import array
import functools
from collections.abc import Callable, Sequence

import numpy as np

from nbops.kernels.cpu import registers
from nbops.kernels.cpu.descriptors import (
    CLOSED,
    COUNT,
    LINE_WORDS,
    MATMUL,
    SUMS,
    TASK,
    EpilogueKind,
    LaunchArgument,
    Matmul,
    fields,
)
from nbops.kernels.cpu.host.planning import TaskPlan
from nbops.runtime.cpu import cpu_jit, threads
from nbops.runtime.cpu.host_memory import CACHE_LINE, address

Work = Sequence[tuple[Matmul, TaskPlan, np.ndarray | None]]  # each with its epilogue's sums

# Sums must be added in one order, or they would change from run to run.
_EPILOGUES_OF_ONE_THREAD = (EpilogueKind.MASK, EpilogueKind.MOMENTS)


class CpuLaunch:
    """Every task of some matmuls, written out once for any number of runs."""

    def __init__(self, kernel: str, dtype: np.dtype, work: Work) -> None:
        self._entry, self._work = _compiled(kernel, dtype), work  # the words point into the work
        self._scratch_bytes = max(plan.scratch for _, plan, _ in work) * dtype.itemsize
        self._count = sum(len(plan.tasks) for _, plan, _ in work)
        self._arguments: list[tuple[int, LaunchArgument]] = []
        words = [0] * LINE_WORDS * (self._count + 1)
        words[COUNT], line = self._count, 0
        for matmul, plan, sums in work:
            is_shared = kernel == "tiled" and matmul.output.epilogue not in _EPILOGUES_OF_ONE_THREAD
            sums_address = 0 if sums is None else address(sums)
            for task in plan.tasks:
                line += LINE_WORDS
                words[line + MATMUL], words[line + TASK] = len(words), _start(task)
                words[line + SUMS], words[line + CLOSED] = sums_address, not is_shared
            for field in fields(matmul):
                if isinstance(field, LaunchArgument):
                    self._arguments.append((len(words), field))
                words.append(_word(field))
        self._words = array.array("q", words)

    def run(self, workers: int, *arrays: np.ndarray) -> None:
        """``arrays`` are what the matmuls' ``LaunchArgument`` fields stand for."""
        words = self._words[:]
        for place, (position, skipped) in self._arguments:
            words[place] = address(arrays[position]) + skipped
        workers = workers if self._count > 1 else 1
        threads.run_native(self._entry, _start(words), workers, self._scratch_bytes)


def run(kernel: str, dtype: np.dtype, work: Work) -> None:
    CpuLaunch(kernel, dtype, work).run(threads.count())


def _word(field: np.ndarray | LaunchArgument | int | None) -> int:
    """None is a null pointer, and so is an ``LaunchArgument`` until the launch runs."""
    if isinstance(field, np.ndarray):
        return address(field)
    return 0 if field is None or isinstance(field, LaunchArgument) else field


def _start(words: array.array) -> int:
    return words.buffer_info()[0]


@functools.cache
def _compiled(kernel: str, dtype: np.dtype) -> cpu_jit.NativeFunction:
    def define() -> Callable[..., None]:
        from nbops.kernels.cpu.native import entries

        return entries.define(kernel, dtype)

    source = [kernel, dtype.name, registers.host(), CACHE_LINE]
    return cpu_jit.load(source, ["int64"] * 3, define)
