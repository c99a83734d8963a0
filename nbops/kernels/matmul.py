"""``kernels.gemm``."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from nbops import flags
from nbops.dtypes import FLOAT32, FLOATS, INT8, INT32, TABLE, accumulator, name_of
from nbops.kernels.backend import Backend, GemmProblem, backend_for
from nbops.kernels.call import Call, one_of, present
from nbops.runtime.devices import Array, Device, get_device, is_cupy
from nbops.runtime.devices.storage import assign, is_writable, may_overlap

_ACTIVATIONS = ("relu", "gelu")
_LONGEST_INT8_SUM = (2**31 - 1) // 128**2
_VECTORS = ("bias", "scale_a", "scale_b")
_MOST_SHORTCUTS = 4096


class _Shortcut(NamedTuple):
    """Where to send arguments that passed every check and needed no conversion."""

    problem: GemmProblem
    device: Device
    backend: Backend


_shortcuts: dict[tuple[Any, ...], _Shortcut] = {}


def gemm(
    a: Any,
    b: Any,
    bias: Any = None,
    *,
    activation: str | Callable[[Any], Any] | None = None,
    scale_a: Any = None,
    scale_b: Any = None,
    out: Any = None,
    out_dtype: Any = None,
    tf32: bool | None = None,
    config: Any = None,
    device: str | None = None,
) -> Any:
    """``activation(a @ b * scale_a[:, None] * scale_b + bias)``, rounded once.

    ``a`` is ``[..., M, K]`` and ``b`` is ``[..., K, N]``; their batch axes broadcast.
    ``activation`` is ``"relu"``, ``"gelu"`` or a Python function of one number. int8 operands
    give exact int32 or, with a scale, bias or activation, float32. ``tf32`` lets a GPU round
    float32 operands for its tensor cores, and defaults to ``FLAGS_allow_tf32``.
    """
    tf32 = flags.value("allow_tf32") if tf32 is None else tf32
    key: tuple[Any, ...] | None
    try:
        key = (
            _layout(a),
            _layout(b),
            bias is None or _layout(bias),
            scale_a is None or _layout(scale_a),
            scale_b is None or _layout(scale_b),
            out is None or (_layout(out), _is_free(out, a, b, bias, scale_a, scale_b)),
            activation,
            out_dtype,
            tf32,
            device is None or get_device(device),
        )
        shortcut = _shortcuts.get(key)
    except TypeError:  # a foreign array or an unhashable option
        key = shortcut = None
    if shortcut is not None:
        problem, place, backend = shortcut
        with place.activate():
            return backend.gemm(problem, a, b, bias, scale_a, scale_b, out, config)

    optional = present(bias=bias, scale_a=scale_a, scale_b=scale_b, out=out)
    call = Call(device, {"a": a, "b": b, **optional})
    problem = _validate(call, activation, out_dtype, tf32)
    if key is not None and _needs_no_conversion(call, problem):
        if len(_shortcuts) >= _MOST_SHORTCUTS:
            _shortcuts.clear()
        _shortcuts[key] = _Shortcut(problem, call.device, backend_for(call.device))
    with call.running() as backend:
        result = _multiply(call, backend, problem, config)
        if out is None:
            return call.receive(result)
        if result is not call["out"]:
            assign(call["out"], call.bring_home(result))
        return out


def _layout(array: Any) -> tuple[Any, ...]:
    if type(array) is np.ndarray:
        return array.shape, array.strides, array.dtype
    if is_cupy(array):
        return array.shape, array.strides, array.dtype, array.device.id
    raise TypeError("neither a NumPy nor a CuPy array")


def _is_free(out: Array, *inputs: Array | None) -> bool:
    """Whether a kernel may write to ``out`` while it reads ``inputs``."""
    for array in inputs:
        if array is not None and may_overlap(out, array):
            return False
    return is_writable(out)


def _validate(call: Call, activation: Any, out_dtype: Any, tf32: Any) -> GemmProblem:
    dtype = call.dtype("a", (*FLOATS, "int8"))
    call.check_like("a", "b", call["b"].shape)
    batch, m, n, k = _sizes(call["a"].shape, call["b"].shape)
    if dtype == INT8 and k > _LONGEST_INT8_SUM:
        raise ValueError(
            f"a must have at most {_LONGEST_INT8_SUM} columns in int8, or the int32 sums could "
            f"overflow, got {k}"
        )
    call.check_vectors(m, "scale_a")
    call.check_vectors(n, "scale_b", "bias")
    call.check_size("the result", (*batch, m, n))
    named = isinstance(activation, str) and activation in _ACTIVATIONS
    if not (activation is None or named or callable(activation)):
        raise ValueError(
            f"activation must be 'relu', 'gelu' or a function of one number, got {activation!r}"
        )
    if not isinstance(tf32, bool | np.bool_):
        raise TypeError(f"tf32 must be True, False or None, got {tf32!r}")
    has_epilogue = activation is not None or any(name in call for name in _VECTORS)
    out_dtype = _result_dtype(call, out_dtype, has_epilogue)
    if "out" in call:
        _check_out(call, (*batch, m, n), out_dtype)
    return GemmProblem(
        batch, m, n, k, dtype, out_dtype, activation, bool(tf32) and dtype == FLOAT32
    )


def _sizes(a: tuple[int, ...], b: tuple[int, ...]) -> tuple[tuple[int, ...], int, int, int]:
    if len(a) < 2:
        raise ValueError(f"a must have the shape [..., M, K], got {a}")
    if len(b) < 2 or b[-2] != a[-1]:
        raise ValueError(f"b must have the shape [..., {a[-1]}, N] to suit a {a}, got {b}")
    try:
        batch = np.broadcast_shapes(a[:-2], b[:-2])
    except ValueError:
        raise ValueError(f"the batch axes of a {a} and b {b} must broadcast") from None
    return batch, a[-2], b[-1], a[-1]


def _result_dtype(call: Call, asked: Any, has_epilogue: bool) -> np.dtype:
    dtype = call["a"].dtype
    exact = dtype == INT8 and not has_epilogue
    allowed = (*FLOATS, "int32") if exact else FLOATS
    if asked is None and "out" in call:
        return call.dtype("out", allowed)
    if asked is None:
        return INT32 if exact else FLOAT32 if dtype == INT8 else dtype
    if (name := name_of(asked)) in allowed:
        return TABLE[name].dtype
    raise TypeError(f"out_dtype must be {one_of(allowed)}, got {asked!r}")


def _check_out(call: Call, shape: tuple[int, ...], dtype: np.dtype) -> None:
    out = call["out"]
    call.dtype("out", (dtype.name,))
    call.check_shape("out", shape)
    if not is_writable(out):
        raise ValueError("out must be writable, got a read-only array")
    reach = out.itemsize
    for stride, size in sorted(zip(map(abs, out.strides), out.shape, strict=True)):
        if size > 1 and stride < reach and out.size:
            raise ValueError(f"out must not overlap itself, got the strides {out.strides}")
        reach += (size - 1) * stride


def _vector_dtype(problem: GemmProblem) -> np.dtype:
    return FLOAT32 if problem.dtype == INT8 else accumulator(problem.dtype)


def _writes_in_place(call: Call) -> bool:
    inputs = [array for name, array in call.arrays.items() if name != "out"]
    return "out" in call and call.shares_memory and _is_free(call["out"], *inputs)


def _needs_no_conversion(call: Call, problem: GemmProblem) -> bool:
    return (
        call.shares_memory
        and all(array.size for array in call.arrays.values())
        and all(call[name].dtype == _vector_dtype(problem) for name in _VECTORS if name in call)
        and ("out" not in call or _writes_in_place(call))
    )


def _multiply(call: Call, backend: Backend, problem: GemmProblem, config: Any) -> Array:
    shape = (*problem.batch, problem.m, problem.n)
    if 0 in shape:
        return call.zeros(shape, problem.out_dtype)
    if problem.k:
        a, b = call.send("a"), call.send("b")
    else:  # an empty sum is 0, and the epilogue still applies to it
        problem = dataclasses.replace(problem, k=1)
        a = call.zeros((*shape[:-1], 1), problem.dtype)
        b = call.zeros((1, problem.n), problem.dtype)
    bias, scale_a, scale_b = (call.send(name, _vector_dtype(problem)) for name in _VECTORS)
    out = call["out"] if _writes_in_place(call) else None
    return backend.gemm(problem, a, b, bias, scale_a, scale_b, out, config)
