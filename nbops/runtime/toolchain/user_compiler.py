"""Compiling a user's numba.cuda function, with its own options, into one PTX text."""

import contextlib
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from nbops.errors import CompileError
from nbops.runtime.cache.fingerprint import callees
from nbops.runtime.toolchain import linking, numba_internals
from nbops.runtime.toolchain.compiler import compiling, with_entry_name

_ENTRY_HEADER = re.compile(r"\.entry[^)]*\)")


def compile_user_kernel(
    name: str,
    function: Callable[..., None],
    signature: Sequence[Any],
    arch: str,
    options: Mapping[str, Any],
    checked: bool,
) -> str:
    """Compile a user's kernel to PTX. ``options`` are those of ``cuda.jit``."""
    with compiling(name, arch) as capability, contextlib.ExitStack() as adjusted:
        adjusted.enter_context(numba_internals.marking())
        adjusted.enter_context(numba_internals.afresh_with_lines(callees(function)))
        if options.get("debug"):
            adjusted.enter_context(numba_internals.trapping_exceptions())
        kernel = numba_internals.lower(
            function,
            signature,
            capability,
            fastmath=bool(options.get("fastmath")),
            launch_bounds=options.get("launch_bounds"),
            link=options.get("link") or (),
        )
        for file in kernel.files:
            if file.kind not in ("cu", "ltoir"):
                raise CompileError(f"only CUDA C++ or LTO-IR can be linked, not {file.name}")
        ptx = with_entry_name(linking.whole_ptx(name, kernel, arch, checked), name)
    if registers := options.get("max_registers"):
        ptx = _ENTRY_HEADER.sub(rf"\g<0>\n.maxnreg {int(registers)}", ptx, count=1)
    return ptx
