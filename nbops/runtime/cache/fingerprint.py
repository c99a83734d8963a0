"""A hash of a user's function and of everything that Numba would freeze into its code."""

import contextlib
import dis
import enum
import functools
import hashlib
import inspect
import os
import sys
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

# Their globals are covered by the tool versions in a cache key, or by nbops's own source hash.
_LIBRARIES = {"numba", "numba_cuda", "llvmlite", "numpy", "scipy", "cupy", "torch", "nbops"}
_STANDARD_PLACES = (os.path.dirname(os.__file__), "<frozen")
_TYPING_REGISTRIES = ("numba.core.typing.templates", "numba.cuda.typing.templates")
_LOWERING_REGISTRIES = {
    "numba.core.imputils": "builtin_registry",
    "numba.cuda.core.imputils": "builtin_registry",
    "numba.cuda.cudaimpl": "registry",
}
_OVERLOAD_OPTIONS = ("_attr", "_jit_options", "_strict")
_ABSENT = "absent"
_THIS_PROCESS = uuid.uuid4().hex
_sifted: list[Any] = [[], {}]  # the last entry of each registry, and the users' among all of them
_first_seen: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def fingerprint(function: Callable[..., Any]) -> str:
    """Hash a function by its bytecode, so that one typed at the prompt has a hash too."""
    return _hashed(_Walk(function))


def _hashed(walk: "_Walk") -> str:
    hashed = hashlib.sha256(sys.implementation.cache_tag.encode())
    for part in walk.parts:
        hashed.update(part.encode(errors="backslashreplace") + b"\0")
    return hashed.hexdigest()[:24]


def callees(function: Callable[..., Any]) -> list[Any]:
    """The functions that ``function`` can reach, each as it is referred to."""
    return list(_Walk(function).functions.values())[1:]


def compiled_fingerprint(function: Callable[..., Any]) -> str:
    """Hash the code that Numba makes of ``function`` in this process.

    Numba keeps the code of an ``njit`` or overloaded helper even when its globals change. Such
    code must not reach another process under the key of the new values.
    """
    unchanged = [note_compiled(getattr(each, "py_func", each)) for each in callees(function)]
    return fingerprint(function) + ("" if all(unchanged) else _THIS_PROCESS)


def note_compiled(function: Any) -> bool:
    """Numba may keep code for it from now on. Tells whether it is as it was the first time."""
    now = _hashed(_Walk(function, with_overloads=False))  # a new one changes no kept code
    if now != _first_seen.setdefault(function, now):
        _first_seen[function] = ""  # for good, even if its globals change back
    return bool(_first_seen[function])


def is_users(function: Any) -> bool:
    """By its globals, as ``functools.wraps`` may have given it any ``__module__``."""
    if not isinstance(function, FunctionType):
        return False
    module = sys.modules.get(function.__globals__.get("__name__", ""))
    return module is None or vars(module) is not function.__globals__ or not _is_library(module)


