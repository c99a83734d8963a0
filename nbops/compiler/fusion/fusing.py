"""The pass that replaces each group of primitives with one ``fused`` op."""

from dataclasses import replace

from nbops.compiler.fusion.groups import FusionGroup, Grouping
from nbops.compiler.fusion.kernel import FusedKernel, KernelBuilder
from nbops.compiler.fusion.roots import Roots, with_dense_reshapes, with_narrow_reductions
from nbops.ir import Node, Op, Program, Spec, Value


def is_fused(node: Node) -> bool:
    return node.name == "fused" and node.op.builtin


def group(program: Program, fused: Op) -> Program:
    """Fuse elementwise ops, broadcasts and reductions, and the layout ops between them.

    Each group becomes a node of the op ``fused``.
    """
    prepared = with_dense_reshapes(with_narrow_reductions(program.pruned()))
    roots = Roots(prepared)
    units = Grouping(prepared, roots).in_order()
    read = {*program.outputs, *(value for unit in units for value in unit.inputs)}
    nodes = tuple(unit.node or _node(fused, prepared, roots, unit, read) for unit in units)
    return replace(program, nodes=nodes, source=program.source or program).pruned()


def only_kernel(program: Program) -> FusedKernel:
    """Describe an elementwise program that fuses into a single kernel."""
    roots = Roots(program)
    (unit,) = Grouping(program, roots).in_order()
    builder = KernelBuilder(program, roots, unit.domain, unit.members)
    return builder.kernel(program.outputs, unit.folded)


def _node(fused: Op, program: Program, roots: Roots, unit: FusionGroup, read: set[Value]) -> Node:
    results = tuple(value for value in unit.members if value in read)
    builder = KernelBuilder(program, roots, unit.domain, unit.members)
    attrs = {
        "kernel": builder.kernel(results, unit.folded),
        "over": unit.domain,
        "numbers": tuple(builder.numbers),
        "results": tuple(map(Spec.of, results)),
    }
    return Node(fused, tuple(builder.inputs), results, attrs)
