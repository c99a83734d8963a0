"""Scalar instructions against Python's integers and exact fractions."""

import itertools
import math
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from tests.emulator.numba_kernels import run_text

REGISTERS = {2: "%h", 4: "%r", 8: "%d"}
FLOATS = {"f16": "float16", "bf16": ml_dtypes.bfloat16, "f32": "float32", "f64": "float64"}
NAN, INF = math.nan, math.inf


def execute(text, result_dtype, *inputs):
    """Run `text`, in which {0} is the result and {1}... are the inputs, on each element."""
    arrays = [np.zeros(len(inputs[0]), result_dtype), *inputs]
    names = [f"{REGISTERS[array.itemsize]}{i}" for i, array in enumerate(arrays)]
    lines = []
    for i, array in enumerate(arrays):
        lines.append(f"mad.wide.u32 %p{i}, %t, {array.itemsize}, %p{i};")
        lines.append(f"ld.global.b{8 * array.itemsize} {names[i]}, [%p{i}];")
    text = text if "{" in text else f"{text} {', '.join(names)};"
    lines += [text.format(*names), f"st.global.b{8 * arrays[0].itemsize} [%p0], {names[0]};"]
    run_text("\n".join(lines), *arrays, block=len(inputs[0]), target="sm_90")
    return arrays[0]


