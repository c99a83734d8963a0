"""The exception types.

Bad arguments raise Python's own ``ValueError`` and ``TypeError``; these cover the rest.
"""

import importlib
import linecache
from types import ModuleType

__all__ = ["CompileError", "DeviceError", "MissingExtra", "NbopsError", "NbopsWarning"]


class NbopsError(Exception):
    """Base of the errors that nbops defines."""


class DeviceError(NbopsError, RuntimeError):
    """A device is absent, too old, or cannot do what was asked of it."""


class CompileError(NbopsError, RuntimeError):
    """A kernel failed to compile or link."""


class MissingExtra(NbopsError, ImportError):
    """An optional dependency is not installed."""


class NbopsWarning(UserWarning):
    """Something was ignored or replaced, and the call went on."""


def import_extra(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say in one line how to install it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtra(
            f"{module} is not installed: run pip install '.[{extra}]' in a clone of nbops"
        ) from error


def quoted(source: tuple[str, int]) -> str:
    """A file and line for a message, with the line's text where Python has it."""
    text = linecache.getline(*source).strip()
    return f"{source[0]}:{source[1]}" + (f": {text}" if text else "")


class TileError(CompileError):
    """A tile of the wrong shape or type. Unlike Numba's own errors, it ends type inference."""
