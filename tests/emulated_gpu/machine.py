"""What the emulated runtime and driver share: GPUs, handles, and the way a call fails."""

import ctypes
import itertools
import threading
import traceback

from nbops.emulator import KernelFault
from nbops.emulator.memory.allocations import Allocations
from nbops.runtime.devices.gpu_specs import EMULATED, target_spec
from tests.emulated_gpu.streams import CudaError, Stream

INVALID_VALUE, INVALID_CONTEXT, INVALID_HANDLE, NOT_SUPPORTED, UNKNOWN = 1, 201, 400, 801, 999
_DEFAULT_STREAMS = (0, 1)  # null, and cudaStreamLegacy


class Gpu:
    def __init__(self, index):
        self.index = index
        self.memory = Allocations()
        self.default_stream = Stream(self, blocking=True)
        self.streams = [self.default_stream]


class Machine:
    # So few multiprocessors that small problems take the paths of large ones.
    sms, l2_bytes = 4, 64 << 10

    def __init__(self, arch):
        self.spec = target_spec(arch)
        self.name = f"{EMULATED} {self.spec.name.upper()}"
        self.gpus = [Gpu(0), Gpu(1)]
        self.plugged_in = True
        self.launches = []  # the name of each kernel that has run
        self.message = ctypes.create_string_buffer(b"no error")
        self.thread = threading.local()
        self._handles = {}
        self._next_handle = itertools.count(0x1000, 0x10)
        self._lock = threading.RLock()

    @property
    def gpu(self):
        """The runtime's current device. Like CUDA's, it gives this thread a context."""
        return vars(self.thread).setdefault("gpu", self.gpus[0])

    def handle_for(self, thing):
        handle = next(self._next_handle)
        self._handles[handle] = thing
        return handle

    def __getitem__(self, handle):
        if handle not in self._handles:
            raise CudaError(INVALID_HANDLE, f"{handle:#x} is no live handle")
        return self._handles[handle]

    def destroy(self, handle):
        thing = self[handle]
        del self._handles[handle]
        return thing

    def stream(self, handle):
        return self.gpu.default_stream if handle in _DEFAULT_STREAMS else self[handle]

    def owner(self, address):
        """The GPU whose memory this is, or None for the host's."""
        return next((gpu for gpu in self.gpus if gpu.memory.holding(address) is not None), None)

    def answer(self, name, method, *arguments):
        """Make one call, and return its status. CuPy then asks for the message."""
        with self._lock:
            try:
                if method is None:
                    raise CudaError(NOT_SUPPORTED, "the emulated GPU lacks this call")
                return method(*arguments) or 0
            except CudaError as error:
                status, text = error.status, str(error)
            except KernelFault as fault:
                status, text = INVALID_VALUE, str(fault)
            except BaseException:  # ctypes would print it, and report success
                status, text = UNKNOWN, traceback.format_exc()
            self.message = ctypes.create_string_buffer(f"{name}: {text}".encode())
            return status


def put(address, value, kind=ctypes.c_size_t):
    """Store a call's result where the caller asked."""
    kind.from_address(address).value = value
