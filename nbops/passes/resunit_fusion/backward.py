"""Fusing the backward of convolution, ReLU and batch norm into ``fused_dconv_drelu_dbn``."""

from collections.abc import Sequence
from typing import Any

from nbops.autodiff.rules import gradient_operands
from nbops.ir import Node, Spec, Value
from nbops.ops.elementwise.arithmetic import ADD
from nbops.ops.layers import resunit
from nbops.ops.layers.convolution import CONV2D_DGRAD, CONV2D_WGRAD
from nbops.passes.resunit_fusion.graph import (
    Graph,
    Unfusable,
    fused_node,
    geometry_of,
    like,
    new_node,
)
from nbops.passes.resunit_fusion.matching import (
    Backward,
    Matcher,
    gradients_of,
    pooling_of,
    skips_pixels,
)
from nbops.passes.resunit_fusion.units import Norm, ResUnit
from nbops.runtime.devices import CPU, Device

Named = dict[str, Value]


def saves_traffic(device: Device) -> bool:
    """Whether pending and subsampled gradients pay on the device.

    The cpu would form a pending gradient again for each block that it packs, which costs more than
    writing it once, and would put a subsampled one's zeros back.
    """
    return device is not CPU


def fuse(graph: Graph, units: list[ResUnit]) -> None:
    matcher, matches = Matcher(graph), []
    for unit in units:
        for node in graph.readers(unit.output):
            if node.op.gradient_of is unit.relu.op and node.inputs[1] is unit.output:
                try:
                    matches.append(matcher.match(unit, node))
                except Unfusable as reason:
                    _mask_before_unpooling(graph, node)
                    graph.skip(node, reason)
    _Emitter(graph, matches).emit()


def _mask_before_unpooling(graph: Graph, relu_grad: Node) -> None:
    """Only a window's maximum has a gradient, so the pooled image serves as the ReLU's mask.

    That is less work, and the ReLU's result need not be saved.
    """
    if (pooling := pooling_of(graph, relu_grad)) is None:
        return
    pool, pool_grad = pooling
    gradient, winners = pool_grad.inputs
    attrs = {**relu_grad.attrs, "inputs": (Spec.of(gradient),)}
    mask = new_node(relu_grad.op, (gradient, pool.outputs[0]), attrs)
    unpool = pool_grad._replace(inputs=(*mask.outputs, winners), outputs=relu_grad.outputs)
    graph.replace(pool_grad)
    graph.replace(relu_grad, mask, unpool)


def _coefficients(norm: Norm) -> Value:
    return Value((4, *norm.mean.shape), norm.mean.dtype, norm.input.device)