class _Walk:
    """``parts`` differ between any two functions that may compile differently."""

    def __init__(self, root: Callable[..., Any], with_overloads: bool = True) -> None:
        self.functions: dict[int, Any] = {}
        self._visits: dict[int, tuple[int, Any]] = {}  # which keeps each id in use
        # A module may be handed from function to function, so any of them may read any of these.
        self._attributes: dict[str, None] = {}
        self._owners: list[tuple[Any, set[str]]] = []
        self._extensions = _extensions()
        overloads = self._extensions[None] if with_overloads else []
        self.parts = [*self._describe(root), *self._describe(overloads)]
        while unread := [(o, a) for o in self._owners for a in self._attributes if a not in o[1]]:
            for (owner, read), name in unread:
                read.add(name)
                self.parts += self._describe(inspect.getattr_static(owner, name, _ABSENT))

    def _describe(self, value: Any) -> Iterator[str]:
        yield type(value).__qualname__
        if isinstance(value, np.ndarray | np.generic | float | complex):  # NaNs print alike
            array = np.asarray(value)
            yield repr((array.shape, array.strides, array.dtype))
            yield hashlib.sha256(array.tobytes()).hexdigest()
        elif isinstance(value, enum.Enum):
            yield from self._describe((type(value).__qualname__, value.name, value.value))
        elif value is None or isinstance(value, int | str | bytes):
            yield repr(value)
        elif isinstance(value, tuple | set | frozenset):
            yield from self._collection(value)
        elif id(value) in self._visits:
            yield f"visit {self._visits[id(value)][0]}"
        else:
            self._visits[id(value)] = len(self._visits), value
            yield from self._object(value)

    def _object(self, value: Any) -> Iterator[str]:
        if isinstance(value, FunctionType):
            yield from self._function(value, value)
        elif isinstance(value, CodeType):
            yield from self._code(value)
        elif isinstance(value, list | dict | enum.EnumType):
            yield from self._collection(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
            self._owners += [] if _is_library(value) else [(value, set())]
        elif hasattr(value, "py_func"):  # under cuda.jit or njit
            fixed = {} if getattr(value, "_can_compile", True) else value.overloads
            declared = [(kinds, getattr(code, "signature", 0)) for kinds, code in fixed.items()]
            yield repr((sorted(value.targetoptions.items()), getattr(value, "locals", 0), declared))
            yield from self._function(value.py_func, value)
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            yield from self._describe(value.__wrapped__)
        elif isinstance(value, functools.partial):
            yield from self._describe((value.func, value.args, value.keywords))
        elif isinstance(value, property | staticmethod | classmethod):
            yield from self._describe(value.fget if isinstance(value, property) else value.__func__)
        elif isinstance(value, MethodType):
            yield from self._describe((value.__func__, value.__self__))
        elif isinstance(value, BuiltinFunctionType):  # math.sqrt and cmath.sqrt print alike
            yield from self._describe((value.__qualname__, value.__module__, value.__self__))
        else:
            yield from self._other(value)

    def _other(self, value: Any) -> Iterator[str]:
        # An address says nothing of what is there, so such an object is like no other.
        yield uuid.uuid4().hex if " at 0x" in repr(value) else repr(value)
        if not isinstance(value, type) and hasattr(type(value), "__cuda_array_interface__"):
            yield repr(value.__cuda_array_interface__)  # Numba freezes the pointer
        home = sys.modules.get((value if isinstance(value, type) else type(value)).__module__)
        if home is None or not _is_library(home):
            self._attributes["__call__"] = None
            self._owners.append((value, set()))

    def _collection(self, value: Any) -> Iterator[str]:
        yield f"{getattr(value, '_fields', '')} of {len(value)}"
        members = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        for member in value.items() if isinstance(value, dict) else members:
            yield from self._describe(member)

    def _code(self, code: CodeType) -> Iterator[str]:
        yield repr((code.co_code, code.co_exceptiontable, code.co_names, code.co_varnames))
        yield repr((code.co_qualname, code.co_argcount, code.co_kwonlyargcount, code.co_flags))
        # Faults are reported by line.
        yield repr((code.co_filename, code.co_firstlineno, code.co_linetable))
        yield from self._describe(code.co_consts)

    def _function(self, function: FunctionType, referred_to_as: Any) -> Iterator[str]:
        """A library's function too can be made from a user's, as ``cuda.reduce``'s kernels are."""
        self.functions[id(referred_to_as)] = referred_to_as
        code, defaults = function.__code__, (function.__defaults__, function.__kwdefaults__)
        yield from self._describe((function.__name__, code, defaults, *_cells(function)))
        if not is_users(function):
            return
        yield from self._describe(self._extensions[function])
        global_names, attributes = _names_read_by(code)
        self._attributes |= attributes
        for name in global_names:
            yield from self._describe(function.__globals__.get(name, _ABSENT))


def _is_library(module: ModuleType) -> bool:
    package, file = module.__name__.partition(".")[0], vars(module).get("__file__")
    if package in sys.stdlib_module_names:  # unless it is a user's own statistics.py
        return file is None or file.startswith(_STANDARD_PLACES)
    return package in _LIBRARIES and ".tests." not in module.__name__


@functools.lru_cache(4096)
def _names_read_by(code: CodeType) -> tuple[dict[str, None], dict[str, None]]:
    """Its globals, and apart from them its attributes: threadIdx.x reads no notebook's global x.

    A string counts as an attribute, as it may be getattr's.
    """
    global_names, attributes = dict[str, None](), dict[str, None]()
    for step in _steps(code):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names[step.argval] = None
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"):
            attributes |= {step.argval: None} if isinstance(step.argval, str) else {}
    return global_names, attributes


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _steps(constant)


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        contents = _ABSENT
        with contextlib.suppress(ValueError):  # not assigned yet
            contents = cell.cell_contents
        yield contents


def _extensions() -> dict[Any, list[Any]]:
    """What users have taught Numba, by the function of theirs that it is compiled in place of.

    Under None are methods, operators and NumPy's functions, which any code may use.
    """
    homes = dict.fromkeys(_TYPING_REGISTRIES, "builtin_registry") | _LOWERING_REGISTRIES
    registries = (getattr(sys.modules.get(home), name, None) for home, name in homes.items())
    parts = (part for registry in filter(None, registries) for part in vars(registry).values())
    newest = [part[-1] for part in parts if isinstance(part, list) and part]
    if list(map(id, newest)) != list(map(id, _sifted[0])):  # thousands of entries are Numba's own
        _sifted[:] = newest, _users_extensions()
    return defaultdict(list, _sifted[1])


def _users_extensions() -> dict[Any, list[Any]]:
    found = defaultdict(list)
    for extended, implementation, *details in _registered():
        if is_users(extended):
            found[extended].append((implementation, *details))
        elif is_users(implementation):
            found[None].append((extended, implementation, *details))
    return found


def _registered() -> Iterator[tuple[Any, ...]]:
    for module in filter(None, map(sys.modules.get, _TYPING_REGISTRIES)):
        for template in (*module.builtin_registry.functions, *module.builtin_registry.attributes):
            if implementation := getattr(template, "_overload_func", None):
                details = (getattr(template, name, None) for name in _OVERLOAD_OPTIONS)
                yield template.key, implementation, *details
    for name, attribute in _LOWERING_REGISTRIES.items():
        if registry := getattr(sys.modules.get(name), attribute, None):
            for implementation, extended, kinds in registry.functions:
                yield extended, implementation, kinds
            for implementation, *kinds in (*registry.casts, *registry.constants):
                yield None, implementation, kinds
            for wrapper, *kinds in (*registry.getattrs, *registry.setattrs):
                yield from ((None, implementation, kinds) for implementation in _cells(wrapper))
