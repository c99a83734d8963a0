"""Self-tests: known-answer checks that a kernel must pass on a GPU before it is a default there.

The kernels are developed on an emulator. If a GPU disagrees with it, calls do without that
feature, or fall back to the next main loop down, instead of returning wrong results. Verdicts are
stored per GPU, driver and version of nbops.
"""

import contextvars
import functools
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from nbops.dtypes import FLOAT8S
from nbops.errors import CompileError, DeviceError, NbopsWarning
from nbops.kernels.cuda.config import FEATURES, TileConfig
from nbops.kernels.cuda.device.layouts import GroupedPatches, Matrix, MatrixStack, Patches
from nbops.kernels.cuda.device.loaders import TmaLoader
from nbops.kernels.cuda.device.phases import FilterRows, PhaseFilter
from nbops.kernels.cuda.device.tma_writer import TmaWriter
from nbops.kernels.cuda.device.warp_specialised import PING_PONG, WarpSpecialisedKernel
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
_POINTWISE = ConvGeometry(n=2, h=15, w=14, c=200, k=136, r=1, s=1)
_STEM = replace(_STRIDED, n=4, c=3, r=7, s=7, padding=((3, 3), (3, 3)))
# With channels in whole panels, which TMA needs. The corners of each side differ.
_BY_TMA = replace(_STRIDED, c=64, k=64, s=2, padding=((1, 2), (0, 1)), dilation=(1, 2))
_OTHER_PRECISIONS = {
    "wgmma": ("bfloat16", "int8", *FLOAT8S),
    "mma": ("bfloat16", "int8", "tf32", *FLOAT8S),
    "fma": ("float32", "float64", "bfloat16", "int8", "tf32", *FLOAT8S),
}


@dataclass(frozen=True)
class Check:
    name: str
    request: Request
    config: TileConfig
    suspect: str  # the main loop or the feature that is given up if this fails

    def plan(self, spec: GpuSpec) -> tuple[Plan, Any]:
        small = replace(spec, sms=_BLOCKS)
        return gpu_trials.planned(self.request, small, lambda *_: self.config, _PATIENCE)


def checks(loop: str) -> Iterator[Check]:
    """A main loop's self-tests, which between them use every mechanism that it can."""

    def check(
        name: str,
        request: Request,
        tile: tuple[int, int],
        warps: tuple[int, int] = (8, 1),
        split_k: int = 1,
        uses: tuple[str, ...] = (),
    ) -> Check:
        """Of the features that it ``uses``, earlier checks vouch for all but the last."""
        if loop != "wgmma":  # whose instructions do not depend on the tile
            tile, warps = (64, 64), (2, 2)
        depth = (128 if loop == "wgmma" else 64) // request.dtype.itemsize
        cluster, others = 1 + ("multicast" in uses), tuple(x for x in FEATURES if x not in uses)
        config = TileConfig((*tile, depth), warps, 3, split_k, loop=loop, cluster=cluster)
        return Check(name, request, config.avoiding(others), (loop, *uses)[-1])

    def conv(operation: str, geometry: ConvGeometry, *options: str) -> ConvRequest:
        return ConvRequest(operation, geometry, "float16", options)

    batched = GemmRequest(136, 264, 264, "float16", "nn", batches=2)
    yield check("batched GEMM", batched, (128, 256))
    yield check("split GEMM", GemmRequest(264, 72, 520, "float16", "tt"), (256, 64), split_k=2)
    for precision in _OTHER_PRECISIONS[loop]:
        yield check(f"{precision} GEMM", GemmRequest(264, 136, 528, precision, "nt"), (128, 128))
    yield check("convolution", conv("conv2d", _UNIT_STRIDE), (64, 256), (4, 2))
    yield check("stem", conv("conv2d", _STEM), (128, 64))
    yield check("fused forward", conv("conv_bn", _POINTWISE, "prologue"), (128, 128))
    yield check(
        "fused backward", conv("fused_backward", _STRIDED, "grad_add", "pending"), (128, 64)
    )
    yield check("pending gradient", conv("conv2d_wgrad", _POINTWISE, "pending"), (128, 64))
    if loop != "wgmma":
        return
    for width in (160, 192, 224):
        yield check(f"GEMM {width} wide", batched, (128, width))
    for width in (128, 160):  # whose slabs differ in their swizzle
        yield check(f"TMA stores {width} wide", batched, (128, width), uses=("TMA stores",))
    yield check("multicast", batched, (128, 128), uses=("multicast",))
    yield check("ping-pong", batched, (128, 64), PING_PONG, uses=("ping-pong",))
    yield check(
        "im2col forward", conv("conv2d", replace(_BY_TMA, n=4)), (128, 64), uses=("im2col",)
    )
    taller = replace(_BY_TMA, c=128)
    yield check("im2col backward", conv("fused_backward", taller), (128, 64), uses=("im2col",))
    wide = conv("conv2d_wgrad", replace(_BY_TMA, k=136))
    yield check("multicast patches", wide, (64, 128), (4, 2), uses=("im2col", "multicast"))


