"""How each built-in op runs on a batch, as ops on arrays that have the batch as their first axis.

A rule is ``rule(op, *operands, **attrs)``. It is called if some operand is batched, and its results
all are. A composite needs one only to keep its custom VJP: any other runs its decomposition.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nbops import ops
from nbops.autodiff.dispatch import apply
from nbops.autodiff.rules import Function
from nbops.autodiff.tensor import Tensor
from nbops.ir import Kind, Op, Value, dims
from nbops.ir.dims import Dim, Shape
from nbops.ops.common import Axes, replaced
from nbops.ops.shapes.slicing import WHOLE, Index, sliced_shape


class Examples(NamedTuple):
    """An array for each example, along the Tensor's first axis, or one array for them all."""

    tensor: Tensor
    is_batched: bool

    @property
    def shape(self) -> Shape:
        """Of one example."""
        return self.tensor.shape[self.is_batched :]

    @property
    def dtype(self) -> np.dtype:
        return self.tensor.dtype

    def value(self) -> Value:
        """What stands for one example in a trace."""
        return Value(self.shape, self.dtype, self.tensor._device)

    def stacked(self, size: Dim) -> Tensor:
        """With a batch axis in any case."""
        return (
            self.tensor if self.is_batched else ops.broadcast_to(self.tensor, (size, *self.shape))
        )

    def aligned(self, ndim: int) -> Tensor:
        """Ready to broadcast against a batch of arrays of ``ndim`` dimensions."""
        missing = ndim - len(self.shape)
        if not (self.is_batched and missing):
            return self.tensor
        return self.tensor.reshape(self.tensor.shape[0], *[1] * missing, *self.shape)


def batch_size(operands: Sequence[Examples]) -> Dim:
    return next(x.tensor.shape[0] for x in operands if x.is_batched)


def moved(x: Tensor, source: int, destination: int) -> Tensor:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(destination, source)
    return x if source == destination else x.transpose(order)


def _stacked(*operands: Examples) -> list[Tensor]:
    return [x.stacked(batch_size(operands)) for x in operands]


def _merged(x: Tensor, axis: int) -> Tensor:
    """With the batch as the slower part of one of an example's axes."""
    size, *shape = x.shape
    return moved(x, 0, axis).reshape(replaced(tuple(shape), axis, size * shape[axis]))


def _parted(y: Tensor, axis: int, size: Dim, length: Dim) -> Tensor:
    """The inverse of ``_merged``."""
    return moved(y.reshape(replaced(y.shape, axis, size, length)), axis, 0)


def _later(axis: int | Axes) -> int | Axes:
    return axis + 1 if isinstance(axis, int) else tuple(each + 1 for each in axis)


_RULES: dict[str, Function] = {}


def rule_for(op: Op) -> Function | None:
    if not op.builtin:
        return None
    by_kind = {Kind.ELEMENTWISE: _broadcasting, Kind.REDUCTION: _along_axes}
    return _RULES.get(op.name) or by_kind.get(op.kind)


def _rule(names: str) -> Function:
    def register(rule: Function) -> Function:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


@_rule("identity stop_gradient barrier to_device check_labels last_writes")
@_rule("relu relu6 gelu silu leaky_relu elu softplus hardswish clip logaddexp")
@_rule("solve pinv check_cutoff cholesky eigh svd det slogdet cofactors det_hessian")
def _broadcasting(op: Op, *operands: Examples, **attrs: Any) -> Any:
    """For ops that broadcast along their leading axes."""
    ndim = max(len(x.shape) for x in operands)
    return apply(op, [x.aligned(ndim) for x in operands], attrs)


@_rule("softmax logsumexp mean norm cumsum cumprod recurrence argsort concatenate split")
def _along_axes(op: Op, *operands: Examples, axis: Any, **attrs: Any) -> Any:
    return apply(op, _stacked(*operands), {"axis": _later(axis), **attrs})


@_rule("argmax argmin")
def _position(op: Op, x: Examples, *, axis: Axes, keepdims: bool) -> Tensor:
    if len(axis) == 1:
        return _along_axes(op, x, axis=axis, keepdims=keepdims)
    size = batch_size([x])
    found = apply(
        op, [x.tensor.reshape(size, math.prod(x.shape))], {"axis": (1,), "keepdims": True}
    )
    return found.reshape(size, *[1] * (len(x.shape) * keepdims))


@_rule("matmul")
def _matmul(op: Op, a: Examples, b: Examples) -> Tensor:
    """A matrix that all examples share is read once, by one tall product."""
    if not b.is_batched and len(b.shape) == 2:
        *rows, depth = a.tensor.shape
        return (a.tensor.reshape(math.prod(rows), depth) @ b.tensor).reshape(*rows, b.shape[1])
    if not a.is_batched and len(a.shape) == 2 and b.shape[-1] == 1:
        return _matmul(op, Examples(b.tensor.mT, True), Examples(a.tensor.T, False)).mT
    return _broadcasting(op, a, b)


# Layout


@_rule("reshape")
def _reshape(op: Op, x: Examples, *, shape: Shape) -> Tensor:
    return apply(op, [x.tensor], {"shape": (batch_size([x]), *shape)})


@_rule("broadcast_to")
def _broadcast(op: Op, x: Examples, *, shape: Shape) -> Tensor:
    return apply(op, [x.aligned(len(shape))], {"shape": (batch_size([x]), *shape)})


@_rule("sum_to")
def _sum_to(op: Op, x: Examples, *, shape: Shape) -> Tensor:
    size, ones = batch_size([x]), [1] * (len(x.shape) - len(shape))
    return apply(op, [x.tensor], {"shape": (size, *ones, *shape)}).reshape(size, *shape)


