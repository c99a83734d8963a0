"""The GPU's lowering of generated source. A *team* of threads shares a tile, as SIMD lanes do."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from nbops.compiler.codegen import trigonometry
from nbops.compiler.codegen.binding import Binding
from nbops.compiler.codegen.dialect import Dialect, TileFormat, TileView
from nbops.kernels import isa
from nbops.llvm.instructions import Builder, assemble, call_per_lane, choose, split
from nbops.llvm.scalars import DOUBLE, HALF_WORD, LONG, WORD, long
from nbops.llvm.vectors import Vector

_WARP = 32
_GLOBAL, _SHARED = 1, 3  # address spaces
_LIBDEVICE = ("exp", "expm1", "log", "log1p", "tanh", "erf", "sqrt", "floor", "sin", "cos")


def _pointer(builder: Builder, address: ir.Value, kind: ir.Type, space: int = _GLOBAL) -> ir.Value:
    return builder.inttoptr(address, kind.as_pointer(space))


def _lanewise(single: str, double: str) -> Callable[..., Vector]:
    def emit(x: Vector, *others: Vector) -> Vector:
        operands = [operand.value for operand in x.beside(*others)]
        return x.holding(call_per_lane(x.builder, (single, double), *operands))

    return emit


def _multiply(a: Vector, b: Vector) -> Vector:
    """Multiply with no FMA contraction, which could happen in one kernel and not in another."""
    return _lanewise("__nv_fmul_rn", "__nv_dmul_rn")(a, b) if a.is_float else a * b


def _piece(form: TileFormat) -> tuple[int, ir.VectorType]:
    """The size and the type of the widest access to a window."""
    size = min(form.lanes * form.itemsize, isa.CHUNK)
    if form.itemsize >= 4:
        return size, ir.VectorType(form.stored.element, size // form.itemsize)
    return size, ir.VectorType(WORD, size // 4) if size >= 4 else ir.VectorType(HALF_WORD, 1)


class GpuDialect(Dialect):
    exported = (*Dialect.exported, "team_index", "team_member")

    def mathematics(self) -> dict[str, Callable[..., Vector]]:
        found = {name: _lanewise(f"__nv_{name}f", f"__nv_{name}") for name in _LIBDEVICE}
        found |= trigonometry.functions(_lanewise("llvm.fma.f32", "llvm.fma.f64"), dict(found))
        return found | {
            "multiply": _multiply,
            "elementwise_pow": _lanewise("__nv_powf", "__nv_pow"),
        }

    def entry(self, builder: Builder, table: Any, position: int) -> ir.Value:
        return table[position]

    def team_index(self, builder: Builder, team: int, threads: int) -> ir.Value:
        first = builder.mul(isa.block_index(builder), WORD(threads // team))
        if team < threads:
            first = builder.add(first, builder.udiv(isa.thread_index(builder), WORD(team)))
        return builder.zext(first, LONG)

    def team_member(self, builder: Builder, team: int) -> ir.Value:
        return builder.zext(builder.and_(isa.thread_index(builder), WORD(team - 1)), LONG)

    def _is_wide(
        self, builder: Builder, window: TileView, address: ir.Value, live: Any
    ) -> ir.Value:
        """Test at run time if a vector access is aligned, so one kernel serves every offset."""
        form = window.form
        misalignment = builder.and_(address, LONG(_piece(form)[0] - 1))
        is_dense = builder.icmp_signed("==", window.step(), LONG(form.itemsize))
        found = builder.and_(is_dense, builder.icmp_signed("==", misalignment, LONG(0)))
        if live is None:
            return found
        return builder.and_(found, builder.icmp_signed(">=", live, LONG(form.lanes)))

    def _each_lane(self, builder: Builder, window: TileView, address: ir.Value, live: Any) -> Any:
        for lane in range(window.form.lanes):
            place = builder.add(address, builder.mul(LONG(lane), window.step()))
            limit = window.form.lanes if live is None else live
            is_live = builder.icmp_signed("<", LONG(lane), long(limit))
            yield _pointer(builder, place, window.form.stored.element), is_live

    def read(self, builder: Builder, window: TileView, address: ir.Value, live: Any) -> ir.Value:
        form = window.form
        size, kind = _piece(form)

        def wide() -> ir.Value:
            scalars = []
            for offset in range(0, form.lanes * form.itemsize, size):
                pointer = _pointer(builder, builder.add(address, LONG(offset)), kind)
                elements = ir.VectorType(form.stored.element, size // form.itemsize)
                piece = builder.bitcast(builder.load(pointer, align=size), elements)
                scalars += split(builder, piece)
            return assemble(builder, scalars)

        def element(pointer: ir.Value, is_live: ir.Value) -> ir.Value:
            fetch = functools.partial(builder.load, pointer, align=form.itemsize)
            return choose(builder, is_live, fetch, lambda: form.stored.element(None))

        def one_by_one() -> ir.Value:
            lanes = self._each_lane(builder, window, address, live)
            return assemble(builder, [element(*lane) for lane in lanes])

        if form.lanes == 1:
            return one_by_one()
        return choose(builder, self._is_wide(builder, window, address, live), wide, one_by_one)

    def write(self, window: TileView, address: ir.Value, live: Any, stored: Vector) -> None:
        builder, form = stored.builder, window.form
        size, kind = _piece(form)
        scalars = stored.scalars()

        def wide() -> None:
            count = size // form.itemsize
            for first in range(0, form.lanes, count):
                piece = builder.bitcast(assemble(builder, scalars[first:][:count]), kind)
                place = builder.add(address, LONG(first * form.itemsize))
                builder.store(piece, _pointer(builder, place, kind), align=size)

        def one_by_one() -> None:
            lanes = self._each_lane(builder, window, address, live)
            for scalar, (pointer, is_live) in zip(scalars, lanes, strict=True):
                with builder.if_then(is_live):
                    builder.store(scalar, pointer, align=form.itemsize)

        if form.lanes == 1:
            one_by_one()
        else:
            choose(builder, self._is_wide(builder, window, address, live), wide, one_by_one)

    def widen(self, stored: Vector, dtype: np.dtype) -> Vector:
        builder, pairs = stored.builder, stored.spread(max(stored.lanes, 2))
        words = builder.bitcast(pairs.value, ir.VectorType(WORD, pairs.lanes // 2))
        widened = Vector(builder, isa.unpack(builder, words, dtype))
        return widened.picked(range(stored.lanes))

    def narrow(self, x: Vector, dtype: np.dtype) -> Vector:
        builder, pairs = x.builder, x.spread(max(x.lanes, 2))
        words = isa.pack(builder, pairs.value, dtype)
        halves = Vector(builder, builder.bitcast(words, ir.VectorType(HALF_WORD, pairs.lanes)))
        return halves.picked(range(x.lanes))

    def fold_team(self, x: Vector, combine: Callable[..., Vector], team: int) -> Vector:
        """All-reduce across a team by warp shuffles. A team larger than a warp is a whole block."""
        builder, thread = x.builder, isa.thread_index(x.builder)
        within = min(team, _WARP)
        first = builder.and_(thread, WORD(_WARP - within))
        members = builder.shl(WORD((1 << within) - 1), first)
        for step in range(int(math.log2(within))):
            x = combine(x, _shuffled(x, 1 << step, members))
        if team <= _WARP:
            return x

        def slot(warp: ir.Value) -> ir.Value:
            address = builder.add(isa.shared_memory(builder), builder.mul(warp, WORD(8)))
            return _pointer(builder, address, x.element, _SHARED)

        with builder.if_then(builder.icmp_signed("==", builder.and_(thread, WORD(31)), WORD(0))):
            builder.store(x.scalars()[0], slot(builder.udiv(thread, WORD(_WARP))))
        isa.barrier(builder, 0, team)
        parts = [Vector.of(builder, [builder.load(slot(WORD(k)))]) for k in range(team // _WARP)]
        isa.barrier(builder, 0, team)
        return functools.reduce(combine, parts)


def _shuffled(x: Vector, distance: int, members: ir.Value) -> Vector:
    """Butterfly shuffle among ``members``, as the warp's other teams may have left the loop."""
    builder = x.builder
    count = 2 if x.element in (DOUBLE, LONG) else 1
    words = split(builder, builder.bitcast(x.value, ir.VectorType(WORD, count)))
    moved = [isa.shuffle_xor_among(builder, word, distance, members) for word in words]
    return x.holding(builder.bitcast(assemble(builder, moved), x.value.type))


@functools.cache
def binding() -> Binding:
    return Binding(GpuDialect(), "cuda")
