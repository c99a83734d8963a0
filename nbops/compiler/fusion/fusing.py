"""The pass that replaces each group of primitives with one ``fused`` op."""

from dataclasses import replace
from typing import Any

from nbops.compiler.fusion.groups import FusionGroup, Grouping
from nbops.compiler.fusion.kernel import KernelBuilder
from nbops.compiler.fusion.roots import Roots, with_dense_reshapes, with_narrow_reductions
from nbops.ir import Node, Op, Program, Spec, Value
from nbops.runtime.devices import CPU, Array, Device


def _run_alone(device: Device, *arrays: Array, **attrs: Any) -> Any:
    """For a grouped program that is called as it stands."""
    from nbops.compiler.execution.executor import Executor

    inputs = tuple(Value(array.shape, array.dtype, device) for array in arrays)
    outputs = tuple(Value(spec.shape, spec.dtype, device) for spec in attrs["results"])
    return Executor(Program(inputs, (Node(FUSED, inputs, outputs, attrs),), outputs))(arrays)


FUSED = Op(
    "fused",
    infer=lambda *inputs, results, **attrs: results,
    forward=_run_alone,
    on_cpu=lambda *arrays, **attrs: _run_alone(CPU, *arrays, **attrs),
    multiple=True,
    hidden=("results", "numbers"),
)


def group(program: Program) -> Program:
    """Fuse elementwise ops, broadcasts and reductions, and the layout ops between them."""
    prepared = with_dense_reshapes(with_narrow_reductions(program.pruned()))
    roots = Roots(prepared)
    units = Grouping(prepared, roots).in_order()
    read = {*program.outputs, *(value for unit in units for value in unit.inputs)}
    nodes = tuple(unit.node or _fused(prepared, roots, unit, read) for unit in units)
    return replace(program, nodes=nodes, source=program.source or program).pruned()


def _fused(program: Program, roots: Roots, unit: FusionGroup, read: set[Value]) -> Node:
    results = tuple(value for value in unit.members if value in read)
    builder = KernelBuilder(program, roots, unit.domain, unit.members)
    attrs = {
        "kernel": builder.kernel(results, unit.folded),
        "over": unit.domain,
        "numbers": tuple(builder.numbers),
        "results": tuple(map(Spec.of, results)),
    }
    return Node(FUSED, tuple(builder.inputs), results, attrs)
