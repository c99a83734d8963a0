"""The calls of the CUDA driver that CuPy and nbops make. Each returns nothing, or raises."""

import ctypes
import functools
import struct
from ctypes import c_int, c_uint, c_void_p

import numpy as np
from cuda.bindings import driver as cuda

from nbops import emulator
from nbops.emulator.execution.driver import LoadedModule
from nbops.emulator.geometry import Geometry
from nbops.emulator.memory.tensor_map import Im2colMap
from tests.emulated_gpu.machine import INVALID_CONTEXT, INVALID_HANDLE, INVALID_VALUE, put
from tests.emulated_gpu.patching import image_size
from tests.emulated_gpu.streams import CudaError

_LAUNCH_FAILED = 719
_MAP_TOKEN = struct.Struct("<8sQ112x")  # a real map's bytes are not documented
_MAP_MARK = b"tensor\0m"


class Driver:
    def __init__(self, machine):
        self.machine = machine
        self.ptx_of = {}  # by machine code

    def cuGetErrorName(self, status: c_int, text):
        put(text, ctypes.addressof(self.machine.message))

    def cuGetErrorString(self, status: c_int, text):
        put(text, ctypes.addressof(self.machine.message) + len(self.machine.message) - 1)

    def cuCtxGetCurrent(self, context):
        gpu = getattr(self.machine.thread, "gpu", None)
        put(context, 0 if gpu is None else gpu.index + 1)

    def _gpu(self):
        """Unlike the runtime, the driver makes no context for a thread that has none."""
        if not hasattr(self.machine.thread, "gpu"):
            raise CudaError(INVALID_CONTEXT, "this thread has no context")
        return self.machine.gpu

    def cuModuleLoadData(self, module, image):
        if ctypes.string_at(image, 4) == b"\x7fELF":
            ptx = self.ptx_of[ctypes.string_at(image, image_size(image))]
        else:
            ptx = ctypes.string_at(image).decode()
        loaded = LoadedModule(ptx, self.machine.spec.arch, self._gpu().memory)
        put(module, self.machine.handle_for(loaded))

    def cuModuleUnload(self, module):
        self.machine.destroy(module)

    def cuModuleGetFunction(self, function, module, name: ctypes.c_char_p):
        loaded = self.machine[module].function(name.decode())
        # It scans the rows past the last too, and stores none of them.
        loaded.checks_unwritten_shared = name != b"cupy_inclusive_batch_scan_kernel"
        put(function, self.machine.handle_for(loaded))

    def cuFuncSetAttribute(self, handle, attribute: c_int, value: c_int):
        function = self.machine[handle]
        name = cuda.CUfunction_attribute(attribute).name
        assert name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES", name
        if not 0 <= value <= self.machine.spec.shared_per_block - function.static_shared_bytes:
            raise CudaError(INVALID_VALUE, f"{value} bytes of shared memory do not fit")
        function.max_dynamic_shared_bytes = value

    def cuLaunchKernel(
        self,
        handle,
        grid_x: c_uint,
        grid_y: c_uint,
        grid_z: c_uint,
        block_x: c_uint,
        block_y: c_uint,
        block_z: c_uint,
        shared_bytes: c_uint,
        stream,
        table,
        extra,
    ):
        gpu, function, queue = self._gpu(), self.machine[handle], self.machine.stream(stream)
        if function.module.memory is not gpu.memory or queue.gpu is not gpu:
            raise CudaError(INVALID_HANDLE, f"{function.name} or its stream is of another GPU")
        geometry = Geometry((grid_x, grid_y, grid_z), (block_x, block_y, block_z), shared_bytes)
        function.check(geometry)
        arguments = function.read_arguments(table)

        def run():
            try:
                function.run(geometry, [self._decoded(each, gpu.memory) for each in arguments])
            except (emulator.KernelFault, emulator.Unsupported) as fault:
                raise CudaError(_LAUNCH_FAILED, f"in kernel {function.name}: {fault}") from fault
            self.machine.launches.append(function.name)

        queue.enqueue(run)

    def cuTensorMapEncodeTiled(
        self,
        target: c_void_p,
        element: c_int,
        rank: c_uint,
        address: c_void_p,
        shape: ctypes.POINTER(ctypes.c_uint64),
        strides: ctypes.POINTER(ctypes.c_uint64),
        box: ctypes.POINTER(ctypes.c_uint32),
        element_strides: ctypes.POINTER(ctypes.c_uint32),
        interleave: c_int,
        swizzle: c_int,
        promotion: c_int,
        fill: c_int,
    ):
        layout = shape[:rank], strides[: rank - 1], box[:rank]
        make = functools.partial(emulator.TensorMap, element_strides=element_strides[:rank])
        self._encode(target, element, address, make, layout, interleave, swizzle, promotion, fill)

    def cuTensorMapEncodeIm2col(
        self,
        target: c_void_p,
        element: c_int,
        rank: c_uint,
        address: c_void_p,
        shape: ctypes.POINTER(ctypes.c_uint64),
        strides: ctypes.POINTER(ctypes.c_uint64),
        lower: ctypes.POINTER(c_int),
        upper: ctypes.POINTER(c_int),
        channels: c_uint,
        pixels: c_uint,
        element_strides: ctypes.POINTER(ctypes.c_uint32),
        interleave: c_int,
        swizzle: c_int,
        promotion: c_int,
        fill: c_int,
    ):
        corners = lower[: rank - 2], upper[: rank - 2]
        layout = shape[:rank], strides[: rank - 1], *corners, channels, pixels
        make = functools.partial(Im2colMap, element_strides=element_strides[:rank])
        self._encode(target, element, address, make, layout, interleave, swizzle, promotion, fill)

    def _encode(self, target, element, address, make, layout, interleave, swizzle, promotion, fill):
        """The codes are read by NVIDIA's own names for them."""
        if target % emulator.TensorMap.ALIGNMENT:
            raise CudaError(INVALID_VALUE, "the map is not aligned")
        assert _word(cuda.CUtensorMapInterleave, interleave) == "none"
        assert _word(cuda.CUtensorMapFloatOOBfill, fill) == "none"
        assert _word(cuda.CUtensorMapL2promotion, promotion)
        width = _word(cuda.CUtensorMapSwizzle, swizzle)
        dtype = np.dtype(_word(cuda.CUtensorMapDataType, element))
        width = 0 if width == "none" else int(width.removesuffix("b"))

        def over(memory):  # a map holds only the address, which may be freed and used again
            data = memory.view(address)
            elements = np.frombuffer(data, dtype, data.size // dtype.itemsize)
            return make(elements, *layout, width)

        over(self._gpu().memory)  # checks the driver's limits
        token = _MAP_TOKEN.pack(_MAP_MARK, self.machine.handle_for(over))
        ctypes.memmove(target, token, len(token))

    def _decoded(self, argument, memory):
        if len(argument) == _MAP_TOKEN.size and argument.startswith(_MAP_MARK):
            return self.machine[_MAP_TOKEN.unpack(argument)[1]](memory)
        return argument


def _word(enumeration, code):
    return enumeration(code).name.rpartition("_")[2].lower()
