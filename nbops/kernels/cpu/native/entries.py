"""The entry points of the native kernels, which the scheduler calls for each task of a launch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types

from nbops.dtypes import accumulator, vector_dtype
from nbops.kernels.cpu.descriptors import CLOSED, COUNT, MATMUL, SUMS, TASK, Matmul, MatmulTask
from nbops.kernels.cpu.native import direct, product, winograd
from nbops.kernels.cpu.native.loaders import read_block
from nbops.kernels.cpu.native.simd import native
from nbops.llvm.cpu import ConstantType, pointer_to, reader
from nbops.llvm.dot_products import DotProduct
from nbops.runtime.cpu.atomics import atomic_load, exchange, words_at
from nbops.runtime.cpu.job_queue import LINE_WORDS


@native
def _evaluate(matmul: Matmul, task: MatmulTask, scratch: Any, sums: Any, progress: Any) -> None:
    """Write rows of the operand A, as it would be packed, to the output."""
    pitch = matmul.output.image_pitch
    to = matmul.output.result + task.row * pitch
    read_block(matmul.a, task.row, task.rows, task.column, task.columns, to, pitch)


_KERNELS = {
    "tiled": product.multiply,
    "winograd": winograd.multiply,
    "direct": direct.convolve,
    "evaluate": _evaluate,
}


def define(
    name: str, dtype: np.dtype, result: np.dtype, dot: DotProduct | None
) -> Callable[..., None]:
    """Build the entry point of one kernel, for operands of one dtype and results of one."""
    kernel, wide = _KERNELS[name], vector_dtype(dtype)
    arrays = {"stored": dtype, "wide": wide, "summed": accumulator(dtype), "rounded": result}
    roles: dict[str, Any] = {role: pointer_to(each.name) for role, each in arrays.items()}
    roles["dot"] = ConstantType(dot)
    matmul_at, task_at = (reader(_record_type(each, roles)) for each in (Matmul, MatmulTask))
    array_at = reader(roles["wide"])

    @native
    def work_on(launch: int, line: Any, scratch: int) -> None:
        matmul, task = matmul_at(launch + 8 * line[MATMUL]), task_at(line[TASK])
        kernel(matmul, task, array_at(scratch), array_at(line[SUMS]), line)
        exchange(line, CLOSED, 1)

    def entry(launch: int, task: int, _: int, scratch: int) -> None:
        """Run one task. A number past the last means to help with those still running."""
        words = words_at(launch)
        if task < words[COUNT]:
            work_on(launch, words + LINE_WORDS * (task + 1), scratch)
            return
        for other in range(words[COUNT], 0, -1):
            if not atomic_load(words + LINE_WORDS * other, CLOSED):
                work_on(launch, words + LINE_WORDS * other, scratch)

    return entry


def _record_type(annotation: Any, roles: dict[str, Any]) -> Any:
    """Every field is eight bytes, so a record lies in memory as ``descriptors.fields`` lists it."""
    if annotation is int:
        return types.int64
    if not hasattr(annotation, "_fields"):
        return roles[annotation.__metadata__[0]]
    fields = [_record_type(field, roles) for field in annotation.__annotations__.values()]
    return types.BaseTuple.from_types(fields, annotation)
