"""Dispatching an op: promote its operands, run it or trace it, and put it on the tape.

``apply`` does everything. ``apply_unary`` and ``apply_binary`` are fast paths for the commonest
case, float32 or float64 on the cpu with no trace, where Python's overhead is most of the cost.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from nbops import dtypes
from nbops.autodiff import ownership, traits
from nbops.autodiff.ownership import NOTHING_BORROWED, Borrowed
from nbops.autodiff.state import EAGER, MODE, NO_LEVELS, Level, live
from nbops.autodiff.tape import Mask, Port, record_op
from nbops.autodiff.tensor import Tensor, api, homes_in
from nbops.dtypes import BOOL, FLOAT32, FLOAT64, is_float, wide
from nbops.ir import REGISTRY, Op, TraceError, Value
from nbops.ir.dims import Sym
from nbops.ir.execution import run_op, to_array
from nbops.ir.op import Attrs
from nbops.runtime.devices import CPU, Device, device_of

_NUMBERS = {bool: BOOL, int: dtypes.INT64, float: FLOAT64}
NO_ATTRS: Attrs = {}
GradientError = traits.GradientError  # older pickles look for it here


def apply(
    op: Op, operands: Sequence[Any], attrs: Attrs = NO_ATTRS, device: Device | None = None
) -> Any:
    """Apply an op to Tensors, arrays or numbers, and return a Tensor or a tuple of them."""
    tracer, floor = MODE.get()
    tensors, device, borrowed = _prepare(op, operands, device)
    levels, parents, wanted = followers(tensors if op.differentiable else (), floor)
    if levels and traits.is_decomposed(op):
        return _expand(op, tensors, attrs, borrowed)

    if tracer is None:
        inputs = tuple([tensor._data for tensor in tensors])
        if Value in map(type, inputs):
            raise leaked_value()
        results = run_op(op, device, inputs, attrs)
        if borrowed:
            results = [ownership.unshared(result, borrowed) for result in results]
    else:
        inputs = tuple([tracer.lift(tensor, borrowed) for tensor in tensors])
        results = tracer.emit(op, inputs, attrs, device)
        borrowed = NOTHING_BORROWED

    target = attrs["target"] if op.name == "to_device" else device
    outputs = [Tensor(result, target) for result in results]
    if levels and any(is_float(result.dtype) for result in results):
        made = results if op.multiple else results[0]
        record = record_op(op, levels, parents, wanted, made, inputs, attrs, device, borrowed)
        for index, output in enumerate(outputs):
            if is_float(output.dtype):
                output._record = Port(record, index, output) if op.multiple else record
    return tuple(outputs) if op.multiple else outputs[0]


def call(op: Op, *operands: Any, **attrs: Any) -> Any:
    """Apply an op inside a rule or a decomposition, which may have been handed bare cpu arrays."""
    if Tensor in map(type, operands):
        return apply(op, operands, attrs)
    return op.on_cpu(*operands, **attrs)


def apply_unary(op: Op, a: Any, attrs: Attrs = NO_ATTRS) -> Tensor:
    """``apply`` for an op with one result of its operand's dtype, and a rule of one partial."""
    if type(a) is not Tensor or a._device is not CPU:
        return apply(op, (a,), attrs)
    x, parent, mode = a._data, a._record, MODE.get()
    dtype = x.dtype
    if (
        (dtype is not FLOAT64 and dtype is not FLOAT32)
        or type(x) is not ndarray
        or (mode is not EAGER and (parent is not None or mode.tracer is not None))
    ):
        return apply(op, (a,), attrs)

    y = op.on_cpu(x, **attrs) if attrs else op.on_cpu(x)
    if type(y) is not ndarray:
        y = np.asarray(y)
    if parent is None:
        return Tensor(y, CPU)
    record = record_op(
        op, parent.levels, (parent,), (True,), y, (x,), attrs, CPU, NOTHING_BORROWED, True
    )
    return Tensor(y, CPU, record)


