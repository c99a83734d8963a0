"""Compiling a user's numba.cuda function, with its own options, into one self-contained PTX text.

Numba has no hooks for what is added here, so a few of its functions are replaced for the length of
the compile, under its own lock.
"""

import contextlib
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from nbops.errors import CompileError, import_extra
from nbops.runtime.cache.fingerprint import callees
from nbops.runtime.toolchain.compiler import compile_ptx, compiling, with_entry_name

_EXTERNAL = re.compile(r"\.extern\s+\.func\s*(?:\([^)]*\))?\s*([\w$]+)")
_SYSTEM_CALLS = {"vprintf", "__assertfail", "malloc", "free"}
# Numba takes a name such as <stdin> for a file in the current folder.
_PSEUDO_FILE = re.compile(r'(\.file\s+\d+\s+")[^"<]*(<[^"]*>")')
_ENTRY_HEADER = re.compile(r"\.entry[^)]*\)")
_NOTE = "// nbops shared array "
# The linker refuses modules that differ in how this flag is to be merged.
_DEBUG_FLAG_AS_NVRTC = 'i32 2, !"Debug Info Version"', 'i32 1, !"Debug Info Version"'
# A Numba function returns a status, which is 0 or -2 unless it raised.
_TRAP_IF_RAISED = "{ .reg .pred p; setp.ne.s32 p, $0, 0; setp.ne.and.s32 p, $0, -2, p; @p trap; }"


class SharedArray(NamedTuple):
    name: str  # of the Python variable
    shape: tuple[int, ...]
    itemsize: int


def compile_user_kernel(
    name: str,
    function: Callable[..., None],
    signature: Sequence[Any],
    arch: str,
    options: Mapping[str, Any],
) -> str:
    """Compile a user's kernel to PTX. ``options`` are those of ``cuda.jit``."""
    passed_on = {"fastmath": bool(options.get("fastmath")), "debug": False, "opt": True}
    passed_on["launch_bounds"] = options.get("launch_bounds")  # type: ignore[assignment]
    with compiling(name, arch) as capability, contextlib.ExitStack() as adjusted:
        from numba.cuda.core.compiler_lock import global_compiler_lock

        adjusted.enter_context(global_compiler_lock)
        shared = adjusted.enter_context(_noting_shared_arrays())
        for callee in callees(function):
            adjusted.enter_context(_afresh_with_lines(callee))
        if options.get("debug"):
            adjusted.enter_context(_trapping_exceptions())
        ptx = compile_ptx(name, function, signature, arch, **passed_on)
        if _undefined(ptx):
            parts = _modules(function, signature, capability, passed_on, options.get("link") or ())
            ptx = with_entry_name(_link(name, parts, arch, passed_on["fastmath"]), name)
    if undefined := _undefined(ptx):
        raise CompileError(f"kernel {name} calls {', '.join(undefined)}, which nothing defines")
    if registers := options.get("max_registers"):
        ptx = _ENTRY_HEADER.sub(rf"\g<0>\n.maxnreg {int(registers)}", ptx, count=1)
    return _PSEUDO_FILE.sub(r"\1\2", ptx) + f"\n{_NOTE}{json.dumps(shared)}\n"


def shared_arrays(ptx: str) -> dict[str, SharedArray]:
    """What the Python source calls each symbol in shared memory."""
    noted = json.loads(ptx.rpartition(_NOTE)[2])
    return {symbol: SharedArray(*fields) for symbol, fields in noted.items()}


@contextlib.contextmanager
def _noting_shared_arrays() -> Iterator[dict[str, SharedArray]]:
    from numba.cuda import cudaimpl, lowering

    lower_assign, allocate = lowering.Lower.lower_assign, cudaimpl._generic_array
    found: dict[str, SharedArray] = {}
    targets: list[str] = []

    def assign(self: Any, kind: Any, assignment: Any) -> Any:
        targets.append(assignment.target.name.partition(".")[0])
        return lower_assign(self, kind, assignment)

    def note(context: Any, builder: Any, shape: Any, dtype: Any, **options: Any) -> Any:
        if options.get("can_dynsized") and targets[-1].isidentifier():
            itemsize = context.get_abi_sizeof(context.get_data_type(dtype))
            found[options["symbol_name"]] = SharedArray(targets[-1], tuple(shape), itemsize)
        return allocate(context, builder, shape, dtype, **options)

    with (
        mock.patch.object(lowering.Lower, "lower_assign", assign),
        mock.patch.object(cudaimpl, "_generic_array", note),
    ):
        yield found


