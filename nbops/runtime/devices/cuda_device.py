"""The ``cuda`` device: CuPy's memory, streams and driver calls."""

import contextlib
import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from nbops.errors import DeviceError, MissingExtra, import_extra
from nbops.runtime.devices.gpu import Address, GpuDevice, Launch, Launcher, TmaDescriptor
from nbops.runtime.devices.gpu_specs import GpuSpec, nearest_spec, require_supported
from nbops.runtime.devices.storage import Array, aligned, in_same_order, is_cupy
from nbops.runtime.profiling import record_launch
from nbops.runtime.toolchain.code import Code, Parameter

_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8  # in CUfunction_attribute
_ALREADY_CURRENT = contextlib.nullcontext()
_TENSOR_MAP_BYTES = 128
_MAP_TYPES = {1: 0, 2: 1}  # CUtensorMapDataType's UINT8 and UINT16: the engine only moves bytes
_MAP_SWIZZLES = {32: 1, 64: 2, 128: 3}  # CUtensorMapSwizzle
_POINTER = struct.Struct("<Q")


def count() -> int:
    """How many GPUs there are; none if CuPy or the driver is missing."""
    try:
        _require_gpu(0)
    except (DeviceError, MissingExtra):
        return 0
    return _cupy().cuda.runtime.getDeviceCount()


def current_index() -> int:
    _require_gpu(0)
    return _cupy().cuda.runtime.getDevice()


@contextlib.contextmanager
def on_stream(stream: Any) -> Iterator[Any]:
    """``with stream``, except that CuPy's own would forget an earlier ``other.use()``."""
    before = _cupy().cuda.get_current_stream()
    try:
        with stream:
            yield stream
    finally:
        before.use()


def _cupy() -> ModuleType:
    return import_extra("cupy", "cu13")


def _require_gpu(index: int) -> None:
    runtime = _cupy().cuda.runtime
    try:
        present = runtime.getDeviceCount()
    except RuntimeError as error:  # CUDARuntimeError, or a CUDA library that does not load
        raise DeviceError(
            f"device 'cuda' needs an NVIDIA GPU and its driver ({error}); "
            "without one use device='cpu', or 'emulator' to check the GPU kernels"
        ) from error
    if index >= present:
        raise DeviceError(f"device 'cuda:{index}' does not exist: there are {present} GPUs")


class CudaDevice(GpuDevice):
    _special_module = "nbops.runtime.devices.cuda_math"
    is_hardware = True

    def __init__(self, index: int) -> None:
        _require_gpu(index)
        super().__init__(f"cuda:{index}")
        self.index = index
        self.xp = _cupy()
        self.math = self.special
        self.spec = _spec(self.xp.cuda.runtime.getDeviceProperties(index))
        self.driver_version = self.xp.cuda.runtime.driverGetVersion()
        self._functions: dict[Code, Any] = {}

    def activate(self) -> contextlib.AbstractContextManager[Any]:
        if self.xp.cuda.runtime.getDevice() == self.index:
            return _ALREADY_CURRENT
        return self.xp.cuda.Device(self.index)

    @contextlib.contextmanager
    def side_stream(self) -> Iterator[None]:
        pool = self.xp.get_default_memory_pool()  # the caller's allocator may serve its stream
        cuda = self.xp.cuda
        with (
            self.activate(),
            cuda.using_allocator(pool.malloc),
            on_stream(cuda.Stream(non_blocking=True)),
        ):
            yield

    def asarray(self, array: Any) -> Array:
        if is_cupy(array) and array.device.id == self.index:
            return aligned(array)
        if not is_cupy(array):
            array = np.asarray(array)
            array = array.view(self.held_as(array.dtype))
        with self.activate():
            if not (array.ndim or is_cupy(array)):
                return self.math.full((), array, array.dtype)
            return in_same_order(self._from_peer if is_cupy(array) else self.xp.asarray, array)

    def _from_peer(self, array: Array) -> Array:
        """CuPy's own copy between GPUs waits for neither one's current stream."""
        cuda, moved = self.xp.cuda, self.xp.empty(array.shape, array.dtype)
        with array.device:
            dense = aligned(array).astype(array.dtype, "C", copy=False)
            theirs = cuda.get_current_stream()
            ready = theirs.record()
        ours = cuda.get_current_stream()
        ours.wait_event(ready)
        moved.data.copy_from_device_async(dense.data, moved.nbytes, ours)
        copied = ours.record()
        with array.device:
            theirs.wait_event(copied)  # before the source's memory is used again
        return moved

    def synchronize(self) -> None:
        self.xp.cuda.get_current_stream(self.index).synchronize()

    def prepare(self, launch: Launch) -> Launcher:
        function = self._load(launch.code)
        arguments = _PackedArguments(launch)
        grid, block = ((*sizes, 1, 1)[:3] for sizes in (launch.grid, launch.block))
        fixed = function.ptr, *grid, *block, launch.shared_bytes
        launch_kernel = self.xp.cuda.driver.launchKernel
        current_stream = self.xp.cuda.get_current_stream
        lock = threading.Lock()  # the driver reads the arguments with the GIL released

        def run(arrays: Sequence[Array]) -> None:
            _bind_context(self.xp, self.index)
            with lock:
                arguments.point_at(arrays)
                launch_kernel(*fixed, current_stream(self.index).ptr, arguments.table, 0)
            record_launch(launch.code.name, self.name, launch.code)

        return run

    def _load(self, code: Code) -> Any:
        if code not in self._functions:
            module = self.xp.cuda.function.Module()
            with self.activate():
                module.load(code.cubin)
                function = module.get_function(code.name)
                # More than 48 KB needs this opt-in. It is a limit, and reserves nothing.
                most = self.spec.shared_per_block - code.resources.static_shared_bytes
                self.xp.cuda.driver.funcSetAttribute(
                    function.ptr, _MAX_DYNAMIC_SHARED_SIZE_BYTES, most
                )
            self._functions[code] = function
        return self._functions[code]


