"""Describe the hardware and the tool versions of a benchmark run."""

import platform
from pathlib import Path
from typing import Any

from nbops.runtime.cpu import threads
from nbops.runtime.devices import Device
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.version import RELEASE

CHECKOUT = Path(__file__).parents[2]  # has bench/, examples/ and tests/, unless nbops is a wheel

_PACKAGES = (
    *("numpy", "scipy", "numba", "llvmlite", "ml_dtypes"),
    *("numba-cuda", "cuda-core", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x"),
    *("nvidia-nvvm", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12"),
    *("torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12"),
    *("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
)


def describe(device: Device) -> dict[str, Any]:
    described = {"processor": processor(), "threads": threads.count(), "versions": versions()}
    return described | ({"gpu": gpu(device)} if device.name.startswith("cuda") else {})


def versions() -> dict[str, str]:
    ours = {"nbops": RELEASE, "python": platform.python_version()}
    return ours | installed_versions(_PACKAGES)


def processor() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def gpu(device: Any) -> dict[str, Any]:
    major, minor = divmod(device.xp.cuda.runtime.driverGetVersion(), 1000)
    spec = device.spec
    return {"name": spec.name, "arch": spec.arch, "driver": f"CUDA {major}.{minor // 10}"}


def hardware(environment: dict[str, Any]) -> str:
    """Name the GPU, or the processor and its thread count."""
    if "gpu" in environment:
        return environment["gpu"]["name"]
    count = environment.get("threads")
    return f"{environment.get('processor')}, {count} thread{'s' * (count != 1)}"
