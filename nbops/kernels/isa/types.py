"""The Numba types of device code: 32-bit indices, vectors, pointers and register arrays.

Numba widens int32 arithmetic to int64, and float32 to float64 beside a literal. These do not.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import core_models, lower_cast, register_model
from numba.cuda.typeconv import Conversion

from nbops.llvm.primitives import LlvmType
from nbops.llvm.scalars import LONG, WORD


class MachineType(LlvmType):
    """Base of the types that the operators in ``operators`` take."""


class IndexType(MachineType):
    """A 32-bit integer. Python's integers become one on contact."""

    def unify(self, typing: Any, other: types.Type) -> types.Type | None:
        return self if isinstance(other, types.Integer) else None

    def can_convert_from(self, typing: Any, other: types.Type) -> Conversion | None:
        return Conversion.safe if isinstance(other, types.Integer) else None


class VectorType(MachineType):
    """A few values that one thread holds in registers. Operators work lane by lane."""

    def __init__(self, llvm: ir.VectorType) -> None:
        super().__init__(f"{llvm.element}x{llvm.count}", llvm)


class PointerType(MachineType):
    """A global address. Adding an index moves it by whole elements."""

    def __init__(self, dtype: np.dtype) -> None:
        super().__init__(f"pointer_to_{dtype.name}", LONG)
        self.dtype = dtype


class RegistersType(MachineType):
    """A mutable row of values. It stays in registers if every index is known after unrolling."""

    def __init__(self, element: ir.Type, count: int) -> None:
        name = f"registers_{count}_{element}".translate(str.maketrans("", "", "<> "))
        super().__init__(name, ir.ArrayType(element, count).as_pointer())


class Constant(types.Dummy):
    """A Python object, such as a dtype, that is known at compile time."""

    def __init__(self, value: Any) -> None:
        super().__init__(f"constant_{value}")
        self.value = value


index = IndexType("index", WORD)


def narrowed(kind: types.Type) -> types.Type:
    """The type under which a value enters a device function."""
    return index if isinstance(kind, types.Integer) else types.unliteral(kind)


register_model(Constant)(core_models.OpaqueModel)


@lower_cast(types.Integer, IndexType)
@lower_cast(types.IntegerLiteral, IndexType)
def _narrow(context: Any, builder: ir.IRBuilder, source: Any, target: Any, value: Any) -> ir.Value:
    return context.cast(builder, value, source, types.int32)


class TensorMapType(types.Type):
    """A user's array that TMA reaches. The kernel gets its shape, and a map for each box."""

    def __init__(self, position: int, dtype: np.dtype, ndim: int) -> None:
        super().__init__(f"tensor_map({dtype}, {ndim}d, array {position})")
        self.position, self.element, self.ndim = position, dtype, ndim


@register_model(TensorMapType)
class _TensorMapModel(core_models.StructModel):
    def __init__(self, manager: Any, kind: TensorMapType) -> None:
        super().__init__(manager, kind, [("shape", types.UniTuple(types.int64, kind.ndim))])
