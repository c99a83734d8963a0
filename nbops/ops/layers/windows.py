"""The geometry that convolution and pooling share, for sizes that may be symbolic."""

from typing import Any

from nbops.ir import dims
from nbops.ir.dims import Shape

Pair = tuple[int, int]
Padding = tuple[Pair, Pair]

_STAND_IN = 1 << 20  # for a symbolic size, while the arguments are checked


def parse(
    x_shape: Shape, weight_shape: Shape, stride: Any, padding: Any, dilation: Any, groups: Any = 1
) -> Any:
    """Check a user's settings, and put them in their explicit forms."""
    from nbops.kernels.geometry import ConvGeometry, whole_number  # late: it loads nbops.kernels

    if len(x_shape) == len(weight_shape) == 4 and not dims.is_concrete(x_shape + weight_shape):
        if not dims.is_concrete(weight_shape[2:]):
            raise ValueError(f"a filter's height and width cannot be symbolic, got {weight_shape}")
        groups = whole_number(groups, "groups", 1)
        reason = f"the filter {weight_shape} should have the channels of the NHWC input {x_shape}"
        reason += f", in {groups} groups" * (groups > 1)
        dims.require(x_shape[3], "equals", weight_shape[1] * groups, reason)
        reason = f"groups={groups} should divide the filters of {weight_shape}"
        dims.require(weight_shape[0] // groups * groups, "equals", weight_shape[0], reason)
        sizes = [size if dims.is_concrete([size]) else _STAND_IN for size in x_shape[1:3]]
        geometry = ConvGeometry.parse(
            (1, *sizes, groups), (groups, 1, *weight_shape[2:]), stride, padding, dilation, groups
        )
        if padding == "same" and geometry.stride != (1, 1) and not dims.is_concrete(x_shape[1:3]):
            raise ValueError("padding='same' with a stride needs the image's height and width")
        return geometry
    return ConvGeometry.parse(x_shape, weight_shape, stride, padding, dilation, groups)


def output_size(image: Shape, taps: Shape, stride: Pair, padding: Padding, dilation: Pair) -> Shape:
    """The height and width of the result."""
    sizes = []
    for size, count, step, both, gap in zip(image, taps, stride, padding, dilation, strict=True):
        padded, reach = size + sum(both), gap * (count - 1) + 1
        if not dims.is_concrete([size]):
            dims.require(padded, "is at least", reach, "the window must fit in the image")
        sizes.append((padded - reach) // step + 1)
    return tuple(sizes)
