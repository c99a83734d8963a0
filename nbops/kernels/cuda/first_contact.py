"""A main loop becomes a default on a real GPU only after a known-answer check there.

The kernels are developed on an emulator. If a GPU disagrees with it, calls fall back to the next
loop down instead of returning wrong results. The verdict is stored per GPU, driver and kernel
version.
"""

import functools
import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from nbops.errors import DeviceError, NbopsWarning
from nbops.kernels.backend import GemmProblem
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.conv import plan_wgrad
from nbops.kernels.cuda.gemm import plan_gemm
from nbops.kernels.cuda.kernel import kernel_version
from nbops.kernels.cuda.plan import Chooser, Plan, Prepared
from nbops.kernels.cuda.product import Product
from nbops.kernels.geometry import ConvGeometry
from nbops.runtime import assembler, cuda_device
from nbops.runtime.code import source_hash
from nbops.runtime.compiler import installed_versions
from nbops.runtime.dtypes import FLOAT16
from nbops.runtime.gpu import GpuDevice
from nbops.runtime.gpu_specs import GpuSpec
from nbops.runtime.store import Store

VERDICTS = Store("first-contact", version=1)

_PATIENCE = 20_000_000  # nanoseconds: thousands of times a healthy wait
_KERNEL_FAULTS = (700, *range(714, 720))  # CUDA's codes for a bad address or instruction
_CONFIGS = {
    "wgmma": TileConfig((128, 256, 64), (8, 1), stages=3, loop="wgmma"),
    "mma": TileConfig((64, 64, 32), (2, 2), stages=3, loop="mma"),
    "fma": TileConfig((64, 64, 32), (2, 2), stages=3, loop="fma"),
}


def checked(device: GpuDevice, choose: Chooser) -> Chooser:
    """``choose``, kept to the loops that work on this device."""

    def choose_checked(product: Product, spec: GpuSpec) -> TileConfig:
        config = choose(product, spec)
        while (failure := failure_of(device, config.loop)) is not None:
            if config.loop == "fma" or config.loop in spec.failed_loops:
                raise DeviceError(f"the {config.loop} loop is wrong on {spec.name}: {failure}")
            spec = replace(spec, failed_loops=(*spec.failed_loops, config.loop))
            config = choose(product, spec)
        return config

    return choose_checked


@functools.cache
def failure_of(device: GpuDevice, loop: str) -> str | None:
    tools = installed_versions() | installed_versions(assembler.TOOLS)
    sources = kernel_version(), source_hash(Path(assembler.__file__), Path(cuda_device.__file__))
    key = [device.spec.name, device.spec.arch, device.driver_version, loop, sources, tools]
    verdict = VERDICTS.get(key)
    if verdict is None:
        try:
            # Twice: another process taking the GPU for a while can outlast a wait's patience.
            verdict = {"failure": _run_checks(device, loop) and _run_checks(device, loop)}
            VERDICTS.put(key, verdict)
        except RuntimeError as error:
            verdict = {"failure": str(error)}
            if getattr(error, "status", None) in _KERNEL_FAULTS:  # any other may pass
                VERDICTS.put(key, verdict)
    if verdict["failure"]:
        message = (
            f"the {loop} main loop failed its known-answer check on {device.spec.name} "
            f"({verdict['failure']}), so it is not used there; delete {VERDICTS.folder} to retry"
        )
        warnings.warn(message, NbopsWarning, stacklevel=2)
    return verdict["failure"]


def _run_checks(device: GpuDevice, loop: str) -> str | None:
    """Small integers make every sum exact. Both problems are ragged and go round the ring."""
    random = np.random.default_rng(0)
    for name, problem in (("GEMM", _gemm), ("weight gradient", _weight_gradient)):
        plan = Plan(device.spec, lambda *_: _CONFIGS[loop], patience=_PATIENCE)
        result, reference = problem(plan)
        inputs = [random.integers(-2, 3, view.shape).astype(FLOAT16) for view in plan.inputs]
        prepared = Prepared(device, plan, result)
        with device.side_stream():
            found = device.to_numpy(prepared([device.asarray(array) for array in inputs]))
        wrong = np.count_nonzero(found != reference(*(x.astype(np.int32) for x in inputs)))
        if wrong:
            return f"{name}: {wrong} of {found.size} values are wrong"
    return None


def _gemm(plan: Plan) -> tuple[Any, Any]:
    m, n, k = 136, 264, 328
    a, b = plan.input("a", (m, k), FLOAT16), plan.input("b", (k, n), FLOAT16)
    return plan_gemm(plan, GemmProblem((), m, n, k, FLOAT16, FLOAT16), a, b), np.matmul


def _weight_gradient(plan: Plan) -> tuple[Any, Any]:
    conv = ConvGeometry(n=2, h=14, w=14, c=16, k=24, r=3, s=3)
    x, dy = plan.input("x", conv.input_shape, FLOAT16), plan.input("dy", conv.output_shape, FLOAT16)

    def reference(x: np.ndarray, dy: np.ndarray) -> np.ndarray:
        windows = np.lib.stride_tricks.sliding_window_view(x, (conv.r, conv.s), axis=(1, 2))
        return np.einsum("npqk,npqcrs->krsc", dy, windows)

    return plan_wgrad(plan, conv, x, dy), reference
