"""The epilogues that gather a batch norm's sums: its statistics, or those of its backward."""

from typing import Any

from nbops.dtypes import accumulator
from nbops.kernels.cuda.device.divisor import Divisor
from nbops.kernels.cuda.device.epilogues import Chain, Epilogue, Place
from nbops.kernels.cuda.device.layouts import split_pixel
from nbops.kernels.cuda.device.monoids import Moments, State, Sums
from nbops.kernels.cuda.device.transforms import ReluUnit, Sink
from nbops.kernels.isa import (
    Index,
    Pointer,
    Struct,
    Vector,
    device_function,
    from_bits,
    length,
    load_bytes,
    load_constant,
    load_words,
    pack,
    prefetch,
    static_range,
    store,
    store_words,
    tabulate,
    unpack,
    where,
)


class Statistics(Epilogue):
    """Stores the sums, and gathers the batch statistics of exactly what was stored."""

    @property
    def monoid(self) -> Sums:
        return Moments(3, self.lanes, accumulator(self.dtype))

    @device_function
    def values(self, sums: Vector, place: Place) -> Vector:
        return unpack(pack(sums, self.dtype), self.dtype)

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> State:
        store_words(self.out + place.offset, pack(sums, self.dtype), place.valid)
        return (self.values(sums, place),)


class StoredStatistics(Statistics):
    """Of an array that is already in ``out``."""

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> State:
        return (sums,)


class Gate(Struct):
    """Tells where a ReLU let its input through. The base class stands for no ReLU."""

    @device_function
    def fetch(self, place: Place, lanes: Index) -> Any:
        return None

    @device_function
    def apply(self, g: Vector, fetched: Any, inputs: tuple[Vector, ...], place: Place) -> Vector:
        return g


class RecomputedGate(Gate):
    unit: ReluUnit
    sink: Sink  # gets the ReLU's result

    @device_function
    def apply(self, g: Vector, fetched: Any, inputs: tuple[Vector, ...], place: Place) -> Vector:
        z = self.unit.pre_activation(inputs, place.column)
        self.sink.put(place.offset, self.unit.activate(z), place.valid)
        return where(self.unit.is_flat(z), 0, g)


class MaskGate(Gate):
    """Reads the bits that ``KeepWithMask`` stored, instead of a residual."""

    mask: Pointer

    @device_function
    def fetch(self, place: Place, lanes: Index) -> Vector:
        return load_bytes(self.mask + place.offset // lanes, 1, place.valid)

    @device_function
    def apply(self, g: Vector, fetched: Any, inputs: tuple[Vector, ...], place: Place) -> Vector:
        return where(from_bits(fetched, length(g)), 0, g)


class ReluBackward(Chain):
    """Masks a data gradient ``g``, and sums ``g`` and ``g * (x - mean)`` for each batch norm."""

    gate: Gate
    means: tuple[Pointer, ...]
    inputs: tuple[Pointer, ...]  # the norms', any residual that the gate needs, any gradient to add
    adds: bool

    @property
    def parts(self) -> int:
        return 1 + len(self.means)

    @property
    def fetches(self) -> int:
        return len(self.inputs)

    @property
    def row_bytes(self) -> int:
        """Beside two batch norms' vectors, there are registers to fetch only half as much."""
        return 128 // len(self.means)

    @property
    def monoid(self) -> Sums:
        return Sums(self.parts, self.lanes, accumulator(self.dtype))

    @device_function
    def prefetch(self, place: Place) -> None:
        for i in static_range(self.fetches):
            offset, valid = self.locate(i, place)
            prefetch(self.inputs[i] + offset, valid)

    @device_function
    def fetch(self, place: Place) -> Any:
        return tabulate(self.fetches, self.fetch_input, place), self.gate.fetch(place, self.lanes)

    @device_function
    def finish(self, sums: Vector, fetched: Any, place: Place) -> State:
        inputs, g = tabulate(self.fetches, self.widen, fetched[0]), self.values(sums, place)
        masked = self.gate.apply(g + inputs[-1] if self.adds else g, fetched[1], inputs, place)
        self.keep(masked, place)
        return tabulate(self.parts, self.term, where(place.valid, masked, 0), inputs, place)

    @device_function
    def keep(self, masked: Vector, place: Place) -> None:
        store(self.out + place.offset, masked, place.valid)

    @device_function
    def locate(self, i: Index, place: Place) -> tuple[Index, bool]:
        return place.offset, place.valid

    @device_function
    def fetch_input(self, i: Index, place: Place) -> Vector:
        offset, valid = self.locate(i, place)
        return load_words(self.inputs[i] + offset, self.lanes, valid)

    @device_function
    def widen(self, i: Index, fetched: tuple[Vector, ...]) -> Vector:
        return unpack(fetched[i], self.dtype)

    @device_function
    def term(self, part: Index, g: Vector, inputs: tuple[Vector, ...], place: Place) -> Vector:
        if part == 0:
            return g
        mean = load_constant(self.means[part - 1] + place.column, self.lanes)
        return g * (inputs[part - 1] - mean)


class NormBackward(ReluBackward):
    """With no ReLU, the gradient is already in ``out``."""

    @device_function
    def keep(self, masked: Vector, place: Place) -> None:
        return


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
    def locate(self, i: Index, place: Place) -> tuple[Index, bool]:
        if i < self.fetches - 1:
            return place.offset, place.valid
        image, y, x = split_pixel(self.channels.divide(place.offset)[0], self.height, self.width)
        (row, off_row), (column, off_column) = self.row_step.divide(y), self.column_step.divide(x)
        pixel = (image * self.stored_height + row) * self.stored_width + column
        is_stored = (off_row | off_column) == 0
        return pixel * self.channels.value + place.column, place.valid & is_stored
