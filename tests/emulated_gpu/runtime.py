"""The calls of the CUDA runtime that CuPy makes. Each returns nothing, or raises."""

import ctypes
import functools
from ctypes import c_int
from types import SimpleNamespace

import numpy as np
from cuda.bindings import runtime as cudart

from nbops.emulator.memory.allocations import Allocations
from tests.emulated_gpu.machine import INVALID_HANDLE, INVALID_VALUE, put
from tests.emulated_gpu.streams import CudaError, Stream, Work

_NO_DRIVER, _INVALID_DEVICE, _OUT_OF_MEMORY = 35, 101, 2
_MEMORY_BYTES = 8 << 30
_NON_BLOCKING = 1
_PROPERTIES_BYTES = 512  # the start of a cudaDeviceProp
_MILLISECONDS_PER_LAUNCH = 10  # long enough that a timer takes one call for a sample
_ERROR_NAME = ctypes.create_string_buffer(b"emulated GPU")
# Whether each cudaMemcpyKind has its target, and its source, on a GPU.
_DIRECTIONS = {0: (False, False), 1: (True, False), 2: (False, True), 3: (True, True)}


class Runtime:
    def __init__(self, machine):
        self.machine = machine
        self.pinned = Allocations()
        self.frees = []

    # Devices

    def cudaGetErrorName(self, status: c_int):
        return ctypes.addressof(_ERROR_NAME)

    def cudaGetErrorString(self, status: c_int):
        return ctypes.addressof(self.machine.message)

    def cudaGetLastError(self):
        pass

    def cudaDriverGetVersion(self, version):
        put(version, 13000 * self.machine.plugged_in, c_int)

    def cudaGetDeviceCount(self, count):
        if not self.machine.plugged_in:
            raise CudaError(_NO_DRIVER, "the emulated GPU is not plugged in")
        put(count, len(self.machine.gpus), c_int)

    def cudaGetDevice(self, index):
        put(index, getattr(self.machine.thread, "gpu", self.machine.gpus[0]).index, c_int)

    def cudaSetDevice(self, index: c_int):
        if not 0 <= index < len(self.machine.gpus):
            raise CudaError(_INVALID_DEVICE, f"there is no GPU {index}")
        self.machine.thread.gpu = self.machine.gpus[index]

    def cudaGetDeviceProperties(self, address, index: c_int):
        ctypes.memset(address, 0, _PROPERTIES_BYTES)
        machine, properties = self.machine, cudart.cudaDeviceProp(address)
        properties.name, properties.warpSize = machine.name.encode().ljust(256, b"\0"), 32
        properties.major, properties.minor = divmod(machine.spec.capability, 10)
        properties.multiProcessorCount, properties.l2CacheSize = machine.sms, machine.l2_bytes
        properties.sharedMemPerBlockOptin = machine.spec.shared_per_block
        properties.maxThreadsPerMultiProcessor = machine.spec.threads_per_sm
        properties.totalGlobalMem = _MEMORY_BYTES

    def cudaDeviceGetAttribute(self, value, attribute: c_int, index: c_int):
        major, minor = divmod(self.machine.spec.capability, 10)
        known = {
            "ComputeCapabilityMajor": major,
            "ComputeCapabilityMinor": minor,
            "MultiProcessorCount": self.machine.sms,
            "WarpSize": 32,
        }
        name = cudart.cudaDeviceAttr(attribute).name.removeprefix("cudaDevAttr")
        put(value, known.get(name, 0), c_int)  # CuPy lists the others, and does not act on them

    def cudaDeviceCanAccessPeer(self, can, index: c_int, peer: c_int):
        put(can, 0, c_int)

    def cudaDeviceSynchronize(self):
        streams = self.machine.gpu.streams
        for stream in streams:
            stream.refuse_in_capture()
        Work(None, [stream.last for stream in streams]).finish()

    # Memory

    def cudaMalloc(self, address, size):
        if size > _MEMORY_BYTES:
            raise CudaError(_OUT_OF_MEMORY, "out of memory")
        while self.frees:
            self.frees.pop().finish()
        put(address, self.machine.gpu.memory.allocate(size))

    def cudaFree(self, address):
        self._free_when_idle((self.machine.owner(address) or self.machine.gpu).memory, address)

    def cudaHostAlloc(self, address, size, flags: c_int):
        put(address, self.pinned.allocate(size))

    def cudaFreeHost(self, address):
        self._free_when_idle(self.pinned, address)

    def _free_when_idle(self, memory, address):
        """The next allocation does the waiting: the garbage collector calls this mid-launch."""
        if address:
            queued = [stream.last for gpu in self.machine.gpus for stream in gpu.streams]
            self.frees.append(Work(functools.partial(memory.free, address), queued))

    def cudaMemGetInfo(self, free, total):
        put(free, _MEMORY_BYTES - sum(block.size for block in self.machine.gpu.memory.blocks()))
        put(total, _MEMORY_BYTES)

    def cudaPointerGetAttributes(self, address, pointer):
        attributes, owner = cudart.cudaPointerAttributes(address), self.machine.owner(pointer)
        is_pinned = self.pinned.holding(pointer) is not None
        attributes.type = cudart.cudaMemoryType(2 if owner else int(is_pinned))
        attributes.device = owner.index if owner else 0 if is_pinned else -2
        attributes.devicePointer = pointer if owner or is_pinned else 0
        attributes.hostPointer = 0 if owner else pointer

    def cudaMemsetAsync(self, address, value: c_int, size, stream):
        if size:
            target = self.machine.gpu.memory.view(address, size)
            self.machine.stream(stream).enqueue(functools.partial(target.fill, value & 0xFF))

    def cudaMemset(self, address, value: c_int, size):
        self.cudaMemsetAsync(address, value, size, 0)

    def cudaMemcpyAsync(self, to, source, size, kind: c_int, stream):
        if not size:
            return
        on_gpu = tuple(self.machine.owner(address) is not None for address in (to, source))
        if _DIRECTIONS.get(kind, on_gpu) != on_gpu:
            raise CudaError(INVALID_VALUE, f"the addresses do not suit a copy of kind {kind}")
        queue, target, data = (
            self.machine.stream(stream),
            self._bytes(to, size),
            self._bytes(source, size),
        )
        if self._is_pageable(source) and queue.captured is None:
            data = data.copy()  # it is staged before the call returns
        queue.enqueue(functools.partial(np.copyto, target, data))
        if self._is_pageable(to):
            queue.synchronize()

    def cudaMemcpy(self, to, source, size, kind: c_int):
        self.cudaMemcpyAsync(to, source, size, kind, 0)
        if not (self.machine.owner(to) and self.machine.owner(source)):
            self.machine.stream(0).synchronize()

    def cudaMemcpyPeerAsync(self, to, to_gpu: c_int, source, source_gpu: c_int, size, stream):
        self.cudaMemcpyAsync(to, source, size, 3, stream)

    def cudaMemcpyPeer(self, to, to_gpu: c_int, source, source_gpu: c_int, size):
        """It takes its turn with the default streams of all the GPUs involved."""
        involved = {self.machine.gpu, self.machine.gpus[to_gpu], self.machine.gpus[source_gpu]}
        for gpu in involved:
            gpu.default_stream.synchronize()
        self._bytes(to, size)[:] = self._bytes(source, size)

    def _is_pageable(self, address):
        return self.machine.owner(address) is None and self.pinned.holding(address) is None

    def _bytes(self, address, size):
        if self._is_pageable(address):
            return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)
        owner = self.machine.owner(address)
        return (owner.memory if owner else self.pinned).view(address, size)

    # Streams and events

    def cudaStreamCreateWithFlags(self, handle, flags: c_int):
        stream = Stream(self.machine.gpu, blocking=not flags & _NON_BLOCKING)
        stream.gpu.streams.append(stream)
        put(handle, self.machine.handle_for(stream))

    def cudaStreamCreateWithPriority(self, handle, flags: c_int, priority: c_int):
        self.cudaStreamCreateWithFlags(handle, flags)

    def cudaStreamCreate(self, handle):
        self.cudaStreamCreateWithFlags(handle, 0)

    def cudaStreamDestroy(self, handle):
        self.machine.destroy(handle)  # what it has queued still runs

    def cudaStreamGetFlags(self, stream, flags):
        put(flags, 0 if self.machine.stream(stream).blocking else _NON_BLOCKING, c_int)

    def cudaStreamGetDevice(self, stream, index):
        put(index, self.machine.stream(stream).gpu.index, c_int)

    def cudaStreamSynchronize(self, stream):
        self.machine.stream(stream).synchronize()

    cudaStreamQuery = cudaStreamSynchronize

    def cudaStreamWaitEvent(self, stream, event, flags: c_int):
        self.machine.stream(stream).enqueue(None, [self.machine[event].work])

    def cudaEventCreateWithFlags(self, handle, flags: c_int):
        event = SimpleNamespace(gpu=self.machine.gpu, work=None, launches=None)
        put(handle, self.machine.handle_for(event))

    def cudaEventDestroy(self, event):
        self.machine.destroy(event)

    def cudaEventRecord(self, handle, stream):
        event, queue = self.machine[handle], self.machine.stream(stream)
        if event.gpu is not queue.gpu:
            raise CudaError(INVALID_HANDLE, "the event and the stream are of different GPUs")
        event.work = queue.enqueue(lambda: setattr(event, "launches", len(self.machine.launches)))

    def cudaEventSynchronize(self, event):
        Work(None, [self.machine[event].work]).finish()

    def cudaEventQuery(self, event):
        """Nothing is finished until something waits for it."""
        work = self.machine[event].work
        return cudart.cudaError_t.cudaErrorNotReady * bool(work and work.action)

    def cudaEventElapsedTime(self, milliseconds, start, end):
        launches = self.machine[end].launches - self.machine[start].launches
        put(milliseconds, _MILLISECONDS_PER_LAUNCH * max(launches, 1), ctypes.c_float)

    # Graphs

    def cudaStreamBeginCapture(self, stream, mode: c_int):
        self.machine.stream(stream).begin_capture()

    def cudaStreamIsCapturing(self, stream, status):
        queue = self.machine.stream(stream)
        put(status, 0 if queue.captured is None else 1 + queue.capture_failed, c_int)

    def cudaStreamEndCapture(self, stream, graph):
        put(graph, self.machine.handle_for(self.machine.stream(stream).end_capture()))

    def cudaGraphInstantiate(self, executable, graph):
        put(executable, self.machine.handle_for(self.machine[graph]))

    def cudaGraphLaunch(self, executable, stream):
        for action in self.machine[executable]:
            self.machine.stream(stream).enqueue(action)

    def cudaGraphDestroy(self, graph):
        self.machine.destroy(graph)

    cudaGraphExecDestroy = cudaGraphDestroy