def integers(dtype, count):
    """Every combination of the edge values, then random ones, small and large."""
    info, random = np.iinfo(dtype), np.random.default_rng(count)
    edges = [1, 7, 32, info.max, info.min, info.max // 2 + 1, -1 if info.min else 65]
    grid = np.array(list(itertools.product(edges[: 9 - count], repeat=count)), dtype)[:700]
    large = random.integers(info.min, info.max, (150, count), dtype)
    return list(np.concatenate([grid, large, large % 70]).T.copy())


def quotient(a, b):
    return int(Fraction(a, b))


def field(a, start, length, signed):
    start, length = start & 255, length & 255
    value = a >> start & (1 << length) - 1
    return value - (1 << length) if signed and length and value >> length - 1 else value


def inserted(a, b, start, length):
    mask = (1 << (length & 255)) - 1 << (start & 255)
    return b & ~mask | a << (start & 255) & mask


def permuted(a, b, selector):
    data = (b << 32 | a).to_bytes(8, "little")
    choices = [selector >> shift & 15 for shift in (0, 4, 8, 12)]
    return int.from_bytes(
        [255 * (data[c & 7] >> 7) if c & 8 else data[c] for c in choices], "little"
    )


INTEGER = [
    *((f"add.{t}", t, t, operator.add) for t in ("s16", "u32", "s64")),
    ("sub.s32", "s32", "s32", operator.sub),
    ("add.sat.s32", "s32", "s32", lambda a, b: max(-(2**31), min(a + b, 2**31 - 1))),
    ("mul.lo.s64", "s64", "s64", operator.mul),
    *((f"mul.hi.{t}", t, t, lambda a, b: a * b >> 32) for t in ("s32", "u32")),
    *((f"mul.hi.{t}", t, t, lambda a, b: a * b >> 64) for t in ("s64", "u64")),
    ("mul.wide.s32", "s64", "s32", operator.mul),
    ("mul.wide.u16", "u32", "u16", operator.mul),
    ("mad.hi.s32", "s32", "s32", lambda a, b, c: (a * b >> 32) + c),
    *((f"div.{t}", t, t, lambda a, b: b and quotient(a, b)) for t in ("s32", "u64", "s64")),
    *((f"rem.{t}", t, t, lambda a, b: b and a - b * quotient(a, b)) for t in ("s32", "u64")),
    *((f"min.{t}", t, t, lambda a, b: min(a, b)) for t in ("s32", "u32")),
    ("max.relu.s32", "s32", "s32", lambda a, b: max(a, b, 0)),
    ("abs.s32", "s32", "s32", lambda a: abs(a)),
    ("sad.s32", "s32", "s32", lambda a, b, c: abs(a - b) + c),
    ("not.b16", "u16", "u16", lambda a: ~a),
    ("shl.b32", "u32", "u32", lambda a, b: a << min(b, 32)),
    ("shr.u32", "u32", "u32", operator.rshift),
    ("shr.s32", "s32", "s32", lambda a, b: a >> b % 2**32),
    ("shf.l.wrap.b32", "u32", "u32", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
    ("shf.r.clamp.b32", "u32", "u32", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
    ("bfe.u32", "u32", "u32", lambda a, b, c: field(a, b, c, False)),
    ("bfe.s32", "s32", "s32", lambda a, b, c: field(a, b, c, True)),
    ("bfi.b32", "u32", "u32", inserted),
    ("prmt.b32", "u32", "u32", permuted),
    ("prmt.b32 {0}, {1}, {2}, 0x5410;", "u32", "u32", lambda a, b: permuted(a, b, 0x5410)),
    ("prmt.b32 {0}, {1}, {2}, 0x9B06U;", "u32", "u32", lambda a, b: permuted(a, b, 0x9B06)),
    ("lop3.b32 {0}, {1}, {2}, {3}, 0x6A;", "u32", "u32", lambda a, b, c: a & b ^ c),
    ("popc.b64", "u32", "u64", lambda a: a.bit_count()),
    ("clz.b64", "u32", "u64", lambda a: 64 - a.bit_length()),
    ("bfind.s32", "u32", "s32", lambda a: max(a, ~a).bit_length() - 1),
    ("brev.b32", "u32", "u32", lambda a: int(f"{a:032b}"[::-1], 2)),
    ("cvt.s64.s32", "s64", "s32", lambda a: a),
    ("cvt.u64.u16", "u64", "u16", lambda a: a),
    ("cvt.s32.s8", "s32", "u32", lambda a: (a + 128) % 256 - 128),
    ("cvt.sat.u8.s32", "u32", "s32", lambda a: max(0, min(a, 255))),
    ("set.lo.u32.u32", "s32", "u32", lambda a, b: -(a < b)),
    ("setp.lt.s32 %q0|%q1, {1}, {2}; selp.b32 {0}, 1, 0, %q1;", "u32", "s32", operator.ge),
    (
        "mov.b64 {{%r8, %r9}}, {1}; mov.b64 {0}, {{%r9, %r8}};",
        "u64",
        "u64",
        lambda a: a << 32 | a >> 32,
    ),
    (
        "add.cc.u32 %r9, {1}, {2}; addc.u32 {0}, {3}, 0;",
        *("u32", "u32", lambda a, b, c: (a + b >> 32) + c),
    ),
    (
        "sub.cc.u32 %r9, {1}, {2}; subc.u32 {0}, {3}, 0;",
        *("u32", "u32", lambda a, b, c: (a - b >> 32) + c),
    ),
]


def dtype_of(name):
    return np.dtype(FLOATS.get(name) or {"s": "int", "u": "uint"}[name[0]] + name[1:])


@pytest.mark.parametrize(("text", "result", "given", "reference"), INTEGER)
def test_integer(text, result, given, reference):
    count = reference.__code__.co_argcount if hasattr(reference, "__code__") else 2
    inputs = integers(dtype_of(given), count)
    bits = int(result[1:])
    expected = [
        reference(*row) % 2**bits for row in zip(*(x.tolist() for x in inputs), strict=True)
    ]
    assert execute(text, f"uint{bits}", *inputs).tolist() == expected


def rounded(exact, name, mode):
    info = ml_dtypes.finfo(dtype_of(name))
    exponent = exact.numerator.bit_length() - exact.denominator.bit_length()
    exponent -= Fraction(2) ** exponent > abs(exact)
    unit = Fraction(2) ** (max(exponent, int(info.minexp)) - int(info.nmant))
    to_whole = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode]
    return float(to_whole(exact / unit) * unit)


def floats(name, count):
    random = np.random.default_rng(count)
    values = random.normal(size=(count, 300)) * 2.0 ** random.integers(-6, 6, (count, 300))
    if count == 3:  # cancellation shows a product that was rounded
        values[2, :100] = -values[0, :100] * values[1, :100]
    return list(values.astype(dtype_of(name)))


EXACT = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "fma": lambda a, b, c: a * b + c,
}


@pytest.mark.parametrize(
    ("operation", "mode", "name"),
    [
        *itertools.product(EXACT, ["rn", "rz", "rm", "rp"], ["f32"]),
        *itertools.product(["add", "mul", "fma"], ["rn", "rz", "rm", "rp"], ["f64"]),
        *itertools.product(["add", "sub", "mul", "fma"], ["rn"], ["f16", "bf16"]),
    ],
)
def test_arithmetic_is_rounded_once(operation, mode, name):
    inputs = floats(name, 3 if operation == "fma" else 2)
    rows = zip(*(map(Fraction, x.astype(float)) for x in inputs), strict=True)
    expected = [rounded(EXACT[operation](*row), name, mode) for row in rows]
    text = f"{operation}.{mode}.{name}"
    assert execute(text, dtype_of(name), *inputs).astype(float).tolist() == expected
    if name.endswith("16"):
        pairs = execute(text + "x2", "uint32", *(x.view("uint32") for x in inputs))
        assert pairs.view(dtype_of(name)).astype(float).tolist() == expected


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize(
    ("result", "given"),
    [
        ("f32", "f64"),
        ("f16", "f32"),
        ("bf16", "f32"),
        ("bf16", "f64"),
        ("f32", "s32"),
        ("f32", "u64"),
        ("f64", "s64"),
    ],
)
def test_conversion_to_float(result, given, mode):
    (x,) = floats(given, 1) if given in FLOATS else integers(dtype_of(given), 1)
    expected = [rounded(Fraction(value), result, mode) for value in x.tolist()]
    converted = execute(f"cvt.{mode}.{result}.{given}", dtype_of(result), x)
    assert converted.astype(float).tolist() == expected


SELECT = "{} %q0, {{1}}, {{2}}; selp.b32 {{0}}, 1, 0, %q0;"
SPECIAL = [
    # The float64 sum is a tie, which the exact result is not.
    ("fma.rn.f32", "f32", "f32", [1 + 2**-12], [1 + 2**-12], [2**-80], [1 + 2**-11 + 2**-23]),
    ("fma.rn.f64", "f64", "f64", [INF, 0.0, 2], [1, -1, 3], [1, -0.0, -6], [INF, -0.0, 0.0]),
    ("max.f32", "f32", "f32", [NAN, 1, -0.0, 0.0], [2, NAN, 0.0, -0.0], [2, 1, 0.0, 0.0]),
    ("min.f32", "f32", "f32", [NAN, 3, -0.0, 0.0], [2, 1, 0.0, -0.0], [2, 1, -0.0, -0.0]),
    ("max.NaN.f32", "f32", "f32", [NAN, 1, 4], [2, NAN, 3], [NAN, NAN, 4]),
    ("max.NaN.bf16", "bf16", "bf16", [NAN, -1, 4], [0, 0, 0], [NAN, 0, 4]),
    ("mul.ftz.f32", "f32", "f32", [1e-40, -1e-20, 2], [1e10, 1e-20, 3], [0.0, -0.0, 6]),
    ("add.sat.f32", "f32", "f32", [NAN, 2, -1, 0.25], [0, 0, 0, 0.25], [0, 1, 0, 0.5]),
    ("fma.rn.relu.f16", "f16", "f16", [1, 2], [1, 2], [-3, -3], [0, 1]),
    ("copysign.f32", "f32", "f32", [-1, 1], [5, -6], [-5, 6]),
    ("ex2.approx.ftz.f32", "f32", "f32", [3, -INF, -140], [8, 0, 0]),
    ("lg2.approx.f32", "f32", "f32", [8, 0, -1], [3, -INF, NAN]),
    ("rcp.approx.f32", "f32", "f32", [4, -0.0], [0.25, -INF]),
    ("rsqrt.approx.f32", "f32", "f32", [16, 0], [0.25, INF]),
    ("tanh.approx.f32", "f32", "f32", [0, -INF, 1], [0, -1, math.tanh(1)]),
    ("cvt.rzi.s32.f32", "s32", "f32", [-1.9, 3e9, -INF, NAN], [-1, 2**31 - 1, -(2**31), 0]),
    ("cvt.rni.u32.f64", "u32", "f64", [2.5, 3.5, -4, 1e30], [2, 4, 0, 2**32 - 1]),
    ("cvt.rmi.f32.f32", "f32", "f32", [-0.5, 1.5], [-1, 1]),
    ("cvt.rz.f16.f32", "f16", "f32", [1e9, INF], [65504, INF]),
    ("cvt.rn.satfinite.f16.f32", "f16", "f32", [-1e9, NAN], [-65504, NAN]),
    ("cvt.rna.tf32.f32", "f32", "f32", [-1 - 2**-11, 1 + 2**-12, INF], [-1 - 2**-10, 1, INF]),
    ("cvt.rn.relu.f16x2.f32", "u32", "f32", [1, -1], [-2, 2], [0x3C000000, 0x4000]),
    ("cvt.rn.bf16x2.f32", "u32", "f32", [1], [-2], [0x3F80C000]),
    ("set.gt.f16x2.f16x2", "u32", "u32", [0x3C00BC00, 0x7E003C00], [0, 0], [0x3C000000, 0x3C00]),
    ("set.gt.u32.bf16x2", "u32", "u32", [0x3F80BF80], [0], [0xFFFF0000]),
    (SELECT.format("setp.ne.f32"), "u32", "f32", [NAN, 1, 1], [1, 1, 2], [0, 0, 1]),
    (SELECT.format("setp.geu.f32"), "u32", "f32", [NAN, 1, 1], [1, 1, 2], [1, 1, 0]),
    ("dp4a.s32.u32", "s32", "u32", [0xFF020304], [0xFF010101], [1000], [1000 - 255 + 9]),
]


@pytest.mark.parametrize("row", SPECIAL, ids=[row[0] for row in SPECIAL])
def test_special_values(row):
    text, result, given, *inputs, expected = row
    values = execute(text, dtype_of(result), *(np.array(x, dtype_of(given)) for x in inputs))
    expected = np.array(expected, dtype_of(result))
    assert list(map(repr, values.astype(float))) == list(map(repr, expected.astype(float)))


@pytest.mark.parametrize(
    ("operation", "reference"),
    [
        ("add.u32", operator.add),
        ("min.s32", min),
        ("xor.b32", operator.xor),
        ("exch.b32", lambda old, new: new),
        ("inc.u32", lambda old, limit: 0 if old >= limit else old + 1),
        ("dec.u32", lambda old, limit: limit if old == 0 or old > limit else old - 1),
    ],
)
@pytest.mark.parametrize("cells", [2, 32])
def test_atomics_take_turns(operation, reference, cells):
    given = np.random.default_rng(0).integers(0, 9, 64, "int32")
    memory, values = np.full(cells, 5, "int32"), given.copy()
    body = f"""mad.wide.u32 %p1, %t, 4, %p1; ld.global.b32 %r0, [%p1];
        rem.u32 %r1, %t, {cells}; mad.wide.u32 %p0, %r1, 4, %p0;
        atom.global.{operation} %r0, [%p0], %r0; st.global.b32 [%p1], %r0;"""
    run_text(body, memory, values, block=64)
    for cell in range(cells):
        *olds, final = itertools.accumulate(given[cell::cells].tolist(), reference, initial=5)
        assert (values[cell::cells].tolist(), memory[cell]) == (olds, final)
