"""Make a Python function that emits LLVM instructions callable from Numba code.

Such a *primitive* takes an ``IRBuilder`` and then its operands: Python objects for compile-time
constants, tuples for tuples, ``Vector`` for vectors, and LLVM values for the rest. It is run once
on a scratch builder to find its result type, so it needs no separate typing rule.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba import types

from nbops.llvm.instructions import Builder
from nbops.llvm.scalars import BIT, DOUBLE, LONG, SINGLE
from nbops.llvm.vectors import Vector

Emitter = Callable[..., Any]

_SCALARS = {BIT: types.boolean, LONG: types.int64, SINGLE: types.float32, DOUBLE: types.float64}
# Each target has its own copy of Numba's extension API: the modules for typing, lowering and data
# models, and the one that holds the target itself.
_MODULES = {
    "cpu": ("core.typing.templates", "extending", "core.datamodel.models", "core.registry"),
    "cuda": ("cuda.typing.templates", "cuda.extending", "cuda.datamodel.models", "cuda.descriptor"),
}


class LlvmType(types.Type):
    """Base of the Numba types whose values are one LLVM value. See ``Primitives.register``."""

    def __init__(self, name: str, llvm: ir.Type) -> None:
        super().__init__(name)
        self.llvm = llvm


@dataclass(frozen=True)
class Typed:
    """An LLVM value with its Numba type."""

    value: ir.Value
    kind: Any


class Primitives:
    """Defines primitives for Numba's ``"cpu"`` or ``"cuda"`` target.

    A subclass passes further types to and from them by extending ``operand`` and ``result``.
    """

    def __init__(self, target: str) -> None:
        modules = [importlib.import_module(f"numba.{name}") for name in _MODULES[target]]
        self._templates, self._api, self._models, home = modules
        self._target = getattr(home, f"{target}_target")
        #: Numba finds an operator by class, so each set of primitives has its own for vectors.
        self.vector_type = self.register(type("VectorType", (LlvmType,), {}))

    def register(self, cls: type[LlvmType]) -> Any:
        """Tell the target how values of a type are stored."""

        class Model(self._models.PrimitiveModel):  # type: ignore[name-defined]
            def __init__(self, manager: Any, kind: LlvmType) -> None:
                super().__init__(manager, kind, kind.llvm)

        self._api.register_model(cls)(Model)
        return cls

    def declare(self, function: Callable[..., Any], rule: Callable[..., Any]) -> None:
        """Type calls of ``function`` by ``rule(typing_context, *types)``, which sees literals."""

        class Template(self._templates.AbstractTemplate):  # type: ignore[name-defined]
            key = staticmethod(function)
            prefer_literal = True

            def generic(self, kinds: Any, keywords: Any) -> Any:
                return None if keywords else rule(self.context, *kinds)

            def get_impl_key(self, called: Any) -> Any:
                return function

        self._templates.infer_global(function, types.Function(Template))

    def define(self, emit: Emitter) -> Any:
        """Make ``emit`` callable from Numba code. Other primitives call it with their builder."""
        self.overload(emit, emit)
        return emit

    def overload(self, function: Callable[..., Any], emit: Emitter, *patterns: tuple) -> None:
        """Implement ``function`` by ``emit``, for these tuples of type classes or else for any."""
        resolved: dict[tuple, Any] = {}

        def rule(typing: Any, *kinds: types.Type) -> Any:
            if patterns and not any(_matches(kinds, pattern) for pattern in patterns):
                return None
            if kinds not in resolved:
                resolved[kinds] = self._templates.signature(self._result_type(emit, kinds), *kinds)
            return resolved[kinds]

        def lower(context: Any, builder: Builder, called: Any, values: Any) -> ir.Value:
            return self._emit(emit, builder, called.args, values).value

        self.declare(function, rule)
        for pattern in patterns or [(types.VarArg(types.Any),)]:
            self._api.lower_builtin(function, *pattern)(lower)

    def operand(self, builder: Builder, kind: types.Type, value: ir.Value) -> Any:
        """Convert an argument to what a primitive receives."""
        if isinstance(kind, types.Literal):
            return kind.literal_value
        if isinstance(kind, types.BaseTuple):
            members = [(each, builder.extract_value(value, i)) for i, each in enumerate(kind)]
            return tuple(self.operand(builder, *member) for member in members)
        return Vector(builder, value) if isinstance(kind, self.vector_type) else value

    def result(self, builder: Builder, result: Any) -> Typed:
        """Convert what a primitive returns to a value of a Numba type."""
        if result is None:
            return Typed(self.context.get_dummy_value(), types.none)
        if isinstance(result, int):
            return Typed(LONG(result), types.literal(result))
        if isinstance(result, tuple):
            members = [self.result(builder, member) for member in result]
            kind = types.BaseTuple.from_types([member.kind for member in members])
            return Typed(self.context.make_tuple(builder, kind, [m.value for m in members]), kind)
        if isinstance(result, Vector):
            name = f"vector_{result.element}x{result.lanes}"
            return Typed(result.value, self.vector_type(name, result.value.type))
        return result if isinstance(result, Typed) else Typed(result, _SCALARS[result.type])

    @property
    def context(self) -> Any:
        """Numba's target context. It is made on first use, while a kernel is compiling."""
        return self._target.target_context

    def _emit(self, emit: Emitter, builder: Builder, kinds: Sequence[Any], values: Any) -> Typed:
        operands = [self.operand(builder, *pair) for pair in zip(kinds, values, strict=True)]
        return self.result(builder, emit(builder, *operands))

    def _result_type(self, emit: Emitter, kinds: Sequence[types.Type]) -> types.Type:
        parameters = [self.context.get_value_type(kind) for kind in kinds]
        scratch = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), parameters), "scratch")
        builder = ir.IRBuilder(scratch.append_basic_block())
        return self._emit(emit, builder, kinds, scratch.args).kind


def _matches(kinds: Sequence[types.Type], pattern: tuple) -> bool:
    return len(kinds) == len(pattern) and all(
        wanted is types.Any or isinstance(kind, wanted)
        for kind, wanted in zip(kinds, pattern, strict=True)
    )
