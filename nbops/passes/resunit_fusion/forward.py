"""Fusing the forward pass. It comes after the backward, which leaves ReLUs with fewer readers."""

import math

from nbops.ir import Node, Value
from nbops.ops.layers import resunit
from nbops.ops.layers.batch_norm import RUNNING_STATISTICS, SCALE
from nbops.passes.resunit_fusion.graph import Graph, fused_node, geometry_of
from nbops.passes.resunit_fusion.units import Norm, ResUnit


def fuse(graph: Graph, units: list[ResUnit]) -> None:
    norms = [norm for unit in units for norm in unit.norms]
    convs = {norm: conv for norm in norms if norm.is_training and (conv := _conv_of(graph, norm))}
    fused_convs = set(map(id, convs.values()))
    prologues: dict[int, Norm] = {}
    for unit in units:
        reader = _loading_reader(graph, unit)
        if id(reader) in fused_convs:
            prologues[id(reader)] = unit.norms[0]
            graph.replace(unit.relu)
        elif unit.add is not None or not _fold(graph, unit.norms[0], unit.relu):
            _write_out(graph, unit)

    for norm in norms:
        if norm in convs:
            _fuse_with_conv(graph, norm, convs[norm], prologues.get(id(convs[norm])))
        elif norm.is_training:
            operands, eps = {"x": norm.input, "gamma": norm.gamma}, norm.node.attrs["eps"]
            node = fused_node(resunit.STATISTICS, operands, _statistics(norm), eps=eps)
            graph.replace(norm.node, node)
        else:
            graph.replace(norm.node, _scale(norm))

    for node in graph.nodes:
        if node.name == "batch_norm" and not graph.is_replaced(node):
            _fold(graph, Norm(node), None)


def _conv_of(graph: Graph, norm: Norm) -> Node | None:
    """The convolution that makes the norm's input, if that can wait for the norm's operands."""
    readers = graph.readers(norm.input)
    if all(reader is norm.node or reader.name == "batch_norm_grad" for reader in readers):
        return graph.producer(norm.input, "conv2d")
    return None


def _loading_reader(graph: Graph, unit: ResUnit) -> Node | None:
    """The one node that still reads a plain unit's result, if it takes it as its first operand."""
    if unit.add is not None or graph.is_returned(unit.output):
        return None
    readers = [
        reader
        for reader in graph.readers(unit.output)
        if reader.name not in ("relu_grad", "conv2d_grad") or not graph.is_replaced(reader)
    ]
    return readers[0] if len(readers) == 1 and readers[0].inputs[0] is unit.output else None


def _affine(norm: Norm, suffix: str = "") -> dict[str, Value]:
    vectors = {"mean": norm.mean, "scale": norm.scale, "bias": norm.beta}
    return {name + suffix: vector for name, vector in vectors.items()}


def _statistics(norm: Norm) -> dict[str, Value]:
    return {"mean": norm.mean, "var": norm.var, "inv_std": norm.inv_std, "scale": norm.scale}


def _scale(norm: Norm) -> Node:
    attrs = {"eps": norm.node.attrs["eps"], "dtype": norm.scale.dtype}
    return Node(SCALE, (norm.gamma, norm.var), (norm.scale,), attrs)


def _write_out(graph: Graph, unit: ResUnit) -> None:
    operands = {} if unit.residual is None else {"x2": unit.residual}
    for suffix, norm in zip("12", unit.norms, strict=False):
        operands |= {"x" + suffix: norm.input, **_affine(norm, suffix)}
    graph.replace(unit.relu, fused_node(resunit.ADD_RELU, operands, {"output": unit.output}))
    if unit.add is not None:
        graph.replace(unit.add)


def _fuse_with_conv(graph: Graph, norm: Norm, conv: Node, prologue: Norm | None) -> None:
    operands = {"x": conv.inputs[0], "weight": conv.inputs[1], "gamma": norm.gamma}
    if prologue is not None:
        operands |= {"x": prologue.input, **_affine(prologue)}
    results = {"output": norm.input, **_statistics(norm)}
    attrs = {**geometry_of(conv), "eps": norm.node.attrs["eps"], "momentum": 0.0}
    if update := _running_update(graph, norm):
        names = "running_mean", "running_var"
        operands.update(zip(names, update.inputs[2:], strict=True))
        results.update(zip(names, update.outputs, strict=True))
        attrs["momentum"] = update.attrs["momentum"]
        graph.replace(update)
    graph.replace(conv)
    graph.replace(norm.node, fused_node(resunit.CONV_BN, operands, results, **attrs))


def _running_update(graph: Graph, norm: Norm) -> Node | None:
    """The update of the norm's running statistics, if the kernel can make it in passing."""
    for node in graph.readers(norm.mean):
        if (
            node.op is RUNNING_STATISTICS
            and node.inputs[:2] == (norm.mean, norm.var)
            and node.attrs["count"] == math.prod(norm.input.shape[:-1])
            and all(old.dtype == norm.mean.dtype for old in node.inputs[2:])
            and not any(map(graph.producer, node.inputs[2:]))
        ):
            return node
    return None


def _fold(graph: Graph, norm: Norm, relu: Node | None) -> bool:
    """Make an inference-mode norm, and a ReLU after it, part of the convolution before it."""
    conv = graph.producer(norm.input, "conv2d")
    if norm.is_training or conv is None or not graph.is_private(norm.input):
        return False
    operands = {"x": conv.inputs[0], "weight": conv.inputs[1], **_affine(norm)}
    results = {"output": norm.output if relu is None else relu.outputs[0]}
    attrs = {**geometry_of(conv), "relu": relu is not None}
    graph.replace(conv, fused_node(resunit.FOLDED_CONV, operands, results, **attrs))
    graph.replace(norm.node, _scale(norm))
    if relu is not None:
        graph.replace(relu)
    return True
