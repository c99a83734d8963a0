"""Floating-point arithmetic, in every width and on packed pairs.

Approximate instructions give the correctly rounded result, which is within their stated error.
"""

from collections.abc import Callable

import numpy as np

from nbops.emulator.instructions.decoder import Decoder, Step
from nbops.emulator.instructions.scalar import rounding
from nbops.emulator.ptx.types import TYPES, Array

Function = Callable[..., Array]
Operation = Callable[[Decoder, str], tuple[Function, int]]  # gives a function and its input count


def build(op: Decoder, type_name: str) -> Step:
    if op.name not in OPERATIONS:
        op.refuse()
    element = type_name.removesuffix("x2")
    if element == "bf16" and op.name in ("add", "sub", "mul", "ex2", "tanh"):
        op.needs(90)
    function, inputs = OPERATIONS[op.name](op, element)
    function = with_clamps(op, with_flush(op, function, element))
    if element != type_name:
        function = on_pairs(function, element)
    return op.compute_typed(function, type_name, *[type_name] * inputs)


def on_pairs(function: Function, element: str) -> Function:
    """Apply a function of 16-bit values to both halves of 32-bit registers."""
    dtype = TYPES[element]

    def paired(*values: Array) -> Array:
        halves = [np.ascontiguousarray(value)[..., None].view(dtype) for value in values]
        return np.ascontiguousarray(function(*halves)).view(np.uint32)[..., 0]

    return paired


def with_flush(op: Decoder, function: Function, element: str) -> Function:
    if element not in ("f32", "f64", "bf16") or not op.take("ftz"):
        return function
    return lambda *values: rounding.flush(function(*map(rounding.flush, values)))


def with_clamps(op: Decoder, function: Function) -> Function:
    clamp = op.take("sat", "relu")
    if clamp is None:
        return function

    def clamped(*values: Array) -> Array:
        result = function(*values)
        zero, one = result.dtype.type(0), result.dtype.type(1)
        if clamp == "relu":
            return np.where(result <= zero, zero, result)
        return np.where(result > zero, np.minimum(result, one), zero)

    return clamped


def _basic(op: Decoder, element: str) -> tuple[Function, int]:
    mode = op.take(*rounding.MODES) or "rn"
    if mode == "rn":
        return {"add": np.add, "sub": np.subtract, "mul": np.multiply}[op.name], 2
    one, fused = np.ones((1, 1), TYPES[element]), rounding.fused_multiply_add
    directed: dict[str, Function] = {
        "add": lambda a, b: fused(a, one, b, mode),
        "sub": lambda a, b: fused(a, one, -b, mode),
        "mul": lambda a, b: fused(a, b, -(one - one), mode),
    }
    return directed[op.name], 2


def _fused(op: Decoder, element: str) -> tuple[Function, int]:
    mode = op.require(*rounding.MODES)
    return lambda a, b, c: rounding.fused_multiply_add(a, b, c, mode), 3


def _in_float64(function: Function, inputs: int) -> Operation:
    def builder(op: Decoder, element: str) -> tuple[Function, int]:
        mode = op.require("approx", "full", *rounding.MODES)
        mode = mode if mode in rounding.MODES else "rn"
        if element == "f64":
            return (function, inputs) if mode == "rn" else op.refuse(f"float64 {op.name}.{mode}")

        def rounded(*values: Array) -> Array:
            exact = function(*[value.astype(np.float64) for value in values])
            return rounding.narrow(exact, TYPES[element], mode)

        return rounded, inputs

    return builder


def _extreme(op: Decoder, element: str) -> tuple[Function, int]:
    keeps_nan, is_max = op.take("NaN"), op.name == "max"
    if keeps_nan or element == "f16":
        op.needs(80)

    def choose(a: Array, b: Array) -> Array:
        # -0.0 counts as less than 0.0.
        low, high = (b, a) if is_max else (a, b)
        a_wins = (low < high) | ((low == high) & np.signbit(low))
        return np.where(a_wins | np.isnan(a if keeps_nan else b), a, b)

    return choose, 2


def _plain(function: Function, inputs: int) -> Operation:
    return lambda op, element: (function, inputs)


OPERATIONS: dict[str, Operation] = {
    "add": _basic,
    "sub": _basic,
    "mul": _basic,
    "fma": _fused,
    "mad": _fused,
    "div": _in_float64(np.divide, 2),
    "rcp": _in_float64(np.reciprocal, 1),
    "sqrt": _in_float64(np.sqrt, 1),
    "rsqrt": _in_float64(lambda x: 1 / np.sqrt(x), 1),
    "ex2": _in_float64(np.exp2, 1),
    "lg2": _in_float64(np.log2, 1),
    "sin": _in_float64(np.sin, 1),
    "cos": _in_float64(np.cos, 1),
    "tanh": _in_float64(np.tanh, 1),
    "min": _extreme,
    "max": _extreme,
    "abs": _plain(np.abs, 1),
    "neg": _plain(np.negative, 1),
    "copysign": _plain(lambda sign, magnitude: np.copysign(magnitude, sign), 2),
}
