"""Making the tile layer's Python, which emits instructions, callable from a user's kernel."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import infer_getattr, lower_builtin, lower_getattr
from numba.cuda.typing import templates

from nbops.dtypes import TABLE
from nbops.errors import TileError
from nbops.isa.tiles import Held, RegisterType, Shared, SharedType
from nbops.isa.words import Word
from nbops.kernels.isa.lowering import GpuPrimitives
from nbops.llvm.instructions import Builder
from nbops.llvm.primitives import Emitter, Typed

TILE_DTYPES = {
    getattr(types, name): TABLE[name].dtype for name in ("float16", "bfloat16", "float32", "int32")
}


class _TilePrimitives(GpuPrimitives):
    def operand(self, builder: Builder, kind: types.Type, value: ir.Value) -> Any:
        if isinstance(kind, SharedType):
            return Shared(kind, Word(builder, value))
        if isinstance(kind, RegisterType):
            rows = (range(top, top + kind.width) for top in range(0, len(value.type), kind.width))
            return Held(kind, [[builder.extract_value(value, i) for i in row] for row in rows])
        if isinstance(kind, types.Omitted | types.NoneType):
            return getattr(kind, "value", None)
        if isinstance(kind, types.DTypeSpec) and kind.dtype in TILE_DTYPES:
            return TILE_DTYPES[kind.dtype]
        return super().operand(builder, kind, value)

    def result(self, builder: Builder, result: Any) -> Typed:
        if isinstance(result, Shared):
            return Typed(result.address.value, result.kind)
        if isinstance(result, Held):
            lanes = [lane for row in result.grid for lane in row]
            return Typed(self.context.make_tuple(builder, result.kind, lanes), result.kind)
        return super().result(builder, result)

    def template(self, emit: Emitter) -> type:
        """Types a call, with keywords and defaults. Nothing is kept: it depends on the launch."""
        parameters = list(inspect.signature(emit).parameters.values())[1:]
        pysig, primitives = inspect.Signature(parameters), self

        class Template(templates.AbstractTemplate):
            key = staticmethod(emit)
            prefer_literal = True

            def generic(self, kinds: Any, keywords: Any) -> Any:
                owner = [self.this] if hasattr(self, "this") else []
                try:
                    given = pysig.bind(*owner, *kinds, **keywords).arguments
                except TypeError as error:
                    raise TileError(f"{emit.__name__.strip('_')}: {error}") from None
                kinds = [given.get(each.name, types.Omitted(each.default)) for each in parameters]
                called = templates.signature(primitives._result_type(emit, kinds), *kinds)
                called = called.replace(pysig=pysig)
                return called.as_method() if owner else called

            def get_impl_key(self, called: Any) -> Any:
                return emit

        @lower_builtin(emit, types.VarArg(types.Any))
        def lower(context: Any, builder: Builder, called: Any, values: Any) -> ir.Value:
            return self._emit(emit, builder, called.args, values).value

        return Template


TILES = _TilePrimitives("cuda")
overload = TILES.overload
for _kind in (SharedType, RegisterType):
    TILES.register(_kind)


def operation(emit: Emitter) -> Callable[..., Any]:
    """A public function, which takes the arguments of ``emit`` after its builder."""

    @functools.wraps(emit)
    def in_kernels_only(*args: Any, **keywords: Any) -> Any:
        raise TypeError(f"isa.{emit.__name__} can be called only inside a kernel")

    parameters = list(inspect.signature(emit).parameters.values())[1:]
    in_kernels_only.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    templates.infer_global(in_kernels_only, types.Function(TILES.template(emit)))
    return in_kernels_only


def _declare_attribute(owner: type, name: str, kind_of: Callable[[Any], types.Type]) -> None:
    members = {"key": owner, f"resolve_{name}": lambda self, kind: kind_of(kind)}
    infer_getattr(type(f"{owner.__name__}_{name}", (templates.AttributeTemplate,), members))


def method(owner: type, name: str, emit: Emitter) -> None:
    template = TILES.template(emit)
    _declare_attribute(owner, name, lambda kind: types.BoundFunction(template, kind))


def attribute(owner: type, name: str, emit: Emitter) -> None:
    def lower(context: Any, builder: Builder, kind: types.Type, value: ir.Value) -> ir.Value:
        return TILES._emit(emit, builder, [kind], [value]).value

    _declare_attribute(owner, name, lambda kind: TILES._result_type(emit, [kind]))
    lower_getattr(owner, name)(lower)
