"""The search space of tile configs for a product, and why a config cannot be used."""

import itertools
from collections.abc import Iterator

import numpy as np

from nbops.dtypes import FLOAT32, FLOAT64, accumulator
from nbops.kernels.cuda.config import LOOPS, TileConfig
from nbops.kernels.cuda.device.divisor import ceil_div
from nbops.kernels.cuda.device.multistage import MultistageKernel
from nbops.kernels.cuda.device.warp_specialised import PING_PONG, WarpSpecialisedKernel
from nbops.kernels.cuda.device.writer import NARROWEST_SLAB
from nbops.kernels.cuda.host.plan import Plan
from nbops.kernels.cuda.host.product import Product
from nbops.kernels.cuda.host.tiled import add_launches
from nbops.runtime.devices.gpu_specs import GpuSpec

MOST_SUM_REGISTERS = 128  # of a thread's 255

# (tile M, tile N), (warps along M, warps along N)
_SHAPES = {
    "mma": [
        ((256, 128), (4, 2)),
        ((128, 256), (2, 4)),
        ((128, 128), (2, 2)),
        ((128, 128), (4, 2)),
        ((256, 64), (4, 1)),
        ((64, 256), (1, 4)),
        ((128, 64), (4, 1)),
        ((128, 64), (2, 2)),
        ((64, 128), (2, 2)),
        ((64, 64), (2, 2)),
        ((32, 128), (1, 4)),
        ((32, 64), (2, 2)),
        ((16, 128), (1, 4)),
        ((16, 64), (1, 2)),
    ],
    "wgmma": [
        ((128, 256), (8, 1)),
        ((256, 128), (8, 1)),
        ((128, 128), (8, 1)),
        ((256, 64), (8, 1)),
        ((128, 64), (8, 1)),
        ((64, 256), (4, 2)),
        ((64, 128), (4, 2)),
        # Widths that fill the last wave where powers of two cannot.
        *(((128, width), (8, 1)) for width in (224, 192, 160)),
        *((tile, PING_PONG) for tile in ((128, 128), (256, 64), (128, 64))),
        *(((64, width), PING_PONG) for width in (256, 192, 128)),
    ],
    "fma": [
        ((128, 128), (2, 4)),
        ((128, 64), (2, 2)),
        ((64, 64), (2, 2)),
        ((32, 64), (2, 2)),
        ((16, 128), (1, 4)),
    ],
}
_NARROW_SHAPES = [((128, 32), (4, 1))]  # for groups
_DEPTH_BYTES = {"mma": (64, 128), "wgmma": (128,), "fma": (64, 128)}
_STAGES = {"mma": (2, 3, 4, 5), "wgmma": (3, 4, 5, 6), "fma": (2, 3)}
_CLUSTERS = {"mma": (1,), "wgmma": (1, 2), "fma": (1,)}
_BLOCKS_PER_SM = (0.25, 0.5, 1, 2, 3, 4)  # a split is chosen to give, and not to pass, one of these
_FEWEST_STEPS_PER_SPLIT = 4


def has_wgmma(dtype: np.dtype, spec: GpuSpec) -> bool:
    """wgmma would truncate TF32 operands, which the mma.sync loop rounds in registers."""
    return spec.capability == 90 and dtype.itemsize <= 2


def loops_for(product: Product, spec: GpuSpec) -> tuple[str, ...]:
    exact = product.dtype == FLOAT64 or (product.dtype == FLOAT32 and not product.tf32)
    loops = [] if exact or spec.capability < 80 else ["mma"]
    loops += ["wgmma"] * (has_wgmma(product.dtype, spec) and product.groups == 1)
    return tuple(loop for loop in loops if loop not in spec.failed) or ("fma",)


