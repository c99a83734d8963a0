"""Epilogues: bias, activations and batch-norm sums, on a few adjacent accumulators at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.layouts import split_pixel
from nbops.kernels.cuda.device.monoids import Moments, State, Sums
from nbops.kernels.cuda.device.transforms import ReluUnit
from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Struct,
    Vector,
    device_function,
    erf,
    join,
    length,
    like,
    load_constant,
    load_words,
    pack,
    relu,
    scalar,
    store,
    store_words,
    tabulate,
    to_float,
    unpack,
    where,
    zeros,
)

_SQRT_HALF = math.sqrt(0.5)


def lanes_of(dtype: np.dtype) -> int:
    """Elements in a chunk, which every row of a kernel's arrays is a multiple of."""
    return CHUNK // dtype.itemsize


class Place(Struct):
    """Where some accumulators go. Row and column are clamped, so they always index a vector."""

    row: Index
    column: Index
    offset: Index
    valid: bool


class Epilogue(Struct):
    """Stores the sums as they are."""

    out: Pointer

    @property
    def dtype(self) -> np.dtype:
        return self.out.dtype

    @property
    def lanes(self) -> int:
        return lanes_of(self.dtype)

    @property
    def row_bytes(self) -> int:
        """How much of a row a warp finishes at once: a whole cache line."""
        return 128

    @property
    def monoid(self) -> Sums | None:
        """How to combine, down each column, what ``finish`` returns."""
        return None

    @device_function
    def fetch(self, place: Place) -> Any:
        """Start the loads that ``finish`` will need, well before it does."""
        return None

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> Any:
        store(self.out + place.offset, sums, place.valid)


class Pointwise(Struct):
    """One link in a chain of functions of the sums. The base class starts a chain."""

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        return sums


class RowScale(Pointwise):
    before: Pointwise
    scale: Pointer

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        return to_float(self.before.apply(sums, place)) * load_constant(self.scale + place.row, 1)


class ColumnScale(Pointwise):
    before: Pointwise
    scale: Pointer

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        scale = load_constant(self.scale + place.column, length(sums))
        return to_float(self.before.apply(sums, place)) * scale


class Bias(Pointwise):
    before: Pointwise
    bias: Pointer

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        bias = load_constant(self.bias + place.column, length(sums))
        return to_float(self.before.apply(sums, place)) + bias


class Relu(Pointwise):
    before: Pointwise

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        return relu(self.before.apply(sums, place))


class Gelu(Pointwise):
    before: Pointwise

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        x = to_float(self.before.apply(sums, place))
        return 0.5 * x * (1 + erf(x * _SQRT_HALF))


class UserFunction(Pointwise):
    """A function of one number, compiled into the kernel."""

    before: Pointwise
    function: Callable[[Any], Any]

    @device_function
    def apply(self, sums: Vector, place: Place) -> Vector:
        return join(tabulate(length(sums), self.lane, to_float(self.before.apply(sums, place))))

    @device_function
    def lane(self, i: Index, x: Vector) -> Vector:
        return like(self.function(scalar(x, i)), x)


class Chain(Epilogue):
    steps: Pointwise

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> None:
        store(self.out + place.offset, self.steps.apply(sums, place), place.valid)


class Statistics(Epilogue):
    """Stores the sums, and gathers the batch statistics of exactly what was stored."""

    @property
    def monoid(self) -> Sums:
        return Moments(3, self.lanes, accumulator(self.dtype))

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> State:
        words = pack(sums, self.dtype)
        store_words(self.out + place.offset, words, place.valid)
        nothing = zeros(self.dtype, self.lanes)
        count = where(place.valid, nothing + 1, nothing)
        return count, where(place.valid, unpack(words, self.dtype), nothing), nothing


class ReluBackward(Epilogue):
    """Masks a data gradient ``g``, and sums ``g`` and ``g * (x - mean)`` for each batch norm."""

    unit: ReluUnit
    inputs: tuple[Pointer, ...]  # the unit's branches, then any gradient to add

    @property
    def parts(self) -> int:
        return 1 + len(self.unit.affines)

    @property
    def row_bytes(self) -> int:
        """Beside two batch norms' vectors, there are registers to fetch only half as much."""
        return 128 // len(self.unit.affines)

    @property
    def monoid(self) -> Sums:
        return Sums(self.parts, self.lanes, accumulator(self.dtype))

    @device_function
    def fetch(self, place: Place) -> tuple[Vector, ...]:
        return tabulate(length(self.inputs), self.fetch_input, place)

    @device_function
    def finish(self, sums: Vector, fetched: tuple[Vector, ...], place: Place) -> State:
        inputs = tabulate(length(self.inputs), self.widen, fetched)
        if length(inputs) > self.unit.branches:
            sums += inputs[-1]
        masked = where(self.unit.pre_activation(inputs, place.column) <= 0, 0, sums)
        store(self.out + place.offset, masked, place.valid)
        return tabulate(self.parts, self.term, where(place.valid, masked, 0), inputs, place)

    @device_function
    def fetch_input(self, i: Index, place: Place) -> Vector:
        return load_words(self.inputs[i] + place.offset, self.lanes, place.valid)

    @device_function
    def widen(self, i: Index, fetched: tuple[Vector, ...]) -> Vector:
        return unpack(fetched[i], self.dtype)

    @device_function
    def term(self, part: Index, g: Vector, inputs: tuple[Vector, ...], place: Place) -> Vector:
        if part == 0:
            return g
        return g * self.unit.affines[part - 1].centre(inputs[part - 1], place.column)


class SubsampledReluBackward(ReluBackward):
    """The gradient to add is stored only for the pixels that a strided convolution read."""

    height: Divisor
    width: Divisor
    channels: Divisor
    row_step: Divisor
    column_step: Divisor
    stored_height: Index
    stored_width: Index

    @device_function
    def fetch_input(self, i: Index, place: Place) -> Vector:
        offset, valid = place.offset, place.valid
        if i == self.unit.branches:
            image, y, x = split_pixel(self.channels.divide(offset)[0], self.height, self.width)
            (row, off_row), (column, off_column) = (
                self.row_step.divide(y),
                self.column_step.divide(x),
            )
            pixel = (image * self.stored_height + row) * self.stored_width + column
            offset = pixel * self.channels.value + place.column
            valid &= (off_row | off_column) == 0
        return load_words(self.inputs[i] + offset, self.lanes, valid)
