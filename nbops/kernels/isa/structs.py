"""Frozen dataclasses that device code can hold, and device functions that can be their methods.

A kernel is one ``Struct`` put together on the host from smaller ones. Its buffers, NumPy floats and
fields annotated ``Index`` become kernel parameters. Every other field, and every property, is a
compile-time constant. Methods are compiled once per distinct set of constants and always inlined,
so the composition costs nothing at run time.
"""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, TypeVar, cast, dataclass_transform

import numpy as np
from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.extending import (
    core_models,
    infer_getattr,
    lower_builtin,
    lower_getattr_generic,
    register_model,
    typeof_impl,
)
from numba.cuda.typing.templates import AttributeTemplate, Signature, signature

from nbops.kernels.isa.lowering import declare
from nbops.kernels.isa.single_precision import in_single_precision
from nbops.kernels.isa.types import Constant, PointerType, index, narrowed
from nbops.runtime.cache.fingerprint import compiled_fingerprint

Index = Annotated[int, "known at run time"]
Function = TypeVar("Function", bound=Callable[..., Any])
SomeStruct = TypeVar("SomeStruct", bound="Struct")


class Buffer:
    """Base of the host's stand-ins for device arrays. Device code sees a pointer."""

    dtype: np.dtype


@dataclass_transform(frozen_default=True)
class Struct:
    _hints: ClassVar[dict[str, Any]]  # each field's annotation

    def __init_subclass__(cls) -> None:
        fields = dataclasses.fields(cast(Any, dataclasses.dataclass(frozen=True)(cls)))
        cls._hints = {field.name: field.type for field in fields}
        declare(cls, lambda typing, *kinds: _constructor_signature(cls, kinds))
        lower_builtin(cls, types.VarArg(types.Any))(_construct)


class DeviceFunction:
    """Device code. As a method it can be called on the host too, if it is plain arithmetic."""

    def __init__(self, function: Callable[..., Any]) -> None:
        plain = getattr(function, "py_func", function)
        # Numba can call math.tanh, for one, but compiles only functions written in Python.
        self.function: Any = plain if inspect.isfunction(plain) else lambda x: plain(x)
        self.compiled: dict[Any, tuple[Any, Signature]] = {}

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        return self if owner is None else functools.partial(self.function, owner)

    @functools.cached_property
    def name(self) -> str:
        """A cache key: the same in every process, and different if the behaviour differs."""
        if self.is_ours:
            return f"{self.function.__module__}.{self.function.__qualname__}"
        return compiled_fingerprint(self.function)

    @functools.cached_property
    def dispatcher(self) -> Any:
        return _inlined(self.function)

    def dispatcher_for(self, kinds: Sequence[types.Type]) -> Any:
        if self.is_ours or kinds[0] != types.float32:
            return self.dispatcher
        return self._narrow_dispatcher

    @functools.cached_property
    def _narrow_dispatcher(self) -> Any:
        return _inlined(in_single_precision(self.function))

    @property
    def is_ours(self) -> bool:
        home = self.function.__globals__.get("__name__", "")
        return home.startswith("nbops.") and "<lambda>" not in self.function.__qualname__


def _inlined(function: Callable[..., Any]) -> Any:
    return cuda.jit(function, device=True, forceinline=True, lineinfo=True)


def device_function(function: Function) -> Function:
    """Mark a function, or a method of a ``Struct``, as device code."""
    return cast(Function, DeviceFunction(function))


def with_field(struct: SomeStruct, name: str, value: Any) -> SomeStruct:
    """A copy with one field changed, even in type."""
    return dataclasses.replace(cast(Any, struct), **{name: value})


