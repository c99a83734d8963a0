"""Noticing that a traced function would now reach other Tensors or settings than it did.

A captured Tensor is an input, so changing it in place needs no new trace. Binding its name, key or
attribute to another Tensor does, and so does changing a float or a switch that sits beside it.
"""

import functools
import operator
import types
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import numpy as np

from nbops.autodiff.tensor import Tensor
from nbops.autodiff.tracing import Assumption

_MOST_OBJECTS = 20_000  # searched for captured Tensors, nearest first
_LONGEST_CONTAINER = 5_000
_SETTINGS = (float, bool, np.floating, np.ndarray)

#: Reads one reference again.
Link = Callable[[], Any]


def _global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _global_names(constant)


def _links(holder: Any) -> Iterator[Link]:
    if isinstance(holder, dict | list | tuple):
        if len(holder) <= _LONGEST_CONTAINER:
            keys = holder if isinstance(holder, dict) else range(len(holder))
            yield from (functools.partial(operator.getitem, holder, key) for key in keys)
        return
    names: Sequence[str] = ()
    if isinstance(holder, types.FunctionType):
        for cell in holder.__closure__ or ():
            yield functools.partial(getattr, cell, "cell_contents")
        for name in holder.__globals__.keys() & _global_names(holder.__code__):
            if not (holder.__globals__.get("__name__") or "").startswith("nbops."):
                yield functools.partial(holder.__globals__.__getitem__, name)
    elif isinstance(holder, types.MethodType):
        names = "__self__", "__func__"
    elif isinstance(holder, functools.partial):
        names = "func", "args", "keywords"
    elif not isinstance(holder, type | types.ModuleType | Tensor):
        names = list(getattr(holder, "__dict__", ()))
    yield from (functools.partial(getattr, holder, name) for name in names)


def _read(link: Link) -> Any:
    try:
        return link()
    except (LookupError, AttributeError, ValueError):
        return None


def _still(link: Link, then: Any) -> Assumption:
    if isinstance(then, float):
        return lambda: (now := _read(link)) is then or (type(now) is type(then) and now == then)
    return lambda: _read(link) is then


def guards(roots: Sequence[Any], captured: Collection[Tensor]) -> list[Assumption]:
    """Tests that the references from ``roots`` to the captured Tensors are as they are now."""
    referrers: dict[int, list[tuple[Any, Link, Any]]] = {id(root): [] for root in roots}
    settings: dict[int, list[Assumption]] = {}
    functions = []
    queue = deque(roots)
    while queue and len(referrers) < _MOST_OBJECTS:
        holder = queue.popleft()
        if isinstance(holder, types.FunctionType) or any(holder is root for root in roots):
            functions.append(holder)
        for link in _links(holder):
            target = _read(link)
            if isinstance(target, _SETTINGS):
                settings.setdefault(id(holder), []).append(_still(link, target))
            elif not isinstance(target, int | str | types.NoneType):
                if id(target) not in referrers:
                    queue.append(target)
                referrers.setdefault(id(target), []).append((holder, link, target))

    found = [test for function in functions for test in settings.pop(id(function), ())]
    waiting: list[Any] = list(captured)
    while waiting:
        for holder, link, target in referrers.pop(id(waiting.pop()), ()):
            found += [_still(link, target), *settings.pop(id(holder), ())]
            waiting.append(holder)
    return found
