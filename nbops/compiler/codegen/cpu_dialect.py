"""The CPU's lowering of generated source: SIMD loads, stores and maths in one thread."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils

from nbops.compiler.codegen import elementary, trigonometry
from nbops.compiler.codegen.binding import Binding
from nbops.compiler.codegen.dialect import Dialect, TileFormat, TileView, dtype_of
from nbops.dtypes import FLOAT16, is_bfloat16
from nbops.llvm import cpu, micro_kernel, vectors
from nbops.llvm.host import TILE_ROWS
from nbops.llvm.instructions import Builder, assemble, choose, smaller
from nbops.llvm.scalars import HALF, HALF_WORD, LONG, SINGLE, long
from nbops.llvm.vectors import Vector


def _pointer(builder: Builder, window: TileView, address: ir.Value, lane: Any = 0) -> ir.Value:
    """To the element ``lane`` columns after ``address``."""
    place = builder.add(address, builder.mul(long(lane), window.step()))
    return builder.inttoptr(place, window.form.stored.element.as_pointer())


def _require_bfloat16(dtype: np.dtype) -> None:
    if not is_bfloat16(dtype):
        raise TypeError(f"generated CPU code cannot convert {dtype}")


class CpuDialect(Dialect):
    exported = (*Dialect.exported, "spare", "multiply_block")

    def mathematics(self) -> dict[str, Callable[..., Vector]]:
        own = ("exp", "expm1", "log", "log1p", "tanh", "erf")
        found = {name: getattr(elementary, name) for name in own}
        for name in ("sqrt", "floor", "sin", "cos"):
            found[name] = operator.methodcaller("intrinsic", name)
        found |= trigonometry.functions(lambda a, b, c: a.intrinsic("fma", b, c), dict(found))
        return found | {
            "multiply": operator.mul,
            "elementwise_pow": lambda x, y: x.intrinsic("pow", y),
        }

    def entry(self, builder: Builder, table: Any, position: int) -> ir.Value:
        return builder.load(builder.gep(table, [LONG(position)]))

    def read(self, builder: Builder, window: TileView, address: ir.Value, live: Any) -> ir.Value:
        form = window.form

        def adjacent(live: Any = None) -> ir.Value:
            return cpu.load_vector(builder, _pointer(builder, window, address), form.lanes, live)

        def one_by_one(last: Any = None) -> ir.Value:
            lanes = [k if last is None else smaller(builder, k, last) for k in range(form.lanes)]
            pointers = [_pointer(builder, window, address, lane) for lane in lanes]
            return assemble(builder, [builder.load(each, align=1) for each in pointers])

        def emit(live: Any) -> ir.Value:
            if live is not None and (form.strided or form.itemsize < 4):
                return one_by_one(builder.sub(live, LONG(1)))
            if not form.strided or form.lanes == 1:
                return adjacent(live)
            is_dense = builder.icmp_signed("==", window.column_stride, LONG(form.itemsize))
            return choose(builder, is_dense, adjacent, one_by_one)

        return cpu.whole_or_part(builder, live, form.lanes, emit)

    def write(self, window: TileView, address: ir.Value, live: Any, stored: Vector) -> None:
        builder, form = stored.builder, window.form

        def one_by_one(count: ir.Value) -> None:
            with cgutils.for_range(builder, count) as loop:
                element = builder.extract_element(stored.value, loop.index)
                builder.store(element, _pointer(builder, window, address, loop.index), align=1)

        def adjacent(live: Any) -> None:
            if live is not None and form.itemsize < 4:
                one_by_one(live)
            else:
                cpu.store_vector(builder, _pointer(builder, window, address), stored.value, live)

        if form.strided:
            one_by_one(smaller(builder, form.lanes if live is None else live, form.lanes))
        else:
            cpu.whole_or_part(builder, live, form.lanes, adjacent)

    def widen(self, stored: Vector, dtype: np.dtype) -> Vector:
        if dtype == FLOAT16:
            return stored.converted("bitcast", HALF).converted("fpext", SINGLE)
        _require_bfloat16(dtype)
        return vectors.from_bfloat16(stored)

    def narrow(self, x: Vector, dtype: np.dtype) -> Vector:
        if dtype == FLOAT16:
            return x.converted("fptrunc", HALF).converted("bitcast", HALF_WORD)
        _require_bfloat16(dtype)
        return vectors.to_bfloat16(x)

    def spare(
        self, builder: Builder, scratch: ir.Value, start: Any, dtype: int, lanes: int
    ) -> TileView:
        """View this thread's scratch memory from byte ``start`` on. A row is one vector."""
        form = TileFormat(dtype_of(dtype), lanes)
        address = builder.add(scratch, long(start))
        return TileView(form, address, LONG(lanes * form.itemsize), LONG(form.itemsize))

    def multiply_block(
        self, builder: Builder, a: TileView, panel: TileView, c: TileView, *bounds: Any
    ) -> None:
        """Run the micro-kernel on six rows of ``a`` and a panel, storing or adding to ``c``."""
        row, height, column, live, start, steps = bounds
        remaining = builder.sub(height, row)

        def pointer(window: TileView, i: ir.Value, column: ir.Value) -> ir.Value:
            return _pointer(builder, window, window.at(builder, builder.add(row, i), column))

        last = builder.sub(remaining, LONG(1))  # is read again in place of the rows past it
        a_rows = [pointer(a, smaller(builder, i, last), start) for i in range(TILE_ROWS)]
        a_step = builder.sdiv(a.column_stride, LONG(a.form.itemsize))
        b, lanes = _pointer(builder, panel, panel.address), panel.form.lanes
        tile = micro_kernel.multiply_tile(builder, a_rows, a_step, b, LONG(lanes), steps, lanes)
        adds = builder.icmp_signed("!=", start, LONG(0))
        micro_kernel.store_tile(
            builder, tile, lambda i: pointer(c, i, column), remaining, live, adds
        )


@functools.cache
def binding() -> Binding:
    return Binding(CpuDialect(), "cpu")
