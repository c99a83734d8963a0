"""Column reductions: sums, and mean and variance. A state is vectors; zeros are neutral."""

from dataclasses import replace

import numpy as np

from nbops.kernels.isa import (
    CHUNK,
    Index,
    Pointer,
    Struct,
    Vector,
    device_function,
    fast_reciprocal,
    join,
    length,
    like,
    load,
    load_shared,
    portion,
    static_range,
    store,
    store_shared,
    tabulate,
    where,
    zeros,
)

State = tuple[Vector, ...]


class Sums(Struct):
    """Rows are added up as plain ``terms``, a few at a time, and then absorbed into a state."""

    parts: int
    lanes: int
    dtype: np.dtype

    has_origin = False

    @property
    def chunk_lanes(self) -> int:
        return min(self.lanes, CHUNK // self.dtype.itemsize)

    @property
    def chunks(self) -> int:
        """In one vector."""
        return self.lanes // self.chunk_lanes

    def narrowed(self) -> "Sums":
        """The same over a single chunk of columns."""
        return replace(self, lanes=CHUNK // self.dtype.itemsize)

    @device_function
    def merge(self, left: State, right: State) -> State:
        return add(left, right)

    @device_function
    def neutral(self) -> State:
        return tabulate(self.parts, self.zero_part)

    @device_function
    def of_row(self, row: State, valid: bool) -> State:
        return row

    @property
    def term_count(self) -> int:
        return self.parts

    @device_function
    def no_terms(self) -> State:
        return tabulate(self.term_count, self.zero_part)

    @device_function
    def origin(self, held: State, sample: Vector) -> Vector:
        """What the next rows are measured from, given one of them."""
        return sample

    @device_function
    def terms(self, row: State, origin: Vector, valid: bool) -> State:
        return row

    @device_function
    def absorb(self, held: State, origin: Vector, totals: State, rows: Index) -> State:
        return add(held, totals)

    @device_function
    def load(self, first: Pointer, pitch: Index, valid: bool) -> State:
        return tabulate(self.parts, self.load_part, first, pitch, valid)

    @device_function
    def store(self, first: Pointer, pitch: Index, state: State, valid: bool) -> None:
        for part in static_range(self.parts):
            store(first + part * pitch, state[part], valid)

    @device_function
    def load_shared(self, first: Index, pitch: Index) -> State:
        return tabulate(self.parts, self.load_shared_part, first, pitch)

    @device_function
    def store_shared(self, first: Index, pitch: Index, state: State, valid: bool) -> None:
        """Each chunk goes ``pitch`` after the last, so neighbouring threads share no bank."""
        for part in static_range(self.parts):
            for chunk in static_range(self.chunks):
                values = portion(state[part], chunk * self.chunk_lanes, self.chunk_lanes)
                store_shared(
                    first + (part * self.chunks + chunk) * pitch, self.dtype, values, valid
                )

    @device_function
    def zero_part(self, part: Index) -> Vector:
        return zeros(self.dtype, self.lanes)

    @device_function
    def load_part(self, part: Index, first: Pointer, pitch: Index, valid: bool) -> Vector:
        return load(first + part * pitch, self.lanes, valid)

    @device_function
    def load_shared_part(self, part: Index, first: Index, pitch: Index) -> Vector:
        return join(
            tabulate(self.chunks, self.load_chunk, first + part * self.chunks * pitch, pitch)
        )

    @device_function
    def load_chunk(self, chunk: Index, first: Index, pitch: Index) -> Vector:
        return load_shared(first + chunk * pitch, self.dtype, self.chunk_lanes)


@device_function
def add(left: State, right: State) -> State:
    return tabulate(length(left), _add, left, right)


@device_function
def _add(part: Index, left: State, right: State) -> Vector:
    return left[part] + right[part]


class Moments(Sums):
    """Count, mean and summed squared deviation, merged by Chan's formula.

    Unlike a sum of squares it does not cancel, and a constant channel's mean comes out exact.
    New rows are measured from the mean so far, which takes three instructions an element.
    """

    has_origin = True

    @device_function
    def of_row(self, row: State, valid: bool) -> State:
        nothing = zeros(self.dtype, self.lanes)
        return where(valid, nothing + 1, 0), row[0], nothing

    @property
    def term_count(self) -> int:
        return 2

    @device_function
    def origin(self, held: State, sample: Vector) -> Vector:
        return where(held[0] == 0, sample, held[1])

    @device_function
    def terms(self, row: State, origin: Vector, valid: bool) -> State:
        deviation = where(valid, row[0] - origin, 0)
        return deviation, deviation * deviation

    @device_function
    def absorb(self, held: State, origin: Vector, totals: State, rows: Index) -> State:
        count = held[0][0] + like(rows, origin)
        shift = totals[0] * fast_reciprocal(max(count, 1))
        mean = held[1] if rows == 0 else origin + shift
        return zeros(self.dtype, self.lanes) + count, mean, held[2] + totals[1] - totals[0] * shift

    @device_function
    def merge(self, left: State, right: State) -> State:
        left_count, left_mean, left_spread = left
        right_count, right_mean, right_spread = right
        count = left_count + right_count
        gap = right_mean - left_mean
        shift = gap * (right_count * fast_reciprocal(max(count, 1)))
        mean = where(left_count == 0, right_mean, left_mean + shift)
        return count, mean, left_spread + right_spread + shift * (gap * left_count)
