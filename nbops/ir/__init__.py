"""Ops and their registry, programs, values and symbolic dimensions."""

from nbops.ir.faults import TraceError
from nbops.ir.op import REGISTRY, Kind, Op
from nbops.ir.program import Node, Program
from nbops.ir.values import Spec, Value

__all__ = ["REGISTRY", "Kind", "Node", "Op", "Program", "Spec", "TraceError", "Value"]