_bound = threading.local()


def _bind_context(cupy: ModuleType, index: int) -> None:
    """A driver call needs a current context, which a new thread lacks until it sets its device."""
    if not vars(_bound):
        cupy.cuda.runtime.setDevice(index)
        _bound.done = True


def _spec(properties: dict[str, Any]) -> GpuSpec:
    name, sms = properties["name"].decode(), properties["multiProcessorCount"]
    capability = 10 * properties["major"] + properties["minor"]
    require_supported(capability, name)
    like = nearest_spec(capability, name)
    return replace(
        like,
        name=name,
        capability=capability,
        sms=sms,
        shared_per_block=properties["sharedMemPerBlockOptin"],
        threads_per_sm=properties["maxThreadsPerMultiProcessor"],
        l2_bytes=properties["l2CacheSize"],
        tensor_flops=like.tensor_flops * sms / like.sms,
        float32_flops=like.float32_flops * sms / like.sms,
        float64_flops=like.float64_flops * sms / like.sms,
    )


class _PackedArguments:
    """cuLaunchKernel's table of pointers to arguments. A call rewrites only the addresses."""

    def __init__(self, launch: Launch) -> None:
        parameters = launch.code.parameters
        starts = np.cumsum([0] + [max(parameter.size, 8) for parameter in parameters]).tolist()
        self._memory = ctypes.create_string_buffer(starts.pop() or 1)
        self._addresses: list[tuple[int, int]] = []
        self._maps: list[tuple[int, TmaDescriptor]] = []
        for start, parameter, argument in zip(starts, parameters, launch.arguments, strict=True):
            if isinstance(argument, Address):
                self._addresses.append((start, argument.position))
            elif isinstance(argument, TmaDescriptor):
                self._maps.append((start, argument))
            else:
                struct.pack_into(
                    f"{parameter.size}s", self._memory, start, _bytes(argument, parameter)
                )
        base = ctypes.addressof(self._memory)
        self._pointers = (ctypes.c_void_p * len(starts))(*(base + start for start in starts))
        self.table = ctypes.addressof(self._pointers)

    def point_at(self, arrays: Sequence[Array]) -> None:
        for start, index in self._addresses:
            _POINTER.pack_into(self._memory, start, arrays[index].data.ptr)
        for start, tensor_map in self._maps:
            array = arrays[tensor_map.array.position]
            encoded = _encode(tensor_map, array.data.ptr, array.itemsize)
            struct.pack_into(f"{_TENSOR_MAP_BYTES}s", self._memory, start, encoded)


def _bytes(scalar: Any, parameter: Parameter) -> bytes:
    if isinstance(scalar, float | np.floating):
        return np.array(scalar, f"f{parameter.size}").tobytes()
    return (int(scalar) % 256**parameter.size).to_bytes(parameter.size, "little")


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


@functools.lru_cache(4096)
def _encode(tensor_map: TmaDescriptor, address: int, itemsize: int) -> bytes:
    """The driver's encoders, which CuPy lacks and cuda.bindings gives a misaligned buffer."""
    rank = len(tensor_map.shape)
    longs, words = ctypes.c_uint64 * rank, ctypes.c_uint32 * rank
    memory = ctypes.create_string_buffer(2 * _TENSOR_MAP_BYTES)
    start = -ctypes.addressof(memory) % _TENSOR_MAP_BYTES
    if pixels := tensor_map.pixels:
        encode, corner = _driver().cuTensorMapEncodeIm2col, ctypes.c_int * 2
        box = [corner(*pixels.lower), corner(*pixels.upper), *tensor_map.box]
        steps = words(1, *pixels.steps, 1)
    else:
        encode = _driver().cuTensorMapEncodeTiled
        box, steps = [words(*tensor_map.box)], words(*[1] * rank)
    status = encode(
        ctypes.byref(memory, start),
        _MAP_TYPES[itemsize],
        rank,
        ctypes.c_void_p(address),
        longs(*tensor_map.shape),
        longs(*tensor_map.strides),
        *box,
        steps,
        0,  # no interleave
        _MAP_SWIZZLES[tensor_map.swizzle],
        2,  # fetch into L2 by 128 bytes
        0,  # zeros past the edges
    )
    if status:
        raise DeviceError(
            f"the driver refused a tensor map of {tensor_map.array.name}: error {status}"
        )
    return memory.raw[start : start + _TENSOR_MAP_BYTES]
