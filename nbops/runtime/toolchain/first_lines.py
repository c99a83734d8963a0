"""Where a function's definition starts, for the line numbers in compiled code."""

import contextlib
import tokenize
from types import FunctionType
from typing import Any


def tolerating_any_source() -> contextlib.AbstractContextManager[Any]:
    """Numba parses the lines that hold a function as if they stood alone.

    Those of a lambda seldom can, and a function typed at the prompt has none.
    """
    from unittest import mock

    from numba.cuda import lowering

    return mock.patch.object(lowering, "get_func_def_lineno", _first_line)


def _first_line(function: FunctionType) -> int:
    from numba.cuda.misc.firstlinefinder import get_func_def_lineno

    with contextlib.suppress(SyntaxError, IndexError, tokenize.TokenError):
        if below_decorators := get_func_def_lineno(function):
            return below_decorators
    return function.__code__.co_firstlineno
