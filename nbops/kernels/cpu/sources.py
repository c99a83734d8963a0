"""Arrays and fused operands, described for the native kernels."""

from collections.abc import Sequence

import numpy as np

from nbops.kernels.cpu.jobs import Address, Axis, Formula, Output, Source, Values
from nbops.kernels.cpu.operands import Activation, Operand, leading_array
from nbops.kernels.cpu.planning import vector_pitch

_UNBOUNDED = 2**62


def dense(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.copy()


def steps(array: np.ndarray) -> list[int]:
    return [stride // array.itemsize for stride in array.strides]


def table(vectors: Sequence[np.ndarray], repeats: int = 1) -> tuple[np.ndarray, int]:
    """Per-channel vectors as padded rows, each repeated to cover a run, and their pitch."""
    channels = len(vectors[0])
    rows = np.zeros((len(vectors), vector_pitch(repeats * channels)), vectors[0].dtype)
    rows[:, : repeats * channels] = np.tile(vectors, repeats)
    return rows, rows.shape[1]


def values(operand: Operand, repeats: int = 1) -> Values:
    first = dense(leading_array(operand))
    if isinstance(operand, np.ndarray):
        return Values(Formula.STORED, first)
    if not isinstance(operand, Activation):
        vectors = table(list(operand.coefficients), repeats)
        return Values(Formula.PENDING, first, dense(operand.input), *vectors)
    vectors = table([*operand.affine1, *(operand.affine2 or ())], repeats)
    if operand.x2 is None:
        return Values(Formula.NORM, first, None, *vectors)
    formula = Formula.SHORTCUT if operand.affine2 is None else Formula.DUAL
    return Values(formula, first, dense(operand.x2), *vectors)


def readable(matrices: np.ndarray) -> np.ndarray:
    """In place if the rows or the columns are contiguous, and otherwise a copy."""
    if matrices.flags.aligned and matrices.itemsize in matrices.strides[-2:]:
        return matrices
    return matrices.copy()


def matrix(data: Address, shape: Sequence[int], distances: Sequence[int]) -> Source:
    """One of ``distances``, between rows and between columns, is a single element."""
    if distances[1] == 1:
        return _rows(Values(first=data), distances[0], shape[1])
    return _rows(Values(first=data), distances[1], shape[0], transposed=True)


def pixels(operand: Operand) -> Source:
    """A row for each pixel, holding its channels."""
    channels = leading_array(operand).shape[-1]
    return _rows(values(operand), channels, channels)


def windows(operand: Operand, y: Axis, x: Axis, join_taps: bool = True) -> Source:
    """A row for each window of an NHWC operand. Here ``x`` counts pixels, as ``y`` does."""
    _, height, width, channels = leading_array(operand).shape
    joined = x.taps if join_taps and x.tap_step == 1 else 1
    line = width * channels
    x = Axis(
        x.pixels,
        x.step * channels,
        x.start * channels,
        x.taps // joined,
        x.tap_step * channels,
        line,
    )
    y = y._replace(limit=height)
    return Source(values(operand, joined), height * line, line, y, x, joined * channels)


def stacked_rows(array: np.ndarray) -> Source:
    """The rows of a four-dimensional view, whose last axis is contiguous."""
    (_, height, width, length), (image_pitch, line_pitch, pitch, _) = array.shape, steps(array)
    if array.shape[:2] == (1, 1):
        return _rows(Values(first=array), pitch, length)
    y, x = Axis(height, 1, limit=height), Axis(width, pitch, limit=_UNBOUNDED)
    return Source(Values(first=array), image_pitch, line_pitch, y, x, length)


def matrix_output(data: Address, pitch: int) -> Output:
    return Output(data, 0, 1, 1, pitch, 0, 0)


def image_output(array: np.ndarray) -> Output:
    """For a dense NHWC array."""
    _, height, width, channels = array.shape
    return Output(array, 0, height, width, height * width * channels, width * channels, channels)


def _rows(elements: Values, pitch: int, length: int, transposed: int = False) -> Source:
    return Source(elements, pitch, 0, Axis(), Axis(limit=length), length, transposed)
