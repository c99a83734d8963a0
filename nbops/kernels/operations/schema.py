"""What an entry of the table of operations says: its arrays, its problem and its kernels."""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from nbops.dtypes import FLOATS

Arrays = dict[str, Any]  # by parameter: an array, a record of arrays, or None
Visitor = Callable[[str, "ArrayParameter", Any], Any]


@dataclass(frozen=True)
class ArrayParameter:
    """An array argument. ``data`` has the call's dtype; a ``vector`` is any float, and widened.

    ``bytes`` are one kernel's notes to another, such as a ReLU's mask, and pass as they are.
    ``operands`` are a tuple of arrays of any floats, which broadcast to the axes.
    """

    axes: str | None  # a letter for each, from the problem's ``sizes``; None if that checks them
    kind: Literal["data", "vector", "out", "bytes", "operands"] = "data"
    record: Any = None  # a named tuple of parameters, which may be given in the array's place
    record_only: bool = False
    mode: str | None = None  # if it may be left out: what tuning results call its presence
    needs: tuple[str, ...] = ()  # other parameters, without which it means nothing
    zero_if_absent: bool = False
    may_be_number: bool = False  # one value may stand for a whole vector

    def optional(self, mode: str, *needs: str, zero_if_absent: bool = False) -> "ArrayParameter":
        return replace(self, mode=mode, needs=needs, zero_if_absent=zero_if_absent)

    def map(self, visit: Visitor, name: str, value: Any) -> Any:
        if value is None and self.mode:
            return None
        if self.kind == "operands":
            return tuple(visit(f"{name}[{i}]", self, x) for i, x in enumerate(value))
        if self.record and isinstance(value, type(self.record)):
            members = zip(self.record._fields, self.record, value, strict=True)
            return self.record._make([visit(f"{name}.{f}", part, x) for f, part, x in members])
        if self.record_only:
            expected = type(self.record).__name__
            raise TypeError(f"{name} must be a kernels.{expected}, got {type(value).__name__}")
        return visit(name, self, value)


@dataclass(frozen=True, eq=False)
class Operation:
    """One kernel operation. Its planners, for ``cpu`` and for GPUs, take the arrays by name.

    They may assume that shapes and dtypes agree, that every array is on the device, and that no
    size is zero. Strides may be anything, and on ``cpu`` so may alignment. Only ``out`` is written.
    """

    name: str  # in tuning results
    arrays: Mapping[str, ArrayParameter]  # results are of the first one's kind and device
    leader: str  # the array whose dtype the others must have
    result: str  # the axes of the result, or of the first of several
    problem: Callable[..., Any]  # from the arrays and the other arguments, which it validates
    gpu: str  # the planner, in cuda/host: named, as importing it loads Numba
    function: str = ""  # the public one, if there is one
    cpu: Any = None  # without one, only GPU devices can run it
    if_empty: Callable[..., Any] | None = None  # where zeros are not the whole answer
    dtypes: tuple[str, ...] = FLOATS

    @property
    def planner(self) -> Callable[..., Any]:
        return pkgutil.resolve_name(f"nbops.kernels.cuda.host.{self.gpu}")

    def map(self, visit: Visitor, given: Mapping[str, Any]) -> Arrays:
        """The arguments, with ``visit(name, parameter, array)`` in place of each array.

        The members of a record have names such as ``bn.mean``.
        """
        return {name: each.map(visit, name, given.get(name)) for name, each in self.arrays.items()}
