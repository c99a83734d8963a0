"""Writing source text: indentation, expressions, and the outer loop of every generated kernel."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nbops.compiler.fusion.kernel import KernelOp

_INFIX = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}


class KernelSource(NamedTuple):
    name: str
    text: str
    threads: int = 0  # in a GPU's block
    teams: int = 0  # in a GPU's block
    stashes: int = 0  # rows of scratch memory, of 8 bytes for each column


def dtype_name(dtype: np.dtype) -> str:
    return dtype.name.upper()


def expression(instruction: KernelOp, arguments: Sequence[str]) -> str:
    op, dtype, _, detail = instruction
    if op == "constant":
        literal = int(detail == "True") if dtype.kind == "b" else detail
        return f"constant({literal}, {dtype_name(dtype)})"
    if op in ("cast", "round"):
        function, target = ("cast", dtype) if op == "cast" else ("rounded", detail)
        return f"{function}({arguments[0]}, {dtype_name(target)})"
    return f" {_INFIX[op]} ".join(arguments) if op in _INFIX else f"{op}({', '.join(arguments)})"


class Lines:
    def __init__(self) -> None:
        self._lines: list[str] = []
        self._depth = 0

    def add(self, *lines: str) -> None:
        self._lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.add(header)
        self._depth += 1
        yield
        self._depth -= 1

    @contextlib.contextmanager
    def cpu_kernel(self, name: str, rank: int) -> Iterator[None]:
        header = f"def {name}(table, first, last, scratch):"
        with self.block(header), self.block("for tile in range(first, last):"):
            self._locate(rank)
            yield

    @contextlib.contextmanager
    def gpu_kernel(self, name: str, rank: int, team: int, threads: int) -> Iterator[None]:
        with self.block(f"def {name}(table):"):
            self.add(f"tile = team_index({team}, {threads})", f"member = team_member({team})")
            with self.block("if tile < table[0]:"):
                self._locate(rank)
                yield

    def _locate(self, rank: int) -> None:
        self.add(f"at = locate(table, tile, {rank})")
        self.add(f"height = extent(table, at, {rank - 2})")
        self.add(f"width = extent(table, at, {rank - 1})")

    def __str__(self) -> str:
        return "\n".join(self._lines) + "\n"
