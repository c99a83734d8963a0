"""Generating the CPU kernel for a small or thin matmul, with its epilogue."""

import functools

import numpy as np

from nbops.compiler.codegen.text import KernelSource, Lines, dtype_name, expression
from nbops.compiler.fusion.kernel import FusedKernel
from nbops.llvm.host import TILE_ROWS

PANEL_DEPTH = 128  # so that a panel and a transposed operand share the first cache


@functools.cache
def product_source(
    dtype: np.dtype, lanes: int, rank: int, epilogue: FusedKernel | None
) -> KernelSource:
    """Write a matmul on ``a``, ``b``, ``c`` and any bias. The epilogue reads the last two."""
    lines, kind = Lines(), dtype_name(dtype)
    with lines.cpu_kernel("gemm", rank):
        lines.add(
            f"depth = extent(table, at, {rank - 3})",
            f"a = strided_window(table, at, 0, {kind}, 1)",
            f"b = strided_window(table, at, 1, {kind}, {lanes})",
            f"c = window(table, at, 2, {kind}, {lanes})",
            f"panel = spare(scratch, 0, {kind}, {lanes})",
        )
        with lines.block(f"for column in range(0, width, {lanes}):"):
            lines.add(
                "live = width - column",
                f"for start in range(0, depth + (depth == 0), {PANEL_DEPTH}):",
                f"    steps = least(depth - start, {PANEL_DEPTH})",
                "    for step in range(steps):",
                "        store(load(b, start + step, column, live), panel, step)",
                f"    for row in range(0, height, {TILE_ROWS}):",
                "        multiply_block(a, panel, c, row, height, column, live, start, steps)",
            )
            if epilogue is not None:
                _write_epilogue(lines, epilogue, kind, lanes)
    return KernelSource("gemm", str(lines))


def _write_epilogue(lines: Lines, epilogue: FusedKernel, kind: str, lanes: int) -> None:
    if any(read.position for read in epilogue.reads):
        lines.add(f"bias = load(strided_window(table, at, 3, {kind}, {lanes}), 0, column, live)")
    with lines.block("for row in range(height):"):
        for index, instruction in enumerate(epilogue.instructions):
            if instruction.op != "load":
                text = expression(instruction, [f"v{each}" for each in instruction.arguments])
            else:
                is_bias = epilogue.reads[instruction.detail].position
                text = "bias" if is_bias else "load(c, row, column, live)"
            lines.add(f"v{index} = {text}")
        lines.add(f"store(v{epilogue.writes[0].position}, c, row, column, live)")
