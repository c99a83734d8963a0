"""Turning generated source into a Python function, whose calls Numba lowers by a dialect."""

import linecache
import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils

from nbops.compiler.codegen.dialect import Dialect, TileFormat, TileView
from nbops.compiler.fusion.rules import DTYPES
from nbops.llvm.instructions import Builder
from nbops.llvm.primitives import LlvmType, Primitives, Typed
from nbops.llvm.scalars import LONG
from nbops.runtime.cache.store import digest

_OPERATORS = {
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
}


class _TileViewType(LlvmType):
    def __init__(self, form: TileFormat) -> None:
        super().__init__(f"view_{form.dtype}x{form.lanes}_{form.strided}", ir.ArrayType(LONG, 3))
        self.form = form


class Binding(Primitives):
    """A dialect's functions as primitives, for Numba's ``"cpu"`` or ``"cuda"`` target."""

    def __init__(self, dialect: Dialect, target: str) -> None:
        super().__init__(target)
        self.register(_TileViewType)
        self._names: dict[str, Any] = {name.upper(): code for code, name in enumerate(DTYPES)}
        self._names |= {"inf": math.inf, "nan": math.nan}
        for name, emit in dialect.functions().items():
            self._names[name] = self.define(_named(name, emit))
            if name in _OPERATORS:
                self.overload(_OPERATORS[name], emit, (self.vector_type,) * 2)

    def function(self, name: str, source: str) -> Callable[..., None]:
        """Execute the source, and return the function called ``name`` that it defines."""
        namespace = {**self._names, "__name__": "nbops.generated"}
        path = f"{name}_{digest(source)[:8]}.py"  # no such file: errors find the lines here
        linecache.cache[path] = len(source), None, source.splitlines(keepends=True), path
        exec(compile(source, path, "exec"), namespace)
        return namespace[name]

    def operand(self, builder: Builder, kind: Any, value: ir.Value) -> Any:
        if isinstance(kind, _TileViewType):
            return TileView(kind.form, *cgutils.unpack_tuple(builder, value))
        return super().operand(builder, kind, value)

    def result(self, builder: Builder, result: Any) -> Typed:
        if isinstance(result, TileView):
            return Typed(cgutils.pack_array(builder, result[1:]), _TileViewType(result.form))
        return super().result(builder, result)


def _named(name: str, emit: Callable[..., Any]) -> Callable[..., Any]:
    """A plain function, as Numba needs, under the name that its errors should show."""

    def function(*arguments: Any) -> Any:
        return emit(*arguments)

    function.__name__ = function.__qualname__ = name
    return function
