"""The tape: recording ops in the forward pass, and walking back over them in the backward pass.

The tape is no list. Each Tensor points at its record, and each record at those of its operands, so
a record is freed with the last Tensor that depends on it. This file knows no op and no Tensor.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from heapq import heappop, heappush
from typing import Any

import numpy as np

from nbops.autodiff import ownership, traits
from nbops.autodiff.state import USER, Level, tick
from nbops.ir.dims import Shape
from nbops.ir.op import Attrs, Op
from nbops.ir.values import Spec
from nbops.runtime.devices import CPU, Device, device_of

Mask = tuple[bool, ...]


@dataclass(init=False, repr=False, eq=False, slots=True)
class Record:
    """One op on the tape. ``record_op`` makes it.

    ``saved`` is the result followed by the operands. In place of an array that the rule does not
    read it holds something with that array's shape and dtype, or None. A record has the ``shape``
    and ``dtype`` of its result, so it can stand in that way itself.
    """

    age: int  # greater than each parent's
    levels: frozenset[Level]  # the calls of grad that it is recorded for
    parents: tuple[Any, ...]  # each operand's record, or None if it needs no gradient
    rule: Any
    partials: Any  # the rule's, if they can be called on ``saved`` as it is
    saved: Any  # None once a backward pass has freed it
    attrs: Attrs
    shape: Shape
    dtype: np.dtype
    device: Device


def record_op(
    op: Op,
    levels: frozenset[Level],
    parents: tuple[Any, ...],
    wanted: Mask,
    result: Any,
    inputs: tuple[Any, ...],
    attrs: Attrs,
    device: Device,
    borrowed: ownership.Borrowed,
    bare: bool = False,
) -> Record:
    """Put an op that has run on the tape, and save what its rule reads for the wanted gradients.

    ``result`` is a sequence if the op has several. ``bare`` says that all the arrays are NumPy's,
    float32 or float64 alike, so that the backward pass can call the rule's partials directly.
    """
    record = Record()  # filled in here, as an __init__ would cost every op a further call
    record.rule = rule = op.rule or traits.rule_of(op)
    if op.multiple:
        pairs = zip(result, rule.reads(wanted, len(result))[0], strict=True)
        result = tuple([y if is_read else None for y, is_read in pairs])
    else:
        record.shape, record.dtype = result.shape, result.dtype
    stand_ins = parents if bare else tuple(map(_stand_in, parents, inputs))
    select = rule.selectors.get(wanted) or rule.new_selector(wanted)
    saved = select((None, result) + inputs + stand_ins)  # noqa: RUF005 (it is faster)
    if borrowed:
        saved = tuple([ownership.snapshot(x) if id(x) in borrowed else x for x in saved])
    record.age, record.levels, record.parents = tick(), levels, parents
    record.saved, record.attrs, record.device = saved, attrs, device
    record.partials = rule.partials if bare else None
    return record


def _stand_in(parent: Record | None, x: Any) -> Record | Spec:
    return parent or Spec.of(x)


class Marker(Record):
    """A place on the tape that is no op, for an array like ``like``."""

    __slots__ = ()
    rule = partials = saved = None

    def __init__(
        self, levels: frozenset[Level], parents: tuple[Record, ...], like: Any, device: Device
    ) -> None:
        self.age, self.levels, self.parents = tick(), levels, parents
        self.shape, self.dtype, self.device = like.shape, like.dtype, device


class GradInput(Marker):
    """An argument of ``grad``: the end of the walk for its level, an identity for outer ones."""

    __slots__ = ()


class Leaf(Marker):
    """A Tensor made with ``requires_grad``, and the gradient that it has accumulated."""

    __slots__ = ("grad",)

    def __init__(self, like: Any, device: Device) -> None:
        super().__init__(frozenset([USER]), (), like, device)
        self.grad: Any = None


class Port(Marker):
    """One result of an op that has several."""

    __slots__ = ("index",)

    def __init__(self, record: Record, index: int, result: Any) -> None:
        super().__init__(record.levels, (record,), result, record.device)
        self.index = index


class BackwardPass:
    """One walk over the tape for one level, from the newest record to the oldest.

    Cotangents are bare arrays, or Tensors if the pass is itself ``followed``: recorded for an outer
    level, or traced. What the records saved is freed on the way, unless ``keep`` is set.
    """

    def __init__(self, level: Level, followed: bool, keep: bool) -> None:
        self.level = level
        self.followed = followed
        self.keep = keep
        self.queue: list[int] = []  # negated ages, so the newest record comes first
        self.pending: dict[int, list[Any]] = {}  # each queued record, and its cotangent so far
        self.arrived: dict[Record, Any] = {}

    def run(self, seeds: Iterable[tuple[Record, Any]]) -> dict[Record, Any]:
        """Send cotangents back from these records, and return those that reach the inputs."""
        level, queue, pending, send = self.level, self.queue, self.pending, self._send
        quick, release = not self.followed, not self.keep
        with np.errstate(all="ignore"):
            for record, g in seeds:
                send(record, g)
            while queue:
                record, g = pending.pop(heappop(queue))
                rule, partials, saved = record.rule, record.partials, record.saved
                if quick and partials is not None and saved is not None:
                    operands, attrs = (g,) + saved, record.attrs  # noqa: RUF005 (it is faster)
                    for position, parent in enumerate(record.parents):
                        if parent is not None and level in parent.levels:
                            partial = partials[position]
                            d = partial(*operands, **attrs) if attrs else partial(*operands)
                            send(parent, d if d.shape == parent.shape else rule.conform(d, parent))
                elif rule is None:
                    self._pass_through(record, g)
                    continue
                else:
                    self._apply_rule(record, g)
                if release and rule.saves_arrays:
                    levels = record.levels
                    if len(levels) == 1 or all(one.finished or one is level for one in levels):
                        record.saved = None
        return self.arrived

    def _send(self, record: Record, cotangent: Any) -> None:
        key = -record.age
        entry = self.pending.get(key)
        if entry is None:
            self.pending[key] = [record, cotangent]
            heappush(self.queue, key)
        elif record.device is CPU:
            entry[1] = entry[1] + cotangent
        else:
            entry[1] = _add_on_device(entry[1], cotangent)

    def _pass_through(self, marker: Record, g: Any) -> None:
        parent = marker.parents[0] if marker.parents else None
        if parent is None or self.level not in parent.levels:
            self.arrived[marker] = g
        elif isinstance(marker, Port):
            if -parent.age not in self.pending:
                self._send(parent, {})
            by_index = self.pending[-parent.age][1]
            earlier = by_index.get(marker.index)
            by_index[marker.index] = g if earlier is None else _add_on_device(earlier, g)
        else:
            self._send(parent, g)

    def _apply_rule(self, record: Record, g: Any) -> None:
        if record.saved is None:
            raise traits.GradientError(
                f"the arrays that {record.rule.op.name} saved were freed by an earlier backward "
                "pass; give that one retain_graph=True, or compute the result again"
            )
        wanted = tuple([p is not None and self.level in p.levels for p in record.parents])
        gradients = record.rule.backward(record, g, wanted, self.followed)
        for parent, gradient in zip(record.parents, gradients, strict=True):
            if gradient is not None:
                self._send(parent, gradient)


def _add_on_device(a: Any, b: Any) -> Any:
    with device_of(a).activate():
        return a + b
