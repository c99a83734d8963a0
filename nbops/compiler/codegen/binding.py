"""Makes a dialect's functions callable from Numba code, on either of Numba's two targets."""

import functools
import linecache
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

from nbops.compiler.codegen.dialect import Dialect, TileFormat, TileView
from nbops.compiler.codegen.table import DTYPES
from nbops.compiler.codegen.vectors import LONG, Builder, Vector
from nbops.runtime.cache.store import digest

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}
_WINDOW = ir.LiteralStructType([LONG] * 3)


class Toolkit(NamedTuple):
    """The extension API, of which ``numba`` and ``numba.cuda`` each have a copy."""

    name: str
    types: Any
    register_model: Callable[..., Any]
    primitive_model: Any
    lower_builtin: Callable[..., Any]
    signature: Callable[..., Any]
    #: ``declare(function, rule)`` types calls by ``rule(context, *types)``, which sees literals.
    declare: Callable[..., None]
    llvm_type: Callable[[Any], ir.Type]


class Binding:
    def __init__(self, dialect: Dialect, toolkit: Toolkit) -> None:
        self._toolkit = toolkit
        self._held = _held_type(toolkit)
        self._names: dict[str, Any] = {name.upper(): code for code, name in enumerate(DTYPES)}
        self._names |= {"inf": math.inf, "nan": math.nan}
        for name, emit in dialect.functions().items():
            self._names[name] = stub = _stub(name)
            self._define(stub, emit, [toolkit.types.VarArg(toolkit.types.Any)])
            if name in _OPERATORS:
                self._define(_OPERATORS[name], emit, [self._held] * 2)

    def function(self, name: str, source: str) -> Callable[..., None]:
        """The function called ``name`` that the source defines."""
        namespace = {**self._names, "__name__": "nbops.generated"}
        path = f"{name}_{digest(source)[:8]}.py"  # no such file: errors find the lines here
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), namespace)
        return namespace[name]

    def _define(self, function: Any, emit: Callable[..., Any], pattern: Sequence[Any]) -> None:
        @functools.cache
        def rule(*kinds: Any) -> Any:
            if pattern[0] is self._held and not all(isinstance(k, self._held) for k in kinds):
                return None
            return self._toolkit.signature(self._result_type(emit, kinds), *kinds)

        def lower(context: Any, builder: Builder, called: Any, values: Sequence[ir.Value]) -> Any:
            result = emit(builder, *self._operands(builder, called.args, values))
            return context.get_dummy_value() if result is None else _packed(builder, result)

        self._toolkit.declare(function, lambda context, *kinds: rule(*kinds))
        self._toolkit.lower_builtin(function, *pattern)(lower)

    def _operands(self, builder: Builder, kinds: Sequence[Any], values: Sequence[Any]) -> list:
        return [self._operand(builder, *pair) for pair in zip(kinds, values, strict=True)]

    def _operand(self, builder: Builder, kind: Any, value: ir.Value) -> Any:
        if isinstance(kind, self._toolkit.types.Literal):
            return kind.literal_value
        if isinstance(kind, self._toolkit.types.UniTuple):
            return tuple(builder.extract_value(value, k) for k in range(kind.count))
        if not isinstance(kind, self._held):
            return value
        if kind.form is None:
            return Vector(builder, value)
        return TileView(kind.form, *(builder.extract_value(value, k) for k in range(3)))

    def _result_type(self, emit: Callable[..., Any], kinds: Sequence[Any]) -> Any:
        """Found by emitting the call into a function that is then thrown away."""
        numba_types = self._toolkit.types
        kind = ir.FunctionType(ir.VoidType(), list(map(self._toolkit.llvm_type, kinds)))
        function = ir.Function(ir.Module(), kind, "scratch")
        builder = ir.IRBuilder(function.append_basic_block())
        result = emit(builder, *self._operands(builder, kinds, function.args))
        if isinstance(result, Vector):
            return self._held(result.value.type, None)
        if isinstance(result, TileView):
            return self._held(_WINDOW, result.form)
        if isinstance(result, tuple):
            return numba_types.UniTuple(numba_types.int64, len(result))
        return numba_types.none if result is None else numba_types.int64


def _held_type(toolkit: Toolkit) -> Any:
    class Held(toolkit.types.Type):  # type: ignore[name-defined]
        """A vector or a window."""

        def __init__(self, llvm: ir.Type, form: TileFormat | None) -> None:
            super().__init__(f"{toolkit.name} {form or llvm}")
            self.llvm, self.form = llvm, form

    @toolkit.register_model(Held)
    class Model(toolkit.primitive_model):  # type: ignore[name-defined]
        def __init__(self, manager: Any, kind: Held) -> None:
            super().__init__(manager, kind, kind.llvm)

    return Held


def _stub(name: str) -> Callable[..., Any]:
    def stub(*arguments: Any) -> Any:
        raise NotImplementedError(f"{name} exists only in compiled code")

    stub.__name__ = stub.__qualname__ = name
    return stub


def _packed(builder: Builder, result: Any) -> ir.Value:
    if isinstance(result, Vector):
        return result.value
    if not isinstance(result, tuple):
        return result
    is_window = isinstance(result, TileView)
    packed = (_WINDOW if is_window else ir.ArrayType(LONG, len(result)))(ir.Undefined)
    for position, member in enumerate(result[1:] if is_window else result):
        packed = builder.insert_value(packed, member, position)
    return packed
