"""The CUDA driver's calls that Numba makes, on host memory. All work is done at once, in order."""

import ctypes
import itertools
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from nbops.emulation.libraries import Kernel, Library
from nbops.emulator.execution import limits
from nbops.emulator.memory.allocations import Allocations, poisoned_bytes
from nbops.emulator.memory.global_memory import bytes_at
from nbops.errors import DeviceError, import_extra
from nbops.runtime.devices.gpu_specs import REGISTERS_PER_SM, GpuSpec

cuda = import_extra("cuda.bindings.driver", "cu13")

MEMORY_BYTES = 16 << 30
CONTEXT = cuda.CUcontext(0xC0)
_ALWAYS_FITS = 1 << 20  # so that a small allocation need not add up all the others
_VERSION = 13000
_STREAM_CALLBACK = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int, ctypes.c_void_p)
_RESULT = cuda.CUresult


class DriverError(Exception):
    """A call fails as the real one would, with this status."""


class Driver:
    """Each ``cu`` method returns what cuda.bindings does after the status, or raises."""

    def __init__(self, spec: GpuSpec, reaches_host: bool) -> None:
        self.spec, self.memory = spec, Allocations(tracks_writes=True)
        self.lock = threading.RLock()
        self._reaches_host = reaches_host
        self._handles: dict[int, Any] = {}
        self._next_handle = itertools.count(0x1000, 0x10)
        self._thread = threading.local()
        self._process: int | None = None

    def call(self, name: str) -> Callable[..., tuple[Any, ...]]:
        def answer(*arguments: Any) -> tuple[Any, ...]:
            if (method := getattr(self, name, None)) is None:
                raise DeviceError(f"the emulated GPU lacks the driver call {name}")
            if self._process not in (None, os.getpid()):  # a forked child cannot use CUDA
                return (_RESULT.CUDA_ERROR_NOT_INITIALIZED,)
            try:
                with self.lock:
                    result = method(*arguments)
            except DriverError as error:
                return error.args
            return _RESULT.CUDA_SUCCESS, *(result if isinstance(result, tuple) else [result])

        answer.__name__ = name
        return answer

    def handle_for(self, thing: Any) -> int:
        self._handles[handle := next(self._next_handle)] = thing
        return handle

    def _lookup(self, handle: Any) -> Any:
        if int(handle) not in self._handles:
            raise DriverError(_RESULT.CUDA_ERROR_INVALID_HANDLE)
        return self._handles[int(handle)]

    def _destroy(self, handle: Any) -> None:
        self._handles.pop(int(handle), None)

    def _nothing_to_do(self, *_: Any) -> None:
        pass

    cuStreamDestroy = cuEventDestroy = cuLibraryUnload = _destroy
    cuCtxSynchronize = cuStreamSynchronize = cuStreamQuery = cuStreamWaitEvent = _nothing_to_do
    cuEventQuery = cuEventSynchronize = cuProfilerStart = cuProfilerStop = _nothing_to_do
    cuDevicePrimaryCtxRelease = cuDevicePrimaryCtxReset = cuKernelSetCacheConfig = _nothing_to_do

    # ---- The device and its context

    def cuInit(self, flags: int) -> None:
        self._process = os.getpid()

    def cuDriverGetVersion(self) -> int:
        return _VERSION

    def cuDeviceGetCount(self) -> int:
        return 1

    def cuDeviceGetAttribute(self, attribute: Any, device: Any) -> int:
        name = attribute.name.removeprefix("CU_DEVICE_ATTRIBUTE_")
        if (value := _attributes(self.spec).get(name)) is None:
            raise DeviceError(
                f"the emulated GPU lacks the attribute {name} of cuDeviceGetAttribute"
            )
        return value

    @property
    def _contexts(self) -> list[Any]:
        return vars(self._thread).setdefault("contexts", [])

    def cuCtxGetCurrent(self) -> Any:
        return self._contexts[-1] if self._contexts else cuda.CUcontext(0)

    def cuCtxSetCurrent(self, context: Any) -> None:
        self._contexts[-1:] = [context]

    def cuCtxPushCurrent(self, context: Any) -> None:
        self._contexts.append(context)

    def cuCtxPopCurrent(self) -> Any:
        if not self._contexts:
            raise DriverError(_RESULT.CUDA_ERROR_INVALID_CONTEXT)
        return self._contexts.pop()

    def cuCtxGetDevice(self) -> int:
        return 0

    # ---- Memory

    def view(self, address: Any, size: int) -> np.ndarray:
        """Bytes that the GPU can reach."""
        address = int(address or 0)
        if not size or (self._reaches_host and self.memory.holding(address) is None):
            return bytes_at(address, size)
        return self.memory.view(address, size)

    def cuMemGetInfo(self) -> tuple[int, int]:
        return MEMORY_BYTES - sum(block.size for block in self.memory.blocks()), MEMORY_BYTES

    def _require_room(self, size: int) -> None:
        if size > _ALWAYS_FITS and size > self.cuMemGetInfo()[0]:
            raise DriverError(_RESULT.CUDA_ERROR_OUT_OF_MEMORY)

    def cuMemAlloc(self, size: int) -> Any:
        self._require_room(size)
        return cuda.CUdeviceptr(self.memory.allocate(size))

    def cuMemHostAlloc(self, size: int, flags: int) -> int:
        self._require_room(size)
        return self.memory.register(poisoned_bytes(max(size, 1)))

    def cuMemAllocManaged(self, size: int, flags: int) -> Any:
        return cuda.CUdeviceptr(self.cuMemHostAlloc(size, flags))

    def cuMemHostRegister(self, address: int, size: int, flags: int) -> None:
        if self.memory.holding(address) is not None:
            raise DriverError(_RESULT.CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED)
        self.memory.register(bytes_at(address, size))

    def cuMemFree(self, address: Any) -> None:
        self.memory.free(int(address))

    cuMemFreeHost = cuMemHostUnregister = cuMemFree

    def cuMemHostGetDevicePointer(self, address: Any, flags: int) -> Any:
        return cuda.CUdeviceptr(int(address))

    def cuMemGetAddressRange(self, address: Any) -> tuple[Any, int]:
        if (block := self.memory.holding(int(address))) is None:
            raise DriverError(_RESULT.CUDA_ERROR_NOT_FOUND)
        return cuda.CUdeviceptr(block.ctypes.data), block.size

    def cuMemcpyHtoD(self, target: Any, source: Any, size: int, stream: Any = 0) -> None:
        self.view(target, size)[:] = bytes_at(int(source), size)
        self.memory.note_write(int(target or 0), size)

    def cuMemcpyDtoH(self, target: Any, source: Any, size: int, stream: Any = 0) -> None:
        bytes_at(int(target), size)[:] = self.view(source, size)

    def cuMemcpyDtoD(self, target: Any, source: Any, size: int, stream: Any = 0) -> None:
        self.view(target, size)[:] = self.view(source, size)
        self.memory.note_write(int(target or 0), size, int(source or 0))

    def cuMemsetD8(self, target: Any, byte: int, size: int, stream: Any = 0) -> None:
        self.view(target, size).fill(byte & 0xFF)
        self.memory.note_write(int(target or 0), size)

    cuMemcpyHtoDAsync, cuMemcpyDtoHAsync = cuMemcpyHtoD, cuMemcpyDtoH
    cuMemcpyDtoDAsync, cuMemsetD8Async = cuMemcpyDtoD, cuMemsetD8

    # ---- Streams and events

    def cuStreamCreate(self, flags: int) -> Any:
        return cuda.CUstream(self.handle_for("a stream"))

    def cuStreamAddCallback(self, stream: Any, callback: Any, data: int, flags: int) -> None:
        _STREAM_CALLBACK(int(callback))(int(stream), 0, data)

    def cuEventCreate(self, flags: int) -> Any:
        return cuda.CUevent(self.handle_for([]))

    def cuEventRecord(self, event: Any, stream: Any) -> None:
        self._lookup(event)[:] = [time.perf_counter()]

    def cuEventElapsedTime(self, start: Any, end: Any) -> float:
        """The host's milliseconds, which say nothing of a GPU."""
        if not (self._lookup(start) and self._lookup(end)):
            raise DriverError(_RESULT.CUDA_ERROR_INVALID_HANDLE)
        return 1e3 * (self._lookup(end)[0] - self._lookup(start)[0])

    # ---- Code

    def cuLibraryGetGlobal(self, handle: Any, name: bytes) -> tuple[Any, int]:
        library: Library = self._lookup(handle)
        if name.decode() not in library.module.variables.declared:
            raise DriverError(_RESULT.CUDA_ERROR_NOT_FOUND)
        data = library.module.variables[name.decode()]
        return cuda.CUdeviceptr(self.memory.register(data)), data.size

    def cuKernelSetAttribute(self, attribute: Any, value: int, handle: Any, device: Any) -> None:
        function = self._lookup(handle).function
        if attribute.name.endswith("MAX_DYNAMIC_SHARED_SIZE_BYTES"):
            if not 0 <= value <= self.spec.shared_per_block - function.static_shared_bytes:
                raise DriverError(_RESULT.CUDA_ERROR_INVALID_VALUE)
            function.max_dynamic_shared_bytes = value
        elif not attribute.name.endswith("PREFERRED_SHARED_MEMORY_CARVEOUT"):
            raise DeviceError(f"the emulated GPU cannot set {attribute.name}")

    def cuFuncSetAttribute(self, handle: Any, attribute: Any, value: int) -> None:
        self.cuKernelSetAttribute(attribute, value, handle, 0)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(
        self, handle: Any, threads: int, shared_bytes: int, flags: int = 0
    ) -> int:
        kernel: Kernel = self._lookup(handle)
        return kernel.blocks_per_sm(threads, shared_bytes)

    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags = (
        cuOccupancyMaxActiveBlocksPerMultiprocessor
    )


