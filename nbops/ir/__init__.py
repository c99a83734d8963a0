"""The intermediate representation: ops, programs, values and symbolic sizes."""

from nbops.ir.faults import TraceError
from nbops.ir.op import REGISTRY, Kind, Node, Op
from nbops.ir.program import Program
from nbops.ir.values import Spec, Value

__all__ = ["REGISTRY", "Kind", "Node", "Op", "Program", "Spec", "TraceError", "Value"]