class _Emitter:
    def __init__(self, graph: Graph, matches: list[Backward]) -> None:
        self._graph = graph
        self._matches = matches
        #: For each input gradient of a norm that is never written, the operands that stand for it.
        self._pending: dict[Value, dict[str, Value]] = {}
        #: For each data gradient that is made without its zeros, the value that holds the rest.
        self._compact: dict[Value, Value] = {}

    def emit(self) -> None:
        for match in self._matches:
            self._plan_deferral(match)
        for match in self._matches:
            self._emit_fused(match)
        for node in self._graph.nodes:
            if (
                node.name == "conv2d_grad"
                and not self._graph.is_replaced(node)
                and (node.inputs[0] in self._pending or node.outputs[0] in self._compact)
            ):
                self._emit_conv_grad(node)

    def _plan_deferral(self, match: Backward) -> None:
        """The kernel defers the input gradients of all its norms, or of none."""
        gradients = [gradients_of(node)[0] for node in match.norm_grads]
        if match.pooling or not all(dx and self._is_cheap_to_form(dx) for dx in gradients):
            return
        masked = match.relu_grad.outputs[0]
        for norm, dx in zip(match.unit.norms, gradients, strict=True):
            parts = masked, norm.input, _coefficients(norm)
            assert dx is not None
            self._pending[dx] = dict(zip(resunit.PENDING, parts, strict=True))

    def _is_cheap_to_form(self, gradient: Value) -> bool:
        """A larger filter would form each element again for each of its taps."""
        if self._graph.is_returned(gradient) or not saves_traffic(gradient.device):
            return False
        return all(
            reader.name == "conv2d_grad"
            and gradient not in reader.inputs[1:]
            and reader.attrs["inputs"][1].shape[2:] == (1, 1)
            for reader in self._graph.readers(gradient)
        )

    def _grad_output(self, conv_grad: Node) -> dict[str, Value]:
        dy = conv_grad.inputs[0]
        return dict(self._pending.get(dy) or {"grad_output": dy})

    def _emit_fused(self, match: Backward) -> None:
        unit, masked = match.unit, match.relu_grad.outputs[0]
        operands, results = self._of_norms(match)
        if unit.add is not None and unit.has_gpu_kernels:
            bits = resunit.mask_spec(unit.output)
            operands["mask"] = unit.mask = unit.mask or Value(bits.shape, bits.dtype, masked.device)
        elif unit.residual is not None:
            operands["residual"] = unit.residual
        if unit.residual is not None or "coefficients" in results:
            results["masked"] = masked
        unpool = self._unpool(match, operands, results) if match.pooling else None

        attrs: dict[str, Any] = {"defer": "coefficients" in results, **unit.attrs}
        sums: list[Node] = []
        if conv_grad := match.conv_grad:
            operands |= self._grad_output(conv_grad)
            operands["weight"] = gradient_operands(conv_grad).inputs[1]
            results["weight"] = conv_grad.outputs[1]
            attrs |= geometry_of(conv_grad)
            # Reading it beats forming it from two arrays, and on a GPU's tensor cores forming it
            # at all. A depthwise kernel forms each element once, and is bound by its bytes.
            is_depthwise = attrs["groups"] > 1 and operands["weight"].shape[1] == 1
            if unit.add is not None or (unit.has_gpu_kernels and not is_depthwise):
                operands["conv_input"] = match.activation
            else:
                unit.recomputed_for += match.relu_grad, conv_grad
            if match.others:
                operands["grad_add"], attrs["grad_add_stride"], sums = self._grad_add(match.others)
        else:
            operands["grad_output"] = match.gradient
        op = resunit.BACKWARD if conv_grad else resunit.NORM_BACKWARD
        fused = fused_node(op, operands, results, **attrs)
        self._graph.replace(match.relu_grad, *sums, fused, *filter(None, [unpool]))
        for node in filter(None, (conv_grad, *match.sums, *match.norm_grads, match.add_grad)):
            self._graph.replace(node)
        for copy in match.add_grad.outputs if match.add_grad else ():
            self._graph.rename(copy, masked)

    def _of_norms(self, match: Backward) -> tuple[Named, Named]:
        """The operands and the results that belong to the batch norms."""
        operands, results = Named(), Named()
        for suffix, norm, node in zip(("", "2"), match.unit.norms, match.norm_grads, strict=False):
            operands |= {field + suffix: getattr(norm, field) for field in resunit.SAVED}
            found = dict(zip(("input", "gamma", "beta"), gradients_of(node), strict=True))
            if pending := self._pending.get(node.outputs[0]):
                found |= {"input": None, "coefficients": pending["grad_coefficients"]}
            results |= {name + suffix: value for name, value in found.items() if value}
        return operands, results

    def _unpool(self, match: Backward, operands: Named, results: Named) -> Node | None:
        """Only a pool's winners have gradients, so the fused op gets them alone, and defers dx."""
        assert match.pooling is not None
        (pool, pool_grad), (norm,) = match.pooling, match.unit.norms
        self._graph.replace(pool_grad)
        operands["input"] = match.unit.picked.setdefault(id(pool), like(match.activation))
        deferred = {"masked": like(match.activation), "coefficients": _coefficients(norm)}
        results |= deferred
        if (dx := results.pop("input", None)) is None:
            return None
        given = {**deferred, "winners": pool.outputs[1], "input": norm.input}
        return fused_node(resunit.UNPOOL, given, {"input": dx}, **pool.attrs)

    def _grad_add(self, terms: Sequence[Value]) -> tuple[Value, tuple[int, int], list[Node]]:
        """The terms' total, the stride of its pixels, and the nodes that add it up."""
        total, *rest = terms
        source = self._graph.producer(total, "conv2d_grad")
        if (
            not rest
            and saves_traffic(total.device)
            and source is not None
            and total is gradients_of(source)[0]
            and skips_pixels(source)
            and self._graph.is_private(total)
        ):
            shape = (*source.inputs[0].shape[:3], total.shape[3])
            self._compact[total] = Value(shape, total.dtype, total.device)
            return self._compact[total], source.attrs["stride"], []
        sums = []
        for term in rest:
            sums.append(Node(ADD, (total, term), (like(total),), {}))
            (total,) = sums[-1].outputs
        return total, (1, 1), sums

    def _emit_conv_grad(self, node: Node) -> None:
        (x, weight), (dx, dw) = gradient_operands(node).inputs, gradients_of(node)
        dy, geometry, nodes = self._grad_output(node), geometry_of(node), []
        if dx is not None:
            stride = (1, 1) if dx in self._compact else geometry["stride"]
            dx = self._compact.get(dx, dx)
            attrs = {**geometry, "stride": stride, "input_shape": dx.shape}
            if "grad_output" in dy:
                nodes.append(Node(CONV2D_DGRAD, (node.inputs[0], weight), (dx,), attrs))
            else:
                operands = {**dy, "weight": weight}
                nodes.append(fused_node(resunit.DATA_GRADIENT, operands, {"x": dx}, **attrs))
        if dw is not None:
            attrs = {**geometry, "weight_shape": dw.shape}
            if "grad_output" in dy:
                nodes.append(Node(CONV2D_WGRAD, (x, node.inputs[0]), (dw,), attrs))
            else:
                operands = {**dy, "x": x}
                nodes.append(fused_node(resunit.WEIGHT_GRADIENT, operands, {"weight": dw}, **attrs))
        self._graph.replace(node, *nodes)
