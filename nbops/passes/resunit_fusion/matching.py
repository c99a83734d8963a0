"""Finding a unit's backward ops: those of a convolution, the ReLU, the add and the norms."""

from collections.abc import Sequence
from typing import NamedTuple

from nbops.autodiff.rules import gradient_operands, spread
from nbops.ir import Node, Value
from nbops.ops.layers.resunit import is_one_by_one
from nbops.passes.resunit_fusion.graph import Graph, Unfusable
from nbops.passes.resunit_fusion.units import Norm, ResUnit


class Pooling(NamedTuple):
    forward: Node
    backward: Node


class Backward(NamedTuple):
    """The backward nodes that one fused op replaces."""

    unit: ResUnit
    relu_grad: Node
    add_grad: Node | None
    norm_grads: list[Node]
    pooling: Pooling | None  # between the ReLU and all that follows
    conv_grad: Node | None = None
    others: Sequence[Value] = ()  # the other gradients that reach the convolution's input
    sums: Sequence[Node] = ()  # the adds that total them all

    @property
    def activation(self) -> Value:
        return self.pooling.forward.outputs[0] if self.pooling else self.unit.output

    @property
    def gradient(self) -> Value:
        """At the activation."""
        return (self.pooling.backward if self.pooling else self.relu_grad).inputs[0]


def pooling_of(graph: Graph, relu_grad: Node) -> Pooling | None:
    """The max pool of the ReLU's result, if the gradient comes from there alone."""
    unpooled, activation = relu_grad.inputs
    pool_grad = graph.producer(unpooled, "max_pool2d_grad")
    if pool_grad is None or not graph.is_private(unpooled):
        return None
    pool = graph.producer(pool_grad.inputs[1], "max_pool2d")
    return Pooling(pool, pool_grad) if pool and pool.inputs[0] is activation else None


def gradients_of(node: Node) -> list[Value | None]:
    """A backward node's result for each input of the forward op, or None if it is not wanted."""
    return spread(node.outputs, node.attrs["wanted"])


def skips_pixels(conv_grad: Node) -> bool:
    """Whether the data gradient is zero but at every stride-th row and column."""
    attrs = conv_grad.attrs
    return attrs["stride"] != (1, 1) and is_one_by_one(attrs["inputs"][1].shape, attrs["padding"])


class Matcher:
    """Finds the ``Backward`` of a unit, or raises ``Unfusable``."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        convs = [node for node in graph.nodes if node.name == "conv2d_grad"]
        self._follows = graph.latest(n.outputs[-1] for n in convs if n.attrs["wanted"][1])

    def match(self, unit: ResUnit, relu_grad: Node) -> Backward:
        if not all(norm.is_training for norm in unit.norms):
            raise Unfusable("its batch norm is in inference mode")
        pooling = pooling_of(self._graph, relu_grad)
        pooling = pooling if pooling and unit.can_fuse(pooling.forward) else None
        match = Backward(unit, relu_grad, None, [], pooling)
        try:
            match = self._with_conv(match)
        except Unfusable:
            if not unit.has_gpu_kernels:
                raise
        add_grad, norm_grads = self._after_relu(unit, relu_grad.outputs[0])
        return match._replace(add_grad=add_grad, norm_grads=norm_grads)

    def _with_conv(self, match: Backward) -> Backward:
        terms, sums = self._terms(match.gradient)
        conv_grad = self._conv_grad(match.activation, terms)
        others = [term for term in terms if term is not conv_grad.outputs[0]]
        # The fused op gives the weight gradient only once it has these, so they must not need it.
        if any(self._follows[term] >= self._graph.position(conv_grad) for term in others):
            raise Unfusable("its gradient depends on a weight gradient")
        return match._replace(conv_grad=conv_grad, others=others, sums=sums)

    def _terms(self, total: Value) -> tuple[list[Value], list[Node]]:
        """The values that add up to ``total``, and the adds, whose results nothing else needs."""
        terms, sums, waiting = [], [], [total]
        while waiting:
            value = waiting.pop()
            add = self._graph.producer(value, "add") if self._graph.is_private(value) else None
            if add is not None and all(part.shape == value.shape for part in add.inputs):
                sums.append(add)
                waiting += reversed(add.inputs)
            else:
                terms.append(value)
        return terms, sums

    def _conv_grad(self, activation: Value, terms: list[Value]) -> Node:
        found = []
        reason = "its gradient does not come from a convolution"
        for term in terms:
            node = self._graph.producer(term, "conv2d_grad")
            if node is None or term is not gradients_of(node)[0]:
                continue
            if not self._graph.is_private(term):
                reason = "the convolution's data gradient is used elsewhere"
            elif not node.attrs["wanted"][1]:
                reason = "the convolution's weight needs no gradient"
            elif gradient_operands(node).inputs[0] is activation:
                found.append(node)
        if not found:
            raise Unfusable(reason)
        return min(found, key=skips_pixels)

    def _after_relu(self, unit: ResUnit, masked: Value) -> tuple[Node | None, list[Node]]:
        graph, copies, add_grad = self._graph, [masked], None
        if unit.add is not None and graph.is_private(masked):
            (reader,) = graph.readers(masked)
            if reader.name == "add_grad" and all(y.shape == masked.shape for y in reader.outputs):
                add_grad, copies = reader, list(reader.outputs)
        readers = [reader for copy in copies for reader in graph.readers(copy)]
        norm_grads = [_norm_grad(norm, readers, copies) for norm in unit.norms]
        is_seen = len(readers) > len(norm_grads) or any(map(graph.is_returned, copies))
        if is_seen and unit.residual is None:
            raise Unfusable("its result is used elsewhere")
        return add_grad, norm_grads


def _norm_grad(norm: Norm, readers: list[Node], cotangents: list[Value]) -> Node:
    for node in readers:
        if node.name == "batch_norm_grad":
            g, y, *_ = gradient_operands(node)
            if g[0] in cotangents and y[1:] == [norm.mean, norm.var]:
                if any(node.attrs["given"][1:]):
                    raise Unfusable("the batch statistics have gradients of their own")
                return node
    raise Unfusable("its result does not go straight to the backward of its batch norm")