@contextlib.contextmanager
def _afresh_with_lines(callee: Any) -> Iterator[None]:
    """Compile a ``cuda.jit`` device function anew: with its own lines, and today's globals."""
    if not (hasattr(callee, "compile_device") and callee._can_compile):
        yield
        return
    options = callee.targetoptions | {"lineinfo": True, "debug": False, "opt": True}
    with mock.patch.multiple(callee, overloads={}, targetoptions=options):
        yield


def _trapping_exceptions() -> contextlib.AbstractContextManager[Any]:
    """Make ``assert`` and ``raise`` stop the kernel. Otherwise they only end their own thread."""
    from llvmlite import ir
    from numba.cuda import compiler

    fix_up = compiler.kernel_fixup

    def trap_and_fix_up(kernel: Any, debug: bool) -> None:
        for block in kernel.blocks:
            if isinstance(leave := block.terminator, ir.Ret):
                builder = ir.IRBuilder(block)
                builder.position_before(leave)
                kind = ir.FunctionType(ir.VoidType(), [leave.return_value.type])
                trap = builder.asm(kind, _TRAP_IF_RAISED, "r", [leave.return_value], True)
                trap.metadata = leave.metadata
        fix_up(kernel, debug)

    return mock.patch.object(compiler, "kernel_fixup", trap_and_fix_up)


def _undefined(ptx: str) -> list[str]:
    return sorted(set(_EXTERNAL.findall(ptx)) - _SYSTEM_CALLS)


def _modules(
    function: Callable[..., None],
    signature: Sequence[Any],
    capability: tuple[Any, ...],
    options: Mapping[str, Any],
    link: Sequence[Any],
) -> list[Any]:
    """The kernel, and the C++ behind 16-bit floats, ``reshape`` and ``link=``, as LTO-IR."""
    from numba.cuda import compiler
    from numba.cuda.cudadrv import nvrtc
    from numba.cuda.cudadrv.linkable_code import LinkableCode

    library, _ = compiler._compile_pyfunc_with_fixup(
        function, tuple(signature), cc=capability, lineinfo=True, device=False, abi="numba",
        lto=True, **options,
    )  # fmt: skip
    files = [*library._linking_files, *link]
    if "nocopy" in library.get_llvm_str():
        files.append(str(Path(compiler.__file__).with_name("reshape_funcs.cu")))
    library._llvm_strs = [text.replace(*_DEBUG_FLAG_AS_NVRTC) for text in library.llvm_strs]
    core = import_extra("cuda.core", "cu13")
    modules = [core.ObjectCode.from_ltoir(library.get_ltoir(capability))]
    for source in map(LinkableCode.from_path_or_obj, files):
        if source.kind != "cu":
            raise CompileError(f"only CUDA C++ source can be linked to a kernel, not {source.name}")
        try:
            modules.append(nvrtc.compile(source.data, source.name, capability, ltoir=True)[0])
        except Exception as error:  # cuda.core raises each back end's own type
            raise CompileError(f"{source.name} does not compile:\n{error}") from error
    return modules


def _link(name: str, modules: list[Any], arch: str, fastmath: bool) -> str:
    core = import_extra("cuda.core", "cu13")
    options = core.LinkerOptions(
        arch=arch, link_time_optimization=True, ptx=True, lineinfo=True,
        ftz=fastmath, prec_div=not fastmath, prec_sqrt=not fastmath,
    )  # fmt: skip
    try:
        linked = core.Linker(*modules, options=options).link("ptx")
    except Exception as error:
        reason = str(error).replace("\0", "")
        raise CompileError(f"kernel {name} does not link for {arch}: {reason}") from error
    return bytes(linked.code).decode().rstrip("\0")
