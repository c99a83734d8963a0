"""Logic, shifts and bit fields."""

from functools import lru_cache

import numpy as np

from nbops.emulator.instructions.decoder import Decoder, Step, instruction
from nbops.emulator.ptx.types import TYPES, Array, storage

_LOGIC = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_REVERSED_BYTES = np.array([int(f"{byte:08b}"[::-1], 2) for byte in range(256)], np.uint8)


@instruction(*_LOGIC)
def logic(op: Decoder) -> Step:
    type_name = op.take_type()
    return op.compute(_LOGIC[op.name], type_name, type_name, type_name)


@instruction("not", "cnot")
def invert(op: Decoder) -> Step:
    type_name = op.take_type()
    function = np.invert if op.name == "not" else lambda a: (a == 0).astype(a.dtype)
    return op.compute(function, type_name, type_name)


@instruction("lop3")
def lookup_logic(op: Decoder) -> Step:
    op.require("b32")
    table = op.integer(op.operands[-1])

    def combine(a: Array, b: Array, c: Array, _: Array) -> Array:
        result = np.zeros((1, 1), np.uint32)
        for row in range(8):
            if table >> row & 1:
                term = (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
                result = result | term
        return result

    return op.compute(combine, *["b32"] * 5)


@instruction("shl", "shr")
def shift(op: Decoder) -> Step:
    """shl and shr. NumPy, like PTX, shifts everything out when the amount passes the width."""
    type_name = op.take_type()
    dtype, raw = TYPES[type_name], storage(type_name)
    function = np.left_shift if op.name == "shl" else np.right_shift
    if (literal := op.literal(op.operands[-1], "u32")) is not None and literal < 64:
        return op.compute_typed(function, type_name, type_name, type_name)
    if dtype.kind == "u" and dtype.itemsize >= 4:
        return op.compute(function, type_name, type_name, "u32")

    def clamped(a: Array, amount: Array) -> Array:
        return function(a.view(dtype), np.minimum(amount, 64).astype(dtype)).view(raw)

    return op.compute(clamped, type_name, type_name, "u32")


@instruction("shf")
def funnel_shift(op: Decoder) -> Step:
    left, clamps = op.require("l", "r") == "l", op.require("clamp", "wrap") == "clamp"
    op.require("b32")

    def funnel(low: Array, high: Array, amount: Array) -> Array:
        amount = np.minimum(amount, 32) if clamps else amount & 31
        both = high.astype(np.uint64) << 32 | low
        return (both << amount >> 32 if left else both >> amount).astype(np.uint32)

    return op.compute(funnel, *["b32"] * 4)


def _ones(length: Array, like: Array) -> Array:
    return (np.ones((1, 1), like.dtype) << length) - 1


@instruction("bfe")
def extract_field(op: Decoder) -> Step:
    type_name = op.take_type()
    dtype = TYPES[type_name]
    top = 8 * dtype.itemsize - 1

    def extract(a: Array, start: Array, length: Array) -> Array:
        start, length = start & 0xFF, length & 0xFF
        field = a >> start & _ones(length, a)
        if dtype.kind == "u":
            return field
        negative = (a >> np.minimum(start + length - 1, top) & 1 != 0) & (length != 0)
        held = np.minimum(length, top + 1 - np.minimum(start, top + 1))
        return np.where(negative, field | ~_ones(held, a), field)

    return op.compute(extract, type_name, type_name, "u32", "u32")


@instruction("bfi")
def insert_field(op: Decoder) -> Step:
    type_name = op.take_type()

    def insert(field: Array, base: Array, start: Array, length: Array) -> Array:
        mask = _ones(length & 0xFF, base) << (start & 0xFF)
        return base & ~mask | field << (start & 0xFF) & mask

    return op.compute(insert, type_name, type_name, type_name, "u32", "u32")


@lru_cache(maxsize=256)
def _byte_moves(selector: int) -> list[tuple[bool, int, int]] | None:
    """A constant permutation as (from b, left shift, mask) terms; None if it copies signs."""
    if selector & 0x8888:
        return None
    masks: dict[tuple[bool, int], int] = {}
    for position in range(4):
        choice = selector >> 4 * position & 7
        key = (choice >= 4, 8 * (position - choice % 4))
        masks[key] = masks.get(key, 0) | 0xFF << 8 * position
    return [(*key, mask) for key, mask in masks.items()]


def _permute(a: Array, b: Array, selector: Array) -> Array:
    result: Array = np.zeros((1, 1), np.uint32)
    if selector.size == 1 and (moves := _byte_moves(selector.item())):
        for from_b, distance, mask in moves:
            value = b if from_b else a
            result = result | (value << distance if distance > 0 else value >> -distance) & mask
        return result
    both = b.astype(np.uint64) << 32 | a
    for position in range(4):
        choice = selector >> 4 * position
        byte = (both >> 8 * (choice & 7)).astype(np.uint32) & 0xFF
        result = result | np.where(choice & 8, (byte >> 7) * 0xFF, byte) << 8 * position
    return result


@instruction("prmt")
def permute_bytes(op: Decoder) -> Step:
    op.require("b32")
    return op.compute(_permute, *["b32"] * 4)


def _bit_length(value: Array) -> Array:
    for distance in (1, 2, 4, 8, 16, 32):
        value = value | value >> distance
    return np.bitwise_count(value).astype(np.uint32)


@instruction("popc")
def count_ones(op: Decoder) -> Step:
    return op.compute(lambda a: np.bitwise_count(a).astype(np.uint32), "u32", op.take_type())


@instruction("clz")
def count_leading_zeros(op: Decoder) -> Step:
    return op.compute(lambda a: 8 * a.itemsize - _bit_length(a), "u32", op.take_type())


@instruction("bfind")
def find_top_bit(op: Decoder) -> Step:
    as_shift, type_name = op.take("shiftamt"), op.take_type()

    def find(a: Array) -> Array:
        length = _bit_length(np.where(a < 0, ~a, a))
        return np.where(length > 0, 8 * a.itemsize - length, length - 1) if as_shift else length - 1

    return op.compute_typed(find, "u32", type_name)


@instruction("brev")
def reverse_bits(op: Decoder) -> Step:
    type_name = op.take_type()

    def reverse(a: Array) -> Array:
        return _REVERSED_BYTES[np.ascontiguousarray(a).view(np.uint8)].view(a.dtype).byteswap()

    return op.compute(reverse, type_name, type_name)