def apply_binary(op: Op, a: Any, b: Any) -> Tensor:
    """``apply`` for an op with one result, no attributes, and a rule of two partials."""
    if type(a) is Tensor:
        x, left, lead = a._data, a._record, a
        dtype = x.dtype
        if type(b) is Tensor:
            y, right = b._data, b._record
            if y.dtype is not dtype or b._device is not CPU or type(y) is not ndarray:
                return apply_arithmetic(op, a, b)
        else:
            y, right = _constant_like(b, dtype), None
    elif type(b) is Tensor:
        y, right, lead = b._data, b._record, b
        dtype = y.dtype
        x, left = _constant_like(a, dtype), None
    else:
        return apply_arithmetic(op, a, b)
    mode = MODE.get()
    if (
        (dtype is not FLOAT64 and dtype is not FLOAT32)
        or x is None
        or y is None
        or lead._device is not CPU
        or type(lead._data) is not ndarray
        or (mode is not EAGER and (left or right or mode.tracer is not None))
    ):
        return apply_arithmetic(op, a, b)

    z = op.on_cpu(x, y)
    if type(z) is not ndarray:
        z = np.asarray(z)
    if right is None:
        if left is None:
            return Tensor(z, CPU)
        levels, wanted = left.levels, (True, False)
    elif left is None:
        levels, wanted = right.levels, (False, True)
    else:
        levels, wanted = left.levels, (True, True)
        if right.levels is not levels:
            levels = _union(levels, right.levels)
    borrowed = {id(x): x} if x is a else {id(y): y} if y is b else NOTHING_BORROWED
    record = record_op(op, levels, (left, right), wanted, z, (x, y), NO_ATTRS, CPU, borrowed, True)
    return Tensor(z, CPU, record)


def apply_arithmetic(op: Op, a: Any, b: Any) -> Tensor:
    """``apply``, in float32 if a Python number meets a 16-bit float that cannot hold it.

    Rounded first, as in NumPy, 70000 would be infinite and ``x / 70000`` would be 0.
    """
    for array, number in ((a, b), (b, a)):
        dtype = getattr(array, "dtype", BOOL)
        if isinstance(dtype, np.dtype) and wide(dtype) != dtype and _is_rounded(number, dtype):
            widened = api.cast(array, FLOAT32)
            operands = (widened, b) if array is a else (a, widened)
            return api.cast(apply(op, operands), dtype)
    return apply(op, (a, b))


def _is_rounded(number: Any, dtype: np.dtype) -> bool:
    if type(number) in _NUMBERS:
        with np.errstate(over="ignore"):
            return float(dtype.type(float(number))) != number
    return weak_dtype(number) is not None  # its value is not known yet


def _constant_like(operand: Any, dtype: np.dtype) -> Any:
    """A number or an array as NumPy can use it beside ``dtype``, or None if it needs promotion."""
    kind = type(operand)
    if kind is float or kind is int:
        return dtype.type(operand) if dtype is FLOAT64 or dtype is FLOAT32 else None
    return operand if kind is ndarray and operand.dtype is dtype else None


def _union(a: frozenset[Level], b: frozenset[Level]) -> frozenset[Level]:
    return a if b <= a else a | b


def followers(
    tensors: Sequence[Tensor], floor: int
) -> tuple[frozenset[Level], tuple[Any, ...], Mask]:
    """The levels that are recording these operands, their records, and which need a gradient."""
    parents, wanted = [], []
    levels = NO_LEVELS
    for tensor in tensors:
        record = tensor._record
        following = record and live(record.levels, floor)
        parents.append(record if following else None)
        wanted.append(bool(following))
        if following:
            levels = _union(following, levels)
    return levels, tuple(parents), tuple(wanted)


def _expand(op: Op, tensors: Sequence[Tensor], attrs: Attrs, borrowed: Borrowed) -> Any:
    """Differentiate a composite with no rule of its own through its decomposition."""
    assert op.decomposition is not None
    tracer = MODE.get().tracer
    owned = list(tensors)
    for position, tensor in enumerate(tensors):
        if tracer is not None:
            owned[position] = Tensor(tracer.lift(tensor, borrowed), tensor._device, tensor._record)
        elif id(tensor._data) in borrowed:
            owned[position] = Tensor(ownership.snapshot(tensor._data), tensor._device)
    with np.errstate(all="ignore"):
        return op.decomposition(*owned, **attrs)


def leaked_value() -> TraceError:
    return TraceError.at_user_line(
        "a traced value was used outside its trace, through a global, a closure or another "
        "thread; return it from the traced function, or pass it as an argument"
    )


