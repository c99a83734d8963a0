"""Describing arrays and fused operands as the matrices that the native kernels read and write."""

from collections.abc import Sequence

import numpy as np

from nbops.kernels.cpu.descriptors import (
    ArrayField,
    Formula,
    InputMatrix,
    OutputMatrix,
    Values,
    WindowAxis,
)
from nbops.kernels.cpu.host.planning import vector_pitch
from nbops.kernels.cpu.operands import ConvOperand, FusedRelu, leading_array

_UNBOUNDED = 2**62


def dense(array: np.ndarray) -> np.ndarray:
    if array.flags.c_contiguous and array.flags.aligned:
        return array
    return array.copy()


def table(vectors: Sequence[np.ndarray], repeats: int = 1) -> tuple[np.ndarray, int]:
    """Pack per-channel vectors as padded rows, each repeated to cover a run. Also the pitch."""
    channels = len(vectors[0])
    rows = np.zeros((len(vectors), vector_pitch(repeats * channels)), vectors[0].dtype)
    for first in range(0, repeats * channels, channels):
        rows[:, first : first + channels] = vectors
    return rows, rows.shape[1]


def values(operand: ConvOperand, repeats: int = 1) -> Values:
    first = dense(leading_array(operand))
    if isinstance(operand, np.ndarray):
        return Values(Formula.STORED, first)
    if not isinstance(operand, FusedRelu):
        vectors = table(list(operand.coefficients), repeats)
        return Values(Formula.PENDING, first, dense(operand.input), *vectors)
    vectors = table([*operand.affine1, *(operand.affine2 or ())], repeats)
    if operand.x2 is None:
        return Values(Formula.NORM, first, None, *vectors, operand.ceiling)
    formula = Formula.SHORTCUT if operand.affine2 is None else Formula.DUAL
    return Values(formula, first, dense(operand.x2), *vectors, operand.ceiling)


def readable(array: np.ndarray) -> np.ndarray:
    """Return matrices as they are if their rows or columns are contiguous, and else a copy."""
    if array.flags.aligned and array.itemsize in array.strides[-2:]:
        return array
    return array.copy()


def matrix(data: ArrayField, shape: Sequence[int], distances: Sequence[int]) -> InputMatrix:
    """Describe a plain matrix. One of its two strides, ``distances``, must be one element."""
    if distances[1] == 1:
        return _rows(Values(first=data), distances[0], shape[1])
    return _rows(Values(first=data), distances[1], shape[0], transposed=True)


def pixels(operand: ConvOperand) -> InputMatrix:
    """Describe an NHWC operand with a row for each pixel, holding its channels."""
    channels = leading_array(operand).shape[-1]
    return _rows(values(operand), channels, channels)


def windows(
    operand: ConvOperand, y: WindowAxis, x: WindowAxis, join_taps: bool = True
) -> InputMatrix:
    """Describe an NHWC operand with a row for each window. Here ``x`` counts pixels too."""
    _, height, width, channels = leading_array(operand).shape
    joined = x.taps if join_taps and x.tap_step == 1 else 1
    line = width * channels
    step, start, tap_step = (pixels * channels for pixels in (x.step, x.start, x.tap_step))
    x = WindowAxis(x.pixels, step, start, x.taps // joined, tap_step, line)
    y = y._replace(limit=height)
    return InputMatrix(values(operand, joined), height * line, line, y, x, joined * channels)


def stacked_rows(array: np.ndarray) -> InputMatrix:
    """Describe the rows of a four-dimensional view, whose last axis is contiguous."""
    _, height, width, length = array.shape
    image_pitch, line_pitch, pitch, _ = (stride // array.itemsize for stride in array.strides)
    if array.shape[:2] == (1, 1):
        return _rows(Values(first=array), pitch, length)
    y, x = WindowAxis(height, 1, limit=height), WindowAxis(width, pitch, limit=_UNBOUNDED)
    return InputMatrix(Values(first=array), image_pitch, line_pitch, y, x, length)


def matrix_output(data: ArrayField, pitch: int) -> OutputMatrix:
    return OutputMatrix(data, data, 0, 1, 1, pitch, 0, 0)


def image_output(array: np.ndarray) -> OutputMatrix:
    """Describe a dense NHWC array as an output."""
    _, height, width, channels = array.shape
    return OutputMatrix(
        array, array, 0, height, width, height * width * channels, width * channels, channels
    )


def _rows(elements: Values, pitch: int, length: int, transposed: int = False) -> InputMatrix:
    return InputMatrix(
        elements, pitch, 0, WindowAxis(), WindowAxis(limit=length), length, transposed
    )
