"""Compiles a user's kernel to PTX for given argument types, through the disk cache."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbops.runtime.cache.fingerprint import compiled_fingerprint
from nbops.runtime.toolchain.code import Code, cached_code
from nbops.user_kernels.arguments import Description


def options_of(function: Callable[..., None]) -> Mapping[str, Any]:
    """What was passed to ``cuda.jit``, if the function is under it."""
    return getattr(function, "targetoptions", {})


def code_for(function: Callable[..., None], arguments: Sequence[Description], arch: str) -> Code:
    name = re.sub(r"\W", "_", function.__name__, flags=re.ASCII).lstrip("_0123456789").rstrip("_")
    name = name or "kernel"
    options = options_of(function)

    def generate() -> str:
        from nbops.runtime.toolchain.user_compiler import compile_user_kernel

        signature = [argument.numba_type() for argument in arguments]
        plain = getattr(function, "py_func", function)
        return compile_user_kernel(name, plain, signature, arch, options)

    if options.get("link"):  # its source may include any header, which no key covers
        return Code(name, arch, generate())
    identity = [
        compiled_fingerprint(function),
        repr([argument.kind for argument in arguments]),
        {name: value for name, value in os.environ.items() if name.startswith("NUMBA_")},
    ]
    return cached_code(name, arch, identity, generate)
