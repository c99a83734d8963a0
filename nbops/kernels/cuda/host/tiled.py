"""Planning the launches of a product: the tiled kernel that a config makes, and its reduction."""

from nbops.kernels.cuda.config import TileConfig
from nbops.kernels.cuda.device.divisor import Divisor, ceil_div, round_up
from nbops.kernels.cuda.device.epilogues import Epilogue, lanes_of
from nbops.kernels.cuda.device.layouts import BatchAxis, Layout, Matrix
from nbops.kernels.cuda.device.loaders import Loader, TmaLoader, TransformingLoader
from nbops.kernels.cuda.device.monoids import Sums
from nbops.kernels.cuda.device.multipliers import ScalarCores, TensorCores, WarpTiling
from nbops.kernels.cuda.device.multistage import MultistageKernel, TiledKernel
from nbops.kernels.cuda.device.reduce import Reduce, SplitResult
from nbops.kernels.cuda.device.shared_tile import SharedTile
from nbops.kernels.cuda.device.tile_order import TileOrder
from nbops.kernels.cuda.device.warp_specialised import WARPGROUP, WarpSpecialisedKernel
from nbops.kernels.cuda.device.writer import Destination, ReducingWriter, TileWriter
from nbops.kernels.cuda.host.plan import Plan, Step
from nbops.kernels.cuda.host.product import Operand, Product
from nbops.runtime.devices.gpu import TmaDescriptor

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
    order = tile_order(product, config)
    warps = WarpTiling(*config.tile[:2], *config.warps, product.dtype)
    epilogue, monoid, columns = product.epilogue, product.epilogue.monoid, product.columns
    destination = Destination(product.result, product.m, columns, epilogue.lanes)
    second: Reduce | None = None

    if order.splits.value > 1:
        matrix = product.m * columns
        shape = order.splits.value, 1, product.batches * matrix
        partials = plan.allocate("split workspace", shape, warps.dtype)
        layout = Matrix(columns, (BatchAxis(Divisor.of(product.batches), matrix),))
        parts = Destination(layout, product.m, columns, lanes_of(warps.dtype))
        writer = TileWriter(warps, Epilogue(partials), parts, shape[2])
        result = SplitResult(epilogue, destination, Divisor.of(product.m), Divisor.of(columns))
        second = Reduce.of(Sums(1, epilogue.lanes, warps.dtype), partials, result)
    elif monoid is not None and product.finisher is not None:
        shape = product.batches * order.tiles_m, monoid.parts, columns
        partials = plan.allocate("column workspace", shape, monoid.dtype)
        narrow = type(monoid)(monoid.parts, lanes_of(monoid.dtype), monoid.dtype)
        writer = ReducingWriter(warps, epilogue, destination, 0, monoid, narrow, partials)
        second = Reduce.of(narrow, partials, product.finisher)
    else:
        writer = TileWriter(warps, epilogue, destination, 0)

    plan.steps.append(_step(plan, product, config, order, writer))
    if second is not None:
        plan.launch(f"{product.name}_reduce", second)


def tile_order(product: Product, config: TileConfig) -> TileOrder:
    tile_m, tile_n, tile_k = config.tile
    tiles_m, tiles_n = ceil_div(product.m, tile_m), ceil_div(product.columns, tile_n)
    split_depth = round_up(ceil_div(product.k, config.split_k), tile_k)
    splits = ceil_div(product.k, split_depth)
    band_height = min(config.band, tiles_m)
    return TileOrder(
        tile_m=tile_m,
        tile_n=tile_n,
        tiles_m=tiles_m,
        band_height=band_height,
        band=Divisor.of(band_height * tiles_n),
        tiles=Divisor.of(tiles_m * tiles_n),
        splits=Divisor.of(splits),
        split_depth=split_depth,
        depth=product.k,
        count=tiles_m * tiles_n * splits * product.batches,
    )


def _step(
    plan: Plan, product: Product, config: TileConfig, order: TileOrder, writer: TileWriter
) -> Step:
    specialised = config.loop == "wgmma"
    threads = WARPGROUP if specialised else writer.warps.threads
    loaders: list[Loader | TmaLoader] = []
    maps: list[TmaDescriptor] = []
    sides = (product.a, product.m, config.tile[0]), (product.b, product.n, config.tile[1])
    for operand, extent, tile_extent in sides:
        tile = SharedTile(tile_extent, config.tile[2], operand.k_major, product.dtype)
        tensor_map = _tensor_map(product, operand, extent, tile) if specialised else None
        if tensor_map is None:
            loaders.append(_loader(product, operand, extent, tile, threads))
        else:
            batched = int(tensor_map.shape[2] > 1)
            loaders.append(TmaLoader(Layout(), tile, threads, len(maps), batched))
            maps.append(tensor_map)

    a, b = loaders
    kernel: TiledKernel
    if specialised:
        blocks = min(order.count, plan.spec.sms)
        kernel = WarpSpecialisedKernel(order, a, b, writer, config.stages, blocks, plan.patience)
    else:
        cores = TensorCores if config.loop == "mma" else ScalarCores
        multiplier = cores(a.tile, b.tile, writer.warps)
        kernel = MultistageKernel(order, a, b, writer, config.stages, multiplier)
    return Step(product.name, kernel, product, config, tuple(maps))


def _loader(
    product: Product, operand: Operand, extent: int, tile: SharedTile, threads: int
) -> Loader:
    last_column = round_up(product.k if operand.k_major else extent, tile.lanes) - tile.lanes
    last = extent - 1 if operand.k_major else last_column
    common = operand.data, operand.layout, last, tile, threads
    if operand.transform is None:
        return Loader(*common)
    return TransformingLoader(*common, operand.transform, last_column)


def _tensor_map(
    product: Product, operand: Operand, extent: int, tile: SharedTile
) -> TmaDescriptor | None:
    """None unless the operand is a stack of plain matrices whose strides grow outward."""
    layout = operand.layout
    if operand.transform or not isinstance(layout, Matrix) or len(layout.batch) > 1:
        return None
    rows, columns = (extent, product.k) if operand.k_major else (product.k, extent)
    batch_stride = layout.batch[0].stride if product.batches > 1 else 0
    batches, batch_stride = (
        (product.batches, batch_stride) if batch_stride else (1, rows * layout.stride)
    )
    if layout.stride < columns or batch_stride < rows * layout.stride:
        return None
    strides = layout.stride * tile.itemsize, batch_stride * tile.itemsize
    box = tile.panel_columns, tile.rows, 1
    return TmaDescriptor(
        operand.data[0].address, (columns, rows, batches), strides, box, tile.swizzle
    )
