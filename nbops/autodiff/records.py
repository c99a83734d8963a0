"""The entries of the tape. Each points only at older ones, so nothing forms a cycle."""

from typing import Any

import numpy as np

from nbops.autodiff.state import USER, Level, tick
from nbops.ir.dims import Shape
from nbops.ir.op import Attrs
from nbops.runtime.devices import Device

NO_ATTRS: Attrs = {}


class Record:
    """One op that ran, with what its rule reads.

    ``saved`` is the result followed by the operands. In place of an array that the rule does not
    read it holds something with that array's shape and dtype, or None. A record has the ``shape``
    and ``dtype`` of its result, so it can stand in that way itself.
    """

    __slots__ = (
        "age",
        "attrs",
        "device",
        "dtype",
        "levels",
        "parents",
        "partials",
        "rule",
        "saved",
        "shape",
    )

    def __init__(
        self,
        levels: frozenset[Level],
        parents: tuple[Any, ...],
        shape: Shape,
        dtype: np.dtype,
        device: Device,
        rule: Any = None,
        saved: Any = None,
        attrs: Attrs = NO_ATTRS,
        partials: Any = None,
    ) -> None:
        self.age = tick()
        self.levels = levels
        self.parents = parents
        self.shape = shape
        self.dtype = dtype
        self.device = device
        self.rule = rule
        self.saved = saved
        self.attrs = attrs
        self.partials = partials  # the rule's, if they can be called on ``saved`` as it is


class Source(Record):
    """An argument of ``grad``: the end of the walk for its level, an identity for outer ones."""

    __slots__ = ()


class Leaf(Source):
    """A Tensor that requires a gradient."""

    __slots__ = ("grad",)

    def __init__(self, shape: Shape, dtype: np.dtype, device: Device) -> None:
        super().__init__(frozenset([USER]), (), shape, dtype, device)
        self.grad: Any = None


class Port(Record):
    """One result of an op that has several."""

    __slots__ = ("index",)

    def __init__(self, record: Record, index: int, result: Any) -> None:
        super().__init__(record.levels, (record,), result.shape, result.dtype, record.device)
        self.index = index