@_rule("transpose")
def _transpose(op: Op, x: Examples, *, axes: Axes) -> Tensor:
    return apply(op, [x.tensor], {"axes": (0, *[axis + 1 for axis in axes])})


@_rule("slice unslice")
def _slice(op: Op, x: Examples, *, index: Index, **attrs: Shape) -> Tensor:
    shapes = {name: (batch_size([x]), *shape) for name, shape in attrs.items()}
    return apply(op, [x.tensor], {"index": (WHOLE, *index), **shapes})


@_rule("set_slice")
def _set_slice(op: Op, x: Examples, value: Examples, *, index: Index) -> Tensor:
    operands = x.stacked(batch_size([x, value])), value.aligned(len(sliced_shape(x.shape, index)))
    return apply(op, operands, {"index": (WHOLE, *index)})


@_rule("pad")
def _pad(op: Op, x: Examples, *, widths: Any, value: float) -> Tensor:
    return apply(op, [x.tensor], {"widths": ((0, 0), *widths), "value": value})


# Indexing


@_rule("take_along_axis")
def _take_along_axis(op: Op, x: Examples, indices: Examples, *, axis: int) -> Tensor:
    operands = [each.tensor if each.is_batched else each.stacked(1) for each in (x, indices)]
    return apply(op, operands, {"axis": axis + 1})


@_rule("scatter_add")
def _scatter_add(op: Op, x: Examples, indices: Examples, updates: Examples, *, axis: int) -> Tensor:
    size = batch_size([x, indices, updates])
    operands = x.stacked(size), indices.stacked(size), updates.aligned(len(x.shape))
    return apply(op, operands, {"axis": axis + 1})


def _picked_ndim(indices: Sequence[Examples]) -> int:
    return max(len(index.shape) for index in indices)


def _with_example_numbers(indices: Sequence[Examples]) -> list[Tensor]:
    """Indices for an array that has its batch axis just before the axes that they address."""
    numbers = ops.arange(batch_size(indices), device=indices[0].tensor._device)
    return [index.aligned(_picked_ndim(indices)) for index in (Examples(numbers, True), *indices)]


@_rule("gather")
def _gather(op: Op, x: Examples, *indices: Examples, axis: int) -> Tensor:
    if not any(index.is_batched for index in indices):
        return apply(op, [each.tensor for each in (x, *indices)], {"axis": axis + 1})
    numbers, *others = _with_example_numbers(indices)
    operands = [moved(x.tensor, 0, axis), numbers] if x.is_batched else [x.tensor]
    return moved(apply(op, [*operands, *others], {"axis": axis}), axis, 0)


@_rule("index_add")
def _index_add(op: Op, x: Examples, updates: Examples, *indices: Examples, axis: int) -> Tensor:
    size = batch_size([x, updates, *indices])
    ndim = len(x.shape) - len(indices) + _picked_ndim(indices)
    if not any(index.is_batched for index in indices):
        operands = x.stacked(size), updates.aligned(ndim), *[index.tensor for index in indices]
        return apply(op, operands, {"axis": axis + 1})
    added = Examples(updates.stacked(size), True).aligned(ndim)
    arrays = [moved(each, 0, axis) for each in (x.stacked(size), added)]
    return moved(apply(op, [*arrays, *_with_example_numbers(indices)], {"axis": axis}), axis, 0)


# Layers


@_rule("uniform")
def _uniform(op: Op, seeds: Examples, *, shape: Shape) -> Tensor:
    return apply(op, [seeds.tensor], {"shape": shape})


@_rule("layer_norm")
def _layer_norm(op: Op, x: Examples, *affine: Examples, axis: Axes, eps: float) -> Any:
    operands = x.stacked(batch_size([x, *affine])), *[v.aligned(len(x.shape)) for v in affine]
    return apply(op, operands, {"axis": _later(axis), "eps": eps})


@_rule("batch_norm")
def _batch_norm(op: Op, *operands: Examples, eps: float) -> list[Tensor]:
    """Each example has statistics of its own, as each channel has."""
    size, channels = batch_size(operands), operands[0].shape[-1]
    results = apply(op, [_merged(x, x.ndim - 2) for x in _stacked(*operands)], {"eps": eps})
    return [_parted(y, y.ndim - 1, size, channels) for y in results]


@_rule("max_pool2d max_unpool2d max_pick2d avg_pool2d avg_unpool2d")
def _pooling(op: Op, *operands: Examples, **attrs: Any) -> list[Tensor]:
    size, images = batch_size(operands), operands[0].shape[0]
    if "shape" in attrs:
        attrs["shape"] = replaced(attrs["shape"], 0, size * images)
    results = apply(op, [_merged(x, 0) for x in _stacked(*operands)], attrs)
    return [_parted(y, 0, size, images) for y in (results if op.multiple else [results])]


@_rule("conv2d conv2d_dgrad conv2d_wgrad")
def _convolution(op: Op, a: Examples, b: Examples, **attrs: Any) -> Tensor:
    """Examples that share a filter are further images. Otherwise they are further groups."""
    size, (result,) = batch_size([a, b]), op.result_specs([a, b], attrs)
    if size == 0:
        return ops.zeros((0, *result.shape), result.dtype, device=a.tensor._device)
    gives_filter = "weight_shape" in attrs
    if gives_filter or b.is_batched:
        second, axis = (3, 0) if gives_filter else (0, 3)
        operands = _merged(a.stacked(size), 3), _merged(b.stacked(size), second)
        attrs["groups"] = dims.larger(attrs["groups"] * size, 1)
    else:
        operands, axis = (_merged(a.tensor, 0), b.tensor), 0
    for name in attrs.keys() & {"input_shape", "weight_shape"}:
        attrs[name] = replaced(result.shape, axis, size * result.shape[axis])
    return _parted(apply(op, operands, attrs), axis, size, result.shape[axis])
