"""Register tiles: making them, operators and functions on each element, casts, row reductions."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types

from nbops.dtypes import BOOL, FLOAT32, INT32
from nbops.errors import TileError
from nbops.isa.binding import attribute, method, operation, overload
from nbops.isa.tiles import (
    Held,
    RegisterType,
    SharedType,
    constant_shape,
    described,
    warps_of_block,
)
from nbops.kernels.isa import for_users, pack, shuffle_xor, unpack
from nbops.kernels.isa.operators import arithmetic, compare
from nbops.llvm.instructions import Builder, assemble, call, convert, split
from nbops.llvm.scalars import BIT, DOUBLE, SINGLE, WORD, word

Scalar = Callable[..., ir.Value]  # takes the builder and one element of each operand

_HELD_AS = {BOOL: BIT, INT32: WORD, FLOAT32: SINGLE}  # in the order of promotion
_DTYPES = {held: dtype for dtype, held in _HELD_AS.items()} | {DOUBLE: FLOAT32}


def _as_tile(builder: Builder, given: Any) -> Held:
    """With an element to a register. A number is a tile of one element, in 32 bits."""
    if isinstance(given, Held):
        if not given.kind.is_packed:
            return given
        rows = (unpack(builder, assemble(builder, row), given.kind.element) for row in given.grid)
        kind = RegisterType(given.kind.shape, FLOAT32, given.kind.warps)
        return Held(kind, [split(builder, row) for row in rows])
    value = BIT(given) if isinstance(given, bool) else word(given)
    if not isinstance(value, ir.Value) or not isinstance(
        value.type, ir.IntType | type(SINGLE) | type(DOUBLE)
    ):
        raise TileError(f"expected a register tile or a number, got {described(given)}")
    dtype = _DTYPES.get(value.type, INT32)
    kind = RegisterType((1, 1), dtype, warps_of_block())
    return Held(kind, [[convert(builder, value, _HELD_AS[dtype])]])


def _converted(builder: Builder, tile: Held, dtype: np.dtype) -> Held:
    grid = [[convert(builder, x, _HELD_AS[dtype]) for x in row] for row in tile.grid]
    return Held(RegisterType(tile.kind.shape, dtype, tile.kind.warps), grid)


def _promoted(builder: Builder, operands: Sequence[Any], least: np.dtype = INT32) -> list[Held]:
    tiles = [_as_tile(builder, each) for each in operands]
    dtype = max([least, *(tile.kind.element for tile in tiles)], key=list(_HELD_AS).index)
    return [_converted(builder, tile, dtype) for tile in tiles]


def _mapped(builder: Builder, scalar: Scalar, tiles: Sequence[Held]) -> Held:
    shapes = [tile.kind.shape for tile in tiles]
    try:
        rows, columns = np.broadcast_shapes(*shapes)
    except ValueError:
        raise TileError(f"tiles of {' and '.join(map(str, shapes))} do not broadcast") from None
    height, width = max(x.kind.height for x in tiles), max(x.kind.width for x in tiles)
    grid = [
        [
            scalar(builder, *[x.grid[i % x.kind.height][j % x.kind.width] for x in tiles])
            for j in range(width)
        ]
        for i in range(height)
    ]
    return Held(RegisterType((rows, columns), _DTYPES[grid[0][0].type], warps_of_block()), grid)


@operation
def full(builder: Builder, shape: Any, value: Any) -> Held:
    """A register tile of one number: float32 for a float, and int32 for an integer."""
    number = _as_tile(builder, value)
    rows, columns = constant_shape(shape)
    if number.kind.shape != (1, 1):
        raise TileError(f"full takes a number, got {described(value)}")
    kind = RegisterType((rows, columns), number.kind.element, warps_of_block())
    return Held(kind, [number.grid[0] * kind.width] * kind.height)


@operation
def indices(builder: Builder, shape: Any) -> tuple[Held, Held]:
    """The numbers of a tile's rows, as a column, and of its columns, as a row."""
    (rows, columns), warps = constant_shape(shape), warps_of_block()
    tall, wide = RegisterType((rows, 1), INT32, warps), RegisterType((1, columns), INT32, warps)
    row, column = tall.first(builder)
    return (
        Held(tall, [[(row * (rows > 1) + tall.down(i)).value] for i in range(tall.height)]),
        Held(wide, [[(column * (columns > 1) + wide.across(j)).value for j in range(wide.width)]]),
    )


@operation
def where(builder: Builder, condition: Any, a: Any, b: Any) -> Held:
    """``a`` where the condition holds, else ``b``. Each is a register tile or a number."""
    mask = _as_tile(builder, condition)
    if mask.kind.element != BOOL:
        raise TileError(f"where's condition must be a comparison, got {described(condition)}")
    return _mapped(builder, ir.IRBuilder.select, [mask, *_promoted(builder, (a, b), BOOL)])


