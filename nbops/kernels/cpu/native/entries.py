"""The functions that Python calls. Each is one thread's part in a launch."""

import typing
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from numba import types

from nbops.kernels.cpu.descriptors import (
    CLOSED,
    COUNT,
    LINE_WORDS,
    MATMUL,
    NEXT,
    SUMS,
    TASK,
    Matmul,
    MatmulTask,
)
from nbops.kernels.cpu.native import product, winograd
from nbops.kernels.cpu.native.loaders import read_block
from nbops.kernels.cpu.native.simd import Pointer, native, reader
from nbops.runtime.cpu.intrinsics import exchange, fetch_add, peek, words_at


@native
def _evaluate(matmul: Matmul, task: MatmulTask, scratch: Any, sums: Any, progress: Any) -> None:
    """Write rows of the operand A, as it would be packed, to the output."""
    pitch = matmul.output.image_pitch
    to = matmul.output.data + task.row * pitch
    read_block(matmul.a, task.row, task.rows, task.column, task.columns, to, pitch)


@native
def _line_of(launch: int, task: int) -> Any:
    return words_at(launch + 8 * LINE_WORDS * (task + 1))


_KERNELS = {"tiled": product.multiply, "winograd": winograd.multiply, "evaluate": _evaluate}


def define(name: str, dtype: np.dtype) -> Callable[..., None]:
    kernel, pointer = _KERNELS[name], Pointer(numba.from_dtype(dtype))
    matmul_at, task_at = (
        reader(_record_type(Matmul, pointer)),
        reader(_record_type(MatmulTask, pointer)),
    )
    array_at = reader(pointer)

    @native
    def work_on(launch: int, line: Any, scratch: int) -> None:
        matmul, task = matmul_at(launch + 8 * line[MATMUL]), task_at(line[TASK])
        kernel(matmul, task, array_at(scratch), array_at(line[SUMS]), line)
        exchange(line, CLOSED, 1)

    def entry(launch: int, seat: int, scratch: int) -> None:
        """Start tasks until none is left, then help with those that others have not finished."""
        header = words_at(launch)
        count, index = header[COUNT], fetch_add(header, NEXT, 1)
        while index < count:
            work_on(launch, _line_of(launch, index), scratch)
            index = fetch_add(header, NEXT, 1)
        for index in range(count - 1, -1, -1):
            if not peek(_line_of(launch, index), CLOSED):
                work_on(launch, _line_of(launch, index), scratch)

    return entry


def _record_type(annotation: Any, pointer: Pointer) -> Any:
    """Every field is eight bytes, so the record lies in memory as ``descriptors.fields`` lists it."""
    if annotation is int:
        return types.int64
    if not hasattr(annotation, "_fields"):
        return pointer
    fields = [_record_type(field, pointer) for field in typing.get_type_hints(annotation).values()]
    return types.BaseTuple.from_types(fields, annotation)
