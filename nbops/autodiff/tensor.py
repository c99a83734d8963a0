"""``Tensor``: an array with NumPy's operators, whose ops can be differentiated and traced."""

import importlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbops.autodiff import ownership
from nbops.autodiff.state import MODE, NO_LEVELS, USER, Level, live
from nbops.autodiff.tape import Leaf, Record
from nbops.dtypes import as_dtype, is_float
from nbops.ir import Program, TraceError, Value
from nbops.ir.dims import Dim, Shape, Sym
from nbops.ir.execution import to_array
from nbops.ir.values import describe, is_dynamic
from nbops.runtime.devices import CPU, Array, Device, device_of, get_device, is_cupy
from nbops.runtime.devices.storage import read_only


class _Catalogue:
    """The functions behind Tensor's methods, by name. ``nbops.ops`` fills this in as it loads.

    It is the one way up from this package: ``x + y`` calls ``ops.add``, which is made of Tensors.
    """

    def __getattr__(self, name: str) -> Callable[..., Any]:
        importlib.import_module("nbops.ops")
        return object.__getattribute__(self, name)


api = _Catalogue()
_Method = Callable[..., "Tensor"]


def _method(name: str) -> _Method:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> "Tensor":
        return getattr(api, name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"See ``nbops.ops.{name}``."
    return method


def _numpy_method(name: str) -> Callable[..., Any]:
    def method(self: "Tensor", *args: Any, **kwargs: Any) -> Any:
        return getattr(np, name)(self, *args, **kwargs)

    method.__name__ = name
    method.__doc__ = f"See ``numpy.{name}``."
    return method


def _operators(name: str) -> tuple[_Method, _Method, _Method]:
    """An operator, its reflection and its in-place form."""

    def forward(self: "Tensor", other: Any) -> "Tensor":
        return getattr(api, name)(self, other)

    def reflected(self: "Tensor", other: Any) -> "Tensor":
        return getattr(api, name)(other, self)

    def in_place(self: "Tensor", other: Any) -> "Tensor":
        return api.write(self, getattr(api, name)(self, other))

    return forward, reflected, in_place


def _equality(name: str) -> Callable[..., Any]:
    def method(self: "Tensor", other: Any) -> Any:
        if is_dynamic(other) or isinstance(other, int | Sym | list | tuple):
            return getattr(api, name)(self, other)
        return NotImplemented

    return method


class Tensor:
    """An array on a device, with its place on the tape. Make one with ``nbops.tensor``.

    Its memory is never written to: ``+=`` and item assignment give a new array to this Tensor and
    to any that it is a view of, and leave its own views and the tape with the old one.
    """

    __slots__ = ("__weakref__", "_data", "_device", "_origin", "_record", "_views")

    def __init__(self, data: Array | Value, device: Device, record: Record | None = None) -> None:
        self._data: Any = data
        self._device = device
        self._record: Any = record
        self._origin: Any = None  # this and the next belong to ``views``
        self._views: Any = None

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def dtype(self) -> np.dtype:
        return self._data.dtype

    @property
    def ndim(self) -> int:
        return len(self._data.shape)

    @property
    def size(self) -> Dim:
        return math.prod(self._data.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> Dim:
        return self.size * self.itemsize

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def T(self) -> "Tensor":
        return api.transpose(self)

    @property
    def mT(self) -> "Tensor":
        return api.swapaxes(self, -1, -2)

    # Gradients

    @property
    def requires_grad(self) -> bool:
        return self._record is not None and bool(live(self._record.levels, 0))

    @requires_grad.setter
    def requires_grad(self, required: bool) -> None:
        if required == self.requires_grad:
            return
        if self.requires_grad and type(self._record) is not Leaf:
            raise ValueError("requires_grad of a computed Tensor cannot be changed; use detach()")
        if required and not is_float(self.dtype):
            raise TypeError(f"only floating-point Tensors have gradients, got {self.dtype}")
        self._record = Leaf(self, self._device) if required else None

    @property
    def grad(self) -> "Tensor | None":
        """The sum of the gradients from ``backward()``, for a Tensor made with requires_grad."""
        return self._record.grad if type(self._record) is Leaf else None

    @grad.setter
    def grad(self, gradient: Any) -> None:
        if gradient is not None:
            if type(self._record) is not Leaf:
                raise ValueError("only a Tensor made with requires_grad=True holds a gradient")
            if not isinstance(gradient, Tensor) or gradient.dtype != self.dtype:
                gradient = tensor(gradient, self.dtype, self._device)
            if gradient.shape != self.shape:
                raise ValueError(f"grad should have shape {self.shape}, got {gradient.shape}")
        if type(self._record) is Leaf:
            self._record.grad = gradient

    def backward(
        self, grad: Any = None, create_graph: bool = False, *, retain_graph: bool = False
    ) -> None:
        """Add this Tensor's gradient to ``.grad`` of every Tensor that requires one.

        ``create_graph`` makes those gradients differentiable. The arrays on the tape are freed,
        unless it or ``retain_graph`` is set.
        """
        api.backward(self, grad, create_graph, retain_graph or create_graph)

    def detach(self) -> "Tensor":
        """The same values, through which no gradient flows."""
        if MODE.get().tracer is not None:
            return api.stop_gradient(self)
        return Tensor(self._data, self._device)

    def _levels(self) -> frozenset[Level]:
        """The levels of differentiation that are recording the ops on this Tensor now."""
        if self._record is None:
            return NO_LEVELS
        return live(self._record.levels, MODE.get().floor)

    def _nbops_replay(self, program: Program, arguments: Sequence[Any]) -> list["Tensor"]:
        return api.replay(program, arguments)

    # Leaving nbops

    def _concrete(self, use: str) -> Array:
        if isinstance(self._data, Value) or MODE.get().tracer is not None:
            raise TraceError.at_user_line(
                f"{use} needs the contents of a traced value, {describe(self)}, which are not "
                "known until the program runs; choose with ops.where, and compute with nbops.ops"
            )
        return self._data

    def _unfollowed(self, use: str, allow: frozenset[Level] = NO_LEVELS) -> Array:
        array = self._concrete(use)
        if self._levels() - allow:
            raise TraceError.at_user_line(
                f"{use} would lose the gradient of this Tensor; compute with nbops.ops, give the "
                "step a gradient with nbops.define_op, or call detach() if none is wanted"
            )
        return array

    def _nbops_array(self) -> Array:
        return read_only(self._unfollowed("a raw kernel launch"))

    def _nbops_wrap(self, array: Array) -> "Tensor":
        return Tensor(self._device.asarray(array), self._device)

    def numpy(self) -> np.ndarray:
        """The values as a read-only NumPy array."""
        array = self._unfollowed("numpy()", allow=frozenset([USER]))
        return read_only(self._device.to_numpy(array))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        use = "conversion to a NumPy array (to join Tensors, use numpy.stack for numpy.array)"
        array = self._device.to_numpy(self._unfollowed(use))
        return np.array(read_only(array), dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return ownership.copy(self._unfollowed("export through DLPack")).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self._concrete("export through DLPack").__dlpack_device__()

    def item(self) -> Any:
        return self.numpy().item()

    def tolist(self) -> Any:
        return self.numpy().tolist()

    def tobytes(self) -> bytes:
        return self.numpy().tobytes()

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._concrete("round()").item(), digits)

    def __float__(self) -> float:
        return float(self._unfollowed("float()", allow=frozenset([USER])).item())

    def __int__(self) -> int:
        return int(self._concrete("int()").item())

    def __index__(self) -> int:
        return operator.index(self._device.to_numpy(self._concrete("use as a Python integer")))

    def __bool__(self) -> bool:
        return bool(self._concrete("a Python branch (if, while, and, or, not)"))

    def __format__(self, spec: str) -> str:
        if not spec or isinstance(self._data, Value):
            return repr(self)
        return format(self._data.item(), spec)

    def __repr__(self) -> str:
        if isinstance(self._data, Value):
            return f"tensor(<traced {describe(self)}>)"
        values = np.array2string(self._device.to_numpy(self._data), separator=", ", prefix=" " * 7)
        place = "" if self._device is CPU else f", device={self.device!r}"
        followed = ", requires_grad=True" if self.requires_grad else ""
        return f"tensor({values}, dtype={self.dtype}{place}{followed})"

    def __reduce__(self) -> tuple[Any, ...]:
        return tensor, (self.numpy(), None, self.device, self.requires_grad)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return api.numpy_ufunc(ufunc, method, args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return api.numpy_function(function, args, kwargs)

    # Assignment

    def _alias(self) -> "Tensor":
        """The same in a new object, so that ``+=`` on one does not reach the other."""
        tracer = MODE.get().tracer
        data = self._data if tracer is None else tracer.lift(self)
        return Tensor(data, self._device, self._record)

    def _fitted(self, result: "Tensor") -> "Tensor":
        """``result`` as this Tensor can hold it."""
        if result.shape != self.shape:
            raise ValueError(f"cannot store shape {result.shape} in a Tensor of {self.shape}")
        if result.dtype != self.dtype:
            if is_float(result.dtype) and not is_float(self.dtype):
                raise TypeError(f"cannot store {result.dtype} in a Tensor of {self.dtype}")
            result = api.cast(result, self.dtype)
        if result._device is not self._device:
            raise ValueError(f"cannot store a {result.device} result in a {self.device} Tensor")
        return result

    def _become(self, result: "Tensor") -> "Tensor":
        """Change this Tensor alone, which is then no view."""
        result = self._fitted(result)
        self._data, self._origin = result._data, None
        if result._levels() or self._levels():  # under no_grad it keeps its place on the tape
            self._record = result._record
        return self

    def __setitem__(self, index: Any, value: Any) -> None:
        api.set_items(self, index, value)

    # NumPy's methods and operators

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a Tensor of no dimensions has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return api.rows(self)

    def __getitem__(self, index: Any) -> "Tensor":
        return api.getitem(self, index)

    def reshape(self, *shape: Any) -> "Tensor":
        return api.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> "Tensor":
        return api.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def copy(self) -> "Tensor":
        return api.copy(self, "C")

    def flatten(self) -> "Tensor":
        return self.ravel().copy()

    def to(self, device: str | Device) -> "Tensor":
        """The Tensor on another device. Gradients flow back."""
        return api.to_device(self, device)

    def __neg__(self) -> "Tensor":
        return api.negative(self)

    def __pos__(self) -> "Tensor":
        return api.copy(self)

    __add__, __radd__, __iadd__ = _operators("add")
    __sub__, __rsub__, __isub__ = _operators("subtract")
    __mul__, __rmul__, __imul__ = _operators("multiply")
    __truediv__, __rtruediv__, __itruediv__ = _operators("divide")
    __floordiv__, __rfloordiv__, __ifloordiv__ = _operators("floor_divide")
    __mod__, __rmod__, __imod__ = _operators("remainder")
    __pow__, __rpow__, __ipow__ = _operators("pow")
    __matmul__, __rmatmul__, __imatmul__ = _operators("matmul")
    __and__, __rand__, __iand__ = _operators("bitwise_and")
    __or__, __ror__, __ior__ = _operators("bitwise_or")
    __xor__, __rxor__, __ixor__ = _operators("bitwise_xor")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _equality("equal"), _equality("not_equal")
    __hash__ = object.__hash__
    __abs__, __invert__ = _method("abs"), _method("invert")

    astype, clip, dot = _method("cast"), _method("clip"), _method("dot")
    sum, prod, cumsum = _method("sum"), _method("prod"), _method("cumsum")
    mean, var, std = _method("mean"), _method("var"), _method("std")
    max, min, any, all = _method("max"), _method("min"), _method("any"), _method("all")
    argmax, argmin = _method("argmax"), _method("argmin")
    squeeze, swapaxes = _method("squeeze"), _method("swapaxes")
    ravel, cumprod = _method("ravel"), _method("cumprod")
    round, repeat, take = _numpy_method("round"), _numpy_method("repeat"), _numpy_method("take")
    trace, diagonal = _numpy_method("trace"), _numpy_method("diagonal")
    argsort, nonzero = _numpy_method("argsort"), _numpy_method("nonzero")
    conj, real = _numpy_method("conjugate"), property(_numpy_method("real"))


def tensor(
    data: Any, dtype: Any = None, device: str | Device | None = None, requires_grad: bool = False
) -> Tensor:
    """A Tensor with a copy of ``data``, on ``device`` or where the data is."""
    if isinstance(data, list | tuple) and any(home is not CPU for home in homes_in(data)):
        data = api.stack(data)
    if isinstance(data, Tensor):
        # Under grad or trace, dropping the gradient here would be a silent loss.
        followed = data._levels() - {USER} or MODE.get().tracer is not None
        made = api.copy(data) if followed and not requires_grad else data.detach()
        made = made if dtype is None else made.astype(dtype)
        made = made if device is None else made.to(device)
    else:
        array = to_array(data)
        target = device_of(array) if device is None else get_device(device)
        array = ownership.copy(array) if dtype is None else _converted(array, as_dtype(dtype))
        array, tracer = target.asarray(array), MODE.get().tracer
        made = Tensor(array if tracer is None else tracer.constant(array, target), target)
    if requires_grad:
        made.requires_grad = True
    return made


def homes_in(nest: Sequence[Any]) -> Iterator[Device]:
    """The device of each Tensor and each GPU array in nested lists."""
    for item in nest:
        if isinstance(item, list | tuple):
            yield from homes_in(item)
        elif type(item) is Tensor:
            yield item._device
        elif type(item) not in (int, float) and is_cupy(item):
            yield device_of(item)


def _converted(array: Array, dtype: np.dtype) -> Array:
    home = device_of(array)
    with home.activate():
        return home.math.astype(home.asarray(array), dtype)
