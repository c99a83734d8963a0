"""Planning the launches of a product: the tiled kernel that a config makes, and its reduction."""

import math
from dataclasses import replace

from nbops.dtypes import is_float8
from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.device.divisor import Divisor, ceil_div, round_up
from nbops.kernels.cuda.device.epilogues import Epilogue, lanes_of
from nbops.kernels.cuda.device.groups import GroupsTogether
from nbops.kernels.cuda.device.layouts import BatchAxis, Matrix, MatrixStack
from nbops.kernels.cuda.device.loaders import WARPGROUP, ChunkLoader, Loader, TmaLoader
from nbops.kernels.cuda.device.monoids import Sums
from nbops.kernels.cuda.device.multipliers import (
    Float8Cores,
    Multiplier,
    ScalarCores,
    TensorCores,
    WarpTiling,
    WideningCores,
)
from nbops.kernels.cuda.device.multistage import MultistageKernel, TiledKernel
from nbops.kernels.cuda.device.prologues import Prologue, Rewrite
from nbops.kernels.cuda.device.reduce import Reduce, SplitResult
from nbops.kernels.cuda.device.shared_tile import SharedTile, TileChunks
from nbops.kernels.cuda.device.tile_order import TileOrder
from nbops.kernels.cuda.device.tma_writer import TmaWriter
from nbops.kernels.cuda.device.warp_specialised import (
    CONSUMERS,
    PING_PONG,
    Float8Kernel,
    WarpSpecialisedKernel,
)
from nbops.kernels.cuda.device.writer import Destination, ReducingWriter, TileWriter, Writer
from nbops.kernels.cuda.host.plan import Plan, Step
from nbops.kernels.cuda.host.product import Operand, Product
from nbops.kernels.cuda.host.tensor_maps import as_seen_by, tensor_map
from nbops.runtime.devices.gpu import TmaDescriptor
from nbops.runtime.devices.gpu_specs import GpuSpec

_LONGEST_SIDE = 2**31 - 2**16  # tiles and prefetches reach past the end, in 32 bits


def multiply(plan: Plan, product: Product) -> None:
    """Add the launches that compute ``product`` to the plan."""
    if max(product.m, product.n, product.k) > _LONGEST_SIDE:
        raise ValueError(
            f"{product.name} would be a {product.m} x {product.n} x {product.k} product; "
            f"on a GPU no side may exceed {_LONGEST_SIDE}"
        )
    add_launches(plan, product, plan.choose(product, plan.spec))


def add_launches(plan: Plan, product: Product, config: TileConfig) -> None:
    config = config.avoiding(plan.spec.failed)
    order, maps = tile_order(product, config), list[TmaDescriptor]()
    a = _loader(product, product.a, product.m, config, 0, maps)
    b = _loader(product, product.b, product.n, config, 1, maps)
    blocks = _blocks(product, config, order, plan.spec.sms)
    writer, second = _writer(plan, product, config, order, blocks, maps)
    kernel: TiledKernel
    if config.loop == "wgmma":
        loop = Float8Kernel if is_float8(product.dtype) else WarpSpecialisedKernel
        kernel = loop(order, a, b, writer, config.stages, blocks, plan.patience)
    else:
        multiplier = cores_for(product, config.loop, plan.spec)(a.tile, b.tile, writer.warps)
        kernel = MultistageKernel(order, a, b, writer, config.stages, multiplier)
    plan.steps.append(Step(product.name, kernel, product, config, tuple(maps)))
    if second is not None:
        plan.launch(f"{product.name}_reduce", second)


def cores_for(product: Product, loop: str, spec: GpuSpec) -> type[Multiplier]:
    if loop == "fma":
        return ScalarCores
    if not is_float8(product.dtype):
        return TensorCores
    has_its_own = spec.capability == 89 or spec.capability > 90  # sm_90 has them only in wgmma
    return Float8Cores if has_its_own else WideningCores


def tile_order(product: Product, config: TileConfig) -> TileOrder:
    tile_m, tile_n, tile_k = config.tile
    tiles_m = ceil_div(product.m, tile_m * config.cluster)
    tiles_n = ceil_div(product.columns, tile_n)
    split_depth = round_up(ceil_div(product.k, config.split_k), tile_k)
    splits = ceil_div(product.k, split_depth)
    band_height = 1 if _keeps_columns(product, config) else min(config.band, tiles_m)
    order = TileOrder(
        tile_m=tile_m,
        tile_n=tile_n,
        cluster=config.cluster,
        tiles_m=tiles_m,
        band_height=band_height,
        band=Divisor.of(band_height * tiles_n),
        tiles=Divisor.of(tiles_m * tiles_n),
        splits=Divisor.of(splits),
        split_depth=split_depth,
        depth=product.k,
        count=tiles_m * config.cluster * tiles_n * splits * product.batches,
    )
    groups = Divisor.of(product.groups)
    return GroupsTogether(**vars(order), groups=groups) if product.groups > 1 else order


