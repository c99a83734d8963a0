"""A hash of a user's function and of everything that Numba would freeze into its code."""

import contextlib
import dis
import enum
import functools
import hashlib
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Covered by the tool versions in a cache key, or by nbops's own source hash.
_LIBRARIES = {"numba", "numba_cuda", "llvmlite", "numpy", "scipy", "cupy", "torch", "nbops"}
_STANDARD_PLACES = (os.path.dirname(os.__file__), "<frozen")
_OVERLOAD_REGISTRIES = ("numba.core.typing.templates", "numba.cuda.typing.templates")


def fingerprint(function: Callable[..., Any]) -> str:
    """Works on bytecode, so a function typed at the prompt has one too."""
    hashed = hashlib.sha256(sys.implementation.cache_tag.encode())
    for part in _Walk().describe(function, ()):
        hashed.update(part.encode() + b"\0")
    return hashed.hexdigest()[:24]


def callees(function: Callable[..., Any]) -> list[Any]:
    """The user's functions that ``function`` can reach, each as it is referred to."""
    walk = _Walk()
    for _ in walk.describe(function, ()):
        pass
    return list(walk.functions.values())[1:]


class _Walk:
    def __init__(self) -> None:
        self.seen: set[Any] = set()
        self.functions: dict[int, Any] = {}

    def describe(self, value: Any, names: tuple[str, ...]) -> Iterator[str]:
        """``names`` are those that the referring code uses, and so the attributes it may read."""
        if isinstance(value, ModuleType):
            yield from self._module(value, names)
        elif isinstance(value, FunctionType):
            yield from self._function(value, value)
        elif hasattr(value, "py_func"):  # under cuda.jit or njit
            yield repr(sorted(getattr(value, "targetoptions", {}).items()))
            yield from self._function(value.py_func, value)
        elif "__wrapped__" in getattr(value, "__dict__", ()):
            yield from self.describe(value.__wrapped__, names)
        elif isinstance(value, functools.partial):
            yield from self.describe((value.func, value.args, value.keywords), names)
        elif isinstance(value, CodeType):
            yield repr((value.co_code, value.co_names, value.co_varnames, value.co_argcount))
            # Faults are reported by line.
            yield repr((value.co_filename, value.co_firstlineno, value.co_linetable))
            yield from self.describe(value.co_consts, names)
        elif isinstance(value, np.ndarray):
            yield repr((value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()))
        elif isinstance(value, tuple | list | dict | enum.EnumType):
            yield from self._collection(value, names)
        else:
            yield repr(sorted(value, key=repr) if isinstance(value, frozenset) else value)

    def _is_new(self, visit: Any) -> bool:
        is_new = visit not in self.seen
        self.seen.add(visit)
        return is_new

    def _collection(self, value: Any, names: tuple[str, ...]) -> Iterator[str]:
        yield f"{type(value).__name__}{getattr(value, '_fields', '')} of {len(value)}"
        if isinstance(value, tuple) or self._is_new((id(value), names)):  # a list may hold itself
            for member in value.items() if isinstance(value, dict) else value:
                yield from self.describe(member, names)

    def _module(self, module: ModuleType, names: tuple[str, ...]) -> Iterator[str]:
        yield module.__name__
        is_library = _is_library(module.__name__, vars(module).get("__file__"))
        if not is_library and self._is_new((module, names)):
            for name in filter(vars(module).__contains__, dict.fromkeys(names)):
                yield from self.describe(vars(module)[name], names)

    def _function(self, function: FunctionType, referred_to_as: Any) -> Iterator[str]:
        yield f"{function.__module__}.{function.__name__}"
        if _is_library(function.__module__ or "", function.__code__.co_filename):
            return
        self.functions[id(referred_to_as)] = referred_to_as
        if self._is_new(function):
            names = tuple(_loaded(function.__code__, ("LOAD_ATTR", "LOAD_METHOD")))
            defaults = function.__defaults__, *(function.__kwdefaults__ or {}).items()
            held = function.__code__, defaults, *_cells(function), *_overloads(function)
            yield from self.describe(held, names)
            # Not the attributes: threadIdx.x does not read a notebook's global x.
            for name in dict.fromkeys(_loaded(function.__code__, ("LOAD_GLOBAL", "LOAD_NAME"))):
                if name in function.__globals__:
                    yield from self.describe(function.__globals__[name], names)


def _is_library(module: str, file: str | None) -> bool:
    package = module.partition(".")[0]
    if package in sys.stdlib_module_names:  # unless it is a user's own statistics.py
        return file is None or file.startswith(_STANDARD_PLACES)
    return package in _LIBRARIES


def _loaded(code: CodeType, opcodes: tuple[str, ...]) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in opcodes)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loaded(constant, opcodes)


def _cells(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not assigned yet
            yield cell.cell_contents


def _overloads(function: FunctionType) -> Iterator[Any]:
    """What Numba compiles in the function's place, if it is under ``overload``."""
    for module in filter(None, map(sys.modules.get, _OVERLOAD_REGISTRIES)):
        for template in module.builtin_registry.functions:
            if getattr(template, "key", None) is function and hasattr(template, "_overload_func"):
                yield template._overload_func
