"""Running the CPU's generated source in NumPy, a hundred times cheaper than compiling it.

All of ``compile`` but the last step is real: passes, groups, buffers, tiles, tables and source.
Each access is checked, so a read of memory that is unwritten or not the operand's is an error.
"""

import contextlib
import functools
import math
from typing import NamedTuple
from unittest import mock

import numpy as np
import scipy.special

from nbops.compiler.codegen.table import BufferRef, axis_entry, operand_entry
from nbops.compiler.execution import executor, tile_shapes
from nbops.compiler.fusion.rules import DTYPES
from nbops.dtypes import as_dtype, wide
from nbops.llvm.host import TILE_ROWS

STORED = [as_dtype(name) for name in DTYPES]
HELD = [wide(dtype) for dtype in STORED]
JUNK = 77  # in the lanes past the end of a row


class Buffer:
    def __init__(self, size, origin=0):
        self.bytes, self.origin = np.zeros(size, np.uint8), origin
        self.written = np.zeros(size, bool)
        self.read_only = False

    @classmethod
    def holding(cls, array):
        low, high = np.lib.array_utils.byte_bounds(array)
        buffer = cls(high - low if array.size else 0, array.ctypes.data - low)
        if array.size:
            elements, marks = buffer.view(0, array.shape, array.strides, array.dtype)
            elements[...], marks[...] = array, True
        buffer.read_only = True
        return buffer

    def view(self, offset, shape, strides, dtype):
        """Elements, and whether each was written. NumPy refuses any that lie outside."""
        start = self.origin + offset
        assert self.bytes.size
        elements = np.ndarray(shape, dtype, self.bytes, start, strides)
        return elements, np.ndarray(shape, bool, self.written, start, strides)


class TileView(NamedTuple):
    buffer: Buffer
    offset: int
    row_stride: int
    column_stride: int
    dtype: int
    lanes: int

    def view(self, row, column, live):
        count = self.lanes if live is None else min(live, self.lanes)
        offset = self.offset + row * self.row_stride + column * self.column_stride
        return self.buffer.view(offset, (count,), (self.column_stride,), STORED[self.dtype])


def locate(table, tile, rank):
    return np.unravel_index(tile, [table[axis_entry(axis, "tiles")] for axis in range(rank)])


def extent(table, at, axis):
    size, per_tile = (table[axis_entry(axis, field)] for field in ("size", "per_tile"))
    return min(per_tile, size - at[axis] * per_tile)


def strided_window(table, at, operand, dtype, lanes):
    first, fields = operand_entry(len(at), operand), len(BufferRef._fields)
    buffer, offset, row_stride, column_stride = table[first : first + fields]
    offset += sum(k * stride for k, stride in zip(at, table[first + fields :], strict=False))
    return TileView(buffer, offset, row_stride, column_stride, dtype, lanes)


def window(table, at, operand, dtype, lanes):
    found = strided_window(table, at, operand, dtype, lanes)
    return found._replace(column_stride=STORED[dtype].itemsize)


def spare(scratch, start, dtype, lanes):
    size = STORED[dtype].itemsize
    return TileView(scratch, start, lanes * size, size, dtype, lanes)


def number(table, at, operand, dtype):
    bits, held = np.array([table[operand_entry(len(at), operand) + 1]]), HELD[dtype]
    return bits.astype(f"i{held.itemsize}").view(held)


def load(window, row, column=0, live=None):
    elements, written = window.view(row, column, live)
    assert written.all(), "a kernel reads memory that nothing wrote"
    vector = np.full(window.lanes, JUNK, HELD[window.dtype])
    vector[: len(elements)] = elements
    return vector


def store(x, window, row, column=0, live=None):
    assert not window.buffer.read_only and len(x) in (1, window.lanes)
    elements, written = window.view(row, column, live)
    elements[:], written[:] = x[: len(elements)], True


def multiply_block(a, panel, c, first, height, column, live, start, steps):
    for row in range(first, min(first + TILE_ROWS, height)):
        total = load(c, row, column, live) if start else np.zeros(1, HELD[c.dtype])
        for step in range(steps):
            total = total + load(a, row, start + step) * load(panel, step)
        store(total, c, row, column, live)


def fold(ufunc):
    return lambda x: ufunc.reduce(x, dtype=x.dtype, keepdims=True)


DIALECT = {
    **vars(np),
    **{name: code for code, name in enumerate(map(str.upper, DTYPES))},
    **{f.__name__: f for f in (locate, extent, window, strided_window, spare, number)},
    **{f.__name__: f for f in (load, store, multiply_block)},
    "least": min,
    "constant": lambda value, dtype, lanes=1: np.full(lanes, value, HELD[dtype]),
    "cast": lambda x, dtype: x.astype(HELD[dtype]),
    "rounded": lambda x, dtype: x.astype(STORED[dtype]).astype(x.dtype),
    "only_live": lambda x, live, rest: np.where(np.arange(len(rest)) < live, x, rest),
    "fold_sum": fold(np.add),
    "fold_prod": fold(np.multiply),
    "fold_max": fold(np.maximum),
    "fold_min": fold(np.minimum),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": scipy.special.erf,
    "elementwise_pow": np.power,
}


@functools.lru_cache(256)
def kernel(source):
    defined = {}
    exec(source.text, DIALECT, defined)
    return defined[source.name]


class Runner:
    """In place of ``CpuRunner``."""

    def __init__(self, plan, input_count):
        self.plan = plan

    def __call__(self, inputs):
        plan = self.plan
        outputs = [Buffer(math.prod(shape) * dtype.itemsize) for shape, dtype, _ in plan.outputs]
        buffers = [*map(Buffer.holding, inputs), *outputs, *map(Buffer, plan.workspace)]
        for call in plan.calls:
            table = call.table()
            for entry, buffer in call.buffers():
                table[entry] = buffers[buffer]
            kernel(call.source)(table, 0, call.tiles, Buffer(call.scratch_bytes))
        results = []
        for buffer, (shape, dtype, axes) in zip(outputs, plan.outputs, strict=True):
            assert buffer.written[:: dtype.itemsize].all(), "part of a result was never written"
            results.append(
                buffer.bytes.view(dtype).reshape(shape).transpose(axes or range(len(shape)))
            )
        return results


@contextlib.contextmanager
def simulated(small_tiles=False):
    """With ``small_tiles``, arrays of a few elements span several tiles, as large ones do."""
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch.object(executor, "CpuRunner", Runner))
        if small_tiles:
            limits = {"_CPU_TILE": 16, "_CPU_SUMMED_WIDTH": 8, "_CPU_SUMMED_ROWS": (2, 3)}
            limits |= {"_CPU_TRANSPOSED_WIDTH": 4, "_LONGEST_FLOAT32_SUM": 1}
            limits |= {"cpu_lanes": lambda itemsize: 2}
            patches.enter_context(mock.patch.multiple(tile_shapes, **limits))
        yield