class StructType(types.Type):
    def __init__(self, cls: type[Struct], members: Sequence[types.Type]) -> None:
        self.cls = cls
        self.members = dict(zip(cls._hints, members, strict=True))
        self.description = f"{cls.__qualname__}({', '.join(map(_describe, members))})"
        # The name ends up in symbols, where it must be short and unique.
        super().__init__(
            f"{cls.__name__}_{hashlib.sha256(self.description.encode()).hexdigest()[:12]}"
        )

    @functools.cached_property
    def constants(self) -> Any:
        """An instance to evaluate properties on, with types in place of run-time values."""
        return self.cls(*map(_stand_in, self.members.values()))

    def attribute(self, name: str) -> types.Type:
        if name in self.members:
            return self.members[name]
        method = inspect.getattr_static(self.cls, name)
        if isinstance(method, DeviceFunction):
            return CallType(method, self)
        return type_of(getattr(self.constants, name))


class CallType(types.Callable):
    """The Numba type of a device function. As a method it carries its owner."""

    def __init__(self, function: DeviceFunction, owner: StructType | None = None) -> None:
        self.function = function
        self.members = {} if owner is None else {"self": owner}
        super().__init__(f"{function.name}_{owner}")

    def get_call_type(self, typing: Any, kinds: Any, keywords: Any) -> Signature:
        kinds = list(map(narrowed if self.function.is_ours else types.unliteral, kinds))
        return signature(self._resolve(typing, kinds)[1].return_type, *kinds, recvr=self)

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, called: Signature) -> type:
        return CallType

    def emit(self, context: Any, builder: ir.IRBuilder, kinds: Any, values: Any) -> ir.Value:
        """Call with ``values``: the function itself, then its arguments."""
        callee, resolved = self._resolve(context.typing_context, kinds)
        owner = [builder.extract_value(values[0], 0) for _ in self.members]
        return context.get_function(callee, resolved)(builder, [*owner, *values[1:]])

    def _resolve(self, typing: Any, kinds: Sequence[types.Type]) -> tuple[Any, Signature]:
        kinds = (*self.members.values(), *kinds)
        if kinds not in self.function.compiled:
            callee = typing.resolve_value_type(self.function.dispatcher_for(kinds))
            self.function.compiled[kinds] = callee, callee.get_call_type(typing, kinds, {})
        return self.function.compiled[kinds]


def type_of(value: Any, annotation: Any = None) -> types.Type:
    """Return the Numba type of a host value."""
    if isinstance(value, Struct):
        fields = value._hints.items()
        return StructType(type(value), [type_of(getattr(value, n), hint) for n, hint in fields])
    if isinstance(value, tuple):
        return types.BaseTuple.from_types([type_of(x, _of_members(annotation)) for x in value])
    if isinstance(value, Buffer):
        return PointerType(value.dtype)
    if isinstance(value, np.floating):
        return getattr(types, value.dtype.name)
    if isinstance(value, DeviceFunction):
        return CallType(value)
    if annotation == Index:
        return index
    return types.literal(value) if isinstance(value, int) else Constant(value)


def run_time_values(value: Any, annotation: Any = None) -> Iterator[Any]:
    """Yield the fields of a host value that become kernel parameters, in order."""
    if isinstance(value, Struct):
        for name, hint in value._hints.items():
            yield from run_time_values(getattr(value, name), hint)
    elif isinstance(value, tuple):
        for member in value:
            yield from run_time_values(member, _of_members(annotation))
    elif isinstance(value, Buffer | np.floating) or annotation == Index:
        yield value


def _of_members(annotation: Any) -> Any:
    return Index if annotation == tuple[Index, ...] else None


def entry_point(kind: StructType) -> tuple[Callable[..., None], tuple[types.Type]]:
    """Make a kernel and its signature, which rebuild a struct from parameters and call ``run``."""
    parameters = types.Tuple(list(_leaves(kind)))

    def rebuild(values: Any) -> Any: ...

    @lower_builtin(rebuild, types.Any)
    def lower(context: Any, builder: ir.IRBuilder, called: Signature, values: Any) -> ir.Value:
        leaves = (builder.extract_value(values[0], i) for i in range(len(parameters)))
        return _from_leaves(context, builder, kind, leaves)

    def kernel(values: Any) -> None:
        rebuild(values).run()

    declare(rebuild, lambda typing, values: signature(kind, values))
    return kernel, (parameters,)


