"""Ops that make arrays, or change their type, their device or their place on the tape."""

import functools
from typing import Any

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.definition import define
from nbops.autodiff.dispatch import apply, as_tensor, operand, weak_dtype
from nbops.autodiff.state import MODE
from nbops.autodiff.tape import Leaf
from nbops.autodiff.tensor import Tensor, api
from nbops.dtypes import FLOAT64, INT64, as_dtype
from nbops.ir import Kind, Value, dims
from nbops.ir.dims import Dim, Shape
from nbops.ops.common import as_shape, narrow, same_as_first, spec
from nbops.runtime.devices import CPU, Array, Device, device_of, get_device

FULL = define(
    "full",
    lambda *, shape, value, dtype: spec(shape, dtype),
    lambda device, *, shape, value, dtype: device.math.full(shape, value, dtype),
    kind=Kind.ELEMENTWISE,
)
ARANGE = define(
    "arange",
    lambda *, size: spec((size,), INT64),
    lambda device, *, size: device.xp.arange(size, dtype=INT64),
)
CAST = define(
    "cast",
    lambda x, *, dtype: spec(x.shape, dtype),
    lambda device, x, *, dtype: narrow(x, dtype),
    kind=Kind.ELEMENTWISE,
    vjp=lambda g, y, x, *, wanted, dtype: (g,),
    reads="",
)
STOP_GRADIENT = define(
    "stop_gradient", same_as_first, lambda device, x: x, kind=Kind.LAYOUT, differentiable=False
)
#: No pass sees through ``barrier``, so what is computed from it is not merged with earlier work.
IDENTITY, BARRIER = (
    define(
        name,
        same_as_first,
        lambda device, x: x,
        kind=Kind.LAYOUT,
        vjp=[lambda g, y, x: g],
        reads="",
    )
    for name in ("identity", "barrier")
)


def _move_back(g: Any, y: Any, x: Any, *, wanted: Any, target: Device, source: Device) -> Any:
    return (to_device(g, source),)


def _move_array_back(device: Device, g: Array, y: Any, x: Any, **attrs: Any) -> Any:
    return (attrs["source"].asarray(g),)


TO_DEVICE = define(
    "to_device",
    same_as_first,
    lambda device, x, *, target, source: target.asarray(x),
    vjp=_move_back,
    grad_kernel=_move_array_back,
    reads="",
)
TO_DEVICE.rule.inline = True  # a backward op's results are on the device of its operands


def _home(x: Any) -> Device:
    return x._device if type(x) is Tensor else device_of(x)


def full(shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Tensor:
    """An array of one number. The sizes and the number may be symbolic."""
    shape = as_shape(shape)
    for size in shape:
        dims.require(size, "is at least", 0, f"full: the shape {shape} has a negative size")
    device = CPU if device is None else get_device(device)
    if isinstance(fill_value, np.generic):
        fill_value, dtype = fill_value.item(), fill_value.dtype if dtype is None else dtype
    if not isinstance(fill_value, int | float | dims.Sym):
        value = as_tensor(fill_value, device).to(device)
        return api.broadcast_to(value if dtype is None else cast(value, dtype), shape).copy()
    dtype = weak_dtype(fill_value) if dtype is None else as_dtype(dtype)
    return apply(FULL, (), {"shape": shape, "value": fill_value, "dtype": dtype}, device)


def zeros(shape: Any, dtype: Any = FLOAT64, *, device: Any = None) -> Tensor:
    """An array of zeros."""
    return full(shape, 0, dtype, device=device)


def ones(shape: Any, dtype: Any = FLOAT64, *, device: Any = None) -> Tensor:
    """An array of ones."""
    return full(shape, 1, dtype, device=device)


def full_like(x: Any, fill_value: Any, dtype: Any = None) -> Tensor:
    """An array of one number, with the shape, dtype and device of ``x``."""
    x = operand(x)
    return full(x.shape, fill_value, x.dtype if dtype is None else dtype, device=_home(x))


def zeros_like(x: Any, dtype: Any = None) -> Tensor:
    """Zeros with the shape, dtype and device of ``x``."""
    return full_like(x, 0, dtype)


def ones_like(x: Any, dtype: Any = None) -> Tensor:
    """Ones with the shape, dtype and device of ``x``."""
    return full_like(x, 1, dtype)


def filled(like: Any, shape: Shape, value: float) -> Any:
    """For rules: a constant of the dtype and device of ``like``, and bare if that is."""
    make = functools.partial(full, device=like._device) if type(like) is Tensor else np.full
    return make(shape, value, like.dtype)


def arange(size: Dim, *, device: Any = None) -> Tensor:
    """The int64 numbers from 0 up to ``size``, which may be symbolic."""
    size = dims.larger(dims.as_dim(size), 0)
    return apply(ARANGE, (), {"size": size}, CPU if device is None else get_device(device))


def cast(x: Any, dtype: Any) -> Tensor:
    """Convert ``x`` to another dtype."""
    return _with_own_layout(apply(CAST, (x,), {"dtype": as_dtype(dtype)}), "K")


def copy(x: Any, order: str = "K") -> Tensor:
    """The same values in a Tensor that is no view. The array is shared if its layout allows."""
    if type(x) is Tensor and MODE.get().tracer is None and type(x._record) is not Leaf:
        made = Tensor(x._data, x._device, x._record if x._levels() else None)
    else:
        made = identity(x)
    return _with_own_layout(made, order)


def _with_own_layout(made: Tensor, order: str) -> Tensor:
    """With the strides that NumPy gives a copy, which decide whether its reshape is a view."""
    if type(made._data) is not Value:
        made._data = ownership.dense(made._data, order)
    return made


def stop_gradient(x: Any) -> Tensor:
    """Detach ``x``: the same values, through which no gradient flows."""
    return apply(STOP_GRADIENT, (x,))


def constant(x: Any) -> Any:
    """``stop_gradient`` for decompositions, which leaves a bare array bare."""
    return x.detach() if type(x) is Tensor else x


def identity(x: Any) -> Tensor:
    return apply(IDENTITY, (x,))


def to_device(x: Tensor, device: str | Device) -> Tensor:
    target = get_device(device)
    if target is x._device:
        return x
    return apply(TO_DEVICE, (x,), {"target": target, "source": x._device}, x._device)
