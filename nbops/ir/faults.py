"""The error for code that tracing or differentiation cannot follow."""

import linecache
import sys
from types import FrameType

from nbops.errors import NbopsError


def in_package(frame: FrameType, *packages: str) -> bool:
    return str(frame.f_globals.get("__name__")).partition(".")[0] in packages


def user_line() -> str:
    """The innermost line being run that belongs to neither nbops nor NumPy."""
    frame = sys._getframe()
    while frame.f_back is not None and in_package(frame, "nbops", "numpy"):
        frame = frame.f_back
    path = frame.f_code.co_filename
    source = linecache.getline(path, frame.f_lineno).strip()
    return f"{path}:{frame.f_lineno}" + (f": {source}" if source else "")


class TraceError(NbopsError, TypeError):
    """A value that ``grad`` or ``trace`` follows was used in a way that they cannot see."""

    @classmethod
    def at_user_line(cls, message: str) -> "TraceError":
        return cls(f"{message}\n  at {user_line()}")
