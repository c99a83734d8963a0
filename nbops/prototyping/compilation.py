"""A user's function as code for given argument types, through the shared cache."""

import re
import uuid
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbops.prototyping.arguments import Description
from nbops.runtime.code import Code, cached_code, source_hash
from nbops.runtime.fingerprint import callees, fingerprint

_PACKAGE = Path(__file__).parents[1]
_OUR_PARTS = ("isa.py", "kernels/isa", "runtime/compiler.py", "runtime/user_compiler.py")
_THIS_PROCESS = uuid.uuid4().hex
_first_seen: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()


def options_of(function: Callable[..., None]) -> Mapping[str, Any]:
    """What was passed to ``cuda.jit``, if the function is under it."""
    return getattr(function, "targetoptions", {})


def code_for(function: Callable[..., None], arguments: Sequence[Description], arch: str) -> Code:
    name = re.sub(r"\W", "_", function.__name__, flags=re.ASCII).lstrip("_0123456789").rstrip("_")
    name = name or "kernel"
    options = options_of(function)

    def generate() -> str:
        from nbops.runtime.user_compiler import compile_user_kernel

        signature = [argument.numba_type() for argument in arguments]
        plain = getattr(function, "py_func", function)
        return compile_user_kernel(name, plain, signature, arch, options)

    identity = [
        fingerprint(function),
        repr([argument.kind for argument in arguments]),
        source_hash(*(_PACKAGE / part for part in _OUR_PARTS)),
        [_source_of(linked) for linked in options.get("link") or ()],
        _THIS_PROCESS if _may_hold_old_globals(function) else None,
    ]
    return cached_code(name, arch, identity, generate)


def _source_of(linked: Any) -> str:
    return repr(linked.data if hasattr(linked, "data") else Path(linked).read_bytes())


def _may_hold_old_globals(function: Callable[..., None]) -> bool:
    """Numba keeps the code of an ``njit`` or overloaded helper even when its globals change.

    Such code must not reach another process under the key of the new values.
    """
    prints = [(callee, fingerprint(callee)) for callee in callees(function)]
    changed = [now != _first_seen.setdefault(callee, now) for callee, now in prints]
    return any(changed)
