"""Programs: immutable, straight-line lists of ops."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nbops.ir import dims, trees
from nbops.ir.execution import Interpreter, Signature, call_on_arrays
from nbops.ir.op import Attrs, Op
from nbops.ir.printing import format_program
from nbops.ir.values import Value, describe
from nbops.runtime.devices import Array


class Node(NamedTuple):
    """One use of an op."""

    op: Op
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    attrs: Attrs

    @property
    def name(self) -> str:
        return self.op.name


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
        results = (
            call_on_arrays(self, leaves) if tensor is None else tensor._nbops_replay(self, leaves)
        )
        return tuple(results) if self.out_tree is None else self.out_tree.build(results)

    def __str__(self) -> str:
        return format_program(self)

    def __repr__(self) -> str:
        return f"<Program of {len(self.nodes)} ops>"

    @functools.cached_property
    def signature(self) -> Signature:
        return Signature(self)

    @functools.cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self)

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
