"""Views and in-place writes: a write reaches the Tensors that would share memory in NumPy.

No array is ever changed. A view remembers the op that took it from its base, so a write to it can
give the base a new array, and the base's other views can be taken again. The written Tensor's own
earlier views keep their values, and from then on are *outdated*.

Where NumPy's result cannot be had, a Tensor becomes ``Stale``, and raises when it is read.
"""

import enum
import itertools
import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

from nbops.autodiff import ownership
from nbops.autodiff.dispatch import apply_unary
from nbops.autodiff.state import MODE, Mode, in_mode, tick
from nbops.autodiff.tape import GradInput, Leaf
from nbops.autodiff.tensor import Tensor, api
from nbops.errors import NbopsError
from nbops.ir import Op, TraceError, Value
from nbops.ir.op import Attrs

_OUTDATED = "it was written through a view that held the values from before an earlier write"
_UNRECORDED = "it was written through a view that was taken under no_grad()"
_UNKNOWN = (
    "a write cannot be followed across a diagonal, nor in a trace across a reshape that may copy "
    "or a traced index"
)


class StaleError(NbopsError, RuntimeError):
    """A Tensor was read that a write through a view could not reach."""


class Stale:
    """Stands for the array of a Tensor that a write could not reach, and raises when read."""

    __slots__ = ("cause",)

    def __init__(self, cause: str) -> None:
        self.cause = cause

    def __getattr__(self, name: str) -> NoReturn:
        raise StaleError(
            f"this Tensor's values are stale: {self.cause}; write to the Tensor itself, or to a "
            "copy() of the view"
        )


class Sharing(enum.Enum):
    """Whether a write to a view reaches its base."""

    WRITABLE = enum.auto()
    READ_ONLY = enum.auto()  # a broadcast: a write makes it a Tensor of its own
    UNKNOWN = enum.auto()  # a diagonal, or traced and it depends on the strides or an index


class Earlier(NamedTuple):
    """What a view held before the write that gave another view the array ``written``."""

    written: Any
    data: Any
    record: Any


@dataclass(eq=False, repr=False, slots=True)
class ViewOrigin:
    """A view is ``op(base, **attrs)``, for as long as the base's array is ``seen``."""

    base: Tensor
    op: Op
    attrs: Attrs
    sharing: Sharing
    partition: object  # views that have the same one do not overlap
    seen: Any
    floor: int  # of the mode in which it was taken
    earlier: Earlier | None = None

    def obstacle(self) -> str | None:
        """Why a write cannot go on to the base, if it cannot."""
        if self.seen is not self.base._data:
            return _OUTDATED
        if self.floor > MODE.get().floor and self.base._levels():
            return _UNRECORDED
        return _UNKNOWN if self.sharing is Sharing.UNKNOWN else None


def link(
    view: Tensor,
    base: Any,
    op: Op,
    attrs: Attrs,
    sharing: Sharing = Sharing.WRITABLE,
    partition: object = None,
) -> Tensor:
    """Note that ``view`` is ``op(base, **attrs)``. The base does not keep it alive."""
    if type(base) is not Tensor:  # the caller's array, which ``view`` does not share
        return view
    view._origin = ViewOrigin(base, op, attrs, sharing, partition, base._data, MODE.get().floor)
    views = base._views
    if views is None:
        views = base._views = set()
    views.add(weakref.ref(view, views.discard))
    return view


def _lineage(tensor: Tensor) -> Iterator[Tensor]:
    """A Tensor, its base, that one's base, and so on: all that a write to it reaches."""
    yield tensor
    while tensor._origin is not None and tensor._origin.sharing is not Sharing.READ_ONLY:
        tensor = tensor._origin.base
        yield tensor


def _check_writable(tensor: Tensor) -> None:
    tracer = MODE.get().tracer
    is_grads_own = type(tensor._record) is GradInput and type(tensor._data) is Value
    if tracer is not None and not (is_grads_own or tracer.is_intermediate(tensor)):
        raise TraceError.at_user_line(
            "a traced function cannot mutate its arguments, the Tensors that it captures or views "
            "of them; return the new value instead, or write to a copy()"
        )
    if type(tensor._record) is Leaf and tensor._levels():
        raise ValueError(
            "a Tensor that requires a gradient, or a view of one, can change only under no_grad()"
        )