def candidates(product: Product, spec: GpuSpec) -> Iterator[TileConfig]:
    """The configs worth trying. Not all are legal: ask ``rejection``."""
    for loop in loops_for(product, spec):
        shapes = _SHAPES[loop] + _NARROW_SHAPES * (product.groups > 1)
        for (tile, warps), depth_bytes in itertools.product(shapes, _DEPTH_BYTES[loop]):
            if product.finisher and tile[1] & (tile[1] - 1):
                continue
            depth = depth_bytes // product.dtype.itemsize
            tiles = product.batches * ceil_div(product.m, tile[0]) * ceil_div(product.n, tile[1])
            most = product.k // (depth * _FEWEST_STEPS_PER_SPLIT) if product.can_split else 1
            filling = (min(int(blocks * spec.sms / tiles), most) for blocks in _BLOCKS_PER_SM)
            splits = sorted({1, *filling} - {0})
            for stages, split, cluster in itertools.product(_STAGES[loop], splits, _CLUSTERS[loop]):
                if cluster == 1 or product.m > tile[0]:
                    shape = (*tile, depth), warps, stages, split
                    yield TileConfig(*shape, loop=loop, source="model", cluster=cluster)


def rejection(product: Product, config: TileConfig, spec: GpuSpec) -> str | None:
    """Why ``config`` cannot compute ``product`` on this GPU, or None if it can."""
    reason = _shape_rejection(product, config) or _loop_rejection(product, config, spec)
    if reason:
        return reason
    kernel = trial_kernel(product, config, spec)
    if kernel.shared_bytes > spec.shared_per_block:
        return (
            f"it needs {kernel.shared_bytes} bytes of shared memory, "
            f"and {spec.name} has {spec.shared_per_block}"
        )
    return kernel.rejection()


def trial_kernel(
    product: Product, config: TileConfig, spec: GpuSpec
) -> MultistageKernel | WarpSpecialisedKernel:
    scratch = Plan(spec, lambda *_: config)
    add_launches(scratch, product, config)
    return scratch.steps[0].kernel


def sum_registers(product: Product, config: TileConfig) -> int:
    words = accumulator(product.dtype).itemsize // 4
    return config.tile[0] * config.tile[1] * words // (32 * config.warps[0] * config.warps[1])


def _shape_rejection(product: Product, config: TileConfig) -> str | None:
    (tile_m, tile_n, tile_k), (warps_m, warps_n) = config.tile, config.warps
    has_any_width = config.loop == "wgmma" and warps_n == 1 and product.finisher is None
    width = NARROWEST_SLAB if has_any_width and tile_n % NARROWEST_SLAB == 0 else tile_n
    if any(size < 1 or size & (size - 1) for size in (tile_m, width, tile_k, *config.warps)):
        return "tile sizes and warp counts must be powers of two, or wgmma's width a multiple of 32"
    if min(config.split_k, config.band) < 1 or config.stages < 2:
        return "split_k and band must be at least 1, and stages at least 2"
    if warps_m * warps_n > 8:
        return "a block has at most 8 multiplying warps"
    if tile_m < 16 * warps_m or tile_n < NARROWEST_SLAB * warps_n:
        return f"each warp needs at least 16 rows and {NARROWEST_SLAB} columns"
    if not 64 <= tile_k * product.dtype.itemsize <= 256:
        return "the tile must be 64 to 256 bytes deep"
    if sum_registers(product, config) > MOST_SUM_REGISTERS:
        return f"a thread's sums would take more than {MOST_SUM_REGISTERS} registers"
    if config.split_k > 1 and not product.can_split:
        return f"{product.name} cannot split its reduction"
    return None


def _loop_rejection(product: Product, config: TileConfig, spec: GpuSpec) -> str | None:
    if config.loop not in LOOPS:
        return f"loop must be one of {', '.join(LOOPS)}"
    if config.loop != "fma" and config.loop not in loops_for(product, spec):
        return (
            f"the {config.loop} loop does not compute this {product.dtype} product on {spec.arch}"
        )
    if config.cluster not in _CLUSTERS[config.loop]:
        return f"the {config.loop} loop has no clusters of {config.cluster}"
    uses = {"multicast": config.cluster > 1, "ping-pong": config.warps == PING_PONG}
    if config.loop == "wgmma" and (failed := list(filter(uses.get, spec.failed))):
        return f"{failed[0]} failed its self-test on {spec.name}"
    return None