def _keeps_columns(product: Product, config: TileConfig) -> bool:
    """Whether each persistent block must stay in one column of tiles, to keep its totals."""
    return config.loop == "wgmma" and product.finisher is not None


def _blocks(product: Product, config: TileConfig, order: TileOrder, sms: int) -> int:
    if config.loop != "wgmma":
        return order.count
    tiles_n = order.tiles.value // order.tiles_m
    multiple = config.cluster * (tiles_n if _keeps_columns(product, config) else 1)
    return min(order.count, max(sms // multiple, 1) * multiple)


def _loader(
    product: Product,
    operand: Operand,
    extent: int,
    config: TileConfig,
    side: int,
    maps: list[TmaDescriptor],
) -> Loader:
    """By TMA if it can be, and then its tensor maps are added to ``maps``."""
    tile = SharedTile(config.tile[side], config.tile[2], operand.k_major, operand.data[0].dtype)
    rows, columns = (extent, product.k) if operand.k_major else (product.k, extent)
    last_column = round_up(columns, tile.lanes) - tile.lanes
    threads = WARPGROUP if config.loop == "wgmma" else 32 * math.prod(config.warps)
    share = TileChunks(tile, threads, extent - 1 if operand.k_major else last_column)
    layout, prologue = operand.layout, Prologue(len(operand.data))
    is_matrix = isinstance(layout, Matrix)
    if operand.transform:
        rewriting = operand.transform, share, layout, last_column, not is_matrix, operand.sink
        prologue = Rewrite(len(operand.data), *rewriting)

    if config.loop == "wgmma" and (is_matrix or "im2col" not in config.avoids):
        cluster, shape = config.cluster if side else 1, (product.batches, rows, columns)
        found = [tensor_map(x, layout, shape, tile, tile.rows // cluster) for x in operand.data]
        if found[0] is not None:
            slots = tuple(range(len(maps), len(maps) + len(found)))
            maps += filter(None, found)
            return TmaLoader(tile, as_seen_by(found[0], layout), prologue, slots, cluster)
    return ChunkLoader(tile, layout, prologue, operand.data, share)


def _writer(
    plan: Plan,
    product: Product,
    config: TileConfig,
    order: TileOrder,
    blocks: int,
    maps: list[TmaDescriptor],
) -> tuple[Writer, Reduce | None]:
    """The writer, and the launch that completes its work if it needs one."""
    warps = WarpTiling(*config.tile[:2], *config.warps, product.dtype)
    teams = CONSUMERS if (config.loop, config.warps) == ("wgmma", PING_PONG) else 1
    epilogue, monoid, columns = product.epilogue, product.epilogue.monoid, product.columns
    destination = Destination(product.result, product.m, columns, epilogue.lanes)

    if order.splits.value > 1:
        matrix = product.m * columns
        shape = order.splits.value, 1, product.batches * matrix
        partials = plan.allocate("split workspace", shape, warps.dtype)
        layout = Matrix(columns, (BatchAxis(Divisor.of(product.batches), matrix),))
        parts = Destination(layout, product.m, columns, lanes_of(warps.dtype))
        result = SplitResult(epilogue, destination, Divisor.of(product.m), Divisor.of(columns))
        second = Reduce.of_partials(Sums(1, epilogue.lanes, warps.dtype), partials, result)
        return TileWriter(warps, teams, Epilogue(partials), parts, shape[2]), second

    if monoid is not None and product.finisher is not None:
        across = ceil_div(columns, warps.tile_n) * product.groups
        shape = blocks // across, monoid.parts, columns * product.groups
        partials = plan.allocate("column workspace", shape, monoid.dtype)
        narrow = monoid.narrowed()
        writer = ReducingWriter(warps, teams, epilogue, destination, 0, monoid, narrow, partials)
        return writer, Reduce.of_partials(narrow, partials, product.finisher)

    may_use_tma = config.loop == "wgmma" and "TMA stores" not in config.avoids
    may_use_tma &= not epilogue.fetches  # which it would read four bytes at a time
    if may_use_tma and epilogue.dtype.itemsize == 2 and isinstance(product.result, Matrix):
        slab = SharedTile(16, math.gcd(warps.width, 64), True, epilogue.dtype)
        shape = product.batches, product.m, columns
        if found := tensor_map(epilogue.out, product.result, shape, slab, slab.rows):
            maps.append(found)
            in_pairs, stack = replace(destination, lanes=2), MatrixStack(int(found.shape[2] > 1))
            return TmaWriter(warps, teams, epilogue, in_pairs, slab, stack, len(maps) - 1), None
    return TileWriter(warps, teams, epilogue, destination, 0), None
