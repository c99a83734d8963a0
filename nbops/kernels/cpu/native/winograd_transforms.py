"""The transforms of Winograd's F(4x4, 3x3), along one axis, on vectors of channels.

With ``evaluate(n)`` evaluating a polynomial of n coefficients at six points,

    y = evaluate(4).T @ ((evaluate(3) @ w) * (inverse(evaluate(6)).T @ x))

and the weight gradient is the same with the parts of y and w exchanged. Four of the points are
pairs of opposite signs, which share their even and their odd terms.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from nbops.kernels.cpu.descriptors import PLANES
from nbops.kernels.cpu.native import simd
from nbops.kernels.cpu.native.panels import Panels, tile_columns
from nbops.kernels.cpu.native.simd import lanes, native
from nbops.llvm import cpu
from nbops.llvm.cpu import primitive
from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import LONG
from nbops.llvm.vectors import Vector

# With infinity as the sixth. These lose fewer digits than the customary 1 and 2.
_POINTS = (0, 0.625, -0.625, 1.5, -1.5)


def _matrices() -> dict[int, np.ndarray]:
    """The transforms of six inputs, four outputs and three taps, by that number."""

    def evaluate(coefficients: int) -> np.ndarray:
        at_infinity = np.eye(coefficients)[-1]
        return np.vstack([np.vander(_POINTS, coefficients, increasing=True), at_infinity])

    # The rows of the inverse, as Lagrange polynomials. Their divisors go to the filters, which
    # leaves these entries exact.
    roots = [np.delete(_POINTS, i) for i in range(len(_POINTS))]
    divisors = [np.prod(point - others) for point, others in zip(_POINTS, roots, strict=True)]
    of_inputs = np.zeros((PLANES, PLANES))
    for row, zeros in zip(of_inputs, [*roots, np.array(_POINTS)], strict=True):
        row[: len(zeros) + 1] = np.poly(zeros)[::-1]
    return {6: of_inputs, 4: evaluate(4), 3: evaluate(3) / np.array([*divisors, 1])[:, None]}


_MATRICES = _matrices()


@native
def transform(
    inputs: int, outputs: int, source: Any, pitch: int, first: int, count: int, to: Panels
) -> None:
    """Turn rows of ``count`` channels into others: so many into six, or six back into so many.

    The source is a ring of six rows, which starts at the row ``first``.
    """
    simd.keep_out_of_line()
    width = tile_columns(source)
    for channel in range(0, count, lanes(source)):
        ring, place = source + channel, to.data + channel // width * to.pitch + channel % width
        if outputs == 4:
            _apply(6, 4, ring, pitch, first, place, to.step)
        elif outputs == 3:
            _apply(6, 3, ring, pitch, first, place, to.step)
        elif inputs == 4:
            _apply(4, 6, ring, pitch, first, place, to.step)
        elif inputs == 3:
            _apply(3, 6, ring, pitch, first, place, to.step)
        else:
            _apply(6, 6, ring, pitch, first, place, to.step)


@primitive
def _apply(builder: Builder, inputs: ir.Constant, outputs: ir.Constant, *places: ir.Value) -> None:
    ring, pitch, first, to, step = places

    def load(i: int) -> Vector:
        row = builder.urem(builder.add(first, LONG(i)), LONG(PLANES))
        place = builder.gep(ring, [builder.mul(row, pitch)])
        return Vector(builder, cpu.load_vector(builder, place, simd.lane_count(ring)))

    x = [load(i) for i in range(inputs.constant)]
    y = _to_planes(x) if outputs.constant == PLANES else _from_planes(x, outputs.constant)
    for i, row in enumerate(y):
        cpu.store_vector(builder, builder.gep(to, [builder.mul(step, LONG(i))]), row.value)


def _to_planes(x: Sequence[Vector]) -> list[Vector]:
    matrix, paired = _MATRICES[len(x)], []
    for row in matrix[[1, 3]]:
        even, odd = _dot(row[::2], x[::2]), _dot(row[1::2], x[1::2])
        paired += even + odd, even - odd
    return [_dot(matrix[0], x), *paired, _dot(matrix[-1], x)]


def _from_planes(x: Sequence[Vector], outputs: int) -> list[Vector]:
    by_parity = (x[0], x[1] + x[2], x[3] + x[4], x[5]), (x[0], x[1] - x[2], x[3] - x[4], x[5])
    rows = _MATRICES[outputs][[0, 1, 3, 5]].T
    return [_dot(row, by_parity[power % 2]) for power, row in enumerate(rows)]


def _dot(factors: np.ndarray, x: Sequence[Vector]) -> Vector:
    """Zeros are left out, and a factor of one comes first, where LLVM drops it."""
    terms = [(factor, each) for factor, each in zip(factors.tolist(), x, strict=True) if factor]
    (factor, each), *others = sorted(terms, key=lambda term: term[0] != 1)
    total = each * factor
    for factor, each in others:
        total = each.intrinsic("fmuladd", factor, total)
    return total
