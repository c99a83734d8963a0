"""Comparisons and selection."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.scalar import rounding
from nbops.emulator.instructions.scalar.floating import on_pairs
from nbops.emulator.ptx.types import FLOATS, TYPES, Array, storage
from nbops.emulator.state import Group

Comparison = Callable[[Array, Array], Array]

_ORDERED: dict[str, Comparison] = {
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_INTEGER: dict[str, Comparison] = _ORDERED | {
    "ne": np.not_equal,
    "lo": np.less,
    "ls": np.less_equal,
    "hi": np.greater,
    "hs": np.greater_equal,
}
_FLOAT: dict[str, Comparison] = _ORDERED | {
    "ne": lambda a, b: (a < b) | (a > b),
    "equ": lambda a, b: ~((a < b) | (a > b)),
    "neu": np.not_equal,
    "ltu": lambda a, b: ~(a >= b),
    "leu": lambda a, b: ~(a > b),
    "gtu": lambda a, b: ~(a <= b),
    "geu": lambda a, b: ~(a < b),
    "num": lambda a, b: ~(np.isnan(a) | np.isnan(b)),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
}
_COMBINE = {"and": np.logical_and, "or": np.logical_or, "xor": np.logical_xor}


def _comparison(op: Decoder, type_name: str) -> Comparison:
    table = _FLOAT if type_name in FLOATS else _INTEGER
    if type_name.startswith("bf16"):
        op.needs(90)
    compare = table[op.require(*table)]
    if type_name == "f32" and op.take("ftz"):
        return lambda a, b: compare(rounding.flush(a), rounding.flush(b))
    return compare


@instruction("setp")
def set_predicate(op: Decoder) -> Step:
    type_name = op.take_type()
    compare, combine = _comparison(op, type_name), op.take(*_COMBINE)
    results = op.vector(op.operands[0])
    is_pair = type_name.endswith("x2")
    if len(results) == 1 and not combine and not is_pair:
        return op.compute_typed(compare, "pred", type_name, type_name)
    op.expect_operands(4 if combine else 3)
    dtype = TYPES[type_name.removesuffix("x2")]
    targets = [op.target(result, "pred") for result in results]
    a, b = (op.source(operand, type_name) for operand in op.operands[1:3])
    other = op.predicate(op.operands[3]) if combine else None

    def step(registers: Registers, group: Group) -> None:
        left, right = (np.ascontiguousarray(registers[x])[..., None].view(dtype) for x in (a, b))
        holds = compare(left, right)
        values = [holds[..., 0], holds[..., 1] if is_pair else ~holds[..., 0]]
        if combine and other:
            values = [_COMBINE[combine](value, other(registers)) for value in values]
        for target, value in zip(targets, values, strict=False):
            registers[target] = value

    return step


@instruction("set")
def set_value(op: Decoder) -> Step:
    """Compare into a number: true is 1.0 in a float, and all ones in an integer."""
    result, type_name = op.take_type(), op.take_type()
    compare, is_pair = _comparison(op, type_name), type_name.endswith("x2")
    if result in FLOATS:
        true = np.ones((), TYPES[result.removesuffix("x2")])
    else:
        true = ~np.zeros((), np.uint16 if is_pair else storage(result))

    def truth(a: Array, b: Array) -> Array:
        return np.where(compare(a, b), true, np.zeros_like(true))

    function = on_pairs(truth, type_name.removesuffix("x2")) if is_pair else truth
    return op.compute_typed(function, result, type_name, type_name)


def choose(a: Array, b: Array, condition: Array) -> Array:
    if condition.size == 1:
        return a if condition.item() else b
    return np.where(condition, a, b)


@instruction("selp")
def select(op: Decoder) -> Step:
    type_name = op.take_type()
    return op.compute(choose, type_name, type_name, type_name, "pred")


@instruction("slct")
def select_by_sign(op: Decoder) -> Step:
    type_name, tested = op.take_type(), op.take_type()
    types = (type_name, type_name, type_name, tested)
    return op.compute_typed(lambda a, b, c: choose(a, b, c >= 0), *types)


@instruction("testp")
def classify(op: Decoder) -> Step:
    type_name = op.require("f32", "f64")
    smallest = ml_dtypes.finfo(TYPES[type_name]).smallest_normal
    tests: dict[str, Callable[[Array], Array]] = {
        "finite": np.isfinite,
        "infinite": np.isinf,
        "number": lambda a: ~np.isnan(a),
        "notanumber": np.isnan,
        "normal": lambda a: np.isfinite(a) & ((np.abs(a) >= smallest) | (a == 0)),
        "subnormal": lambda a: (np.abs(a) < smallest) & (a != 0),
    }
    return op.compute_typed(tests[op.require(*tests)], "pred", type_name)
