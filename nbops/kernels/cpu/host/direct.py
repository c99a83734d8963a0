"""Describing a grouped convolution and its gradients for the direct kernel, and planning its tasks.

Filters are packed as ``[vectors of outputs, terms, lanes]``, where a term is a tap and a channel.
"""

import functools
import itertools
import math

import numpy as np

from nbops.dtypes import accumulator
from nbops.kernels.cpu.config import CpuConfig
from nbops.kernels.cpu.descriptors import (
    DIRECT_TILE,
    STAGED_ROWS,
    Groups,
    Matmul,
    MatmulTask,
    OutputMatrix,
    SizedMatmul,
    Values,
    WindowAxis,
)
from nbops.kernels.cpu.host import matrices
from nbops.kernels.cpu.host.implicit_gemm import stride_phases, window_axes
from nbops.kernels.cpu.host.planning import TaskPlan, even_cuts, records, vector_pitch
from nbops.kernels.cpu.operands import ConvOperand, leading_array
from nbops.kernels.geometry import ConvGeometry
from nbops.llvm import host

_PATCH_BYTES = 3 << 16  # with the filters, this stays in the second cache
_FILTER_BYTES = 1 << 17
_PIXELS_PER_TASK = 1 << 13  # its batch-norm sums are in the data's own precision
_TASKS_PER_THREAD = 4
_SLACK = 64  # elements: the most that padding to cache lines and reading a whole vector add


def forward(
    geometry: ConvGeometry, x: ConvOperand, filters: np.ndarray, y: OutputMatrix
) -> list[SizedMatmul]:
    """Describe the forward pass. ``filters`` is a dense ``[K, R, S, C / groups]`` array."""
    return [_correlate(x, *window_axes(geometry), _by_group(geometry, filters), y)]


def dgrad(
    geometry: ConvGeometry, grad_output: ConvOperand, filters: np.ndarray, dx: OutputMatrix
) -> list[SizedMatmul]:
    transposed = _by_group(geometry, filters).swapaxes(1, 4)
    return [
        _correlate(grad_output, y.axis, x.axis, transposed[:, :, y.taps, x.taps], output)
        for y, x, output in stride_phases(geometry, dx)
    ]


def wgrad(geometry: ConvGeometry, x: ConvOperand, grad_output: ConvOperand) -> SizedMatmul:
    """Describe the weight's gradient, but for the packed array that it is added to."""
    a = matrices.windows(x, *window_axes(geometry), join_taps=False)._replace(transposed=True)
    groups = _groups(geometry.group_c, geometry.group_k, leading_array(x).dtype)
    matmul = Matmul(a, matrices.pixels(grad_output), matrices.matrix_output(None, 0), groups=groups)
    return SizedMatmul(matmul, geometry.n, geometry.k, geometry.r * geometry.s * geometry.group_c)


