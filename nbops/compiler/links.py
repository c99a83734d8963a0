"""Finding the variables, items and attributes that a function can reach, for its guards."""

import contextlib
import functools
import gc
import importlib.util
import operator
import sys
import types
import weakref
from collections import ChainMap, UserDict, deque
from collections.abc import Callable, Mapping, Sequence, Set
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from nbops.autodiff.tensor import Tensor
from nbops.autodiff.views import Stale
from nbops.compiler.mentions import Part, mentions

MISSING = object()
NUMBERS = (int, float, complex, np.number, np.bool_)

_MOST_LINKS = 200_000
_IMMUTABLE_TYPE = 1 << 8  # in a class's flags
_NO_ATTRIBUTES: Mapping[str, Any] = {}
_PLAIN = (*NUMBERS, str, bytes, range, types.NoneType)
_MAPPINGS = (dict, UserDict, ChainMap, types.MappingProxyType)
_CACHED_FUNCTION = type(functools.cache(abs))
# Their code is taken to read only what it is given.
_LIBRARIES = {"nbops", "numpy", "scipy", "sympy", "numba", "cupy", "torch", "ml_dtypes"}
_LIBRARIES |= sys.stdlib_module_names
# Where the standard library's wrappers keep what they call, beside ``__wrapped__``.
_WRAPPED = {
    types.MethodType: ("__self__", "__func__"),
    functools.partial: ("func", "args", "keywords"),
    functools.partialmethod: ("func", "args", "keywords"),
    functools.cached_property: ("func",),
    property: ("fget",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
}


class Link(NamedTuple):
    """One reference to watch: how to read it, and the value that it had."""

    read: Callable[[], Any]
    value: Any
    is_same: Callable[[Any, Any], bool]


def _is_same(now: Any, then: Any) -> bool:
    if now is then or type(now) is not type(then):
        return now is then
    if isinstance(then, tuple):
        return len(now) == len(then) and all(map(_is_same, now, then))
    return isinstance(then, _PLAIN) and repr(now) == repr(then)  # right for NaN and -0


def _kind_of(tensor: Tensor) -> Any:
    data = tensor._data
    return None if type(data) is Stale else (data.shape, data.dtype, tensor._device)


def _is_library(module: Any) -> bool:
    return str(module).partition(".")[0] in _LIBRARIES


def _is_library_module(thing: Any) -> bool:
    return isinstance(thing, types.ModuleType) and _is_library(thing.__name__)


def _namespace(holder: Any) -> Mapping[str, Any]:
    """Its own attributes, found without running a ``__getattr__``."""
    kind: Any = type(holder)
    try:
        return kind.__getattribute__(holder, "__dict__")
    except AttributeError:
        return _NO_ATTRIBUTES


class Survey:
    """Walks the object graph. An attribute is followed once any code on the way has named it."""

    def __init__(self) -> None:
        self.reads_any_attribute = False
        self.is_cut_short = False
        self._attributes = {"__wrapped__"}
        self._parts: dict[str, set[Any]] = {}  # what is read of the values that have each name

    def links_from(self, roots: Sequence[Any]) -> dict[Any, Link]:
        """Collect every link, walking again while newly found code names more attributes."""
        vocabulary = None
        while vocabulary != (vocabulary := self._vocabulary()):
            self._links: dict[Any, Link] = {}
            self._waiting = deque((root, "") for root in roots)
            visited: dict[Any, Any] = {}
            while self._waiting and len(self._links) < _MOST_LINKS:
                holder, name = self._waiting.popleft()
                if type(holder) not in _PLAIN and (id(holder), name) not in visited:
                    visited[id(holder), name] = holder
                    self._visit(holder, name)
            self.is_cut_short = bool(self._waiting)
        return self._links

    def has_reached(self, tensor: Tensor) -> bool:
        return (id(tensor), "kind", "summary") in self._links

    def _vocabulary(self) -> tuple[int, ...]:
        return len(self._attributes), sum(map(len, self._parts.values())), self.reads_any_attribute

    def _follow(self, holder: Any, key: Any, read: Callable[[], Any], name: str = "") -> None:
        with contextlib.suppress(LookupError, ValueError):  # not there yet
            value = read()
            self._links[id(holder), key] = Link(read, value, _is_same)
            self._waiting.append((value, name))

    def _follow_attribute(self, holder: Any, name: str) -> None:
        self._follow(holder, name, functools.partial(getattr, holder, name, MISSING), name)

    def _summarise(self, holder: Any, what: str, summary: Callable[[Any], Any]) -> None:
        read = functools.partial(summary, holder)
        self._links[id(holder), what, "summary"] = Link(read, read(), operator.eq)

    def _visit(self, holder: Any, name: str) -> None:
        kind = type(holder)
        parts = {Part.ALL} if self.reads_any_attribute else self._parts.get(name, {Part.ALL})
        if kind is Tensor:
            self._summarise(holder, "kind", _kind_of)
            for attribute in self._attributes & {"grad", "requires_grad"}:
                self._follow_attribute(holder, attribute)
        elif isinstance(holder, np.ndarray):
            self._summarise(holder, "kind", operator.attrgetter("shape", "dtype"))
            if holder.flags.writeable and parts - {Part.SIZE, Part.NOTHING}:
                self._summarise(holder, "contents", np.ndarray.tobytes)  # as in ``x * table[0]``
        elif kind in (dict, list, tuple, deque):
            self._visit_items(holder, parts)
        elif kind is set:
            self._summarise(holder, "keys", frozenset)
        elif kind in (weakref.ref, ContextVar):
            self._follow(holder, "", holder.get if kind is ContextVar else holder)
        elif isinstance(holder, type):
            self._visit_class(holder, name)
        elif not _is_library_module(holder):
            if isinstance(holder, (*_MAPPINGS, list, tuple)):
                self._visit_items(holder, {Part.ALL})
            elif kind is types.FunctionType:
                self._visit_function(holder)
            elif kind is _CACHED_FUNCTION:  # for the results that it keeps
                self._waiting += [(each, "") for each in gc.get_referents(holder)]
            self._visit_object(holder)

    def _visit_items(self, holder: Any, parts: Set[Any]) -> None:
        if isinstance(holder, tuple):
            self._waiting += [(item, "") for item in holder]
            return
        is_mapping = isinstance(holder, _MAPPINGS)
        all_keys: Callable[[Any], Any] = tuple if is_mapping else lambda x: range(len(x))
        if Part.ALL in parts or Part.SIZE in parts:
            self._summarise(holder, "keys", all_keys)
        for key in all_keys(holder)[:_MOST_LINKS] if Part.ALL in parts else parts - set(Part):
            if is_mapping:  # a defaultdict must not grow
                self._follow(holder, (key,), functools.partial(holder.get, key, MISSING))
            elif isinstance(key, int):
                self._follow(holder, (key,), functools.partial(holder.__getitem__, key))

    def _visit_object(self, holder: Any) -> None:
        self._waiting.append((type(holder), ""))
        classes = type(holder).__mro__
        slots = [
            name
            for each in classes
            if "__slots__" in vars(each)
            for name, member in vars(each).items()
            if isinstance(member, types.MemberDescriptorType) and self._is_read(holder, name)
        ]
        is_ours = any(str(each.__module__).startswith("nbops.") for each in classes)
        names = functools.partial(self._names_in, is_ours=is_ours)
        if type(holder) is not types.FunctionType and _namespace(holder) is not _NO_ATTRIBUTES:
            self._summarise(holder, "names", names)  # a new attribute may hide the class's
        for name in (*names(holder), *slots, *_WRAPPED.get(type(holder), ())):
            self._follow_attribute(holder, name)

    def _visit_class(self, holder: type, reached_as: str) -> None:
        """By what it stores, so a property's code is read and never run."""
        if holder.__flags__ & _IMMUTABLE_TYPE:
            return
        self._waiting += [(base, reached_as) for base in (*holder.__bases__, type(holder))]
        self._summarise(holder, "names", self._names_in)
        namespace = vars(holder)
        for name, member in namespace.items():
            is_special = name.startswith("__") and isinstance(member, types.FunctionType)
            if name == "__init__" and not reached_as:  # only a class that is named can be called
                continue
            if is_special or self._is_read(holder, name):
                self._follow(holder, name, functools.partial(namespace.get, name, MISSING), name)

    def _is_read(self, holder: Any, name: str) -> bool:
        if name in self._attributes or not self.reads_any_attribute:
            return name in self._attributes
        is_users = isinstance(holder, type | types.ModuleType)
        is_users |= not _is_library(type(holder).__module__)
        is_internal = name.startswith("__" if is_users else "_")  # such as our own cache of traces
        return not is_internal and self._parts.get(name) != {Part.NOTHING}

    def _names_in(self, holder: Any, is_ours: bool = False) -> list[str]:
        """Our own objects, such as layers, reach their parts without naming them."""
        return [
            name
            for name, value in _namespace(holder).items()
            if self._is_read(holder, name)
            or (is_ours and (callable(value) or type(value) is Tensor))
        ]

    def _visit_function(self, function: types.FunctionType) -> None:
        code, scope = function.__code__, function.__globals__
        module = str(scope.get("__name__"))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        if _is_library(module):
            for cell in cells.values():
                self._follow(cell, "", functools.partial(getattr, cell, "cell_contents"))
            if module.startswith("nbops.nn."):  # a layer's code names its settings
                self._attributes.update(x.name for x in mentions(code) if x.kind == "attribute")
            return
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                self._follow_attribute(function, name)
        for kind, name, part, owner in mentions(code):
            if _is_library_module(scope.get(owner or "")):
                continue
            self._parts.setdefault(name, set()).add(part)
            if part is Part.NOTHING:
                continue
            if kind == "attribute":
                self._attributes.add(name)
            elif kind == "any attribute":
                self.reads_any_attribute = True
            elif kind == "module":
                self._waiting += [(each, "") for each in _imported(name, scope.get("__package__"))]
            elif kind == "cell" and name in cells:
                read = functools.partial(getattr, cells[name], "cell_contents")
                self._follow(cells[name], "", read, name)
            elif name == "globals":
                self._waiting.append((sys.modules.get(module), ""))
                self.reads_any_attribute = True
            elif kind == "global" and name in scope:
                self._follow(scope, name, functools.partial(scope.get, name, MISSING), name)


def _imported(name: str, package: str | None) -> list[Any]:
    """The modules that an import statement may bind, if they are loaded."""
    if name.startswith(".") and package:
        name = importlib.util.resolve_name(name, package)
    return [sys.modules.get(name), sys.modules.get(name.partition(".")[0])]