def astype(builder: Builder, tile: Held, dtype: Any) -> Held:
    """Floats round to nearest even, and go to int32 by way of zero."""
    kind = tile.kind
    if not isinstance(dtype, np.dtype):
        raise TileError("a register tile holds float16, bfloat16, float32 or int32")
    if dtype == kind.element:
        return tile
    if dtype.itemsize == 4:
        return _converted(builder, _as_tile(builder, tile), dtype)
    if 1 in kind.shape:
        raise TileError(f"a tile of one row or column is float32 or int32, not {dtype}")
    rows = (pack(builder, assemble(builder, row), dtype) for row in _as_tile(builder, tile).grid)
    return Held(RegisterType(kind.shape, dtype, kind.warps), [split(builder, row) for row in rows])


def _extreme(name: str, builder: Builder, a: ir.Value, b: ir.Value) -> ir.Value:
    if a.type == SINGLE:
        return for_users.extreme(builder, name, a, b)
    return builder.select(compare(">" if name == "max" else "<", builder, a, b), a, b)


def _reduction(name: str, combine: Scalar) -> Callable[..., Held]:
    def reduce(builder: Builder, tile: Held, axis: Any) -> Held:
        if axis not in (1, -1):
            raise TileError(f"a tile has {name} only along its rows: say {name}(axis=1)")
        (tile,) = _promoted(builder, [tile])
        totals = []
        for row in tile.grid:
            while len(row) > 1:  # in pairs, so that no chain of dependent steps is long
                pairs = zip(row[::2], row[1::2], strict=False)
                row = [combine(builder, *pair) for pair in pairs] + row[len(row) // 2 * 2 :]
            for distance in (1, 2) if tile.kind.shape[1] > 1 else ():  # four lanes share a row
                (other,) = split(builder, shuffle_xor(builder, assemble(builder, row), distance))
                row = [combine(builder, row[0], other)]
            totals.append(row)
        kind = RegisterType((tile.kind.shape[0], 1), tile.kind.element, tile.kind.warps)
        return Held(kind, totals)

    reduce.__name__ = name
    return reduce


def _define(
    function: Any, scalar: Scalar, least: np.dtype, count: int, floats: bool = True
) -> None:
    def emit(builder: Builder, *operands: Any) -> Held:
        tiles = _promoted(builder, operands, least)
        if not floats and tiles[0].kind.element == FLOAT32:
            raise TileError(f"{function.__name__.strip('_')} takes integers or comparisons")
        return _mapped(builder, scalar, tiles)

    pairs = [(RegisterType, RegisterType)]
    pairs += [pair for x in _NUMBERS for pair in ((RegisterType, x), (x, RegisterType))]
    overload(function, emit, *(pairs if count == 2 else [(RegisterType,)]))


def _libdevice(name: str) -> Scalar:
    return lambda builder, x: call(builder, f"__nv_{name}f", SINGLE, x)


def _negative(builder: Builder, x: ir.Value) -> ir.Value:
    return arithmetic("sub", builder, x.type(-0.0 if x.type == SINGLE else 0), x)


def _absolute(builder: Builder, x: ir.Value) -> ir.Value:
    if x.type == SINGLE:
        return _libdevice("fabs")(builder, x)
    return _extreme("max", builder, x, _negative(builder, x))


_NUMBERS = (types.Number, types.Boolean)
_OPERATORS: dict[str, np.dtype] = dict.fromkeys(("add", "sub", "mul"), INT32)
_OPERATORS |= dict.fromkeys(("and", "or", "xor"), BOOL)
_COMPARISONS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}

for _name, _least in _OPERATORS.items():
    for _spelling in (f"__{_name}__", f"__i{_name}__"):
        _scalar = functools.partial(arithmetic, _name)
        _define(getattr(operator, _spelling), _scalar, _least, 2, floats=_least != BOOL)
for _name, _symbol in _COMPARISONS.items():
    _define(getattr(operator, _name), functools.partial(compare, _symbol), INT32, 2)
_define(operator.ne, lambda builder, a, b: builder.not_(compare("==", builder, a, b)), INT32, 2)
_define(operator.invert, ir.IRBuilder.not_, BOOL, 1, floats=False)
_define(operator.neg, _negative, INT32, 1)
_define(abs, _absolute, INT32, 1)
for _function in (max, min):
    _scalar = functools.partial(_extreme, _function.__name__)
    _define(_function, _scalar, INT32, 2)
    method(RegisterType, _function.__name__, _reduction(_function.__name__, _scalar))
for _name in ("exp", "log", "log2", "tanh", "erf", "sin", "cos"):
    _define(getattr(math, _name), _libdevice(_name), FLOAT32, 1)
for _name in ("exp2", "sqrt"):
    _define(getattr(math, _name), functools.partial(for_users.approximately, _name), FLOAT32, 1)
for _division in (operator.truediv, operator.itruediv):
    _define(_division, functools.partial(for_users.approximately, "divide"), FLOAT32, 2)
method(RegisterType, "sum", _reduction("sum", functools.partial(arithmetic, "add")))
method(RegisterType, "astype", astype)
for _kind in (RegisterType, SharedType):
    attribute(_kind, "shape", lambda builder, tile: tile.kind.shape)
