"""A hash of a user's function and of everything that Numba would freeze into its code."""

import hashlib
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

# Covered by the tool versions in a cache key, or by nbops's own source hash.
_LIBRARIES = frozenset({"numba", "numba_cuda", "numpy", "nbops", *sys.stdlib_module_names})


def fingerprint(function: Callable[..., Any]) -> str:
    """Works on bytecode, so a function typed at the prompt has one too."""
    hashed = hashlib.sha256(sys.implementation.cache_tag.encode())
    for part in _describe(function, (), set()):
        hashed.update(part.encode() + b"\0")
    return hashed.hexdigest()[:24]


def _describe(value: Any, names: tuple[str, ...], seen: set[Any]) -> Iterator[str]:
    """``names`` are those that the referring code uses, and so the attributes it may read."""
    if hasattr(value, "py_func"):  # under cuda.jit or njit
        yield repr(sorted(getattr(value, "targetoptions", {}).items()))
        value = value.py_func
    if isinstance(value, FunctionType | ModuleType):
        yield from _describe_definition(value, names, seen)
    elif isinstance(value, CodeType):
        yield repr((value.co_code, value.co_names, value.co_argcount, value.co_linetable))
        yield repr((value.co_filename, value.co_firstlineno))  # faults are reported by line
        yield from _describe(value.co_consts, names, seen)
    elif isinstance(value, np.ndarray):
        yield repr((value.shape, value.dtype, hashlib.sha256(value.tobytes()).hexdigest()))
    elif isinstance(value, tuple):
        yield f"{type(value).__name__} of {len(value)}"
        for member in value:
            yield from _describe(member, names, seen)
    else:
        yield repr(sorted(value, key=repr) if isinstance(value, frozenset) else value)


def _describe_definition(
    value: FunctionType | ModuleType, names: tuple[str, ...], seen: set[Any]
) -> Iterator[str]:
    is_module = isinstance(value, ModuleType)
    home = value.__name__ if is_module else value.__module__ or ""
    yield f"{home}.{value.__name__}"
    visit = value, names if is_module else ()
    if home.partition(".")[0] in _LIBRARIES or visit in seen:
        return
    seen.add(visit)
    if isinstance(value, ModuleType):
        namespace = vars(value)
    else:
        names, namespace = tuple(_names(value.__code__)), value.__globals__
        cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
        yield from _describe((value.__code__, value.__defaults__, cells), names, seen)
    for name in names:
        if name in namespace:
            yield from _describe(namespace[name], names, seen)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)
