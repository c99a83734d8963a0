"""The error for code that tracing or differentiation cannot follow."""

import linecache
import sys
from types import FrameType

from nbops.errors import NbopsError


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def called_by_user() -> bool:
    """Whether the caller's caller is code outside nbops, or the standard library on its behalf."""
    frame = sys._getframe(2)
    while frame.f_back is not None and _package(frame) in sys.stdlib_module_names:
        frame = frame.f_back
    return _package(frame) != "nbops"


def user_line() -> str:
    """The innermost line being run that belongs to neither nbops nor NumPy."""
    frame = sys._getframe()
    while frame.f_back is not None and _package(frame) in ("nbops", "numpy"):
        frame = frame.f_back
    path = frame.f_code.co_filename
    source = linecache.getline(path, frame.f_lineno).strip()
    return f"{path}:{frame.f_lineno}" + (f": {source}" if source else "")


class TraceError(NbopsError, TypeError):
    """A value that ``grad`` or ``trace`` follows was used in a way that they cannot see."""

    @classmethod
    def at_user_line(cls, message: str) -> "TraceError":
        return cls(f"{message}\n  at {user_line()}")
