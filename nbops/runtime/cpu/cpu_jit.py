"""Compiling Numba functions to native code that runs without the GIL, with a disk cache.

A process that finds the code in the cache compiles nothing and does not import Numba.
"""

import base64
import ctypes
import functools
import importlib.metadata
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbops.errors import CompileError
from nbops.llvm import host
from nbops.runtime.cache.store import Store, digest

_STORE = Store("cpu", version=1)
_ENTRY = "nbops_entry"
_NUMBA_SETTINGS = ("NUMBA_OPT", "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_LOOP_VECTORIZE")
RETURNED = (0, -2)  # Numba's statuses for a function that ended, with a value or with None


class NativeFunction:
    """A compiled function. Python calls this object, and native code calls its ``address``."""

    def __init__(self, engine: Any, parameters: Sequence[str]) -> None:
        self._engine = engine  # which owns the code
        self.address: int = engine.get_function_address(_ENTRY)
        arguments = [
            ctypes.c_void_p if name.endswith("*") else np.ctypeslib.as_ctypes_type(np.dtype(name))
            for name in parameters
        ]
        # Numba's calling convention starts with where to put the result and an exception.
        prototype = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_void_p, *arguments)
        self._entry = prototype(self.address)
        self._unread = (ctypes.c_int64 * 2)()

    def __call__(self, *values: Any) -> None:
        if self._entry(self._unread, self._unread, *values) not in RETURNED:
            raise RuntimeError("a compiled CPU kernel raised an exception")


def jit(function: Callable[..., Any], *, inline: bool = False) -> Any:
    """Make ``function`` callable from native code. It may not allocate; 1 / 0 is inf."""
    import numba

    if numba.config.DISABLE_JIT:
        raise CompileError("CPU kernels cannot be compiled while NUMBA_DISABLE_JIT is set")
    unwrapped = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return numba.njit(function, error_model="numpy", forceinline=inline, **unwrapped)


def load(
    source: Any, parameters: Sequence[str], define: Callable[[], Callable[..., None]]
) -> NativeFunction:
    """Compile the function that ``define`` returns, or load it from the cache. Keep the result.

    ``source`` is any JSON that, with the source of nbops, determines the code: a name, and the
    constants that the function closes over. ``define`` runs only on a miss.
    ``parameters`` are NumPy type names, such as ``"int64"``. With a star, as in ``"float32*"``,
    the caller passes an address, and the function gets a pointer to index.
    """
    compiled = _STORE.compiled(_key(source, parameters), lambda: _compile(define(), parameters))
    return _link(base64.b64decode(compiled["object"]), compiled["imports"], parameters)


def is_cached(source: Any, parameters: Sequence[str]) -> bool:
    return _STORE.has_compiled(_key(source, parameters))


def _key(source: Any, parameters: Sequence[str]) -> dict[str, Any]:
    return {"source": digest(source), "parameters": list(parameters), "tools": _tools()}


@functools.cache
def _tools() -> str:
    versions = [importlib.metadata.version(name) for name in ("numba", "llvmlite")]
    settings = [os.environ.get(name) for name in _NUMBA_SETTINGS]
    return digest([versions, settings, host.target()])


def _target_machine() -> Any:
    triple, processor, features = host.target()
    target = host.binding().Target.from_triple(triple)
    relocation = "static" if target.name.startswith("x86") else "default"
    return target.create_target_machine(processor, features, 3, relocation, "jitdefault", jit=True)


def _compile(function: Callable[..., None], parameters: Sequence[str]) -> dict[str, Any]:
    import numba
    from numba.core.compiler_lock import global_compiler_lock

    def numba_type(name: str) -> Any:
        element = numba.from_dtype(np.dtype(name.removesuffix("*")))
        return numba.types.CPointer(element) if name.endswith("*") else element

    signature = tuple(map(numba_type, parameters))
    dispatcher = jit(function)
    with global_compiler_lock:
        try:
            dispatcher.compile(signature)
        except numba.core.errors.NumbaError as error:
            raise CompileError(f"cannot compile {function.__name__}: {error}") from error
        module = host.binding().parse_assembly(dispatcher.inspect_llvm(signature))
        module.get_function(dispatcher.overloads[signature].fndesc.mangled_name).name = _ENTRY
        imports = []
        for symbol in (*module.functions, *module.global_variables):
            if symbol.is_declaration and not symbol.name.startswith("llvm."):
                imports.append(symbol.name)
            elif not symbol.is_declaration:
                symbol.linkage = "external" if symbol.name == _ENTRY else "internal"
        code = _target_machine().emit_object(module)
    return {"object": base64.b64encode(code).decode(), "imports": imports}


def _link(code: bytes, imports: list[str], parameters: Sequence[str]) -> NativeFunction:
    llvm = host.binding()
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
    _find(imports)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return NativeFunction(engine, parameters)


def _find(imports: list[str]) -> None:
    """Check that the symbols exist, as LLVM would end the process over a missing one."""
    if all(map(host.binding().address_of_symbol, imports)):
        return
    from numba.core.registry import cpu_target

    cpu_target.target_context.refresh()  # registers Numba's own helper functions
    missing = [name for name in imports if not host.binding().address_of_symbol(name)]
    if missing:
        raise CompileError(f"a CPU kernel calls {', '.join(missing)}, which this process lacks")
