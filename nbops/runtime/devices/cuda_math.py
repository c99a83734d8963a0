"""NumPy's functions on CuPy arrays, where CuPy's own give other answers.

CuPy compiles every kernel to flush float32's subnormal numbers to zero, so that ``log(1e-40)`` is
-inf. Its ``%`` and ``//`` round a quotient first, its ``argmax`` passes over NaN, and it fills with
+0.0 for -0.0. Any name that is not defined here is CuPy's.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT32, FLOAT64, is_bfloat16, is_float
from nbops.errors import import_extra
from nbops.runtime.devices.storage import Array

cupy = import_extra("cupy", "cu13")

# The compiler flushes whatever it writes itself, but leaves assembly alone.
_PREAMBLE = """
__device__ double widened(float x) {
    double y; asm("cvt.f64.f32 %0, %1;" : "=d"(y) : "f"(x)); return y;
}
__device__ float narrowed(double x) {
    float y; asm("cvt.rn.f32.f64 %0, %1;" : "=f"(y) : "d"(x)); return y;
}
__device__ bool narrowed(bool x) { return x; }
__device__ bool is_subnormal(float x) { return (__float_as_uint(x) << 1) - 1 < 0xffffff; }

template <class T> __device__ T larger(T a, T b) { return a > b || a != a ? a : b; }
template <class T> __device__ T smaller(T a, T b) { return a < b || a != a ? a : b; }
template <class T> __device__ T modulo(T a, T b) {
    T rest = fmod(a, b);
    return rest == 0 ? copysign(T(0), b) : (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> __device__ T floored_quotient(T a, T b) {
    if (b == 0) return a / b;
    T rest = fmod(a, b);
    T nearly_whole = (a - rest) / b - (rest != 0 && (rest < 0) != (b < 0));
    return nearly_whole == 0 ? copysign(T(0), a / b) : ceil(nearly_whole - T(0.5));
}
"""
_OPERATORS = {"add": "+", "subtract": "-", "multiply": "*", "divide": "/"}
_COMPARISONS = {
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
    "greater": ">",
    "greater_equal": ">=",
}
_LIKE_C = "exp expm1 log log1p log2 log10 sqrt sin cos sinh cosh tanh erf floor rint cbrt"
_TRIGONOMETRIC = "sin cos tan sinh cosh tanh"
_SPECIAL = """
    beta betaln digamma erfc erfcinv erfcx erfinv gamma gammaln gammasgn log_ndtr logit ndtr
    ndtri zeta
"""
#: C for each function, of ``a`` and ``b``.
_FORMULAS = {
    **{name: f"a {symbol} b" for name, symbol in (_OPERATORS | _COMPARISONS).items()},
    **{name: f"{name}(a)" for name in _LIKE_C.split()},
    **{f"arc{name}": f"a{name}(a)" for name in _TRIGONOMETRIC.split()},
    "arctan2": "atan2(a, b)",
    "hypot": "hypot(a, b)",
    "negative": "-a",
    "absolute": "fabs(a)",
    "sign": "a > 0 ? 1 : a < 0 ? -1 : a == 0 ? 0 : a",
    "maximum": "larger(a, b)",
    "minimum": "smaller(a, b)",
    "power": "pow(a, b)",
    "remainder": "modulo(a, b)",
    "floor_divide": "floored_quotient(a, b)",
}
#: For each function that reduces: the arrays' method for that, and C for its identity.
_REDUCTIONS = {
    "add": ("sum", "0"),
    "multiply": ("prod", "1"),
    "maximum": ("max", "-1.0f / 0.0f"),
    "minimum": ("min", "1.0f / 0.0f"),
}


@dataclass(frozen=True)
class _Ufunc:
    name: str

    def __call__(self, *operands: Any) -> Array:
        """The arrays among the operands have one dtype."""
        dtype = next(x.dtype for x in operands if isinstance(x, cupy.ndarray))
        if dtype in (FLOAT32, FLOAT64):
            return _elementwise_kernel(self.name, dtype, len(operands))(*operands)
        if is_bfloat16(dtype):  # whose arithmetic is float32's
            result = self(*[astype(cupy.asarray(x), FLOAT32) for x in operands])
            return astype(result, dtype) if result.dtype == FLOAT32 else result
        getattr(np, self.name).resolve_dtypes((*[dtype] * len(operands), None))  # may refuse bools
        if self.name == "power" and dtype.kind == "i" and (operands[1] < 0).any():
            raise ValueError("Integers to negative integer powers are not allowed.")
        return getattr(cupy, self.name)(*operands)

    def reduce(self, x: Array, axis: Any, dtype: Any = None, *, keepdims: bool) -> Array:
        if x.dtype == FLOAT32 and x.size:
            return _reduction_kernel(self.name)(x, axis=axis, keepdims=keepdims)
        options = {} if dtype is None else {"dtype": dtype}
        return getattr(x, _REDUCTIONS[self.name][0])(axis, keepdims=keepdims, **options)


class _Linalg:
    """CuPy's, but raising ``LinAlgError`` as NumPy does. Left alone, it would return rubbish."""

    def __getattr__(self, name: str) -> Any:
        def checked(*args: Any) -> Any:
            on_failure = "ignore" if name in ("det", "slogdet") else "raise"  # they may well be 0
            with import_extra("cupyx", "cu13").errstate(linalg=on_failure):
                return getattr(cupy.linalg, name)(*args)

        return checked


linalg = _Linalg()


def __getattr__(name: str) -> Any:
    if name in _SPECIAL.split():
        return getattr(import_extra("cupyx.scipy.special", "cu13"), name)
    return _Ufunc(name) if name in _FORMULAS else getattr(cupy, name)


def astype(x: Array, dtype: np.dtype, *, copy: bool = True) -> Array:
    if {x.dtype, dtype} == {FLOAT32, FLOAT64}:
        return _conversion(x.dtype, dtype)(x, cupy.empty_like(x, dtype))
    if (x.dtype == FLOAT32 or is_bfloat16(x.dtype)) and dtype == np.bool_:
        return _bits(x) << 1 != 0
    if FLOAT64 in (x.dtype, dtype) and (is_bfloat16(x.dtype) or is_bfloat16(dtype)):
        return astype(astype(x, FLOAT32), dtype)
    return x.astype(dtype, copy=copy)


def full(shape: tuple[int, ...], value: Any, dtype: np.dtype) -> Array:
    if not is_float(np.dtype(dtype)):
        return cupy.full(shape, value, dtype)
    bits = _bits(np.full((), value, dtype))
    return cupy.full(shape, bits, bits.dtype).view(dtype)


def where(condition: Array, a: Array, b: Array) -> Array:
    """Of two arrays of one dtype."""
    return cupy.where(condition, _bits(a), _bits(b)).view(a.dtype)


def argmax(x: Array, axis: int | None, *, keepdims: bool) -> Array:
    return _first(x, _Ufunc("maximum").reduce(x, axis, keepdims=True), axis, keepdims)


def argmin(x: Array, axis: int | None, *, keepdims: bool) -> Array:
    return _first(x, _Ufunc("minimum").reduce(x, axis, keepdims=True), axis, keepdims)


def _first(x: Array, extreme: Array, axis: int | None, keepdims: bool) -> Array:
    """Where there is a NaN, that is the extreme."""
    return (_Ufunc("equal")(x, extreme) | (x != x)).argmax(axis, keepdims=keepdims)


def _bits(x: Array) -> Array:
    return x.view(f"u{x.itemsize}")


def _source(name: str, dtype: np.dtype) -> str:
    """C for ``exact(a, b)``, which starts again in float64 where a number may have been flushed."""
    result = "bool" if name in _COMPARISONS else "T"
    formula = f"template <class T> __device__ {result} f(T a, T b) {{ return {_FORMULAS[name]}; }}"
    if dtype == FLOAT64:
        return f"{_PREAMBLE}{formula}\n#define exact f\n"
    return f"""{_PREAMBLE}{formula}
__device__ auto exact(float a, float b) {{
    auto y = f(a, b);
    bool is_suspect = is_subnormal(a) || is_subnormal(b) || (sizeof(y) > 1 && y == 0);
    return is_suspect ? narrowed(f(widened(a), widened(b))) : y;
}}
"""


@functools.cache
def _elementwise_kernel(name: str, dtype: np.dtype, count: int) -> Any:
    names = "ab"[:count]
    return cupy.ElementwiseKernel(
        ", ".join(f"{dtype} {each}" for each in names),
        f"{'bool' if name in _COMPARISONS else dtype} y",
        f"y = exact(a, {names[-1]})",
        f"nbops_{name}",
        preamble=_source(name, dtype),
    )


@functools.cache
def _reduction_kernel(name: str) -> Any:
    method, identity = _REDUCTIONS[name]
    parts = "float32 x", "float32 y", "x", "exact(a, b)", "y = a", identity
    return cupy.ReductionKernel(*parts, f"nbops_{method}", preamble=_source(name, FLOAT32))


@functools.cache
def _conversion(source: np.dtype, target: np.dtype) -> Any:
    operation = "y = widened(x)" if target == FLOAT64 else "y = narrowed(x)"
    return cupy.ElementwiseKernel(
        f"{source} x", f"{target} y", operation, "nbops_convert", preamble=_PREAMBLE
    )
