"""The backward pass: one walk over the tape, from the newest record to the oldest."""

import threading
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush
from typing import Any

import numpy as np

from nbops.autodiff.dispatch import GradientError, apply, as_tensor
from nbops.autodiff.records import Leaf, Port, Record, Source
from nbops.autodiff.rules import Operands
from nbops.autodiff.state import EAGER, MODE, USER, Level, in_mode
from nbops.autodiff.tensor import Tensor, api
from nbops.dtypes import is_float
from nbops.ir import Spec, TraceError, dims
from nbops.ir.execution import unscalar
from nbops.runtime.devices import CPU, device_of

_grad_lock = threading.RLock()


class _Walk:
    """Cotangents are bare arrays, or Tensors if this pass is itself being followed or traced."""

    def __init__(self, level: Level, followed: bool, keep: bool) -> None:
        self.level = level
        self.followed = followed
        self.keep = keep
        self.queue: list[int] = []  # negated ages, so the newest record comes first
        self.pending: dict[int, list[Any]] = {}
        self.arrived: dict[Record, Any] = {}

    def send(self, record: Record, cotangent: Any) -> None:
        key = -record.age
        entry = self.pending.get(key)
        if entry is None:
            self.pending[key] = [record, cotangent]
            heappush(self.queue, key)
        elif record.device is CPU:
            entry[1] = entry[1] + cotangent
        else:
            entry[1] = _add_on_device(entry[1], cotangent)

    def run(self) -> dict[Record, Any]:
        level, queue, pending, send = self.level, self.queue, self.pending, self.send
        quick, release = not self.followed, not self.keep
        while queue:
            record, g = pending.pop(heappop(queue))
            partials, saved = record.partials, record.saved
            if quick and partials is not None and saved is not None:
                attrs = record.attrs
                for partial, parent in zip(partials, record.parents):  # noqa: B905
                    if parent is not None and level in parent.levels:
                        d = partial(g, *saved, **attrs) if attrs else partial(g, *saved)
                        if d.shape != parent.shape:
                            d = api.unbroadcast(d, parent.shape)
                        send(parent, d)
            elif record.rule is None:
                self._pass_through(record, g)
                continue
            else:
                self._apply_rule(record, g)
            if release and record.rule.saves_arrays and self._is_last_reader(record):
                record.saved = None
        return self.arrived

    def _is_last_reader(self, record: Record) -> bool:
        levels = record.levels
        return len(levels) == 1 or all(other.finished or other is self.level for other in levels)

    def _pass_through(self, record: Record, g: Any) -> None:
        parent = record.parents[0] if record.parents else None
        if parent is None or self.level not in parent.levels:
            self.arrived[record] = g
        elif isinstance(record, Port):
            if -parent.age not in self.pending:
                self.send(parent, {})
            by_index = self.pending[-parent.age][1]
            earlier = by_index.get(record.index)
            by_index[record.index] = g if earlier is None else _add_on_device(earlier, g)
        else:
            self.send(parent, g)

    def _apply_rule(self, record: Record, g: Any) -> None:
        rule, saved = record.rule, record.saved
        if saved is None:
            raise GradientError(
                f"the arrays that {rule.op.name} saved were freed by an earlier backward pass; "
                "give that one retain_graph=True, or compute the result again"
            )
        results = saved[0] if rule.op.multiple else saved[:1]
        cotangents = [g.get(index) for index in range(len(results))] if rule.op.multiple else [g]
        wanted = tuple([p is not None and self.level in p.levels for p in record.parents])
        operands = Operands(cotangents, results, saved[1:], wanted, record.attrs)
        if self.followed:
            gradients: Any = _differentiable_gradients(record, operands)
        else:
            with record.device.activate():
                gradients = rule.run(record.device, operands)
        for parent, gradient in zip(record.parents, gradients, strict=True):
            if gradient is not None:
                self.send(parent, gradient)


def _add_on_device(a: Any, b: Any) -> Any:
    with device_of(a).activate():
        return a + b


def _differentiable_gradients(record: Record, operands: Operands) -> Iterator[Tensor | None]:
    """Apply the ``<name>_grad`` op to the saved arrays, each back in its place on the tape."""
    rule = record.rule

    def restore(saved: Any, place: Record | None) -> Any:
        if saved is None or isinstance(saved, Spec | Record):
            return saved
        return Tensor(unscalar(saved), record.device, place if is_float(saved.dtype) else None)

    results = [
        restore(y, Port(record, index, y) if rule.op.multiple and y is not None else record)
        for index, y in enumerate(operands.results)
    ]
    inputs = list(map(restore, operands.inputs, record.parents))
    operands = operands._replace(results=results, inputs=inputs)
    if rule.inline:
        return iter(rule.differentiate(operands))
    gradients = iter(apply(rule.grad_op, *rule.pack(operands)))
    return (next(gradients) if is_wanted else None for is_wanted in operands.wanted)


def backpropagate(
    level: Level, seeds: Sequence[tuple[Record, Tensor]], *, followed: bool, keep: bool
) -> dict[Record, Tensor]:
    """Send cotangents back from the given records, and return those that reach a ``Source``."""
    walk = _Walk(level, followed, keep)
    with np.errstate(all="ignore"):
        for record, cotangent in seeds:
            walk.send(record, cotangent if followed else cotangent._data)
        arrived = walk.run()
    if followed:
        return {source: g._alias() for source, g in arrived.items()}
    return {source: Tensor(unscalar(g), source.device) for source, g in arrived.items()}


def as_cotangent(given: Any, result: Any, name: str) -> Tensor:
    """The caller's upstream gradient, checked against the result that it belongs to."""
    cotangent = as_tensor(given, result._device)
    reason = f"{name} should have the shape of the result"
    dims.unify_shapes(cotangent.shape, result.shape, reason)
    if cotangent.dtype != result.dtype:
        cotangent = cotangent.astype(result.dtype)
    return cotangent if cotangent._device is result._device else cotangent.to(result._device)


def accumulate_into_leaves(root: Tensor, given: Any, create_graph: bool, keep: bool) -> None:
    """``Tensor.backward``. No ``.grad`` changes unless the whole pass succeeds."""
    if MODE.get().tracer is not None:
        raise TraceError.at_user_line("backward() cannot be traced; use nbops.grad")
    if root._record is None or USER not in root._record.levels:
        raise GradientError("this Tensor depends on none that was made with requires_grad=True")
    if given is not None:
        seed = as_cotangent(given, root, "grad")
    elif root.size == 1:
        seed = Tensor(root._device.asarray(np.ones(root.shape, root.dtype)), root._device)
    else:
        raise ValueError(f"backward() on shape {root.shape} needs grad, an array of that shape")

    with in_mode(EAGER):
        arrived = backpropagate(USER, [(root._record, seed)], followed=create_graph, keep=keep)
        with _grad_lock:
            for leaf, gradient in arrived.items():
                assert isinstance(leaf, Leaf)
                if leaf.grad is not None:
                    gradient = gradient + (leaf.grad if create_graph else leaf.grad.detach())
                leaf.grad = gradient


def new_source(argument: Tensor, level: frozenset[Level]) -> Tensor:
    """``argument`` as an input of a level, given as a set of one."""
    outer = argument._levels()
    tracer = MODE.get().tracer
    data = argument._data if tracer is None else tracer.lift(argument)
    levels, parents = (outer | level, (argument._record,)) if outer else (level, ())
    source = Source(levels, parents, data.shape, data.dtype, argument._device)
    return Tensor(data, argument._device, source)
