"""Epilogues: scales, a bias and activations, on a few adjacent accumulators at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbops.kernels.cuda.device.monoids import Sums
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
    relu,
    scalar,
    store,
    tabulate,
    to_float,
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
    batch: Index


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

    @property
    def fetches(self) -> int:
        """How many arrays of the result's size it reads."""
        return 0

    @device_function
    def prefetch(self, place: Place) -> None:
        """Start bringing into L2 the cache lines that ``fetch`` will read here."""
        return

    @device_function
    def fetch(self, place: Place) -> Any:
        """Start the loads that ``finish`` will need, well before it does."""
        return None

    @device_function
    def values(self, sums: Vector, place: Place) -> Vector:
        return sums

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> Any:
        store(self.out + place.offset, self.values(sums, place), place.valid)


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
    def values(self, sums: Vector, place: Place) -> Vector:
        return self.steps.apply(sums, place)
