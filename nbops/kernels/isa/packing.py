"""Converting between elements packed in 32-bit words, as in memory, and vectors of numbers."""

import numpy as np
from llvmlite import ir

from nbops.dtypes import FLOAT16, FLOAT64, INT8, accumulator, element_type, is_bfloat16, is_float8
from nbops.kernels.isa.lowering import asm, primitive
from nbops.kernels.isa.threads import since_sm80
from nbops.llvm.instructions import Builder, assemble, convert, split
from nbops.llvm.scalars import DOUBLE, SINGLE, WORD, scalar_type

_TWICE_256 = 0x5C005C00  # in float16
_WIDEN_FLOAT16 = "{ .reg .b16 l, h; mov.b32 {l, h}, $2; cvt.f32.f16 $0, l; cvt.f32.f16 $1, h; }"
_NARROW_FLOAT16 = (
    "{ .reg .b16 l, h; cvt.rn.f16.f32 l, $1; cvt.rn.f16.f32 h, $2; mov.b32 $0, {l, h}; }"
)


@primitive
def unpack(builder: Builder, words: ir.Value, dtype: np.dtype) -> ir.Value:
    """Unpack ``words``, widening each element to its accumulator's type."""
    parts = split(builder, words)
    if dtype == FLOAT64:
        pairs = zip(parts[::2], parts[1::2], strict=True)
        text = "mov.b64 $0, {$1, $2};"
        return assemble(builder, [asm(builder, text, p, [DOUBLE], pure=True)[0] for p in pairs])
    return assemble(builder, [lane for part in parts for lane in _widen(builder, part, dtype)])


@primitive
def pack(builder: Builder, values: ir.Value, dtype: np.dtype) -> ir.Value:
    """Round ``values`` to nearest even in ``dtype``, and pack them in words."""
    kind = scalar_type(accumulator(dtype))
    lanes = [convert(builder, lane, kind) for lane in split(builder, values)]
    if dtype.itemsize == 2:
        pairs = zip(lanes[::2], lanes[1::2], strict=True)
        return assemble(builder, [_narrow(builder, low, high, dtype) for low, high in pairs])
    if dtype == FLOAT64:
        text = "mov.b64 {$0, $1}, $2;"
        halves = [asm(builder, text, [lane], [WORD, WORD], pure=True) for lane in lanes]
        return assemble(builder, [half for pair in halves for half in pair])
    return assemble(builder, [builder.bitcast(lane, WORD) for lane in lanes])


def as_float16(builder: Builder, word: ir.Value, dtype: np.dtype) -> list[ir.Value]:
    """Four 8-bit floats as two words of float16, which holds them all exactly."""
    text = "prmt.b32 $0, $1, 0, {};"  # two of the bytes, each at the top of a half
    pairs = [
        asm(builder, text.format(x), [word], [WORD], pure=True)[0] for x in ("0x1404", "0x3424")
    ]
    return pairs if element_type(dtype).ptx == "e5m2" else [_from_e4m3(builder, x) for x in pairs]


def _from_e4m3(builder: Builder, pair: ir.Value) -> ir.Value:
    """Its exponent has one bit fewer, and a bias 8 lower. Only its NaN has all other bits set."""
    size = builder.and_(builder.lshr(pair, WORD(1)), WORD(0x3F803F80))
    nan = builder.and_(builder.add(size, WORD(0x00800080)), WORD(0x40004000))
    bits = builder.or_(builder.or_(size, nan), builder.and_(pair, WORD(0x80008000)))
    return asm(builder, "mul.rn.f16x2 $0, $1, $2;", [bits, _TWICE_256], [WORD], pure=True)[0]


def _widen(builder: Builder, part: ir.Value, dtype: np.dtype) -> list[ir.Value]:
    if dtype == FLOAT16:
        return asm(builder, _WIDEN_FLOAT16, [part], [SINGLE, SINGLE], pure=True)
    if is_bfloat16(dtype):
        halves = builder.shl(part, WORD(16)), builder.and_(part, WORD(-0x10000))
        return [builder.bitcast(half, SINGLE) for half in halves]
    if is_float8(dtype):
        return [
            x for pair in as_float16(builder, part, dtype) for x in _widen(builder, pair, FLOAT16)
        ]
    if dtype == INT8:
        return [builder.ashr(builder.shl(part, WORD(up)), WORD(24)) for up in (24, 16, 8, 0)]
    if dtype.itemsize != 4:
        raise TypeError(f"there is no instruction to unpack {dtype}")
    return [builder.bitcast(part, scalar_type(dtype))]


def _narrow(builder: Builder, low: ir.Value, high: ir.Value, dtype: np.dtype) -> ir.Value:
    text = f"cvt.rn.{element_type(dtype).ptx}x2.f32 $0, $2, $1;"
    (paired,) = asm(builder, text, [low, high], [WORD], pure=True)
    if dtype == FLOAT16:
        (separate,) = asm(builder, _NARROW_FLOAT16, [low, high], [WORD], pure=True)
    else:
        upper = builder.shl(_bfloat16_bits(builder, high), WORD(16))
        separate = builder.or_(_bfloat16_bits(builder, low), upper)
    return builder.select(since_sm80(builder), paired, separate)


def _bfloat16_bits(builder: Builder, value: ir.Value) -> ir.Value:
    bits = builder.bitcast(value, WORD)
    odd = builder.and_(builder.lshr(bits, WORD(16)), WORD(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, WORD(0x7FFF))), WORD(16))
    return builder.select(builder.fcmp_unordered("uno", value, value), WORD(0x7FFF), rounded)