def mechanisms(product: Product, kernel: Any) -> set[str]:
    """What a tiled kernel relies on the hardware for."""
    found = {precision_of(x.data[0].dtype, product.tf32) for x in (product.a, product.b)}
    for name, operand, loader in (("A", product.a, kernel.a), ("B", product.b, kernel.b)):
        major = "K-major" if operand.k_major else "MN-major"
        by_tma = isinstance(loader, TmaLoader)
        found |= {f"{major} {name}", f"{major} {'TMA' if by_tma else 'copies'}"}
        if by_tma and not isinstance(loader.layout, MatrixStack):
            is_filter = isinstance(loader.layout, PhaseFilter | FilterRows)
            found.add(f"{major} {'filters' if is_filter else 'patches'} by TMA")
        elif not isinstance(loader.layout, Matrix | MatrixStack):
            found.add("padded patches")
        if isinstance(loader.layout, GroupedPatches):
            found.add("copies of part of a chunk")
        if operand.transform:
            found.add(f"a transform of {major} tiles")
    if kernel.order.splits.value > 1:
        found.add("split-K")
    if product.finisher:
        found.add(f"column totals by {type(product.epilogue.monoid).__name__}")
    if isinstance(kernel, WarpSpecialisedKernel):
        found.update(_of_hopper(kernel))
    return found


def _of_hopper(kernel: WarpSpecialisedKernel) -> Iterator[str]:
    writer, warps = kernel.writer, kernel.writer.warps
    yield from (f"wgmma {kernel.width} wide", f"{warps.warps_m}x{warps.warps_n} warps")
    yield f"registers traded by {kernel.threads} threads"
    if warps.strips > 1:
        yield "several strips"
    if kernel.cluster > 1:
        yield "multicast"
        if isinstance(kernel.b, TmaLoader) and isinstance(kernel.b.layout, Patches):
            yield "multicast patches"
    if isinstance(writer, TmaWriter):
        yield f"TMA stores of {writer.slab.swizzle} bytes a row"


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
    """``choose``, kept to the loops and features that work on this device."""

    def choose_checked(product: Product, spec: GpuSpec) -> TileConfig:
        while True:
            config = choose(product, spec).avoiding(spec.failed)
            check = failed_check(device, product, config)
            if check is None:
                return config
            if check.suspect in ("fma", *spec.failed):
                failure = _verdict(device, check)
                raise DeviceError(f"the {config.loop} loop is wrong on {spec.name}: {failure}")
            spec = replace(spec, failed=(*spec.failed, check.suspect))

    return choose_checked


def failed_check(device: GpuDevice, product: Product, config: TileConfig) -> Check | None:
    """The first of this kernel's self-tests that fails on this GPU. Each runs only once."""
    needed = checks_for(product, config, device.spec)
    return next((check for check in needed if _verdict(device, check)), None)


@functools.cache
def _verdict(device: GpuDevice, check: Check) -> str | None:
    stored = VERDICTS.get(_key(device, check))
    failure = run(device, check) if stored is None else stored["failure"]
    if failure:
        what = check.suspect if check.suspect in FEATURES else f"the {check.suspect} main loop"
        message = (
            f"{what} failed a known-answer check on {device.spec.name} ({failure}), "
            f"so calls like it take a slower path; delete {VERDICTS.folder} to retry"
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
