"""The functions that generated source calls, as far as they are the same on a CPU and a GPU.

Each takes an ``IRBuilder`` and then its operands: a Python int for a literal, a ``Vector``, a
``TileView``, a tuple, or an LLVM scalar. ``binding`` makes them callable from Numba code.
"""

import abc
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from nbops.compiler.codegen.table import BufferRef, axis_entry, operand_entry
from nbops.compiler.fusion.kernel import REDUCTIONS
from nbops.compiler.fusion.rules import DTYPES
from nbops.dtypes import BOOL, as_dtype, wide
from nbops.llvm import vectors
from nbops.llvm.instructions import Builder, smaller
from nbops.llvm.scalars import BIT, LONG, SINGLE, WORD, long, scalar_type
from nbops.llvm.vectors import Vector, live_lanes, where

_ELEMENTWISE: dict[str, Callable[..., Vector]] = {
    "add": operator.add,
    "subtract": operator.sub,
    "divide": operator.truediv,
    "negative": operator.neg,
    "abs": operator.abs,
    "sign": vectors.sign,
    "maximum": vectors.maximum,
    "minimum": vectors.minimum,
    "where": where,
    "equal": Vector.equals,
    "not_equal": Vector.differs,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}


def dtype_of(code: int) -> np.dtype:
    """The dtype that generated source names in capitals."""
    return as_dtype(DTYPES[code])


def _in_registers(dtype: np.dtype) -> ir.Type:
    return BIT if dtype == BOOL else scalar_type(wide(dtype))


class TileFormat(NamedTuple):
    """What is known of a ``TileView`` at compile time."""

    dtype: np.dtype
    lanes: int
    strided: bool = False

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def stored(self) -> ir.VectorType:
        return ir.VectorType(scalar_type(self.dtype), self.lanes)


class TileView(NamedTuple):
    """The address and byte strides of one operand's part of a tile."""

    form: TileFormat
    address: ir.Value
    row_stride: ir.Value
    column_stride: ir.Value

    def step(self) -> ir.Value:
        return self.column_stride if self.form.strided else LONG(self.form.itemsize)

    def at(self, builder: Builder, row: Any, column: Any) -> ir.Value:
        down = builder.mul(long(row), self.row_stride)
        return builder.add(self.address, builder.add(down, builder.mul(long(column), self.step())))


