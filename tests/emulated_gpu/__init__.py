"""Real CuPy with no GPU: its CUDA calls are answered in Python, and its launches are emulated.

``install()`` does that in this process, and ``python -m tests.emulated_gpu`` for a command and its
children. Its events count launches, not time, so nothing under it has a speed.
"""

import functools
import math
import types

ARCH_VARIABLE = "NBOPS_EMULATED_GPU"


@functools.cache
def install(arch):
    """Give CuPy two GPUs of this architecture, for the rest of the process."""
    import cupy

    from nbops.runtime.devices import cuda_device
    from tests.emulated_gpu import patching
    from tests.emulated_gpu.driver import Driver
    from tests.emulated_gpu.machine import Machine
    from tests.emulated_gpu.runtime import Runtime

    machine = Machine(arch)
    driver = Driver(machine)
    patching.redirect_runtime(Runtime(machine), machine.answer)
    library = types.SimpleNamespace(**patching.redirect_driver(driver, machine.answer))
    cuda_device._driver = lambda: library
    _keep_ptx(driver)
    cupy.cuda.compiler._use_ptx = True
    # CUB and Thrust come as machine code, each with a copy of the runtime of its own.
    cupy.cuda.thrust.argsort = functools.partial(_argsort, machine)
    cupy._core.set_routine_accelerators([])
    cupy._core.set_reduction_accelerators([])
    return machine


def _argsort(machine, dtype, indices, data, keys, shape):
    """Like Thrust's: along the last axis, stable, and it waits for its stream."""
    import cupy
    import numpy as np

    cupy.cuda.get_current_stream().synchronize()
    values, order = (
        machine.gpu.memory.view(address, math.prod(shape) * np.dtype(kind).itemsize).view(kind)
        for address, kind in ((data, dtype), (indices, np.intp))
    )
    order[:] = np.argsort(values.reshape(shape), kind="stable").ravel()


def _keep_ptx(driver):
    """nbops loads machine code, so ptxas still runs. The emulator needs the PTX behind it."""
    from nbops.runtime.toolchain.code import Code

    assembled = Code.cubin.fget

    def cubin(code):
        image = assembled(code)
        driver.ptx_of[image] = code.ptx
        return image

    Code.cubin = property(cubin)
