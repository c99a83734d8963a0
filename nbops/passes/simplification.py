"""Constant folding, common subexpressions, dead code and redundant layout ops.

No rule changes a result, for NaN, infinity or -0 either, so ``x * 0`` and ``x + 0`` stay. The one
exception is the sum of a single -0, which NumPy makes 0.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbops.ir import REGISTRY, Kind, Node, Program, Value, dims
from nbops.ir.execution import device_of_node, run_op
from nbops.ir.values import symbolic_parts
from nbops.ops.shapes.slicing import WHOLE

_LARGEST_FOLDED = 1 << 12  # elements; more would trade a cheap op for memory held for good
_COMMUTATIVE = ("add", "multiply", "equal", "not_equal", "bitwise_and", "bitwise_or")
_NOTHING_IF_SAME_SHAPE = ("reshape", "broadcast_to", "sum_to")


def simplify(program: Program) -> Program:
    """Optimise a program without changing its results. Gradients come from the original."""
    simplifier = _Simplifier(program)
    for node in program.pruned().nodes:
        simplifier.visit(node)
    return replace(
        program,
        nodes=tuple(simplifier.nodes),
        outputs=tuple(map(simplifier.current, program.outputs)),
        constants=simplifier.constants,
        source=program.source or program,
    ).pruned()


def _key(attribute: Any) -> Any:
    """Tells 0.0 from -0.0, and 1 from True."""
    if isinstance(attribute, tuple):
        return tuple(map(_key, attribute))
    return repr(attribute) if isinstance(attribute, float | bool) else attribute


def _becomes(node: Node, name: str, operand: Value, **attrs: Any) -> Node:
    return Node(REGISTRY[name], (operand,), node.outputs, attrs)


class _Simplifier:
    def __init__(self, program: Program) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[Value, Any] = {}
        self._replaced: dict[Value, Value] = {}
        self._producers: dict[Value, Node] = {}
        self._seen: dict[Any, Sequence[Value]] = {}
        self._ones: set[Value] = set()
        for value, array in program.constants.items():
            self._add_constant(value, array)

    def current(self, value: Value) -> Value:
        return self._replaced.get(value, value)

    def visit(self, node: Node) -> None:
        node = node._replace(inputs=tuple(map(self.current, node.inputs)))
        if not node.op.builtin:
            self.nodes.append(node)
            return
        node = self._shortened(node)
        if (same := self._unchanged_operand(node)) is not None:
            self._replaced[node.outputs[0]] = same
        elif (earlier := self._seen.setdefault(self._identity(node), node.outputs)) != node.outputs:
            self._replaced.update(zip(node.outputs, map(self.current, earlier), strict=True))
        elif self._can_fold(node):
            self._fold(node)
        else:
            self._keep(node)

    def _keep(self, node: Node) -> None:
        self.nodes.append(node)
        self._producers.update(dict.fromkeys(node.outputs, node))
        spreads_one = node.name in ("broadcast_to", "reshape") and node.inputs[0] in self._ones
        if spreads_one or (node.name == "full" and node.attrs["value"] == 1):
            self._ones.update(node.outputs)

    def _add_constant(self, value: Value, array: Any) -> None:
        if not value.shape:
            number = value.device.to_numpy(array)
            (first,) = self._seen.setdefault((number.tobytes(), value.dtype, value.device), [value])
            self._replaced[value] = first
            if number == 1:
                self._ones.add(value)
        self.constants[value] = array

    def _identity(self, node: Node) -> Any:
        inputs = frozenset(node.inputs) if node.name in _COMMUTATIVE else node.inputs
        return node.op, inputs, _key(tuple(sorted(node.attrs.items()))), device_of_node(node)

    def _shortened(self, node: Node) -> Node:
        """The node, reading past a layout op that it makes pointless."""
        if len(node.inputs) != 1:
            return node
        operand, shape = node.inputs[0], node.outputs[0].shape
        if node.op.kind is Kind.REDUCTION and all(
            operand.shape[a] == 1 for a in node.attrs["axis"]
        ):
            node = _becomes(node, "reshape", operand, shape=shape)
        inner = self._producers.get(operand)
        if inner is None:
            return node
        if node.name == inner.name and node.name in ("reshape", "broadcast_to"):
            return node._replace(inputs=inner.inputs)
        if node.name == inner.name == "transpose":
            axes = tuple(inner.attrs["axes"][axis] for axis in node.attrs["axes"])
            return _becomes(node, "transpose", inner.inputs[0], axes=axes)
        spreads_scalar = inner.name == "broadcast_to" and not inner.inputs[0].shape
        if spreads_scalar and node.name in ("reshape", "transpose", "slice"):
            return _becomes(node, "broadcast_to", inner.inputs[0], shape=shape)
        return node

    def _unchanged_operand(self, node: Node) -> Value | None:
        """The operand that the node's result equals, if any."""
        name, attrs, result = node.name, node.attrs, node.outputs[0]
        if name in ("multiply", "divide"):
            a, b = node.inputs
            pairs = [(a, b), (b, a)] if name == "multiply" else [(a, b)]
            return next((x for x, y in pairs if y in self._ones and x.shape == result.shape), None)
        if len(node.inputs) != 1:
            return None
        (operand,) = node.inputs
        inner = self._producers.get(operand)
        if name == "negative" and inner is not None and inner.name == name:
            return inner.inputs[0]
        does_nothing = (
            name in ("identity", "stop_gradient", "concatenate")
            or (name in _NOTHING_IF_SAME_SHAPE and operand.shape == result.shape)
            or (name == "cast" and operand.dtype == result.dtype)
            or (name == "transpose" and attrs["axes"] == tuple(range(operand.ndim)))
            or (name in ("slice", "unslice") and all(entry == WHOLE for entry in attrs["index"]))
            or (name == "pow" and attrs["exponent"] == 1)
        )
        return operand if does_nothing else None

    def _can_fold(self, node: Node) -> bool:
        if any(value not in self.constants for value in node.inputs):
            return False
        if symbolic_parts(tuple(node.attrs.values())):
            return False
        shapes = [value.shape for value in node.outputs]
        if node.name in ("full", "broadcast_to"):  # free inside a kernel, unlike a stored array
            return not shapes[0]
        return all(dims.is_concrete(s) and math.prod(s) <= _LARGEST_FOLDED for s in shapes)

    def _fold(self, node: Node) -> None:
        arrays = [self.constants[value] for value in node.inputs]
        with np.errstate(all="ignore"):
            results = run_op(node.op, device_of_node(node), arrays, node.attrs)
        for value, array in zip(node.outputs, results, strict=True):
            self._add_constant(value, array)
