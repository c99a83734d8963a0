"""Writing a kernel's Python source. Only op names and numbers go into it, never a user's text.

A kernel works on one tile at a time, of rows and columns, with vectors along the columns. One of
the two is the outer loop. The other is *swept*, once for each reduction that later ops wait for.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from nbops.compiler.codegen.text import KernelSource, Lines, dtype_name, expression
from nbops.compiler.fusion import rules
from nbops.compiler.fusion.kernel import REDUCTIONS, KernelOp
from nbops.dtypes import FLOAT32, FLOAT64, is_float

_WORTH_STASHING = 8  # the cost above which a later sweep loads a value instead of computing it
_PLAIN = ("load", "constant", "number", "round", "cast")


class OperandForm(NamedTuple):
    dtype: np.dtype
    columns: str  # "adjacent", "strided", or "same" if it does not vary along them
    has_rows: bool


class StoredValue(NamedTuple):
    """An op's result and where it is stored. A partial reduction lacks the axes that it sums."""

    instruction: int
    operand: OperandForm


class Nest(NamedTuple):
    """A loop nest: a fused kernel with its loops chosen. Equal nests give equal source."""

    instructions: tuple[KernelOp, ...]
    folds: frozenset[int]  # the reductions over the swept axis that finish in the kernel
    reads: tuple[OperandForm, ...]
    results: tuple[StoredValue, ...]
    rank: int  # of a tile's coordinates
    lanes: int
    team: int  # the threads that share a tile, or 0 on the CPU
    by_columns: bool  # whether the columns are the outer loop
    single_trip: bool  # whether one step covers a tile's columns
    whole: bool  # whether every vector is full
    precise: bool  # whether float32 sums along the sweep are long enough to need float64


def _neutral(op: str, dtype: np.dtype) -> str:
    if op in ("sum", "prod"):
        return str(int(op == "prod"))
    if is_float(dtype):
        return "-inf" if op == "max" else "inf"
    return str(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)


@functools.lru_cache(4096)
def fused_source(nest: Nest) -> KernelSource:
    ops = [each.op for each in nest.instructions if each.op not in _PLAIN]
    notable = sorted(dict.fromkeys(ops), key=lambda op: -rules.cost(op) - 8 * (op in REDUCTIONS))
    name = "_".join(["fused", *(notable[:3] or ["copy"])])
    writer = _Writer(nest)
    threads = nest.team if nest.team > 32 else 128 if nest.team else 0
    with (
        writer.lines.gpu_kernel(name, nest.rank, nest.team, threads)
        if nest.team
        else writer.lines.cpu_kernel(name, nest.rank)
    ):
        writer.write_tile()
    teams = threads // max(nest.team, 1)
    return KernelSource(name, str(writer.lines), threads, teams, len(writer.stashes))


_TILE, _OUTER, _SWEEP = range(3)  # how deep in the loops a value must be computed