def packed_shape(groups: Groups, columns: int, terms: int) -> tuple[int, ...]:
    """Sets of columns that start a vector, the vectors in each, the terms, and the lanes."""
    sets = 1 if groups.share_vectors else columns // groups.outputs
    return sets, -(-columns // sets // groups.vector), terms, groups.vector


def unpacked(packed: np.ndarray, geometry: ConvGeometry) -> np.ndarray:
    """As a dense ``[K, R, S, C / groups]`` array."""
    sets, _, terms, _ = packed.shape
    filters = packed.mT.reshape(sets, -1, terms)[:, : geometry.k // sets]
    return np.ascontiguousarray(filters).reshape(geometry.k, geometry.r, geometry.s, -1)


def _by_group(geometry: ConvGeometry, filters: np.ndarray) -> np.ndarray:
    return filters.reshape(geometry.groups, -1, *filters.shape[1:])


def _groups(inputs: int, outputs: int, dtype: np.dtype) -> Groups:
    lanes = host.registers().vector_bytes // accumulator(dtype).itemsize
    share_vectors = inputs == outputs and lanes % (2 * inputs) == 0
    fills_pairs = -(-outputs // lanes) % 2 == 0
    return Groups(inputs, outputs, share_vectors, lanes * (1 + fills_pairs))


def _correlate(
    x: ConvOperand, rows: WindowAxis, columns: WindowAxis, filters: np.ndarray, y: OutputMatrix
) -> SizedMatmul:
    """``filters`` is ``[groups, outputs, R, S, inputs]``."""
    count, outputs, *_, inputs = filters.shape
    groups, terms = _groups(inputs, outputs, filters.dtype), math.prod(filters.shape[2:])
    sets, vectors, _, lanes = packed_shape(groups, count * outputs, terms)
    padded = np.zeros((sets, vectors * lanes, terms), accumulator(filters.dtype))
    padded[:, : count * outputs // sets] = filters.reshape(sets, count * outputs // sets, terms)
    a = matrices.windows(x, rows, columns, join_taps=False)
    b = a._replace(values=Values(vectors=padded.reshape(sets, vectors, lanes, terms).mT.copy()))
    return SizedMatmul(
        Matmul(a, b, y, groups=groups), len(leading_array(x)), count * outputs, terms
    )


def plan(config: CpuConfig, dtype: np.dtype, product: SizedMatmul, workers: int) -> TaskPlan:
    matmul, *sizes = product
    a, groups = matmul.a, matmul.groups
    x = WindowAxis(a.x.pixels, a.x.step // a.run, 0, a.x.taps, a.x.tap_step // a.run)
    return _plan(config, dtype, a.y, x, groups, *sizes, a.transposed, workers)


@functools.lru_cache(maxsize=1024)
def _plan(
    config: CpuConfig,
    dtype: np.dtype,
    y: WindowAxis,
    x: WindowAxis,
    groups: Groups,
    images: int,
    columns: int,
    terms: int,
    is_wgrad: bool,
    workers: int,
) -> TaskPlan:
    """A block has at most ``config.rows`` pixels, of ``config.columns`` copied values each."""
    unit = groups.vector if groups.share_vectors else groups.outputs
    copied = unit * groups.inputs if groups.share_vectors else groups.inputs  # for a unit
    room, window = _PATCH_BYTES // dtype.itemsize, _extent(y, 1) * _extent(x, 1)
    by_filters = _FILTER_BYTES // dtype.itemsize // (unit * max(terms, 1))
    units = max(min(min(config.columns, room // (4 * window)) // copied, by_filters), 1)
    column_cuts = even_cuts(columns, -(-columns // (units * unit)), unit)
    widest = max(size for _, size in column_cuts)
    pixel_pitch = -(-widest // unit) * copied + _SLACK
    height, width = _block(y, x, max(room // pixel_pitch, 4 * window), config.rows)

    blocks = images * -(-y.pixels // height) * -(-x.pixels // width)
    parts = -(-workers * _TASKS_PER_THREAD // len(column_cuts))
    if not is_wgrad:  # there, each part has a result of its own
        parts = max(parts, -(-blocks * height * width // _PIXELS_PER_TASK))
    row_cuts = even_cuts(blocks, parts, 1)
    shift = math.prod(packed_shape(groups, columns, terms)) * is_wgrad
    sums = 4 * vector_pitch(columns)
    tasks = [
        MatmulTask(*rows, *cut, 0, terms, height, width, part * shift, part * sums)
        for (part, rows), cut in itertools.product(enumerate(row_cuts), column_cuts)
    ]
    tables = 2 * (terms + 2 * height * width + 2 * DIRECT_TILE) + _SLACK
    gradient = (height * width if is_wgrad else STAGED_ROWS) * (widest + _SLACK)
    patch = _extent(y, height) * _extent(x, width) * pixel_pitch
    return TaskPlan(records(tasks), len(row_cuts), len(row_cuts), tables + gradient + patch)


def _extent(axis: WindowAxis, windows: int) -> int:
    """How many pixels some neighbouring windows cover."""
    return (windows - 1) * axis.step + (axis.taps - 1) * axis.tap_step + 1


def _block(y: WindowAxis, x: WindowAxis, most_copied: int, most_pixels: int) -> tuple[int, int]:
    """The height and width of the blocks that copy the least in all."""

    def sizes(axis: WindowAxis) -> set[int]:
        tried = range(1, min(axis.pixels, most_pixels) + 1)
        return {-(-axis.pixels // -(-axis.pixels // size)) for size in tried}

    def copied(height: int, width: int) -> int:
        return _extent(y, height) * _extent(x, width)

    def cost(block: tuple[int, int]) -> tuple[int, int]:
        count = -(-y.pixels // block[0]) * -(-x.pixels // block[1])
        return count * (copied(*block) + DIRECT_TILE), -block[1]

    blocks = itertools.product(sizes(y), sizes(x))
    fitting = (b for b in blocks if copied(*b) <= most_copied and math.prod(b) <= most_pixels)
    return min(fitting, key=cost)
