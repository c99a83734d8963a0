"""Launch cost

The time that a repeated `gemm` on `cuda` spends in nbops's own Python. CuPy and the driver are
replaced by functions that return at once, so no GPU is needed. Their own cost, and the kernel's,
come on top.
"""

import sys
from functools import partial
from types import SimpleNamespace

import numpy as np
from _common import in_new_process, run_page

from nbops import kernels
from nbops.benchmark.cases import Case, Settings
from nbops.benchmark.pages import Page
from nbops.benchmark.results import OURS, Row
from nbops.runtime.devices import cuda_device

CALLS = [(4096, 4096, 4096, False), (4096, 4096, 4096, True), (16, 4096, 4096, False)]
H100 = {
    "name": b"H100",
    "major": 9,
    "minor": 0,
    "multiProcessorCount": 132,
    "sharedMemPerBlockOptin": 232448,
    "maxThreadsPerMultiProcessor": 2048,
    "l2CacheSize": 50 << 20,
}


class Array:
    def __init__(self, shape, dtype):
        self.__dict__.update(shape=shape, dtype=np.dtype(dtype), ndim=len(shape))
        like = np.empty(shape, dtype)
        self.strides, self.itemsize, self.size = like.strides, like.itemsize, like.size
        self.data, self.device = SimpleNamespace(ptr=1 << 40), SimpleNamespace(id=0)

    def astype(self, dtype, copy):
        return self


def replace_cupy(launches):
    result, handle = Array((1, 1), np.float16), SimpleNamespace(ptr=0)
    module = SimpleNamespace(load=len, get_function=lambda name: handle)
    runtime = SimpleNamespace(
        getDeviceCount=lambda: 1,
        getDevice=int,
        setDevice=int,
        driverGetVersion=int,
        getDeviceProperties=lambda index: H100,
    )
    cuda = SimpleNamespace(
        runtime=runtime,
        driver=SimpleNamespace(launchKernel=lambda *_: launches.append(0), funcSetAttribute=max),
        function=SimpleNamespace(Module=lambda: module),
        get_current_stream=lambda index: handle,
    )
    sys.modules["cupy"] = SimpleNamespace(ndarray=Array, cuda=cuda, empty=lambda *_: result)
    cuda_device.CudaDevice.is_hardware = False  # nothing here could pass the known-answer check
    driver = SimpleNamespace(cuTensorMapEncodeTiled=lambda *_: 0)
    cuda_device._driver = lambda: driver


def repeated_gemm(settings):
    """A repeated call, on an H100's plan"""
    for m, n, k, with_bias in CALLS:
        run = partial(in_new_process, measure, settings, m, n, k, with_bias)
        yield Case(f"{m}x{n}x{k}" + " with a bias" * with_bias, run)


def measure(settings, m, n, k, with_bias):
    """This leaves the process with no real CuPy."""
    replace_cupy(launches := [])
    a, b = Array((m, k), np.float16), Array((k, n), np.float16)
    call = partial(kernels.gemm, a, b, Array((n,), np.float32) if with_bias else None)
    call()
    loop = kernels.gemm_config(m, n, k, "float16", device="cuda").loop
    facts = {"loop": loop, "launches": len(launches)}
    return Row(timings=settings.measure({OURS: [call]}, 451), facts=facts)


def goals(calls):
    worst = 1e6 * max(row.timings[OURS].seconds for row in calls)
    yield f"under 15 microseconds: at worst {worst:.1f}", worst < 15


PAGE = Page({"launch cost": repeated_gemm}, goals, Settings("cpu", dtype_name="float16"))

if __name__ == "__main__":
    run_page(__file__)
