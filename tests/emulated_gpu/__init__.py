"""Real CuPy with no GPU: its CUDA calls are answered in Python, and its launches are emulated.

``install()`` does that in this process, and ``python -m tests.emulated_gpu`` for a command and its
children. Its events count launches, not time, so nothing under it has a speed.
"""

import functools
import inspect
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
    for name in ("solve", "pinv", "det", "slogdet", "cholesky", "eigh", "svd"):  # so does cuSOLVER
        setattr(cupy.linalg, name, _in_numpy(getattr(cupy.linalg, name)))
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


def _in_numpy(function):
    """NumPy's ``linalg``, with CuPy's signature. As CuPy does, it fails silently unless asked."""
    import cupy
    import cupyx
    import numpy as np

    def stand_in(*args):
        inspect.signature(function).bind(*args)
        arrays = [x for x in args if isinstance(x, cupy.ndarray)]
        assert len({x.shape[:-1] for x in arrays}) == 1, "CuPy does not broadcast stacks"
        on_host = [x.get() if isinstance(x, cupy.ndarray) else x for x in args]
        try:
            results = getattr(np.linalg, function.__name__)(*on_host)
        except np.linalg.LinAlgError:
            if cupyx.geterr()["linalg"] == "raise":
                raise
            return cupy.zeros_like(arrays[-1])
        return (
            tuple(map(cupy.asarray, results))
            if isinstance(results, tuple)
            else cupy.asarray(results)
        )

    return stand_in


def _keep_ptx(driver):
    """nbops loads machine code, so ptxas still runs. The emulator needs the PTX behind it."""
    from nbops.runtime.toolchain.code import Code

    assembled = Code.cubin.fget

    def cubin(code):
        image = assembled(code)
        driver.ptx_of[image] = code.ptx
        return image

    Code.cubin = property(cubin)
