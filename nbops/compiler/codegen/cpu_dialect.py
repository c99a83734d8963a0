"""Generated code on the CPU, which works in one thread's vector registers."""

import functools
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin, models, register_model

from nbops.compiler.codegen import elementary, trigonometry
from nbops.compiler.codegen.binding import Binding, Toolkit
from nbops.compiler.codegen.dialect import (
    Dialect,
    TileFormat,
    TileView,
    choose,
    live_lanes,
    long,
    smaller,
)
from nbops.compiler.codegen.product import BLOCK_ROWS
from nbops.compiler.codegen.table import DTYPES
from nbops.compiler.codegen.vectors import (
    HALF_WORD,
    LONG,
    SINGLE,
    WORD,
    Builder,
    Vector,
    call,
    where,
)


def _pointer(builder: Builder, address: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer())


def _masked(action: str, form: TileFormat) -> str:
    return f"llvm.masked.{action}.v{form.lanes}{form.dtype[0]}{8 * form.itemsize}.p0"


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

    def read(self, builder: Builder, window: TileView, address: ir.Value, live: Any) -> Vector:
        form = window.form
        pointer = _pointer(builder, address, form.stored)

        def adjacent() -> Vector:
            return Vector(builder, builder.load(pointer, align=1))

        def one_by_one(last: Any = None) -> Vector:
            lanes = [k if last is None else smaller(builder, k, last) for k in range(form.lanes)]
            places = [builder.add(address, builder.mul(long(k), window.step())) for k in lanes]
            pointers = [_pointer(builder, place, form.stored.element) for place in places]
            return Vector.of(builder, [builder.load(each, align=1) for each in pointers])

        def whole() -> Vector:
            if not form.strided or form.lanes == 1:
                return adjacent()
            is_dense = builder.icmp_signed("==", window.column_stride, LONG(form.itemsize))
            return choose(builder, is_dense, adjacent, one_by_one)

        def part() -> Vector:
            if form.strided or form.itemsize < 4:
                return one_by_one(builder.sub(live, LONG(1)))
            mask, zeros = live_lanes(builder, live, form.lanes).value, form.stored(None)
            name = _masked("load", form)
            return Vector(builder, call(builder, name, form.stored, pointer, WORD(1), mask, zeros))

        if live is None:
            return whole()
        return choose(builder, builder.icmp_signed(">=", live, LONG(form.lanes)), whole, part)

    def write(self, window: TileView, address: ir.Value, live: Any, stored: Vector) -> None:
        builder, form = stored.builder, window.form
        pointer = _pointer(builder, address, form.stored)

        def whole() -> None:
            builder.store(stored.value, pointer, align=1)

        def one_by_one() -> None:
            count = smaller(builder, form.lanes if live is None else live, form.lanes)
            with cgutils.for_range(builder, count) as loop:
                place = builder.add(address, builder.mul(loop.index, window.step()))
                element = builder.extract_element(stored.value, loop.index)
                builder.store(element, _pointer(builder, place, element.type), align=1)

        def masked() -> None:
            mask = live_lanes(builder, live, form.lanes).value
            name = _masked("store", form)
            call(builder, name, ir.VoidType(), stored.value, pointer, WORD(1), mask)

        if form.strided:
            one_by_one()
        elif live is None:
            whole()
        else:
            is_whole = builder.icmp_signed(">=", live, LONG(form.lanes))
            choose(builder, is_whole, whole, masked if form.itemsize >= 4 else one_by_one)

    def widen(self, stored: Vector, dtype: str) -> Vector:
        if dtype == "float16":
            return stored.converted("bitcast", ir.HalfType()).converted("fpext", SINGLE)
        return (stored.converted("zext", WORD) << 16).as_float()

    def narrow(self, x: Vector, dtype: str) -> Vector:
        if dtype == "float16":
            return x.converted("fptrunc", ir.HalfType()).converted("bitcast", HALF_WORD)
        bits = x.bits()
        to_nearest_even = (bits + ((bits >> 16) & 1) + 0x7FFF) >> 16
        return where(x.differs(x), 0x7FFF, to_nearest_even).converted("trunc", HALF_WORD)

    def spare(
        self, builder: Builder, scratch: ir.Value, start: Any, dtype: int, lanes: int
    ) -> TileView:
        """This thread's scratch memory from byte ``start`` on. A row is one vector."""
        form = TileFormat(DTYPES[dtype], lanes)
        address = builder.add(scratch, long(start))
        return TileView(form, address, LONG(lanes * form.itemsize), LONG(form.itemsize))

    def multiply_block(
        self, builder: Builder, a: TileView, panel: TileView, c: TileView, *bounds: Any
    ) -> None:
        """Add the product of some rows of ``a`` and a panel to ``c``, or start it there."""
        row, height, column, live, start, steps = bounds
        last = builder.sub(height, LONG(1))
        rows = [smaller(builder, builder.add(row, LONG(k)), last) for k in range(BLOCK_ROWS)]
        sums = [cgutils.alloca_once_value(builder, panel.form.stored(None)) for _ in rows]
        firsts = [a._replace(address=a.at(builder, each, start)) for each in rows]
        with cgutils.for_range(builder, steps) as loop:
            b = self.load(builder, panel, loop.index)
            for first, total in zip(firsts, sums, strict=True):
                so_far = Vector(builder, builder.load(total))
                factor = self.load(builder, first, 0, loop.index)
                builder.store(b.intrinsic("fmuladd", factor, so_far).value, total)
        results = [Vector(builder, builder.load(total)) for total in sums]

        def store(vectors: list[Vector]) -> None:  # a repeated last row is stored twice, harmlessly
            for each, vector in zip(rows, vectors, strict=True):
                self.store(builder, vector, c, each, column, live)

        def add() -> None:
            earlier = [self.load(builder, c, each, column, live) for each in rows]
            store(list(map(operator.add, results, earlier)))

        choose(builder, builder.icmp_signed("==", start, LONG(0)), lambda: store(results), add)


def _declare(function: Callable[..., Any], rule: Callable[..., Any]) -> None:
    class Template(AbstractTemplate):
        key = staticmethod(function)
        prefer_literal = True

        def generic(self, kinds: Any, keywords: Any) -> Any:
            return rule(self.context, *kinds)

        def get_impl_key(self, called: Any) -> Any:
            return function

    infer_global(function, types.Function(Template))


@functools.cache
def binding() -> Binding:
    llvm_type = cpu_target.target_context.get_value_type
    api = register_model, models.PrimitiveModel, lower_builtin, signature, _declare, llvm_type
    return Binding(CpuDialect(), Toolkit("cpu", types, *api))
