"""Conversions between number types."""

from collections.abc import Callable

import ml_dtypes
import numpy as np

from nbops.emulator.instructions.decoder import Decoder, Registers, Step, instruction
from nbops.emulator.instructions.scalar import rounding
from nbops.emulator.instructions.scalar.floating import with_clamps
from nbops.emulator.ptx.types import FLOATS, TYPES, Array, DType, storage
from nbops.emulator.state import Group

Conversion = Callable[[Array], Array]

_TO_WHOLE = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}


@instruction("cvt")
def convert(op: Decoder) -> Step:
    result, given = op.take_type(), op.take_type()
    if result.endswith("x2"):
        return _to_pair(op, result, given)
    op.expect_operands(2)
    function = _conversion(op, result, given)
    read = op.truncated(op.operands[1], given)
    d, extend = op.extended(op.operands[0], result)
    dtype, raw = TYPES[given], storage(result)

    def step(registers: Registers, group: Group) -> None:
        registers[d] = extend(function(read(registers).view(dtype)).view(raw))

    return step


def _to_pair(op: Decoder, result: str, given: str) -> Step:
    op.needs(80)
    function = _conversion(op, result.removesuffix("x2"), given)

    def pair(high: Array, low: Array) -> Array:
        upper = function(high).view(np.uint16).astype(np.uint32)
        return upper << 16 | function(low).view(np.uint16)

    return op.compute_typed(pair, result, given, given)


def _conversion(op: Decoder, result: str, given: str) -> Conversion:
    dtype = TYPES[result]
    if result == "tf32":
        return _to_tf32(op)
    if given not in FLOATS and result not in FLOATS:
        return _saturating(dtype, TYPES[given]) if op.take("sat") else lambda a: a.astype(dtype)
    flushes = op.take("ftz")
    if given not in FLOATS:
        function = with_clamps(op, _from_integer(dtype, op.require(*rounding.MODES)))
    elif result not in FLOATS:
        op.take("sat")  # it always saturates
        function = _to_integer(dtype, _TO_WHOLE[op.require(*_TO_WHOLE)])
    else:
        function = with_clamps(op, _between_floats(op, dtype, TYPES[given]))
    if flushes and given == "f32":
        return lambda a: function(rounding.flush(a))
    if flushes and result == "f32":
        return lambda a: rounding.flush(function(a))
    return function


def _between_floats(op: Decoder, dtype: DType, given: DType) -> Conversion:
    if whole := op.take(*_TO_WHOLE):
        return lambda a: _TO_WHOLE[whole](a).astype(dtype)
    mode = op.take(*rounding.MODES) or "rn"
    if dtype.itemsize > given.itemsize or dtype == given:
        return lambda a: a.astype(dtype)
    wide = np.float64 if given.itemsize == 8 else np.float32
    if op.take("satfinite"):
        largest = float(ml_dtypes.finfo(dtype).max)
        return lambda a: rounding.narrow(a.astype(wide).clip(-largest, largest), dtype, mode)
    return lambda a: rounding.narrow(a.astype(wide, copy=False), dtype, mode)


def _to_tf32(op: Decoder) -> Conversion:
    op.needs(80)
    mode = op.require("rna", "rn", "rz")

    def shorten(a: Array) -> Array:
        bits = a.view(np.uint32)
        bias = 0xFFF + (bits >> 13 & 1) if mode == "rn" else 0x1000 * (mode == "rna")
        return np.where(np.isnan(a), np.uint32(0x7FFFFFFF), bits + bias) & np.uint32(0xFFFFE000)

    return shorten


def _from_integer(dtype: DType, mode: str) -> Conversion:
    def to_float(a: Array) -> Array:
        if a.itemsize < 8:
            return rounding.narrow(a.astype(np.float64), dtype, mode)
        high, low = (a >> 32).astype(np.float64) * 2.0**32, (a & 0xFFFFFFFF).astype(np.float64)
        total, error = rounding.two_sum(high, low)
        if dtype.itemsize == 8:
            return rounding.direct(total, error, mode)
        return rounding.narrow(rounding.to_odd(total, error), dtype, mode)

    if mode == "rn" and dtype.itemsize >= 4:
        return lambda a: a.astype(dtype)
    return to_float


def _to_integer(dtype: DType, to_whole: Conversion) -> Conversion:
    limits = np.iinfo(dtype)

    def to_integer(a: Array) -> Array:
        whole = to_whole(a.astype(np.float64))
        result = np.maximum(whole, limits.min).astype(dtype)
        result = np.where(whole >= float(limits.max), dtype.type(limits.max), result)
        # NaN gives zero, but the top bit alone from float64 or into 64 bits.
        top_bit = 8 in (a.itemsize, dtype.itemsize)
        for_nan = np.array(top_bit << limits.bits - 1, f"u{dtype.itemsize}").view(dtype)
        return np.where(np.isnan(whole), for_nan, result)

    return to_integer


def _saturating(dtype: DType, given: DType) -> Conversion:
    low = max(np.iinfo(dtype).min, np.iinfo(given).min)
    high = min(np.iinfo(dtype).max, np.iinfo(given).max)
    return lambda a: a.clip(low, high).astype(dtype)