def _parts(kind: types.Type) -> Sequence[types.Type] | None:
    if isinstance(kind, StructType | CallType):
        return list(kind.members.values())
    return kind.types if isinstance(kind, types.BaseTuple) else None


def _describe(kind: types.Type) -> str:
    return kind.description if isinstance(kind, StructType) else str(kind)


def _stand_in(kind: types.Type) -> Any:
    if isinstance(kind, StructType):
        return kind.constants
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_stand_in, kind.types))
    if isinstance(kind, types.Literal):
        return kind.literal_value
    return kind.value if isinstance(kind, Constant) else kind


def _leaves(kind: types.Type) -> Iterator[types.Type]:
    if (parts := _parts(kind)) is not None:
        for part in parts:
            yield from _leaves(part)
    elif not isinstance(kind, types.Literal | Constant):
        yield kind


def _from_leaves(context: Any, builder: ir.IRBuilder, kind: Any, leaves: Any) -> ir.Value:
    if (parts := _parts(kind)) is not None:
        members = [_from_leaves(context, builder, part, leaves) for part in parts]
        return context.make_tuple(builder, kind, members)
    if isinstance(kind, types.Literal):
        return context.get_constant(kind.literal_type, kind.literal_value)
    return context.get_dummy_value() if isinstance(kind, Constant) else next(leaves)


class Record(ir.BaseStructType):
    """A literal struct that Numba's debug info does not look into, which halves compile time."""

    null = "zeroinitializer"

    def __init__(self, elements: Sequence[ir.Type]) -> None:
        self.elements = tuple(elements)

    def _to_string(self) -> str:
        return self.structure_repr()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Record) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


@register_model(StructType)
@register_model(CallType)
class _AggregateModel(core_models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType | CallType) -> None:
        members = [manager.lookup(member).get_value_type() for member in kind.members.values()]
        super().__init__(manager, kind, Record(members))


typeof_impl.register(DeviceFunction)(lambda value, context: CallType(value))
lower_constant(CallType)(
    lambda context, builder, kind, value: context.make_tuple(builder, kind, [])
)


@lower_builtin(CallType, CallType, types.VarArg(types.Any))
def _call(context: Any, builder: ir.IRBuilder, called: Signature, values: Any) -> ir.Value:
    return called.args[0].emit(context, builder, called.args[1:], values)


def _constructor_signature(cls: type[Struct], kinds: Sequence[types.Type]) -> Signature:
    hints = zip(kinds, cls._hints.values(), strict=True)
    members = [index if hint == Index else kind for kind, hint in hints]
    return signature(StructType(cls, members), *members)


def _construct(context: Any, builder: ir.IRBuilder, called: Signature, values: Any) -> ir.Value:
    return context.make_tuple(builder, called.return_type, values)


def _with_field_signature(typing: Any, kind: Any, name: Any, value: Any) -> Signature | None:
    if not isinstance(name, types.StringLiteral):
        return None
    members = kind.members | {name.literal_value: value}
    return signature(StructType(kind.cls, list(members.values())), kind, name, value)


declare(with_field, _with_field_signature)


@lower_builtin(with_field, StructType, types.Any, types.Any)
def _with_field(context: Any, builder: ir.IRBuilder, called: Signature, values: Any) -> ir.Value:
    members = [
        values[2] if name == called.args[1].literal_value else builder.extract_value(values[0], i)
        for i, name in enumerate(called.return_type.members)
    ]
    return context.make_tuple(builder, called.return_type, members)


@infer_getattr
class _Attributes(AttributeTemplate):
    key = StructType

    def generic_resolve(self, owner: StructType, name: str) -> types.Type:
        return owner.attribute(name)


@lower_getattr_generic(StructType)
def _attribute(context: Any, builder: ir.IRBuilder, owner: Any, value: Any, name: str) -> ir.Value:
    kind = owner.attribute(name)
    if name in owner.members and not isinstance(kind, types.Literal):
        return builder.extract_value(value, list(owner.members).index(name))
    if isinstance(kind, CallType):
        return context.make_tuple(builder, kind, [value])
    return _from_leaves(context, builder, kind, iter(()))
