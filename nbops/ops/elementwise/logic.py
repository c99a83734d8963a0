"""Comparisons, bitwise logic and selection."""

from typing import Any

import numpy as np

from nbops.autodiff.dispatch import apply, operand
from nbops.autodiff.tensor import Tensor
from nbops.dtypes import BOOL, is_float
from nbops.ir import Op, Spec
from nbops.ops.common import binary, broadcast_result, elementwise, narrow, spec, unary


def _comparison(name: str) -> Op:
    def infer(a: Any, b: Any) -> Spec:
        return spec(broadcast_result(a, b).shape, BOOL)

    return elementwise(name, name, infer=infer, differentiable=False)


def _bitwise(name: str) -> Op:
    def infer(*operands: Any) -> Spec:
        if is_float(operands[0].dtype):
            raise TypeError(f"{name} needs bools or integers, got {operands[0].dtype}")
        return broadcast_result(*operands)

    return elementwise(name, name, infer=infer, differentiable=False)


equal = binary(_comparison("equal"), "``a == b``.")
not_equal = binary(_comparison("not_equal"), "``a != b``.")
less = binary(_comparison("less"), "``a < b``.")
less_equal = binary(_comparison("less_equal"), "``a <= b``.")
greater = binary(_comparison("greater"), "``a > b``.")
greater_equal = binary(_comparison("greater_equal"), "``a >= b``.")
bitwise_and = binary(_bitwise("bitwise_and"), "``a & b``.")
bitwise_or = binary(_bitwise("bitwise_or"), "``a | b``.")
bitwise_xor = binary(_bitwise("bitwise_xor"), "``a ^ b``.")
invert = unary(_bitwise("invert"), "``~x``.")


def _where_vjp(g: Any, y: Any, condition: Any, a: Any, b: Any, *, wanted: Any) -> Any:
    return (
        None,
        np.where(condition, g, 0) if wanted[1] else None,
        np.where(condition, 0, g) if wanted[2] else None,
    )


WHERE = elementwise(
    "where",
    lambda device, condition, a, b: device.math.where(condition, a, b),
    promote_from=1,
    vjp=_where_vjp,
    reads="x0",
)


def as_bool(x: Any) -> Any:
    return narrow(operand(x), BOOL)


def where(condition: Any, a: Any, b: Any) -> Tensor:
    """Select ``a`` where the condition holds, else ``b``."""
    return apply(WHERE, (as_bool(condition), a, b))
