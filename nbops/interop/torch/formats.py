"""Giving each tensor the memory format that PyTorch would, wherever that could be told.

Our results are channels-last. They stay so through ops whose values do not depend on it, so that a
network is not transposed at every layer. A view, a random mask or the caller gets PyTorch's.
"""

import operator

import torch
from torch import Tensor, fx
from torch.nn import functional

from nbops.interop.torch import layers
from nbops.interop.torch.calls import example_of, is_call, kind_of, reads_only_a_shape
from nbops.interop.torch.effects import target_of

_CHANNELS_LAST = (0, 2, 3, 1)
# None of these returns a view, except of what it writes to.
_INDIFFERENT = {
    *("add", "sub", "mul", "div", "truediv", "iadd", "isub", "imul", "itruediv", "cat", "mean"),
    *("sigmoid", "silu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "interpolate"),
    *("max_pool2d", "avg_pool2d", "adaptive_avg_pool2d", "adaptive_max_pool2d"),
}
_LIBRARIES = (torch, functional, operator)


def restore_formats(graph: fx.Graph, ours: set[fx.Node], written: set[fx.Node]) -> None:
    """``ours`` are channels-last. ``written`` are changed in place later, so can have no copy."""
    moved: set[fx.Node] = set()
    for node in list(graph.nodes):
        followed = [target_of(node)] if target_of(node) else node.all_input_nodes
        if node not in ours and moved.isdisjoint(followed):
            continue
        if (example := example_of(node)) is None or example.ndim != 4:
            continue
        if (order := _axis_order(example)) == _CHANNELS_LAST:
            continue
        sensitive = [user for user in node.users if not _is_indifferent(user)]
        if sensitive and node in written:
            sensitive = list(node.users)
        else:
            moved.add(node)
        if sensitive:
            with graph.inserting_after(node):
                restored = graph.call_function(stored_in_order, (node, order))
            node.replace_all_uses_with(restored, sensitive.__contains__)


def stored_in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(x.ndim)])


def _axis_order(example: Tensor) -> tuple[int, ...]:
    """From the slowest in memory. An axis of one element may be anywhere."""
    if example.is_contiguous(memory_format=torch.channels_last):
        return _CHANNELS_LAST
    return (0, 1, 2, 3) if example.is_contiguous() else example.dim_order()


def _is_indifferent(node: fx.Node) -> bool:
    if reads_only_a_shape(node) or getattr(node.target, "__module__", None) == layers.__name__:
        return True
    example = example_of(node)
    if not is_call(node) or "out" in node.kwargs or example is None or example.ndim > 4:
        return False
    if kind_of(node):
        return True
    if node.op == "call_method":
        return node.target.removesuffix("_") in _INDIFFERENT
    known = (getattr(library, name, None) for library in _LIBRARIES for name in _INDIFFERENT)
    return node.target in known
