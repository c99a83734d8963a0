"""Other libraries' arrays as NumPy or CuPy views, and the way back. Nothing is copied."""

import contextlib
import functools
import sys
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbops.dtypes import FLOAT8S, TABLE, as_dtype, is_bfloat16, is_float8, name_of
from nbops.errors import import_extra
from nbops.runtime.devices import CPU, Array, Device, device_of, get_device, is_cupy
from nbops.runtime.devices.base import ACTIVE_EMULATOR

__all__ = ["empty_like"]

_DLPACK_HOST = (1, 3)  # kDLCPU, kDLCUDAHost
_DLPACK_CUDA = (2, 13)  # kDLCUDA, kDLCUDAManaged
_PROTOCOLS = ("__dlpack__", "_nbops_array", "__cuda_array_interface__")

#: A byte for ``empty_like`` to fill with, by which a check finds what nothing wrote.
FILL_BYTE: ContextVar[int | None] = ContextVar("fill_byte", default=None)


def is_array(x: Any) -> bool:
    """Whether ``as_array`` takes it as more than a number."""
    return not isinstance(x, type | np.generic) and any(hasattr(x, name) for name in _PROTOCOLS)


def as_array(x: Any, name: str) -> Array:
    """``x`` as a NumPy or CuPy array on the same memory. Errors call it ``name``."""
    if type(x) is np.ndarray or is_cupy(x):
        return x
    if hasattr(x, "_nbops_array"):
        return x._nbops_array()
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass {name}.filled()")
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    if _is_torch(x):
        return _from_torch(x, name)
    if hasattr(x, "__dlpack__"):
        return _from_dlpack(x, name)
    if hasattr(x, "__cuda_array_interface__"):  # Numba's device arrays
        return import_extra("cupy", "cu13").asarray(x)
    raise TypeError(f"{name} must be a NumPy, CuPy or DLPack array, got {type(x).__name__}")


def as_kind_of(given: Any, array: Array) -> Any:
    """``array`` as the kind of array that ``given`` is.

    A DLPack producer that names no ``from_dlpack`` of its own gets the NumPy or CuPy array.
    """
    if isinstance(given, np.ndarray | np.generic) or is_cupy(given):
        return array
    if hasattr(given, "_nbops_wrap"):
        return given._nbops_wrap(array)
    if _is_torch(given):
        return _to_torch(array)
    if hasattr(given, "__array_namespace__"):
        return given.__array_namespace__().from_dlpack(array)
    return array


def home_of(given: Any, array: Array) -> Device:
    """The device of ``given``, whose view is ``array``. A Tensor may live on the emulator."""
    return get_device(given.device) if hasattr(given, "_nbops_array") else device_of(array)


def has_own_stream(given: Any) -> bool:
    return _is_torch(given) and given.is_cuda


def stream_of(given: Any) -> contextlib.AbstractContextManager[Any]:
    """Make CuPy work on the stream, and with the allocator, of the library of ``given``."""
    if not has_own_stream(given):
        return contextlib.nullcontext()
    from nbops.runtime.devices.cuda_device import on_stream

    cupy = import_extra("cupy", "cu13")
    with contextlib.ExitStack() as entered:
        entered.enter_context(cupy.cuda.Device(given.device.index))
        stream = sys.modules["torch"].cuda.current_stream(given.device)
        entered.enter_context(on_stream(cupy.cuda.Stream.from_external(stream)))
        allocate = functools.partial(_allocate_with_torch, cupy, given.device)
        entered.enter_context(cupy.cuda.using_allocator(allocate))
        return entered.pop_all()


def _allocate_with_torch(cupy: Any, device: Any, size: int) -> Any:
    """Only its own allocator keeps memory alive for a graph that PyTorch is capturing."""
    torch = sys.modules["torch"]
    owner = torch.empty(size, dtype=torch.uint8, device=device)
    memory = cupy.cuda.UnownedMemory(owner.data_ptr(), size, owner, device.index)
    return cupy.cuda.MemoryPointer(memory, 0)


def empty_like(x: Any, dtype: Any = None, *, shape: tuple[int, ...] | None = None) -> Any:
    """An unfilled, C-contiguous array of the same kind as ``x``, on its device."""
    array = as_array(x, "x")
    device = home_of(x, array)
    if device is CPU:
        device = ACTIVE_EMULATOR.get() or CPU
    shape = array.shape if shape is None else shape
    with stream_of(x), device.activate():
        made = device.empty(shape, array.dtype if dtype is None else dtype)
        if (byte := FILL_BYTE.get()) is not None:
            made.reshape(-1).view(np.uint8).fill(byte)
        return as_kind_of(x, made)


def _is_torch(x: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.Tensor)


def _from_dlpack(x: Any, name: str) -> Array:
    kind, index = x.__dlpack_device__()
    if kind in _DLPACK_HOST:
        return np.from_dlpack(x)
    if kind not in _DLPACK_CUDA:
        raise ValueError(f"{name} must be on a CPU or a CUDA GPU, got DLPack device type {kind}")
    cupy = import_extra("cupy", "cu13")
    with cupy.cuda.Device(index):
        return cupy.from_dlpack(x)  # names its current stream, which the producer makes wait


def _from_torch(tensor: Any, name: str) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} requires a gradient, which a raw kernel would lose; pass {name}.detach()"
        )
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.layout != torch.strided:
        raise ValueError(
            f"{name} must be a dense tensor on a CPU or a CUDA GPU, "
            f"got {tensor.layout} on {tensor.device}"
        )
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype == torch.bfloat16:  # NumPy's DLPack cannot name it
        return _from_torch(tensor.view(torch.int16), name).view(as_dtype("bfloat16"))
    if (float8 := name_of(tensor.dtype)) in FLOAT8S:
        bits = _from_torch(tensor.view(torch.uint8), name)
        return bits.view(device_of(bits).held_as(TABLE[float8].dtype))
    return tensor.numpy() if tensor.is_cpu else _from_dlpack(tensor, name)


def _to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if is_bfloat16(array.dtype):
        return _to_torch(array.view(np.int16)).view(torch.bfloat16)
    if is_float8(array.dtype):
        return _to_torch(array.view(np.uint8)).view(getattr(torch, name_of(array.dtype)))
    if not is_cupy(array):
        return torch.from_numpy(array)
    with array.device:
        return torch.from_dlpack(array)  # names torch's current stream, which CuPy makes wait