class _Total(NamedTuple):
    """A reduction's accumulator. Each partial result has its own, even if two share one op."""

    instruction: int
    name: str
    window: str = ""
    operand: OperandForm | None = None  # of a partial result

    @property
    def lasts_one_row(self) -> bool:
        return self.operand is None or (self.operand.has_rows and self.operand.columns == "same")

    @property
    def is_per_column(self) -> bool:
        return self.operand is not None and self.operand.columns != "same"


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.instructions, self.lines = nest, nest.instructions, Lines()
        self.live = "" if nest.whole else ", live"
        self.levels: list[int] = []
        self.stages: list[int] = []  # how many sweeps must finish before it can be computed
        for index, instruction in enumerate(nest.instructions):
            self._classify(index, instruction)
        self.totals = [_Total(index, f"total{index}") for index in sorted(nest.folds)]
        self.totals += [
            _Total(index, f"partial{position}", f"y{position}", operand)
            for position, (index, operand) in enumerate(nest.results)
            if self._is_partial(index)
        ]
        self.names: dict[int, str] = {}
        self.sweeps = 1 + max([0, *self.stages])
        self.stashes: dict[int, int] = {}  # the sweep that saves each
        self._costs: dict[int, tuple[int, int]] = {}  # the first sweep to compute each; its cost
        self.computed = [self._plan_sweep(stage) for stage in range(self.sweeps)]

    def _classify(self, index: int, instruction: KernelOp) -> None:
        level = max([_TILE, *(self.levels[each] for each in instruction.arguments)])
        if instruction.op == "load":
            level = self._level_of(self.nest.reads[instruction.detail])
        if self._is_partial(index):  # it has no value here, even if its term is the same throughout
            level = _SWEEP
        is_fold = index in self.nest.folds
        self.levels.append(_OUTER if is_fold else level)
        self.stages.append(max([0, *(self.stages[x] for x in instruction.arguments)]) + is_fold)

    def _level_of(self, operand: OperandForm) -> int:
        varies = operand.has_rows, operand.columns != "same"
        outer, swept = varies[::-1] if self.nest.by_columns else varies
        return _SWEEP if swept else _OUTER if outer else _TILE

    def _is_partial(self, index: int) -> bool:
        return self.instructions[index].op in REDUCTIONS and index not in self.nest.folds

    def _term(self, total: _Total) -> int:
        return self.instructions[total.instruction].arguments[0]

    def _totals(self, stage: int) -> list[_Total]:
        """Those that a sweep feeds."""
        return [total for total in self.totals if self.stages[self._term(total)] == stage]

    def _stores(self, stage: int, swept: bool) -> list[int]:
        return [
            position
            for position, (index, operand) in enumerate(self.nest.results)
            if not self._is_partial(index)
            and self.stages[index] == stage
            and (self._level_of(operand) == _SWEEP) == swept
        ]

    def _plan_sweep(self, stage: int) -> list[int]:
        """What the sweep computes. On the CPU, earlier sweeps save what would be costly."""
        needed = {self._term(total) for total in self._totals(stage)}
        needed |= {self.nest.results[at].instruction for at in self._stores(stage, swept=True)}
        may_stash = not (self.nest.team or self.nest.by_columns or self.nest.single_trip)
        found = []
        for index in range(len(self.instructions) - 1, -1, -1):
            if index in needed and self.levels[index] == _SWEEP:
                found.append(index)
                first, cost = self._costs.get(index, (stage, 0))
                if may_stash and cost > _WORTH_STASHING:
                    self.stashes[index] = first
                else:
                    needed.update(self.instructions[index].arguments)
        for index in reversed(found):
            op, _, arguments, _ = self.instructions[index]
            below = sum(self._costs[each][1] for each in set(arguments) if each in self._costs)
            self._costs.setdefault(index, (stage, rules.cost(op) + below))
        return found[::-1]

    def write_tile(self) -> None:
        nest, lines = self.nest, self.lines
        self._open_windows()
        self._define(index for index, level in enumerate(self.levels) if level == _TILE)
        if nest.single_trip:
            lines.add(f"column = {self._first_column()}")
            self._count_live()
        lasting = [x for x in self.totals if x.operand is not None and not x.operand.has_rows]
        for total in lasting:
            self._start(total)
        with self._columns() if nest.by_columns else lines.block("for row in range(height):"):
            for stage in range(self.sweeps):
                self._write_stage(stage)
        for total in lasting:
            if not self._is_in_memory(total):
                self._finish(total)

    def _open_windows(self) -> None:
        nest = self.nest
        named = [(f"x{k}", operand) for k, operand in enumerate(nest.reads)]
        named += [(f"y{k}", result.operand) for k, result in enumerate(nest.results)]
        for position, (name, operand) in enumerate(named):
            function = "strided_window" if operand.columns == "strided" else "window"
            form = f"{dtype_name(operand.dtype)}, {1 if operand.columns == 'same' else nest.lanes}"
            self.lines.add(f"{name} = {function}(table, at, {position}, {form})")
        for position, index in enumerate(self.stashes):
            start = f"(width + {nest.lanes}) * {8 * position}" if position else "0"
            form = f"{dtype_name(self.instructions[index].dtype)}, {nest.lanes}"
            self.lines.add(f"saved{index} = spare(scratch, {start}, {form})")

    def _first_column(self) -> str:
        return f"member * {self.nest.lanes}" if self.nest.team else "0"

    def _count_live(self) -> None:
        if self.live:
            self.lines.add("live = width - column")

    @contextlib.contextmanager
    def _columns(self) -> Iterator[None]:
        if self.nest.single_trip:
            yield
            return
        step = self.nest.lanes * max(self.nest.team, 1)
        with self.lines.block(f"for column in range({self._first_column()}, width, {step}):"):
            self._count_live()
            yield

    def _place(self, operand: OperandForm, storing: bool = False) -> str:
        row = "row" if operand.has_rows else "0"
        if operand.columns != "same":
            return f"{row}, column{self.live}"
        return f"{row}, 0, 1 - member" if storing and self.nest.team > 1 else row

    def _define(self, indices: Iterable[int], suffix: str = "") -> None:
        for index in indices:
            op, dtype, arguments, detail = instruction = self.instructions[index]
            if op in REDUCTIONS:
                continue
            if op == "load":
                text = f"load(x{detail}, {self._place(self.nest.reads[detail])})"
            elif op == "number":
                position = len(self.nest.reads) + len(self.nest.results) + detail
                text = f"number(table, at, {position}, {dtype_name(dtype)})"
            else:
                text = expression(instruction, [self.names[each] for each in arguments])
            self._assign(index, text, suffix)

    def _assign(self, index: int, text: str, suffix: str = "") -> None:
        self.names[index] = f"v{index}{suffix}"
        self.lines.add(f"{self.names[index]} = {text}")

    def _write_stage(self, stage: int) -> None:
        places = enumerate(zip(self.levels, self.stages, strict=True))
        self._define(index for index, place in places if place == (_OUTER, stage))
        self._store(self._stores(stage, swept=False))
        totals, stores = self._totals(stage), self._stores(stage, swept=True)
        per_row = [total for total in totals if total.lasts_one_row]
        for total in per_row:
            self._start(total)
        if totals or stores:
            rows = self.lines.block("for row in range(height):")
            with rows if self.nest.by_columns else self._columns():
                self._compute_sweep(stage)
                for total in totals:
                    self._accumulate(total)
                self._store(stores)
        for total in per_row:
            self._finish(total)

    def _compute_sweep(self, stage: int) -> None:
        in_registers = self.nest.single_trip and not self.nest.by_columns
        for index in self.computed[stage]:
            if in_registers and index in self.names:
                continue
            suffix = f"_{stage}" if index in self.names else ""
            if self.stashes.get(index, stage) < stage:
                self._assign(index, f"load(saved{index}, 0, column)", suffix)
                continue
            self._define([index], suffix)
            if index in self.stashes:
                self.lines.add(f"store({self.names[index]}, saved{index}, 0, column)")

    def _store(self, positions: Iterable[int]) -> None:
        for position in positions:
            index, operand = self.nest.results[position]
            place = self._place(operand, storing=True)
            self.lines.add(f"store({self.names[index]}, y{position}, {place})")

    def _is_in_memory(self, total: _Total) -> bool:
        """Totals for all of a tile's columns do not fit in registers."""
        has_rows = total.operand is not None and total.operand.has_rows
        return total.is_per_column and not has_rows and not self.nest.single_trip

    def _is_across_lanes(self, total: _Total) -> bool:
        return not (total.is_per_column or self.nest.by_columns)

    def _destination(self, total: _Total) -> str:
        assert total.operand is not None
        return f"{total.window}, {self._place(total.operand, storing=True)}"

    def _dtype(self, total: _Total) -> np.dtype:
        op, dtype, *_ = self.instructions[total.instruction]
        is_long = self.nest.precise and not total.is_per_column
        return FLOAT64 if is_long and op == "sum" and dtype == FLOAT32 else dtype

    def _neutral(self, total: _Total) -> str:
        dtype = self._dtype(total)
        neutral = _neutral(self.instructions[total.instruction].op, dtype)
        return f"constant({neutral}, {dtype_name(dtype)}, {self.nest.lanes})"

    def _start(self, total: _Total) -> None:
        if self._is_in_memory(total):
            with self._columns():
                self.lines.add(f"store({self._neutral(total)}, {self._destination(total)})")
        else:
            self.lines.add(f"{total.name} = {self._neutral(total)}")

    def _accumulate(self, total: _Total) -> None:
        op, dtype, *_ = self.instructions[total.instruction]
        term, combiner = self.names[self._term(total)], KernelOp(REDUCTIONS[op], dtype)
        if self._is_in_memory(total):
            place = self._destination(total)
            self.lines.add(f"store({expression(combiner, [f'load({place})', term])}, {place})")
            return
        if total.is_per_column and total.operand is not None and total.operand.has_rows:
            self.lines.add(f"store({term}, {self._destination(total)})")  # the batch is summed
            return
        if self._dtype(total) != dtype:
            term = f"cast({term}, FLOAT64)"
        if self.live and self._is_across_lanes(total):
            term = f"only_live({term}, live, {self._neutral(total)})"
        self.lines.add(f"{total.name} = {expression(combiner, [total.name, term])}")

    def _finish(self, total: _Total) -> None:
        op, dtype, *_ = self.instructions[total.instruction]
        team = f", {self.nest.team}" if self.nest.team else ""
        text = f"fold_{op}({total.name}{team})" if self._is_across_lanes(total) else total.name
        if self._dtype(total) != dtype:
            text = f"cast({text}, {dtype_name(dtype)})"
        if total.operand is None:
            self._assign(total.instruction, text)
        else:
            self.lines.add(f"store({text}, {self._destination(total)})")
