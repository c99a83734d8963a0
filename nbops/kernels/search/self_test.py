"""Self-tests: known-answer checks that a kernel must pass on a GPU before it is a default there.

The kernels are developed on an emulator. If a GPU disagrees with it, calls fall back to the next
main loop down instead of returning wrong results. Verdicts are stored per GPU, driver and version
of nbops.
"""

import contextvars
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbops.errors import CompileError, DeviceError, NbopsWarning
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.device.layouts import Matrix
from nbops.kernels.cuda.device.loaders import TmaLoader
from nbops.kernels.cuda.device.warp_specialised import WarpSpecialisedKernel
from nbops.kernels.cuda.host import space
from nbops.kernels.cuda.host.plan import Chooser, Plan
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.geometry import ConvGeometry
from nbops.kernels.search import gpu_trials
from nbops.kernels.search.requests import ConvRequest, GemmRequest, Request, precision_of
from nbops.kernels.search.scratch import Scratch
from nbops.runtime.cache.store import Store
from nbops.runtime.devices.gpu import GpuDevice
from nbops.runtime.devices.gpu_specs import GpuSpec
from nbops.runtime.toolchain import assembler
from nbops.runtime.toolchain.compiler import installed_versions
from nbops.tuning.search import Rejected
from nbops.version import source_version

VERDICTS = Store("self-test", version=1)

_PATIENCE = 20_000_000  # nanoseconds: thousands of times a healthy wait
_KERNEL_FAULTS = (700, *range(714, 720))  # CUDA's codes for a bad address or instruction
_BLOCKS = 2  # so that each persistent block takes several tiles

# Every problem is ragged, and deep enough to go round the ring.
_UNIT_STRIDE = ConvGeometry(n=2, h=15, w=14, c=24, k=72, r=3, s=3, padding=((1, 1), (1, 1)))
_STRIDED = replace(_UNIT_STRIDE, h=21, w=20, c=40, k=56, stride=(2, 2))
_OTHER_PRECISIONS = {
    "wgmma": ("bfloat16", "int8"),
    "mma": ("bfloat16", "int8", "tf32"),
    "fma": ("float32", "float64", "bfloat16", "int8", "tf32"),
}


@dataclass(frozen=True)
class Check:
    name: str
    request: Request
    config: TileConfig

    def plan(self, spec: GpuSpec) -> tuple[Plan, Any]:
        small = replace(spec, sms=_BLOCKS)
        return gpu_trials.planned(self.request, small, lambda *_: self.config, _PATIENCE)


def checks(loop: str) -> Iterator[Check]:
    """A main loop's self-tests, which between them use every mechanism that it can."""

    def check(
        name: str, request: Request, tile: tuple[int, int], warps: tuple[int, int], split_k: int = 1
    ) -> Check:
        if loop != "wgmma":  # whose instructions do not depend on the tile
            tile, warps = (64, 64), (2, 2)
        depth = (128 if loop == "wgmma" else 64) // request.dtype.itemsize
        return Check(name, request, TileConfig((*tile, depth), warps, 3, split_k, loop=loop))

    batched = GemmRequest(136, 264, 264, "float16", "nn", batches=2)
    yield check("batched GEMM", batched, (128, 256), (8, 1))
    transposed = GemmRequest(264, 72, 520, "float16", "tt")
    yield check("split GEMM", transposed, (256, 64), (8, 1), split_k=2)
    for precision in _OTHER_PRECISIONS[loop]:
        request = GemmRequest(264, 136, 528, precision, "nt")
        yield check(f"{precision} GEMM", request, (128, 128), (8, 1))
    yield check("convolution", ConvRequest("conv2d", _UNIT_STRIDE, "float16"), (64, 256), (4, 2))
    forward = ConvRequest("conv_bn", _UNIT_STRIDE, "float16", ("prologue",))
    yield check("fused forward", forward, (128, 128), (8, 1))
    backward = ConvRequest("fused_backward", _STRIDED, "float16", ("grad_add", "pending"))
    yield check("fused backward", backward, (128, 64), (8, 1))


