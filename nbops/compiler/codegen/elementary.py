"""exp, log, tanh and erf on CPU vectors: branch-free, and within a few units in the last place.

Every comparison is written so that NaN takes the side that keeps it.
"""

import math
from typing import NamedTuple

from nbops.llvm.scalars import DOUBLE, WORD
from nbops.llvm.vectors import Vector, where

# ln 2 in two parts. The first is short enough that its product with any exponent is exact.
_LN2_SINGLE = (355 / 512, -2.1219444005469057e-4)
_LN2_DOUBLE = (0.6931471803691238, 1.9082149292705877e-10)

# erf(x) / x as a ratio of polynomials in x**2, fitted for least relative error on [0, 3.92].
_ERF_ABOVE = (
    1.128379146,
    0.1904072902,
    0.05274883661,
    3.765653675e-3,
    2.848837891e-4,
    2.050083945e-6,
)
_ERF_BELOW = (1.0, 0.5020768081, 0.1141094564, 0.0149692897, 1.162544873e-3, 3.809173637e-5)
_ERF_SATURATES = 3.92
# -log(erfc(x)) is x * (2 / sqrt(pi) + x * p(x / 3 - 1)). This p is interpolated at Chebyshev's
# nodes on [0, 6].
# fmt: off
_LOG_ERFC = (
    0.815025060077175, 0.0950747204815574, -0.047780282239049565, 0.022721519383224472,
    -0.009842550469604494, 0.00359726916982224, -0.0008416129536780063, -0.00018498522443356443,
    0.0004319988827992432, -0.00038119341695297935, 0.00025519757142492797, -0.00014168027885851022,
    6.420324323407014e-05, -2.019628173217089e-05, -3.972556862357201e-07, 7.309950326622903e-06,
    -7.757535592679047e-06, 6.057378507077477e-06, -3.6780537182415056e-06, 1.237455614601687e-06,
    -3.4968621999815506e-07, 9.767914419752186e-07, -3.846455498186226e-07, -1.2645757125732273e-06,
    8.086524670323058e-07, 8.16193724165213e-07, -5.194639757325652e-07, -5.489955197411174e-07,
    3.486110699051938e-07, 1.81813892081586e-07, -1.3029082714761555e-07, -2.032521520634626e-08,
    1.7442998996416874e-08,
)
# fmt: on


class _Format(NamedTuple):
    mantissa: int
    bias: int
    ln2: tuple[float, float]
    exp_degree: int  # of Taylor's series, for |r| <= ln(2) / 2
    log_terms: int  # of the series for atanh, for |s| <= 0.172
    underflow: float  # exp is 0 below this,
    overflow: float  # and infinite at this


_SINGLE = _Format(23, 127, _LN2_SINGLE, 7, 4, -104.0, 89.0)
_DOUBLE = _Format(52, 1023, _LN2_DOUBLE, 13, 10, -746.0, 710.0)


def _format(x: Vector) -> _Format:
    return _DOUBLE if x.element == DOUBLE else _SINGLE


def _fma(a: Vector, b: Vector | float, c: Vector | float) -> Vector:
    return a.intrinsic("fmuladd", b, c)


def _at_most(x: Vector, limit: float) -> Vector:
    return where(x > limit, limit, x)


def _power_of_two(n: Vector, form: _Format) -> Vector:
    return ((n + form.bias) << form.mantissa).as_float()


def _reduced(x: Vector) -> tuple[Vector, Vector]:
    """``n`` and ``q`` with ``exp(x) == 2**n * (1 + q)``."""
    form = _format(x)
    rounder = x.like(3 << (form.mantissa - 1))  # adding it leaves a whole number in the low bits
    shifted = _fma(x, 1 / math.log(2), rounder)
    n = shifted - rounder
    r = _fma(n, -form.ln2[1], _fma(n, -form.ln2[0], x))
    series = [1 / math.factorial(k) for k in range(2, form.exp_degree + 1)]
    return shifted.bits() - rounder.bits(), _fma(r * r, r.polynomial(series), r)


def exp(x: Vector) -> Vector:
    form = _format(x)
    vanishes = x < form.underflow  # set aside, as underflow is slow and masked rows are common
    n, q = _reduced(where(vanishes, 0, _at_most(x, form.overflow)))
    half = n >> 1  # 2**n itself may be out of range
    scale = _power_of_two(half, form)
    return where(vanishes, 0, _fma(q, scale, scale) * _power_of_two(n - half, form))


def _half_expm1(x: Vector) -> Vector:
    n, q = _reduced(x)
    scale = _power_of_two(n - 1, _format(x))
    return _fma(scale, q, scale - 0.5)


def expm1(x: Vector) -> Vector:
    bounded = where(x < -40, -40, _at_most(x, _format(x).overflow))
    return where(abs(x) < 2.0**-60, x, 2 * _half_expm1(bounded))


def tanh(x: Vector) -> Vector:
    half = _half_expm1(2 * _at_most(abs(x), 20))
    return (half / (half + 1)).intrinsic("copysign", x)


def log(x: Vector) -> Vector:
    form = _format(x)
    is_tiny = x < 2.0 ** (1 - form.bias)
    normal = where(is_tiny, x * 2.0**form.mantissa, x).bits()
    exponent = (normal - x.like(math.sqrt(0.5)).bits()) >> form.mantissa
    f = (normal - (exponent << form.mantissa)).as_float() - 1
    narrow = exponent.converted("trunc", WORD) if form is _DOUBLE else exponent
    n = narrow.converted("sitofp", x.element) - where(is_tiny, x.like(form.mantissa), 0)
    s = f / (2 + f)
    square = s * s
    series = square.polynomial([2 / (2 * k + 3) for k in range(form.log_terms)])
    correction = _fma(s, _fma(square, series, -f), n * form.ln2[1])  # as 2 s == f - s f
    result = _fma(n, form.ln2[0], f + correction)
    special = where(x < 0, math.nan, where(x.equals(0), -math.inf, x))
    return where((x > 0) & (x < math.inf), result, special)


def log1p(x: Vector) -> Vector:
    rounded = 1 + x
    lost = where((rounded > 0) & (rounded < math.inf), (x - (rounded - 1)) / rounded, 0)
    return where(x.equals(0), x, log(rounded) + lost)


def erf(x: Vector) -> Vector:
    size = abs(x)
    if x.element == DOUBLE:
        size = _at_most(size, 6)
        slope = _fma(size, _fma(size, 1 / 3, -1).polynomial(_LOG_ERFC), 2 / math.sqrt(math.pi))
        result = 2 * _half_expm1(-size * slope)
    else:
        square = size * size
        ratio = size * square.polynomial(_ERF_ABOVE) / square.polynomial(_ERF_BELOW)
        result = where(size >= _ERF_SATURATES, 1, _at_most(ratio, 1))
    return result.intrinsic("copysign", x)