def write(target: Tensor, value: Tensor) -> Tensor:
    """Give ``target`` these values, and with it its bases and their other views."""
    for tensor in _lineage(target):
        if type(tensor._data) is not Stale:
            _check_writable(tensor)
    value = target._fitted(value)
    if target._origin is None and _same_strides(target._data, value._data):
        return target._become(value)

    line, values, obstacle = list(_lineage(target)), [value], None
    for view in line[:-1]:
        if obstacle := view._origin.obstacle():
            break
        values.append(_base_with(view._origin, values[-1]))
    line, beyond = line[: len(values)], line[len(values) :]
    others, unreached = _other_views(line), _other_views([line[-1], *beyond])

    top = line[-1]
    laid_out = values[-1]._alias()
    if not _same_strides(top._data, laid_out._data):  # they decide whether a reshape is a view
        laid_out._data = ownership.laid_out_like(top._data, laid_out._data)
    top._become(laid_out)
    for view in reversed(line[:-1]):
        _take_again(view)
    for view, may_overlap in others:
        _catch_up(view, may_overlap, target._data)
    if obstacle:
        for tensor in (*beyond, *(view for view, may_overlap in unreached if may_overlap)):
            tensor._data = Stale(obstacle)
    return target


def _same_strides(a: Any, b: Any) -> bool:
    return type(a) is Value or a.strides == b.strides


def _base_with(origin: ViewOrigin, value: Tensor) -> Tensor:
    """What the base holds once its view holds ``value``."""
    if origin.op.name == "slice":
        return api.with_slice(origin.base, origin.attrs["index"], value)
    (adjoint,) = origin.op.rule.partials  # which for a permutation is the inverse
    return adjoint(value, None, origin.base, **origin.attrs)


def _current_views(base: Tensor) -> list[Tensor]:
    alive = [view for reference in list(base._views or ()) if (view := reference()) is not None]
    return [view for view in alive if view._origin is not None and view._origin.seen is base._data]


def _other_views(line: list[Tensor]) -> list[tuple[Tensor, bool]]:
    """The views that branch off a lineage, each after its base, and whether a write to the first
    of the lineage may change them.
    """
    found = []
    for written, base in itertools.pairwise(line):
        partition = written._origin.partition
        for view in _current_views(base):
            if view is not written:
                found.append((view, partition is None or view._origin.partition is not partition))
    for base, may_overlap in found:  # it grows as it is read
        if may_overlap:
            found += [(view, True) for view in _current_views(base)]
    return found


def _take_again(view: Tensor) -> None:
    origin, (tracer, floor) = view._origin, MODE.get()
    floor = tick() if type(view._record) is Leaf else max(floor, origin.floor)  # a leaf stays one
    with in_mode(Mode(tracer, floor)):
        view._become(apply_unary(origin.op, origin.base, origin.attrs))
    view._origin, origin.seen = origin, origin.base._data


def _catch_up(view: Tensor, may_overlap: bool, written: Any) -> None:
    origin = view._origin
    if not may_overlap:
        origin.seen = origin.base._data
    elif origin.sharing is Sharing.UNKNOWN or type(origin.base._data) is Stale:
        view._data = Stale(_UNKNOWN)
    else:
        origin.earlier = Earlier(written, view._data, view._record)
        _take_again(view)


def _route(view: Tensor, base: Tensor) -> list[tuple[Op, Attrs]] | None:
    """The ops that take ``view`` from ``base``, if it is a view of what that holds now."""
    route = []
    while view is not base:
        origin = view._origin
        if origin is None or origin.obstacle():
            return None
        route.append((origin.op, origin.attrs))
        view = origin.base
    return route


def set_items(target: Tensor, index: Any, value: Any) -> None:
    """``target[index] = value``."""
    if type(value) is not Tensor or not _ends_augmented_assignment(target, index, value):
        write(target, api.index_put(target, index, value))


def _ends_augmented_assignment(base: Tensor, index: Any, value: Tensor) -> bool:
    """Whether ``base[index] = value`` is the last step of ``base[index] += ...``, and so is done.

    That statement is a write to the base, so its earlier views get their old values back.
    """
    route = _route(value, base)
    if not route or route != _route(base[index], base):
        return False
    line = list(_lineage(value))[: len(route) + 1]
    for view, _ in _other_views(line):
        origin = view._origin
        if origin.earlier is not None and origin.earlier.written is value._data:
            _, view._data, view._record = origin.earlier
            origin.seen = origin.earlier = None
    return True