def mechanisms(product: Product, kernel: Any) -> set[str]:
    """What a tiled kernel relies on the hardware for."""
    found = {precision_of(product.dtype, product.tf32)}
    for name, operand, loader in (("A", product.a, kernel.a), ("B", product.b, kernel.b)):
        major = "K-major" if operand.k_major else "MN-major"
        by_tma = isinstance(loader, TmaLoader)
        found |= {f"{major} {name}", f"{major} {'TMA' if by_tma else 'copies'}"}
        if not isinstance(operand.layout, Matrix):
            found.add("padded patches")
        if operand.transform:
            found.add(f"a transform of {major} {name}")
    if kernel.order.splits.value > 1:
        found.add("split-K")
    if product.finisher:
        found.add(f"column totals by {type(product.epilogue.monoid).__name__}")
    if isinstance(kernel, WarpSpecialisedKernel):
        warps = kernel.writer.warps
        found |= {f"wgmma {warps.width} wide", f"{warps.warps_m}x{warps.warps_n} warps"}
        if warps.strips > 1:
            found.add("several strips")
        if kernel.copies and not kernel.transforms:
            found.add("copies in flight across tiles")
        if kernel.trades_registers:
            found.add(f"{kernel.consumer_registers} registers for consumers")
    return found


@functools.cache
def _check_of(spec: GpuSpec, loop: str) -> dict[str, Check]:
    """For each mechanism, the first check that uses it."""
    found: dict[str, Check] = {}
    for check in checks(loop):
        for step in check.plan(spec)[0].steps:
            if step.product:
                found = dict.fromkeys(mechanisms(step.product, step.kernel), check) | found
    return found


def checks_for(product: Product, config: TileConfig, spec: GpuSpec) -> list[Check]:
    check_of = _check_of(spec, config.loop)
    used = mechanisms(product, space.trial_kernel(product, config, spec))
    needed = {check_of[mechanism] for mechanism in used}
    return [check for check in checks(config.loop) if check in needed]


def checked(device: GpuDevice, choose: Chooser) -> Chooser:
    """``choose``, kept to the loops that work on this device."""

    def choose_checked(product: Product, spec: GpuSpec) -> TileConfig:
        config = choose(product, spec)
        while (failure := failure_of(device, product, config)) is not None:
            if config.loop == "fma" or config.loop in spec.failed_loops:
                raise DeviceError(f"the {config.loop} loop is wrong on {spec.name}: {failure}")
            spec = replace(spec, failed_loops=(*spec.failed_loops, config.loop))
            config = choose(product, spec)
        return config

    return choose_checked


def failure_of(device: GpuDevice, product: Product, config: TileConfig) -> str | None:
    """Why this kernel fails its self-tests on this GPU, or None. Each runs only once."""
    failures = (_verdict(device, check) for check in checks_for(product, config, device.spec))
    return next(filter(None, failures), None)


@functools.cache
def _verdict(device: GpuDevice, check: Check) -> str | None:
    stored = VERDICTS.get(_key(device, check))
    failure = run(device, check) if stored is None else stored["failure"]
    if failure:
        message = (
            f"the {check.config.loop} main loop failed a known-answer check on {device.spec.name} "
            f"({failure}), so calls like it use another; delete {VERDICTS.folder} to retry"
        )
        warnings.warn(message, NbopsWarning, stacklevel=2)
    return failure


def run(device: GpuDevice, check: Check) -> str | None:
    """Run one self-test and store its verdict: what went wrong, or None."""
    attempt = functools.partial(contextvars.Context().run, _attempt, device, check)  # unprofiled
    try:
        # Twice: another process taking the GPU for a while can outlast a wait's patience.
        failure = attempt() and attempt()
    except RuntimeError as error:
        failure = f"{check.name}: {error}"
        if getattr(error, "status", None) not in _KERNEL_FAULTS:
            return failure  # it may pass another time
    VERDICTS.put(_key(device, check), {"failure": failure})
    return failure


def _attempt(device: GpuDevice, check: Check) -> str | None:
    with device.side_stream():
        scratch = Scratch(check.request, device, sampled=False)
        try:
            gpu_trials.verify(*check.plan(device.spec), scratch, device)
        except (Rejected, CompileError) as reason:
            return f"{check.name}: {reason}"
    return None


def _key(device: GpuDevice, check: Check) -> list[Any]:
    tools = installed_versions() | installed_versions(assembler.TOOLS)
    gpu = device.spec.name, device.spec.arch, device.driver_version
    return [*gpu, check.config.loop, check.name, source_version(), tools]
