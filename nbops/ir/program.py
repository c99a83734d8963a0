"""``Program``: an immutable, straight-line list of ops, with its verifier and its printer."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbops.ir import dims, trees
from nbops.ir.execution import Interpreter
from nbops.ir.op import Node
from nbops.ir.signature import Signature
from nbops.ir.values import Value, describe
from nbops.runtime.devices import CPU, Array


@dataclass(frozen=True, eq=False, repr=False)
class Program:
    """A traced function. Each node comes after the nodes that it reads."""

    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]
    constants: Mapping[Value, Array] = field(default_factory=dict)
    constraints: tuple[dims.Constraint, ...] = ()
    #: How the arguments and the results nest. None is a flat tuple.
    in_tree: trees.Tree | None = None
    out_tree: trees.Tree | None = None
    #: The program to differentiate in this one's place, if a pass took a custom VJP apart.
    source: "Program | None" = None

    def op_names(self) -> list[str]:
        """The name of each op, in order."""
        return [node.op.name for node in self.nodes]

    def __call__(self, *args: Any) -> Any:
        """Run on arrays, giving arrays, or on Tensors, which can be differentiated."""
        leaves = self.signature.leaves(args)
        tensor = next((leaf for leaf in leaves if hasattr(leaf, "_nbops_replay")), None)
        if tensor is None:
            results = self.interpreter.call(leaves)
        else:
            results = tensor._nbops_replay(self, leaves)
        return tuple(results) if self.out_tree is None else self.out_tree.build(results)

    def __str__(self) -> str:
        return format_program(self)

    def __repr__(self) -> str:
        return f"<Program of {len(self.nodes)} ops>"

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self.inputs, self.constraints, self.in_tree)

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self.signature, self.nodes, self.outputs, self.constants)

    def producers(self) -> dict[Value, Node]:
        """The node that makes each value. Inputs and constants have none."""
        return {value: node for node in self.nodes for value in node.outputs}

    def consumers(self) -> dict[Value, list[Node]]:
        """The nodes that read each value, once for each read. Being returned is not a read."""
        readers: dict[Value, list[Node]] = {}
        for node in self.nodes:
            for value in node.inputs:
                readers.setdefault(value, []).append(node)
        return readers

    def pruned(self) -> "Program":
        """Without the nodes and constants that no output depends on."""
        nodes, read = needed_nodes(self.nodes, self.outputs)
        constants = {value: array for value, array in self.constants.items() if value in read}
        return replace(self, nodes=nodes, constants=constants)

    def verify(self) -> "Program":
        """Check that values are made once, before use, as their ops' shape rules say."""
        defined: set[Value] = set()
        _define(defined, (*self.inputs, *self.constants), "an input or a constant")
        for index, node in enumerate(self.nodes):
            where = f"op {index} ({node.op.name})"
            if not defined.issuperset(node.inputs):
                raise ValueError(f"invalid program: {where} reads a value that is not yet made")
            if node.op.builtin:  # a user's op is held to its shape rule each time it runs
                _check_results(node, where)
            _define(defined, node.outputs, where)
        if not defined.issuperset(self.outputs):
            raise ValueError("invalid program: it returns a value that nothing makes")
        return self


def needed_nodes(
    nodes: Sequence[Node], results: Iterable[Value]
) -> tuple[tuple[Node, ...], set[Value]]:
    """The nodes that ``results`` depend on, in order, and those values with all that they read."""
    read = set(results)
    needed = []
    for node in reversed(nodes):
        if not read.isdisjoint(node.outputs):
            needed.append(node)
            read.update(node.inputs)
    return tuple(reversed(needed)), read


def agrees(made: Any, declared: Any) -> bool:
    """Whether two arrays agree in dtype, rank and the sizes that are known."""
    return made.dtype == declared.dtype and (
        made.shape == declared.shape or dims.may_equal(made.shape, declared.shape)
    )


def _define(defined: set[Value], values: Iterable[Value], where: str) -> None:
    for value in values:
        if value in defined:
            raise ValueError(f"invalid program: {where} makes a value that already exists")
        defined.add(value)


def _check_results(node: Node, where: str) -> None:
    with dims.collecting({}):
        inferred = node.op.result_specs(node.inputs, node.attrs)
    if len(inferred) != len(node.outputs) or not all(map(agrees, inferred, node.outputs)):
        raise ValueError(
            f"invalid program: {where} gives {', '.join(map(describe, inferred))}, "
            f"but declares {', '.join(map(describe, node.outputs))}"
        )


def format_program(program: Program, notes: Mapping[Value, str] | None = None) -> str:
    """The text of a program. ``notes`` are put after the types of their values."""
    names: dict[Value, str] = {}

    def declare(values: Iterable[Value]) -> str:
        declared = []
        for value in values:
            names[value] = f"%{len(names)}"
            place = "" if value.device is CPU else f"@{value.device.name}"
            note = f" {notes[value]}" if notes and value in notes else ""
            declared.append(f"{names[value]}: {describe(value)}{place}{note}")
        return ", ".join(declared)

    def mention(values: Iterable[Value]) -> list[str]:
        return [names.get(value, "%?") for value in values]

    lines = [f"program({declare(program.inputs)}):"]
    lines += [f"    require {constraint}" for constraint in program.constraints]
    for value, array in program.constants.items():
        lines.append(f"    {declare([value])} = {array if value.shape == () else 'constant'}")
    for node in program.nodes:
        arguments = ", ".join(mention(node.inputs) + _attributes(node))
        lines.append(f"    {declare(node.outputs)} = {node.op.name}({arguments})")
    lines.append(f"    return {', '.join(mention(program.outputs))}")
    return "\n".join(lines)


def _attributes(node: Node) -> list[str]:
    return [
        f"{name}={value if isinstance(value, np.dtype) else repr(value)}"
        for name, value in node.attrs.items()
        if name not in node.op.hidden
    ]
