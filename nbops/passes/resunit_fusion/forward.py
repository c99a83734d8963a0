"""Fusing the forward pass. It comes after the backward, which leaves ReLUs with fewer readers."""

import math
from typing import Any

from nbops.ir import Node, Value
from nbops.ops.layers import resunit
from nbops.ops.layers.batch_norm import RUNNING_STATISTICS, SCALE
from nbops.passes.resunit_fusion.graph import Graph, fused_node, geometry_of
from nbops.passes.resunit_fusion.units import Norm, ResUnit

_BACKWARD = ("relu_grad", "relu6_grad", "conv2d_grad")


def fuse(graph: Graph, units: list[ResUnit]) -> None:
    norms = [norm for unit in units for norm in unit.norms]
    convs = {norm: conv for norm in norms if norm.is_training and (conv := _conv_of(graph, norm))}
    norm_after = {id(conv): norm for norm, conv in convs.items()}
    follows = graph.latest(unit.output for unit in units)
    prologues: dict[int, ResUnit] = {}
    for unit in units:
        _fuse_pools(graph, unit)
        if conv := _loading_reader(graph, unit, norm_after, follows):
            prologues[id(conv)] = unit
            for node in filter(None, (unit.relu, unit.add)):
                graph.replace(node)
        elif unit.add is not None or unit.is_capped or not _fold(graph, unit.norms[0], unit.relu):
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


def _loading_reader(
    graph: Graph, unit: ResUnit, norm_after: dict[int, Norm], follows: dict[Value, int]
) -> Node | None:
    """The fused convolution that is to form the unit's result as it loads."""
    readers = graph.readers(unit.output)
    convs = [n for n in readers if id(n) in norm_after and n.inputs[0] is unit.output]
    if not unit.has_gpu_kernels:  # so it cannot store it too
        left = [n for n in readers if n.name not in _BACKWARD or not graph.is_replaced(n)]
        is_alone = unit.add is None and len(left) == 1 and not graph.is_returned(unit.output)
        return convs[0] if convs and is_alone else None

    def is_ready(conv: Node) -> bool:
        """Other readers will wait for it, so it must not wait for them."""
        needed = conv.inputs[1], norm_after[id(conv)].gamma
        is_empty = 0 in conv.outputs[0].shape
        return not is_empty and max(map(follows.__getitem__, needed)) < graph.position(unit.relu)

    def reads_once(conv: Node) -> bool:
        is_dense = conv.attrs["stride"] == (1, 1)
        return is_dense and resunit.is_one_by_one(conv.inputs[1].shape, conv.attrs["padding"])

    return max(filter(is_ready, convs), key=reads_once, default=None)


def _fuse_pools(graph: Graph, unit: ResUnit) -> None:
    """They read the batch norm's input. If nothing else reads the unit's result, it is pruned."""
    for pool in filter(unit.can_fuse, graph.readers(unit.output)):
        operands = {"x": unit.norms[0].input, **_affine(unit.norms[0])}
        kept = {"picked": unit.picked[id(pool)]} if id(pool) in unit.picked else {}
        results = {"output": pool.outputs[0], "winners": pool.outputs[1], **kept}
        attrs = {**pool.attrs, "keeps": tuple(kept)}
        graph.replace(pool, fused_node(resunit.POOL, operands, results, **attrs))


def _branches(unit: ResUnit, first: str) -> dict[str, Value]:
    """The operands that the unit's result is made from. One branch's names end in ``first``."""
    operands = {} if unit.residual is None else {"x2": unit.residual}
    for suffix, norm in zip((first, "2"), unit.norms, strict=False):
        operands |= {"x" + suffix: norm.input, **_affine(norm, suffix)}
    return operands


def _affine(norm: Norm, suffix: str = "") -> dict[str, Value]:
    vectors = {"mean": norm.mean, "scale": norm.scale, "bias": norm.beta}
    return {name + suffix: vector for name, vector in vectors.items()}


def _statistics(norm: Norm) -> dict[str, Value]:
    return {"mean": norm.mean, "var": norm.var, "inv_std": norm.inv_std, "scale": norm.scale}


def _scale(norm: Norm) -> Node:
    attrs = {"eps": norm.node.attrs["eps"], "dtype": norm.scale.dtype}
    return Node(SCALE, (norm.gamma, norm.var), (norm.scale,), attrs)


def _write_out(graph: Graph, unit: ResUnit) -> None:
    kept = {"mask": unit.mask} if unit.mask else {}
    results = {"output": unit.output, **kept}
    attrs: dict[str, Any] = unit.attrs | ({"keeps": tuple(kept)} if kept else {})
    graph.replace(unit.relu, fused_node(resunit.ADD_RELU, _branches(unit, "1"), results, **attrs))
    if unit.add is not None:
        graph.replace(unit.add)


def _fuse_with_conv(graph: Graph, norm: Norm, conv: Node, prologue: ResUnit | None) -> None:
    operands = {"x": conv.inputs[0], "weight": conv.inputs[1], "gamma": norm.gamma}
    results = {"output": norm.input, **_statistics(norm)}
    attrs = {**geometry_of(conv), "eps": norm.node.attrs["eps"], "momentum": 0.0}
    if prologue is not None:
        operands |= _branches(prologue, "")
        attrs |= prologue.attrs
        if prologue.has_gpu_kernels and _is_read_again(graph, prologue):
            kept = {"activation": prologue.output} | (
                {"mask": prologue.mask} if prologue.mask else {}
            )
            results, attrs = results | kept, attrs | {"keeps": tuple(kept)}
    if update := _running_update(graph, norm):
        names = "running_mean", "running_var"
        operands.update(zip(names, update.inputs[2:], strict=True))
        results.update(zip(names, update.outputs, strict=True))
        attrs["momentum"] = update.attrs["momentum"]
        graph.replace(update)
    graph.replace(conv)
    graph.replace(norm.node, fused_node(resunit.CONV_BN, operands, results, **attrs))


def _is_read_again(graph: Graph, unit: ResUnit) -> bool:
    spared = set(map(id, unit.recomputed_for))
    left = [reader for reader in graph.readers(unit.output) if id(reader) not in spared]
    return len(left) > 1 or graph.is_returned(unit.output)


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
