"""Tensor maps: describing a layout to TMA, where it can reach it."""

from nbops.kernels.cuda.device.layouts import Layout, Matrix, MatrixStack, Patches, Window
from nbops.kernels.cuda.device.phases import FilterRows, GradientPatches, PhaseAxis, PhaseFilter
from nbops.kernels.cuda.device.shared_tile import SharedTile
from nbops.kernels.cuda.host.views import View
from nbops.runtime.devices.gpu import PixelBox, TmaDescriptor

# The driver's limits on im2col in four dimensions.
_CORNERS = range(-128, 128)
_OFFSETS = range(256)
_STEPS = range(1, 9)


def tensor_map(
    view: View, layout: Layout, shape: tuple[int, int, int], tile: SharedTile, rows: int
) -> TmaDescriptor | None:
    """The map for boxes of one panel by ``rows``. ``shape`` is batches, rows and columns."""
    if isinstance(layout, Matrix):
        return _of_matrices(view, layout, shape, tile, rows)
    if isinstance(layout, PhaseFilter | FilterRows) and view.shape[0] % tile.rows == 0:
        k, r, s, c = view.shape
        strides = c * tile.itemsize, r * s * c * tile.itemsize
        box = tile.panel_columns, 1, rows
        return TmaDescriptor(view.address, (c, r * s, k), strides, box, tile.swizzle)
    if type(layout) in (Patches, GradientPatches) and view.shape[3] % tile.panel_columns == 0:
        return _of_patches(view, layout, tile, rows)
    return None


def as_seen_by(tensor: TmaDescriptor, layout: Layout) -> Layout:
    """The layout whose ``box`` gives this map's coordinates."""
    return MatrixStack(int(tensor.shape[2] > 1)) if isinstance(layout, Matrix) else layout


def _of_matrices(
    view: View, layout: Matrix, shape: tuple[int, int, int], tile: SharedTile, box_rows: int
) -> TmaDescriptor | None:
    """None unless they lie in one stack, with strides that grow outward."""
    batches, rows, columns = shape
    batch_stride = layout.batch[0].stride if batches > 1 else 0
    if not batch_stride:
        batches, batch_stride = 1, rows * layout.stride
    if len(layout.batch) > 1 or layout.stride < columns or batch_stride < rows * layout.stride:
        return None
    strides = layout.stride * tile.itemsize, batch_stride * tile.itemsize
    box = tile.panel_columns, box_rows, 1
    return TmaDescriptor(view.address, (columns, rows, batches), strides, box, tile.swizzle)


def _of_patches(view: View, layout: Layout, tile: SharedTile, pixels: int) -> TmaDescriptor | None:
    assert isinstance(layout, Patches | GradientPatches)
    lower, upper, steps, reach = zip(_walk(layout.x), _walk(layout.y), strict=True)
    limits = (lower, _CORNERS), (upper, _CORNERS), (steps, _STEPS), (reach, _OFFSETS)
    if not all(number in allowed for numbers, allowed in limits for number in numbers):
        return None
    _, h, w, c = view.shape
    strides = tuple(size * tile.itemsize for size in (c, w * c, h * w * c))
    box, walk = (tile.panel_columns, pixels), PixelBox(lower, upper, steps)
    return TmaDescriptor(view.address, view.shape[::-1], strides, box, tile.swizzle, walk)


def _walk(axis: Window | PhaseAxis) -> tuple[int, int, int, int]:
    """An axis's lower and upper corner, its step, and a bound on its taps' offsets."""
    if isinstance(axis, Window):
        size, step, reach = axis.size, axis.stride, (axis.taps.value - 1) * abs(axis.dilation)
    else:
        highest = (axis.stride.value - 1 + axis.padding) // axis.stride.value
        size, step, reach = axis.output_size, 1, max(highest - axis.lowest, 0)
    last = axis.lowest + (axis.positions.value - 1) * step
    return axis.lowest, last + 1 - size, step, reach
