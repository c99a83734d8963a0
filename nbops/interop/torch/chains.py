"""Finding the chains of batch norm, ReLU and convolution in Dynamo's graph.

The graph is read as a program, in which ``fuse_resunit``'s rules find the ReLUs of batch norms.
What is left to check here is particular to PyTorch: writes in place, modes and mixed types.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from nbops.dtypes import FLOAT32, FLOATS, as_dtype
from nbops.interop.torch.calls import arguments, example_of, kind_of, name_of, reads_only_a_shape
from nbops.interop.torch.effects import Effects, target_of
from nbops.ir import Node, Op, Program, Value
from nbops.passes.resunit_fusion.graph import Graph, Unfusable, like
from nbops.passes.resunit_fusion.units import ResUnit, find_units
from nbops.runtime.devices import CPU


@dataclass
class Chain:
    """The nodes of a ReLU of one or two norms, or of a norm and a residual."""

    norms: list[fx.Node]
    add: fx.Node | None
    residual: fx.Node | None
    relu: fx.Node
    conv: fx.Node | None = None  # that forms it as it loads


class Chains:
    """The chains of one graph, and a reason for each norm that reaches no convolution."""

    def __init__(self, module: fx.GraphModule) -> None:
        self.effects, self.nodes = Effects(module), list(module.graph.nodes)
        self.reasons: dict[fx.Node, str] = {}
        self.found: list[Chain] = []
        for node in filter(reads_only_a_shape, self.nodes):
            node.update_arg(0, _first_of_its_shape(node.args[0]))
        self._readers: dict[fx.Node, list[fx.Node]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for operand in () if reads_only_a_shape(node) else node.all_input_nodes:
                self._readers[operand].append(node)
        self._values = {node: _value_of(node) for node in self.nodes}
        graph = Graph(self._program())
        for unit in find_units(graph):
            self._add(unit)
        for skipped in graph.skipped():
            self.reasons[self.nodes[skipped.index]] = skipped.reason

    def readers(self, node: fx.Node) -> list[fx.Node]:
        """Those that read its elements, in order, in the graph as it was given."""
        return self._readers[node]

    def norm_after(self, conv: fx.Node) -> fx.Node | None:
        """The batch norm that alone reads a convolution, if our kernels can run both."""
        norm, *others = self.readers(conv) or [conv]
        is_norm = kind_of(norm) == "batch_norm" and not others and not self._flaw_of_norm(norm)
        return norm if is_norm and not self._flaw_of_conv(conv, norm) else None

    def _program(self) -> Program:
        """A node for each of the graph's. What has no reader is returned, for its effects."""
        *body, output = self.nodes
        nodes = tuple(map(self._translate, body))
        read = {value for node in nodes for value in node.inputs}
        returned = [*output.all_input_nodes, *(x for x in body if self._values[x] not in read)]
        return Program((), nodes, tuple(self._values[node] for node in returned))

    def _translate(self, source: fx.Node) -> Node:
        kind, result = kind_of(source), self._values[source]
        operands: list[fx.Node] = []
        if not reads_only_a_shape(source):
            fx.map_arg((source.args, source.kwargs), operands.append)
        inputs, outputs = [self._values[x] for x in operands], [result]
        if kind == "batch_norm" and (flaw := self._flaw_of_norm(source)):
            self.reasons[source], kind = flaw, "another batch norm"
        elif kind == "batch_norm":
            given = arguments(source)
            names = "input", "weight", "bias"
            inputs = [self._values.get(given[name]) or like(result) for name in names]
            outputs += like(result), like(result)
        elif kind == "add" and not _is_sum_of_images(source):
            kind = "an add of unlike operands"
        elif kind is None and name_of(source) in ("add", "relu"):
            kind = f"{name_of(source)} with options"
        op = Op(kind or name_of(source), _never, _never, _never, builtin=False)
        return Node(op, tuple(inputs), tuple(outputs), {"source": source})

    def _add(self, unit: ResUnit) -> None:
        norms = [norm.node.attrs["source"] for norm in unit.norms]
        add = unit.add and unit.add.attrs["source"]
        others = [x for x in add.all_input_nodes if x not in norms] if add else []
        chain = Chain(norms, add, next(iter(others), None), unit.relu.attrs["source"])
        try:
            self._check(chain)
            self.found.append(chain)
            chain.conv = self._conv_of(chain)
        except Unfusable as reason:
            self.reasons |= dict.fromkeys(norms, str(reason))

    def _check(self, chain: Chain) -> None:
        effects, steps = self.effects, [*chain.norms, *filter(None, [chain.add]), chain.relu]
        if len({effects.mode[node] for node in steps}) > 1:
            raise Unfusable("a mode, such as autocast or no_grad, changes before its ReLU")
        if effects.later_writers(chain.relu):
            raise Unfusable("its ReLU's result is changed in place")
        residual = chain.residual
        if residual and effects.later_writers(residual):
            is_summed_into = target_of(chain.add) is residual and effects.is_temporary(residual)
            if not is_summed_into:
                raise Unfusable("its shortcut is changed in place")

    def _conv_of(self, chain: Chain) -> fx.Node:
        """It will run where the ReLU's result is first read."""
        readers, position = self.readers(chain.relu), self.effects.position
        names = ", ".join(dict.fromkeys(map(name_of, readers))) or "nothing"
        flaw: str | None = f"its ReLU's result goes to {names}, not to a convolution"
        for conv in readers:
            if kind_of(conv) != "conv2d" or (given := arguments(conv))["input"] is not chain.relu:
                continue
            parameters = filter(None, (given["weight"], given["bias"]))
            if any(x is chain.relu or position[x] >= position[readers[0]] for x in parameters):
                flaw = "the convolution's weight is made after another op reads the ReLU's result"
            elif example_of(conv) is not None and _dtype(conv) != _dtype(chain.relu):
                flaw = "autocast gives the convolution another type"
            elif not (flaw := self._flaw_of_conv(conv, chain.relu)):
                return conv
        raise Unfusable(flaw)

    def _flaw_of_norm(self, norm: fx.Node) -> str | None:
        given = arguments(norm)
        if given["training"] is not True:
            return "it is in inference mode"
        if not _is_image(given["input"]) or not _is_image(norm):
            return "its input is not a batch of floating-point images, on a CPU or a CUDA GPU"
        if any(self.effects.later_writers(given[name]) for name in ("input", "weight", "bias")):
            return "its input or a parameter is changed in place"
        return None

    def _flaw_of_conv(self, conv: fx.Node, neighbour: fx.Node) -> str | None:
        given = arguments(conv)
        if not all(map(_is_image, (given["input"], given["weight"], conv))):
            return "the convolution is not of a batch of floating-point images"
        if geometry_of(conv) is None:
            return "the convolution's padding is uneven, or its settings vary from call to call"
        if self.effects.mode[conv] != self.effects.mode[neighbour]:
            return "a mode, such as autocast or no_grad, changes before the convolution"
        if any(self.effects.later_writers(given[name]) for name in ("weight", "bias")):
            return "the convolution's weight is changed in place"
        return None


