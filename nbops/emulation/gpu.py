"""The emulated GPU as Numba sees it: a device, the code that it loads, and launches."""

import ctypes
import functools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np
from numba import cuda

from nbops.emulation import images, tensors
from nbops.emulation.checking import checking
from nbops.emulation.driver import CONTEXT, Driver
from nbops.emulation.libraries import Kernel, Library
from nbops.emulator.faults import KernelFault
from nbops.emulator.geometry import Geometry
from nbops.emulator.memory.global_memory import extent
from nbops.errors import DeviceError
from nbops.runtime.devices.gpu_specs import EMULATED, target_spec
from nbops.runtime.toolchain.numba_internals import ArrayPointer, address_of, launch_error


class RefusedLaunch(KernelFault, launch_error()):  # type: ignore[misc]
    """Programs that expect a GPU to refuse a launch catch cuda.core's error."""


class EmulatedGpu:
    def __init__(self, arch: str, cpu_tensors: bool) -> None:
        self.spec = spec = target_spec(arch)
        self.driver = Driver(spec, reaches_host=cpu_tensors)
        target = arch + "a" * (spec.capability >= 90)  # as Numba compiles for a device
        self.image_of = functools.partial(images.image_of, arch=target)
        self.image_of_objects = functools.partial(images.image_of_objects, arch=target)
        if cpu_tensors:
            tensors.pass_for_device_arrays()

    def device(self, number: int) -> Any:
        """In the shape of cuda.core's ``Device``."""
        return SimpleNamespace(
            device_id=number,
            name=f"{EMULATED} {self.spec.name.upper()}",
            uuid="00000000-0000-0000-0000-000000000000",
            compute_capability=divmod(self.spec.capability, 10),
            context=SimpleNamespace(handle=CONTEXT),
            set_current=lambda: self.driver.cuCtxSetCurrent(CONTEXT),
        )

    def load(self, image: images.Image) -> Library:
        return Library(image, self.spec, self.driver.memory, self.driver.handle_for)

    def require_reachable(self, value: Any) -> None:
        """Numba would hand a GPU the address of another library's array in host memory."""
        is_foreign = hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray)
        if is_foreign and not cuda.is_cuda_array(value):
            kind = type(value)
            advice = "; to let it pass, use --cpu-tensors" * kind.__module__.startswith("torch")
            raise DeviceError(f"a kernel cannot reach a {kind.__name__} in host memory{advice}")

    def host_view(self, array: Any) -> np.ndarray:
        """A device array's own bytes, as a NumPy array."""
        array = array if hasattr(array, "gpu_data") else cuda.as_cuda_array(array)
        if not array.size:
            return np.empty(array.shape, array.dtype)
        axes = zip(array.shape, array.strides, strict=True)
        reaches = [(size - 1) * stride for size, stride in axes]
        before, span = -sum(reach for reach in reaches if reach < 0), sum(map(abs, reaches))
        memory = self.driver.view(address_of(array) - before, span + array.dtype.itemsize)
        return np.ndarray(array.shape, array.dtype, memory, before, array.strides)

    def lend(self, array: Any) -> np.ndarray:
        """That view, for code whose writes the GPU will not hear of."""
        low, high = extent(view := self.host_view(array))
        self.driver.memory.note_write(low, high - low)
        return view

    def launch(self, stream: Any, config: Any, kernel: Kernel, *parameters: Any) -> None:
        """In the shape of cuda.core's ``launch``."""
        geometry = Geometry(tuple(config.grid), tuple(config.block), config.shmem_size)
        self._require_launchable(kernel, geometry)
        with self.driver.lock, checking(kernel.name, kernel.image.ptx) as on_fault:
            arguments = list(map(self._argument, parameters))
            captured = {name: self.host_view(x) for name, x in kernel.image.captured.items()}
            addresses = [x.address for x in parameters if isinstance(x, ArrayPointer)]
            addresses += [array.ctypes.data for array in captured.values()]
            unwritten = map(self.driver.memory.unwritten, addresses)
            kernel.function.run(
                geometry,
                arguments,
                names=[getattr(x, "name", "an integer argument") for x in parameters],
                unwritten=list(filter(None, unwritten)),
                captured=captured,
                on_fault=on_fault,
                counts=False,
            )
            sys.stdout.flush()

    def _argument(self, parameter: Any) -> object:
        if isinstance(parameter, ArrayPointer):
            if parameter.array is None:
                return parameter.address.to_bytes(8, "little")
            return self.host_view(parameter.array)
        if isinstance(parameter, ctypes._SimpleCData):
            return bytes(parameter)
        return int(parameter)

    def _require_launchable(self, kernel: Kernel, geometry: Geometry) -> None:
        try:
            kernel.function.check(geometry)
        except KernelFault as fault:
            message = f"CUDA_ERROR_INVALID_VALUE for kernel {kernel.name}: {fault.message}"
            raise RefusedLaunch("launch", message) from None
        if kernel.function.syncs_grid:
            most = self.spec.sms * kernel.blocks_per_sm(geometry.threads, geometry.shared_bytes)
            if geometry.blocks > most:
                error = f"CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE for kernel {kernel.name}"
                raise RefusedLaunch("launch", f"{error}: only {most} blocks fit at once")
