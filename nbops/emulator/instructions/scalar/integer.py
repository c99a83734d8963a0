"""Integer arithmetic."""

from collections.abc import Callable

import numpy as np

from nbops.emulator.instructions.decoder import Decoder, Registers, Step
from nbops.emulator.ptx.types import TYPES, Array, storage
from nbops.emulator.state import Group

_LOW = np.uint64(0xFFFFFFFF)


def _wide(type_name: str) -> str:
    return f"{type_name[0]}{2 * int(type_name[1:])}"


def _high_product(type_name: str) -> Callable[[Array, Array], Array]:
    dtype, bits = TYPES[type_name], int(type_name[1:])
    if bits < 64:
        wide, raw = TYPES[_wide(type_name)], storage(type_name)
        return lambda a, b: (a.view(dtype).astype(wide) * b.view(dtype) >> bits).astype(raw)

    def high(a: Array, b: Array) -> Array:
        middle = (a >> 32) * (b & _LOW) + ((a & _LOW) * (b & _LOW) >> 32)
        carry = (a & _LOW) * (b >> 32) + (middle & _LOW)
        result = (a >> 32) * (b >> 32) + (middle >> 32) + (carry >> 32)
        return result - (a >> 63) * b - (b >> 63) * a if dtype.kind == "i" else result

    return high


def _product(op: Decoder, type_name: str) -> tuple[Callable[[Array, Array], Array], str]:
    part = op.require("lo", "hi", "wide")
    if part != "wide":
        return (np.multiply if part == "lo" else _high_product(type_name)), type_name
    dtype, wide = TYPES[type_name], storage(_wide(type_name))
    return lambda a, b: a.view(dtype).astype(wide) * b.view(dtype).astype(wide), _wide(type_name)


def _multiply(op: Decoder, type_name: str) -> Step:
    product, result = _product(op, type_name)
    return op.compute(product, result, type_name, type_name)


def _multiply_add(op: Decoder, type_name: str) -> Step:
    product, result = _product(op, type_name)
    if op.name == "madc" or "cc" in op.modifiers:
        return _with_carry(op, type_name, lambda a, b, c: (product(a, b), c))
    return op.compute(lambda a, b, c: product(a, b) + c, result, type_name, type_name, result)


def _add(op: Decoder, type_name: str) -> Step:
    function = np.add if op.name.startswith("add") else np.subtract
    if op.name.endswith("c") or "cc" in op.modifiers:
        return _with_carry(op, type_name, lambda a, b: (a, b))
    if type_name == "s32" and op.take("sat"):

        def saturated(a: Array, b: Array) -> Array:
            return function(a.astype(np.int64), b).clip(-(2**31), 2**31 - 1).astype(np.int32)

        return op.compute_typed(saturated, type_name, type_name, type_name)
    return op.compute(function, type_name, type_name, type_name)


class _Carry:
    def __init__(self, batch: object) -> None:
        self.flag = np.zeros((1, 1), bool)


def _with_carry(op: Decoder, type_name: str, terms: Callable[..., tuple[Array, Array]]) -> Step:
    reads, writes, subtracts = op.name.endswith("c"), op.take("cc"), op.name.startswith("sub")
    d = op.target(op.operands[0], type_name)
    slots = [op.source(operand, type_name) for operand in op.operands[1:]]

    def step(registers: Registers, group: Group) -> None:
        state = group.batch.unit(_Carry)
        a, b = terms(*[registers[slot] for slot in slots])
        carry = state.flag & reads
        registers[d] = result = a - b - carry if subtracts else a + b + carry
        if writes:
            wrapped = result > a if subtracts else result < a
            state.flag = np.where(group.lanes.mask, wrapped | (carry & (result == a)), state.flag)

    return step


def _quotient(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind == "i" else a // b


def _extreme(op: Decoder, type_name: str) -> Step:
    choose = np.minimum if op.name == "min" else np.maximum
    if op.take("relu"):
        return _typed(lambda a, b: np.maximum(choose(a, b), 0), 2)(op, type_name)
    return _typed(choose, 2)(op, type_name)


def _dot(op: Decoder, type_name: str) -> Step:
    other = op.take_type()

    def bytes_of(value: Array, name: str) -> Array:
        return np.ascontiguousarray(value)[..., None].view("i1" if name == "s32" else "u1")

    def dot(a: Array, b: Array, c: Array) -> Array:
        products = bytes_of(a, type_name).astype(np.int32) * bytes_of(b, other)
        return products.sum(axis=-1).astype(np.uint32) + c

    return op.compute(dot, "b32", "b32", "b32", "b32")


def _typed(function: Callable[..., Array], inputs: int) -> Callable[[Decoder, str], Step]:
    return lambda op, type_name: op.compute_typed(function, type_name, *[type_name] * inputs)


OPERATIONS: dict[str, Callable[[Decoder, str], Step]] = {
    "add": _add,
    "addc": _add,
    "sub": _add,
    "subc": _add,
    "mul": _multiply,
    "mad": _multiply_add,
    "madc": _multiply_add,
    "div": _typed(_quotient, 2),
    "rem": _typed(np.fmod, 2),  # takes the dividend's sign, as C does
    "abs": _typed(np.abs, 1),
    "neg": _typed(np.negative, 1),
    "min": _extreme,
    "max": _extreme,
    "sad": _typed(lambda a, b, c: np.maximum(a, b) - np.minimum(a, b) + c, 3),
    "dp4a": _dot,
}
