"""Which ops generated code can compute, what they cost, and how their axes line up.

Axes of size 1 play no part in fusion. The others are a shape's *core*, and an ``AxisMap`` says,
for each core axis of an operand, which core axis of its reader it follows.
"""

import functools
import platform

import numpy as np

from nbops.dtypes import BOOL, FLOAT64, FLOATS, is_float, wide
from nbops.ir import Kind, Node, Value
from nbops.ir.dims import Shape
from nbops.ir.execution import device_of_node
from nbops.llvm import host
from nbops.runtime.devices import CPU, Device

Axes = tuple[int, ...]
AxisMap = tuple[int, ...]

#: What generated code computes in. Its source names one in capitals, for its position here.
DTYPES = ("bool", "int32", "int64", *FLOATS)
#: Layout ops that are nothing but an offset and strides.
VIEWS = ("reshape", "transpose", "broadcast_to", "slice", "split")

_ON_ANY = {"full", "identity", "cast", "where", "equal", "not_equal"}
_ON_BITS = {"bitwise_and", "bitwise_or", "bitwise_xor", "invert"}
_ON_NUMBERS = {"add", "subtract", "multiply", "negative", "maximum", "minimum", "abs"}
_ON_NUMBERS |= {"less", "less_equal", "greater", "greater_equal", "sum", "prod", "max", "min"}
# Roughly in additions.
_ON_FLOATS = {"sign": 2, "floor": 1, "pow": 2, "divide": 3, "sqrt": 6, "rsqrt": 9}
_ON_FLOATS |= dict.fromkeys(("exp", "expm1", "log", "log1p", "tanh", "sigmoid", "erf"), 16)
_ON_FLOATS |= dict.fromkeys(("sin", "cos", "elementwise_pow"), 100)
_FREE = {"full", "identity", "constant", "number", "load", *VIEWS}


def core(shape: Shape) -> Shape:
    return tuple([size for size in shape if size != 1])


def core_axes(shape: Shape) -> Axes:
    return tuple([axis for axis, size in enumerate(shape) if size != 1])


def cost(name: str) -> int:
    return 0 if name in _FREE else _ON_FLOATS.get(name, 1)


@functools.cache
def handles(dtype: np.dtype, device: Device) -> bool:
    if dtype == np.float16 and device is CPU and platform.machine() in ("x86_64", "AMD64"):
        return host.has_feature("f16c")
    return dtype.name in DTYPES


def has_native_types(node: Node) -> bool:
    device = device_of_node(node)
    values = (*node.inputs, *node.outputs)
    return node.op.builtin and all(handles(value.dtype, device) for value in values)


def is_view(node: Node) -> bool:
    return node.name in VIEWS and has_native_types(node)


def is_fusible(node: Node) -> bool:
    """Whether a kernel can compute the node, or follow its axes if it is a view."""
    return has_native_types(node) and _is_generated(node) and operand_maps(node) is not None


def _is_generated(node: Node) -> bool:
    name, result = node.name, node.outputs[0].dtype
    dtype = node.inputs[-1].dtype if node.inputs else result
    if name == "cast" and dtype == FLOAT64 and result != wide(result):
        return False  # by way of float32 it would round twice
    if name == "cast" and dtype.name == "bfloat16" and result.kind == "i":
        return False  # ml_dtypes makes NaN and infinity 0, unlike NumPy
    if name in _ON_ANY or name in ("reshape", "transpose", "broadcast_to"):
        return True
    if is_float(dtype):
        return name in _ON_FLOATS or name in _ON_NUMBERS
    return name in _ON_BITS or (name in _ON_NUMBERS and dtype != BOOL)


def loop_shape(node: Node) -> Shape:
    """The shape that a node loops over: its result's, or a reduction's operand's."""
    return (node.inputs if node.op.kind is Kind.REDUCTION else node.outputs)[0].shape


def reduced_axes(node: Node) -> Axes:
    """The core axes of its loop that a node reduces; none unless it is a reduction."""
    if node.op.kind is not Kind.REDUCTION:
        return ()
    axes = core_axes(node.inputs[0].shape)
    return tuple([at for at, axis in enumerate(axes) if axis in node.attrs["axis"]])


def operand_maps(node: Node) -> list[AxisMap] | None:
    """How each operand follows the node's loop, or None if strides cannot say."""
    shape = loop_shape(node)
    if node.name == "reshape":
        sizes = core(shape)
        return [tuple(range(len(sizes)))] if sizes == core(node.inputs[0].shape) else None
    places = {axis: at for at, axis in enumerate(core_axes(shape))}
    maps = [_operand_map(node, operand, len(shape), places) for operand in node.inputs]
    return None if any(-1 in each for each in maps) else maps


def _operand_map(node: Node, operand: Value, rank: int, places: dict[int, int]) -> AxisMap:
    axes = core_axes(operand.shape)
    if node.name == "transpose":
        return tuple([places[node.attrs["axes"].index(axis)] for axis in axes])
    return tuple([places.get(axis + rank - operand.ndim, -1) for axis in axes])


def composed(inner: AxisMap, outer: AxisMap) -> AxisMap:
    return tuple([outer[axis] for axis in inner])


def others(axes: Axes, rank: int) -> Axes:
    return tuple([axis for axis in range(rank) if axis not in axes])
