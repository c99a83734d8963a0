"""A program as a graph of producers and readers, with edits that are applied at the end."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from nbops.autodiff.rules import gradient_operands
from nbops.ir import Node, Op, Program, Value, dims
from nbops.ir.op import Attrs


class Skipped(NamedTuple):
    """An op that was not fused, and why."""

    index: int  # type: ignore[assignment]
    name: str
    reason: str

    def __str__(self) -> str:
        return f"op {self.index} ({self.name}) is not fused: {self.reason}"


class Unfusable(Exception):
    """A pattern does not match. The message says why."""


class Graph:
    """A program being edited. Look-ups see it as it was given, less its dead ops."""

    def __init__(self, program: Program) -> None:
        self._given = program
        self._live = program.pruned()
        self.nodes = self._live.nodes
        self._producers = self._live.producers()
        self._readers = self._live.consumers()
        self._returned = set(program.outputs)
        self._positions = {id(node): index for index, node in enumerate(program.nodes)}
        self._replacements: dict[int, tuple[Node, ...]] = {}
        self._renamed: dict[Value, Value] = {}
        self._reasons: dict[int, str] = {}

    def position(self, node: Node) -> int:
        return self._positions[id(node)]

    def producer(self, value: Value, name: str | None = None) -> Node | None:
        """The node that makes ``value``, if there is one and it is of the op ``name``."""
        node = self._producers.get(value)
        return node if node is not None and name in (None, node.name) else None

    def readers(self, value: Value) -> list[Node]:
        return self._readers.get(value, [])

    def is_returned(self, value: Value) -> bool:
        return value in self._returned

    def is_private(self, value: Value) -> bool:
        """Whether one node reads ``value``, once, and nothing else can see it."""
        return len(self.readers(value)) == 1 and not self.is_returned(value)

    def only_reader(self, value: Value, what: str) -> Node:
        if self.is_returned(value):
            raise Unfusable(f"{what} is returned")
        readers = self.readers(value)
        if len(readers) != 1:
            raise Unfusable(f"{what} is {'used elsewhere' if readers else 'not used'}")
        return readers[0]

    def latest(self, marked: Iterable[Value]) -> dict[Value, int]:
        """For each value, where the latest marked one that it depends on is made; or else -1."""
        found = dict.fromkeys((*self._live.inputs, *self._live.constants), -1)
        marked = set(marked)
        for node in self.nodes:
            latest = max([found[value] for value in node.inputs], default=-1)
            found |= {x: self.position(node) if x in marked else latest for x in node.outputs}
        return found

    def replace(self, node: Node, *nodes: Node) -> None:
        """Put ``nodes`` in its place. Other new nodes may make the values that it made."""
        self._replacements[id(node)] = nodes
        self._reasons.pop(id(node), None)

    def is_replaced(self, node: Node) -> bool:
        return id(node) in self._replacements

    def rename(self, old: Value, new: Value) -> None:
        self._renamed[old] = new

    def skip(self, node: Node, reason: Unfusable | str) -> None:
        self._reasons[id(node)] = str(reason)

    def skipped(self) -> list[Skipped]:
        return [
            Skipped(self.position(node), node.name, self._reasons[id(node)])
            for node in self.nodes
            if id(node) in self._reasons
        ]

    def edited(self) -> Program:
        if not self._replacements:
            return self._given
        nodes = [
            new._replace(inputs=self._current(new.inputs))
            for node in self.nodes
            for new in self._replacements.get(id(node), (node,))
        ]
        program = replace(
            self._live,
            nodes=_in_order(nodes, (*self._live.inputs, *self._live.constants)),
            outputs=self._current(self._live.outputs),
            source=self._given.source or self._given,
        )
        return program.pruned().verify()

    def _current(self, values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple([self._renamed.get(value, value) for value in values])


def _in_order(nodes: Iterable[Node], available: Iterable[Value]) -> tuple[Node, ...]:
    """The nodes as they come, except that each waits for the values that it reads."""
    made = set(available)
    waiting: dict[Value, list[tuple[Node, int]]] = {}
    ordered = []
    for arrival in nodes:
        ready = [(arrival, 0)]
        while ready:
            node, checked = ready.pop()
            while checked < len(node.inputs) and node.inputs[checked] in made:
                checked += 1
            if checked < len(node.inputs):
                waiting.setdefault(node.inputs[checked], []).append((node, checked))
                continue
            ordered.append(node)
            made.update(node.outputs)
            for value in node.outputs:
                ready += reversed(waiting.pop(value, ()))
    return tuple(ordered)


def like(value: Value) -> Value:
    """A new value of the same shape and dtype, on the same device."""
    return Value(value.shape, value.dtype, value.device)


def new_node(op: Op, inputs: Iterable[Value], attrs: Attrs) -> Node:
    """A node whose results are new values."""
    inputs = tuple(inputs)
    with dims.collecting({}):  # the ops that it replaces have asked the same of the sizes
        specs = op.result_specs(inputs, attrs)
    outputs = tuple([Value(spec.shape, spec.dtype, inputs[0].device) for spec in specs])
    return Node(op, inputs, outputs, attrs)


def fused_node(
    op: Op, operands: Mapping[str, Value], results: Mapping[str, Value], **attrs: Any
) -> Node:
    """A node of one of the ops in ``ops.layers.resunit``, which take and give values by name."""
    attrs |= {"operands": tuple(operands), "results": tuple(results)}
    return Node(op, tuple(operands.values()), tuple(results.values()), attrs)


def geometry_of(conv: Node) -> Attrs:
    """The stride, the padding and the other attributes of a convolution, or of its gradient."""
    return gradient_operands(conv).attrs if conv.op.gradient_of else conv.attrs
