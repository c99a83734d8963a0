"""Rewriting convolutions, batch norms and ReLUs into the fused ResNet kernels.

Every rewrite keeps the values that remain, so the forward and the backward are fused independently,
and whatever is left alone still finds what it reads.
"""

from collections.abc import Callable

from nbops.ir import Program
from nbops.passes.resunit_fusion import backward, forward
from nbops.passes.resunit_fusion.graph import Graph, Skipped
from nbops.passes.resunit_fusion.units import find_units


def fuse_resunit(program: Program, *, report: Callable[[Skipped], object] | None = None) -> Program:
    """Fuse each batch norm with the add and the ReLU after it, and the convolutions around them.

    Backward ops in the program are fused too. ``report``, such as ``print``, is called for each
    op that is left alone, with its ``index`` in ``op_names()``, its ``name`` and the ``reason``.
    """
    if not isinstance(program, Program):
        found = type(program).__name__
        raise TypeError(f"fuse_resunit takes a program from nbops.trace, got {found}")
    if "batch_norm" not in program.op_names():
        return program
    graph = Graph(program)
    units = find_units(graph)
    backward.fuse(graph, units)
    forward.fuse(graph, units)
    if report is not None:
        for skipped in graph.skipped():
            report(skipped)
    return graph.edited()