def _prepare(
    op: Op, operands: Sequence[Any], device: Device | None
) -> tuple[list[Tensor], Device, Borrowed]:
    """The operands as Tensors on one device, and the arrays among them that the caller owns."""
    items = [item if type(item) is Tensor else _plain(item) for item in operands]
    device = device or common_device(op.name, items)
    start = len(items) if op.promote_from is None else op.promote_from
    common = _common_dtype(items[start:], op.floating) if items[start:] else None

    tensors, borrowed = [], {}
    for position, item in enumerate(items):
        dtype = common if position >= start else None
        if type(item) is Tensor:
            if dtype is not None and item._data.dtype != dtype:
                item = api.cast(item, dtype)
            tensors.append(item if item._device is device else item.to(device))
        elif type(item) in _NUMBERS or type(item) is Sym:
            tensors.append(scalar(item, dtype, device))
        else:
            array = device.asarray(item)
            borrowed[id(array)] = array
            tensors.append(Tensor(array, device))
            if dtype is not None and array.dtype != dtype:
                tensors[-1] = apply(REGISTRY["cast"], (array,), {"dtype": dtype}, device)
    return tensors, device, borrowed


def _plain(operand: Any) -> Any:
    if type(operand) in _NUMBERS or type(operand) is Sym:
        return operand
    if isinstance(operand, list | tuple) and any(homes_in(operand)):
        return api.stack(operand)
    return to_array(operand)


def operand(given: Any) -> Any:
    """An op's argument as a Tensor or an array, with a shape and a dtype. Nothing is copied."""
    if type(given) is Tensor or type(given) is ndarray:
        return given
    if type(given) is Sym:
        return scalar(given, None, CPU)
    return to_array(given) if type(given) in _NUMBERS else _plain(given)


def as_tensor(given: Any, device: Device | None = None) -> Tensor:
    """Convert to a Tensor that shares no memory with the caller. A Tensor stays as it is."""
    given = operand(given)
    if type(given) is Tensor:
        return given
    device = device or device_of(given)
    tracer = MODE.get().tracer
    if tracer is None:
        return Tensor(device.asarray(ownership.snapshot(given)), device)
    array = device_of(given).asarray(given)  # watched where it is, as a copy would never change
    return Tensor(tracer.lift(Tensor(array, device), {id(array): array}), device)


def scalar(number: Any, dtype: np.dtype | None, device: Device) -> Tensor:
    """A Python number or a symbolic size as a Tensor of no dimensions."""
    tracer = MODE.get().tracer
    dtype = weak_dtype(number) if dtype is None else dtype
    if type(number) is Sym:
        return apply(REGISTRY["full"], (), {"shape": (), "value": number, "dtype": dtype}, device)
    array = np.asarray(number, dtype)
    return Tensor(device.asarray(array) if tracer is None else tracer.number(array, device), device)


def weak_dtype(item: Any) -> np.dtype | None:
    """The dtype of something that counts as a Python number, or None for anything else."""
    if type(item) is Tensor:
        return item._data.dtype if type(item._data) is Value and item._data.weak else None
    if type(item) is Sym:
        return dtypes.INT64 if item.is_integer else FLOAT64
    return _NUMBERS.get(type(item))


def _common_dtype(items: Sequence[Any], floating: bool) -> np.dtype:
    common = None
    numbers = []
    for item in items:
        number = weak_dtype(item)
        if number is not None:
            numbers.append(number)
        else:
            common = item.dtype if common is None else dtypes.promote(common, item.dtype)
    for number in numbers:
        common = dtypes.promote_weak(common, number)
    assert common is not None
    return dtypes.floating(common) if floating else common


def common_device(name: str, items: Sequence[Any]) -> Device:
    """NumPy arrays, numbers and cpu Tensors of no dimensions go where the others are."""
    found = None
    for item in items:
        if type(item) is Tensor:
            device = item._device
            if device is CPU and not item._data.shape:
                continue
        elif (device := device_of(item)) is CPU:
            continue
        if found is not None and device is not found:
            raise ValueError(
                f"{name}: the operands are on {found.name} and {device.name}; "
                "move one with .to(device)"
            )
        found = device
    return found or CPU
