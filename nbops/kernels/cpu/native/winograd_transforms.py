"""The transforms of Winograd's F(4x4, 3x3), along one axis, on vectors of channels.

With ``evaluate(n)`` evaluating a polynomial of n coefficients at six points,

    y = evaluate(4).T @ ((evaluate(3) @ w) * (inverse(evaluate(6)).T @ x))

and the weight gradient is the same with the parts of y and w exchanged. The matrices are
constants in the code, so their zeros cost nothing.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir

from nbops.kernels.cpu.descriptors import PLANES, Transform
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
    of_taps = evaluate(3) / np.array([*divisors, 1])[:, None]
    return {
        Transform.OF_INPUTS: of_inputs,
        Transform.OF_OUTPUTS: evaluate(4),
        Transform.OF_TAPS: of_taps,
        Transform.OF_FLIPPED_TAPS: of_taps[:, ::-1],
        Transform.TO_OUTPUTS: evaluate(4).T,
        Transform.TO_TAPS: of_taps.T,
    }


@native
def transform(
    kind: int, source: Any, pitch: int, first: int, count: int, to: Panels, ahead: int
) -> None:
    """Turn rows of ``count`` channels into others. The source is a ring of six, from ``first``.

    The planes are too many streams for the processor to follow, so each is prefetched ``ahead``
    by some elements.
    """
    simd.keep_out_of_line()
    width = tile_columns(source)
    for channel in range(0, count, lanes(source)):
        place = to.data + channel // width * to.pitch + channel % width
        _apply_one_of_all(kind, source + channel, pitch, first, place, to.step, ahead)


@primitive
def _apply_one_of_all(builder: Builder, kind: ir.Value, *places: ir.Value) -> None:
    for each, matrix in _matrices().items():
        with builder.if_then(builder.icmp_signed("==", kind, LONG(int(each)))):
            _apply(builder, matrix, *places)


def _apply(builder: Builder, matrix: np.ndarray, *places: ir.Value) -> None:
    ring, pitch, first, to, step, ahead = places
    outputs, inputs = matrix.shape
    rows = [builder.urem(builder.add(first, LONG(i)), LONG(PLANES)) for i in range(inputs)]
    sources = [builder.gep(ring, [builder.mul(row, pitch)]) for row in rows]
    targets = [builder.gep(to, [builder.mul(step, LONG(i))]) for i in range(outputs)]
    for plane in targets if outputs == PLANES else sources:
        cpu.prefetch(builder, builder.gep(plane, [ahead]))
    x = [Vector(builder, cpu.load_vector(builder, at, simd.lane_count(ring))) for at in sources]
    for factors, at in zip(matrix.tolist(), targets, strict=True):
        cpu.store_vector(builder, at, _dot(factors, x).value)


def _dot(factors: list[float], x: Sequence[Vector]) -> Vector:
    (factor, each), *others = (term for term in zip(factors, x, strict=True) if term[0])
    total = each * factor
    for factor, each in others:
        total = each.intrinsic("fmuladd", factor, total)
    return total