class Dialect(abc.ABC):
    exported: tuple[str, ...] = (
        *("locate", "extent", "window", "strided_window", "number", "constant"),
        *("load", "store", "cast", "rounded", "only_live"),
    )

    def functions(self) -> dict[str, Callable[..., Any]]:
        """Return every primitive, by the name that generated source uses."""
        math = self.mathematics()
        math["rsqrt"] = lambda x: 1 / math["sqrt"](x)
        math["sigmoid"] = lambda x: 1 / (1 + math["exp"](-x))
        math |= _ELEMENTWISE
        found = {name: _without_builder(function) for name, function in math.items()}
        found |= {f"fold_{name}": self._folder(math[step]) for name, step in REDUCTIONS.items()}
        return found | {"least": smaller} | {name: getattr(self, name) for name in self.exported}

    def _folder(self, combine: Callable[..., Vector]) -> Callable[..., Vector]:
        def fold(builder: Builder, x: Vector, team: int = 1) -> Vector:
            while x.lanes % 2 == 0:
                half = x.lanes // 2
                x = combine(x.picked(range(half)), x.picked(range(half, 2 * half)))
            result = x.picked([0])
            for lane in range(1, x.lanes):
                result = combine(result, x.picked([lane]))
            return self.fold_team(result, combine, team) if team > 1 else result

        return fold

    def fold_team(self, x: Vector, combine: Callable[..., Vector], team: int) -> Vector:
        raise NotImplementedError("only a GPU has teams of threads")

    @abc.abstractmethod
    def mathematics(self) -> dict[str, Callable[..., Vector]]: ...

    @abc.abstractmethod
    def entry(self, builder: Builder, table: Any, position: int) -> ir.Value: ...

    @abc.abstractmethod
    def read(self, builder: Builder, window: TileView, address: ir.Value, live: Any) -> ir.Value:
        """Load the first ``live`` elements as they are stored, or all if that is None."""

    @abc.abstractmethod
    def write(self, window: TileView, address: ir.Value, live: Any, stored: Vector) -> None: ...

    @abc.abstractmethod
    def widen(self, stored: Vector, dtype: np.dtype) -> Vector:
        """Convert the bits of 16-bit floats to float32."""

    @abc.abstractmethod
    def narrow(self, x: Vector, dtype: np.dtype) -> Vector: ...

    def quotient(self, builder: Builder, tile: ir.Value, count: ir.Value) -> ir.Value:
        """Divide tile numbers in 32 bits, which is much faster."""
        return builder.zext(builder.udiv(*(builder.trunc(x, WORD) for x in (tile, count))), LONG)

    def locate(self, builder: Builder, table: Any, tile: ir.Value, rank: int) -> tuple:
        """Unravel a tile's number into its coordinates."""
        coordinates = []
        for axis in range(rank - 1, 0, -1):
            count = self.entry(builder, table, axis_entry(axis, "tiles"))
            rest = self.quotient(builder, tile, count)
            coordinates.append(builder.sub(tile, builder.mul(rest, count)))
            tile = rest
        return (tile, *coordinates[::-1])

    def extent(self, builder: Builder, table: Any, at: tuple, axis: int) -> ir.Value:
        size, per_tile = (
            self.entry(builder, table, axis_entry(axis, field)) for field in ("size", "per_tile")
        )
        return smaller(builder, per_tile, builder.sub(size, builder.mul(at[axis], per_tile)))

    def window(
        self, builder: Builder, table: Any, at: tuple, operand: int, dtype: int, lanes: int
    ) -> TileView:
        first, fields = operand_entry(len(at), operand), len(BufferRef._fields)
        entries = [self.entry(builder, table, first + k) for k in range(fields + len(at))]
        address = builder.add(entries[0], entries[1])
        for coordinate, stride in zip(at, entries[fields:], strict=True):
            address = builder.add(address, builder.mul(coordinate, stride))
        return TileView(TileFormat(dtype_of(dtype), lanes), address, *entries[2:fields])

    def strided_window(self, builder: Builder, *arguments: Any) -> TileView:
        window = self.window(builder, *arguments)
        return window._replace(form=window.form._replace(strided=True))

    def number(self, builder: Builder, table: Any, at: tuple, operand: int, dtype: int) -> Vector:
        """Read a scalar that depends on the symbolic sizes from the table."""
        bits = Vector.of(builder, [self.entry(builder, table, operand_entry(len(at), operand) + 1)])
        element = _in_registers(dtype_of(dtype))
        if element == SINGLE:
            bits = bits.converted("trunc", WORD)
        return vectors.cast(bits, element) if isinstance(element, ir.IntType) else bits.as_float()

    def constant(self, builder: Builder, value: Any, dtype: int, lanes: int = 1) -> Vector:
        scalar = Vector.of(builder, [long(value)])
        return vectors.cast(scalar, _in_registers(dtype_of(dtype))).spread(lanes)

    def cast(self, builder: Builder, x: Vector, dtype: int) -> Vector:
        return vectors.cast(x, _in_registers(dtype_of(dtype)))

    def rounded(self, builder: Builder, x: Vector, dtype: int) -> Vector:
        return self.widen(self.narrow(x, dtype_of(dtype)), dtype_of(dtype))

    def only_live(self, builder: Builder, x: Vector, live: ir.Value, rest: Vector) -> Vector:
        """Select ``x`` in the first ``live`` lanes, and ``rest`` in the others."""
        return where(live_lanes(builder, live, rest.lanes), x, rest)

    def load(
        self, builder: Builder, window: TileView, row: Any, column: Any = 0, live: Any = None
    ) -> Vector:
        stored = Vector(builder, self.read(builder, window, window.at(builder, row, column), live))
        if window.form.dtype != wide(window.form.dtype):
            return self.widen(stored, window.form.dtype)
        return vectors.cast(stored, _in_registers(window.form.dtype))

    def store(
        self,
        builder: Builder,
        x: Vector,
        window: TileView,
        row: Any,
        column: Any = 0,
        live: Any = None,
    ) -> None:
        form = window.form
        x = vectors.cast(x, _in_registers(form.dtype)).spread(form.lanes)
        is_narrow = form.dtype != wide(form.dtype)
        stored = self.narrow(x, form.dtype) if is_narrow else vectors.cast(x, form.stored.element)
        self.write(window, window.at(builder, row, column), live, stored)


def _without_builder(function: Callable[..., Vector]) -> Callable[..., Vector]:
    return lambda builder, *operands: function(*operands)
