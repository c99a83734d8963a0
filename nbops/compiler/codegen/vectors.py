"""LLVM vectors with Python's operators, for writing the functions that generated code calls.

A vector of one lane stands for all lanes. No operation is contracted or reordered, so an expression
gives the same bits in every kernel that computes it.
"""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir

Builder = Any  # an llvmlite IRBuilder

BIT, BYTE, HALF_WORD, WORD, LONG = map(ir.IntType, (1, 8, 16, 32, 64))
SINGLE, DOUBLE = ir.FloatType(), ir.DoubleType()


def call(builder: Builder, name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    function = builder.module.globals.get(name)
    if function is None:
        kind = ir.FunctionType(result, [operand.type for operand in operands])
        function = ir.Function(builder.module, kind, name)
    return builder.call(function, operands)


def _operator(on_integers: str, on_floats: str, reflected: bool = False) -> Callable:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = self.beside(other)[:: -1 if reflected else 1]
        emit = getattr(self.builder, on_floats if self.is_float else on_integers)
        return self.holding(emit(left.value, right.value))

    return method


def _comparison(symbol: str) -> Callable:
    def method(self: "Vector", other: Any) -> "Vector":
        left, right = self.beside(other)
        on_floats = self.builder.fcmp_unordered if symbol == "!=" else self.builder.fcmp_ordered
        compare = on_floats if self.is_float else self.builder.icmp_signed
        return self.holding(compare(symbol, left.value, right.value))

    return method


class Vector:
    def __init__(self, builder: Builder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element, self.lanes = value.type.element, value.type.count
        self.is_float = not isinstance(self.element, ir.IntType)

    @classmethod
    def of(cls, builder: Builder, scalars: Sequence[ir.Value]) -> "Vector":
        value = ir.VectorType(scalars[0].type, len(scalars))(ir.Undefined)
        for lane, scalar in enumerate(scalars):
            value = builder.insert_element(value, scalar, WORD(lane))
        return cls(builder, value)

    def holding(self, value: ir.Value) -> "Vector":
        return Vector(self.builder, value)

    def scalars(self) -> list[ir.Value]:
        return [self.builder.extract_element(self.value, WORD(lane)) for lane in range(self.lanes)]

    def picked(self, lanes: Sequence[int]) -> "Vector":
        order = ir.VectorType(WORD, len(lanes))(list(lanes))
        return self.holding(self.builder.shuffle_vector(self.value, self.value, order))

    def spread(self, lanes: int) -> "Vector":
        return self if self.lanes == lanes else self.picked([0] * lanes)

    def like(self, number: Any) -> "Vector":
        """A Python number in this vector's type."""
        if isinstance(number, Vector):
            return number
        return self.holding(
            self.value.type([float(number) if self.is_float else number] * self.lanes)
        )

    def beside(self, *others: Any) -> list["Vector"]:
        """This vector and the others, all with the same number of lanes."""
        vectors = [self, *map(self.like, others)]
        lanes = max(vector.lanes for vector in vectors)
        return [vector.spread(lanes) for vector in vectors]

    def converted(self, instruction: str, element: ir.Type) -> "Vector":
        kind = ir.VectorType(element, self.lanes)
        return self.holding(getattr(self.builder, instruction)(self.value, kind))

    def bits(self) -> "Vector":
        return self.converted("bitcast", LONG if self.element == DOUBLE else WORD)

    def as_float(self) -> "Vector":
        return self.converted("bitcast", DOUBLE if self.element == LONG else SINGLE)

    def intrinsic(self, name: str, *others: Any) -> "Vector":
        operands = self.beside(*others)
        suffix = f"v{operands[0].lanes}f{64 if self.element == DOUBLE else 32}"
        values = [operand.value for operand in operands]
        return self.holding(call(self.builder, f"llvm.{name}.{suffix}", values[0].type, *values))

    def __neg__(self) -> "Vector":
        return (self.bits() ^ self.sign_bit).as_float() if self.is_float else 0 - self

    def __abs__(self) -> "Vector":
        if self.is_float:
            return (self.bits() & ~self.sign_bit).as_float()
        return where(self < 0, -self, self)

    def __invert__(self) -> "Vector":
        return self ^ (1 if self.element == BIT else -1)

    @property
    def sign_bit(self) -> int:
        return -(1 << (63 if self.element == DOUBLE else 31))

    __add__ = __radd__ = _operator("add", "fadd")
    __mul__ = __rmul__ = _operator("mul", "fmul")
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __and__, __or__, __xor__ = _operator("and_", ""), _operator("or_", ""), _operator("xor", "")
    __lshift__, __rshift__ = _operator("shl", ""), _operator("ashr", "")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("<", "<=", ">", ">="))
    equals, differs = _comparison("=="), _comparison("!=")


def where(condition: Vector, yes: Any, no: Any) -> Vector:
    model = yes if isinstance(yes, Vector) else no
    condition, yes, no = condition.beside(model.like(yes), model.like(no))
    return condition.holding(condition.builder.select(condition.value, yes.value, no.value))


def maximum(a: Vector, b: Vector) -> Vector:
    """NaN wins."""
    larger = where(a > b, a, b)
    return where(a.differs(a), a, larger) if a.is_float else larger


def minimum(a: Vector, b: Vector) -> Vector:
    smaller = where(a < b, a, b)
    return where(a.differs(a), a, smaller) if a.is_float else smaller


def sign(x: Vector) -> Vector:
    return where(x > 0, 1, where(x < 0, -1, abs(x)))


def cast(x: Vector, element: ir.Type) -> Vector:
    if x.element == element:
        return x
    if element == BIT:
        return x.differs(0)
    if not isinstance(element, ir.IntType):
        between_floats = "fpext" if element == DOUBLE else "fptrunc"
        from_integer = "uitofp" if x.element == BIT else "sitofp"
        return x.converted(between_floats if x.is_float else from_integer, element)
    if x.is_float:  # LLVM leaves NaN and overflow undefined; this is NumPy's answer on x86
        limit = 1 << (element.width - 1)
        return where(abs(x) < limit, x.converted("fptosi", element), -limit)
    widening = "zext" if x.element == BIT else "sext"
    return x.converted(widening if element.width > x.element.width else "trunc", element)