def geometry_of(conv: fx.Node) -> list[int] | None:
    """The ops' ``geometry``, or None if they cannot take this one."""

    def pair(value: Any) -> list[Any]:
        return [*value, *value][:2] if isinstance(value, tuple | list) else [value, value]

    given = arguments(conv)
    stride, padding, dilation = (pair(given[name]) for name in ("stride", "padding", "dilation"))
    if isinstance(given["padding"], str) and {*map(type, dilation)} == {int}:
        axes = zip(example_of(given["weight"]).shape[2:], dilation, strict=True)
        totals = [gap * (taps - 1) * (given["padding"] == "same") for taps, gap in axes]
        padding = [None if total % 2 else total // 2 for total in totals]
    geometry = [*stride, *padding, *dilation]
    return geometry if all(type(x) is int for x in (*geometry, given["groups"])) else None


def _never(*arguments: Any) -> Any:
    raise AssertionError("this program is only read")


def _dtype(node: fx.Node) -> str:
    return str(example_of(node).dtype).removeprefix("torch.")


def _shape(node: fx.Node) -> tuple[Any, ...]:
    """Comparing PyTorch's own symbolic sizes would add guards."""
    return tuple(x.node.expr if isinstance(x, torch.SymInt) else x for x in example_of(node).shape)


def _is_image(node: Any) -> bool:
    example = example_of(node)
    if example is None or example.ndim != 4 or example.device.type not in ("cpu", "cuda"):
        return False
    return _dtype(node) in FLOATS and 0 not in _shape(node)


def _is_sum_of_images(add: fx.Node) -> bool:
    nodes = [add, *(arguments(add).get(name) for name in ("input", "other"))]
    return all(map(_is_image, nodes)) and len({(_dtype(x), _shape(x)) for x in nodes}) == 1


def _value_of(node: fx.Node) -> Value:
    if not _is_image(node):
        return Value((), FLOAT32, CPU)
    batch, channels, *pixels = _shape(node)
    return Value((batch, *pixels, channels), as_dtype(_dtype(node)), CPU)


def _first_of_its_shape(node: Any) -> Any:
    """So that asking for a shape makes no step of a chain be written out."""
    while isinstance(node, fx.Node) and kind_of(node) not in (None, "conv2d"):
        if kind_of(node) == "add" and not _is_sum_of_images(node):
            break
        node = arguments(node)["input"]
    return node
