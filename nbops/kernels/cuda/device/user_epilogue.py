"""A user's epilogue: a function of each element, its place, and the elements of further arrays."""

from collections.abc import Callable
from typing import Any

from nbops.kernels.cuda.device.epilogues import Chain, Place
from nbops.kernels.cuda.device.layouts import Matrix
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    as_integer,
    device_function,
    join,
    length,
    like,
    load_words,
    scalar,
    store,
    tabulate,
    to_float,
    unpack,
)


class Operands(Struct):
    """A list of arrays, which may differ in type. The base class is the empty one."""

    @property
    def data(self) -> tuple[Pointer, ...]:
        return ()

    @device_function
    def fetch(self, place: Place) -> Any:
        return None

    @device_function
    def elements(self, fetched: Any, lane: Index, x: Vector) -> tuple[Any, ...]:
        return ()


class FurtherOperand(Operands):
    before: Operands
    array: Pointer
    layout: Matrix
    lanes: int  # 1 if it is the same along each row

    @property
    def data(self) -> tuple[Pointer, ...]:
        return *self.before.data, self.array

    @device_function
    def fetch(self, place: Place) -> Any:
        column = place.column if self.lanes > 1 else 0
        offset = self.layout.select(place.batch).locate(place.row, column)[0]
        return self.before.fetch(place), load_words(self.array + offset, self.lanes, place.valid)

    @device_function
    def elements(self, fetched: Any, lane: Index, x: Vector) -> tuple[Any, ...]:
        own = scalar(unpack(fetched[1], self.array_dtype), lane % self.lanes)
        return self.before.elements(fetched[0], lane, x) + (scalar(like(own, x), 0),)  # noqa: RUF005

    @property
    def array_dtype(self) -> Any:
        return self.array.dtype


class UserEpilogue(Chain):
    function: Callable[..., Any]
    operands: Operands

    @property
    def inputs(self) -> tuple[Pointer, ...]:
        return self.operands.data

    @property
    def fetches(self) -> int:
        return len(self.inputs)

    @device_function
    def fetch(self, place: Place) -> Any:
        return self.operands.fetch(place)

    @device_function
    def values(self, sums: Vector, place: Place) -> Vector:
        return self.with_operands(sums, self.fetch(place), place)

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> Any:
        store(self.out + place.offset, self.with_operands(sums, fetched, place), place.valid)

    @device_function
    def with_operands(self, sums: Vector, fetched: Any, place: Place) -> Vector:
        x = to_float(self.steps.apply(sums, place))
        return join(tabulate(length(x), self.lane, x, fetched, place))

    @device_function
    def lane(self, i: Index, x: Vector, fetched: Any, place: Place) -> Vector:
        row, column = as_integer(place.row), as_integer(place.column + i)
        elements = self.operands.elements(fetched, i, x)
        return like(self.function(scalar(x, i), row, column, *elements), x)