def _attributes(spec: GpuSpec) -> dict[str, int]:
    """Those of the table's GPU of this architecture."""
    present = ["CAN_MAP_HOST_MEMORY", "COOPERATIVE_LAUNCH", "MANAGED_MEMORY", "UNIFIED_ADDRESSING"]
    present += ["CONCURRENT_KERNELS", "CONCURRENT_MANAGED_ACCESS", "ASYNC_ENGINE_COUNT"]
    absent = ["KERNEL_EXEC_TIMEOUT", "TCC_DRIVER", "INTEGRATED", "ECC_ENABLED", "COMPUTE_MODE"]
    absent += ["MULTI_GPU_BOARD", "PCI_DOMAIN_ID", "PCI_BUS_ID", "PCI_DEVICE_ID"]
    return {
        **dict.fromkeys(present, 1),
        **dict.fromkeys(absent, 0),
        **{
            f"MAX_BLOCK_DIM_{axis}": most
            for axis, most in zip("XYZ", limits.MAX_BLOCK, strict=True)
        },
        **{f"MAX_GRID_DIM_{axis}": most for axis, most in zip("XYZ", limits.MAX_GRID, strict=True)},
        "COMPUTE_CAPABILITY_MAJOR": spec.capability // 10,
        "COMPUTE_CAPABILITY_MINOR": spec.capability % 10,
        "MULTIPROCESSOR_COUNT": spec.sms,
        "WARP_SIZE": 32,
        "CLOCK_RATE": round(spec.clock / 1e3),
        "MAX_THREADS_PER_BLOCK": limits.MAX_THREADS,
        "MAX_THREADS_PER_MULTIPROCESSOR": spec.threads_per_sm,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": spec.blocks_per_sm(1, 1, 0),
        "MAX_REGISTERS_PER_BLOCK": REGISTERS_PER_SM,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": REGISTERS_PER_SM,
        "MAX_SHARED_MEMORY_PER_BLOCK": limits.STATIC_SHARED_BYTES,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": spec.shared_per_block,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": spec.shared_per_block
        + 1024 * (spec.capability >= 80),
        "TOTAL_CONSTANT_MEMORY": 64 << 10,
        "L2_CACHE_SIZE": spec.l2_bytes,
        "SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO": round(spec.float32_flops / spec.float64_flops),
    }
