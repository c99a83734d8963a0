"""The time that a repeated ``gemm`` on ``cuda`` spends in nbops's own Python.

CuPy and the driver are replaced by functions that return at once, so no GPU is needed. Their own
cost, and the kernel's, come on top.
"""

import sys
import timeit
from types import SimpleNamespace

import numpy as np
from _report import Report, parser

from nbops import kernels
from nbops.runtime.devices import cuda_device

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


def main():
    quick = parser(__doc__).parse_args().quick
    report, launches, rows = Report("Launch cost", packages=["numpy"], quick=quick), [], []
    replace_cupy(launches)
    for m, n, k, with_bias in [
        (4096, 4096, 4096, False),
        (4096, 4096, 4096, True),
        (16, 4096, 4096, False),
    ]:
        a, b = Array((m, k), np.float16), Array((k, n), np.float16)
        bias = Array((n,), np.float32) if with_bias else None
        launches.clear()
        kernels.gemm(a, b, bias)
        count, number = len(launches), 100 if quick else 10_000
        times = timeit.repeat(
            "gemm(a, b, bias)",
            number=number,
            repeat=9,
            globals={"gemm": kernels.gemm, "a": a, "b": b, "bias": bias},
        )
        loop = kernels.gemm_config(m, n, k, "float16", device="cuda").loop
        rows.append([f"{m}x{n}x{k}", with_bias, loop, count, 1e6 * np.median(times) / number])
    report.text(__doc__.replace("``", "`").strip())
    report.table(
        "float16 on an H100's plan", rows, ["MxNxK", "bias", "loop", "launches", "microseconds"]
    )
    worst = max(row[-1] for row in rows)
    report.target(f"under 15 microseconds: at worst {worst:.1f}", worst < 15)
    report.save()


if __name__ == "__main__":
    main()
