"""Compiling a user's function of one float32 so that it stays in float32.

Numba takes ``0.5 * x`` and ``max(x, 0)`` to float64, which many GPUs run at a 32nd of the speed or
less. Here Python's numbers take the type of ``x``, as they do in NumPy.
"""

import contextlib
import functools
import operator
import weakref
from types import CodeType, FunctionType
from typing import Any

from numba import cuda
from numba.cuda import types
from numba.cuda.core import ir
from numba.cuda.core.errors import TypingError
from numba.cuda.core.rewrites import Rewrite, register_rewrite

from nbops.runtime.cache.fingerprint import is_users

# The functions to narrow, each with its own code and that of its callers.
_copies: weakref.WeakKeyDictionary[FunctionType, set[CodeType]] = weakref.WeakKeyDictionary()


def in_single_precision(function: FunctionType, *callers: CodeType) -> FunctionType:
    """Copy a function for Numba to compile in float32, unless it asks for float64 by name."""
    code = function.__code__
    if "float64" in (*code.co_names, *code.co_freevars):
        return function
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    _copies[copy] = {code, *callers}
    return copy


@register_rewrite("after-inference")
class _Narrow(Rewrite):
    """Retypes variables and calls. Numba then converts each operand to what its call takes."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._callers = _copies.get(state.func_id.func)

    def match(self, *block_and_types: Any) -> bool:
        if self._callers:
            self._retype(self._state)
            self._callers = None
        return False  # no block is replaced

    def _retype(self, state: Any) -> None:
        narrowed, before = functools.cache(self._narrowed), dict(state.typemap)
        state.return_type = narrowed(state.return_type)
        state.typemap.update({name: narrowed(kind) for name, kind in state.typemap.items()})
        for block in state.func_ir.blocks.values():
            for step in list(block.find_insts(ir.Assign)):
                operation = step.value.op if isinstance(step.value, ir.Expr) else None
                if operation in ("binop", "inplace_binop", "unary", "call"):
                    state.calltypes.update({step.value: self._signature(step.value)})
                elif operation and before[step.target.name] == types.float64:
                    # Such as a tuple's member, which only a further assignment converts.
                    wide = block.scope.redefine("$wide", step.loc)
                    state.typemap[wide.name] = types.float64
                    block.insert_after(ir.Assign(wide, step.target, step.loc), step)
                    step.target = wide

    def _narrowed(self, kind: types.Type) -> types.Type:
        helper, callers = _helper(kind), self._callers or set()
        if helper and helper.__code__ not in callers:
            copy = cuda.jit(in_single_precision(helper, *callers), device=True, lineinfo=True)
            self._state.metadata.setdefault("helpers", []).append(copy)  # its type holds it weakly
            return self._state.typingctx.resolve_value_type(copy)
        return types.float32 if kind == types.float64 else kind

    def _signature(self, call: ir.Expr) -> Any:
        kinds, typing = self._state.typemap, self._state.typingctx
        if call.op == "call":
            callee = kinds[call.func.name]
            operands = [kinds[operand.name] for operand in call.args]
            operands += kinds[call.vararg.name] if call.vararg else ()
            keywords = {name: kinds[operand.name] for name, operand in call.kws}
        else:
            callee = call.immutable_fn if call.op == "inplace_binop" else call.fn
            operands, keywords = [kinds[operand.name] for operand in call.list_vars()], {}
        signature = typing.resolve_function_type(callee, tuple(operands), keywords)
        # An integer stays one where it does no harm, as in x ** 2 but not in x ** i.
        widens = types.float64 in (signature.return_type, *signature.args)
        widens |= callee is operator.pow and operands == [types.float32, types.int64]
        if widens and not _helper(callee):
            floats = [types.float32 if isinstance(k, types.Integer) else k for k in operands]
            with contextlib.suppress(TypingError):
                return typing.resolve_function_type(callee, tuple(floats), keywords) or signature
        return signature


def _helper(kind: Any) -> FunctionType | None:
    """The user's function behind ``njit``, ``cuda.jit`` or ``register_jitable``."""
    if (dispatcher := getattr(kind, "dispatcher", None)) is not None:
        function = dispatcher.py_func if dispatcher._can_compile else None
    else:
        overloads = [getattr(t, "_overload_func", None) for t in getattr(kind, "templates", ())]
        is_itself = any(getattr(f, "__name__", "") == "ov_wrap" for f in overloads)
        function = kind.typing_key if is_itself else None
    return function if is_users(function) else None
