"""The functions that Python calls. Each takes addresses and runs one task of a job."""

import typing
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from nbops.kernels.cpu.jobs import Job, Task
from nbops.kernels.cpu.native import product, winograd
from nbops.kernels.cpu.native.loaders import read_block
from nbops.kernels.cpu.native.simd import Pointer, native, reader


@native
def _evaluate(job: Job, task: Task, scratch: Any, sums: Any) -> None:
    """Write rows of the operand A, as it would be packed, to the output."""
    pitch = job.output.image_pitch
    to = job.output.data + task.row * pitch
    read_block(job.a, task.row, task.rows, task.column, task.columns, to, pitch)


_KERNELS = {"tiled": product.multiply, "winograd": winograd.multiply, "evaluate": _evaluate}


def define(name: str, dtype: np.dtype) -> Callable[..., None]:
    kernel, pointer = _KERNELS[name], Pointer(numba.from_dtype(dtype))
    job_at, task_at = reader(_record_type(Job, pointer)), reader(_record_type(Task, pointer))
    array_at = reader(pointer)

    def entry(job: int, task: int, scratch: int, sums: int) -> None:
        kernel(job_at(job), task_at(task), array_at(scratch), array_at(sums))

    return entry


def _record_type(annotation: Any, pointer: Pointer) -> Any:
    """Every field is eight bytes, so the record lies in memory as ``jobs.words`` lists it."""
    if annotation is int:
        return types.int64
    if not hasattr(annotation, "_fields"):
        return pointer
    fields = [_record_type(field, pointer) for field in typing.get_type_hints(annotation).values()]
    return types.BaseTuple.from_types(fields, annotation)
