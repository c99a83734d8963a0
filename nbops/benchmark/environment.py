"""Describe the hardware and the tool versions of a benchmark run."""

import importlib.util
import os
import platform
from pathlib import Path
from typing import Any

import threadpoolctl

from nbops.runtime.cpu import threads
from nbops.runtime.devices import Device
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.version import RELEASE

CHECKOUT = Path(__file__).parents[2]  # has bench/, examples/ and tests/, unless nbops is a wheel

_KERNEL_SETTINGS = (
    *("OPENBLAS_CORETYPE", "MKL_ENABLE_INSTRUCTIONS", "MKL_CBWR"),
    *("ATEN_CPU_CAPABILITY", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"),
)
_PACKAGES = (
    *("numpy", "scipy", "numba", "llvmlite", "ml_dtypes"),
    *("numba-cuda", "cuda-core", "cuda-bindings", "cupy-cuda12x", "cupy-cuda13x"),
    *("nvidia-nvvm", "nvidia-cuda-nvcc-cu12", "nvidia-nvjitlink", "nvidia-nvjitlink-cu12"),
    *("torch", "triton", "nvidia-cublas", "nvidia-cublas-cu12"),
    *("nvidia-cudnn-cu13", "nvidia-cudnn-cu12"),
)


def describe(device: Device) -> dict[str, Any]:
    described = host() | {"versions": versions()}
    if device.name.startswith("cuda"):
        return described | {"gpu": gpu(device)}
    return described | {"peers": peer_kernels()}


def host() -> dict[str, Any]:
    return {"processor": processor(), "threads": threads.count()}


def peer_kernels() -> str:
    """Name the code that each BLAS chose for this processor, and any setting that chose for it."""
    found = threadpoolctl.ThreadpoolController().select(user_api="blas").info()
    names = {f"{x['internal_api']}'s {x.get('architecture', 'own')} kernels" for x in found}
    said = [f"NumPy runs {' or '.join(sorted(names)) or 'an unknown BLAS'}"]
    if importlib.util.find_spec("torch"):
        import torch

        libraries = {"MKL": torch.backends.mkl, "oneDNN": torch.backends.mkldnn}
        used = [name for name, library in libraries.items() if library.is_available()]
        own = torch.backends.cpu.get_cpu_capability()
        said.append(f"PyTorch runs {', '.join(used)} and its {own} kernels")
    return "; ".join(said + [f"{name} is set, which may slow a peer" for name in peer_handicaps()])


def peer_handicaps() -> list[str]:
    return [name for name in _KERNEL_SETTINGS if os.environ.get(name)]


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
